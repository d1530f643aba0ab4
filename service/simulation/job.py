"""Models the job and its nodes: which are up and warm, and what the scheduler and planner make of them."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node, gpu_node
from everstep.service.planner.machines import machine_of, parse_cluster
from everstep.service.planner.memory import state_bytes
from everstep.service.planner.protection import Footprint, peer_of
from everstep.service.planner.search import NoLayoutError, Plan, plan
from everstep.service.planner.standby import standby_memory
from everstep.service.planner.timing import step_time
from everstep.service.planner.workload import workload_of
from everstep.service.recovery.replays import AUTO_REPLAY_EVERY_STEPS, with_sampled_replays
from everstep.service.runs.demand import check_demand, demand_of, pinned
from everstep.service.runs.model_inputs import shape_of
from everstep.service.runs.resolving import choose_precision
from everstep.service.scheduler.allocation import Claim, allocate
from everstep.service.spec.schema import JobSpec
from everstep.workers.agent.gpus import Gpu
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout


@dataclass(frozen=True)
class Allocation:
    plan: Plan
    granted_nodes: int  # the planner may leave some idle
    step_seconds: float
    protection: Protection
    replay_steps: float  # the cost of a scheduled replay
    has_standbys: bool
    peers: tuple[int, ...]  # of each of the plan's nodes, by position
    rank_bytes: int  # of state, on the fullest
    node_bytes: int
    total_bytes: int
    stored_bytes: int  # in a checkpoint


class Job:
    """The job has the cluster to itself. The nodes are alike, so each number of them is planned once."""

    def __init__(
        self,
        demand: Demand,
        nodes: list[Node],
        replay_every_steps: int | None = AUTO_REPLAY_EVERY_STEPS,
        hang_timeout_seconds: float | None = None,
        samples_replays: bool = True,
    ) -> None:
        self._samples_replays = samples_replays
        self.demand = demand
        self.nodes = nodes
        self.replay_every_steps = replay_every_steps
        self.hang_timeout_seconds = hang_timeout_seconds
        self._allocations: dict[int, Allocation | None] = {}
        self._least_step_seconds = 0.0
        if not (whole := self.on(len(nodes))):
            raise NoLayoutError(f"The job cannot run on this cluster: {self._shortage}")
        # The planner keeps all devices unless fewer are clearly faster. A fault must not earn that difference.
        self.whole, self._least_step_seconds = whole, whole.step_seconds

    def on(self, nodes: int) -> Allocation | None:
        """Returns None if the job has to wait. Nodes beyond the cluster's are spares, which it does not grow on."""
        nodes = min(nodes, len(self.nodes))
        if nodes not in self._allocations:
            self._allocations[nodes] = self._allocate(self.nodes[:nodes])
        return self._allocations[nodes]

    def _allocate(self, nodes: list[Node]) -> Allocation | None:
        demand = self.demand
        grant = allocate([Claim("job", demand, is_saved=True)], nodes, {})["job"]
        if grant.shortage:
            self._shortage = grant.shortage
            return None
        chosen = plan(demand, grant.nodes)
        layout, positions = chosen.layout, {node.id: position for position, node in enumerate(chosen.nodes)}
        stage_bytes = [state_bytes(demand.shape, layout, stage) for stage in range(layout.pp)]
        work, every, protection = workload_of(demand, on_gpus=True), self.replay_every_steps, self._protection(chosen)
        peers = _replica_holders(chosen) if protection.has_replicas else peer_of(chosen)
        step_seconds = step_time(work, machine_of(chosen.nodes[:1]), layout).total
        standby = standby_memory(work, layout, (layout,), chosen.nodes[0].gpu_memory_bytes or 0)
        return Allocation(
            plan=chosen,
            granted_nodes=len(grant.nodes),
            step_seconds=max(step_seconds, self._least_step_seconds),
            protection=replace(protection, verification=every is not None),
            replay_steps=protection.sample_passes / layout.micro_batches(demand.global_batch_size) or 1,
            has_standbys=standby.fits,
            peers=tuple(positions[peers.get(node.id, node.id)] for node in chosen.nodes),
            rank_bytes=max(stage_bytes),
            node_bytes=max(stage_bytes) * len(chosen.nodes[0].devices),
            total_bytes=sum(stage_bytes) * layout.devices // layout.pp,
            stored_bytes=state_bytes(demand.shape, Layout(), 0),
        )

    def _protection(self, chosen: Plan) -> Protection:
        demand, budgets = self.demand, {node.id: node.snapshot_memory_bytes for node in chosen.nodes}
        level = Footprint(workload_of(demand, on_gpus=True), chosen, bool(self.replay_every_steps)).best_level(budgets)
        protection = replace(level.protection, replay_every_steps=self.replay_every_steps)
        if self._samples_replays and self.replay_every_steps:
            return with_sampled_replays(protection, demand.shape, chosen.layout, demand.global_batch_size)
        return protection


