"""The sources that a spec's `data` names, in one form whichever way they were written."""

import collections
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everstep.service.spec.fields import shown
from everstep.service.spec.sections import MAX_TEMPLATE_CHARACTERS, DataSpec, SourceSpec
from everstep.workers.contract.data_config import NO_COLUMN, FileOptions, Reading
from everstep.workers.contract.errors import InputError
from everstep.workers.data.records import about
from everstep.workers.data.sources import SAMPLE_PREFIX, list_source
from everstep.workers.data.streams import open_text
from everstep.workers.storage.data_sets import Choice
from everstep.workers.storage.hub import is_folder, is_hub_id
from everstep.workers.storage.hub_datasets import list_dataset
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import absolute_location, storage_path

TRAIN, EVAL, TEMPLATE = "data.train", "data.eval", "data.chat_template"
EVAL_TOKENS = "data.eval_tokens"
_NAME = re.compile(r"\w+(([. -]+|/)\w+)*")  # which every tracker takes as part of a metric's name
_FILE_NAME = re.compile(r".*\.[A-Za-z]{1,7}")
_JINJA = re.compile(r"\{[{%]")


@dataclass(frozen=True)
class Entry:
    field: str
    source: SourceSpec

    @property
    def is_on_hub(self) -> bool:
        return not (is_folder(self.source.path) or self.source.path.startswith(SAMPLE_PREFIX))

    @property
    def options(self) -> FileOptions:
        columns = self.source.columns.model_dump(exclude_none=True) if self.source.columns else {}
        mapping = tuple((part, column or NO_COLUMN) for part, column in columns.items())
        return FileOptions(self.source.text_column, self.source.dtype, mapping)

    @property
    def reading_key(self) -> tuple[object, ...]:
        """Equal for entries that read the same files in the same way. One of weight 0 may be held out too."""
        source = self.source
        how = self.options, source.config, source.split, source.revision
        return self.field, source.path, source.weight == 0, *how

    def listing(self, output: Output) -> tuple[dict[str, int], list[str]]:
        """The locations of its files, with their sizes if they are on the hub, and the names of those left out."""
        path, choice = self.source.path, Choice(self.field, self.source.config, self.source.split)
        if self.is_on_hub:
            return list_dataset(path, self.source.revision or "main", choice)
        found = list_source(path, output, choice)
        return dict.fromkeys(map(str, found.files), 0), [str(file).removeprefix(f"{path}/") for file in found.left_out]


def reading_of(data: DataSpec) -> Reading:
    return Reading(data.format == "text", dict(data.chat_template_kwargs), data.train_on == "last_turn")


def entries(data: DataSpec, *fields: str) -> list[Entry]:
    """Returns the sources of those fields, by default of `train` and then of `eval`."""
    found = []
    for field in fields or (TRAIN, EVAL):
        given = data.train if field == TRAIN else data.eval
        listed = [] if given is None or isinstance(given, float) else given if isinstance(given, list) else [given]
        found += [Entry(field, SourceSpec(path=item) if isinstance(item, str) else item) for item in listed]
    return found


def distinct(given: Iterable[Entry]) -> list[Entry]:
    """Each source once, however many mixtures give it a weight."""
    return list({entry.reading_key: entry for entry in given}.values())


def with_paths(data: DataSpec, new_path: Callable[[Entry], str]) -> dict[str, Any]:
    """As plain values, in the form in which it was written."""

    def changed(field: str, given: Any) -> Any:
        if isinstance(given, list):
            return [changed(field, item) for item in given]
        if isinstance(given, dict):
            return given | {"path": new_path(Entry(field, SourceSpec(**given)))}
        return new_path(Entry(field, SourceSpec(path=given))) if isinstance(given, str) else given

    plain = data.model_dump(mode="json")
    return plain | {"train": changed(TRAIN, plain["train"]), "eval": changed(EVAL, plain["eval"])}


def absolute_data(data: DataSpec, folder: Path) -> dict[str, Any]:
    """Checked, and as plain values. Relative paths start at `folder`."""
    _check_across_fields(data)
    plain = with_paths(data, lambda entry: _absolute(entry, folder))
    if file := template_file(data):
        if not file.isprintable():
            raise InputError(f"{TEMPLATE} is neither a file's name nor Jinja, which would have {{{{ or {{% in it.")
        plain["chat_template"] = absolute_location(TEMPLATE, file, folder)
    return plain


