"""Reads files of ready-made tokens whole, for the cache."""

import io
import itertools
import math
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import Delimiters
from everstep.workers.data.file_formats import FileFormat, Kind, index_name, tokens_name
from everstep.workers.data.parts import Encoded
from everstep.workers.data.records import DataError
from everstep.workers.data.spans import content_hash, id_of
from everstep.workers.data.streams import damaged, open_bytes, open_raw
from everstep.workers.data.token_indexes import marked_edges, open_index
from everstep.workers.data.token_layouts import TokenLayout, check_dtype, check_ids, has_array_header, layout_of
from everstep.workers.storage.path import StoragePath

_BLOCK_TOKENS = 1 << 18


def with_indexes(files: Sequence[StoragePath]) -> list[StoragePath]:
    """Tokens or their index stand for both, and the index follows its tokens."""
    found: dict[str, StoragePath] = {}
    for file in files:
        tokens = file.parent / tokens_name(file.name)
        if tokens.name.endswith(".ds") and (mask := file.parent / f"{tokens.name}.loss").status():
            raise DataError(
                f"{tokens} has a loss mask, {mask.name}, which cannot be applied to a .ds file. Save the data as "
                "records with input_ids and a loss_mask, or remove the mask to train on every token."
            )
        pair = [tokens, file.parent / name] if (name := index_name(tokens.name)) else []
        is_pair = pair and all(member.status() for member in pair)
        found |= {str(member): member for member in (pair if is_pair else [file])}
    return list(found.values())


@dataclass(frozen=True)
class TokenReading:
    delimiters: Delimiters
    pad_id: int | None
    vocab_size: int
    dtype: str | None


def count_tokens(file: StoragePath, index: StoragePath | None, reading: TokenReading) -> int:
    """From its header or its size, so with any padding."""
    if not has_array_header(file):
        return layout_of(file, index, reading.dtype, reading.vocab_size).tokens
    with open_bytes(file, None) as content:
        return math.prod(_read_header(file, content)[0])


def read_tokens(
    files: Sequence[StoragePath], at: int, reading: TokenReading, is_sample: bool = False
) -> Iterator[Encoded]:
    """In blocks. An index gives none, as it is read with its tokens."""
    file = files[at]
    if at and index_name(files[at - 1].name) == file.name:
        return
    if FileFormat.of(file.name).kind is not Kind.TOKENS:
        raise DataError(f"{file} holds no tokens. Give only .npy, .bin and .ds files and their indexes in this source.")
    if has_array_header(file):
        blocks = _read_array(file, reading)
    else:
        index = next((one for one in files[at + 1 : at + 2] if one.name == index_name(file.name)), None)
        layout = layout_of(file, index, reading.dtype, reading.vocab_size)
        blocks = _read_flat(file, index, layout, reading.delimiters, is_sample)
    before, content = 0, content_hash()
    for block in blocks:
        check_ids(file, block.tokens, before, reading.vocab_size)
        before += len(block.tokens)
        ids, tokens = [], block.tokens.astype("<u4")
        for start, stop in itertools.pairwise([0, *block.ends.tolist()]):
            content.update(tokens[start:stop].data)
            ids.append(id_of(content))
            content = content_hash()
        content.update(tokens[block.ends[-1] if len(block.ends) else 0 :].data)
        yield Encoded(tokens, block.ends, ids=np.array(ids, np.uint64))
        if is_sample:
            return


def _read_header(path: StoragePath, file: io.BufferedReader) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_by_column, dtype = header(file)
    except (ValueError, tokenize.TokenError) as error:
        raise DataError(
            f"{path} is not a NumPy array ({error}). Save it with numpy.save, or unpack it if it has no header."
        ) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_by_column:
        raise DataError(
            f"{path} holds {dtype} of shape {shape}{', column by column' * is_by_column}. "
            "Save whole numbers, flat or with a row for each document."
        )
    return shape, dtype


