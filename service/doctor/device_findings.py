"""Judges each device: its answers, its speed among its like, and what NVML says of it."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence

from everstep.service.doctor.findings import Check, Finding, Status
from everstep.service.health import xids
from everstep.service.planner.hardware import Node
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.probes import DeviceSpeed, Failure

_SLOW_SHARE = 0.8  # healthy GPUs of one model differ by up to a tenth


def judge_devices(results: Mapping[tuple[str, str], DeviceSpeed | Failure]) -> Iterator[Finding]:
    """`results` is by node id and device. Cores are not compared, as they share their machine with anything."""
    speeds = collections.defaultdict(list)
    for result in results.values():
        if isinstance(result, DeviceSpeed):
            speeds[result.model].append(result.flops_per_second)
    usual = {model: statistics.median_high(flops) for model, flops in speeds.items()}
    for (node_id, device), result in results.items():
        if isinstance(result, Failure):
            message = f"The process on it {result.problem}. {_fix(node_id)}"
            yield Finding(Check.DEVICE, Status.FAILED, message, node_id, device)
            continue
        status, share = Status.OK, result.flops_per_second / usual[result.model]
        message = f"{result.model}: right answers, and {_speed(result.flops_per_second)}."
        if RankAssignment(0, device).on_gpu and share < _SLOW_SHARE:
            status = Status.WARNING
            message += (
                f" That is {share:.0%} of what its like do, and a job goes at its slowest device's pace. "
                "Check its cooling, its power limit and what else runs on it, with nvidia-smi."
            )
        yield Finding(Check.DEVICE, status, message, node_id, device, dataclasses.asdict(result))


def judge_gpu_reports(node: Node, reports: Sequence[GpuReport] | Failure) -> Iterator[Finding]:
    if isinstance(reports, Failure):
        yield Finding(Check.NVML, Status.FAILED, f"Asking NVML {reports.problem}. {_fix(node.id)}", node.id)
        return
    for device in node.devices:
        own = [report for report in reports if report.device == device]
        status, message = Status.OK, "NVML reports nothing wrong."
        if own:
            status, message = Status.WARNING, f"NVML reports: {'; '.join(map(xids.describe, own))}."
        if any(map(xids.is_hardware, own)):
            status, message = Status.FAILED, f"{message} {_fix(node.id)}"
        yield Finding(Check.NVML, status, message, node.id, device)


def judge_held(holders: Mapping[tuple[str, str], str]) -> Iterator[Finding]:
    for (node_id, device), holder in sorted(holders.items()):
        yield Finding(Check.DEVICE, Status.SKIPPED, f"It is held by {holder}.", node_id, device)


def _fix(node_id: str) -> str:
    return f"Run `everstep drain {node_id[:8]}`, and reboot the node. If it fails again, replace the device."


def _speed(flops_per_second: float) -> str:
    scale, unit = (1e12, "TFLOP/s") if flops_per_second >= 1e12 else (1e9, "GFLOP/s")
    return f"{flops_per_second / scale:,.0f} {unit}"
