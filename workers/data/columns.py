"""What a record's columns say it is. One that says what to train is honoured or refused, and never passed over."""

import functools
import re
from collections.abc import Mapping, Sequence

from everstep.workers.contract.data_config import NO_COLUMN, DataKind
from everstep.workers.data.fields import as_flag, as_verdict, filled, first_with_text, parsed, shown, value_of
from everstep.workers.data.records import BadRecordError, key_of, spellings

TEXT, INPUT_IDS, LABELS = "text", "input_ids", "labels"
LISTS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt")
ANSWERS = ("completion", "response", "output")
ASSISTANT = ("assistant", "gpt", "chatgpt", "bot", "model", "function_call")  # as a role
TEMPLATE_ARGUMENTS = ("enable_thinking", "documents")  # beside chat_template_kwargs
IGNORED_LABEL = -100
LOSS_MASKS = (
    *(f"{of}_mask{s}" for of in ("completion", "assistant", "response", "loss", "label") for s in ("", "s")),
    *("assistant_tokens_mask", "labels_mask"),
)
PACKING = ("position_ids", "seq_lengths")
MEDIA = (
    *(
        f"{medium}{form}{s}"
        for medium in ("image", "img", "picture", "photo", "video", "audio")
        for form in ("", "_url", "_uri", "_path", "_file", "_filename", "_name", "_byte", "_base64", "_data")
        for s in ("", "s")
    ),
    "pixel_values",
)
# Of a record or of a turn. The value is what the flag has for one that is trained.
FLAGS = {
    **dict.fromkeys(["weight", "sample_weight", "loss_weight", "train", "training", "trainable", "train_on"], True),
    **dict.fromkeys(["do_train", "should_train", "is_trainable", "compute_loss", "calculate_loss"], True),
    **dict.fromkeys(["ignore", "ignored", "skip", "exclude", "excluded", "no_loss", "do_not_train"], False),
}
_LABELS = (LABELS, "label_ids", "label")
CHOSEN, REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")
VERDICTS = ("label", LABELS, "kto_tag", "is_chosen", "desirable", "is_desirable")
_CLASSES = VERDICTS[:2]  # which may as well hold a record's class
_PREFERENCES = (
    *(*CHOSEN, *REJECTED, *VERDICTS[2:]),
    *("rejected_messages", "preferred_output", "non_preferred_output", "is_rejected"),
)
_OF_CHATS = ("system", "tools", "functions", "chat_template_kwargs", *TEMPLATE_ARGUMENTS)
_OF_TOKENS = (INPUT_IDS, *LOSS_MASKS, "attention_mask", *PACKING)
_BESIDE_TOKENS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "offsets", "word_ids")  # a tokenizer's
_MASKS = (*LOSS_MASKS, "mask")
_CHECKED = (*_PREFERENCES, *MEDIA, *FLAGS, *_MASKS, *_LABELS, INPUT_IDS)
TEXT_COLUMNS = (TEXT, *LISTS, *QUESTIONS, *ANSWERS, *_CHECKED, *PACKING)
CHAT_COLUMNS = (*LISTS, *QUESTIONS, *ANSWERS, "input", "context", "history", *_OF_CHATS, *_CHECKED)
TOKEN_COLUMNS = (*_OF_TOKENS, *_CHECKED)
NOT_MASKS = frozenset((TEXT, *_OF_TOKENS, *_LABELS, *_BESIDE_TOKENS))
_RIVALS = {
    **dict.fromkeys(["prompt", "messages"], (TEXT, *LISTS, *QUESTIONS)),
    "completion": ANSWERS,
    "chosen": CHOSEN,
    "rejected": REJECTED,
    "label": VERDICTS,
}
# These are as often classes, so they count only in a column that the spec names.
_NAMED_VERDICTS = {"yes": True, "positive": True, "no": False, "negative": False}
_NAME_OF_A_MASK = re.compile(r"mask|label|target|weight|loss")
_OR_TEXT = " Or set data.format to text, to train on `text` alone."


def kind_of(fields: Mapping[str, object]) -> DataKind:
    """Labels say the most about what to train, then a chat, then a text."""
    has_ids = _has(fields, INPUT_IDS)
    if has_ids and has_labels(fields):
        return DataKind.LABELLED
    if is_pair(fields):
        return DataKind.PAIRS
    of_chat = DataKind.UNPAIRED if verdict_column(fields) else DataKind.CHAT
    if _has(fields, *LISTS) or (_has(fields, *QUESTIONS) and any(spellings(key, fields) for key in ANSWERS)):
        return of_chat
    if has_ids and not spellings(TEXT, fields):
        return DataKind.LABELLED if _has(fields, *PACKING) else DataKind.TOKENS  # only those keep sequences apart
    is_broken_chat = any(spellings(key, fields) for key in (*LISTS, *QUESTIONS))  # whose reader says what it lacks
    return of_chat if is_broken_chat and not spellings(TEXT, fields) else DataKind.TEXT


