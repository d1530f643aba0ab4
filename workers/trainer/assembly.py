"""Gives a model of transformers' this rank's weights, and attaches each technique that the layout has."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from everstep.workers.contract.architecture import Architecture, Role
from everstep.workers.contract.config import ModelConfig, Precision, RunConfig
from everstep.workers.kernels.elementwise import fuse_elementwise
from everstep.workers.kernels.float8 import ALIGNMENT, float8_matmul
from everstep.workers.kernels.linear import Linear, Matmuls, Tape
from everstep.workers.kernels.torch_private import set_recompile_limit
from everstep.workers.models.build import build, build_from, replace_tensors, stored_tensors
from everstep.workers.models.lora import add_adapters
from everstep.workers.parallel.expert import GroupedExperts
from everstep.workers.parallel.fsdp import ShardedParameters
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.tensor import apply_tensor_parallel
from everstep.workers.storage.files import cache_folder
from everstep.workers.trainer.load_balancing import LoadBalancing
from everstep.workers.trainer.lora_dropout import LoraDropout
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.sequences import SequenceKeeper

DTYPES = {
    Precision.FP32: torch.float32,
    Precision.BF16: torch.bfloat16,
    Precision.FP16: torch.float16,
    Precision.FP8: torch.bfloat16,
}

_built_ahead: list[tuple[Any, Any]] = []


def build_ahead(question: str) -> None:
    """In the warm parent, so that no recovery waits for it. `question` is the settings and the attention, as JSON."""
    settings, attention = json.loads(question)
    _built_ahead.append((json.loads(question), with_kernels(build_from(settings, None, attention))))


def model_of(config: ModelConfig) -> Any:
    question = json.loads(json.dumps([config.settings, config.architecture.support.attention]))
    if _built_ahead and _built_ahead[0][0] == question:
        return _built_ahead.pop()[1]
    return with_kernels(build(config))


def with_kernels(model: nn.Module) -> nn.Module:
    fuse_elementwise(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model


class Compute(nn.Module):
    """A block's own forward pass. A hook on it sees no wait for weights."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class Assembly:
    """The model's blocks, embedding and head call `on_block`, `on_embedding` and `on_head`, which a stage sets."""

    on_block: Callable[..., Any]
    on_embedding: Callable[[Tensor], Tensor]
    on_head: Callable[[Tensor], Tensor]

    def __init__(
        self,
        config: RunConfig,
        model: Any,
        mesh: Mesh,
        shards: ShardedParameters,
        dtype: torch.dtype,
        balance: LoadBalancing | None,
    ) -> None:
        shape, layout = config.model.architecture, mesh.layout
        self.model, self._shape = model, shape
        self.matmuls = Matmuls(sums=shards.lasting_sums, overlapped=[] if layout.tp > 1 else None)
        parameters = [part.parameter for part in shards.parts.values()]
        layers = sorted({found.layer for found in parameters if found.layer is not None})
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        _install(model, shape, shards, dtype, mesh.device)
        self.sequences = SequenceKeeper(model, shape, mesh, self.matmuls)
        for found in (found for found in parameters if found.is_expert and found.name.endswith(".down_proj")):
            experts = model.get_submodule(found.module)
            experts.forward = GroupedExperts(experts, found.shape[0], mesh, self.matmuls)
        if balance:
            balance.watch(model, layers)
        rate = shape.lora.dropout if shape.lora else 0
        self.dropout = dropout = LoraDropout(rate, mesh, self.sequences) if rate else None
        if shape.lora:
            downs = (found for found in parameters if found.module.endswith(".lora_A"))
            dropouts = {found.name: dropout.of_adapter(found) for found in downs} if dropout else {}
            add_adapters(model, shape.lora, {name: part.weight for name, part in shards.parts.items()}, dropouts)
        self._choose_matmuls(config, shards, mesh)
        blocks = [model.get_submodule(path) for path in shape.blocks]
        if layout.tp > 1:
            children = (
                (f"{shape.blocks[at]}.{name}", one) for at in layers for name, one in blocks[at].named_children()
            )
            mixers = [path for path, module in children if type(module).__name__ in shape.support.mixers]
            apply_tensor_parallel(model, parameters, mixers, mesh.tp, self.matmuls)
        self.blocks = [Compute(self._computation(block.forward, config, mesh)) for block in blocks]
        for layer, block in enumerate(blocks):
            block.forward = functools.partial(self._call_block, layer)
        if shape.support.chunks_loss:
            self.head.forward = lambda hidden: self.on_head(hidden)
            _redirect_lookup(self.embedding, lambda ids: self.on_embedding(ids))

    def _call_block(self, layer: int, *arguments: Any, **named: Any) -> Any:
        return self.on_block(layer, arguments, named)

    def _choose_matmuls(self, config: RunConfig, shards: ShardedParameters, mesh: Mesh) -> None:
        in_float8 = float8_matmul(mesh.device) if config.train.precision is Precision.FP8 else None
        for part in shards.parts.values():
            found = part.parameter
            if (found.role is Role.LINEAR or found.is_adapter) and not found.is_expert:
                linear = self.model.get_submodule(found.module)
                linear.matmuls = None if mesh.layout.compile else self.matmuls
                is_aligned = not any(size % ALIGNMENT for size in part.weight.shape)
                if is_aligned and not (found.is_adapter or found.keeps_fp32 or self._shape.is_router(found)):
                    linear.multiply = in_float8

    def _computation(self, forward: Callable[..., Any], config: RunConfig, mesh: Mesh) -> Callable[..., Any]:
        layout = mesh.layout
        if compiles(config, mesh):
            forward = torch.compile(forward, dynamic=False)
        if layout.recompute == "none" or (layout.recompute == "selective" and layout.compile):  # the compiler chooses
            return forward

        def recomputed(*arguments: Any, **named: Any) -> Any:
            tape = Tape(layout.recompute)

            def run(*inputs: Any) -> Any:
                with self._using(tape):
                    return forward(*inputs, **named)

            if not torch.is_grad_enabled():
                return forward(*arguments, **named)
            # Stopping early would leave out the end of what is timed.
            has_dropout = self._shape.has_dropout
            return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=has_dropout, early_stop=False)

        return recomputed

    @contextlib.contextmanager
    def _using(self, tape: Tape) -> Iterator[None]:
        self.matmuls.tape = tape
        try:
            yield
        finally:
            self.matmuls.tape, tape.is_replaying = Tape(), True


