"""A stage of the pipeline. It runs the model's own forward pass, passes over the blocks before its own, and stops it
after them. Each block's weights are fetched only while the block runs, forward or backward.
"""

import collections
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.schedules import splits_backward
from everstep.workers.data.batches import batch_of_step
from everstep.workers.kernels.torch_private import run_backward
from everstep.workers.models.build import seed_of
from everstep.workers.parallel.fsdp import OUTSIDE_BLOCKS, ShardedParameters, Unit
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.tensor import (
    gather,
    hidden_argument,
    hidden_in,
    own_part,
    with_hidden_argument,
)
from everstep.workers.parallel.vocabulary import Head, LogitTransform, VocabParallel
from everstep.workers.trainer.assembly import Assembly
from everstep.workers.trainer.load_balancing import LoadBalancing
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.objective import Logits, LossAccumulator

Deferred = list[Callable[[], None]]


class Span(NamedTuple):
    layers: range
    has_embedding: bool = False
    has_head: bool = False


@dataclass
class _Pass:
    """Of one micro-batch through the stage."""

    rows: MicroBatch
    inputs: Tensor | None  # from the stage before
    calls: list[int] = field(default_factory=list)  # the layers that have run, and have not yet been gone back through
    outputs: Tensor | None = None
    end: GradientEdge | None = None  # where the backward pass begins, which needs no value of the outputs
    gradient: Tensor | None = None  # of the outputs, on the last stage
    deferred: dict[int, Deferred] = field(default_factory=dict)


def new_hidden(rows: MicroBatch, shape: Architecture, mesh: Mesh, dtype: torch.dtype) -> Tensor:
    """For what passes between two stages."""
    (count, length), (*streams, widths) = rows.input_ids.shape, shape.support.streams
    size = count, length // mesh.tp.size, *streams, widths * shape.hidden_size
    return torch.empty(size, dtype=dtype, device=mesh.device)


class _StageEndedError(Exception):
    """Ends the model's forward pass."""


