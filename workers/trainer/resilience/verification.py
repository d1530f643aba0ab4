"""Checks a device's arithmetic against known answers, and that its state stays unchanged between two updates."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from everstep.workers.contract.errors import CorruptionError, WrongAnswerError
from everstep.workers.state.snapshot import word_sum

# Sums of this many products of -1, 0 and 1 are exact in any order, even in bf16. So no sound kernel can fail.
_SIZE = 128
_GPU_TILES = 32  # a side, which gives every multiprocessor work
_EXP_TOLERANCE = 1e-4


@functools.cache
def questions() -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    """Two matrices and their product."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, _SIZE, _SIZE))
    return left.astype(np.float32), right.astype(np.float32), (left @ right).astype(np.float32)


def check_device(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    tiles = _GPU_TILES if on_gpu else 1
    left, right, product, powers = (
        torch.from_numpy(array).to(device) for array in (*questions(), np.exp(questions()[2] / 16))
    )
    left, right = left.repeat(tiles, 1), right.repeat(1, tiles)
    product, powers = product.repeat(tiles, tiles), powers.repeat(tiles, tiles)
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    for dtype in (torch.float32, torch.bfloat16) if has_bf16 else (torch.float32,):
        _expect(torch.matmul(left.to(dtype), right.to(dtype)) == product, f"a matrix product in {dtype}")
    _expect(torch.isclose(torch.exp(product / 16), powers, rtol=_EXP_TOLERANCE, atol=0), "an exponential")


def _expect(is_right: torch.Tensor, what: str) -> None:
    if wrong := int((~is_right).sum()):
        raise WrongAnswerError(f"the known-answer test got {wrong:,} of {is_right.numel():,} values of {what} wrong")


def checksums_of(state: Sequence[Tensor]) -> Tensor:
    if state and (not state[0].is_cpu or torch.get_num_threads() > 1):  # NumPy is the faster on one core
        return checksums_on_device(state)
    return torch.from_numpy(np.array([word_sum(tensor.numpy()) for tensor in state], np.uint32).view(np.int32))


def checksums_on_device(state: Sequence[Tensor]) -> Tensor:
    """As `word_sum` gives them, without waiting for the device."""
    return torch.stack([tensor.view(torch.int32).sum(dtype=torch.int32) for tensor in state])


class StateGuard:
    def __init__(self, state: Callable[[], Sequence[Tensor]], names: Sequence[str], verifies: bool) -> None:
        self.state = state
        self.names = names
        self._verifies = verifies
        self._checksums: Tensor | None = None

    @property
    def checksums(self) -> Tensor:
        if self._checksums is None:
            self._checksums = checksums_of(self.state())
        return self._checksums

    def follow(self, verifies: bool) -> None:
        if verifies != self._verifies:
            self._verifies = verifies
            self.accept_change()

    def accept_change(self) -> None:
        self._checksums = checksums_of(self.state()) if self._verifies else None

    def verify(self) -> None:
        if self._verifies and (changed := (checksums_of(self.state()) != self.checksums).nonzero().flatten().tolist()):
            raise CorruptionError(f"{self.names[changed[0]]} changed between two updates")
