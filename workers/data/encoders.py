"""For each kind of data, how a file is read as small items, and how a part's items become tokens."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind, FileOptions, Reading
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import Chat
from everstep.workers.data.chat_template import Passage, Rendered, TemplateSettings, TemplateTokens
from everstep.workers.data.columns import TEXT
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.parts import Encoded, concatenated, joined
from everstep.workers.data.preference_records import Preference, read_examples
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
    if kind.has_chats:
        return chat_encoder(kind, tokenizer, reading, options)
    if kind is DataKind.TEXT:
        return TextEncoder(tokenizer, sole_column(reading, options))
    return TokenCopier(kind, tokenizer, model_vocab_size, options.dtype)


def chat_encoder(kind: DataKind, tokenizer: Tokenizer, reading: Reading, options: FileOptions) -> "ChatEncoder":
    return (PreferenceEncoder if kind.is_preference else ChatEncoder)(tokenizer, reading, options, kind)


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
    def __init__(
        self,
        tokenizer: Tokenizer,
        reading: Reading = Reading(),
        options: FileOptions = FileOptions(),
        kind: DataKind = DataKind.CHAT,
    ) -> None:
        self._tokenizer, self._reading, self._options, self.kind = tokenizer, reading, options, kind
        self.vocab_size, facts = tokenizer.vocab_size, tokenizer.facts
        self._has_template = bool(facts.chat_templates.get("default"))
        self._settings = TemplateSettings(
            tuple(sorted(facts.chat_templates.items())),
            tuple(sorted(facts.special_tokens.items())),
            tuple((text, number) for number, text in tokenizer.added_tokens().items()),
            (facts.special_tokens["eos_token"], tokenizer.end_id),
            json.dumps(reading.chat_template_kwargs),
        )
        rules = [_RULES_VERSION, version_of("transformers"), tokenizer.sha256, repr(self._settings)]
        if any(choices := [kind.is_preference and kind, reading.only_text, reading.only_last_turn, options.columns]):
            rules.append(choices)
        self.key = hashlib.sha256(json.dumps(rules).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.kind, self._tokenizer, json.dumps(asdict(self._reading)), self._options)

    def template_tokens(self) -> TemplateTokens:
        return self._call("template_tokens") if self._has_template else TemplateTokens((), ())

    def read(self, files: Sequence[StoragePath], index: int) -> Iterator[tuple[Any, int, int]]:
        chats = read_examples(self.kind, files[index], None, self._reading, self._options)
        return ((chat, chat.characters, 1) for chat in chats)

    def encode(self, items: list[Any]) -> Encoded:
        return self._encoded(self._rendered(items), [chat.content_id for chat in items])

    def _rendered(self, chats: Sequence[Chat]) -> list[Rendered]:
        templated = [chat for chat in chats if not chat.is_plain]
        rendered = iter(self._call("render", templated) if templated else ())
        return [_joined(chat) if chat.is_plain else next(rendered) for chat in chats]

    def _encoded(self, rendered: Sequence[Rendered], content_ids: Sequence[int]) -> Encoded:
        passages = [passage for chat in rendered for passage in chat.passages]
        encodings = self._tokenizer.encode_as_written([passage.text for passage in passages])
        tokens = [self._tokens(passage, encoding) for passage, encoding in zip(passages, encodings, strict=True)]
        edges = np.cumsum([0, *(len(ids) for ids, _ in tokens)], dtype=np.int64)
        ends = edges[np.cumsum([len(chat.passages) for chat in rendered], dtype=np.int64)]
        return Encoded(
            concatenated([ids for ids, _ in tokens], np.uint32),
            ends,
            concatenated([flags for _, flags in tokens], np.bool_),
            sum(chat.is_rewritten for chat in rendered),
            np.array(content_ids, np.uint64),
            np.setdiff1d(edges[1:], ends),
        )

    def _tokens(self, passage: Passage, encoding: tokenizers.Encoding) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        ids, flags, end_id = encoding.ids, _trained(passage, encoding.offsets), self._tokenizer.end_id
        if passage.is_plain:
            before, after = self._tokenizer.start_ids, [end_id] * (ids[-1:] != [end_id])
            ids, flags = before + ids + after, np.pad(flags, (len(before), len(after)), constant_values=(False, True))
        return np.array(ids, np.uint32), flags

    def _call(self, function: str, *arguments: object) -> Any:
        if not self._has_template:
            raise InputError(
                f"the data holds chats, but the tokenizer of {self._tokenizer.origin} has no chat template, as is "
                "usual for a base model. Set data.chat_template to a Jinja file or text, or start from an instruct "
                "model. If the records also have a `text`, or are preference data in plain strings, data.format: "
                "text trains on that."
            )
        name = f"everstep.workers.data.chat_rendering:{function}"
        try:
            return call(name, self._settings, *arguments, timeout_seconds=_RENDERING_SECONDS)
        except CallError as error:
            raise InputError(
                f"the chat template could not be run ({error}): it may loop or write far more than a chat needs. "
                "Set data.chat_template to one that works."
            ) from error


class PreferenceEncoder(ChatEncoder):
    """A document is the chosen sequence and then the rejected one, with a split between. Either may be empty."""

    def encode(self, items: list[Preference]) -> Encoded:
        sides = [side for item in items for side in (item.chosen, item.rejected)]
        given = [side for side in sides if side]
        rendered = map(_to_the_end, given, self._rendered(given))
        encoded = self._encoded([next(rendered) if side else Rendered([]) for side in sides], ())
        ids = np.array([item.content_id for item in items], np.uint64)
        return replace(encoded, ends=encoded.ends[1::2], splits=encoded.ends[::2], ids=ids)


def _to_the_end(chat: Chat, rendered: Rendered) -> Rendered:
    """As in TRL, an answer includes what the template writes after its end token."""
    if len(rendered.passages) != 1:
        raise DataError(
            f"{chat.where} has an answer of several turns, which the chat template cannot write as one sequence. "
            "Keep one turn, or set data.chat_template."
        )
    (passage,) = rendered.passages
    spans = [*passage.trained[:-1], (passage.trained[-1][0], len(passage.text))]
    return replace(rendered, passages=[replace(passage, trained=spans)])


def _joined(chat: Chat) -> Rendered:
    prompt, answer = (turn.message["content"] for turn in chat.turns)
    passage = Passage(prompt + answer, [(len(prompt), len(prompt + answer))], is_plain=True)
    return Rendered([passage] * chat.turns[-1].is_trained)


@functools.lru_cache(maxsize=1)
def _unpickled(kind: DataKind, tokenizer: Tokenizer, reading: str, options: FileOptions) -> ChatEncoder:
    return chat_encoder(kind, tokenizer, Reading(**json.loads(reading)), options)


def _trained(passage: Passage, offsets: list[tuple[int, int]]) -> NDArray[np.bool_]:
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    flags = np.zeros(len(offsets), bool)
    for start, stop in passage.trained:
        flags |= (stops > start) & (starts < stop)
    return flags
