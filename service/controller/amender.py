"""Applies updates to running trainers, and rollbacks between two generations. `workers.trainer.changes` is its peer."""

import functools
from collections.abc import Callable

from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.messages import Amendment, Directives, Policy, base_of
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.controller.stored_run import StoredRun
from everstep.service.domain.job_state import OperationKind
from everstep.workers.contract.link import RunChange, Signal
from everstep.workers.contract.reports import ChangeHeard
from everstep.workers.records.run_record import RunRecord


class Amender:
    def __init__(
        self, run: StoredRun, fleet: Fleet, recorder: StatusRecorder, follow: Callable[[Policy, bool], None]
    ) -> None:
        """`follow` gets the policy of each amendment that is applied, and whether that is a rollback."""
        self._run, self._fleet, self._recorder, self._follow = run, fleet, recorder, follow
        self._seen: set[tuple[str, int]] = set()
        self._reported: set[str] = set()
        self._offered: tuple[Amendment, Generation] | None = None
        self._last: tuple[Amendment, Generation | None] | None = None  # the last update that was applied
        self.rollback: Amendment | None = None  # for which the trainers are to be halted
        self.missed: tuple[str, int] | None = None

    def run(self, directives: Directives, training: Generation | None, alive: Generation | None, is_idle: bool) -> None:
        """`training` is the generation that is `alive`, if it is neither starting nor stopping."""
        self._run.flush()
        pending = {operation.id: operation for operation in directives.operations}
        last = self._run.stored.operation if isinstance(self._run.stored, RunRecord) else None
        if last and last.id in pending and last.id not in self._reported:  # an earlier controller has stored it
            self._reported.add(last.id)
            self._recorder.amended(pending[last.id], last.at_step)
        if self._offered and self._offered[1] is not alive:
            self._miss(self._offered[0])
        amendment = directives.amendment
        if not amendment or amendment.key in self._seen or self._offered or self.rollback:
            return
        self._seen.add(amendment.key)
        is_held = is_idle and self._run.is_just_rolled_back
        if not (training or is_held) or amendment.base != base_of(self._run.record):
            self._miss(amendment)
        elif amendment.operation.kind is OperationKind.ROLLBACK:
            self.rollback = amendment
        elif training:
            self._offer(amendment, training)
        elif amendment.first_step > self._recorder.furthest_step:
            self._apply(amendment, None)
        else:
            self._miss(amendment)

    def hear(self, message: ChangeHeard) -> None:
        if not (self._offered and self._offered[1].number == message.generation):
            return
        (amendment, generation), self._offered = self._offered, None
        if not message.is_in_time:
            self._miss(amendment)
            return
        self._apply(amendment, generation)

    def roll_back(self) -> None:
        """Call it once the trainers have ended."""
        amendment, self.rollback = self.rollback, None
        if amendment and amendment.base != base_of(self._run.record):
            self._miss(amendment)
        elif amendment:
            self._apply(amendment, None)

    def has_change_under_way(self, generation: Generation, step: int) -> bool:
        """Says whether trainers at that step may hold a run that they have not begun to train."""
        is_ahead = self._last and self._last[1] is generation and step < self._last[0].first_step
        return bool(self._offered or self.rollback or is_ahead)

    def holds_back_launch(self, directives: Directives) -> bool:
        """No step may come between a rollback and the operations that wait behind it.

        And the service's demand follows an update only once it has stored the update's event.
        """
        waiting = {one.id for one in directives.operations if one.needs_a_stop} - self._reported
        last = self._last and self._last[0]
        awaits_demand = last and last.ends_generation and last.operation in directives.operations
        return bool(awaits_demand or (waiting and self._run.is_just_rolled_back))

    def _offer(self, amendment: Amendment, generation: Generation) -> None:
        self._offered, policy = (amendment, generation), amendment.policy
        protection = generation.protection_under(policy)
        change = RunChange(
            generation.number,
            amendment.first_step,
            amendment.record.config,
            protection or generation.protection,
            policy.norms_every_steps,
            amendment.ends_generation or protection is None,
        )
        self._fleet.call("offer", {node_id: [change] for node_id in self._fleet.reports})

    def _apply(self, amendment: Amendment, generation: Generation | None) -> None:
        self._reported.add(amendment.operation.id)
        is_rollback = amendment.operation.kind is OperationKind.ROLLBACK
        self._last = self._last if is_rollback else (amendment, generation)
        self._follow(amendment.policy, is_rollback)
        rollback = (amendment.first_step - 1, amendment.operation.id) if is_rollback else None
        self._run.change(amendment.record, functools.partial(self._stored, amendment, generation), rollback)

    def _stored(self, amendment: Amendment, generation: Generation | None) -> None:
        assert amendment.record.operation
        self._recorder.amended(amendment.operation, amendment.record.operation.at_step, amendment.notices)
        if generation and not generation.is_halted:  # or the signal could reach the trainers of the next
            generation.protection = generation.protection_under(amendment.policy) or generation.protection
            self._fleet.signal(generation.node_ids, Signal.CHANGE_STORED)

    def _miss(self, amendment: Amendment) -> None:
        self._offered, self.missed = None, amendment.key
        self._recorder.wake_service()
