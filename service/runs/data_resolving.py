"""Tokenises a spec's sources, and resolves their rows and their mixtures."""

import functools
import glob
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from everstep.service.runs.data_checks import check_apart, check_rows, check_tokens, named_held_out
from everstep.service.runs.objectives import as_read_for, choose_objective, notices_on_reading
from everstep.service.spec.changes import all_entries, at_step, stages
from everstep.service.spec.data_sources import EVAL, TRAIN, Entry, entries, reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import Objective
from everstep.workers.contract.data_config import (
    DataConfig,
    DataFile,
    DataKind,
    MixturePhase,
    Source,
    TokenCounts,
    TooLong,
    contents_key,
)
from everstep.workers.data.detection import check_options, detect_kind, find_unused_columns
from everstep.workers.data.encoders import ChatEncoder
from everstep.workers.data.file_batches import hashed_on_nodes
from everstep.workers.data.fingerprints import fingerprint, fingerprints, open_location
from everstep.workers.data.held_out import choose_held_out
from everstep.workers.data.in_place import is_read_in_place
from everstep.workers.data.records import about
from everstep.workers.data.run_rows import RunRows, RunTokens
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.sources import name_before_upload
from everstep.workers.data.span_files import save_spans
from everstep.workers.data.spans import Integers, Spans
from everstep.workers.data.summary import MOST_LISTED
from everstep.workers.data.timetable import latest_first
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_WEIGHT_SCALE = 1 << 48
_EVAL_TOKENS = 10_000_000
_TOKENS_AT_ONCE = 1 << 22
_LEAST_SHARED = 0.1  # of the smaller source's documents. Unrelated corpora have a few in common

Listed = tuple[tuple[DataFile, ...], Sequence[str]]  # a source's files, and the names of those that are left out


