"""Tokenising in parts, and tokens that come ready-made."""

import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pytest

from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.data import file_batches, token_cache, token_files, tokenising, tokenizer
from everstep.workers.data.encoders import ChatEncoder, TextEncoder
from everstep.workers.data.fingerprints import fingerprints
from everstep.workers.data.parts import Tokenising, map_here
from everstep.workers.data.token_cache import TokenCache
from everstep.workers.data.tokenising import tokenise
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.data import TEMPLATE, all_batches, chat, megatron, resolved, sequences, write_lines
from tests.support.specs import tiny_spec

TEXT = TextEncoder(Tokenizer.of_bytes())
CHAT = ChatEncoder(Tokenizer.of_bytes().with_chat_template(TEMPLATE))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=[TEXT, CHAT], ids=["text", "chats"])
def work(request, tmp_path, monkeypatch):
    """Files and their encoder, in many parts."""
    monkeypatch.setattr(tokenising, "_PART_CHARACTERS", 500)
    monkeypatch.setattr(tokenizer, "_PIECE_CHARACTERS", 100)
    records = [{"text": f"word {n} " * n} if request.param is TEXT else chat("q", f"{n}") for n in range(1, 12)]
    paths = [write_lines(tmp_path / f"{name}.jsonl", some) for name, some in enumerate([records, [], records[::-1]])]
    if request.param is TEXT:
        (tmp_path / "long.txt").write_text(" ".join(map(str, range(400))))
        paths.insert(1, str(tmp_path / "long.txt"))
    return fingerprints(paths), request.param


def content(cache):
    flags = None if cache.trained is None else cache.trained.tolist()
    return cache.tokens.tolist(), cache.ends.tolist(), flags, cache.file_ends


class Elsewhere:
    """Everything goes through pickle, as on its way to another node. It is cut off after `limit` parts."""

    def __init__(self, limit=None):
        self.limit, self.count = limit, 0

    def __call__(self, function, parts):
        for part in parts:
            if self.count == self.limit:
                raise KeyboardInterrupt
            self.count += 1
            yield pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(part)))


def test_interrupted_work_goes_on_where_it_stopped(work, tmp_path, monkeypatch):
    whole, seen = Elsewhere(), []
    expected = content(tokenise(*work, Tokenising(whole, seen.append)))
    assert [progress.share for progress in seen] == sorted(progress.share for progress in seen)
    assert (whole.count > 5, seen[0].share < 0.5, seen[-1].share, seen[-1].tokens) == (True, True, 1, len(expected[0]))
    for done in range(1, whole.count):
        monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / f"cache-{done}"))
        with pytest.raises(KeyboardInterrupt):
            tokenise(*work, Tokenising(Elsewhere(done)))
        for path in (tmp_path / f"cache-{done}").glob("tokens/*/*.bin"):  # as a kill in the next write leaves them
            path.write_bytes(path.read_bytes() + b"torn")
        assert content(tokenise(*work, Tokenising(rest := Elsewhere()))) == expected
        assert rest.count == whole.count - done


def on_nodes(limit):
    """They read that many batches, each through pickle, and can then read no more."""

    def map_files(function, batches, on_wait):
        for batch in batches[:limit]:
            on_wait()
            yield pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(batch)), map_here)

    return map_files


@pytest.mark.parametrize("limit", [1, None])
def test_files_that_nodes_read_give_the_same_cache_and_the_service_reads_only_the_rest(
    work, tmp_path, monkeypatch, limit
):
    monkeypatch.setattr(file_batches, "_BATCH_BYTES", 100)
    alone = tokenise(*work, Tokenising(every := Elsewhere()))
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "shared"))
    seen = []
    spread = tokenise(*work, Tokenising(rest := Elsewhere(), seen.append, on_nodes(limit)))
    assert (content(spread), spread.digest, spread.ids.tolist()) == (content(alone), alone.digest, alone.ids.tolist())
    assert 1 < rest.count < every.count if limit else rest.count == 1  # the last part is empty
    assert [progress.share for progress in seen] == sorted(progress.share for progress in seen)
    assert not (spread.folder / "batches").exists()


def test_nodes_hash_the_files(work, monkeypatch):
    monkeypatch.setattr(file_batches, "_BATCH_BYTES", 100)
    paths = [file.path for file in work[0]]
    hashed = file_batches.hashed_on_nodes(paths, Tokenising(map_files=on_nodes(None)))
    monkeypatch.setattr("everstep.workers.data.fingerprints._sha256", None)
    assert fingerprints(paths, hashed) == work[0]


