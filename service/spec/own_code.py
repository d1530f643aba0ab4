"""Checks and records the spec of a job that brings its own code."""

import os
import uuid

from everstep.service.recovery.restarts import ScriptHistory, why_not_restarted
from everstep.service.spec.records import write_run
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.script_history import read_history, write_history
from everstep.service.spec.showing import shown
from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.own_code.commands import PYTHON, command_of_rank
from everstep.workers.storage.output import CodeRecord, Output
from everstep.workers.storage.places import place_of

_ONLY_FOR_MODELS = (
    *("model", "data", "train", "parallel", "changes", "fork_from", "checkpoint.keep_every_steps"),
    *("health.verify_every_steps", "health.on_spike", "health.on_non_finite"),
)
_NOT_FOR_RAY_TRAIN = ("checkpoint.every_steps", "checkpoint.keep")


def check_kind(spec: JobSpec) -> None:
    """A job has a model and data, or code, and no field that only the other kind heeds."""
    if spec.resume_command and not spec.command:
        how = "Ray Train resumes from its own checkpoints" if spec.ray_train else "there is no command to start again"
        raise InputError(f"resume_command is set, but {how}. Remove it.")
    if not spec.brings_code:
        for field, value in (("model", spec.given_model), ("data", spec.given_data)):
            if value is None:
                raise InputError(f"{field} is missing. Add it, or give a command in place of model and data.")
        if spec.workdir:
            raise InputError("workdir is set, but there is no command or ray_train to run in it. Remove it.")
        return
    if spec.command and spec.ray_train:
        raise InputError("command and ray_train are both set, and each says what to run. Remove one.")
    given, kind = spec.model_dump(exclude_defaults=True), "command" if spec.command else "ray_train"
    for field in (*_ONLY_FOR_MODELS, *(_NOT_FOR_RAY_TRAIN if spec.ray_train else ())):
        section, _, name = field.partition(".")
        if section in given and (not name or name in given[section]):
            raise InputError(f"{field} has no effect on a job that runs its own {kind}. Remove one of the two.")
    for field, command in _commands(spec).items():
        command_of_rank(command, field)


def check_code(spec: JobSpec) -> CodeRecord | None:
    """Gives the run that it would resume."""
    workdir = place_of(str(spec.workdir))
    try:
        if not workdir.exists() or workdir.status():
            raise InputError(f"workdir is {workdir}, which is not a folder. Correct the path.")
        for field, command in _commands(spec).items():
            program, *arguments = command_of_rank(command, field)
            script = next(iter(arguments), "") if program == PYTHON else program * program.startswith("./")
            is_within = script and not script.startswith(("-", "/")) and ".." not in script
            if is_within and not (workdir / os.path.normpath(script)).exists():
                raise InputError(f"{field} runs {script}, which is not in workdir {workdir}. Correct either.")
        return _run_to_resume(spec)
    except OSError as error:
        raise InputError(f"{error.filename or workdir} cannot be used: {error.strerror}.") from None


def history_of(spec: JobSpec) -> ScriptHistory:
    """Of the run of a command that the spec would resume."""
    return read_history(Output(str(spec.output))) if spec.command and check_code(spec) else ScriptHistory()


def check_may_restart(spec: JobSpec, cause: str) -> None:
    """For a start that no user has asked for, such as a requeue by Slurm."""
    if (history := history_of(spec)).has_started and not history.may_restart(spec.resume_command):
        raise InputError(why_not_restarted(cause))


def record_code(spec: JobSpec) -> CodeConfig:
    """The caller holds the output's lock."""
    earlier, output = check_code(spec), Output(str(spec.output))
    run_id = earlier.config.run_id if earlier else uuid.uuid4().hex
    config = CodeConfig(run_id, str(spec.output), str(spec.workdir), tuple(spec.command or ()), spec.ray_train)
    write_run(output, CodeRecord(spec.plain(), config))
    if not earlier:  # so that nothing is inferred from what the output held before
        write_history(output, ScriptHistory())
    return config


def _commands(spec: JobSpec) -> dict[str, list[str]]:
    given = {"command": spec.command, "resume_command": spec.resume_command}
    return {field: command for field, command in given.items() if isinstance(command, list)}


def _run_to_resume(spec: JobSpec) -> CodeRecord | None:
    output = Output(str(spec.output))
    if (record := output.read_any_record()) is None:
        return None
    changed = next((name for name in ("command", "ray_train") if record.spec.get(name) != getattr(spec, name)), None)
    if not any(place.exists() for place in (output.steps, output.checkpoints, output.ray_train)):
        # Only the script has state, so another command is a new run. But one that has a separate command to resume
        # it would then begin with the command that starts afresh, on top of that state.
        has_started = bool(record.spec.get("command")) and read_history(output).has_started
        if not has_started or (changed and not isinstance(spec.resume_command, list)):
            return None
    if changed:
        raise InputError(
            f"output {output.root} holds another run: its {changed} is {shown(record.spec.get(changed))}, and this "
            f"spec's is {shown(getattr(spec, changed))}. Set it back to resume that run, or choose another output."
        )
    assert isinstance(record, CodeRecord)
    return record
