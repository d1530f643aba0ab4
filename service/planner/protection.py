"""Which snapshots and peer copies a plan's host memory can hold, and where each copy goes."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from everstep.service.planner.hardware import Node, by_rack
from everstep.service.planner.memory import offloaded_frozen_bytes, state_bytes
from everstep.service.planner.search import Plan
from everstep.service.planner.workload import Workload
from everstep.workers.contract.launch import Protection

_GPU_TRAINER_BYTES = 6 << 30  # of host memory, with its standby


class Level(NamedTuple):
    protection: Protection
    own_slots: int
    copy_slots: int


# Snapshots need a complete slot and one to write. Copies need two to receive, and a third of the node's own unless
# each snapshot waits for the last one's copy. The verified snapshot needs one more, and another if it was copied.
_LEVELS = (
    Level(Protection(), 0, 0),
    Level(Protection(snapshots=True), 2, 0),
    Level(Protection(snapshots=True, keeps_verified=True), 3, 0),
    Level(Protection(snapshots=True, peer_copies=True, waits_for_copies=True), 2, 2),
    Level(Protection(snapshots=True, peer_copies=True), 3, 2),
    Level(Protection(snapshots=True, peer_copies=True, keeps_verified=True), 4, 3),
)


def peer_of(plan: Plan) -> dict[str, str]:
    """Returns the node that gets each node's copies: one in another rack or, with a single rack, the next in a ring.

    A node receives from just one, so a rack with over half of the nodes has to keep some copies to itself.
    """
    racks = sorted(by_rack(plan.nodes).values(), key=len, reverse=True)
    ids = [node.id for rack in racks for node in rack]
    shift = len(racks[0]) if len(racks) > 1 else 1
    return dict(zip(ids, ids[shift:] + ids[:shift], strict=True)) if len(ids) > 1 else {}


def copied_ranks(plan: Plan) -> set[int]:
    """Returns one rank for each shard that has no replica in another rack or, with a single rack, on another node."""
    if len(plan.nodes) == 1:
        return set()
    if plan.layout.replica_period == plan.layout.copies:
        return set(range(plan.layout.devices))
    has_racks, domains = len(by_rack(plan.nodes)) > 1, collections.defaultdict(set)
    for rank, node in enumerate(plan.rank_nodes()):
        domains[plan.layout.first_replica(rank)].add((node.zone, node.rack) if has_racks else node.id)
    return {rank for rank, own in domains.items() if len(own) == 1}


def snapshot_budget_bytes(node: Node, free_bytes: int | None) -> int:
    """`free_bytes` is what the node has for the job while its trainers are not running, if that is known."""
    trainers = _GPU_TRAINER_BYTES * len(node.devices) if node.gpu_memory_bytes else 0
    share = node.snapshot_memory_bytes
    return share if free_bytes is None else min(share, max(free_bytes - trainers, free_bytes // 2))


class Footprint:
    """The host memory that each level of protection takes on each node of a plan."""

    def __init__(self, work: Workload, plan: Plan, replays: bool) -> None:
        layout = plan.layout
        self.copied_ranks = copied = copied_ranks(plan)
        stage_bytes = [state_bytes(work.shape, layout, stage) for stage in range(layout.pp)]
        offloads = layout.offload == "cpu" and bool(plan.nodes[0].gpu_memory_bytes)
        frozen_bytes = [offloaded_frozen_bytes(work, layout, stage) for stage in range(layout.pp)]
        self._offloaded = collections.Counter[str]()
        self._own, self._incoming = collections.Counter[str](), collections.Counter[str]()
        peers = peer_of(plan)
        for rank, node in enumerate(plan.rank_nodes()):
            self._own[node.id] += (size := stage_bytes[stage := layout.coordinates(rank).pp])
            self._offloaded[node.id] += offloads * (size + frozen_bytes[stage])
            if rank in copied:
                self._incoming[peers[node.id]] += size
        self.levels = [
            level._replace(protection=replace(level.protection, has_replicas=bool(peers and not copied)))
            for level in _LEVELS
            if (copied or not level.protection.peer_copies) and (replays or not level.protection.keeps_verified)
        ]

    def offloaded_bytes(self, node_id: str) -> int:
        """Returns the size of the state and the frozen weights that trainers keep in the same memory."""
        return self._offloaded[node_id]

    def bytes_of(self, level: Level, node_id: str) -> int:
        slot_bytes = level.own_slots * self._own[node_id] + level.copy_slots * self._incoming[node_id]
        return slot_bytes + self.offloaded_bytes(node_id)

    def best_level(self, budgets: Mapping[str, int]) -> Level:
        fitting = (
            level
            for level in reversed(self.levels)
            if all(self.bytes_of(level, node_id) <= budget for node_id, budget in budgets.items())
        )
        return next(fitting, self.levels[0])


def describe_protection(protection: Protection, nodes: int) -> str:
    if not protection.snapshots:
        return "every fault is recovered from storage"
    if nodes > 1 and not (protection.peer_copies or protection.has_replicas):
        faults = "a fault is recovered from memory, and a lost node from storage"
    else:
        faults = "a fault or a lost node is" if nodes > 1 else "a fault is"
        faults += " recovered from memory"
    if protection.waits_for_copies:
        return f"{faults}, though snapshots are only as frequent as peer copies"
    if protection.keeps_verified:
        return f"{faults}, and the last verified step is kept there too"
    return f"{faults}, with snapshots that wait for no copy" if protection.peer_copies else faults