def test_file_that_changes_while_it_is_read_leaves_nothing_of_that_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_PART_CHARACTERS", 1)
    monkeypatch.setattr(token_cache, "_SAVE_EVERY_SECONDS", 0)
    files = fingerprints([write_lines(tmp_path / "a.jsonl", [{"text": "old"}] * 5)])
    write_lines(tmp_path / "a.jsonl", [{"text": "newer"}] * 5)
    with pytest.raises(InputError, match="has changed"):
        tokenise(files, TEXT, Tokenising(Elsewhere()))
    write_lines(tmp_path / "a.jsonl", [{"text": "old"}] * 5)
    assert bytes(tokenise(files, TEXT).tokens.tolist()) == b"old\0" * 5


def test_one_large_text_file_is_never_held_whole(tmp_path):
    (tmp_path / "a.txt").write_text("some words " * 6_000_000)
    files = fingerprints([str(tmp_path / "a.txt")])
    tracemalloc.start()
    try:
        assert tokenise(files, TEXT).ends.tolist() == [66_000_001]
        assert tracemalloc.get_traced_memory()[1] < 33_000_000
    finally:
        tracemalloc.stop()


def test_cache_of_an_earlier_version_still_names_its_documents(tmp_path):
    files = fingerprints([write_lines(tmp_path / f"{name}.jsonl", [{"text": name}] * 2) for name in "ab"])
    folder = tokenise(files, TEXT).folder
    (folder / "index.json").write_text(json.dumps({"version": 1, "dtype": "<u2", "tokens": 8, "documents": 4}))
    assert [TokenCache.open(folder).locate(at, files) for at in range(4)] == list(itertools.product(files, (1, 2)))


DOCUMENTS = [[5, 6, 330, 0], [7, 8, 9, 0], [300, 1, 2, 0]]


@pytest.mark.parametrize("name", ["flat.npy", "rows.npy", "m/a", "m/a.bin", "m/a.idx", "m", "wide"])
def test_ready_made_tokens_are_trained_as_they_are(tmp_path, monkeypatch, name):
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 5)
    np.save(tmp_path / "flat.npy", np.array(DOCUMENTS, ">i8").flatten())
    np.save(tmp_path / "rows.npy", np.array(DOCUMENTS, np.uint16))
    (tmp_path / "m").mkdir()
    megatron(tmp_path / "m/a", DOCUMENTS)
    megatron(tmp_path / "wide", DOCUMENTS, dtype="<i4", code=4)
    ((ids, labels),) = sequences(*all_batches(resolved(tmp_path, name, seq_len=11)))
    assert [*ids, labels[-1]] == np.ravel(DOCUMENTS).tolist()
    assert sorted(ids for ids, _ in sequences(*all_batches(resolved(tmp_path, name, pack=False)))) == sorted(DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.npy", lambda path: np.save(path, [1, 331]), "has the id 331 as token 2, outside .* vocabulary of 331"),
        ("a.npy", lambda path: np.save(path, [-100, 1]), "has the id -100 as token 1"),
        ("a.npy", lambda path: np.save(path, [1.0, 2.0]), "holds float64"),
        ("a.npy", lambda path: np.save(path, np.array([[1], 2], object)), "holds object"),
        ("a.npy", lambda path: path.write_text("1 2 3 4 5"), "has no NumPy header"),
        ("a.npy", lambda path: (np.save(path, [1, 2]), path.write_bytes(path.read_bytes()[:-1])), "is damaged or cut"),
        ("a.bin", lambda path: path.write_bytes(b"abcd"), "has no llm.c header, and no .idx beside it"),
        ("a.idx", lambda path: (megatron(path, DOCUMENTS), path.write_text("other")), "is not a Megatron index"),
        (
            "a.idx",
            lambda path: (megatron(path, DOCUMENTS), path.write_bytes(path.read_bytes()[:-8])),
            "is damaged or cut",
        ),
    ],
)
def test_bad_tokens_are_refused_by_validate(tmp_path, name, make, words):
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"^data.train: {tmp_path / name} {words}"):
        validate(tiny_spec(tmp_path, data={"train": name}), ())


def test_tokens_that_are_fewer_than_their_index_says_are_refused(tmp_path):
    megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / "a.bin").write_bytes((tmp_path / "a.bin").read_bytes()[:-2])
    with pytest.raises(InputError, match=r"a\.bin is damaged or cut short"):
        resolved(tmp_path, "a")