class Stage:
    def __init__(
        self,
        config: RunConfig,
        span: Span,
        assembly: Assembly,
        shards: ShardedParameters,
        mesh: Mesh,
        losses: LossAccumulator,
        balance: LoadBalancing | None,
    ) -> None:
        self.config, self._assembly, self._shards, self._mesh = config, assembly, shards, mesh
        self._losses, self._balance = losses, balance
        self._shape = shape = config.model.architecture
        self._layers, self._is_first, self._is_last = span
        self._vocabulary, self._head = (
            VocabParallel(shape.vocab_size, mesh.tp),
            shape.embedding if shape.tied else shape.head,
        )
        self._transform: LogitTransform | None = None
        self._pass: _Pass
        # Micro-batches come back in the order in which they went.
        self._under_way: collections.deque[_Pass] = collections.deque()
        self._deferred: collections.deque[dict[int, Deferred]] = collections.deque()

    def forward(self, rows: MicroBatch, hidden: Tensor | None) -> Tensor | None:
        assembly, is_training = self._assembly, self._losses.is_training
        self._turn_to(current := _Pass(rows, None if hidden is None else hidden.requires_grad_(is_training)), True)
        self._shards.fetch(OUTSIDE_BLOCKS)
        self._seed(-1)
        # A model that cannot be told where sequences begin has a row for each, and numbers its own positions.
        inputs = {"position_ids": rows.position_ids} if self._shape.support.packs else {}
        with torch.set_grad_enabled(is_training):
            logits = None
            with contextlib.suppress(_StageEndedError):
                logits = assembly.model(input_ids=rows.input_ids, use_cache=False, **inputs).logits
            if self._is_last:
                self._take_loss(logits)
        self._shards.release(OUTSIDE_BLOCKS)
        outputs, current.outputs = current.outputs, None
        assert outputs is not None
        if is_training:
            current.end = get_gradient_edge(outputs) if outputs.requires_grad else None
            self._under_way.append(current)
        del self._pass
        return None if self._is_last else outputs

    def backward(self, rows: MicroBatch, gradient: Tensor | None) -> Tensor | None:
        shards, shape = self._shards, self._shape
        self._turn_to(current := self._under_way.popleft(), False)
        gradient, idle = current.gradient if gradient is None else gradient, set(self._layers) - set(current.calls)
        assert gradient is not None
        shards.fetch(OUTSIDE_BLOCKS, then=current.calls[-1] if current.calls else None)
        if current.end:
            run_backward(current.end, gradient)
        self._turn_back_to(-1)
        shards.release(OUTSIDE_BLOCKS)
        for layer in sorted(idle):
            shards.reduce(layer, rows.is_last)
        self._reduce_shared(OUTSIDE_BLOCKS)
        if self._is_first:
            shards.reduce(shape.embedding, rows.is_last)
        if splits_backward(self._mesh.layout):
            self._deferred.append(current.deferred)
        del self._pass
        return None if current.inputs is None else current.inputs.grad

    def weights(self, rows: MicroBatch) -> None:
        for layer, matmuls in self._deferred.popleft().items():
            while matmuls:
                matmuls.pop()()
            self._shards.reduce(layer, rows.is_last)

    def _turn_to(self, current: _Pass, is_forward: bool) -> None:
        assembly, self._pass = self._assembly, current
        assembly.on_block, assembly.on_embedding, assembly.on_head = self._run_block, self._embed, self._reach_head
        assembly.matmuls.deferred = [] if splits_backward(self._mesh.layout) else None
        assembly.sequences.turn_to(current.rows)
        if assembly.dropout:
            assembly.dropout.turn_to(current.rows, self.config, self._losses.is_training)
        if self._balance:
            self._balance.turn_to(current.rows if is_forward else None)

    def _seed(self, layer: int) -> None:
        """For dropout. A model that has any is given one row at a time."""
        if self._shape.has_dropout:
            batch = batch_of_step(self.config.data, self._mesh.progress.step)
            torch.manual_seed(seed_of(self.config.train.seed, batch, self._pass.rows.first_row, layer))

    def _embed(self, ids: Tensor) -> Tensor:
        name, table = self._shape.embedding, self._assembly.embedding
        if not self._is_first:
            return torch.zeros((*ids.shape, table.weight.shape[1]), dtype=table.weight.dtype, device=ids.device)
        self._shards.fetch(name, then=0)
        (bucket,) = self._shards.units[name]
        total = bucket.whole_gradient if bucket.is_trained and self._losses.is_training else None
        hidden = self._vocabulary.embed(ids, self._shards.parts[name].weight, table.padding_idx, total)
        self._shards.release(name)
        return hidden

    def _run_block(self, layer: int, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        current, tp, length = self._pass, self._mesh.tp, self._shape.support.block_outputs
        if layer < self._layers.start:
            hidden = hidden_argument(arguments, named)
            return (hidden, *[None] * (length - 1)) if length else hidden
        if current.inputs is not None and not current.calls:
            arguments, named = with_hidden_argument(arguments, named, current.inputs)
        if tp.size > 1:
            arguments, named = (
                tuple(map(self._own_tokens, arguments)),
                {key: self._own_tokens(named[key]) for key in named},
            )
        is_final = layer == self._layers[-1]
        self._shards.fetch(layer, (self._head if self._is_last else None) if is_final else layer + 1)
        self._seed(layer)
        outputs = self._assembly.blocks[layer](*arguments, **named)
        self._shards.release(layer)
        self._shards.advance_reductions()  # the last of the previous backward pass
        for tensor in outputs if isinstance(outputs, tuple | list) else [outputs]:
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.register_hook(functools.partial(self._reach_call, len(current.calls)))
        current.calls.append(layer)
        if is_final and not self._is_last:
            current.outputs = hidden_in(outputs).to(self._assembly.embedding.weight.dtype)
            raise _StageEndedError
        return outputs

    def _own_tokens(self, value: Any) -> Any:
        is_by_token = (
            isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == self._pass.rows.input_ids.shape
        )
        return own_part(value, self._mesh.tp, 1) if is_by_token else value

    def _reach_call(self, call: int, _gradient: Tensor) -> None:
        """Autograd runs the latest operations first, so at a block's output it is through with all later blocks."""
        self._turn_back_to(call)
        calls = self._pass.calls
        self._shards.fetch(calls[-1], calls[-2] if calls[1:] else None)

    def _turn_back_to(self, call: int) -> None:
        current, matmuls = self._pass, self._assembly.matmuls
        matmuls.run_overlapped()
        while len(current.calls) > call + 1:
            self._shards.release(layer := current.calls.pop())
            if matmuls.deferred is None and layer not in current.calls:
                self._shards.reduce(layer, current.rows.is_last)
                continue
            self._shards.collect(layer)
            if matmuls.deferred is not None:
                current.deferred.setdefault(layer, []).extend(matmuls.deferred)
                matmuls.deferred = []

    def _reduce_shared(self, unit: Unit) -> None:
        """What both ends of the pipeline use. On a rank that has both, the first stage comes to it last."""
        if self._is_first or (self._is_last and self._mesh.at.pp > 0):
            self._shards.reduce(unit, self._pass.rows.is_last)
        else:
            self._shards.collect(unit)

    def _reach_head(self, hidden: Tensor) -> Tensor:
        self._pass.outputs = gather(hidden, self._mesh.tp)
        if self._transform:
            raise _StageEndedError
        return LogitTransform.questions(self._shape.vocab_size)

    def _take_loss(self, logits: Tensor | None) -> None:
        """Tokens that are not trained get no logits."""
        current, rows, is_chunked = self._pass, self._pass.rows, self._shape.support.chunks_loss
        if is_chunked and logits is not None:
            self._transform = LogitTransform.of_answers(logits, self._shape.vocab_size)
        by_token = current.outputs if is_chunked else logits
        assert by_token is not None
        current.outputs = trained = by_token.flatten(0, 1).index_select(0, rows.trained_at)
        self._use_hidden(rows, trained)

    def _use_hidden(self, rows: MicroBatch, trained: Tensor) -> None:
        """`trained` has the hidden states of the trained tokens, or their logits."""
        if self._shape.support.chunks_loss:
            logits = Logits(functools.partial(self._in_chunks, trained), lambda: self._most_likely(trained))
        else:
            logits = Logits(functools.partial(self._at_once, trained), lambda: trained.argmax(dim=-1))
        self._shards.fetch(self._head)
        self._losses.objective.add_losses(rows, logits, self._losses)
        self._shards.release(self._head)
        # A tied head on the first rank goes with the embedding.
        if self._losses.is_training and not (self._shape.tied and self._mesh.at.pp == 0):
            self._shards.reduce(self._head, rows.is_last)

    def _plain_head(self) -> Head:
        assert self._transform
        return Head(self._shards.parts[self._head].weight.detach(), None, self._assembly.head.bias, self._transform)

    def _most_likely(self, hidden: Tensor) -> Tensor:
        head = self._plain_head()
        return self._vocabulary.most_likely(hidden.to(head.weight.dtype), head)

    def _in_chunks(
        self, hidden: Tensor, scale: float | Tensor | None, teacher: tuple[Tensor, Head] | None = None
    ) -> Tensor:
        """With the head's backward pass, so that no logits are kept."""
        assert self._transform
        (bucket,), weight = self._shards.units[self._head], self._shards.parts[self._head].weight.detach()
        total = bucket.whole_gradient() if bucket.is_trained and scale is not None else None
        sums = self._losses
        head = Head(weight, total, self._assembly.head.bias, self._transform, sums.z_loss, sums.note_logits)
        with torch.no_grad():
            losses, self._pass.gradient = self._vocabulary.cross_entropy(
                hidden.to(weight.dtype), self._pass.rows.targets, head, scale, teacher
            )
        return losses

    def _at_once(
        self, logits: Tensor, scale: float | Tensor | None, teacher: tuple[Tensor, Head] | None = None
    ) -> Tensor:
        assert teacher is None, "distillation is refused for a model whose loss cannot be chunked"
        logits, z_loss = logits.float(), self._losses.z_loss
        losses = functional.cross_entropy(logits, self._pass.rows.targets, reduction="none")
        log_sum_exp = logits.gather(-1, self._pass.rows.targets[:, None])[:, 0] + losses
        if len(logits):
            self._losses.note_logits(log_sum_exp.detach(), logits.detach().amax())
        self._pass.outputs = losses + z_loss * log_sum_exp.square() if z_loss else losses
        self._pass.gradient = torch.ones_like(losses) * (scale if scale is not None else 0)
        return losses.detach()
