"""Calls a function in a subprocess, so that the caller never imports transformers, `datasets` or torch.

Importing those takes seconds, so a subprocess waits a while for the next call.
"""

import atexit
import collections
import contextlib
import os
import pkgutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any

from everstep.workers.contract.errors import EverstepError
from everstep.workers.processes.environment import without_credentials

_IDLE_SECONDS = 60
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_TOKEN": ""}


class CallError(Exception):
    """The subprocess ended, ran out of time, or raised an error that is not Everstep's own."""


class _Subprocess:
    def __init__(self, with_torch: bool, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *["--with-torch"] * with_torch],
                env=without_credentials(os.environ) | _SETTINGS | dict(environment),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the caller to answer
            )
        self.expiry: threading.Timer | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()


_idle = collections.defaultdict[bool, list[_Subprocess]](list)
_lock = threading.Lock()


def call(
    function: str,
    *arguments: object,
    timeout_seconds: float,
    with_torch: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """`function` is `module:name`. Without an `environment`, the subprocess cannot reach the hub, and is used again."""
    process = _take(with_torch) if environment is None else _Subprocess(with_torch, environment)
    try:
        process.connection.send((function, arguments))
        if not process.connection.poll(timeout_seconds):
            raise CallError(f"it did not end in {timeout_seconds:g} s")
        result, error = process.connection.recv()
    except BaseException as failure:
        process.close()
        if isinstance(failure, EOFError | OSError):
            raise CallError("its process ended") from None
        raise
    if environment is None:
        _put_back(with_torch, process)
    else:
        process.close()
    if error:
        raise error
    return result


def warm_up(module: str) -> None:
    """Has a subprocess import it, unless one is idle. It returns at once."""
    if not _idle[False]:
        process = _Subprocess(False, _OFFLINE)
        process.connection.send((module, None))
        _put_back(False, process)


def _take(with_torch: bool) -> _Subprocess:
    with _lock:
        while _idle[with_torch]:
            process = _idle[with_torch].pop()
            assert process.expiry
            process.expiry.cancel()
            if process.is_alive:
                return process
            process.close()
    return _Subprocess(with_torch, _OFFLINE)


def _put_back(with_torch: bool, process: _Subprocess) -> None:
    def expire() -> None:
        with _lock, contextlib.suppress(ValueError):  # it has just been taken
            _idle[with_torch].remove(process)
            process.close()

    with _lock:
        process.expiry = threading.Timer(_IDLE_SECONDS, expire)
        process.expiry.daemon = True
        process.expiry.start()
        _idle[with_torch].append(process)


@atexit.register
def close_idle() -> None:
    with _lock:
        for processes in _idle.values():
            while processes:
                processes.pop().close()


os.register_at_fork(after_in_child=_idle.clear)


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        if arguments is None:
            with contextlib.suppress(Exception):  # the call that needs it will say why
                pkgutil.resolve_name(function)
            continue
        try:
            connection.send((pkgutil.resolve_name(function)(*arguments), None))
        except EverstepError as error:
            connection.send((None, error))
        except Exception as error:  # those libraries raise anything for input that they cannot read
            failure = CallError(" ".join(str(error).split())[:500].rstrip(".") or type(error).__name__)
            failure.add_note(traceback.format_exc())
            connection.send((None, failure))


def main() -> None:
    if "--with-torch" not in sys.argv:
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a fifth of the time
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))


if __name__ == "__main__":
    pkgutil.resolve_name("everstep.workers.processes.calls:main")()  # so that its errors unpickle in the caller
