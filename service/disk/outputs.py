"""Measures an output, and removes what no run in it can use. A manifest always goes before its checkpoint's files."""

import collections
import contextlib
import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from everstep.service.disk.removals import Cleaning, Kind, Removal
from everstep.service.runs.exporting import exported_checkpoint
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import IDENTITY
from everstep.workers.state.checkpoint_files import MANIFEST, CheckpointFiles, checkpoint_of
from everstep.workers.state.checkpoints import list_checkpoints, remove_files
from everstep.workers.state.pins import not_kept, pruning
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.hub import CONFIG
from everstep.workers.storage.json_lines import read_last_line
from everstep.workers.storage.local_path import staged_folders
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputInUseError, OutputLock
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.trees import remove_tree, sizes_within, total_bytes


@dataclass(frozen=True)
class OutputSizes:
    checkpoint_bytes: int = 0
    abandoned_bytes: int = 0
    export_bytes: int = 0
    log_bytes: int = 0
    other_bytes: int = 0


def measure(output: Output) -> OutputSizes:
    """Without its evaluations, which are outputs of their own."""
    sizes = collections.Counter[str]()
    for name, size_bytes in sizes_within(output.root).items():
        sizes[name.partition("/")[0]] += size_bytes
    files = checkpoint_files(output)
    abandoned = sum(size for found in _set_aside(output, files) for size in files[found].values())
    checkpoints, export, log, _ = (
        sizes.pop(part.name, 0) for part in (output.checkpoints, output.model, output.logs, output.milestones)
    )
    return OutputSizes(max(0, checkpoints - abandoned), abandoned, export, log, sizes.total())


def staged_exports(output: Output) -> list[StoragePath]:
    return [output.root / name for name in fnmatch.filter(output.root.names(), staged_folders(output.model.name))]


def step_folders(output: Output) -> list[StoragePath]:
    return [output.checkpoints / name for name in output.checkpoints.names() if re.fullmatch(r"step-\d+", name)]


def checkpoint_files(output: Output) -> dict[CheckpointId, dict[StoragePath, int]]:
    found: dict[CheckpointId, dict[StoragePath, int]] = {}
    for folder in step_folders(output):
        for name, size_bytes in folder.sizes().items():
            if checkpoint := checkpoint_of(folder / name):
                found.setdefault(checkpoint, {})[folder / name] = size_bytes
    return found


def remove_checkpoints(files: Collection[StoragePath]) -> None:
    remove_files(sorted(files, key=lambda path: not path.name.endswith(MANIFEST)))


class OutputCleaner:
    def __init__(self, output: Output, job_id: str, cleaning: Cleaning) -> None:
        self._output, self._job_id, self._cleaning = output, job_id, cleaning

    def remove_abandoned(self, needed_steps: Collection[int | None]) -> None:
        """It is safe while the job trains, since what a claim has set aside never counts again."""
        files = checkpoint_files(self._output)
        self._prune(
            {found: files[found] for found in _set_aside(self._output, files) if found.step not in needed_steps}
        )

    def remove_unfinished(self) -> None:
        """The saves and exports that were cut short."""
        output = self._output

        def find() -> tuple[dict[CheckpointId, dict[StoragePath, int]], list[StoragePath]]:
            files = checkpoint_files(output)
            set_aside = _set_aside(output, files)
            saves = {
                found: own
                for found, own in files.items()
                if found not in set_aside and CheckpointFiles(output, found).manifest not in own
            }
            return saves, staged_exports(output)

        if any(find()):
            with contextlib.suppress(OutputInUseError), self._alone():
                saves, exports = find()
                self._prune(saves)
                for export in exports:
                    self._remove(Kind.EXPORT, export)

    def remove_export(self, before: float) -> None:
        """Only one that can be made again from its checkpoint."""
        output = self._output
        if output.model.names():
            with contextlib.suppress(OutputInUseError), self._alone():
                source = exported_checkpoint(output)
                made_from = (source.step, source.generation) if source else None
                for found in (one for one in list_checkpoints(output) if (one.step, one.generation) == made_from):
                    if (files := CheckpointFiles(output, found)).committed_at() < before:
                        files.check()
                        self._remove_export()

    def remove_log(self, before: float) -> None:
        """`everstep run` may have written to it since the service's last job."""
        if self._output.logs.exists():
            with contextlib.suppress(OutputInUseError, ValueError, KeyError, TypeError), self._alone():
                if (last := read_last_line(self._output.logs)) and last["time"] < before:
                    self._remove(Kind.LOG, self._output.logs)

    def _remove_export(self) -> None:
        """Without its config it is no model, and until its label goes, the next cleaning finds the rest."""
        model = self._output.model
        size_bytes = total_bytes(model)
        if not self._cleaning.dry_run:
            for name in sorted(model.names(), key=lambda name: (name != CONFIG, name == IDENTITY)):
                remove_tree(model / name)
            remove_tree(model)
        self._note(Kind.EXPORT, model, size_bytes)

    def _prune(self, files: Mapping[CheckpointId, Mapping[StoragePath, int]]) -> None:
        if self._cleaning.dry_run or not files:
            doomed = not_kept(self._output, files)
        else:
            with pruning(self._output, files, is_only_pruner=False) as doomed:
                remove_checkpoints([path for found in doomed for path in files[found]])
        for found in sorted(doomed):
            place = f"{CheckpointFiles(self._output, found).manifest}".removesuffix(MANIFEST) + "*"
            self._note(Kind.CHECKPOINT, place, sum(files[found].values()))

    def _remove(self, kind: Kind, path: StoragePath) -> None:
        size_bytes = total_bytes(path)
        if not self._cleaning.dry_run:
            remove_tree(path)
        self._note(kind, path, size_bytes)

    def _note(self, kind: Kind, place: object, size_bytes: int) -> None:
        self._cleaning.removed.append(Removal(kind, str(place), size_bytes, self._job_id))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        lock = OutputLock(self._output, first=True)
        try:
            yield
        finally:
            lock.release()


def _set_aside(output: Output, listed: Collection[CheckpointId]) -> list[CheckpointId]:
    """By a rollback, or by a recovery that went back to an earlier step. No resume or fork takes one."""
    generations = Generations(output) if listed else None
    return [found for found in listed if generations and not generations.counts(found.generation, found.step)]
