"""A run's rows, from this node's cache. Those that are missing are made."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataConfig, DataKind, Source
from everstep.workers.contract.errors import InputError
from everstep.workers.data.encoders import encoder_for
from everstep.workers.data.epochs import Epochs, Position, inherited_position
from everstep.workers.data.fingerprints import is_sampled
from everstep.workers.data.held_out import sides_by_position
from everstep.workers.data.in_place import InPlaceTokens
from everstep.workers.data.parts import HERE, Tokenising
from everstep.workers.data.records import about
from everstep.workers.data.row_tables import Cutting, Selection, rows_of
from everstep.workers.data.rows import JoinedRows, Rows
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.span_files import load_spans
from everstep.workers.data.spans import Spans, difference, intersection
from everstep.workers.data.timetable import Timetable
from everstep.workers.data.token_cache import TokenCache, tokens_folder
from everstep.workers.data.tokenising import tokenise
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.files import replace_file
from everstep.workers.storage.output import Output


class OtherTokensError(InputError):
    pass


@dataclass
class RunTokens:
    """The tokens of a run's sources. With `verifies`, what the cache holds is checked as it is opened."""

    run_id: str
    output: str
    seed: int
    vocab_size: int
    transformers_version: str
    tokenizer: Callable[[], Tokenizer]
    how: Tokenising = HERE
    verifies: bool = False
    _opened: dict[tuple[str, DataKind], SourceTokens] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_run(cls, config: RunConfig, how: Tokenising = HERE, verifies: bool = False) -> "RunTokens":
        of_run = config.run_id, config.output, config.train.seed, config.model.architecture.vocab_size
        tokenizer = functools.cache(lambda: Tokenizer.of_run(config))
        return cls(*of_run, config.transformers_version, tokenizer, how, verifies)

    def of(self, data: DataConfig, source: Source) -> SourceTokens:
        key = data.contents_of(source), source.kind
        if key not in self._opened:
            files = data.files_of(source)
            if source.kind is DataKind.TOKENS and is_sampled(files[0]):
                self._opened[key] = InPlaceTokens(files, source, self.vocab_size, self.verifies)
            else:
                self._opened[key] = self.noted(data, source) or self._tokenise(data, source)
        return self._opened[key]

    def noted(self, data: DataConfig, source: Source) -> TokenCache | None:
        """A note of where they are spares each new trainer the tokenizer, so a recovery from memory needs no store."""
        note = tokens_folder() / self._note(data, source)
        with contextlib.suppress(OSError, ValueError):
            return TokenCache.open(note.with_name(note.read_text()), self.verifies)
        return None

    def cache_folders(self, data: DataConfig) -> list[Path]:
        """Those in which this machine has the run's tokens or rows. It opens none of them."""
        folders = []
        for source in (*data.sources, *data.held_out):
            with contextlib.suppress(FileNotFoundError):
                if source.kind is DataKind.TOKENS and is_sampled((files := data.files_of(source))[0]):
                    folders.append(InPlaceTokens(files, source, self.vocab_size).folder)
                else:
                    folders.append(tokens_folder() / (tokens_folder() / self._note(data, source)).read_text())
        return folders

    def _tokenise(self, data: DataConfig, source: Source) -> TokenCache:
        encoder = encoder_for(source.kind, self.tokenizer(), self.vocab_size, data.reading, source.options)
        cache = tokenise(data.files_of(source), encoder, self.how)
        with contextlib.suppress(OSError):
            replace_file(tokens_folder() / self._note(data, source), cache.folder.name.encode())
        return cache

    def _note(self, data: DataConfig, source: Source) -> str:
        key = f"{self.run_id} {data.contents_of(source)}" + f" {source.kind}" * bool(self.transformers_version)
        return f"run-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


