"""Says what is wrong with a spec in its own terms: the field, the cause and the fix."""

import difflib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from everstep.service.spec.fields import shown
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.schema_walk import Schema, all_fields, describe, fields_of, job_schema
from everstep.workers.contract.errors import InputError

_OTHER_TRAINERS_NAMES = {
    "learning_rate": "train.lr",
    "batch_size": "train.global_batch_size",
    "max_steps": "train.steps",
    "num_epochs": "train.epochs",
    "max_length": "data.seq_len",
    "output_dir": "output",
    "dataset": "data.train",
    "datasets": "data.train",
    "val_set_size": "data.eval",
    "sample_packing": "data.pack",
    "dp": "resources.devices",
}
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
    for path, schema, error in errors:
        if path not in parents:
            first_errors.setdefault(path, (schema, error))
    return "\n".join(_sentence(path, *found) for path, found in list(first_errors.items())[:_MAX_SENTENCES])


def _sentence(path: str, schema: Schema, error: ErrorDetails) -> str:
    if error["type"] in _UNKNOWN_FIELD and path in all_fields():
        section, _, name = path.rpartition(".")
        return f"{path} is written with a dot, which only --set takes. Put {name} under {section}."
    if error["type"] in _UNKNOWN_FIELD:
        return f"{path} is not a field of the spec. {_suggestion(path)}"
    advice = schema.get("description") or ""
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{path} is missing. Add it. {advice}".strip()
    if path == "secrets":  # what was given may hold a value
        return "secrets must be a list of names, such as [HF_TOKEN]. Store the values with `everstep secret set`."
    if error["type"] == "string_too_long":
        return f"{path} is longer than {error['ctx']['max_length']:,} characters. Shorten it."
    if error["type"] == "string_pattern_mismatch":
        fix = advice if path in ("name", "ray_train") else "Remove its NUL character."
        return f"{path} cannot be {shown(error['input'])}. {fix}"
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


def _suggestion(unknown: str) -> str:
    section, _, name = unknown.rpartition(".")
    name = name.strip().lower().replace("-", "_")
    known = all_fields()
    siblings = {path.rpartition(".")[2]: path for path in known if path.rpartition(".")[0] == section}
    elsewhere = {path.rpartition(".")[2]: path for path in known} | _OTHER_TRAINERS_NAMES | siblings
    for names, cutoff in ((elsewhere, 1.0), (siblings, 0.5), (elsewhere, 0.75)):
        if near := difflib.get_close_matches(name, names, n=1, cutoff=cutoff):
            return f"Did you mean {names[near[0]]}?"
    return f"Remove it, or use one of {', '.join(siblings)}."
