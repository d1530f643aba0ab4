"""Brings a run of format 3 or older to today's reading of its data, with its place and its length kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from everstep.service.spec.changes import until
from everstep.service.spec.data_resolving import DataReader, Listed, sources_of
from everstep.service.spec.data_sources import Entry, reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataConfig, DataFile, Source
from everstep.workers.data.held_out import sides_by_position
from everstep.workers.data.parts import Tokenising
from everstep.workers.data.row_tables import Cutting
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.span_files import save_spans
from everstep.workers.data.spans import Documents, Integers
from everstep.workers.data.timetable import Timetable, completed, until_step
from everstep.workers.data.token_cache import TokenCache
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.output import Output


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
    for entry, source in sources_of(until(spec, made), old):
        if source.first_file in read:
            continue
        data, fresh = reader.tokenised(data, entry, _still_read(entry, old.files_of(source), Output(config.output)))
        cache, old_cache = tokens.of(data, fresh), before.noted(old, source)
        read[source.first_file] = entry, fresh, old_cache is not None and old_cache.compute_digest() != cache.digest
        if share := source.held_out_share:
            ids = _ids_in(old_cache, old.files_of(source), cache, data.files_of(fresh))
            chosen_from, documents = (
                (old_cache, Documents(ids, old_cache.ends))
                if old_cache and ids is not None
                else (cache, cache.documents)
            )
            held.append(documents.by_document(sides_by_position(chosen_from, cutting, share)[1]))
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
    notices = [
        f"This release reads {source.name} otherwise than the one that began the run: as {source.tally.tokens:,} "
        f"tokens, where that had {source.as_planned.tokens:,}. The run goes on with these from step {made + 1}, "
        "at the same share of its epoch, and keeps its length."
        for source in {one.name: one for one in reversed([*sources, *held_out]) if one.planned}.values()
    ]
    return Upgraded(_with_data(new_config, old, data), notices)


def _still_read(entry: Entry, files: Sequence[DataFile], output: Output) -> Listed:
    if entry.is_on_hub:
        return tuple(files), ()
    chosen, left_out = entry.listing(output)
    return tuple(file for file in files if file.path in chosen) or tuple(files), left_out


def _ids_in(
    old: TokenCache | None, old_files: Sequence[DataFile], new: TokenCache, new_files: Sequence[DataFile]
) -> Integers | None:
    """Of the old cache's documents, by their numbers in their files. None if the files now have other documents."""
    if old is None or not old.file_ends:
        return None
    by_file = dict(zip(new_files, np.split(new.documents.ids, new.file_ends), strict=False))
    counts = np.diff(old.file_ends, prepend=0)
    ids = [by_file.get(file, np.zeros(count, np.int64)) for file, count in zip(old_files, counts, strict=True)]
    return np.concatenate(ids) if list(map(len, ids)) == counts.tolist() else None


def _with_data(config: RunConfig, old: DataConfig, data: DataConfig) -> RunConfig:
    data = replace(data, token_count=sum(source.tally.tokens for source in data.sources))
    if not (fork := config.fork):
        return replace(config, data=data)
    contents = {old.contents_of(was): data.contents_of(now) for was, now in zip(old.sources, data.sources, strict=True)}
    places = tuple(replace(place, contents=contents.get(place.contents, place.contents)) for place in fork.places)
    return replace(config, data=data, fork=replace(fork, places=places))
