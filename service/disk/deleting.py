"""Deletes a job, with or without its output. If it is cut short, asking again finishes it."""

import contextlib
import re

from everstep.service.disk.needs import Needs, has_taken_output, inputs_of, is_unfinished
from everstep.service.disk.outputs import checkpoint_files, remove_checkpoints, staged_exports, step_folders
from everstep.service.disk.removals import Cleaning, Kind, Removal
from everstep.service.domain.job_state import WrongStateError
from everstep.service.domain.users import Role, User
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults
from everstep.service.store.store import Job
from everstep.workers.state.pins import is_pinned, not_kept, pruning
from everstep.workers.state.reference_table import reference_files
from everstep.workers.storage.hub import CONFIG, is_folder
from everstep.workers.storage.locations import canonical, is_within
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.trees import remove_tree, sizes_within, total_bytes

_SPANS = re.compile(r"[0-9a-f]{32}\.npy")


def delete_job(jobs: Jobs, job_id: str, with_output: bool, caller: User, dry_run: bool = False) -> Cleaning:
    caller.require(Role.ADMIN, "delete a job")
    job, cleaning = jobs.store.output_holder(job_id) or jobs.get(job_id), Cleaning(dry_run)
    if is_unfinished(job):
        raise _not_over(job)
    if with_output:
        _OutputDeletion(jobs, job, jobs.output_of(job, caller), cleaning).carry_out()
    else:
        _delete_records(jobs, job, cleaning)
    return cleaning


def _delete_records(jobs: Jobs, job: Job, cleaning: Cleaning) -> None:
    records = jobs.store.disk
    if size_bytes := records.log_bytes([job.number]).get(job.number):
        cleaning.removed.append(Removal(Kind.LOG, "the database", size_bytes, job.id))
    if not cleaning.dry_run:
        # An evaluation's key keeps it from being made again.
        if not records.mark_deleted(job.number, keeps_key=bool(job.plain_spec.get("evaluates"))):
            raise _not_over(job)
        records.remove_history(job.number, job.id)


def _not_over(job: Job) -> WrongStateError:
    return WrongStateError(f"job {job.id} has not ended, so it cannot be deleted. Cancel it first.")


class _OutputDeletion:
    def __init__(self, jobs: Jobs, job: Job, output: Output, cleaning: Cleaning) -> None:
        self._jobs, self._job, self._output, self._cleaning = jobs, job, output, cleaning

    def carry_out(self) -> None:
        output, needs = self._output, Needs(self._jobs.store)
        self._check_not_needed(needs)
        with contextlib.ExitStack() as stack:
            # Without run.json, nothing there is known to be Everstep's.
            if has_run := output.record.exists():
                stack.callback(OutputLock(output, first=True).release)
                needs.catch_up()
                self._check_not_needed(needs)
                self._check_is_own()
                self._remove_run(stack)
            else:
                _delete_records(self._jobs, self._job, self._cleaning)
        if self._cleaning.dry_run:
            return
        if has_run:
            for rest in (output.pins, output.lock):
                remove_tree(rest)
            output.root.remove_if_empty()
        self._jobs.store.disk.release_output(str(output.root))
        if left := sorted({name.partition("/")[0] for name in sizes_within(output.root)}):
            names = ", ".join(left[:10])
            self._cleaning.problems.append(f"{output.root} still holds what Everstep did not write: {names}.")

    def _remove_run(self, stack: contextlib.ExitStack) -> None:
        output, files, parts = self._output, checkpoint_files(self._output), self._parts()
        if pinned := sorted({found.step for found in files if is_pinned(output, found)}):
            steps = ", ".join(map(str, pinned))
            raise self._refusal(f"it has pinned checkpoints, of steps {steps}. Unpin them first")
        free = not_kept(output, files) if self._cleaning.dry_run else stack.enter_context(pruning(output, files))
        if held := files.keys() - free:
            raise self._refusal(f"its checkpoint of step {max(held).step} is being read. Try again in five minutes")
        _delete_records(self._jobs, self._job, self._cleaning)
        saved = {path: size for own in files.values() for path, size in own.items()}
        size_bytes = sum(map(total_bytes, parts)) + sum(
            size for path, size in saved.items() if path.parent not in parts
        )
        self._cleaning.removed.append(Removal(Kind.OUTPUT, str(output.root), size_bytes, self._job.id))
        if not self._cleaning.dry_run:
            remove_checkpoints(saved)
            for folder in {path.parent for path in saved}:
                folder.remove_if_empty()
            if output.model in parts:
                (output.model / CONFIG).remove()
            for part in parts:
                remove_tree(part)
            for folder in (output.data, output.reference, output.checkpoints):
                folder.remove_if_empty()

    def _parts(self) -> list[StoragePath]:
        """What Everstep wrote, with run.json last. An output may be a project's folder, with a `data/` of its own."""
        output, spec = self._output, self._job.spec
        apart = [output.record, output.lock, output.pins, output.data, output.generations, output.checkpoints]
        apart.append(output.reference)
        # These are a script's own, if it has them.
        if spec.brings_code:
            apart += [output.model, output.tokenizer, output.tensorboard, output.wandb, output.profiles]
            apart += [] if spec.milestone_job else [output.milestones]
        parts = [part for part in output.written() if part not in apart]
        parts += [] if spec.brings_code else step_folders(output)
        parts += [output.results, output.scores] if spec.evaluates else []
        parts += [output.data / name for name in output.data.names() if _SPANS.fullmatch(name)]
        parts += reference_files(output)
        parts += staged_exports(output)
        inputs = [] if spec.brings_code else [place for place in inputs_of(spec) if is_folder(place)]
        inputs += [str(spec.workdir)] * spec.brings_code
        unread = (part for part in parts if not any(is_within(place, str(part)) for place in inputs))
        return [*unread, output.generations, output.record]

    def _check_not_needed(self, needs: Needs) -> None:
        root = canonical(str(self._output.root))
        sharing = needs.by_output()
        going = {
            job.id: job
            for place, its_jobs in sharing.items()
            for job in its_jobs
            if place == root or f"{place}/".startswith(f"{root}/{self._output.milestones.name}/")
        }
        if busy := next((job for job in going.values() if is_unfinished(job)), None):
            raise self._refusal(f"job {busy.id} is {busy.status.state} there. Cancel it first")
        if follower := next((job for job, _ in needs.followers_of(root)), None):
            raise self._refusal(f"job {follower.id} has yet to take its checkpoint or its result. Wait, or cancel it")
        if reading := next(((job, place) for job, place in needs.readers_of(root) if job.id not in going), None):
            raise self._refusal(
                f"the run of job {reading[0].id} needs {reading[1]} to resume or be forked. "
                "Delete that job with its output first"
            )
        parts = tuple(f"{root}/{part.name}/" for part in self._output.written() if part != self._output.milestones)
        if inner := next((place for place in sharing if f"{place}/".startswith(parts)), None):
            raise self._refusal(f"the output of job {sharing[inner][-1].id} lies within it. Delete that first")

    def _check_is_own(self) -> None:
        job = self._job
        results = OwnResults(self._jobs.store, job, self._output)
        if job.taken_over_by:
            raise self._refusal(f"job {job.taken_over_by} has taken it over. Delete it with that job")
        if not has_taken_output(job):
            raise self._refusal("the job never started, so the run there is not its own. Delete it without its output")
        if not results.is_same_run or results.is_taken_over():
            raise self._refusal("another job has trained there since. Delete this job without its output")

    def _refusal(self, why: str) -> WrongStateError:
        return WrongStateError(f"the output of job {self._job.id} cannot be deleted: {why}.")
