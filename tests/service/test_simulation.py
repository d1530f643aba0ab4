"""The simulator, on a small cluster and with faults that are placed by the test."""

import dataclasses
import json
import re
from types import SimpleNamespace

import pytest

from benchmarks import simulation as benchmark
from everstep.service.health.limits import SILENCE_SECONDS, learn_limits
from everstep.service.health.quarantine import STRIKES
from everstep.service.planner.demand import Demand
from everstep.service.recovery import policy
from everstep.service.simulation import job as simulated_job
from everstep.service.simulation.costs import Costs, Origin
from everstep.service.simulation.faults import (
    DAY_SECONDS,
    LLAMA_3_MIX,
    Fault,
    History,
    Kind,
    detect,
    random_history,
    read_trace,
)
from everstep.service.simulation.generation import SNAPSHOT_BUDGET
from everstep.service.simulation.job import Job, like_nodes
from everstep.service.simulation.report import simulate
from everstep.service.simulation.simulator import Baseline, Simulator
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from tests.service.test_planner import LLAMA_8B, demand
from tests.support.specs import ROOT, SHARED, architecture, needs_shared

SHAPE = architecture(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8
)
DEMAND = Demand(SHAPE, 4096, 448, Precision.BF16, tp=8, pp=1)
JOB = Job(DEMAND, like_nodes("8x8:h100-80gb", 256e9))
STEP, NOON = JOB.whole.step_seconds, DAY_SECONDS / 2


def replay(*faults, job=JOB, spares=2, system=Simulator, every=None, **costs):
    return system(job, History(faults, DAY_SECONDS), Costs(**costs), spares, every).run()


def seconds(outcome, loss):
    return outcome.losses[loss] * DAY_SECONDS


def test_with_no_fault_only_the_safeguards_cost_anything():
    outcome = replay()
    costly = {loss for loss, share in outcome.losses.items() if share > STEP * 1.1 / DAY_SECONDS}
    assert costly == {"snapshots", "checks", "replays", "checkpoints"}
    assert outcome.losses["replays"] == pytest.approx(0.0025, rel=0.03)


@pytest.mark.parametrize("system", [Simulator, Baseline])
@pytest.mark.parametrize(("faults", "spares", "worse"), [(20, 0, 1), (300, 1, 1), (300, 3, 10)])
def test_every_second_is_useful_or_counted_as_one_loss(system, faults, spares, worse):
    costs = dataclasses.replace(Costs().worse(worse), repair_seconds=1000)
    outcome = system(JOB, random_history(faults, 1, seed=faults), costs, spares, None).run()
    assert 0 < outcome.goodput < 1
    assert outcome.goodput + sum(outcome.losses.values()) == pytest.approx(1, abs=1e-6)
    assert min(outcome.losses.values()) > -1e-6


@pytest.mark.parametrize(
    ("kind", "after"), [(Kind.CRASH, 1), (Kind.DEVICE, 1), (Kind.NODE_LOST, SILENCE_SECONDS + 1), (Kind.HANG, 35)]
)
def test_fault_is_noticed_when_the_real_limits_say(kind, after):
    found = detect(kind, 3, 100, learn_limits(None, 1, [7.0], 60))
    assert (found.seconds, found.diagnosis.cause, found.diagnosis.node_id) == (after, kind.value, "3")


def test_hang_timeout_of_the_spec_sets_the_detection():
    patient = Job(DEMAND, JOB.nodes, hang_timeout_seconds=500)
    assert seconds(replay(Fault(NOON, Kind.HANG, 0), job=patient), "detection") == pytest.approx(500)


def test_crash_loses_the_step_under_way_and_the_one_whose_snapshot_is_not_sealed():
    outcome = replay(Fault(NOON, Kind.CRASH, 0))
    assert outcome.sources == {"memory": 1}
    assert STEP < seconds(outcome, "lost_steps") < 3.1 * STEP  # the day also ends within a step
    assert seconds(outcome, "cuda_and_nccl") == pytest.approx((8 + 8) * 265 / 96_000 + 5)  # TP and DP


