"""Which rows of which sources a step takes. It is all arithmetic, so no step costs more than another."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataConfig, DataKind, MixturePhase, SizePhase, Source, TokenCounts
from everstep.workers.contract.layout import ceil_div


@dataclass(frozen=True)
class Draw:
    source: int
    number: int  # how many rows the source gave before, in all its epochs


def rows_per_epoch(token_count: int, seq_len: int) -> int:
    return ceil_div(token_count - 1, seq_len)


def batch_of_step(data: DataConfig, step: int) -> int:
    batch = step
    for first, last in data.skip:
        if first <= batch:
            batch += last - first + 1
    return batch


def completed(config: RunConfig) -> DataConfig:
    """With the one source and batch size that a run of format 1 or 2 implies."""
    data = config.data
    if data.sources:
        return data
    tally = TokenCounts(rows_per_epoch(data.token_count, data.seq_len), data.token_count)
    return dataclasses.replace(
        data,
        sources=(Source("data.train", DataKind.TEXT, 0, len(data.files), tally),),
        sizes=(SizePhase(1, config.train.global_batch_size),),
        mixtures=(MixturePhase(1, (1,)),),
    )


def until_step(data: DataConfig, step: int) -> DataConfig:
    """Without the mixtures that begin later, and the sources and files that they add."""
    mixtures = data.mixtures[:1] + tuple(
        phase for phase in data.mixtures[1:] if phase.first_step <= step + (not phase.listed)
    )
    sources = data.sources[: len(mixtures[-1].row_weights)]
    count = max(source.first_file + source.file_count for source in (*sources, *data.held_out))
    return dataclasses.replace(data, files=data.files[:count], sources=sources, mixtures=mixtures)


def latest_first(data: DataConfig, step: int) -> list[int]:
    """The sources that the run has by that step, by when they last had a weight."""
    phases = until_step(data, step).mixtures
    weighted = (at for phase in reversed(phases) for at, weight in enumerate(phase.row_weights) if weight)
    return list(dict.fromkeys([*weighted, *range(len(phases[-1].row_weights))]))


def superseded(data: DataConfig, step: int) -> set[int]:
    """The sources that have no weight at that step, and whose epoch another has gone on with."""
    data = until_step(data, step)
    return {at for source in data.sources for at in source.follows if not data.mixtures[-1].row_weights[at]}


class Timetable:
    """Batches take rows in turn from one endless line, in which the sources alternate by their weights."""

    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._sizes = _Sizes(data)
        self._sizes_unskipped = _Sizes(dataclasses.replace(data, skip=()))
        self._first_rows = [self._sizes.rows_before(_first_batch(data, phase.first_step)) for phase in data.mixtures]
        self._taken_before: list[list[int]] = []  # as if each phase's turns had begun at their beginning
        for number, phase in enumerate(data.mixtures):
            if phase.drawn_at_fork is not None:
                shares = _shares(phase.row_weights, phase.drawn_at_fork)
                taken = _added([source.taken_at_fork for source in data.sources], [-share for share in shares])
            else:
                taken = self._taken(number - 1, self._first_rows[number]) if number else [0] * len(data.sources)
            self._taken_before.append(taken)

    def size_of_step(self, step: int) -> int:
        return self._sizes.of_batch(batch_of_step(self._data, step))

    def draws(self, step: int, rows: range | None = None) -> list[Draw]:
        line = self._line(step)
        return [self._draw(line[row]) for row in (range(len(line)) if rows is None else rows) if row < len(line)]

    def steps_for(self, rows: int) -> int:
        """How many it takes to make that many rows. A run keeps this length, whatever it skips."""
        return bisect.bisect_left(range(1, rows + 2), rows, key=self._sizes_unskipped.rows_before)

    def taken_until(self, step: int) -> list[int]:
        """The rows that each source has given when the step ends, those of skipped batches too."""
        end = self.rows_until(step)
        return self._taken(bisect.bisect_right(self._first_rows, end) - 1, end)

    def rows_until(self, step: int) -> int:
        return self._line(step).stop if step else 0

    def drawn_until(self, step: int) -> int:
        """How far the turns of the step's mixture have come when it ends."""
        phases = enumerate(self._data.mixtures)
        begun = [at for at, phase in phases if phase.first_step <= step + (phase.drawn_at_fork is not None)]
        return self._turn(max(begun, default=0), self.rows_until(step))

    def _line(self, step: int) -> range:
        batch = batch_of_step(self._data, step)
        first, size = (
            self._sizes.rows_before(batch),
            self._sizes.rows_before(batch + 1) - self._sizes.rows_before(batch),
        )
        if self._data.row_limit is not None:
            left = self._data.row_limit - self._sizes_unskipped.rows_before(step)
            if self._data.row_limit < self._sizes_unskipped.rows_before(step + 1):
                size = max(0, min(size, left))
        return range(first, first + size)

    def _draw(self, row: int) -> Draw:
        phase = bisect.bisect_right(self._first_rows, row) - 1
        source, number = _whose(self._data.mixtures[phase].row_weights, self._turn(phase, row))
        return Draw(source, self._taken_before[phase][source] + number)

    def _taken(self, phase: int, end: int) -> list[int]:
        return _added(
            self._taken_before[phase], _shares(self._data.mixtures[phase].row_weights, self._turn(phase, end))
        )

    def _turn(self, phase: int, row: int) -> int:
        return row - self._first_rows[phase] + (self._data.mixtures[phase].drawn_at_fork or 0)


