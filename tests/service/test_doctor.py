"""How `everstep doctor` judges its measurements."""

import dataclasses
import threading
from pathlib import Path

import pytest

from everstep.service.cluster import ray_private
from everstep.service.cluster.nodes import keep_measurements, with_measurements
from everstep.service.doctor.findings import Check, Status
from everstep.service.doctor.folders import in_time
from everstep.service.doctor.link_checks import check_collectives, judge_all_reduce
from everstep.service.doctor.node_findings import (
    judge_answer,
    judge_devices,
    judge_gpu_reports,
    judge_shared_memory,
    judge_versions,
)
from everstep.service.doctor.storage_findings import judge_storage
from everstep.service.health.collectives import in_rounds
from everstep.service.health.links import links_to_test
from everstep.service.planner.hardware import cpu_node, gpu_node
from everstep.workers.agent.examiner import NodeFacts
from everstep.workers.agent.gpus import Gpu
from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal
from everstep.workers.contract.probes import AllReduceSpeed, DeviceSpeed, Failure, StorageMeasures, Versions
from everstep.workers.contract.snapshots import Address
from everstep.workers.storage.probe import COMMAND

VERSIONS = Versions("1.0", "3.12.1", "2.13.0", "5.27.1")
GPUS = tuple(Gpu(f"GPU-{index}", 80 << 30, True) for index in range(3))
SOUND = StorageMeasures(500e6, 10**12, None, None, sees_locks=True)


def statuses(findings):
    return [finding.status for finding in findings]


def failed(findings):
    return [finding for finding in findings if finding.status is Status.FAILED]


def test_a_node_fails_if_it_is_silent_or_has_fewer_gpus_than_ray_counts():
    facts = NodeFacts(VERSIONS, 1 << 30, 1 << 30, GPUS)
    answers = [(facts, 3), (facts, 4), (Failure("did not answer in 30 s"), 3)]
    whole, short, silent = (judge_answer("a", "10.0.0.1", *answer) for answer in answers)
    assert statuses([whole, short, silent]) == ["ok", "failed", "failed"]
    assert "NVML shows 3" in short.message
    assert "10.0.0.1 did not answer in 30 s" in silent.message


def test_the_node_with_the_odd_version_is_named_and_the_command_may_have_another_torch():
    versions = {
        "a": dataclasses.replace(VERSIONS, torch="2.12.0"),
        "b": VERSIONS,
        "c": dataclasses.replace(VERSIONS, everstep="0.9", transformers="5.17.0"),
    }
    a, b, c = judge_versions(versions, dataclasses.replace(VERSIONS, torch="2.13.0+cpu"))
    assert statuses([a, b, c]) == ["failed", "ok", "failed"]
    assert "PyTorch 2.12.0 in place of 2.13.0." in a.message
    assert "Everstep 0.9 in place of 1.0" in c.message
    assert "transformers 5.17.0 in place of 5.27.1" in c.message


@pytest.mark.parametrize(
    ("size_mb", "free_mb", "has_gpus", "status", "words"),
    [
        (64, 64, True, "failed", "--shm-size"),
        (64, 64, False, "warning", "--shm-size"),
        (8192, 10, True, "failed", "Remove"),
        (1024, 1000, True, "ok", "free"),
    ],
)
def test_small_or_full_shared_memory_fails_only_gpu_nodes(size_mb, free_mb, has_gpus, status, words):
    finding = judge_shared_memory("a", NodeFacts(VERSIONS, size_mb << 20, free_mb << 20, ()), has_gpus)
    assert finding.status == status
    assert words in finding.message


