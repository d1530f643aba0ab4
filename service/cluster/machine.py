"""How this machine is divided into the nodes of an embedded cluster."""

import errno
import os
import random
import socket

import psutil

from everstep.service.planner.hardware import Node, cpu_node, gpu_node
from everstep.workers.agent.gpus import visible_gpus
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.cgroups import memory_groups

LOOPBACK = "127.0.0.1"
_USABLE_MEMORY = 0.9
_QUIET_PORTS = 20000, 30000


def divide_machine(nodes: int | None, devices_per_node: int | None) -> list[Node]:
    """By default one node with every GPU or, if there is none, every core."""
    count, gpus = nodes or 1, visible_gpus()
    memory_bytes = int(_memory_bytes() * _USABLE_MEMORY / count)
    if not gpus:
        devices = devices_per_node or max(1, len(os.sched_getaffinity(0)) // count)
        return [cpu_node(f"local-{index}", LOOPBACK, devices, memory_bytes) for index in range(count)]
    devices = devices_per_node or max(1, len(gpus) // count)
    if count * devices > len(gpus):
        raise InputError(
            f"--nodes {count} with {devices} GPU each needs {count * devices}, and this machine has {len(gpus)}. "
            "Ask for fewer, or set CUDA_VISIBLE_DEVICES to an empty value to train on CPUs."
        )
    shares = (gpus[index * devices : (index + 1) * devices] for index in range(count))
    return [gpu_node(f"local-{index}", LOOPBACK, share, memory_bytes) for index, share in enumerate(shares)]


def unused_port(host: str = LOOPBACK) -> int:
    """For another process to bind. It is below those that Linux hands out by itself, which might take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(*_QUIET_PORTS)
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port


def _memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *filter(None, (group.limit_bytes for group in memory_groups()))])
