"""Reads YAML and JSON as people write them."""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from everstep.workers.contract.errors import InputError

MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_DEPTH = 20


class _Loader(yaml.SafeLoader):
    """YAML 1.2's numbers: `3e-4` is one, `010` is ten, and neither `1:30` nor a date is anything but text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) not in ("int", "float", "timestamp")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), "-+0123456789")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), "-+.0123456789")
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def parse_document(content: bytes | str, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is larger than {MAX_BYTES:,} bytes, so it is no job spec. Check the file's name.")
    try:
        text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)  # JSON may hold tabs, and YAML may not
        except json.JSONDecodeError:
            document = yaml.load(text, _Loader)
        _check_plain(document)
        return document
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML or JSON: {error.problem}. Correct it.") from None
    except UnicodeError:
        raise InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML or JSON: {' '.join(str(error).split())}. Correct it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


def _check_plain(document: Any) -> None:
    """A few lines of aliases can stand for billions of values, and tags for values that JSON cannot store."""
    pending, count = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels")
        if isinstance(value, dict | list):
            children = [*value, *value.values()] if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
        elif isinstance(value, str):
            value.encode()
        elif not isinstance(value, int | float | None):
            raise ValueError(f"it has a value of type {type(value).__name__}")
