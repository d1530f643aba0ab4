"""Makes an export's config.json state a context that is as long as the rows that were trained. No torch."""

from collections.abc import Mapping
from typing import Any

from everstep.workers.models.overrides import with_overrides

_LENGTH = "max_position_embeddings"
_STORED_LENGTHS = (_LENGTH, "n_positions")
_UNSCALED = {"default", "linear", "proportional"}  # types of RoPE that read no length
_FROM_ORIGINAL_LENGTH = {"yarn", "longrope", "llama3"}


def text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    return text if isinstance(text := settings.get("text_config"), dict) else settings


def stated_length(settings: Mapping[str, Any]) -> int:
    """0 if config.json leaves it to the family."""
    text = text_settings(settings)
    return next((text[name] for name in _STORED_LENGTHS if type(text.get(name)) is int), 0)


def covering_as_written(settings: Mapping[str, Any], length: int) -> dict[str, Any]:
    """For a model with its own code, which may derive any scaling from the length."""
    text = text_settings(settings)
    ropes = [text[name] for name in ("rope_scaling", "rope_parameters") if text.get(name)]
    is_scaled = any(
        not isinstance(one, dict) or one.get("rope_type", one.get("type")) not in _UNSCALED for one in ropes
    )
    if is_scaled or not 0 < stated_length(settings) < length:
        return dict(settings)
    longer = dict(text) | {name: length for name in _STORED_LENGTHS if name in text}
    return longer if text is settings else dict(settings) | {"text_config": longer}


def covering(settings: Mapping[str, Any], config: Any, length: int) -> dict[str, Any]:
    """`config` is what transformers makes of `settings`. The model goes on computing the same."""
    text = config.get_text_config(decoder=True)
    known = getattr(text, _LENGTH, None)
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer = {None: rope} if "rope_type" in rope else {kind: one for kind, one in rope.items() if one}
    scaled = {kind: dict(one) for kind, one in by_layer.items() if one.get("rope_type", "default") not in _UNSCALED}
    # Dynamic scaling begins at that length and has no other name for it.
    is_fixed = any(one["rope_type"] not in _FROM_ORIGINAL_LENGTH for one in scaled.values())
    if type(known) is not int or not 0 < known < length or is_fixed:
        return dict(settings)
    for one in scaled.values():  # what they would otherwise derive from the new length
        original = one.setdefault(f"original_{_LENGTH}", known)
        one["factor"] = one.get("factor") or known / original
    pinned = {"rope_parameters": scaled.get(None, scaled)} if scaled else {}
    return with_overrides(settings, config, {_LENGTH: length} | pinned)
