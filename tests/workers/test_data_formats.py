"""Files as people save them give the clean file's documents, or a message with file, line and cause."""

import csv
import gzip
import io
import itertools
import json
import random
import tracemalloc

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from everstep.workers.contract.errors import InputError
from everstep.workers.data import json_records, parquet_records, table_records, tokenizer
from everstep.workers.data.encoders import TextEncoder
from everstep.workers.data.fingerprints import fingerprint
from everstep.workers.data.readers import read_documents
from everstep.workers.data.tokenising import tokenise
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.remote_path import RemotePath

DOCUMENTS = ["Café, au lait; oui", 'She said "hi"\n\nand\tleft \\', " [😀] {} "]
RECORDS = [{"id": number, "text": text, "tags": [None, -1.5e-9]} for number, text in enumerate(DOCUMENTS)]


def table(separator, header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n", **options).writerows([header, *enumerate(DOCUMENTS)])
    return file.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


TEXTS = {
    "lines.jsonl": "\n" + "\n\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": "\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace('"text"', '"Text"') + "\n",
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": table(","),
    "semicolons.CSV": "sep=;\n" + table(";", ("ID", " TEXT ")) + ";\n\n",
    "quoted.csv": "\n,\n" + table(",", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table("\t"),
}
FILES = {name: text.encode() for name, text in TEXTS.items()} | {
    "a.parquet": parquet({"id": [1, 2, 3], "Text": DOCUMENTS}, row_group_size=2)
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstd}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", TEXTS)
def test_encoding_and_line_ends_change_no_format(save, name):
    for encoding, newline, suffix in itertools.product(["utf-8-sig", "utf-16"], ["\r\n", "\r"], PACKERS):
        content = PACKERS[suffix](TEXTS[name].replace("\n", newline).encode(encoding))
        assert list(read_documents(save(name + suffix, content))) == DOCUMENTS


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("suffix", PACKERS)
def test_each_format_is_read_from_disk_and_from_a_store(save, tmp_path, name, suffix):
    content = PACKERS[suffix](FILES[name])
    remote = RemotePath("memory://formats", (tmp_path.name, name + suffix))
    fsspec.filesystem("memory").pipe_file(str(remote), content)
    for path in (save(name + suffix, content), remote):
        assert list(read_documents(path)) == list(read_documents(path, 1000)) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt.GZ", gzip.compress(b"one\r\n") + gzip.compress(b"two"), ["one\ntwo"]),
        ("a.jsonl.zstd", zstd(b'{"text": "a"}\n') + zstd(b'{"text": "b"}'), ["a", "b"]),
        ("unpacked.jsonl.gz", '{"text": "a"}', ["a"]),
        ("pandas.parquet.gzip", parquet({"text": ["a", " "]}, compression="gzip"), ["a"]),
        ("category.parquet", parquet({"text": pa.array(["a", "a"]).dictionary_encode()}), ["a", "a"]),
        ("one-column.csv", 'text\na, b; c\n"d, e"\ntext\nNA\n007\n', ["a, b; c", "d, e", "text", "NA", "007"]),
        ("joined.csv", "\ufeffid,text\n1,a\n\ufeffid,text\n2,b\nid,text\n3,\n", ["a", "b"]),
        ("spaced.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("unquoted.tsv", 'text\tid\na 5" nail, bent\t1\n', ['a 5" nail, bent']),
        ("long.csv", "id,text\n1," + "a" * 200_000, ["a" * 200_000]),
        ("as-typed.csv", "id,text\n1,Cafe\u0301\xa0<b>\n", ["Cafe\u0301\xa0<b>"]),
        ("comma.json", '[{"text": "a"},]', ["a"]),
        ("empty.json", "[ ]", []),
        ("empty.csv", "\n", []),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_documents_are_those_of_the_clean_file(save, name, content, documents):
    assert list(read_documents(save(name, content))) == documents


@pytest.mark.parametrize("name", ["array.json", "indented.json", "lines.jsonl"])
def test_json_may_be_cut_into_blocks_anywhere(save, monkeypatch, name):
    path = save(name, TEXTS[name])
    for size in range(1, 100):
        monkeypatch.setattr(json_records, "_BLOCK_CHARACTERS", size)
        assert list(read_documents(path)) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', "line 4 is not valid JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2 is not valid JSON .Expecting ','"),
        ("a.json", '[{"text": "a"},\n', "line 2 ends the file inside its array"),
        ("a.json", '[{"text": "a"}]\n[]', "line 2 goes on after"),
        ("a.json", '[\n"a"]', "line 2 is not a JSON object"),
        ("a.json", '[\n{"Text": "a", "TEXT": "b"}]', "line 2 has 2 fields that may be `text`"),
        ("a.csv", "\nid;body\n1;a", "line 2 is the header, and has no `text` column, only id, body"),
        ("a.csv", "My export,\nid,text\n1,a", r"line 1 is the header, .* only My export\. .* Remove any title"),
        ("a.csv", "text,text\na,b", "line 1 is the header, and has 2 columns"),
        ("a.csv", "text,a;text\nb,c;d", "line 1 is the header, and may be split at ',' or ';'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d', "line 4 has 3 cells, but the header has 2"),
        ("a.csv", "id,text\n1,a\nb", "line 3 has 1 cell, but"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 starts a row with a quote that is not closed"),
        ("a.tsv", 'id\ttext\n1\t"Go," he said', "line 2 starts a row with more text after a closing quote"),
        ("a.csv", "text\na".encode("utf-16-le"), "line 1 holds NUL bytes"),
        ("a.csv.gz", gzip.compress("text\na\ncafé\n".encode("cp1252")), "line 3 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(FILES["lines.jsonl"])[:-12], "is damaged or cut short"),
        ("a.jsonl.zst", zstd(FILES["lines.jsonl"])[:-4], "is damaged or cut short"),
        ("a.jsonl", zstd(b"{}"), "is compressed. Add .zst"),
        ("a.jsonl (1).gz", gzip.compress(b'{"text": "a"}'), "starts like JSON"),
        *((name, b'{"text": "a"}', "starts like JSON") for name in ("a.jsonlines", "a.jsonl.1", "a.NDJSON~")),
        ("a.npy.gz", gzip.compress(b"a"), "is a .npy file"),
        ("a.parquet", FILES["a.parquet"][:-9], "is damaged or cut short"),
        ("a.parquet", FILES["a.parquet"].replace(b"Text", b"T\xffxt"), "is damaged or cut short"),
        ("a.parquet", parquet({"body": ["a"]}), "has no `text` column, only body"),
        ("a.parquet", parquet({"text": ["a", "b", None]}, row_group_size=2), "row 3 has null as its `text`"),
        ("a.parquet", parquet({"text": pa.array([b"\xff"]).view(pa.string())}), "row 1 is not UTF-8"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_ambiguous_or_damaged_file_is_refused_with_place_and_cause(save, name, content, words):
    path = save(name, content)
    with pytest.raises(InputError, match=words) as refusal:
        list(read_documents(path))
    assert str(refusal.value).startswith(f"data.train: {path} ")


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.json", "a.json.zst", "a.parquet"])
def test_large_file_is_never_held_whole(save, monkeypatch, name):
    monkeypatch.setattr(parquet_records, "_BUFFER_BYTES", 1 << 16)
    texts = [random.Random(seed).randbytes(4000).hex() for seed in range(1000)]
    if name == "a.parquet":
        content = parquet({"text": texts}, use_dictionary=False, write_batch_size=8, data_page_size=1 << 16)
    else:
        content = PACKERS[name.removeprefix("a.json")](json.dumps([{"text": text} for text in texts]).encode())
    path = save(name, content)
    assert list(read_documents(path)) == texts
    assert peak_bytes(lambda: sum(map(len, read_documents(path)))) < 2 << 20


BOMBS = [("a.txt", b"", b" "), ("a.jsonl", b'{"text": "', b"a"), ("a.json", b'[{"text": "', b"a"), ("a.csv", b"", b"a")]


@pytest.mark.parametrize(("name", "start", "filler"), [*BOMBS, ("a.json", b"", b"\n"), ("a.parquet", b"PAR1", b"a")])
def test_sample_of_a_decompression_bomb_is_small_and_not_taken_for_empty(save, name, start, filler):
    path = save(f"{name}.zst", zstd(start + filler) + zstd(filler * (1 << 20)) * 10_000)
    assert list(read_documents(path, 1 << 16)) == [""]
    assert peak_bytes(lambda: list(read_documents(path, 1 << 16))) < 2 << 20


@pytest.mark.parametrize(("name", "start", "filler"), BOMBS)
def test_endless_document_is_refused_before_it_fills_the_memory(save, monkeypatch, name, start, filler):
    monkeypatch.setattr(tokenizer, "_MAX_PIECE_CHARACTERS", 100_000)
    for module in (json_records, table_records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 100_000)
    with pytest.raises(InputError, match=r"of over [\d,]+ characters"):
        tokens_of(save(f"{name}.gz", gzip.compress(start + filler * 1_000_000)))


def test_sample_of_parquet_opens_no_huge_page_and_ends_among_blank_rows(save, monkeypatch):
    monkeypatch.setattr(parquet_records, "_SAMPLE_CHUNK_BYTES", 1000)
    for texts in (["a" * 2000], [""] * 2000 + [None]):
        assert list(read_documents(save("a.parquet", parquet({"text": texts})), 1 << 16)) == [""]


def tokens_of(path):
    return tokenise([fingerprint(path)], TextEncoder(Tokenizer.of_bytes()))


def test_equal_bytes_that_are_read_differently_are_cached_apart(save):
    content = gzip.compress(b'{"text": "a"}')
    assert bytes(tokens_of(save("a.jsonl.gz", content)).tokens.tolist()) == b"a\0"
    assert bytes(tokens_of(save("a.txt.gz", content)).tokens.tolist()) == b'{"text": "a"}\0'


@pytest.mark.parametrize("name", ["a" * 60 + ".csv.gz", "a." + "b" * 60 + ".gz"])
def test_name_that_an_upload_shortened_is_read_alike(save, name):
    content = gzip.compress(b"text\nabc")
    assert tokens_of(save(name, content)).folder == tokens_of(save(f"00000000-{name[-50:]}", content)).folder
