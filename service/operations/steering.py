"""Updates, rollbacks, saves and profiles. Each is checked and stored here, and the job's driver carries it out."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everstep.service.access.permits import check_milestone_permit
from everstep.service.domain.events import service_event
from everstep.service.domain.job_state import (
    Because,
    DesiredState,
    JobState,
    Operation,
    OperationKind,
    Stop,
    UnavailableError,
    WrongStateError,
)
from everstep.service.domain.users import User
from everstep.service.operations.dependants import check_model_may_change
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults
from everstep.service.runs.skips import check_skips_lie_ahead
from everstep.service.runs.update_checks import check_course, check_not_stopped_early
from everstep.service.runs.validation import check_milestone_job
from everstep.service.spec.changes import with_skips
from everstep.service.spec.updates import concern_only_the_queue, split_settings, with_settings
from everstep.service.store.store import Change, Job, TakenError, acts_column, wish_columns
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints, steps_made
from everstep.workers.storage.output import Output

_HOLD_SECONDS = 24 * 3600  # for an operation that waits while the service is down
_MOST_OPERATIONS = 20
Spans = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class StoredCheckpoint:
    step: int
    pinned: bool
    time: float | None
    generation: int
    abandoned: bool = False  # by a rollback. It is listed as long as it is pinned


def update(
    jobs: Jobs,
    job_id: str,
    settings: Mapping[str, Any],
    at_step: int | None,
    caller: User,
    unskip: Spans = (),
    resumes: bool = False,
) -> Job:
    """Without `at_step`, from the first step by which the trainers can have it."""
    if at_step and not split_settings(settings)[0]:
        raise InputError("at_step is given, but nothing is set that makes an entry of changes. Leave it out.")
    if concern_only_the_queue(settings) and not unskip:
        return jobs.requeue(jobs.get_own(job_id, caller), settings, caller)
    with _opened(jobs, job_id, caller) as (job, output):
        _require_model(job, "updated")
        jobs.require_output(job)
        rollbacks = (operation.step or 0 for operation in job.acts if operation.kind is OperationKind.ROLLBACK)
        made = min([steps_made(output), *rollbacks])
        if at_step is not None and at_step <= made:
            raise InputError(
                f"at_step is {at_step}, but job {job.id} has made {made} steps, and they never change. "
                f"Use {made + 1} or later, or roll back first."
            )
        spec = job.spec
        for earlier in (operation for operation in job.acts if operation.settings):
            spec = with_settings(spec, max(earlier.step or 0, made + 1), earlier.settings or {}, Path.cwd())
        before = spec
        if settings or not unskip:
            spec = with_settings(spec, at_step or made + 1, settings, Path.cwd())
        jobs.check_can_run(job, spec, jobs.check(spec, jobs.owner_of(job), made=made).demand)
        if spec.milestone_job != job.spec.milestone_job:
            check_milestone_permit(spec, jobs.owner_of(job), jobs.settings.roots)
            check_milestone_job(spec)
        check_course(spec, made, [*settings, *(field for earlier in job.acts for field in earlier.settings or ())])
        check_skips_lie_ahead(output, unskip, made)
        if unskip or (spec.changes, spec.data.skip) != (before.changes, before.data.skip):
            check_not_stopped_early(spec, made)
        if not job.status.state.is_active:
            check_model_may_change(jobs.store, spec, made)
        operation = Operation(_new_id(), OperationKind.UPDATE, caller.name, at_step, dict(settings), (), tuple(unskip))
        for checkpoint in list_checkpoints(output)[-1:] if at_step else ():  # in case the job runs past that step
            pins.hold(output, checkpoint, operation.id, _HOLD_SECONDS)
        return _ask(jobs, job, operation, resumes)


def roll_back(
    jobs: Jobs, job_id: str, to_step: int, skip: Spans, caller: User, unskip: Spans = (), resumes: bool = False
) -> Job:
    with _opened(jobs, job_id, caller) as (job, output):
        _require_model(job, "rolled back")
        jobs.require_output(job)
        if to_step == 0 and job.spec.fork_from:
            raise InputError(f"to_step is 0, but job {job.id} is a fork, and has no initial weights. Fork again.")
        checkpoint = find_checkpoint(output, to_step, "to_step") if to_step else None
        jobs.check(with_skips(job.spec, skip), jobs.owner_of(job), made=to_step)
        check_skips_lie_ahead(output, unskip, to_step, skip)
        check_model_may_change(jobs.store, job.spec, to_step)
        operation = Operation(_new_id(), OperationKind.ROLLBACK, caller.name, to_step, None, tuple(skip), tuple(unskip))
        pins.complete(output, [found for found in list_checkpoints(output) if found.step > to_step])
        if checkpoint:
            check_rollback_target(output, checkpoint, CheckpointFiles.check_present)
            pins.hold(output, checkpoint, operation.id, _HOLD_SECONDS)
        return _ask(jobs, job, operation, resumes)


def save_checkpoint(jobs: Jobs, job_id: str, caller: User) -> Job:
    job = jobs.get_own(job_id, caller)
    if job.spec.brings_code and (job.spec.ray_train or not job.status.step):
        raise WrongStateError(f"job {job.id} runs its own code, and has registered no state that Everstep could save.")
    return _ask(jobs, job, Operation(_new_id(), OperationKind.CHECKPOINT, caller.name))


def profile(jobs: Jobs, job_id: str, steps: int, caller: User) -> Job:
    job = jobs.get_own(job_id, caller)
    _require_model(job, "profiled")
    return _ask(jobs, job, Operation(_new_id(), OperationKind.PROFILE, caller.name, steps=steps))


def checkpoints_of(jobs: Jobs, job_id: str) -> list[StoredCheckpoint]:
    job = jobs.get(job_id)
    output = Output(str(job.spec.output))
    with _reading(output):
        own = OwnResults(jobs.store, job, output)
        stored = [_stored(output, found) for found in own.checkpoints()]
        stored += [_stored(output, found, is_abandoned=True) for found in own.abandoned_pins()]
        return sorted(stored, key=lambda one: (one.step, one.generation))


def check_rollback_target(output: Output, checkpoint: CheckpointId, check: Callable[[CheckpointFiles], None]) -> None:
    """Before all later checkpoints are given up for it."""
    try:
        check(CheckpointFiles(output, checkpoint))
    except DamagedStateError as error:
        others = ", ".join(str(found.step) for found in list_checkpoints(output) if found != checkpoint)
        raise InputError(
            f"the checkpoint of step {checkpoint.step} is damaged: {error}. Use {others or 'step 0'}."
        ) from None


def _stored(output: Output, found: CheckpointId, is_abandoned: bool = False) -> StoredCheckpoint:
    committed_at = CheckpointFiles(output, found).committed_at() or None
    return StoredCheckpoint(found.step, pins.is_pinned(output, found), committed_at, found.generation, is_abandoned)


def set_pin(
    jobs: Jobs, job_id: str, step: int, is_pinned: bool, caller: User, generation: int | None = None
) -> StoredCheckpoint:
    """Without `generation`, an abandoned checkpoint is meant only if the run has no pinned one of that step."""
    with _opened(jobs, job_id, caller) as (job, output):
        own = OwnResults(jobs.store, job, output)
        abandoned = own.abandoned_pins()
        pinned = [] if is_pinned else [*abandoned, *(one for one in own.checkpoints() if pins.is_pinned(output, one))]
        meant = [found for found in pinned if found.step == step and generation in (None, found.generation)]
        checkpoint = meant[-1] if meant else own.checkpoint(step, "step")
        if generation not in (None, checkpoint.generation):
            raise InputError(f"generation is {generation}, but the run's step {step} is of {checkpoint.generation}.")
        (pins.pin if is_pinned else pins.unpin)(output, checkpoint)
        kind = "pinned" if is_pinned else "unpinned"
        message = f"{caller.name} {kind} the checkpoint of step {step}."
        jobs.store.update(job, entries=service_event(kind, step, message, user=caller.name))
        return _stored(output, checkpoint, checkpoint in abandoned)


def _ask(jobs: Jobs, job: Job, operation: Operation, resumes: bool = False) -> Job:
    def decide(now: Job) -> Change:
        state = now.status.state
        revives = not (state.is_active or now.is_suspended)
        columns = acts_column([*now.acts, dataclasses.replace(operation, revives=revives)])
        if len(now.acts) >= _MOST_OPERATIONS:
            raise WrongStateError(f"job {now.id} has {len(now.acts)} operations that are not done yet. Wait for them.")
        if state.is_active and now.wish is DesiredState.CANCEL:
            raise WrongStateError(f"job {now.id} is being cancelled. Ask again once it has ended.")
        if not operation.needs_a_stop and state not in (JobState.RUNNING, JobState.RECOVERING):
            raise WrongStateError(f"job {now.id} is {state}, and a {operation.kind} needs a job that is training.")
        if not operation.needs_a_stop and now.wish is not DesiredState.RUN:
            raise WrongStateError(f"job {now.id} is stopping, and a {operation.kind} needs a job that is training.")
        if state is JobState.CANCELLED and not resumes:
            raise WrongStateError(
                f"job {now.id} was cancelled, and would train again after the {operation.kind}. If it is to, add "
                '--resume, or "resume": true.'
            )
        if state.is_active:
            return Change(columns=columns)
        # A suspended job is changed, and stays suspended. One that has ended trains on.
        is_suspended = state is JobState.SUSPENDED and now.wish is not DesiredState.PAUSE
        found = Stop(Because(operation.kind), now.status.reason or "", operation.user, back_to=state)
        columns |= wish_columns(
            DesiredState.SUSPEND if is_suspended else DesiredState.RUN, found if is_suspended or revives else None
        )
        columns["queued_at"] = time.time()
        return Change(dataclasses.replace(now.status, state=JobState.QUEUED, reason=None), columns=columns)

    try:
        jobs.store.change(job, decide)
    except (TakenError, WrongStateError) as error:
        pins.let_go(Output(str(job.spec.output)), operation.id)
        if isinstance(error, TakenError):
            jobs.check_no_job_is_active_in(job.spec)
        raise WrongStateError(str(error) or f"the output of job {job.id} was in use. Ask again.") from None
    asked = jobs.get(job.id)
    jobs.changed.set()
    # Last, even if it is done already, so that the caller learns its id.
    return dataclasses.replace(asked, acts=(*(other for other in asked.acts if other.id != operation.id), operation))


@contextlib.contextmanager
def _opened(jobs: Jobs, job_id: str, caller: User) -> Iterator[tuple[Job, Output]]:
    job = jobs.get_own(job_id, caller)
    output = jobs.output_of(job, caller)
    with _reading(output):
        yield job, output


@contextlib.contextmanager
def _reading(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"output {output.root} cannot be used just now: {error.strerror}.") from None


def _require_model(job: Job, deed: str) -> None:
    if job.spec.brings_code:
        raise WrongStateError(f"job {job.id} runs its own code, so it cannot be {deed}.")
    if job.is_waiting:
        raise WrongStateError(
            f"job {job.id} has not got past its wait for another job, so it cannot be {deed}. Submit its spec anew."
        )


def _new_id() -> str:
    return secrets.token_hex(6)
