"""Muon, as torch.optim.Muon computes it with adjust_lr_fn="match_rms_adamw", on sharded matrices.

Each rank keeps the momentum of its own pieces. The ranks that share a stage then take one matrix each, in rounds: its
pieces travel to that rank, which orthogonalises it whole and sends them back. So no two ranks do the same work, and
replicas get the same bits.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from everstep.workers.contract.architecture import Parameter
from everstep.workers.contract.config import RunConfig, decays
from everstep.workers.contract.layout import ceil_div, even_share
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.fsdp import ShardedParameters
from everstep.workers.parallel.groups import ProcessGroup
from everstep.workers.parallel.mesh import Mesh, Sharing
from everstep.workers.state.sharding import computed_piece, shard_rows

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_LEAST_NORM = 1e-7
_RMS_OF_ADAMW = 0.2
_MOST_STACKED_VALUES = 1 << 26


def orthogonalised(matrices: Tensor) -> Tensor:
    """Of a stack, in bf16."""
    is_tall, device = matrices.shape[1] > matrices.shape[2], matrices.device
    # Without bf16 units, products in fp32 that are rounded give the same, and far sooner.
    lacks_bf16 = matrices.is_cpu or (matrices.is_cuda and torch.cuda.get_device_capability(device) < (8, 0))
    dtype = torch.float32 if lacks_bf16 else torch.bfloat16

    def rounded(values: Tensor) -> Tensor:
        return values.bfloat16().to(dtype)

    wide = matrices.mT if is_tall else matrices
    wide = rounded(wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM))
    a, b, c = _COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = rounded(wide @ wide.mT)
        wide = rounded(torch.baddbmm(wide, rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c)), wide, beta=a))
    return (wide.mT if is_tall else wide).bfloat16()


@dataclass(frozen=True)
class _Split:
    """How a group's ranks share a tensor. Where it is not split, each has all of it."""

    shape: tuple[int, ...]
    dim: int
    parts: Sequence[range]

    def shape_of(self, index: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], len(self.parts[index]), *self.shape[self.dim + 1 :])

    def views(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.dim, part.start, len(part)) for part in self.parts]


@dataclass(frozen=True)
class _Stack:
    """A matrix, or those of some experts. The tensors are this rank's pieces, which may be empty."""

    parameter: Parameter
    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    by_shard: _Split  # of a TP rank's part
    by_tp: _Split  # of the whole


