"""Turns the `--sweep`s of a spec into the `--set`s of its jobs."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from everstep.service.spec.loading import load_document, parse_spec
from everstep.workers.contract.errors import InputError

MOST_JOBS = 100
_MOST_NAME_CHARACTERS, _MOST_LABEL_CHARACTERS = 100, 60
# A bucket, a home, `.`, `..` and the root. With a suffix, each would be quite another place.
_NAMELESS = re.compile(r"[\w+]+://[^/]*|~[^/]*|(.*/)?\.\.?|")


def settings_of_sweep(path: Path, settings: Sequence[str], sweeps: Sequence[str]) -> list[list[str]]:
    """One list for each combination of values. Each job's name and output end in its values."""
    axes = dict(map(_axis, sweeps))
    if len(axes) < len(sweeps):
        raise InputError("--sweep names a field twice. Give all its values in one.")
    if (count := math.prod(map(len, axes.values()))) > MOST_JOBS:
        raise InputError(f"--sweep makes {count:,} jobs, and the most is {MOST_JOBS}. Give fewer values.")
    jobs: dict[str, list[str]] = {}
    for values in itertools.product(*axes.values()):
        own = [f"{field}={value}" for field, value in zip(axes, values, strict=True)]
        document = load_document(path, [*settings, *own])
        name, label = parse_spec(document, path.absolute().parent).name, _label(list(axes), values)
        names = {"name": f"{name[: _MOST_NAME_CHARACTERS - len(label) - 1]}-{label}"}
        names |= {"output": _output(str(document["output"]), label)} if document.get("output") else {}
        jobs[label] = [*settings, *own, *(f"{field}={json.dumps(text)}" for field, text in names.items())]
    if len(jobs) < count:
        raise InputError("--sweep has a value twice, so two jobs would share an output. Give each once.")
    return list(jobs.values())


def _output(given: str, label: str) -> str:
    stem = given.rstrip("/")
    return f"{stem}{'/' if _NAMELESS.fullmatch(stem) else '-'}{label}"


def _axis(sweep: str) -> tuple[str, list[str]]:
    field, _, text = sweep.partition("=")
    if field in ("name", "output"):
        raise InputError(f"--sweep {field} is not possible, as each job's {field} follows from its values.")
    if not (field and all(values := _split(text))):
        raise InputError(f"--sweep {sweep} lacks a field or a value. Write it as --sweep train.lr=1e-5,3e-5.")
    return field, values


def _split(text: str) -> list[str]:
    """At the commas that lie outside brackets and quotes."""
    values, depth = [""], 0
    for part in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and not depth:
            values.append("")
        else:
            values[-1] += part
    return [value.strip() for value in values]


def _label(fields: Sequence[str], values: Sequence[str]) -> str:
    """One that had to be cut or rewritten ends in a digest, so that no two are the same."""
    whole = "-".join(f"{field.rpartition('.')[2]}-{value}" for field, value in zip(fields, values, strict=True))
    label = re.sub(r"[^\w.+-]+", "_", whole)[:_MOST_LABEL_CHARACTERS]
    return (
        label
        if label == whole
        else f"{label.rstrip('_')}-{hashlib.sha256(whole.encode(errors='replace')).hexdigest()[:6]}"
    )
