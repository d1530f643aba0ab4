"""Names for state, wherever it is held."""

from dataclasses import dataclass

from everstep.workers.contract.layout import Layout


@dataclass(frozen=True, order=True)
class SnapshotId:
    """The whole training state after `step`, as `generation` computed it."""

    generation: int
    step: int


@dataclass(frozen=True)
class ShardId:
    """What one rank held of a snapshot."""

    snapshot: SnapshotId
    layout: Layout
    rank: int


@dataclass(frozen=True)
class Retention:
    """Of the snapshots before `horizon`, only `keep` are still needed."""

    horizon: SnapshotId
    keep: tuple[SnapshotId, ...] = ()

    def needs(self, snapshot: SnapshotId) -> bool:
        return snapshot >= self.horizon or snapshot in self.keep


@dataclass(frozen=True, order=True)
class CheckpointId:
    """`attempt` keeps the file names of a second save of one snapshot apart from those of the first."""

    step: int
    generation: int
    attempt: str = "0"


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class SnapshotSource:
    """A snapshot in the agents' memory. `holders[rank]` are the agents that have that rank's shard."""

    snapshot: SnapshotId
    layout: Layout
    holders: tuple[tuple[Address, ...], ...]