def test_a_gpu_is_slow_only_beside_its_own_model_and_a_core_never():
    speeds = {
        "GPU-0": DeviceSpeed("H100", 700e12),
        "GPU-1": DeviceSpeed("H100", 650e12),
        "GPU-2": DeviceSpeed("H100", 325e12),
        "GPU-3": DeviceSpeed("A100", 250e12),
        "GPU-4": Failure("gave a wrong answer"),
        "cpu:0": DeviceSpeed("CPU core", 80e9),
        "cpu:1": DeviceSpeed("CPU core", 8e9),
    }
    findings = list(judge_devices({("a", device): speed for device, speed in speeds.items()}))
    assert statuses(findings) == ["ok", "ok", "warning", "ok", "failed", "ok", "ok"]
    assert "50%" in findings[2].message


def test_only_a_hardware_report_of_nvml_fails_its_gpu():
    node = gpu_node("a", "10.0.0.1", GPUS, 1 << 40)
    reports = [GpuReport("", "GPU-1", 0, GpuSignal.XID, 13), GpuReport("", "GPU-2", 0, GpuSignal.REMAP_FAILED)]
    assert statuses(judge_gpu_reports(node, reports)) == ["ok", "warning", "failed"]
    assert statuses(judge_gpu_reports(node, Failure("did not answer"))) == ["failed"]


@pytest.mark.parametrize(
    ("measured", "unseen", "status", "words"),
    [
        (None, {}, "failed", "/runs is not shared with node b"),
        (Failure("failed: PermissionError"), {}, "failed", "PermissionError"),
        (dataclasses.replace(SOUND, hard_link_error="no"), {}, "failed", "Hard links fail: no"),
        (dataclasses.replace(SOUND, lock_error="no", sees_locks=False), {}, "failed", "(flock) fail: no"),
        (SOUND, {COMMAND: ["b"], "a": ["b"]}, "failed", "not seen elsewhere"),
        (SOUND, {COMMAND: [], "b": ["a"]}, "failed", "does not see the files of a"),
        (dataclasses.replace(SOUND, sees_locks=False), {}, "warning", "two jobs"),
        (dataclasses.replace(SOUND, free_bytes=10**9), {}, "warning", "1.0 GB free"),
        (dataclasses.replace(SOUND, write_bytes_per_second=2e6), {}, "warning", "2.0 MB/s"),
    ],
)
def test_a_storage_problem_is_laid_on_the_node_that_has_it(measured, unseen, status, words):
    a, b = judge_storage(Path("/runs"), {"a": SOUND, "b": measured}, unseen)
    assert (a.status, b.status, b.node_id) == ("ok", status, "b")
    assert words in b.message


def test_a_mount_that_blocks_is_given_up_on():
    server_is_back = threading.Event()
    with pytest.raises(TimeoutError, match="did not answer"):
        in_time(server_is_back.wait, timeout_seconds=0.01)
    server_is_back.set()


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 8, 101])
def test_a_few_rounds_cover_all_links_and_use_no_node_twice_at_once(count):
    links = links_to_test(range(count))
    rounds = in_rounds(links)
    assert sorted(pair for pairs in rounds for pair in pairs) == sorted(links)
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) <= 7


def test_a_failed_all_reduce_names_its_cause_and_no_victim():
    victim = Failure("did not finish", is_victim=True)
    finding = judge_all_reduce({("a", "cpu:0"): victim, ("b", "cpu:0"): victim, ("b", "cpu:1"): Failure("crashed")})
    assert (finding.status, finding.node_id, finding.device) == ("failed", "b", "cpu:1")
    assert "did not finish" not in finding.message
    assert judge_all_reduce({("a", "cpu:0"): victim, ("b", "cpu:0"): victim}).node_id is None


