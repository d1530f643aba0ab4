"""Checks updates and rollbacks while a job trains, and carries them out once it has no controller.

An operation stays in the database until the last step of `amend`, and each step may be repeated. Nothing trains in
between. So whoever dies, and whenever, the operation is done in full. Most need no stop: see `live_amendments`.
"""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from everstep.service.domain.events import ROLLED_BACK, UPDATED, Entry, service_event
from everstep.service.domain.job_state import DesiredState, JobState, Operation, OperationKind
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import abandon_in_earlier_jobs, run_columns
from everstep.service.operations.steering import check_rollback_target
from everstep.service.runs import operation_events
from everstep.service.runs.exporting import remove_abandoned_model
from everstep.service.runs.resolving import Resolved, record_run, resolve
from everstep.service.runs.skips import taking_back_skips
from everstep.service.runs.update_checks import is_stopped_early
from everstep.service.spec.changes import Skips, with_skips
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.updates import OF_THE_QUEUE, with_settings
from everstep.service.store.database import OUTAGES
from everstep.service.store.histories import POINTS_OF_A_BRANCH
from everstep.service.store.store import Change, Job, Store, wish_columns
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.data.parts import Tokenising
from everstep.workers.records.run_record import LastOperation, read_record, require_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints, steps_made
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import LineWriter, read_last_line
from everstep.workers.storage.output import Output
from everstep.workers.storage.store_errors import is_outage

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Planned:
    spec: JobSpec
    made: int  # the steps that stay
    at_step: int  # from which an update holds
    unskip: Skips = ()


def check_next_operation(jobs: Jobs, job: Job, how: Tokenising) -> None:
    """Does all that `amend` would, but for the writing. One that is refused here never stops the job."""
    output, operation = Output(str(job.spec.output)), job.unchecked_operations[0]
    try:
        amendment = Planned(job.spec, steps_made(output), 0)
        for earlier in (one for one in job.acts[: job.acts.index(operation) + 1] if one.needs_a_stop):
            amendment = amendment_of(amendment.spec, amendment.made, earlier, output)
        checked(jobs, job, amendment, operation, how)
        verdict = Change(columns={"checked_operation": operation.id})
    except Exception as error:
        verdict = Change(entries=_refusal(job, operation, error))
    # Without a controller, the operation is in the hands of `amend`.
    jobs.store.change(job, lambda now: verdict if now.has_controller and operation in now.acts else Change())
    if operation not in jobs.get(job.id).acts:
        pins.let_go(output, operation.id)


def checked(jobs: Jobs, job: Job, amendment: Planned, operation: Operation, how: Tokenising) -> Resolved:
    jobs.check(amendment.spec, jobs.owner_of(job), made=amendment.made)
    with jobs.hub_access(amendment.spec, jobs.owner_of(job)):
        output, goes_back = Output(str(job.spec.output)), operation.kind is OperationKind.ROLLBACK
        return _resolved(jobs.store, amendment, output, how, goes_back)


def spec_to_store(now: Job, plain: dict[str, Any], done: Iterable[Operation]) -> dict[str, Any]:
    """A job's priority and resources may have changed since those operations began."""
    given = [key.partition(".")[0] for operation in done for key in operation.settings or ()]
    return plain | {field: now.plain_spec[field] for field in OF_THE_QUEUE if field not in given}


def amend(jobs: Jobs, job: Job, operation: Operation, how: Tokenising) -> bool:
    """False if the operation is refused. The caller has the output's lock."""
    store, output = jobs.store, Output(str(job.spec.output))
    try:
        amendment = amendment_of(job.spec, steps_made(output), operation, output)
        goes_back = operation.kind is OperationKind.ROLLBACK or amendment.made < job.status.step
        with jobs.hub_access(amendment.spec, jobs.owner_of(job)):
            resolved = _resolved(store, amendment, output, how, goes_back)
    except Exception as error:
        if Generations(output).has_rollback(operation.id):  # what is begun must be finished
            raise
        entries = _logged(output, operation, _refusal(job, operation, error))
        store.change(job, lambda now: Change(None, entries, _after_refusal(now, operation)))
        pins.let_go(output, operation.id)
        return False
    store.confirm_lead()
    if (now := store.job(job.id)) and operation in now.acts:  # or the job was cancelled meanwhile
        _carry_out(store, job, operation, amendment, resolved, goes_back)
    pins.let_go(output, operation.id)
    return True


def _after_refusal(job: Job, operation: Operation) -> dict[str, Any]:
    """A job that had ended must not train on. Its driver puts it back as it was."""
    was_revived = operation.revives or (job.stop and job.stop.back_to)
    return {"wish": DesiredState.CANCEL} if was_revived and len(job.acts) == 1 and job.wish is DesiredState.RUN else {}


