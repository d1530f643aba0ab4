"""Keeps the sequences of a packed row apart: in attention, in recurrent layers, and in rotary tables."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import OWN_ATTENTION, Architecture
from everstep.workers.data.batches import Batch
from everstep.workers.kernels.attention import Scoring, attend_rows
from everstep.workers.kernels.linear import Matmuls
from everstep.workers.kernels.torch_private import uncompiled, use_attention
from everstep.workers.parallel.context import Sequences, attend_sequences
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.tensor import hidden_argument, hidden_in, own_part, with_hidden
from everstep.workers.trainer.micro_batches import MicroBatch

_ATTEND = "everstep_attend"
# What models hand down to every attention function, and none of those reads.
_PASSED_DOWN = {"position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict", "logits_to_keep"}
_PASSED_DOWN |= {"output_router_logits", "shared_kv_states", "return_shared_kv_states", "layer_idx"}


def take_attention(model: nn.Module, attend: Callable[..., Tensor]) -> None:
    import transformers

    transformers.AttentionInterface.register(OWN_ATTENTION, _attention)
    use_attention(model, OWN_ATTENTION)
    for module in model.modules():
        vars(module)[_ATTEND] = attend


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    given = others | {"attention_mask": attention_mask}
    for name in given:
        if name not in _PASSED_DOWN and (isinstance(given[name], Tensor) or given[name]):
            raise TypeError(f"its attention takes `{name}`")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise TypeError("some of its attention is not causal")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or None, softcap)
    return getattr(module, _ATTEND)(query, key, value, s_aux, scoring), None


def _follows_longest_position(module: nn.Module) -> bool:
    """A model's own code may have a class for each type of RoPE."""
    kinds = f"{getattr(module, 'rope_type', '')} {type(module).__name__}"
    is_such = re.search("longrope|dynamic|SuScaled", kinds, re.IGNORECASE)
    return bool(is_such) and [*inspect.signature(module.forward).parameters][1:2] == ["position_ids"]


class SequenceKeeper:
    def __init__(self, model: nn.Module, shape: Architecture, mesh: Mesh, matmuls: Matmuls) -> None:
        self._mesh, self._matmuls = mesh, matmuls
        self._rows: MicroBatch
        self._sequences: Sequences
        self._is_plain = False
        self.places: Tensor | None = None  # of the tokens that a recurrent layer is given, while it runs on only some
        if shape.support.attention == OWN_ATTENTION:
            take_attention(model, self._attend)
        for module in model.modules():
            if shape.support.attention == OWN_ATTENTION and type(module).__name__ in shape.support.recurrent:
                module.forward = uncompiled(functools.partial(self._by_sequence, module.forward))
                if shape.lora:  # while it trains, Mamba's fused kernel reads the weights past their adapters
                    module.register_forward_pre_hook(lambda module, _: setattr(module, "training", False))
            if _follows_longest_position(module):
                module.forward = uncompiled(functools.partial(self._rotary_tables, module.forward))

    def turn_to(self, rows: MicroBatch) -> None:
        self._rows, self._sequences = rows, rows.sequences
        self._is_plain = rows.sequences.are_whole_rows and self._mesh.layout.recompute != "selective"

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        """It takes (rows, heads, tokens, head size), and gives (rows, tokens, heads, head size)."""
        sees_all = not scoring.window or scoring.window >= keys.shape[2]
        if self._is_plain and sees_all and sinks is None and not scoring.soft_cap and keys.shape == values.shape:
            return attend_rows(queries, keys, values, scoring.scale).transpose(1, 2)
        return self._attend_sequences((queries, keys, values), sinks, scoring)

    @uncompiled  # its shapes follow the data
    def _attend_sequences(self, sides: Sequence[Tensor], sinks: Tensor | None, scoring: Scoring) -> Tensor:
        rows, heads, length, _ = sides[0].shape
        if sinks is not None and len(sinks) > heads:
            sinks = own_part(sinks, self._mesh.tp, 0)
        queries, keys, values = (side.transpose(1, 2).flatten(0, 1) for side in sides)
        mixed = attend_sequences(queries, keys, values, sinks, self._sequences, scoring, self._matmuls.tape)
        return torch.unflatten(mixed, 0, (rows, length))

    def _by_sequence(self, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Each sequence gets a row of its own, beside others of about its length."""
        if self._rows.sequences.are_whole_rows:
            return forward(*arguments, **named)
        shape, (groups, back), parts = hidden_argument(arguments, named).shape[:2], self._rows.by_length, []

        def picked(value: Any, places: Tensor) -> Any:
            if isinstance(value, tuple):
                return tuple(picked(item, places) for item in value)
            return value.flatten(0, 1)[places] if isinstance(value, Tensor) and value.shape[:2] == shape else value

        for places in groups:
            self.places = places
            self._sequences = Sequences(Batch.blank(*places.shape).position_ids, self._mesh.alone)
            outputs = forward(*picked(arguments, places), **{key: picked(named[key], places) for key in named})
            parts.append(hidden_in(outputs).flatten(0, 1))
        self._sequences, self.places = self._rows.sequences, None
        return with_hidden(outputs, torch.cat(parts).index_select(0, back).unflatten(0, shape))

    def _rotary_tables(
        self, forward: Callable[..., Any], hidden: Tensor, position_ids: Tensor, *more: Any, **named: Any
    ) -> Any:
        """LongRoPE and dynamic RoPE take their factors from the last position of a pass. Each sequence gets its own."""

        @functools.cache
        def up_to(length: int) -> Any:
            positions = torch.arange(length, device=position_ids.device).expand(*position_ids.shape[:-2], 1, -1)
            forward(hidden, positions[..., :1], *more, **named)  # dynamic RoPE forgets a longer one only so
            tables = forward(hidden, positions, *more, **named)
            return tables if isinstance(tables, tuple) else (tables,)

        rows, parts = self._rows, []
        for positions, bounds in zip(rows.whole.position_ids, rows.sequences.bounds, strict=True):
            for own in (positions[start:stop] for start, stop in itertools.pairwise(bounds)):
                parts.append([table[0, rows.on_device(own)] for table in up_to(int(own.max()) + 1)])
        columns = rows.on_device(rows.columns)
        tables = [
            torch.cat(own).unflatten(0, rows.whole.position_ids.shape)[:, columns] for own in zip(*parts, strict=True)
        ]
        return tuple(tables) if len(tables) > 1 else tables[0]
