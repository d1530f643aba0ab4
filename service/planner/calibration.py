"""Corrects the table's figures by what has been measured on the cluster itself."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from everstep.service.planner.hardware import Node
from everstep.service.planner.machines import Machine, device_of, machine_of
from everstep.service.planner.timing import LINK_SHARE, step_time
from everstep.service.planner.workload import Workload
from everstep.workers.contract.layout import Layout

_SPEED_RANGE = 1 / 64, 64.0
_HALVINGS = 24


@dataclass(frozen=True)
class Measured:
    """Rates are for a second. None leaves the table's figure."""

    matmul_flops: float | None = None  # of large matrices, in 16 bits on a GPU and in fp32 on a CPU
    link_rate: float | None = None  # the bytes that a rank sends in a large collective within a node
    network_rate: float | None = None  # the bytes that a node sends in a large collective between nodes
    step: tuple[Layout, float] | None = None  # a layout that the job has run, and its seconds for a step


NOTHING_MEASURED = Measured()


def measured_by_doctor(checks: Sequence[Mapping[str, Any]]) -> Measured:
    """From the checks of `everstep doctor --json`. An all-reduce over several nodes goes at the network's pace."""
    flops = [check["flops_per_second"] for check in checks if check.get("flops_per_second")]
    measured = Measured(matmul_flops=statistics.median(flops) if flops else None)
    for check in checks:
        if check.get("check") == "all_reduce" and (rate := check.get("bytes_per_second")):
            measured = replace(measured, network_rate=rate) if check["nodes"] > 1 else replace(measured, link_rate=rate)
    return measured


def as_measured(nodes: Sequence[Node]) -> Machine:
    """With what `everstep doctor` has found on them."""

    def middle(figures: Iterable[float | None]) -> float | None:
        return statistics.median(known) if (known := list(filter(None, figures))) else None

    machine = machine_of(nodes)
    flops = middle(node.matmul_flops for node in nodes if node.matmul_flops and device_of(node) == machine.device)
    rates = middle(node.link_rate for node in nodes), middle(node.network_rate for node in nodes)
    return _with_figures(machine, Measured(flops, *rates))


def calibrated(machine: Machine, work: Workload, measured: Measured) -> Machine:
    machine = _with_figures(machine, measured)
    return _explaining(machine, work, *measured.step) if measured.step else machine


def _with_figures(machine: Machine, measured: Measured) -> Machine:
    device = machine.device
    if measured.matmul_flops:
        peak_flops = device.flops if machine.has_gpus else device.fp32_flops
        machine = replace(machine, speed=measured.matmul_flops / peak_flops / device.matmul_share)
    if measured.link_rate:
        machine = replace(machine, device=replace(device, link_rate=measured.link_rate / LINK_SHARE))
    if measured.network_rate:
        machine = replace(machine, network_rate=measured.network_rate / LINK_SHARE)
    return machine


def _explaining(machine: Machine, work: Workload, layout: Layout, seconds: float) -> Machine:
    """With kernels of the speed that gives that step. One time cannot also tell of the network."""
    slow, fast = _SPEED_RANGE
    for _ in range(_HALVINGS):
        machine = replace(machine, speed=(slow * fast) ** 0.5)
        is_too_slow = step_time(work, machine, layout).total > seconds
        slow, fast = (machine.speed, fast) if is_too_slow else (slow, machine.speed)
    return machine
