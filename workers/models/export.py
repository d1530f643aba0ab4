"""Turns a checkpoint into a Hugging Face folder, a few million values at a time. No torch."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from everstep.workers.contract.architecture import Lora
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data import tokenizer_files
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.adapter import adapter_settings, adapter_tensors
from everstep.workers.models.adapter_notes import ADAPTER, ADAPTER_CONFIG, ADAPTER_WEIGHTS
from everstep.workers.models.asking import settings_covering
from everstep.workers.models.exported_tensors import ExportedTensor, model_tensors
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.models.trained_weights import TrainedWeights
from everstep.workers.models.weight_files import INDEX, SINGLE_FILE, check_same_base
from everstep.workers.state.catalogue import forget_catalogue
from everstep.workers.state.tensor_files import header_of
from everstep.workers.storage import hub
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath, T
from everstep.workers.storage.paths import storage_path

MAX_FILE_VALUES = 1 << 30
IDENTITY = "everstep.json"
# What an export replaces. transformers would load any of these in place of the new files, or on top of them.
REPLACED = (
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_*", f"{ADAPTER}/*"),
    *(hub.CONFIG, hub.GENERATION_SETTINGS, IDENTITY, *tokenizer_files.FILE_PATTERNS),
)
_STORED_AS = {
    Precision.FP32: ("F32", "float32"),
    Precision.BF16: ("BF16", "bfloat16"),
    Precision.FP16: ("F16", "float16"),
    Precision.FP8: ("BF16", "bfloat16"),
}

OpenWeights = Callable[[], TrainedWeights]


@dataclass(frozen=True)
class ModelFile:
    name: str
    size_bytes: int
    read: Callable[[], Iterator[bytes | memoryview]]


def parse_dtype(name: str | None) -> Precision | None:
    """By the spec's name for it, or by PyTorch's."""
    known = [one for one in _STORED_AS if one is not Precision.FP8 and name in (one, _STORED_AS[one][1])]
    if name is not None and not known:
        raise InputError(f"--dtype is {name}. Use fp32, bf16 or fp16.")
    return known[0] if known else None


def export_model(
    config: RunConfig,
    checkpoint: CheckpointId,
    destination: Path | StoragePath,
    dtype: Precision | None = None,
    averaged_with: Sequence[CheckpointId] = (),
) -> None:
    """Replaces `destination`. A folder appears only once it is whole; in a store, config.json comes last."""
    forget_catalogue()
    _write(model_files(config, checkpoint, dtype, averaged_with), destination)


def export_adapter(config: RunConfig, checkpoint: CheckpointId, destination: Path | StoragePath) -> None:
    forget_catalogue()
    _write(adapter_files(config, checkpoint), destination)


def _write(files: Sequence[ModelFile], destination: Path | StoragePath) -> None:
    with storage_path(destination).replacing_folder() as folder:
        for file in files:
            (folder / file.name).parent.make_folder()
            with (folder / file.name).writing() as sink:
                for chunk in file.read():
                    sink.write(chunk)


def model_files(
    config: RunConfig,
    checkpoint: CheckpointId,
    dtype: Precision | None = None,
    averaged_with: Sequence[CheckpointId] = (),
) -> list[ModelFile]:
    """No weight is read until its file is. `dtype` is by default the training's, and for a merged LoRA its base's."""
    checkpoints, output, shape = [*averaged_with, checkpoint], Output(config.output), config.model.architecture
    tokenizer = Tokenizer.of_run(config)
    open_base = functools.cache(lambda: Pretrained.open(config.model))
    open_weights = functools.partial(TrainedWeights, config, checkpoints, open_base)
    stored_as, torch_name = _STORED_AS[dtype or _usual_dtype(config, open_base)]
    files = _weight_files(model_tensors(config.model, stored_as, open_base, dtype is not None), open_weights)
    if shape.lora and not averaged_with:  # no adapter of that rank gives the mean
        files += [replace(file, name=f"{ADAPTER}/{file.name}") for file in adapter_files(config, checkpoint)]
    for name in shape.code_files:
        if code := hub.find_file(config.model.source, name):  # unless the config names another repository's
            files.append(_small_file(name, code.read_bytes()))
    files += [_small_file(name, content) for name, content in tokenizer.files.items()]
    settings = _settings(config, tokenizer, torch_name)
    generation = _json_file(hub.GENERATION_SETTINGS, _generation_settings(output, settings))
    identity: dict[str, Any] = {"run_id": config.run_id, "step": checkpoint.step, "generation": checkpoint.generation}
    identity |= {"average": [found.step for found in checkpoints]} if averaged_with else {}
    by_name = {file.name: file for file in files}  # a model and its tokenizer may bring the same code
    return [*by_name.values(), generation, _json_file(IDENTITY, identity), _json_file(hub.CONFIG, settings)]


def adapter_files(config: RunConfig, checkpoint: CheckpointId) -> list[ModelFile]:
    """What PEFT loads, with the tokenizer. They need none of the base model's files."""
    shape, lora = config.model.architecture, require_lora(config)
    weights = functools.partial(TrainedWeights, config, [checkpoint], lambda: Pretrained.open(config.model))
    tensors = [ExportedTensor(one.entry, (), one.parameter, one.arrange) for one in adapter_tensors(shape)]
    return [
        _tensor_file(ADAPTER_WEIGHTS, tensors, weights),
        *(_small_file(name, content) for name, content in Tokenizer.of_run(config).files.items()),
        _json_file(ADAPTER_CONFIG, adapter_settings(config.model, lora)),
    ]


