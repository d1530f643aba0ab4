"""What a fork takes over of its parent's data: what is held out, and how far each epoch has come."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from everstep.service.spec.changes import until
from everstep.service.spec.data_resolving import overlap
from everstep.service.spec.older_runs import upgraded
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import RunConfig, SourcePlace
from everstep.workers.contract.data_config import DataConfig, DataFile, Inherited
from everstep.workers.contract.errors import InputError
from everstep.workers.data.epochs import Epochs, Position, inherited_position
from everstep.workers.data.held_out import choose_held_out
from everstep.workers.data.parts import Tokenising
from everstep.workers.data.run_rows import OtherTokensError, RunRows, RunTokens
from everstep.workers.data.span_files import load_spans, save_spans
from everstep.workers.data.spans import NO_SPANS, Documents, Integers, Spans, union
from everstep.workers.data.timetable import Timetable, completed, latest_first, superseded, until_step
from everstep.workers.data.token_cache import TokenCache
from everstep.workers.storage.output import Output


class ParentData:
    """It reads only those of the parent's sources that the cache has, or that share a file with the fork."""

    def __init__(self, spec: JobSpec, config: RunConfig, step: int, files: Sequence[DataFile], how: Tokenising) -> None:
        self._own = own = {file.sha256: file for file in files}
        data = replace(completed(config), files=tuple(own.get(file.sha256, file) for file in config.data.files))
        config = replace(config, data=data)
        if not config.transformers_version and any(file.sha256 in own for file in data.files):
            config = upgraded(until(spec, step), config, step, how).config
        self._config, self._step, self._data = config, step, until_step(completed(config), step)
        self._tokens = RunTokens.of_run(config, how, verifies=True)
        self._taken = Timetable(self._data).taken_until(step)
        name = self._data.held_out_spans
        self.held_out: Integers | None = load_spans(name, Output(config.output)) if name else None

    def choose_held_out(self, cache: TokenCache, share: float) -> Spans:
        """What the parent held out and, for a larger share or other data, some of what it has not trained."""
        held = NO_SPANS if self.held_out is None else cache.documents.in_tokens(self.held_out)
        if held.size and share <= max(source.held_out_share for source in self._data.sources):
            return held
        trained = [
            epochs.rows.cache.everything
            if epochs.epochs_done(self._taken[at])
            else epochs.position(self._taken[at]).trained
            for at, epochs in self._epochs.items()
        ]
        theirs = (
            epochs.rows.cache.documents.by_document(spans)
            for epochs, spans in zip(self._epochs.values(), trained, strict=True)
        )
        return choose_held_out(cache, share, held, union(*map(cache.documents.in_tokens, theirs)))

    def places(self, data: DataConfig, tokens: RunTokens) -> tuple[list[SourcePlace], int]:
        """One for each of the fork's sources, then the parent's others. And how many rows they count as given."""
        ended, is_seed_same = superseded(self._data, self._step), tokens.seed == self._config.train.seed
        left = [
            at
            for at, taken in enumerate(self._taken)
            if at not in ended and (taken or self._data.sources[at].head_start_rows)
        ]
        own_ended, begun = superseded(data, self._step + 1), len(until_step(data, self._step + 1).sources)
        places, counted = [], 0
        for number, source in enumerate(data.sources):
            place = SourcePlace(
                data.contents_of(source), None, 0, source.tally.rows, source.digest, source.shuffles_blocks
            )
            same = (at for at in left if self._data.sources[at].digest == source.digest and is_seed_same)
            unread = (
                at
                for at in left
                if at not in self._epochs and self._data.contents_of(self._data.sources[at]) == place.contents
            )
            if number in own_ended:
                pass
            elif (number < begun or not source.follows) and (at := next(same, None)) is not None:
                place = self._place(left.pop(left.index(at)))
            elif (at := next(unread, None)) is not None:  # all that is known of it is its share of an epoch
                place = replace(
                    place, taken=self._taken[at] * place.rows // self._data.sources[left.pop(left.index(at))].tally.rows
                )
            elif inherited := self._inherited(data.files_of(source), tokens.of(data, source)):
                alone = replace(data, sources=(replace(source, inherited=inherited, follows=()),))
                place = replace(place, inherited=inherited, head_start_rows=RunRows(tokens, alone).epochs(0).head_start)
            places.append(place)
            counted += (place.taken + place.head_start_rows) * (number < begun)
        others = [
            self._place(at)
            for at in left
            if is_seed_same and (at in self._epochs or not self._data.sources[at].follows)
        ]
        return places + others, counted

    @functools.cached_property
    def _epochs(self) -> dict[int, Epochs]:
        """The latest first."""
        rows, found = RunRows(self._tokens, self._data), {}
        for at in latest_first(self._data, self._step) if self._config.transformers_version else ():
            source = self._data.sources[at]
            if any(file.sha256 in self._own for file in self._data.files_of(source)) or self._tokens.noted(
                self._data, source
            ):
                try:
                    found[at] = rows.epochs(at)
                except OtherTokensError:  # as after an upgrade of transformers
                    continue
                except InputError as error:
                    raise InputError(
                        f"fork_from: what the parent has trained cannot be told without its data. {error}"
                    ) from None
        return found

    def _place(self, at: int) -> SourcePlace:
        """Of one that the fork may go on with row for row."""
        source, inherited = self._data.sources[at], self._data.sources[at].inherited
        if source.follows:
            epochs = self._epochs[at]
            inherited = Inherited(
                epochs.epochs_before, save_spans(epochs.rows.cache.documents.by_document(epochs.trained_before()))
            )
        elif inherited:
            save_spans(load_spans(inherited.trained_spans, Output(self._config.output)))
        return SourcePlace(
            self._data.contents_of(source),
            at if source.order is None else source.order,
            self._taken[at],
            source.tally.rows,
            source.digest,
            source.shuffles_blocks,
            inherited,
            source.head_start_rows,
            source.shift_rows,
        )

    def _inherited(self, files: Sequence[DataFile], cache: TokenCache) -> Inherited | None:
        earlier: list[tuple[Documents, Position]] = []
        for at, epochs in self._epochs.items():
            if overlap(files, cache, self._data.files_of(self._data.sources[at]), epochs.rows.cache):
                earlier.append((epochs.rows.cache.documents, epochs.position(self._taken[at])))
        if not earlier:
            return None
        position = inherited_position(cache.documents, earlier)
        return Inherited(position.epochs, save_spans(cache.documents.by_document(position.trained)))
