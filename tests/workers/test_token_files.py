"""The files of OLMo, llm.c and nanotron, copied or in place, and text in a column of another name."""

import csv
import gzip
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from everstep.api.uploading import _numbered
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.data import in_place, token_files, token_indexes
from everstep.workers.data.batches import Batches
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.data import all_batches, megatron, resolved, sequences, trained_text, write_lines
from tests.support.specs import start_run, tiny_spec

TEXTS = [list(range(start, start + length)) for start, length in [(1, 4), (10, 9), (30, 2), (40, 12), (300, 20)]]
ENDED, BEGUN = [[*text, 0] for text in TEXTS], [[0, *text] for text in TEXTS]


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 5)
    monkeypatch.setattr(token_indexes, "_SCANNED_TOKENS", 5)


def olmo(path, documents, dtype="<u4"):
    np.concatenate(documents).astype(dtype).tofile(path)


def llmc(path, documents, dtype="<u2", magic=20240520, version=1):
    tokens = np.concatenate(documents).astype(dtype)
    path.write_bytes(np.array([magic, version, len(tokens), *[0] * 253], "<i4").tobytes() + tokens.tobytes())


def nanotron(path, documents, dtype="<u2"):
    olmo(path, documents, dtype)
    ends = np.cumsum([len(document) for document in documents])
    path.with_suffix(".ds.index").write_bytes(struct.pack(f"<{len(ends)}Q", *ends))
    path.with_suffix(".ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{ends[-1]}\n")


FORMATS = {
    "olmo": (".npy", ENDED, olmo, "uint32"),
    "olmo-narrow": (".npy", ENDED, lambda *given: olmo(*given, "<u2"), "uint16"),
    "nanogpt": (".bin", ENDED, lambda *given: olmo(*given, "<u2"), "uint16"),
    "llmc-gpt2": (".bin", BEGUN, llmc, None),
    "llmc-llama3": (".bin", BEGUN, lambda *given: llmc(*given, "<u4", 20240801, 7), None),
    "nanotron": (".ds", TEXTS, nanotron, None),
    "nanotron-wide": (".ds", TEXTS, lambda *given: nanotron(*given, "<u4"), "uint32"),
}


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_tokens_and_documents_are_those_of_the_files(tmp_path, monkeypatch, name, is_in_place):
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 0 if is_in_place else 1 << 30)
    suffix, documents, write, dtype = FORMATS[name]
    (tmp_path / "set").mkdir()
    for shard, some in [("train_0", documents[:4]), ("train_1", documents[4:]), ("val_0", documents[:1])]:
        write(tmp_path / f"set/web_{shard}{suffix}", some)
    source, tokens = {"path": "set", "dtype": dtype}, np.concatenate(documents).tolist()

    def seen(**data):
        return list(sequences(*all_batches(resolved(tmp_path, source, **data))))

    ((ids, labels),) = seen(seq_len=len(tokens) - 1)
    assert [*ids, labels[-1]] == tokens
    assert [ids for ids, _ in seen(seq_len=len(tokens), separate_documents=True)] == documents
    assert sorted(ids for ids, _ in seen(pack=False)) == documents
    (origins,) = resolved(tmp_path, source, seq_len=len(tokens)).batches.origins(1)
    assert (origins[-1].path, origins[-1].document) == (f"{tmp_path}/set/web_train_1{suffix}", 1)
    assert bool(list((tmp_path / "cache").rglob("tokens.bin"))) != is_in_place


def test_trainer_finds_the_documents_of_a_file_in_place_without_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 0)
    llmc(tmp_path / "a.bin", BEGUN)
    config = start_run(tiny_spec(tmp_path, data={"train": "a.bin", "seq_len": 52, "separate_documents": True}))
    monkeypatch.delattr(Tokenizer, "of_run")
    assert [ids for ids, _ in sequences(Batches.of_run(config).of_step(1)[:1])] == BEGUN


def test_large_source_is_read_in_place_beside_a_copied_shard_of_the_same_size(tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 1500)
    for number, name in enumerate(["small", "large_0", "large_1"]):
        llmc(tmp_path / f"{name}.bin", [[number + 1] * 20])
    files = resolved(tmp_path, ["small.bin", "large_*"]).config.data.files
    assert [in_place.is_sampled(file) for file in files] == [False, True, True]