class RunRows:
    """`data` may be the run's with other skips or phases."""

    def __init__(self, tokens: RunTokens, data: DataConfig) -> None:
        self._tokens, self._data = tokens, data
        self._output = Output(tokens.output)
        self._cutting = Cutting(self._data.seq_len, self._data.pack, self._data.too_long)
        self._epochs: dict[int, tuple[Epochs, object]] = {}

    def rows(self, source: Source, is_held_out: bool = False) -> Rows:
        """Refused unless they are those that the run has had so far."""
        field, version = "data.eval" if is_held_out else "data.train", self._tokens.transformers_version
        with about(field):
            rows = self.cut(source, is_held_out)
        is_alike = (rows.tally.tokens, rows.tally.rows) == (source.tally.tokens, source.tally.rows)
        if not is_alike or source.digest not in ("", rows.digest):
            fix = "Suspend the job and resume it, so that it goes on with the tokens that this release reads."
            if version:
                fix = (
                    f"The run has had transformers {version}, and this machine has {version_of('transformers')}. "
                    "Use the same transformers and tokenizers everywhere, or fork the run."
                )
            raise OtherTokensError(
                f"{field}: {source.name} gives other tokens here ({rows.tally.tokens:,}) than when the run began "
                f"({source.tally.tokens:,}). {fix}"
            )
        return rows

    def cut(self, source: Source, is_held_out: bool = False) -> Rows:
        cache = self._tokens.of(self._data, source)
        return rows_of(cache, self._cutting_of(source), self._side(cache, source, is_held_out), self._tokens.verifies)

    def epochs(self, number: int) -> Epochs:
        """Of the training source with that number."""
        return self._keyed_epochs(number)[0]

    def _cutting_of(self, source: Source) -> Cutting:
        return dataclasses.replace(self._cutting, preference=source.kind if source.kind.is_preference else None)

    def _side(self, cache: SourceTokens, source: Source, is_held_out: bool) -> Selection | None:
        if name := source.held_out_spans:
            side = intersection if is_held_out else difference

            def spans() -> Spans:
                return side(cache.everything, cache.documents.in_tokens(load_spans(name, self._output)))

            return Selection([name, is_held_out], spans, is_held_out)
        if share := source.held_out_share:
            key = [share, is_held_out]
            return Selection(key, lambda: sides_by_position(cache, self._cutting, share)[is_held_out], is_held_out)
        return None

    def _keyed_epochs(self, number: int) -> tuple[Epochs, object]:
        """With a key that differs if its rows or their order do."""
        if number not in self._epochs:
            source = self._data.sources[number]
            seed = self._tokens.seed + ((number if source.order is None else source.order) << 64)
            epochs = Epochs(self.rows(source), seed, source.shuffles_blocks, source.shift_rows)
            key: list[object] = [epochs.rows.digest, seed, source.shuffles_blocks, source.shift_rows]
            if source.follows or source.inherited:
                taken = (
                    Timetable(self._data).taken_until(self._data.first_step_of(number) - 1) if source.follows else []
                )
                earlier = [(*self._keyed_epochs(other), taken[other]) for other in source.follows]
                key += [[one[1:] for one in earlier], source.inherited and dataclasses.astuple(source.inherited)]
                epochs = self._going_on(source, epochs, [(one, count) for one, _, count in earlier], key)
            self._epochs[number] = epochs, key
        return self._epochs[number]

    def _going_on(self, source: Source, epochs: Epochs, earlier: list[tuple[Epochs, int]], key: object) -> Epochs:
        rows = epochs.rows
        cache = rows.cache

        @functools.cache
        def trained() -> Spans:
            positions = [(one.rows.cache.documents, one.position(taken)) for one, taken in earlier]
            if inherited := source.inherited:
                spans = cache.documents.in_tokens(load_spans(inherited.trained_spans, self._output))
                positions.append((cache.documents, Position(whole_epochs, spans)))
            return inherited_position(cache.documents, positions).trained

        def untrained() -> Spans:
            side = self._side(cache, source, is_held_out=False)
            left = difference(side.spans() if side else cache.everything, trained())
            # A row of its own needs the token before its first label.
            needs_input = cache.trained is None and not isinstance(rows, JoinedRows)
            left[0] -= needs_input & (left[0] > 0) & ~np.isin(left[0], cache.ends)
            return left

        counts = [one.epochs_done(taken) for one, taken in earlier]
        whole_epochs = min(counts) if counts else source.inherited.epochs if source.inherited else 0
        rest = rows_of(cache, self._cutting_of(source), Selection(key, untrained), self._tokens.verifies)
        epochs = dataclasses.replace(epochs, epochs_before=whole_epochs, trained_before=trained)
        return epochs if rest.digest == rows.digest else dataclasses.replace(epochs, rest=rest)