class DataReader:
    def __init__(self, spec: JobSpec, tokens: RunTokens, known: Sequence[DataFile] = ()) -> None:
        """`known` are the files that the run or its parent has had."""
        self._spec, self._tokens, self._known = spec, tokens, [*known]
        self._paths = {entry.source.path for entry in all_entries(spec)}
        self._listed: dict[object, Listed] = {}
        self.notices: dict[str, None] = {}  # on the sources that it has read

    def listed(self, entry: Entry) -> Listed:
        if entry.reading_key not in self._listed:
            self._listed[entry.reading_key] = self._list(entry)
        return self._listed[entry.reading_key]

    @functools.cached_property
    def objective(self) -> Objective:
        return choose_objective(self._spec, lambda: {one: self._kind(one) for one in entries(self._spec.data, TRAIN)})

    def _kind(self, entry: Entry, listed: Listed | None = None) -> DataKind:
        with about(entry.field):
            files = _opened((listed or self.listed(entry))[0])
            return detect_kind(files, None, self._spec.data.format, entry.options) or DataKind.TEXT

    def _list(self, entry: Entry) -> Listed:
        with about(entry.field):
            found, left_out = entry.listing(Output(str(self._spec.output)))
            check_options(locations := list(found), entry.options)
            if is_read_in_place(locations, self._known, entry.options):
                files = tuple(fingerprint(location, samples=True) for location in locations)
            else:
                files = fingerprints(locations, hashed_on_nodes(locations, self._tokens.how))
        self._known += files
        return files, left_out

    def first(
        self,
        listed: Sequence[Listed],
        held_before: Integers | None = None,
        choose: Callable[[SourceTokens, float], Spans] = choose_held_out,
        auto_eval_tokens: int | None = _EVAL_TOKENS,
    ) -> DataConfig:
        """Before any change, and with no length. A fork keeps out what was `held_before`, and has a say in the rest."""
        spec = self._spec.data
        data = DataConfig(
            (), spec.seq_len, 0, None, pack=spec.pack, too_long=TooLong(spec.too_long), reading=reading_of(spec)
        )
        data, read = replace(data, separate_documents=spec.separate_documents), []
        for entry, files in zip(entries(spec), listed, strict=True):
            data, source = self.tokenised(data, entry, files)
            read.append((entry, source))
        training = [(entry, source) for entry, source in read if entry.field == TRAIN]
        share = spec.eval if isinstance(spec.eval, float) else 0
        caches = [self._tokens.of(data, source) for _, source in training if share]
        held = [cache.documents.by_content(choose(cache, share)) for cache in caches]
        if held := held if held_before is None else [*held, held_before]:
            data = replace(data, held_out_spans=save_spans(np.unique(np.concatenate(held, axis=1), axis=1)))
        training = [
            (entry, replace(one, held_out_share=share, held_out_spans=data.held_out_spans)) for entry, one in training
        ]
        for_eval = [pair for pair in training if pair[0].source.weight != 0] if share else read[len(training) :]
        sources = [self.with_rows(data, entry, source) for entry, source in training]
        held_out = [self.with_rows(data, entry, source, is_held_out=True) for entry, source in for_eval]
        given = spec.eval_tokens
        eval_tokens = auto_eval_tokens if given == "auto" else None if given == "all" else given
        most_rows = eval_tokens // spec.seq_len if eval_tokens else sum(source.tally.rows for source in held_out)
        return replace(
            self.with_chat_tokens(data, sources),
            held_out=tuple(_sampled(entries(spec, EVAL), held_out, most_rows)),
            sources=tuple(sources),
            mixtures=(_phase(1, entries(spec, TRAIN), range(len(sources)), sources),),
            eval_tokens=eval_tokens,
        )

    def with_mixtures(
        self, data: DataConfig, made: int = 0, listed: Callable[[int, Entry], Listed | None] = lambda *_: None
    ) -> DataConfig:
        """With those of the spec's `changes`, and the sources that they add. `data` has those up to step `made`.

        `listed` may know an entry's files from an earlier start.
        """
        past = {phase.first_step: phase for phase in data.mixtures if phase.listed}
        data = replace(data, mixtures=(replace(data.mixtures[0], drawn_at_fork=None),))
        for stage in (stage for stage in stages(self._spec) if TRAIN in stage.changed):
            step, mixture = stage.first_step, entries(stage.data, TRAIN)
            if step <= made:
                data = replace(data, mixtures=(*data.mixtures, replace(past[step], drawn_at_fork=None)))
                continue
            with at_step(step):
                files = [listed(step, entry) or self.listed(entry) for entry in mixture]
                data = self._with_mixture(data, step, mixture, files)
        return replace(data, token_count=sum(source.tally.tokens for source in data.sources))

    def tokenised(self, data: DataConfig, entry: Entry, listed: Listed) -> tuple[DataConfig, Source]:
        """Appends the files, and gives a source that has no rows yet."""
        files, left_out = listed
        kind = as_read_for(self.objective, entry, found := self._kind(entry, listed))
        self.notices |= dict.fromkeys(notices_on_reading(self.objective, entry, found))
        with about(entry.field):
            source = Source(
                entry.source.name or self._default_name(entry, listed),
                kind,
                len(data.files),
                len(files),
                TokenCounts(0, 0),
                shuffles_blocks=not kind.has_labels,
                left_out=tuple(left_out[:MOST_LISTED]),
                left_out_count=len(left_out),
                options=entry.options,
                delimiters=self._tokens.tokenizer().delimiters,
            )
            data = replace(data, files=data.files + files)
            check_tokens(self._tokens.of(data, source), source, data, self._tokens)
            return data, replace(source, unused_columns=find_unused_columns(_opened(files), kind, entry.options))

    def with_rows(self, data: DataConfig, entry: Entry, source: Source, is_held_out: bool = False) -> Source:
        rows = RunRows(self._tokens, data).cut(source, is_held_out)
        check_rows(rows, entry, source, self._spec)
        return replace(source, tally=rows.tally, digest=rows.digest)

    def with_chat_tokens(self, data: DataConfig, sources: Sequence[Source]) -> DataConfig:
        """The ends of turns, and those of the template's tokens that the data makes it write."""
        caches = [self._tokens.of(data, source) for source in sources if source.kind.has_chats]
        if not caches:
            return data
        encoder = ChatEncoder(self._tokens.tokenizer(), data.reading)
        template, seen = encoder.template_tokens(), np.zeros(encoder.vocab_size, bool)
        for cache in caches:
            for start in range(0, cache.token_count, _TOKENS_AT_ONCE):
                seen[cache.read("tokens", slice(start, min(cache.token_count, start + _TOKENS_AT_ONCE)))] = True
        written = (number for number in template.ids if seen[number])
        return replace(
            data,
            turn_end_ids=tuple(dict.fromkeys(data.turn_end_ids + template.turn_end_ids)),
            template_token_ids=tuple(dict.fromkeys([*data.template_token_ids, *written])),
        )

    def _default_name(self, entry: Entry, listed: Listed) -> str:
        """As much of the end of its path as tells it from the spec's other sources."""
        files, left_out = listed
        if entry.is_on_hub:
            return entry.source.path
        if uploaded := name_before_upload(files[0].path):
            return uploaded + f" and {len(files) - 1:,} more" * (len(files) > 1)
        path = files[0].path if len(files) == 1 and not left_out else entry.source.path
        others = self._paths - {entry.source.path, path}
        parts = path.rpartition("://")[2].strip("/").split("/")
        ends = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        plain = (end for end in ends if not glob.has_magic(end.partition("/")[0]))
        return next((end for end in plain if not any(one.endswith(f"/{end}") for one in others)), ends[0])

    def _with_mixture(
        self, data: DataConfig, step: int, mixture: Sequence[Entry], listed: Sequence[Listed]
    ) -> DataConfig:
        numbers: list[int] = []
        earlier = latest_first(data, step - 1)
        for entry, files in zip(mixture, listed, strict=True):
            contents = contents_key(files[0], entry.options)
            same = next(
                (at for at in earlier if at not in numbers and data.contents_of(data.sources[at]) == contents), None
            )
            # It goes on where it was, unless other sources have trained on its documents since.
            since = [] if same is None or data.mixtures[-1].row_weights[same] else earlier[: earlier.index(same)]
            is_renamed = same is not None and entry.source.name not in (None, data.sources[same].name)
            if same is None or is_renamed or self._overlapping(data, data.sources[same], since):
                data = self._with_source(data, entry, files, earlier)
                same = len(data.sources) - 1
            numbers.append(same)
        phase = replace(_phase(step, mixture, numbers, data.sources), listed=tuple(numbers))
        return replace(data, mixtures=(*data.mixtures, phase))

    def _with_source(self, data: DataConfig, entry: Entry, listed: Listed, earlier: Sequence[int]) -> DataConfig:
        """No more is held out, so that the held-out loss keeps its meaning."""
        if entry.source.weight != 0:
            held_out = {file.path for source in named_held_out(data) for file in data.files_of(source)}
            check_apart(entry, [file.path for file in listed[0]], held_out, self._spec.data)
        data, source = self.tokenised(data, entry, listed)
        source = replace(source, held_out_spans=data.held_out_spans, follows=self._overlapping(data, source, earlier))
        source = self.with_rows(data, entry, source)
        return replace(self.with_chat_tokens(data, [source]), sources=(*data.sources, source))

    def _overlapping(self, data: DataConfig, source: Source, others: Sequence[int]) -> tuple[int, ...]:
        own = data.files_of(source), self._tokens.of(data, source)
        theirs = ((at, data.files_of(data.sources[at]), self._tokens.of(data, data.sources[at])) for at in others)
        return tuple(at for at, files, cache in theirs if overlap(*own, files, cache))


