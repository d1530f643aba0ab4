"""Says what is wrong with a spec in its own terms, from its JSON Schema: the field, the cause and the fix."""

import difflib
import functools
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from everstep.service.spec.fields import shown
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.terms import known_name, plain_name, terms_by_name
from everstep.workers.contract.errors import InputError

Schema = dict[str, Any]

_MAX_SENTENCES = 10
_UNKNOWN_FIELD = ("extra_forbidden", "invalid_key")


def validated(document: dict[str, Any]) -> JobSpec:
    try:
        return JobSpec.model_validate(document)
    except ValidationError as failure:
        raise InputError(explain(failure)) from None


def explain(failure: ValidationError) -> str:
    errors = [(*_locate(error), error) for error in failure.errors()]
    # A mapping with one bad entry also fails as a number and as `auto`. Only the deepest error is of use.
    parents = {path.rpartition(".")[0] for path, _, _ in errors}
    first_errors: dict[str, tuple[Schema, ErrorDetails]] = {}
    # A list that is too long also fails as text, which says less.
    for path, schema, error in sorted(errors, key=lambda found: not _is_too_long(found[2])):
        if path not in parents:
            first_errors.setdefault(path, (schema, error))
    return "\n".join(_sentence(path, *found) for path, found in list(first_errors.items())[:_MAX_SENTENCES])


def _is_too_long(error: ErrorDetails) -> bool:
    return error["type"] == "too_long" and error["ctx"]["field_type"] == "List"


def _sentence(path: str, schema: Schema, error: ErrorDetails) -> str:
    if error["type"] in _UNKNOWN_FIELD:
        section, _, name = path.rpartition(".")
        dotted = f"{path} is written with a dot, which only --set takes. Put {name} under {section}."
        return explain_unknown(path, error["input"]) or dotted
    advice = schema.get("description") or ""
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{path} is missing. Add it. {advice}".strip()
    if path == "secrets":  # what was given may hold a value
        return "secrets must be a list of names, such as [HF_TOKEN]. Store the values with `everstep secret set`."
    if error["type"] == "string_too_long":
        return f"{path} is longer than {error['ctx']['max_length']:,} characters. Shorten it."
    if _is_too_long(error):
        count, most = len(error["input"]), error["ctx"]["max_length"]
        return f"{path} has {count:,} entries, and the limit is {most:,}. Remove or merge some."
    if error["type"] == "string_pattern_mismatch":
        fix = advice if path in ("name", "ray_train") else "Remove its NUL character."
        return f"{path} cannot be {shown(error['input'])}. {fix}"
    if path == "train.samples.prompts":
        prompt = "text, or a list of messages whose role and content are text"
        if (index := next((part for part in error["loc"] if isinstance(part, int)), None)) is None:
            return f"{path} cannot be {shown(error['input'])}. Make it a list of prompts, each {prompt}."
        return f"{path}: prompt {index + 1} cannot be {shown(error['input'])}. Make it {prompt}."
    default = ", or leave it out" if error["input"] is None and "default" in schema else ""
    return f"{path} cannot be {shown(error['input'])}. Make it {describe(schema)}{default}."


def _locate(error: ErrorDetails) -> tuple[str, Schema]:
    """The dotted field and its schema. Pydantic's names for the members of a union are passed over."""
    path, schema = [], job_schema()
    for part in map(str, error["loc"]):
        if part in fields_of(schema):
            path.append(part)
            schema = fields_of(schema)[part]
        elif isinstance(schema.get("additionalProperties"), dict):
            path.append(part)
            schema = schema["additionalProperties"]
    if error["type"] in _UNKNOWN_FIELD:
        path.append(str(error["loc"][-1]))
    return ".".join(path), schema


