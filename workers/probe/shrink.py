"""Makes a model small enough to train in milliseconds, and keeps all that could make a technique fail.

The number of layers stays, since much is derived from it. The probe then runs one block of each kind, and passes over
the others.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from everstep.workers.contract.config import ModelSource
from everstep.workers.models.build import config_from
from everstep.workers.models.describe import DROPOUT_SETTING, EXPERTS_PER_TOKEN
from everstep.workers.models.structure import text_config
from everstep.workers.parallel.tensor import hidden_argument

VOCABULARY = 256
WINDOW = 5
_HEADS = 4
_LEAST_DROPOUT = 1e-30  # which drops nothing, and still shows where a rate is used
_NUMBERING = re.compile(r"idx|_id$|index|layer_num|depth|number")
_COUNT_OF_HEADS = re.compile(r"(?!.*(key_value|kv|index)).*heads")
_PLAIN = (bool, int, str, type(None))
_IRRELEVANT = (
    "_name_or_path",
    "architectures",
    "dtype",
    "transformers_version",
    "initializer_range",
    "id2label",
    "label2id",
)

Rules = Sequence[tuple[str, Callable[[int], int]]]


def shrunken_settings(settings: Mapping[str, Any], code_source: ModelSource | None) -> list[dict[str, Any]]:
    """With fewer and narrower heads and then, for a family whose sizes depend on each other in other ways, without."""
    config = config_from(settings, code_source)
    text = config.get_text_config(decoder=True)
    name = next((name for name in config.sub_configs if getattr(config, name, None) is text), None)
    whole = json.loads(config.to_json_string(use_diff=False))
    whole = {key: value for key, value in whole.items() if key not in _IRRELEVANT} | {
        "model_type": settings["model_type"]
    }
    own = whole[name] if name else whole
    heads = own.get(text.attribute_map.get("num_attention_heads", "num_attention_heads")) or own.get("num_heads")
    hidden = own.get(text.attribute_map.get("hidden_size", "hidden_size"))
    fewer, narrower = Fraction(64, hidden or 64), Fraction(1)
    if type(heads) is int and heads > 0:
        width = own.get("head_dim") or (hidden or 0) // heads
        fewer, narrower = Fraction(_HEADS, heads), Fraction(1, 4 if width >= 128 else 2 if width >= 64 else 1)
    fewer, same = min(fewer, Fraction(2)), Fraction(1)
    # Rounding may break a ratio between two counts of heads, as of a recurrent layer's keys and values.
    counts = [value for key, value in own.items() if _COUNT_OF_HEADS.fullmatch(key) and type(value) is int]
    whole_counts = min(same, Fraction(2, math.gcd(*counts) or 1))
    scales = dict.fromkeys([*itertools.product((fewer, whole_counts), (narrower, same)), (same, same)])
    attempts = (_shrunken(own, _rules(own, *scale, heads)) for scale in scales)
    return [whole | {name: attempt} if name else attempt for attempt in attempts]


def _rules(values: Mapping[str, Any], fewer: Fraction, narrower: Fraction, heads: object) -> Rules:
    """The first whose pattern is a setting's whole name applies."""

    def of_heads(count: int) -> int:
        return count if count <= 1 else max(2, round(count * fewer))

    def of_width(size: int) -> int:
        return math.ceil(size * fewer * narrower / 16) * 16

    is_mamba = "expand" in values and not values.keys() & {"moe_intermediate_size", "mamba_num_heads"}
    vocabulary = values.get("vocab_size") or 0
    return [
        (r".*(layers?|_interval|_period|_pattern|_types?|_idx|_ids|_index|_indices|_ratios?)", int),
        (r"index.*heads", int),  # with few, the scores by which a sparse attention picks its keys would tie
        (r".*vocab.*", lambda size: VOCABULARY if size >= vocabulary else min(size, VOCABULARY - 8)),
        (r"pad_(token_id|index)", lambda number: min(number, 1)),
        (r"(bos|eos)_token_id", lambda number: min(number, 2)),
        (r".*(window|attention_chunk|index_topk|original_max_position|floor_scale).*", lambda size: min(size, WINDOW)),
        (r".*chunk_size", lambda size: min(size, 8)),
        (r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions", lambda _: 128),
        ("|".join([*EXPERTS_PER_TOKEN, "experts_top_k", "moe_top_k"]), lambda count: min(count, 2)),
        (r"(num|n|moe_num)(_local|_routed)?_experts", lambda count: count if count < 2 else 8),
        (r"n_group|(mamba_)?n_?groups|num_expert_group", lambda count: min(count, 2)),
        (r"topk_group", lambda count: min(count, 1)),
        (
            r".*(key_value|kv)_heads|n_head_kv",
            lambda count: of_heads(count) if count == heads or fewer == 1 else min(count, 2),
        ),
        (r".*heads|n_head", of_heads),
        (r".*(head_dim|head_size|d_head)|rotary_dim|kv_channels", lambda size: math.ceil(size * narrower)),
        (r"hidden_size|n_embd|d_model|mamba_d_ssm|.*(embed|embedding|embed_proj|emb)_(dim|size)|lru_width", of_width),
        (r"intermediate_size", of_width if is_mamba else lambda size: min(size, 32)),
        (r".*(intermediate|ffn|mlp|expert|ff)_?(hidden_)?(size|dim).*|n_inner|d_ff|dff", lambda size: min(size, 32)),
        (r".*lora_rank", lambda size: min(size, 32)),
    ]


def _shrunken(values: Any, rules: Rules, name: str = "") -> Any:
    if isinstance(values, dict):
        return {key: _shrunken(value, rules, key) for key, value in values.items()}
    if isinstance(values, list):
        return [_shrunken(value, rules, name) for value in values]
    if DROPOUT_SETTING.fullmatch(name) and type(values) is float:
        return min(values, _LEAST_DROPOUT)
    rule = next((rule for pattern, rule in rules if re.fullmatch(pattern, name)), None)
    return rule(values) if rule and type(values) is int and values > 0 else values


def one_of_each_kind(model: Any, blocks: Sequence[str]) -> list[str]:
    """With the first two and the last."""
    lists = [
        value
        for value in text_config(model).to_dict().values()
        if isinstance(value, list) and len(value) == len(blocks)
    ]
    firsts: dict[str, str] = {}
    for layer, path in enumerate(blocks):
        firsts.setdefault(repr([*_traits(model.get_submodule(path)), *(values[layer] for values in lists)]), path)
    return [path for path in blocks if path in (*firsts.values(), *blocks[:2], blocks[-1])]


def _traits(block: nn.Module) -> Iterator[object]:
    for path, module in block.named_modules():
        yield path, type(module).__name__, [weight.shape for weight in module.parameters(recurse=False)]
        plain = ((key, value) for key, value in vars(module).items() if isinstance(value, _PLAIN))
        yield [(key, value is None if _NUMBERING.search(key) else value) for key, value in plain]


def pass_over(block: nn.Module, outputs: Callable[[], int]) -> None:
    """`outputs` gives the length of the tuple that a block returns, once one has run."""

    def forward(*arguments: Any, **named: Any) -> Any:
        hidden: torch.Tensor = hidden_argument(arguments, named)
        return (hidden, *[None] * (outputs() - 1)) if outputs() else hidden

    block.forward = forward
