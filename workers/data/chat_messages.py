"""One message of a chat, in the form that templates expect."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from everstep.workers.data.columns import ASSISTANT, FLAGS, MEDIA
from everstep.workers.data.fields import as_flag, as_verdict, is_empty, parsed, shown, value_of
from everstep.workers.data.records import BadRecordError, key_of, spellings

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(ASSISTANT, "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
# What the assistant says in fields that only some templates read.
THOUGHTS = ("tool_plan", "thought", "thoughts", "think", "rationale", "chain_of_thought", "cot", "reasoning_text")
CALLS_AS_TEXT = "function_calls"
SPOKEN = (*THOUGHTS, CALLS_AS_TEXT)
_CONTENT = ("content", "value", "refusal")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_REASONING_AS_OBJECTS = ("reasoning_details", "thinking_blocks")
_CALLS = ("tool_calls", "function_call", "tool_call", "tool_use", CALLS_AS_TEXT)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_IDS = ("id", "call_id", "tool_call_id")
_OF_A_CALL = {"name", "type", "index", "function", *_CALL_IDS, *_ARGUMENTS}
# Each says whether a turn is trained. The value is what it has for one that is.
_FLAGS = {
    **FLAGS,
    **dict.fromkeys(["loss", "learn", "loss_mask", "step_loss_mask", "loss_scale", "train_on_turn"], True),
    **dict.fromkeys(["masked", "rejected"], False),
}
_UNREAD_FLAGS = ("mask", "train_detail", "train_details", "training_detail")
_NAME_OF_A_FLAG = re.compile(r"(^|_)(train|loss|learn|mask|ignor|skip|exclud|weight|label|reject)")
_READ = {"role", "from", "label", *_CONTENT, *_CALLS, *_REASONING, *SPOKEN, *_FLAGS}
_MEDIA = frozenset(MEDIA)


def is_wanted(entry: Mapping[str, object]) -> bool | None:
    """What the flags on a turn say, if it has any."""
    said = []
    for name, value in entry.items():
        if (key := key_of(str(name))) in ("role", "content") or is_empty(value):
            continue
        if key in _MEDIA and value:
            raise BadRecordError(f"has a message with `{name}`, but only text is trained. Remove that chat.")
        if key == "label":
            said.append(as_verdict(value))
        elif key in _FLAGS and (flag := as_flag(value)) is not None:
            # Not to be ignored is no request to be trained.
            said.append(None if not (flag or _FLAGS[key] or key == "masked") else flag is _FLAGS[key])
        elif key in _FLAGS or key in _UNREAD_FLAGS or (_NAME_OF_A_FLAG.search(key) and as_flag(value) is not None):
            raise BadRecordError(
                f"has {shown(value)} as a message's `{name}`, which cannot be honoured. "
                "Mark a turn that is not to be trained with `weight: 0`."
            )
    return False if False in said else True if True in said else None


def message_of(entry: Mapping[str, object]) -> Message:
    speaker = value_of(entry, "role", "from")
    if speaker is None:
        raise BadRecordError("has a message with no `role` or `from`. Say who speaks.")
    if (speaker := str(speaker).strip().lower()) not in _ROLES:
        raise BadRecordError(f"has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    values = _filled(entry)
    spoken = {key: text_of(values.pop(key)) for key in SPOKEN if _is_spoken(key, values.get(key))}
    given = _only(values, _CONTENT, "a message")
    given = value_of(entry, *_CONTENT) if given is None else given
    is_object = (speaker == "function_call" or _ROLES[speaker] == "tool") and _is_object(given)
    content = given if is_object else text_of(given)
    if speaker == "function_call":
        content, values = "", values | _filled({"content": content})
    calls = _calls(values, ("content", *_CALLS) if speaker == "function_call" else _CALLS)
    reasoning = _only(values, _REASONING, "a message")
    if reasoning is None and (key := next((key for key in _REASONING_AS_OBJECTS if key in values), None)):
        raise BadRecordError(f"has a message's reasoning only in `{key}`. Put its text in `reasoning_content`.")
    reasoning = value_of(entry, *_REASONING) if reasoning is None else reasoning
    has_something = speaker == "function_call" or calls or given or reasoning or spoken
    if not (has_something or spellings("content", entry) or spellings("value", entry)):
        raise BadRecordError(f"has a message of {speaker} with no `content` or `value`. Put its text there.")
    if _ROLES[speaker] == "user" and value_of(entry, "content", "value") is None:
        raise BadRecordError("has null as a message of the user. Fill it in, or remove the chat.")
    message: Message = {"role": _ROLES[speaker], "content": content}
    if calls:
        message["tool_calls"] = calls
    if reasoning is not None:
        message["thinking"] = message["reasoning_content"] = text_of(reasoning)
    named = {key: value for key in ("name", "tool_call_id") if (value := value_of(entry, key)) is not None}
    others = {key: value for key, value in entry.items() if key_of(str(key)) not in _READ and value is not None}
    return message | others | spoken | named  # a template may use any of them


def link_results(messages: Sequence[Message]) -> None:
    """Gives ids to calls that have none, and to their results. Mistral's templates ask for nine characters."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            count += 1
            if "id" not in call:
                unanswered.append(call.setdefault("id", f"call{count:05d}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    # An answer such as 42, which a spreadsheet or pandas took for a number.
    if isinstance(content, int) or (isinstance(content, float) and math.isfinite(content)):
        return json.dumps(content)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            if any(key_of(str(part.get("type"))).removeprefix("input_") in _MEDIA for part in content):
                raise BadRecordError("has a picture, video or audio in a message, but only text is trained. Remove it.")
            if any(is_wanted(part) is False for part in content):
                raise BadRecordError("marks a part of a message as not to be trained. Mark whole turns only.")
            return "".join(map(str, texts))
    raise BadRecordError(f"has {shown(content)} as a message's content. Give text only.")


def _is_object(content: object) -> bool:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
    return isinstance(content, dict | list) and not (is_parts and content)


def _filled(entry: Mapping[str, object]) -> dict[str, object]:
    """The values that are not empty, by what their names mean."""
    values = {key_of(str(name)): value for name, value in entry.items()}
    if len(values) < len(entry):  # two spellings of one name
        values = {key: value_of(entry, key) for key in values}
    return {key: value for key, value in values.items() if not is_empty(value)}


def _only(values: Mapping[str, object], keys: Sequence[str], owner: str) -> object:
    """`keys` are names for one thing. Of two different values, one would be lost."""
    found = [key for key in keys if key in values]
    if other := next((key for key in found[1:] if values[key] != values[found[0]]), None):
        raise BadRecordError(f"has {owner} with both `{found[0]}` and `{other}`, which differ. Keep one.")
    return values[found[0]] if found else None


def _is_spoken(key: str, value: object) -> bool:
    return isinstance(value, str) if key == CALLS_AS_TEXT else value is not None and value is not False


def _calls(values: Mapping[str, object], keys: Sequence[str]) -> list[dict[str, Any]]:
    read = {
        key: [_call(call) for call in (given if isinstance(given, list) else [given])]
        for key in keys
        if key in values and (given := parsed(values[key]))
    }
    _only({key: [call["function"] for call in calls] for key, calls in read.items()}, keys, "a message")
    return next(iter(read.values()), [])


def _call(given: object) -> dict[str, Any]:
    call = _filled(outer) if isinstance(outer := parsed(given), dict) else {}
    function = call.get("function", {})
    if not (isinstance(function, dict) and isinstance((call := call | _filled(function)).get("name"), str)):
        raise BadRecordError('has a tool call that cannot be read. Write it as {"name": "...", "arguments": {...}}.')
    if unknown := call.keys() - _OF_A_CALL:
        raise BadRecordError(
            f"has a tool call with `{min(unknown)[:40]}`, which would not be trained. "
            "Put it in `arguments`, or remove it."
        )
    # OpenAI's files hold the arguments as JSON in a string, which a template would quote a second time.
    arguments = _only(_filled({key: parsed(call.get(key)) for key in _ARGUMENTS}), _ARGUMENTS, "a tool call")
    named = {
        "type": "function",
        "function": {"name": call["name"], "arguments": {} if arguments is None else arguments},
    }
    return named | next(({"id": call[key]} for key in _CALL_IDS if call.get(key)), {})
