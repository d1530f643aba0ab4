"""Notices that a job's output was deleted, before anything more is written there or called saved."""

import errno
import os

from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import read_any_record
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import FileStatus


class WatchedGenerations(Generations):
    """Before each write, a controller checks that its generation is current. This also checks for its run."""

    def __init__(self, output: Output, run_id: str) -> None:
        super().__init__(output)
        self._watched, self._watched_run_id = output, run_id
        self._known_record: FileStatus | None = None
        # It follows a folder that is moved or unmounted, and that may therefore come back.
        self._opened = None if output.root.is_remote else os.open(str(output.root), os.O_RDONLY | os.O_DIRECTORY)
        self.is_deleted = False

    def check_current(self) -> None:
        """Raises OSError while the output does not hold the run."""
        if not self._holds_the_run():
            self.is_deleted = self.is_deleted or not self._is_elsewhere()
            what = "was deleted" if self.is_deleted else "was moved, or its disk is not mounted"
            raise FileNotFoundError(errno.ENOENT, f"output {self._watched.root} {what}")
        super().check_current()

    def _holds_the_run(self) -> bool:
        status = self._watched.record.status()
        if status and status != self._known_record:
            try:
                record = read_any_record(self._watched)
            except InputError as error:
                raise OSError(errno.EIO, str(error)) from None
            if record is None or record.config.run_id != self._watched_run_id:
                return False
            self._known_record = status
        return status is not None

    def _is_elsewhere(self) -> bool:
        if self._opened is None:
            return False
        try:
            os.stat(self._watched.record.name, dir_fd=self._opened)
        except OSError as error:  # a network file system calls a deleted folder stale, and a hung one does not answer
            return error.errno not in (errno.ENOENT, errno.ESTALE)
        return True
