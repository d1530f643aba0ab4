"""One trainer, as its agent sees it."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from everstep.workers.agent.fork import Fork
from everstep.workers.agent.logs import LogLimit, Redactor
from everstep.workers.agent.outbox import Outbox
from everstep.workers.contract.launch import Launch, RankAssignment
from everstep.workers.contract.link import (
    Drill,
    InMemory,
    ProfileOrder,
    RunChange,
    Signal,
    SlotFilled,
    SlotGrant,
    SlotRequest,
    TrainerSetup,
)
from everstep.workers.contract.reports import ErrorKind, LogLine, RankProgress, TrainerError, TrainerExit
from everstep.workers.processes import linux, progress

SlotTraffic = Callable[["TrainerProcess", SlotRequest | SlotFilled | None], None]  # None: the trainer has gone

_SKIPPED_LOOKUP = "The hostname of the client socket cannot be retrieved"  # trainers skip it on purpose


class TrainerProcess:
    def __init__(
        self, fork: Fork, launch: Launch, assignment: RankAssignment, outbox: Outbox, redactor: Redactor
    ) -> None:
        self._node_devices = fork.node_devices
        self.launch = launch
        self.assignment = assignment
        self._outbox = outbox
        self._redactor = redactor
        self._log = LogLimit(assignment.rank, launch.layout.devices, outbox.put)
        self._progress, self._stacks = fork.progress, fork.stacks
        progress.Progress(self._progress.memory)  # the time until the trainer takes over counts as starting
        self._sending = threading.Lock()
        self.node_problem: str | None = None
        self._dismissed = False
        self._oom_kills = linux.count_oom_kills()  # when it was last seen to live
        self._connection, self._printed, self.child = fork.connection, fork.printed, fork.child
        # To the trainer, a stop within a collective looks like a wait for others, who in truth wait for it.
        memory = self._progress.memory
        self.child.is_stop_counted = lambda: assignment.on_gpu or not progress.read_progress(memory).is_busy

    def begin(self, in_memory: InMemory, on_slot: SlotTraffic) -> None:
        self._listener = threading.Thread(target=self._listen, args=[on_slot], name="trainer link", daemon=True)
        self._relay = threading.Thread(target=self._relay_output, name="trainer output", daemon=True)
        self._relay.start()
        self._listener.start()
        paths = self._progress.path, self._stacks.path
        self.send(TrainerSetup(self.launch, self.assignment, self._node_devices, *paths, in_memory))

    def send(self, message: TrainerSetup | Drill | ProfileOrder | RunChange | Signal | SlotGrant) -> None:
        with self._sending, contextlib.suppress(OSError):  # its exit is reported by the listener
            self._connection.send(message)

    def tell(self, message: Signal | ProfileOrder) -> None:
        self.send(message)

    def give_notice(self) -> None:
        """The trainer keeps it pending, which its progress then shows."""
        self.child.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._dismissed = True
        self.child.send_signal(signal.SIGKILL)

    def drill(self, kind: Drill) -> None:
        if number := {Drill.KILL: signal.SIGKILL, Drill.FREEZE: signal.SIGSTOP}.get(kind):
            self.child.send_signal(number)
        else:
            self.send(kind)

    def wait(self, timeout_seconds: float) -> bool:
        """True once the process is gone and all that it said has been heard."""
        self._listener.join(max(0, timeout_seconds))
        return not self._listener.is_alive()

    def progress(self, gpu_load: tuple[float | None, float | None] | None = None) -> RankProgress:
        self._log.catch_up()  # a rank that has fallen silent after a flood has no next line to do it
        reading, oom_kills = progress.read_progress(self._progress.memory), linux.count_oom_kills()
        state = linux.state_of_process(self.child.pid)
        if state and not state.has_pending(signal.SIGKILL):
            self._oom_kills = oom_kills
        compute_seconds = reading.pace.compute_seconds + self.child.stopped_seconds
        usage = progress.read_usage(self._progress.memory)
        if gpu_load or self.assignment.on_gpu:
            utilisation, celsius = gpu_load or (None, None)
            usage = dataclasses.replace(usage, utilisation=utilisation, temperature_celsius=celsius)
        return RankProgress(
            generation=self.launch.generation,
            rank=self.assignment.rank,
            step=reading.step,
            phase=reading.phase,
            waiting_for=reading.waiting_for,
            idle_seconds=time.monotonic() - reading.changed_at,
            stopped=bool(state and state.is_stopped),
            told_to_end=bool(state and state.has_pending(signal.SIGTERM)),
            pace=dataclasses.replace(reading.pace, compute_seconds=compute_seconds),
            usage=usage,
            collectives=reading.collectives,
        )

    def request_stack(self) -> None:
        self.child.send_signal(signal.SIGUSR1)
        self.child.send_signal(signal.SIGCONT)  # a stopped process cannot answer

    def stack(self) -> str:
        return self._redactor.text(Path(self._stacks.path).read_bytes().lstrip(b"\0").decode(errors="replace"))

    def _listen(self, on_slot: SlotTraffic) -> None:
        while (message := self._receive()) is not None:
            if isinstance(message, SlotRequest | SlotFilled):
                on_slot(self, message)
            else:
                self._hear(message)
        on_slot(self, None)
        with self._sending:
            self._connection.close()
        status = self.child.status.result()
        self._finish_log()
        if not self._dismissed:
            self._report_exit(status)

    def _finish_log(self) -> None:
        self._log.catch_up(is_last=True)

    def _hear(self, message: Any) -> None:
        if isinstance(message, TrainerError):
            summary, traceback = map(self._redactor.text, (message.summary, message.traceback))
            message = dataclasses.replace(message, summary=summary, traceback=traceback)
        if isinstance(message, LogLine):
            self._log.add(message)
        elif isinstance(message, TrainerError) and message.kind is ErrorKind.UNFIT_NODE:
            self.node_problem = message.summary
            self._outbox.wake()
        else:
            self._outbox.put(message)

    def _report_exit(self, status: int) -> None:
        out_of_memory = status == -signal.SIGKILL and linux.count_oom_kills() > self._oom_kills
        self._outbox.put(TrainerExit(self.launch.generation, self.assignment.rank, time.time(), status, out_of_memory))

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def _relay_output(self) -> None:
        with self._printed:
            for line in self._redactor.lines(self._printed):
                if _SKIPPED_LOOKUP not in line:
                    self._hear(LogLine(time.time(), self.assignment.rank, line))
