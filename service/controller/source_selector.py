"""Chooses the state that a job resumes from, and sets aside the state that it must never resume from."""

import contextlib
import dataclasses
from collections.abc import Mapping

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.recovery.sources import Source, choose_source
from everstep.service.runs.records import write_run
from everstep.service.spec.changes import merged
from everstep.workers.contract.config import AnyConfig, RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.reports import Inventory
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId, SnapshotSource
from everstep.workers.data.batches import batch_of_step
from everstep.workers.records.run_record import RunRecord, require_record
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output


class SourceSelector:
    def __init__(
        self,
        config: AnyConfig,
        output: Output,
        committer: CheckpointCommitter,
        generations: Generations,
        recorder: StatusRecorder,
    ) -> None:
        self.config, self._output = config, output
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

    def skip_batch(self, step: int, why: str = "it is not finite") -> None:
        """Stores the skip with the run. If that fails, the batch comes again, and so does this."""
        assert isinstance(self.config, RunConfig)
        batch = batch_of_step(self.config.data, step)
        with contextlib.suppress(OSError, InputError):
            self._store_skip(batch, batch)
            self._recorder.skipped(step, batch, why)

    def can_go_back_to(self, step: int) -> bool:
        assert isinstance(self.config, RunConfig)
        return self.config.fork is None or self._committer.has_checkpoint_until(step)

    def roll_back(self, step: int, skip_until_step: int) -> None:
        """Abandons the steps after `step`, and skips batches from there on. If that fails, the spike comes again."""
        assert isinstance(self.config, RunConfig)
        span = batch_of_step(self.config.data, step + 1), batch_of_step(self.config.data, skip_until_step)
        skips = []
        with contextlib.suppress(OSError, InputError):
            self._generations.check_current()
            # The claim comes first, or a state that has trained on the skipped batches could be resumed.
            generation = self._generations.claim(step, rollback=f"spike at batch {span[0]}")
            with contextlib.suppress(OSError, InputError):
                self._store_skip(*span)
                skips.append(span)
            self._recorder.rolled_back(generation, step, skips)

    def _store_skip(self, first: int, last: int) -> None:
        assert isinstance(self.config, RunConfig)
        skips = merged([*self.config.data.skip, (first, last)])
        config = dataclasses.replace(self.config, data=dataclasses.replace(self.config.data, skip=skips))
        self._generations.check_current()
        spec = require_record(self._output).spec
        spec["data"]["skip"] = [list(span) for span in skips]
        write_run(self._output, RunRecord(spec, config))
        self.config = config

    def choose(self, inventories: Mapping[str, Inventory]) -> Source | None:
        """Returns the newest state that may be used, or None while it is too soon to say."""
        if not self.set_aside():
            return None
        committing_step = self._committer.committing_step
        newest, has_replicas = self._committer.newest, isinstance(self.config, RunConfig)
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
