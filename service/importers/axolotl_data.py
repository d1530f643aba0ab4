"""Axolotl's data sets, and how it makes rows of them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from everstep.service.importers.fragment import Fragment
from everstep.service.importers.source import Setting, Source
from everstep.workers.storage.hub import is_hub_id

_FORMATS = {"alpaca": "chat", "chat_template": "chat", "sharegpt": "chat", "completion": "text", "pretrain": "text"}
_FORMATS["axolotl.integrations.kd.chat_template"] = "chat"
# Of preferences. Those that begin with a template's name have that template built in.
_OF_PREFERENCES = re.compile(
    r"chat_template\.(default|argilla_chat)|(chatml|llama3)\.(argilla(_chat)?|icr|intel|prompt_pairs|ultra)"
)
_QUESTIONS = {"intel": "question", "icr": "input"}
_COLUMNS = {
    f"field_{part}": part for part in ("prompt", "completion", "system", "input", "chosen", "rejected", "label")
}
_COLUMNS |= {"field_instruction": "prompt", "field_output": "completion"}
_PROMPT_FORMATS = re.compile(r"((no_input|system|prompt|chosen|rejected|completion)_)?format")
_TOO_LONG = {"drop": "drop", "truncate": "cut", "raise": "fail"}
_CHOICES = ("data_files", "split", "name", "revision")
_READ_ELSEWHERE = (
    "chat_template",
    "chat_template_jinja",
    "conversation",
    "ds_type",
    "preprocess_shards",
    "trust_remote_code",
)
_FILE_NAME = re.compile(r".*\.[A-Za-z]{1,7}")
# Axolotl's named templates, and the models whose tokenizers have the same. Llama 3.1 and later add a dated system turn.
_PUBLISHED_WITH = {"llama3": r"(meta-llama|NousResearch)/Meta-Llama-3-(8|70)B-Instruct"}
# A data set's settings that users also write at the top of the file, for all data sets.
_OF_ALL_DATA_SETS = re.compile(
    r"roles(\..+|_to_train)|train_on_eo[st]|field_\w+|message_(field_\w+|property_mappings\..+)|split_thinking"
    r"|drop_system_message"
)
# What Everstep does unasked.
_USUAL = {
    "field": ("text",),
    "text_column": ("text",),
    "field_messages": ("messages", "conversations"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings.role": ("role", "from"),
    "message_property_mappings.content": ("content", "value"),
    "field_tools": ("tools",),
    "field_thinking": ("reasoning_content",),
    "roles.user": ("user", "human"),
    "roles.assistant": ("assistant", "gpt"),
    "roles.system": ("system",),
    "roles.tool": ("tool",),
    "roles_to_train": ("assistant", "gpt"),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
}


def import_data(source: Source, fragment: Fragment) -> None:
    if plain := source.given("datasets", "test_datasets"):
        raise plain.error("a list of mappings, each with a path")
    fragment.carry("data.train", source.get("pretraining_dataset"), Setting.text)
    for name in ("datasets", "pretraining_dataset"):
        _data_sets(source, fragment, name, "data.train")
    if (share := source.get("val_set_size")) and share.number() >= 1:
        share.refuse("data.eval takes a share, and no number of examples. Write their share of the data, such as 0.05.")
    elif share and share.number():
        fragment.put("data.eval", share.number(), share)
    elif share:
        share.is_carried = True
    _data_sets(source, fragment, "test_datasets", "data.eval")
    fragment.carry("data.seq_len", source.get("sequence_len"), Setting.count)
    fragment.carry("data.pack", source.get("sample_packing"), Setting.flag)
    fragment.carry("data.too_long", source.get("excess_length_strategy"), lambda one: one.choice(_TOO_LONG))
    _chats(source, fragment)
    for setting in (setting for setting in source.settings if _OF_ALL_DATA_SETS.fullmatch(setting.name)):
        _check_is_usual(setting.name, setting)
    fragment.default("Axolotl", {"data.seq_len": 512, "data.pack": False, "data.too_long": "drop"})


def _chats(source: Source, fragment: Fragment) -> None:
    entries = [f"{entry}." for name in ("datasets", "test_datasets") for entry in _entries(source, name)]
    templates = []
    for prefix in ("", *entries):
        named = source.get(f"{prefix}chat_template", f"{prefix}conversation")
        if (jinja := source.get(f"{prefix}chat_template_jinja")) and (not named or named.word() == "jinja"):
            templates.append(jinja)
            fragment.put("data.chat_template", templates[0].text(), jinja, named)
        elif named and named.word().startswith("tokenizer_default"):
            named.is_carried = True
        elif named and _is_the_tokenizers_own(named, fragment):
            named.leave("It is the tokenizer's own template.")
        elif named and _has_only_text(source, entries):
            named.leave("The data has no chats.")
        elif named:
            named.refuse(
                "Everstep lacks Axolotl's named templates. Put this one's text in chat_template_jinja or, if it is "
                "the tokenizer's own, write tokenizer_default."
            )
    for other in (jinja for jinja in templates if jinja.value != templates[0].value):
        other.refuse("A run has one chat template.")
    for argument in source.under("chat_template_kwargs"):
        fragment.put(f"data.{argument.name}", argument.value, argument)
    if (inputs := source.get("train_on_inputs")) and inputs.flag() and fragment.get("data.format") != "text":
        inputs.refuse("In a chat, Everstep trains on the assistant's tokens only.")
    elif inputs:
        inputs.is_carried = True


def _is_the_tokenizers_own(named: Setting, fragment: Fragment) -> bool:
    tokenizer = fragment.get("model.tokenizer") or fragment.get("model.from", "")
    return named.word() in _PUBLISHED_WITH and bool(re.fullmatch(_PUBLISHED_WITH[named.word()], tokenizer))


def _has_only_text(source: Source, entries: Sequence[str]) -> bool:
    kinds = [source.get(f"{entry}type") for entry in entries]
    has_data = bool(kinds or source.get("pretraining_dataset") or source.under("pretraining_dataset[0]"))
    return has_data and all(kind and _FORMATS.get(kind.word()) == "text" for kind in kinds)


def _entries(source: Source, name: str) -> Iterator[str]:
    entries = (f"{name}[{index}]" for index in itertools.count())
    return itertools.takewhile(lambda entry: source.under(entry) or source.given(entry), entries)


def _data_sets(source: Source, fragment: Fragment, name: str, field: str) -> None:
    sources: list[str | dict[str, Any]] = []
    origins: list[Setting] = []
    formats: set[str | None] = set()
    for entry in _entries(source, name):
        if not (path := source.get(f"{entry}.path")):
            first = source.given(entry) or source.under(entry)[0]
            raise first.error(f"part of a mapping with a path, which {entry} lacks")
        column = _text_column(source, entry, is_streamed=name == "pretraining_dataset") | _columns(source, entry)
        for one in _sources(source, entry, path, is_held_out=field == "data.eval"):
            sources.append((one if isinstance(one, dict) else {"path": one}) | column if column else one)
        origins.append(path)
        formats.add("text" if name == "pretraining_dataset" else None)
        formats.add(_format(source.get(f"{entry}.type"), fragment))
        for setting in source.under(entry):
            _check_is_usual(setting.name.removeprefix(f"{entry}."), setting)
    if sources:
        fragment.put(field, sources[0] if len(sources) == 1 else sources, *origins)
    if field == "data.train" and len(known := formats - {None}) == 1:
        fragment.put("data.format", known.pop(), *origins)


def _text_column(source: Source, entry: str, is_streamed: bool) -> dict[str, Any]:
    """Axolotl names it `field` for completions, and `text_column` for pre-training."""
    kind = found.word() if (found := source.get(f"{entry}.type")) else "pretrain" * is_streamed
    key = {"completion": "field", "pretrain": "text_column"}.get(kind)
    if not (key and (column := source.get(f"{entry}.{key}"))) or column.is_off or column.text() == "text":
        return {}
    column.is_carried = True
    return {"text_column": column.text()}


def _columns(source: Source, entry: str) -> dict[str, Any]:
    """A `type` that is a mapping names the columns, and has formats that join them."""
    kind, columns = found.word() if (found := source.get(f"{entry}.type")) else "", dict[str, str]()
    if _OF_PREFERENCES.fullmatch(kind) and (question := _QUESTIONS.get(kind.partition(".")[2])):
        columns["prompt"] = question
    for setting in source.under(f"{entry}.type"):
        if _PROMPT_FORMATS.fullmatch(setting.name.rpartition(".")[2]) and not setting.is_off:
            setting.approximate("The columns go through the model's chat template, and not this format.")
    names = {f"{entry}.type.{key}": part for key, part in _COLUMNS.items()}
    if kind.startswith("chat_template") or not found:
        names |= {f"{entry}.field_{part}": part for part in ("chosen", "rejected")}
        names[f"{entry}.field_messages" if source.get(f"{entry}.field_messages") else "field_messages"] = "messages"
    for name, part in names.items():
        if column := source.get(name):
            column.is_carried = True
            is_usual = column.text() in (_USUAL["field_messages"] if part == "messages" else [part])
            columns |= {} if is_usual else {part: column.text()}
    if columns and (rl := source.get("rl")) and rl.word() == "kto":
        columns.setdefault("label", "label")
    return {"columns": columns} if columns else {}


def _check_is_usual(key: str, setting: Setting) -> None:
    """Every other setting of a data set chooses its records, its columns or its trained tokens."""
    is_unset = setting.is_off and not (key.startswith("train_on_") and setting.value is False)
    if setting.is_carried or setting.reason or is_unset or key in _READ_ELSEWHERE:
        return
    if all(item.value in _USUAL.get(key, ()) for item in setting.items()):
        setting.is_carried = True
    else:
        setting.refuse("Everstep reads the usual columns of every record, and trains the assistant. Convert the data.")


def _sources(source: Source, entry: str, path: Setting, is_held_out: bool) -> list[str | dict[str, str]]:
    files, split, config, revision = (source.get(f"{entry}.{key}") for key in _CHOICES)
    for choice in filter(None, (path, files, split, config, revision)):
        choice.is_carried = True
    location = path.text()
    is_on_hub = is_hub_id(location) and not _FILE_NAME.fullmatch(location) and not path.find()
    splits = [name.strip() for name in split.text().split("+")] if split else []
    if split and not all(re.fullmatch(r"[\w.-]+", name) for name in splits):
        split.refuse("A split is taken whole. Save the slice as a file.")
    if files and is_on_hub:
        files.refuse("A data set on the hub is chosen by config and split. Download these files.")
    if files or _FILE_NAME.fullmatch(location):  # which have no splits: Axolotl calls all of one "train"
        return [file.text() for file in files.items()] if files else [location]
    splits = splits or ["test"] * (is_held_out and is_on_hub)
    configs = [name.text() for name in config.items()] if config else []
    sources: list[str | dict[str, str]] = []
    for name, part in itertools.product(configs or [""], splits or [""]):
        is_default = part == "train" and not is_held_out
        chosen = {"config": name, "split": "" if is_default else part, "revision": revision.text() if revision else ""}
        chosen = {key: value for key, value in chosen.items() if value}
        sources.append({"path": location, **chosen} if chosen else location)
    return sources


def _format(kind: Setting | None, fragment: Fragment) -> str | None:
    if not kind:
        return None
    kind.is_carried = True
    if _OF_PREFERENCES.fullmatch(kind.word()) and fragment.get("train.objective") in ("dpo", "kto"):
        if (template := kind.word().partition(".")[0]) != "chat_template":
            kind.approximate(f"The examples go through the model's chat template, and not Axolotl's {template}.")
    elif kind.word() not in _FORMATS:
        kind.refuse("Everstep reads text, chats and, with rl, preferences. Name other columns in a mapping here.")
    elif kind.word() == "alpaca":
        fragment.note(
            "Check the prompt: Alpaca examples go through the model's chat template, and not Axolotl's Alpaca prompt."
        )
    return _FORMATS.get(kind.word())
