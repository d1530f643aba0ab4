"""`everstep run` evaluates its milestones, also with no device to spare."""

import json

import pytest

from tests.support.specs import write_spec
from tests.support.system import Command

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_run_waits_for_its_evaluations_and_a_resume_repeats_none(tmp_path):
    script = 'echo $EVERSTEP_STEP >> evaluated; echo "{\\"step\\": $EVERSTEP_STEP}" > $EVERSTEP_RESULTS/all.json'
    fields = {"milestone_job": {"command": ["sh", "-c", script], "devices": 0}, "checkpoint": {"keep_every_steps": 15}}
    for changes in ([], [{"at_step": 21, "set": {"train.steps": 22}}]):
        spec = write_spec(tmp_path, changes=changes, **fields)
        with Command(tmp_path, "run", spec, "--nodes", 1, "--devices-per-node", 1) as run:
            assert run.wait() == 0
    scores = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/milestones/*/scores.json"))]
    assert scores == [{"step": 15}, {"step": 20}, {"step": 22}]
    assert sorted((tmp_path / "evaluated").read_text().split()) == ["15", "20", "22"]
