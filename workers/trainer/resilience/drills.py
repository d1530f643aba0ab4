"""The faults that a drill causes inside a trainer. They are real, and nothing is told of them."""

import time

import torch
from torch import Tensor

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.link import Drill
from everstep.workers.kernels.torch_private import uncompiled
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.agent_link import Link
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share

_SLOW_FACTOR = 4
# A slow drill ends by itself once it has lasted both.
_SLOW_PASSES = 40
_SLOW_SECONDS = 40


class DrillableEngine(Engine):
    def __init__(self, config: RunConfig, mesh: Mesh, link: Link) -> None:
        super().__init__(config, mesh)
        self._link = link
        self._step = self._slow_passes = 0
        self._slow_until = self._usual_seconds = self._delay_seconds = 0.0

    def forward_backward(self, rows: Share) -> Tensor:
        is_replay, self._step = self._step == self._mesh.progress.step, self._mesh.progress.step
        drill, began = None if is_replay else self._link.take_drill(), time.monotonic()
        while drill is Drill.HANG:
            pass
        if drill is Drill.BIT_FLIP:
            self.weights()[0].view(-1).view(torch.int32)[0] ^= 1
        if drill is Drill.SLOW:
            self._slow_passes, self._slow_until = _SLOW_PASSES, began + _SLOW_SECONDS
        is_slow = self._slow_passes > 0 or began < self._slow_until
        self._slow_passes -= is_slow
        self._delay_seconds = (_SLOW_FACTOR - 1) * self._usual_seconds * is_slow
        hook = self.timed_modules[0].register_forward_pre_hook(self._dawdle) if is_slow else None
        loss_sum = super().forward_backward(rows)
        if hook:
            hook.remove()
        else:
            self._usual_seconds = time.monotonic() - began
        if drill is Drill.NAN:
            pairs = zip(self.shards.trained, self.gradients(), strict=True)
            next((gradient for part, gradient in pairs if part.held.primary), loss_sum).view(-1)[0] = torch.nan
        return loss_sum

    @uncompiled
    def _dawdle(self, *_: object) -> None:
        if self._delay_seconds:
            time.sleep(self._delay_seconds)
            self._delay_seconds = 0