class _Sizes:
    def __init__(self, data: DataConfig) -> None:
        self._phases = data.sizes
        self._first_batches = [_first_batch(data, phase.first_step) for phase in data.sizes]
        lengths = [end - first for first, end in itertools.pairwise(self._first_batches)]
        self._first_rows = list(itertools.accumulate(map(rows_in, data.sizes, lengths), initial=0))
        short = {batch_of_step(data, short.step): short.rows for short in data.short_steps}
        self._lacking = {batch: max(0, self.of_batch(batch) - rows) for batch, rows in short.items()}

    def rows_before(self, batch: int) -> int:
        return self._if_all_whole(batch) - sum(rows for short, rows in self._lacking.items() if short < batch)

    def of_batch(self, batch: int) -> int:
        """If it is whole."""
        return self._if_all_whole(batch + 1) - self._if_all_whole(batch)

    def _if_all_whole(self, batch: int) -> int:
        phase = bisect.bisect_right(self._first_batches, batch) - 1
        return self._first_rows[phase] + rows_in(self._phases[phase], batch - self._first_batches[phase])


def _added(some: Sequence[int], others: Sequence[int]) -> list[int]:
    return [sum(pair) for pair in itertools.zip_longest(some, others, fillvalue=0)]


def _first_batch(data: DataConfig, step: int) -> int:
    """Batches that are skipped just before the step belong to its phase, so that skipping one leaves it as it was."""
    return batch_of_step(data, step - 1) + 1


def rows_in(phase: SizePhase, batches: int) -> int:
    """In so many of its first batches."""
    rising = min(batches, phase.ramp_steps)
    growth = _floor_sum(rising, phase.rows - phase.ramp_start, 0, phase.ramp_steps)
    return rising * phase.ramp_start + growth + (batches - rising) * phase.rows


def _floor_sum(count: int, slope: int, offset: int, divisor: int) -> int:
    """The sum of (slope * k + offset) // divisor for k in range(count), in as few turns as Euclid's algorithm."""
    if not count:
        return 0
    whole = slope // divisor * count * (count - 1) // 2 + offset // divisor * count
    height, rest = divmod(slope % divisor * count + offset % divisor, divisor)
    return whole + _floor_sum(height, divisor, rest, slope % divisor)


def _first_half_share(weights: Sequence[int], rows: int) -> int:
    """Halving the sources again and again keeps each within a few rows of its share, at every point."""
    total = sum(weights)
    return (rows * sum(weights[: len(weights) // 2]) + total // 2) // total if rows else 0


def _shares(weights: Sequence[int], rows: int) -> list[int]:
    if len(weights) == 1:
        return [rows]
    half, share = len(weights) // 2, _first_half_share(weights, rows)
    return _shares(weights[:half], share) + _shares(weights[half:], rows - share)


def _whose(weights: Sequence[int], row: int) -> tuple[int, int]:
    """The source of that row, and how many rows before it are the same source's."""
    if len(weights) == 1:
        return 0, row
    half, share = len(weights) // 2, _first_half_share(weights, row)
    if _first_half_share(weights, row + 1) > share:
        return _whose(weights[:half], share)
    source, number = _whose(weights[half:], row - share)
    return half + source, number
