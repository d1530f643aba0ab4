"""Applies `model.overrides` to the config.json of a model, and changes nothing else."""

import difflib
from collections.abc import Mapping
from typing import Any

from everstep.workers.contract.errors import InputError

_ROPE_NAMES = ("rope_scaling", "rope_parameters", "rope_theta")
_LAYER_PATTERNS = {"use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval"}
_KEPT_WITH_ANOTHER_TYPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_overrides(
    stored: Mapping[str, Any], config: Any, overrides: Mapping[str, Any], field: str = "model.overrides"
) -> dict[str, Any]:
    """`config` is what transformers makes of `stored`. A wrapper passes its text model's values on."""
    settings, text = dict(stored), config.get_text_config(decoder=True)
    text_name = next((name for name in config.sub_configs if getattr(config, name, None) is text), None)
    rope, for_text = getattr(config, "rope_parameters", None) or {}, {}
    for key, value in overrides.items():
        name = config.attribute_map.get(key, key)
        is_rope = key in _ROPE_NAMES and bool(rope)
        is_own = is_rope or key in stored or hasattr(config, key)
        is_of_text = text_name is not None and (hasattr(text, key) or key in _ROPE_NAMES) and key != "model_type"
        if not (is_own or is_of_text):
            near = difflib.get_close_matches(key, [*stored, *text.to_dict()], n=1, cutoff=0.4)
            fix = f"Did you mean {near[0]}?" if near else "Remove it."
            raise InputError(f"{field}.{key} is not a value of a {config.model_type} config.json. {fix}")
        if is_of_text:
            for_text[key] = value
        if is_rope:
            rope = settings["rope_parameters"] = _with_rope(rope, key, value)
            settings = {old: kept for old, kept in settings.items() if old not in ("rope_scaling", "rope_theta")}
        elif key in config.sub_configs and isinstance(value, dict) and getattr(config, key, None) is not None:
            settings[key] = with_overrides(settings.get(key) or {}, getattr(config, key), value, f"{field}.{key}")
        elif is_own and not (is_of_text and key in _ROPE_NAMES):
            aliases = [alias for alias, target in config.attribute_map.items() if target == name and alias in settings]
            settings |= dict.fromkeys([name, *aliases], _merged(settings.get(name), value))
    if text_name and for_text:
        settings[text_name] = with_overrides(settings.get(text_name) or {}, text, for_text, field)
    return _with_layer_types(settings, config, overrides)


def _with_rope(rope: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Where each type of layer has its own, a value that names no type is for full attention, as in transformers."""
    change = {"rope_theta": value} if key == "rope_theta" else value or {"rope_type": "default"}
    if not isinstance(change, dict):
        raise InputError(f"model.overrides.{key} must be a mapping, such as {{rope_type: linear, factor: 2}}.")
    if "rope_type" not in rope:
        by_layer = change if change.keys() <= rope.keys() else {"full_attention": change}
        if not by_layer.keys() <= rope.keys():
            raise InputError(f"model.overrides.{key} must name the types of layer to change: {', '.join(rope)}.")
        return dict(rope) | {kind: _with_rope(rope[kind], "rope_parameters", one) for kind, one in by_layer.items()}
    kind = change.get("rope_type") or change.get("type") or rope["rope_type"]
    kept = rope if kind == rope["rope_type"] else {name: rope[name] for name in _KEPT_WITH_ANOTHER_TYPE if name in rope}
    return dict(kept) | change | {"rope_type": kind}


def _with_layer_types(settings: dict[str, Any], config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Fewer layers are the first ones. A stored list would outvote the values from which it was derived."""
    if overrides.keys() & _LAYER_PATTERNS and "layer_types" not in overrides:
        settings = {key: value for key, value in settings.items() if key != "layer_types"}
    layers, before = overrides.get("num_hidden_layers"), getattr(config, "num_hidden_layers", None)
    lists = [
        key for key, value in settings.items() if "layer" in key and isinstance(value, list) and key not in overrides
    ]
    return settings | {
        key: settings[key][:layers] for key in lists if type(layers) is int and len(settings[key]) == before
    }


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and "__float__" not in old:
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
