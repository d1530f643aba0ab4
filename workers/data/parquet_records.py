"""Reads some columns of a Parquet file or of an Arrow stream, a few pages at a time."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.records import (
    DataError,
    Position,
    Record,
    first_present,
    spellings,
    why_not_one,
    without_nulls,
)
from everstep.workers.data.streams import SampleEnded, damaged, open_bytes
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.random_access import RandomAccess

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 4 << 20
_SAMPLE_ROWS = 1000
_SAMPLE_CHUNK_BYTES = 32 << 20


def read_parquet(path: StoragePath, columns: Sequence[str], sample_bytes: int | None) -> Iterator[Record]:
    """It must have one of `columns`, and no other is read."""
    with _opened(path, sample_bytes) as file:
        names = _wanted(path, columns, file.schema_arrow.names)
        rows = _rows(file, names) if sample_bytes is None else _first_rows(file, names, sample_bytes)
        for number, cells in enumerate(rows, 1):
            yield _record(names, cells, Position(path, number, "row"))


def read_arrow(path: StoragePath, columns: Sequence[str], sample_bytes: int | None) -> Iterator[Record]:
    """As `datasets` writes it in save_to_disk. A sample is of the first batch, whatever its size."""
    with _opened_stream(path) as stream:
        names = _wanted(path, columns, stream.schema.names)
        rows = (cells for batch in stream for cells in zip(*map(batch.column, names), strict=True))
        for number, cells in enumerate(rows, 1):
            if sample_bytes is not None and number > _SAMPLE_ROWS:
                raise SampleEnded
            yield _record(names, cells, Position(path, number, "row"))


def column_names(path: StoragePath, sample_bytes: int | None) -> list[str]:
    if FileFormat.of(path.name).kind is Kind.ARROW:
        with _opened_stream(path) as stream:
            return list(stream.schema.names)
    with _opened(path, sample_bytes) as file:
        return list(file.schema_arrow.names)


def count_rows(path: StoragePath, size_bytes: float, sample_bytes: int) -> float:
    """An Arrow stream does not say, so its first batches stand for all."""
    if FileFormat.of(path.name).kind is Kind.ARROW:
        with _opened_stream(path) as stream:
            batches = list(itertools.islice(stream, 2))
        rows = sum(map(len, batches))
        return rows if len(batches) < 2 else rows * size_bytes / max(1, sum(batch.nbytes for batch in batches))
    with _opened(path, sample_bytes) as file:
        return int(file.metadata.num_rows)


def _wanted(path: StoragePath, columns: Sequence[str], present: Sequence[str]) -> list[str]:
    column = first_present(columns, present)
    if len(spellings(column, present)) != 1:
        raise DataError(f"{path} {why_not_one(column, present, 'column')}")
    return list(dict.fromkeys(name for column in columns for name in spellings(column, present)))


@contextlib.contextmanager
def _opened_stream(path: StoragePath) -> Iterator[Any]:
    with open_bytes(path, None) as content:
        try:
            yield pyarrow.ipc.open_stream(content)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise damaged(path, error) from None


def _record(names: Sequence[str], cells: Sequence[Any], position: Position) -> Record:
    try:
        return Record({name: without_nulls(cell.as_py()) for name, cell in zip(names, cells, strict=True)}, position)
    except UnicodeDecodeError as error:
        raise position.error(f"is not UTF-8 text ({error.reason}). Repair or remove the row.") from None


def _rows(file: Any, names: list[str]) -> Iterator[Sequence[Any]]:
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], names, use_threads=False):
            yield from zip(*map(batch.column, names), strict=True)


def _first_rows(file: Any, names: list[str], left_bytes: int) -> Iterator[Sequence[Any]]:
    rows = 0
    for group in range(file.num_row_groups):
        # A page is decompressed whole, and only the size of all of a row group's pages is known beforehand.
        if _chunk_bytes(file.metadata.row_group(group), names) > _SAMPLE_CHUNK_BYTES:
            raise SampleEnded
        for batch in file.iter_batches(1, [group], names, use_threads=False):
            yield from zip(*map(batch.column, names), strict=True)
            rows, left_bytes = rows + 1, left_bytes - batch.nbytes
            if rows >= _SAMPLE_ROWS or left_bytes < 0:
                raise SampleEnded


def _chunk_bytes(group: Any, names: list[str]) -> int:
    chunks = map(group.column, range(group.num_columns))
    return sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.split(".")[0] in names)


@contextlib.contextmanager
def _opened(path: StoragePath, sample_bytes: int | None) -> Iterator[Any]:
    with _open_seekable(path, sample_bytes) as source:
        try:
            yield pyarrow.parquet.ParquetFile(
                source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:  # the latter from a column's name
            raise damaged(path, error) from None


@contextlib.contextmanager
def _open_seekable(path: StoragePath, sample_bytes: int | None) -> Iterator[Any]:
    """Parquet's index is at its end, so a file that was compressed as a whole is unpacked to disk."""
    with open_bytes(path, sample_bytes) as content:
        if FileFormat.of(path.name).is_compressed and not _is_bare(path):
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(content, unpacked)
                yield unpacked
        else:
            yield RandomAccess(path)


def _is_bare(path: StoragePath) -> bool:
    start = bytearray(4)
    path.read_into(memoryview(start), 0)
    return start == b"PAR1"
