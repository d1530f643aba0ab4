"""Which rows of which sources a step takes. It is all arithmetic, so no step costs more than another."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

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


def first_new_step(old: RunConfig, new: RunConfig, step: int) -> int | None:
    """The steps from `step` up to this one take batches that `old` has too. None unless `new` differs only by further
    skips or by its length.
    """

    def rest(config: RunConfig) -> tuple[object, ...]:
        data = dataclasses.replace(config.data, files=(), skip=(), row_limit=None, short_steps=())
        return data, config.train.seed, config.train.global_batch_size

    changed = set(old.data.skip) - set(new.data.skip)
    if rest(old) != rest(new) or not all(any(a <= x and y <= b for a, b in new.data.skip) for x, y in changed):
        return None
    # Each of these is tied to a step, so a skip moves it to another batch. The last step may be short.
    tied = [phase.first_step for phase in old.data.sizes] + [phase.first_step for phase in old.data.mixtures]
    ahead = [one for one in tied if one > step]
    ahead += [short.step for short in (*old.data.short_steps, *new.data.short_steps) if short.step >= step]
    limit = batch_of_step(old.data, min([old.train.steps, *ahead]))
    steps = range(step, new.train.steps)
    return step + bisect.bisect_left(steps, limit, key=lambda one: batch_of_step(new.data, one))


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


def rows_of_epochs(epochs: float, rows: int) -> Fraction:
    return Fraction(str(epochs)) * rows


@dataclass(frozen=True)
class _Segment:
    """A stretch of the line with fixed weights. A mixture has another one after each source that reaches its cap."""

    phase: int
    first_row: int
    weights: Sequence[int]
    first_turn: int
    taken_before: list[int]  # as if its turns had begun at their beginning
    is_beyond_caps: bool = False  # as when skipped batches are made up for, after every source has reached its cap

    def turn(self, row: int) -> int:
        return row - self.first_row + self.first_turn

    def taken(self, end: int) -> list[int]:
        return _added(self.taken_before, _shares(self.weights, self.turn(end)))


class Timetable:
    """Batches take rows in turn from one endless line, in which the sources alternate by their weights."""

    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._sizes = _Sizes(data)
        self._sizes_unskipped = _Sizes(dataclasses.replace(data, skip=()))

    @functools.cached_property
    def _segments(self) -> list[_Segment]:
        """Only when sources are asked for. Resolving a run makes a timetable for each change, to count rows."""
        segments: list[_Segment] = []
        starts = [self._sizes.rows_before(_first_batch(self._data, phase.first_step)) for phase in self._data.mixtures]
        for number, (start, stop) in enumerate(zip(starts, [*starts[1:], math.inf], strict=False)):
            segments += self._segments_of(number, start, stop, segments)
        return segments

    @functools.cached_property
    def _first_rows(self) -> list[int]:
        return [segment.first_row for segment in self._segments]

    def size_of_step(self, step: int) -> int:
        return self._sizes.of_batch(batch_of_step(self._data, step))

    def rows_of_step(self, step: int) -> int:
        return len(self._line(step))

    def draws(self, step: int, rows: range | None = None) -> list[Draw]:
        line = self._line(step)
        return [self._draw(line[row]) for row in (range(len(line)) if rows is None else rows) if row < len(line)]

    def steps_for(self, rows: int) -> int:
        """How many it takes to make that many rows. A run keeps this length, whatever it skips."""
        return bisect.bisect_left(range(1, rows + 2), rows, key=self._sizes_unskipped.rows_before)

    def taken_until(self, step: int) -> list[int]:
        """The rows that each source has given when the step ends, those of skipped batches too."""
        end = self.rows_until(step)
        return self._segment(end).taken(end)

    def rows_until(self, step: int) -> int:
        return self._line(step).stop if step else 0

    def drawn_until(self, step: int) -> int:
        """How far the turns of the step's mixture have come when it ends."""
        phases = enumerate(self._data.mixtures)
        begun = [at for at, phase in phases if phase.first_step <= step + (phase.drawn_at_fork is not None)]
        end, phase = self.rows_until(step), max(begun, default=0)
        first, *later = (segment for segment in self._segments if segment.phase == phase)
        return [first, *(segment for segment in later if segment.first_row <= end)][-1].turn(end)

    def capped_at(self, since: int, until: int) -> dict[int, int]:
        """The sources that a cap takes out of the steps from `since` to `until`, each with its last step before."""
        found: dict[int, int] = {}
        for segment, last_step in self._in_steps(since, until):
            wanted = self._data.mixtures[segment.phase].row_weights
            found = {at: last_step for at, weight in enumerate(wanted) if weight > segment.weights[at]} | found
        return found

    def runs_out_after(self, since: int, until: int) -> int | None:
        """The last whole step before every source has reached its cap, if the steps from `since` to `until` go on."""
        beyond = (segment for segment, _ in self._in_steps(since, until) if segment.is_beyond_caps)
        return next((self.steps_for(segment.first_row + 1) - 1 for segment in beyond), None)

    def _in_steps(self, since: int, until: int) -> Iterator[tuple[_Segment, int]]:
        """The segments that those steps take rows of, each with the step in which the one before it ends."""
        start, stop = self.rows_until(since - 1), self.rows_until(until)
        for segment, end in zip(self._segments, [*self._first_rows[1:], stop], strict=True):
            if max(start, segment.first_row) < min(stop, end):
                yield segment, self.steps_for(segment.first_row)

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
        segment = self._segment(row)
        source, number = _whose(segment.weights, segment.turn(row))
        return Draw(source, segment.taken_before[source] + number)

    def _segment(self, row: int) -> _Segment:
        return self._segments[bisect.bisect_right(self._first_rows, row) - 1]

    def _segments_of(self, number: int, row: int, stop: float, earlier: Sequence[_Segment]) -> list[_Segment]:
        phase, sources = self._data.mixtures[number], self._data.sources
        if phase.drawn_at_fork is not None:
            taken = [source.taken_at_fork for source in sources]
        else:
            taken = earlier[-1].taken(row) if number else [0] * len(sources)
        caps = [
            math.floor(rows_of_epochs(epochs, one.tally.rows)) - one.head_start_rows - one.shift_rows
            if epochs
            else math.inf
            for one, epochs in zip(sources, phase.max_epochs or [None] * len(phase.row_weights), strict=False)
        ]
        segments: list[_Segment] = []
        while True:
            left = [weight * (given < cap) for weight, given, cap in zip(phase.row_weights, taken, caps, strict=False)]
            weights, turn = left if any(left) else phase.row_weights, 0 if segments else phase.drawn_at_fork or 0
            before = _added(taken, [-share for share in _shares(weights, turn)])
            segments.append(_Segment(number, row, weights, turn, before, is_beyond_caps=not any(left)))
            last = _first_turn_at(left, [cap - given - 1 for cap, given in zip(caps, before, strict=False)])
            if last is None or (row := row + last + 1 - turn) > stop:
                return segments
            taken = segments[-1].taken(row)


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


def _first_turn_at(weights: Sequence[int], numbers: Sequence[float]) -> int | None:
    """The inverse of `_whose`: the first row at which some source has given its one of `numbers` before."""
    if len(weights) == 1:
        return int(numbers[0]) if weights[0] and math.isfinite(numbers[0]) else None
    half, total, rows = len(weights) // 2, sum(weights), []
    if (row := _first_turn_at(weights[:half], numbers[:half])) is not None:
        rows.append(ceil_div((row + 1) * total - total // 2, sum(weights[:half])) - 1)
    if (row := _first_turn_at(weights[half:], numbers[half:])) is not None:
        rows.append((row * total + total // 2) // sum(weights[half:]))
    return min(rows, default=None)
