"""The sbatch example, with scripts in the place of Slurm's commands and Everstep."""

import os
import subprocess
import sys

import pytest

from everstep.api.cli.time_limit import REQUEUE_STATUS, parse_seconds
from tests.support.specs import ROOT

LEFT = "1-03:59:58"


@pytest.mark.parametrize(
    ("ending", "status", "requeues"),
    [
        ("exit 0", 0, False),
        ("exit 1", 1, False),
        (f"exit {REQUEUE_STATUS}", REQUEUE_STATUS, True),
        ("kill -TERM $PPID; exit 143", 143, False),
    ],
)
def test_only_a_job_that_ran_out_of_time_is_requeued(tmp_path, ending, status, requeues):
    scripts = {"squeue": f"echo {LEFT}", "scontrol": 'echo scontrol "$@"', "everstep": f'echo everstep "$@"; {ending}'}
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    command = ["/bin/bash", ROOT / "examples/slurm.sbatch", "job.yaml"]
    done = subprocess.run(command, env={"PATH": tmp_path, "SLURM_JOB_ID": "7"}, capture_output=True, text=True)
    calls = [f"everstep run job.yaml --time-limit {LEFT}", *["scontrol requeue 7"] * requeues]
    assert (done.returncode, done.stdout.splitlines()) == (status, calls)
    assert parse_seconds(LEFT) == 28 * 3600 - 2


# Each node that has started is a file.
RAY = """
import os, pathlib
is_initialized, init = lambda: True, None
nodes = lambda: [{"Alive": True} for _ in pathlib.Path(os.environ["HOME"]).glob("node-*")]
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_several_machines_join_one_head_before_the_job_starts_and_end_with_it(tmp_path):
    from ray.scripts.scripts import start

    scripts = {
        "squeue": f"echo {LEFT}",
        "everstep": 'echo "$@" "$(cat "$HOME"/node-* | wc -l)"',
        "srun": 'while [ "$1" != ray ]; do shift; done; "$@" & a=$!; "$@" & trap "kill $a $!" TERM; wait',
        "ray": 'echo "$RAY_AUTH_TOKEN $*" > "$HOME/new-$$"; mv "$HOME/new-$$" "$HOME/node-$$"; exec sleep 60',
        "python": f'exec {sys.executable} "$@"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ray.py").write_text(RAY)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "first", "SLURM_CPUS_ON_NODE": "4"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.defpath}", "HOME": tmp_path}
    command = ["/bin/bash", ROOT / "examples/slurm.sbatch", "job.yaml"]
    # A node that outlived the script would hold the pipe open.
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (0, f"run job.yaml --ray-address first:6379 --time-limit {LEFT} 3\n")
    nodes = [path.read_text().split() for path in tmp_path.glob("node-*")]
    assert {len(token) for token, *_ in nodes} == {64}
    options = [start.make_context("start", arguments).params for _, _, *arguments in nodes]
    assert sorted((one["head"], one["address"]) for one in options) == [(False, "first:6379")] * 2 + [(True, None)]
    assert "type: local" in (tmp_path / "ray_bootstrap_config.yaml").read_text()
