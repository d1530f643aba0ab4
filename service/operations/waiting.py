"""Which jobs a job still waits for. A wait names an output, and so follows a run into a job that resumes it."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.service.domain.job_state import JobState
from everstep.service.domain.users import ForbiddenError, User
from everstep.service.recovery.cadence import STEPS_AROUND_A_SPIKE
from everstep.service.runs.course import expected_steps
from everstep.service.runs.waits import is_in_output, open_waits, saved_steps
from everstep.service.spec.changes import stages
from everstep.service.spec.schema import JobSpec, Wait
from everstep.service.store.store import Job, Store
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.locations import canonical


@dataclass(frozen=True)
class Awaited:
    wait: Wait
    job: Job

    @property
    def reason(self) -> str:
        deed = "succeed" if self.wait.step is None else f"save step {self.wait.step}"
        if final := _final_from(self.job, self.wait):
            deed += f", and to make step {final}, after which no spike can roll it back"
        stopped = " That job is suspended." * (self.job.status.state is JobState.SUSPENDED)
        return f"It waits for {_named(self.job)} to {deed}.{stopped}"


def awaited_jobs(store: Store, spec: JobSpec, owner: User) -> list[Awaited]:
    """Raises InputError if the wait would never end."""
    awaited = []
    for wait in open_waits(spec):
        job = _job_in(store, wait.output)  # before the output is read: a job that has ended has saved all that it will
        if job.status.state is JobState.SUCCEEDED if job and wait.step is None else is_in_output(wait):
            awaited += [Awaited(wait, job)] if job and _final_from(job, wait) else []
            continue
        if job is None:
            raise _no_job(store, wait)
        _check_may_come(wait, job, owner)
        awaited.append(Awaited(wait, job))
    _check_no_cycle(store, str(spec.output), awaited)
    return awaited


def _final_from(job: Job, wait: Wait) -> int | None:
    """The step that the job has yet to make before `on_spike: rollback` can no longer abandon the awaited one.

    An evaluation does not wait for it, since it is made again after a rollback.
    """
    health, goes_on = job.spec.health, job.status.state.is_active or job.is_suspended
    if not (wait.step and goes_on and health.on_spike == "rollback") or wait.field == "evaluates":
        return None
    final = wait.step + health.max_rollbacks * STEPS_AROUND_A_SPIKE  # each may follow the last at once
    return min(final, job.total_steps or final) if job.status.step < final else None


def _job_in(store: Store, output: str) -> Job | None:
    """The one that is active there, or else the last that had the output."""
    if active := store.job_active_in(output):
        return active
    return max(store.jobs_in(output), key=lambda job: (job.ended_at or 0, job.number), default=None)


def news_of(store: Store, spec: JobSpec) -> object:
    """While this stays the same, so does the result of `awaited_jobs`. It reads no output."""
    jobs = ((wait, _job_in(store, wait.output)) for wait in spec.waits)
    return [
        job and (job.id, job.status.state, job.tally.checkpoint, job.total_steps, _progress(job, wait))
        for wait, job in jobs
    ]


def _progress(job: Job, wait: Wait) -> object:
    return _has_passed(job, wait.step), _final_from(job, wait)


def _named(job: Job) -> str:
    return f"job {job.id} ({job.plain_spec['name']})"


def _no_job(store: Store, wait: Wait) -> InputError:
    if meant := store.job(posixpath.basename(wait.output)):
        return InputError(f"{wait.field} takes a job's output, and not its id. Write {meant.spec.output}.")
    lack = "no run that has ended" if wait.step is None else f"no checkpoint of step {wait.step}"
    return InputError(
        f"{wait.field} names {wait.output}, which holds {lack}, and is the output of no job of this service. "
        "Submit that job first, or correct the path."
    )


def _check_may_come(wait: Wait, job: Job, owner: User) -> None:
    state, step = job.status.state, wait.step
    waits = f"{wait.field} waits for {'the success' if step is None else f'step {step}'} of {_named(job)}"
    if state in (JobState.FAILED, JobState.CANCELLED):
        ending = "has failed" if state is JobState.FAILED else "was cancelled"
        raise InputError(f"{waits}, which {ending}. Submit that job's spec again, and then this one.")
    if step is None:
        return
    if job.spec.brings_code:
        raise InputError(f"{waits}, which runs its own code, and cannot be stopped at a step. Wait for its success.")
    fork, last, saved = job.spec.fork_from, _last_step(job), saved_steps(wait.field, wait.output)
    if last and step > last:
        raise InputError(f"{waits}, which ends at step {last}. Wait for a step up to that one.")
    if step <= (first := (fork.step or 0) if fork else 0):
        raise InputError(f"{waits}, which begins after step {first}. Wait for a later step.")
    if step not in saved and (max(saved, default=0) > step or _has_passed(job, step)):
        others = f"one of {', '.join(map(str, saved))}, or " if saved else ""
        raise InputError(f"{waits}, which has passed it and keeps no checkpoint of it. Use {others}a step further on.")
    every = job.spec.checkpoint.keep_every_steps
    if not (owner.sees_all_of(job.owner) or step == last or (every and step % every == 0)):
        raise ForbiddenError(
            f"{waits}, which is {job.owner}'s. Only its owner or an admin may have it save a step. "
            "Wait for one of its milestones, or for its success."
        )


def _has_passed(job: Job, step: int | None) -> bool:
    """In other states its step may be one that it must make again."""
    state = job.status.state
    return step is not None and (state is JobState.SUCCEEDED or (state is JobState.RUNNING and job.status.step > step))


def _last_step(job: Job) -> int | None:
    """None while it depends on data or on a parent that has not been read, or an update may change it."""
    if job.acts:
        return None
    if job.status.state is JobState.SUCCEEDED and job.status.step:  # which may have stopped early
        return job.status.step
    given = stages(job.spec)[-1].train.steps if job.spec.fork_from else expected_steps(job.spec, None)
    return job.total_steps or given


def _check_no_cycle(store: Store, output: str, awaited: Sequence[Awaited]) -> None:
    paths, seen = [(one.wait, [one.job]) for one in awaited], set[str]()
    while paths:
        first, chain = paths.pop()
        if not chain[-1].is_waiting or chain[-1].id in seen:
            continue
        seen.add(chain[-1].id)
        for wait in (one for one in open_waits(chain[-1].spec) if one.step is None or not is_in_output(one)):
            if canonical(wait.output) == canonical(output):
                raise InputError(
                    f"{first.field} waits for {', which waits for '.join(map(_named, chain))}, which waits for this "
                    f"job's output, {output}. None of them would ever start. Remove one of the waits."
                )
            if (job := _job_in(store, wait.output)) and (job.status.state.is_active or job.is_suspended):
                paths.append((first, [*chain, job]))
