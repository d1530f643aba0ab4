"""Updates a rank's own pieces of the weights."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from everstep.workers.contract.config import OptimizerPhase, RunConfig, decays
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.offload import allocate_state
from everstep.workers.state.pieces import MOMENTS, MOMENTUM
from everstep.workers.state.sharding import moments_of
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.optim.muon import Muon


class Optimizer(Protocol):
    def state(self) -> dict[str, Tensor]:
        """The weights and its own state, by their pieces' names."""

    def update(self, step: int, lr: float, phase: OptimizerPhase, tokens: int, grad_norm: float) -> None:
        """The gradients are those of a scaled sum over `tokens`; `grad_norm` is that of their mean."""


class AdamW:
    """It hands the matrices that are marked for it to Muon."""

    def __init__(self, engine: Engine, config: RunConfig, mesh: Mesh) -> None:
        self._engine = engine
        parts = engine.shards.trained
        self._state = {part.parameter.name: part.master for part in parts}
        moments = {
            moment: _allocate([part for part in parts if moment in moments_of(part.parameter)], mesh)
            for moment in (*MOMENTS, MOMENTUM)
        }
        for moment, by_part in moments.items():
            self._state |= {part.held.piece.of_moment(moment).name: values for part, values in by_part.items()}
        self._muon = Muon(engine.shards, moments[MOMENTUM], config, mesh)
        self._groups: dict[bool, list[tuple[Tensor, ...]]] = {True: [], False: []}
        for part, gradient in zip(parts, engine.gradients(), strict=True):
            if not part.parameter.uses_muon:
                is_decayed = decays(part.parameter, config.model.architecture, config.train.no_weight_decay)
                self._groups[is_decayed].append((part.master, gradient, *(moments[name][part] for name in MOMENTS)))

    def state(self) -> dict[str, Tensor]:
        return self._state

    def update(self, step: int, lr: float, phase: OptimizerPhase, tokens: int, grad_norm: float) -> None:
        engine = self._engine
        excess = max(1.0, (grad_norm + 1e-6) / phase.clip_grad_norm) if phase.clip_grad_norm else 1.0
        divisor = max(tokens, 1) * excess * engine.loss_scale.value
        for is_decayed, group in self._groups.items():
            is_offloaded = any(weight.device != gradient.device for weight, gradient, *_ in group)
            for some in [[entry] for entry in group] if is_offloaded else filter(None, [group]):
                self._apply(some, step, lr, divisor, phase if is_decayed else replace(phase, weight_decay=0))
        self._muon.update(lr, phase.weight_decay, divisor)
        engine.loss_scale.count_step()

    def _apply(
        self, group: list[tuple[Tensor, ...]], step: int, lr: float, divisor: float, phase: OptimizerPhase
    ) -> None:
        weights, gradients, exp_avg, exp_avg_sq = map(list, zip(*group, strict=True))
        device = weights[0].device
        adamw(
            weights,
            [gradient.to(device) for gradient in gradients],
            exp_avg,
            exp_avg_sq,
            [],
            list(torch.full((len(group),), step - 1, dtype=torch.float32, device=device)),
            fused=True,
            grad_scale=torch.full((), divisor, dtype=torch.float32, device=device),
            amsgrad=False,
            beta1=phase.betas[0],
            beta2=phase.betas[1],
            lr=lr,
            weight_decay=phase.weight_decay,
            eps=phase.eps,
            maximize=False,
        )


def _allocate(parts: list[Part], mesh: Mesh) -> dict[Part, Tensor]:
    """One state for each."""
    aligned = [part.master.numel() + -part.master.numel() % 4 for part in parts]  # as fused kernels like them
    pairs = zip(parts, allocate_state(sum(aligned), torch.float32, mesh).split(aligned), strict=True) if parts else ()
    return {part: values[: part.master.numel()].view_as(part.master) for part, values in pairs}
