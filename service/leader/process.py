"""A service's handle on its leader process, which it replaces whenever that ends."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from everstep.service.domain.settings import Settings
from everstep.service.planner.hardware import Node
from everstep.workers.contract.errors import EverstepError

LOG_FORMAT = "%(asctime)s %(message)s"


@dataclass(frozen=True)
class LeaderSetup:
    """The first message to the process. Each later one says that the database has changed."""

    database_url: str = field(repr=False)
    settings: Settings
    ray_address: str | None
    local_nodes: tuple[Node, ...]  # for an embedded Ray, which runs only while this service leads
    ray_record: Path
    joins_as_node: bool


_log = logging.getLogger(__name__)
_RESTART_SECONDS = 2


class LeaderProcess:
    """Use it from the main thread: the process dies with the thread that started it."""

    def __init__(self, setup: LeaderSetup) -> None:
        self._setup = setup
        self._start()

    def wait_until_ready(self) -> str:
        """Gives the end of a sentence on how it stands."""
        try:
            answer = self._line.recv()
        except (EOFError, ConnectionError):
            raise EverstepError(f"The leader process ended with status {self._process.wait()} as it began.") from None
        if isinstance(answer, EverstepError):
            raise answer
        return str(answer)

    def pass_on(self, changed: threading.Event) -> None:
        def keep_waking() -> None:
            while changed.wait():
                changed.clear()
                with contextlib.suppress(OSError):
                    self._line.send_bytes(b"")

        threading.Thread(target=keep_waking, name="waker", daemon=True).start()

    def tend(self) -> None:
        if self._process.poll() is not None and time.monotonic() - self._started_at > _RESTART_SECONDS:
            with contextlib.suppress(EOFError, OSError):
                while self._line.poll():
                    if isinstance(answer := self._line.recv(), EverstepError):
                        _log.warning("%s", answer)
            _log.warning("The leader process ended with status %d, and is started again.", self._process.returncode)
            self._start()

    def stop(self) -> None:
        """It saves the jobs of an embedded Ray first, unless this wait is interrupted."""
        try:
            self._process.terminate()
            self._process.wait()
        finally:
            self._process.terminate()
            self._process.wait()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "everstep.service.leader", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must come only once, through this process
            )
        line = Connection(ours.detach())
        line.send(self._setup)
        self._line, self._started_at = line, time.monotonic()