class Muon:
    def __init__(
        self, shards: ShardedParameters, momenta: Mapping[Part, Tensor], config: RunConfig, mesh: Mesh
    ) -> None:
        self._mesh, self._config = mesh, config
        gradients = dict(zip(shards.trained, shards.gradients, strict=True))
        parts = [part for part in shards.parts.values() if part.parameter.is_trained and part.parameter.uses_muon]
        self._rounds: list[tuple[Sharing, list[_Stack]]] = []
        for of_experts, sharing in ((False, mesh.dense), (True, mesh.experts)):
            own = [part for part in parts if part.parameter.is_expert is of_experts]
            ranks = sharing.shards.size * mesh.tp.size * sharing.replicas.size
            most = ceil_div(sum(part.parameter.shape[0] for part in own) // mesh.ep.size, ranks)
            stacks = []
            for part in own:
                # An empty piece has neither, and stands in for both.
                tensors = gradients.get(part, part.master), momenta.get(part, part.master)
                stacks += self._stacks_of(part, *tensors, sharing.shards.size, most)
            # A round lasts as long as its largest stack.
            stacks.sort(key=lambda stack: -math.prod(stack.by_tp.shape) * min(stack.parameter.matrix_shape))
            self._rounds += [(sharing, stacks[first : first + ranks]) for first in range(0, len(stacks), ranks)]

    def _stacks_of(self, part: Part, gradient: Tensor, momentum: Tensor, shards: int, most: int) -> list[_Stack]:
        """Each has at `most` so many experts."""
        found, tp = part.parameter, self._mesh.tp.size
        computed = computed_piece(found, self._mesh.layout, self._mesh.rank).shape
        dim, tp_dim = found.shard_dim, found.tp_dim

        def stack(rows: slice) -> _Stack:
            own = (len(range(computed[0])[rows]), *computed[1:])
            by_shard = _Split(own, dim, [shard_rows(own[dim], shards, index) for index in range(shards)])
            if tp_dim is None:
                by_tp = _Split(own, 0, [range(own[0])] * tp)
            else:
                whole = (*own[:tp_dim], found.shape[tp_dim], *own[tp_dim + 1 :])
                by_tp = _Split(whole, tp_dim, [even_share(whole[tp_dim], tp, index) for index in range(tp)])
            return _Stack(found, part.master[rows], gradient[rows], momentum[rows], by_shard, by_tp)

        if not found.is_expert:
            return [stack(slice(None))]
        count = max(1, min(most, _MOST_STACKED_VALUES // math.prod(found.matrix_shape)))
        return [stack(slice(first, first + count)) for first in range(0, computed[0], count)]

    def update(self, lr: float, weight_decay: float, divisor: float) -> None:
        """The gradients are `divisor` times too large. They are overwritten."""
        shape, exempt = self._config.model.architecture, self._config.train.no_weight_decay
        for sharing, stacks in self._rounds:
            replicas, each = sharing.replicas, sharing.shards.size * self._mesh.tp.size
            directions = [self._advance_momentum(stack, divisor) for stack in stacks]
            own = slice(replicas.index * each, (replicas.index + 1) * each)
            results = self._orthogonalise(stacks[own], directions[own], sharing.shards)
            for number, stack in enumerate(stacks):
                replica, place = divmod(number, each)
                update = results[place] if replica == replicas.index else self._new_buffer(stack.weight.shape)
                if stack.weight.numel():
                    update = replicas.broadcast(update.contiguous(), replica)
                    rate = lr * _RMS_OF_ADAMW * math.sqrt(max(stack.parameter.matrix_shape))
                    stack.weight.mul_(1 - lr * weight_decay * decays(stack.parameter, shape, exempt))
                    stack.weight.add_(update.to(stack.weight.device), alpha=-rate)
            self._mesh.progress.tick()

    def _advance_momentum(self, stack: _Stack, divisor: float) -> Tensor:
        """Returns Nesterov's direction, in the gradient's place."""
        gradient = stack.gradient.to(stack.momentum.device).div_(divisor)
        stack.momentum.lerp_(gradient, 1 - _MOMENTUM)
        return stack.gradient.copy_(gradient.lerp_(stack.momentum, _MOMENTUM))

    def _orthogonalise(self, stacks: Sequence[_Stack], pieces: Sequence[Tensor], shards: ProcessGroup) -> list[Tensor]:
        """At most one stack for each rank of a replica. Returns this rank's pieces of the results."""
        if not stacks:
            return []
        tp, of_shard = self._mesh.tp, stacks[shards.index :: shards.size]

        def whole(matrices: list[Tensor]) -> list[Tensor]:
            sides = (stack.parameter.matrix_shape for stack in of_shard[tp.index :: tp.size])
            pairs = zip(matrices, sides, strict=True)
            return [orthogonalised(one.reshape(-1, *side)).reshape(one.shape) for one, side in pairs]

        def over_tp(parts: list[Tensor]) -> list[Tensor]:
            return self._dealt_out(whole, tp, [stack.by_tp for stack in of_shard], parts) if parts else []

        sent = [piece.to(self._mesh.device, torch.bfloat16) for piece in pieces]
        return self._dealt_out(over_tp, shards, [stack.by_shard for stack in stacks], sent)

    def _dealt_out(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        group: ProcessGroup,
        splits: Sequence[_Split],
        pieces: list[Tensor],
    ) -> list[Tensor]:
        """The tensors are dealt out to the group's ranks, which apply the function to them whole."""
        if group.size == 1:
            return function(pieces)
        ranks, own = range(group.size), splits[group.index :: group.size]
        wholes = [self._new_buffer(split.shape) for split in own]
        results = [self._new_buffer(split.shape_of(group.index)) for split in splits]

        def by_holder(tensors: list[Tensor]) -> list[list[Tensor]]:
            views = [split.views(tensor) for split, tensor in zip(own, tensors, strict=True)]
            return [[its[rank] for its in views] for rank in ranks]

        self._exchange(group, [pieces[rank :: group.size] for rank in ranks], by_holder(wholes))
        self._exchange(group, by_holder(function(wholes)), [results[rank :: group.size] for rank in ranks])
        return results

    def _exchange(self, group: ProcessGroup, sent: list[list[Tensor]], targets: list[list[Tensor]]) -> None:
        """Both have a list for each rank."""
        giving, taking = ([sum(one.numel() for one in its) for its in side] for side in (sent, targets))
        flat = torch.cat([self._new_buffer((0,)), *(one.reshape(-1) for one in itertools.chain(*sent))])
        received, filled = group.start_all_to_all(flat, (giving, taking))(), list(itertools.chain(*targets))
        for target, end in zip(filled, itertools.accumulate(one.numel() for one in filled), strict=True):
            target.copy_(received[end - target.numel() : end].view(target.shape))

    def _new_buffer(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._mesh.device)
