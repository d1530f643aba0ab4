"""Sets of tokens: as spans of one source's tokens, or as spans of documents, which hold in any source."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Spans = Integers  # two lines, of starts and of stops. They are in order, and do not overlap
NO_SPANS: Spans = np.empty((2, 0), np.int64)
_TO_ITS_END = 1 << 62  # so that a whole document stays whole under another template


def content_hash() -> Any:
    return hashlib.blake2b(digest_size=8)


def id_of(content: Any) -> int:
    return int.from_bytes(content.digest())


def content_id(content: bytes) -> int:
    (digest := content_hash()).update(content)
    return id_of(digest)


def union(*sets: Spans) -> Spans:
    """The spans may be in any order, and overlap."""
    starts, stops = (np.sort(line) for line in np.concatenate([NO_SPANS, *sets], axis=1))
    is_first = np.append(True, starts[1:] > stops[:-1])[: len(starts)]
    merged = np.stack([starts[is_first], stops[np.roll(is_first, -1)]])
    return np.asarray(merged[:, merged[0] < merged[1]])


def difference(one: Spans, other: Spans) -> Spans:
    pieces = cut_at(one, other.ravel())
    return union(pieces[:, ~contains(other, pieces[0])])


def intersection(one: Spans, other: Spans) -> Spans:
    return difference(one, difference(one, other))


def contains(spans: Spans, places: Integers) -> NDArray[np.bool_]:
    return np.asarray(spans[0].searchsorted(places, "right") > spans[1].searchsorted(places, "right"))


def cut_at(spans: Spans, edges: Integers) -> Spans:
    all_edges = np.unique(np.concatenate([spans.ravel(), edges]))
    pieces = np.stack([all_edges[:-1], all_edges[1:]])
    return np.asarray(pieces[:, contains(spans, pieces[0])])


def divided(spans: Spans, longest: int | Integers) -> Spans:
    """`longest` may have a length for each span."""
    starts, stops = spans
    counts = -((starts - stops) // longest)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    lengths = np.repeat(np.broadcast_to(longest, counts.shape), counts)
    new_starts = np.repeat(starts, counts) + within * lengths
    return np.stack([new_starts, np.minimum(new_starts + lengths, np.repeat(stops, counts))])


@dataclass(frozen=True)
class Documents:
    """Those of one source."""

    ids: Integers  # each is different
    ends: Integers
    contents: Integers  # the same for all copies of a document, and never one of `ids`

    @property
    def spans(self) -> Spans:
        return np.stack([self.ends - np.diff(self.ends, prepend=0), self.ends])

    def by_document(self, spans: Spans) -> Integers:
        """Three lines: a document's id, and a start and a stop within it."""
        return self._by(self.ids, spans)

    def by_content(self, spans: Spans) -> Integers:
        """As `by_document`, but each stands for the same span of every copy."""
        return np.unique(self._by(self.contents, spans), axis=1)

    def in_tokens(self, listed: Integers) -> Spans:
        """Those of them that this source has, whether they are listed by document or by content."""
        return union(self._found(self.ids, listed), self._found(self.contents, listed))

    def shared_with(self, other: "Documents") -> Spans:
        return union(self.spans[:, np.isin(self.ids, other.ids)])

    def _by(self, keys: Integers, spans: Spans) -> Integers:
        starts, stops = cut_at(spans, self.ends)
        numbers = self.ends.searchsorted(starts, "right")
        origins = self.spans[0, numbers]
        return np.stack(
            [keys[numbers], starts - origins, np.where(stops == self.ends[numbers], _TO_ITS_END, stops - origins)]
        )

    def _found(self, keys: Integers, listed: Integers) -> Spans:
        order = np.argsort(keys)
        firsts = keys.searchsorted(listed[0], "left", order)
        counts = keys.searchsorted(listed[0], "right", order) - firsts
        numbers = order[np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())]
        origins, ends = self.spans[:, numbers]
        return np.asarray(np.minimum(origins + np.repeat(listed[1:], counts, axis=1), ends))
