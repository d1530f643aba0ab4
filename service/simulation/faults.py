"""What goes wrong and when, the signals that each fault gives, and when the real diagnosis names it."""

import bisect
import random
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from everstep.service.health.diagnosis import Diagnosis, Signals, diagnose
from everstep.service.health.limits import HangLimits, find_silent
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal
from everstep.workers.contract.reports import ErrorKind, Group, Phase, RankProgress, TrainerError, TrainerExit

DAY_SECONDS = 86400
MOST_FAULTS = 100_000
MOST_DAYS = 3650


class Kind(StrEnum):
    DEVICE = "device"  # NVML reports it
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"  # a node's links fail, and its agent still answers
    NODE_LOST = "node_lost"  # without notice, and with its memory
    CORRUPTION = "corruption"  # a GPU keeps erring, and passes the known-answer test


# Table 5 of The Llama 3 Herd of Models.
LLAMA_3_MIX = {
    Kind.DEVICE: 148 + 72 + 19 + 17 + 6,  # faulty GPU, HBM3, SRAM, system processor, thermal
    Kind.CRASH: 54 + 2,  # software bug, dependency
    Kind.NODE_LOST: 32 + 3 + 3 + 2 + 2 + 2 + 2,  # maintenance, SSD, power, chassis, IO board, CPU, memory
    Kind.NETWORK: 35 + 7,  # switch or cable, NIC
    Kind.HANG: 7,  # NCCL watchdog timeouts
    Kind.CORRUPTION: 6,
}


@dataclass(frozen=True)
class Fault:
    at: float
    kind: Kind
    node: int | None = None  # None: the one at `place` among those that the job trains on
    place: float = 0  # from 0 to 1
    repair_seconds: float | None = None  # if a trace says for how long the node was away


@dataclass(frozen=True)
class History:
    faults: tuple[Fault, ...]  # in order of time
    seconds: float
    notes: tuple[str, ...] = ()


def random_history(count: int, days: float, seed: int) -> History:
    """Draws faults at independent times, with causes as near to Llama 3's shares as `count` allows."""
    if count > MOST_FAULTS:
        raise InputError(f"that makes {count:,} faults, and at most {MOST_FAULTS:,} are simulated. Give fewer days.")
    chance, seconds = random.Random(seed), days * DAY_SECONDS
    mix, offset = [kind for kind, share in LLAMA_3_MIX.items() for _ in range(share)], chance.random()
    kinds = (mix[int((index + offset) * len(mix) / count)] for index in range(count))
    faults = [Fault(chance.uniform(0, seconds), kind, place=chance.random()) for kind in kinds]
    return History(tuple(sorted(faults, key=lambda fault: fault.at)), seconds)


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
