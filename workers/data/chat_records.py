"""Reads chats as people save them (`messages`, ShareGPT, Alpaca, prompt and completion) into transformers' form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.chat_messages import SPOKEN, Message, is_wanted, link_results, message_of, text_of
from everstep.workers.data.columns import (
    LISTS,
    QUESTIONS,
    TEMPLATE_ARGUMENTS,
    answer_of,
    check_record,
    shape_of,
)
from everstep.workers.data.fields import as_flag, filled, first_with_text, is_empty, parsed, shown, value_of
from everstep.workers.data.records import (
    BadRecordError,
    spellings,
    why_not_one,
    without_nulls,
)
from everstep.workers.data.spans import content_id

_START_OF_MESSAGES = re.compile(r"""\[['"]?\{\s*\\?['"](role|content|from|value)\\?['"]""")


@dataclass(frozen=True)
class Turn:
    message: Message
    is_trained: bool


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] | None
    where: str  # file and line
    characters: int
    arguments: dict[str, Any] = field(default_factory=dict)  # for the template
    content_id: int = 0
    is_plain: bool = False  # its turns are joined as they stand, with no template


def chat_of(fields: Mapping[str, object], where: str) -> Chat:
    if _is_padded_with_nulls(fields):
        fields = {name: without_nulls(value) for name, value in fields.items()}
    is_trained = check_record(fields, DataKind.CHAT)
    turns = [Turn(turn.message, turn.is_trained and is_trained) for turn in _turns(fields)]
    system = value_of(fields, "system")
    has_system = bool(turns) and turns[0].message["role"] == "system"
    if system and not (has_system and text_of(system).strip() in turns[0].message["content"]):
        turns.insert(0, _turn({"role": "system", "content": system}))
    link_results([turn.message for turn in turns])
    arguments = _arguments(fields)
    tools = _tools(arguments.pop("tools", None) or value_of(fields, *filled(fields, "tools", "functions")))
    content = json.dumps([[turn.message for turn in turns], tools], ensure_ascii=False, default=str).encode()
    return Chat(turns, tools, where, len(content), arguments, content_id(content))


def trained_from(chat: Chat, first: int) -> Chat:
    return replace(
        chat, turns=[Turn(turn.message, turn.is_trained and at >= first) for at, turn in enumerate(chat.turns)]
    )


def last_turn_of(role: str, chat: Chat) -> int:
    """-1 if there is none."""
    return max((at for at, turn in enumerate(chat.turns) if turn.message["role"] == role), default=-1)


def messages_in(value: object) -> list[Message] | None:
    """None for text."""
    turns = _side(value, "assistant")
    return (
        None
        if isinstance(value, str) and turns == [_turn({"role": "assistant", "content": value})]
        else [turn.message for turn in turns]
    )


def _is_padded_with_nulls(fields: Mapping[str, object]) -> bool:
    """As JSON that was written from Arrow's structs is. Without that sign, a null argument is meant."""
    messages = value_of(fields, *LISTS, "prompt")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and message.get("role") == "user" and message.get("tool_calls", ()) is None
        for message in messages
    )


def _turns(fields: Mapping[str, object]) -> list[Turn]:
    shape = shape_of(fields)
    if shape in LISTS:
        return _completed([_turn(entry) for entry in _list(value_of(fields, shape), shape)], fields, shape)
    if shape == "instruction":
        return _alpaca(fields, value_of(fields, shape))
    if shape == "prompt":
        return _side(value_of(fields, shape), "user") + _side(_answer(fields, shape), "assistant")
    if unset := next((key for key in (*LISTS, *QUESTIONS) if spellings(key, fields)), None):
        raise BadRecordError(f"has null as its `{unset}`. Fill it in, or remove the chat.")
    raise BadRecordError(why_not_one("messages", fields, "field"))


def _completed(turns: list[Turn], fields: Mapping[str, object], shape: str) -> list[Turn]:
    """With the answer that stands beside the messages, unless they have it already."""
    if not (key := answer_of(fields, shape)) or is_empty(answer := value_of(fields, key)):
        return turns
    if turns and turns[-1].message["role"] != "assistant":
        return turns + _side(answer, "assistant")
    said = [turn.message for turn in turns if turn.message["role"] == "assistant"]
    if not all(any(_repeats(turn.message, one) for one in said) for turn in _side(answer, "assistant")):
        raise BadRecordError(
            f"has a `{key}` that would not be trained, since its `{shape}` end with no question for it. "
            "Make it a message, or remove that field."
        )
    return turns