def record_notices(store: Store, job: Job, output: Output, notices: Sequence[str]) -> None:
    """As events, unless an operation has just given them."""
    if notices and (read_last_line(output.events) or {}).get("message") not in notices:
        entries = _notice_entries(notices, steps_made(output))
        LineWriter(output.events).append(entry.record for entry in entries if "kind" in entry.record)
        store.update(job, entries=entries)


def _notice_entries(notices: Sequence[str], step: int) -> list[Entry]:
    return [entry for notice in notices for entry in service_event("notice", step, notice)]


def amendment_of(spec: JobSpec, made: int, operation: Operation, output: Output) -> Planned:
    if operation.kind is OperationKind.ROLLBACK:
        back_to = find_checkpoint(output, operation.step, "to_step").step if operation.step else 0
        if back_to > made:
            raise InputError(f"to_step is {back_to}, but an earlier operation takes the run back to step {made}.")
        return Planned(with_skips(spec, operation.skip), back_to, back_to + 1, operation.unskip)
    last = record.operation if (record := read_record(output)) else None
    if last and last.id == operation.id:  # it is stored, and only its event is missing
        return Planned(JobSpec.model_validate(require_record(output).spec), made, last.at_step)
    # It follows an earlier update that lies ahead, unless the run would never get there.
    at_step = operation.step or max(made + 1, last.first_step if last and not is_stopped_early(spec, made) else 0)
    earlier = [found.step for found in list_checkpoints(output) if found.step < at_step]
    spec = with_settings(spec, at_step, operation.settings, Path.cwd()) if operation.settings else spec
    return Planned(spec, made if at_step > made else max(earlier, default=0), at_step, operation.unskip)


def _resolved(store: Store, amendment: Planned, output: Output, how: Tokenising, goes_back: bool) -> Resolved:
    resolved = resolve(amendment.spec, store.cluster.view().nodes, how, made=amendment.made)
    resolved = taking_back_skips(resolved, amendment.unskip, amendment.made)
    if goes_back and amendment.made:
        check_rollback_target(output, find_checkpoint(output, amendment.made, "to_step"), CheckpointFiles.check)
    return resolved


def _refusal(job: Job, operation: Operation, error: Exception) -> list[Entry]:
    """Raises an error that says nothing of the operation, which is then tried again."""
    if is_outage(error) or isinstance(error, (*OUTAGES, CancelledError)):
        raise error
    if not isinstance(error, EverstepError | OSError):
        _log.error("The %s of job %s could not be checked.", operation.kind, job.id, exc_info=error)
    message = f"The {operation.kind} that {operation.user} asked for is not made: {error}"
    return service_event("refused", job.status.step, message, act=operation.id, user=operation.user)


def _carry_out(
    store: Store, job: Job, operation: Operation, amendment: Planned, resolved: Resolved, goes_back: bool
) -> None:
    output = Output(str(job.spec.output))
    spec, back_to, entries = amendment.spec, amendment.made, list[Entry]()
    columns: dict[str, object] = {"total_steps": None}
    if goes_back:
        Generations(output).claim(back_to, rollback=operation.id)
    if back_to or goes_back:  # or there is no run yet
        record_run(resolved.spec, resolved, LastOperation(operation.id, back_to + 1, amendment.at_step))
        spec, columns = resolved.spec, {"total_steps": resolved.config.train.steps, **run_columns(output)}
    if goes_back:
        remove_abandoned_model(output, back_to)
        abandon_in_earlier_jobs(store, job, back_to)
        branch = store.chart(job, back_to + 1, None, POINTS_OF_A_BRANCH)
        message, details = operation_events.of_rollback(operation, back_to)
        if operation.kind is OperationKind.UPDATE:
            passed = f"The job had passed step {amendment.at_step} before it could stop"
            message = f"{passed}, so it goes back to step {back_to}."
        entries += service_event(ROLLED_BACK, back_to, message, **details, from_step=job.status.step, abandoned=branch)
    if operation.kind is OperationKind.UPDATE:
        message, details = operation_events.of_update(operation, amendment.at_step)
        entries += service_event(UPDATED, back_to, message, **details)
    if back_to or goes_back:
        entries += _notice_entries(resolved.notices, back_to)
    logged = _logged(output, operation, entries)

    def decide(now: Job) -> Change:
        plain = spec_to_store(now, spec.plain(), [operation])
        stop = now.stop
        if stop and stop.back_to:  # a suspended job's reason is outdated, and one that had ended trains on
            stop = dataclasses.replace(stop, message="") if stop.back_to is JobState.SUSPENDED else None
        status = now.status.rolled_back_to(back_to) if goes_back else None
        return Change(status, logged, {"spec": plain, **columns, **wish_columns(now.wish, stop)})

    store.change(job, decide)


def _logged(output: Output, operation: Operation, entries: Sequence[Entry]) -> Sequence[Entry]:
    events = [entry.record for entry in entries if "kind" in entry.record]
    for event in events:
        event |= {"act": operation.id, "user": operation.user}
    if (read_last_line(output.events) or {}).get("act") != operation.id:
        LineWriter(output.events).append(events)
    return entries
