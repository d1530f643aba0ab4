"""Judges whether a folder can hold the output of jobs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from everstep.service.doctor.findings import Check, Finding, Status, size
from everstep.workers.contract.probes import Failure, StorageMeasures
from everstep.workers.storage.probe import COMMAND

_LITTLE_FREE_BYTES = 10e9
_SLOW_BYTES_PER_SECOND = 10e6
_OTHER_FILE_SYSTEM = "Use a file system that has them, such as NFS or Lustre, and no mounted object store."


def judge_storage(
    folder: Path, measures: Mapping[str, StorageMeasures | Failure | None], unseen: Mapping[str, Sequence[str]]
) -> Iterator[Finding]:
    """A node that does not see the command's file has None. `unseen` tells whose files each reader missed."""
    for node_id, measured in measures.items():
        node = f"node {node_id[:8]}"
        if measured is None:
            message = f"{folder} is not shared with {node}. Mount it there at the same path, or use another folder."
            yield Finding(Check.STORAGE, Status.FAILED, message, node_id)
        elif isinstance(measured, Failure):
            message = f"In {folder}, {node} {measured.problem}. Check its mount, its user's rights and the free space."
            yield Finding(Check.STORAGE, Status.FAILED, message, node_id)
        else:
            failures = [*_lacks(measured), *_hidden(node_id, unseen)]
            warnings = list(_doubts(measured))
            status = Status.FAILED if failures else Status.WARNING if warnings else Status.OK
            figures = {"write_bytes_per_second": measured.write_bytes_per_second, "free_bytes": measured.free_bytes}
            facts = f"Writes {size(measured.write_bytes_per_second)}/s to {folder}; {size(measured.free_bytes)} free."
            yield Finding(Check.STORAGE, status, " ".join([*failures, *warnings, facts]), node_id, figures=figures)


def _lacks(measured: StorageMeasures) -> Iterator[str]:
    for feature, error in (("Hard links", measured.hard_link_error), ("Locks (flock)", measured.lock_error)):
        if error:
            yield f"{feature} fail: {error}. {_OTHER_FILE_SYSTEM}"


def _hidden(node_id: str, unseen: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """If the command sees a node's file, the write arrived, and a node that misses it is the one at fault."""
    unwritten = unseen.get(COMMAND, ())
    if node_id in unwritten:
        yield "What this node writes is not seen elsewhere. Check that it mounts the folder itself, and no copy."
    if missed := [writer[:8] for writer in unseen.get(node_id, ()) if writer not in unwritten]:
        yield f"This node does not see the files of {', '.join(missed)}. Shorten the time that its mount caches for."


def _doubts(measured: StorageMeasures) -> Iterator[str]:
    if not measured.sees_locks and not measured.lock_error:
        yield "Locks do not reach other machines, so two jobs could share an output. Mount it with locking on."
    if measured.free_bytes < _LITTLE_FREE_BYTES:
        yield "Space is short: each checkpoint takes 12 bytes for each parameter."
    if measured.write_bytes_per_second < _SLOW_BYTES_PER_SECOND:
        yield "Writing is slow, so checkpoints will be too."
