"""Words the entry of `changes` that makes a spec's edits within its run. The entry must work as it is pasted."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from everstep.service.runs.extending import Length, before_own_lengths
from everstep.service.runs.records import Edit
from everstep.service.spec.changes import EARLY_STOPPING, LENGTHS, STEERABLE, stages
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import RunConfig
from everstep.workers.records.run_record import RunRecord
from everstep.workers.state.evaluations import history_of_step
from everstep.workers.storage.output import Output


def with_length_in_force(edits: Sequence[Edit], stored: JobSpec, spec: JobSpec, made: int) -> list[Edit]:
    """After a recorded raise, the length to set back is the raised one."""
    others = [edit for edit in edits if edit[0] not in LENGTHS]
    if len(others) == len(edits):
        return others
    trains = stages(before_own_lengths(stored, spec, made))[-1].train, spec.train
    lengths = ((field, [getattr(train, field.removeprefix("train.")) for train in trains]) for field in LENGTHS)
    return others + [(field, old, new) for field, (old, new) in lengths if old != new] or [*edits]


def advice_on_changes(edits: Sequence[Edit], spec: JobSpec, record: RunRecord, made: int) -> str:
    settings = {field: now for field, _, now in edits if field in STEERABLE}
    fixed = ", ".join(field for field, _, _ in edits if field not in STEERABLE)
    notes = [f" {fixed} cannot change within a run."] * bool(fixed)
    steps, last = record.config.train.steps, Length.at_the_end_of(JobSpec.model_validate(record.spec))
    wanted = Length.of(spec.train) if settings.keys() & LENGTHS else Length.at_the_end_of(spec)
    if settings.keys() & LENGTHS and _in_steps(wanted, last, steps) <= made:
        settings, wanted = {field: now for field, now in settings.items() if field not in LENGTHS}, last
        notes += [f" It has made step {made}, so it cannot end sooner."]
    if not settings:
        return "".join(notes[bool(fixed) :])
    if _in_steps(wanted, last, steps) <= made:
        settings["train.steps"] = 2 * made
        notes += [f" It has made its last step, so the entry needs a train.steps above {made}."]
    if EARLY_STOPPING not in settings and _has_stopped_early(record.config, made):
        settings[EARLY_STOPPING] = None
    entry = f"{{at_step: {made + 1}, set: {{{', '.join(map(_setting, settings.items()))}}}}}"
    notes += [" If the spec has `changes` already, add the entry there."] * bool(spec.changes)
    return f" To alter it from its next step, also add `changes: [{entry}]`.{''.join(notes)}"


def _setting(setting: tuple[str, Any]) -> str:
    """As JSON, which is YAML even within braces."""
    return f"{setting[0]}: {json.dumps(setting[1], ensure_ascii=False)}"


def _in_steps(length: Length, last: Length, last_steps: int) -> float:
    """Another unit than the run's would need the data, so it is taken to be long enough."""
    if length.field == "train.steps":
        return length.value
    return length.value / last.value * last_steps if length.field == last.field else float("inf")


def _has_stopped_early(config: RunConfig, made: int) -> bool:
    with contextlib.suppress(OSError):
        if config.train.early_stopping(made):
            return history_of_step(Output(config.output), made).exhausts(config.train.early_stopping(made + 1))
    return False