def compiles(config: RunConfig, mesh: Mesh) -> bool:
    """Not a model that runs each sequence as a row, whose shapes would keep changing."""
    return mesh.layout.compile and (packs(config) or is_one_sequence(config))


def packs(config: RunConfig) -> bool:
    """A teacher runs the same micro-batches as its student."""
    return all(model.architecture.support.packs for model in (config.model, config.teacher) if model)


def is_one_sequence(config: RunConfig) -> bool:
    """Whether each row is."""
    is_apart = config.data.turn_end_ids or config.data.separate_documents or config.train.objective.is_preference
    return config.data.pack and not is_apart


def _install(
    model: nn.Module, shape: Architecture, shards: ShardedParameters, dtype: torch.dtype, device: torch.device
) -> None:
    """A weight that this rank lacks, or that only the chunked loss reads, is zeros that take no memory."""
    apart = (shape.embedding, shape.head) if shape.support.chunks_loss else ()
    stored, zero = stored_tensors(model), torch.zeros((), dtype=dtype, device=device)
    held = {
        id(stored[name]): part.weight for name, part in shards.parts.items() if name in stored and name not in apart
    }
    for part in shards.parts.values():
        part.weight.requires_grad_(part.parameter.is_trained and part.parameter.role is not Role.SELECTION_BIAS)

    def replacement(tensor: Tensor) -> Tensor:
        if id(tensor) in held:
            return held[id(tensor)]
        return nn.Parameter(zero.expand(tensor.shape), False) if isinstance(tensor, nn.Parameter) else tensor.to(device)

    replace_tensors(model, replacement)


class _Lookup(nn.Embedding):
    look_up: Callable[[Tensor], Tensor]

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids)


def _redirect_lookup(embedding: Any, look_up: Callable[[Tensor], Tensor]) -> None:
    """Beneath the family's own class, which may scale what it finds."""
    kind = type(embedding)
    embedding.__class__ = _Lookup if kind is nn.Embedding else type(kind.__name__, (kind, _Lookup), {})
    embedding.look_up = look_up


class Compiler:
    def __init__(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")  # which the next generation finds
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's processes would outlive a killed trainer
        set_recompile_limit(256)  # beyond it, a block would quietly run uncompiled
        self._known: set[Hashable] = set()

    def meets_new_case(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> bool:
        mode, known = (is_training, torch.are_deterministic_algorithms_enabled()), len(self._known)
        self._known |= {(*mode, rows.sequences.are_whole_rows) for rows in micro_batches}
        return len(self._known) > known
