"""Which part of an output is one job's own. Later jobs may train on in it, roll it back, or reuse its name."""

import dataclasses
import math
from typing import Any

from everstep.service.domain.events import ROLLED_BACK, service_event
from everstep.service.domain.job_state import JobState, WrongStateError
from everstep.service.runs.exporting import exported_checkpoint
from everstep.service.store.histories import POINTS_OF_A_BRANCH
from everstep.service.store.store import Job, Store
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import IDENTITY
from everstep.workers.records.run_record import read_any_record, require_config
from everstep.workers.state import pins
from everstep.workers.state.checkpoints import choose_checkpoint, list_checkpoints
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import read_last_line
from everstep.workers.storage.output import Output


class OwnResults:
    """A job owns what its run had made by the job's last generation, as far as no rollback has abandoned that."""

    def __init__(self, store: Store, job: Job, output: Output) -> None:
        self._job, self._output = job, output
        self._generations = Generations(output)
        self.is_same_run = self._is_same_run(store)
        self._last_generation = self._find_last_generation()

    def checkpoints(self) -> list[CheckpointId]:
        """Oldest first."""
        return [found for found in list_checkpoints(self._output, self._generations) if self._owns(found.generation)]

    def abandoned_pins(self) -> list[CheckpointId]:
        return [found for found in pins.abandoned(self._output, self._generations) if self._owns(found.generation)]

    def checkpoint(self, step: int | None, field: str = "--step") -> CheckpointId:
        """By default the last that the job saved."""
        job, own = self._job, self.checkpoints()
        if self.is_taken_over():
            step = step or self._last_saved_step()
            if not any(step in (None, found.step) for found in own):
                steps = ", ".join(str(found.step) for found in own)
                left = f"Use one of {steps}." if own else "None of its checkpoints is left."
                which = f"of step {step}" if step else "at all"
                raise WrongStateError(f"job {job.id} has no checkpoint {which}: {self._takeover()}. {left}")
        if not own:
            raise WrongStateError(f"job {job.id} has no checkpoint yet. `everstep suspend` makes one.")
        return choose_checkpoint(self._output, own, step, field)

    def has_export(self) -> bool:
        """Whether the output's model is the one that this job ended with."""
        job = self._job
        if job.status.state is not JobState.SUCCEEDED or not (self._output.model / "config.json").exists():
            return False
        if not (self.is_same_run and (self._output.model / IDENTITY).exists()):
            return self.is_same_run and not self.is_taken_over()
        if (export := exported_checkpoint(self._output)) is None:
            return False
        is_kept = self._generations.counts(export.generation, export.step)
        return export.step == job.status.step and self._owns(export.generation) and is_kept

    def is_taken_over(self) -> bool:
        """Whether the output is no longer as the job left it."""
        if not self.is_same_run:
            return self._job.status.step > 0
        last_step = read_last_line(self._output.steps)
        generations = [found.generation for found in list_checkpoints(self._output, self._generations)]
        generations += [self._generations.last_rollback, last_step["generation"] if last_step else 0]
        return max(generations) > self._last_generation

    def require_output(self) -> None:
        """Before the job goes on, or changes its run."""
        if self.is_taken_over():
            raise WrongStateError(
                f"job {self._job.id} cannot go on: {self._takeover()}. To train in that output, submit a spec anew."
            )

    def _owns(self, generation: int) -> bool:
        return self.is_same_run and generation <= self._last_generation

    def _is_same_run(self, store: Store) -> bool:
        job = self._job
        if job.run_id:
            record = read_any_record(self._output)
            return record is not None and record.config.run_id == job.run_id
        if job.epoch:  # it trained before jobs recorded their run
            return not (job.status.generation and job.ended_at and self._generations.began_at > job.ended_at)
        first = store.first_job_in(str(job.spec.output))
        return job.status.step > 0 or first is None or first.id == job.id

    def _find_last_generation(self) -> float:
        job = self._job
        if job.has_controller:  # the database may not know its newest yet
            return math.inf
        if job.base_generation is not None:
            return max(job.base_generation, job.status.generation)
        first_later = self._generations.first_after(job.ended_at) if job.ended_at else None
        return math.inf if first_later is None else max(first_later - 1, job.status.generation)

    def _last_saved_step(self) -> int | None:
        job = self._job
        if job.status.state in (JobState.SUCCEEDED, JobState.SUSPENDED):
            return job.status.step or None
        return min(job.tally.checkpoint.step, job.status.step) if job.tally.checkpoint else None

    def _takeover(self) -> str:
        root = self._output.root
        if self._job.taken_over_by:
            return f"job {self._job.taken_over_by} has taken over its output, {root}"
        if self._output.record.exists():
            return f"a job of `everstep run` or of another service has taken over its output, {root}"
        return f"its output, {root}, has been deleted or moved"


def run_columns(output: Output) -> dict[str, Any]:
    """For a job that holds the output's lock."""
    return {
        "run_id": require_config(output).run_id,
        "base_generation": Generations(output).newest,
        "taken_over_by": None,
    }


def take_output(store: Store, job: Job, output: Output) -> None:
    """Records the job's run, and tells the job that had the output before."""
    for other in store.jobs_in(str(job.spec.output), with_deleted=True):
        if other.id != job.id and (other.run_id or other.epoch) and not other.taken_over_by:
            message = f"Job {job.id} has taken over its output."
            entries = service_event("taken_over", other.status.step, message, job=job.id)
            store.update(other, entries=entries, taken_over_by=job.id)
    store.update(job, **run_columns(output))


def abandon_in_earlier_jobs(store: Store, job: Job, back_to: int) -> None:
    """The steps that `job` rolls back may be those of jobs that trained the run before it."""
    for other in (other for other in store.jobs_in(str(job.spec.output)) if other.id != job.id):
        branch = store.chart(other, back_to + 1, None, POINTS_OF_A_BRANCH)
        if branch and _trained_the_same_run(store, other, job):
            message = f"Job {job.id}, which has taken over its output, rolled the run back to step {back_to}."
            details = {"job": job.id, "skip": [], "from_step": other.status.step, "abandoned": branch}
            entries = service_event(ROLLED_BACK, back_to, message, **details)
            status = dataclasses.replace(other.status, loss=None, eval_loss=None)
            if (status.best_step or 0) > back_to:
                status = dataclasses.replace(status, best_step=None, best_eval_loss=None)
            store.update(other, status, entries)


def _trained_the_same_run(store: Store, earlier: Job, job: Job) -> bool:
    """It reads the output only where the database cannot tell, since the reconciler must not wait for storage."""
    if earlier.run_id and job.run_id:
        return earlier.run_id == job.run_id
    return OwnResults(store, earlier, Output(str(job.spec.output))).is_same_run
