"""A bounded queue and a thread in front of one tracker, so that its troubles never reach the training."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from everstep.workers.contract.reports import Sample

MAX_WAITING_POINTS = 20_000
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


@dataclass(frozen=True, eq=False)
class Point:
    step: int
    time: float
    values: Mapping[str, float]
    samples: Sequence[Sample] = ()


class RefusedNamesError(Exception):
    """The tracker has taken all values but those of some names, which it never will."""


class Tracker(Protocol):
    """Its methods may block or raise. It connects in `send`, so that connecting is retried too."""

    title: str
    pause_seconds: float  # between two sends

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        """What was sent before for steps after `rewound_to` is abandoned."""

    def finish(self) -> None: ...


class Feed:
    def __init__(self, tracker: Tracker, on_problem: Callable[[str], None], after: "Feed | None" = None) -> None:
        """It sends nothing until the feed `after` has finished, since a tracker's run takes one writer at a time."""
        self.tracker, self._after = tracker, after
        self._on_problem = on_problem
        self._points: deque[Point] = deque(maxlen=MAX_WAITING_POINTS)  # each stays until it has been sent
        self._rewound_to: int | None = None
        self._told: set[str] = set()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name=f"tracker {tracker.title}", daemon=True)
        self._thread.start()

    def add(self, point: Point) -> None:
        with self._changed:
            is_full = len(self._points) == self._points.maxlen
            self._points.append(point)
            self._changed.notify()
        if is_full:
            self._tell_once("full", "is too far behind, so its oldest unsent steps are dropped. steps.jsonl has all.")

    def rewind(self, step: int) -> None:
        with self._changed:
            self._points = deque((point for point in self._points if point.step <= step), self._points.maxlen)
            self._note_rewind(step)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()

    def wait(self, timeout_seconds: float) -> None:
        self._thread.join(timeout_seconds)
        if self._thread.is_alive():
            self._tell_once("failed", "did not finish in time, and may lack the last steps.")

    def _keep_sending(self) -> None:
        if self._after:
            self._after.wait(_LONGEST_RETRY_SECONDS)
        retry_seconds, self._after = _FIRST_RETRY_SECONDS, None
        while not self._closed.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._points or self._rewound_to is not None or self._closed.is_set())
            if self._attempt(self._send):
                retry_seconds = _FIRST_RETRY_SECONDS
                self._closed.wait(self.tracker.pause_seconds)
            else:
                self._closed.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
        self._attempt(self._send)
        self._attempt(self.tracker.finish)

    def _send(self) -> None:
        with self._changed:
            points, rewound_to, self._rewound_to = list(self._points), self._rewound_to, None
        if not points and rewound_to is None:
            return
        try:
            self.tracker.send(points, rewound_to)
        except RefusedNamesError as error:
            self._tell_once("refused", f"refuses {error}. It gets all other metrics, and steps.jsonl has all.")
        except BaseException:
            if rewound_to is not None:
                self._note_rewind(rewound_to)
            raise
        sent = set(points)
        with self._changed:
            while self._points and self._points[0] in sent:
                self._points.popleft()

    def _note_rewind(self, step: int) -> None:
        with self._changed:
            self._rewound_to = step if self._rewound_to is None else min(step, self._rewound_to)

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except (Exception, SystemExit) as error:
            then = "It may lack the last steps." if self._closed.is_set() else "Training goes on, and it is retried."
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            self._tell_once("failed", f"failed: {cause}. {then}")
            return False
        return True

    def _tell_once(self, kind: str, problem: str) -> None:
        with self._changed:
            if kind in self._told:
                return
            self._told.add(kind)
        self._on_problem(f"{self.tracker.title} {problem}")
