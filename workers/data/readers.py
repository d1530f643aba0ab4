"""Reads documents: a text file is one, and the other formats have one in each record's `text`."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from everstep.workers.data.columns import TEXT, TEXT_COLUMNS, check_text_record
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.json_records import read_json
from everstep.workers.data.records import DataError, Record, parse_records, spellings, why_not_one
from everstep.workers.data.streams import SampleEnded, open_text
from everstep.workers.data.table_records import read_table
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

_MAX_BYTES_A_CHARACTER = 4
_BLOCK_CHARACTERS = 1 << 20
_NAME_OF_JSON = re.compile(r"\.(nd)?json", re.IGNORECASE)
_START_OF_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_documents(source: Path | StoragePath, max_characters: int = -1, column: str | None = None) -> Iterator[str]:
    """Blank documents are left out. A record that has more to train than its text is refused, unless `column` is given.

    `max_characters` makes it a quick look at about that much of the file. If the look ends before the file does, its
    last document is cut short or empty, so that the file is not taken for one that holds nothing.
    """
    path = storage_path(source)
    sample_bytes = None if max_characters < 0 else max_characters * _MAX_BYTES_A_CHARACTER
    if FileFormat.of(path.name).kind is Kind.TEXT:
        documents = _whole(path, max_characters)
    else:
        records = read_records(path, [column] if column else TEXT_COLUMNS, sample_bytes)
        documents = parse_records(records, functools.partial(_text_of, column=column) if column else _checked_text_of)
    try:
        yield from (document for document in documents if document.strip())
    except SampleEnded:
        yield ""


def read_records(path: StoragePath, columns: Sequence[str], sample_bytes: int | None) -> Iterator[Record]:
    """A table or a Parquet file must have one of `columns`, and its other columns may be left out."""
    file_format = FileFormat.of(path.name)
    kind, suffix = file_format.kind, file_format.suffix.lower()
    if kind is Kind.UNSUPPORTED:
        raise DataError(
            f"{path} is a {suffix} file, which is not supported yet. "
            "Convert it to plain text, or to JSON Lines, CSV or Parquet with a `text` field."
        )
    if kind is Kind.TOKENS:
        raise DataError(
            f"{path} is a {suffix} file, which holds tokens, and no text or chats. "
            "Make it a source of its own, and leave data.format at auto."
        )
    if kind in (Kind.PARQUET, Kind.ARROW):
        from everstep.workers.data.parquet_records import read_arrow, read_parquet  # pyarrow is slow to import

        yield from (read_parquet if kind is Kind.PARQUET else read_arrow)(path, columns, sample_bytes)
    else:
        with open_text(path, sample_bytes) as file:
            yield from read_table(path, file, columns) if kind is Kind.TABLE else read_json(path, file)


def read_blocks(path: StoragePath, characters: int = _BLOCK_CHARACTERS) -> Iterator[str]:
    """Plain text, that many characters at a time."""
    file_format = FileFormat.of(path.name)
    packed = file_format.compression_suffix
    may_be_misnamed = file_format.suffix.lower() != ".txt" and (packed or _NAME_OF_JSON.search(path.name))
    with open_text(path, None) as file:
        for number, block in enumerate(iter(lambda: file.read(characters), "")):
            if "\0" in block:
                raise DataError(f"{path} holds NUL bytes, so it is not UTF-8 text. Remove it, or save it as such.")
            if not number and may_be_misnamed and _START_OF_JSON.match(block):
                raise DataError(
                    f"{path} starts like JSON, but its name does not say so. "
                    f"End the name with .jsonl{packed}, or with .txt{packed} to train on it as it stands."
                )
            yield block


def _whole(path: StoragePath, max_characters: int) -> Iterator[str]:
    text = "".join(read_blocks(path)) if max_characters < 0 else next(read_blocks(path, max_characters), "")
    if len(text) == max_characters and text.isspace():
        raise SampleEnded
    yield text


def _checked_text_of(record: Record) -> str:
    return _text_of(record) if len(record.fields) == 1 or check_text_record(record.fields) else ""


def _text_of(record: Record, column: str = TEXT) -> str:
    position = record.position
    keys = [column] if column in record.fields else spellings(column, record.fields)
    if len(keys) != 1:
        raise position.error(why_not_one(column, record.fields, "field"))
    text = record.fields[keys[0]]
    if not isinstance(text, str):
        shown = json.dumps(text, default=repr)[:40]
        raise position.error(f"has {shown} as its `{column}`. Give a string, or remove the {position.unit}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise position.error(f"has half of a surrogate pair in its `{column}`. Repair or remove the line.") from None
    return text
