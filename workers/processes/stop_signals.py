"""Ctrl-C and SIGTERM: the first asks to save and stop, and the second stops at once."""

import signal
import time
from types import FrameType

# One Ctrl-C can arrive twice: from the terminal, and from a parent that passes it on.
_ECHO_SECONDS = 0.5


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._is_patient = False
        self.install()

    def be_patient(self) -> None:
        """Until this is called there is nothing to save, so even the first signal stops at once."""
        self._is_patient = True
        self.install()

    def install(self) -> None:
        """Joining Ray puts its own handler in, so call this again afterwards."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        now = time.monotonic()
        if not self._is_patient or (self.received and now - self._received_at > _ECHO_SECONDS):
            self._is_patient, self.received, self._received_at = True, number, now
            raise SystemExit(128 + number)
        if self.received is None:
            self.received, self._received_at = number, now

    def pause(self, seconds: float) -> None:
        """A signal cuts it short."""
        received, end = self.received, time.monotonic() + seconds
        while self.received == received and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.2))
