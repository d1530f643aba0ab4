"""Marks a folder in a store as in use, by an object that is written again and again. After a crash it runs out.

Ages are measured by the store's clock alone, so the clocks of the holders need not agree.
"""

import contextlib
import random
import threading
import time
import uuid

from everstep.workers.storage.remote_path import RemotePath

_REFRESH_SECONDS = 5.0
_LEASE_SECONDS = 20.0


class Lease:
    def __init__(self, own: RemotePath) -> None:
        """`own` has just been written."""
        self._own = own
        self._released = threading.Event()
        self._refresher = threading.Thread(target=self._keep_fresh, name="lease", daemon=True)
        self._refresher.start()

    def close(self) -> None:
        self._released.set()
        self._refresher.join(_REFRESH_SECONDS)  # if the store is absent, the lease runs out

    def _keep_fresh(self) -> None:
        while not self._released.wait(_REFRESH_SECONDS):
            with contextlib.suppress(OSError):
                self._own.overwrite(b"lease")
        with contextlib.suppress(OSError):
            self._own.remove()


def take_shared(folder: RemotePath) -> Lease:
    return Lease(_announce(folder))


def take_alone(folder: RemotePath) -> Lease | None:
    """None once another lease is seen to be refreshed. One that is not is waited out."""
    deadline = time.monotonic() + 2 * _LEASE_SECONDS
    first_seen: dict[str, float] = {}
    while True:
        own = _announce(folder)  # before looking, so that of two rivals at least one sees the other
        others = _live_others(own)
        if not others:
            return Lease(own)
        own.remove()
        is_refreshed = any(first_seen.setdefault(name, written) != written for name, written in others.items())
        if is_refreshed or time.monotonic() >= deadline:
            return None
        time.sleep(random.uniform(0.02, 0.2) * _REFRESH_SECONDS)  # rivals must not keep meeting


def seems_held(folder: RemotePath) -> bool:
    """It writes nothing, and so must judge by this machine's clock."""
    for name in folder.names():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - (folder / name).modified() <= 2 * _LEASE_SECONDS:
                return True
    return False


def _announce(folder: RemotePath) -> RemotePath:
    own = folder / uuid.uuid4().hex
    own.overwrite(b"lease")
    return own


def _live_others(own: RemotePath) -> dict[str, float]:
    """When each was written. Those that have run out are removed."""
    live, now = {}, own.modified()
    for name in set(own.parent.names()) - {own.name}:
        with contextlib.suppress(FileNotFoundError):
            written = (own.parent / name).modified()
            if now - written <= _LEASE_SECONDS:
                live[name] = written
            else:
                (own.parent / name).remove()
    return live
