"""What node labels and GPU names do to plans, placement and the autoscaler's bundles."""

import dataclasses
import pickle
from collections import Counter

import pytest

from everstep.service.cluster import nodes as node_list
from everstep.service.planner.hardware import cpu_node, gpu_node
from everstep.service.planner.labels import names_gpu
from everstep.service.planner.search import NoLayoutError, plan
from everstep.service.runs.demand import demand_of
from everstep.service.scheduler.allocation import Claim, allocate
from everstep.service.scheduler.autoscaling import Bundle, wanted_devices
from everstep.service.scheduler.claims import Shares
from everstep.service.spec.schema import ResourcesSpec
from everstep.workers.agent.gpus import Gpu
from everstep.workers.contract.config import Precision
from tests.support.scheduling_world import SHAPE, World, cluster, demand
from tests.support.specs import tiny_spec

MEBIBYTES = {
    "NVIDIA A100-SXM4-40GB": 40960,
    "NVIDIA A100 80GB PCIe": 81920,
    "NVIDIA H100 80GB HBM3": 81559,
    "NVIDIA H100 NVL": 95830,
    "NVIDIA H200": 143771,
    "NVIDIA GH200 480GB": 97871,
    "NVIDIA B200": 183359,
    "NVIDIA A10": 23028,
    "NVIDIA GeForce RTX 4090": 24564,
}
GPU_NODES = [gpu_node(name, "", [Gpu("GPU-0", size << 20, True, name)], 1 << 40) for name, size in MEBIBYTES.items()]


def labelled(node_id, labels, count=1):
    return cpu_node(node_id, "", count, 1 << 34, labels)


def racked(*racks):
    """Each is its zone's letter, its own letter and its number of nodes."""
    return [
        labelled(f"{zone}{rack}{index}", {"ray.io/availability-zone": zone, "everstep.io/rack": rack}, 2)
        for zone, rack, count in racks
        for index in range(int(count))
    ]


def used(wanted, nodes):
    return [node.id for node in plan(wanted, nodes).nodes]


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("a100-40gb", ["NVIDIA A100-SXM4-40GB"]),
        ("a100-80gb", ["NVIDIA A100 80GB PCIe"]),
        ("A100", ["NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe"]),
        ("h100-80gb", ["NVIDIA H100 80GB HBM3"]),
        ("h200", ["NVIDIA H200"]),
        ("b200", ["NVIDIA B200"]),
        ("a10-24gb", ["NVIDIA A10"]),
        ("rtx-4090", ["NVIDIA GeForce RTX 4090"]),
    ],
)
def test_gpu_is_matched_by_name_and_memory(gpu, expected):
    assert used(demand(1, None, gpu=gpu), GPU_NODES) == expected


def test_gpu_without_a_name_is_matched_by_rays_label():
    node = gpu_node("a", "", [Gpu("GPU-0", 80 << 30, True)], 1 << 40, {"ray.io/accelerator-type": "A100"})
    assert used(demand(1, gpu="a100-80gb"), [node]) == ["a"]


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({}, ["plain", "spot", "team"]),
        ({"spot": "only"}, ["spot"]),
        ({"spot": "never"}, ["plain", "team"]),
        ({"labels": {"team": "a"}}, ["spot", "team"]),
        ({"labels": {"team": "a"}, "spot": "never"}, ["team"]),
        ({"labels": {"team": "b"}}, r"no node matches resources.labels \(team=b\)"),
        ({"gpu": "h200"}, r"no node matches resources.gpu \(h200\). The nodes have no GPUs"),
        ({"spot": "only", "devices": 2}, r"1 can be had on nodes that match resources.spot \(only\)"),
    ],
)
def test_spec_fields_choose_the_nodes_or_are_named_in_the_refusal(tmp_path, resources, expected):
    spec = tiny_spec(tmp_path).model_copy(update={"resources": ResourcesSpec(**resources)})
    wanted = demand_of(spec, SHAPE, Precision.FP32)
    spot = labelled("spot", {"ray.io/market-type": "spot", "team": "a"})
    nodes = [labelled("plain", {}), spot, labelled("team", {"team": "a"})]
    if isinstance(expected, str):
        with pytest.raises(NoLayoutError, match=expected):
            plan(wanted, nodes)
    else:
        assert [node.id for node in allocate([Claim("job", wanted)], nodes, {})["job"].nodes] == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"ray.io/market-type": "on-demand"}, ("", "", False)),
        ({"ray.io/availability-zone": "z", "everstep.io/rack": "r", "ray.io/market-type": "spot"}, ("z", "r", True)),
        ({"topology.kubernetes.io/zone": "z", "eks.amazonaws.com/capacityType": "SPOT"}, ("z", "", True)),
        ({"ray.io/gpu-domain": "r", "cloud.google.com/gke-spot": "true"}, ("", "r", True)),
    ],
)
def test_zone_rack_and_market_come_from_rays_node_list(monkeypatch, labels, expected):
    listed = {"NodeID": "a", "NodeManagerAddress": "", "Alive": True, "Resources": {"CPU": 2}, "Labels": labels}
    monkeypatch.setattr(node_list.ray, "nodes", lambda: [listed])
    [node] = node_list.NodeList().refresh()
    assert (node.zone, node.rack, node.is_spot) == expected


