"""`everstep.api.run`: trains one job from a script or a notebook, with no service."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from everstep.api.answers import Job
from everstep.service.spec.loading import document_of, load_spec, parse_spec
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import EverstepError, InputError

# Ray, signal handlers and environment variables belong to a process, so the caller's gets none of them.
_COMMAND = (
    *(sys.executable, "-u", "-P", "-c"),
    "from everstep.workers.processes.linux import die_with_parent; die_with_parent(); "
    "from everstep.api.cli.main import main; main()",
)
_BAD_INPUT_STATUS = 2


def run(
    spec: Mapping[str, Any] | str | os.PathLike[str],
    settings: Sequence[str] = (),
    *,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    ray_address: str | None = None,
    restart: bool = False,
    on_progress: Callable[[str], object] | None = print,
) -> Job:
    """Does what `everstep run` does, and returns the job once it has succeeded or is suspended.

    `spec` is a file, or a mapping whose relative paths start at the current folder. `settings` are as for `--set`.
    `on_progress` gets each line that the command would print. A bad spec raises InputError, and a job that fails
    raises EverstepError. After a KeyboardInterrupt, the job saves its step before that is raised again.
    """
    given = {"--nodes": nodes, "--devices-per-node": devices_per_node, "--ray-address": ray_address}
    options = [f"{option}={value}" for option, value in given.items() if value is not None] + ["--restart"] * restart
    plain = _parsed(spec, settings).plain()
    with tempfile.TemporaryDirectory(prefix="everstep-spec-") as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(plain))
        status, answer, last_line = _call(["run", str(file), "--json", *options], on_progress or (lambda _: None))
    if answer is None or "error" in answer:
        problem = answer["error"] if answer else f"the run ended with exit status {status}: {last_line}"
        raise InputError(problem) if status == _BAD_INPUT_STATUS else EverstepError(problem)
    job: Job = answer
    if job["state"] not in ("succeeded", "suspended"):
        raise EverstepError(
            f"the job {'has failed' if job['state'] == 'failed' else 'was cancelled'}. {job['reason'] or ''}".strip()
        )
    return job


def _parsed(spec: Mapping[str, Any] | str | os.PathLike[str], settings: Sequence[str]) -> JobSpec:
    if not isinstance(spec, Mapping):
        return load_spec(Path(spec), settings)
    return parse_spec(document_of(json.dumps(spec, default=_plain).encode(), "the spec", settings), Path.cwd())


def _plain(value: object) -> object:
    """Such as a Path, or a number from NumPy."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"the spec holds a {type(value).__name__}. Use only text, numbers, paths, lists and mappings.")


def _call(arguments: Sequence[str], show: Callable[[str], object]) -> tuple[int, Any, str]:
    """Returns the command's exit status, its JSON document if it gave one, and its last line."""
    interruption, line = None, ""
    with tempfile.TemporaryFile() as answer:
        # In a session of its own, it gets a Ctrl-C only from here, and so only once.
        with subprocess.Popen(
            [*_COMMAND, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=answer,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as command:
            assert command.stderr
            while command.returncode is None:
                try:
                    for line in command.stderr:
                        show(line.rstrip("\n"))
                    command.wait()
                except BaseException as error:  # also one from `show`, which must not leave the job training unseen
                    command.send_signal(signal.SIGINT)
                    interruption = interruption or error
                    show = show if isinstance(error, KeyboardInterrupt) else lambda _: None
        if interruption:
            raise interruption
        answer.seek(0)
        return command.returncode, json.loads(answer.read() or b"null"), line.strip()
