"""Defines the messages between the service and a controller."""

from dataclasses import dataclass, field, replace

from everstep.service.domain.events import Entry, EventTotals, Scores
from everstep.service.domain.job_state import DesiredState, JobStatus, Operation, Stop, Worker
from everstep.service.health.quarantine import Strike
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.recovery.cadence import RetentionPolicy
from everstep.service.scheduler.allocation import Devices
from everstep.service.spec.sections import TrackingSpec
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.launch import Login, Protection
from everstep.workers.records.run_record import RunRecord

UPGRADED = "it was of another release"  # a way to lose a controller that is no fault


@dataclass(frozen=True)
class Policy:
    """The settings that an update may change under a running controller."""

    checkpoint_every_steps: int | None = None
    checkpoints_kept: int = 3
    milestone_every_steps: int | None = None
    hang_timeout_seconds: float | None = None
    verifies_state: bool = True
    replay_every_steps: int | None = None
    samples_replays: bool = False  # where that is cheaper
    skips_non_finite: bool = False
    on_spike: str = "alert"
    max_rollbacks: int = 0
    norms_every_steps: int = 0
    tracking: TrackingSpec | None = None
    keeps_best: bool = False

    @property
    def retention(self) -> RetentionPolicy:
        rolls_back = self.on_spike == "rollback"
        return RetentionPolicy(self.checkpoints_kept, self.milestone_every_steps, rolls_back, self.keeps_best)

    def applied_to(self, protection: Protection) -> Protection:
        """With all that the layout and the memory do not depend on."""
        return replace(
            protection,
            checkpoint_every_steps=self.checkpoint_every_steps,
            milestone_every_steps=self.milestone_every_steps,
            stops_at_spikes=self.on_spike != "alert",
            keeps_best=self.keeps_best,
        )


@dataclass(frozen=True)
class ControllerSettings:
    job_id: str
    epoch: int  # counts the job's controllers
    config: AnyConfig
    secret: str
    status: JobStatus = field(default_factory=JobStatus)  # as the service last knew it
    replaces_lost_controller: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    policy: Policy = Policy()
    outlives_service: bool = True
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    name: str = ""
    compiles: bool = False
    withheld_logins: tuple[Login, ...] = ()
    resume_command: tuple[str, ...] = ()
    request: str = ""  # names the submission or resume by which a user last asked the job to run
    has_run: bool = False  # since that request
    how_lost: str = ""  # the controller that this one replaces
    inherited_devices: Devices = frozenset()  # on which that controller's trainers may still run
    inherited_workers: tuple[Worker, ...] = ()  # of the generation in `status`
    totals: EventTotals = field(default_factory=EventTotals)  # of the job's events so far
    failure: str | None = None  # with one, the controller only saves the job, which then fails for this reason


@dataclass(frozen=True)
class Amendment:
    """An update or a rollback that the service has checked. The controller carries it out, or reports a miss."""

    operation: Operation
    record: RunRecord
    base: object  # `base_of` the record from which it was worked out
    policy: Policy
    first_step: int  # no step from this one on may have been trained, unless it is a rollback
    ends_generation: bool = False
    notices: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, int]:
        return self.operation.id, self.first_step


def base_of(record: RunRecord) -> object:
    """Returns a value that differs after each change that a controller can make to the record."""
    return record.config.data.skip, record.operation


@dataclass(frozen=True)
class Directives:
    desired_state: DesiredState
    demand: Demand
    nodes: tuple[Node, ...]  # reserved for the job
    preempted: frozenset[str] = frozenset()  # nodes that will soon be gone
    spares: tuple[Node, ...] = ()  # reserved too, and kept warm
    term: int = 0  # of the leader that gives them
    operations: tuple[Operation, ...] = ()
    stop: Stop | None = None  # why the desired state is not RUN
    strikes: tuple[Strike, ...] = ()  # the job's own, and those of any job on its devices and nodes
    needed_steps: frozenset[int] = frozenset()  # that other jobs need saved and kept
    scores: tuple[Scores, ...] = ()  # for the trackers, until an event says that they have them
    shortage: str | None = None  # as in the scheduler's Grant, and so is the next
    eviction: str | None = None
    amendment: Amendment | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StatusReport:
    """A status that has ended comes only with the journal's last entries."""

    status: JobStatus
    entries: tuple[Entry, ...]
    in_use: Devices  # must stay reserved, whatever the directives say
    unreachable: frozenset[str]
    slowdowns: tuple[tuple[tuple[str, str], float], ...]  # as in the scheduler's Claim
    suspends_itself: bool
    crash: str | None  # the exception that has stopped the controller, which is then as good as lost
    inherited: Devices = frozenset()  # must stay reserved too, until a lost controller's trainers there have ended
    missed: tuple[str, int] | None = None  # the key of the last amendment that came too late
    record: RunRecord | None = None  # as it is stored, if any of the entries tells of a change to it
