"""The host runs ahead of a GPU. Events in the device's own queue tell where it is, and how long it computes."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from everstep.workers.kernels.torch_private import uncompiled
from everstep.workers.processes.progress import Position, Progress

_FOLLOW_SECONDS = 0.05


class Event(Protocol):
    def query(self) -> bool: ...

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


Mark = Callable[[], Event]  # puts a new event into the current stream


def mark_cuda_stream(timed: bool = False) -> Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()
    return event


class DeviceFollower:
    """Holds each move of the host back until the device has made it too.

    So a rank whose kernel hangs is shown as computing, and the ranks whose collectives cannot complete as waiting.
    """

    def __init__(self, progress: Progress, mark: Mark) -> None:
        self._progress = progress
        self._ahead: collections.deque[tuple[Event, Position]] = collections.deque()
        progress.on_move = lambda position: self._ahead.append((mark(), position))

    def start(self, device: torch.device | None = None) -> None:
        threading.Thread(target=self._follow, args=[device], name="device follower", daemon=True).start()

    def catch_up(self) -> None:
        while self._ahead and self._ahead[0][0].query():
            self._progress.show(self._ahead.popleft()[1])

    def _follow(self, device: torch.device | None) -> None:
        if device:
            torch.cuda.set_device(device)  # a new thread has the node's first GPU
        with contextlib.suppress(RuntimeError):  # a device error, which the trainer meets too, and reports
            while True:
                self.catch_up()
                time.sleep(_FOLLOW_SECONDS)


class DeviceClock:
    """Times some modules' forward passes, in which no stream waits for another rank, and scales that to all compute."""

    def __init__(self, modules: Iterable[nn.Module], timed_share: float, mark: Mark) -> None:
        self._scale = 3 / timed_share  # a backward pass costs two forward
        self._events: list[Event] = []

        @uncompiled
        def note(*_: object) -> None:
            self._events.append(mark())

        for module in modules:
            module.register_forward_pre_hook(note)
            module.register_forward_hook(note, prepend=True)  # before TP's collective

    def take_seconds(self) -> float:
        """Since the last call. The device must have caught up with the last pass."""
        events, self._events = self._events, []
        spans = zip(events[::2], events[1::2], strict=True)
        return self._scale * sum(start.elapsed_time(end) for start, end in spans) / 1000
