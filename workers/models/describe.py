"""Says what transformers makes of a config. It runs in a subprocess, since the service must not load torch."""

import dataclasses
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from everstep.workers.contract.architecture import (
    BALANCE_SETTINGS,
    Architecture,
    Experts,
    Parameter,
    Refusal,
    Support,
    Technique,
)
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.models.build import build_from, config_from
from everstep.workers.models.context_length import covering
from everstep.workers.models.overrides import with_overrides
from everstep.workers.models.structure import (
    are_fused_experts,
    block_paths,
    head_divisor,
    parameters_of,
    text_config,
    unused_names,
)

DROPOUT_SETTING = re.compile(r"(?!summary_|classifier_).*(dropout|pdrop|jitter_noise).*")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SPARE_POSITIONS = 8  # a table of positions may have a few rows more, as OPT's does


def settings_of(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], code_source: ModelSource | None
) -> dict[str, Any]:
    """With the overrides applied. It refuses what is no causal language model."""
    kind = (dict(stored) | dict(overrides)).get("model_type")
    if not code_source and kind not in (
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        fix = "Set model.trust_remote_code to run its own code." if stored.get("auto_map") else "Use a causal model."
        raise InputError(
            f"model.from: config.json has model_type {kind}, which transformers does not know as a "
            f"causal language model. {fix}"
        )
    settings = dict(stored) | {"model_type": kind}
    return with_overrides(settings, config_from(settings, code_source), overrides) if overrides else settings


def with_context(settings: Mapping[str, Any], length: int) -> dict[str, Any]:
    return covering(settings, config_from(settings, None), length)


def describe(
    settings: Mapping[str, Any], code_source: ModelSource | None, is_pretrained: bool, support: Mapping[str, Any]
) -> dict[str, Any]:
    """Gives the `architecture`, and the names of the `unused` parameters."""
    model = build_from(settings, code_source)
    check_is_causal(model)
    shape = architecture_of(model, block_paths(model), from_plain(Support, support), is_random=not is_pretrained)
    if code_source:
        files = sorted(file.name for file in Path(inspect.getfile(type(model))).parent.glob("[!_]*.py"))
        shape = dataclasses.replace(shape, code_files=tuple(files))
    return {
        "architecture": dataclasses.asdict(shape),
        "unused": unused_names(model) if is_pretrained else [],
        "is_text_model_of_a_wrapper": model.config.model_type != settings["model_type"],
    }


def architecture_of(model: Any, blocks: Sequence[str], support: Support, is_random: bool) -> Architecture:
    config, weights = text_config(model), parameters_of(model, blocks, support, is_random)
    paths = {module: path for path, module in model.named_modules()}
    embedding, head, values = model.get_input_embeddings(), model.get_output_embeddings(), _values(config)
    hidden, heads = embedding.weight.shape[1], _size(values, "num_attention_heads") or 1
    dense = [max(found.shape) for found in weights if found.layer is not None and len(found.shape) == 2]
    kinds = values.get("layer_types") or ["sliding"] * len(blocks)
    window = _size(values, "sliding_window")
    rates = [value for key, value in values.items() if DROPOUT_SETTING.fullmatch(key)]
    has_dropout = any(rates) or any(isinstance(module, nn.Dropout) and module.p for module in paths)
    if has_dropout:
        reason = "it has dropout, whose random numbers would follow the layout. Override its rates with 0"
        refused = (Refusal(technique, reason) for technique in (Technique.TP, Technique.CP))
        support = dataclasses.replace(support, refusals=(*support.refusals, *refused))
    return Architecture(
        model_class=type(model).__name__,
        weights=tuple(_with_vocabulary_split(weights, paths[embedding], paths[head], support)),
        blocks=tuple(blocks),
        embedding=f"{paths[embedding]}.weight",
        head=f"{paths[head]}.weight",
        base_prefix=model.base_model_prefix,
        tied=head.weight is embedding.weight,
        vocab_size=len(embedding.weight),
        hidden_size=hidden,
        mlp_size=_size(values, "intermediate_size") or max(dense, default=hidden),
        heads=heads,
        kv_heads=_size(values, "num_key_value_heads") or heads,
        head_size=_size(values, "qk_head_dim", "head_dim") or hidden // heads,
        init_std=values.get("initializer_range") or 0.02,
        support=support,
        tp_divisor=_tp_divisor(weights, values, heads),
        qk_norm=any(found.module.endswith(".q_norm") for found in weights),
        window=window,
        windowed_layers=tuple(at for at, kind in enumerate(kinds[: len(blocks)]) if window and "sliding" in str(kind)),
        has_dropout=has_dropout,
        max_positions=_most_positions(model, config),
        idle_parameters=_idle_parameters(model, blocks, _size(values, *EXPERTS_PER_TOKEN)),
        experts=_experts(model, blocks, values, support),
    )


def check_is_causal(model: Any) -> None:
    config, kind = text_config(model), model.config.model_type
    is_encoder = hasattr(config, "type_vocab_size") and not getattr(config, "is_decoder", True)
    sees_ahead = (
        getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", 0) is True
    )
    if model.config.is_encoder_decoder or is_encoder or sees_ahead:
        raise InputError(f"model.from: this {kind} is not a causal language model. Use one that only decodes.")
    if getattr(config, "layerdrop", None):
        raise InputError(f"model.from: config.json sets layerdrop, which is not supported for {kind}. Override it.")


def balance_weight_of(values: Mapping[str, Any]) -> float | None:
    return next((values[name] for name in BALANCE_SETTINGS if values.get(name) is not None), None)


def _values(config: Any) -> dict[str, Any]:
    """Also under the usual names of those that the family calls otherwise."""
    values: dict[str, Any] = config.to_dict()
    return values | {usual: values[own] for usual, own in config.attribute_map.items() if own in values}


def _size(values: Mapping[str, Any], *names: str) -> int | None:
    return next((values[name] for name in names if type(values.get(name)) is int and values[name] > 0), None)


def _with_vocabulary_split(weights: list[Parameter], embedding: str, head: str, support: Support) -> list[Parameter]:
    names = (f"{embedding}.weight", f"{head}.weight") if support.chunks_loss else ()
    return [dataclasses.replace(found, tp_dim=0) if found.name in names else found for found in weights]


def _tp_divisor(weights: Sequence[Parameter], values: Mapping[str, Any], heads: int) -> int:
    """An MLP's width may be split unevenly. Heads may not, nor what is gathered, nor gates that alternate with ups."""
    split = [found for found in weights if found.tp_dim is not None]
    sizes = [found.shape[0] for found in split if found.tp_joins and found.tp_dim == 0]
    alternating = (found for found in split if found.name.endswith("gate_up_proj") and found.halves_dim is None)
    sizes += [found.shape[found.tp_dim or 0] // 2 for found in alternating]
    divisor = head_divisor(values)
    return math.gcd(divisor if divisor > 1 else max(heads, 8), *sizes) if split else 1


def _experts(model: Any, blocks: Sequence[str], values: Mapping[str, Any], support: Support) -> Experts | None:
    found = [
        (layer, module)
        for layer, path in enumerate(blocks)
        for name, module in model.get_submodule(path).named_modules()
        if are_fused_experts(module) or (name.endswith("experts") and "shared" not in name)
    ]
    per_token, weight = _size(values, *EXPERTS_PER_TOKEN), balance_weight_of(values)
    fused = next((module for _, module in found if are_fused_experts(module)), None)
    count = len(fused.down_proj) if fused else _size(values, *_EXPERTS)
    if not (found and count and (support.groups_experts or support.watches_routers)):
        return None
    width = fused.down_proj.shape[1 if fused.is_transposed else 2] if fused else _size(values, "intermediate_size") or 1
    layers = tuple(sorted({layer for layer, _ in found}))
    return Experts(count, per_token or 1, width, layers, weight if support.watches_routers else None)


def _most_positions(model: Any, config: Any) -> int | None:
    """Of a model that looks them up in a table, be it learnt or computed as it is built."""
    names = ("max_position_embeddings", "max_target_positions")
    positions = next((getattr(config, name) for name in names if getattr(config, name, None)), None)
    if positions is None:
        return getattr(config, "max_seq_len", None)  # MPT makes its ALiBi of that length in each pass
    tokens = model.get_input_embeddings().weight
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    lengths = [len(table) for table in tables if len(table) != len(tokens)]
    lengths += [length for buffer in model.buffers() if buffer.ndim > 1 for length in buffer.shape]
    return positions if any(0 <= length - positions <= _SPARE_POSITIONS for length in lengths) else None


def _idle_parameters(model: Any, blocks: Sequence[str], per_token: int | None) -> int:
    idle = 0
    for path, module in model.get_submodule(blocks[0].rpartition(".")[0]).named_modules():
        if per_token and path.endswith(".experts") and (weights := list(module.parameters())):
            count = len(module) if isinstance(module, nn.ModuleList | nn.ModuleDict) else len(weights[0])
            idle += sum(weight.numel() for weight in weights) * max(0, count - per_token) // count
    return idle
