"""Renders chats with transformers' apply_chat_template. It runs in a subprocess, under limits on time and memory."""

import contextlib
import datetime
import functools
import inspect
import json
import random
import resource
import signal
from collections.abc import Iterator, Sequence
from typing import Any, Self

import psutil
import tokenizers
import transformers
from transformers.utils import chat_template_utils

from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_messages import Message
from everstep.workers.data.chat_records import Chat
from everstep.workers.data.chat_template import ChatTemplate, RefusedError, Rendered, TemplateSettings, TemplateTokens
from everstep.workers.data.records import DataError

_FREE_SECONDS = 2.0  # of the processor, for one chat
_SECONDS_A_CHARACTER = 1e-4
_SPARE_BYTES = 1 << 30
_FREE_OUTPUT = 1 << 18
_OUTPUT_A_CHARACTER = 16
_PROCESS = psutil.Process()
_TOO_MUCH = "it loops or writes far more than a chat needs"


class _LimitError(BaseException):
    """No Exception, so that nothing in between takes it for the template's own refusal."""


class _FixedClock(datetime.datetime):
    """For a template's `strftime_now`. The real date would change a run's tokens overnight."""

    @classmethod
    def now(cls, tz: datetime.tzinfo | None = None) -> Self:
        return cls(2024, 7, 26)  # Llama 3's default


chat_template_utils.datetime = _FixedClock  # type: ignore[attr-defined, misc, unused-ignore]


def template_tokens(settings: TemplateSettings) -> TemplateTokens:
    return _template(settings, has_tools=False, arguments="{}").tokens


def render(settings: TemplateSettings, chats: Sequence[Chat]) -> list[Rendered]:
    return [_render(settings, chat) for chat in chats]


def _render(settings: TemplateSettings, chat: Chat) -> Rendered:
    try:
        if taken := _reserved_names() & chat.arguments.keys():
            raise RefusedError(f"`chat_template_kwargs` may not set {min(taken)}")
        template = _template(settings, bool(chat.tools), json.dumps(chat.arguments, default=str))
        with _limited(chat.characters):
            return template.render(chat)
    except RefusedError as error:
        raise DataError(
            f"{chat.where} does not fit the chat template: {str(error).rstrip('.')}. "
            "Correct the chat, or set data.chat_template."
        ) from None


@functools.lru_cache(64)
def _template(settings: TemplateSettings, has_tools: bool, arguments: str) -> ChatTemplate:
    tokenizer, options = _tokenizer(settings), json.loads(settings.arguments)
    if taken := _reserved_names() & options.keys():
        raise InputError(f"data.chat_template_kwargs may not set {min(taken)}. Remove it.")
    options = dict(settings.special_tokens) | options | json.loads(arguments)
    most_characters = _FREE_OUTPUT + _OUTPUT_A_CHARACTER * (len(arguments) + len(settings.arguments))

    def apply(messages: Sequence[Message], chat: Chat, prompts: bool) -> str:
        if is_random:
            random.seed(0)
        try:
            given = {"tools": chat.tools, "chat_template": text, "add_generation_prompt": prompts}
            rendered: str = tokenizer.apply_chat_template(list(messages), tokenize=False, **given, **options)
        except MemoryError:
            raise _LimitError from None
        except Exception as error:  # a template is a program, and can raise anything
            line = f"in line {error.lineno}, " if isinstance(getattr(error, "lineno", None), int) else ""  # type: ignore[attr-defined]
            raise RefusedError(line + (str(error)[:300] or type(error).__name__)) from None
        if len(rendered) > most_characters + _OUTPUT_A_CHARACTER * chat.characters:
            raise _LimitError
        return rendered

    text = tokenizer.get_chat_template(tools=[{}] if has_tools else None)
    is_random = "random" in text or "lipsum" in text
    try:
        with _limited(0):
            return ChatTemplate(apply, settings)
    except RefusedError as error:
        raise InputError(
            f"the chat template fails: {str(error).rstrip('.')}. Set data.chat_template to one that works."
        ) from None


@functools.lru_cache(4)
def _tokenizer(settings: TemplateSettings) -> Any:
    """It only renders, so it needs no vocabulary, whose loading would take seconds."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))  # type: ignore[no-untyped-call]
    tokenizer.chat_template = dict(settings.templates)
    return tokenizer


@functools.cache
def _reserved_names() -> set[str]:
    names = inspect.signature(transformers.PreTrainedTokenizerFast.apply_chat_template).parameters
    return {"messages", *names} - {"documents"}


@contextlib.contextmanager
def _limited(characters: int) -> Iterator[None]:
    seconds = _FREE_SECONDS + _SECONDS_A_CHARACTER * characters
    usage = resource.getrusage(resource.RUSAGE_SELF)
    # The kernel's limit ends what no signal interrupts.
    _set_limit(resource.RLIMIT_CPU, int(usage.ru_utime + usage.ru_stime + 4 * seconds))
    _set_limit(resource.RLIMIT_AS, _PROCESS.memory_info().vms + _SPARE_BYTES + 256 * characters)
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    except (_LimitError, MemoryError):
        raise RefusedError(_TOO_MUCH) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for limit in (resource.RLIMIT_CPU, resource.RLIMIT_AS):
            _set_limit(limit, None)


def _set_limit(limit: int, value: int | None) -> None:
    hard = resource.getrlimit(limit)[1]
    is_within = value is not None and (hard == resource.RLIM_INFINITY or value < hard)
    resource.setrlimit(limit, (value if value and is_within else hard, hard))


def _give_up(*_: object) -> None:
    raise _LimitError
