"""Fits `model.lora` to a model, and refuses what it could not learn."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np

from everstep.service.spec.schema import LoraSpec
from everstep.workers.contract.architecture import Architecture, Lora, Technique, can_adapt, is_named
from everstep.workers.contract.config import ModelConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, read_piece

# Rows that no text has trained keep their small first values, or drift together. In SmolLM2-135M, those of the chat
# tokens have a cosine of 0.9998 with unused ones, and 0.993 in its Instruct model.
_TWIN_COSINE = 0.9995
_LEAST_SHARE_OF_USUAL_NORM = 0.02
_ROWS_AT_ONCE = 8192
_USUAL_RANK = 16
_OF_EXPERTS = re.compile(r"\.(local_|mlp_)?experts\.")


def with_lora(shape: Architecture, spec: LoraSpec) -> Architecture:
    linears = [found for found in shape.weights if can_adapt(found)]
    dense = [found.module for found in linears if not (found.is_expert or shape.is_router(found))]
    # PEFT refuses an adapter on the output of a Mamba layer, which is known by its parameter D.
    of_mamba = {f"{found.module}.out_proj" for found in shape.weights if found.name.endswith(".D")}
    dense = [module for module in dense if module not in of_mamba]
    targets = _last_names(dense) if isinstance(spec.targets, str) else spec.targets
    adaptable = [*dense, *(found.module for found in linears if found.is_expert)]
    _check_names("targets", targets, adaptable, "linear layer that takes an adapter")
    modules = [found.module for found in shape.weights if found.is_trained]
    _check_names("train_modules", spec.train_modules, [*modules, shape.head.rpartition(".")[0]], "module with weights")
    rank = _USUAL_RANK if spec.rank == "auto" else spec.rank
    alpha = 2 * rank if spec.alpha == "auto" else spec.alpha
    lora = Lora(rank, alpha, tuple(targets), tuple(spec.train_modules), spec.quantize == "nf4", spec.dropout)
    shape = dataclasses.replace(shape, lora=lora)
    if lora.quantises:
        _check_can_be_quantised(shape)
    if lora.dropout and any(one.is_adapter and _OF_EXPERTS.search(one.name) for one in shape.parameters()):
        raise InputError(
            "model.lora.dropout is set, but the adapters of routed experts cannot have dropout, as in PEFT. "
            "Set it to 0, or leave the experts' layers out of model.lora.targets."
        )
    return shape


def _check_can_be_quantised(shape: Architecture) -> None:
    if reason := shape.support.refusal_of(Technique.ZERO3):
        raise InputError(
            f"model.lora.quantize is nf4, which frees a block's weights after each use, but this model cannot train "
            f"so: {reason}. Remove it."
        )
    if not any(found.is_quantised for found in shape.parameters()):
        raise InputError("model.lora.quantize is nf4, but no matrix of the blocks is frozen. Remove it.")


def check_tokens_can_be_learnt(model: ModelConfig, token_ids: Sequence[int]) -> None:
    shape = model.architecture
    if not (shape.lora and model.pretrained and token_ids):
        return
    files = [Pretrained.open(model)]
    for parameter in shape.parameters():
        if parameter.name in (shape.embedding, shape.head) and not parameter.is_trained:
            whole = Piece.whole(parameter.name, parameter.shape)
            rows = np.concatenate([read_piece(whole.narrow(0, range(one, one + 1)), files, "") for one in token_ids])
            spans = (
                range(parameter.shape[0])[start : start + _ROWS_AT_ONCE]
                for start in range(0, parameter.shape[0], _ROWS_AT_ONCE)
            )
            is_untrained = _untrained(rows, (read_piece(whole.narrow(0, span), files, "") for span in spans))
            if is_untrained.any():
                names = ", ".join(_last_names(name.rpartition(".")[0] for name in (shape.embedding, shape.head)))
                raise InputError(
                    f"model.lora cannot teach {model.source.location} its chat template: the model was never trained "
                    f"on token {token_ids[int(is_untrained.argmax())]}, and LoRA leaves {parameter.module} frozen. "
                    f"Set model.lora.train_modules to [{names}], or start from an instruct model."
                )


def _untrained(rows: Values, table: Iterable[Values]) -> np.ndarray:
    own_norms, twins, norms = np.linalg.norm(rows, axis=1), np.zeros(len(rows), int), []
    for part in table:
        norms.append(np.linalg.norm(part, axis=1))
        twins += (rows @ part.T > _TWIN_COSINE * np.outer(own_norms, norms[-1])).sum(axis=1)
    is_untrained: np.ndarray = (twins > 1) | (own_norms < _LEAST_SHARE_OF_USUAL_NORM * np.median(np.concatenate(norms)))
    return is_untrained


def _check_names(field: str, names: Iterable[str], modules: Sequence[str], what: str) -> None:
    for name in names:
        if not any(is_named(module, [name]) for module in modules):
            raise InputError(
                f"model.lora.{field} has {name}, which is no {what} in this model. "
                f"Use some of {', '.join(_last_names(modules))}."
            )


def _last_names(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(module.rpartition(".")[2] for module in modules))
