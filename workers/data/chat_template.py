"""Renders a chat as transformers does, and finds what the assistant says in it.

A turn starts where the prompt for it ends, and stops where the chat up to it ends. That fails for templates that write
a turn differently once others follow it, as Qwen 3 does. There a marker in the turn's place shows its start, and the
end-of-turn token its end.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_messages import Message
from everstep.workers.data.chat_records import Chat, Turn
from everstep.workers.data.chat_rewriting import Abilities, fitted
from everstep.workers.data.chat_sandbox import BoundedTemplate, LimitError
from everstep.workers.data.records import DataError
from everstep.workers.data.tokenizer import Tokenizer

_MARK = "\ue000mark\ue000"  # private use, so no chat holds it
_QUESTION: Message = {"role": "user", "content": "Why?"}
_ANSWER: Message = {"role": "assistant", "content": "Because."}
_MARKED: Message = {"role": "assistant", "content": _MARK}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "probe_tool", "arguments": {"a": "b"}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": _MARK, "tool_call_id": "call00001"}
_PROBE = Chat([], None, "", 0)


@dataclass(frozen=True)
class Rendered:
    text: str
    trained: list[tuple[int, int]]  # spans of characters
    is_rewritten: bool = False


class _RefusedError(Exception):
    pass


class ChatTemplate:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._variables, self._tokenizer = tokenizer.named_tokens(), tokenizer
        self._added = tokenizer.added_tokens()
        try:
            self._template = BoundedTemplate(text)
            self._learn()
        except (jinja2.TemplateError, SyntaxError, RecursionError, _RefusedError) as error:
            line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InputError(
                f"the chat template fails{line}: {str(error).rstrip('.')}. Set data.chat_template to one that works."
            ) from None

    def render(self, chat: Chat) -> Rendered:
        if not any(turn.is_trained for turn in chat.turns):
            return Rendered("", [])
        turns = fitted(chat.turns, self._can)
        messages = [turn.message for turn in turns]
        try:
            text, spans = self._text(messages, chat), [(0, 0)]
            for index in (index for index, turn in enumerate(turns) if turn.is_trained):
                start = self._start(text, messages, index, chat, spans[-1][1])
                spans.append((start, self._stop(text, messages, index, chat, start)))
                self._check_result_is_outside(text, messages, index + 1, chat, spans[-1][1])
        except (_RefusedError, LimitError) as error:
            raise DataError(
                f"{chat.where} does not fit the chat template: {str(error).rstrip('.')}. "
                "Correct the chat, or set data.chat_template."
            ) from None
        return Rendered(text, spans[1:], turns != chat.turns)

    def _learn(self) -> None:
        """From a few small chats: what opens and ends an assistant's turn, and which turns the template knows."""
        before, found, self._trailer = self._text([_QUESTION, _MARKED], _PROBE).partition(_MARK)
        if not found:
            raise _RefusedError("it leaves out what the assistant says")
        asked, prompt = self._text([_QUESTION], _PROBE), self._text([_QUESTION], _PROBE, prompt=True)
        self._header = prompt[_shared_length(asked, prompt) :]
        # A template that ignores add_generation_prompt still has a header. A space belongs to the word after it.
        self._unprompted_header = before.removeprefix(asked).rstrip(" ") if asked == prompt else ""
        midway = (self._attempt([_QUESTION, _MARKED, _QUESTION, _ANSWER], _PROBE) or "").partition(_MARK)[2]
        self._end, last_id = self._ending(self._trailer)
        midway_end, midway_id = self._ending(midway[: len(self._trailer)])
        ends = sorted({self._end, midway_end} - {""}, key=len, reverse=True)
        self._any_end = re.compile("|".join(map(re.escape, ends))) if self._end.strip() else None
        self.turn_end_ids = tuple(dict.fromkeys(number for number in (last_id, midway_id) if number is not None))

        system = self._attempt([{"role": "system", "content": _MARK}, _QUESTION, _ANSWER], _PROBE) or ""
        calls = self._attempt([_QUESTION, _CALLING], _PROBE) or ""
        can_call = "probe_tool" in calls
        results = self._attempt([_QUESTION, _CALLING if can_call else _ANSWER, _RESULT, _ANSWER], _PROBE) or ""
        self._can = Abilities(_MARK in system, can_call, _MARK in results)
        turns = fitted([Turn(message, False) for message in (_QUESTION, _CALLING, _RESULT, _ANSWER)], self._can)
        tools = Chat([], [{"type": "function", "function": {"name": "a", "description": "b", "parameters": {}}}], "", 0)
        with_tools = self._attempt([turn.message for turn in turns], tools) or ""
        samples = self._tokenizer.encode_as_written([before + self._trailer, prompt, system, results, with_tools])
        self.token_ids = sorted({number for sample in samples for number in sample.ids} & self._added.keys())

    def _ending(self, trailer: str) -> tuple[str, int | None]:
        """As far as its first added token. Without one, all but its last white space."""
        (encoding,) = self._tokenizer.encode_as_written([trailer])
        if (number := next((number for number in encoding.ids if number in self._added), None)) is not None:
            return "".join(trailer.partition(self._added[number])[:2]), number
        return trailer.rstrip() or trailer, None

    def _start(self, text: str, messages: Sequence[Message], index: int, chat: Chat, earliest: int) -> int:
        prompt = self._attempt(messages[:index], chat, prompt=True) if index else None
        if prompt and text.startswith(prompt):
            header = self._unprompted_header
            return len(prompt) + (len(header) if text.startswith(header, len(prompt)) else 0)
        before, found, _ = self._text([*messages[:index], _MARKED, *messages[index + 1 :]], chat).partition(_MARK)
        start = _shared_length(before, text)
        if not found or start < earliest:
            raise _RefusedError(f"where it puts message {index + 1} cannot be told")
        # What stands between the header and the content, such as <think>, is the assistant's to write.
        header_at = text.rfind(self._header, earliest, start) if self._header else -1
        is_own_header = header_at >= 0 and not (self._any_end and self._any_end.search(text, header_at, start))
        return header_at + len(self._header) if is_own_header else start

    def _stop(self, text: str, messages: Sequence[Message], index: int, chat: Chat, start: int) -> int:
        so_far = text if index == len(messages) - 1 else self._attempt(messages[: index + 1], chat)
        if so_far and len(so_far) > start and text.startswith(so_far):
            return len(so_far) - (len(self._trailer) - len(self._end) if so_far.endswith(self._trailer) else 0)
        if self._any_end:
            quoted = len(self._any_end.findall(messages[index]["content"]))
            for count, found in enumerate(self._any_end.finditer(text, start)):
                if count == quoted:
                    return found.end()
        elif (content := messages[index]["content"].strip()) and (at := text.find(content, start)) >= 0:
            return at + len(content)
        raise _RefusedError(f"where it ends message {index + 1} cannot be told")

    def _check_result_is_outside(
        self, text: str, messages: Sequence[Message], index: int, chat: Chat, stop: int
    ) -> None:
        if index < len(messages) and messages[index]["role"] == "tool":
            marked = [*messages[:index], messages[index] | {"content": _MARK}, *messages[index + 1 :]]
            before, found, _ = (self._attempt(marked, chat) or "").partition(_MARK)
            if found and len(before) < stop and text.startswith(before):
                raise _RefusedError(f"the tool's result in message {index + 1} would be trained as the assistant's")

    def _attempt(self, messages: Sequence[Message], chat: Chat, prompt: bool = False) -> str | None:
        try:
            return self._text(messages, chat, prompt)
        except _RefusedError:
            return None

    def _text(self, messages: Sequence[Message], chat: Chat, prompt: bool = False) -> str:
        given: dict[str, Any] = {"messages": list(messages), "tools": chat.tools, "documents": None}
        try:
            return self._template.render(self._variables | given | {"add_generation_prompt": prompt}, chat.characters)
        except LimitError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise _RefusedError(str(error)[:300] or type(error).__name__) from None


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  # these are no paths
