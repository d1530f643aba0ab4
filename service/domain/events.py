"""A job's steps, events and log as numbered entries, and what its events add up to."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# The kinds of event that the service acts on.
QUARANTINED, SKIPPED, ROLLED_BACK, UPDATED = "quarantined", "skipped", "rolled_back", "updated"
SCORES, NO_SCORES = "scores", "no_scores"
STARTS = ("started", "resized", "moved", "restarted", "recovered")  # each start of the trainers has one
_CHANGES = (*STARTS, "waiting", "resumed", "suspended", "succeeded", "failed", "cancelled")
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
class StateChange:
    kind: str = ""
    time: float = 0


FindSaved = Callable[[int], SavedStep | None]


@dataclass(frozen=True)
class EventTotals:
    faults: dict[str, int] = field(default_factory=dict)  # by cause
    recoveries: int = 0
    recovery_seconds: float = 0
    spikes: int = 0
    checkpoint: SavedStep | None = None  # the last that still counts
    went_back_at: float = 0  # when a later one was last set aside
    change: StateChange = StateChange()  # the last. Of several waits in a row, the first
    faulted_generation: int = 0  # the last whose trainers' fault has been told

    def counting(self, events: Iterable[Mapping[str, Any]], find: FindSaved = lambda _: None) -> "EventTotals":
        """`find` gives an earlier checkpoint by its step."""
        totals = self
        for event in events:
            totals = totals._with(event)._with_change(event)._without_lost_checkpoint(event, find)
        return totals

    def _with(self, event: Mapping[str, Any]) -> "EventTotals":
        match event:
            case {"kind": "fault", "cause": cause}:
                faults = self.faults | {str(cause): self.faults.get(cause, 0) + 1}
                generation = event.get("generation", self.faulted_generation)
                return dataclasses.replace(self, faults=faults, faulted_generation=generation)
            case {"kind": "recovered", "seconds": seconds}:
                total = self.recovery_seconds + seconds
                return dataclasses.replace(self, recoveries=self.recoveries + 1, recovery_seconds=total)
            case {"kind": "spike"}:
                return dataclasses.replace(self, spikes=self.spikes + 1)
            case {"kind": "checkpoint", "step": step, "time": time, "seconds": seconds}:
                return dataclasses.replace(self, checkpoint=SavedStep(step, time, seconds))
        return self

    def _with_change(self, event: Mapping[str, Any]) -> "EventTotals":
        if (kind := event.get("kind")) not in _CHANGES or kind == self.change.kind == "waiting":
            return self
        return dataclasses.replace(self, change=StateChange(str(kind), event.get("time", 0)))

    def _without_lost_checkpoint(self, event: Mapping[str, Any], find: FindSaved) -> "EventTotals":
        left = event.get("checkpoint_step", event["step"] if event.get("kind") == ROLLED_BACK else None)
        if left is None or self.checkpoint is None:
            return self
        is_lost = self.checkpoint.step > (left if event["kind"] == "checkpoint_damaged" else event["step"])
        return dataclasses.replace(self, checkpoint=find(left), went_back_at=event.get("time", 0)) if is_lost else self


def stopped_at(before: float | None, events: Iterable[Mapping[str, Any]]) -> float | None:
    """When the job stopped training with no user having asked for it. None once it trains, or a user has acted."""
    for event in events:
        kind = event.get("kind")
        if kind == "failed" or (event.get("unasked") and before is None):
            before = event.get("time")
        elif kind in (*STARTS, "succeeded", "cancelled", "taken_over") or (kind in _CHANGES and event.get("user")):
            before = None
    return before
