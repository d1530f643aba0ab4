"""From files to documents, tokens and batches."""

import json
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.runs.resolving import resolve
from everstep.workers.contract.data_config import SizePhase
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout, ceil_div
from everstep.workers.data import tokenising
from everstep.workers.data.batches import UNTRAINED
from everstep.workers.data.encoders import TextEncoder
from everstep.workers.data.fingerprints import fingerprint
from everstep.workers.data.order import shuffled
from everstep.workers.data.readers import read_documents
from everstep.workers.data.sources import list_files
from everstep.workers.data.timetable import rows_per_epoch
from everstep.workers.data.tokenising import tokenise
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.data import numbered, numbered_config
from tests.support.specs import SHARED, needs_shared, tiny_spec

LINES = '{"id": 1, "text": "Café\\none"}\n{"text": "two\u2028"}\n'
DOCUMENTS = ["Café\none", "two\u2028"]


def write(path, content="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tokens_of(*paths):
    return tokenise([fingerprint(path) for path in paths], TextEncoder(Tokenizer.of_bytes()))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("b.txt", ["b.txt"]),
        ("c[1].txt", ["c[1].txt"]),
        ("", ["a/x.jsonl", "a/y.txt", "b.txt", "c[1].txt"]),
        ("*.txt", ["b.txt", "c[1].txt"]),
        ("**/*.txt", ["a/y.txt", "b.txt", "c[1].txt"]),
        ("**", ["a/x.jsonl", "a/y.txt", "b.txt", "c[1].txt"]),
        ("[a]", ["a/x.jsonl", "a/y.txt"]),
    ],
)
def test_file_folder_or_glob_gives_its_visible_files_in_order(tmp_path, source, names):
    root = tmp_path / "data [v2]"
    for name in ("c[1].txt", "b.txt", "a/y.txt", "a/x.jsonl", ".DS_Store", ".git/config"):
        write(root / name)
    assert list_files(str(root / source)) == [root / name for name in names]


def test_links_are_followed_and_no_file_comes_twice(tmp_path):
    data = write(tmp_path / "data/a.txt").parent
    write(tmp_path / "far/b.txt")
    for name, target in (("far", tmp_path / "far"), ("loop", data), ("same.txt", data / "a.txt")):
        (data / name).symlink_to(target)
    assert list_files(str(data)) == [data / "a.txt", data / "far/b.txt"]


def test_folder_that_cannot_be_listed_is_refused_rather_than_left_out(tmp_path, monkeypatch):
    def deny(_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "listdir", deny)  # modes do not stop root
    with pytest.raises(InputError, match="Permission denied"):
        list_files(str(tmp_path))


@pytest.mark.parametrize("read", [fingerprint, lambda path: list(read_documents(path))])
def test_pipe_is_refused_rather_than_waited_for(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        read(tmp_path / "pipe")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_line_ends_do_not_change_the_documents(tmp_path, encoding, newline):
    for name, content, documents in (("a.txt", "Café\n\nend\n", ["Café\n\nend\n"]), ("a.jsonl", LINES, DOCUMENTS)):
        path = write(tmp_path / name, content.replace("\n", newline).encode(encoding))
        assert list(read_documents(path)) == documents


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", " Cafe\u0301\xa0👩‍🎨 \n\n", [" Cafe\u0301\xa0👩‍🎨 \n\n"]),
        ("a.JSONL", LINES.strip(), DOCUMENTS),
        ("a.json", f'\n{LINES}  \n{{"text": ""}}\n', DOCUMENTS),
        ("a.ndjson", f"\ufeff{LINES}\ufeff{LINES}", DOCUMENTS * 2),
        ("a.jsonl", '{"Text": " a\tb "}', [" a\tb "]),
    ],
)
def test_documents_are_kept_to_the_letter(tmp_path, name, content, documents):
    assert list(read_documents(write(tmp_path / name, content))) == documents


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "fine\ncafé".encode("cp1252"), "a.txt line 2 is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "holds NUL bytes"),
        ("a.txt", " \n", "is empty"),
        ("a.zip", "PK", r"is a \.zip file"),
        ("a.jsonl", LINES + '{"text": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", '"a"', "not a JSON object"),
        ("a.jsonl", '{"messages": []}', "no `text` field, only messages"),
        ("a.jsonl", '{"text": null}', "has null as its `text`"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a surrogate pair"),
    ],
)
def test_bad_data_is_refused_by_file_and_line(tmp_path, name, content, words):
    with pytest.raises(InputError, match=f"data.train: .*{words}"):
        tokens_of(write(tmp_path / name, content))


def test_same_content_is_tokenised_once_wherever_it_lies(tmp_path, monkeypatch):
    first = tokens_of(write(tmp_path / "a.txt", "once"))
    assert bytes(tokens_of(write(tmp_path / "a.txt", "changed")).tokens.tolist()) == b"changed\0"
    monkeypatch.delattr(Tokenizer, "encode_pieces")
    assert tokens_of(write(tmp_path / "b.txt", "once")).folder == first.folder


