"""What users want of a job, where it stands, and why a well-formed request may be refused."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from everstep.workers.contract.errors import EverstepError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.usage import TimeParts


@dataclass(frozen=True)
class ScriptHistory:
    """What the starts of a run's `command` have shown."""

    devices: int = 0  # of the last start, or 0 before the first
    request: str = ""  # the submission or resume that the last start followed
    uses_loop: bool = False
    rank_state: tuple[str, ...] = ()  # the names of Loop's values that are kept for each rank
    rank_state_devices: int = 0  # the number of ranks that those belong to
    code: str = ""  # a digest of the script and the environment of the last start
    ended_at: int | None = None  # the step with which that start's Loop script has ended well
    has_left_loop: bool = False  # by `break`, so the same code must not go on from that step

    @property
    def has_started(self) -> bool:
        return self.devices > 0

    def may_restart(self, resume_command: object) -> bool:
        return self.uses_loop or bool(resume_command)


_NEVER_STARTED = ScriptHistory()


class JobState(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    RECOVERING = "recovering"
    SUSPENDED = "suspended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_active(self) -> bool:
        return self in (JobState.QUEUED, JobState.STARTING, JobState.RUNNING, JobState.RECOVERING)


class DesiredState(StrEnum):
    RUN = "run"
    SUSPEND = "suspend"
    PAUSE = "pause"  # suspended by a service that is stopping, and resumed by the next
    CANCEL = "cancel"


class Because(StrEnum):
    """What has caused a change of a job's state, or another start of its trainers."""

    USER = "user"
    SERVICE = "service"
    UPGRADE = "upgrade"
    SCHEDULER = "scheduler"
    CLOSED_NODE = "closed_node"
    FAULT = "fault"
    WAIT = "wait"
    STORAGE = "storage"
    UPDATE = "update"
    ROLLBACK = "rollback"
    MILESTONE = "milestone"
    PACE = "pace"
    SPIKE = "spike"
    SCRIPT = "script"


@dataclass(frozen=True)
class Stop:
    """Who or what has a job stop."""

    because: Because
    message: str = ""
    user: str | None = None
    back_to: JobState | None = None  # the state in which an operation found it. `message` is then its reason

    @property
    def requeues(self) -> bool:
        return self.because in (Because.SCHEDULER, Because.UPDATE, Because.ROLLBACK, Because.UPGRADE)


BY_THE_SERVICE = Stop(Because.SERVICE, "The service was stopped or upgraded.")


class OperationKind(StrEnum):
    UPDATE = "update"
    ROLLBACK = "rollback"
    CHECKPOINT = "checkpoint"
    PROFILE = "profile"


@dataclass(frozen=True)
class Operation:
    """What a user has asked of a job, until an event with its id says what came of it."""

    id: str
    kind: OperationKind
    user: str
    step: int | None = None  # from which an update holds, or to which a rollback goes
    settings: dict[str, Any] | None = None
    skip: tuple[tuple[int, int], ...] = ()
    unskip: tuple[tuple[int, int], ...] = ()  # skipped batches that lie ahead, and are to be trained after all
    steps: int = 0  # to profile
    revives: bool = False  # a job that had ended, and that must not train if this is refused

    @property
    def needs_a_stop(self) -> bool:
        return self.kind in (OperationKind.UPDATE, OperationKind.ROLLBACK)


@dataclass(frozen=True)
class Worker:
    rank: int
    node_id: str
    device: str
    pid: int
    dp: int
    tp: int
    pp: int
    cp: int
    peak_memory_bytes: int | None = None
    utilisation: float | None = None
    temperature_celsius: float | None = None


@dataclass(frozen=True)
class JobStatus:
    state: JobState = JobState.QUEUED
    reason: str | None = None
    step: int = 0
    generation: int = 0
    layout: Layout | None = None
    workers: tuple[Worker, ...] = ()
    spares: tuple[str, ...] = ()  # the nodes that are warm
    standbys: int = 0  # the standby trainers that are ready
    held_devices: int = 0  # that are reserved for it, which some may be while it waits
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    eval_loss: float | None = None  # the last
    best_step: int | None = None  # the trained step with the lowest eval loss
    best_eval_loss: float | None = None
    reference_answers: int | None = None  # that its latest reference pass has scored
    tokens_trained: int | None = None
    tokens_per_second: float | None = None
    step_seconds: float | None = None
    useful_seconds: float = 0  # spent on steps that were not made before
    elapsed_seconds: float = 0  # since training first began, without suspensions
    mfu: float | None = None
    peak_memory_bytes: int | None = None  # of the fullest device
    step_parts: TimeParts | None = None  # of a recent step, as a mean over the ranks
    time_spent: TimeParts = TimeParts()  # likewise, over all steps
    log_bytes: int = 0  # that its trainers have printed, and that were stored
    script: ScriptHistory = _NEVER_STARTED  # of a job that has a `command`

    def rolled_back_to(self, step: int) -> "JobStatus":
        unjudged = replace(self, eval_loss=None, best_step=None, best_eval_loss=None)
        return replace(unjudged, step=step, loss=None, grad_norm=None, lr=None, tokens_trained=None)

    @property
    def goodput(self) -> float | None:
        return min(1.0, self.useful_seconds / self.elapsed_seconds) if self.elapsed_seconds else None


class NotFoundError(EverstepError):
    pass


class WrongStateError(EverstepError):
    pass


class UnavailableError(EverstepError):
    """It may work later."""