class Network:
    """Stands in for the examiners. `speed` takes the nodes of an all-reduce, and gives 0 if it fails."""

    def __init__(self, speed):
        self.lost, self._speed = {}, speed

    def call(self, method, arguments, timeout_seconds):
        if method != "all_reduce":
            return {node_id: Address(node_id, 1) for node_id in arguments}
        answers = {}
        for order in {order for order, _ in arguments.values()}:
            group = {node_id: assignments for node_id, (its, assignments) in arguments.items() if its == order}
            assert sorted(assignment.rank for assignments in group.values() for assignment in assignments) == list(
                range(order.ranks)
            )
            assert group[order.rendezvous.host][0].rank == 0
            speed = self._speed(set(group))
            result = AllReduceSpeed(speed, 1e-4, 1 << 20) if speed else Failure("did not finish", is_victim=True)
            answers |= {
                node_id: {assignment.device: result for assignment in assignments}
                for node_id, assignments in group.items()
            }
        return answers

    def check(self, node_ids):
        return check_collectives(self, [cpu_node(node_id, f"host-{node_id}", 2, 1 << 30) for node_id in node_ids])


@pytest.mark.parametrize("node_ids", ["abc", "abcd", "abcde"])
@pytest.mark.parametrize(("speed", "words"), [(0, "cannot reach"), (1e6, "is slow to reach")])
def test_a_node_that_is_cut_off_or_crawls_is_named_and_the_rest_are_still_tested(node_ids, speed, words):
    findings = Network(lambda group: speed if "b" in group else 1e9).check(node_ids)
    assert {(finding.check, finding.node_id) for finding in failed(findings)} == {("link", "b"), ("network", "b")}
    assert f"host-b {words}" in failed(findings)[-1].message
    assert (findings[-1].check, findings[-1].status) == (Check.ALL_REDUCE, Status.OK)
    assert findings[-1].figures["devices"] == 2 * (len(node_ids) - 1)


def test_two_nodes_that_are_cut_off_are_both_named_and_not_the_one_between_them():
    findings = Network(lambda group: 0 if group & {"b", "d"} else 1e9).check("abcdefg")
    assert [finding.node_id for finding in findings if finding.check is Check.NETWORK] == ["b", "d"]


@pytest.mark.parametrize("node_ids", ["ab", "abcd"])
def test_no_node_is_blamed_when_no_link_works(node_ids):
    findings = Network(lambda group: 0).check(node_ids)
    assert {(finding.check, finding.node_id) for finding in failed(findings)} == {("link", None)}
    assert findings[-1].status is Status.SKIPPED


def test_a_link_that_crawls_with_none_to_compare_is_a_warning():
    assert statuses(Network(lambda group: 1e6).check("ab")) == ["warning", "ok"]


def test_a_link_that_was_slow_once_is_measured_again():
    chance = [1e6]
    findings = Network(lambda group: chance.pop() if chance and group == {"a", "b"} else 1e9).check("abcd")
    assert not chance
    assert statuses(findings) == ["ok"] * 7


@pytest.mark.parametrize("failures", range(1, 10))
def test_outage_that_ends_between_two_rounds_blames_no_node(failures):
    outage = [0] * failures
    findings = Network(lambda _: outage.pop() if outage else 1e9).check("abcdefg")
    assert not outage
    assert not failed(findings)


def test_one_node_has_no_links_and_no_node_no_all_reduce():
    assert [(finding.check, finding.status) for finding in Network(lambda _: 1e9).check("a")] == [("all_reduce", "ok")]
    assert statuses(Network(lambda _: 1e9).check("")) == ["skipped"]


def test_measurements_that_are_kept_reach_the_nodes(monkeypatch):
    kept = {}
    monkeypatch.setattr(ray_private, "store_value", kept.__setitem__)
    monkeypatch.setattr(ray_private, "stored_value", kept.get)
    all_reduce = {"check": "all_reduce", "node_id": None, "nodes": 2, "bytes_per_second": 5e9}
    keep_measurements([{"check": "device", "node_id": "a", "flops_per_second": 7e10}, all_reduce])
    measured, other = with_measurements([cpu_node(name, name, 1, 1 << 30) for name in "ab"])
    assert (measured.matmul_flops, measured.network_rate, other.matmul_flops) == (7e10, 5e9, None)
