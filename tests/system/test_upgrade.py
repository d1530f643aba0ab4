"""A job, its run and the database of a release, taken over by this code while the job trains."""

import re

import pytest

from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.reference import assert_same_run, column
from tests.support.released import install_release
from tests.support.specs import wait_for
from tests.support.system import ENDLESS, Run, Service

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("loses_its_controller", [False, pytest.param(True, marks=pytest.mark.long)])
def test_job_of_the_release_goes_on_without_losing_a_step(tmp_path, warm_parent, loses_its_controller):
    installed = install_release(tmp_path / "site")
    environment = {"PYTHONPATH": str(installed.parent), "EVERSTEP_HOME": str(tmp_path / "home")}
    with Service(tmp_path, "--devices-per-node", 2, environment=environment) as old:
        run = old.submit(tmp_path, train=ENDLESS, checkpoint={"every_steps": 5})
        run.wait_for_event("checkpoint")
        old_actors = [
            process for process in old.processes() if re.match("ray::(Agent|Controller)", process.cmdline()[0])
        ]
        old.process.kill()
        old.wait()
        if loses_its_controller:
            next(process for process in old.processes() if "Controller" in process.cmdline()[0]).kill()
        installed.rename(tmp_path / "uninstalled")
        with Service(tmp_path, "--devices-per-node", 2, environment=environment, mark=old.mark) as new:
            run = Run(run.output.root, new.client, run.id)
            wait_for(lambda: run.events("started")[1:], "a start with the new code")
            run.advance()
            assert len(run.events("fault")) == loses_its_controller
            assert len(old_actors) > 1
            wait_for(lambda: not any(process.is_running() for process in old_actors), "the old actors to end")
            run.suspend()
            assert list(new.client.feed(run.id, "steps").read()) == run.lines()
    assert column(run.lines(), "step") == list(range(1, list_checkpoints(run.output)[-1].step + 1))
    assert_same_run(run.steps(), run.replay(warm_parent))  # each release rounds in its own way
