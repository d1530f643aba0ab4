"""`everstep run` with --restart, what it shows of a script, and running it from Python."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import everstep.api
from everstep.api import running
from everstep.api.cli.display import watch
from everstep.api.client import Client
from everstep.service.domain.events import Entry, EntryKind, service_event
from everstep.service.runs.validation import validate
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import EverstepError, InputError
from tests.support.commands import without_modules
from tests.support.specs import start_run, tiny_document, tiny_spec, write_spec
from tests.support.steering import pretend_step


def restart(spec, *options, **environment):
    """It gets as far as starting its service, whose import is barred."""
    return without_modules(["ray", "fastapi"], "run", spec, "--restart", *options, **environment)


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_restart_moves_the_whole_run_aside_but_not_for_a_bad_spec_or_a_requeue(tmp_path):
    spec = write_spec(tmp_path)
    start_run(load_spec(spec))
    pretend_step(load_spec(spec), 3)
    (tmp_path / "out/.lock").touch()
    (tmp_path / "out.1").mkdir()
    before = files_in(tmp_path / "out")
    assert restart(spec, "--set", "data=absent.txt").returncode == 2
    assert "holds another run" in restart(spec, "--set", "train.seed=1", SLURM_RESTART_COUNT="1").stderr
    assert "which the job needs" in restart(spec, "--set", "data=out/run.json").stderr
    assert "among the data" in restart(spec, "--set", "data=.").stderr
    assert files_in(tmp_path / "out") == before
    assert f"now in {tmp_path}/out.2" in restart(spec, "--set", "train.seed=1").stderr
    before[Path("spec.yaml")] = before[Path("spec.yaml")].replace(b"/out\n", b"/out.2\n")
    assert (files_in(tmp_path / "out.2"), files_in(tmp_path / "out")) == (before, {})
    assert validate(load_spec(spec, ["output=out.2"]), ()).resumes


def test_watching_shows_what_a_script_prints_among_its_events(served, jobs, move, tmp_path, capsys):
    job, (fault, repeated) = jobs.submit(tiny_spec(tmp_path)).id, service_event("notice", 0, "Take note.")
    now = fault.record["time"]
    lines = [(now - 1, 0, "[bold]loss\x1b[2J 1"), (now + 1, 1, "loss 2")]
    printed = [Entry(0, EntryKind.LOG, {"time": time, "rank": rank, "text": text}) for time, rank, text in lines]
    move(job, "succeeded", [printed[0], fault, repeated, printed[1]])
    watch(Client(), job, to_stderr=False, shows_output=True)
    first, event, last = capsys.readouterr().out.splitlines()
    assert (first, event.endswith(" Take note."), last) == ("[bold]loss\\x1b[2J 1", True, "[rank 1] loss 2")


def test_run_from_python_raises_the_commands_own_refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec, told = tiny_document(tmp_path, train={"lr": np.float32(0.5)}, data={"train": Path("absent.txt")}), []
    with pytest.raises(InputError, match=f"{tmp_path}/absent.txt"):
        everstep.api.run(spec, on_progress=told.append)
    assert told[0].startswith("error: ")
    with pytest.raises(InputError, match=r"Did you mean train\.steps"):
        everstep.api.run(spec, ["train.stesp=1"])


SAVES_AT_CTRL_C = """
import pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("training", file=sys.stderr, flush=True)
signal.sigwait([signal.SIGINT])
print("saved", file=sys.stderr)
"""


def test_run_from_python_lets_an_interrupted_job_save_and_raises_for_a_failed_one(tmp_path, monkeypatch):
    told = []

    def interrupt(line):
        told.append(line)
        if line == "training":
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(running, "_COMMAND", [sys.executable, "-c", SAVES_AT_CTRL_C])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stack.callback(signal.signal, signal.SIGINT, before)
        everstep.api.run(tiny_document(tmp_path), on_progress=interrupt)
    assert told == ["training", "saved"]
    fails = """print('{"state": "failed", "reason": "No memory."}'); exit(1)"""
    monkeypatch.setattr(running, "_COMMAND", [sys.executable, "-c", fails])
    with pytest.raises(EverstepError, match=r"has failed\. No memory"):
        everstep.api.run(tiny_document(tmp_path))