def test_node_and_demand_that_were_pickled_without_labels_still_plan():
    node, wanted = labelled("a", {}), demand(1)
    for value, names in [(node, ["labels", "gpu_name"]), (wanted, ["gpu", "labels", "spot"])]:
        for name in names:
            del vars(value)[name]
    assert plan(*pickle.loads(pickle.dumps((wanted, [node])))).nodes == (labelled("a", {}),)


@pytest.mark.parametrize(
    ("wanted", "racks", "expected"),
    [
        (demand(4), ["ax1", "ay4", "az2"], {"az": 2}),
        (demand(10), ["ax1", "ay4", "az2"], {"ay": 4, "ax": 1}),
        (demand(8), ["ax3", "bx2", "by2"], {"bx": 2, "by": 2}),
        (demand(8, tp=2, pp=2), ["ax3", "ay3"], {"ax": 2, "ay": 2}),
    ],
)
def test_job_and_each_pipeline_take_as_few_zones_and_racks_as_can_be(wanted, racks, expected):
    grant = allocate([Claim("job", wanted)], racked(*racks), {})["job"]
    assert Counter(node.id[:2] for node in grant.nodes) == expected


def test_ranks_are_ordered_so_that_only_the_odd_nodes_share_a_pipeline_across_racks():
    nodes = sorted(racked("ax3", "ay3"), key=lambda node: node.id[2])
    assert used(demand(12, tp=2, pp=2), nodes) == ["ax0", "ax1", "ay0", "ay1", "ax2", "ay2"]


def test_job_grows_within_its_rack():
    world = World(racked("ax4", "ay2")).start("job", demand(2))
    job = world.jobs["job"]
    job.claim = dataclasses.replace(job.claim, demand=demand(4))
    assert {node_id for node_id, _ in world.settle().jobs["job"].held} == {"ay0", "ay1"}


def test_small_jobs_fill_a_node_and_leave_the_next_whole_for_a_tp_group():
    world = World(cluster(2, 2)).start("a", demand(1)).start("b", demand(1)).start("tp", demand(2, tp=2))
    assert world.sizes()["tp"] == 2


@pytest.mark.parametrize(
    ("wanted", "quota", "sizes"),
    [
        (demand(3), 9, [1, 1, 1]),
        (demand(1, 3), 9, [1, 1, 1]),
        (demand(2, None), 9, [1, 1]),
        (demand(1, None, tp=2, pp=2), 9, [2, 2]),
        (demand(2, 8, tp=2), 5, [2, 2]),
        (demand(3, spares=2), 6, [1, 1, 1, 2]),
        (demand(3), 2, []),
        (demand(1, labels=(("team", "no such label"),)), 9, []),
    ],
)
def test_autoscaler_is_asked_for_what_a_job_names_within_its_quota(wanted, quota, sizes):
    bundles = wanted_devices([Claim("job", wanted, owner="ann")], cluster(2), Shares({"ann": quota}))
    assert bundles == [Bundle("CPU", size, {}) for size in sizes]


def test_gpu_name_with_an_absurd_size_matches_nothing():
    assert not names_gpu("9" * 5000 + "gb", "NVIDIA H100", 80 << 30)


def test_autoscaler_gets_the_total_of_jobs_that_stay():
    claims = [Claim("runs", demand(2), started_at=0), Claim("waits", demand(3)), Claim("x", demand(4), is_leaving=True)]
    assert wanted_devices(claims, [], Shares(), has_gpus=True) == [Bundle("GPU", 1, {})] * 5


@pytest.mark.parametrize(
    ("fields", "resource", "selector"),
    [
        ({"gpu": "a100-80gb"}, "GPU", {"ray.io/accelerator-type": "in(A100,A100-80G)"}),
        (
            {"gpu": "h100-80gb", "spot": "only"},
            "GPU",
            {"ray.io/accelerator-type": "in(H100)", "ray.io/market-type": "spot"},
        ),
        ({"spot": "never", "labels": (("team", "a"),)}, "CPU", {"ray.io/market-type": "!spot", "team": "a"}),
    ],
)
def test_bundles_carry_rays_label_selectors(fields, resource, selector):
    assert wanted_devices([Claim("job", demand(1, **fields))], [], Shares()) == [Bundle(resource, 1, selector)]
