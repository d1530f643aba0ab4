"""For each kind of data, how a file is read as small items, and how a part's items become tokens."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import Chat, read_chats
from everstep.workers.data.chat_template import ChatTemplate, Rendered
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.parts import Encoded
from everstep.workers.data.readers import read_blocks, read_documents
from everstep.workers.data.records import DataError
from everstep.workers.data.token_files import read_tokens
from everstep.workers.data.tokenizer import Piece, Tokenizer
from everstep.workers.storage.place import Place

_CHAT_RULES_VERSION = 2


class Encoder(Protocol):
    kind: DataKind
    key: str  # differs if the same files would give other tokens
    vocab_size: int

    def read(self, files: Sequence[Place], index: int) -> Iterator[tuple[Any, int, int]]:
        """Each item of one file, with about how many characters it takes there, and how many documents it ends."""

    def encode(self, items: list[Any]) -> Encoded:
        """It opens no file, so it may run on any node."""


def encoder_for(kind: DataKind, tokenizer: Tokenizer, model_vocab_size: int) -> Encoder:
    if kind is DataKind.CHAT:
        return ChatEncoder(tokenizer)
    return TextEncoder(tokenizer) if kind is DataKind.TEXT else _TokenCopier(tokenizer.end_id, model_vocab_size)


class TextEncoder:
    kind = DataKind.TEXT

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.key, self.vocab_size = tokenizer, tokenizer.sha256, tokenizer.vocab_size

    def read(self, files: Sequence[Place], index: int) -> Iterator[tuple[Piece, int, int]]:
        file = files[index]
        is_plain = FileFormat.of(file.name).kind is Kind.TEXT
        try:
            for blocks in [read_blocks(file)] if is_plain else ([text] for text in read_documents(file)):
                for piece in self._tokenizer.pieces(blocks):
                    if piece.context or piece.text.strip():
                        yield piece, len(piece.text), piece.is_last
        except OverflowError as error:
            raise DataError(f"{file} has {error}. Split it into several documents.") from None

    def encode(self, items: list[Piece]) -> Encoded:
        rows = self._tokenizer.encode_pieces(items)
        return Encoded(_joined(rows, np.uint32), _ends(rows)[np.array([piece.is_last for piece in items], bool)])


class _TokenCopier:
    kind = DataKind.TOKENS

    def __init__(self, end_id: int, vocab_size: int) -> None:
        self._end_id, self.vocab_size = end_id, vocab_size
        self.key = f"tokens below {vocab_size}, ended by {end_id}"

    def read(self, files: Sequence[Place], index: int) -> Iterator[tuple[Encoded, int, int]]:
        for block in read_tokens(files, index, self._end_id, self.vocab_size):
            yield block, block.tokens.nbytes, len(block.ends)

    def encode(self, items: list[Encoded]) -> Encoded:
        rows = [block.tokens.astype(np.uint32) for block in items]
        ends = [block.ends + end - len(block.tokens) for block, end in zip(items, _ends(rows), strict=True)]
        return Encoded(_joined(rows, np.uint32), _joined(ends, np.int64))


class ChatEncoder:
    kind = DataKind.CHAT

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.vocab_size = tokenizer, tokenizer.vocab_size
        text, for_tools = tokenizer.chat_template(), tokenizer.chat_template("tool_use")
        if not text:
            raise InputError(
                f"the data holds chats, but the tokenizer of {tokenizer.origin} has no chat template, as is usual for "
                "a base model. Set data.chat_template to a Jinja file or text, or start from an instruct model."
            )
        self.template = ChatTemplate(text, tokenizer)
        self._for_tools = ChatTemplate(for_tools, tokenizer) if for_tools else self.template
        rules = [_CHAT_RULES_VERSION, tokenizer.sha256, text, for_tools, tokenizer.named_tokens()]
        self.key = hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._tokenizer,)

    def read(self, files: Sequence[Place], index: int) -> Iterator[tuple[Chat, int, int]]:
        return ((chat, chat.characters, 1) for chat in read_chats(files[index]))

    def encode(self, items: list[Chat]) -> Encoded:
        rendered = [(self._for_tools if chat.tools else self.template).render(chat) for chat in items]
        encodings = self._tokenizer.encode_as_written([chat.text for chat in rendered])
        rows = [np.array(encoding.ids, np.uint32) for encoding in encodings]
        flags = [_trained(chat, encoding.offsets) for chat, encoding in zip(rendered, encodings, strict=True)]
        rewritten = sum(chat.is_rewritten for chat in rendered)
        return Encoded(_joined(rows, np.uint32), _ends(rows), _joined(flags, np.bool_), rewritten)


@functools.lru_cache(maxsize=1)
def _unpickled(tokenizer: Tokenizer) -> ChatEncoder:
    return ChatEncoder(tokenizer)


def _trained(chat: Rendered, offsets: list[tuple[int, int]]) -> NDArray[np.bool_]:
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    flags = np.zeros(len(offsets), bool)
    for start, stop in chat.trained:
        flags |= (stops > start) & (starts < stop)
    return flags


def _joined(rows: Sequence[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *rows])


def _ends(rows: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    return np.cumsum([len(row) for row in rows], dtype=np.int64)
