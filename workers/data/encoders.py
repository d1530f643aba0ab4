"""For each kind of data, how a file is read as small items, and how a part's items become tokens."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind, FileOptions, Reading
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import Chat, read_chats
from everstep.workers.data.chat_template import Passage, Rendered, TemplateSettings, TemplateTokens
from everstep.workers.data.columns import TEXT
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.parts import Encoded, concatenated, joined
from everstep.workers.data.readers import read_blocks, read_documents
from everstep.workers.data.records import DataError
from everstep.workers.data.spans import content_hash, id_of
from everstep.workers.data.token_files import TokenReading, read_tokens
from everstep.workers.data.token_records import read_token_records
from everstep.workers.data.tokenizer import Piece, Tokenizer
from everstep.workers.processes.calls import CallError, call
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.path import StoragePath

_RULES_VERSION = 4  # of how records are read and chats are rendered
_RENDERING_SECONDS = 24 * 3600  # each chat has its own limit, in the subprocess


class Encoder(Protocol):
    kind: DataKind
    key: str  # differs if the same files would give other tokens
    vocab_size: int

    def read(self, files: Sequence[StoragePath], index: int) -> Iterator[tuple[Any, int, int]]:
        """Each item of one file, with about how many characters it takes there, and how many documents it ends."""

    def encode(self, items: list[Any]) -> Encoded:
        """It opens no file, so it may run on any node."""


def encoder_for(
    kind: DataKind,
    tokenizer: Tokenizer,
    model_vocab_size: int,
    reading: Reading = Reading(),
    options: FileOptions = FileOptions(),
) -> Encoder:
    if kind is DataKind.CHAT:
        return ChatEncoder(tokenizer, json.dumps(reading.chat_template_kwargs))
    if kind is DataKind.TEXT:
        return TextEncoder(tokenizer, sole_column(reading, options))
    return TokenCopier(kind, tokenizer, model_vocab_size, options.dtype)


def sole_column(reading: Reading, options: FileOptions) -> str | None:
    """The one that is trained whatever else a record has."""
    return options.text_column or (TEXT if reading.only_text else None)


class TextEncoder:
    kind = DataKind.TEXT

    def __init__(self, tokenizer: Tokenizer, column: str | None = None) -> None:
        self._tokenizer, self._column, self.vocab_size = tokenizer, column, tokenizer.vocab_size
        self.key = f"{tokenizer.sha256} {bool(column)} {_RULES_VERSION}" + f" {column}" * (column not in (None, TEXT))

    def read(self, files: Sequence[StoragePath], index: int) -> Iterator[tuple[Piece, int, int]]:
        file = files[index]
        is_plain = FileFormat.of(file.name).kind is Kind.TEXT
        documents = [read_blocks(file)] if is_plain else ([text] for text in read_documents(file, -1, self._column))
        try:
            for blocks in documents:
                content = content_hash()
                for context, text, is_last, _ in self._tokenizer.pieces(blocks):
                    content.update(text.encode())
                    if context or text.strip():
                        yield Piece(context, text, is_last, id_of(content)), len(text), is_last
        except OverflowError as error:
            raise DataError(f"{file} has {error}. Split it into several documents.") from None

    def encode(self, items: list[Piece]) -> Encoded:
        rows = self._tokenizer.encode_pieces(items)
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)[np.array([piece.is_last for piece in items], bool)]
        ids = np.array([piece.content_id for piece in items if piece.is_last], np.uint64)
        return Encoded(concatenated(rows, np.uint32), ends, ids=ids)


class TokenCopier:
    def __init__(self, kind: DataKind, tokenizer: Tokenizer, vocab_size: int, dtype: str | None = None) -> None:
        self.kind, self.vocab_size = kind, vocab_size
        self.reading = TokenReading(tokenizer.delimiters, tokenizer.facts.pad_id, vocab_size, dtype)
        self.key = f"{kind} {self.reading} {_RULES_VERSION}"

    def read(self, files: Sequence[StoragePath], index: int) -> Iterator[tuple[Encoded, int, int]]:
        return ((block, block.tokens.nbytes, len(block.ends)) for block in self.blocks(files, index))

    def blocks(self, files: Sequence[StoragePath], index: int, sample_bytes: int | None = None) -> Iterator[Encoded]:
        if FileFormat.of(files[index].name).has_records or self.kind is DataKind.LABELLED:
            return read_token_records(files[index], self.kind, self.vocab_size, sample_bytes)
        return read_tokens(files, index, self.reading, sample_bytes is not None)

    def encode(self, items: list[Encoded]) -> Encoded:
        return joined(items)


class ChatEncoder:
    kind = DataKind.CHAT

    def __init__(self, tokenizer: Tokenizer, arguments: str = "{}") -> None:
        """`arguments` are the spec's for the template, as JSON."""
        self._tokenizer, self.vocab_size, facts = tokenizer, tokenizer.vocab_size, tokenizer.facts
        if not facts.chat_templates.get("default"):
            raise InputError(
                f"the data holds chats, but the tokenizer of {tokenizer.origin} has no chat template, as is usual for "
                "a base model. Set data.chat_template to a Jinja file or text, or start from an instruct model. "
                "If the records also have a `text`, data.format: text trains on that."
            )
        self._settings = TemplateSettings(
            tuple(sorted(facts.chat_templates.items())),
            tuple(sorted(facts.special_tokens.items())),
            tuple((text, number) for number, text in tokenizer.added_tokens().items()),
            (facts.special_tokens["eos_token"], tokenizer.end_id),
            arguments,
        )
        rules = [_RULES_VERSION, version_of("transformers"), tokenizer.sha256, repr(self._settings)]
        self.key = hashlib.sha256(json.dumps(rules).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._tokenizer, self._settings.arguments)

    def template_tokens(self) -> TemplateTokens:
        tokens: TemplateTokens = self._call("template_tokens")
        return tokens

    def read(self, files: Sequence[StoragePath], index: int) -> Iterator[tuple[Chat, int, int]]:
        return ((chat, chat.characters, 1) for chat in read_chats(files[index]))

    def encode(self, items: list[Chat]) -> Encoded:
        rendered: list[Rendered] = self._call("render", items) if items else []
        passages = [passage for chat in rendered for passage in chat.passages]
        encodings = self._tokenizer.encode_as_written([passage.text for passage in passages])
        rows = [np.array(encoding.ids, np.uint32) for encoding in encodings]
        flags = [_trained(passage, encoding.offsets) for passage, encoding in zip(passages, encodings, strict=True)]
        edges = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        ends = edges[np.cumsum([len(chat.passages) for chat in rendered], dtype=np.int64)]
        return Encoded(
            concatenated(rows, np.uint32),
            ends,
            concatenated(flags, np.bool_),
            sum(chat.is_rewritten for chat in rendered),
            np.array([chat.content_id for chat in items], np.uint64),
            np.setdiff1d(edges[1:], ends),
        )

    def _call(self, function: str, *arguments: object) -> Any:
        name = f"everstep.workers.data.chat_rendering:{function}"
        try:
            return call(name, self._settings, *arguments, timeout_seconds=_RENDERING_SECONDS)
        except CallError as error:
            raise InputError(
                f"the chat template could not be run ({error}): it may loop or write far more than a chat needs. "
                "Set data.chat_template to one that works."
            ) from error


@functools.lru_cache(maxsize=1)
def _unpickled(tokenizer: Tokenizer, arguments: str) -> ChatEncoder:
    return ChatEncoder(tokenizer, arguments)


def _trained(passage: Passage, offsets: list[tuple[int, int]]) -> NDArray[np.bool_]:
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    flags = np.zeros(len(offsets), bool)
    for start, stop in passage.trained:
        flags |= (stops > start) & (starts < stop)
    return flags
