"""Brings a run of format 3 or older to today's reading of its data, with its place and its length kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from everstep.service.runs.data_resolving import DataReader, Listed, sources_of
from everstep.service.spec.changes import until
from everstep.service.spec.data_sources import Entry, reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataConfig, DataFile, DataKind, Reading, Source
from everstep.workers.contract.errors import InputError
from everstep.workers.data.encoders import encoder_for
from everstep.workers.data.held_out import sides_by_position
from everstep.workers.data.parts import Tokenising
from everstep.workers.data.row_tables import Cutting, usable_sequences
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.span_files import save_spans
from everstep.workers.data.spans import Documents, Integers, Spans
from everstep.workers.data.timetable import Timetable, completed, until_step
from everstep.workers.data.tokenising import tokenise
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.output import Output

_CHOSEN_ANEW = (
    " What it held out cannot be told exactly. From now on it may train on documents that it has evaluated, and "
    "evaluate on some that it has trained, so its held-out loss may be too low."
)


@dataclass(frozen=True)
class Upgraded:
    config: RunConfig  # with only the sources that it has had by then
    notices: list[str]


def upgraded(spec: JobSpec, config: RunConfig, made: int, how: Tokenising) -> Upgraded:
    """`spec` names the files where `config` has them."""
    old, new_config = (
        until_step(completed(config), made),
        replace(config, transformers_version=version_of("transformers")),
    )
    before, tokens = RunTokens.of_run(config), RunTokens.of_run(new_config, how, verifies=True)
    reader, cutting = DataReader(spec, tokens), Cutting(old.seq_len, old.pack, old.too_long)
    data = replace(old, files=(), reading=reading_of(spec.data), turn_end_ids=(), template_token_ids=())
    read: dict[int, tuple[Entry, Source, bool]] = {}  # by the first file that it had
    held: list[Integers] = []
    chosen_anew: set[int] = set()
    for entry, source in sources_of(until(spec, made), old):
        if source.first_file in read:
            continue
        data, fresh = reader.tokenised(data, entry, _still_read(entry, old.files_of(source), Output(config.output)))
        cache, noted = tokens.of(data, fresh), before.noted(old, source)
        read[source.first_file] = entry, fresh, noted is not None and noted.compute_digest() != cache.digest
        old_cache: SourceTokens | None = noted
        if share := source.held_out_share:
            files, new_files = old.files_of(source), data.files_of(fresh)
            if not (old_cache and old_cache.file_ends):
                is_as_before = (files, source.kind) == (new_files, fresh.kind)
                old_cache = cache if is_as_before else _read_as_written(files, source.kind, data.reading, tokens)
                if not (old_cache and _has_same_sides(old_cache, cutting, old, source)):
                    chosen_anew.add(source.first_file)
            documents = _documents_in(old_cache, files, cache, new_files) if old_cache else None
            if not (old_cache and documents):
                old_cache, documents = cache, cache.documents
                chosen_anew.add(source.first_file)
            held.append(_as_held_out(documents, sides_by_position(old_cache, cutting, share)[1]))
    data = replace(data, held_out_spans=save_spans(np.concatenate(held, axis=1)) if held else None)

    def reread(source: Source, is_held_out: bool) -> Source:
        entry, fresh, has_other_tokens = read[source.first_file]
        kept = {
            name: getattr(source, name) for name in ("name", "row_limit", "taken_at_fork", "order", "held_out_share")
        }
        new = replace(fresh, **kept, shuffles_blocks=False)
        if not (
            source.held_out_share or is_held_out
        ):  # a source that a change added, which may have held-out documents
            new = replace(new, held_out_spans=data.held_out_spans)
        new = reader.with_rows(data, entry, new, is_held_out)
        if not has_other_tokens and (new.tally.rows, new.tally.tokens) == (source.tally.rows, source.tally.tokens):
            return new
        if source.held_out_share:
            new = reader.with_rows(data, entry, replace(new, held_out_spans=data.held_out_spans), is_held_out)
        return replace(new, planned=source.tally, row_limit=source.row_limit and min(source.row_limit, new.tally.rows))

    sources = [reread(source, False) for source in old.sources]
    sources = [
        replace(source, shift_rows=taken * source.tally.rows // source.as_planned.rows - taken)
        for source, taken in zip(sources, Timetable(old).taken_until(made), strict=True)
    ]
    held_out = [reread(source, True) for source in old.held_out]
    data = replace(reader.with_chat_tokens(data, sources), sources=tuple(sources), held_out=tuple(held_out))
    inexact = {source.name for source in old.sources if source.first_file in chosen_anew}
    notices = [
        f"This release reads {source.name} otherwise than the one that began the run: as {source.tally.tokens:,} "
        f"tokens, where that had {source.as_planned.tokens:,}. The run goes on with these from step {made + 1}, "
        "at the same share of its epoch, and keeps its length." + _CHOSEN_ANEW * (source.name in inexact)
        for source in {one.name: one for one in reversed([*sources, *held_out]) if one.planned}.values()
    ]
    return Upgraded(_with_data(new_config, old, data), notices)


def _still_read(entry: Entry, files: Sequence[DataFile], output: Output) -> Listed:
    if entry.is_on_hub:
        return tuple(files), ()
    chosen, left_out = entry.listing(output)
    return tuple(file for file in files if file.path in chosen) or tuple(files), left_out


def _read_as_written(
    files: Sequence[DataFile], kind: DataKind, reading: Reading, tokens: RunTokens
) -> SourceTokens | None:
    """Stands in for the old tokens: all the files that the run had, as the kind that it took them for."""
    reading = replace(reading, only_text=kind is DataKind.TEXT)
    try:
        return tokenise(files, encoder_for(kind, tokens.tokenizer(), tokens.vocab_size, reading), tokens.how)
    except InputError:  # this release refuses a file that it leaves out anyway
        return None


def _has_same_sides(cache: SourceTokens, cutting: Cutting, old: DataConfig, source: Source) -> bool:
    """The choice followed from the number of chats, or from the lengths of documents."""
    sides = sides_by_position(cache, cutting, source.held_out_share)
    held_out = next((one for one in old.held_out if one.first_file == source.first_file), None)
    pairs = [(spans, side.tally) for spans, side in zip(sides, (source, held_out), strict=True) if side]
    if cache.trained is None:
        return all(np.diff(spans, axis=0).sum() == tally.tokens for spans, tally in pairs)
    return all(usable_sequences(cache, cutting, spans)[0].shape[1] == tally.examples for spans, tally in pairs)


def _documents_in(
    old: SourceTokens, old_files: Sequence[DataFile], new: SourceTokens, new_files: Sequence[DataFile]
) -> Documents | None:
    """The old cache's, named by their numbers in their files. None if the files now have other documents."""
    names = np.stack([new.documents.ids, new.documents.contents])
    by_file = dict(zip(new_files, np.split(names, new.file_ends, axis=1), strict=False))
    counts = np.diff(old.file_ends, prepend=0)
    parts = [by_file.get(file, np.zeros((2, count), np.int64)) for file, count in zip(old_files, counts, strict=True)]
    if [part.shape[1] for part in parts] != counts.tolist():
        return None
    ids, contents = np.concatenate(parts, axis=1)
    return Documents(ids, old.ends, contents)


def _as_held_out(documents: Documents, spans: Spans) -> Integers:
    """Such a run trains other copies of what it holds out. To hold those out now could leave it nothing to train."""
    _, which, copies = np.unique(documents.contents, return_inverse=True, return_counts=True)
    contents = np.where(copies[which] > 1, documents.ids, documents.contents)
    return replace(documents, contents=contents).by_content(spans)


def _with_data(config: RunConfig, old: DataConfig, data: DataConfig) -> RunConfig:
    data = replace(data, token_count=sum(source.tally.tokens for source in data.sources))
    if not (fork := config.fork):
        return replace(config, data=data)
    contents = {old.contents_of(was): data.contents_of(now) for was, now in zip(old.sources, data.sources, strict=True)}
    places = tuple(replace(place, contents=contents.get(place.contents, place.contents)) for place in fork.places)
    return replace(config, data=data, fork=replace(fork, places=places))
