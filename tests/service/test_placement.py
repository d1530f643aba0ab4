import dataclasses
import time

from everstep.service.controller.messages import Directives
from everstep.service.controller.placement import Placement
from everstep.service.domain.job_state import DesiredState
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import cpu_node
from everstep.service.simulation.job import like_nodes
from everstep.workers.contract.config import Precision
from tests.support.specs import architecture

NODES = tuple(cpu_node(name, "", 1, 1 << 34) for name in "abcd")


def placement():
    shape = architecture(hidden_size=1024, intermediate_size=4096, num_hidden_layers=16)
    return Placement(Directives(DesiredState.RUN, Demand(shape, 128, 32, Precision.FP32, tp=1, pp=1), NODES), time)


def test_margin_after_out_of_memory_never_keeps_a_shrunk_job_from_starting():
    job = placement()
    first = job.choose_plan("abcd")
    job.use_less_memory_than(first)
    assert job.choose_plan("abcd").layout.micro_batch_size < first.layout.micro_batch_size
    assert job.choose_plan("a").layout.devices == 1


def test_running_out_of_memory_again_and_again_ends_at_one_row():
    job = Placement(Directives(DesiredState.RUN, Demand(architecture(), 32, 8, Precision.FP32, 2, 2), NODES[:2]), time)
    sizes = []
    for _ in range(6):
        job.use_less_memory_than(failed := job.choose_plan("ab"))
        sizes.append(failed.layout.micro_batch_size)
    assert sizes == [4, 2, 1, 1, 1, 1]


def test_excluded_device_is_left_out_until_the_service_has_taken_it_away_and_given_it_back():
    job = placement()
    directives = job.directives
    job.exclude("a", "cpu:0")
    job.follow(directives)
    assert [node.id for node in job.choose_plan("abcd").nodes] == ["b", "c", "d"]
    job.follow(Directives(DesiredState.RUN, directives.demand, NODES[1:]))
    job.follow(directives)
    assert job.choose_plan("abcd").layout.devices == 4


def test_spare_stands_in_for_a_granted_node_but_the_job_never_grows_onto_it():
    job = Placement(Directives(DesiredState.RUN, placement().directives.demand, NODES[:2], spares=NODES[2:]), time)
    assert [node.id for node in job.choose_plan("abcd").nodes] == ["a", "b"]
    standing_in = job.choose_plan("bcd")
    assert [node.id for node in standing_in.nodes] == ["b", "c"]
    assert not job.should_leave(standing_in, "bcd", "a")
    job.follow(Directives(DesiredState.RUN, job.directives.demand, NODES[1:2], spares=NODES[2:3]))
    assert job.should_leave(standing_in, "bcd", ""), "it was made smaller"


def test_node_under_notice_is_used_only_if_the_job_cannot_do_without_it():
    job = placement()
    job.avoid_node("a")
    assert [node.id for node in job.choose_plan("ab").nodes] == ["b"]
    assert [node.id for node in job.choose_plan("a").nodes] == ["a"]
    job.note_slowdown("a", "cpu:0", 1)
    assert job.under_notice == {"a"}, "keeping up does not end a notice"


def test_straggler_that_is_trusted_again_gets_its_even_share_of_the_rows(monkeypatch):
    job = placement()
    job.note_slowdown("a", "cpu:0", 2)
    job.note_speed("a", "cpu:0", 0.5)
    assert job.choose_plan("abcd").layout.row_shares
    later = time.monotonic() + 3601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (job.slowdowns, job.choose_plan("abcd").layout.row_shares) == ({}, ())


def test_growth_can_be_held_back_but_not_the_leaving_of_a_device_that_was_taken_away():
    job = placement()
    small = job.choose_plan("ab")
    assert [job.should_leave(small, "abcd", "", may_grow) for may_grow in (False, True)] == [False, True]
    job.follow(Directives(DesiredState.RUN, job.directives.demand, NODES[1:]))
    assert job.should_leave(small, "abcd", "", may_grow=False)


def test_resize_is_not_held_back_with_growth():
    job = placement()
    small = job.choose_plan("ab")
    job.follow(dataclasses.replace(job.directives, demand=dataclasses.replace(job.directives.demand, min_devices=4)))
    assert job.should_leave(small, "abcd", "", may_grow=False)


def test_excluded_device_is_back_if_the_service_has_read_of_it_and_still_grants_it():
    job, devices = placement(), []
    job.exclude("a", "cpu:0", journal_entry=7)
    for journal_read in (6, 7):
        job.follow(job.directives, journal_read)
        devices.append(job.choose_plan("abcd").layout.devices)
    assert devices == [3, 4]


def shrunk(steps_left):
    """It trains on two of its four nodes, at 10 ms a step."""
    job = Placement(Directives(DesiredState.RUN, Demand(architecture(), 32, 8, Precision.FP32), NODES), time)
    small = job.choose_plan("ab")
    job.note_steps(small.layout, [0.01] * 3, steps_left)
    return job, small


def test_job_grows_only_if_the_steps_that_are_left_repay_the_move():
    job, small = shrunk(steps_left=100_000)
    assert job.should_leave(small, "abcd", "")
    job.note_steps(small.layout, [0.01] * 3, steps_left=10)
    assert not job.should_leave(small, "abcd", "")


def test_resize_is_obeyed_however_few_steps_are_left():
    job, small = shrunk(steps_left=1)
    job.follow(dataclasses.replace(job.directives, demand=dataclasses.replace(job.directives.demand, max_devices=4)))
    assert job.should_leave(small, "abcd", "")


def test_job_with_its_own_code_always_grows():
    job = Placement(Directives(DesiredState.RUN, Demand(None, 1, 1, Precision.FP32), NODES), time)
    assert job.should_leave(job.choose_plan("ab"), "abcd", "")


def on_gpus():
    nodes = tuple(like_nodes("8x8:h100-80gb", 256e9))
    shape = architecture(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
    job = Placement(Directives(DesiredState.RUN, Demand(shape, 2048, 64, Precision.BF16), nodes), time)
    return job, [node.id for node in nodes]


def test_own_step_time_changes_the_plan_for_a_new_size():
    layouts = []
    for step_seconds in ([], [100.0]):
        job, node_ids = on_gpus()
        job.note_steps(job.choose_plan(node_ids[:4]).layout, step_seconds, 1000)
        layouts.append(job.choose_plan(node_ids).layout)
    assert layouts[0] != layouts[1]


def test_own_step_time_never_changes_the_plan_for_the_same_devices():
    job, node_ids = on_gpus()
    first = job.choose_plan(node_ids)
    job.note_steps(first.layout, [100.0], 1000)
    assert not job.should_leave(first, node_ids, "")
    assert job.choose_plan(node_ids) == first
