"""A follower takes the lead once the leader has been still for long, by the follower's own clock, or is known dead."""

import json
import os
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from everstep.service.store.database import OUTAGES
from everstep.service.store.transactions import Lead, LeadRecord

SILENCE_SECONDS = 10


class Election:
    def __init__(self, record: LeadRecord, clock: Callable[[], float], holder: str | None = None) -> None:
        self._record = record
        self._clock = clock
        self._holder = holder or name_of_process(os.getpid())
        self._seen: Lead | None = None
        self._seen_since = 0.0

    def stand(self) -> int | None:
        """The term, if this process now leads."""
        try:
            lead = self._record.read()
            if lead != self._seen:
                self._seen, self._seen_since = lead, self._clock()
            is_vacant = lead.holder in ("", self._holder) or _is_dead(lead.holder)
            if is_vacant or self._clock() - self._seen_since >= SILENCE_SECONDS:
                return lead.term + 1 if self._record.take(lead, self._holder) else None
        except OUTAGES:
            self._seen = None  # the leader could not write either
        return None


def name_of_process(pid: int) -> str:
    return json.dumps({"host": socket.gethostname(), "pids": _pid_space(), "pid": pid})


def _is_dead(holder: str) -> bool:
    process = json.loads(holder)
    try:
        return process["pids"] == _pid_space() and psutil.Process(process["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _pid_space() -> str:
    """The same only for processes that can see each other."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