def _replica_holders(chosen: Plan) -> dict[str, str]:
    """Returns another node for each, which has a replica of its first rank."""
    firsts = {node_id: chosen.layout.first_replica(own[0].rank) for node_id, own in chosen.assignments().items()}
    holders: dict[int, list[str]] = {}
    for rank, node in enumerate(chosen.rank_nodes()):
        holders.setdefault(chosen.layout.first_replica(rank), []).append(node.id)
    return {node_id: next(one for one in holders[first] if one != node_id) for node_id, first in firsts.items()}


def like_nodes(cluster: str, host_bytes_a_gpu: float) -> list[Node]:
    count, node_devices, kind = parse_cluster(cluster)
    return [
        gpu_node(
            f"node-{index}",
            "",
            [Gpu(f"GPU-{index}-{slot}", kind.memory_bytes, kind.has_bf16, kind.name) for slot in range(node_devices)],
            int(host_bytes_a_gpu * node_devices),
        )
        for index in range(count)
    ]


def job_of(spec: JobSpec, nodes: list[Node]) -> Job:
    """The named cluster counts as having the GPUs and labels that the spec asks for."""
    demand = demand_of(spec, shape_of(spec), choose_precision(spec, nodes))
    demand = replace(demand, spares=0, gpu=None, labels=(), spot="allow")
    check_demand(demand, Path(spec.model.source).name, nodes)
    every = spec.health.verify_every_steps
    replay_every_steps = AUTO_REPLAY_EVERY_STEPS if every == "auto" else every or None
    return Job(demand, nodes, replay_every_steps, pinned(spec.health.hang_timeout), every == "auto")


class Pool:
    def __init__(self, job: Job, spares: int, agent_start_seconds: float) -> None:
        self._job, self._spares, self._agent_start_seconds = job, spares, agent_start_seconds
        self._idle = dict.fromkeys(range(len(job.nodes) + spares))
        self._warm_at: dict[int, float] = {}
        self._ready_at: dict[int, float] = {}
        self._back_at: dict[int, float] = {}
        self.ready: list[int] = []  # those that the job has had longest first
        self.update(-math.inf)

    @property
    def next_change_at(self) -> float:
        return min([*self._warm_at.values(), *self._back_at.values()], default=math.inf)

    @property
    def down(self) -> int:
        return len(self._back_at)

    def warm_since(self, nodes: int) -> float:
        """Returns when the last of that many first nodes became ready."""
        return self._ready_at[self.ready[:nodes][-1]] if self.ready else math.inf

    def take_out(self, node: int, until: float) -> None:
        if node in self.ready:
            self.ready.remove(node)
        self._idle.pop(node, None)
        self._warm_at.pop(node, None)
        self._back_at[node] = max(until, self._back_at.get(node, 0))

    def update(self, now: float) -> None:
        for node in [node for node, at in self._back_at.items() if at <= now]:
            del self._back_at[node]
            self._idle[node] = None
        held = len(self.ready) + len(self._warm_at)
        allocation = self._job.on(held + len(self._idle))
        # A job that waits keeps all that it can get warm.
        wanted = allocation.granted_nodes + self._spares if allocation else held + len(self._idle)
        for node in list(itertools.islice(self._idle, max(0, wanted - held))):
            del self._idle[node]
            self._warm_at[node] = now + self._agent_start_seconds
        for node in [node for node, at in self._warm_at.items() if at <= now]:
            self._ready_at[node] = self._warm_at.pop(node)
            self.ready.append(node)
        self._idle.update(dict.fromkeys(self.ready[wanted:]))
        del self.ready[wanted:]
