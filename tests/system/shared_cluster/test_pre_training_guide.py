"""The pre-training guide's own commands, on two nodes of which one is lost."""

import pytest

from tests.support.pre_training_guide import (
    MILESTONES,
    assert_all_is_done,
    is_over,
    jobs_in,
    start_commands,
    write_files,
)
from tests.support.specs import wait_for
from tests.support.system import TOKEN, Run

pytestmark = pytest.mark.slow


def test_three_phases_and_their_evaluations_outlast_a_lost_node(cluster, tmp_path):
    client = cluster.service.client
    for node in client.nodes()[2:]:
        client.act_on_node(node["id"], "cordon")
    write_files(tmp_path, most_devices=4)
    shell = start_commands(tmp_path, client.url, TOKEN)
    try:
        (job,) = wait_for(lambda: [job for job in jobs_in(tmp_path, client) if job["name"] == "base"], "the first job")
        base = Run(job["output"], client, job["id"])
        workers = base.workers()
        assert len({worker["node_id"] for worker in workers}) == 2
        cluster.kill_node(workers[0])
        wait_for(lambda: is_over(tmp_path, client, shell), "all phases and evaluations", seconds=600)
        assert_all_is_done(tmp_path, client, shell)
    finally:
        shell.kill()
    fault = base.events("fault")[0]
    assert (fault["cause"], fault["node_id"]) == ("node_lost", workers[0]["node_id"])
    assert fault["step"] < MILESTONES["base"][-1]
