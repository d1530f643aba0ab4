"""One message of a chat, in the form that templates expect."""

import ast
import contextlib
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from everstep.workers.data.records import spellings, why_not_one

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_MAX_LITERAL_CHARACTERS = 1 << 20


class BadChatError(Exception):
    """Its message goes on from the file and line."""


def value_of(fields: Mapping[str, object], *keys: str) -> object:
    """Of the first of `keys` that is there, in any letter case, and not null. pandas writes a missing value as NaN."""
    for key in keys:
        names = [key] if key in fields else spellings(key, map(str, fields))
        if len(names) > 1:
            raise BadChatError(why_not_one(key, names, "field"))
        value = fields[names[0]] if names else None
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return value
    return None


def parsed(value: object) -> object:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python. Anything else stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value, strict=False)
        if len(value) <= _MAX_LITERAL_CHARACTERS:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return json.loads(json.dumps(ast.literal_eval(value)))
    return value


def message_of(entry: Mapping[str, object]) -> Message:
    speaker = value_of(entry, "role", "from")
    if speaker is None:
        raise BadChatError("has a message with no `role` or `from`. Say who speaks.")
    if (speaker := str(speaker).strip().lower()) not in _ROLES:
        raise BadChatError(f"has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    content, calls = text_of(value_of(entry, "content", "value")), value_of(entry, "tool_calls", "function_call")
    if speaker == "function_call":
        content, calls = "", content
    elif not (calls or spellings("content", entry) or spellings("value", entry)):
        raise BadChatError(f"has a message of {speaker} with no `content` or `value`. Put its text there.")
    elif _ROLES[speaker] == "user" and value_of(entry, "content", "value") is None:
        raise BadChatError("has null as a message of the user. Fill it in, or remove the chat.")
    message: Message = {"role": _ROLES[speaker], "content": content}
    if calls := parsed(calls):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if (reasoning := value_of(entry, "reasoning_content", "thinking", "reasoning")) is not None:
        message["thinking"] = message["reasoning_content"] = text_of(reasoning)
    return message | {key: value for key in ("name", "tool_call_id") if (value := value_of(entry, key)) is not None}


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
            return "".join(map(str, texts))
    raise BadChatError(f"has {json.dumps(content, default=repr)[:40]} as a message's content. Give text only.")


def _call(call: object) -> dict[str, Any]:
    function = (value_of(call, "function") or call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(value_of(function, "name"), str)):
        raise BadChatError('has a tool call that cannot be read. Write it as {"name": "...", "arguments": {...}}.')
    # OpenAI's files hold the arguments as JSON in a string, which a template would quote a second time.
    arguments = parsed(value_of(function, "arguments", "parameters") or {})
    named = {"type": "function", "function": {"name": value_of(function, "name"), "arguments": arguments}}
    return named | ({"id": call["id"]} if call.get("id") else {})
