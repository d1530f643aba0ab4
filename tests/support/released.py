"""The code of the last release, for tests of what it stored."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.specs import ROOT

RELEASE = "bf00aff"
_TRAINING = """
import json, pathlib, sys
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.layout import Layout
from everstep.workers.storage.json_lines import append_lines
from tests.support.local_training import LocalJob, ending_at, start_warm_parent
from tests.support.specs import start_run

parent = start_warm_parent()
for folder in map(pathlib.Path, sys.argv[2:]):
    config = start_run(load_spec(folder / "job.yaml"))
    with LocalJob(ending_at(config, int(sys.argv[1])), parent) as job:
        append_lines(job.output.steps, job.launch(Layout(dp=2, zero=3)).finish())
        job.save()
        job.config = config
        (folder / "released.json").write_text(json.dumps(job.launch(Layout(), job.source().state).finish()))
parent.close()
"""


def install_release(site):
    """Gives its `everstep` folder. Its tests' support is beside that."""
    for folder, paths in ((site / "everstep", ["api", "service", "workers"]), (site, ["tests/support"])):
        archive = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("this copy lacks the repository's history")
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return site / "everstep"


def stop_with_release(site, folders, step):
    """Trains each folder's job.yaml to a checkpoint at that step. Gives the steps that the release makes to the end."""
    install_release(site)
    command = [sys.executable, "-c", _TRAINING, str(step), *map(str, folders)]
    subprocess.run(command, cwd=site, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    return [json.loads((folder / "released.json").read_text()) for folder in folders]
