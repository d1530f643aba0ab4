"""Reads the spec's JSON Schema: its fields, and in words what each takes."""

import functools
from typing import Any

from everstep.service.spec.schema import JobSpec

Schema = dict[str, Any]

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
        return " or ".join(map(str, schema.get("enum") or [schema["const"]]))
    if "properties" in schema:
        return f"a mapping with {', '.join(schema['properties'])}"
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
