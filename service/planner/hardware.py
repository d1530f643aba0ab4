"""Nodes and their devices."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from everstep.workers.agent.gpus import Gpu

_USABLE_GPU_MEMORY = 0.85  # the rest goes to CUDA, NCCL and fragmentation
_HOST_MEMORY_FOR_SNAPSHOTS = 0.4


@dataclass(frozen=True)
class Node:
    """`devices` may be only some of the node's `device_count`: those that a job has, or could have."""

    id: str
    address: str
    devices: tuple[str, ...]
    device_count: int
    host_memory_bytes: int
    gpu_memory_bytes: int | None = None
    has_bf16: bool = False

    def with_devices(self, devices: Iterable[str]) -> "Node":
        return dataclasses.replace(self, devices=tuple(devices))

    @property
    def resource(self) -> str:
        """What Ray calls its devices."""
        return "GPU" if self.gpu_memory_bytes else "CPU"

    @property
    def trainer_memory_bytes(self) -> int:
        """For each of `devices`. CPU devices share the host's memory with each other and with the snapshots."""
        if self.gpu_memory_bytes:
            return int(self.gpu_memory_bytes * _USABLE_GPU_MEMORY)
        return int(self.host_memory_bytes * (1 - _HOST_MEMORY_FOR_SNAPSHOTS) / len(self.devices))

    @property
    def snapshot_memory_bytes(self) -> int:
        return int(self.host_memory_bytes * _HOST_MEMORY_FOR_SNAPSHOTS * len(self.devices) / self.device_count)


def cpu_node(node_id: str, address: str, device_count: int, host_memory_bytes: int) -> Node:
    devices = tuple(f"cpu:{index}" for index in range(device_count))
    return Node(node_id, address, devices, device_count, host_memory_bytes)


def gpu_node(node_id: str, address: str, gpus: Sequence[Gpu], host_memory_bytes: int) -> Node:
    devices, memory_bytes = tuple(gpu.uuid for gpu in gpus), min(gpu.memory_bytes for gpu in gpus)
    return Node(
        node_id, address, devices, len(gpus), host_memory_bytes, memory_bytes, all(gpu.has_bf16 for gpu in gpus)
    )
