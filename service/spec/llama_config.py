"""Reads a Hugging Face config.json. A value that the native decoder does not implement is refused."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from everstep.service.spec.unbuilt import shown
from everstep.workers.contract.architecture import Architecture, Rope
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
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
}
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "original_max_position_embeddings", "beta_slow", "beta_fast", "attention_factor"},
}
_FIX = "Correct config.json, or set it in model.overrides."
_MAX_SIZE = 1 << 24


def apply_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    known = {*settings, *_DEFAULTS, *_ONLY_VALUES}
    for key in overrides.keys() - known:
        near = difflib.get_close_matches(key, known, n=1, cutoff=0.4)
        fix = f"Did you mean {near[0]}?" if near else "Remove it."
        raise InputError(f"model.overrides.{key} is not a value of a Llama config.json. {fix}")
    merged = {**settings, **overrides}
    # Newer configs keep both in rope_parameters. An override under an older name must still win.
    if isinstance(newer := merged.get("rope_parameters"), dict) and overrides.keys() & {"rope_theta", "rope_scaling"}:
        del merged["rope_parameters"]
        theta = newer.get("rope_theta") or settings.get("rope_theta") or _DEFAULTS["rope_theta"]
        merged["rope_theta"] = overrides.get("rope_theta", theta)
        merged["rope_scaling"] = overrides.get("rope_scaling", {k: v for k, v in newer.items() if k != "rope_theta"})
    elif "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
    return merged


def read_architecture(settings: Mapping[str, Any]) -> Architecture:
    if "model_type" not in settings:
        raise InputError('model.from: config.json has no model_type. Add "model_type": "llama".')
    for key, only in _ONLY_VALUES.items():
        if settings.get(key) not in (None, only):
            raise InputError(
                f"model.from: config.json has {key} {shown(settings[key])}, which is not supported yet. "
                f"Use a model with {shown(only)}."
            )
    values = _DEFAULTS | {key: value for key, value in settings.items() if value is not None}
    hidden_size, heads = _size(values, "hidden_size"), _size(values, "num_attention_heads")
    values["num_key_value_heads"] = values["num_key_value_heads"] or heads
    values["head_dim"] = values["head_dim"] or hidden_size // heads
    for key, divisor in (("hidden_size", "num_attention_heads"), ("num_attention_heads", "num_key_value_heads")):
        if values[key] % _size(values, divisor):
            raise InputError(f"model.from: {divisor} {values[divisor]} does not divide {key} {values[key]}. {_FIX}")
    if _size(values, "head_dim") % 2:
        raise InputError(f"model.from: head_dim is {values['head_dim']}, but rotary positions need it even. {_FIX}")
    if not isinstance(values["tie_word_embeddings"], bool):
        raise InputError(f"model.from: tie_word_embeddings must be true or false. {_FIX}")
    return Architecture(
        vocab_size=_size(values, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_size(values, "intermediate_size"),
        layers=_size(values, "num_hidden_layers", most=4096),
        heads=heads,
        kv_heads=values["num_key_value_heads"],
        head_size=values["head_dim"],
        norm_eps=_positive(values, "rms_norm_eps"),
        init_std=_positive(values, "initializer_range"),
        tied=values["tie_word_embeddings"],
        pad_token_id=_pad_token(values),
        rope=_rope(values),
    )


def _rope(values: Mapping[str, Any]) -> Rope:
    given = values["rope_scaling"] or values["rope_parameters"] or {}
    kind = given.get("rope_type", given.get("type", "default")) if isinstance(given, dict) else shown(given)
    if not isinstance(given, dict) or not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise InputError(f"model.from: RoPE scaling {kind} is not supported yet. Use {', '.join(_ROPE_KEYS)}.")
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}:
        raise InputError(f"model.from: {key} is not supported in RoPE scaling of type {kind}. {_FIX}")
    rope = {"rope_theta": values["rope_theta"], "original_max_position_embeddings": values["max_position_embeddings"]}
    rope |= {"beta_slow": 1, "beta_fast": 32} | given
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


def _size(values: Mapping[str, Any], key: str, most: int = _MAX_SIZE) -> int:
    if type(value := values[key]) is not int or not 1 <= value <= most:
        raise InputError(f"model.from: {key} is {shown(value)}, but must be a whole number from 1 to {most:,}. {_FIX}")
    return value


def _positive(values: Mapping[str, Any], key: str) -> float:
    value = values.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"model.from: {key} is {shown(value)}, but must be a number above 0. {_FIX}")
    return float(value)
