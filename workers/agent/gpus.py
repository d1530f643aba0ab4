"""A node's GPUs, through NVML. Unlike CUDA, it leaves the process free to fork."""

import os
from dataclasses import dataclass

import pynvml

_FIRST_GENERATION_WITH_BF16 = 8


@dataclass(frozen=True)
class Gpu:
    uuid: str
    memory_bytes: int
    has_bf16: bool


def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES allows, in the order of the PCI bus. Empty on a machine with no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        gpus = [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return gpus
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    return [gpu for index, gpu in enumerate(gpus) if str(index) in names or gpu.uuid.startswith(tuple(names))]


def _describe(handle: object) -> Gpu:
    generation, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), memory_bytes, generation >= _FIRST_GENERATION_WITH_BF16)
