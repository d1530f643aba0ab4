"""A folder is a data set: its other splits and its metadata are left out, and everything else is trained."""

import json
import shutil

import datasets
import pytest

from everstep.api.uploading import settings_for_service
from everstep.service.runs.validation import validate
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
        (["a.jsonl"], ["DATA_LICENSE", "readme_en.md", "readme.zh-cn.txt", "license-cc.txt", "LICENSE-CC-BY-4.0.txt"]),
        (["00000000-a.jsonl"], ["test.jsonl", "README.md"]),
    ],
)
def test_other_splits_and_metadata_are_left_out_and_named(tmp_path, kept, left_out):
    fill(tmp_path, kept + left_out)
    assert trained_files(tmp_path, "set") == kept
    (note,) = validate(tiny_spec(tmp_path, data={"train": "set"}), ()).notes
    assert sorted(note.partition(": ")[2].removesuffix(".").split(", ")) == sorted(left_out)


def test_data_that_is_only_named_like_a_licence_is_trained(tmp_path):
    names = ["drivers_license.txt", "license_plates.txt", "readme_corpus.txt"]
    (tmp_path / "set").mkdir()
    for name in names:
        (tmp_path / "set" / name).write_text(f"-{name}")
    assert trained_files(tmp_path, "set") == names


class DistantService:
    """A service that sees none of the client's files, and keeps its uploads in a folder."""

    def __init__(self, folder):
        self.folder, self.files = folder, {}

    def request(self, method, route, content=None, **options):
        digest = route.rpartition("/")[2]
        if "/files/" in route:
            self.files[digest] = content if isinstance(content, bytes) else b"".join(content)
        if "/folders/" in route:
            (self.folder / digest).mkdir()
            for name, file in json.loads(self.files[digest])["files"].items():
                (self.folder / digest / name).write_bytes(self.files[file])
        return {"shared": False, "location": str(self.folder / digest), **options.get("json", {})}


def test_uploaded_folder_keeps_the_choice_of_the_client_and_names_what_it_left_out(tmp_path):
    fill(tmp_path, ["data/train.jsonl", "data/test.jsonl", "README.md"])
    settings = {"data.train": [{"path": "set", "split": "test"}]}
    (source,) = settings_for_service(DistantService(tmp_path), tiny_spec(tmp_path), settings, tmp_path)["data.train"]
    shutil.rmtree(tmp_path / "set")
    assert trained_files(tmp_path, source) == ["data/test.jsonl"]
    notes = validate(tiny_spec(tmp_path, data={"train": source}), ()).notes
    assert list(notes) == ["Left out as other splits or as metadata: README.md, data/train.jsonl."]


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


def test_update_uploads_the_data_of_its_changes_and_the_code_of_its_milestone_job(tmp_path):
    fill(tmp_path, ["a.jsonl"])
    settings = {"changes": [{"at_step": 2, "set": {"data": {"train": "set"}}}]}
    settings |= {"milestone_job": {"command": ["true"], "workdir": "set"}}
    sent = settings_for_service(DistantService(tmp_path), tiny_spec(tmp_path), settings, tmp_path)
    shutil.rmtree(tmp_path / "set")
    assert trained_files(tmp_path, sent["changes"][0]["set"]["data.train"]) == ["a.jsonl"]
    assert (tmp_path / sent["milestone_job"]["workdir"] / "a.jsonl").exists()
