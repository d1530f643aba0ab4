"""Says in plain words what pydantic has found wrong with a value. `spec/explain.py` does so for a spec's fields."""

import json
from collections.abc import Mapping
from typing import Any

_FIXES = {
    "greater_than": "a number above {gt:,}",
    "greater_than_equal": "at least {ge:,}",
    "less_than": "a number below {lt:,}",
    "less_than_equal": "at most {le:,}",
    "enum": "{expected}",
    "literal_error": "{expected}",
    "too_long": "a list of at most {max_length:,}",
    "too_short": "a list of at least {min_length:,}",
    "string_too_long": "at most {max_length:,} characters long",
    "string_too_short": "text that is not empty",
}
# By the first word of any other type of error.
_KINDS = {
    **dict.fromkeys(("float", "finite"), "a number, such as 2.5"),
    **dict.fromkeys(("list", "tuple"), "a list"),
    **dict.fromkeys(("dict", "model"), "a mapping"),
    "int": "a whole number",
    "bool": "true or false",
    "string": "text of the form that the docs show",
}


def path_of(error: Mapping[str, Any]) -> str:
    return ".".join(map(str, error["loc"]))


def in_words(name: str, error: Mapping[str, Any], is_secret: bool = False) -> str:
    kind, name = error["type"], name[:80]
    if kind == "missing":
        return f"{name} is missing."
    if kind == "extra_forbidden":
        return f"{name} is not known here. Remove it."
    if kind.startswith("json"):
        return f"{name} is not JSON."
    limits = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in error.get("ctx", {}).items()
    }
    fix = _FIXES[kind].format(**limits) if kind in _FIXES else _KINDS.get(kind.partition("_")[0])
    value = "that value" if is_secret else json.dumps(error["input"], default=str, ensure_ascii=False)[:80]
    return f"{name} cannot be {value}." + f" Make it {fix}." * bool(fix)
