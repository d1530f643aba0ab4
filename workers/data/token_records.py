"""Reads records that are tokenised already: `input_ids`, with the labels or masks that say what to train."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.columns import INPUT_IDS, LABELS, LOSS_MASKS, TOKEN_COLUMNS, check_record, kind_of
from everstep.workers.data.fields import parsed, shown, value_of
from everstep.workers.data.parts import Encoded
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import BadRecordError, Record, parse_records
from everstep.workers.data.spans import content_id
from everstep.workers.storage.place import Place

_IGNORED = -100


def read_token_records(
    path: Place, kind: DataKind, vocab_size: int, sample_bytes: int | None = None
) -> Iterator[Encoded]:
    records = read_records(path, TOKEN_COLUMNS, sample_bytes)
    return (one for one in parse_records(records, functools.partial(_encoded, kind, vocab_size)) if len(one.tokens))


def _encoded(kind: DataKind, vocab_size: int, record: Record) -> Encoded:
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
    if kind is DataKind.TOKENS:
        return Encoded(tokens[is_kept], ends, ids=ids)
    if len(tokens) and kind_of(fields) is not kind:
        raise BadRecordError(f"has no `{LABELS}` or mask, which the source's first record has. Add one.")
    trained = np.logical_and.reduce([_mask(fields, key, len(tokens)) for key in LOSS_MASKS])
    if (labels := _numbers(fields, LABELS, len(tokens))) is not None:
        if ((labels != _IGNORED) & (labels != tokens) & is_kept).any():
            raise BadRecordError(
                f"has `{LABELS}` that are neither its `{INPUT_IDS}` nor {_IGNORED}. Do not shift them."
            )
        trained &= labels != _IGNORED
    starts = np.flatnonzero(_starts(fields, len(tokens))[is_kept])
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
