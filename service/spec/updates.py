"""Applies what `everstep update` sets: an entry of `changes`, further skips, and the fields that no loss depends on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from everstep.service.spec.changes import STEERABLE, with_change, with_skips
from everstep.service.spec.explain import explain_unknown
from everstep.service.spec.loading import parse_spec, set_field
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError

EVAL_INTERVAL = "train.eval_every_steps"
# They may differ in a resume, and apply at once.
FREE_FIELDS = (
    *("priority", "parallel", "resources", "checkpoint", "health", "env", "secrets", "tracking"),
    *("train.micro_batch_size", EVAL_INTERVAL, "train.samples", "milestone_job"),
)
SKIP = "data.skip"
_SECTIONS = ("train", "data", "parallel", "resources", "checkpoint", "health", "tracking")
OF_THE_QUEUE = ("priority", "resources")


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns those that make an entry of `changes`, and the others."""
    given = dict(_by_field(settings))
    others = {key: value for key, value in given.items() if key in (SKIP, "changes") or _lies_in(key, FREE_FIELDS)}
    if fixed := next((key for key in given if key not in (*others, *STEERABLE, "data")), None):
        problem = explain_unknown(fixed) or f"{fixed} cannot be changed within a run."
        allowed = ", ".join((*STEERABLE, SKIP, "changes", *FREE_FIELDS))
        raise InputError(f"{problem} These can be changed: {allowed}. For others, use fork_from.")
    return {key: value for key, value in given.items() if key not in others}, others


def concern_only_the_queue(settings: Mapping[str, Any]) -> bool:
    """The scheduler alone reads those, so they need no step boundary."""
    return bool(settings) and all(_lies_in(key, OF_THE_QUEUE) for key, _ in _by_field(settings))


def with_settings(spec: JobSpec, at_step: int, settings: Mapping[str, Any], folder: Path) -> JobSpec:
    """Relative paths start at `folder`."""
    steering, others = split_settings(settings)
    if others:
        plain = spec.plain()
        for field, value in others.items():
            set_field(plain, field, value)
        # Skips are only ever added. `unskip` takes one back.
        skips, spec = spec.data.skip if SKIP in others else (), parse_spec(plain, folder)
        spec = with_skips(spec, skips) if skips else spec
    return with_change(spec, at_step, steering, folder) if steering or not others else spec


def _by_field(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in _SECTIONS and isinstance(value, Mapping) and value:
            yield from ((f"{key}.{name}", its) for name, its in value.items())
        else:
            yield key, value


def _lies_in(key: str, fields: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{field}.") for field in fields)
