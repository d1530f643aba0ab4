"""Reads the config.json of Llama and its relatives. A value that the native decoder does not implement is refused."""

import difflib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from everstep.service.spec.showing import shown
from everstep.workers.contract.architecture import Architecture, Experts, Rope
from everstep.workers.contract.errors import InputError

# As in transformers' LlamaConfig.
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "use_cache": True,
}
_ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
    "is_causal": True,
    "use_mrope": False,
    "dual_chunk_attention_config": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "layer_types": None,
    "router_jitter_noise": 0,
}


class NotNativeError(InputError):
    """A valid config, which the native decoder does not implement."""


@dataclass(frozen=True)
class _Family:
    name: str
    # Where its class in transformers differs from _DEFAULTS, and the keys of _ONLY_VALUES that it lets a config set.
    defaults: dict[str, Any]


_QWEN_DEFAULTS: dict[str, Any] = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_MISTRAL_DEFAULTS: dict[str, Any] = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_LLAMA = _Family("Llama", {"attention_bias": False, "mlp_bias": False})
_MISTRAL = _Family("Mistral", _MISTRAL_DEFAULTS)
_QWEN2 = _Family("Qwen2", _QWEN_DEFAULTS)
_QWEN3 = _Family("Qwen3", _QWEN_DEFAULTS | {"head_dim": 128, "attention_bias": False})
_ROUTER_DEFAULTS: dict[str, Any] = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
_MIXTRAL_DEFAULTS: dict[str, Any] = {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts": None,  # its other name
    "num_experts_per_tok": 2,
}
_QWEN3_MOE_DEFAULTS: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "num_local_experts": 128,
    "num_experts": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_MIXTRAL = _Family("Mixtral", _MISTRAL_DEFAULTS | _ROUTER_DEFAULTS | _MIXTRAL_DEFAULTS)
_QWEN3_MOE = _Family("Qwen3Moe", _ROUTER_DEFAULTS | _QWEN3_MOE_DEFAULTS)
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": _MIXTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
}
_NULL_IS_NOT_THE_DEFAULT = ("num_key_value_heads", "sliding_window")
_NEVER_TRAINED = ("quantization_config", "is_causal")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "original_max_position_embeddings", "beta_slow", "beta_fast", "attention_factor"},
}
_FIX = "Correct config.json, or set it in model.overrides."
_MAX_SIZE = 1 << 24


def is_native(settings: Mapping[str, Any]) -> bool:
    """Also if its type is missing or is no text, which `read_architecture` explains."""
    return not isinstance(kind := settings.get("model_type"), str) or kind in _FAMILIES


def apply_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**settings, **overrides}
    family = _family(merged)
    known = {"model_type", *settings, *_DEFAULTS, *_ONLY_VALUES, *family.defaults}
    for key in overrides.keys() - known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.4)
        fix = f"Did you mean {near[0]}?" if near else "Remove it."
        raise InputError(f"model.overrides.{key} is not a value of a {family.name} config.json. {fix}")
    for name, other in itertools.permutations(("num_experts", "num_local_experts")):
        if name in overrides and other not in overrides:
            merged.pop(other, None)
    # Newer configs list layer_types, which would outvote an override of the values that it was derived from.
    if isinstance(merged.get("layer_types"), list) and "layer_types" not in overrides:
        if overrides.keys() & {"use_sliding_window", "max_window_layers"}:
            del merged["layer_types"]
        elif type(layers := overrides.get("num_hidden_layers")) is int:
            merged["layer_types"] = merged["layer_types"][:layers]
    # A RoPE override that keeps the type keeps its other values, such as the original length.
    for name in overrides.keys() & {"rope_scaling", "rope_parameters"}:
        old, new = settings.get("rope_scaling") or settings.get("rope_parameters"), overrides[name]
        if isinstance(old, dict) and isinstance(new, dict) and _rope_type(new) in (None, _rope_type(old)):
            overrides = {**overrides, name: {key: old[key] for key in old if key != "rope_theta"} | new}
            merged[name] = overrides[name]
    # Newer configs keep both in rope_parameters. An override under an older name must still win.
    if isinstance(newer := merged.get("rope_parameters"), dict) and overrides.keys() & {"rope_theta", "rope_scaling"}:
        del merged["rope_parameters"]
        theta = newer.get("rope_theta") or settings.get("rope_theta") or _DEFAULTS["rope_theta"]
        merged["rope_theta"] = overrides.get("rope_theta", theta)
        merged["rope_scaling"] = overrides.get("rope_scaling", {k: v for k, v in newer.items() if k != "rope_theta"})
    elif "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
        if isinstance(replaced := settings.get("rope_parameters"), dict) and replaced.get("rope_theta"):
            merged["rope_theta"] = replaced["rope_theta"]  # for an override that gives none
    return merged


