"""A process of the warm parent's, with the lines that its agent keeps to it."""

import contextlib
import fcntl
import mmap
import os
import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from everstep.workers.contract.launch import RankAssignment
from everstep.workers.processes import memory_guard, progress
from everstep.workers.processes.environment import visible_devices
from everstep.workers.processes.warm_parent import WarmParent
from everstep.workers.state.slots import SharedMemory

_PIPE_BYTES = 1 << 20  # a standby's output waits there until it takes over


class Fork:
    def __init__(
        self, parent: WarmParent, device: str, node_devices: tuple[str, ...], listener: socket.socket | None = None
    ) -> None:
        memory_guard.guard_descendants()
        self.node_devices = node_devices
        self.progress = SharedMemory("progress", progress.SIZE_BYTES)
        self.stacks = SharedMemory("stacks", mmap.PAGESIZE)
        ours, theirs = socket.socketpair()
        printed, printing = os.pipe()
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(printed, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.connection, self.printed = Connection(ours.detach()), open(printed, "rb")  # noqa: SIM115
        with theirs, open(printing, "wb"):
            descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
            self.child = parent.fork(printing, descriptors, visible_devices(RankAssignment(0, device), node_devices))

    def pass_on(self, listener: socket.socket) -> None:
        """For a process that was forked without it."""
        with contextlib.suppress(OSError):  # its end is noticed otherwise
            send_handle(self.connection, listener.fileno(), self.child.pid)
