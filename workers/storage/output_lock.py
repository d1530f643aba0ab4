"""Marks an output folder as in use. The kernel lifts the mark when its holders end, however they end."""

import fcntl
import os
import time

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.output import Output

# The processes of a run that was just killed take a moment to go.
_PATIENCE_SECONDS = 1.5


class OutputLock:
    """Held by both the service and the controller of a job, as either may outlive the other."""

    def __init__(self, output: Output, *, first: bool) -> None:
        """With `first`, refuse a folder that anyone else holds."""
        self._file = open(output.lock, "a+b")  # noqa: SIM115
        if first and not self._is_alone():
            self.release()
            raise InputError(
                f"output {output.root} is in use by a running job. Stop that job, or choose another output."
            )
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def release(self) -> None:
        self._file.close()

    def _is_alone(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.05)


def check_not_in_use(output: Output) -> None:
    if os.access(output.lock, os.W_OK):
        OutputLock(output, first=True).release()
