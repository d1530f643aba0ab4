"""A trainer's progress, in memory that its agent can read even when the trainer is stuck."""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from everstep.workers.contract.reports import Group, Phase

_RECORD = struct.Struct("qqqd")
SIZE_BYTES = _RECORD.size


@dataclass(frozen=True)
class Reading:
    step: int
    phase: Phase
    waiting_for: Group | None
    changed_at: float  # on the node's monotonic clock


def read_progress(memory: mmap.mmap) -> Reading:
    step, phase, group, changed_at = _RECORD.unpack_from(memory)
    return Reading(step, Phase(phase), Group(group) if group else None, changed_at)


class Progress:
    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory or mmap.mmap(-1, SIZE_BYTES)
        self.step = 0
        self.waiting_for: Group | None = None
        self._phase = Phase.STARTING
        self._publish(None)

    def begin_step(self, step: int) -> None:
        self.step = step
        self.enter(Phase.COMPUTING)

    def tick(self) -> None:
        """Shows that long work with no wait in it is moving."""
        self._publish(self.waiting_for)

    def enter(self, phase: Phase) -> None:
        self._publish(self.waiting_for, phase)

    @contextlib.contextmanager
    def waiting(self, group: Group | None) -> Iterator[None]:
        """Marks a wait for other ranks or, with None, the rank's own work within one.

        An exception leaves the mark in place: that tells a victim's error from a culprit's.
        """
        outer = self.waiting_for
        self._publish(group)
        yield
        self._publish(outer)

    def _publish(self, group: Group | None, phase: Phase | None = None) -> None:
        self.waiting_for = group
        self._phase = self._phase if phase is None else phase
        # One write: struct.pack_into would first blank the record, in sight of the agent.
        self._memory[:SIZE_BYTES] = _RECORD.pack(self.step, self._phase, group or 0, time.monotonic())
