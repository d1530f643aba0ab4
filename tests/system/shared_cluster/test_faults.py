"""Real signals to real processes. Each fault must be named, and leave the run as it would have been."""

import os
import random
import signal
from pathlib import Path

import psutil
import pytest

from everstep.service.controller.fleet import SILENCE_SECONDS
from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.reference import assert_bit_for_bit, column
from tests.support.specs import wait_for
from tests.support.system import MISCHIEF, signal_all

pytestmark = pytest.mark.slow

LAYOUTS = {
    "DP": {"resources": {"devices": 3}},
    "TP": {"resources": {"devices": 2}, "parallel": {"tp": 2}},
    "PP": {"resources": {"devices": 3}, "parallel": {"pp": 3}},
    "all three": {"resources": {"devices": 8}, "parallel": {"tp": 2, "pp": 2}},
}


def recovery(run, count):
    fault, recovered = run.wait_for_event("fault", count), run.wait_for_event("recovered", count)
    run.advance()
    return fault, recovered


def assert_unbroken(run, warm_parent, faults):
    run.suspend()
    assert len(run.events("fault")) == faults
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_killed_stopped_corrupted_and_spinning_ranks_are_named(cluster, tmp_path, warm_parent, layout):
    run = cluster.submit(tmp_path, env={"PYTHONPATH": MISCHIEF}, health={"hang_timeout": 3}, **LAYOUTS[layout])
    run.advance()
    faults = [(0, signal.SIGKILL, "crash"), (-1, signal.SIGKILL, "crash"), (0, signal.SIGSTOP, "hang")]
    faults += [(-1, signal.SIGWINCH, "corruption"), (1, signal.SIGUSR2, "hang")]
    for count, (index, number, cause) in enumerate(faults, 1):
        culprit = run.workers()[index]
        os.kill(culprit["pid"], number)
        fault, recovered = recovery(run, count)
        assert (fault["cause"], fault["rank"], fault["node_id"]) == (cause, culprit["rank"], culprit["node_id"])
        assert recovered["source"] == "memory"
    assert "spin_for_ever" in fault["evidence"]["stacks"]["1"]
    assert not run.events("quarantined")
    assert_unbroken(run, warm_parent, faults=5)


