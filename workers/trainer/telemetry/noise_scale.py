"""Estimates the gradient noise scale (McCandlish et al., 2018) from the norms of first micro-batches and whole batches.

The summed gradient of n tokens has an expected squared norm of n^2 x signal + n x noise. Two sizes give both, and their
ratio is the noise scale in tokens.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from everstep.workers.parallel.fsdp import ShardedParameters
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.micro_batches import MicroBatch

_ROW_VALUES = 1024
_SMALL, _WHOLE, _TOKENS, _SQUARED_TOKENS = range(4)


class NoiseSample:
    """This rank's share of one step's sums: a row for the dense weights, and one for the experts under EP."""

    def __init__(self, shards: ShardedParameters, mesh: Mesh, loss_scale: float) -> None:
        self._mesh, self._squared_scale = mesh, loss_scale**2
        self._buckets = [bucket for bucket in shards.buckets() if bucket.is_trained]
        self.sums = torch.zeros((2, 4), dtype=torch.float64, device=mesh.device)

    def watch(self, first: MicroBatch) -> None:
        """Before the pass. A CP group shares its rows, and an expert has the tokens of its whole EP group."""
        mesh = self._mesh
        for kind, group in enumerate((mesh.cp, mesh.ep) if mesh.ep.size > 1 else (mesh.cp,)):
            tokens = group.all_reduce(self.sums.new_full((), len(first.trained_at)))
            if group.index == mesh.at.tp == mesh.at.pp == 0:
                self.sums[kind, _TOKENS], self.sums[kind, _SQUARED_TOKENS] = tokens, tokens**2
        for bucket in self._buckets:
            bucket.on_next_gradients = functools.partial(self._add_small, bucket.is_expert and mesh.ep.size > 1)

    def add_whole(self) -> None:
        """Before a weight's parts on several TP or PP ranks are summed, as they were not in the micro-batches."""
        for bucket in (bucket for bucket in self._buckets if bucket.is_first_replica):
            kind = int(bucket.is_expert and self._mesh.ep.size > 1)
            self.sums[kind, _WHOLE] += _squared_norm(bucket.gradients) / self._squared_scale

    def _add_small(self, is_of_ep_group: bool, gradients: Tensor) -> None:
        cp = self._mesh.alone if is_of_ep_group else self._mesh.cp
        gradients = cp.all_reduce(gradients.clone()) if cp.size > 1 else gradients
        if cp.index == 0:
            self.sums[int(is_of_ep_group), _SMALL] += _squared_norm(gradients) / self._squared_scale


def signal_and_noise(sums: Sequence[float], tokens: int) -> tuple[float, float] | None:
    """Unbiased estimates from the sums of all ranks. None if one micro-batch was the whole batch."""
    signal = noise = 0.0
    for small, whole, own, squared in (sums[:4], sums[4:]):
        if determinant := tokens * (squared - own * tokens):
            signal += (small * tokens - whole * own) / determinant
            noise += (whole * squared - small * tokens**2) / determinant
    return (signal, noise) if signal or noise else None


def _squared_norm(values: Tensor) -> Tensor:
    """By rows, then in fp64: the estimate is a difference of such sums, and one long sum in fp32 is too coarse."""
    values = values.view(-1)
    in_rows = len(values) // _ROW_VALUES * _ROW_VALUES
    norms = torch.linalg.vector_norm(values[:in_rows].view(-1, _ROW_VALUES), dim=-1)
    return torch.cat([norms, values[in_rows:]]).double().square().sum()
