"""Decides whether a spec may go on with the run that its output holds."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everstep.service.runs.data_resolving import sources_of
from everstep.service.runs.edit_advice import advice_on_changes, with_length_in_force
from everstep.service.runs.extending import Length
from everstep.service.runs.pinning import pinned, pinned_record
from everstep.service.runs.records import Edit, another_run
from everstep.service.runs.run_inputs import ChangedError, find_again, has_same_template, same_inputs
from everstep.service.spec.changes import EARLY_STOPPING, LENGTHS, may_stop_early, skips_after, stages, until
from everstep.service.spec.data_sources import EVAL, TEMPLATE, TRAIN, entries
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.sections import DataSpec, SourceSpec
from everstep.service.spec.updates import EVAL_INTERVAL, FREE_FIELDS
from everstep.workers.contract.errors import InputError
from everstep.workers.data.timetable import completed
from everstep.workers.records.run_record import RunRecord, read_record
from everstep.workers.state.checkpoints import list_checkpoints, steps_made
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.json_lines import read_last_line
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.remote_path import RemotePath

_MAY_DIFFER = {"output", "wait_for", "fork_from.wait", *FREE_FIELDS}
_COMPARED_APART = {"changes", "data.skip"}


def run_to_resume(spec: JobSpec, made: int | None = None) -> RunRecord | None:
    """None if the output holds no run, or one that gives way as it never made a step. The record's spec is pinned.

    The steps up to `made` must stay as they are. By default those are all that the run has made.
    """
    output = Output(str(spec.output))
    try:
        _check_writable(output.root)
        record = read_record(output)
        traces = (output.steps, output.checkpoints, output.generations, output.model)
        taken = next((trace for trace in traces if trace.exists()), None) if record is None else None
        has_trained = record is not None and (bool(made) or _has_trained(output, record))  # the log may lag
        is_forked = bool(record and record.config.fork and list_checkpoints(output))
        has_begun = has_trained or (is_forked and made is not None)
        made = steps_made(output) if record and made is None else made or 0
    except OSError as error:
        raise InputError(f"output {output.root} cannot be used: {error.strerror}. Choose another output.") from None
    except (ValueError, KeyError):
        raise InputError(f"output holds {output.steps}, whose last line is not JSON of a step. Remove it.") from None
    if taken:
        raise InputError(
            f"output {output.root} holds {taken.name}, but no run.json, so it is not a run that can be "
            "resumed. Choose another output."
        )
    if record is None or not (has_trained or is_forked):
        return None
    record = pinned_record(record)
    spec = pinned(spec, record.config)
    try:
        _check_same_run(spec, record, made)
        if not has_begun and same_inputs(spec, record.config, made).added:
            return None
    except InputError:
        if has_begun:
            raise
        return None
    return record


def _has_trained(output: Output, record: RunRecord) -> bool:
    if read_last_line(output.steps) is not None:
        return True
    if fork := record.config.fork:
        return any(checkpoint.step != fork.step for checkpoint in list_checkpoints(output))
    return output.checkpoints.exists()


def _check_same_run(spec: JobSpec, record: RunRecord, made: int) -> None:
    stored, output = JobSpec.model_validate(record.spec), Output(record.config.output)
    differences = _differences(stored.plain(), spec.plain(), "")
    if edits := [edit for edit in differences if not _has_only_moved(*edit[:2], spec, record)]:
        edits = with_length_in_force(edits, stored, spec, made)
        message = another_run(output, edits, advice_on_changes(edits, spec, record, made))
        is_told = any(field in LENGTHS for field, _, _ in edits)
        if (wanted := Length.at_the_end_of(spec)).exceeds(Length.at_the_end_of(stored)) and not is_told:
            message += f" Its {wanted.field} differs too, and may simply be raised."
        raise InputError(message)
    if may_stop_early(until(stored, made)) and spec.train.eval_every_steps != stored.train.eval_every_steps:
        raise InputError(
            f"{EVAL_INTERVAL} is {spec.train.eval_every_steps}, but the run in {output.root} has counted its "
            f"evaluations for {EARLY_STOPPING}, so it must stay {stored.train.eval_every_steps}. Set it back."
        )
    past_before, past_now = _past(stored, made), _past(spec, made)
    for step in sorted(past_before.keys() | past_now.keys()):
        if step not in past_now:
            raise InputError(
                f"changes lacks the entry for step {step}, with which the run in {output.root} has been trained. "
                f"Resume it with {output.spec}, which has them all. To undo one, add an entry at step {made + 1}."
            )
        if past_before.get(step) != past_now[step]:
            raise InputError(
                f"changes would alter step {step}, but the run in {output.root} has made step {made}, and past steps "
                f"never change. The nearest at_step that would work is {made + 1}. Or roll back to before step {step}."
            )
    skips_after(spec.data.skip, record.config, made)


def _past(spec: JobSpec, made: int) -> dict[int, dict[str, Any]]:
    """Without local paths, as files may move. `same_inputs` compares what they hold."""
    return {
        stage.first_step: stage.changed
        | ({TRAIN: _apart_from_paths(stage.data, TRAIN)} if TRAIN in stage.changed else {})
        for stage in stages(until(spec, made))[1:]
    }


def _apart_from_paths(data: DataSpec, field: str) -> list[SourceSpec]:
    return [e.source if e.is_on_hub else e.source.model_copy(update={"path": ""}) for e in entries(data, field)]


def _differences(before: dict[str, Any], now: dict[str, Any], prefix: str) -> Iterator[Edit]:
    for key in {**now, **before}:
        field, old, new = prefix + key, before.get(key), now.get(key)
        if field in _MAY_DIFFER | _COMPARED_APART or old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict) and field not in (TRAIN, EVAL, EARLY_STOPPING):
            yield from _differences(old, new, f"{field}.")
        else:
            yield field, old, new


def _has_only_moved(field: str, before: Any, spec: JobSpec, record: RunRecord) -> bool:
    if field == TEMPLATE:
        return spec.data.chat_template is not None and has_same_template(spec, record.config)
    if field in (TRAIN, EVAL):
        sources = _apart_from_paths(spec.data, field)
        if not sources or sources != _apart_from_paths(DataSpec.model_validate(record.spec["data"]), field):
            return False
        data, output = completed(record.config), Output(str(spec.output))
        own = [(entry, data.files_of(one)) for entry, one in sources_of(until(spec, 0), data) if entry.field == field]
        try:
            return not any(find_again(entry, files, output)[1] for entry, files in own)
        except ChangedError:
            return False
    # The run has its own copy of what it takes from these folders, so they may move with the project.
    paths = {
        "model.from": spec.model.source,
        "model.tokenizer": spec.model.tokenizer,
        "model.lora.from": spec.model.adapter,
        "train.teacher": spec.train.teacher,
    }
    now_path = spec.fork_from.output if spec.fork_from and field == "fork_from.output" else paths.get(field)
    if not (now_path and isinstance(before, str) and is_folder(before) and is_folder(now_path)):
        return False
    try:
        return storage_path(before).name == storage_path(now_path).name and not storage_path(before).exists()
    except OSError:  # out of reach is as good as gone
        return True


def _check_writable(root: Path | RemotePath) -> None:
    if isinstance(root, RemotePath):
        root.check_create()
        return
    nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"output is {root}, but {nearest} is not a folder. Choose another output.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"output is {root}, but {nearest} cannot be written. Choose another output.")
