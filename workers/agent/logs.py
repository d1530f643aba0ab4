"""Redacts and bounds what trainers print, before it leaves their node."""

import collections
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import BinaryIO

from everstep.workers.contract.reports import LogLine

_MARK = "[secret]"
_SHORTEST_LINE = 4  # of a secret with several; shorter ones, such as a brace, are everywhere
_MAX_LINE_BYTES = 4096


class Redactor:
    def __init__(self, secrets: Collection[str] = ()) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        hidden = {*secrets, *(line for line in lines if len(line) >= _SHORTEST_LINE)}
        hidden |= {repr(text)[1:-1] for text in hidden}  # as a traceback shows it
        encoded = sorted((text.encode(errors="surrogateescape") for text in hidden), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, encoded))) if encoded else None
        self._longest = max(map(len, encoded), default=0)

    def text(self, text: str) -> str:
        return self._bytes(text.encode(errors="replace")).decode(errors="replace") if self._pattern else text

    def lines(self, stream: BinaryIO) -> Iterator[str]:
        """A long line comes in parts, and is never cut within a secret."""
        held = b""
        while chunk := stream.readline(_MAX_LINE_BYTES):
            line = held + chunk
            end = len(line) if line.endswith(b"\n") else max(0, len(line) - self._longest)
            for found in self._pattern.finditer(line) if self._pattern else ():
                end = max(end, found.end()) if found.start() < end else end
            held = line[end:]
            if end:
                yield self._bytes(line[:end]).decode(errors="replace").rstrip()
        if held:
            yield self._bytes(held).decode(errors="replace").rstrip()

    def _bytes(self, content: bytes) -> bytes:
        return self._pattern.sub(_MARK.encode(), content) if self._pattern else content


BYTES_A_SECOND = 20_000  # for rank 0, and again for all other ranks together
BURST_BYTES = 500_000
_LINE_OVERHEAD_BYTES = 64  # its time and rank, as it is stored
_LAST_LINES = 20
_PAUSE_SECONDS = 2  # or a flood would have a notice for each line that passes


def size_bytes(line: LogLine) -> int:
    return len(line.text.encode(errors="replace")) + _LINE_OVERHEAD_BYTES


class Overflow:
    """Lines past a limit. The last few are kept, since they tell how a program ended."""

    def __init__(self) -> None:
        self.count = 0
        self._last: collections.deque[LogLine] = collections.deque(maxlen=_LAST_LINES)

    def add(self, line: LogLine) -> None:
        self.count += 1
        self._last.append(line)

    def take(self, rank: int | None, why: str) -> list[LogLine]:
        """A line that says how many were left out, and then the last few."""
        lines, left_out = list(self._last), self.count - len(self._last)
        self.count = 0
        self._last.clear()
        notice = f"[everstep] {left_out:,} {'line was' if left_out == 1 else 'lines were'} left out here: {why}."
        return [LogLine(lines[0].time, rank, notice), *lines] if left_out else lines


class LogLimit:
    """A token bucket for the output of one rank."""

    def __init__(
        self, rank: int, ranks: int, send: Callable[[LogLine], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        share = 1 / (ranks - 1) if rank else 1  # most programs print on rank 0 alone
        self._rank, self._send, self._clock = rank, send, clock
        self._bytes_a_second, self._burst_bytes = BYTES_A_SECOND * share, BURST_BYTES * share
        self._allowed_bytes, self._counted_at = self._burst_bytes, clock()
        self._overflow = Overflow()
        self._lock = threading.RLock()

    def add(self, line: LogLine) -> None:
        with self._lock:
            self.catch_up()
            if self._allowed_bytes > 0 and not self._overflow.count:
                self._pass(line)
            else:
                self._overflow.add(line)

    def catch_up(self, is_last: bool = False) -> None:
        """Sends what is held back once the limit allows it, or once the rank has ended."""
        with self._lock:
            now = self._clock()
            earned = (now - self._counted_at) * self._bytes_a_second
            self._allowed_bytes, self._counted_at = min(self._burst_bytes, self._allowed_bytes + earned), now
            if self._overflow.count and (is_last or self._allowed_bytes >= _PAUSE_SECONDS * self._bytes_a_second):
                why = f"rank {self._rank} printed more than its limit of {self._bytes_a_second:,.0f} bytes a second"
                for line in self._overflow.take(self._rank, why):
                    self._pass(line)

    def _pass(self, line: LogLine) -> None:
        self._allowed_bytes -= size_bytes(line)
        self._send(line)
