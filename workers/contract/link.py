"""What a trainer and its agent say to each other."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.launch import Launch, Protection, RankAssignment
from everstep.workers.contract.snapshots import Retention, ShardId


class Signal(Enum):
    """From the agent."""

    # The ranks act on these together, after the step's all-reduce.
    STOP = auto()
    CHECKPOINT = auto()
    COPY_LANDED = auto()
    COPY_FAILED = auto()
    # These go to every rank, which may wait for them.
    CHANGE_STORED = auto()
    SKIP_STORED = auto()
    SKIP_REFUSED = auto()
    MILESTONE_SAVED = auto()
    MILESTONE_FAILED = auto()


@dataclass(frozen=True, eq=False)
class RunChange:
    """What a generation's trainers train from `first_step` on, if all of them have it before that step."""

    generation: int
    first_step: int
    config: RunConfig
    protection: Protection
    norms_every_steps: int
    ends_generation: bool  # before that step, which needs another layout


class Drill(StrEnum):
    """A real fault that a user may ask for."""

    KILL = "kill"
    FREEZE = "freeze"
    HANG = "hang"
    SLOW = "slow"
    BIT_FLIP = "bit-flip"
    NAN = "nan"
    NODE_LOSS = "node-loss"


@dataclass(frozen=True)
class SlotRequest:
    shard: ShardId
    size_bytes: int
    retention: Retention
    for_checkpoint: bool
    for_peer: bool
    final: bool  # the generation's last state or a milestone, which may go beyond the budget


@dataclass(frozen=True)
class SlotGrant:
    """`path` is None when no slot is free. `number` tells slots apart, as paths are used again."""

    number: int
    path: str | None


@dataclass(frozen=True)
class SlotFilled:
    pass


@dataclass(frozen=True)
class ProfileOrder:
    name: str
    steps: int


@dataclass(frozen=True)
class Listening:
    """Whether a job's own code is in a loop that takes signals. Otherwise it is stopped by SIGTERM."""

    is_listening: bool
    has_notice: bool = False  # it has got SIGTERM


@dataclass(frozen=True)
class FrozenSlot:
    path: str
    fills: bool  # this rank does, if the slot is empty or damaged


@dataclass(frozen=True)
class InMemory:
    """What a trainer may restore from without storage."""

    secret: str = ""  # for fetching from other agents
    shards: dict[ShardId, str] = field(default_factory=dict)  # paths of the slots on this node
    frozen: FrozenSlot | None = None


@dataclass(frozen=True)
class TrainerSetup:
    """The first message to a new trainer."""

    launch: Launch
    assignment: RankAssignment
    node_devices: tuple[str, ...]  # all that the job has on this node, in order
    progress_path: str
    stacks_path: str
    in_memory: InMemory
