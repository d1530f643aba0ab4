"""A service on PostgreSQL and S3, with a Ray cluster that was started apart from it."""

import contextlib
import signal
import tempfile
from pathlib import Path

import pytest

from everstep.service.cluster.embedded import EmbeddedRay
from everstep.service.planner.hardware import cpu_node
from tests.support.postgres import PASSWORD
from tests.support.reference import assert_same_run, column, plain_loop
from tests.support.specs import ROOT, wait_for
from tests.support.system import ENDLESS, Service, signal_all

pytestmark = pytest.mark.slow
NODE = cpu_node("", "127.0.0.1", 1, 4 << 30)
PACED = ROOT / "tests/support/paced"


def restarted(ray):
    """Its head and its node are killed, and others come up at the same address."""
    processes = [process for keeper in ray.keepers for process in keeper.children(recursive=True)]
    signal_all(processes, signal.SIGKILL)
    ray.stop()
    port, token = int(ray.address.rpartition(":")[2]), ray.environment["RAY_AUTH_TOKEN"]
    again = EmbeddedRay(Path(tempfile.mkdtemp(prefix="everstep-", dir="/tmp")), port, token, tied=True)
    again._start_head()
    again.add_node(NODE)
    return again


def test_job_outlives_a_restart_of_the_service_and_one_of_rays_head(tmp_path, postgres, s3):
    with contextlib.ExitStack() as stack:
        stack.callback((ray := EmbeddedRay.start([NODE], tied=True)).stop)
        ray.wait_for_head()
        environment = ray.environment | {"PGPASSWORD": PASSWORD, "EVERSTEP_HOME": str(tmp_path / "home")}
        options = {"database": postgres.new_database(), "environment": environment}
        first = stack.enter_context(Service(tmp_path, "--ray-address", ray.address, **options))
        small = {"model": {"overrides": {"num_hidden_layers": 1}}, "env": {"PYTHONPATH": str(PACED)}}
        train = ENDLESS | {"global_batch_size": 2, "eps": 1e-4}
        run = first.submit(tmp_path, output=s3.new_folder(), train=train, checkpoint={"every_steps": 5}, **small)

        def advance():
            goal = run.job()["step"] + 3
            return wait_for(lambda: (job := run.job())["step"] >= goal and job, "further steps")

        advance()
        signal_all(first.own_processes(), signal.SIGKILL)
        run.client = stack.enter_context(Service(tmp_path, "--ray-address", ray.address, **options)).client
        assert advance()["generation"] == 1

        run.wait_for_event("checkpoint")
        stack.callback(restarted(ray).stop)
        assert run.wait_for_event("recovered")["source"] == "storage"
        run.client.update(run.id, {"train.steps": (last := advance()["step"] + 30)})
        run.wait_for_state("succeeded")
        steps = list(run.client.steps(run.id))
    assert column(steps, "step") == list(range(1, last + 1))
    assert_same_run(steps, plain_loop(run.config)[0])
