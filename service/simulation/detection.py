"""Gives each kind of fault its signals, and finds when the real diagnosis names it.

All sound ranks give the same signals, so one of them stands for all.
"""

import bisect
from typing import NamedTuple

from everstep.service.health.diagnosis import Diagnosis, Signals, diagnose
from everstep.service.health.limits import HangLimits, find_silent
from everstep.service.simulation.faults import Kind
from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal
from everstep.workers.contract.reports import ErrorKind, Group, Phase, RankProgress, TrainerError, TrainerExit

_SOUND = "sound"
_CULPRIT = 0


class Detection(NamedTuple):
    seconds: float
    diagnosis: Diagnosis


def detect(kind: Kind, node: int, step: int, limits: HangLimits) -> Detection:
    """Returns the diagnosis and its delay. `step` is the one under way or, for corruption, the one replayed."""

    def diagnosis_after(seconds: float) -> Diagnosis | None:
        return diagnose(_signals(kind, str(node), step, seconds), limits)

    enough = 1  # agents report each second
    while not (diagnosis := diagnosis_after(enough)):
        enough *= 2
    sooner = range(enough // 2 + 1, enough)
    return Detection(
        sooner.start + bisect.bisect_left(sooner, True, key=lambda at: bool(diagnosis_after(at))), diagnosis
    )


def _signals(kind: Kind, node_id: str, step: int, seconds: float) -> Signals:
    nodes = node_id, _SOUND
    if kind is Kind.DEVICE:
        return Signals(nodes, gpu_reports=[(_CULPRIT, GpuReport(node_id, "GPU", 0, GpuSignal.UNCORRECTED_ECC, 1))])
    if kind is Kind.CRASH:
        return Signals(nodes, exits=[TrainerExit(0, _CULPRIT, 0, status=1)])
    if kind is Kind.CORRUPTION:
        error = TrainerError(0, _CULPRIT, 0, step, ErrorKind.MISMATCH, "a replay differs", suspects=(_CULPRIT,))
        return Signals(nodes, errors=[error])
    if kind is Kind.NODE_LOST:
        silent = find_silent({node_id: seconds, _SOUND: 0}, starting=())
        return Signals(nodes, dict.fromkeys(silent, "its agent is silent"), lost_nodes_silent_seconds=seconds)
    waits = None if kind is Kind.HANG else Group.DP, Group.DP
    progress = [RankProgress(0, rank, step, Phase.COMPUTING, group, seconds, False) for rank, group in enumerate(waits)]
    return Signals(nodes, progress=progress)