def template_file(data: DataSpec) -> str | None:
    return None if data.chat_template is None or _JINJA.search(data.chat_template) else data.chat_template


def read_template(data: DataSpec) -> str | None:
    if (file := template_file(data)) is None:
        return data.chat_template
    if is_folder(file) and not storage_path(file).is_remote and not os.path.exists(file):
        raise InputError(f"{TEMPLATE} is {file}, which does not exist. Give a Jinja file, or the template's text.")
    with about(TEMPLATE), open_text(storage_path(file), None) as content:
        text = content.read(MAX_TEMPLATE_CHARACTERS + 1)
    if len(text) > MAX_TEMPLATE_CHARACTERS or not _JINJA.search(text):
        raise InputError(f"{TEMPLATE}: {file} is no Jinja template of up to {MAX_TEMPLATE_CHARACTERS:,} characters.")
    return text


def _absolute(entry: Entry, folder: Path) -> str:
    source = entry.source
    if source.path.startswith(SAMPLE_PREFIX):
        location = source.path
    else:
        location = absolute_location(entry.field, source.path, folder)
    hub_key = next((key for key in ("config", "split", "revision") if getattr(source, key)), None)
    looks_local = _FILE_NAME.fullmatch(source.path) or os.path.exists(os.path.dirname(location))
    if is_hub_id(source.path) and (not looks_local or (hub_key and not os.path.isdir(location))):
        return source.path
    if source.revision or (hub_key and os.path.isfile(location)):
        key = "revision" if source.revision else hub_key
        raise InputError(f"{entry.field} gives a {key} for {location}, which is no data set on the hub. Remove it.")
    return location


def _check_across_fields(data: DataSpec) -> None:
    for field in (TRAIN, EVAL):
        weights = [entry.source.weight for entry in entries(data, field)]
        if None in weights and any(weight is not None for weight in weights):
            raise InputError(f"{field} gives some sources a weight, and others none. Give all of them one, or none.")
        if weights and None not in weights and not any(weights):
            raise InputError(f"{field} gives every source the weight 0. Raise one.")
        if field == EVAL and 0 in weights:
            raise InputError(f"{field} gives a source the weight 0, so it would never be read. Remove that source.")
        _check_names(field, [entry.source.name for entry in entries(data, field) if entry.source.name])
    if any(entry.source.max_epochs for entry in entries(data, EVAL)):
        raise InputError(f"{EVAL} gives a source max_epochs, which only {TRAIN} takes. Use {EVAL_TOKENS} to read less.")
    for entry in entries(data):
        if entry.source.text_column and (entry.source.dtype or data.format in ("chat", "tokens")):
            other = "a dtype" if entry.source.dtype else f"data.format: {data.format}"
            raise InputError(f"{entry.field} gives a text_column, which does not go with {other}. Remove one.")
        _check_columns(entry, data)
    if data.eval_tokens != "auto" and data.eval is None:
        raise InputError(f"{EVAL_TOKENS} is set, but there is no {EVAL} to evaluate. Add it, or remove this.")
    check_skips(data)


def _check_columns(entry: Entry, data: DataSpec) -> None:
    parts, source = dict(entry.options.columns), entry.source
    if parts and (source.text_column or source.dtype or data.format == "tokens"):
        other = "a text_column" if source.text_column else "a dtype" if source.dtype else "data.format: tokens"
        raise InputError(f"{entry.field} gives columns, which do not go with {other}. Remove one.")
    for one, other in (("messages", "prompt"), ("messages", "input"), ("completion", "chosen"), ("label", "chosen")):
        if parts.get(one) and parts.get(other):
            raise InputError(f"{entry.field} gives columns.{one}, which does not go with columns.{other}. Remove one.")
    for column, count in collections.Counter(parts.values()).items():
        if count > 1:
            raise InputError(f"{entry.field} gives the column {column} to {count} parts of a chat. Give each its own.")


def _check_names(field: str, names: list[str]) -> None:
    for name, count in collections.Counter(names).items():
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{field} names a source {shown(name)}. Use words of letters, digits and _, with spaces, dots, "
                "hyphens or a / between them."
            )
        if count > 1:
            raise InputError(f"{field} has {count} sources with the name {name}. Give each a name of its own.")


def check_skips(data: DataSpec) -> None:
    for first, last in data.skip:
        if first > last:
            raise InputError(f"data.skip has [{first}, {last}], which ends before it begins. Write [first, last].")