def overlap(files: Sequence[DataFile], cache: SourceTokens, others: Sequence[DataFile], theirs: SourceTokens) -> bool:
    if {file.sha256 for file in files} & {file.sha256 for file in others}:
        return True
    shared = np.isin(cache.documents.ids, theirs.documents.ids).sum()
    return bool(shared > _LEAST_SHARED * min(len(cache.ids), len(theirs.ids)))


def sources_of(spec: JobSpec, data: DataConfig) -> Iterator[tuple[Entry, Source]]:
    """What became of each source that the spec names: under `data`, and then in each of its `changes`."""
    yield from zip(entries(spec.data, TRAIN), data.sources, strict=False)
    yield from zip(entries(spec.data, EVAL), data.held_out, strict=False)
    for _, entry, source in changed_sources(spec, data):
        yield entry, source


def distinct_sources_of(spec: JobSpec, data: DataConfig) -> Iterable[tuple[Entry, Source]]:
    """Without the repeats of a source that several mixtures have."""
    return {(entry.reading_key, one.first_file): (entry, one) for entry, one in sources_of(spec, data)}.values()


def changed_sources(spec: JobSpec, data: DataConfig) -> Iterator[tuple[int, Entry, Source]]:
    listed = {phase.first_step: phase.listed for phase in data.mixtures if phase.listed}
    for stage in (stage for stage in stages(spec) if TRAIN in stage.changed):
        for entry, at in zip(entries(stage.data, TRAIN), listed[stage.first_step], strict=True):
            yield stage.first_step, entry, data.sources[at]


