"""Builds a model through transformers, with its parameters on the meta device."""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from everstep.workers.contract.architecture import OWN_ATTENTION
from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.kernels.torch_private import initialise_module
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values

_BEGINS_AS_ONES = "begins_as_ones"  # a model's own code may leave a norm as its constructor made it
_MOST_BUFFER_VALUES = 1 << 27


def build(model: ModelConfig) -> Any:
    return build_from(model.settings, model.code_source, model.architecture.support.attention)


def build_from(settings: Mapping[str, Any], code_source: ModelSource | None, attention: str = "") -> Any:
    """Its buffers, which it computes as it is built, are real."""
    import transformers  # slow to import

    options, config = _options(code_source), config_from(settings, code_source)
    if (
        type(config).__module__.startswith("transformers_modules")
        and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        del options["code_revision"]  # it has been loaded, and transformers would hand that to the model
    if attention not in ("", OWN_ATTENTION):  # that one is switched to later, as some families look the name up here
        options |= {"attn_implementation": attention, "experts_implementation": attention}
    is_causal = code_source or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta), _LargeOnMeta():  # type: ignore[arg-type]
        return auto.from_config(config, dtype=torch.float32, **options)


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


def replace_tensors(model: nn.Module, replacement: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Under all of a tensor's names."""
    for module in model.modules():
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            if (new := replacement(tensor)) is not tensor:
                setattr(module, name, new)


def draw(config: ModelConfig, seed: int, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Values]]:
    """Weights that have no plain distribution: by the model's own rules, each block from a random stream of its own."""
    shape, model, pieces = config.architecture, build(config), {piece.name: piece for piece in wanted}
    tensors = stored_tensors(model)
    plain = {id(tensors[found.name]) for found in shape.weights if found.initial}

    def in_memory(tensor: torch.Tensor) -> torch.Tensor:
        return nn.Parameter(torch.empty(tensor.shape)) if tensor.is_meta and id(tensor) not in plain else tensor

    for path in [*shape.blocks, ""]:
        part, prefix = model.get_submodule(path), f"{path}." if path else ""
        if pieces.keys() & part.state_dict(prefix=prefix):
            norms = [name for name, one in part.named_parameters() if _BEGINS_AS_ONES in vars(one)]
            replace_tensors(part, in_memory)
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(seed_of(seed, path))
                for parameter in part.parameters():  # for any that its rules pass over
                    parameter.normal_(std=shape.init_std)
                for name in norms:
                    part.get_parameter(name).fill_(1)
                part.apply(lambda module: initialise_module(model, module))
            for name, tensor in part.state_dict(prefix=prefix).items():
                if piece := pieces.get(name):
                    yield (
                        piece,
                        tensor.view(piece.global_shape)[piece.within(Piece.whole(name, piece.global_shape))].numpy(),
                    )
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
    moved = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    if parameter.ndim == 1 and parameter.eq(1).all():
        vars(moved)[_BEGINS_AS_ONES] = True
    return moved


class _LargeOnMeta(TorchFunctionMode):
    """A layer's fused experts may be more than the host would even reserve."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn) and args:
            sizes = args if isinstance(args[0], int) else args[0]
            kwargs = (kwargs or {}) | ({"device": "meta"} if math.prod(sizes) > _MOST_BUFFER_VALUES else {})
        return func(*args, **(kwargs or {}))
