"""Says what transformers makes of a config. It runs in a subprocess, since the service must not load torch."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from everstep.workers.contract.architecture import Architecture, Foreign, Parameter, Rope
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.models.foreign import build_from, config_from, stored_tensors
from everstep.workers.models.overrides import with_overrides

_DROPOUT_SETTING = re.compile(r".*(dropout|pdrop|jitter_noise).*")
_UNUSED_BY_CAUSAL_MODELS = ("summary_", "classifier_")
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_SPARE_POSITIONS = 8  # a table of positions may have a few rows more, as OPT's does


def describe(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], code_source: ModelSource | None, is_pretrained: bool
) -> dict[str, Any]:
    """Gives the `settings` with the overrides applied, the `architecture`, and the `unused` parameters' names."""
    kind = (dict(stored) | dict(overrides))["model_type"]
    if not code_source and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        fix = "Set model.trust_remote_code to run its own code." if stored.get("auto_map") else "Use a causal model."
        raise InputError(
            f"model.from: config.json has model_type {kind}, which transformers does not know as a "
            f"causal language model. {fix}"
        )
    settings = dict(stored) | {"model_type": kind}
    if overrides:
        settings = with_overrides(settings, config_from(settings, code_source), overrides)
    model = build_from(settings, code_source)
    config = model.config.get_text_config(decoder=True)
    _check(model, config)
    unused = _unused(model) if is_pretrained else []
    foreign = _structure(model, config, set(unused), is_remote=code_source is not None)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    heads = getattr(config, "num_attention_heads", None)
    heads = heads if isinstance(heads, int) and heads else 1
    architecture = Architecture(
        vocab_size=len(embedding),
        hidden_size=embedding.shape[1],
        mlp_size=max(max(found.shape) for found in foreign.parameters if found.layer is not None),
        layers=len(foreign.blocks),
        heads=heads,
        kv_heads=heads,
        head_size=embedding.shape[1] // heads,
        norm_eps=0,
        init_std=getattr(config, "initializer_range", None) or 0.02,
        tied=head is embedding,
        pad_token_id=None,
        rope=Rope("default", 0),
        model_class=type(model).__name__,
        foreign=foreign,
    )
    return {
        "settings": settings,
        "architecture": dataclasses.asdict(architecture),
        "unused": unused,
        "is_text_model_of_a_wrapper": model.config.model_type != kind,
    }


def _check(model: Any, config: Any) -> None:
    kind = model.config.model_type
    is_encoder = hasattr(config, "type_vocab_size") and not getattr(config, "is_decoder", True)
    sees_ahead = (
        getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", 0) is True
    )
    if model.config.is_encoder_decoder or is_encoder or sees_ahead:
        raise InputError(f"model.from: this {kind} is not a causal language model. Use one that only decodes.")
    for key in ("output_router_logits", "layerdrop"):
        if getattr(config, key, None):
            raise InputError(f"model.from: config.json sets {key}, which is not supported for {kind}. Override it.")


def _unused(model: Any) -> list[str]:
    """What text gives no gradient: other modalities' towers and projections, and attention to an encoder."""
    paths = {module: path for path, module in model.named_modules()}
    reached = ("",)
    if model.config.get_text_config(decoder=True) is not model.config:
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        reached = tuple(f"{paths[part]}." if paths[part] else "" for part in parts)  # type: ignore[assignment]
    return [name for name in stored_tensors(model) if not name.startswith(reached) or _CROSS_ATTENTION.search(name)]


def _structure(model: Any, config: Any, unused: set[str], is_remote: bool) -> Foreign:
    tensors = {name: tensor for name, tensor in stored_tensors(model).items() if name not in unused}
    used = {id(tensor) for tensor in tensors.values()}

    def used_size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters() if id(weight) in used)

    paths = {module: path for path, module in model.named_modules()}
    stack = max((module for module in paths if isinstance(module, nn.ModuleList)), key=used_size)
    blocks = [paths[block] for block in stack]
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_transposed = any(isinstance(module, Conv1D) for module in stack.modules())
    linears = [module for module in stack.modules() if type(module) is (Conv1D if is_transposed else nn.Linear)]
    rates = [
        value
        for key, value in config.to_dict().items()
        if _DROPOUT_SETTING.fullmatch(key) and not key.startswith(_UNUSED_BY_CAUSAL_MODELS)
    ]
    code_folder = Path(inspect.getfile(type(model))).parent
    return Foreign(
        parameters=tuple(
            Parameter(
                name,
                tuple(tensor.shape) or (1,),
                None,
                layer=next((number for number, block in enumerate(blocks) if name.startswith(f"{block}.")), None),
                is_trained=tensor.requires_grad,
            )
            for name, tensor in tensors.items()
        ),
        blocks=tuple(blocks),
        linears=tuple(paths[module] for module in linears if used_size(module)),
        embedding=f"{paths[embedding]}.weight",
        head=f"{paths[head]}.weight",
        base_prefix=model.base_model_prefix,
        are_linears_transposed=is_transposed,
        has_dropout=any(rates) or any(isinstance(module, nn.Dropout) and module.p for module in paths),
        max_positions=_most_positions(model, config),
        code_files=tuple(sorted(file.name for file in code_folder.glob("[!_]*.py"))) if is_remote else (),
        idle_parameters=_idle_parameters(stack, config),
    )


def _most_positions(model: Any, config: Any) -> int | None:
    """Of a model that looks them up in a table, be it learnt or computed as it is built."""
    names = ("max_position_embeddings", "max_target_positions")
    positions = next((getattr(config, name) for name in names if getattr(config, name, None)), None)
    if positions is None:
        return getattr(config, "max_seq_len", None)  # MPT makes its ALiBi of that length in each pass
    tokens = model.get_input_embeddings().weight
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    lengths = [len(table) for table in tables if len(table) != len(tokens)]
    lengths += [length for buffer in model.buffers() if buffer.ndim > 1 for length in buffer.shape]
    return positions if any(0 <= length - positions <= _SPARE_POSITIONS for length in lengths) else None


def _idle_parameters(stack: nn.Module, config: Any) -> int:
    per_token = next((getattr(config, name) for name in _EXPERTS_PER_TOKEN if getattr(config, name, None)), None)
    idle = 0
    for path, module in stack.named_modules() if isinstance(per_token, int) else ():
        if path.endswith(".experts") and (weights := list(module.parameters())):
            count = len(module) if isinstance(module, nn.ModuleList | nn.ModuleDict) else len(weights[0])
            idle += sum(weight.numel() for weight in weights) * max(0, count - (per_token or count)) // count
    return idle
