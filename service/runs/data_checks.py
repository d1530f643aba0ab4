"""Refuses tokens that the model cannot take, sources with no rows, and held-out data that is also trained."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from everstep.service.spec.data_sources import EVAL, Entry, entries
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.sections import DataSpec
from everstep.workers.contract.data_config import DataConfig, DataKind, Source, TooLong
from everstep.workers.contract.errors import InputError
from everstep.workers.data.fingerprints import is_sampled, open_location
from everstep.workers.data.preference_records import read_chat_records
from everstep.workers.data.records import DataError
from everstep.workers.data.rows import Rows
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.token_cache import TokenCache
from everstep.workers.data.tokenizer import Tokenizer


def check_tokens(cache: SourceTokens, source: Source, data: DataConfig, tokens: RunTokens) -> None:
    files = data.files_of(source)
    if not isinstance(cache, TokenCache):  # tokens that are read in place are checked row by row
        return
    if cache.largest_token >= tokens.vocab_size:
        at = int(np.argmax(cache.tokens == cache.largest_token))
        file, number = cache.locate(int(cache.ends.searchsorted(at, "right")), files)
        raise unknown_token(
            f"{file.path} document {number}", cache.largest_token, tokens.tokenizer(), tokens.vocab_size
        )
    if cache.trained is not None and refuses_too_long(data.too_long, source.kind) and len(cache.tokens):
        starts, stops = cache.sequences
        first = int(np.argmax(stops - starts > data.seq_len))
        if (length := int(stops[first] - starts[first])) > data.seq_len:
            file, number = cache.locate(int(cache.ends.searchsorted(starts[first], "right")), files)
            records = read_chat_records(open_location(file.path), None, source.options)
            where = str(next(itertools.islice(records, number - 1, None)).position)
            raise too_long(where, length, data.seq_len, source.kind)


def refuses_too_long(setting: str, kind: DataKind) -> bool:
    """An answer that is cut off would be preferred, or not, for what it does not say."""
    return setting == TooLong.FAIL or (kind.is_preference and setting == TooLong.CUT)


def check_rows(rows: Rows, entry: Entry, source: Source, spec: JobSpec) -> None:
    tally, path = rows.tally, entry.source.path
    if tally.rows > 0:
        return
    if source.held_out_spans and tally.dropped + tally.empty < rows.cache.document_count:
        if not source.held_out_share:
            raise InputError(f"{entry.field} is {path}, all of which is held out. Give other data.")
        problem = "is too small to share" + ", or the parent has trained on all of it" * bool(spec.fork_from)
        raise InputError(f"{EVAL} is {source.held_out_share:g}, but {path} {problem}. Give {EVAL} a file.")
    raise InputError(
        f"{entry.field} is {path}, which has nothing to train on: {tally.dropped:,} of its examples are too long, and "
        f"{tally.empty:,} have no word of the assistant in their first {rows.seq_len:,} tokens. "
        "Raise data.seq_len, or check the roles."
    )


def too_long(where: str, tokens: int, seq_len: int, kind: DataKind) -> DataError:
    if kind.is_preference:
        return DataError(
            f"{where} has an answer that would be cut off: with its prompt it has {tokens:,} tokens, and data.seq_len "
            f"is {seq_len:,}. Raise data.seq_len, or set data.too_long to drop."
        )
    return DataError(
        f"{where} is a chat of {tokens:,} tokens, more than data.seq_len of {seq_len:,}. "
        "Raise data.seq_len, or set data.too_long to cut or drop."
    )


def unknown_token(where: str, token: int, tokenizer: Tokenizer, vocab_size: int) -> DataError:
    return DataError(
        f"{where} has the token {tokenizer.decode([token])}, whose id {token:,} is outside the model's vocab_size of "
        f"{vocab_size:,}. To teach it to the model, list it in model.new_tokens. Or remove it from the data."
    )


LOSS_IS_TOO_LOW = "The held-out loss will be lower than on unseen data."


def check_apart(entry: Entry, files: Sequence[str], held_out: Collection[str], data: DataSpec) -> list[str]:
    """A folder or glob may take in a held-out file unnoticed. Gives those that the training source names outright."""
    both, path = [file for file in files if file in held_out], entry.source.path
    is_file = path in files or f"{path}.bin" in files  # Megatron names its pair by what they have in common
    is_as_in_eval = len(both) == len(files) and any(path == one.source.path for one in entries(data, EVAL))
    if both and not (is_file or is_as_in_eval):
        raise InputError(
            f"{min(both)} is in {EVAL}, but {entry.field} is {path}, which takes it in too. "
            "Move it out, or name only the files to train on."
        )
    return both


def named_held_out(data: DataConfig) -> list[Source]:
    """Not those that are a share of a training source."""
    return [source for source in data.held_out if not source.held_out_share]


def trained_sources(data: DataConfig) -> Iterator[Source]:
    """Those that have a weight at any step."""
    weighted = {at for phase in data.mixtures for at, weight in enumerate(phase.row_weights) if weight}
    return (data.sources[at] for at in sorted(weighted))


def notices_on_held_out(data: DataConfig, tokens: RunTokens, before: DataConfig | None = None) -> list[str]:
    """By content, so copies in other files count. The sources that the run trained `before` have had their notice."""
    told = {before.contents_of(source) for source in trained_sources(before)} if before else set()
    new = [source for source in trained_sources(data) if data.contents_of(source) not in told]
    notices = []
    for held_out, source in itertools.product(named_held_out(data), new):
        if in_place := [one.name for one in (source, held_out) if is_sampled(data.files_of(one)[0])]:
            notices.append(
                f"{in_place[0]} is read in place, so {source.name} is not searched for copies of the documents of "
                f"{held_out.name} in {EVAL}."
            )
            continue
        own = tokens.of(data, held_out).ids
        if shared := np.isin(own, tokens.of(data, source).ids).sum():
            notices.append(
                f"{source.name} is trained, and has {shared:,} of the {len(own):,} documents of {held_out.name} in "
                f"{EVAL}. {LOSS_IS_TOO_LOW}"
            )
    return notices
