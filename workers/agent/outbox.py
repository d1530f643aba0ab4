"""An agent's messages, kept until the controller has acknowledged them."""

import threading
import time

from everstep.workers.contract.reports import LogLine, Message, StepRecord

# A controller that replaces a dead one is told these again: its predecessor may not have written them down.
_REMEMBERED = 20_000  # more than a burst of log lines, which must not push the steps out
_SUMMARY_SECONDS = 1.0
_ROUTINE_SECONDS = 0.1


class Outbox:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._dropped = 0
        self._urgent = False
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        with self._changed:
            self._messages.append(message)
            self._urgent |= not isinstance(message, StepRecord | LogLine)
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._urgent = True
            self._changed.notify_all()

    def take(self, cursor: int) -> tuple[int, tuple[Message, ...]]:
        """The messages after `cursor`: urgent ones at once, steps and logs in bundles, and otherwise none."""
        began = time.monotonic()
        with self._changed:
            forgettable = max(0, cursor - self._dropped - _REMEMBERED)
            del self._messages[:forgettable]
            self._dropped += forgettable
            first = max(0, cursor - self._dropped)
            self._changed.wait_for(lambda: self._urgent or len(self._messages) > first, _SUMMARY_SECONDS)
            self._changed.wait_for(lambda: self._urgent, began + _ROUTINE_SECONDS - time.monotonic())
            self._urgent = False
            return self.peek(cursor)

    def peek(self, cursor: int) -> tuple[int, tuple[Message, ...]]:
        with self._changed:
            return self._dropped + len(self._messages), tuple(self._messages[max(0, cursor - self._dropped) :])
