"""Opens a spec's model and tokenizer."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from everstep.service.runs.adapters import Adapter, open_adapter
from everstep.service.runs.freezing import with_frozen
from everstep.service.runs.lora import check_tokens_can_be_learnt, with_lora
from everstep.service.runs.new_tokens import check_rows_are_trained, grown, with_new_rows
from everstep.service.runs.recipe import with_optimizer, with_scaled_init
from everstep.service.spec.fields import shown
from everstep.service.spec.limits import check_layers
from everstep.service.spec.schema import JobSpec, ModelSpec
from everstep.workers.contract.architecture import BALANCE_SETTINGS, UNTRIED, Architecture, Technique, is_named
from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.tokenizer import BYTES, Tokenizer
from everstep.workers.data.tokenizer_files import DEFINITION, SETTINGS, find_files
from everstep.workers.models.adapter_notes import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from everstep.workers.models.asking import Description, describe, with_saved_names, with_stored_weights
from everstep.workers.models.context_length import stated_length, text_settings
from everstep.workers.models.quantised import without_quantisation
from everstep.workers.models.weight_files import listed_files, open_files
from everstep.workers.storage import hub
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.path import StoragePath

_TIED = "tie_word_embeddings"
# gpt-oss publishes 0.9, switched off. Such a balance loss would outweigh the language model's.
_MOST_DORMANT_BALANCE_WEIGHT = 0.5


def model_files(model: ModelSpec) -> list[StoragePath]:
    """Those in its folder. A hub model has none."""
    if not hub.is_folder(model.source):
        return []
    source = ModelSource(model.source)
    names = [hub.CONFIG, *[hub.GENERATION_SETTINGS, ADAPTER_CONFIG] * (model.init == "pretrained")]
    files = [file for name in names if (file := hub.find_file(source, name))]
    if files and model.trust_remote_code:
        files += sorted(files[0].parent.glob("*.py"), key=str)
    return files + (listed_files(source) if model.init == "pretrained" else [])


def adapter_files(model: ModelSpec) -> list[StoragePath]:
    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if model.adapter and hub.is_folder(model.adapter) else ()
    source = ModelSource(str(model.adapter))
    files = [file for name in names if (file := hub.find_file(source, name))]
    return [*files, *find_files(source).values()] if files else []


def tokenizer_files(model: ModelSpec) -> list[StoragePath]:
    source = ModelSource(model.tokenizer or model.source)
    if not (hub.is_folder(source.location) and (files := list(find_files(source).values()))):
        return []
    code = sorted(files[0].parent.glob("*.py"), key=str) if model.trust_remote_code else []
    return [*files, *code, *filter(None, [hub.find_file(source, hub.CONFIG)])]


def model_source(spec: ModelSpec) -> ModelSource:
    source = hub.pin(spec.source, spec.revision, hub.CONFIG)
    if spec.init == "pretrained" and hub.find_file(source or _unpinned(spec.source, spec.revision), ADAPTER_CONFIG):
        raise InputError(
            f"model.from: {spec.source} holds a PEFT adapter ({ADAPTER_CONFIG}). To go on from it, name it in "
            "model.lora.from, and its base model in model.from."
        )
    if source is None:
        raise _not_found("model.from", spec.source, spec.revision, hub.CONFIG, "")
    if source.revision is None and spec.revision != "main":
        raise InputError(f"model.revision is {spec.revision}, but model.from is a folder, which has none. Remove it.")
    return source


def open_model(spec: ModelSpec) -> ModelConfig:
    """Opens the model. It fetches only the headers of a hub model's safetensors files."""
    source = model_source(spec)
    stored = hub.read_json_object(hub.require_file(source, hub.CONFIG))
    description = _describe(spec, source, stored, spec.overrides)
    model = ModelConfig(source, spec.init == "pretrained", description.settings, description.architecture)
    if model.pretrained:
        files = open_files(source, downloads=False)
        model, has_own_head = with_stored_weights(model, description, files)
        if has_own_head and _TIED not in spec.overrides:  # transformers then leaves the two apart
            description = _describe(spec, source, stored, spec.overrides | {_TIED: False})
            untied = ModelConfig(source, True, description.settings, description.architecture)
            model, _ = with_stored_weights(untied, description, files)
    else:
        model = with_saved_names(model)
    if spec.new_tokens:
        model = _with_new_tokens(model, spec, stored)
    if spec.scaled_init:
        model = replace(model, architecture=with_scaled_init(model))
    adapter = _open_adapter(spec)
    if adapter and not model.pretrained:
        raise InputError("model.lora.from is set, but model.init is random, and an adapter needs its base. Remove one.")
    shape = _as_trained(model.architecture, spec, adapter)
    if adapter:
        adapter.check_fits(shape)
    return replace(model, architecture=shape, adapter=adapter.source if adapter else None)


