"""Turns the model of a run.json of format 3 into today's."""

import dataclasses
from typing import Any

from everstep.workers.contract.architecture import Lora, Refusal, Role, Support, Technique
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.models.asking import describe, with_saved_names

_KEPT = (
    "model_class",
    "tied",
    "vocab_size",
    "hidden_size",
    "mlp_size",
    "heads",
    "kv_heads",
    "head_size",
    "init_std",
    "lora",
)
_KEPT_OF_OTHERS = (
    "embedding",
    "head",
    "base_prefix",
    "blocks",
    "has_dropout",
    "max_positions",
    "code_files",
    "idle_parameters",
)


def todays_model(plain: dict[str, Any]) -> dict[str, Any]:
    old = plain["architecture"]
    return plain | {"architecture": _as_it_was_listed(old)} if old.get("foreign") else plain | _described(plain)


def _described(plain: dict[str, Any]) -> dict[str, Any]:
    """Of one that Everstep's own decoder ran. Its files, if it had any, had the names that transformers saves."""
    shape = describe(plain["settings"], {}, None, plain["pretrained"]).architecture
    shape = dataclasses.replace(shape, lora=from_plain(Lora, plain["architecture"].get("lora")))
    model = with_saved_names(ModelConfig(ModelSource(**plain["source"]), plain["pretrained"], plain["settings"], shape))
    return {
        name: value for name, value in dataclasses.asdict(model).items() if name in ("architecture", "stored_parts")
    }


def _as_it_was_listed(old: dict[str, Any]) -> dict[str, Any]:
    """It goes on with the techniques that it had, so nothing needs to be asked, not even of its own code."""
    listed = old["foreign"]
    role = Role.TRANSPOSED_LINEAR if listed["are_linears_transposed"] else Role.LINEAR
    weights = [
        {key: value for key, value in found.items() if key != "expert"}
        | {"role": role if found["name"].removesuffix(".weight") in listed["linears"] else Role.OTHER}
        for found in listed["parameters"]
    ]
    reason = "its run began under an earlier release. Fork the run"
    refusals = tuple(Refusal(one, reason) for one in Technique if one not in (Technique.ZERO3, Technique.FULL))
    kept = {name: old[name] for name in _KEPT} | {name: listed[name] for name in _KEPT_OF_OTHERS if name in listed}
    return kept | {"weights": weights, "support": dataclasses.asdict(Support(refusals=refusals))}
