"""A model of transformers', as one stage. Hooks fetch and free each block's weights."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from everstep.workers.contract.config import RunConfig
from everstep.workers.data.batches import UNTRAINED, Batch, batch_of_step
from everstep.workers.models import foreign
from everstep.workers.models.lora import add_adapters
from everstep.workers.models.rope_by_sequence import RopeBySequence
from everstep.workers.parallel.data import OUTSIDE_BLOCKS, Shards
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.tally import Tally


class ForeignStage:
    def __init__(self, config: RunConfig, shards: Shards, mesh: Mesh, tally: Tally) -> None:
        self._config, self._shards, self._mesh, self._tally = config, shards, mesh, tally
        shape = config.model.architecture
        assert shape.foreign
        self._model = model = foreign.build(config.model)
        if shape.lora:
            add_adapters(model, shape.lora, shape.parameters(), str)
        _install(model, shards, mesh.device)
        self.blocks: list[nn.Module] = [model.get_submodule(path) for path in shape.foreign.blocks]
        for layer, block in enumerate(self.blocks):
            block.register_forward_pre_hook(functools.partial(self._entering, layer))
            block.register_forward_hook(functools.partial(self._leaving, layer))
        self._rope = RopeBySequence(model)
        self._keeps_sequences_apart: bool | None = None
        self._loss = torch.empty(0)
        self._going_back: MicroBatch | None = None
        self._unreduced: list[int] = []

    def forward(self, rows: MicroBatch, _: Tensor | None) -> None:
        if self._keeps_sequences_apart is None:
            self._keeps_sequences_apart = self._probe()
            self._wrap_blocks()
        self._shards.fetch(OUTSIDE_BLOCKS, then=0)
        batch = rows.whole if self._keeps_sequences_apart or not rows.has_restarts else _unpacked(rows.whole)
        self._model.train(self._tally.is_training)
        self._rope.batch = batch
        # For dropout. A model that has any is given one row at a time.
        batch_number = batch_of_step(self._config.data, self._mesh.progress.step)
        torch.manual_seed(foreign.seed_of(self._config.train.seed, batch_number, rows.first_row))
        with torch.set_grad_enabled(self._tally.is_training):
            logits = self._logits(rows.on_device(batch.input_ids), rows.on_device(batch.position_ids))
            labels = rows.on_device(batch.labels)
            losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
            self._loss = losses.sum()
        if batch is not rows.whole:  # the trained tokens are still in their order
            trained = losses.detach()[labels.flatten() != UNTRAINED]
            losses = trained.new_zeros(rows.input_ids.numel()).index_copy_(0, rows.trained_at, trained)
        self._tally.add(rows.first_row, losses.detach().view_as(rows.input_ids))
        if not self._tally.is_training:
            self._shards.release(OUTSIDE_BLOCKS)

    def backward(self, rows: MicroBatch, _: Tensor | None) -> None:
        assert self._tally.scale
        self._going_back, self._unreduced = rows, list(range(len(self.blocks)))
        (self._loss * self._tally.scale).backward()
        self._turn_back_to(-1)
        self._going_back = None
        self._shards.release(OUTSIDE_BLOCKS)
        self._shards.reduce(OUTSIDE_BLOCKS, rows.is_last)

    def weights(self, rows: MicroBatch) -> None:
        raise AssertionError("a schedule of one stage puts nothing off")

    def _logits(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=input_ids, position_ids=position_ids, use_cache=False).logits
        return logits

    @torch.no_grad()
    def _probe(self) -> bool:
        """Whether positions that start again hide what came before. Two rows differ only in their first sequence."""
        self._model.eval()
        ids, positions = [[1, 2, 5, 6], [3, 4, 5, 6]], [[0, 1, 0, 1]] * 2
        with self._mesh.trace.recording():  # apart from the pass, whose replay has no probe
            self._shards.fetch(OUTSIDE_BLOCKS)
            logits = self._logits(*(torch.tensor(rows, device=self._mesh.device) for rows in (ids, positions)))
        self._shards.begin_pass(is_training=False)
        return torch.equal(logits[0, 2:], logits[1, 2:])

    def _wrap_blocks(self) -> None:
        """Inside their hooks, which a recomputation must not run again."""
        layout, data = self._mesh.layout, self._config.data
        has_fixed_shapes = self._keeps_sequences_apart or (data.pack and not data.turn_end_ids)
        if layout.compile and not has_fixed_shapes:
            print("The blocks are not compiled: this model runs each sequence as a row, whose shapes keep changing.")
        for block in self.blocks:
            if layout.compile and has_fixed_shapes:
                block.forward = torch.compile(block.forward, dynamic=False)
            if layout.recompute == "full":
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def _entering(self, layer: int, *_: object) -> None:
        self._shards.fetch(layer, layer + 1 if layer + 1 < len(self.blocks) else None)

    def _leaving(self, layer: int, _block: nn.Module, _inputs: object, outputs: Any) -> None:
        self._shards.release(layer)
        if (hidden := outputs[0] if isinstance(outputs, tuple | list) else outputs).requires_grad:
            hidden.register_hook(lambda _: self._turn_back_to(layer))

    def _turn_back_to(self, layer: int) -> None:
        """The backward pass has reached that block's output, so it is through with all later ones."""
        assert self._going_back
        while self._unreduced and self._unreduced[-1] > layer:
            self._shards.release(done := self._unreduced.pop())
            self._shards.reduce(done, self._going_back.is_last)
        if layer >= 0:
            self._shards.fetch(layer, layer - 1 if layer else None)


def _install(model: nn.Module, shards: Shards, device: torch.device) -> None:
    """Under all of a weight's names, so that tied ones stay one. Parameters that text never reaches get no memory."""
    stored = foreign.stored_tensors(model).items()
    weights = {id(tensor): shards.parts[name].weight for name, tensor in stored if name in shards.parts}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for name, tensor in tensors:
        path, _, attribute = name.rpartition(".")
        if id(tensor) in weights or not tensor.is_meta:
            own = weights[id(tensor)] if id(tensor) in weights else tensor.to(device)
            setattr(model.get_submodule(path), attribute, own)


def _unpacked(rows: Batch) -> Batch:
    """Each sequence that trains anything in a row of its own."""
    ids, labels = rows.input_ids.reshape(-1), rows.labels.reshape(-1)
    spans = np.split(np.arange(len(ids)), np.flatnonzero(rows.position_ids.reshape(-1) == 0)[1:])
    spans = [span for span in spans if (labels[span] != UNTRAINED).any()] or spans[:1]
    batch = Batch.blank(len(spans), max(map(len, spans)))
    for row, span in enumerate(spans):
        batch.input_ids[row, : len(span)], batch.labels[row, : len(span)] = ids[span], labels[span]
    return batch
