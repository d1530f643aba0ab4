"""Process controls that Python's standard library lacks."""

import contextlib
import ctypes
import signal
from collections.abc import Iterator
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> None:
    """Descendants whose parent ends become children of this process, so none can be lost from sight."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def volunteer_for_oom_kill() -> None:
    """Short of memory, the kernel should take a trainer and not the agent that holds the snapshots."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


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
