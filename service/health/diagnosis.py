"""Turns the signals of one generation into one cause and, where there is one, its culprit."""

import dataclasses
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from everstep.service.domain.events import Cause
from everstep.service.health.limits import HangLimits
from everstep.service.health.xids import describe, is_hardware
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.reports import ErrorKind, Phase, RankProgress, TrainerError, TrainerExit
from everstep.workers.contract.snapshots import Address


class Distrust(IntEnum):
    """Says which state a fault puts in doubt."""

    NONE = auto()
    SOURCE = auto()  # what the generation was to resume from
    UNVERIFIED = auto()  # all since the last step that a replay confirmed


@dataclass(frozen=True)
class Signals:
    """Exits and errors are in the order in which they were heard."""

    rank_nodes: Sequence[str]
    lost_nodes: Mapping[str, str] = field(default_factory=dict)  # how each was lost
    exits: Sequence[TrainerExit] = ()
    errors: Sequence[TrainerError] = ()
    progress: Sequence[RankProgress] = ()
    seconds_since_first_error: float = 0
    all_heard_since_first_error: bool = False
    lost_nodes_silent_seconds: float = 0
    gpu_reports: Sequence[tuple[int, GpuReport]] = ()  # each with the rank that trains on that GPU
    snapshot_holders: Mapping[Address, str] = field(default_factory=dict)  # their nodes, if the source is a snapshot


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    summary: str
    rank: int | None = None
    node_id: str | None = None
    step: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    unnoticed_seconds: float = 0  # from the fault to its diagnosis
    distrust: Distrust = Distrust.NONE
    clears_device: bool = False  # the signals show that the culprit's device is not the cause


WRONG_RESULTS = (ErrorKind.MISMATCH, ErrorKind.WRONG_ANSWER)
_OWN_CAUSES = {
    ErrorKind.WRONG_ANSWER: Cause.DEVICE,
    ErrorKind.CORRUPTION: Cause.CORRUPTION,
    ErrorKind.DEVICE: Cause.CRASH,
    ErrorKind.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
    ErrorKind.EXCEPTION: Cause.USER_ERROR,
}
# A victim may speak before the culprit's agent does.
_VICTIM_GRACE_SECONDS = 2.0
# In the other phases a rank may wait for storage, its agent or the compiler.
_PHASES_ON_DEVICE = (Phase.STARTING, Phase.COMPUTING, Phase.UPDATING, Phase.EVALUATING, Phase.WORKING)


def diagnose(signals: Signals, limits: HangLimits) -> Diagnosis | None:
    """Name the first cause. Ranks that only lost their peer are victims."""
    found = (
        _find_bad_gpu(signals)
        or _find_lost_node(signals)
        or _find_crash(signals)
        or _find_error(signals)
        or _find_broken_link(signals)
        or _find_hang(signals, limits)
    )
    if found is None:
        return None
    if seen := [describe(report) for rank, report in signals.gpu_reports if rank == found.rank]:
        found = dataclasses.replace(found, evidence={**found.evidence, "nvml": seen})
    # Whichever fault is named, a wrong result has been seen.
    if any(error.kind in WRONG_RESULTS for error in signals.errors):
        found = dataclasses.replace(found, distrust=Distrust.UNVERIFIED)
    return found


def diagnose_gpu(report: GpuReport, rank: int | None) -> Diagnosis:
    summary = f"NVML reports {describe(report)} on {report.device} of node {report.node_id[:8]}"
    return Diagnosis(Cause.DEVICE, summary, rank, report.node_id, evidence={"nvml": [describe(report)]})


def _find_bad_gpu(signals: Signals) -> Diagnosis | None:
    return next((diagnose_gpu(report, rank) for rank, report in signals.gpu_reports if is_hardware(report)), None)


def _find_lost_node(signals: Signals) -> Diagnosis | None:
    if not signals.lost_nodes:
        return None
    node_id = next(iter(signals.lost_nodes))
    return diagnose_lost_node(node_id, signals.lost_nodes, signals.rank_nodes, signals.lost_nodes_silent_seconds)


def diagnose_lost_node(
    node_id: str, lost_nodes: Mapping[str, str], rank_nodes: Sequence[str], silent_seconds: float
) -> Diagnosis:
    ranks = [rank for rank, node in enumerate(rank_nodes) if node == node_id]
    evidence = {"ranks": ranks, "lost_nodes": dict(lost_nodes)}
    summary, only_rank = f"node {node_id[:8]} was lost: {lost_nodes[node_id]}", ranks[0] if len(ranks) == 1 else None
    return Diagnosis(Cause.NODE_LOST, summary, only_rank, node_id, evidence=evidence, unnoticed_seconds=silent_seconds)


def _find_crash(signals: Signals) -> Diagnosis | None:
    victims = {error.rank for error in signals.errors if error.kind is ErrorKind.COMMUNICATION}
    # NCCL's watchdog aborts a rank that has lost its peer, so an abort is the last to be blamed.
    exits = sorted(signals.exits, key=lambda ended: ended.status == -signal.SIGABRT)
    for ended in exits:
        if ended.rank not in victims:
            how = f"exited with status {ended.status}" if ended.status >= 0 else f"was ended by {_name(-ended.status)}"
            node_id, evidence = signals.rank_nodes[ended.rank], {"exit_status": ended.status}
            cause = Cause.OUT_OF_MEMORY if ended.out_of_memory else Cause.CRASH
            why = ", as the kernel had no memory left" if ended.out_of_memory else ""
            summary = f"rank {ended.rank} {how}{why}"
            is_shared = len({other.rank for other in exits if other.status == ended.status} - victims) > 1
            return Diagnosis(cause, summary, ended.rank, node_id, evidence=evidence, clears_device=is_shared)
    return None


