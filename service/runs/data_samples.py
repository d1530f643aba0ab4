"""A quick look at the start of a spec's data, to find most faults before anything is tokenised."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from everstep.service.runs.data_checks import LOSS_IS_TOO_LOW, check_apart, refuses_too_long, too_long, unknown_token
from everstep.service.runs.objectives import as_read_for, choose_objective, notices_on_reading
from everstep.service.spec.changes import all_entries
from everstep.service.spec.data_sources import EVAL, TRAIN, Entry, distinct, entries, reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.data_config import DataKind
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import Chat
from everstep.workers.data.detection import check_options, detect_kind, find_unused_columns
from everstep.workers.data.encoders import ChatEncoder, TokenCopier, chat_encoder, sole_column
from everstep.workers.data.fingerprints import open_location
from everstep.workers.data.parts import Encoded, joined
from everstep.workers.data.preference_records import Preference, read_examples
from everstep.workers.data.readers import read_documents
from everstep.workers.data.records import about
from everstep.workers.data.streams import first_of
from everstep.workers.data.summary import listed, notes_on
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.processes.calls import warm_up
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_FILES = 200
_DOCUMENTS = 100
_CHARACTERS = 1 << 16
_BYTES = 4 * _CHARACTERS
LARGEST_DOWNLOAD_BYTES = 8 << 20


class Sample:
    """What needs no tokenizer is checked as it is made, so that a fault in the data waits for no download."""

    def __init__(self, spec: JobSpec, sources: Sequence[Entry] | None = None) -> None:
        self._locations_of: dict[Entry, list[str]] = {}
        self._data = spec.data
        self._chats: list[tuple[Entry, DataKind, list[Chat | Preference]]] = []
        self._texts: list[tuple[str, StoragePath, list[str]]] = []
        self._token_files: list[tuple[Entry, DataKind, list[StoragePath]]] = []
        self._left_out: list[str] = []
        self._unused_columns: list[str] = []
        self._trained_and_held_out: list[str] = []
        self._answer_tokens = self._lost_answer_tokens = 0
        self._is_whole = sources is None  # and the kind of each source is known
        sources = distinct(all_entries(spec) if sources is None else sources)
        self._most_files = max(2, _FILES // max(1, len(sources)))
        found = {entry: one for entry in sources if (one := self._detect(entry, Output(str(spec.output))))}
        first = {entry.reading_key for entry in entries(spec.data, TRAIN)}
        kinds = {entry: kind for entry, (kind, _) in found.items() if entry.reading_key in first}
        self.objective = choose_objective(spec, lambda: kinds)
        self.knows_objective = bool(spec.train.objective != "auto" or spec.train.teacher or kinds)
        self._on_reading: list[str] = []
        for entry, (kind, files) in found.items():
            self._on_reading += notices_on_reading(self.objective, entry, kind) * self.knows_objective
            with about(entry.field):
                self._look_at(entry, as_read_for(self.objective, entry, kind) if self.knows_objective else kind, files)
        if self._chats:
            warm_up("everstep.workers.data.chat_rendering")  # while the model and its tokenizer are opened

    @property
    def locations(self) -> list[str]:
        return list(itertools.chain(*self._locations_of.values()))

    @property
    def has_chats(self) -> bool:
        return bool(self._chats)

    @property
    def notes(self) -> list[str]:
        """Sentences on what the data has that is not trained, or that should not be."""
        notes = notes_on(self._left_out, 0, self._unused_columns) + self._on_reading
        if self._trained_and_held_out:
            notes.append(f"Both {TRAIN} and {EVAL} have {listed(self._trained_and_held_out)}. {LOSS_IS_TOO_LOW}")
        if self._lost_answer_tokens:
            share = self._lost_answer_tokens / self._answer_tokens
            notes.append(
                f"data.too_long is {self._data.too_long}, which leaves out {share:.1%} of the answers' tokens in a "
                f"sample of the data. Raise data.seq_len from {self._data.seq_len:,} to keep them."
            )
        return notes

    def check_held_out_is_apart(self, known: Iterable[str] = ()) -> None:
        """`known` are the held-out files of a run that has begun. Those that a source names outright get a note."""
        held_out = {file for entry, files in self._locations_of.items() if entry.field == EVAL for file in files}
        held_out.update(known)
        for entry, files in self._locations_of.items():
            if entry.field != EVAL and entry.source.weight != 0:
                self._trained_and_held_out += check_apart(entry, files, held_out, self._data)

    def check_with(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        for entry, kind, files in self._token_files:
            copier, count = (
                TokenCopier(kind, tokenizer, vocab_size, entry.source.dtype),
                min(len(files), _FILES // len(self._token_files) + 1),
            )
            with about(entry.field):
                for index in range(count):
                    blocks = first_of(copier.blocks(files, index, _BYTES), max(1, _DOCUMENTS // count))
                    if kind.has_labels:
                        self._check_lengths(joined(blocks), [f"a record of {files[index]}"] * len(blocks), kind)
        for field, file, texts in self._texts if tokenizer.vocab_size > vocab_size else ():
            for number, tokens in enumerate(tokenizer.encode(texts), 1):
                with about(field):
                    _check_known(f"{file} document {number}", tokens, tokenizer, vocab_size)
        self._check_template_arguments(tokenizer)
        if self._data.train_on != "all_turns" and self._is_whole and not self._chats:
            raise InputError("data.train_on is set, but the data has no chats. Remove it.")
        if self._chats or self._data.chat_template:
            self._check_chats(tokenizer, vocab_size)

    def _check_template_arguments(self, tokenizer: Tokenizer) -> None:
        templates = "".join(tokenizer.facts.chat_templates.values())
        for name in self._data.chat_template_kwargs:
            if self._is_whole and not self._chats:
                raise InputError("data.chat_template_kwargs is set, but the data has no chats. Remove it.")
            if templates and name not in templates:
                raise InputError(
                    f"data.chat_template_kwargs has {name}, which the chat template never uses. Remove it."
                )

    def _check_chats(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        reading = reading_of(self._data)
        ChatEncoder(tokenizer, reading).template_tokens()
        for entry, kind, chats in self._chats:
            chats = chats[: max(1, _DOCUMENTS // len(self._chats))]
            with about(entry.field):
                encoded = chat_encoder(kind, tokenizer, reading, entry.options).encode(chats)
                for chat, tokens in zip(chats, np.split(encoded.tokens, encoded.ends), strict=False):
                    _check_known(chat.where, tokens, tokenizer, vocab_size)
                self._check_lengths(encoded, [chat.where for chat in chats], kind)

    def _check_lengths(self, encoded: Encoded, paths: Sequence[str], kind: DataKind) -> None:
        assert encoded.trained is not None
        seq_len, drops = self._data.seq_len, self._data.too_long == "drop"
        for start, stop in itertools.pairwise(np.union1d([0, *encoded.ends], encoded.splits).tolist()):
            self._answer_tokens += int(encoded.trained[start:stop].sum())
            if stop - start <= seq_len:
                continue
            if refuses_too_long(self._data.too_long, kind):
                raise too_long(paths[encoded.ends.searchsorted(start, "right")], stop - start, seq_len, kind)
            self._lost_answer_tokens += int(encoded.trained[start + seq_len * (not drops) : stop].sum())

    def _detect(self, entry: Entry, output: Output) -> tuple[DataKind, list[StoragePath]] | None:
        with about(entry.field):
            sizes, left_out = entry.listing(output)
            self._locations_of[entry] = locations = list(sizes)
            self._left_out += left_out
            check_options(locations, entry.options)
            if entry.is_on_hub:
                locations = [first for first in locations[:1] if sizes[first] <= LARGEST_DOWNLOAD_BYTES]
            files = list(map(open_location, locations))
            if files and (kind := detect_kind(files[: self._most_files], _BYTES, self._data.format, entry.options)):
                return kind, files
        self._is_whole = False
        return None

    def _look_at(self, entry: Entry, kind: DataKind, files: list[StoragePath]) -> None:
        first_files, is_all = files[: self._most_files], len(files) <= self._most_files and not entry.is_on_hub
        if kind.has_chats:
            count, how = max(1, _DOCUMENTS // len(first_files)), (_BYTES, reading_of(self._data), entry.options)
            chats = files[0].map(lambda file: first_of(read_examples(kind, file, *how), count), first_files)
            self._chats.append((entry, kind, list(itertools.chain(*chats))))
        elif kind is DataKind.TEXT:
            column = sole_column(reading_of(self._data), entry.options)
            texts = files[0].map(functools.partial(_first_documents, column), first_files)
            if not any(texts) and is_all:
                raise InputError(f"{entry.field} is {entry.source.path}, which is empty. Give a file with text in it.")
            self._texts.append((entry.field, files[0], list(filter(None, texts[0]))))
        else:
            self._token_files.append((entry, kind, files))
        self._unused_columns += find_unused_columns(first_files, kind, entry.options)


def _check_known(where: str, tokens: np.ndarray, tokenizer: Tokenizer, vocab_size: int) -> None:
    if (largest := int(tokens.max(initial=0))) >= vocab_size:
        raise unknown_token(where, largest, tokenizer, vocab_size)


def _first_documents(column: str | None, file: StoragePath) -> list[str]:
    return first_of(read_documents(file, _CHARACTERS, column), _DOCUMENTS)