def test_elastic_job_shrinks_on_a_lost_node_from_its_peer_and_grows_when_one_joins(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": {"min": 2, "max": 8}}, parallel={"tp": 2})
    run.advance(5)
    lost = run.workers()[0]
    cluster.kill_node(lost)
    fault, recovered = recovery(run, 1)
    assert (fault["cause"], fault["node_id"]) == ("node_lost", lost["node_id"])
    assert (recovered["source"], recovered["devices"]) == ("peer", 6)
    cluster.add_node()
    assert run.wait_for_event("resized", 2)["devices"] == 8
    run.advance()
    assert_unbroken(run, warm_parent, faults=1)


def test_node_lost_with_its_peer_is_recovered_from_the_last_checkpoint(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": {"min": 1, "max": 6}}, checkpoint={"every_steps": 7})
    run.wait_for_event("checkpoint")
    workers = run.workers()
    for worker in (workers[0], workers[2]):
        signal_all(cluster.node_processes(worker), signal.SIGSTOP)
    for worker in (workers[0], workers[2]):
        cluster.kill_node(worker)
    _, recovered = recovery(run, 1)
    assert recovered["source"] == "storage"
    assert recovered["step"] in column(run.events("checkpoint"), "step")
    run.suspend()
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


def test_frozen_node_is_replaced_and_harms_nothing_when_it_wakes(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": 4}, checkpoint={"every_steps": 5})
    run.advance(5)
    frozen = run.workers()[-1]
    processes, trainer = cluster.node_processes(frozen), psutil.Process(frozen["pid"])
    signal_all(processes, signal.SIGSTOP)
    fault, recovered = recovery(run, 1)
    assert (fault["cause"], fault["node_id"], recovered["devices"]) == ("node_lost", frozen["node_id"], 4)
    assert frozen["node_id"] not in column(run.workers(), "node_id")
    assert recovered["seconds"] >= SILENCE_SECONDS, "the time until the loss was noticed counts"
    assert run.events("waiting"), "below its minimum, the job saves its state and says why it waits"
    signal_all(processes, signal.SIGCONT)
    wait_for(lambda: not trainer.is_running(), "the woken trainer to end")
    run.advance()
    assert_unbroken(run, warm_parent, faults=1)
    cluster.retire(frozen["node_id"], processes)


def test_agent_warm_parent_and_controller_may_each_be_killed(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": 4})
    run.advance(5)
    psutil.Process(run.workers()[0]["pid"]).parent().kill()
    assert recovery(run, 1)[1]["source"] == "memory"

    worker = run.workers()[0]
    psutil.Process(worker["pid"]).parent().parent().kill()
    fault, recovered = recovery(run, 2)
    assert (fault["cause"], fault["node_id"], recovered["source"]) == ("node_lost", worker["node_id"], "peer")

    (controller,) = cluster.actors("Controller")
    controller.kill()
    fault, recovered = recovery(run, 3)
    assert (fault["rank"], recovered["source"]) == (None, "memory")

    (controller,) = cluster.actors("Controller")
    controller.suspend()
    assert recovery(run, 4)[1]["source"] == "memory"
    assert_unbroken(run, warm_parent, faults=4)
    assert list(run.client.feed(run.id, "steps").read()) == run.steps()


def test_second_fault_during_a_recovery(cluster, tmp_path, warm_parent):
    run = cluster.submit(tmp_path, resources={"devices": 2})
    run.advance()
    workers = run.workers()
    parent = psutil.Process(workers[0]["pid"]).parent()
    os.kill(workers[0]["pid"], signal.SIGKILL)
    newcomers = []
    while not newcomers:  # they are ready within a fraction of a second, so there is no pause between looks
        newcomers = [child for child in parent.children() if child.pid not in column(workers, "pid")]
    newcomers[0].kill()
    assert run.wait_for_event("fault", 2)["cause"] == "crash"
    run.advance()
    assert_unbroken(run, warm_parent, faults=2)


@pytest.mark.parametrize(
    ("mischief", "cause", "words"),
    [("raise", "user_error", ["rank 1", "a bug in the job", "in mischievous"]), ("nan", "non_finite", ["step 6"])],
)
def test_error_that_repeats_fails_the_job_in_two_tries_with_its_last_good_step_saved(
    cluster, tmp_path, mischief, cause, words
):
    run = cluster.submit(tmp_path, env={"PYTHONPATH": MISCHIEF, "MISCHIEF": f"{mischief}:6:1"}, **LAYOUTS["TP"])
    reason = run.wait_for_state("failed")["reason"]
    assert all(word in reason for word in words), reason
    assert column(run.events("fault"), "cause") == [cause, cause]
    assert run.steps()[-1]["step"] == list_checkpoints(run.output)[-1].step == 5


def test_out_of_memory_is_met_with_smaller_micro_batches_of_the_same_global_batch(cluster, tmp_path):
    environment = {"PYTHONPATH": MISCHIEF, "MISCHIEF": "oom:3:0"}
    run = cluster.submit(tmp_path, endless=False, env=environment, resources={"devices": 2})
    assert run.wait_for_state("succeeded")["layout"]["micro_batch_size"] == 1
    assert set(column(run.events("fault"), "cause")) == {"out_of_memory"}
    assert set(column(run.steps(), "tokens")) == {8 * 32}


def test_training_goes_on_while_checkpoints_cannot_be_written(cluster, tmp_path):
    run = cluster.submit(tmp_path, resources={"devices": 1}, checkpoint={"every_steps": 10, "keep": 1})
    run.wait_for_event("checkpoint")
    trainer = psutil.Process(run.workers()[0]["pid"])
    first_blocked = len(run.steps()) // 10 * 10 + 100
    for step in range(first_blocked, first_blocked + 30, 10):
        (run.output.checkpoints / f"step-{step:08d}").touch()  # a file, where the checkpoint needs a folder
    assert run.wait_for_event("checkpoint_failed", 3)["step"] == first_blocked + 20
    wait_for(lambda: run.events("checkpoint")[-1]["step"] > first_blocked, "checkpoints to be written again")
    assert trainer.is_running()


def test_flipped_bit_goes_unnoticed_with_verification_off(cluster, tmp_path):
    environment = {"PYTHONPATH": MISCHIEF, "MISCHIEF": "flip:3:0"}
    run = cluster.submit(tmp_path, False, env=environment, health={"verify_every_steps": 0}, resources={"devices": 1})
    assert run.wait_for_state("succeeded")["generation"] == 1


def test_device_that_keeps_crashing_is_quarantined_until_that_is_lifted(cluster, tmp_path, warm_parent):
    client, run = cluster.service.client, cluster.submit(tmp_path, resources={"devices": 2})
    run.advance()
    for count in range(1, 4):
        assert not run.events("quarantined")
        bad = run.workers()[1]
        os.kill(bad["pid"], signal.SIGSEGV)
        recovery(run, count)
    place = (bad["node_id"], bad["device"])
    assert [(event["node_id"], event["device"]) for event in run.events("quarantined")] == [place]
    assert place not in [(worker["node_id"], worker["device"]) for worker in run.workers()]
    assert [(node["id"], device) for node in client.nodes() for device in node["quarantined"]] == [place]
    assert cluster.service.cli("uncordon", bad["node_id"][:8]).returncode == 0
    assert not any(node["quarantined"] for node in client.nodes())
    assert_unbroken(run, warm_parent, faults=3)


def test_drain_and_preemption_notice_lose_no_step(cluster, tmp_path, warm_parent):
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
    fault, recovered = recovery(run, 1)
    assert (fault["cause"], fault["node_id"], recovered["steps_lost"]) == ("preempted", doomed["node_id"], 0)
    cluster.retire(doomed["node_id"], processes)
    assert set(column(run.workers(), "node_id")) == set(open_nodes) - {doomed["node_id"]}
    assert column(run.lines(), "step") == column(run.steps(), "step")
    for node_id in (first, cordoned):
        client.act_on_node(node_id, "uncordon")
    assert_unbroken(run, warm_parent, faults=1)


@pytest.mark.timeout(0)
def test_soak_of_random_faults_and_resizes_equals_a_calm_run_and_leaks_nothing(cluster, tmp_path, warm_parent):
    """SOAK_TURNS makes it longer."""
    chance, faults, devices = random.Random(0), 0, 2
    run = cluster.submit(tmp_path, env={"PYTHONPATH": MISCHIEF}, resources={"devices": devices})
    run.advance()
    for _ in range(int(os.environ.get("SOAK_TURNS", 12))):
        if number := chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP, None]):
            culprit, faults = chance.choice(run.workers()), faults + 1
            os.kill(culprit["pid"], number)
            assert recovery(run, faults)[0]["rank"] == culprit["rank"]
        else:
            devices = chance.choice([count for count in (1, 2, 3, 4) if count != devices])
            run.act("resize", devices=devices)
            wait_for(lambda: len(run.workers()) == devices, "the resize")  # noqa: B023
            run.advance()
    for agent in {psutil.Process(worker["pid"]).parent().parent() for worker in run.workers()}:
        held = [os.readlink(path) for path in list(Path(f"/proc/{agent.pid}/fd").iterdir()) if path.exists()]
        assert len(agent.children(recursive=True)) <= 3
        assert sum("everstep-progress" in name for name in held) <= 2 * 2  # a mapping has its own descriptor
        assert len(held) < 120
    assert_unbroken(run, warm_parent, faults)
