"""What a record's columns say it is. One that says what to train is honoured or refused, and never passed over."""

import functools
from collections.abc import Iterable, Mapping

from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.fields import as_flag, shown, value_of
from everstep.workers.data.records import BadRecordError, key_of, spellings

TEXT, INPUT_IDS, LABELS = "text", "input_ids", "labels"
LISTS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt")
ANSWERS = ("completion", "response", "output")
TEMPLATE_ARGUMENTS = ("enable_thinking", "documents")  # beside chat_template_kwargs
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask", "label_mask")
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages", "kto_tag")
_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios", "pixel_values")
_WEIGHTS = ("weight", "sample_weight", "loss_weight")
_OF_CHATS = ("system", "tools", "functions", "chat_template_kwargs", *TEMPLATE_ARGUMENTS)
_OF_TOKENS = (INPUT_IDS, LABELS, *LOSS_MASKS, "attention_mask", "position_ids", "seq_lengths")
_MASKS = (*LOSS_MASKS, "mask")
_CHECKED = (*_PREFERENCES, *_MEDIA, *_WEIGHTS, *_MASKS, "label", LABELS, INPUT_IDS)
TEXT_COLUMNS = (TEXT, *LISTS, *QUESTIONS, *ANSWERS, *_CHECKED)
CHAT_COLUMNS = (*LISTS, *QUESTIONS, *ANSWERS, "input", "context", "history", *_OF_CHATS, *_CHECKED)
TOKEN_COLUMNS = (*_OF_TOKENS, *_CHECKED)
_OR_TEXT = " Or set data.format to text, to train on `text` alone."


def kind_of(fields: Mapping[str, object]) -> DataKind:
    """Labels say the most about what to train, then a chat, then a text."""
    has_ids = _has(fields, INPUT_IDS)
    if has_ids and _has(fields, LABELS, *LOSS_MASKS):
        return DataKind.LABELLED
    if _has(fields, *LISTS) or (_has(fields, *QUESTIONS) and any(spellings(key, fields) for key in ANSWERS)):
        return DataKind.CHAT
    if has_ids and not spellings(TEXT, fields):
        return DataKind.TOKENS
    is_broken_chat = any(spellings(key, fields) for key in (*LISTS, *QUESTIONS))  # whose reader says what it lacks
    return DataKind.CHAT if is_broken_chat and not spellings(TEXT, fields) else DataKind.TEXT


def check_record(fields: Mapping[str, object], kind: DataKind) -> bool:
    """False if its weight leaves it out."""
    is_wanted, other_fix = True, _OR_TEXT * (kind is DataKind.TEXT)
    for key in _present(tuple(fields), _CHECKED):
        if not _has(fields, key):
            continue
        value = value_of(fields, key)
        if key in _PREFERENCES or (key == "label" and kind is DataKind.CHAT and as_flag(value) is not None):
            raise BadRecordError(
                f"has `{key}`, so it is preference data, which is not supported yet. "
                f"Keep only the good answers, and remove that field.{other_fix}"
            )
        if key in _MEDIA:
            raise BadRecordError(f"has `{key}`, but only text is trained. Remove such records.{other_fix}")
        if key in _WEIGHTS and as_flag(value) is None:
            raise BadRecordError(
                f"has {shown(value)} as its `{key}`, and only 0 and 1 can be honoured. Remove that field.{other_fix}"
            )
        is_wanted = is_wanted and (key not in _WEIGHTS or bool(as_flag(value)))
        is_honoured = kind is DataKind.LABELLED and key in (LABELS, *LOSS_MASKS)
        if not is_honoured and (key in _MASKS or (key == LABELS and _has(fields, INPUT_IDS))):
            raise BadRecordError(
                f"has `{key}`, which is honoured only in a source whose records all have `{INPUT_IDS}` and "
                f"`{LABELS}` or `{LOSS_MASKS[0]}`. Write it so, or remove that field.{other_fix}"
            )
    return is_wanted


def check_text_record(fields: Mapping[str, object]) -> bool:
    if _present(tuple(fields), (*LISTS, *QUESTIONS)) and spellings(TEXT, fields) and kind_of(fields) is DataKind.CHAT:
        raise BadRecordError(
            f"has a chat, but the source's first record has none. Give chats a source of their own.{_OR_TEXT}"
        )
    return check_record(fields, DataKind.TEXT)


def unused_columns(names: Iterable[str], kind: DataKind) -> list[str]:
    names = list(names)
    used: tuple[str, ...] = (TEXT,) if kind is DataKind.TEXT else _OF_TOKENS
    if kind is DataKind.CHAT:
        shape = next((key for key in (*LISTS, *QUESTIONS) if spellings(key, names)), "")
        answers = ("output", "response", "completion") if shape == "instruction" else ANSWERS
        answer = next((key for key in answers if spellings(key, names)), "")
        used = (shape, answer, *_OF_CHATS, *(("input", "context", "history") if shape == "instruction" else ()))
    return [name for name in names if name.strip() and key_of(name) not in (*used, *_WEIGHTS)]


@functools.lru_cache
def _present(names: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """A file's records have few different sets of names."""
    return [key for key in keys if spellings(key, names)]


def _has(fields: Mapping[str, object], *keys: str) -> bool:
    values = (value_of(fields, key) for key in keys)
    return any(value is not None and value not in ("", [], "[]") for value in values)