def _read_array(path: StoragePath, reading: TokenReading) -> Iterator[Encoded]:
    """Each row of a matrix is a document. In a flat array, the end token ends one. Padding is left out."""
    end_id, pad_id = reading.delimiters.end_id, reading.pad_id
    with open_bytes(path, None) as file:
        shape, dtype = _read_header(path, file)
        check_dtype(path, reading.dtype, dtype, "header")
        count = math.prod(shape)
        if len(shape) == 2 and count:
            for _, tokens in _blocks(path, file, dtype, count, max(1, _BLOCK_TOKENS // shape[1]) * shape[1]):
                yield _without_padding(tokens.reshape(-1, shape[1]), end_id, pad_id)
            return
        is_between = True  # two documents, where padding may stand
        for before, tokens in _blocks(path, file, dtype, count, _BLOCK_TOKENS):
            is_pad = tokens == pad_id
            last_other = np.maximum.accumulate(np.where(is_pad, -1, np.arange(len(tokens))))
            if pad_id == end_id:
                is_padding = is_pad & np.append(is_between, is_pad[:-1])
            else:
                is_padding = is_pad & np.where(last_other < 0, is_between, tokens[last_other] == end_id)
            tokens = tokens[~is_padding]
            is_between = bool(tokens[-1] == end_id) if len(tokens) else is_between
            is_unended = before + _BLOCK_TOKENS >= count and not is_between
            yield Encoded(
                tokens, np.append(np.flatnonzero(tokens == end_id) + 1, [len(tokens)] * is_unended).astype(int)
            )


def _without_padding(rows: NDArray[Any], end_id: int, pad_id: int | None) -> Encoded:
    """Padding is a row's first or last run of the pad token, or a last run of any one token after its end token."""
    columns, last = np.arange(rows.shape[1]), rows[:, -1:]
    stops = np.where(rows != last, columns + 1, 0).max(axis=1)
    is_ended = (stops > 0) & (rows[np.arange(len(rows)), stops - 1] == end_id)
    is_run_of_ends = last[:, 0] == end_id
    is_padded = is_run_of_ends | (last[:, 0] == pad_id) | (is_ended & (stops < len(columns) - 1))
    stops = np.where(is_padded, stops + (is_run_of_ends & (stops > 0)), len(columns))
    starts = (rows != pad_id).argmax(axis=1)
    starts[(starts == 1) & (pad_id == end_id)] = 0  # it may be the start token too
    is_kept = (columns >= starts[:, None]) & (columns < stops[:, None])
    lengths = is_kept.sum(axis=1)
    return Encoded(rows[is_kept], np.cumsum(lengths[lengths > 0]))


def _read_flat(
    path: StoragePath, index: StoragePath | None, layout: TokenLayout, delimiters: Delimiters, is_sample: bool
) -> Iterator[Encoded]:
    ends = np.array([layout.tokens])
    if index and not is_sample:
        with open_raw(index) as file:
            ends = open_index(path, index, layout, np.frombuffer(file.read(), np.uint8)).ends()
    with open_raw(path) as file:
        file.read(layout.header_bytes)
        for before, tokens in _blocks(path, file, np.dtype(layout.dtype), layout.tokens, _BLOCK_TOKENS):
            first, beyond = ends.searchsorted([before, before + len(tokens)], "right")
            within = ends[first:beyond] - before
            if not index:  # a start token at a block's edge ends the last document of the block before
                marked = marked_edges(tokens, layout, delimiters)
                within = np.union1d(within, marked[marked + before > 0])
            yield Encoded(tokens, within)


def _blocks(
    path: StoragePath, file: io.BufferedReader, dtype: np.dtype[Any], count: int, block_tokens: int
) -> Iterator[tuple[int, NDArray[Any]]]:
    for before in range(0, count, block_tokens):
        wanted = min(block_tokens, count - before) * dtype.itemsize
        if len(content := file.read(wanted)) < wanted:
            raise damaged(path, EOFError(f"it should have {count:,} tokens"))
        yield before, np.frombuffer(content, dtype)
