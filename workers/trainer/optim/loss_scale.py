"""fp16's loss scale. A step that overflows is made again with half of it, so no batch is ever skipped."""

import math

import torch

from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.data.timetable import completed
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.offload import allocate_state
from everstep.workers.state.sharding import LOSS_SCALE

_FIRST_EXPONENT = 16  # for a mean over tokens
_MOST_CHANGES = 24  # either way; a step that overflows even then is not finite for another reason
_CALM_STEPS = 1000


class LossScale:
    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self.is_used = config.train.precision is Precision.FP16
        # The gradients are those of a sum.
        self._first = _FIRST_EXPONENT - round(math.log2(completed(config).sizes[0].rows * config.data.seq_len))
        # The doublings so far, and the steps since the last.
        self.state = allocate_state(LOSS_SCALE.size, torch.float32, mesh).zero_()

    @property
    def value(self) -> float:
        return 2.0 ** (self._first + int(self.state[0])) if self.is_used else 1.0

    def lower(self) -> bool:
        """False if that would not help."""
        if can_help := self.is_used and int(self.state[0]) > -_MOST_CHANGES:
            self._change(-1)
        return can_help

    def count_step(self) -> None:
        if self.is_used:
            self.state[1] += 1
            if self.state[1] >= _CALM_STEPS and self.state[0] < _MOST_CHANGES:
                self._change(1)

    def _change(self, doublings: int) -> None:
        self.state[0] += doublings
        self.state[1] = 0
