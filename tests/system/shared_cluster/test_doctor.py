"""`everstep doctor`, on four real Ray nodes."""

import collections
import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.specs import tiny_document, wait_for
from tests.support.system import EVERSTEP, Command, signal_all

pytestmark = pytest.mark.slow


def doctor(cluster, output):
    command = [EVERSTEP, "doctor", "--ray-address", cluster.ray.address, "--output", output, "--json"]
    environment = os.environ | cluster.ray.environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    print(done.stderr, done.stdout)
    report, checks = json.loads(done.stdout), collections.defaultdict(list)
    assert done.returncode == (0 if report["ok"] else 1)
    for check in report["checks"]:
        checks[check["check"]].append(check)
    return report["ok"], checks


def doctors_processes(cluster):
    """The examiners, their warm parents and the probes."""
    found = cluster.actors("Examiner")
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if "everstep.workers.trainer.probe" in process.cmdline() else []
    return found


def places(items):
    return {(item["node_id"], item["device"]) for item in items}


@pytest.mark.long
def test_a_sound_cluster_passes_and_a_job_on_it_is_not_disturbed(cluster, tmp_path):
    run = cluster.submit(tmp_path, resources={"devices": 1})
    held, reserved = places(run.workers()), cluster.reserved_cpus()
    (tmp_path / "shared").mkdir()
    ok, checks = doctor(cluster, tmp_path / "shared" / "not" / "yet")
    assert ok
    node_ids = {node["id"] for node in cluster.service.client.nodes()}
    for name in ("node", "versions", "shared_memory", "storage"):
        assert {check["node_id"] for check in checks[name]} == node_ids
    assert places(check for check in checks["device"] if check["status"] == "skipped") == held
    assert sum(check.get("flops_per_second", 0) > 0 for check in checks["device"]) == 7
    assert [check["bytes_per_second"] > 0 for check in checks["link"]] == [True] * 6
    assert [(check["status"], check["devices"], check["nodes"]) for check in checks["all_reduce"]] == [("ok", 7, 4)]

    def plan_is_calibrated():
        return "TFLOP/s" in " ".join(cluster.service.client.plan(tiny_document(tmp_path))["notes"])

    wait_for(plan_is_calibrated, "the planner to have the measurements")
    assert list((tmp_path / "shared").iterdir()) == []
    wait_for(lambda: not doctors_processes(cluster), "its processes to end", seconds=10)
    assert cluster.reserved_cpus() == reserved
    run.advance()
    assert not run.events("fault", "resized")


@pytest.mark.long
def test_a_folder_that_is_not_shared_and_a_node_that_freezes_are_named(cluster, tmp_path):
    """This path is the command's own folder to the command, and another to each node."""
    arguments = "doctor", "--ray-address", cluster.ray.address, "--output", "/proc/self/cwd", "--json"
    with Command(tmp_path, *arguments, environment=cluster.ray.environment) as command:
        wait_for(lambda: "Checking devices" in command.log.read_text(), "the checks of devices")
        frozen = cluster.actors("Examiner")[0]
        processes = [frozen, *frozen.children(recursive=True)]
        try:
            frozen.send_signal(signal.SIGSTOP)
            assert command.wait() == 1
        finally:
            signal_all(processes, signal.SIGKILL)
        (document,) = (line for line in command.log.read_text().splitlines() if line.startswith('{"ok"'))
    checks = json.loads(document)["checks"]
    failed = [check for check in checks if check["status"] == "failed"]
    (silent,) = (check for check in failed if check["check"] == "node")
    assert "fell silent" in silent["message"]
    unshared = {check["node_id"] for check in failed if "is not shared with node" in check["message"]}
    assert unshared == {node["id"] for node in cluster.service.client.nodes()}
    assert (checks[-1]["check"], checks[-1]["status"], checks[-1]["nodes"]) == ("all_reduce", "ok", 3)


@pytest.mark.long
def test_a_doctor_that_is_killed_leaves_no_process_and_no_reservation(cluster, tmp_path):
    arguments = "doctor", "--ray-address", cluster.ray.address
    with Command(tmp_path, *arguments, environment=cluster.ray.environment) as command:
        wait_for(lambda: "Checking collectives" in command.log.read_text(), "the checks of collectives")
        command.process.send_signal(signal.SIGSTOP)
        assert doctors_processes(cluster)
        assert sum(cluster.reserved_cpus().values()) == 8
        command.process.kill()
        wait_for(lambda: not doctors_processes(cluster), "its processes to end", seconds=30)
        wait_for(lambda: not cluster.reserved_cpus(), "its devices to be free", seconds=30)
