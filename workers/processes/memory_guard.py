"""Ends one trainer just before the kernel would end its whole container, and with it the agent and the snapshots."""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from pathlib import Path

from everstep.workers.processes.cgroups import MemoryGroup, memory_groups, read_figure

VOLUNTEER = 1000  # the `oom_score_adj` of trainers
_MARGIN_SHARE, _LEAST_MARGIN_BYTES, _MOST_MARGIN_BYTES = 0.02, 64 << 20, 4 << 30
_FASTEST_GROWTH_BYTES_A_SECOND = 20 << 30
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0
# The figures of a sample are not read at one instant. The fastest growth takes a third of the least margin meanwhile.
_SECOND_LOOK_SECONDS = 0.001


class MemoryGuard:
    def __init__(self, group: MemoryGroup) -> None:
        self._group = group
        self._kills, self._last_victim = 0, 0
        self._lock = threading.Lock()

    @property
    def kills(self) -> int:
        with self._lock:  # whoever sees the count rise also sees the signal pending
            return self._kills

    def keep_watch(self) -> None:
        while True:
            time.sleep(self.check())

    def check(self) -> float:
        """Returns the seconds until it must look again."""
        if (room_bytes := self._room_bytes()) < 0:
            time.sleep(_SECOND_LOOK_SECONDS)
            room_bytes = self._room_bytes()
        if room_bytes < 0:
            self._end_largest()
        else:
            self._last_victim = 0
        return min(_LONGEST_PAUSE_SECONDS, max(_SHORTEST_PAUSE_SECONDS, room_bytes / _FASTEST_GROWTH_BYTES_A_SECOND))

    def _room_bytes(self) -> float:
        limit, available = self._group.limit_bytes, self._group.available_bytes()
        if limit is None or available is None:
            return math.inf
        return available - min(_MOST_MARGIN_BYTES, max(_LEAST_MARGIN_BYTES, limit * _MARGIN_SHARE))

    def _end_largest(self) -> None:
        """The agent of each job on the node picks the same process, and only the one that owns it acts."""
        pids = self._group.pids()
        volunteers = [pid for pid in pids if read_figure(Path(f"/proc/{pid}/oom_score_adj")) == VOLUNTEER]
        if not volunteers or self._last_victim in pids:  # which is still giving its memory back
            return
        largest = max(volunteers, key=lambda pid: read_figure(Path(f"/proc/{pid}/status"), "RssAnon") or 0)
        self._last_victim = largest
        with contextlib.suppress(ProcessLookupError), self._lock:
            if _is_descendant(largest):
                os.kill(largest, signal.SIGKILL)
                self._kills += 1


def _is_descendant(pid: int) -> bool:
    """Without psutil, since `make gpu-check` runs agents where only PyTorch and transformers are installed."""
    while pid and pid != os.getpid():
        pid = read_figure(Path(f"/proc/{pid}/status"), "PPid") or 0
    return pid != 0


_guards: list[MemoryGuard] = []


@functools.cache
def guard_descendants() -> None:
    """It does nothing where the kernel ends one process at a time."""
    groups = memory_groups()
    for group in groups if any(group.kills_all_at_once for group in groups) else ():
        if group.limit_bytes:
            _guards.append(guard := MemoryGuard(group))
            threading.Thread(target=guard.keep_watch, name="memory guard", daemon=True).start()


def count_kills() -> int:
    return sum(guard.kills for guard in _guards)