@pytest.mark.parametrize(("other", "source"), [(5, "peer"), (JOB.whole.peers[2], "storage")])
def test_two_lost_nodes_cost_a_checkpoint_only_if_one_is_the_others_peer(other, source):
    assert replay(Fault(NOON, Kind.NODE_LOST, 2), Fault(NOON + 1, Kind.NODE_LOST, other)).sources == {source: 1}


def test_peer_that_is_lost_during_the_recovery_takes_the_only_copy_along():
    outcome = replay(Fault(NOON, Kind.NODE_LOST, 2), Fault(NOON + 15, Kind.NODE_LOST, JOB.whole.peers[2]))
    assert outcome.sources == {"peer": 1, "storage": 1}


def test_without_memory_for_snapshots_a_crash_goes_back_to_storage():
    poor = Job(DEMAND, like_nodes("8x8:h100-80gb", 1e9))
    assert replay(Fault(NOON, Kind.CRASH, 0), job=poor).sources == {"storage": 1}


def test_erring_device_sends_the_job_back_to_the_verified_step_until_it_is_quarantined():
    outcome = replay(Fault(NOON, Kind.CORRUPTION, 0))
    assert (outcome.causes, outcome.most_nodes_down) == ({"corruption": STRIKES}, 1)
    every = JOB.whole.protection.replay_every_steps
    assert seconds(outcome, "unverified_steps") == pytest.approx((every - 1) * STEP)  # the other strikes come at once


def test_fault_before_the_standbys_are_ready_pays_for_cuda_and_so_does_the_baseline():
    twice = replay(Fault(NOON, Kind.CRASH, 0), Fault(NOON + 20, Kind.CRASH, 1))
    assert seconds(twice, "cuda_and_nccl") == pytest.approx(8 + 2 * (16 * 265 / 96_000 + 5))
    baseline = replay(Fault(NOON, Kind.CRASH, 0), system=Baseline)
    assert seconds(baseline, "cuda_and_nccl") == pytest.approx(8 + 64 * 265 / 96_000 + 5)


def test_checkpoint_is_written_once_however_many_replicas_read_it():
    replicated = Job(dataclasses.replace(DEMAND, zero=0), JOB.nodes).whole
    assert replicated.stored_bytes == 12 * SHAPE.parameter_count()
    assert replicated.total_bytes == pytest.approx(8 * replicated.stored_bytes, rel=0.01)


def test_notes_say_that_a_small_job_takes_all_faults_and_that_rare_replays_find_nothing():
    small = Job(dataclasses.replace(DEMAND, max_devices=16), JOB.nodes, replay_every_steps=10**6)
    history = History((Fault(NOON, Kind.CORRUPTION),), DAY_SECONDS)
    notes = " ".join(simulate(small, history, Costs(), 0).notes)
    assert "corruption is never found" in notes
    assert "uses 2 of the 8 nodes" in notes


def test_job_with_no_spare_runs_slower_until_the_repair_and_restarts_to_grow():
    fault = Fault(NOON, Kind.DEVICE, 0, repair_seconds=8000)
    shrunk, spared = replay(fault, spares=0), replay(fault, spares=1)
    assert seconds(shrunk, "shrunk") == pytest.approx(8000 * (1 - STEP / JOB.on(7).step_seconds), rel=0.02)
    assert (shrunk.growths, spared.growths, spared.losses["shrunk"]) == (1, 0, 0)
    assert seconds(shrunk, "growing") > 10


def test_job_does_not_grow_for_its_last_minute():
    assert replay(Fault(NOON, Kind.DEVICE, 0, repair_seconds=NOON - 60), spares=0).growths == 0


def test_job_of_a_fixed_size_waits_for_the_repair():
    fixed = Job(dataclasses.replace(DEMAND, min_devices=64, max_devices=64), JOB.nodes)
    outcome = replay(Fault(NOON, Kind.DEVICE, 0), job=fixed, spares=0, repair_seconds=5000)
    assert seconds(outcome, "waiting") == pytest.approx(5000, abs=10)


def test_policy_gives_up_on_faults_with_no_step_between_them():
    crashes = [Fault(NOON + 12 * index, Kind.CRASH, 0) for index in range(policy.MAX_FAULTS_WITHOUT_PROGRESS)]
    assert [replay(*faults).failures for faults in (crashes[:-1], crashes)] == [0, 1]


