"""Tracks where the job's state is, in memory and on storage, so that the real `choose_source` can decide."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from everstep.service.recovery.sources import Source, choose_source
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Inventory
from everstep.workers.contract.snapshots import Address, CheckpointId, ShardId, SnapshotId

_NOWHERE = Address("", 0)


@dataclass(frozen=True)
class Snapshot:
    id: SnapshotId
    nodes: Sequence[int]
    peers: Sequence[int] | None  # by position; None if it was not copied
    gone: set[int] = field(default_factory=set)  # nodes that no longer have any of it


class SavedState:
    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self._checkpoints = [range(1)]  # the initial weights can always be had

    def add_checkpoints(self, steps: range) -> None:
        if steps:
            self._checkpoints.append(steps)

    def save_newest(self) -> None:
        if (step := self.source().step) > self._checkpoints[-1][-1]:
            self.add_checkpoints(range(step, step + 1))

    def forget(self, nodes: Collection[int]) -> None:
        for snapshot in self.snapshots:
            snapshot.gone.update(nodes)

    def set_aside(self, after_step: int) -> None:
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.id.step <= after_step]
        while self._checkpoints[-1][0] > after_step:
            self._checkpoints.pop()
        self._checkpoints[-1] = self._checkpoints[-1][: bisect.bisect(self._checkpoints[-1], after_step)]

    def source(self) -> Source:
        """Nodes that still have their shards are all alike, so one stands for them, beside each that does not."""
        own: dict[int, list[ShardId]] = defaultdict(list)
        copies: dict[int, list[ShardId]] = defaultdict(list)
        for snapshot in self.snapshots:
            nodes, gone = snapshot.nodes, snapshot.gone
            positions = [nodes.index(node) for node in gone if node in nodes]
            positions += next(([position] for position, node in enumerate(nodes) if node not in gone), [])
            for rank, position in enumerate(positions):
                shard = ShardId(snapshot.id, Layout(dp=len(positions)), rank)
                if nodes[position] not in gone:
                    own[nodes[position]].append(shard)
                if snapshot.peers and (peer := nodes[snapshot.peers[position]]) not in gone:
                    copies[peer].append(shard)
        inventories = {
            str(node): Inventory(tuple(own[node]), tuple(copies[node]), _NOWHERE, _NOWHERE) for node in {*own, *copies}
        }
        return choose_source(inventories, CheckpointId(self._checkpoints[-1][-1], 0), is_usable=lambda _: True)
