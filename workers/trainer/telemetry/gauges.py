"""How much a trainer's device can do, and how much of it the trainer uses."""

import functools
import resource
import time

import torch

from everstep.workers.contract.config import Precision

# NVIDIA's figures for dense matrices in TFLOP/s: bf16, and fp32 without tensor cores. The first match counts.
_GPU_TERAFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "B200": (2250, 75),
    "A100": (312, 19.5),
}
_TRIAL_SIZE = 384
_RECENT_SECONDS = 1.0


class Gauges:
    def __init__(self, device: torch.device, precision: Precision) -> None:
        self._device = device
        on_gpu = device.type == "cuda"
        self.peak_flops = gpu_flops(torch.cuda.get_device_name(device), precision) if on_gpu else core_flops()
        self._since = time.monotonic(), time.process_time()
        self._utilisation: float | None = None

    def peak_memory_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def utilisation(self) -> float:
        """Of one core. A GPU's comes from NVML."""
        now, used = time.monotonic(), time.process_time()
        if self._utilisation is None or now - self._since[0] >= _RECENT_SECONDS:
            self._utilisation, self._since = min(1.0, (used - self._since[1]) / (now - self._since[0])), (now, used)
        return self._utilisation


def gpu_flops(name: str, precision: Precision) -> float:
    """0 for a model that is not known."""
    bf16, fp32 = next((peaks for model, peaks in _GPU_TERAFLOPS.items() if model in name), (0, 0))
    return 1e12 * (fp32 if precision is Precision.FP32 else bf16)


@functools.cache
def core_flops() -> float:
    """What one core reaches in fp32, as nobody publishes that. The warm parent measures it for all its trainers."""
    matrix = torch.ones(_TRIAL_SIZE, _TRIAL_SIZE)

    def trial_seconds() -> float:
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        return time.perf_counter() - began

    return 2 * _TRIAL_SIZE**3 / min(trial_seconds() for _ in range(10))
