"""Tracks one generation, which is one start of a job's trainers."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from everstep.service.controller.messages import Policy
from everstep.service.controller.meter import Meter
from everstep.service.controller.runtime import Clock
from everstep.service.controller.safeguards import choose_safeguards, with_replays_of
from everstep.service.domain.job_state import Worker
from everstep.service.health.diagnosis import WRONG_RESULTS, Signals
from everstep.service.health.limits import RECENT_STEPS
from everstep.service.health.pace import PaceLog
from everstep.service.planner.search import Plan
from everstep.service.recovery.sources import Source
from everstep.workers.contract.config import AnyConfig, CodeConfig, RunConfig
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.launch import Launch, NodeProtection, Protection
from everstep.workers.contract.reports import (
    Inventory,
    LoopLeft,
    RankProgress,
    StepRecord,
    TrainerError,
    TrainerExit,
    TrainerFinished,
    TrainerMessage,
    TrainersReady,
)
from everstep.workers.contract.snapshots import Address, SnapshotSource

_RECENT_GPU_REPORTS = 1000


class Generation:
    def __init__(self, number: int, plan: Plan, source: Source, config: AnyConfig, restarts: int, clock: Clock) -> None:
        self._clock = clock
        self.number = number
        self.plan = plan
        self.source = source
        self.node_ids = [node.id for node in plan.nodes]
        self.launched_at = self._clock.monotonic()
        self.step = source.step
        self.start_seconds: float | None = None  # until the end of the first step
        self.first_step_seconds = 0.0
        self.step_seconds: collections.deque[float] = collections.deque(maxlen=RECENT_STEPS)
        self.first_error_at: float | None = None
        self.is_ready = self.is_halted = self.has_failed_milestone = self.was_told_to_stop = self.is_at_milestone = (
            False
        )
        self._launch_time = clock.time()
        self.protection = Protection()
        self.milestones: list[int] = []  # that the trainers have gone past or wait at, and still keep
        self.step_of_break: StepRecord | None = None
        self.under_notice: set[str] = set()
        on_gpu = plan.nodes[0].gpu_memory_bytes is not None
        self.runs_own_code = isinstance(config, CodeConfig)
        self.pace: PaceLog | None = None
        self.meter = Meter(plan.layout.devices, 0)
        if isinstance(config, RunConfig):
            self.pace = PaceLog(config.model.architecture, plan.layout, config.train.global_batch_size, on_gpu)
            self.meter = Meter(plan.layout.devices, config.model.architecture.flops_per_token(config.data.seq_len))
        self._restarts = restarts
        self._config = config
        self._places = [(node.id, device) for node in plan.nodes for device in node.devices]
        self._ranks = {place: rank for rank, place in enumerate(self._places)}
        self._rank_nodes = [node.id for node in plan.rank_nodes()]
        self._inventories: Mapping[str, Inventory] = {}  # as they were at the launch
        self._snapshot_holders: dict[Address, str] = {}
        self._gpu_reports: list[tuple[int, GpuReport]] = []
        self._lost_nodes: dict[str, str] = {}
        self._silent_seconds = 0.0
        self._exits: list[TrainerExit] = []
        self._errors: list[TrainerError] = []
        self._finished: dict[int, bool] = {}  # whether it has succeeded, by rank

    @property
    def has_finished(self) -> bool:
        return len(self._finished) == self.plan.layout.devices

    @property
    def has_succeeded(self) -> bool:
        """Says whether a job's own code has ended well on every rank, or a run has stopped early."""
        return self.has_finished and all(self._finished.values())

    @property
    def needs_no_other_node(self) -> bool:
        """A snapshot is known to be complete one step after it is taken."""
        return self.step >= self.source.step + 2 or (self.runs_own_code and self.is_ready and not self.source.state)

    @property
    def saw_wrong_results(self) -> set[tuple[str, str]]:
        """Holds the node and device of each rank that has reported one."""
        return {self._places[error.rank] for error in self._errors if error.kind in WRONG_RESULTS}

    def noticeable_at(self, diagnosis_delay_seconds: float) -> float:
        """When a controller that was listening would have found its fault. This one may have been frozen."""
        ended_at = (max(one.time, self._launch_time) for of_kind in (self._exits, self._errors) for one in of_kind)
        return min([self._clock.time(), *(moment + diagnosis_delay_seconds for moment in ended_at)])

    def hear(self, message: TrainerMessage) -> None:
        if isinstance(message, StepRecord):
            if message.step <= self.step:  # another node has told it
                return
            self.step, self.step_of_break = message.step, None  # another `for` may take up the steps that one left
            self.is_at_milestone = message.must_be_saved
            if message.must_be_saved and (self.protection.goes_past_milestones or not message.milestone):
                self.milestones.append(message.step)
            if self.start_seconds is None:
                self.start_seconds = self._clock.monotonic() - self.launched_at
                self.first_step_seconds = message.seconds
            else:
                self.step_seconds.append(message.seconds)
        elif isinstance(message, TrainerFinished):
            self._finished[message.rank] = message.has_succeeded
        elif isinstance(message, LoopLeft):
            self.step_of_break = message.record
        elif isinstance(message, TrainerExit):
            self._exits.append(message)
        elif isinstance(message, TrainerError):
            self._errors.append(message)
            self.first_error_at = self.first_error_at or self._clock.monotonic()
        elif isinstance(message, TrainersReady):
            self.is_ready = True

    def protection_under(self, policy: Policy) -> Protection | None:
        """What its trainers run with after an update. None if that needs new ones."""
        wanted, _ = choose_safeguards(policy, self._config, self.plan, self._inventories)
        return with_replays_of(wanted, policy.applied_to(self.protection), self._config)

    def hear_of_gpu(self, report: GpuReport) -> None:
        if (rank := self.rank_on(report.node_id, report.device)) is not None:
            self._gpu_reports = [*self._gpu_reports[-_RECENT_GPU_REPORTS:], (rank, report)]

    def lose(self, nodes: Mapping[str, str], silent_seconds: float) -> None:
        if own := {node_id: how for node_id, how in nodes.items() if node_id in self.node_ids}:
            self._lost_nodes |= own
            self._silent_seconds = self._silent_seconds or silent_seconds

    def signals(self, progress: Sequence[RankProgress], all_heard_since_first_error: bool) -> Signals:
        waited = self._clock.monotonic() - self.first_error_at if self.first_error_at else 0
        return Signals(
            rank_nodes=self._rank_nodes,
            lost_nodes=self._lost_nodes,
            exits=self._exits,
            errors=self._errors,
            progress=progress,
            seconds_since_first_error=waited,
            all_heard_since_first_error=all_heard_since_first_error,
            lost_nodes_silent_seconds=self._silent_seconds,
            gpu_reports=self._gpu_reports,
            snapshot_holders=self._snapshot_holders,
        )

    def launches(
        self,
        node_protections: Mapping[str, NodeProtection],
        inventories: Mapping[str, Inventory],
        verified_step: int,
        prepared: str = "",
        norms_every_steps: int = 0,
    ) -> dict[str, list[Any]]:
        """Returns the arguments of each agent's `launch`, by node."""
        self._inventories = dict(inventories)
        if isinstance(self.source.state, SnapshotSource):
            self._snapshot_holders = {inventory.transfer: node_id for node_id, inventory in inventories.items()}
        assignments, protection = self.plan.assignments(), self.protection
        launch = Launch(
            config=self._config,
            generation=self.number,
            layout=self.plan.layout,
            rendezvous=inventories[self.node_ids[0]].rendezvous,
            source=self.source.state,
            protection=protection,
            last_copied=self.source.last_copied if protection.peer_copies else None,
            # Whichever of these two nodes has rank 0's snapshot has also reported its step.
            reporting_ranks=tuple(assignments[node_id][0].rank for node_id in self.node_ids[:2]),
            verified_step=min(verified_step, self.source.step),
            last_verified=self.source.last_verified if protection.keeps_verified else None,
            fallback=self.source.fallback,
            devices_by_node=tuple((node.id, node.devices) for node in self.plan.nodes if self.runs_own_code),
            restarts=self._restarts,
            norms_every_steps=norms_every_steps,
            prepared=prepared,
        )
        return {node_id: [launch, assignments[node_id], node_protections[node_id]] for node_id in self.node_ids}

    def device_of(self, rank: int | None) -> str | None:
        return None if rank is None else self._places[rank][1]

    def location_of(self, rank: int) -> tuple[str, str]:
        """Returns the rank's node and device."""
        return self._places[rank]

    def rank_on(self, node_id: str, device: str) -> int | None:
        return self._ranks.get((node_id, device))

    def workers(self, pids_by_node: Mapping[str, Mapping[int, int]]) -> tuple[Worker, ...]:
        pids = {rank: pid for by_rank in pids_by_node.values() for rank, pid in by_rank.items()}
        workers = []
        for node_id, assignments in self.plan.assignments().items():
            for assignment in (assignment for assignment in assignments if assignment.rank in pids):
                at = self.plan.layout.coordinates(assignment.rank)
                workers.append(
                    Worker(
                        assignment.rank, node_id, assignment.device, pids[assignment.rank], at.dp, at.tp, at.pp, at.cp
                    )
                )
        return tuple(workers)