def _open_adapter(spec: ModelSpec) -> Adapter | None:
    if spec.adapter and (spec.freeze or spec.train_only):
        raise InputError("model.lora.from is set, and all of an adapter trains. Remove model.freeze and train_only.")
    return open_adapter(spec.adapter) if spec.adapter else None


def _with_new_tokens(model: ModelConfig, spec: ModelSpec, stored: Mapping[str, Any]) -> ModelConfig:
    source, rows = tokenizer_source(spec, model.source), model.architecture.vocab_size
    before, after = (
        open_tokenizer(one, source, model.settings) for one in (spec.model_copy(update={"new_tokens": []}), spec)
    )
    if spec.new_tokens == "from_tokenizer" and after.vocab_size <= rows:
        raise InputError(
            f"model.new_tokens is from_tokenizer, but the model has rows for all {after.vocab_size:,} tokens of its "
            "tokenizer. Remove it, or list the tokens to learn."
        )
    ids, settings = sorted(set(after.vocabulary.values()) - set(before.vocabulary.values())), model.settings
    if after.vocab_size > rows:
        untied = {_TIED: False} if stored.get(_TIED) != settings.get(_TIED) and not model.architecture.tied else {}
        settings = _describe(
            spec, model.source, stored, spec.overrides | untied | {"vocab_size": after.vocab_size}
        ).settings
    return with_new_rows(model, ids, settings, max(rows, after.vocab_size))


def _as_trained(shape: Architecture, spec: ModelSpec, adapter: Adapter | None) -> Architecture:
    if lora := spec.lora:
        lora = adapter.completed(lora, shape) if adapter else lora
        tables = [found.module for found in shape.weights if spec.new_tokens and shape.has_a_row_for_each_token(found)]
        modules = [
            *lora.train_modules,
            *(one for one in dict.fromkeys(tables) if not is_named(one, lora.train_modules)),
        ]
        shape = with_lora(shape, lora.model_copy(update={"train_modules": modules}))
    shape = with_frozen(shape, spec)
    if spec.new_tokens:
        check_rows_are_trained(shape)
    return shape


def open_trained_model(spec: JobSpec) -> ModelConfig:
    """With each parameter's optimizer."""
    model = open_model(spec.model)
    return replace(model, architecture=with_optimizer(model.architecture, spec.train))


def shape_of(job: JobSpec) -> Architecture:
    """From its config alone."""
    source = model_source(spec := job.model)
    shape = _describe(
        spec, source, hub.read_json_object(hub.require_file(source, hub.CONFIG)), spec.overrides
    ).architecture
    shape = grown(shape, shape.vocab_size + len(spec.new_tokens)) if isinstance(spec.new_tokens, list) else shape
    return with_optimizer(_as_trained(shape, spec, _open_adapter(spec)), job.train)


