"""Bounds how much of its trainers' output a job stores. The agents bound how fast it comes."""

from everstep.service.controller.journal import Journal
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.workers.agent.logs import Overflow, size_bytes
from everstep.workers.contract.reports import LogLine

MAX_LOG_BYTES = 50_000_000
MAX_BACKLOG_ENTRIES = 20_000  # which an event waits behind when the service comes back
_FULL = f"the job's log has reached its limit of {MAX_LOG_BYTES // 1_000_000} MB"
_BEHIND = "the service was down, or could not store them as fast as they came"


class JobLog:
    def __init__(self, journal: Journal, recorder: StatusRecorder) -> None:
        self._journal, self._recorder = journal, recorder
        self._stored_bytes = recorder.status.log_bytes
        self._overflow = Overflow()

    def add(self, line: LogLine) -> None:
        # After an overflow, half of the backlog must go first. Otherwise every other line would be a notice.
        if self._is_full or self._journal.backlog >= MAX_BACKLOG_ENTRIES / (2 if self._overflow.count else 1):
            self._overflow.add(line)
            return
        if self._overflow.count:
            self.flush()
        self._store(line)
        if self._stored_bytes >= MAX_LOG_BYTES:
            notice = f"[everstep] From here on, {_FULL}. Only the last lines before each stop are kept."
            self._journal.log(LogLine(line.time, None, notice))

    def flush(self) -> None:
        """Call it when the trainers have ended."""
        for line in self._overflow.take(None, _FULL if self._is_full else _BEHIND):
            self._store(line)

    @property
    def _is_full(self) -> bool:
        return self._stored_bytes >= MAX_LOG_BYTES

    def _store(self, line: LogLine) -> None:
        self._journal.log(line)
        self._stored_bytes += size_bytes(line)
        self._recorder.update(log_bytes=self._stored_bytes)