def _repeats(answer: Message, message: Message) -> bool:
    texts = ("content", "thinking", *SPOKEN)
    whole = "".join(message.get(key, "") for key in texts)
    has_calls = answer.get("tool_calls") in (None, message.get("tool_calls"))
    return has_calls and all(str(answer.get(key, "")).strip() in whole for key in texts)


def _alpaca(fields: Mapping[str, object], instruction: object) -> list[Turn]:
    given = value_of(fields, first_with_text(fields, "input", "context") or "input")
    asked = "\n\n".join(filter(str.strip, map(text_of, (instruction, given))))
    history = _list(value_of(fields, "history") or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecordError("has a `history` that is not a list of [question, answer]. Write it so.")
    return [
        _turn({"role": role, "content": content})
        for pair in [*history, [asked, _answer(fields, "instruction")]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer(fields: Mapping[str, object], question: str) -> object:
    if not (key := answer_of(fields, question)):
        usual = "output" if question == "instruction" else "completion"
        raise BadRecordError(f"has `{question}`, but no `{usual}`. Put the answer there.")
    answer = value_of(fields, key)
    return "" if answer is None else answer


def _side(value: object, role: str) -> list[Turn]:
    """Messages, also as a table's cell, or the text of one. An answer in the prompt is trained only if it asks."""
    is_cell = isinstance(value, str) and bool(_START_OF_MESSAGES.match(value))
    listed = parsed(value) if isinstance(value, str) and (is_cell or value.startswith("[{")) else value
    entries = list(map(parsed, listed)) if isinstance(listed, list) else [listed]
    if all(isinstance(entry, dict) and value_of(entry, "role", "from") for entry in entries):
        return [_turn(entry, role == "assistant") for entry in entries]
    if is_cell and not isinstance(listed, list):
        side = "prompt" if role == "user" else "completion"
        raise BadRecordError(f"has messages in its `{side}` that cannot be read. Write the cell as JSON.")
    return [_turn({"role": role, "content": value})]


def _turn(given: object, is_trained: bool = True) -> Turn:
    if not isinstance(entry := parsed(given), dict):
        raise BadRecordError('has a message that is not an object. Write it as {"role": "user", "content": "..."}.')
    message, wanted = message_of(entry), is_wanted(entry)
    if message["role"] != "assistant":
        if wanted:
            raise BadRecordError(
                f"has a `weight` or another flag that asks to train a turn of the {message['role']}, "
                "and only the assistant's are trained. Remove the flag."
            )
        return Turn(message, False)
    has_substance = message["content"].strip() or message.get("thinking", "").strip()
    has_substance = has_substance or not message.keys().isdisjoint(("tool_calls", *SPOKEN))
    return Turn(message, bool(has_substance) and (is_trained if wanted is None else wanted))


def _arguments(fields: Mapping[str, object]) -> dict[str, Any]:
    given = parsed(value_of(fields, "chat_template_kwargs") or {})
    if not isinstance(given, dict):
        raise BadRecordError(f"has {shown(given)} as its `chat_template_kwargs`. Give an object, or one in JSON.")
    own = {key: value for key in TEMPLATE_ARGUMENTS if (value := value_of(fields, key)) not in (None, "")}
    if "enable_thinking" in own and as_flag(own["enable_thinking"]) is None:  # a template would take "no" for true
        raise BadRecordError(f"has {shown(own['enable_thinking'])} as its `enable_thinking`. Write true or false.")
    own = {key: parsed(value) if as_flag(value) is None else as_flag(value) for key, value in own.items()}
    return own | {key: value for key, value in given.items() if value is not None}


def _tools(value: object) -> list[Any] | None:
    tools: list[Any] = list(map(parsed, _list(value or [], "tools")))
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("has a tool that is not an object. Give each one's JSON schema.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _list(value: object, key: str) -> list[Any]:
    if not isinstance(listed := parsed(value), list):
        raise BadRecordError(f"has {shown(value)} as its `{key}`. Give a list, or one in JSON.")
    return listed
