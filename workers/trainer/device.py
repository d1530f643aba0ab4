"""Sets a trainer's process up for its device."""

import os
from collections.abc import Sequence

import torch

from everstep.workers.contract.launch import Seat


def claim_device(seat: Seat, node_devices: Sequence[str]) -> torch.device:
    """The agent has made `node_devices` the visible ones."""
    if not seat.on_gpu:
        torch.set_num_threads(1)  # a CPU device is one core
        return torch.device("cpu")
    device = torch.device("cuda", node_devices.index(seat.device))
    torch.cuda.set_device(device)
    return device


def choose_kernels(deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
