"""Refuses tokens that the model cannot take, and sources that give no rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from everstep.service.spec.data_sources import EVAL, Entry
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.data_config import DataConfig, DataFile, Source, TooLong
from everstep.workers.contract.errors import InputError
from everstep.workers.data.columns import CHAT_COLUMNS
from everstep.workers.data.fingerprints import open_location
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import DataError
from everstep.workers.data.rows import Rows
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.token_cache import TokenCache
from everstep.workers.data.tokenizer import Tokenizer


def check_tokens(cache: TokenCache, files: Sequence[DataFile], data: DataConfig, tokens: RunTokens) -> None:
    if cache.largest_token >= tokens.vocab_size:
        at = int(np.argmax(cache.tokens == cache.largest_token))
        file, number = cache.locate(int(cache.ends.searchsorted(at, "right")), files)
        raise unknown_token(
            f"{file.path} document {number}", cache.largest_token, tokens.tokenizer(), tokens.vocab_size
        )
    if cache.trained is not None and data.too_long is TooLong.FAIL and len(cache.tokens):
        starts, stops = cache.sequences
        first = int(np.argmax(stops - starts > data.seq_len))
        if (length := int(stops[first] - starts[first])) > data.seq_len:
            file, number = cache.locate(int(cache.ends.searchsorted(starts[first], "right")), files)
            records = read_records(open_location(file.path), CHAT_COLUMNS, None)
            raise too_long(str(next(itertools.islice(records, number - 1, None)).position), length, data.seq_len)


def check_rows(rows: Rows, entry: Entry, source: Source, spec: JobSpec) -> None:
    tally, path = rows.tally, entry.source.path
    if tally.rows > 0:
        return
    if source.held_out_spans and tally.dropped + tally.empty < len(rows.cache.ends):
        if not source.held_out_share:
            raise InputError(f"{entry.field} is {path}, all of which is held out. Give other data.")
        problem = "is too small to share" + ", or the parent has trained on all of it" * bool(spec.fork_from)
        raise InputError(f"{EVAL} is {source.held_out_share:g}, but {path} {problem}. Give {EVAL} a file.")
    raise InputError(
        f"{entry.field} is {path}, which has nothing to train on: {tally.dropped:,} of its examples are too long, and "
        f"{tally.empty:,} have no word of the assistant in their first {rows.seq_len:,} tokens. "
        "Raise data.seq_len, or check the roles."
    )


def too_long(where: str, tokens: int, seq_len: int) -> DataError:
    return DataError(
        f"{where} is a chat of {tokens:,} tokens, more than data.seq_len of {seq_len:,}. "
        "Raise data.seq_len, or set data.too_long to cut or drop."
    )


def unknown_token(where: str, token: int, tokenizer: Tokenizer, vocab_size: int) -> DataError:
    return DataError(
        f"{where} has the token {tokenizer.decode([token])}, whose id {token:,} is outside the model's vocab_size of "
        f"{vocab_size:,}. Remove it from the data, or use the model's own tokenizer."
    )
