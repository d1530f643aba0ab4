"""Stores in a run's output what the run is. For a job with its own code, it also checks and records each start."""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Sequence
from typing import Any

from everstep.service.domain.job_state import ScriptHistory
from everstep.service.domain.privacy import commands_of
from everstep.service.recovery.policy import why_not_restarted
from everstep.service.spec.documents import dump_document
from everstep.service.spec.fields import shown
from everstep.service.spec.schema import EvaluatedSpec, JobSpec
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import CodeConfig, Evaluated
from everstep.workers.contract.errors import InputError
from everstep.workers.own_code.commands import PYTHON, command_of_rank
from everstep.workers.records.run_record import CodeRecord, RunRecord, read_any_record, require_record, write_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints
from everstep.workers.storage.json_lines import read_last_line, read_lines
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

_HEADING = "# The whole spec of this run, as it now stands. Everstep rewrites this file.\n"
Edit = tuple[str, Any, Any]  # a field, the run's value, and the spec's


def write_run(output: Output, record: RunRecord | CodeRecord) -> None:
    write_record(output, record)
    write_spec(output, record.spec)


def write_spec(output: Output, spec: dict[str, Any]) -> None:
    output.spec.overwrite((_HEADING + dump_document(spec, allow_unicode=True)).encode())


def another_run(output: Output, edits: Sequence[Edit], other_way: str = "") -> str:
    """Words the refusal of a spec that differs from the run in its output."""
    told = "; ".join(f"its {field} is {shown(old)}, and this spec's is {shown(new)}" for field, old, new in edits)
    return (
        f"output {output.root} holds another run: {told}. To resume that run, set {'them' if edits[1:] else 'it'} "
        f"back.{other_way} {to_start_over(output)}"
    )


def to_start_over(output: Output) -> str:
    restart = "" if output.root.is_remote else " use `everstep run --restart`, which sets that run aside, or"
    return f"To start over,{restart} choose another output."


def pin_earlier_milestones(output: Output, spec: JobSpec) -> None:
    """Before the run takes that spec, whose `checkpoint.keep_every_steps` might have them pruned."""
    before, now = require_record(output).spec["checkpoint"].get("keep_every_steps"), spec.checkpoint.keep_every_steps
    for checkpoint in list_checkpoints(output) if before and before != now else ():
        if checkpoint.step % before == 0 and not (now and checkpoint.step % now == 0):
            pins.pin(output, checkpoint)


FORMAT_VERSION = 1


def read_history(output: Output) -> ScriptHistory:
    path = _place(output)
    try:
        plain = json.loads(path.read_bytes())
        check_version(path, plain.pop("version"), FORMAT_VERSION)
        return from_plain(ScriptHistory, plain)
    except (FileNotFoundError, NotADirectoryError):
        return _from_logs(output)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"output holds {path}, which is not the record of a command's starts ({error!r}). Restore or remove it."
        ) from None


def write_history(output: Output, history: ScriptHistory) -> None:
    output.generations.make_folder()
    _place(output).overwrite(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(history)}).encode())


def _from_logs(output: Output) -> ScriptHistory:
    """For a run that has no such record: one that never started, or that an earlier release started."""
    sizes = [event["devices"] for event in read_lines(output.events) if "devices" in event]
    return ScriptHistory(sizes[-1] if sizes else 0, uses_loop=_has_traces_of_loop(output))


def _has_traces_of_loop(output: Output) -> bool:
    """By their content, since a script may write a `checkpoints` or a `steps.jsonl` of its own there."""
    with contextlib.suppress(ValueError, OSError):
        if isinstance(last := read_last_line(output.steps), dict) and {"step", "generation"} <= last.keys():
            return True
    return bool(list_checkpoints(output))


def _place(output: Output) -> StoragePath:
    return output.generations / "script.json"


def check_code(spec: JobSpec) -> CodeRecord | None:
    """Gives the run that it would resume."""
    workdir = storage_path(str(spec.workdir))
    try:
        if not workdir.exists() or workdir.status():
            raise InputError(f"workdir is {workdir}, which is not a folder. Correct the path.")
        for field, command in commands_of(spec.plain()).items():
            program, *arguments = command_of_rank(command, field)
            script = next(iter(arguments), "") if program == PYTHON else program * program.startswith("./")
            is_within = script and not script.startswith(("-", "/")) and ".." not in script
            if is_within and not (workdir / os.path.normpath(script)).exists():
                raise InputError(f"{field} runs {script}, which is not in workdir {workdir}. Correct either.")
        return _run_to_resume(spec)
    except OSError as error:
        raise InputError(f"{error.filename or workdir} cannot be used: {error.strerror}.") from None


def history_of(spec: JobSpec) -> ScriptHistory:
    """Returns the history of the run of a command that the spec would resume."""
    return read_history(Output(str(spec.output))) if spec.command and check_code(spec) else ScriptHistory()


def check_may_restart(spec: JobSpec, cause: str) -> None:
    """For a start that no user has asked for, such as a requeue by Slurm."""
    if (history := history_of(spec)).has_started and not history.may_restart(spec.resume_command):
        raise InputError(why_not_restarted(cause))


def record_code(spec: JobSpec) -> CodeConfig:
    """The caller holds the output's lock."""
    earlier, output = check_code(spec), Output(str(spec.output))
    run_id = earlier.config.run_id if earlier else uuid.uuid4().hex
    command, evaluated = tuple(spec.command or ()), find_evaluated(spec.evaluates) if spec.evaluates else None
    config = CodeConfig(run_id, str(spec.output), str(spec.workdir), command, spec.ray_train, evaluated)
    write_run(output, CodeRecord(spec.plain(), config))
    if not earlier:  # so that nothing is inferred from what the output held before
        write_history(output, ScriptHistory())
    return config


def find_evaluated(given: EvaluatedSpec) -> Evaluated:
    output = Output(given.output)
    run_id, found = require_record(output).config.run_id, find_checkpoint(output, given.step, "evaluates.step")
    if given.generation not in (None, found.generation):
        raise InputError(
            f"evaluates.generation is {given.generation}, but the run has abandoned that checkpoint, and generation "
            f"{found.generation} has saved step {given.step} again. Remove evaluates.generation."
        )
    return Evaluated(given.output, run_id, found)


def _run_to_resume(spec: JobSpec) -> CodeRecord | None:
    output = Output(str(spec.output))
    if (record := read_any_record(output)) is None:
        return None
    changed = next((name for name in ("command", "ray_train") if record.spec.get(name) != getattr(spec, name)), None)
    if not any(path.exists() for path in (output.steps, output.checkpoints, output.ray_train)):
        # Only the script has state, so another command is a new run. But one that has a separate command to resume
        # it would then begin with the command that starts afresh, on top of that state.
        has_started = bool(record.spec.get("command")) and read_history(output).has_started
        if not has_started or (changed and not isinstance(spec.resume_command, list)):
            return None
    if changed:
        raise InputError(another_run(output, [(changed, record.spec.get(changed), getattr(spec, changed))]))
    assert isinstance(record, CodeRecord)
    return record
