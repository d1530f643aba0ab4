"""From the signals of one generation to one cause and, where there is one, its culprit."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from everstep.service.health.limits import HangLimits
from everstep.workers.contract.reports import ErrorKind, Phase, RankProgress, TrainerError, TrainerExit


class Cause(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"
    CORRUPTION = "corruption"
    NON_FINITE = "non_finite"
    OUT_OF_MEMORY = "out_of_memory"
    USER_ERROR = "user_error"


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


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    summary: str
    rank: int | None = None
    node_id: str | None = None
    step: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    unnoticed_seconds: float = 0  # from the fault to its diagnosis


_CAUSES = {
    ErrorKind.CORRUPTION: Cause.CORRUPTION,
    ErrorKind.DAMAGED_STATE: Cause.CORRUPTION,
    ErrorKind.DEVICE: Cause.CRASH,
    ErrorKind.NON_FINITE: Cause.NON_FINITE,
    ErrorKind.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
    ErrorKind.EXCEPTION: Cause.USER_ERROR,
}
# A victim may speak before the culprit's agent does.
_VICTIM_GRACE_SECONDS = 2.0


def diagnose(signals: Signals, limits: HangLimits) -> Diagnosis | None:
    """Name the first cause. Ranks that only lost their peer are victims."""
    return (
        _find_lost_node(signals)
        or _find_crash(signals)
        or _find_error(signals)
        or _find_broken_link(signals)
        or _find_hang(signals, limits)
    )


def _find_lost_node(signals: Signals) -> Diagnosis | None:
    if not signals.lost_nodes:
        return None
    node_id, how = next(iter(signals.lost_nodes.items()))
    ranks = [rank for rank, node in enumerate(signals.rank_nodes) if node == node_id]
    evidence = {"ranks": ranks, "lost_nodes": dict(signals.lost_nodes)}
    only_rank = ranks[0] if len(ranks) == 1 else None
    summary, silent_seconds = f"node {node_id[:8]} was lost: {how}", signals.lost_nodes_silent_seconds
    return Diagnosis(Cause.NODE_LOST, summary, only_rank, node_id, evidence=evidence, unnoticed_seconds=silent_seconds)


def _find_crash(signals: Signals) -> Diagnosis | None:
    victims = {error.rank for error in signals.errors if error.kind is ErrorKind.COMMUNICATION}
    # NCCL's watchdog aborts a rank that has lost its peer, so an abort is the last to be blamed.
    exits = sorted(signals.exits, key=lambda ended: ended.status == -signal.SIGABRT)
    for ended in exits:
        if ended.rank not in victims:
            how = f"exited with status {ended.status}" if ended.status >= 0 else f"was ended by {_name(-ended.status)}"
            node_id, evidence = signals.rank_nodes[ended.rank], {"exit_status": ended.status}
            return Diagnosis(Cause.CRASH, f"rank {ended.rank} {how}", ended.rank, node_id, evidence=evidence)
    return None


def _find_error(signals: Signals) -> Diagnosis | None:
    error = next((error for error in signals.errors if error.kind in _CAUSES), None)
    if error is None:
        return None
    cause, evidence = _CAUSES[error.kind], {"error": error.summary, "traceback": error.traceback}
    if error.kind in (ErrorKind.NON_FINITE, ErrorKind.DAMAGED_STATE):  # found by this rank, but not of its making
        return Diagnosis(cause, error.summary, step=error.step, evidence={"error": error.summary})
    summary = f"rank {error.rank} {'found that' if cause is Cause.CORRUPTION else 'raised'} {error.summary}"
    return Diagnosis(cause, summary, error.rank, signals.rank_nodes[error.rank], error.step, evidence)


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
    ranks = [rank for rank in signals.progress if rank.phase is not Phase.FINISHED]
    if len(signals.progress) < len(signals.rank_nodes) or not ranks:
        return None
    stopped = [rank for rank in ranks if rank.stopped]
    idle_seconds = min(rank.idle_seconds for rank in stopped or ranks)
    if idle_seconds < (limits.stopped_seconds if stopped else max(map(limits.of_rank, ranks))):
        return None
    roots = stopped or [rank for rank in ranks if rank.waiting_for is None]
    evidence = {"ranks": {str(rank.rank): _doing(rank) for rank in [*roots, *ranks][:64]}}
    if len(roots) == 1:
        root = roots[0]
        summary = f"rank {root.rank} made no progress for {root.idle_seconds:.0f} s: it is {_doing(root)}"
        return Diagnosis(
            Cause.HANG, summary, root.rank, signals.rank_nodes[root.rank], root.step, evidence, idle_seconds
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