def _describe(
    spec: ModelSpec, source: ModelSource, stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Description:
    check_layers(stored, f"model.from: {hub.CONFIG}")
    stored = without_quantisation(stored)
    settings = {**stored, **overrides}
    if settings.get("transformers_weights"):
        raise InputError("model.from: config.json has transformers_weights. Give the weights their usual file names.")
    runs_own_code = spec.trust_remote_code and bool(settings.get("auto_map"))
    found = describe(stored, overrides, source if runs_own_code else None, spec.init == "pretrained")
    experts = found.architecture.experts
    is_asked_for = text_settings(found.settings).get("output_router_logits") or any(
        name in str(overrides) for name in BALANCE_SETTINGS
    )
    if experts and (experts.balance_weight or 0) > _MOST_DORMANT_BALANCE_WEIGHT and not is_asked_for:
        return replace(found, architecture=replace(found.architecture, experts=replace(experts, balance_weight=0)))
    return found


def check_seq_len(model: ModelConfig, seq_len: int) -> None:
    most = model.architecture.max_positions
    if most and seq_len > most:
        raise InputError(
            f"data.seq_len is {seq_len}, but the model has learnt only {most} positions. Use at most that."
        )


def model_notices(model: ModelConfig, seq_len: int) -> list[str]:
    shape, notices = model.architecture, _seq_len_notices(model, seq_len)
    if (reason := shape.support.refusal_of(Technique.TP) or "").startswith(UNTRIED):
        notices.append(f"The model gets only data parallelism and transformers' own kernels, since {reason}.")
    if model.adapter and Path(model.adapter.base).name not in ("", Path(model.source.location).name):
        notices.append(
            f"model.lora.from was trained on {shown(model.adapter.base)}. Check that model.from is that model."
        )
    for name in BALANCE_SETTINGS:
        if shape.experts and shape.experts.balance_weight == 0 and (weight := text_settings(model.settings).get(name)):
            notices.append(
                f"The model's {name} of {weight} would outweigh its loss, and its output_router_logits is off, so no "
                f"balance loss is added. To add one, set {name} in model.overrides."
            )
    return notices


def _seq_len_notices(model: ModelConfig, seq_len: int) -> list[str]:
    known = stated_length(model.settings)
    if not (model.pretrained and 0 < known < seq_len):
        return []
    return [
        f"data.seq_len is {seq_len:,}, but the model was made for {known:,} positions. It can compute longer rows, but "
        "has not learnt them. To extend its context, set RoPE scaling and max_position_embeddings in model.overrides."
    ]


def check_model_can_learn(model: ModelConfig, data: DataConfig) -> None:
    check_seq_len(model, data.seq_len)
    check_tokens_can_be_learnt(model, data.template_token_ids)


def generation_settings(model: ModelConfig) -> dict[str, Any]:
    """A pretrained model's stop tokens and sampling, which its export keeps."""
    file = hub.find_file(model.source, hub.GENERATION_SETTINGS) if model.pretrained else None
    return hub.read_json_object(file) if file else {}


def tokenizer_source(spec: ModelSpec, model: ModelSource) -> ModelSource | None:
    """None for the tokenizer of bytes."""
    location, revision = spec.tokenizer or model.location, spec.tokenizer_revision
    if revision != "main" and (spec.tokenizer in (None, BYTES) or hub.is_folder(location)):
        raise InputError(f"model.tokenizer_revision is {revision}, but model.tokenizer is no hub id. Remove it.")
    if spec.tokenizer == BYTES:
        return None
    if location == model.location and revision == "main":
        return model
    for name in (DEFINITION, SETTINGS, hub.CONFIG):
        if source := hub.pin(location, revision, name):
            return source
    raise _not_found("model.tokenizer", location, revision, DEFINITION, " Or set model.tokenizer to bytes.")


def open_tokenizer(spec: ModelSpec, source: ModelSource | None, settings: Mapping[str, Any]) -> Tokenizer:
    added = spec.new_tokens if isinstance(spec.new_tokens, list) else []
    if source is None:
        return Tokenizer.of_bytes(settings, added)
    return Tokenizer.load(source, settings, spec.trust_remote_code, added)


def check_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    """An added token may lie beyond the embedding, as Gemma 3's image token does, so long as the data has none."""
    if max(tokenizer.plain_vocab_size, tokenizer.end_id + 1) > vocab_size:
        raise InputError(
            f"model.tokenizer has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is "
            f"{vocab_size:,}. Use the model's own tokenizer, or set model.new_tokens to from_tokenizer."
        )


def _unpinned(location: str, revision: str) -> ModelSource:
    return ModelSource(location, None if hub.is_folder(location) else revision)


def _not_found(field: str, location: str, revision: str, file_name: str, other_fix: str) -> InputError:
    if not hub.is_folder(location):
        problem = (
            f"is not a folder, and the hub gave no {file_name} for it at revision {revision} "
            "(a private model needs HF_TOKEN)"
        )
    elif is_url(location) or os.path.isdir(location):
        problem = f"has no {file_name}"
    else:
        problem = "is not a folder" if os.path.exists(location) else "does not exist"
    return InputError(
        f"{field}: {location} {problem}. Give a folder that holds {file_name}, or a hub id such as Org/Name.{other_fix}"
    )