def _rope_type(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type"))


def read_architecture(settings: Mapping[str, Any]) -> Architecture:
    family = _family(settings)
    _refuse_unimplemented(settings, family)
    given = {key: value for key, value in settings.items() if value is not None or key in _NULL_IS_NOT_THE_DEFAULT}
    values = _ONLY_VALUES | _DEFAULTS | family.defaults | given
    hidden_size, heads = _size(values, "hidden_size"), _size(values, "num_attention_heads")
    values["num_key_value_heads"] = values["num_key_value_heads"] or heads
    values["head_dim"] = values["head_dim"] or hidden_size // heads
    if family is _LLAMA:
        _check_divides(values, "num_attention_heads", "hidden_size")
    _check_divides(values, "num_key_value_heads", "num_attention_heads")
    if _size(values, "head_dim") % 2:
        raise InputError(f"model.from: head_dim is {values['head_dim']}, but rotary positions need it even. {_FIX}")
    layers = _size(values, "num_hidden_layers", most=4096)
    window, windowed_layers = _windows(values, family, layers)
    return Architecture(
        vocab_size=_size(values, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_size(values, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=values["num_key_value_heads"],
        head_size=values["head_dim"],
        norm_eps=_positive(values, "rms_norm_eps"),
        init_std=_positive(values, "initializer_range"),
        tied=_flag(values, "tie_word_embeddings"),
        pad_token_id=_pad_token(values),
        rope=_rope(values),
        model_class=f"{family.name}ForCausalLM",
        qkv_bias=family is _QWEN2 or _flag(values, "attention_bias"),
        attention_output_bias=family is not _QWEN2 and _flag(values, "attention_bias"),
        mlp_bias=_flag(values, "mlp_bias"),
        qk_norm=family in (_QWEN3, _QWEN3_MOE),
        window=window,
        windowed_layers=windowed_layers,
        experts=_experts(values, family, layers) if family in (_MIXTRAL, _QWEN3_MOE) else None,
    )


def _family(settings: Mapping[str, Any]) -> _Family:
    if "model_type" not in settings:
        raise InputError('model.from: config.json has no model_type. Add "model_type": "llama".')
    if not isinstance(kind := settings["model_type"], str) or kind not in _FAMILIES:
        raise InputError(
            f"model.from: config.json has model_type {shown(kind)}. Make it a name, such as {' or '.join(_FAMILIES)}."
        )
    return _FAMILIES[kind]


def _refuse_unimplemented(settings: Mapping[str, Any], family: _Family) -> None:
    # These two are no settings of Qwen2 and Mistral, but a config may state what its family does anyway.
    has_window = family in (_MISTRAL, _MIXTRAL) and (family.defaults | dict(settings))["sliding_window"] is not None
    for key, only in (_ONLY_VALUES | {"attention_bias": family is _QWEN2, "use_sliding_window": has_window}).items():
        if key not in family.defaults and settings.get(key) not in (None, only):
            other_fix = ", or set model.trust_remote_code" * (key == "auto_map")
            raise (InputError if key in _NEVER_TRAINED else NotNativeError)(
                f"model.from: config.json has {key} {shown(settings[key])}, which is not supported yet "
                f"for {family.name}. Use a model with {shown(only)}{other_fix}."
            )


def _experts(values: dict[str, Any], family: _Family, layers: int) -> Experts | None:
    count = _size(values, "num_local_experts" if values["num_experts"] is None else "num_experts", most=4096)
    per_token = _size(values, "num_experts_per_tok", most=count)
    balance_weight = 0.0 if values["router_aux_loss_coef"] == 0 else _positive(values, "router_aux_loss_coef")
    if family is _MIXTRAL:
        return Experts(count, per_token, values["intermediate_size"], True, balance_weight)
    if not isinstance(listed := values["mlp_only_layers"], list):
        raise InputError(f"model.from: mlp_only_layers must be a list of layers' numbers. {_FIX}")
    dense = tuple(
        layer for layer in range(layers) if layer in listed or (layer + 1) % _size(values, "decoder_sparse_step")
    )
    size, normalises = _size(values, "moe_intermediate_size"), _flag(values, "norm_topk_prob")
    return Experts(count, per_token, size, normalises, balance_weight, dense) if len(dense) < layers else None


def _windows(values: Mapping[str, Any], family: _Family, layers: int) -> tuple[int | None, tuple[int, ...]]:
    """The sliding window, and the layers that have it."""
    is_on = values["sliding_window"] is not None and (
        family in (_MISTRAL, _MIXTRAL) or _flag(values, "use_sliding_window")
    )
    if (kinds := values["layer_types"]) is not None:
        windowed = _sliding_layers(kinds, layers)
    elif is_on:
        windowed = tuple(
            range(_size(values, "max_window_layers", least=0) if family in (_QWEN2, _QWEN3) else 0, layers)
        )
    else:
        windowed = ()
    if windowed and not is_on:
        raise InputError(
            f"model.from: layer_types has {_SLIDING}, which needs use_sliding_window true and a sliding_window. {_FIX}"
        )
    return _size(values, "sliding_window") if windowed else None, windowed


def _sliding_layers(kinds: Any, layers: int) -> tuple[int, ...]:
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"model.from: layer_types must be a list with one entry for each of {layers} layers. {_FIX}")
    for kind in kinds:
        if kind not in (_FULL, _SLIDING):
            raise InputError(
                f"model.from: layer_types has {shown(kind)}, which is not supported yet. Use {_FULL} or {_SLIDING}."
            )
    return tuple(layer for layer, kind in enumerate(kinds) if kind == _SLIDING)


def _rope(values: Mapping[str, Any]) -> Rope:
    given = values["rope_scaling"] or values["rope_parameters"] or {}
    kind = given.get("rope_type", given.get("type", "default")) if isinstance(given, dict) else shown(given)
    if not isinstance(given, dict) or not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise NotNativeError(f"model.from: RoPE scaling {kind} is not supported yet. Use {', '.join(_ROPE_KEYS)}.")
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}:
        raise NotNativeError(f"model.from: {key} is not supported in RoPE scaling of type {kind}. {_FIX}")
    rope = {"rope_theta": values["rope_theta"], "original_max_position_embeddings": values["max_position_embeddings"]}
    rope |= {"beta_slow": 1, "beta_fast": 32} | given
    if values.get("original_max_position_embeddings") is not None:  # at the top level, it wins in transformers
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    theta, factor = _positive(rope, "rope_theta"), 1.0 if kind == "default" else _positive(rope, "factor")
    if kind in ("default", "linear"):
        return Rope(kind, theta, factor)
    positions = _size(rope, "original_max_position_embeddings")
    if kind == "llama3":
        slow, fast = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
        return Rope(kind, theta, factor, positions, slow, fast)
    rope.setdefault("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    slow, fast, amplitude = (_positive(rope, key) for key in ("beta_slow", "beta_fast", "attention_factor"))
    return Rope(kind, theta, factor, positions, slow, fast, amplitude)


def _pad_token(values: Mapping[str, Any]) -> int | None:
    token, vocab_size = values["pad_token_id"], values["vocab_size"]
    if token is not None and not (type(token) is int and -vocab_size <= token < vocab_size):
        raise InputError(f"model.from: pad_token_id is {shown(token)}, outside the vocabulary of {vocab_size}. {_FIX}")
    return None if token is None else int(token % vocab_size)


def _check_divides(values: Mapping[str, Any], divisor: str, key: str) -> None:
    if values[key] % _size(values, divisor):
        raise InputError(f"model.from: {divisor} {values[divisor]} does not divide {key} {values[key]}. {_FIX}")


def _flag(values: Mapping[str, Any], key: str) -> bool:
    if not isinstance(value := values[key], bool):
        raise InputError(f"model.from: {key} must be true or false. {_FIX}")
    return value


def _size(values: Mapping[str, Any], key: str, least: int = 1, most: int = _MAX_SIZE) -> int:
    if type(value := values[key]) is not int or not least <= value <= most:
        raise InputError(
            f"model.from: {key} is {shown(value)}, but must be a whole number from {least} to {most:,}. {_FIX}"
        )
    return value


def _positive(values: Mapping[str, Any], key: str) -> float:
    value = values.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"model.from: {key} is {shown(value)}, but must be a number above 0. {_FIX}")
    return float(value)
