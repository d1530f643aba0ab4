"""Asks transformers, in a subprocess, what a config builds and where a model's files hold its parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelConfig, ModelSource, StoredPart
from everstep.workers.contract.errors import InputError
from everstep.workers.models.pretrained import (
    Pretrained,
    misfit,
    narrowed,
    parameter_box,
    read_part,
    tensor_box,
    whole_part,
)
from everstep.workers.processes.calls import CallError, call
from everstep.workers.state.pieces import Piece
from everstep.workers.state.tensor_files import WeightFile
from everstep.workers.storage import hub_access
from everstep.workers.storage.answers import cached_answer
from everstep.workers.storage.locations import is_url

_PATIENCE_SECONDS = 180
_MAX_LAYERS = 4096
_COMPARED_ROWS = 512

Parts = dict[str, list[StoredPart] | None]


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]
    architecture: Architecture
    unused: tuple[str, ...] = ()  # parameters that text gives no gradient
    is_text_model_of_a_wrapper: bool = False


def describe_foreign(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], code_source: ModelSource | None, is_pretrained: bool
) -> Description:
    if code_source and is_url(code_source.location):
        raise InputError("model.trust_remote_code needs model.from to be a folder or a hub id. Copy the model to one.")
    for key, value in _items({**stored, **overrides}):
        if "layer" in key and "size" not in key and type(value) is int and value > _MAX_LAYERS:
            raise InputError(f"model.from: {key} is {value}, and may be {_MAX_LAYERS:,} at most. Correct it.")
    return from_plain(
        Description, _ask("describe:describe", code_source, stored, overrides, code_source, is_pretrained)
    )


def with_stored_weights(
    model: ModelConfig, description: Description, files: Sequence[WeightFile]
) -> tuple[ModelConfig, bool]:
    """Also says whether the files hold a head that differs from the embedding to which the config ties it."""
    shape, holders = model.architecture, {name: file for file in files for name in file.tensors}
    shapes = {name: file.tensors[name].shape for name, file in holders.items()}
    needed = {parameter.name: parameter.shape for parameter in shape.base_parameters()}
    if shape.foreign:
        parts = _traced(model, shapes, needed)
    elif needed.keys() <= shapes.keys():  # the native decoder's names are those under which its families are published
        parts = {name: [whole_part(name, shapes[name])] for name in shapes}
        parts |= {name: [whole_part(name, needed[name])] for name in needed}
    else:
        parts = _under_native_names(model, shapes, needed)
    head = parts.get(shape.head) if shape.tied and shape.head != shape.embedding else None
    if head and shape.embedding not in parts:
        parts[shape.embedding] = [replace(part, parameter=shape.embedding) for part in head]
    if shape.foreign:  # a buffer that the files lack keeps the value that the model gives it
        kept = tuple(found for found in shape.foreign.parameters if found.is_trained or found.name in parts)
        shape = replace(shape, foreign=replace(shape.foreign, parameters=kept))
    if odd := next((name for name in needed if name in parts and not parts[name]), None):
        raise InputError(
            f"model.from: transformers rearranges {odd} as it loads it, in a way that is not supported yet. "
            "Use another model, or set model.init to random."
        )
    # A wrapper's other parts are copied, since its config goes on naming them.
    read = {part.tensor for name, found in parts.items() if name not in description.unused for part in found or ()}
    unused = {part.tensor for name in description.unused for part in parts.get(name) or ()}
    others = [
        name for name in shapes if name not in read and (name in unused or description.is_text_model_of_a_wrapper)
    ]
    prefix = f"{shape.foreign.base_prefix if shape.foreign else 'model'}."
    mapped = (
        part
        for name, size in needed.items()
        for part in parts.get(name) or ()
        if others or not _is_whole(part, size, (name, name.removeprefix(prefix)))
    )
    model = replace(model, architecture=shape, stored_parts=tuple(mapped), unused_tensors=tuple(others))
    Pretrained(model, files)
    return model, bool(head) and not _are_equal(holders, (head or [])[0], (parts[shape.embedding] or [])[0])


def _is_whole(part: StoredPart, shape: tuple[int, ...], names: Sequence[str]) -> bool:
    return any(part == replace(whole_part(part.parameter, shape), tensor=name) for name in names)


def _are_equal(holders: Mapping[str, WeightFile], one: StoredPart, other: StoredPart) -> bool:
    if one.shape != other.shape:
        return False
    rows = parameter_box(one).narrow(0, range(min(_COMPARED_ROWS, one.shape[0])))
    first, second = (read_part(holders[part.tensor], narrowed(part, rows)) for part in (one, other))
    return np.array_equal(first, second, equal_nan=True)


def _traced(model: ModelConfig, shapes: Mapping[str, tuple[int, ...]], needed: Mapping[str, object]) -> Parts:
    foreign = model.architecture.foreign
    code_source = model.source if foreign and foreign.code_files else None
    answer = _ask("conversions:trace_loading", code_source, model.settings, code_source, shapes)
    for name, (found, wanted) in answer["misfits"].items():
        if name in needed or not foreign:
            raise misfit(model.source.location, f"have {name} as {tuple(found)}, but its config needs {tuple(wanted)}")
    return {name: parts and [from_plain(StoredPart, part) for part in parts] for name, parts in answer["parts"].items()}


def _under_native_names(
    model: ModelConfig, shapes: Mapping[str, tuple[int, ...]], needed: Mapping[str, tuple[int, ...]]
) -> Parts:
    """Such as of fused experts. Both the files and the native parameters are traced to transformers' own."""
    stored = _traced(model, shapes, needed)
    parts: dict[str, list[StoredPart]] = {}
    for name, natives in _traced(model, needed, needed).items():
        for native in natives or ():
            for found in stored.get(name) or ():
                if shared := parameter_box(found).overlap(parameter_box(native)):
                    parts.setdefault(native.tensor, []).append(_composed(narrowed(native, shared), found, shared))
    head = model.architecture.head
    return {**({head: stored[head]} if head in stored else {}), **parts}


def _composed(native: StoredPart, found: StoredPart, shared: Piece) -> StoredPart:
    box, dims = tensor_box(native), dict(zip(native.tensor_dims, found.tensor_dims, strict=True))
    in_order = tuple(dims.get(dim) for dim in range(len(box.shape)))
    return replace(
        narrowed(found, shared), parameter=box.name, offset=box.offset, shape=box.shape, tensor_dims=in_order
    )


def _items(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _items(value) if isinstance(value, dict) else [(str(key), value)]


def _ask(function: str, code_source: ModelSource | None, *arguments: object) -> Any:
    def ask() -> Any:
        environment = hub_access.environment() if code_source else None
        try:
            name = f"everstep.workers.models.{function}"
            return call(name, *arguments, timeout_seconds=_PATIENCE_SECONDS, with_torch=True, environment=environment)
        except CallError as error:
            raise InputError(f"model.from: transformers cannot build it ({error}). Correct config.json.") from error

    # A model's own code may have been edited.
    return ask() if code_source else cached_answer("transformers", [function, *arguments], ask)
