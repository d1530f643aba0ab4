"""Applies `model.freeze` and `model.train_only` to a model."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import replace

from everstep.service.spec.fields import shown
from everstep.service.spec.schema import ModelSpec
from everstep.workers.contract.architecture import Architecture, Parameter, adapter_names
from everstep.workers.contract.errors import InputError

_LAYERS = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")


def with_frozen(shape: Architecture, spec: ModelSpec) -> Architecture:
    """Under LoRA, a frozen weight gets no adapter."""
    if not (spec.freeze or spec.train_only):
        return shape
    trained = {found.name for found in shape.parameters() if found.is_trained}
    changing = [found for found in shape.weights if not trained.isdisjoint([found.name, *adapter_names(found.name)])]
    kept = _matching("train_only", spec.train_only, changing, shape) if spec.train_only else set(changing)
    if spec.train_only and len(kept) == len(changing):
        raise InputError("model.train_only matches all that would be trained anyway, so it freezes nothing. Remove it.")
    kept -= _matching("freeze", spec.freeze, [found for found in changing if found in kept], shape)
    if not kept:
        raise InputError(f"model.freeze is {shown(spec.freeze)}, which leaves nothing to train. Freeze less.")
    frozen = set(changing) - kept
    return replace(
        shape, weights=tuple(replace(one, is_trained=False) if one in frozen else one for one in shape.weights)
    )


def _matching(field: str, patterns: Sequence[str], weights: Sequence[Parameter], shape: Architecture) -> set[Parameter]:
    found: set[Parameter] = set()
    for pattern in patterns:
        own = {one for one in weights if any(_matches(pattern, name) for name in shape.names_of(one))}
        if not own:
            layers = ".".join(shape.blocks[0].split(".")[-2:-1])
            known = dict.fromkeys(one.module.rpartition(".")[2] for one in weights)
            raise InputError(
                f"model.{field} has {shown(pattern)}, which matches no weight that would be trained. Use parts of "
                f"modules' paths, with * for any text, or layers such as {layers}.0-{shape.layers - 1}. "
                f"The modules are {', '.join(known)}."
            )
        found |= own
    return found


def _matches(pattern: str, name: str) -> bool:
    """Whether the pattern's parts are some neighbouring parts of the name."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(all(map(_fits, wanted, parts[start:])) for start in range(len(parts) - len(wanted) + 1))


def _fits(wanted: str, part: str) -> bool:
    if span := _LAYERS.fullmatch(wanted):
        return part.isdecimal() and int(span[1]) <= int(part) <= int(span[2])
    return fnmatch.fnmatchcase(part, wanted)
