"""What trainers and agents tell the controller."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import Address, CheckpointId, ShardId, SnapshotId
from everstep.workers.contract.standby import NO_STANDBYS, StandbyStatus
from everstep.workers.contract.usage import Usage

PROTOCOL = 6  # of all that the service, controllers, agents and trainers say to each other


class Phase(IntEnum):
    STARTING = 0
    LOADING = 1
    COMPUTING = 2
    UPDATING = 3
    SNAPSHOTTING = 4
    FINISHED = 5
    READING = 6  # the step's rows
    EVALUATING = 7
    COMPILING = 8
    PROFILING = 9  # writing the trace
    WORKING = 10  # a job's own code, outside any step that it marks
    WAITING = 11  # for the controller to store something


class Group(IntEnum):
    """The ranks that a collective, a send or a receive waits for."""

    WORLD = 1
    DP = 2
    TP = 3
    PP = 4
    CP = 5
    EP = 6


class ErrorKind(StrEnum):
    COMMUNICATION = "communication"
    CORRUPTION = "corruption"
    DAMAGED_STATE = "damaged_state"
    DEVICE = "device"
    MISMATCH = "mismatch"
    NON_FINITE = "non_finite"
    PASSING_NON_FINITE = "passing_non_finite"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG_ANSWER = "wrong_answer"
    EXCEPTION = "exception"
    UNFIT_NODE = "unfit_node"  # which the agent reports as its node's problem


# A StepRecord's figures that have a value for each of several names.
NAMED_FIGURES = ("source_losses", "eval_losses", "weight_norms", "grad_norms", "eval_rewards")
REWARD_FIGURES = ("chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy", "kl")


@dataclass(frozen=True)
class StepRecord:
    step: int
    batch: int
    time: float
    loss: float | None  # a job's own code need not report these
    grad_norm: float | None
    lr: float | None
    tokens: int
    generation: int
    seconds: float
    verified_step: int = 0
    eval_loss: float | None = None  # after the update
    balance_loss: float | None = None
    expert_load: float | None = None  # the tokens of the busiest expert, over those of an average one
    loss_scale: float | None = None
    milestone: bool | None = None
    best: bool | None = None  # it is saved, as its eval loss is the lowest so far
    tokens_trained: int | None = None  # in all steps so far
    z_loss: float | None = None  # times its weight, as is the next
    router_z_loss: float | None = None
    max_logit: float | None = None
    noise_scale: float | None = None  # in tokens
    source_losses: dict[str, float] | None = None
    eval_losses: dict[str, float] | None = None
    weight_norms: dict[str, float] | None = None  # by layer, before the update
    grad_norms: dict[str, float] | None = None
    chosen_reward: float | None = None  # these six are of DPO and KTO
    rejected_reward: float | None = None
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    kl: float | None = None
    eval_rewards: dict[str, float] | None = None  # the same figures of the held-out data
    metrics: dict[str, float] | None = None  # the others that a job's own code reports
    # The controller adds these.
    mfu: float | None = None
    peak_memory_bytes: int | None = None

    @property
    def must_be_saved(self) -> bool:
        return bool(self.milestone or self.best)


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str


@dataclass(frozen=True)
class Evaluation:
    """On the held-out rows, with the weights that `step` left."""

    generation: int
    step: int
    loss: float
    tokens: int
    sets: dict[str, float] | None = None  # the loss of each, if there are several
    rewards: dict[str, float] | None = None
    best_step: int | None = None  # of the trained steps up to this one
    best_loss: float | None = None
    samples: tuple[Sample, ...] = ()


@dataclass(frozen=True)
class ReferenceProgress:
    """Of the pass in which the initial weights score the answers of DPO or KTO."""

    generation: int
    step: int  # after which it runs
    share: float
    answers: int  # that this pass has scored


@dataclass(frozen=True)
class SuspectRow:
    row: int
    loss: float
    documents: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Trial:
    """An earlier, ordinary batch on the weights that met a spike."""

    batch: int
    value_then: float
    value_now: float
    blames_weights: bool


@dataclass(frozen=True)
class Spike:
    generation: int
    step: int
    batch: int
    figure: str  # loss or grad_norm
    value: float
    usual: float
    rows: tuple[SuspectRow, ...]  # the highest loss first
    is_applied: bool
    trial: Trial


@dataclass(frozen=True)
class Recomputed:
    """A step was not finite with kernels that vary, and was when it ran again. That shows no device to be at fault."""

    generation: int
    step: int
    summary: str


@dataclass(frozen=True)
class StagedCopies:
    """The rank's host memory could not be pinned."""

    generation: int
    rank: int
    problem: str


@dataclass(frozen=True)
class ChangeHeard:
    """Every rank has the RunChange that was offered."""

    generation: int
    is_in_time: bool


@dataclass(frozen=True)
class Profiled:
    generation: int
    rank: int
    name: str


