"""Some templates have no place for a part of a chat. They refuse it, or silently drop it, so it is put another way."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from everstep.workers.data.chat_messages import SPOKEN, THOUGHTS, Message
from everstep.workers.data.chat_records import Turn

_TOOLS_HEADING = "You can call these tools:"


@dataclass(frozen=True)
class Abilities:
    system: bool = True
    several_systems: bool = True  # before the first question
    later_system: bool = True
    calls: bool = True
    results: bool = True
    tools: bool = True  # their descriptions
    parallel_calls: bool = True
    object_results: bool = True
    reasoning: bool = True
    spoken: tuple[str, ...] = SPOKEN  # the fields of those that it reads


def fitted(turns: Sequence[Turn], tools: Sequence[Any] | None, can: Abilities) -> list[Turn]:
    """Calls and thoughts become the assistant's text. Tools go to the system turn, and it or a result to the user."""
    if not (can.system and can.several_systems):
        turns = _with_one_system(turns)
    if tools and not can.tools:
        turns = _with_tools_in_system(turns, tools)
    if can.calls and not can.parallel_calls:
        turns = _with_single_calls(turns)
    lacking = {role for role, is_known in (("system", can.system), ("tool", can.results)) if not is_known}
    result: list[Turn] = []
    may_join = False
    for turn in turns:
        if turn.message["role"] != "system" and not can.later_system:
            lacking.add("system")
        message, is_moved = turn.message, turn.message["role"] in lacking
        if message["role"] == "assistant" and not message.keys().isdisjoint(SPOKEN):
            message = _with_usual_fields(message, [key for key in SPOKEN if key in message and key not in can.spoken])
        if not isinstance(message["content"], str) and (is_moved or not can.object_results):
            message = message | {"content": _json(message["content"])}
        if is_moved:
            message = {"role": "user", "content": message["content"]}
        elif "tool_calls" in message and not can.calls:
            message = _with_calls_as_text(message)
        if message.get("thinking", "").strip() and not can.reasoning:
            message = _with_reasoning_as_text(message)
        if (is_moved or may_join) and message["role"] == "user" and result and result[-1].message["role"] == "user":
            message = message | {"content": f"{result.pop().message['content']}\n\n{message['content']}"}
        result.append(Turn(message, turn.is_trained))
        may_join = is_moved
    return result


def _with_one_system(turns: Sequence[Turn]) -> Sequence[Turn]:
    first = [turn.message for turn in itertools.takewhile(lambda one: one.message["role"] == "system", turns)]
    if len(first) < 2:
        return turns
    content = "\n\n".join(filter(None, (message["content"] for message in first)))
    return [Turn(first[0] | {"content": content}, False), *turns[len(first) :]]


def _with_usual_fields(message: Message, keys: Sequence[str]) -> Message:
    """Thoughts join the reasoning, and calls that are text join the content. What is there already is not repeated."""
    for key in keys:
        text, message = message[key], _without(message, key)
        if text.strip() in message["content"] or text.strip() in message.get("thinking", ""):
            continue
        if key in THOUGHTS:
            thought = "\n\n".join(filter(None, [message.get("thinking"), text]))
            message |= {"thinking": thought, "reasoning_content": thought}
        else:
            message["content"] = "\n".join(filter(None, [message["content"], text]))
    return message


def _with_tools_in_system(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    has_system = turns[0].message["role"] == "system"
    system = turns[0].message if has_system else {"role": "system", "content": ""}
    listed = "\n".join([_TOOLS_HEADING, *(_json(tool["function"]) for tool in tools)])
    content = "\n\n".join(filter(None, [system["content"], listed]))
    return [Turn(system | {"content": content}, False), *turns[has_system:]]


def _with_single_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Each call gets a turn of its own, which its result follows."""
    result, left = [], list(turns)
    while left:
        turn = left.pop(0)
        calls = turn.message.get("tool_calls", [])
        if len(calls) < 2:
            result.append(turn)
            continue
        results = list(itertools.takewhile(lambda one: one.message["role"] == "tool", left))
        if len(results) != len(calls):  # they cannot be paired, and follow the last call
            results = []
        by_id, left = {one.message.get("tool_call_id"): one for one in results}, left[len(results) :]
        if by_id.keys() == {call["id"] for call in calls} and len(by_id) == len(calls):
            results = [by_id[call["id"]] for call in calls]
        for number, call in enumerate(calls):
            message = turn.message if number == 0 else {"role": "assistant", "content": ""}
            result += [Turn(message | {"tool_calls": [call]}, turn.is_trained), *results[number : number + 1]]
    return result


def _with_calls_as_text(message: Message) -> Message:
    calls = [_json(call["function"]) for call in message["tool_calls"]]
    return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_reasoning_as_text(message: Message) -> Message:
    content = f"<think>\n{message['thinking'].strip()}\n</think>\n\n{message['content']}"
    return _without(message, "thinking", "reasoning_content") | {"content": content}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
