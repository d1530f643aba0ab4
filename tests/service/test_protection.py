import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.planner.hardware import cpu_node
from everstep.service.planner.memory import state_bytes
from everstep.service.planner.protection import Footprint, copied_ranks, peer_of, snapshot_budget_bytes
from everstep.service.planner.search import Plan, plan
from everstep.service.planner.workload import workload_of
from everstep.service.recovery.replays import with_sampled_replays
from everstep.workers.contract.architecture import Lora
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout
from everstep.workers.processes.linux import available_memory_bytes
from everstep.workers.state.sharding import state_of
from tests.service.test_planner import LAYOUTS, LLAMA_8B, LLAMA_70B, MIXTRAL, demand, gpus, llama
from tests.support.specs import architecture


def afford_protection(shape, plan, replays=False):
    budgets = {node.id: node.snapshot_memory_bytes for node in plan.nodes}
    return Footprint(workload_of(demand(shape), on_gpus=True), plan, replays).best_level(budgets).protection


def plan_with_room(nodes, slots):
    layout = Layout(dp=nodes)
    memory_bytes = int(slots * state_bytes(architecture(), layout, 0) / 0.4)
    return Plan(layout, tuple(cpu_node(name, "", 1, memory_bytes) for name in "abc"[:nodes]))


@pytest.mark.parametrize(("nodes", "peers"), [(1, {}), (2, {"a": "b", "b": "a"}), (3, {"a": "b", "b": "c", "c": "a"})])
def test_copies_go_round_a_ring(nodes, peers):
    assert peer_of(plan_with_room(nodes, 1)) == peers


@pytest.mark.parametrize(
    ("nodes", "slots", "expected"),
    [
        (2, 1.9, Protection()),
        (2, 2.1, Protection(True)),
        (2, 3.9, Protection(True)),
        (2, 4.1, Protection(True, True, waits_for_copies=True)),
        (2, 5.1, Protection(True, True)),
        (1, 9, Protection(True)),
    ],
)
def test_protection_is_what_the_hosts_memory_affords(nodes, slots, expected):
    assert afford_protection(architecture(), plan_with_room(nodes, slots)) == expected


@pytest.mark.parametrize(
    ("nodes", "slots", "every", "kept"),
    [(1, 2.9, 9, False), (1, 3.1, 9, True), (2, 6.9, 9, False), (2, 7.1, 9, True), (2, 99, None, False)],
)
def test_verified_snapshot_is_kept_from_what_memory_is_left(nodes, slots, every, kept):
    assert afford_protection(architecture(), plan_with_room(nodes, slots), bool(every)).keeps_verified == kept


@given(st.lists(st.sampled_from("wxyz"), min_size=2, max_size=12))
def test_as_many_copies_as_can_be_go_to_another_rack_and_each_node_receives_from_one(racks):
    nodes = tuple(cpu_node(f"{rack}{index}", "", 1, 1, {"everstep.io/rack": rack}) for index, rack in enumerate(racks))
    peers = peer_of(Plan(Layout(dp=len(nodes)), nodes))
    assert sorted(peers) == sorted(peers.values()) == sorted(node.id for node in nodes)
    assert all(node_id != peer for node_id, peer in peers.items())
    largest = max(map(racks.count, racks))
    assert sum(node_id[0] == peer[0] for node_id, peer in peers.items()) == max(0, 2 * largest - len(racks))


def test_replicas_of_the_state_need_more_room_for_snapshots_and_adapters_less():
    sharded, shape = plan_with_room(3, 2.5), architecture()
    replicated = Plan(Layout(dp=3, zero=0), sharded.nodes)
    assert afford_protection(shape, sharded).snapshots
    assert not afford_protection(shape, replicated).snapshots
    assert afford_protection(dataclasses.replace(shape, lora=Lora(1, 1, ("q_proj",))), replicated).snapshots


@pytest.mark.parametrize(("shape", "nodes", "waits"), [(LLAMA_70B, 8, True), (LLAMA_8B, 2, False)])
def test_large_models_on_the_charts_nodes_survive_a_lost_node_in_memory(shape, nodes, waits):
    cluster = [dataclasses.replace(node, host_memory_bytes=512 << 30) for node in gpus(*[8] * nodes)]
    protection = afford_protection(shape, plan(demand(shape, 4096, 256), cluster), replays=True)
    assert protection.snapshots
    assert protection.peer_copies or protection.has_replicas
    assert protection.waits_for_copies == waits


