"""A trainer's progress, in memory that its agent can read even when the trainer is stuck."""

import contextlib
import mmap
import operator
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

from everstep.workers.contract.reports import Group, Pace, Phase
from everstep.workers.contract.usage import TimeParts, Usage

_POSITION = struct.Struct("qqqd")
_PACE = struct.Struct("qddd")
_USAGE = struct.Struct("q5dqdd")
_USAGE_AT = _POSITION.size + _PACE.size
_COLLECTIVES = struct.Struct("qd")
_COLLECTIVES_AT = _USAGE_AT + _USAGE.size
SIZE_BYTES = _COLLECTIVES_AT + _COLLECTIVES.size
_PARTS = {
    Phase.COMPUTING: "compute",
    Phase.UPDATING: "compute",
    Phase.READING: "data",
    Phase.SNAPSHOTTING: "checkpoint",
}

Position = tuple[int, Phase, Group | None]  # the step, its phase, and whom the rank waits for


@dataclass(frozen=True)
class Reading:
    step: int
    phase: Phase
    waiting_for: Group | None
    changed_at: float  # on the node's monotonic clock
    pace: Pace
    collectives: int

    @property
    def is_busy(self) -> bool:
        return _is_busy(self.phase, self.waiting_for)


def read_progress(memory: mmap.mmap) -> Reading:
    step, phase, group, changed_at = _POSITION.unpack_from(memory)
    pace = Pace(*_PACE.unpack_from(memory, _POSITION.size))
    collectives, counted_at = _COLLECTIVES.unpack_from(memory, _COLLECTIVES_AT)
    return Reading(step, Phase(phase), Group(group) if group else None, max(changed_at, counted_at), pace, collectives)


def show_collectives(memory: mmap.mmap, count: int) -> None:
    memory[_COLLECTIVES_AT:SIZE_BYTES] = _COLLECTIVES.pack(count, time.monotonic())


def read_usage(memory: mmap.mmap) -> Usage:
    steps, *parts, memory_bytes, flops, utilisation = _USAGE.unpack_from(memory, _USAGE_AT)
    return Usage(steps, TimeParts(*parts), memory_bytes, flops, utilisation if steps else None)


class Progress:
    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory or mmap.mmap(-1, SIZE_BYTES)
        self.step = 0
        self.waiting_for: Group | None = None
        self.on_move: Callable[[Position], None] = self.show  # on a GPU, shown only once the device has got there
        self.phase = Phase.STARTING
        self._moved_at = time.monotonic()
        self._busy_seconds = 0.0
        self._pace = Pace()
        self._spent = dict(vars(TimeParts()))
        self._shown: tuple[str | None, float] = None, 0.0  # the part, and since when
        self._steps_made = 0
        self._move(None)

    def begin_step(self, step: int) -> None:
        self.step = step
        self.enter(Phase.READING)

    def tick(self) -> None:
        """Shows that long work with no wait in it is moving."""
        self._move(self.waiting_for)

    def enter(self, phase: Phase) -> None:
        self._move(self.waiting_for, phase)

    @contextlib.contextmanager
    def waiting(self, group: Group | None) -> Iterator[None]:
        """Marks a wait for other ranks or, with None, the rank's own work within one.

        An exception leaves the mark in place: that tells a victim's error from a culprit's.
        """
        outer = self.waiting_for
        self._move(group)
        yield
        self._move(outer)

    def take_busy_seconds(self) -> float:
        """What the host has spent on computing, without waiting, since the last call."""
        busy_seconds, self._busy_seconds = self._busy_seconds, 0.0
        return busy_seconds

    def count_step(self, seconds: float, compute_seconds: float, load: float = 0) -> None:
        sums = [*map(operator.add, astuple(self._pace), (1, seconds, compute_seconds, load))]
        self._pace = Pace(*sums)
        self._memory[_POSITION.size : _USAGE_AT] = _PACE.pack(*sums)

    def show_usage(self, peak_memory_bytes: int, peak_flops: float, utilisation: float) -> None:
        """Once a step."""
        self._steps_made += 1
        usage = self._steps_made, *self._spent.values(), peak_memory_bytes, peak_flops, utilisation
        self._memory[_USAGE_AT:_COLLECTIVES_AT] = _USAGE.pack(*usage)

    def show(self, position: Position) -> None:
        (step, phase, group), (part, since), now = position, self._shown, time.monotonic()
        if part:
            self._spent[part] += now - since
        self._shown = _part_of(phase, group), now
        # One write: struct.pack_into would first blank the record, in sight of the agent.
        self._memory[: _POSITION.size] = _POSITION.pack(step, phase, group or 0, now)

    def _move(self, group: Group | None, phase: Phase | None = None) -> None:
        since, self._moved_at = self._moved_at, time.monotonic()
        if _is_busy(self.phase, self.waiting_for):
            self._busy_seconds += self._moved_at - since
        self.waiting_for = group
        self.phase = self.phase if phase is None else phase
        self.on_move((self.step, self.phase, group))


def _is_busy(phase: Phase, waiting_for: Group | None) -> bool:
    return waiting_for is None and phase in (Phase.READING, Phase.COMPUTING, Phase.UPDATING)


def _part_of(phase: Phase, waiting_for: Group | None) -> str | None:
    if waiting_for and phase in _PARTS:
        return "bubble" if waiting_for is Group.PP else "communication"
    return _PARTS.get(phase)
