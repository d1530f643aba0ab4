"""A tokenizer as transformers has read and saved it, run with the `tokenizers` library alone."""

import array
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from everstep.workers.contract.config import ModelSource, RunConfig
from everstep.workers.contract.data_config import Delimiters
from everstep.workers.contract.errors import InputError
from everstep.workers.data.tokenizer_files import (
    DEFINITION,
    MORE_TEMPLATES,
    SETTINGS,
    TEMPLATE,
    TokenizerFacts,
    describe,
    find_files,
)
from everstep.workers.storage import hub
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

BYTES = "bytes"
_FACTS = "everstep.json"  # beside a run's copy, and not in its export
_END_OF_TEXT = "<|endoftext|>"
_BYTE_VALUES = 256
# `tokenizers` takes over 100 bytes of memory for each character, and one core for each text.
_PIECE_CHARACTERS = 1 << 16
_MAX_PIECE_CHARACTERS = 1 << 28
_CONTEXT_CHARACTERS = 256
_END_OF_WORD = re.compile(r"(?<=\S)\s")


class Piece(NamedTuple):
    """Of a document. `context` is some of the text before it, so that it is not taken for the start of one."""

    context: str
    text: str
    is_last: bool
    content_id: int = 0  # of the document, in its last piece


class Tokenizer:
    def __init__(self, files: dict[str, bytes], facts: TokenizerFacts, origin: str) -> None:
        self.files, self.facts, self.origin = files, facts, origin
        self._backend = tokenizers.Tokenizer.from_buffer(files[DEFINITION])
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = facts.splits_special_tokens
        if facts.end_id is None:
            raise InputError(
                f"model.tokenizer: {origin} has no end token to put between documents. Set eos_token in {SETTINGS}."
            )
        self.end_id = facts.end_id
        self.delimiters = Delimiters(self.end_id if facts.start_id is None else facts.start_id, self.end_id)
        self.sha256 = hashlib.sha256(
            files[DEFINITION] + f"{self.end_id} {facts.splits_special_tokens}".encode()
        ).hexdigest()

    @classmethod
    def of_bytes(cls, model_settings: Mapping[str, Any] | None = None, new_tokens: Sequence[str] = ()) -> "Tokenizer":
        if model_settings:  # some families bring rules of their own
            return cls(*describe(_byte_files(), ModelSource(BYTES), model_settings, False, new_tokens), BYTES)
        special_tokens = dict.fromkeys(("eos_token", "pad_token"), _END_OF_TEXT)
        return cls(_byte_files(), TokenizerFacts(0, None, 0, special_tokens), BYTES)

    @classmethod
    def load(
        cls,
        source: ModelSource,
        model_settings: Mapping[str, Any] | None = None,
        trusts_code: bool = False,
        new_tokens: Sequence[str] = (),
    ) -> "Tokenizer":
        """As AutoTokenizer does. It is refused if an export with those settings would read it otherwise."""
        paths = find_files(source)
        if not paths:
            raise InputError(
                f"model.tokenizer: {source.location} has no {DEFINITION} or other vocabulary. Give a folder that holds "
                "one, or a hub id such as Org/Name. Or set model.tokenizer to bytes."
            )
        if config := hub.find_file(source, hub.CONFIG):
            paths[hub.CONFIG] = config
        files = {name: hub.read_file(path) for name, path in paths.items()}
        return cls(*describe(files, source, model_settings, trusts_code, new_tokens), source.location)

    @classmethod
    def of_run(cls, config: RunConfig) -> "Tokenizer":
        folder = Output(config.output).tokenizer
        try:
            files = {_name_in(folder, path): hub.read_file(path) for path in folder.files()}
        except OSError as error:
            raise InputError(f"{folder} cannot be read ({error.strerror}). Check its permissions.") from None
        if DEFINITION not in files:
            raise InputError(f"{folder} has no {DEFINITION}, which the run needs. Restore the folder.")
        files.pop(hub.GENERATION_SETTINGS, None)
        if facts := files.pop(_FACTS, None):
            return cls(files, TokenizerFacts(**json.loads(facts)), str(folder))
        # Format 3 kept the files as they were published.
        files[hub.CONFIG] = json.dumps(config.model.settings).encode()
        return cls(*describe(files, ModelSource(str(folder)), None), str(folder))

    def save(self, destination: Path | StoragePath) -> None:
        """The facts come last, and say that the rest is transformers' own."""
        folder = storage_path(destination)
        files = self.files | {_FACTS: json.dumps(dataclasses.asdict(self.facts)).encode()}
        for path in folder.files():
            if _name_in(folder, path) not in (*files, hub.GENERATION_SETTINGS):
                path.remove()
        for name, content in files.items():
            (folder / name).parent.make_folder(parents=True)
            (folder / name).overwrite(content)

    def with_chat_template(self, template: str) -> "Tokenizer":
        files = {name: content for name, content in self.files.items() if not name.startswith(MORE_TEMPLATES)}
        facts = dataclasses.replace(self.facts, chat_templates={"default": template})
        return Tokenizer(files | {TEMPLATE: template.encode()}, facts, self.origin)

    @functools.cached_property
    def vocab_size(self) -> int:
        return int(max(self.vocabulary.values())) + 1

    @functools.cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @property
    def plain_vocab_size(self) -> int:
        """Without the tokens that were added, of which the data may use none."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    def added_tokens(self) -> dict[int, str]:
        """Without those that are only white space."""
        added = self._backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.content.strip()}

    def encode(self, documents: Sequence[str]) -> list[NDArray[Any]]:
        """Each document with the tokenizer's own start token, if it adds one, and one end token."""
        return [np.concatenate(self.encode_pieces(list(self.pieces([text])))) for text in documents]

    def pieces(self, blocks: Iterable[str]) -> Iterator[Piece]:
        """One document, cut at ends of words at which what follows does not change the tokens before."""
        text, start, position = "", 0, _PIECE_CHARACTERS
        for block in blocks:
            kept = max(0, start - _CONTEXT_CHARACTERS)
            text, start, position = text[kept:] + block, start - kept, position - kept
            last = len(text) - _CONTEXT_CHARACTERS
            while position < last and (found := _END_OF_WORD.search(text, position, last)):
                cut = found.start()
                if is_clean := self._is_clean_cut(text, cut):
                    yield Piece(text[max(0, start - _CONTEXT_CHARACTERS) : start], text[start:cut], is_last=False)
                    start = cut
                position = cut + (_PIECE_CHARACTERS if is_clean else _CONTEXT_CHARACTERS)
            position = max(position, last)
            if len(text) - start > _MAX_PIECE_CHARACTERS:
                raise OverflowError(f"a stretch of over {_MAX_PIECE_CHARACTERS:,} characters with no end of a word")
        yield Piece(text[max(0, start - _CONTEXT_CHARACTERS) : start], text[start:], is_last=True)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[NDArray[Any]]:
        rows: list[NDArray[Any]]
        if self._is_bytes:  # a hundred times faster than the same rule in `tokenizers`
            rows = [np.frombuffer(piece.text.replace(_END_OF_TEXT, "\0").encode(), np.uint8) for piece in pieces]
            return [
                np.append(row, np.uint8(self.end_id)) if piece.is_last and row[-1:].tolist() != [self.end_id] else row
                for piece, row in zip(pieces, rows, strict=True)
            ]
        opening, closing = self._frame
        texts = [piece.context + piece.text for piece in pieces] + [piece.context for piece in pieces if piece.context]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        rows, known = [], iter(encodings[len(pieces) :])
        for piece, encoding in zip(pieces, encodings, strict=False):
            own = encoding.ids
            is_opened = piece.context or own[: len(opening)] == opening  # as a text that a template rendered is
            ids = array.array("I", () if is_opened else opening)  # it takes a list faster than NumPy does
            ids.fromlist(own)
            if piece.is_last:
                ids.fromlist([] if own[-len(closing) :] == closing else closing)
                ids.fromlist([] if ids and ids[-1] == self.end_id else [self.end_id])
            rows.append(np.frombuffer(ids, np.uint32)[len(next(known)) if piece.context else 0 :])
        return rows

    def encode_as_written(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """With offsets, and with no token added."""
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    @property
    def start_ids(self) -> list[int]:
        """What it puts before a document."""
        return self._frame[0]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=False)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (tuple(self.files.items()), json.dumps(dataclasses.asdict(self.facts)), self.origin)

    @functools.cached_property
    def _is_bytes(self) -> bool:
        if self._backend.get_vocab_size() != _BYTE_VALUES:
            return False
        own, theirs = (json.loads(files[DEFINITION]) for files in (self.files, _byte_files()))
        is_alike = all(own[part] == theirs[part] for part in ("normalizer", "pre_tokenizer", "added_tokens"))
        return is_alike and own["model"]["vocab"] == theirs["model"]["vocab"] and self._frame == ([], [])

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a document."""
        sample = self._backend.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])

    def _is_clean_cut(self, text: str, cut: int) -> bool:
        start = max(0, cut - _CONTEXT_CHARACTERS)
        # One by one, as a batch would queue behind those that are being tokenised.
        before, across = (
            self._backend.encode(text[start:end], add_special_tokens=False).ids
            for end in (cut, cut + _CONTEXT_CHARACTERS)
        )
        return bool(across[: len(before)] == before)


def _name_in(folder: StoragePath, path: StoragePath) -> str:
    return str(path).removeprefix(f"{folder}/")


@functools.lru_cache(maxsize=1)
def _unpickled(files: tuple[tuple[str, bytes], ...], facts: str, origin: str) -> Tokenizer:
    """Reading a tokenizer takes longer than tokenising a part with it."""
    return Tokenizer(dict(files), TokenizerFacts(**json.loads(facts)), origin)


@functools.cache
def _byte_files() -> dict[str, bytes]:
    """A token's id is its UTF-8 byte. Text has no use for byte 0, so that one ends a document."""
    # Byte-level tokenizers spell a printable byte as itself, and the others as U+0100 onwards.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    spellings = [chr(byte) if byte in printable else chr(256 + others.index(byte)) for byte in range(256)]
    spellings[0] = _END_OF_TEXT
    vocabulary = {spelling: byte for byte, spelling in enumerate(spellings)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token=_END_OF_TEXT))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_END_OF_TEXT])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT}
    return {DEFINITION: backend.to_str().encode(), SETTINGS: json.dumps(settings, indent=1).encode()}
