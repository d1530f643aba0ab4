"""Process controls that Python's standard library lacks."""

import contextlib
import ctypes
import re
import resource
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from everstep.workers.processes import memory_guard
from everstep.workers.processes.cgroups import memory_groups, read_figure

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_MOST_OPEN_FILES = 1 << 20


@dataclass(frozen=True)
class ProcessState:
    is_stopped: bool  # by a signal or a debugger
    pending_signals: int  # a bit for each

    def has_pending(self, number: int) -> bool:
        return bool(self.pending_signals >> (number - 1) & 1)


def state_of_process(pid: int) -> ProcessState | None:
    """None once it has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r"^State:\s+([^ZX\s]).*^ShdPnd:\s+(\w+)", status, re.MULTILINE | re.DOTALL)
    return ProcessState(found[1] in "Tt", int(found[2], 16)) if found else None


def count_oom_kills(root: Path = Path("/")) -> int:
    """In this process's control group or, if it has none of its own, on the machine."""
    groups = memory_groups(root)
    own = groups[:-1] if groups and groups[0].is_version_1 else groups  # the top would take a walk of the whole tree
    counted = next((count for group in own if (count := group.oom_kills()) is not None), None)
    by_kernel = read_figure(root / "proc/vmstat", "oom_kill") if counted is None else counted
    return (by_kernel or 0) + memory_guard.count_kills()


def available_memory_bytes(root: Path = Path("/")) -> int:
    """What processes could still take, on the machine and within every limit above them. File caches count as free."""
    in_groups = (group.available_bytes() for group in memory_groups(root))
    on_machine = (read_figure(root / "proc/meminfo", "MemAvailable") or 0) << 10
    return min([on_machine, *(available for available in in_groups if available is not None)])


def raise_open_files_limit() -> None:
    """Rank 0 holds a connection from every rank, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> None:
    """Descendants whose parent ends become children of this process, so none can be lost from sight."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def volunteer_for_oom_kill() -> None:
    """Short of memory, the kernel should take a trainer and not the agent that holds the snapshots."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(memory_guard.VOLUNTEER))


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Lookups on this thread fail at once, unless /etc/hosts has the answer."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "__res_init"):  # not glibc
        yield
        return
    libc.__res_init()
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    resolver = libc.__res_state()  # as in <resolv.h>, it begins with the timeout and the number of attempts
    attempts, resolver[1] = resolver[1], 0
    try:
        yield
    finally:
        resolver[1] = attempts


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")