def is_pair(fields: Mapping[str, object]) -> bool:
    """A flag in `chosen` or `rejected` is no answer."""
    keys = filled(fields, *_present(tuple(fields), (*CHOSEN, *REJECTED)))
    return any(not isinstance(value_of(fields, key), bool) for key in keys)


def verdict_column(fields: Mapping[str, object]) -> str | None:
    """The one that calls a chat's answer desirable or not."""
    return next(
        (key for key in _present(tuple(fields), VERDICTS) if as_verdict(value_of(fields, key)) is not None), None
    )


def mapped(fields: Mapping[str, object], columns: Sequence[tuple[str, str]]) -> Mapping[str, object]:
    """Under the names that a source's `columns` give. Those that would compete with them are left out."""
    if not columns:
        return fields
    found, parts = dict[str, object](), dict(columns)
    for part, column in (one for one in columns if one[1] != NO_COLUMN):
        if len(names := spellings(column, fields)) == 1:
            found[part] = fields[names[0]]
        elif names or part not in ("system", "input"):
            raise BadRecordError(
                f"has {'several fields that may be' if names else 'no field'} `{column}`, which columns.{part} names. "
                f"It has {', '.join(fields)[:200]}."
            )
    if "label" in found:
        found["label"] = _as_label(found["label"], parts["label"])
    rivals = _RIVALS | {"label": _CLASSES} if parts.get("label") == NO_COLUMN else _RIVALS
    taken = {*map(key_of, parts.values()), *(name for part in parts for name in rivals.get(part, (part,)))}
    if not {"chosen", "rejected"} & parts.keys() and taken & {*CHOSEN, *REJECTED}:  # one side is read as a plain chat
        taken |= {*CHOSEN, *REJECTED}
    rest = {name: value for name, value in fields.items() if key_of(name) not in taken}
    if (unclear := verdict_column(rest)) in _CLASSES and not is_pair(rest | found):
        raise BadRecordError(
            f"has `{unclear}`, which may be its class, or may say whether its answer is good. Add to the source's "
            f"columns `label: false` to train every answer, or `label: {unclear}` to use it, as KTO does."
        )
    has_input = "input" in found or ("input" not in taken and spellings("input", fields))
    if has_input and isinstance(found.get("prompt"), str):  # which only Alpaca's shape reads
        found["instruction"] = found.pop("prompt")
    return rest | found


def _as_label(value: object, column: str) -> bool:
    verdict = _NAMED_VERDICTS.get(key_of(str(value)), as_verdict(value))
    if verdict is None:
        raise BadRecordError(f"has {shown(value)} as its `{column}`, which columns.label names. Write true or false.")
    return verdict


def has_labels(fields: Mapping[str, object]) -> bool:
    return bool(label_columns(fields)) or _has(fields, *masks_of(fields))


def masks_of(fields: Mapping[str, object]) -> list[str]:
    return _present(tuple(fields), LOSS_MASKS)


def label_columns(fields: Mapping[str, object]) -> list[str]:
    """Those that have a label for each token. A single value in `label` is the record's class."""
    keys = filled(fields, *_present(tuple(fields), _LABELS))
    return [key for key in keys if key != "label" or isinstance(parsed(value_of(fields, key)), list)]


def shape_of(fields: Mapping[str, object]) -> str | None:
    """The column that opens a chat. One that is empty gives way to one that is not."""
    keys = _present(tuple(fields), (*LISTS, *QUESTIONS))
    return next(iter(filled(fields, *keys) or [key for key in keys if value_of(fields, key) is not None]), None)


def answer_of(fields: Mapping[str, object], shape: str | None) -> str | None:
    """The column that holds a chat's answer."""
    keys = _present(tuple(fields), ANSWERS[::-1] if shape == "instruction" else ANSWERS)
    return first_with_text(fields, *keys) or next(iter(keys), None)


