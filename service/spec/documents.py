"""Reads YAML and JSON as people write them, and writes YAML that reads back the same."""

import contextlib
import json
import re
from typing import Any

import yaml

from everstep.workers.contract.errors import InputError

MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_DEPTH = 20
_LONG_CHARACTERS = 1 << 15
_TOO_MUCH = f"it stands for over {_MAX_VALUES:,} values, {_MAX_DEPTH} levels or {MAX_BYTES:,} characters"
# What is typed here is kept to the letter: `1.10` is not 1.1, `0123456` keeps its zero, and `on` is not true.
_TEXT_FIELDS = re.compile(
    r"name|output|workdir|env\..+|model(\.(from|revision|tokenizer))?"
    r"|data(\.train|(\.train|\.eval)?\.(path|name|config|split|revision|text_column))?"
)
_PATH_FIELDS = ("data.eval", "data.chat_template")  # or a number, or Jinja
_LOOK_ALIKES = {"\t": "a tab", "\xa0": "a no-break space"}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's numbers: `3e-4` is one, `010` is ten, and neither `1:30` nor a date is anything but text."""

    _depth = _values = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Stops at the limits, as the whole of such a document would take long to read."""
        self._depth, self._values = self._depth + 1, self._values + 1
        if self._depth > _MAX_DEPTH + 1 or self._values > _MAX_VALUES:
            raise ValueError(_TOO_MUCH)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


_TAG = "tag:yaml.org,2002:"
_GUESSED = {f"{_TAG}{kind}" for kind in ("int", "float", "bool")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) not in ("int", "float", "timestamp")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), "-+0123456789")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), "-+.0123456789")
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


class _QuickLoader(_Loader):
    """Takes its events from libyaml, which is several times as fast. Its errors say less, so they are never shown."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        parser = yaml.CSafeLoader(text)
        vars(self).update({name: getattr(parser, name) for name in ("check_event", "peek_event", "get_event")})


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number, such as 1e3 and 08."""


_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+.\d][-+.\deE_]*$"), "-+.0123456789")


def dump_document(document: Any, allow_unicode: bool = False) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=allow_unicode)


def parse_document(content: bytes | str, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is larger than {MAX_BYTES:,} bytes, so it is no job spec. Check the file's name.")
    try:
        text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)  # JSON may hold tabs, and YAML may not
        except json.JSONDecodeError as as_json:
            try:
                document = _load_yaml(text)
            except yaml.MarkedYAMLError as as_yaml:
                raise InputError(f"{origin} {_syntax_problem(text, as_json, as_yaml)}") from None
        _check_plain(document)
        return document
    except UnicodeError:
        raise InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML or JSON: {' '.join(str(error).split())}. Correct it.") from None


def parse_value(field: str, text: str) -> Any:
    """The value of `--set field=text`. A shell has taken the quotes off already, so `*.txt` must do without."""
    if _TEXT_FIELDS.fullmatch(field) and text != "null" and not text.startswith(("{", "[", '"', "'")):
        return text
    if field in _PATH_FIELDS and (text.startswith(("*", "{{", "{%", "{#")) or "{{" in text):
        return text
    return parse_document(text, f"--set {field}")


def _load_yaml(text: str) -> Any:
    if len(text) > _LONG_CHARACTERS and yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):
            return _load_with(_QuickLoader(text))
    return _load_with(_Loader(text))


def _load_with(loader: _Loader) -> Any:
    root = loader.get_single_node()
    if root is None:
        return None
    _prepare(root)
    try:
        return loader.construct_document(root)
    except (TypeError, LookupError, AttributeError):  # PyYAML trusts a tag such as !!bool
        raise ValueError("a value does not fit its !! tag") from None


def _prepare(root: yaml.Node) -> None:
    """Before any value is built, as a few lines of aliases or merges can stand for billions of them."""
    pending, count, characters = [(root, "", 0)], 1, 0
    while pending:
        node, field, depth = pending.pop()
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            for index, (key, value) in enumerate(node.value):
                path = f"{field}.{key.value if isinstance(key, yaml.ScalarNode) else '?'}".removeprefix(".")[:200]
                if isinstance(value, yaml.ScalarNode) and value.tag in _GUESSED and _TEXT_FIELDS.fullmatch(path):
                    node.value[index] = key, yaml.ScalarNode(f"{_TAG}str", value.value)
                pending += [(key, "?", depth + 1), (value, field if key.value == "<<" else path, depth + 1)]
            count += 2 * len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value if field in ("command", "resume_command") else ():
                item.tag = f"{_TAG}str" if isinstance(item, yaml.ScalarNode) else item.tag
            pending += [(item, field, depth + 1) for item in node.value]
            count += len(node.value)
        else:
            characters += len(node.value)
        if count > _MAX_VALUES or depth > _MAX_DEPTH or characters > MAX_BYTES:
            raise ValueError(_TOO_MUCH)


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)


def _syntax_problem(text: str, as_json: json.JSONDecodeError, as_yaml: yaml.MarkedYAMLError) -> str:
    if text.lstrip().startswith("//") or re.match(r'\s*\{\s*("|//)', text):
        return f"line {as_json.lineno} is not valid JSON: {as_json.msg}, in column {as_json.colno}. Correct it."
    number = as_yaml.problem_mark.line + 1 if as_yaml.problem_mark else 1
    problem = f"line {number} is not valid YAML or JSON: {as_yaml.problem}."
    # These cannot be seen, and YAML often stumbles only on the line after.
    for near, line in list(enumerate(text.split("\n"), 1))[max(0, number - 2) : number]:
        for character, name in _LOOK_ALIKES.items():
            if character in line:
                return f"{problem} Line {near} has {name}: use plain spaces."
    return f"{problem} Correct it."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


def _check_plain(document: Any) -> None:
    """Tags can stand for values that JSON cannot store."""
    pending, count = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(_TOO_MUCH)
        if isinstance(value, dict | list):
            children = [*value, *value.values()] if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
        elif isinstance(value, str):
            value.encode()
        elif not isinstance(value, int | float | None):
            raise ValueError(f"it has a value of type {type(value).__name__}")
