"""GPU listing, and the division of a machine into nodes, against a fake NVML."""

import os
import time
from types import SimpleNamespace

import pynvml
import pytest

from everstep.service.cluster import machine
from everstep.service.cluster.machine import divide_machine
from everstep.workers.agent.gpus import used_memory_bytes, visible_gpus, wait_for_memory
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.cgroups import MemoryGroup

UUIDS = ["GPU-aa10", "GPU-aa21", "GPU-bb32", "GPU-cc43"]


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    cards = [
        SimpleNamespace(uuid=uuid, capability=capability, total=gigabytes << 30, has_mig=0)
        for uuid, capability, gigabytes in zip(UUIDS, [(9, 0), (8, 0), (7, 5), (10, 0)], [80, 40, 16, 180], strict=True)
    ]
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: cards[index] or fail(pynvml.NVML_ERROR_GPU_IS_LOST),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: f"NVIDIA X{card.total >> 30}",
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMigMode": lambda card: [card.has_mig] * 2,
        "nvmlDeviceGetMemoryInfo": lambda card: card,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cards


def fail(code):
    raise pynvml.NVMLError(code)


def visible():
    return [UUIDS.index(gpu.uuid) for gpu in visible_gpus()]


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ("", []),
        ("-1", []),
        ("3, 1", [1, 3]),
        ("GPU-cc43,GPU-aa10", [0, 3]),
        ("GPU-b,0,", [0, 2]),
        ("0,2,-1,1", [0, 2]),
    ],
)
def test_only_the_gpus_that_cuda_would_see_are_listed(monkeypatch, allowed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert visible() == expected


@pytest.mark.parametrize(
    ("allowed", "sliced", "lost", "cause"),
    [
        ("MIG-1a2b", [0], [], "only MIG slices"),
        ("1", [1], [], "only MIG slices"),
        (None, [0, 1, 2, 3], [], "only MIG slices"),
        (None, [], [0, 1, 2, 3], "none of them answers"),
        ("GPU-aa", [], [], "is GPU-aa, which names no GPU"),
        ("7", [], [], "is 7, which names no GPU"),
    ],
)
def test_machine_whose_gpus_cannot_be_used_does_not_train_on_cpus(cards, monkeypatch, allowed, sliced, lost, cause):
    if allowed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    for index in sliced:
        cards[index].has_mig = 1
    for index in lost:
        cards[index] = None
    with pytest.raises(InputError, match=cause):
        divide_machine(None, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert divide_machine(None, 1)[0].devices == ("cpu:0",)


def test_gpu_that_is_cut_into_slices_is_left_out_beside_whole_ones(cards, caplog):
    cards[2].has_mig = 1
    assert visible() == [0, 1, 3]
    assert "GPU 2 is left out, as it is cut into MIG slices" in caplog.text


def test_bf16_follows_the_compute_capability():
    assert [gpu.has_bf16 for gpu in visible_gpus()] == [True, True, False, True]


def test_node_is_named_for_its_smallest_gpu():
    assert [node.gpu_name for node in divide_machine(2, 2)] == ["NVIDIA X40", "NVIDIA X16"]


def test_lost_gpu_does_not_hide_or_renumber_the_others(cards, monkeypatch, caplog):
    cards[1] = None
    assert visible() == [0, 2, 3]
    assert "GPU 1 is left out" in caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert visible() == [2]


def test_each_node_gets_its_own_gpus_and_is_as_weak_as_its_weakest():
    facts = [(list(node.devices), node.gpu_memory_bytes >> 30, node.has_bf16) for node in divide_machine(2, None)]
    assert facts == [(UUIDS[:2], 40, True), (UUIDS[2:], 16, False)]
    assert [list(node.devices) for node in divide_machine(None, None)] == [UUIDS]


@pytest.mark.parametrize(("nodes", "each"), [(5, None), (None, 5), (2, 3)])
def test_more_gpus_than_the_machine_has_are_refused(nodes, each):
    with pytest.raises(InputError, match="this machine has 4"):
        divide_machine(nodes, each)


@pytest.mark.parametrize(
    ("nodes", "each", "expected"), [(None, None, [6]), (2, None, [3, 3]), (7, None, [1] * 7), (2, 8, [8, 8])]
)
def test_without_a_driver_the_cores_are_divided(monkeypatch, nodes, each, expected):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    assert [len(node.devices) for node in divide_machine(nodes, each)] == expected


def test_nodes_share_the_containers_memory_limit(monkeypatch, tmp_path):
    for name, limit in (("unlimited", "max\n"), ("limited", "1000000\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(limit)
    groups = [MemoryGroup(tmp_path / name, False) for name in ("unlimited", "limited", "absent")]
    monkeypatch.setattr(machine, "memory_groups", lambda: groups)
    assert [node.host_memory_bytes for node in divide_machine(2, None)] == [450_000, 450_000]


def test_agent_waits_until_a_gpus_memory_is_back_but_not_for_ever(monkeypatch):
    gigabytes = [1, 70, 30, 1, 70]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda _: SimpleNamespace(used=gigabytes.pop(0) << 30))
    before = used_memory_bytes(["cpu:0", UUIDS[0]])
    wait_for_memory(before, deadline=time.monotonic() + 60)
    assert gigabytes == [70]
    with pytest.raises(TimeoutError, match=UUIDS[0]):
        wait_for_memory(before, deadline=0)
