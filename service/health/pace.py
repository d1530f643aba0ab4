"""Follows how long each rank computes, to find stragglers, and how long steps take, to find a network that crawls."""

import collections
import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Pace
from everstep.workers.contract.schedules import stage_layers

# A window has at least this much of both. A straggler is slow in each of the last WINDOWS.
_WINDOW_SECONDS = 2.5
_WINDOW_STEPS = 3
WINDOWS = 6
# Cores are shared with other work, and GPUs are not.
_SLOW_RATIO_ON_CPU = 1.7
_SLOW_RATIO_ON_GPU = 1.2
_LEAST_SHARE_OF_A_STEP = 0.1
_CRAWLING_RATIO = 3
_CRAWLING_WINDOWS = 3
_LOSS_CHANNELS = 128  # the loss costs about as much as this much more hidden size in the head


@dataclass(frozen=True)
class Lag:
    """Holds a slow rank's times for one step."""

    compute_seconds: float
    expected_seconds: float
    step_seconds: float

    @property
    def slowdown(self) -> float:
        """Says how many times slower the rank makes the whole job."""
        excess_seconds = self.compute_seconds - self.expected_seconds
        ratio = self.compute_seconds / self.expected_seconds
        return self.step_seconds / max(self.step_seconds - excess_seconds, self.step_seconds / ratio)


class PaceLog:
    """Keeps the recent windows of one generation's step times."""

    def __init__(self, shape: Architecture, layout: Layout, global_batch_size: int, on_gpu: bool) -> None:
        self._shape = shape
        self._layout = layout
        self._rows = [max(1, len(layout.replica_rows(global_batch_size, dp))) for dp in range(layout.dp)]
        self._ratio = _SLOW_RATIO_ON_GPU if on_gpu else _SLOW_RATIO_ON_CPU
        self._began: Sequence[Pace] = [Pace()] * layout.devices
        self._windows: collections.deque[dict[int, Lag]] = collections.deque(maxlen=WINDOWS)
        self._best_step_seconds = math.inf
        self._crawling_windows = 0

    def has_whole_window(self, rank: int, pace: Pace) -> bool:
        start = self._began[rank]
        return pace.steps - start.steps >= _WINDOW_STEPS and pace.seconds - start.seconds >= _WINDOW_SECONDS

    def note(self, paces: Sequence[Pace]) -> bool:
        """Takes each rank's pace, in order. Returns True if a window has ended."""
        if not all(self.has_whole_window(rank, pace) for rank, pace in enumerate(paces)):
            return False
        spans = list(zip(self._began, paces, strict=True))
        self._began = paces
        step_seconds = statistics.median(
            (end.seconds - start.seconds) / (end.steps - start.steps) for start, end in spans
        )
        computed = [(end.compute_seconds - start.compute_seconds) / (end.steps - start.steps) for start, end in spans]
        loads = (max(1, (end.load - start.load) / (end.steps - start.steps)) for start, end in spans)
        usual = map(operator.mul, self._expected(computed), loads)
        self._windows.append(
            {
                rank: Lag(seconds, expected, step_seconds)
                for rank, (seconds, expected) in enumerate(zip(computed, usual, strict=True))
                if seconds > self._ratio * expected > 0 and seconds - expected > _LEAST_SHARE_OF_A_STEP * step_seconds
            }
        )
        self._best_step_seconds = min(self._best_step_seconds, step_seconds)
        is_crawling = step_seconds > _CRAWLING_RATIO * self._best_step_seconds
        self._crawling_windows = self._crawling_windows + 1 if is_crawling else 0
        return True

    def stragglers(self) -> dict[int, Lag]:
        if len(self._windows) < WINDOWS:
            return {}
        return {
            rank: sorted((window[rank] for window in self._windows), key=lambda lag: lag.slowdown)[WINDOWS // 2]
            for rank in self._windows[-1]
            if all(rank in window for window in self._windows)
        }

    def keeps_up(self, rank: int) -> bool:
        return len(self._windows) == WINDOWS and not any(rank in window for window in self._windows)

    def take_crawl(self) -> bool:
        """Returns True once each time that steps become much slower. Later steps are judged by the new pace."""
        if self._crawling_windows < _CRAWLING_WINDOWS:
            return False
        self._best_step_seconds, self._crawling_windows = math.inf, 0
        return True

    def _expected(self, computed: Sequence[float]) -> list[float]:
        """Estimates each rank's time from the others in its stage or, if it is alone there, from the other stages.

        Each doubt about who has more work goes to the rank's favour.
        """
        layout = self._layout
        places = [layout.coordinates(rank) for rank in range(layout.devices)]
        if layout.copies * layout.tp == 1:
            work = [self._work_of(stage) for stage in range(layout.pp)]
            return [
                statistics.median_low(
                    seconds * max(1, *(mine / theirs for mine, theirs in zip(own, other, strict=True)))
                    for seconds, other in zip(computed, work, strict=True)
                )
                for own in work
            ]
        by_stage = collections.defaultdict(list)
        for at, seconds in zip(places, computed, strict=True):
            by_stage[at.pp].append(seconds / (self._rows[at.dp] if layout.row_shares else self._rows[-1]))
        usual = {stage: statistics.median_low(seconds) for stage, seconds in by_stage.items()}
        return [usual[at.pp] * self._rows[at.dp] for at in places]

    def _work_of(self, pp_rank: int) -> tuple[int, int]:
        """Small layers cost by their number, and large ones by their parameters."""
        shape, layout, stages = self._shape, self._layout, self._layout.stages_of(pp_rank)
        layers = sum(len(stage_layers(shape, layout.stages)[stage]) for stage in stages)
        head = shape.vocab_size * (shape.hidden_size + _LOSS_CHANNELS) * (layout.stages - 1 in stages)
        embedding = shape.vocab_size * shape.hidden_size * (0 in stages)  # for its gradient, and its update
        return layers, layers * shape.active_block_parameter_count + head + embedding
