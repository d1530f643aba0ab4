"""Tells text, chats, preferences and tokens apart, for `data.format: auto`, and finds the columns that are not used."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from everstep.workers.contract.data_config import DataKind, FileOptions
from everstep.workers.data.columns import TEXT, TEXT_COLUMNS, kind_of, mapped, unused_columns
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import DataError, Position, Record, parse_records, spellings
from everstep.workers.data.streams import SampleEnded
from everstep.workers.storage.path import StoragePath

_SAMPLE_BYTES = 1 << 18
_SAMPLE_FILES = 20
_SAMPLE_RECORDS = 100


def check_options(files: Sequence[str], options: FileOptions) -> None:
    """Refuses one that would have no effect."""
    formats = [FileFormat.of(file) for file in files]
    if options.text_column and not any(one.has_records for one in formats):
        raise DataError(f"{files[0]} has no columns, but its source gives a text_column. Remove that.")
    if options.columns and not any(one.has_records for one in formats):
        raise DataError(f"{files[0]} has no columns, but its source gives `columns`. Remove that.")
    if options.dtype and formats[0].kind is not Kind.TOKENS:
        raise DataError(f"{files[0]} is no .npy, .bin or .ds file, but its source gives a dtype. Remove that.")


def detect_kind(
    files: Iterable[StoragePath],
    sample_bytes: int | None = None,
    wanted: str = "auto",
    options: FileOptions = FileOptions(),
) -> DataKind | None:
    """By the first record. None if the sample ends before a record does. `wanted` is the spec's `data.format`."""
    if options.text_column:
        return DataKind.TEXT
    if wanted in (DataKind.TEXT, DataKind.CHAT):
        with contextlib.suppress(DataError):  # which the reader of that format explains
            found = _first_kind(files, sample_bytes, options, prefers_text=wanted == DataKind.TEXT)
            if found and found.is_preference:
                return found
        return DataKind(wanted)
    found = _first_kind(files, sample_bytes, options)
    if options.columns and found and not found.has_chats:
        return DataKind.CHAT
    return DataKind.TOKENS if wanted == DataKind.TOKENS and found is not DataKind.LABELLED else found


def find_unused_columns(files: Iterable[StoragePath], kind: DataKind, options: FileOptions) -> tuple[str, ...]:
    """Among the first records of the first files."""
    column = options.text_column

    def unused(record: Record) -> list[str]:
        if column is None:
            return unused_columns(mapped(record.fields, options.columns), kind)
        return [name for name in record.fields if name.strip() and name not in spellings(column, record.fields)]

    found: dict[str, None] = {}
    for file in itertools.islice(files, _SAMPLE_FILES):
        for columns in parse_records(_first_records(file, kind, [column] if column else _columns(options)), unused):
            found |= dict.fromkeys(columns)
    return tuple(found)


def _columns(options: FileOptions) -> list[str]:
    return [*options.mapped_columns, *TEXT_COLUMNS]


def _first_kind(
    files: Iterable[StoragePath], sample_bytes: int | None, options: FileOptions, prefers_text: bool = False
) -> DataKind | None:
    def of_record(record: Record) -> DataKind:
        fields = mapped(record.fields, options.columns)
        return DataKind.TEXT if prefers_text and spellings(TEXT, fields) else kind_of(fields)

    for file in files:
        kind = FileFormat.of(file.name).kind
        if kind in (Kind.TEXT, Kind.TOKENS):
            return DataKind.TEXT if kind is Kind.TEXT else DataKind.TOKENS
        try:
            kinds = parse_records(read_records(file, _columns(options), sample_bytes), of_record)
            if found := next(kinds, None):
                return _preference_among(kinds) or found if found is DataKind.CHAT else found
        except SampleEnded:
            names = _unread_columns(file) if kind is Kind.PARQUET else {}
            return next(parse_records([Record(names, Position(file, 1, "row"))], of_record)) if names else None
    return DataKind.TEXT


def _preference_among(kinds: Iterable[DataKind]) -> DataKind | None:
    """A first record that lacks its label must not turn a run of KTO into one of SFT."""
    with contextlib.suppress(SampleEnded, DataError):
        return next((kind for kind in itertools.islice(kinds, _SAMPLE_RECORDS) if kind.is_preference), None)
    return None


def column_names(file: StoragePath, sample_bytes: int | None) -> list[str]:
    """Of a Parquet or Arrow file, whose reader gives only the columns that it is asked for. Of others, none."""
    if FileFormat.of(file.name).kind not in (Kind.PARQUET, Kind.ARROW):
        return []
    from everstep.workers.data import parquet_records  # pyarrow is slow to import

    return parquet_records.column_names(file, sample_bytes)


def _unread_columns(file: StoragePath) -> dict[str, object]:
    try:
        return dict.fromkeys(column_names(file, _SAMPLE_BYTES), "?")
    except SampleEnded:
        return {}


def _first_records(file: StoragePath, kind: DataKind, columns: Sequence[str]) -> list[Record]:
    """With all their columns, though not all of those are read."""
    unread, records = _unread_columns(file), list[Record]()
    needs_values = bool(unread) and kind.has_labels  # which of two columns is used depends on what they hold
    if needs_values or FileFormat.of(file.name).kind in (Kind.JSON, Kind.TABLE):
        with contextlib.suppress(SampleEnded):
            for record in itertools.islice(read_records(file, columns, _SAMPLE_BYTES), _SAMPLE_RECORDS):
                records.append(Record(unread | dict(record.fields), record.position))
    return records or [Record(unread, Position(file, 1, "row"))]
