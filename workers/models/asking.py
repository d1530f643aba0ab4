"""Asks transformers, in a subprocess, what a config builds and where a model's files hold its parameters."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelConfig, ModelSource, StoredPart
from everstep.workers.contract.errors import InputError
from everstep.workers.models.context_length import covering_as_written, stated_length
from everstep.workers.models.pretrained import Pretrained, narrowed, parameter_box, read_part, whole_part, wrong_shape
from everstep.workers.models.quantised import Tensors
from everstep.workers.processes.calls import CallError, call
from everstep.workers.state.tensor_files import WeightFile
from everstep.workers.storage import hub_access
from everstep.workers.storage.answers import cached_answer
from everstep.workers.storage.locations import is_url

_PATIENCE_SECONDS = 300
_MAX_LAYERS = 4096
_LARGEST_SIZE = 1 << 24
_SIZE = re.compile(
    r"(num_hidden|num|n)_layers?|(num_attention|num_key_value|n)_heads?|(hidden|vocab)_size|n_embd|d_model"
)
_COMPARED_ROWS = 512
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")

Parts = dict[str, list[StoredPart] | None]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]
    architecture: Architecture
    unused: tuple[str, ...] = ()  # parameters that text gives no gradient
    is_text_model_of_a_wrapper: bool = False


def describe(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], code_source: ModelSource | None, is_pretrained: bool
) -> Description:
    if code_source and is_url(code_source.location):
        raise InputError("model.trust_remote_code needs model.from to be a folder or a hub id. Copy the model to one.")
    _check_values({**stored, **overrides})
    settings = _ask("models.describe:settings_of", code_source, stored, overrides, code_source)
    # Models that differ only in size shrink to the same, and share the probe's answer.
    shrunken = _ask("probe.shrink:shrunken_settings", code_source, settings, code_source)
    support = _ask("probe.support:find_support", code_source, shrunken, code_source)
    answer = _ask("models.describe:describe", code_source, settings, code_source, is_pretrained, support)
    return from_plain(Description, answer | {"settings": settings})


def settings_covering(model: ModelConfig, length: int) -> dict[str, Any]:
    """Its settings, with a context of at least that length wherever that changes nothing else.

    It runs none of a model's own code, since whoever exports a run need not have the right to.
    """
    if stated_length(model.settings) >= length:
        return model.settings
    if model.code_source:
        return covering_as_written(model.settings, length)
    return dict(_ask("models.describe:with_context", None, model.settings, length))


def with_saved_names(model: ModelConfig) -> ModelConfig:
    """For a model that has no files: the tensors that transformers would save."""
    parts = _traced(model, None)
    return replace(model, stored_parts=_mapped(model.architecture, parts, is_all=False))


def with_stored_weights(
    model: ModelConfig, description: Description, files: Sequence[WeightFile]
) -> tuple[ModelConfig, bool]:
    """Also says whether the files hold a head that differs from the embedding to which the config ties it."""
    shape, tensors = model.architecture, Tensors(files)
    parts = _traced(model, {name: entry.shape for name, entry in tensors.entries.items()})
    head = parts.get(shape.head) if shape.tied and shape.head != shape.embedding else None
    if head and shape.embedding not in parts:
        parts[shape.embedding] = [replace(part, parameter=shape.embedding) for part in head]
    # A buffer that the files lack keeps the value that the model gives it.
    shape = replace(shape, weights=tuple(found for found in shape.weights if found.is_trained or found.name in parts))
    if odd := next((found.name for found in shape.weights if found.name in parts and not parts[found.name]), None):
        raise InputError(
            f"model.from: transformers rearranges {odd} as it loads it, in a way that is not supported yet. "
            "Use another model, or set model.init to random."
        )
    # A wrapper's other parts are copied, since its config goes on naming them.
    read = {part.tensor for name, found in parts.items() if name not in description.unused for part in found or ()}
    unused = {part.tensor for name in description.unused for part in parts.get(name) or ()}
    others = [
        name
        for name in tensors.entries
        if name not in read and (name in unused or description.is_text_model_of_a_wrapper)
    ]
    model = replace(
        model, architecture=shape, stored_parts=_mapped(shape, parts, bool(others)), unused_tensors=tuple(others)
    )
    Pretrained(model, files)
    return model, bool(head) and not _are_equal(tensors, (head or [])[0], (parts[shape.embedding] or [])[0])


def _mapped(shape: Architecture, parts: Parts, is_all: bool) -> tuple[StoredPart, ...]:
    """Without `is_all`, not those of a parameter that is stored whole under its name."""
    mapped: list[StoredPart] = []
    for found in shape.weights:
        own, whole = parts.get(found.name) or [], whole_part(found.name, found.in_module(found.shape))
        if is_all or own not in ([whole], [replace(whole, tensor=found.name.removeprefix(f"{shape.base_prefix}."))]):
            mapped += _folded(own)
    return tuple(mapped)


def _folded(parts: Iterable[StoredPart]) -> Iterator[StoredPart]:
    """DeepSeek-V3 has 45,000 tensors, and each launch would carry a part for each."""

    def pattern(part: StoredPart) -> StoredPart:
        name = _EXPERT_NUMBER.sub("{}", part.tensor, 1)
        is_own = "{" not in part.tensor and name != part.tensor and name.format(part.offset[0]) == part.tensor
        return replace(part, tensor=name, offset=(0, *part.offset[1:])) if is_own else part

    for first, run in itertools.groupby(sorted(parts, key=lambda part: (pattern(part).tensor, part.offset)), pattern):
        members = list(run)
        is_run = len(members) > 1 and [part.offset[0] for part in members] == list(range(len(members)))
        yield from [replace(first, count=len(members))] if is_run else members


def _are_equal(tensors: Tensors, one: StoredPart, other: StoredPart) -> bool:
    if one.shape != other.shape:
        return False
    rows = parameter_box(one).narrow(0, range(min(_COMPARED_ROWS, one.shape[0])))
    first, second = (read_part(tensors, narrowed(part, rows)) for part in (one, other))
    return np.array_equal(first, second, equal_nan=True)


def _traced(model: ModelConfig, shapes: Shapes | None) -> Parts:
    answer = _ask("models.conversions:trace_loading", model.code_source, model.settings, model.code_source, shapes)
    for name in (found.name for found in model.architecture.weights if found.name in answer["misfits"]):
        found, wanted = answer["misfits"][name]
        raise wrong_shape(model, name, tuple(found), tuple(wanted))
    return {name: parts and [from_plain(StoredPart, part) for part in parts] for name, parts in answer["parts"].items()}


def _check_values(settings: Mapping[str, Any]) -> None:
    """What transformers would accept, or take minutes over, and a shrunken copy would not show."""
    for key, value in settings.items():
        most = _MAX_LAYERS if "layer" in key and "size" not in key else _LARGEST_SIZE
        if (
            _SIZE.fullmatch(key)
            and value is not None
            and not isinstance(value, list)
            and not (type(value) is int and 0 < value <= most)
        ):
            raise InputError(
                f"model.from: {key} is {json.dumps(value)[:80]}, but must be a whole number from 1 to {most:,}."
            )
        if isinstance(value, float) and math.isnan(value):
            raise InputError(f"model.from: {key} is NaN. Give a number.")
        if key == "text_config" and isinstance(value, dict):
            _check_values(value)
    heads, groups = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if type(heads) is type(groups) is int and heads % groups:
        raise InputError(
            f"model.from: num_key_value_heads {groups} does not divide num_attention_heads {heads}. Correct it."
        )


def _ask(function: str, code_source: ModelSource | None, *arguments: object) -> Any:
    def ask() -> Any:
        environment = hub_access.environment() if code_source else None
        try:
            name = f"everstep.workers.{function}"
            return call(name, *arguments, timeout_seconds=_PATIENCE_SECONDS, with_torch=True, environment=environment)
        except CallError as error:
            if function.startswith("probe.support"):
                raise InputError(f"model.from: its probe was cut short ({error}). Try again.") from error
            raise InputError(f"model.from: transformers cannot build it ({error}). Correct config.json.") from error

    # A model's own code may have been edited.
    return ask() if code_source else cached_answer("transformers", [function, *arguments], ask)
