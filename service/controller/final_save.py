"""Saves the final checkpoint of a stopped job, and exports its model."""

from concurrent.futures import Future

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.runtime import Runtime
from everstep.service.recovery.sources import Source
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import DamagedStateError, EverstepError
from everstep.workers.contract.snapshots import CheckpointId, SnapshotSource

_RETRY_SECONDS = 5.0


class FinalSave:
    """No method waits. Call each again until it returns True. `problem` says what holds it up."""

    def __init__(self, fleet: Fleet, committer: CheckpointCommitter, runtime: Runtime) -> None:
        self._fleet, self._committer = fleet, committer
        self._clock, self._new_name = runtime.clock, runtime.new_name
        self._saving: tuple[CheckpointId, Source] | None = None
        self._exporting: Future[None] | None = None
        self._confirmed: CheckpointId | None = None
        self._retry_at = 0.0
        self._problem = ""
        self.export_failure: str | None = None  # one that waiting would not mend

    @property
    def problem(self) -> str | None:
        return self._problem if self._clock.monotonic() < self._retry_at else None

    def save(self, source: Source) -> bool:
        if not isinstance(source.state, SnapshotSource) or source.step <= self._committer.newest_step:
            self._saving = None
            return True
        # The source is another after more steps, or once a node that held some of it is lost.
        if self._saving and self._saving[1].shards_by_node != source.shards_by_node:
            self._saving = None
        if self._saving and (failure := self._committer.failures.get(self._saving[0])):
            self._saving = None
            self._retry_later(f"step {source.step} cannot be saved: {failure}")
        if self._saving is None and self._clock.monotonic() >= self._retry_at:
            checkpoint = CheckpointId(source.step, source.state.snapshot.generation, self._new_name())
            self._saving = checkpoint, source
            self._fleet.call("save", {node: [checkpoint, shards] for node, shards in source.shards_by_node.items()})
        return False

    def confirm(self) -> bool:
        """Checks that the newest checkpoint still exists, before the state in memory is given up for it."""
        newest = self._committer.newest
        if newest and newest != self._confirmed and self._clock.monotonic() >= self._retry_at:
            try:
                self._confirmed = newest if self._committer.is_in_place(newest) else None
            except OSError as error:
                self._retry_later(f"step {newest.step} cannot be found: {error.strerror}")
        return newest in (None, self._confirmed)

    def export(self, config: RunConfig, checkpoint: CheckpointId) -> bool:
        if self._exporting is None and self._clock.monotonic() >= self._retry_at:
            self._exporting = self._committer.export(config, checkpoint)
        if self._exporting is None or not self._exporting.done():
            return False
        finished, self._exporting = self._exporting, None
        try:
            finished.result()
            return True
        except DamagedStateError as error:
            self._committer.mark_damaged(checkpoint, str(error))
        except EverstepError as error:
            self.export_failure = f"Its last step is saved, but the model cannot be exported: {error}"
        except OSError as error:
            self._retry_later(f"the model cannot be written: {error}")
        return False

    def _retry_later(self, problem: str) -> None:
        self._problem, self._retry_at = problem, self._clock.monotonic() + _RETRY_SECONDS
