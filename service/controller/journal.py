"""Numbers a job's steps, events and log lines for the service, and appends them to the logs in its output.

Files are written in the background. Only a commit or a launch waits for them, since a resume needs the steps logged.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from everstep.service.controller.runtime import Runtime
from everstep.service.domain.events import Entry, EntryKind
from everstep.workers.agent.logs import Overflow, size_bytes
from everstep.workers.contract.reports import LogLine, StepRecord
from everstep.workers.storage.generations import Generations, SupersededError
from everstep.workers.storage.json_lines import LineWriter, read_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

# Left out of a step that has none.
_SELDOM = {field.name for field in dataclasses.fields(StepRecord) if field.default is None} - {
    "mfu",
    "peak_memory_bytes",
}
_FLUSH_SECONDS = 0.2
_STORE_FLUSH_SECONDS = 30.0  # each flush makes objects there, so only an event is written sooner
_STORE_FLUSH_ENTRIES = 500  # well below what agents tell again to the controller that replaces this one
MAX_LOG_BYTES = 50_000_000
MAX_BACKLOG_ENTRIES = 20_000  # which an event waits behind when the service comes back
_FULL = f"the job's log has reached its limit of {MAX_LOG_BYTES // 1_000_000} MB"
_BEHIND = "the service was down, or could not store them as fast as they came"


def journal_path(output: Output, job_id: str, epoch: int) -> StoragePath:
    return output.journals / f"{job_id}-{epoch}.jsonl"


def read_journal(path: StoragePath, after: int) -> list[Entry]:
    """Reads the entries that a controller had not handed over when it died."""
    lines = (line for line in read_lines(path) if line["number"] > after)
    return [Entry(line["number"], EntryKind(line["kind"]), line["record"]) for line in lines]


def remove_journal(output: Output, job_id: str, epoch: int) -> None:
    """Removes a journal that is all in the database. A journal that cannot be removed does no harm."""
    path = journal_path(output, job_id, epoch)
    with contextlib.suppress(OSError):
        for file in path.files() if path.is_remote else [path]:
            file.remove()
        output.journals.remove_if_empty()


class Journal:
    def __init__(self, runtime: Runtime, path: StoragePath, generations: Generations) -> None:
        self._path, self._clock, output = path, runtime.clock, runtime.output
        self._generations = generations
        self._logs = {EntryKind.STEP: output.steps, EntryKind.EVENT: output.events, EntryKind.LOG: output.logs}
        self._unwritten: dict[StoragePath, list[dict[str, Any]]] = {file: [] for file in (path, *self._logs.values())}
        self._writers = {file: LineWriter(file) for file in self._unwritten}
        self._segments: list[tuple[int, StoragePath]] = []  # the journal's own in a store, each after its last number
        self._unread: list[Entry] = []
        self.handed_over = 0  # the last entry that the service has stored
        self.last_number = 0
        self._lock = threading.Lock()
        self._flushing = runtime.new_lock()
        self._flushed_at = self._clock.monotonic()
        self._is_closed = False
        self.has_new_event = threading.Event()
        self.is_superseded = False
        runtime.repeat("journal", _FLUSH_SECONDS, self._flush_if_due)

    @property
    def backlog(self) -> int:
        """Counts the entries that the service has not stored."""
        return self.last_number - self.handed_over

    def step(self, record: StepRecord) -> None:
        fields = vars(record).items()
        self._add(EntryKind.STEP, {name: value for name, value in fields if value is not None or name not in _SELDOM})

    def log(self, line: LogLine) -> None:
        self._add(EntryKind.LOG, dict(vars(line)))

    def event(self, kind: str, step: int, message: str, **details: Any) -> None:
        now = self._clock.time()
        self._add(EntryKind.EVENT, {"time": now, "kind": kind, "step": step, "message": message, **details})
        self.log(LogLine(now, None, f"{kind}: {message}"))
        self.has_new_event.set()

    def entries_after(self, number: int) -> list[Entry]:
        """Returns the entries after `number`. The earlier ones are in the database, and are forgotten here."""
        with self._lock:
            self.handed_over = number
            self._unread = [entry for entry in self._unread if entry.number > number]
            return list(self._unread)

    def flush(self, sync_steps: bool = False) -> None:
        with self._flushing:
            for path, records in self._unwritten.items():
                if count := len(records):
                    self._generations.check_current()
                    self._append(path, records[:count])
                    del records[:count]
            if sync_steps:
                self._logs[EntryKind.STEP].sync()

    def flush_steps(self) -> None:
        if self._unwritten[self._logs[EntryKind.STEP]]:
            self.flush()

    def close(self) -> None:
        self._is_closed = True
        self._try_to_flush()

    def _add(self, kind: EntryKind, record: dict[str, Any]) -> None:
        with self._lock:
            self.last_number += 1
            self._unread.append(Entry(self.last_number, kind, record))
            self._unwritten[self._path].append({"number": self.last_number, "kind": kind, "record": record})
            self._unwritten[self._logs[kind]].append(record)

    def _append(self, path: StoragePath, records: list[dict[str, Any]]) -> None:
        if path == self._path:
            path.parent.make_folder()
        file = self._writers[path].append(records)
        if path == self._path and path.is_remote:
            # Reading a month of segments would hold up the controller that replaces this one.
            with contextlib.suppress(OSError):
                while self._segments and self._segments[0][0] <= self.handed_over:
                    self._segments[0][1].remove()
                    del self._segments[0]
            self._segments.append((records[-1]["number"], file))

    def _flush_if_due(self) -> bool:
        if not self._is_closed and (not self._path.is_remote or self._is_worth_a_segment()):
            self._try_to_flush()
            self._flushed_at = self._clock.monotonic()
        return not self._is_closed

    def _is_worth_a_segment(self) -> bool:
        has_event = bool(self._unwritten[self._logs[EntryKind.EVENT]])
        is_full = len(self._unwritten[self._path]) >= _STORE_FLUSH_ENTRIES
        return has_event or is_full or self._clock.monotonic() - self._flushed_at >= _STORE_FLUSH_SECONDS

    def _try_to_flush(self) -> None:
        # What could not be written is kept for the next try. Failing checkpoints tell the user of the disk.
        try:
            with contextlib.suppress(OSError):
                self.flush()
        except SupersededError:
            self.is_superseded = True


class JobLog:
    """Limits how much of its trainers' output a job stores. The agents limit how fast it comes."""

    def __init__(self, journal: Journal, stored_bytes: int, on_stored: Callable[[int], None]) -> None:
        self._journal, self._stored_bytes, self._on_stored = journal, stored_bytes, on_stored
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
        """Stores the last lines of an overflow. Call it when the trainers have ended."""
        for line in self._overflow.take(None, _FULL if self._is_full else _BEHIND):
            self._store(line)

    @property
    def _is_full(self) -> bool:
        return self._stored_bytes >= MAX_LOG_BYTES

    def _store(self, line: LogLine) -> None:
        self._journal.log(line)
        self._stored_bytes += size_bytes(line)
        self._on_stored(self._stored_bytes)
