"""One start of a job's trainers, and all that has been heard of it."""

import collections
import time
from collections.abc import Mapping, Sequence

from everstep.service.health.diagnosis import Signals
from everstep.service.job_state import Worker
from everstep.service.planner.search import Plan
from everstep.service.recovery.sources import Source
from everstep.workers.contract.reports import (
    RankProgress,
    StepRecord,
    TrainerError,
    TrainerExit,
    TrainerFinished,
    TrainerMessage,
)

_RECENT_STEPS = 50


class Generation:
    def __init__(self, number: int, plan: Plan, source: Source) -> None:
        self.number = number
        self.plan = plan
        self.source = source
        self.node_ids = [node.id for node in plan.nodes]
        self.launched_at = time.monotonic()
        self.step = source.step
        self.start_seconds: float | None = None  # until the end of the first step
        self.step_seconds: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self.first_error_at: float | None = None
        self.is_ready = False
        self.is_stopping = False
        self._rank_nodes = [node.id for node in plan.nodes for _ in node.devices]
        self._lost_nodes: dict[str, str] = {}
        self._exits: list[TrainerExit] = []
        self._errors: list[TrainerError] = []
        self._finished: set[int] = set()

    @property
    def has_finished(self) -> bool:
        return len(self._finished) == self.plan.layout.devices

    @property
    def has_own_snapshot(self) -> bool:
        """A snapshot is known to be complete one step after it is taken."""
        return self.step >= self.source.step + 2

    def hear(self, message: TrainerMessage) -> None:
        if isinstance(message, StepRecord):
            self.step = message.step
            if self.start_seconds is None:
                self.start_seconds = time.monotonic() - self.launched_at
            else:
                self.step_seconds.append(message.seconds)
        elif isinstance(message, TrainerFinished):
            self._finished.add(message.rank)
        elif isinstance(message, TrainerExit):
            self._exits.append(message)
        elif isinstance(message, TrainerError):
            self._errors.append(message)
            self.first_error_at = self.first_error_at or time.monotonic()
        else:
            self.is_ready = True

    def lose(self, nodes: Mapping[str, str]) -> None:
        self._lost_nodes |= {node_id: how for node_id, how in nodes.items() if node_id in self.node_ids}

    def signals(self, progress: Sequence[RankProgress], all_heard_since_first_error: bool) -> Signals:
        waited = time.monotonic() - self.first_error_at if self.first_error_at else 0
        return Signals(
            self._rank_nodes, self._lost_nodes, self._exits, self._errors, progress, waited, all_heard_since_first_error
        )

    def workers(self, pids: Mapping[int, int]) -> tuple[Worker, ...]:
        workers = []
        for node_id, seats in self.plan.seats().items():
            for seat in (seat for seat in seats if seat.rank in pids):
                at = self.plan.layout.coordinates(seat.rank)
                workers.append(Worker(seat.rank, node_id, seat.device, pids[seat.rank], at.dp, at.tp, at.pp, at.cp))
        return tuple(workers)
