"""What a generation's trainers are started with."""

from dataclasses import dataclass
from enum import StrEnum

from everstep.workers.contract.config import AnyConfig, RunConfig
from everstep.workers.contract.layout import Layout, ceil_div
from everstep.workers.contract.snapshots import Address, CheckpointId, SnapshotId, SnapshotSource

PROBATION_STEPS = 10  # all are replayed after a mismatch, so a device that keeps erring is soon caught again


class Login(StrEnum):
    HUGGINGFACE = "huggingface"
    WANDB = "wandb"
    MLFLOW = "mlflow"


@dataclass(frozen=True)
class Protection:
    """How the state is kept safe while the job trains."""

    snapshots: bool = False
    peer_copies: bool = False
    checkpoint_every_steps: int | None = None  # None: when the controller asks
    verification: bool = False  # that the state does not change between updates
    replay_every_steps: int | None = None
    keeps_verified: bool = False  # the snapshot of the last step that a replay has confirmed
    milestone_every_steps: int | None = None
    needed_steps: tuple[int, ...] = ()  # further milestones, which other jobs wait for
    stops_at_spikes: bool = False  # before the update
    accepted_spike: int = 0  # the batch of one at which the job was suspended, and which is now trained
    replays_until_step: int = 0  # each step up to it, while a device is under suspicion
    waits_for_copies: bool = False  # no snapshot is taken while a peer copy is under way, which saves a slot
    has_replicas: bool = False  # another node holds each shard anyway
    sample_passes: int = 0  # of one micro-batch, in place of a scheduled replay of the whole step
    keeps_best: bool = False  # each step whose eval loss is the lowest so far is saved, as a milestone is

    @property
    def goes_past_milestones(self) -> bool:
        """The trainers keep a milestone's snapshot while it is saved. Without room for that, they end there."""
        return self.snapshots and not self.waits_for_copies

    def next_replay(self, step: int) -> int | None:
        """The first step from that one on that is replayed, milestones apart."""
        if not (every := self.replay_every_steps):
            return None
        return step if step <= self.replays_until_step else ceil_div(step, every) * every

    def is_milestone(self, step: int) -> bool:
        every = self.milestone_every_steps
        return step in self.needed_steps or bool(every and step % every == 0)

    def is_sampled(self, step: int) -> bool:
        return bool(self.sample_passes) and step > self.replays_until_step and self.next_replay(step) == step


@dataclass(frozen=True)
class NodeProtection:
    """One node's part in a generation's protection."""

    budget_bytes: int  # for snapshots
    peer: Address | None = None
    replicated_ranks: frozenset[int] = frozenset()  # whose shards need no peer copy
    frozen_bytes: int = 0  # what the snapshots leave of the budget


@dataclass(frozen=True)
class Launch:
    """The same for every rank."""

    config: AnyConfig
    generation: int
    layout: Layout
    rendezvous: Address
    source: SnapshotSource | CheckpointId | None = None  # None: the initial weights
    protection: Protection = Protection()
    last_copied: SnapshotId | None = None  # the newest snapshot that would survive the loss of a node
    reporting_ranks: tuple[int, ...] = (0,)  # those that report each step
    verified_step: int = 0  # the last that a replay has confirmed
    last_verified: SnapshotId | None = None
    fallback: SnapshotId | None = None  # kept until the source has been read, as that may be damaged
    norms_every_steps: int = 100
    prepared: str = ""  # names the preparation whose standbys are connected for it
    # For a job's own code:
    devices_by_node: tuple[tuple[str, tuple[str, ...]], ...] = ()  # in the order of the ranks
    restarts: int = 0

    @property
    def run(self) -> RunConfig:
        assert isinstance(self.config, RunConfig)
        return self.config

    @property
    def resume_step(self) -> int:
        if isinstance(self.source, SnapshotSource):
            return self.source.snapshot.step
        return self.source.step if self.source else 0


@dataclass(frozen=True)
class RankAssignment:
    """A rank and the device that it trains on: `cpu:N`, or a GPU's UUID."""

    rank: int
    device: str

    @property
    def on_gpu(self) -> bool:
        return not self.device.startswith("cpu:")


Seat = RankAssignment  # Ray loads this name to reach an agent of bf00aff, whose snapshots an upgrade must save
