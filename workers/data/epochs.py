"""The order in which a source gives its rows, and what an epoch under way has trained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from everstep.workers.data.order import RowOrder, block_rows_for
from everstep.workers.data.rows import Rows
from everstep.workers.data.spans import NO_SPANS, Documents, Spans, difference, intersection, union

_FIRST_PASS = -1


@dataclass(frozen=True)
class Position:
    """In a source's own tokens."""

    epochs: int  # that are whole
    trained: Spans  # in the one under way


@dataclass(frozen=True)
class Epochs:
    """Each epoch takes every row once, in an order of its own. An epoch that other sources began is finished first."""

    rows: Rows
    seed: int
    shuffles_blocks: bool = False
    shift: int = 0  # added to the number of each draw
    epochs_before: int = 0
    rest: Rows | None = None  # what is left of the epoch that was begun
    trained_before: Callable[[], Spans] = lambda: NO_SPANS  # in that epoch

    @property
    def head_start(self) -> int:
        """The rows that it would have given to get to where it begins."""
        total = self.rows.tally.rows
        return self.epochs_before * total + (max(0, total - self.rest.tally.rows) if self.rest else 0)

    def row(self, number: int) -> tuple[Rows, int]:
        rows, epoch, position = self._locate(number)
        return rows, self._order(rows, epoch).row(position)

    def position(self, taken: int) -> Position:
        rows, epoch, position = self._locate(taken)
        trained = rows.trained_by(self._order(rows, epoch).first_rows(position))
        if rows is self.rest:
            trained = union(trained, self.trained_before())
        return Position(self.epochs_done(taken), trained)

    def epochs_done(self, taken: int) -> int:
        return self.epochs_before + max(0, self._locate(taken)[1] + (self.rest is not None))

    def _locate(self, number: int) -> tuple[Rows, int, int]:
        number += self.shift
        if self.rest is not None and 0 <= number < self.rest.tally.rows:
            return self.rest, _FIRST_PASS, number
        return self.rows, *divmod(number - (self.rest.tally.rows if self.rest else 0), self.rows.tally.rows)

    def _order(self, rows: Rows, epoch: int) -> RowOrder:
        block_rows = block_rows_for(rows.tally.rows, rows.seq_len) if self.shuffles_blocks else 1
        return RowOrder(rows.tally.rows, self.seed, epoch, block_rows)


def inherited_position(documents: Documents, earlier: Iterable[tuple[Documents, Position]]) -> Position:
    """Where a source stands that has documents of earlier ones. For each, the first of those that has it counts."""
    known, parts = NO_SPANS, []
    for theirs, position in earlier:
        shared = difference(documents.shared_with(theirs), known)
        if shared.size:
            known = union(known, shared)
            trained = intersection(shared, documents.in_tokens(theirs.by_document(position.trained)))
            parts.append((position.epochs, shared, trained))
    epochs = min((count for count, _, _ in parts), default=0)
    # Documents that are an epoch ahead of others wait for those.
    return Position(epochs, union(*(trained if count == epochs else shared for count, shared, trained in parts)))