def _opened(files: Sequence[DataFile]) -> Iterator[StoragePath]:
    return (open_location(file.path) for file in files)


def _phase(step: int, mixture: Sequence[Entry], numbers: Sequence[int], sources: Sequence[Source]) -> MixturePhase:
    """`numbers` has each entry's place in `sources`."""
    weights = dict(zip(numbers, _row_weights(mixture, [sources[at] for at in numbers]), strict=True))
    caps = {at: entry.source.max_epochs for at, entry in zip(numbers, mixture, strict=True)}
    every = range(len(sources))
    max_epochs = tuple(map(caps.get, every)) if any(caps.values()) else ()
    return MixturePhase(step, tuple(weights.get(at, 0) for at in every), max_epochs=max_epochs)


def _row_weights(mixture: Sequence[Entry], sources: Sequence[Source]) -> tuple[int, ...]:
    """Weights are shares of tokens, so a source whose rows hold more padding gives more rows."""
    tallies = [source.as_planned for source in sources]
    if mixture[0].source.weight is None:
        return tuple(tally.rows for tally in tallies)
    shares = [
        Fraction(str(entry.source.weight)) * tally.rows / tally.tokens
        for entry, tally in zip(mixture, tallies, strict=True)
    ]
    total = sum(shares)
    return tuple(math.ceil(share / total * _WEIGHT_SCALE) for share in shares)


def _sampled(mixture: Sequence[Entry], sources: Sequence[Source], most_rows: int) -> list[Source]:
    """Limits the held-out sources to `most_rows` in all, and at least one each.

    With weights they keep to those. Without, they share the rows evenly, so that no set's curve is needlessly noisy.
    """
    sizes = [source.tally.rows for source in sources]
    if mixture and mixture[0].source.weight is not None:
        weights = _row_weights(mixture, sources)
        scale = min(map(Fraction, sizes, weights))
        if sum(counts := [round(weight * scale) for weight in weights]) > most_rows:
            counts = [weight * most_rows // sum(weights) for weight in weights]
    else:
        counts = [0] * len(sizes)
        for done, at in enumerate(np.argsort(sizes, kind="stable")):
            counts[at] = min(sizes[at], (most_rows - sum(counts)) // (len(sizes) - done))
    return [replace(source, row_limit=max(1, count)) for source, count in zip(sources, counts, strict=True)]
