"""Sets the timeouts: for a hang, for a silent agent, and for a lost node to come back."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from everstep.workers.contract.reports import Phase, RankProgress

RECENT_STEPS = 50  # that the limits are learned from
_SHORTEST_SECONDS = 10.0
_NCCL_RETRY_SECONDS = 45.0  # it tries a silent RDMA link 8 times, for 4.3 s each, before it gives an error
_STEP_MULTIPLE = 5
_UNKNOWN_SECONDS = 1800.0
_SHORTEST_START_SECONDS = 60.0
_STOPPED_SECONDS = 5.0
SILENCE_SECONDS = 8.0  # agents answer every second
_COMMON_SILENCE_SECONDS = 60.0
_START_SECONDS = 120.0
_LONGEST_RETRY_SECONDS = 300.0
_FORGIVEN_SECONDS = 600.0


@dataclass(frozen=True)
class HangLimits:
    first_step: int
    start_seconds: float  # for loading and for the first step, which compiles and connects
    step_seconds: float
    stopped_seconds: float  # for a process that the kernel shows as stopped
    first_step_seconds: float | None = None  # where the same ranks have made one before
    unmarked_seconds: float = math.inf  # for a job's own code, outside the steps that it marks
    network_seconds: float = 0  # while every rank waits for the others

    def of_rank(self, rank: RankProgress) -> float:
        if rank.phase is Phase.WORKING:  # until its first collective, it is starting
            return max(self.unmarked_seconds, 0 if rank.collectives else _SHORTEST_START_SECONDS)
        if rank.phase in (Phase.COMPILING, Phase.PROFILING, Phase.WAITING):
            return max(self.start_seconds, _UNKNOWN_SECONDS)
        # A snapshot that is the first in its slot pays for all of its pages.
        if rank.step < self.first_step or rank.phase is Phase.SNAPSHOTTING:
            return self.start_seconds
        return (self.first_step_seconds or self.start_seconds) if rank.step == self.first_step else self.step_seconds


def learn_limits(
    hang_timeout: float | None,
    first_step: int,
    step_seconds: Sequence[float],
    start_seconds: float | None,
    first_step_seconds: float | None = None,
) -> HangLimits:
    """Derives the hang limits from recent steps, the slowest start so far, and this plan's slowest first step."""
    start = _UNKNOWN_SECONDS if start_seconds is None else max(_SHORTEST_START_SECONDS, _STEP_MULTIPLE * start_seconds)
    first = first_step_seconds and max(hang_timeout or 0, _SHORTEST_SECONDS, _STEP_MULTIPLE * first_step_seconds)
    if hang_timeout is not None:
        return HangLimits(first_step, max(start, hang_timeout), hang_timeout, hang_timeout, first)
    step = max(_SHORTEST_SECONDS, _STEP_MULTIPLE * max(step_seconds)) if step_seconds else first or start
    return HangLimits(first_step, start, step, _STOPPED_SECONDS, first)


def for_own_code(limits: HangLimits, hang_timeout: float | None) -> HangLimits:
    """Loosens the limits for a job's own code, of which little is known. Only the spec can make them tight."""
    if hang_timeout is not None:
        return dataclasses.replace(limits, first_step_seconds=None, unmarked_seconds=hang_timeout)
    return dataclasses.replace(
        limits, first_step_seconds=None, step_seconds=max(limits.step_seconds, _SHORTEST_START_SECONDS)
    )


def for_gpu_network(limits: HangLimits) -> HangLimits:
    """Lets NCCL ride out a link that flaps."""
    return dataclasses.replace(limits, network_seconds=_NCCL_RETRY_SECONDS)


def find_silent(silent_seconds: Mapping[str, float], starting: Collection[str]) -> list[str]:
    """Returns the nodes that count as lost. If most fall silent at once, the controller suspects itself for a while."""
    started = [seconds for node_id, seconds in silent_seconds.items() if node_id not in starting]
    quiet = sum(seconds > SILENCE_SECONDS / 2 for seconds in started)
    limit = _COMMON_SILENCE_SECONDS if quiet > max(1, len(started) / 2) else SILENCE_SECONDS
    return [
        node for node, seconds in silent_seconds.items() if seconds > (_START_SECONDS if node in starting else limit)
    ]


@dataclass(frozen=True)
class _Absence:
    losses: int
    lost_at: float


class Absences:
    """A node that comes and goes must stay away longer each time, so that the job does not thrash."""

    def __init__(self) -> None:
        self._records: dict[str, _Absence] = {}

    def note(self, node_id: str, now: float) -> None:
        earlier = self._records[node_id].losses if node_id in self.recent(now) else 0
        self._records[node_id] = _Absence(earlier + 1, now)

    def recent(self, now: float) -> set[str]:
        return {node_id for node_id, record in self._records.items() if now - record.lost_at < _FORGIVEN_SECONDS}

    def may_return(self, node_id: str, now: float) -> bool:
        record = self._records.get(node_id)
        return record is None or now - record.lost_at >= min(_LONGEST_RETRY_SECONDS, 2.0 ** min(record.losses - 1, 16))
