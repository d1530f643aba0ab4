"""Opens a spec's model and tokenizer."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from everstep.service.spec.foreign_config import describe_foreign
from everstep.service.spec.llama_config import apply_overrides, is_native, read_architecture
from everstep.service.spec.lora import check_tokens_can_be_learnt, with_lora
from everstep.service.spec.schema import ModelSpec
from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data import tokenizer as tokenizers
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.first_weights import base_sha256, check_tied, open_pretrained
from everstep.workers.storage import hub
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.place import Place


def model_files(model: ModelSpec) -> list[Place]:
    """Those in its folder. A hub model has none."""
    files = _present(model.source, ["config.json"])
    if files and model.trust_remote_code:
        files += sorted(files[0].parent.glob("*.py"), key=str)
    if model.init == "pretrained":
        weights = _present(model.source, [hub.SINGLE_FILE])
        if not weights and (index := _present(model.source, [hub.INDEX])):
            weights = index + _present(model.source, hub.indexed_names(index[0]))
        files += weights + _present(model.source, [hub.GENERATION_SETTINGS])
    return files


def tokenizer_files(model: ModelSpec) -> list[Place]:
    return _present(model.tokenizer or model.source, tokenizers.FILES)


def _present(location: str, names: Sequence[str]) -> list[Place]:
    if not hub.is_folder(location):
        return []
    return [file for name in names if (file := hub.find_file(ModelSource(location), name))]


def open_model(spec: ModelSpec) -> ModelConfig:
    source = _find("model.from", spec.source, spec.revision, "config.json", "")
    if source.revision is None and spec.revision != "main":
        raise InputError(f"model.revision is {spec.revision}, but model.from is a folder, which has none. Remove it.")
    stored = hub.read_json_object(hub.require_file(source, "config.json"))
    settings = stored | spec.overrides
    runs_own_code = spec.trust_remote_code and bool(settings.get("auto_map"))
    if is_native(settings) and not runs_own_code:
        settings = apply_overrides(stored, spec.overrides)
        shape = read_architecture(settings)
    else:
        new_values = {key: value for key, value in spec.overrides.items() if key not in stored}
        shape = describe_foreign(settings, new_values, source if runs_own_code else None)
    model = ModelConfig(
        source, spec.init == "pretrained", settings, with_lora(shape, spec.lora) if spec.lora else shape
    )
    if shape.foreign and spec.lora and not model.pretrained:
        raise InputError(f"model.lora needs pretrained weights with a {shape.model_class}. Remove it, or model.init.")
    if model.pretrained and source.revision is None:
        files = open_pretrained(source, model.architecture)
        if "tie_word_embeddings" not in spec.overrides:
            check_tied(files, model.architecture)
    return model


def check_seq_len(model: ModelConfig, seq_len: int) -> None:
    most = model.architecture.foreign and model.architecture.foreign.max_positions
    if most and seq_len > most:
        raise InputError(
            f"data.seq_len is {seq_len}, but the model has learnt only {most} positions. Use at most that."
        )


def check_model_can_learn(model: ModelConfig, data: DataConfig) -> None:
    check_seq_len(model, data.seq_len)
    check_tokens_can_be_learnt(model, data.template_token_ids)


def settled(model: ModelConfig) -> ModelConfig:
    """With what only a run's first start adds."""
    return dataclasses.replace(model, base_sha256=base_sha256(model))


def generation_settings(model: ModelConfig) -> dict[str, Any]:
    """A pretrained model's stop tokens and sampling, which its export keeps."""
    file = hub.find_file(model.source, hub.GENERATION_SETTINGS) if model.pretrained else None
    return hub.read_json_object(file) if file else {}


def open_tokenizer(spec: ModelSpec, model: ModelConfig) -> Tokenizer:
    if spec.tokenizer == tokenizers.BYTES:
        tokenizer = Tokenizer.of_bytes()
    else:
        location = spec.tokenizer or model.source.location
        revision = (model.source.revision if location == model.source.location else None) or "main"
        fix = " Or set model.tokenizer to bytes."
        tokenizer = Tokenizer.load(_find("model.tokenizer", location, revision, tokenizers.DEFINITION, fix))
    if tokenizer.vocab_size > model.architecture.vocab_size:
        raise InputError(
            f"model.tokenizer has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is "
            f"{model.architecture.vocab_size:,}. Use the model's own tokenizer, or raise model.overrides.vocab_size."
        )
    return tokenizer


def _find(field: str, location: str, revision: str, file_name: str, other_fix: str) -> ModelSource:
    if source := hub.pin(location, revision, file_name):
        return source
    if not hub.is_folder(location):
        problem = (
            f"is not a folder, and the hub gave no {file_name} for it at revision {revision} "
            "(the hub must be reachable, and a private model needs HF_TOKEN)"
        )
    elif is_url(location) or os.path.isdir(location):
        problem = f"has no {file_name}"
    else:
        problem = "is not a folder" if os.path.exists(location) else "does not exist"
    raise InputError(
        f"{field}: {location} {problem}. Give a folder that holds {file_name}, or a hub id such as Org/Name.{other_fix}"
    )
