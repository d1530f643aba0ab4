"""The load-balancing loss, and the routers' z-loss and selection biases, in forms that no layout changes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import Architecture, Experts, Role
from everstep.workers.contract.layout import even_share
from everstep.workers.data.batches import UNTRAINED
from everstep.workers.kernels.torch_private import router_recorders, uncompiled
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.expert import GroupedExperts
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.pieces import Piece
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.objective import LossAccumulator

_BIAS_STEP = 1e-3  # DeepSeek-V3's


class LoadBalancing:
    """For a row and a layer, the loss is: experts x the sum, over them, of (choices a token) x (mean probability).

    Layers are averaged, and a row weighs as much as its trained tokens. What follows its last one is padding.
    """

    def __init__(self, shape: Architecture, experts: Experts, mesh: Mesh, losses: LossAccumulator) -> None:
        self._shape, self._experts, self._mesh, self._losses = shape, experts, mesh, losses
        # The summed loss, then each layer's tokens for each expert. Over all ranks, each is counted once.
        self.sums = torch.zeros(1 + shape.layers * experts.count, dtype=torch.float64, device=mesh.device)
        self.squared_log_sum_exp = self.sums.new_zeros(())  # of trained tokens' logits, averaged over layers
        self._is_real = self._is_trained = self._row_weights = torch.empty(0)
        self._counts = False

    def watch(self, model: nn.Module, layers: Iterable[int]) -> None:
        recorders = router_recorders(model) if self._experts.balance_weight is not None else []
        for layer in layers:
            for path, module in model.get_submodule(self._shape.blocks[layer]).named_modules():
                if isinstance(module.forward, GroupedExperts):
                    module.forward.on_routing = functools.partial(self._count, layer)
                if (index := logits_index(recorders, path, module)) is not None:
                    # Uncompiled, or the logits' gradient would not pass their hook.
                    module.forward = uncompiled(functools.partial(self._route, layer, module.forward, index))

    def begin_step(self) -> None:
        self.sums.zero_()
        self.squared_log_sum_exp.zero_()

    def turn_to(self, rows: MicroBatch | None) -> None:
        """None for a pass that is only recomputed."""
        self._counts = rows is not None and self._losses.is_training
        if rows and self._counts:
            is_trained, tp = rows.whole.labels != UNTRAINED, self._mesh.tp
            is_real = rows.whole.is_real
            own = rows.columns[even_share(len(rows.columns), tp.size, tp.index)]
            self._is_real = rows.on_device(is_real[:, own])
            self._is_trained = rows.on_device(is_trained[:, own]) if self._losses.router_z_loss else self._is_trained
            weights = is_trained.sum(axis=1) * self._experts.count / np.maximum(1, is_real.sum(axis=1)) ** 2
            self._row_weights = rows.on_device((weights / len(self._experts.layers)).astype(np.float32))[:, None]

    def move_biases(self, parts: Iterable[Part], sums: Sequence[float]) -> None:
        """From `sums` over all ranks: an expert with less than the mean load becomes likelier, and the others less."""
        for part in (part for part in parts if part.parameter.role is Role.SELECTION_BIAS):
            found, count = part.parameter, self._experts.count
            loads = np.array(sums[1 + (found.layer or 0) * count :][:count]).reshape(found.shape)
            change = np.sign(loads.mean() - loads)[part.held.piece.within(Piece.whole(found.name, found.shape))]
            part.master += torch.from_numpy(change * _BIAS_STEP).to(part.master)

    def read(self, sums: list[float], tokens: int) -> tuple[float | None, float]:
        """From `sums` over all ranks: the loss, and the load of the busiest expert of any layer."""
        counts = np.reshape(sums[1:], (-1, self._experts.count))
        load = float((counts.max(axis=1) / np.maximum(counts.mean(axis=1), 1e-9)).max())
        return None if self._experts.balance_weight is None else sums[0] / max(tokens, 1), load

    def _count(self, layer: int, chosen: Tensor) -> None:
        if self._counts:
            self.sums[1:].view(-1, self._experts.count)[layer] += self._choices(chosen).sum(dim=0)

    def _choices(self, chosen: Tensor) -> Tensor:
        """Of each row, for each expert."""
        by_token = torch.zeros((len(chosen), self._experts.count), device=chosen.device).scatter_(-1, chosen.long(), 1)
        return (by_token.view(*self._is_real.shape, -1) * self._is_real[..., None]).sum(dim=1)

    def _route(self, layer: int, forward: Any, index: int, *arguments: Any, **named: Any) -> Any:
        outputs = forward(*arguments, **named)
        if not self._counts:
            return outputs
        logits = outputs[index] if isinstance(outputs, tuple) else outputs
        scores = logits.detach().float().view(-1, self._experts.count)
        probabilities = scores.softmax(dim=-1)
        chosen = probabilities.topk(self._experts.per_token).indices
        if not self._shape.support.groups_experts:
            self._count(layer, chosen)
        counts = self._mesh.cp.all_reduce(self._mesh.tp.all_reduce(self._choices(chosen)))
        # The loss is linear in the probabilities.
        terms = ((counts * self._row_weights)[:, None] * self._is_real[..., None]).view_as(
            probabilities
        ) * probabilities
        self.sums[0] += terms.sum()
        added, scale = [], self._losses.scale or 0
        if weight := (self._experts.balance_weight or 0) * scale:
            added.append((terms - probabilities * terms.sum(dim=-1, keepdim=True)) * weight)
        if z_loss := self._losses.router_z_loss:
            log_sum_exp, layers = scores.logsumexp(dim=-1) * self._is_trained.view(-1), len(self._experts.layers)
            self.squared_log_sum_exp += log_sum_exp.double().square().sum() / layers
            added.append(probabilities * log_sum_exp[:, None] * (2 * z_loss * scale / layers))
        if logits.requires_grad and added:
            total = functools.reduce(torch.add, added).view_as(logits)
            logits.register_hook(lambda gradient: (gradient + total).to(gradient.dtype))
        return outputs


def logits_index(recorders: Iterable[Any], path: str, module: nn.Module) -> int | None:
    """Where among its outputs the logits are, if transformers takes the module for a router."""
    for recorder in recorders:
        kind, name = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
        if isinstance(kind, type) and isinstance(module, kind) and f".{name.strip('.')}" in f".{path}":
            return getattr(recorder, "index", 1)
    return None
