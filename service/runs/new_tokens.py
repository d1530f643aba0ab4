"""Gives a model's embedding and head a row for each token of `model.new_tokens`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import ModelConfig, NewRows
from everstep.workers.contract.errors import InputError
from everstep.workers.models.pretrained import with_rows


def grown(shape: Architecture, vocab_size: int) -> Architecture:
    tables = {found.name for found in shape.weights if shape.has_a_row_for_each_token(found)}
    weights = (replace(one, shape=(vocab_size, *one.shape[1:])) if one.name in tables else one for one in shape.weights)
    return replace(shape, weights=tuple(weights), vocab_size=vocab_size)


def with_new_rows(model: ModelConfig, ids: list[int], settings: Mapping[str, Any], vocab_size: int) -> ModelConfig:
    """`ids` are those of the tokens that have been added. An embedding may have spare rows for them."""
    shape = model.architecture
    tables = {found.name for found in shape.weights if shape.has_a_row_for_each_token(found)}
    for found in (one for one in shape.weights if one.name not in tables and vocab_size > shape.vocab_size):
        if found.layer is None and found.shape[0] == shape.vocab_size and "embed_tokens" in found.name:
            raise InputError(
                f"model.new_tokens needs more rows in {found.module} too, which is not supported yet. "
                "Use tokens that the model has."
            )
    parts = (with_rows(part, vocab_size) if part.parameter in tables else part for part in model.stored_parts)
    return replace(
        model,
        settings=dict(settings),
        architecture=grown(shape, vocab_size),
        stored_parts=tuple(parts),
        new_rows=NewRows(shape.vocab_size, tuple(one for one in ids if one < shape.vocab_size)),
    )


def check_rows_are_trained(shape: Architecture) -> None:
    for found in shape.parameters():
        if shape.has_a_row_for_each_token(found) and not found.is_trained:
            raise InputError(
                f"model.new_tokens is set, but {found.module} is frozen, so the tokens could not be learnt. "
                "Change model.freeze or model.train_only, so that it is trained."
            )
