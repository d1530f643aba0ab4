"""A job's steps, events and log as numbered entries, and what its events add up to."""

import dataclasses
import functools
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# The kinds of event that the service acts on.
QUARANTINED, SKIPPED, ROLLED_BACK, UPDATED = "quarantined", "skipped", "rolled_back", "updated"
SCORES, NO_SCORES = "scores", "no_scores"
_SHOWN_SCORES = 5


class EntryKind(StrEnum):
    STEP = "step"
    EVENT = "event"
    LOG = "log"


@dataclass(frozen=True)
class Entry:
    number: int
    kind: EntryKind
    record: dict[str, Any]


def service_event(kind: str, step: int, message: str, **details: Any) -> list[Entry]:
    """One that is in no controller's journal, with its line of the log."""
    event = {"time": time.time(), "kind": kind, "step": step, "message": message, **details}
    line = {"time": event["time"], "rank": None, "text": f"{kind}: {message}"}
    return [Entry(0, EntryKind.EVENT, event), Entry(0, EntryKind.LOG, line)]


def change_the_run(entries: Iterable[Entry]) -> bool:
    return any(entry.record.get("kind") in (SKIPPED, ROLLED_BACK, UPDATED) for entry in entries)


@dataclass(frozen=True)
class Scores:
    """The numbers that an evaluation job has written for one step of a run."""

    job: str
    step: int
    values: dict[str, float]

    @property
    def message(self) -> str:
        shown = [f"{name} {value:.4g}" for name, value in self.values.items()][:_SHOWN_SCORES]
        more = f", and {len(self.values) - len(shown):,} more" * (len(self.values) > len(shown))
        return f"Job {self.job} has evaluated step {self.step}: {', '.join(shown)}{more}."

    def entries(self) -> list[Entry]:
        return service_event(SCORES, self.step, self.message, job=self.job, scores=self.values)


class Cause(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"
    DEVICE = "device"
    STRAGGLER = "straggler"
    CORRUPTION = "corruption"
    NON_FINITE = "non_finite"
    OUT_OF_MEMORY = "out_of_memory"
    USER_ERROR = "user_error"


@dataclass(frozen=True)
class SavedStep:
    step: int
    time: float
    seconds: float


@dataclass(frozen=True)
class EventTotals:
    faults: dict[str, int] = field(default_factory=dict)  # by cause
    recoveries: int = 0
    recovery_seconds: float = 0
    checkpoint: SavedStep | None = None  # the last

    def counting(self, events: Iterable[Mapping[str, Any]]) -> "EventTotals":
        return functools.reduce(EventTotals._with, events, self)

    def _with(self, event: Mapping[str, Any]) -> "EventTotals":
        match event:
            case {"kind": "fault", "cause": cause}:
                return dataclasses.replace(self, faults=self.faults | {str(cause): self.faults.get(cause, 0) + 1})
            case {"kind": "recovered", "seconds": seconds}:
                total = self.recovery_seconds + seconds
                return dataclasses.replace(self, recoveries=self.recoveries + 1, recovery_seconds=total)
            case {"kind": "checkpoint", "step": step, "time": time, "seconds": seconds}:
                return dataclasses.replace(self, checkpoint=SavedStep(step, time, seconds))
        return self