def test_baseline_gets_a_better_interval_than_a_short_or_a_long_one():
    history, costs = random_history(30, 1, 0), Costs(repair_seconds=600, save_slowdown=0.3)
    best = simulate(JOB, history, costs, 2).baseline_goodput
    assert all(best > Baseline(JOB, history, costs, 2, every).run().goodput for every in (1, 5000))


def test_advice_names_a_shorter_interval_where_faults_go_back_to_storage():
    poor = Job(DEMAND, like_nodes("8x8:h100-80gb", 1e9))
    report = simulate(poor, random_history(30, 1, 0), Costs(repair_seconds=600), 2, every_steps=2000)
    assert report.advice[1].startswith("checkpoint.every_steps: 500 gives")


def test_worse_slows_rates_and_lengthens_times_but_only_assumed_ones():
    usual, worse = Costs(), Costs().worse(10)
    assert (worse.storage_rate, worse.halt_seconds) == (usual.storage_rate / 10, usual.halt_seconds * 10)
    assert all(cost in usual.listed() for cost in worse.listed() if cost.origin is not Origin.ASSUMED)


def test_419_faults_have_exactly_the_causes_of_llama_3():
    kinds = [fault.kind for fault in random_history(419, 54, 3).faults]
    assert {kind: kinds.count(kind) for kind in Kind} == LLAMA_3_MIX


def test_snapshot_budget_is_the_trainers():
    source = (ROOT / "workers/trainer/resilience/snapshotter.py").read_text()  # importing it would load torch
    assert float(re.search(r"OVERHEAD_BUDGET = (\S+)", source)[1]) == SNAPSHOT_BUDGET


def entry(day, event="start", node="a", **more):
    return {"node_id": node, "event_time": day, "event_type": f"fault_{event}", **more}


def trace(folder, entries, encoding="utf-8"):
    (folder / "trace.json").write_text(json.dumps(entries), encoding)
    return read_trace(folder / "trace.json", nodes=8, seed=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_trace_in_any_order_gives_each_fault_its_kind_and_time_away(tmp_path, encoding):
    gpu = {"Class": "GPU", "Desc": "GPU Lost"}
    entries = [entry(3, "end"), entry(1, fault_type=gpu), entry("2", node=7, fault_type="hang")]
    faults = trace(tmp_path, entries, encoding).faults
    told = [(fault.at / DAY_SECONDS, fault.kind, fault.repair_seconds / DAY_SECONDS) for fault in faults]
    assert told == [(1, Kind.DEVICE, 2), (2, Kind.HANG, 1)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (entry(1.7e9), "event_time cannot be 1700000000.0"),
        (entry(float("nan")), "event_time cannot be NaN"),
        (entry(2, "end", node="b"), "a fault of node b ends on day 2, and none has started"),
        (entry(2, fault_type="flood"), 'fault_type cannot be "flood"'),
        ({"node_id": "a"}, "event_time is missing"),
        (5, "5 is not an object"),
    ],
)
def test_bad_trace_is_refused_with_its_file_entry_and_cause(tmp_path, bad, cause):
    with pytest.raises(InputError, match=re.escape(f"trace.json, entry 2: {cause}")):
        trace(tmp_path, [entry(1), bad])


@needs_shared
def test_real_trace_is_read_whole():
    history = read_trace(SHARED / "data/fault-trace/fault_trace.json", 400, 0)
    assert (len(history.faults), int(history.seconds / DAY_SECONDS)) == (584, 348)


def test_job_is_never_credited_with_faster_steps_on_fewer_nodes(monkeypatch):
    monkeypatch.setattr(simulated_job, "step_time", lambda _, __, layout: SimpleNamespace(total=layout.devices))
    job = Job(demand(LLAMA_8B, batch=512), like_nodes("4x8:h100-80gb", 256e9))
    assert job.on(2).plan.layout.devices < job.whole.plan.layout.devices
    assert job.on(2).step_seconds == job.whole.step_seconds


@pytest.mark.slow
def test_llama_3_405b_on_16384_gpus_has_a_goodput_of_99_percent():
    job = benchmark.job_on(2048)
    assert Simulator(job, random_history(419, 54, 0), Costs(), benchmark.SPARES, None).run().goodput >= 0.99
