"""The native decoder, as single-device code. Its parameters have their Hugging Face names."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everstep.workers.contract.architecture import EMBEDDING, HEAD, MIXTRAL_EXPERTS, MIXTRAL_MLP_NAMES, Architecture
from everstep.workers.models import rope
from everstep.workers.models.experts import Mixture
from everstep.workers.models.layers import Linear, Mlp, Norm

_OWN_NAMES = MIXTRAL_MLP_NAMES | {MIXTRAL_EXPERTS: "mlp"}


class Attention(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = Linear(shape.hidden_size, shape.heads * shape.head_size, shape.qkv_bias)
        self.k_proj = Linear(shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.v_proj = Linear(shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.o_proj = Linear(shape.heads * shape.head_size, shape.hidden_size, shape.attention_output_bias)
        self.q_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = nn.RMSNorm(shape.head_size, shape.norm_eps) if shape.qk_norm else None
        self.attend: Callable[[Tensor, Tensor, Tensor, Any], Tensor] = _attend

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Any) -> Tensor:
        # The number of heads follows from the weights, which tensor parallelism may have narrowed.
        rows, _, length, _ = cos.shape
        queries, keys, values = (
            projection(hidden).view(rows, length, -1, self.head_size).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        mixed = self.attend(rope.rotate(queries, cos, sin), rope.rotate(keys, cos, sin), values, mask)
        output: Tensor = self.o_proj(mixed.transpose(1, 2).reshape(*hidden.shape[:-1], -1))
        return output


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if queries.is_cuda and not _has_flash_attention(queries, mask):
        # The fused kernel that every GPU has takes no grouped queries.
        group = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    return functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=mask is None, enable_gqa=keys.shape[1] < queries.shape[1]
    )


def _has_flash_attention(queries: Tensor, mask: Tensor | None) -> bool:
    return (
        mask is None and queries.dtype != torch.float32 and torch.cuda.get_device_capability(queries.device) >= (8, 0)
    )


class Block(nn.Module):
    def __init__(self, shape: Architecture, number: int, own_experts: range | None) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape.norm_eps)
        self.mlp = (
            Mixture(shape.hidden_size, shape.experts, own_experts or range(shape.experts.count))
            if shape.experts and shape.has_experts(number)
            else Mlp(shape.hidden_size, shape.mlp_size, shape.mlp_bias)
        )

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Any) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), cos, sin, mask)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class Decoder(nn.Module):
    """The whole model, or the pipeline stage that holds `layers`.

    It takes token ids if it has the first layer, and gives logits if it has the last. Otherwise, hidden states.
    `forward` is the plain walk. The trainer runs the parts one by one, so that it can fetch and free their weights.
    """

    def __init__(self, shape: Architecture, layers: range | None = None, own_experts: range | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.layer_numbers = range(shape.layers) if layers is None else layers
        first, last = self.layer_numbers.start == 0, self.layer_numbers.stop == shape.layers
        self.embed_tokens = (
            nn.Embedding.from_pretrained(torch.empty(shape.vocab_size, shape.hidden_size), False, shape.pad_token_id)
            if first
            else None
        )
        self.layers = nn.ModuleDict({str(number): Block(shape, number, own_experts) for number in self.layer_numbers})
        self.norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps) if last else None
        self.lm_head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False) if last else None
        if shape.tied and self.embed_tokens and self.lm_head:
            self.lm_head.weight = self.embed_tokens.weight
        # Not a buffer: it is no part of the state, and must survive a build on the meta device.
        self.frequencies = rope.frequencies(shape.rope, shape.head_size)

    def path_of(self, parameter_name: str) -> str:
        """Where in this module the parameter with that Hugging Face name is."""
        if parameter_name == EMBEDDING and self.embed_tokens is None:
            return HEAD
        return ".".join(_OWN_NAMES.get(part, part) for part in parameter_name.removeprefix("model.").split("."))

    def rotation(self, position_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.frequencies = self.frequencies.to(position_ids.device)
        return rope.rotation(position_ids, self.frequencies, self.shape.rope.amplitude, dtype)

    def windows(self) -> list[int | None]:
        return [self.shape.window if number in self.shape.windowed_layers else None for number in self.layer_numbers]

    def masks(self, position_ids: Tensor, has_restarts: bool, dtype: torch.dtype) -> list[Tensor | None]:
        """For each block. `has_restarts` says that a row holds several sequences, without asking the device."""
        by_window = {window: _mask(position_ids, has_restarts, window, dtype) for window in set(self.windows())}
        return [by_window[window] for window in self.windows()]

    def forward(self, inputs: Tensor, position_ids: Tensor, has_restarts: bool = False) -> Tensor:
        hidden: Tensor = self.embed_tokens(inputs) if self.embed_tokens else inputs
        cos, sin = self.rotation(position_ids, hidden.dtype)
        for block, mask in zip(self.layers.values(), self.masks(position_ids, has_restarts, hidden.dtype), strict=True):
            hidden = block(hidden, cos, sin, mask)
        if self.norm and self.lm_head:
            hidden = self.lm_head(self.norm(hidden))
        return hidden


def _mask(position_ids: Tensor, has_restarts: bool, window: int | None, dtype: torch.dtype) -> Tensor | None:
    length = position_ids.shape[1]
    window = min(window or length, length)
    if window == length and not has_restarts:
        return None
    is_seen = position_ids.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
    if has_restarts:
        sequence = (position_ids == 0).cumsum(dim=1)
        is_seen = is_seen & (sequence[:, None, :, None] == sequence[:, None, None, :])
    # Additive, or each layer would keep a converted copy of its own for the backward pass.
    return is_seen.new_full(is_seen.shape, -math.inf, dtype=dtype).masked_fill_(is_seen, 0)
