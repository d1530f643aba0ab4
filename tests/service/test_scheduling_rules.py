import dataclasses

import pytest

from everstep.service.planner.hardware import cpu_node, gpu_node
from everstep.service.scheduler.allocation import Claim, allocate, devices_of
from everstep.service.scheduler.claims import HALF_LIFE_SECONDS, aged_usage
from everstep.workers.agent.gpus import Gpu
from tests.support.scheduling_world import World, cluster, demand
from tests.support.specs import architecture


def run_to_the_end(world):
    for _ in range(200):
        if not world.step().jobs:
            break
    return world.started


def yielded(world):
    return [job_id for job_id, _ in world.yields]


def test_queue_goes_by_priority_then_fair_share_then_age():
    world = World(cluster(2))
    world.usage = {"heavy": 1e6}
    for job_id, owner, priority in [("d", "heavy", 0), ("b", "light", 0), ("c", "light", 0), ("a", "heavy", 1)]:
        world.submit(job_id, demand(2), work=1, owner=owner, priority=priority)
    assert run_to_the_end(world) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("size", [1, 2])
def test_one_job_does_not_wait_for_another_owners_ten(size):
    world = World(cluster(2))
    for number in range(10):
        world.submit(f"many{number}", demand(2), work=2, owner="ann")
    world.step().submit("one", demand(size), work=20, owner="bob")
    assert run_to_the_end(world)[:3] == ["many0", "one", "many1"]
    assert not world.yields


def test_owners_take_turns_within_one_pass():
    world = World(cluster(4))
    for owner in ("ann", "bob"):
        for number in range(4):
            world.submit(f"{owner}{number}", demand(1), owner=owner)
    assert world.settle().started == ["ann0", "ann1", "bob0", "bob1"]


@pytest.mark.parametrize("owner", ["ann", "bob"])
def test_small_job_backfills_and_yields_once_that_lets_the_large_one_start(owner):
    world = World(cluster(2, 2)).start("first", demand(2), owner="cy").start("large", demand(4), owner="ann")
    world.usage["bob"] = 1
    assert world.start("small", demand(1), owner=owner).sizes() == {"first": 2, "large": 0, "small": 1}
    world.usage["ann"] = 1e9
    assert world.finish("first").settle().sizes() == {"large": 4, "small": 0}
    assert world.yields == [("small", "It yields its devices to job large, which was ahead of it in the queue.")]


def test_elastic_job_gives_back_to_an_equal_priority_and_grows_again():
    world = World(cluster(4, 4)).start("elastic", demand(2, None)).start("fixed", demand(6))
    assert world.sizes() == {"elastic": 2, "fixed": 6}
    assert world.start("more", demand(1)).sizes()["more"] == 0
    assert world.finish("fixed").settle().sizes() == {"elastic": 7, "more": 1}
    assert (world.jobs["elastic"].starts, world.yields) == (3, [])


def test_elastic_jobs_share_by_owner_and_then_by_job_and_each_restarts_once():
    world = World(cluster(4, 4, 4)).start("ann1", demand(1, None), owner="ann")
    world.submit("ann2", demand(1, None), owner="ann").start("bob", demand(1, None), owner="bob")
    assert world.sizes() == {"ann1": 3, "ann2": 3, "bob": 6}
    assert [job.starts for job in world.jobs.values()] == [2, 1, 1]


def test_what_one_elastic_job_cannot_use_is_shared_by_the_others():
    world = World(cluster(4, 4, 4))
    for job_id, most in [("a", None), ("b", 2), ("c", None)]:
        world.start(job_id, demand(1, most), owner=job_id)
    assert world.sizes() == {"a": 5, "b": 2, "c": 5}


def test_elastic_jobs_share_evenly_although_their_labels_differ():
    nodes = [cpu_node(name, "", 4, 1 << 34, {"pool": "x"} if name > "b" else {}) for name in "abcdef"]
    world = World(nodes).start("bob", demand(1, None), owner="bob").start("any", demand(1, None), owner="ann")
    world.start("picky", demand(1, None, labels=(("pool", "x"),)), owner="ann")
    assert world.sizes() == {"bob": 12, "any": 6, "picky": 6}


def test_elastic_job_gives_nothing_to_a_lower_priority_and_suspends_none_to_grow():
    world = World(cluster(4, 4)).start("low", demand(2, None)).start("high", demand(1, None), priority=1)
    assert world.start("late", demand(1)).sizes() == {"low": 2, "high": 6, "late": 0}


