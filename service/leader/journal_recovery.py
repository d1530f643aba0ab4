"""Reads, on a thread, what a lost controller had not handed over. A store that hangs then holds up no other job."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from everstep.service.controller.journal import journal_path, read_journal, remove_journal
from everstep.service.domain.events import Entry
from everstep.service.store.store import Job
from everstep.workers.storage.output import Output
from everstep.workers.storage.store_errors import is_outage

_RETRY_SECONDS = 2


class JournalRecovery:
    """It waits out an outage of the store, in which no new controller could start either."""

    def __init__(self, job: Job, how_lost: str, wake: Callable[[], None]) -> None:
        self.how_lost = how_lost
        self.entries: Future[list[Entry]] = Future()
        self.entries.add_done_callback(lambda _: wake())
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=[job], name="salvage", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, job: Job) -> None:
        path, entries = journal_path(Output(str(job.spec.output)), job.id, job.epoch), []
        while not self._closed.is_set():
            try:
                entries = read_journal(path, job.journal_cursor)
                break
            except Exception as error:
                if not is_outage(error):
                    break  # the job goes on without them
            self._closed.wait(_RETRY_SECONDS)
        self.entries.set_result(entries)


def discard_journal(job: Job) -> None:
    output = Output(str(job.spec.output))
    if output.root.is_remote:
        threading.Thread(target=remove_journal, args=[output, job.id, job.epoch], daemon=True).start()
    else:
        remove_journal(output, job.id, job.epoch)
