"""Checks and records the spec of a job that brings its own code."""

import os
import uuid

from everstep.service.domain.job_state import ScriptHistory
from everstep.service.recovery.policy import why_not_restarted
from everstep.service.runs.records import read_history, write_history, write_run
from everstep.service.spec.fields import shown
from everstep.service.spec.loading import _commands
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.own_code.commands import PYTHON, command_of_rank
from everstep.workers.records.run_record import CodeRecord, read_any_record
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path


def check_code(spec: JobSpec) -> CodeRecord | None:
    """Gives the run that it would resume."""
    workdir = storage_path(str(spec.workdir))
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
        raise InputError(
            f"output {output.root} holds another run: its {changed} is {shown(record.spec.get(changed))}, and this "
            f"spec's is {shown(getattr(spec, changed))}. Set it back to resume that run, or choose another output."
        )
    assert isinstance(record, CodeRecord)
    return record
