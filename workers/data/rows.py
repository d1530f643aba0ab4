"""A source's rows: which spans of its tokens each one holds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from everstep.workers.contract.data_config import TokenCounts
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.spans import Integers, Spans, contains, cut_at, intersection, union

UNTRAINED = -100


@dataclass(frozen=True)
class Rows(ABC):
    cache: SourceTokens
    table: Integers  # three lines: where each span starts, where it stops, and the key by which a row finds it
    seq_len: int
    tally: TokenCounts
    digest: str = ""  # of its tokens and their layout

    @abstractmethod
    def spans(self, row: int) -> list[slice]: ...

    @abstractmethod
    def fill(self, row: int, input_ids: Integers, labels: Integers, position_ids: Integers) -> None:
        """Writes it over a blank row."""

    @abstractmethod
    def trained_by(self, rows: Spans) -> Spans:
        """The tokens that those rows use up."""

    def documents(self, row: int) -> list[int]:
        """Those that it has tokens of, counted from 0 across the source's files."""
        found: dict[int, None] = {}
        for span in self.spans(row):
            first, last = self.cache.documents_at(np.array([span.start, span.stop - 1])).tolist()
            found |= dict.fromkeys(range(first, last + 1))
        return list(found)


class JoinedRows(Rows):
    """The spans, end to end, are cut into rows. A span's key is the number of tokens before it."""

    def spans(self, row: int) -> list[slice]:
        begin = row * self.seq_len
        end = begin + self.seq_len + 1
        first, beyond = self.table[2].searchsorted([begin, end - 1], "right").tolist()
        return [
            slice(start + max(0, begin - before), min(stop, start + end - before))
            for start, stop, before in self.table[:, first - 1 : beyond].T.tolist()
        ]

    def fill(self, row: int, input_ids: Integers, labels: Integers, position_ids: Integers) -> None:
        window = np.concatenate([self.cache.read("tokens", span) for span in self.spans(row)])
        input_ids[: len(window)] = window[: self.seq_len]
        labels[: len(window) - 1] = window[1:]

    def restart_at_documents(self, row: int, position_ids: Integers) -> None:
        at = 0
        for span in self.spans(row):
            inner = self.cache.ends_within(span) - span.start
            for start in at + np.append(0, inner):
                position_ids[start:] = np.arange(len(position_ids[start:]))
            at += span.stop - span.start

    def trained_by(self, rows: Spans) -> Spans:
        labels = np.where(rows == 0, 0, rows * self.seq_len + 1)  # the very first token is no label, and goes with them
        pieces = cut_at(intersection(labels, np.array([[0], [self.tally.tokens]])), self.table[2])
        return union(pieces + (self.table[0] - self.table[2])[self.table[2].searchsorted(pieces[0], "right") - 1])


class SeparateRows(Rows):
    """Each span is a sequence of its own, and its key is its row. One that fills the row may have a last label."""

    def spans(self, row: int) -> list[slice]:
        first, beyond = self.table[2].searchsorted([row, row + 1]).tolist()
        return [slice(start, stop) for start, stop in self.table[:2, first:beyond].T.tolist()]

    def fill(self, row: int, input_ids: Integers, labels: Integers, position_ids: Integers) -> None:
        at = 0
        for span in self.spans(row):
            targets = tokens = self.cache.read("tokens", span).astype(np.int64)
            if self.cache.trained is not None:
                targets = np.where(self.cache.read("trained", span), tokens, UNTRAINED)
            length = min(len(tokens), self.seq_len)
            input_ids[at : at + length] = tokens[:length]
            labels[at : at + len(tokens) - 1] = targets[1:]
            position_ids[at : at + length] = np.arange(length)
            at += length
        position_ids[at:] = np.arange(self.seq_len - at)

    def trained_by(self, rows: Spans) -> Spans:
        starts, stops = self.table[:2, contains(rows, self.table[2])]
        # Within a text, a row's first token is the last label of the row before.
        is_label = (self.cache.trained is None) & (starts > 0) & ~np.isin(starts, self.cache.ends)
        return union(np.stack([starts + is_label, stops]))


class PreferenceRows(SeparateRows):
    """A row has a pair's two sequences, or one sequence. Their last tokens are only labels."""

    def fill(self, row: int, input_ids: Integers, labels: Integers, position_ids: Integers) -> None:
        at = 0
        for span in self.spans(row):
            tokens = self.cache.read("tokens", span).astype(np.int64)
            own = slice(at, at := at + len(tokens) - 1)
            input_ids[own], position_ids[own] = tokens[:-1], np.arange(len(tokens) - 1)
            labels[own] = np.where(self.cache.read("trained", span), tokens, UNTRAINED)[1:]
        position_ids[at:] = np.arange(len(position_ids) - at)

    def is_desirable(self, row: int) -> bool:
        start = self.spans(row)[0].start
        return bool(start < self.cache.splits[self.cache.documents_at(np.array([start]))[0]])
