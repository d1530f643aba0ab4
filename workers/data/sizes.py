"""Estimates how much a file holds, from its start."""

import contextlib
from collections.abc import Sequence

from everstep.workers.data.file_batches import sizes_of
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.readers import read_records
from everstep.workers.data.streams import SampleEnded, decompressed, open_raw
from everstep.workers.storage.path import StoragePath

_UNPACKED_BYTES = 8 << 20  # far more than a decoder reads ahead
_COUNTED_BYTES = 1 << 20


def content_bytes(file: StoragePath) -> float:
    """After decompression."""
    (size_bytes,) = sizes_of([file])
    if not FileFormat.of(file.name).is_compressed:
        return size_bytes
    with open_raw(file) as raw, decompressed(file, raw) as content:
        unpacked = len(content.read(_UNPACKED_BYTES))
        return unpacked if unpacked < _UNPACKED_BYTES else unpacked * size_bytes / raw.tell()


def count_records(file: StoragePath, columns: Sequence[str]) -> float:
    """Raises SampleEnded if its start does not tell."""
    if FileFormat.of(file.name).kind in (Kind.PARQUET, Kind.ARROW):
        from everstep.workers.data.parquet_records import count_rows  # pyarrow is slow to import

        return count_rows(file, content_bytes(file), _COUNTED_BYTES)
    count = 0
    with contextlib.suppress(SampleEnded):
        for _ in read_records(file, columns, _COUNTED_BYTES):
            count += 1
        return count
    return count * content_bytes(file) / _COUNTED_BYTES
