"""One message of a chat, in the form that templates expect."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from everstep.workers.data.fields import as_flag, parsed, shown, value_of
from everstep.workers.data.records import BadRecordError, key_of, spellings

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Each says whether a turn is trained. The value is what it has for one that is.
_FLAGS = {
    **dict.fromkeys(["weight", "train", "training", "trainable", "train_on", "loss", "learn"], True),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "loss_weight", "loss_scale"], True),
    "masked": False,
}
_UNREAD_FLAGS = ("mask", "train_detail", "train_details", "training_detail")
_READ = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", *_REASONING, *_FLAGS}
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")


def is_wanted(entry: Mapping[str, object]) -> bool | None:
    """What the flags on a turn say, if it has any."""
    wanted = None
    for name, value in entry.items():
        key = key_of(str(name))
        if value is None or (isinstance(value, float) and math.isnan(value)):
            continue
        if key in _UNREAD_FLAGS or (key in _FLAGS and as_flag(value) is None):
            raise BadRecordError(
                f"has {shown(value)} as a message's `{name}`, which cannot be honoured. "
                "Mark a turn that is not to be trained with `weight: 0`."
            )
        if key in _MEDIA and value:
            raise BadRecordError(f"has a message with `{name}`, but only text is trained. Remove that chat.")
        if key in _FLAGS:
            wanted = wanted is not False and as_flag(value) is _FLAGS[key]
    return wanted


def message_of(entry: Mapping[str, object]) -> Message:
    speaker = value_of(entry, "role", "from")
    if speaker is None:
        raise BadRecordError("has a message with no `role` or `from`. Say who speaks.")
    if (speaker := str(speaker).strip().lower()) not in _ROLES:
        raise BadRecordError(f"has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    given, calls = value_of(entry, "content", "value", "refusal"), value_of(entry, "tool_calls", "function_call")
    is_object = (speaker == "function_call" or _ROLES[speaker] == "tool") and _is_object(given)
    content = given if is_object else text_of(given)
    reasoning = value_of(entry, *_REASONING)
    if speaker == "function_call":
        content, calls = "", content
    elif not (calls or given or reasoning or spellings("content", entry) or spellings("value", entry)):
        raise BadRecordError(f"has a message of {speaker} with no `content` or `value`. Put its text there.")
    elif _ROLES[speaker] == "user" and value_of(entry, "content", "value") is None:
        raise BadRecordError("has null as a message of the user. Fill it in, or remove the chat.")
    message: Message = {"role": _ROLES[speaker], "content": content}
    if calls := parsed(calls):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning is not None:
        message["thinking"] = message["reasoning_content"] = text_of(reasoning)
    named = {key: value for key in ("name", "tool_call_id") if (value := value_of(entry, key)) is not None}
    others = {key: value for key, value in entry.items() if key_of(str(key)) not in _READ and value is not None}
    return message | others | named  # a template may use any of them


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
            if any(is_wanted(part) is False for part in content):
                raise BadRecordError("marks a part of a message as not to be trained. Mark whole turns only.")
            return "".join(map(str, texts))
    raise BadRecordError(f"has {shown(content)} as a message's content. Give text only.")


def _is_object(content: object) -> bool:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
    return isinstance(content, dict | list) and not (is_parts and content)


def _call(call: object) -> dict[str, Any]:
    call = parsed(call)
    function = (value_of(call, "function") or call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(value_of(function, "name"), str)):
        raise BadRecordError('has a tool call that cannot be read. Write it as {"name": "...", "arguments": {...}}.')
    # OpenAI's files hold the arguments as JSON in a string, which a template would quote a second time.
    arguments = parsed(value_of(function, "arguments", "parameters") or {})
    named = {"type": "function", "function": {"name": value_of(function, "name"), "arguments": arguments}}
    return named | ({"id": call["id"]} if call.get("id") else {})
