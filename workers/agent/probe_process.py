"""One probe, as its examiner sees it."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import time
from multiprocessing.connection import Connection
from typing import Any

from everstep.workers.contract.probes import Failure, ProbeOrder, Stage
from everstep.workers.processes.environment import visible_devices
from everstep.workers.processes.warm_parent import WarmParent

_EXIT_SECONDS = 5  # a process that is stuck in a driver survives SIGKILL
_IMPORT_SECONDS = 15
_LAST_WORDS_BYTES = 300


class ProbeProcess:
    def __init__(self, parent: WarmParent, order: ProbeOrder, listener: socket.socket | None = None) -> None:
        self.order = order
        self._started_at = time.monotonic()
        self._printed = os.memfd_create("probe output")
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        self._connection.send(order)
        with theirs:
            descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
            self._child = parent.fork(self._printed, descriptors, visible_devices(order.assignment, order.node_devices))

    def result(self, timeout_seconds: float) -> Any:
        """What it measured, or a `Failure`."""
        all_reduce = self.order.all_reduce
        stage = Stage.CONNECTING if all_reduce else Stage.WORKING
        meeting_seconds = all_reduce.meeting_seconds if all_reduce else 0
        if all_reduce and self._connection.poll(_IMPORT_SECONDS):  # a probe that is spawned first imports PyTorch
            self._started_at = time.monotonic()
        while True:
            limit_seconds = meeting_seconds + (timeout_seconds if stage is Stage.WORKING else 0)
            if not self._connection.poll(max(0, self._started_at + limit_seconds - time.monotonic())):
                return self._stuck(stage, limit_seconds)
            try:
                message = self._connection.recv()
            except (EOFError, ConnectionError):
                return self._crashed()
            if not isinstance(message, Stage):
                return message
            stage = message

    def kill(self) -> None:
        self._child.send_signal(signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        concurrent.futures.wait([self._child.status], _EXIT_SECONDS)
        self._connection.close()
        os.close(self._printed)

    def _stuck(self, stage: Stage, seconds: float) -> Failure:
        if self.order.all_reduce and stage is Stage.CONNECTING:
            rendezvous = self.order.all_reduce.rendezvous
            return Failure(f"could not connect to {rendezvous.host}:{rendezvous.port} in {seconds:.0f} s")
        what = "did not finish" if stage is Stage.WORKING else "was not joined by all other ranks"
        return Failure(f"{what} in {seconds:.0f} s", is_victim=self.order.all_reduce is not None)

    def _crashed(self) -> Failure:
        how = "ended"
        with contextlib.suppress(TimeoutError):
            status = self._child.status.result(_EXIT_SECONDS)
            how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
        start = max(0, os.fstat(self._printed).st_size - _LAST_WORDS_BYTES)
        lines = os.pread(self._printed, _LAST_WORDS_BYTES, start).decode(errors="replace").strip().splitlines()
        return Failure(f"{how} after printing {lines[-1]!r}" if lines else how)
