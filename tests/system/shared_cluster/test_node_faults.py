"""Real faults in nodes, agents, controllers and storage."""

import contextlib
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from everstep.service.health.limits import SILENCE_SECONDS
from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.cluster import LAYOUTS, on_every_layout
from tests.support.reference import column
from tests.support.specs import wait_for
from tests.support.system import EVERSTEP, signal_all

pytestmark = pytest.mark.slow

OFTEN = {"checkpoint": {"every_steps": 5}}


def nodes_of(run):
    return list(dict.fromkeys(column(run.workers(), "node_id")))


def after_a_node(layout):
    """A job on one node has no peer."""
    return "storage" if layout is LAYOUTS["TP"] else "peer"


def test_elastic_job_shrinks_on_a_lost_node_from_its_peer_and_grows_when_one_joins(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": {"min": 2, "max": 8}}, parallel={"tp": 2})
    run.advance(5)
    lost = run.workers()[0]
    cluster.kill_node(lost)
    fault, recovered = run.recovery(1)
    assert (fault["cause"], fault["node_id"]) == ("node_lost", lost["node_id"])
    assert (recovered["source"], recovered["devices"]) == ("peer", 6)
    cluster.add_node()
    assert run.wait_for_event("resized", 2)["devices"] == 8
    run.advance()
    run.assert_unbroken(warm_parent, faults=1)


@on_every_layout()
def test_node_killed_while_copies_and_storage_lag_and_then_one_with_its_peer(cluster, tmp_path, warm_parent, layout):
    run = cluster.submit(tmp_path, **OFTEN, **layout)
    run.wait_for_event("checkpoint")
    (cluster.mischief / "lag").touch()
    run.advance(12)
    os.kill(run.workers()[0]["pid"], signal.SIGKILL)
    _, recovered = run.recovery(1)
    assert (recovered["source"], recovered["steps_lost"] <= 1) == ("memory", True)
    lost = run.workers()[-1]
    cluster.kill_node(lost)
    fault = run.wait_for_event("fault", 2)
    assert (fault["cause"], fault["node_id"]) == ("node_lost", lost["node_id"])
    (cluster.mischief / "lag").unlink()
    cluster.add_node()
    _, recovered = run.recovery(2)
    assert recovered["steps_lost"] >= 10
    assert recovered["source"] in (after_a_node(layout), "storage"), "whichever had got further"

    neighbours = [run.workers()[rank] for rank in (0, 2) if rank < len(run.workers())]
    for worker in neighbours:
        signal_all(cluster.node_processes(worker), signal.SIGSTOP)
    for worker in neighbours:
        cluster.kill_node(worker)
        cluster.add_node()
    fault, recovered = run.recovery(3)
    assert fault["cause"] == "node_lost"
    assert set(fault["evidence"]["lost_nodes"]) == set(column(neighbours, "node_id"))
    assert recovered["source"] == "storage"
    assert recovered["step"] in column(run.events("checkpoint"), "step")
    run.assert_unbroken(warm_parent, faults=3)


@on_every_layout()
def test_frozen_node_is_replaced_and_harms_nothing_when_it_wakes(cluster, tmp_path, warm_parent, request, layout):
    run = cluster.submit(tmp_path, **OFTEN, **layout)
    run.wait_for_event("checkpoint")
    frozen = run.workers()[0]
    processes, trainer = cluster.node_processes(frozen), psutil.Process(frozen["pid"])
    signal_all(processes, signal.SIGSTOP)
    request.addfinalizer(lambda: cluster.retire(frozen["node_id"], processes))
    cluster.add_node()
    fault, recovered = run.recovery(1)
    assert (fault["cause"], fault["node_id"]) == ("node_lost", frozen["node_id"])
    assert frozen["node_id"] not in nodes_of(run)
    assert recovered["seconds"] >= SILENCE_SECONDS, "the time until the loss was noticed counts"
    assert run.events("waiting"), "below its minimum, the job saves its state and says why it waits"
    signal_all(processes, signal.SIGCONT)
    wait_for(lambda: not trainer.is_running(), "the woken trainer to end")
    run.advance()
    run.assert_unbroken(warm_parent, faults=1)


@on_every_layout("TP")
def test_agent_warm_parent_and_controller_may_each_be_killed(cluster, tmp_path, warm_parent, layout):
    run = cluster.submit(tmp_path, checkpoint={"every_steps": 100_000}, **layout)
    run.advance(5)
    psutil.Process(run.workers()[0]["pid"]).parent().kill()
    assert run.recovery(1)[1]["source"] == "memory"

    worker = run.workers()[0]
    cluster.agent_of(worker).kill()
    fault, recovered = run.recovery(2)
    assert (fault["cause"], fault["node_id"]) == ("node_lost", worker["node_id"])
    assert recovered["source"] == after_a_node(layout)

    (controller,) = cluster.actors("Controller")
    controller.kill()
    fault, recovered = run.recovery(3)
    assert (fault["cause"], fault["rank"], recovered["source"]) == ("crash", None, "memory")
    run.assert_unbroken(warm_parent, faults=3)
    assert list(run.client.feed(run.id, "steps").read()) == run.steps()


@on_every_layout()
def test_controller_frozen_just_before_a_commit_or_a_prune_harms_nothing_when_it_wakes(
    cluster, tmp_path, warm_parent, layout
):
    run = cluster.submit(tmp_path, checkpoint={"every_steps": 5, "keep": 1}, **layout)
    run.wait_for_event("checkpoint")
    for count, act in enumerate(("commit", "prune"), 1):
        (controller,) = cluster.actors("Controller")
        (cluster.mischief / act).touch()
        wait_for(lambda: controller.status() == psutil.STATUS_STOPPED, "the controller to freeze")  # noqa: B023
        fault, recovered = run.recovery(count)
        assert (fault["cause"], fault["rank"], recovered["source"]) == ("crash", None, "memory")
        run.wait_for_event("checkpoint", len(run.events("checkpoint")) + 1)
        signal_all([controller], signal.SIGCONT)
        wait_for(lambda: not controller.is_running(), "the woken controller to end")  # noqa: B023
    run.advance()
    run.assert_unbroken(warm_parent, faults=2)


@pytest.mark.long
def test_spare_stands_in_for_a_lost_node_while_the_service_is_down(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": {"min": 2, "max": 4}, "spares": 1})
    run.advance(5)
    (spare,) = wait_for(lambda: run.job()["spares"], "the spare to be warm")
    lost, survivor = run.workers()[0], nodes_of(run)[1]
    assert set(cluster.reserved_cpus()) == {spare, lost["node_id"], survivor}
    cluster.service.process.send_signal(signal.SIGSTOP)
    try:
        cluster.kill_node(lost)
        _, recovered = run.recovery(1)
    finally:
        cluster.service.process.send_signal(signal.SIGCONT)
    assert (recovered["source"], recovered["devices"]) == ("peer", 4)
    assert set(wait_for(lambda: set(run.job()["spares"]) - {spare}, "another spare")).isdisjoint(nodes_of(run))
    assert (set(nodes_of(run)), run.job()["generation"]) == ({spare, survivor}, 2)
    run.assert_unbroken(warm_parent, faults=1)


def test_drain_and_rays_notice_lose_no_step(cluster, tmp_path, warm_parent):
    client, run = cluster.service.client, cluster.submit(tmp_path, resources={"devices": {"min": 1, "max": 2}})
    first = run.workers()[0]["node_id"]
    cordoned, *open_nodes = [node["id"] for node in client.nodes() if node["id"] != first]
    client.act_on_node(cordoned, "cordon")
    client.act_on_node(first, "drain")
    wait_for(lambda: run.workers()[0]["node_id"] in open_nodes, "the job to leave the drained node")
    run.advance()

    doomed = run.workers()[0]
    processes = cluster.node_processes(doomed)
    cluster.preempt(doomed["node_id"])
    fault, recovered = run.recovery(1)
    assert (fault["cause"], fault["node_id"], recovered["steps_lost"]) == ("preempted", doomed["node_id"], 0)
    cluster.retire(doomed["node_id"], processes)
    assert set(nodes_of(run)) == set(open_nodes) - {doomed["node_id"]}
    assert column(run.lines(), "step") == column(run.steps(), "step")
    run.assert_unbroken(warm_parent, faults=1)


@pytest.mark.long
def test_sigterm_is_notice_and_a_job_with_nowhere_to_go_saves_first(cluster, tmp_path, warm_parent):
    client, run = cluster.service.client, cluster.submit(tmp_path, resources={"devices": {"min": 2, "max": 4}})
    workers = run.workers()
    others = [node["id"] for node in client.nodes() if node["id"] not in column(workers, "node_id")]
    for node_id in others:
        client.act_on_node(node_id, "cordon")
    os.kill(workers[0]["pid"], signal.SIGTERM)
    fault, recovered = run.recovery(1)
    assert (fault["cause"], fault["rank"], fault["node_id"]) == ("preempted", 0, workers[0]["node_id"])
    assert nodes_of(run) == [workers[-1]["node_id"]]

    cluster.agent_of(run.workers()[0]).terminate()
    fault, recovered = run.recovery(2)
    assert (fault["cause"], fault["node_id"]) == ("preempted", workers[-1]["node_id"])
    assert recovered["step"] in column(run.events("checkpoint"), "step")
    client.act_on_node(others[0], "uncordon")
    wait_for(lambda: nodes_of(run) == others[:1], "the job to leave both nodes")
    assert column(run.lines(), "step") == column(run.steps(), "step")
    run.assert_unbroken(warm_parent, faults=2)


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", folder]).returncode:
        pytest.skip("no file system can be mounted")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.long
def test_full_or_absent_disk_stops_no_step_and_costs_no_checkpoint(cluster, tmp_path, warm_parent):
    def events(kind):
        return [event for event in run.client.feed(run.id, "events").read() if event["kind"] == kind]

    def train_without_storage():
        failures = len(events("checkpoint_failed"))
        wait_for(lambda: len(events("checkpoint_failed")) >= failures + 3, "three checkpoints to fail")

    def save_again():
        step = run.job()["step"]
        wait_for(lambda: events("checkpoint")[-1]["step"] > step, "checkpoints to be written again")

    with small_disk(tmp_path / "disk") as disk:
        settings = {"resources": {"devices": 1}, "checkpoint": {"every_steps": 20, "keep": 1}}
        run = cluster.submit(tmp_path, output=str(disk / "out"), **settings)
        run.wait_for_event("checkpoint")
        with open(disk / "ballast", "wb", buffering=0) as ballast:
            while not events("checkpoint_failed"):  # a prune may free some
                with contextlib.suppress(OSError):
                    ballast.write(bytes(shutil.disk_usage(disk).free))
        train_without_storage()
        assert "No space left" in events("checkpoint_failed")[-1]["message"]
        assert list_checkpoints(run.output)
        subprocess.run([EVERSTEP, "checkpoint", "verify", run.output.root], check=True)
        (disk / "ballast").unlink()
        save_again()

        (disk / "out").rename(disk / "away")
        train_without_storage()
        (disk / "away").rename(disk / "out")
        save_again()
        run.assert_unbroken(warm_parent, faults=0)
