"""Reads records that are tokenised already: `input_ids`, with the labels or masks that say what to train."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.columns import (
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    NOT_MASKS,
    PACKING,
    TOKEN_COLUMNS,
    check_record,
    has_labels,
    label_columns,
    masks_of,
)
from everstep.workers.data.detection import column_names
from everstep.workers.data.fields import filled, parsed, shown, value_of
from everstep.workers.data.parts import Encoded
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import BadRecordError, Record, key_of, parse_records
from everstep.workers.data.spans import content_id
from everstep.workers.storage.path import StoragePath


def read_token_records(
    path: StoragePath, kind: DataKind, vocab_size: int, sample_bytes: int | None = None
) -> Iterator[Encoded]:
    others = {key_of(name) for name in column_names(path, sample_bytes)} - NOT_MASKS  # any of them may be a mask
    needs_labels = False

    def encoded(record: Record) -> Encoded:
        nonlocal needs_labels
        needs_labels = needs_labels or has_labels(record.fields)
        return _encoded(kind, vocab_size, record, needs_labels)

    records = read_records(path, (*TOKEN_COLUMNS, *sorted(others)), sample_bytes)
    yield from (one for one in parse_records(records, encoded) if len(one.tokens))


def _encoded(kind: DataKind, vocab_size: int, record: Record, needs_labels: bool) -> Encoded:
    fields = record.fields
    if (tokens := _numbers(fields, INPUT_IDS)) is None:
        raise BadRecordError(f"has no `{INPUT_IDS}`, which the source's first record has. Add them.")
    if len(wrong := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise BadRecordError(
            f"has the id {wrong[0]} in its `{INPUT_IDS}`, outside the model's vocabulary of {vocab_size:,}. "
            "Use a model for the tokenizer that made the file."
        )
    is_kept = np.full(len(tokens), check_record(fields, kind)) & _mask(fields, "attention_mask", len(tokens))
    ends, ids = np.array([is_kept.sum()]), np.array([content_id(tokens[is_kept].astype("<u4").tobytes())], np.uint64)
    is_packed = bool(filled(fields, *PACKING))
    starts = np.flatnonzero(_starts(fields, len(tokens))[is_kept]) if is_packed else np.empty(0, np.int64)
    if kind is DataKind.TOKENS:
        if starts.any():
            raise BadRecordError(
                f"is packed by its `{filled(fields, *PACKING)[0]}`, but the source's first record has no such field. "
                "Give packed records a source of their own."
            )
        return Encoded(tokens[is_kept], ends, ids=ids)
    if len(tokens) and not has_labels(fields) and (needs_labels or not is_packed):
        raise BadRecordError(
            f"has no `{LABELS}` or mask, though an earlier record of the source has one or is packed. Add one."
        )
    trained = np.ones(len(tokens), bool)
    for key in masks_of(fields):
        trained &= _mask(fields, key, len(tokens))
    for key in dict.fromkeys([LABELS, *label_columns(fields)]):
        if (labels := _numbers(fields, key, len(tokens))) is None:
            continue
        if ((labels != IGNORED_LABEL) & (labels != tokens) & is_kept).any():
            raise BadRecordError(
                f"has `{key}` that are neither its `{INPUT_IDS}` nor {IGNORED_LABEL}. Do not shift them."
            )
        trained &= labels != IGNORED_LABEL
    return Encoded(tokens[is_kept], ends, trained[is_kept], 0, ids, starts[starts > 0])


def _starts(fields: Mapping[str, object], length: int) -> NDArray[np.bool_]:
    """Of the sequences of a record that is packed already."""
    if (positions := _numbers(fields, "position_ids", length)) is not None:
        return np.asarray(positions == 0)
    lengths = _numbers(fields, "seq_lengths")
    return np.isin(np.arange(length), [] if lengths is None else np.cumsum(lengths))


def _mask(fields: Mapping[str, object], key: str, length: int) -> NDArray[np.bool_]:
    if (mask := _numbers(fields, key, length)) is None:
        return np.ones(length, bool)
    if not np.isin(mask, (0, 1)).all():
        raise BadRecordError(f"has other values than 0 and 1 in its `{key}`, which cannot be honoured. Use those.")
    return mask.astype(bool)


def _numbers(fields: Mapping[str, object], key: str, length: int | None = None) -> NDArray[Any] | None:
    if (value := value_of(fields, key)) is None:
        return None
    listed = parsed(value)
    if not (isinstance(listed, list) and all(isinstance(one, int | float) and abs(one) < 1 << 62 for one in listed)):
        raise BadRecordError(f"has {shown(value)} as its `{key}`. Give a list of whole numbers.")
    numbers = np.array(listed, np.int64)
    if length not in (None, len(listed)) or numbers.tolist() != listed:
        raise BadRecordError(f"has a `{key}` that is not one whole number for each of its `{INPUT_IDS}`. Correct it.")
    return numbers
