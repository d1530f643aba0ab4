"""Has the command and every node write to a scratch folder. Each step is timed, since a dead mount blocks for ever."""

import contextlib
import fcntl
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from everstep.service.doctor.examiners import Examiners
from everstep.service.doctor.findings import Check, Finding, Status
from everstep.service.doctor.folders import TIMEOUT_SECONDS, in_time, nearest_folder
from everstep.service.doctor.storage_findings import judge_storage
from everstep.workers.contract.probes import Failure, StorageMeasures
from everstep.workers.storage.probe import COMMAND, unseen_marks, write_mark


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """On the file system that `folder` is or would be on. It holds the command's mark, which is kept locked."""
    scratch = nearest_folder(folder) / f".everstep-doctor-{uuid.uuid4().hex[:8]}"
    try:
        with in_time(lambda: _begin(scratch)):
            yield scratch
    finally:
        in_time(lambda: shutil.rmtree(scratch, ignore_errors=True))


def _begin(scratch: Path) -> BinaryIO:
    scratch.mkdir()
    write_mark(scratch, COMMAND)
    locked = open(scratch / COMMAND, "r+b")  # noqa: SIM115
    with contextlib.suppress(OSError):  # the nodes will say so
        fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return locked


_PATIENCE_SECONDS = 3.0


def check_storage(examiners: Examiners, node_ids: Sequence[str], folder: Path) -> list[Finding]:
    try:
        with scratch_folder(folder) as scratch:
            return _check_nodes(examiners, node_ids, folder, scratch)
    except OSError as error:
        message = f"This machine cannot use {folder}: {error.strerror or error}. Mend that, or give another --output."
        return [Finding(Check.STORAGE, Status.FAILED, message)]


def _check_nodes(examiners: Examiners, node_ids: Sequence[str], folder: Path, scratch: Path) -> list[Finding]:
    def look(readers: Sequence[str], names: Sequence[str]) -> dict[str, list[str] | Failure]:
        arguments = dict.fromkeys(readers, (scratch, names, _PATIENCE_SECONDS))
        return examiners.call("unseen_marks", arguments, TIMEOUT_SECONDS)

    first = look(node_ids, [COMMAND])
    measures: dict[str, StorageMeasures | Failure | None] = dict.fromkeys(node_ids)
    sharing = {node_id: (scratch, node_id) for node_id in node_ids if first[node_id] == []}
    measures |= examiners.call("measure_storage", sharing, TIMEOUT_SECONDS)
    writers = [node_id for node_id in sharing if isinstance(measures[node_id], StorageMeasures)]
    second = look(writers, writers)
    measures |= {node_id: seen for node_id, seen in (first | second).items() if isinstance(seen, Failure)}
    unseen = {node_id: missed for node_id, missed in second.items() if not isinstance(missed, Failure)}
    unseen[COMMAND] = in_time(lambda: unseen_marks(scratch, writers, _PATIENCE_SECONDS))
    answered = {node_id: measured for node_id, measured in measures.items() if node_id not in examiners.lost}
    return list(judge_storage(folder, answered, unseen))
