"""Chooses the state that a job resumes from, and sets aside the state that it must never resume from."""

import functools
from collections.abc import Callable, Mapping

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.controller.stored_run import StoredRun
from everstep.service.recovery.sources import Source, choose_source
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.reports import Inventory
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId, SnapshotSource
from everstep.workers.data.batches import batch_of_step
from everstep.workers.storage.generations import AFTER_A_SPIKE, Generations


class SourceSelector:
    def __init__(
        self,
        run: StoredRun,
        committer: CheckpointCommitter,
        generations: Generations,
        recorder: StatusRecorder,
    ) -> None:
        self._run = run
        self._committer, self._generations, self._recorder = committer, generations, recorder
        self._damaged_snapshots: set[SnapshotId] = set()
        self._last_trusted_step: int | None = None

    def distrust(self, state: SnapshotSource | CheckpointId, problem: str) -> None:
        if isinstance(state, CheckpointId):
            self._committer.mark_damaged(state, problem)
        else:
            self.distrust_snapshot(state.snapshot)

    def distrust_snapshot(self, snapshot: SnapshotId) -> bool:
        """Marks a snapshot as damaged. Returns False if it was marked already."""
        is_new = snapshot not in self._damaged_snapshots
        self._damaged_snapshots.add(snapshot)
        return is_new

    def distrust_unverified(self) -> None:
        self._last_trusted_step = self._recorder.verified_step
        self.set_aside()

    def hear_of_wrong_result(self, generation: int) -> None:
        """Handles a mismatch or a failed known-answer test that an earlier controller may not have lived to act on."""
        if generation == self._generations.newest:
            self.distrust_unverified()

    def skip_batch(self, step: int, why: str = "it is not finite", then: Callable[[], object] = lambda: None) -> None:
        """`then` is called once the skip is stored with the run."""
        batch = batch_of_step(self._run.record.config.data, step)

        def when_stored() -> None:
            self._recorder.skipped(step, batch, why)
            then()

        self._run.change(self._run.with_skip(batch, batch), when_stored)

    def can_go_back_to(self, step: int) -> bool:
        return self._run.record.config.fork is None or self._committer.has_checkpoint_until(step)

    def roll_back(self, step: int, skip_until_step: int) -> None:
        """Abandons the steps after `step`, and skips batches from there on."""
        first, last = (batch_of_step(self._run.record.config.data, one) for one in (step + 1, skip_until_step))
        message = f"After a spike, the run goes back to step {step}, without batches {first} to {last}."
        when_stored = functools.partial(self._recorder.rolled_back, step, message, skip=[[first, last]])
        self._run.change(self._run.with_skip(first, last), when_stored, (step, f"{AFTER_A_SPIKE} {first}"))

    def choose(self, inventories: Mapping[str, Inventory]) -> Source | None:
        """Returns the newest state that may be used, or None while it is too soon to say.

        No state beyond a milestone may be used until that is committed.
        """
        if not self.set_aside():
            return None
        if not self._run.flush():
            self._recorder.waiting("It waits for its output folder, which cannot be written.")
            return None
        committing_step = self._committer.committing_step
        newest, has_replicas = self._committer.newest, isinstance(self._run.config, RunConfig)
        source = choose_source(inventories, newest, self._is_usable, self._recorder.verified_step, has_replicas)
        try:
            is_damaged = isinstance(source.state, CheckpointId) and not self._committer.looks_whole(source.state)
        except OSError as error:
            self._recorder.waiting(f"It waits for its output folder, which cannot be read: {error.strerror}.")
            return None
        return None if is_damaged or committing_step > source.step else source

    def _is_usable(self, snapshot: SnapshotId) -> bool:
        return (
            snapshot not in self._damaged_snapshots
            and snapshot.step <= self._recorder.furthest_step  # or the log would have a gap
            and snapshot.step <= (self._committer.owed_milestone or snapshot.step)
            and self._generations.counts(snapshot.generation, snapshot.step)
        )

    def set_aside(self) -> bool:
        """Claims a generation with no trainers, which sets later state aside for every later controller and job."""
        if self._last_trusted_step is not None:
            try:
                self._generations.check_current()
                self._generations.claim(self._last_trusted_step)
            except OSError as error:
                self._recorder.waiting(f"It waits for its output folder, which cannot be written: {error.strerror}.")
                return False
            self._last_trusted_step = None
        return True
