"""Finds what the assistant says in a rendered chat, and sees to it that all of that is trained.

A turn starts where the prompt for it ends, and stops where the chat up to it ends. That fails for templates that write
a turn differently once others follow it, as Qwen 3 does. There a marker in the turn's place shows its start, and the
end-of-turn token its end. A turn of which the whole chat lacks a part gets a sequence of its own, which ends with it.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from everstep.workers.data.chat_messages import SPOKEN, Message
from everstep.workers.data.chat_records import Chat, Turn
from everstep.workers.data.chat_rewriting import Abilities, fitted

_MARK = "\ue000mark\ue000"  # private use, so no chat holds it
_OPEN, _CLOSE = "\ue001", "\ue002"
_WORD = re.compile(r"[A-Za-z0-9]+")
_THINK_TAG = re.compile(r"(</?think>)")
_QUESTION: Message = {"role": "user", "content": "Why?"}
_ANSWER: Message = {"role": "assistant", "content": "Because."}
_MARKED: Message = {"role": "assistant", "content": _MARK}
_SYSTEM: Message = {"role": "system", "content": _MARK}
_SECOND_SYSTEM: Message = {"role": "system", "content": f"Also {_MARK}"}  # Cohere's template drops a repeat
_CALL = {"type": "function", "id": "call00001", "function": {"name": "probe_tool", "arguments": {"a": "b"}}}
_SECOND_CALL = {"type": "function", "id": "call00002", "function": {"name": "second_tool", "arguments": {"a": "b"}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": _MARK, "tool_call_id": "call00001"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "c"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "listed_tool", "description": "b", "parameters": _PARAMETERS}}
_PROBE, _PROBE_WITH_TOOLS = Chat([], None, "", 0), Chat([], [_TOOL], "", 0)

Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class TemplateSettings:
    templates: tuple[tuple[str, str], ...]  # by name
    special_tokens: tuple[tuple[str, str], ...]  # by role
    added_tokens: tuple[tuple[str, int], ...]
    end_token: tuple[str, int]
    arguments: str = "{}"  # the spec's, as JSON


@dataclass(frozen=True)
class TemplateTokens:
    turn_end_ids: tuple[int, ...]
    ids: tuple[int, ...]  # all the added tokens that it writes


@dataclass(frozen=True)
class Passage:
    """The text of one sequence."""

    text: str
    trained: list[Span]
    is_plain: bool = False  # so it still lacks a start and an end token


@dataclass(frozen=True)
class Rendered:
    passages: list[Passage]
    is_rewritten: bool = False


class RefusedError(Exception):
    pass


class ChatTemplate:
    """`apply` renders messages with a chat's tools, and perhaps with the generation prompt."""

    def __init__(self, apply: Callable[[Sequence[Message], Chat, bool], str], settings: TemplateSettings) -> None:
        self._apply, self._end_token = apply, settings.end_token[0]
        self._ids = dict([*settings.added_tokens, settings.end_token])
        self._any_token = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))))
        self._learn_turns()
        self._learn_abilities()

    def render(self, chat: Chat) -> Rendered:
        if not any(turn.is_trained for turn in chat.turns):
            return Rendered([])
        turns = fitted(chat.turns, chat.tools, self._can)
        messages, given = [turn.message for turn in turns], chat if self._can.tools else replace(chat, tools=None)
        left = [index for index, turn in enumerate(turns) if turn.is_trained]
        text, trained = self._apply(messages, given, False), set(left)
        spans = {index: span for index in left if (span := self._whole_turn(text, messages, index, given, trained))}
        passages = [self._passage(text, spans, messages)] if spans else []
        left = [index for index in left if index not in spans]
        while left:
            so_far, spans = messages[: left[-1] + 1], {}
            text = self._apply(so_far, given, False)
            while left and (span := self._whole_turn(text, so_far, left[-1], given, trained)):
                spans[left.pop()] = span
            if not spans:
                text, spans[left.pop()] = self._written_out(so_far, given)
            passages.append(self._passage(text, spans, so_far))
        return Rendered(passages, turns != chat.turns)

    def _learn_turns(self) -> None:
        """From a few small chats: what opens and what ends an assistant's turn."""
        before, found, self._trailer = self._apply([_QUESTION, _MARKED], _PROBE, False).partition(_MARK)
        if not found:
            raise RefusedError("it leaves out what the assistant says")
        asked, prompt = (self._apply([_QUESTION], _PROBE, prompts) for prompts in (False, True))
        self._header = prompt[_shared_length(asked, prompt) :]
        # A template that ignores add_generation_prompt still has a header. A space belongs to the word after it.
        self._unprompted_header = before.removeprefix(asked).rstrip(" ") if asked == prompt else ""
        midway = self._attempt([_QUESTION, _MARKED, _QUESTION, _ANSWER], _PROBE).partition(_MARK)[2]
        self._end, self._last_token = self._ending(self._trailer)
        midway_end, self._midway_token = self._ending(midway.partition(_QUESTION["content"])[0])
        ends = sorted({self._end, midway_end * bool(self._midway_token)} - {""}, key=len, reverse=True)
        self._any_end = re.compile("|".join(map(re.escape, ends))) if "".join(ends).strip() else None
        self._samples = [before, self._trailer, prompt]

    def _learn_abilities(self) -> None:
        system = self._attempt([_SYSTEM, _QUESTION, _ANSWER], _PROBE)
        several = self._attempt([_SYSTEM, _SECOND_SYSTEM, _QUESTION, _ANSWER], _PROBE)
        later = self._attempt([_SYSTEM, _QUESTION, _ANSWER, _SECOND_SYSTEM, _QUESTION, _ANSWER], _PROBE)
        calls = self._attempt([_QUESTION, _CALLING], _PROBE)
        can_call = "probe_tool" in calls
        asking = [_QUESTION, _CALLING if can_call else _ANSWER]
        results = self._attempt([*asking, _RESULT, _ANSWER], _PROBE)
        thinking = _ANSWER | {"thinking": _MARK, "reasoning_content": _MARK}
        spoken = {key: _OPEN + key + _CLOSE for key in SPOKEN}
        said = "".join(self._attempt([_QUESTION, message | spoken], _PROBE) for message in (_ANSWER, _CALLING))
        self._can = Abilities(
            system=_MARK in system,
            several_systems=several.count(_MARK) > 1,
            later_system=later.count(_MARK) > 1,
            calls=can_call,
            results=_MARK in results,
            tools="listed_tool" in self._attempt([_QUESTION, _ANSWER], _PROBE_WITH_TOOLS),
            parallel_calls="second_tool"
            in self._attempt([_QUESTION, _CALLING | {"tool_calls": [_CALL, _SECOND_CALL]}], _PROBE),
            object_results="inside"
            in self._attempt([*asking, _RESULT | {"content": {"a": "inside"}}, _ANSWER], _PROBE),
            reasoning=_MARK in self._attempt([_QUESTION, thinking], _PROBE),
            spoken=tuple(key for key, text in spoken.items() if text in said),
        )
        # Mistral's write the tools, and some the system's text, only before the last question.
        two_answers = [_QUESTION, _ANSWER, _QUESTION | {"content": "How?"}, _ANSWER]
        self._has_late_tools = _is_late("listed_tool", self._attempt(two_answers, _PROBE_WITH_TOOLS))
        self._has_late_system = _is_late(_MARK, self._attempt([_SYSTEM, *two_answers], _PROBE))
        # Where a turn has no end of its own, as under GLM's template, the token that opens the next one ends it.
        after_call = results.removeprefix(calls) if can_call and results.startswith(calls) else ""
        self._token_after_call = self._ending(after_call.partition(_MARK)[0])[1]
        ends = [self._last_token, self._midway_token, *[self._token_after_call] * (not self._last_token)]
        ends = [*filter(None, ends)] or [self._end_token]
        turns = fitted([Turn(message, False) for message in (_QUESTION, _CALLING, _RESULT, _ANSWER)], None, self._can)
        with_tools = self._attempt([turn.message for turn in turns], _PROBE_WITH_TOOLS)
        written = self._any_token.findall("".join([*self._samples, *ends, system, results, with_tools]))
        end_ids = dict.fromkeys(self._ids[token] for token in ends)
        self.tokens = TemplateTokens(tuple(end_ids), tuple(sorted({self._ids[token] for token in written})))

    def _ending(self, trailer: str) -> tuple[str, str]:
        """As far as its first added token, and that token. Without one, all but its last white space."""
        if found := self._any_token.search(trailer):
            return trailer[: found.end()], found[0]
        return trailer.rstrip() or trailer, ""

    def _passage(self, text: str, spans: dict[int, Span], messages: Sequence[Message]) -> Passage:
        """If the last turn has no token that ends it, it gets one, or the model would never learn to stop."""
        if not self._last_token and (last := len(messages) - 1) in spans:
            is_call = "tool_calls" in messages[last]
            token = (self._token_after_call if is_call else "") or self._midway_token or self._end_token
            text = text[: spans[last][1]] + token
            spans[last] = spans[last][0], len(text)
        return Passage(text, sorted(spans.values()))

    def _whole_turn(
        self, text: str, messages: Sequence[Message], index: int, chat: Chat, trained: set[int]
    ) -> Span | None:
        """None unless the text has all that the turn says, and a token that ends it, after all that it was told."""
        is_told_late = (self._has_late_tools and chat.tools) or (
            self._has_late_system and messages[0]["role"] == "system"
        )
        if is_told_late and any(message["role"] == "user" for message in messages[index:]):
            return None
        start = self._start(text, messages, index, chat)
        stop = None if start is None else self._stop(text, messages, index, chat, start)
        if start is None or stop is None or self._lacks(text[start:stop], messages, index, chat):
            return None
        if index == len(messages) - 1:
            return start, stop
        if not (self._last_token and self._midway_token):
            is_ended = self._midway_token and text.endswith(self._midway_token, start, stop)
            following = None if is_ended else self._any_token.search(text, stop)
            if not (is_ended or (following and not text[stop : following.start()].strip())):
                return None
            stop = following.end() if following else stop
        # A template may join answers that follow each other. That does no harm while all of them are trained.
        other = next((at for at in range(index + 1, len(messages)) if at not in trained), None)
        return None if other and self._takes_in_next(text, messages, other, chat, (start, stop)) else (start, stop)

    def _start(self, text: str, messages: Sequence[Message], index: int, chat: Chat) -> int | None:
        prompt = self._attempt(messages[:index], chat, prompts=True) if index else ""
        if prompt and text.startswith(prompt):
            header = self._unprompted_header
            return len(prompt) + (len(header) if text.startswith(header, len(prompt)) else 0)
        before, found, _ = self._attempt([*messages[:index], _MARKED, *messages[index + 1 :]], chat).partition(_MARK)
        start = _shared_length(before, text)
        if not found or (self._any_end and self._any_end.search(before, start) and self._midway_token):
            return None  # the two differ before this turn
        # What stands between the header and the content, such as <think>, is the assistant's to write.
        header_at = text.rfind(self._header, 0, start) if self._header and self._any_end else -1
        is_own_header = header_at >= 0 and not (self._any_end and self._any_end.search(text, header_at, start))
        if is_own_header and index and header_at + len(self._header) < start:
            # Gemma 4 writes one header for answers that follow each other, and for the results between them.
            is_own_header = len(self._before(messages, index - 1, chat)) <= header_at
        return header_at + len(self._header) if is_own_header else start

    def _stop(self, text: str, messages: Sequence[Message], index: int, chat: Chat, start: int) -> int | None:
        so_far = text if index == len(messages) - 1 else self._attempt(messages[: index + 1], chat)
        if len(so_far) > start and text.startswith(so_far):
            return len(so_far) - (len(self._trailer) - len(self._end) if so_far.endswith(self._trailer) else 0)
        if self._any_end:
            quoted = len(self._any_end.findall(messages[index]["content"] + messages[index].get("thinking", "")))
            for count, found in enumerate(self._any_end.finditer(text, start)):
                if count == quoted:
                    return found.end()
        return None

    def _lacks(self, said: str, messages: Sequence[Message], index: int, chat: Chat) -> str | None:
        """The field of the message of which a part is not in `said`."""
        message = messages[index]
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(said.count(name) < names.count(name) for name in names):
            return "tool_calls"
        for field in ("reasoning_content", "content", *(key for key in SPOKEN if key in message)):
            pieces = _THINK_TAG.split(message.get(field, ""))
            if all(piece.strip() in said for piece in pieces[::2]):
                continue
            # The template may only have changed them, such as their white space. Then it keeps marks around each.
            marked = [
                piece if at % 2 or not piece.strip() else _OPEN + piece + _CLOSE for at, piece in enumerate(pieces)
            ]
            changed = dict.fromkeys([field, *["thinking"] * (field == "reasoning_content")], "".join(marked))
            text = self._attempt([*messages[:index], message | changed, *messages[index + 1 :]], chat)
            if min(text.count(_OPEN), text.count(_CLOSE)) < changed[field].count(_OPEN):
                return field
        return None

    def _written_out(self, messages: Sequence[Message], chat: Chat) -> tuple[str, Span]:
        """The last turn as the model would write it, where the template cuts a part out even there, as R1's does."""
        last, number = messages[-1], f"message {len(messages)}"
        marked = [*messages[:-1], last | {"content": _MARK}]
        text, prompt = self._attempt(marked, chat), self._attempt(messages[:-1], chat, prompts=True)
        start = self._start(text, marked, len(messages) - 1, chat)
        stop = None if start is None else self._stop(text, marked, len(messages) - 1, chat, start)
        if start is None or stop is None or not prompt:
            raise RefusedError(f"where it puts {number} cannot be told")
        if field := self._lacks(text[start:stop], marked, len(messages) - 1, chat):
            raise RefusedError(f"it leaves out the `{field}` of {number}, which the assistant would never learn")
        content, opening = last["content"], prompt.removesuffix(self._unprompted_header) + self._unprompted_header
        if opening.rstrip().endswith("</think>") or last.get("thinking", "").strip():
            raise RefusedError(f"it has no place for the reasoning in the `content` of {number}")
        if opening.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>")
            content = content.lstrip() if opening[-1].isspace() else content
        whole = opening + content + text[start:stop].partition(_MARK)[2]
        return whole, (len(opening), len(whole))

    def _takes_in_next(self, text: str, messages: Sequence[Message], index: int, chat: Chat, span: Span) -> bool:
        """Whether the message would be trained as a part of the turn before it."""
        message, said = messages[index], text[slice(*span)]
        is_plain = message["role"] in ("user", "system")
        if is_plain and not all(word in said for word in _WORD.findall(message["content"][:80])):
            return False  # which spares most turns a rendering
        before = self._before(messages, index, chat)
        return bool(before) and len(before) < span[1] and text.startswith(before)

    def _before(self, messages: Sequence[Message], index: int, chat: Chat) -> str:
        """What the template writes before the message's content or calls. Empty if it writes neither."""
        message: Message = messages[index] | {"content": _MARK}
        if "tool_calls" in message:
            calls = [call | {"function": call["function"] | {"name": _MARK}} for call in message["tool_calls"]]
            message |= {"tool_calls": calls, "content": _MARK * bool(messages[index]["content"])}
        before, found, _ = self._attempt([*messages[:index], message, *messages[index + 1 :]], chat).partition(_MARK)
        return before if found else ""

    def _attempt(self, messages: Sequence[Message], chat: Chat, prompts: bool = False) -> str:
        try:
            return self._apply(messages, chat, prompts)
        except RefusedError:
            return ""


def _is_late(word: str, text: str) -> bool:
    return 0 <= text.find(_ANSWER["content"]) < text.find(word)


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  # these are no paths
