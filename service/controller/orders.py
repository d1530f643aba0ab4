"""What the service and a controller exchange."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from everstep.service.job_state import Act, JobStatus, Wish
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.reporting.trackers import TrackingSettings
from everstep.service.scheduler.allocation import Devices
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.logins import Login

# The kinds of event that the service acts on.
QUARANTINED, SKIPPED, ROLLED_BACK = "quarantined", "skipped", "rolled_back"


@dataclass(frozen=True)
class ControllerSettings:
    job_id: str
    epoch: int  # counts the job's controllers
    config: AnyConfig
    secret: str
    status: JobStatus = field(default_factory=JobStatus)  # as the service last knew it
    replaces_lost_controller: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    checkpoint_every_steps: int | None = None
    checkpoints_kept: int = 3
    hang_timeout_seconds: float | None = None
    verifies_state: bool = True
    outlives_service: bool = True
    replay_every_steps: int | None = None
    skips_non_finite: bool = False
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    name: str = ""
    tracking: TrackingSettings | None = None
    milestone_every_steps: int | None = None
    on_spike: str = "alert"
    compiles: bool = False
    withheld_logins: tuple[Login, ...] = ()
    resume_command: tuple[str, ...] = ()
    request: str = ""  # names the submission or resume by which a user last asked the job to run
    has_run: bool = False  # since that request
    how_lost: str = ""  # the controller that this one replaces
    failure: str | None = None  # with one, the controller only saves the job, which then fails for this reason


@dataclass(frozen=True)
class Orders:
    wish: Wish
    demand: Demand
    nodes: tuple[Node, ...]  # reserved for the job
    preempted: frozenset[str] = frozenset()  # nodes that will soon be gone
    spares: tuple[Node, ...] = ()  # reserved too, and kept warm
    term: int = 0  # of the leader that gives them
    acts: tuple[Act, ...] = ()
    pause_reason: str = ""  # why the wish is PAUSE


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


@dataclass(frozen=True)
class Briefing:
    """A status that has ended comes only with the journal's last entries."""

    status: JobStatus
    entries: tuple[Entry, ...]
    in_use: Devices  # must stay reserved, whatever the orders say
    unreachable: frozenset[str]
    # A controller of an earlier release sends no later field, so each needs a plain default.
    slowdowns: tuple[tuple[tuple[str, str], float], ...] = ()  # as in the scheduler's Claim
    protocol: int = 1
    suspends_itself: bool = False
    crash: str | None = None  # the exception that has stopped the controller, which is then as good as lost
