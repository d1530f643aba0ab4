"""A folder is a data set: its other splits and its metadata are left out, and everything else is trained."""

import datasets
import pytest

from everstep.service.spec.validation import validate
from everstep.workers.contract.errors import InputError
from tests.support.data import all_batches, resolved, trained_text, write_lines
from tests.support.specs import tiny_spec

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 12345\n"


def fill(folder, names):
    """Each file holds its own name."""
    for name in names:
        write_lines(folder / "set" / name, [{"text": f"-{name}"}])


def trained_files(folder, source):
    run = resolved(folder, source, seq_len=64, pack=False)
    return sorted(trained_text(*all_batches(run)).split("\0")[:-1])


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl", "README.md", "LICENSE", "dataset_infos.json"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"]),
        (["train/a.jsonl", "train/b.jsonl"], ["dev/a.jsonl", "val.jsonl"]),
        (["extra.jsonl", "train.jsonl"], ["test.jsonl"]),
        (["a.jsonl", "contest.jsonl"], ["metadata.json", "a_doc_idx.npy", "label_mask.npy"]),
    ],
)
def test_other_splits_and_metadata_are_left_out_and_named(tmp_path, kept, left_out):
    fill(tmp_path, kept + left_out)
    assert trained_files(tmp_path, "set") == kept
    (note,) = validate(tiny_spec(tmp_path, data={"train": "set"}), ()).notes
    assert sorted(note.partition(": ")[2].removesuffix(".").split(", ")) == sorted(left_out)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("set/*.jsonl", ["test.jsonl", "train.jsonl"]),
        (["set/test.jsonl", "set/train.jsonl"], ["test.jsonl", "train.jsonl"]),
        ({"path": "set", "split": "test"}, ["test.jsonl"]),
    ],
)
def test_glob_list_and_split_are_taken_as_written(tmp_path, source, files):
    fill(tmp_path, ["train.jsonl", "test.jsonl"])
    assert trained_files(tmp_path, source) == files


def test_same_folder_gives_its_validation_split_for_evaluation(tmp_path):
    fill(tmp_path, ["train.jsonl", "validation.jsonl", "test.jsonl"])
    batches = resolved(tmp_path, "set", eval="set").batches
    assert trained_text(batches.held_out(range(batches.held_out_rows))) == "validation.jsonl\0"


def test_folder_from_save_to_disk_is_read(tmp_path):
    splits = {split: datasets.Dataset.from_dict({"text": [f"-{split}"]}) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    splits["test"].save_to_disk(tmp_path / "one")
    assert (trained_files(tmp_path, "both"), trained_files(tmp_path, "one")) == (["train"], ["test"])


@pytest.mark.parametrize("name", ["set/b.txt", "set/b.parquet", "set/b.jsonl.gz", "tiny/config.json"])
def test_git_lfs_pointer_is_named_wherever_it_stands(tmp_path, name):
    fill(tmp_path, ["a.jsonl"])
    spec = tiny_spec(tmp_path, data={"train": "set"})
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(InputError, match=f"{name} is only a Git LFS pointer"):
        validate(spec, ())
