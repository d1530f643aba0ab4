"""Reads a file's chats, or its preferences in the shapes of TRL and LLaMA-Factory. Each side of one is a chat."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from everstep.workers.contract.data_config import DataKind, FileOptions, Reading
from everstep.workers.data.chat_messages import Message
from everstep.workers.data.chat_records import Chat, Turn, chat_of, last_turn_of, messages_in, trained_from
from everstep.workers.data.columns import (
    ANSWERS,
    CHAT_COLUMNS,
    CHOSEN,
    LISTS,
    QUESTIONS,
    REJECTED,
    check_record,
    is_pair,
    mapped,
    shape_of,
    verdict_column,
)
from everstep.workers.data.fields import as_verdict, filled, is_empty, parsed, value_of
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.readers import read_records
from everstep.workers.data.records import BadRecordError, DataError, Record, key_of, parse_records
from everstep.workers.data.spans import content_id
from everstep.workers.storage.path import StoragePath

Fields = Mapping[str, object]
_OTHER_QUESTIONS = ("question", "query", "input", "problem")
_MESSAGES = ({"from", "value"}, {"role", "content"})


@dataclass(frozen=True)
class Preference:
    """An unpaired example has one side, and one that a flag leaves out has none."""

    chosen: Chat | None
    rejected: Chat | None
    where: str

    @property
    def characters(self) -> int:
        return sum(side.characters for side in (self.chosen, self.rejected) if side)

    @property
    def content_id(self) -> int:
        return content_id(repr([side and side.content_id for side in (self.chosen, self.rejected)]).encode())


def read_chat_records(path: StoragePath, sample_bytes: int | None, options: FileOptions) -> Iterator[Record]:
    if FileFormat.of(path.name).kind is Kind.TEXT:
        raise DataError(
            f"{path} is plain text by its name, so it holds no chats. "
            "Name it .jsonl, .json, .csv or .parquet, or make it a source of its own with data.format at auto."
        )
    yield from read_records(path, [*options.mapped_columns, *CHAT_COLUMNS], sample_bytes)


def read_examples(
    kind: DataKind,
    path: StoragePath,
    sample_bytes: int | None = None,
    reading: Reading = Reading(),
    options: FileOptions = FileOptions(),
) -> Iterator[Chat | Preference]:
    """Read as chats, preferences give their chosen or desirable answers."""

    def parse(record: Record) -> Chat | Preference:
        fields, where = mapped(record.fields, options.columns), str(record.position)
        if kind is DataKind.PAIRS or is_pair(fields):
            found = _pair(fields, where, reading.only_text, needs_both=kind.is_preference)
        elif column := verdict_column(fields):
            found = _unpaired(fields, column, where, reading.only_text)
        elif kind.is_preference:
            raise BadRecordError("has no `label` of true or false, which KTO needs. Add one.")
        else:
            return _with_turns(chat_of(fields, where), reading)
        sides = [side and _with_turns(side, reading) for side in (found.chosen, found.rejected)]
        if not kind.is_preference:
            return sides[0] or Chat([], None, where, 0, content_id=found.content_id)
        for name, side in zip(("chosen", "rejected"), sides, strict=True):
            if side and not (side.turns and side.turns[-1].is_trained):
                raise _empty(name if is_pair(fields) else "completion")
        return Preference(sides[0], sides[1], where)

    yield from parse_records(read_chat_records(path, sample_bytes, options), parse)


def _with_turns(chat: Chat, reading: Reading) -> Chat:
    return trained_from(chat, last_turn_of("assistant", chat)) if reading.only_last_turn else chat


def _pair(fields: Fields, where: str, is_plain: bool, needs_both: bool) -> Preference:
    rest = _without(fields, *CHOSEN, *REJECTED, *ANSWERS)
    if not check_record(rest, DataKind.CHAT):
        return Preference(None, None, where)
    answers = [_from_cell(value_of(fields, *filled(fields, *names))) for names in (CHOSEN, REJECTED)]
    if not needs_both and answers[1] is None:  # which would not be trained anyway
        answers[1] = answers[0]
    for name, answer in zip(("chosen", "rejected"), answers, strict=True):
        if answer is None:
            raise _empty(name)
    listed = [messages_in(answer) for answer in answers]
    if all(one and one[0]["role"] != "assistant" for one in listed):  # each side is the whole conversation
        befores = (_lacking(value_of(rest, "prompt"), one or []) for one in listed)
        others = _without(rest, *LISTS, *QUESTIONS)
        sides = [
            chat_of({**others, "messages": [*before, *_as_list(one)]}, where)
            for before, one in zip(befores, answers, strict=True)
        ]
    elif any(one and one[0]["role"] != "assistant" for one in listed):
        raise BadRecordError("has a whole conversation on one side, and only an answer on the other. Write both alike.")
    elif filled(rest, *LISTS, *QUESTIONS):
        sides = [chat_of({**rest, "completion": answer}, where) for answer in answers]
    elif (other := filled(rest, *_OTHER_QUESTIONS)) or listed != [None, None]:
        fix = f"Give the source columns: {{prompt: {other[0]}}}." if other else "Add one."
        raise BadRecordError(f"has `chosen` and `rejected`, but no `prompt`. {fix}")
    elif blank := shape_of(rest):
        raise BadRecordError(f"has an empty `{blank}`. Fill it in, or remove the pair.")
    else:  # each text begins with the prompt
        texts = list(map(str, answers))
        if not (prompt := texts[0][: _shared_length(*texts)].removesuffix(" ")):
            raise BadRecordError("has no `prompt`, and its `chosen` and `rejected` do not begin alike. Add one.")
        sides = [_plain(prompt, text[len(prompt) :], where) for text in texts]
    shared = _shared_length(*(side.turns for side in sides))
    chosen, rejected = (trained_from(side, min(shared, len(side.turns) - 1)) for side in sides)
    return (
        Preference(_as_plain(chosen), _as_plain(rejected), where) if is_plain else Preference(chosen, rejected, where)
    )


def _unpaired(fields: Fields, column: str, where: str, is_plain: bool) -> Preference:
    rest = _without(fields, column)
    if not check_record(rest, DataKind.CHAT):
        return Preference(None, None, where)
    chat = chat_of(rest, where)
    if is_plain:
        chat = _as_plain(chat)
    elif shape_of(rest) != "prompt":  # whose own answers are not trained anyway
        chat = trained_from(chat, last_turn_of("user", chat))
    return Preference(chat, None, where) if as_verdict(value_of(fields, column)) else Preference(None, chat, where)


def _plain(prompt: str, answer: str, where: str) -> Chat:
    turns = [Turn({"role": "user", "content": prompt}, False)]
    turns.append(Turn({"role": "assistant", "content": answer}, bool(answer.strip())))
    content = repr((prompt, answer)).encode()
    return Chat(turns, None, where, len(content), content_id=content_id(content), is_plain=True)


def _as_plain(chat: Chat) -> Chat:
    if [turn.message["role"] for turn in chat.turns] != ["user", "assistant"]:
        raise BadRecordError("has more than a prompt and an answer, so it is no plain text. Leave data.format at auto.")
    return replace(chat, is_plain=True)


def _lacking(prompt: object, conversation: Sequence[Message]) -> list[object]:
    """The messages of a `prompt` that goes before the conversation. Most often the conversation repeats it."""
    if is_empty(prompt):
        return []
    if (messages := messages_in(prompt)) is not None:
        lacking = next(at for at in range(len(messages) + 1) if conversation[: len(messages) - at] == messages[at:])
        return _as_list(prompt)[:lacking]
    if not any(str(prompt).strip() in message["content"] for message in conversation):
        raise BadRecordError("has whole conversations as its answers, and a `prompt` that they lack. Remove one.")
    return []


def _as_list(messages: object) -> list[object]:
    return listed if isinstance(listed := parsed(messages), list) else [listed]


def _from_cell(answer: object) -> object:
    """An answer may be one message, which a table holds as text."""
    message = parsed(answer) if isinstance(answer, str) and answer.startswith("{") else None
    return message if isinstance(message, dict) and set(message) in _MESSAGES else answer


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _without(fields: Fields, *keys: str) -> Fields:
    return {name: value for name, value in fields.items() if key_of(name) not in keys}


def _empty(name: str) -> BadRecordError:
    return BadRecordError(f"has no answer of the assistant at the end of its `{name}`. Fill it in, or remove it.")
