"""Starts a job for each milestone of a run, and brings that job's scores to the run.

The database counts what is to be followed up in the transaction that stores its cause, and the count falls only once
the work is done. All of it may be repeated, so a leader may die at any point.
"""

import contextlib
import json
import logging
import threading

from everstep.service.domain.events import NO_SCORES, Scores, service_event
from everstep.service.domain.job_state import JobState
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults
from everstep.service.runs.scores import read_scores
from everstep.service.spec.milestones import milestone_spec
from everstep.service.store.store import Change, Job, TakenError, scores_column
from everstep.service.store.transactions import DeposedError
from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.processes.calls import CallError, call
from everstep.workers.records.run_record import require_config, require_record
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.output import Output
from everstep.workers.storage.store_errors import is_outage

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
_TRACKING_SECONDS = 120


class FollowUps:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._store = jobs, jobs.store
        self._under_way: set[str] = set()
        self._closed = threading.Event()

    def advance(self) -> None:
        """Each job has a thread, so that a store that hangs holds up no other."""
        busy = set(self._under_way)  # first, or a job could be read just before its thread has done with it
        for job in self._store.jobs_to_follow_up():
            if job.id not in busy:
                self._under_way.add(job.id)
                threading.Thread(target=self._run, args=[job], name="follow-up", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, job: Job) -> None:
        try:
            if job.spec.evaluates:
                self._report(job)
            else:
                self._start_evaluations(job)
                self._log_scores(job)
                self._store.followed_up(job)
        except DeposedError:
            return
        except Exception as error:
            _log.warning("The evaluations of job %s are seen to again later: %r", job.id, error)
            self._closed.wait(_RETRY_SECONDS)
        self._under_way.discard(job.id)
        self._jobs.changed.set()

    def _start_evaluations(self, run: Job) -> None:
        """What is wrong with one, such as a right that its owner has lost, fails that job as it is prepared."""
        if not (run.spec.milestone_job and run.run_id):
            return
        output, every = Output(str(run.spec.output)), run.spec.checkpoint.keep_every_steps
        try:
            config, checkpoints = require_record(output).config, OwnResults(self._store, run, output).checkpoints()
        except EverstepError as error:
            if is_outage(error):
                raise
            return  # its output is gone
        for found in (one for one in checkpoints if one.step > (config.fork.step if config.fork else 0)):
            key = f"milestone {run.run_id} {found.step} {found.generation}"
            last_step = run.status.step if run.status.state is JobState.SUCCEEDED else config.train.steps
            is_due = found.step == last_step or (every and found.step % every == 0)
            if is_due and not self._store.job_with_key(key):
                spec = milestone_spec(run.spec, found)
                if not Output(str(spec.output)).scores.exists():  # from `everstep run`, or another service
                    with contextlib.suppress(TakenError):
                        self._store.add_job(spec, key, run.owner)

    def _report(self, job: Job) -> None:
        assert job.spec.evaluates
        step, output, owner = job.spec.evaluates.step, job.spec.evaluates.output, self._jobs.owner_of(job)
        runs = [one for one in self._store.jobs_in(output) if one.run_id and owner.sees_all_of(one.owner)]
        run = next((one for one in runs if not one.taken_over_by), None)
        try:
            scores = Scores(job.id, step, self._read(job))
        except EverstepError as error:
            if is_outage(error):
                raise
            told = service_event(NO_SCORES, step, f"Job {job.id} has no scores for step {step}: {error}", job=job.id)
            self._store.followed_up(job, run or job, lambda _: Change(entries=told))
            return
        Output(str(job.spec.output)).scores.overwrite(json.dumps(scores.values, indent=2).encode())
        for one in (one for one in runs if run and one.run_id == run.run_id):  # an earlier job may have made the step
            self._store.add_scores(one, scores)
        self._store.followed_up(job, run, lambda now: Change(columns=scores_column([*now.unlogged_scores, scores])))

    def _read(self, job: Job) -> dict[str, float]:
        if job.status.state is not JobState.SUCCEEDED:
            raise InputError("it was cancelled." if job.status.state is JobState.CANCELLED else "it has failed.")
        output = Output(str(job.spec.output))
        config = require_config(output)
        if not (isinstance(config, CodeConfig) and (evaluated := config.evaluates)):
            raise InputError(f"its output, {output.root}, now holds another run.")
        source = Output(evaluated.output)
        if require_config(source).run_id != evaluated.run_id or evaluated.checkpoint not in list_checkpoints(source):
            raise InputError("the run has abandoned that checkpoint.")
        return read_scores(output.results)

    def _log_scores(self, run: Job) -> None:
        """While a job is active its controller does this, since a tracker takes one writer at a time."""
        if run.status.state.is_active or not run.unlogged_scores:
            return
        spec, entries = run.spec, [entry for scores in run.unlogged_scores for entry in scores.entries()]
        try:
            environment = spec.env | self._jobs.vault.values(run.owner, spec.secrets)
            of_run = spec.tracking, self._jobs.owner_of(run).withheld_logins, spec.name, run.run_id, spec.output
            self._store.confirm_lead()
            function = "everstep.service.trackers.trackers:log_to_ended_run"  # their libraries change the process
            arguments = *of_run, environment, run.unlogged_scores
            problems = call(function, *arguments, timeout_seconds=_TRACKING_SECONDS, environment={})
        except (CallError, InputError) as error:
            problems = [f"The trackers lack its scores: {error}"]
        entries += [entry for one in problems for entry in service_event("tracker_failed", run.status.step, one)]
        self._store.update(run, entries=entries)