@dataclass(frozen=True)
class LogLine:
    time: float
    rank: int | None
    text: str


@dataclass(frozen=True)
class TrainersReady:
    """Every rank has its state, and the first step begins."""

    generation: int
    time: float


@dataclass(frozen=True)
class TrainerFinished:
    """The rank has made its last step, and its state is in a snapshot."""

    generation: int
    rank: int
    has_succeeded: bool = False  # a job's own code has ended well, and was not asked to; or a run stops early


@dataclass(frozen=True)
class LoopStarted:
    """A job's own code has reached `Loop.steps`, so it is safe to start again."""

    generation: int


@dataclass(frozen=True)
class LoopLeft:
    """A script has left its loop by `break`, and that step has a snapshot.

    The step counts only if the script then ends well. A restart after it would go on with the loop that was left.
    """

    generation: int
    record: StepRecord


@dataclass(frozen=True)
class RankState:
    """The values that `Loop` keeps for each rank, and how many ranks they belong to: 0 if there are none."""

    generation: int
    names: tuple[str, ...]
    ranks: int


@dataclass(frozen=True)
class WorkerStarted:
    """By Ray Train."""

    generation: int
    rank: int
    node_id: str
    device: str
    pid: int


@dataclass(frozen=True)
class WorkerFailed:
    """Ray Train itself starts its workers again."""

    generation: int
    rank: int
    summary: str
    has_died: bool


@dataclass(frozen=True)
class TrainerError:
    generation: int
    rank: int
    time: float
    step: int
    kind: ErrorKind
    summary: str
    traceback: str = ""
    suspects: tuple[int, ...] = ()  # the ranks that may be at fault, if not simply the one that raised
    holder: Address | None = None  # of a damaged snapshot, if that is another node's agent


@dataclass(frozen=True)
class TrainerExit:
    generation: int
    rank: int
    time: float
    status: int  # negative: the signal that ended it
    out_of_memory: bool = False  # the kernel chose it


@dataclass(frozen=True)
class FileChecksum:
    name: str
    crc32: int
    shard_bytes: tuple[tuple[int, int], ...] = ()  # of an index: the rank and the size of each file that it lists


@dataclass(frozen=True)
class CheckpointPart:
    """One node's files of a checkpoint are on storage."""

    checkpoint: CheckpointId
    index: FileChecksum
    ranks: tuple[int, ...]
    total_ranks: int
    seconds: float
    layout: Layout | None = None  # None from an agent of an earlier release


@dataclass(frozen=True)
class CheckpointFailure:
    checkpoint: CheckpointId
    reason: str
    damaged: SnapshotId | None = None  # set if the snapshot itself is at fault
    corrupt_on: str | None = None  # the node, if the snapshot fails its checksum there


TrainerMessage = (
    StepRecord
    | Evaluation
    | ReferenceProgress
    | Spike
    | Recomputed
    | StagedCopies
    | ChangeHeard
    | Profiled
    | TrainersReady
    | TrainerFinished
    | TrainerError
    | TrainerExit
    | LoopStarted
    | LoopLeft
    | RankState
    | WorkerStarted
    | WorkerFailed
)
Message = TrainerMessage | LogLine | CheckpointPart | CheckpointFailure | GpuReport


@dataclass(frozen=True)
class Pace:
    """Sums over a rank's whole steps, but for a generation's first."""

    steps: int = 0
    seconds: float = 0
    compute_seconds: float = 0  # without waiting for other ranks
    load: float = 0  # the length of its rows over that of all ranks' rows, where rows vary in length


@dataclass(frozen=True)
class RankProgress:
    """Read from shared memory and the kernel, without the trainer's help."""

    generation: int
    rank: int
    step: int
    phase: Phase
    waiting_for: Group | None
    idle_seconds: float
    stopped: bool  # by a signal or a debugger
    told_to_end: bool = False  # by SIGTERM
    pace: Pace = Pace()
    usage: Usage = Usage()
    collectives: int = 0  # that a job's own code has begun among all ranks


@dataclass(frozen=True)
class AgentReport:
    """`messages` are all that the controller has not acknowledged; `cursor` acknowledges them."""

    cursor: int
    messages: tuple[Message, ...]
    progress: tuple[RankProgress, ...]
    ready: bool  # trainers can be forked at once
    problem: str | None  # why this node can never train the job
    transfer: Address | None
    protocol: int
    standbys: StandbyStatus = NO_STANDBYS


@dataclass(frozen=True)
class Inventory:
    """What an agent holds once its trainers have ended."""

    own: tuple[ShardId, ...]
    copies: tuple[ShardId, ...]
    transfer: Address
    rendezvous: Address  # listening, for the next generation
    free_bytes: int | None = None  # of host memory, with what the job's slots hold
    prepared: str = ""  # names the preparation for which all its standbys are connected