def test_higher_priority_takes_spares_then_shrinks_then_suspends():
    world = World(cluster(2, 2, 2, 2)).start("fixed", demand(2, spares=1)).start("elastic", demand(2, None))
    assert world.start("a", demand(2), priority=1).sizes() == {"fixed": 2, "elastic": 4, "a": 2}
    assert world.start("b", demand(2), priority=1).sizes() == {"fixed": 2, "elastic": 2, "a": 2, "b": 2}
    assert not world.yields
    assert world.start("c", demand(2), priority=1).sizes()["c"] == 2
    assert world.yields == [("elastic", "It yields its devices to job c, which has a higher priority.")]


@pytest.mark.parametrize(
    ("size", "victims"), [(1, ["one"]), (2, ["two"]), (3, ["four"]), (6, ["two", "four"]), (9, [])]
)
def test_fewest_and_smallest_jobs_are_suspended(size, victims):
    world = World(cluster(8))
    for job_id, devices in [("other", 1), ("one", 1), ("two", 2), ("four", 4)]:
        world.start(job_id, demand(devices))
    assert yielded(world.start("high", demand(size), priority=1)) == victims


def test_lowest_priority_is_suspended_first():
    world = World(cluster(4)).start("a", demand(1)).start("b", demand(1)).start("middle", demand(2), priority=1)
    assert yielded(world.start("high", demand(2), priority=2)) == ["a", "b"]


@pytest.mark.parametrize("wanted", [demand(3), demand(2, tp=2), demand(2, labels=(("pool", "x"),))])
def test_nothing_is_disturbed_for_a_job_that_would_still_not_fit(wanted):
    nodes = [cpu_node("a", "", 2, 1 << 34, {"pool": "x"}), cpu_node("b", "", 2, 1 << 34)]
    world = World(nodes)
    world.foreign = frozenset({("a", "cpu:0"), ("b", "cpu:0")})
    world.start("low", demand(1, None)).start("high", wanted, priority=1)
    assert (world.sizes(), world.jobs["low"].starts, world.yields) == ({"low": 2, "high": 0}, 1, [])


