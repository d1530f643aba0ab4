"""Tells text, chats and tokens apart, for `data.format: auto`, and finds the columns that are not used."""

import contextlib
import itertools
from collections.abc import Iterable

from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.columns import TEXT_COLUMNS, kind_of, unused_columns
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import parse_records
from everstep.workers.data.streams import SampleEnded
from everstep.workers.storage.place import Place

_SAMPLE_BYTES = 1 << 18
_SAMPLE_FILES = 20
_SAMPLE_RECORDS = 100


def detect_kind(files: Iterable[Place], sample_bytes: int | None = None, wanted: str = "auto") -> DataKind | None:
    """By the first record. None if the sample ends before a record does. `wanted` is the spec's `data.format`."""
    if wanted in (DataKind.TEXT, DataKind.CHAT):
        return DataKind(wanted)
    found = _first_kind(files, sample_bytes)
    return DataKind.TOKENS if wanted == DataKind.TOKENS and found is not DataKind.LABELLED else found


def find_unused_columns(files: Iterable[Place], kind: DataKind) -> tuple[str, ...]:
    """Among the first records of the first files."""
    found: dict[str, None] = {}
    for file in itertools.islice(files, _SAMPLE_FILES):
        for names in _names(file):
            found |= dict.fromkeys(unused_columns(names, kind))
    return tuple(found)


def _first_kind(files: Iterable[Place], sample_bytes: int | None) -> DataKind | None:
    for file in files:
        kind = FileFormat.of(file.name).kind
        if kind in (Kind.TEXT, Kind.TOKENS):
            return DataKind.TEXT if kind is Kind.TEXT else DataKind.TOKENS
        try:
            records = read_records(file, TEXT_COLUMNS, sample_bytes)
            if found := next(parse_records(records, lambda record: kind_of(record.fields)), None):
                return found
        except SampleEnded:
            names = _names(file) if kind is Kind.PARQUET else []
            return kind_of(dict.fromkeys(names[0], "?")) if names else None
    return DataKind.TEXT


def _names(file: Place) -> list[list[str]]:
    kind, names = FileFormat.of(file.name).kind, list[list[str]]()
    with contextlib.suppress(SampleEnded):
        if kind in (Kind.PARQUET, Kind.ARROW):
            from everstep.workers.data.parquet_records import column_names  # pyarrow is slow to import

            names.append(column_names(file, _SAMPLE_BYTES))
        elif kind in (Kind.JSON, Kind.TABLE):
            records = read_records(file, TEXT_COLUMNS, _SAMPLE_BYTES)
            names += (list(record.fields) for record in itertools.islice(records, _SAMPLE_RECORDS))
    return names
