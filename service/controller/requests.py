"""Carries out the operations that need no stop: a checkpoint now, or a profile."""

from collections.abc import Sequence

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import Journal
from everstep.service.domain.job_state import Operation, OperationKind
from everstep.workers.contract.link import ProfileOrder, Signal
from everstep.workers.contract.reports import Profiled

_MOST_PROFILED_RANKS = 16


class Requests:
    def __init__(self, fleet: Fleet, committer: CheckpointCommitter, journal: Journal) -> None:
        self._fleet, self._committer, self._journal = fleet, committer, journal
        self._asked_in: dict[str, int] = {}  # the generation, by operation
        self._least_steps: dict[str, int] = {}
        self._profiling: dict[str, set[int]] = {}  # the ranks that have not finished
        self._done: set[str] = set()

    def run(self, operations: Sequence[Operation], generation: Generation | None, step: int) -> None:
        for operation in (one for one in operations if not one.needs_a_stop and one.id not in self._done):
            least_step = self._least_steps.setdefault(operation.id, max(1, step))
            if operation.kind is OperationKind.CHECKPOINT:
                self._follow_checkpoint(operation, least_step)
            elif self._profiling.get(operation.id) == set():
                self._report(operation, "profiled", step, f"The profile that {operation.user} asked for is written.")
            if generation and generation.is_ready and operation.id not in self._done:
                self._ask(operation, generation)

    def hear(self, message: Profiled) -> None:
        self._profiling.get(message.name, set()).discard(message.rank)

    def _follow_checkpoint(self, operation: Operation, least_step: int) -> None:
        failures = [(failed.step, why) for failed, why in self._committer.failures.items() if failed.step > least_step]
        if (step := self._committer.newest_step) >= least_step:
            self._report(operation, "saved", step, f"Step {step} is saved, as {operation.user} asked.")
        elif failures:
            step, why = failures[0]
            self._report(operation, "refused", step, f"The checkpoint that {operation.user} asked for failed: {why}.")

    def _ask(self, operation: Operation, generation: Generation) -> None:
        if self._asked_in.get(operation.id) == generation.number:
            return
        self._asked_in[operation.id] = generation.number
        if operation.kind is OperationKind.CHECKPOINT:
            self._fleet.signal(generation.node_ids[:1], Signal.CHECKPOINT)
            return
        by_node = generation.plan.assignments().items()
        assignments = {node_id: own for node_id, own in by_node if own[0].rank < _MOST_PROFILED_RANKS}
        self._profiling[operation.id] = {assignment.rank for of_node in assignments.values() for assignment in of_node}
        self._fleet.call("signal", {node_id: [ProfileOrder(operation.id, operation.steps)] for node_id in assignments})

    def _report(self, operation: Operation, kind: str, step: int, message: str) -> None:
        self._done.add(operation.id)
        self._journal.event(kind, step, message, act=operation.id, user=operation.user)
