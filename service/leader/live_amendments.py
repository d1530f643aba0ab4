"""Has a running job's controller carry out an update or a rollback, so that the job keeps its agents and its devices.

Whatever cannot be done this way is left to `amendments`, which stops the job.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager

from everstep.service.controller.messages import Amendment, base_of
from everstep.service.domain.job_state import DesiredState, JobState, Operation, OperationKind
from everstep.service.leader.amendments import amendment_of, checked
from everstep.service.leader.next_controller import policy_of
from everstep.service.operations.jobs import Jobs
from everstep.service.runs.records import pin_earlier_milestones
from everstep.service.spec.schema import JobSpec
from everstep.service.store.store import Job
from everstep.workers.contract.errors import EverstepError
from everstep.workers.data.parts import Tokenising
from everstep.workers.records.run_record import LastOperation, RunRecord, require_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output

# How far ahead each attempt places an update. The trainers must have it by then, and lose nothing if they do not.
_LEAD_SECONDS = (2, 4, 8, 16, 32, 64, 128)
_CHECK_SECONDS = 0.5


class LiveAmendments:
    def __init__(
        self, jobs: Jobs, closed: threading.Event, reading: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._jobs, self._closed, self._reading = jobs, closed, reading
        self._answered = threading.Event()
        self.offer: Amendment | None = None

    def hear(self, job: Job, missed: tuple[str, int] | None) -> None:
        if (offer := self.offer) and (missed == offer.key or offer.operation not in job.acts or not job.has_controller):
            self._answered.set()

    def carry_out(self, job_id: str, operation: Operation, how: Tokenising) -> bool:
        """Blocks until the operation is done, or returns False if the job must stop for it."""
        for lead_seconds in _LEAD_SECONDS:
            if operation not in (job := self._jobs.get(job_id)).acts:
                break
            try:
                with self._reading():
                    amendment = self._prepared(job, operation, lead_seconds, how)
            except EverstepError:  # it may be wrong only so far ahead
                return False
            if amendment is None:
                return False
            self._wait_for_answer(amendment)
        if is_done := operation not in (job := self._jobs.get(job_id)).acts:
            pins.let_go(Output(str(job.spec.output)), operation.id)
        return is_done

    def _prepared(self, job: Job, operation: Operation, lead_seconds: float, how: Tokenising) -> Amendment | None:
        output, step = Output(str(job.spec.output)), job.status.step
        if not _is_next(job, operation):
            return None
        record = require_record(output)
        if record.operation and record.operation.id == operation.id:  # and its event is on its way
            first_step = record.operation.first_step
            return Amendment(operation, record, base_of(record), policy_of(job.spec, record.config), first_step)
        made = step
        if Generations(output).ends_with_users_rollback:  # the controller starts no trainer before it has this one
            made = steps_made(output)
        elif operation.kind is OperationKind.UPDATE:
            ahead = step + 1 + int(lead_seconds / (job.status.step_seconds or lead_seconds))
            made = max(ahead, record.operation.first_step - 1 if record.operation else 0)
            made = min(made, (operation.step or made + 1) - 1)
            if not step < made < record.config.train.steps:
                return None
        planned = amendment_of(job.spec, made, operation, output)
        if _of_agents(planned.spec) != _of_agents(job.spec):
            return None
        resolved = checked(self._jobs, job, planned, operation, how)
        if not resolved.resumes:  # a rollback to the start, before any step is in the log
            return None
        pin_earlier_milestones(output, resolved.spec)
        is_same_kind = resolved.config.data.turn_end_ids == record.config.data.turn_end_ids  # of row, for the compiler
        last = LastOperation(operation.id, planned.made + 1, planned.at_step)
        return Amendment(
            operation,
            RunRecord(resolved.spec.plain(), resolved.config, last),
            base_of(record),
            policy_of(resolved.spec, resolved.config),
            last.first_step,
            ends_generation=_of_layout(planned.spec) != _of_layout(job.spec) or not is_same_kind,
            notices=resolved.notices,
        )

    def _wait_for_answer(self, amendment: Amendment) -> None:
        self._answered.clear()
        self.offer = amendment
        self._jobs.changed.set()
        try:
            while not self._answered.wait(_CHECK_SECONDS):
                if self._closed.is_set():
                    raise CancelledError
        finally:
            self.offer = None


def _is_next(job: Job, operation: Operation) -> bool:
    is_training = job.has_controller and (job.status.state, job.wish) == (JobState.RUNNING, DesiredState.RUN)
    return is_training and operation == next(one for one in job.acts if one.needs_a_stop)


def _of_agents(spec: JobSpec) -> object:
    """What agents are started with. Their warm parents have imported PyTorch under it, and every trainer is a fork."""
    return spec.env, spec.secrets, spec.parallel.compile


def _of_layout(spec: JobSpec) -> object:
    """What a generation's layout and its devices' memory are planned for."""
    return spec.parallel, spec.train.micro_batch_size, spec.largest_batch_size
