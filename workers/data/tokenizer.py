"""A tokenizer as a set of Hugging Face files, read with the `tokenizers` library alone."""

import array
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.storage import hub
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of

BYTES = "bytes"
DEFINITION = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
FILES = (DEFINITION, _SETTINGS, _SPECIAL_TOKENS, _TEMPLATE)
_END_OF_TEXT = "<|endoftext|>"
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


class Tokenizer:
    def __init__(self, files: dict[str, bytes], origin: str) -> None:
        self.files, self.origin = files, origin
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(files[DEFINITION])
            self._settings = json.loads(files.get(_SPECIAL_TOKENS, b"{}")) | json.loads(files.get(_SETTINGS, b"{}"))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"model.tokenizer: {origin} cannot be read ({error}). Restore its files.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._is_bytes = files[DEFINITION] == _byte_files()[DEFINITION]
        self.start_id = self._special_id("bos_token")
        end_id = self._special_id("eos_token")
        if end_id is None:
            raise InputError(
                f"model.tokenizer: {origin} has no end token to put between documents. Set eos_token in {_SETTINGS}."
            )
        self.end_id = end_id
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.sha256 = hashlib.sha256(files[DEFINITION] + str(end_id).encode()).hexdigest()

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls(_byte_files(), BYTES)

    @classmethod
    def load(cls, source: ModelSource) -> "Tokenizer":
        paths = {name: hub.find_file(source, name) for name in FILES}
        try:
            return cls({name: path.read_bytes() for name, path in paths.items() if path}, source.location)
        except OSError as error:
            where = error.filename or source.location
            raise InputError(
                f"model.tokenizer: {where} cannot be read ({error.strerror}). Check its permissions."
            ) from None

    def save(self, destination: Path | Place) -> None:
        folder = place_of(destination)
        folder.make_folder()
        for name in FILES:
            if name in self.files:
                (folder / name).overwrite(self.files[name])
            else:
                (folder / name).remove()

    def chat_template(self, name: str = "default") -> str | None:
        """As in transformers, a file of its own comes before the settings, which may hold several by name."""
        if _TEMPLATE in self.files:
            return self.files[_TEMPLATE].decode(errors="replace") if name == "default" else None
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            return {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}.get(name)
        return found if isinstance(found, str) and name == "default" else None

    def with_chat_template(self, template: str) -> "Tokenizer":
        settings = json.loads(self.files.get(_SETTINGS, b"{}"))
        settings.pop("chat_template", None)
        changed = {_TEMPLATE: template.encode(), _SETTINGS: json.dumps(settings, indent=1).encode()}
        return Tokenizer(self.files | changed, self.origin)

    def named_tokens(self) -> dict[str, str]:
        """bos_token and its like, which templates use."""
        named = {role: self._special(role) for role in self._settings if role.endswith("_token")}
        return {role: token for role, token in named.items() if token is not None}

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
            ids = array.array("I", () if piece.context else opening)  # it takes a list faster than NumPy does
            ids.fromlist(encoding.ids)
            if piece.is_last:
                ids.fromlist(closing)
                ids.fromlist([] if ids and ids[-1] == self.end_id else [self.end_id])
            rows.append(np.frombuffer(ids, np.uint32)[len(next(known)) if piece.context else 0 :])
        return rows

    def encode_as_written(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """With offsets, and with no token added."""
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=False)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (tuple(self.files.items()), self.origin)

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

    def _special(self, role: str) -> str | None:
        token = self._settings.get(role)
        content = token.get("content") if isinstance(token, dict) else token
        return content if isinstance(content, str) else None

    def _special_id(self, role: str) -> int | None:
        content = self._special(role)
        return None if content is None else self._backend.token_to_id(content)


@functools.lru_cache(maxsize=1)
def _unpickled(files: tuple[tuple[str, bytes], ...], origin: str) -> Tokenizer:
    """Reading a tokenizer takes longer than tokenising a part with it."""
    return Tokenizer(dict(files), origin)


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
    return {DEFINITION: backend.to_str().encode(), _SETTINGS: json.dumps(settings, indent=1).encode()}
