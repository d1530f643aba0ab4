"""Where the documents of a flat file of tokens lie: by its index, or by the tokens that mark them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import Delimiters
from everstep.workers.data.megatron import HEADER, Header, Index, count_up_to
from everstep.workers.data.spans import Integers
from everstep.workers.data.streams import damaged
from everstep.workers.data.token_layouts import TokenLayout
from everstep.workers.storage.path import StoragePath

_SCANNED_TOKENS = 1 << 22


class TokenIndex(Protocol):
    def ends(self) -> Integers:
        """Of the documents that have tokens. Only this reads all of the index."""

    def check_edges(self) -> None:
        """That it begins and ends where the tokens do."""

    def documents_at(self, places: Integers) -> Integers: ...

    def starts_within(self, start: int, stop: int) -> Integers:
        """Of the documents that begin at one of those tokens."""


def open_index(file: StoragePath, index: StoragePath, layout: TokenLayout, content: NDArray[np.uint8]) -> TokenIndex:
    """`content` is the index's, and may be mapped."""
    if index.suffix != ".idx":
        return _NanotronIndex(file, layout.tokens, np.frombuffer(content, "<i8"))
    header = Header.parse(index, content[: HEADER.size].tobytes(), len(content))
    return Index(file, status.size_bytes if (status := file.status()) else 0, header, content[HEADER.size :])


@dataclass(frozen=True)
class _NanotronIndex:
    file: StoragePath
    tokens: int
    all_ends: Integers

    def ends(self) -> Integers:
        return np.setdiff1d(self._checked(self.all_ends), [0])

    def check_edges(self) -> None:
        self._checked(self.all_ends[:1])

    def documents_at(self, places: Integers) -> Integers:
        return count_up_to(self.all_ends, places)

    def starts_within(self, start: int, stop: int) -> Integers:
        before, last = self.documents_at(np.array([start - 1, stop - 1]))
        return np.union1d(self._checked(self.all_ends[before:last]), np.arange(start == 0))

    def _checked(self, ends: Integers) -> Integers:
        if (np.diff(ends, prepend=0, append=self.tokens) < 0).any():
            raise damaged(self.file, ValueError("it is not as its .ds.index says"))
        return ends


@dataclass(frozen=True)
class MarkedDocuments:
    """Of a file with no index. Its documents are not numbered."""

    layout: TokenLayout
    delimiters: Delimiters
    read: Callable[[int, int], NDArray[Any]]

    def ends(self) -> Integers:
        count = self.layout.tokens
        parts = (self.starts_within(at, min(count, at + _SCANNED_TOKENS)) for at in range(0, count, _SCANNED_TOKENS))
        return np.concatenate([*parts, [count]])[1:]

    def check_edges(self) -> None:
        pass

    def documents_at(self, places: Integers) -> Integers:
        return np.zeros_like(places)

    def starts_within(self, start: int, stop: int) -> Integers:
        first = max(0, start - 1)
        edges = first + marked_edges(self.read(first, stop), self.layout, self.delimiters)
        return np.union1d(edges[(start <= edges) & (edges < stop)], np.arange(start == 0))


def marked_edges(tokens: NDArray[Any], layout: TokenLayout, delimiters: Delimiters) -> Integers:
    """Where among those tokens one document ends and the next begins."""
    if layout.marks_starts:
        return np.flatnonzero(tokens == delimiters.start_id)
    return np.flatnonzero(tokens == delimiters.end_id) + 1
