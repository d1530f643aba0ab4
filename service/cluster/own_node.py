"""A Ray node with no resources, for a service on a machine that has none: Ray joins a process only through a node."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from everstep.workers.contract.errors import InputError
from everstep.workers.processes.environment import without_credentials

OWN_NODE_LABEL = "everstep.io/service"

_log = logging.getLogger(__name__)
_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray takes
_STARTED = b"Ray runtime started"


def split_address(address: str | None) -> tuple[str, int]:
    host, _, port = (address or "").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536) or "/" in host:
        raise InputError(f"--ray-address is {address or 'missing'}. Give the head's host and port, such as head:6379.")
    return host.strip("[]"), int(port)


@contextlib.contextmanager
def own_node(address: str, on_loss: Callable[[], object]) -> Iterator[None]:
    """Waits for the head. The node ends with this process. `on_loss` is called on another thread if it ends first."""
    _wait_for_head(address)
    ray_start = [sys.executable, "-P", "-u", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    ray_start += [f"--address={address}", "--num-cpus=0", "--num-gpus=0", f"--labels={OWN_NODE_LABEL}=true"]
    ray_start += [f"--object-store-memory={_OBJECT_STORE_BYTES}", "--include-log-monitor=false"]
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", "everstep.service.cluster.keeper", "--tied", "--", *ray_start],
        env=without_credentials(os.environ),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert keeper.stdout
    printed, said, closing = keeper.stdout, b"", threading.Event()

    def watch() -> None:
        while printed.read(4096):
            pass
        if not closing.is_set():
            on_loss()

    try:
        while _STARTED not in said and (line := printed.readline()):
            said += line
        if _STARTED not in said:
            raise InputError(f"no Ray node can join {address}. Ray said:\n{said.decode(errors='replace')[-2000:]}")
        threading.Thread(target=watch, name="node watch", daemon=True).start()
        yield
    finally:
        closing.set()
        keeper.terminate()
        keeper.wait()


def _wait_for_head(address: str) -> None:
    has_warned = False
    while True:
        try:
            socket.create_connection(split_address(address), timeout=3).close()
            return
        except OSError as error:
            if not has_warned:
                _log.warning("Waiting for Ray's head at %s: %s.", address, error.strerror or error)
            has_warned = True
            time.sleep(1)