def test_job_that_needs_more_than_its_minimum_for_memory_gets_that_much():
    shape = architecture(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
    nodes = [gpu_node(name, "", [Gpu(f"GPU-{name}", 40 << 30, True)], 1 << 40) for name in "abcdefgh"]
    world = World(nodes).start("other", demand(2), priority=1).start("a", demand(2)).start("b", demand(2))
    large = dataclasses.replace(demand(1, None), architecture=shape)
    assert (world.start("high", large, priority=1).sizes()["high"], yielded(world)) == (4, ["b"])


def test_elastic_job_gives_up_the_nodes_that_the_other_job_can_use():
    nodes = [cpu_node("a", "", 2, 1 << 34, {"pool": "x"}), cpu_node("b", "", 2, 1 << 34)]
    world = World(nodes).start("elastic", demand(2, None)).start("picky", demand(2, labels=(("pool", "x"),)))
    assert world.jobs["picky"].held == devices_of(nodes[:1])


def test_devices_go_to_the_job_that_they_were_freed_for():
    world = World(cluster(2, 2), delay=4).start("slow", demand(2)).start("quick", demand(2), delay=0)
    world.submit("high", demand(4), priority=1, owner="ann").step()
    assert "doing for it now" in world.shortage("high")
    world.usage["ann"] = 1e9
    world.submit("rival", demand(2), priority=1, owner="bob").settle()
    assert world.started == ["slow", "quick", "high"]


def test_no_job_is_suspended_for_devices_that_are_coming_free_anyway():
    world = World(cluster(2, 2)).start("leaving", demand(2)).start("low", demand(2)).suspend("leaving")
    assert (world.start("high", demand(2), priority=1).sizes(), world.yields) == ({"low": 2, "high": 2}, [])


def test_quota_counts_all_jobs_and_spares_of_its_owner_alone():
    world = World(cluster(2, 2, 2, 2), {"ann": 5}).start("fixed", demand(2, spares=2), owner="ann")
    world.start("elastic", demand(1, None), owner="ann").start("bob", demand(3), owner="bob")
    assert {job_id: len(job.held) for job_id, job in world.jobs.items()} == {"fixed": 4, "elastic": 1, "bob": 3}


def test_higher_priority_gets_quota_from_its_owners_lower_job():
    world = World(cluster(4, 4), {"ann": 2}).start("bob", demand(2), owner="bob").start("low", demand(2), owner="ann")
    assert world.start("high", demand(2), owner="ann", priority=1).sizes() == {"bob": 2, "low": 0, "high": 2}


def test_owners_small_jobs_do_not_keep_their_large_one_from_the_quota():
    world = World(cluster(4, 4), {"ann": 4})
    for job_id, size in [("first", 2), ("large", 4), ("small", 1)]:
        world.start(job_id, demand(size), owner="ann")
    assert world.sizes() == {"first": 2, "large": 0, "small": 1}
    assert world.finish("first").settle().sizes() == {"large": 4, "small": 0}


def test_lowered_quota_shrinks_and_then_suspends_the_youngest():
    world = World(cluster(4, 4)).start("old", demand(2, None), owner="ann").start("young", demand(2), owner="ann")
    world.quotas["ann"] = 5
    assert (world.settle().sizes(), world.yields) == ({"old": 3, "young": 2}, [])
    world.quotas["ann"] = 3
    assert world.settle().sizes() == {"old": 3, "young": 0}
    assert "more than their quota of 3 devices" in world.yields[0][1]


def test_each_waiting_job_names_its_cause_in_words_that_do_not_move_with_other_jobs():
    world = World(cluster(2, 2), {"ann": 2}).start("runs", demand(2), owner="ann").start("other", demand(1))
    causes = {
        "whose quota is 2 devices": (demand(1), "ann"),
        "never fit the quota of ann": (demand(3), "ann"),
        "it needs 4. It is first in line": (demand(4), "bob"),
        "Other jobs are ahead of it": (demand(3), "bob"),
        "never fit this one: resources.devices needs 5": (demand(5), "bob"),
        "never fit this one: no node matches resources.spot (only)": (demand(1, spot="only"), "bob"),
    }
    for cause, (wanted, owner) in causes.items():
        assert cause in world.start(cause, wanted, owner=owner).shortage(cause)
    before = [world.shortage(cause) for cause in causes]
    world.finish("other").settle()
    assert [world.shortage(cause) for cause in causes] == before


def test_job_that_has_yielded_does_not_start_again_on_what_it_still_holds():
    nodes = cluster(2)
    claims = [Claim("low", demand(2), is_saved=True), Claim("high", demand(2), is_saved=True, priority=1)]
    grants = allocate(claims, nodes, {"low": devices_of(nodes)})
    assert all(grant.shortage and not grant.devices for grant in grants.values())


def test_usage_halves_in_a_half_life_however_the_time_is_cut():
    assert aged_usage({"ann": 100}, {}, HALF_LIFE_SECONDS) == {"ann": pytest.approx(50)}
    assert aged_usage({}, {"ann": 4, "idle": 0}, 5) == {"ann": pytest.approx(20, rel=1e-3)}
    twice = aged_usage(aged_usage({"ann": 7}, {"ann": 2}, 9000), {"ann": 2}, 1000)
    assert twice == pytest.approx(aged_usage({"ann": 7}, {"ann": 2}, 10000))


def test_script_that_cannot_restart_keeps_its_size_though_it_has_a_range():
    world = World(cluster(2, 2, 2)).start("first", demand(2)).start("script", demand(1, None), may_restart=False)
    assert world.start("equal", demand(1)).sizes() == {"first": 2, "script": 4, "equal": 0}
    assert world.finish("first").finish("equal").settle().sizes() == {"script": 4}
    assert world.jobs["script"].starts == 1


@pytest.mark.parametrize(
    ("size", "victims"), [(1, ["middle"]), (3, ["middle", "other"]), (4, ["middle", "small"]), (7, ["large", "middle"])]
)
def test_script_that_cannot_restart_yields_only_what_no_other_job_can(size, victims):
    world = World(cluster(10)).start("middle", demand(2), priority=1).start("other", demand(1), priority=2)
    world.start("small", demand(2), may_restart=False).start("large", demand(5), may_restart=False)
    assert sorted(yielded(world.start("high", demand(size), priority=3))) == victims


def test_script_that_cannot_restart_backfills_once_and_never_yields_to_its_own_priority():
    world = World(cluster(2, 2)).start("first", demand(2)).start("large", demand(4))
    world.start("script", demand(1), may_restart=False).start("second", demand(1), may_restart=False)
    assert world.finish("first").settle().sizes() == {"large": 0, "script": 1, "second": 0}
    assert world.finish("script").settle().sizes() == {"large": 4, "second": 0}
    assert not world.yields


def test_lowered_quota_stops_a_script_that_cannot_restart_last():
    world = World(cluster(4)).start("old", demand(2), owner="ann")
    world.start("script", demand(2), owner="ann", may_restart=False).quotas["ann"] = 2
    assert world.settle().sizes() == {"old": 0, "script": 2}
