"""Megatron's `.idx`: a header, each sequence's length and offset, and each document's first sequence."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.data.records import DataError
from everstep.workers.data.spans import Integers
from everstep.workers.data.streams import damaged
from everstep.workers.storage.path import StoragePath

HEADER = struct.Struct("<9sQBQQ")
_START = b"MMIDIDX\0\0", 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class Header:
    dtype: str
    sequences: int
    firsts: int  # one more than there are documents

    @classmethod
    def parse(cls, index: StoragePath, start: bytes, size_bytes: int) -> "Header":
        magic, version, code, sequences, firsts = HEADER.unpack(start.ljust(HEADER.size, b"\0"))
        if (magic, version) != _START or code not in _TYPES:
            raise DataError(f"{index} is not a Megatron index of whole numbers. Make it with --dataset-impl mmap.")
        header = cls(_TYPES[code], sequences, firsts)
        if size_bytes < HEADER.size + header.body_bytes:
            raise damaged(index, EOFError("it is shorter than its header says"))
        return header

    @property
    def body_bytes(self) -> int:
        return 12 * self.sequences + 8 * self.firsts


class Index:
    """`body` may be mapped. Only `ends` reads all of it."""

    def __init__(self, tokens: StoragePath, tokens_bytes: int, header: Header, body: Any) -> None:
        self._path, self._tokens_bytes, self._width = tokens, tokens_bytes, np.dtype(header.dtype).itemsize
        self._lengths = np.frombuffer(body, "<i4", header.sequences)
        self._offsets = np.frombuffer(body, "<i8", header.sequences, 4 * header.sequences)
        self._firsts = np.frombuffer(body, "<i8", header.firsts, 12 * header.sequences)

    def ends(self) -> Integers:
        """Of the documents that have tokens."""
        edges, firsts = np.concatenate([[0], np.cumsum(self._lengths, dtype=np.int64)]), self._firsts
        fits = np.array_equal(edges * self._width, np.append(self._offsets, self._tokens_bytes))
        self._check(fits and not ((self._lengths < 0).any() or (firsts < 0).any() or (firsts >= len(edges)).any()))
        return np.setdiff1d(np.append(edges[firsts], edges[-1]), [0])

    def check_edges(self) -> None:
        """That it begins and ends where the tokens do."""
        sequences = len(self._offsets)
        self._check([*self._firsts[:1], *self._firsts[-1:]] == [0, sequences])
        self._check(self._starts(np.array([0, max(0, sequences - 1)]))[0] == 0)

    def documents_at(self, places: Integers) -> Integers:
        sequences = count_up_to(self._offsets, places * self._width) - 1
        return count_up_to(self._firsts, sequences) - 1

    def starts_within(self, start: int, stop: int) -> Integers:
        """Of the documents that begin at one of those tokens."""
        before, last = self.documents_at(np.array([start - 1, stop - 1]))
        return self._starts(self._firsts[before + 1 : last + 1])

    def _starts(self, sequences: Integers) -> Integers:
        """Each must end where the next begins."""
        count = len(self._offsets)
        self._check(bool(((sequences >= 0) & (sequences <= count)).all()))
        starts, stops = (
            np.where(at < count, self._offsets[np.minimum(at, count - 1)] if count else 0, self._tokens_bytes)
            for at in (sequences, sequences + 1)
        )
        is_real = sequences < count
        lengths = self._lengths[sequences[is_real]].astype(np.int64)
        self._check(np.array_equal((stops - starts)[is_real], lengths * self._width))
        return starts // self._width

    def _check(self, fits: bool) -> None:
        if not fits:
            raise damaged(self._path, ValueError("it is not as its .idx says"))


def count_up_to(ascending: NDArray[Any], values: Integers) -> Integers:
    """As `searchsorted`, which would first copy all of an array that is not aligned."""
    low, high = np.zeros(len(values), np.int64), np.full(len(values), len(ascending))
    for _ in range(len(ascending).bit_length()):
        middle = (low + high) // 2
        is_beyond = (low < high) & (ascending[np.minimum(middle, len(ascending) - 1)] <= values)
        low, high = np.where(is_beyond, middle + 1, low), np.where(is_beyond, high, middle)
    return low
