"""Opens the PEFT adapter that `model.lora.from` names, and refuses one that Everstep's LoRA would compute otherwise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from everstep.service.spec.fields import shown
from everstep.service.spec.schema import LoraSpec
from everstep.workers.contract.architecture import Architecture, Parameter, adapter_names, can_adapt
from everstep.workers.contract.config import AdapterSource, ModelConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.fingerprints import fingerprints
from everstep.workers.data.summary import listed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.data.tokenizer_files import find_files
from everstep.workers.models.adapter import adapter_tensors, peft_name
from everstep.workers.models.adapter_notes import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from everstep.workers.models.weight_files import open_adapter_file
from everstep.workers.state.pieces import Piece
from everstep.workers.state.tensor_files import STORED_AS, WeightFile
from everstep.workers.storage import hub

# Each changes what the adapter's tensors mean.
_VARIANTS = (
    *("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "lora_bias", "use_qalora", "megatron_config"),
    *("alora_invocation_tokens", "arrow_config", "trainable_token_indices", "use_bdlora"),
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # of init_lora_weights
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and name the result in model.from."
_COMPARED_ROWS = 512


@dataclass(frozen=True)
class Adapter:
    source: AdapterSource
    settings: Mapping[str, Any]
    file: WeightFile

    def completed(self, spec: LoraSpec, shape: Architecture) -> LoraSpec:
        """With the adapter's own rank, alpha and modules."""
        rank, alpha = self.settings["r"], self.settings["lora_alpha"]
        alpha *= math.sqrt(rank) if self.settings.get("use_rslora") else 1  # which divides by the rank's root
        for field, own in (("rank", rank), ("alpha", alpha)):
            if (given := getattr(spec, field)) not in ("auto", own):
                raise InputError(f"model.lora.{field} is {given:g}, but that of model.lora.from is {own:g}. Remove it.")
        linears = [found for found in shape.weights if can_adapt(found)]
        adapted = [one.module for one in linears if self._has(adapter_names(one.name)[0], one.is_expert)]
        whole = [one.module for one in shape.weights if any(self._has(name) for name in shape.names_of(one))]
        if not adapted:
            raise self._misfit(f"its tensors, such as {next(iter(self.file.tensors), 'none')}, are for other layers")
        values = {"rank": rank, "alpha": alpha, "train_modules": [*spec.train_modules, *dict.fromkeys(whole)]}
        return spec.model_copy(
            update=values | {"targets": _shortest(adapted, linears)} if spec.targets == "auto" else values
        )

    def check_fits(self, shape: Architecture) -> None:
        """Each of its tensors must become a trained parameter's first value."""
        wanted = {tensor.entry.name: tensor.entry.shape for tensor in adapter_tensors(shape)}
        if others := [name for name in self.file.tensors if name not in wanted]:
            raise self._misfit(f"it has {listed(others)}, which this run would not train")
        for name, entry in self.file.tensors.items():
            twin = name.replace(".lora_A.", ".lora_B.") if ".lora_A." in name else name.replace(".lora_B.", ".lora_A.")
            if twin not in self.file.tensors or entry.dtype not in STORED_AS:
                problem = f"has {name} as {entry.dtype}" if twin in self.file.tensors else f"lacks {twin}"
                raise InputError(f"model.lora.from: {self.source.place.location} {problem}. Save the adapter again.")
            if entry.shape != wanted[name]:
                is_grown = name in map(peft_name, (shape.embedding, shape.head)) and entry.shape[1:] == wanted[name][1:]
                fix = " If it has more tokens, list them in model.new_tokens." * is_grown
                raise self._misfit(f"it has {name} as {entry.shape}, and not {wanted[name]}", fix)
        if shape.tied and not self._keeps_tie(shape):
            raise InputError(
                f"model.lora.from: {self.source.place.location} has trained the embedding and the head apart, which "
                f"this model ties. {_MERGE_IT}"
            )

    def _keeps_tie(self, shape: Architecture) -> bool:
        names = [peft_name(name) for name in (shape.embedding, shape.head) if self._has(name)]
        if len(names) < 2:
            return not names or bool(self.settings.get("ensure_weight_tying"))
        wholes = (Piece.whole(name, self.file.tensors[name].shape) for name in names)
        embedding, head = (self.file.read(one.narrow(0, range(one.shape[0])[:_COMPARED_ROWS])) for one in wholes)
        return np.array_equal(embedding, head)

    def _has(self, parameter: str, is_of_experts: bool = False) -> bool:
        return peft_name(parameter, is_of_experts) in self.file.tensors

    def _misfit(self, problem: str, other_fix: str = "") -> InputError:
        return InputError(
            f"model.lora.from: {self.source.place.location} does not fit this model: {problem}. Name its own base "
            f"model, {shown(self.source.base)}, in model.from, and leave out model.lora.targets.{other_fix}"
        )


def open_adapter(location: str) -> Adapter:
    if not (place := hub.pin(location, "main", ADAPTER_CONFIG)):
        raise InputError(
            f"model.lora.from: {location} has no {ADAPTER_CONFIG}. Give a folder or a hub id with a PEFT adapter, "
            "such as the model/adapter folder of a run's output."
        )
    settings = hub.read_json_object(hub.require_file(place, ADAPTER_CONFIG))
    odd = ["peft_type"] * (settings.get("peft_type") != "LORA") + [name for name in _VARIANTS if settings.get(name)]
    for name in odd + ["init_lora_weights"] * (settings.get("init_lora_weights") not in _KEEP_THE_BASE):
        raise InputError(
            f"model.lora.from: {location} has {name} {shown(settings.get(name))}, and Everstep has plain LoRA only. "
            f"{_MERGE_IT}"
        )
    for name, kinds in (("r", (int,)), ("lora_alpha", (int, float))):
        if not (type(settings.get(name)) in kinds and 0 < settings[name] < 2**31):
            raise InputError(
                f"model.lora.from: {location} has {name} {shown(settings.get(name))}. Repair {ADAPTER_CONFIG}."
            )
    file = open_adapter_file(place)
    sha256 = "" if place.revision else fingerprints([str(hub.require_file(place, ADAPTER_WEIGHTS))])[0].sha256
    return Adapter(AdapterSource(place, sha256, str(settings.get("base_model_name_or_path") or "")), settings, file)


def check_adapters_tokens(model: ModelConfig, tokenizer: Tokenizer, trusts_code: bool) -> None:
    """If it comes with a tokenizer, and has trained rows of tokens, those must be the same tokens in this run."""
    if not (model.adapter and find_files(place := model.adapter.place)):
        return
    shape, tensors = model.architecture, open_adapter_file(place).tensors
    if any(peft_name(name) in tensors for name in (shape.embedding, shape.head)):
        own, theirs = tokenizer.added_tokens(), Tokenizer.load(place, model.settings, trusts_code).added_tokens()
        if others := [text for number, text in sorted(theirs.items()) if own.get(number) != text]:
            raise InputError(
                f"model.lora.from: {place.location} has trained tokens that this run lacks, or has at other ids: "
                f"{listed(others)}. List them in model.new_tokens, in that order."
            )


def _shortest(modules: list[str], linears: list[Parameter]) -> list[str]:
    """Their last names, unless those would stand for others too."""
    names = dict.fromkeys(module.rpartition(".")[2] for module in modules)
    are_all = {one.module for one in linears if one.module.rpartition(".")[2] in names} == set(modules)
    return list(names if are_all else dict.fromkeys(modules))
