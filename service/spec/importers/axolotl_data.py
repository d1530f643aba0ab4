"""Axolotl's data sets, and how it makes rows of them."""

import itertools
import re

from everstep.service.spec.importers.fragment import Fragment
from everstep.service.spec.importers.source import Setting, Source

_FORMATS = {"alpaca": "chat", "chat_template": "chat", "sharegpt": "chat", "completion": "text", "pretrain": "text"}
_TOO_LONG = {"drop": "drop", "truncate": "cut", "raise": "fail"}
_LOADERS = ("json", "csv", "parquet", "text", "arrow")
_FILE_NAME = re.compile(r".*\.[A-Za-z]{1,7}")
# What Everstep does unasked.
_USUAL = {
    "field": ("text",),
    "text_column": ("text",),
    "field_messages": ("messages", "conversations"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings.role": ("role", "from"),
    "message_property_mappings.content": ("content", "value"),
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "chat_template": ("tokenizer_default",),
}


def import_data(source: Source, fragment: Fragment) -> None:
    if plain := source.given("datasets", "test_datasets"):
        raise plain.error("a list of mappings, each with a path")
    if stream := source.get("pretraining_dataset"):
        fragment.put("data.train", stream.text(), stream)
    for name in ("datasets", "pretraining_dataset"):
        _data_sets(source, fragment, name, "data.train")
    if (share := source.get("val_set_size")) and share.number() >= 1:
        share.leave("It is a number of examples. Set data.eval to their share of the data.")
    elif share and share.number():
        fragment.put("data.eval", share.number(), share)
    elif share:
        share.is_carried = True
    _data_sets(source, fragment, "test_datasets", "data.eval")
    if length := source.get("sequence_len"):
        fragment.put("data.seq_len", length.count(), length)
    if packing := source.get("sample_packing"):
        fragment.put("data.pack", packing.flag(), packing)
    if excess := source.get("excess_length_strategy"):
        fragment.put("data.too_long", excess.choice(_TOO_LONG), excess)
    _chats(source, fragment)
    fragment.default("Axolotl", {"data.seq_len": 512, "data.pack": False, "data.too_long": "drop"})


def _chats(source: Source, fragment: Fragment) -> None:
    named = source.get("chat_template")
    if (template := source.get("chat_template_jinja")) and (not named or named.word() == "jinja"):
        fragment.put("data.chat_template", template.text(), template, named)
    elif named and named.word().startswith("tokenizer_default"):
        named.is_carried = True
    elif named:
        named.leave(f"The tokenizer's own template is used. If that is not {named.value}, set data.chat_template.")
    if (inputs := source.get("train_on_inputs")) and inputs.flag():
        inputs.leave("In a chat, Everstep trains on the assistant's tokens only.")
    elif inputs:
        inputs.is_carried = True


def _data_sets(source: Source, fragment: Fragment, name: str, field: str) -> None:
    paths: list[str] = []
    origins: list[Setting] = []
    formats: set[str | None] = set()
    for entry in (f"{name}[{index}]" for index in itertools.count()):
        if not (settings := source.under(entry) or list(filter(None, [source.given(entry)]))):
            break
        if not (path := source.get(f"{entry}.path")):
            raise settings[0].error(f"part of a mapping with a path, which {entry} lacks")
        paths += _paths(source, entry, path)
        origins.append(path)
        formats.add("text" if name == "pretraining_dataset" else None)
        formats.add(_format(source.get(f"{entry}.type"), fragment))
        # A file has no splits, and Axolotl calls all of it "train". Held-out data on the hub has other defaults.
        is_file = paths[-1] != path.text() or source.given(f"{entry}.ds_type") or _FILE_NAME.fullmatch(path.text())
        splits = ("train",) if field == "data.train" or is_file else ("validation",)
        for key, usual in (_USUAL | {"split": splits}).items():
            if (setting := source.get(f"{entry}.{key}")) and setting.value in usual:
                setting.is_carried = True
    if paths:
        fragment.put(field, paths[0] if len(paths) == 1 else paths, *origins)
    if field == "data.train" and len(known := formats - {None}) == 1:
        fragment.put("data.format", known.pop(), *origins)


def _paths(source: Source, entry: str, path: Setting) -> list[str]:
    files = source.get(f"{entry}.data_files")
    if files and (path.word() in _LOADERS or source.get(f"{entry}.ds_type")):
        files.is_carried = True
        return [file.text() for file in files.items()]
    return [path.text()]


def _format(kind: Setting | None, fragment: Fragment) -> str | None:
    if not kind:
        return None
    kind.is_carried = True
    if kind.word() not in _FORMATS:
        kind.leave("Everstep reads text, messages, ShareGPT, Alpaca and prompt/completion. Convert any other data.")
    elif kind.word() == "alpaca":
        fragment.note("Alpaca examples go through the model's chat template, and not Axolotl's Alpaca prompt.")
    return _FORMATS.get(kind.word())