def check_record(fields: Mapping[str, object], kind: DataKind) -> bool:
    """False if its weight or a flag leaves it out."""
    is_wanted, other_fix = True, _OR_TEXT * (kind is DataKind.TEXT)
    for key in filled(fields, *_present(tuple(fields), _CHECKED)):
        value = value_of(fields, key)
        if key in _PREFERENCES or (key in _LABELS and kind is DataKind.CHAT and _judges(value)):
            raise BadRecordError(
                f"has `{key}`, so it is preference data in a shape that is not read. Give a prompt with `chosen` and "
                f"`rejected`, or a chat with one `label` of true or false, or remove that field.{other_fix}"
            )
        if key in MEDIA:
            raise BadRecordError(f"has `{key}`, but only text is trained. Remove such records.{other_fix}")
        if key in FLAGS and as_flag(value) is None:
            raise BadRecordError(
                f"has {shown(value)} as its `{key}`, and only 0 and 1 can be honoured. Remove that field.{other_fix}"
            )
        is_wanted = is_wanted and (key not in FLAGS or as_flag(value) is FLAGS[key])
        is_labels = key in _LABELS and _has(fields, INPUT_IDS) and key in label_columns(fields)
        if key == "mask" or (kind is not DataKind.LABELLED and (is_labels or key in LOSS_MASKS)):
            raise BadRecordError(
                f"has `{key}`, which is honoured only in a source whose records all have `{INPUT_IDS}` and "
                f"`{LABELS}` or `{LOSS_MASKS[0]}`. Write it so, or remove that field.{other_fix}"
            )
        if key == INPUT_IDS and kind is not DataKind.CHAT and (name := _unknown_mask(fields)):
            raise BadRecordError(
                f"has `{name[:40]}`, which looks like a mask or labels for its `{INPUT_IDS}`. "
                f"Rename it to `loss_mask` or `{LABELS}`, or remove that field.{other_fix}"
            )
    return is_wanted


def check_text_record(fields: Mapping[str, object]) -> bool:
    if _present(tuple(fields), (*LISTS, *QUESTIONS)) and spellings(TEXT, fields) and kind_of(fields) is DataKind.CHAT:
        raise BadRecordError(
            f"has a chat, but the source's first record has none. Give chats a source of their own.{_OR_TEXT}"
        )
    return check_record(fields, DataKind.TEXT)


def unused_columns(fields: Mapping[str, object], kind: DataKind) -> list[str]:
    used: list[str | None] = [TEXT] if kind is DataKind.TEXT else [*_OF_TOKENS, *label_columns(fields)]
    if kind.has_chats:
        shape = shape_of(fields)
        empty = [key for key in _present(tuple(fields), (*LISTS, *QUESTIONS, *ANSWERS)) if not _has(fields, key)]
        used = [shape, *empty, *_OF_CHATS, *(("input", "context", "history") if shape == "instruction" else ())]
        if not (shape in LISTS and _ends_with_an_answer(value_of(fields, shape))):
            used.append(answer_of(fields, shape))
        used += [*CHOSEN, *REJECTED] if is_pair(fields) else [verdict_column(fields)]
    return [name for name in fields if name.strip() and key_of(name) not in (*used, *FLAGS)]


def _ends_with_an_answer(messages: object) -> bool:
    last = parsed(listed[-1]) if isinstance(listed := parsed(messages), list) and listed else None
    return isinstance(last, dict) and str(value_of(last, "role", "from")).strip().lower() in ASSISTANT


def _judges(label: object) -> bool:
    """It may have a verdict for each step of the answer."""
    listed = parsed(label)
    return any(as_verdict(one) is not None for one in (listed if isinstance(listed, list) else [label]))


def _unknown_mask(fields: Mapping[str, object]) -> str | None:
    """The name of a column that has a number for each token, and may say which of them to train."""
    for name, value in fields.items():
        if key_of(name) in NOT_MASKS or (isinstance(value, str) and not value.startswith("[")):
            continue
        listed = parsed(value)
        if not (isinstance(listed, list) and listed and all(isinstance(one, int | float) for one in listed)):
            continue
        numbers, ids = set(listed), parsed(value_of(fields, INPUT_IDS))
        is_like_one = numbers <= {0, 1} or IGNORED_LABEL in numbers or _NAME_OF_A_MASK.search(key_of(name))
        if is_like_one and numbers != {1} and isinstance(ids, list) and len(listed) == len(ids):
            return name
    return None


@functools.lru_cache
def _present(names: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    """A file's records have few different sets of names."""
    return [key for key in keys if spellings(key, names)]


def _has(fields: Mapping[str, object], *keys: str) -> bool:
    return bool(filled(fields, *keys))
