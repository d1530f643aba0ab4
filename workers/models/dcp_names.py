"""The names of parameters in a `torch.distributed.checkpoint` (DCP) folder, and the order of their rows. No torch."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.contract.config import Names

METADATA = ".metadata"
# The first name of each is the one that is exported. The others are those of later versions.
_TORCHTITAN = {
    "model.embed_tokens": ("tok_embeddings",),
    "model.norm": ("norm",),
    "lm_head": ("output", "lm_head"),
    "input_layernorm": ("attention_norm",),
    "self_attn.q_proj": ("attention.wq", "attention.qkv_linear.wq", "attention.qkv_linear.wqkv"),
    "self_attn.k_proj": ("attention.wk", "attention.qkv_linear.wk", "attention.qkv_linear.wqkv"),
    "self_attn.v_proj": ("attention.wv", "attention.qkv_linear.wv", "attention.qkv_linear.wqkv"),
    "self_attn.o_proj": ("attention.wo",),
    "post_attention_layernorm": ("ffn_norm",),
    "mlp.gate_proj": ("feed_forward.w1",),
    "mlp.up_proj": ("feed_forward.w3",),
    "mlp.down_proj": ("feed_forward.w2",),
}
_WEIGHT = re.compile(r"(?:model\.(layers\.\d+\.))?(.*)\.weight")
# Other families have the same parameters, and compute something else with them.
_LLAMAS = ("LlamaForCausalLM", "MistralForCausalLM")


@dataclass(frozen=True, eq=False)
class Form:
    """A tensor that holds a parameter."""

    name: str
    shape: tuple[int, ...]
    rows: NDArray[np.intp] | None = None  # which of its rows the parameter's are, unless all are and in order


def has_torchtitan_names(shape: Architecture) -> bool:
    known = ((match := _WEIGHT.fullmatch(found.name)) and match[2] in _TORCHTITAN for found in shape.weights)
    return shape.model_class in _LLAMAS and all(known)


def paths_of(found: Parameter, shape: Architecture) -> list[str]:
    """In transformers' `state_dict`, which has a tied weight twice."""
    return list(dict.fromkeys([found.name, *[shape.head] * (shape.tied and found.name == shape.embedding)]))


def forms_of(path: str, found: Parameter, shape: Architecture, names: Names) -> list[Form]:
    """Those that the parameter may have under one of its paths."""
    size = found.in_module(found.shape)
    if names is Names.TRANSFORMERS:
        return [Form(path, size)]
    match = _WEIGHT.fullmatch(path)
    assert match
    layer, module = match[1] or "", match[2]
    return [_torchtitan_form(f"{layer}{name}.weight", module, size, shape) for name in _TORCHTITAN[module]]


def _torchtitan_form(name: str, module: str, size: tuple[int, ...], shape: Architecture) -> Form:
    rows, projection = None, module.rpartition(".")[2]
    if name.endswith("wqkv.weight"):  # each group of heads has its queries, then its key and its value
        size = ((shape.heads + 2 * shape.kv_heads) * shape.head_size, *size[1:])
        heads = {"q_proj": slice(-2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}[projection]
        rows = np.arange(size[0]).reshape(shape.kv_heads, -1, shape.head_size)[:, heads].reshape(-1)
    if projection in ("q_proj", "k_proj"):  # its RoPE turns neighbours, and that of transformers a head's two halves
        rows = np.arange(size[0]) if rows is None else rows
        rows = rows.reshape(-1, shape.head_size // 2, 2).swapaxes(1, 2).reshape(-1)
    return Form(name, size, rows)
