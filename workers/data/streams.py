"""Opens a data file as bytes or as text, and decompresses it on the way."""

import codecs
import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from everstep.workers.contract.errors import InputError
from everstep.workers.data.file_formats import FileFormat
from everstep.workers.data.records import DataError
from everstep.workers.storage.hub import lfs_problem
from everstep.workers.storage.path import StoragePath

T = TypeVar("T")
_GZIP_START = b"\x1f\x8b"
_ZSTD_STARTS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame that is to be skipped
_BLOCK_BYTES = 1 << 16


class SampleEnded(Exception):
    """A quick look at a file has read all that it may."""


def first_of(items: Iterator[T], count: int) -> list[T]:
    """As many of those as a quick look reaches."""
    first: list[T] = []
    with contextlib.suppress(SampleEnded):
        first += itertools.islice(items, count)
    return first


@contextlib.contextmanager
def open_bytes(path: StoragePath, sample_bytes: int | None) -> Iterator[io.BufferedReader]:
    """Reading on after `sample_bytes`, counted after decompression, raises SampleEnded."""
    with open_raw(path) as raw, decompressed(path, raw) as content:
        if content is raw and sample_bytes is None:
            yield raw
        else:
            yield io.BufferedReader(_Metered(content.read, sample_bytes), _BLOCK_BYTES)


@contextlib.contextmanager
def open_raw(path: StoragePath) -> Iterator[io.BufferedReader]:
    """An error in the block names the file."""
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise DataError(f"{path} is not a regular file. Save its content to one.")
        with path.reading() as raw:
            yield raw
    except (OSError, EOFError, zlib.error) as error:
        if reason := getattr(error, "strerror", None):  # decoders give none
            raise DataError(f"{path} cannot be read ({reason}). Check its permissions.") from None
        raise damaged(path, error) from None


@contextlib.contextmanager
def open_text(path: StoragePath, sample_bytes: int | None) -> Iterator[TextIO]:
    try:
        with open_bytes(path, sample_bytes) as content, io.TextIOWrapper(content, _encoding(content)) as file:
            yield file
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} line {_first_undecodable_line(path)} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None


def damaged(path: StoragePath, error: Exception) -> InputError:
    return DataError(f"{path} is damaged or cut short ({str(error).strip()}). Copy or save it again.")


def decompressed(path: StoragePath, raw: io.BufferedReader) -> contextlib.AbstractContextManager[Any]:
    """The content decides: browsers unpack a download but keep its name, and pandas' `.parquet.gzip` is Parquet."""
    start = raw.peek(64)
    if problem := lfs_problem(start):
        raise DataError(f"{path} {problem}")
    if not start.startswith((_GZIP_START, *_ZSTD_STARTS)):
        return contextlib.nullcontext(raw)
    is_gzip = start.startswith(_GZIP_START)
    if not FileFormat.of(path.name).is_compressed:
        raise DataError(f"{path} is compressed. Add {'.gz' if is_gzip else '.zst'} to its name.")
    if is_gzip:
        return gzip.GzipFile(fileobj=raw)
    import pyarrow  # slow to import

    return contextlib.closing(pyarrow.CompressedInputStream(raw, "zstd"))


class _Metered(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes], limit_bytes: int | None) -> None:
        self._read, self._limit_bytes = read, limit_bytes
        self._read_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._limit_bytes is not None and self._read_bytes > self._limit_bytes:
            raise SampleEnded
        block = self._read(min(len(buffer), _BLOCK_BYTES))
        buffer[: len(block)] = block
        self._read_bytes += len(block)
        return len(block)


def _encoding(content: io.BufferedReader) -> str:
    return "utf-16" if content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _first_undecodable_line(path: StoragePath) -> int:
    line = 1
    with open_bytes(path, None) as content:
        decoder = codecs.getincrementaldecoder(_encoding(content))()
        try:
            while block := content.read(_BLOCK_BYTES):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return line