@pytest.mark.parametrize("name", ["tokens.bin", "index.json"])
def test_cache_that_was_cut_short_is_built_again(tmp_path, name):
    path = write(tmp_path / "a.txt", name)
    os.truncate(tokens_of(path).folder / name, 4)
    assert bytes(tokens_of(path).tokens.tolist()) == f"{name}\0".encode()


def test_file_that_changed_after_its_fingerprint_is_not_cached(tmp_path):
    file = fingerprint(write(tmp_path / "a.txt", "before"))
    write(tmp_path / "a.txt", "and after")
    with pytest.raises(InputError, match="has changed"):
        tokenise([file], TextEncoder(Tokenizer.of_bytes()))


def test_documents_lie_end_to_end_across_files_and_bundles(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_PART_CHARACTERS", 9)
    cache = tokens_of(write(tmp_path / "a.jsonl", LINES), write(tmp_path / "b.txt", "three"))
    assert bytes(cache.tokens.tolist()).decode().split("\0") == [*DOCUMENTS, "three", ""]
    assert np.fromfile(cache.folder / "ends.bin", "<u8").tolist() == [10, 17, 23]


@given(st.integers(1, 300), st.integers(0, 2**63 - 1), st.integers(0, 3))
def test_order_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(position, size, seed, epoch) for position in range(size)) == list(range(size))


def test_order_differs_by_seed_and_epoch_and_stays_as_stored_runs_know_it():
    orders = [[shuffled(at, 8, seed, epoch) for at in range(8)] for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert orders == [[6, 5, 3, 2, 1, 7, 4, 0], [2, 7, 3, 1, 4, 6, 5, 0], [4, 6, 7, 1, 2, 0, 5, 3]]


def numbered_batches(token_count, seq_len, batch_size, epochs, seed=0):
    """Each token is its own place in the corpus."""
    rows = epochs * rows_per_epoch(token_count, seq_len)
    data = numbered_config([token_count], seq_len, sizes=(SizePhase(1, batch_size),), row_limit=rows)
    return numbered(data, seed), ceil_div(rows, batch_size)


SIZES = st.integers(2, 120), st.integers(1, 12), st.integers(1, 9), st.integers(1, 3)


@given(*SIZES, st.integers(0, 9))
def test_every_token_that_follows_another_is_trained_once_an_epoch(token_count, seq_len, batch_size, epochs, seed):
    batches, steps = numbered_batches(token_count, seq_len, batch_size, epochs, seed)
    made = [batches.of_step(step) for step in range(1, steps + 1)]
    inputs, labels = np.concatenate([b.input_ids for b in made]), np.concatenate([b.labels for b in made])
    for epoch in np.split(labels, epochs):
        assert sorted(epoch[epoch != UNTRAINED]) == list(range(1, token_count))
    assert (labels == inputs + 1)[labels != UNTRAINED].all()
    assert [len(batch) for batch in made] == [batch_size] * (steps - 1) + [len(labels) % batch_size or batch_size]


@given(*SIZES, st.integers(1, 5))
def test_rows_of_the_replicas_make_up_the_global_batch(token_count, seq_len, batch_size, epochs, dp):
    batches, steps = numbered_batches(token_count, seq_len, batch_size, epochs)
    for step in (1, steps):
        parts = [batches.of_step(step, Layout(dp=dp).replica_rows(batch_size, replica)) for replica in range(dp)]
        for name in ("input_ids", "labels", "position_ids"):
            whole = getattr(batches.of_step(step), name)
            assert np.array_equal(np.concatenate([getattr(part, name) for part in parts]), whole)


def test_short_batch_is_padded_with_rows_that_train_nothing():
    batches, steps = numbered_batches(token_count=21, seq_len=4, batch_size=4, epochs=1)
    last = batches.of_step(steps)
    assert (len(last), len(last.padded(4)), last.padded(4).trained_tokens) == (1, 4, 4)


@needs_shared
def test_one_epoch_of_web_text_trains_every_document(tmp_path):
    path = SHARED / "data/corpora/c4_demo.jsonl"
    resolved = resolve(tiny_spec(tmp_path, data={"train": str(path), "seq_len": 512}, train={"steps": None}), ())
    expected = b"".join(json.loads(line)["text"].encode() + b"\0" for line in path.read_bytes().splitlines())
    assert bytes(tokens_of(path).tokens.tolist()) == expected
    batches = resolved.batches
    labels = np.concatenate([batches.of_step(step + 1).labels for step in range(resolved.config.train.steps)])
    assert Counter(labels[labels != UNTRAINED].tolist()) == Counter(expected[1:])