def test_first_id_may_look_like_the_start_of_gzip(tmp_path):
    olmo(tmp_path / "a.npy", [[0x8B1F, 8, 0]], "<u2")
    data, model = {"train": {"path": "a.npy", "dtype": "uint16"}}, {"overrides": {"vocab_size": 50_000}}
    config = start_run(tiny_spec(tmp_path, data=data, model=model))
    assert Batches.of_run(config).of_step(1).input_ids[0, :2].tolist() == [0x8B1F, 8]


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("name", "dtype", "make", "words"),
    [
        ("a.npy", None, lambda at: olmo(at, ENDED), "has no NumPy header .* a dtype, which seems to be uint32"),
        ("a.npy", "uint16", lambda at: olmo(at, ENDED), "seems to hold uint32, .* each id would become several"),
        ("a.npy", "uint16", lambda at: olmo(at, [range(70_000, 70_020)]), "seems to hold uint32"),
        ("a.npy", "uint32", lambda at: olmo(at, ENDED, "<u2"), "seems to hold uint16, .* its ids would be joined"),
        ("a.npy", "uint32", lambda at: olmo(at, ENDED, "<u8"), "seems to hold uint64"),
        ("a.npy", "uint32", lambda at: (olmo(at, ENDED), cut(at, 2)), "has 206 bytes, which is no whole number of"),
        ("a.npy", "uint32", lambda at: olmo(at, [range(320, 340)]), "has the id 331 as token 12, outside"),
        ("a.npy", "uint16", lambda at: np.save(at, [1, 2]), "holds int64 by its header, but its source's dtype is"),
        ("a.npy", "uint16", lambda at: at.write_text("version https://git-lfs.github.com/spec/v1\n"), "is only a Git"),
        ("a.npy.gz", "uint16", lambda at: at.write_bytes(gzip.compress(b"\1\0" * 9)), ".*unpack it if it has no head"),
        ("a.bin", "uint32", lambda at: llmc(at, BEGUN), "holds uint16 by its header"),
        ("a.bin", "uint32", lambda at: megatron(at, ENDED), "holds uint16 by its index"),
        ("a.bin", None, lambda at: llmc(at, BEGUN, version=2), "has version 2 of llm.c's header"),
        ("a.bin", None, lambda at: (llmc(at, BEGUN), cut(at, 2)), "is damaged .* says that it has 52 tokens"),
        ("a.ds", None, lambda at: olmo(at, TEXTS, "<u2"), "has no .ds.index beside it .* seems to be uint16"),
        ("a.ds", "uint32", lambda at: nanotron(at, TEXTS), "holds uint16 by its index"),
        ("a.ds", None, lambda at: (nanotron(at, TEXTS), cut(at, 2)), "is damaged .* where its .ds.index does"),
        ("a.jsonl", "uint16", lambda at: write_lines(at, [{"text": "a"}]), "is no .npy, .bin or .ds file"),
    ],
)
def test_wrong_dtype_or_damage_is_refused_by_validate(tmp_path, monkeypatch, name, dtype, make, words):
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 100)
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"^data.train: {tmp_path / name} {words}"):
        validate(tiny_spec(tmp_path, data={"train": {"path": name, "dtype": dtype}}), ())


@pytest.mark.parametrize("path", ["set", "set/a.ds", "set/*.ds", "set/a.ds.index"])
def test_loss_mask_of_nanotron_is_refused_by_name(tmp_path, path):
    (tmp_path / "set").mkdir()
    nanotron(tmp_path / "set/a.ds", TEXTS)
    (tmp_path / "set/a.ds.loss").write_bytes(bytes(47))
    with pytest.raises(InputError, match=r"^data\.train: .*a\.ds has a loss mask, a\.ds\.loss"):
        validate(tiny_spec(tmp_path, data={"train": path}), ())


def test_index_whose_documents_run_backwards_is_refused(tmp_path):
    nanotron(tmp_path / "a.ds", TEXTS)
    np.array([9, 4, 47], "<u8").tofile(tmp_path / "a.ds.index")
    with pytest.raises(InputError, match=r"a\.ds is damaged .* not as its \.ds\.index says"):
        resolved(tmp_path, "a.ds")


def test_upload_keeps_each_index_beside_its_tokens(tmp_path):
    names = _numbered([tmp_path / f"{'x' * 60}{suffix}" for suffix in (".bin", ".idx", ".ds", ".ds.index")])
    assert [name.replace("x" * 46, "") for name in names] == [
        *("00000000-.bin", "00000000-.idx", "00000002-x.ds", "00000002-x.ds.index")
    ]


PAIRS = [{"Body Text": "one", "fr": "un", "prompt": "?", "output": "!"}, {"Body Text": "two", "fr": "deux"}]


@pytest.fixture(params=["a.jsonl", "a.csv", "a.parquet"])
def table(request, tmp_path):
    write_lines(tmp_path / "a.jsonl", PAIRS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        (writer := csv.DictWriter(file, PAIRS[0], delimiter=";")).writeheader()
        writer.writerows(PAIRS)
    return request.param


def test_two_columns_of_one_file_are_two_sources(tmp_path, table):
    sources = [{"path": table, "text_column": column} for column in ("body_text", "fr")]
    run = resolved(tmp_path, sources, pack=False)
    assert sorted(trained_text(*all_batches(run)).split("\0")) == ["", "eux", "n", "ne", "wo"]
    (note,) = validate(tiny_spec(tmp_path, data={"train": sources[1]}), ()).notes
    assert note == "Columns that are not used: Body Text, prompt, output."


def test_column_that_is_missing_is_refused_with_those_that_are_there(tmp_path, table):
    with pytest.raises(InputError, match=r"has no `de` (column|field), only Body Text, fr.*text_column"):
        validate(tiny_spec(tmp_path, data={"train": {"path": table, "text_column": "de"}}), ())


@pytest.mark.parametrize(
    ("data", "words"),
    [({}, "a.txt has no columns, but its source gives a text_column"), ({"format": "chat"}, "does not go with data")],
)
def test_text_column_that_would_have_no_effect_is_refused(tmp_path, data, words):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(InputError, match=words):
        validate(tiny_spec(tmp_path, data={"train": {"path": "a.txt", "text_column": "fr"}, **data}), ())
