"""Marks an output as in use. The mark goes when its holders end, however they end."""

import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO

from everstep.workers.contract.errors import InputError
from everstep.workers.storage import lease
from everstep.workers.storage.output import Output
from everstep.workers.storage.remote_path import RemotePath

# The processes of a run that was just killed take a moment to go.
_PATIENCE_SECONDS = 1.5


class OutputInUseError(InputError):
    """A running job holds the output."""


class OutputLock:
    """Held by both the service and the controller of a job, as either may outlive the other."""

    def __init__(self, output: Output, *, first: bool) -> None:
        """With `first`, make the folder if need be, and refuse one that anyone else holds."""
        mark = output.lock
        try:
            held = _take_lease(mark, first) if isinstance(mark, RemotePath) else _lock_file(mark, first)
        except OSError as error:
            raise InputError(f"output {output.root} cannot be written: {error.strerror}. Choose another.") from None
        if held is None:
            raise OutputInUseError(
                f"output {output.root} is in use by a running job. Stop that job, or choose another output."
            )
        self._held = held

    def release(self) -> None:
        self._held.close()


def check_not_in_use(output: Output) -> None:
    mark = output.lock
    try:
        may_be_held = bool(mark.names()) if isinstance(mark, RemotePath) else os.access(mark, os.W_OK)
    except OSError as error:
        raise InputError(f"output {output.root} cannot be used: {error.strerror}. Choose another output.") from None
    if may_be_held:
        OutputLock(output, first=True).release()


def is_in_use(output: Output) -> bool:
    """For a reader. It answers at once, and needs no right to write."""
    if isinstance(mark := output.lock, RemotePath):
        return lease.seems_held(mark)
    try:
        with open(mark, "r+b" if os.access(mark, os.W_OK) else "rb") as file:  # NFS wants the first
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _take_lease(folder: RemotePath, first: bool) -> lease.Lease | None:
    if not first:
        return lease.take_shared(folder)
    folder.parent.check_create()
    return lease.take_alone(folder)


def _lock_file(path: Path, first: bool) -> BinaryIO | None:
    if first:  # a later holder that finds no folder has lost its mount, and must not write to what lies below
        path.parent.mkdir(parents=True, exist_ok=True)
    file = open(path, "a+b")  # noqa: SIM115
    if first and not _is_alone(file):
        file.close()
        return None
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _is_alone(file: BinaryIO) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
