"""Commits, prunes and exports a job's checkpoints, on a worker beside the controller's loop."""

import contextlib
import functools
import threading
from concurrent.futures import Future

from everstep.service.controller.journal import Journal
from everstep.service.controller.runtime import Runtime
from everstep.service.recovery.cadence import RetentionPolicy, steps_to_keep
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import DamagedStateError, EverstepError
from everstep.workers.contract.reports import CheckpointFailure, CheckpointPart
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints, remove_files, surplus_files
from everstep.workers.state.evaluations import EvalHistory, history_at, logged_eval_losses
from everstep.workers.state.pins import not_kept, pruning
from everstep.workers.state.shard_files import CheckpointShard
from everstep.workers.storage.generations import Generations, SupersededError


class CheckpointCommitter:
    def __init__(
        self,
        runtime: Runtime,
        retention: RetentionPolicy,
        generations: Generations,
        journal: Journal,
    ) -> None:
        self._output, self._export_model = runtime.output, runtime.export_model
        self.retention = retention
        self._committed_at = functools.cache(lambda found: CheckpointFiles(self._output, found).committed_at())
        logged = functools.cache(logged_eval_losses)
        self._history_at = functools.cache(lambda found: history_at(self._output, found, logged))
        self._generations = generations
        self._journal = journal
        self._committed = list_checkpoints(self._output, generations)
        self._inherited, self._last_inherited_generation = set(self._committed), generations.newest
        self._parts: dict[CheckpointId, dict[str, CheckpointPart]] = {}  # by the name of the index
        self._commits: list[tuple[int, Future[None]]] = []
        self._milestones: frozenset[SnapshotId] = frozenset()  # that trainers have reached
        self._only_best: frozenset[SnapshotId] = frozenset()  # those of them that are given up if their save fails
        self._damaged: set[CheckpointId] = set()
        self._looked_at: CheckpointId | None = None
        self._thread = runtime.new_worker("committer")
        self._lock = threading.RLock()
        self.failures: dict[CheckpointId, str] = {}
        self.damage: list[str] = []
        self.save_seconds = 0.0
        self.error: BaseException | None = None  # of a commit, for the controller to raise
        self.verified_step = 0
        self.needed_steps: frozenset[int] = frozenset()

    @property
    def newest(self) -> CheckpointId | None:
        usable = self._usable()
        return usable[-1] if usable else None

    @property
    def newest_step(self) -> int:
        return newest.step if (newest := self.newest) else 0

    @property
    def owed_milestone(self) -> int | None:
        """Holds the step of the first milestone that is not committed. No later step is committed before it."""
        owed = (one for one in self._milestones if self._generations.counts(one.generation, one.step))
        return min(
            (one.step for one in owed if one.step > self.newest_step and not self.has_given_up(one)), default=None
        )

    def note_milestone(self, taken: SnapshotId, is_only_best: bool = False) -> None:
        if is_only_best:
            self._only_best = frozenset(one for one in (*self._only_best, taken) if one.step > self.newest_step)
        self._milestones = frozenset(one for one in (*self._milestones, taken) if one.step > self.newest_step)

    def has_given_up(self, taken: SnapshotId) -> bool:
        """No user has asked for the best step as for a milestone, so it must not hold up training."""
        with self._lock:
            failed = [SnapshotId(one.generation, one.step) for one in self.failures]
        return taken in self._only_best and taken in failed

    def eval_history(self, checkpoint: CheckpointId) -> EvalHistory:
        """Empty if the checkpoint is damaged. May raise OSError."""
        try:
            return self._history_at(checkpoint)
        except DamagedStateError:
            return EvalHistory()

    def has_checkpoint_of(self, step: int) -> bool:
        return any(found.step == step for found in self._usable())

    def has_checkpoint_until(self, step: int) -> bool:
        return any(found.step <= step for found in self._usable())

    @property
    def committing_step(self) -> int:
        return max((step for step, commit in self._commits if not commit.done()), default=0)

    def looks_whole(self, checkpoint: CheckpointId) -> bool:
        """Finds missing and short files before a generation is claimed, so that restoring them still helps."""
        if checkpoint != self._looked_at:
            try:
                CheckpointFiles(self._output, checkpoint).check_present()
            except DamagedStateError as error:
                self._give_up(checkpoint, str(error))
                return False
            self._looked_at = checkpoint
        return True

    def is_in_place(self, checkpoint: CheckpointId) -> bool:
        """Returns False for a checkpoint that was deleted since its commit, and forgets it. May raise OSError."""
        self._generations.check_current()
        if (manifest := CheckpointFiles(self._output, checkpoint).manifest).exists():
            return True
        self._give_up(checkpoint, f"{manifest} is missing")
        return False

    def saved_step(self) -> int | None:
        """Returns the newest step that storage holds now, or None if storage cannot be read."""
        try:
            while (newest := self.newest) and not self.is_in_place(newest):
                pass
        except (OSError, SupersededError):
            return None
        return self.newest_step

    def add_part(self, part: CheckpointPart) -> None:
        if part.checkpoint in self.failures:
            self._thread.submit(self._remove_uncommitted, part.checkpoint)
            return
        parts = self._parts.setdefault(part.checkpoint, {})
        parts[part.index.name] = part
        if sum(len(part.ranks) for part in parts.values()) == part.total_ranks:
            commit = self._thread.submit(self._commit, part.checkpoint, [*self._parts.pop(part.checkpoint).values()])
            commit.add_done_callback(self._note_error)
            self._commits = [*(entry for entry in self._commits if not entry[1].done()), (part.checkpoint.step, commit)]

    def add_failure(self, failure: CheckpointFailure, keeps_files: bool = False) -> None:
        checkpoint = failure.checkpoint
        with self._lock:
            if checkpoint in self.failures or checkpoint.step <= self.newest_step:
                return
            self.failures[checkpoint] = failure.reason
        message = f"The checkpoint of step {checkpoint.step} was not written: {failure.reason}."
        if self.has_given_up(SnapshotId(checkpoint.generation, checkpoint.step)):
            message += " That step is the best so far, and training does not wait for it to be saved."
        self._journal.event("checkpoint_failed", checkpoint.step, message)
        if not keeps_files:  # on a full disk, the next attempt needs this one's space
            self._thread.submit(self._remove_uncommitted, checkpoint)

    def mark_damaged(self, checkpoint: CheckpointId, problem: str) -> None:
        with self._lock:
            self._committed = [other for other in self._committed if other != checkpoint]
        self._damaged.add(checkpoint)
        self.damage.append(problem)
        message = f"The checkpoint of step {checkpoint.step} is damaged and is skipped: {problem}."
        self._journal.event("checkpoint_damaged", checkpoint.step, message, checkpoint_step=self.newest_step)

    def export(self, config: RunConfig, checkpoint: CheckpointId) -> Future[None]:
        return self._thread.submit(self._export, config, checkpoint)

    def close(self) -> None:
        """Waits for the commits and the export that are under way."""
        self._thread.submit(lambda: None).result()

    def _give_up(self, checkpoint: CheckpointId, problem: str) -> None:
        """A predecessor that woke before this controller's first claim may have pruned it for a later one."""
        listed = list_checkpoints(self._output, self._generations)
        if listed and checkpoint not in listed and listed[-1] > checkpoint and listed[-1] not in self._damaged:
            with self._lock:
                self._committed = [found for found in listed if found not in self._damaged]
            self._inherited.update(listed)
        else:
            self.mark_damaged(checkpoint, problem)

    def _note_error(self, commit: Future[None]) -> None:
        self.error = self.error or commit.exception()

    def _usable(self) -> list[CheckpointId]:
        return [found for found in self._committed if self._generations.counts(found.generation, found.step)]

    def _commit(self, checkpoint: CheckpointId, parts: list[CheckpointPart]) -> None:
        if checkpoint.step <= self.newest_step or not self._generations.counts(checkpoint.generation, checkpoint.step):
            return
        if checkpoint.step > (self.owed_milestone or checkpoint.step):
            return
        files = CheckpointFiles(self._output, checkpoint)
        try:
            self._journal.flush(sync_steps=True)  # or a resume from here would leave a gap in the log
            self._check_files(files, parts)
            self._generations.check_current()
            files.commit([part.index for part in sorted(parts, key=lambda part: part.ranks)], parts[0].layout)
        except SupersededError:
            return
        except OSError as error:
            # Until this controller has claimed a generation, its predecessor may still commit the same files.
            is_unfenced = self._generations.newest == self._last_inherited_generation
            self.add_failure(CheckpointFailure(checkpoint, str(error)), keeps_files=is_unfenced)
            return
        self.save_seconds = max(part.seconds for part in parts)
        with self._lock:
            self._committed = [*self._usable(), checkpoint]
            self.failures = {failed: why for failed, why in self.failures.items() if failed.step > checkpoint.step}
        message = f"Step {checkpoint.step} is saved in {files.folder}."
        self._journal.event("checkpoint", checkpoint.step, message, path=str(files.folder), seconds=self.save_seconds)
        self._prune()

    def _check_files(self, files: CheckpointFiles, parts: list[CheckpointPart]) -> None:
        """Agents report old parts again to a new controller, whose predecessor may have removed their files."""
        is_inherited = files.id.generation <= self._last_inherited_generation
        if is_inherited and not {part.index.name for part in parts} <= set(files.folder.names()):
            raise FileNotFoundError("its files were removed after an earlier attempt to commit it")

    def _prune(self) -> None:
        # What cannot be removed now is found again after the next commit.
        with contextlib.suppress(OSError, EverstepError, SupersededError):
            # A generation may have begun from an earlier step while this checkpoint was being committed.
            if not (usable := self._usable()):
                return
            ages = {found.step: self._committed_at(found) - self._generations.began_at for found in usable}
            worthy = steps_to_keep(ages, self.retention, self.verified_step) | self.needed_steps
            unworthy = [found for found in usable if found.step not in worthy]
            if self.retention.keeps_best:  # of each that stays, since a rollback may make any of them the newest
                staying = sorted(set(usable) - not_kept(self._output, unworthy))
                best_steps = {self.eval_history(found).best_step for found in staying}
                unworthy = [found for found in unworthy if found.step not in best_steps]
            self._generations.check_current()
            with pruning(self._output, unworthy) as doomed:
                with self._lock:
                    self._committed = [found for found in self._committed if found not in doomed]
                surplus = surplus_files(self._output, set(usable) - doomed, self._generations)
                self._generations.check_current()
                remove_files(surplus)

    def _remove_uncommitted(self, checkpoint: CheckpointId) -> None:
        files = CheckpointFiles(self._output, checkpoint)
        with contextlib.suppress(OSError, SupersededError):
            self._generations.check_current()  # another run in this place would have files of the same names
            if not files.manifest.exists():
                remove_files(sorted(files.paths(), key=str))  # the indexes first, which `_check_files` looks for

    def _export(self, config: RunConfig, checkpoint: CheckpointId) -> None:
        self._generations.check_current()
        if checkpoint in self._inherited:  # no trainer will read it, and the export reads only its weights
            CheckpointFiles(self._output, checkpoint).map_shards(CheckpointShard.verify)
        try:
            self._export_model(config, checkpoint, self._output.model)
        except Exception:
            self._generations.check_current()  # a deleted output explains any error
            raise
