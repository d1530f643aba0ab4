"""What a fork takes over of its parent's data: what is held out, and how far each epoch has come."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from everstep.service.runs.data_checks import LOSS_IS_TOO_LOW, named_held_out, trained_sources
from everstep.service.runs.data_resolving import overlap
from everstep.service.runs.older_runs import upgraded
from everstep.service.spec.changes import until
from everstep.service.spec.data_sources import EVAL
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import Fork, RunConfig, SourcePlace
from everstep.workers.contract.data_config import DataConfig, DataFile, Inherited
from everstep.workers.contract.errors import InputError
from everstep.workers.data.epochs import Epochs, Position, inherited_position
from everstep.workers.data.held_out import choose_held_out
from everstep.workers.data.parts import Tokenising
from everstep.workers.data.run_rows import OtherTokensError, RunRows, RunTokens
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.span_files import load_spans, save_spans
from everstep.workers.data.spans import NO_SPANS, Documents, Integers, Spans, difference, union
from everstep.workers.data.summary import listed
from everstep.workers.data.timetable import Timetable, completed, latest_first, superseded, until_step
from everstep.workers.storage.output import Output

_MOST_CARRIED_DOCUMENTS = 1 << 22  # of a source. Each takes 24 bytes in the fork's output
_UNRECORDED = ("the data of an earlier ancestor",)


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
        self._used = [at for at, taken in enumerate(self._taken) if taken or self._data.sources[at].head_start_rows]
        self._going_on: set[int] = set()  # row for row, so that the fork's own place tells what they have trained
        self._holds_out_more = False
        self._repeating: list[str] = []
        self.eval_tokens = self._data.eval_tokens
        self._trained_by = functools.cache(self._list_trained)
        self.held_out: Integers | None = load_spans(name, Output(config.output)) if name else None

    def choose_held_out(self, cache: SourceTokens, share: float) -> Spans:
        """What the parent held out and, for a larger share or other data, some of what no ancestor has trained."""
        held = NO_SPANS if self.held_out is None else cache.documents.in_tokens(self.held_out)
        if held.size and share <= max(source.held_out_share for source in self._data.sources):
            return held
        chosen = choose_held_out(cache, share, held, self._trained_in(cache))
        self._holds_out_more |= bool(difference(chosen, held).size)
        return chosen

    def with_lineage(self, fork: Fork) -> Fork:
        """After `places`. The fork's own forks will have neither this parent nor its data."""
        for place in self._config.fork.places if self._config.fork else ():
            if place.inherited:  # into the cache, from which the fork's output gets it
                load_spans(place.inherited.trained_spans, Output(self._config.output))
        others = [at for at in self._used if at in self._epochs and at not in self._going_on]
        carried = [at for at in others if len(self._epochs[at].rows.cache.ids) <= _MOST_CARRIED_DOCUMENTS]
        trained = [*self._trained_by_ancestors, *map(self._trained_by, carried)]
        too_large = (self._data.sources[at].name for at in others if at not in carried)
        return replace(
            fork,
            trained_spans=save_spans(np.unique(np.concatenate(trained, axis=1), axis=1)) if trained else None,
            unlisted_sources=tuple(dict.fromkeys([*self._unknown, *too_large])),
        )

    def notices(self, data: DataConfig, tokens: RunTokens) -> list[str]:
        """After `places`. Where held-out and trained data meet across the fork, or may, and where text repeats."""
        theirs = {self._data.contents_of(source): source for source in named_held_out(self._data)}
        new = [source for source in named_held_out(data) if data.contents_of(source) not in theirs]
        notices = [
            f"{source.name} is in {EVAL}, but {count:,} of its documents were trained before the fork. "
            f"{LOSS_IS_TOO_LOW}"
            for source in new
            if (count := self._count_trained(tokens.of(data, source)))
        ]
        if self._unknown and (new or self._holds_out_more):
            notices.append(
                "The fork holds out documents that its parent did not. They may have been trained before the fork, "
                f"in {listed(self._unknown)}, which could not be compared with them."
            )
        held_out = {file.sha256 for source in theirs.values() for file in self._data.files_of(source)}
        held_out -= {file.sha256 for source in trained_sources(self._data) for file in self._data.files_of(source)}
        files = (file for source in trained_sources(data) for file in data.files_of(source))
        if paths := [file.path for file in files if file.sha256 in held_out]:
            notices.append(f"The fork trains on what its parent had in {EVAL}: {listed(paths)}.")
        if self._repeating:
            notices.append(
                f"The parent shuffled single rows of {listed(self._repeating)}, so the rest of its epoch is too "
                "scattered to fill longer rows. The fork goes on at the same share of an epoch, and repeats some text."
            )
        return notices

    def places(self, data: DataConfig, tokens: RunTokens) -> tuple[list[SourcePlace], int]:
        """One for each of the fork's sources, then the parent's others. And how many rows they count as given."""
        ended, is_seed_same = superseded(self._data, self._step), tokens.seed == self._config.train.seed
        left = [at for at in self._used if at not in ended]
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
                if number < len(until_step(data, self._step).sources):
                    self._going_on.add(at)
            elif (at := next(unread, None)) is not None:  # all that is known of it is its share of an epoch
                place = replace(
                    place, taken=self._taken[at] * place.rows // self._data.sources[left.pop(left.index(at))].tally.rows
                )
            elif (at := next((at for at in left if self._would_splice(at, place, data)), None)) is not None:
                place = self._at_same_share(left.pop(left.index(at)), place)
                self._repeating.append(source.name)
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

    @functools.cached_property
    def _unknown(self) -> list[str]:
        """The names of the ancestors' sources of which it cannot be told what was trained."""
        fork, sources = self._config.fork, self._data.sources
        earlier = () if fork is None else _UNRECORDED if fork.unlisted_sources is None else fork.unlisted_sources
        # Of a source that format 3 read otherwise, only the share of its epoch is known.
        return [*earlier, *(sources[at].name for at in self._used if at not in self._epochs or sources[at].planned)]

    @functools.cached_property
    def _trained_by_ancestors(self) -> list[Integers]:
        name = self._config.fork.trained_spans if self._config.fork else None
        return [load_spans(name, Output(self._config.output))] if name else []

    def _list_trained(self, at: int) -> Integers:
        epochs, taken = self._epochs[at], self._taken[at]
        spans = epochs.rows.cache.everything if epochs.epochs_done(taken) else epochs.position(taken).trained
        documents = epochs.rows.cache.documents
        if self.held_out is not None:
            spans = difference(spans, documents.in_tokens(self.held_out))
        return documents.by_content(spans)

    def _trained_in(self, cache: SourceTokens) -> Spans:
        trained = [*self._trained_by_ancestors, *map(self._trained_by, self._epochs)]
        return union(*map(cache.documents.in_tokens, trained))

    def _count_trained(self, cache: SourceTokens) -> int:
        return len(np.unique(cache.documents.by_document(self._trained_in(cache))[0]))

    def _place(self, at: int) -> SourcePlace:
        """Returns the place in a source that the fork may go on with row for row."""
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

    def _would_splice(self, at: int, place: SourcePlace, data: DataConfig) -> bool:
        """Whether longer rows from the rest of that source's epoch would be unrelated scraps of text."""
        source, old = self._data.sources[at], self._data
        is_scattered = old.pack and not (source.shuffles_blocks or source.kind.has_labels)
        return is_scattered and data.pack and data.seq_len > old.seq_len and old.contents_of(source) == place.contents

    def _at_same_share(self, at: int, place: SourcePlace) -> SourcePlace:
        source = self._data.sources[at]
        taken = (self._taken[at] + source.head_start_rows + source.shift_rows) * place.rows // source.tally.rows
        return replace(place, order=at if source.order is None else source.order, taken=taken, shuffles_blocks=False)

    def _inherited(self, files: Sequence[DataFile], cache: SourceTokens) -> Inherited | None:
        earlier: list[tuple[Documents, Position]] = []
        for at, epochs in self._epochs.items():
            if overlap(files, cache, self._data.files_of(self._data.sources[at]), epochs.rows.cache):
                earlier.append((epochs.rows.cache.documents, epochs.position(self._taken[at])))
        if not earlier:
            return None
        position = inherited_position(cache.documents, earlier)
        return Inherited(position.epochs, save_spans(cache.documents.by_document(position.trained)))