def _find_error(signals: Signals) -> Diagnosis | None:
    error = next((error for error in signals.errors if error.kind is not ErrorKind.COMMUNICATION), None)
    if error is None:
        return None
    if error.kind is ErrorKind.DAMAGED_STATE:
        return _damaged_source(signals, error)
    if error.kind not in _OWN_CAUSES:
        return _joint_finding(signals, error)
    cause, evidence = _OWN_CAUSES[error.kind], {"error": error.summary, "traceback": error.traceback}
    summary = f"rank {error.rank} {'found that' if cause in (Cause.CORRUPTION, Cause.DEVICE) else 'raised'} "
    alike = {other.rank for other in signals.errors if other.kind is error.kind}
    is_shared = cause is Cause.CRASH and error.step > 0 and len(alike) > 1
    node_id = signals.rank_nodes[error.rank]
    return Diagnosis(cause, summary + error.summary, error.rank, node_id, error.step, evidence, clears_device=is_shared)


def _damaged_source(signals: Signals, error: TrainerError) -> Diagnosis:
    """The rank that reads a snapshot did not damage it. The node that held it did."""
    node_id = rank = None
    if signals.snapshot_holders and error.suspects:
        node_id = signals.snapshot_holders[error.holder] if error.holder else signals.rank_nodes[error.rank]
        is_readers_own = error.holder is None and error.suspects == (error.rank,)
        rank = error.rank if is_readers_own else None
    evidence = {"error": error.summary}
    return Diagnosis(Cause.CORRUPTION, error.summary, rank, node_id, error.step, evidence, distrust=Distrust.SOURCE)


def _joint_finding(signals: Signals, error: TrainerError) -> Diagnosis:
    """Diagnoses an error that all ranks raise. It says nothing of the rank that was heard first."""
    nodes = {signals.rank_nodes[rank] for rank in error.suspects}
    rank = error.suspects[0] if len(error.suspects) == 1 else None
    evidence: dict[str, Any] = {"error": error.summary, "suspects": list(error.suspects[:64])}
    cause = Cause.CORRUPTION if error.kind is ErrorKind.MISMATCH else Cause.NON_FINITE
    if cause is Cause.NON_FINITE:
        evidence["repeats"] = error.kind is ErrorKind.NON_FINITE
    summary = error.summary if rank is None else f"{error.summary}, and the fault began on rank {rank}"
    return Diagnosis(cause, summary, rank, nodes.pop() if len(nodes) == 1 else None, error.step, evidence)


def _find_broken_link(signals: Signals) -> Diagnosis | None:
    waited = signals.seconds_since_first_error
    if not (signals.errors and signals.all_heard_since_first_error and waited >= _VICTIM_GRACE_SECONDS):
        return None
    first = signals.errors[0]
    evidence = {"errors": {str(error.rank): error.summary for error in signals.errors[:16]}}
    summary = f"rank {first.rank} lost touch with the others, and none of them failed: {first.summary}"
    return Diagnosis(Cause.NETWORK, summary, evidence=evidence, unnoticed_seconds=waited)


def _find_hang(signals: Signals, limits: HangLimits) -> Diagnosis | None:
    """A hang soon stalls every rank. Its root is the one that is not waiting for another."""
    unfinished = (rank for rank in signals.progress if rank.phase is not Phase.FINISHED)
    if len(signals.progress) < len(signals.rank_nodes) or not (first := next(unfinished, None)):
        return None
    if first.idle_seconds < limits.of_rank(first) and not any(rank.stopped for rank in signals.progress):
        return None  # the usual case, in one pass
    ranks = [first, *unfinished]
    stopped = [rank for rank in ranks if rank.stopped]
    idle_seconds = min(rank.idle_seconds for rank in stopped or ranks)
    if idle_seconds < (limits.stopped_seconds if stopped else max(map(limits.of_rank, ranks))):
        return None
    fewest = min(rank.collectives for rank in ranks)  # a job's own code marks no wait, but is in a later collective
    roots = stopped or [rank for rank in ranks if rank.waiting_for is None and rank.collectives == fewest]
    if not roots and idle_seconds < limits.network_seconds:
        return None
    evidence = {"ranks": {str(rank.rank): _doing(rank) for rank in [*roots, *ranks][:64]}}
    if len(roots) == 1:
        root = roots[0]
        summary = f"rank {root.rank} made no progress for {root.idle_seconds:.0f} s: it is {_doing(root)}"
        node_id, is_cleared = signals.rank_nodes[root.rank], root.stopped or root.phase not in _PHASES_ON_DEVICE
        return Diagnosis(
            Cause.HANG, summary, root.rank, node_id, root.step, evidence, idle_seconds, clears_device=is_cleared
        )
    nodes = {signals.rank_nodes[root.rank] for root in roots}
    summary = f"{len(roots)} ranks made no progress" if roots else "every rank has waited for the others"
    return Diagnosis(
        Cause.HANG if roots else Cause.NETWORK,
        f"{summary} for {idle_seconds:.0f} s",
        node_id=nodes.pop() if len(nodes) == 1 else None,
        evidence=evidence,
        unnoticed_seconds=idle_seconds,
    )


def _doing(rank: RankProgress) -> str:
    activity = f"waiting for its {rank.waiting_for.name} group" if rank.waiting_for else rank.phase.name.lower()
    return f"{'stopped by a signal while ' if rank.stopped else ''}{activity} at step {rank.step}"


def _name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