@pytest.mark.parametrize(
    ("layout", "counts", "copied"),
    [
        (Layout(dp=16, shard_size=8), [8, 8], []),
        (Layout(dp=4, zero=0), [2, 2], []),
        (Layout(dp=4, zero=1), [2, 2], [0, 1, 2, 3]),
        (Layout(dp=2, tp=2, zero=0), [3, 1], [0]),
        (Layout(dp=8, shard_size=2, ep=8), [4, 4], list(range(8))),
    ],
)
def test_no_copy_is_made_of_what_another_node_holds(layout, counts, copied):
    assert sorted(copied_ranks(Plan(layout, tuple(gpus(*counts))))) == copied


def test_replicas_in_one_rack_are_still_copied_to_another():
    racks = zip("abcd", "xyxy", strict=True)
    nodes = tuple(cpu_node(name, "", 1, 1, {"everstep.io/rack": rack}) for name, rack in racks)
    assert copied_ranks(Plan(Layout(dp=2, tp=2, zero=0), nodes)) == {0, 1}


@pytest.mark.parametrize("layout", [*LAYOUTS, Layout(dp=8, pp=2, ep=2, shard_size=4), Layout(dp=4, cp=2, ep=4, zero=0)])
def test_ranks_hold_the_same_pieces_just_where_they_have_one_first_replica(layout):
    pieces = [tuple(held.piece for held in state_of(MIXTRAL, layout, rank)) for rank in range(layout.devices)]
    assert [pieces.index(own) for own in pieces] == list(map(layout.first_replica, range(layout.devices)))


def test_offloaded_state_and_other_programs_take_their_memory_from_the_snapshots():
    node = dataclasses.replace(gpus(1)[0], host_memory_bytes=300 * 10**9)
    assert afford_protection(LLAMA_8B, Plan(Layout(), (node,))).snapshots
    assert not afford_protection(LLAMA_8B, Plan(Layout(offload="cpu"), (node,))).snapshots
    budgets = [snapshot_budget_bytes(node, free) for free in (None, 290 * 10**9, 100 << 30)]
    assert budgets == [240 * 10**9, 240 * 10**9, 94 << 30]


@pytest.mark.parametrize(("limit", "expected"), [("max", 8192), ("5000", 2300), ("50000", 8192)])
def test_free_memory_is_the_least_of_the_machines_and_the_containers(tmp_path, limit, expected):
    stat = "file 999\ninactive_file 100\nactive_file 200\n"
    files = {"memory.max": limit, "memory.current": "3000", "memory.stat": stat}
    files = {f"sys/fs/cgroup/{name}": files[name] for name in files}
    files["proc/meminfo"] = "MemFree: 1\nMemAvailable: 8 kB"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory_bytes(tmp_path) == expected


@pytest.mark.parametrize(
    ("shape", "layout", "rows", "every", "passes"),
    [
        (llama(16384, 53248, 126, 128), Layout(dp=128, tp=8, pp=16), 2048, 125, 5),
        (LLAMA_8B, Layout(dp=8), 512, 25, 2),
        (LLAMA_8B, Layout(dp=8), 16, 250, 0),
    ],
)
def test_samples_replace_replays_only_where_they_are_cheaper(shape, layout, rows, every, passes):
    protection = with_sampled_replays(Protection(replay_every_steps=250), shape, layout, rows)
    assert (protection.replay_every_steps, protection.sample_passes) == (every, passes)


@pytest.mark.parametrize(("zero", "frozen_bytes_a_weight"), [(2, 0), (3, 2)])
def test_offloaded_frozen_weights_and_teachers_take_from_the_room_for_snapshots(zero, frozen_bytes_a_weight):
    def frozen(shape, but_layer=None):
        weights = tuple(dataclasses.replace(one, is_trained=one.layer == but_layer) for one in shape.weights)
        return dataclasses.replace(shape, weights=weights)

    student, teacher = frozen(LLAMA_8B, but_layer=31), frozen(LLAMA_70B, but_layer=-1)
    work = dataclasses.replace(workload_of(demand(student), on_gpus=True), teacher=teacher)
    footprint = Footprint(work, Plan(Layout(dp=2, zero=zero, offload="cpu"), tuple(gpus(1, 1))), replays=False)
    each = [12 if one.is_trained else frozen_bytes_a_weight for one in (*student.weights, *teacher.weights)]
    total = sum(size * one.size for size, one in zip(each, (*student.weights, *teacher.weights), strict=True))
    assert footprint.offloaded_bytes("n0") == pytest.approx(total / 2)
