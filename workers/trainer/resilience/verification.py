"""Between two updates, a rank's weights and moments must not change."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from everstep.workers.contract.errors import CorruptionError
from everstep.workers.state.snapshot import word_sum


def checksums_of(state: Sequence[Tensor]) -> Tensor:
    if state and state[0].is_cuda:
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

    def accept_change(self) -> None:
        self._checksums = checksums_of(self.state()) if self._verifies else None

    def verify(self) -> None:
        if self._verifies and (changed := (checksums_of(self.state()) != self.checksums).nonzero().flatten().tolist()):
            raise CorruptionError(f"{self.names[changed[0]]} changed between two updates")
