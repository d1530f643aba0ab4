import signal

import pytest

from everstep.service.domain.events import Cause, Entry, EntryKind
from everstep.service.health.diagnosis import Diagnosis, Distrust
from everstep.service.health.quarantine import WHOLE_NODE, Strike, deserves_quarantine, may_be_hardware, strike_for
from everstep.service.planner.hardware import cpu_node, gpu_node
from everstep.service.scheduler.restrictions import Bar, Restriction, usable
from everstep.service.store.cluster_records import ClusterView
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.agent.gpus import Gpu
from tests.support.specs import tiny_spec


@pytest.mark.parametrize(
    ("cause", "rank", "evidence", "expected"),
    [
        (Cause.CRASH, 1, {"exit_status": -signal.SIGSEGV}, True),
        (Cause.CRASH, 1, {"error": "uncorrectable ECC error"}, True),
        (Cause.CORRUPTION, 1, {}, True),
        (Cause.CORRUPTION, None, {}, False),
        (Cause.CRASH, 1, {"exit_status": -signal.SIGKILL}, False),
        (Cause.CRASH, 1, {"exit_status": int(signal.SIGSEGV)}, False),
        (Cause.USER_ERROR, 1, {}, False),
    ],
)
def test_only_faults_that_hardware_can_cause_count_against_a_device(cause, rank, evidence, expected):
    assert may_be_hardware(Diagnosis(cause, "", rank, evidence=evidence)) == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [("a1 a2 a3", True), ("b1 a2 a3 a4", True), ("a1 a2", False), ("a1 a1 a1", False), ("a1 a2 b3 a4", False)],
)
def test_three_strikes_in_a_row_at_different_steps_quarantine_a_device(history, expected):
    assert deserves_quarantine([Strike("node", device, int(step)) for device, step in history.split()]) == expected


@pytest.mark.parametrize(
    ("fault", "device", "strikes"),
    [
        (Diagnosis(Cause.DEVICE, "", 1, "a"), "cpu:1", 1),
        (Diagnosis(Cause.CORRUPTION, "", 1, "a", distrust=Distrust.UNVERIFIED), "cpu:1", 3),
        (Diagnosis(Cause.NON_FINITE, "", 1, "a"), "cpu:1", 3),
        (Diagnosis(Cause.NETWORK, "", None, "a"), WHOLE_NODE, 3),
    ],
)
def test_what_no_bug_in_a_job_explains_counts_even_at_one_step(fault, device, strikes):
    strike = strike_for(fault, "cpu:1", step=5)
    assert (strike.node_id, strike.device) == ("a", device)
    assert [deserves_quarantine([strike] * count) for count in (strikes - 1, strikes)] == [False, True]


@pytest.mark.parametrize(("step", "has_trained", "expected"), [(0, True, True), (0, False, False), (6, True, False)])
def test_device_that_cannot_start_is_quarantined_if_the_job_has_trained_on_others(step, has_trained, expected):
    fault = Diagnosis(Cause.CRASH, "a CUDA error", 1, "a", step)
    assert deserves_quarantine([strike_for(fault, "GPU-a", 5, has_trained)] * 3) == expected


def test_snapshots_that_were_damaged_together_count_once_against_their_node():
    fault = Diagnosis(Cause.CORRUPTION, "", 1, "a", distrust=Distrust.SOURCE)
    assert not deserves_quarantine([strike_for(fault, "cpu:1", 5)] * 3)
    strikes = [strike_for(fault, "cpu:1", step) for step in (5, 6, 7)]
    assert (deserves_quarantine(strikes), strikes[0].device) == (True, WHOLE_NODE)


@pytest.mark.parametrize("cause", [Cause.HANG, Cause.STRAGGLER, Cause.PREEMPTED, Cause.NODE_LOST, Cause.OUT_OF_MEMORY])
def test_other_faults_count_against_nothing(cause):
    assert strike_for(Diagnosis(cause, "", 1, "a"), "cpu:1", step=5) is None


def test_quarantine_follows_a_gpu_to_a_new_node_but_not_a_cpu():
    gpus = [Gpu(name, 1 << 30, True) for name in ("GPU-a", "GPU-b")]
    nodes = [gpu_node("new", "", gpus, 1), cpu_node("old", "", 2, 1), cpu_node("other", "", 1, 1)]
    restrictions = [Restriction(Bar.QUARANTINED, "old", device) for device in ("GPU-a", "cpu:0")]
    assert [node.devices for node in usable(nodes, restrictions)] == [("GPU-b",), ("cpu:1",), ("cpu:0",)]


def test_quarantine_from_a_journal_survives_a_restart_until_it_is_lifted(tmp_path):
    def reopened():
        return Store(open_database(f"sqlite:///{tmp_path}/jobs.db"))

    job = reopened().add_job(tiny_spec(tmp_path), None)
    entries = [Entry(1, EntryKind.EVENT, {"kind": "quarantined", "node_id": "a", "device": "cpu:1", "message": "why"})]
    reopened().update(job, entries=entries)
    assert reopened().cluster.restrictions() == [Restriction(Bar.QUARANTINED, "a", "cpu:1", "why")]
    reopened().cluster.lift(reopened().cluster.restrictions())
    reopened().update(job, entries=entries)
    assert reopened().cluster.restrictions() == []


def test_restrictions_stick_to_a_machine_whose_node_is_replaced(tmp_path):
    def node(node_id, machine):
        return cpu_node(node_id, "", 2, 1 << 30, {"everstep.io/machine": machine} if machine else {})

    cluster = Store(open_database(f"sqlite:///{tmp_path}/everstep.db")).cluster
    cluster.publish(ClusterView((node("a", "one"), node("b", "two"), node("c", None))))
    for node_id, device in (("a", ""), ("b", "cpu:0"), ("c", "")):
        cluster.restrict(Restriction(Bar.QUARANTINED, node_id, device))
    later = [node("d", "one"), node("e", "two"), node("f", None)]
    assert [(left.id, len(left.devices)) for left in usable(later, cluster.restrictions())] == [("e", 1), ("f", 2)]
