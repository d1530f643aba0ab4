"""Builds a model that the native decoder does not cover, through transformers."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.parallel.torch_private import initialise_module
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values


def build(model: ModelConfig) -> Any:
    assert model.architecture.foreign
    return build_from(model.settings, model.source if model.architecture.foreign.code_files else None)


def build_from(settings: Mapping[str, Any], code_source: ModelSource | None) -> Any:
    """Its parameters are on the meta device. Its buffers, which it computes as it is built, are real."""
    import transformers  # slow to import

    options = _options(code_source)
    config = config_from(settings, code_source)
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)  # type: ignore[no-untyped-call]


def config_from(settings: Mapping[str, Any], code_source: ModelSource | None) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings if code_source else _without_kernels(settings)))
        if not code_source:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        location, revision = code_source.location, code_source.revision
        found = transformers.AutoConfig.from_pretrained(location, revision=revision, **_options(code_source))
        config = type(found).from_pretrained(folder)
    config.name_or_path = location
    return config


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each once, under its first name. A buffer of whole numbers is a constant, which the model makes itself."""
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def draw(config: ModelConfig, seed: int, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Values]]:
    """By the model's own rules, one block at a time, each from a random stream of its own."""
    assert config.architecture.foreign
    model, pieces = build(config), {piece.name: piece for piece in wanted}
    for path in [*config.architecture.foreign.blocks, ""]:
        part = model.get_submodule(path)
        part.to_empty(device="cpu")
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(seed_of(seed, path))
            for parameter in part.parameters():  # for any that its rules pass over
                parameter.normal_(std=config.architecture.init_std)
            part.apply(lambda module: initialise_module(model, module))
        for name, tensor in part.state_dict(prefix=f"{path}." if path else "").items():
            if piece := pieces.get(name):
                yield piece, torch.atleast_1d(tensor)[piece.within(Piece.whole(name, piece.global_shape))].numpy()
        if path:
            model.set_submodule(path, nn.Identity())


def draw_whole(config: ModelConfig, seed: int, wanted: Sequence[Piece]) -> dict[str, Values]:
    """For an export, which loads no torch itself."""
    return {piece.name: values for piece, values in draw(config, seed, wanted)}


def seed_of(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:7])


def _options(code_source: ModelSource | None) -> dict[str, Any]:
    return {"trust_remote_code": True, "code_revision": code_source.revision} if code_source else {}


def _without_kernels(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Such a value may name code on the hub. It chooses how a model is computed, and not what."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "_implementation" not in str(key)
    }


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:  # as is one that is being tied
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