def explain_unknown(path: str, value: object = None) -> str | None:
    """Says what to write in place of a dotted path. None if it is a field, or a key in one such as `env`."""
    known, parts = all_fields(), path.split(".")
    depth = next(depth for depth in range(len(parts), -1, -1) if not depth or ".".join(parts[:depth]) in known)
    section, unknown = ".".join(parts[:depth]), parts[depth:]
    if not unknown or (section and not fields_of(known[section])):
        return None
    while isinstance(value, dict) and len(value) == 1:  # as `--set zero_optimization.stage=3` leaves it
        ((key, value),) = value.items()
        unknown.append(str(key))
    return f"{path} is not a field of the spec. {_suggestion(section, list(map(plain_name, unknown)))}"


def _suggestion(section: str, parts: list[str]) -> str:
    name, terms = parts[0], terms_by_name()
    siblings = {path.rpartition(".")[2]: path for path in all_fields() if path.rpartition(".")[0] == section}
    # Of two fields with one name, the one nearer the top is meant: train.steps, and not train.batch_ramp.steps.
    paths = sorted(all_fields(), key=lambda path: path.count("."))
    fields = {path.rpartition(".")[2]: path for path in reversed(paths)} | siblings
    is_field = name in siblings or fields.get(name, "..").count(".") < 2  # dtype seldom means data.train.dtype
    if (term := known_name(parts)) and not (is_field and term == name):
        return terms[term].advice(term)
    # A near-miss is a slip of a letter or two, however long the name.
    cutoff = max(0.8, 1 - 2 / max(len(name), 1))
    for names in ({name} & fields.keys(), siblings, [*fields, *terms]):
        for near in difflib.get_close_matches(name, names, n=1, cutoff=cutoff):
            return f"Did you mean {fields[near]}?" if near in fields else terms[near].advice(near)
    return f"Remove it, or use one of {', '.join(siblings)}."


_TYPES = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "array": "a list",
    "object": "a mapping",
    "null": "null",
}
_BOUNDS = {"minimum": "of at least", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}


@functools.cache
def job_schema() -> Schema:
    return JobSpec.model_json_schema()


def all_fields(schema: Schema | None = None, prefix: str = "") -> dict[str, Schema]:
    """By dotted path, each before those within it."""
    found: dict[str, Schema] = {}
    for name, field in fields_of(job_schema() if schema is None else schema).items():
        found |= {prefix + name: field, **all_fields(field, f"{prefix}{name}.")}
    return found


def describe(schema: Schema) -> str:
    return " or ".join(dict.fromkeys(_describe_one(option) for option in _options(schema)))


def _describe_one(schema: Schema) -> str:
    if "const" in schema or "enum" in schema:
        values = schema.get("enum") or [schema["const"]]
        return " or ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in values)
    if "properties" in schema:
        return f"a mapping with {', '.join(schema['properties'])}"
    if schema.get("format") == "percentage":
        return "a percentage such as 10%"
    if schema.get("minLength"):
        return "text that is not empty"
    if "prefixItems" in schema:
        return f"a list of {len(schema['prefixItems'])}, each {describe(schema['prefixItems'][0])}"
    if "prefixItems" in schema.get("items", {}):
        return f"a list, with each entry {describe(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict) and describe(values) != "valid":
        return f"a mapping of names to {describe(schema['additionalProperties'])}"
    bounds = [f"{words} {schema[key]:.16g}" for key, words in _BOUNDS.items() if key in schema and schema[key] < 2**53]
    return f"{_TYPES.get(schema.get('type', ''), 'valid')} {' and '.join(bounds)}".strip()


def _options(schema: Schema) -> list[Schema]:
    options = schema.get("anyOf", [schema])
    return [job_schema()["$defs"][option["$ref"].split("/")[-1]] if "$ref" in option else option for option in options]


def fields_of(schema: Schema) -> dict[str, Schema]:
    """Also those of the mappings in a list."""
    options = [inner for option in _options(schema) for inner in _options(option.get("items") or option)]
    return {name: field for option in options for name, field in option.get("properties", {}).items()}
