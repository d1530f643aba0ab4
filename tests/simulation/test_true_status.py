"""What a job's events and figures say after drains, waits, rollbacks and faults that come at a bad time."""

import pytest

from everstep.service.controller.states import State
from everstep.service.domain.events import STARTS, Cause
from everstep.service.domain.job_state import DesiredState, JobState, Operation, OperationKind
from everstep.service.scheduler.restrictions import Bar, Restriction
from tests.simulation import disturbances
from tests.simulation.service import SILENCE_SECONDS
from tests.simulation.test_scenarios import run_until
from tests.simulation.world import Setup, World


def training(nodes=2, **resources):
    world = World(Setup(nodes=nodes, steps=40, checkpoint_every_steps=5), seed=1)
    for _ in range(nodes):
        world.add_node()
    world.invariants.has_had_faults = True
    job = world.submit("job", 40, **resources)
    run_until(world, lambda: job.status.step >= 7)
    return world, job


def told(job, *kinds):
    return [event for event in job.events if event["kind"] in kinds]


def drain(world, node_id):
    world.service.restrictions.append(Restriction(Bar.DRAINING, node_id, reason=f"ada drained node {node_id}."))


def test_move_by_a_drain_names_who_drained_which_node():
    world, job = training(max_devices=1)
    drain(world, node_id := job.status.workers[0].node_id)
    assert world.run(200)
    (moved,) = told(job, *STARTS)[1:]
    assert (moved["kind"], moved["because"]) == ("moved", "closed_node")
    assert moved["message"].startswith(f"ada drained node {node_id}. Training again")


def test_job_below_its_minimum_says_which_node_it_waits_for_and_that_it_trains_again():
    world, job = training(min_devices=2)
    drain(world, "node-1")
    run_until(world, lambda: job.status.state is JobState.QUEUED)
    assert (
        job.status.reason
        == "It waits for nodes that are closed to jobs, as it needs 2 devices. Node node-1 is drained."
    )
    world.service.lift_restrictions()
    assert world.run(200)
    waiting, again = told(job, "waiting", *STARTS)[1:]
    assert (waiting["unasked"], again["kind"], again["because"]) == (True, "restarted", "wait")


@pytest.mark.parametrize("is_live", [True, False])
def test_rollback_leaves_no_suspension_and_no_resize(is_live):
    world, job = training()
    job.rollback, job.operations = not is_live, (Operation("a", OperationKind.ROLLBACK, "ada"),) * is_live
    assert world.run(200)
    kinds = [(event["kind"], event.get("because")) for event in told(job, "suspended", "waiting", *STARTS)[1:]]
    assert kinds == ([("restarted", "rollback")] if is_live else [("waiting", "rollback"), ("started", None)])
    assert not any(event.get("unasked") for event in job.events)


@pytest.mark.parametrize("frozen_seconds", [8, SILENCE_SECONDS + 5])
def test_trainer_that_dies_under_a_frozen_controller_is_a_fault_and_all_of_the_pause_counts(frozen_seconds):
    world, job = training()
    job.process.is_frozen, killed_at = True, world.clock.now
    world.clock.after(frozen_seconds, job.process.thaw)
    disturbances.kill_rank(world, job)
    assert world.run(200)
    (crash,) = (fault for fault in told(job, "fault") if fault["rank"] is not None)
    (recovered,) = told(job, "recovered")
    assert (crash["cause"], bool(crash["node_id"])) == ("crash", True)
    assert recovered["seconds"] == pytest.approx(recovered["time"] - killed_at, abs=0.6)
    assert recovered["seconds"] > min(frozen_seconds, SILENCE_SECONDS)


def test_fault_that_a_lost_controller_has_told_is_not_told_again():
    world, job = training()
    disturbances.kill_rank(world, job)
    run_until(world, lambda: told(job, "fault"))
    job.process.kill()
    assert world.run(200)
    assert [fault["rank"] is None for fault in told(job, "fault")] == [False, True]


def test_agent_that_dies_during_the_final_save_leaves_a_fault():
    world, job = training()
    job.desired = DesiredState.SUSPEND
    run_until(world, lambda: job.process.controller.state is State.SAVING)
    world.invariants.allow_blame("node-1", None, Cause.NODE_LOST)
    job.agents["node-1"].kill()
    run_until(world, lambda: job.status.state is JobState.SUSPENDED)
    assert [(fault["cause"], fault["node_id"]) for fault in told(job, "fault")] == [("node_lost", "node-1")]