def require_lora(config: RunConfig) -> Lora:
    if not (lora := config.model.architecture.lora):
        raise InputError("--adapter is given, but the run does not use model.lora, so it has none. Remove it.")
    return lora


def _usual_dtype(config: RunConfig, open_base: Callable[[], Pretrained]) -> Precision:
    if not (config.model.architecture.lora and config.model.pretrained):
        return config.train.precision
    check_same_base(config.model)
    own = open_base().usual_dtype()
    return next((one for one, (stored_as, _) in _STORED_AS.items() if stored_as == own), Precision.FP32)


def _small_file(name: str, content: bytes) -> ModelFile:
    return ModelFile(name, len(content), lambda: iter([content]))


def _json_file(name: str, content: dict[str, Any]) -> ModelFile:
    return _small_file(name, json.dumps(content, indent=2).encode())


def _settings(config: RunConfig, tokenizer: Tokenizer, dtype: str) -> dict[str, Any]:
    settings = _with_dtype(settings_covering(config.model, config.longest_seq_len), dtype)
    if isinstance(text := settings.get("text_config"), dict) and text.keys() & {"dtype", "torch_dtype"}:
        settings["text_config"] = _with_dtype(text, dtype)
    if not (config.model.unused_tensors and settings.get("architectures")):  # or it is still the whole wrapper
        settings["architectures"] = [config.model.architecture.model_class]
    # Generation must stop at the tokens that ended each document and turn, even if the config came with others.
    if tokenizer.end_id not in _stops(settings):
        settings |= {"eos_token_id": tokenizer.end_id, "bos_token_id": tokenizer.facts.start_id}
    return _stopping_at(config.data.turn_end_ids, settings)


def _with_dtype(settings: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "torch_dtype"} | {"dtype": dtype}


def _generation_settings(output: Output, settings: dict[str, Any]) -> dict[str, Any]:
    own = hub.read_json_object(output.generation_settings) if output.generation_settings.status() else {}
    own = {key: value for key, value in own.items() if key not in ("transformers_version", "_from_model_config")}
    tokens = {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}
    # Its own ids are those of another tokenizer, unless they agree with the run's on some end.
    if not set(_stops(own)) & set(_stops(settings)):
        return own | tokens
    return _stopping_at(_stops(settings), tokens | own)


def _stops(settings: Mapping[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int)]


def _stopping_at(tokens: Sequence[int], settings: dict[str, Any]) -> dict[str, Any]:
    missing = [token for token in tokens if token not in _stops(settings)]
    return settings | {"eos_token_id": [*_stops(settings), *missing]} if missing else settings


def _weight_files(tensors: Sequence[ExportedTensor], open_weights: OpenWeights) -> list[ModelFile]:
    groups = grouped(tensors, lambda tensor: math.prod(tensor.entry.shape), MAX_FILE_VALUES)
    files, weight_map = [], dict[str, str]()
    for number, group in enumerate(groups, 1):
        name = SINGLE_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        files.append(_tensor_file(name, group, open_weights))
        weight_map |= {tensor.entry.name: name for tensor in group}
    if len(groups) > 1:
        total_bytes = sum(tensor.entry.size_bytes for tensor in tensors)
        files.append(_json_file(INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}))
    return files


def _tensor_file(name: str, tensors: Sequence[ExportedTensor], open_weights: OpenWeights) -> ModelFile:
    # The widest values first, as the format has them, so that each tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.entry.size_bytes // max(1, math.prod(tensor.entry.shape)))
    header = header_of([tensor.entry for tensor in tensors])

    def read() -> Iterator[bytes | memoryview]:
        weights = open_weights()
        yield header
        for tensor in tensors:
            yield from tensor.read(weights)

    return ModelFile(name, len(header) + sum(tensor.entry.size_bytes for tensor in tensors), read)


def grouped(items: Sequence[T], size_of: Callable[[T], int], most: int) -> list[list[T]]:
    """In their order. Only a group of one may be larger than `most`."""
    groups: list[list[T]] = [[]]
    held = 0
    for item in items:
        size = size_of(item)
        if groups[-1] and held + size > most:
            groups.append([])
            held = 0
        groups[-1].append(item)
        held += size
    return groups
