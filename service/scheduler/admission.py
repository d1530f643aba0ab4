"""Serves the queue. A job that does not fit lets later ones pass, which yield to it once that makes it fit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from everstep.service.scheduler import reasons
from everstep.service.scheduler.claims import Claim, count_of, devices_of
from everstep.service.scheduler.closures import Closures
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.preemption import find_room

# What an owner has now, or has further up the queue, counts as if it had been used for this long.
_HORIZON_SECONDS = 3600.0


def in_turn(ledger: Ledger, waiting: Sequence[Claim], usage: Mapping[str, float]) -> list[Claim]:
    """Within a priority, jobs that are due come first, and then those that have lost devices while they ran."""
    by_age = sorted(waiting, key=lambda claim: (-claim.priority, claim.queued_at))
    due_at = _due_times(by_age)
    devices = Counter[str]()
    for claim in ledger.placed():
        devices[claim.owner] += ledger.target(claim).size
    turns = {}
    for claim in by_age:
        used = usage.get(claim.owner, 0) + devices[claim.owner] * _HORIZON_SECONDS
        fairness = (claim.started_at is None, used) if due_at[claim.job_id] == math.inf else (False, 0)
        turns[claim.job_id] = -claim.priority, due_at[claim.job_id], fairness, claim.queued_at
        devices[claim.owner] += ledger.cluster.fewest(claim)
    return sorted(by_age, key=lambda claim: turns[claim.job_id])


def has_overtaken(running: Claim, waiting: Claim) -> bool:
    """Among one owner's jobs the order is by age alone, so it needs no record."""
    is_younger = running.owner == waiting.owner and running.queued_at > waiting.queued_at
    waits_since = waiting.standing.waits_since
    came_meanwhile = waits_since is not None and (running.started_at or 0) >= waits_since
    has_passed = (is_younger and came_meanwhile) or waiting.job_id in running.standing.overtook
    return has_passed and running.priority == waiting.priority and running.may_restart


def _due_times(by_age: Sequence[Claim]) -> dict[str, float]:
    """A job that is due takes its owner's older ones along, as it would have to yield to them at once."""
    earliest: dict[tuple[str, int], float] = {}
    due_at = {}
    for claim in reversed(by_age):
        line, own = (claim.owner, claim.priority), claim.standing.due_at
        due_at[claim.job_id] = earliest[line] = min(earliest.get(line, math.inf), math.inf if own is None else own)
    return due_at


class Admission:
    def __init__(self, ledger: Ledger, closures: Closures) -> None:
        self.shortages: dict[str, str] = {}
        self.overtook: dict[str, frozenset[str]] = {}  # of the jobs that were given a target
        self.overtaken: set[str] = set()
        self._ledger, self._closures = ledger, closures
        self._blocked: list[Claim] = []  # by other jobs' devices, and not by a quota or the cluster's size

    def serve(self, waiting: Sequence[Claim], usage: Mapping[str, float]) -> None:
        cluster, hopeful = self._ledger.cluster, []
        for claim in waiting:
            quota = self._ledger.quotas.get(claim.owner)
            if not cluster.most(claim):
                self.shortages[claim.job_id] = reasons.does_not_fit(self._closures, claim)
            elif quota is not None and cluster.fewest(claim) > quota:
                self.shortages[claim.job_id] = reasons.never_fits_quota(claim, cluster.fewest(claim), quota)
            else:
                hopeful.append(claim)
        for claim in in_turn(self._ledger, hopeful, usage):
            self._serve(claim)

    def _serve(self, claim: Claim) -> None:
        ledger, cluster = self._ledger, self._ledger.cluster
        scope, fewest = cluster.scope(claim.demand), cluster.fewest(claim)
        rivals = [other for other in self._blocked if scope.overlaps(cluster.scope(other.demand))]
        running = [other for other in ledger.placed() if other.job_id not in self.overtook]
        suspendable = [other for other in running if other.priority < claim.priority or has_overtaken(other, claim)]
        if claim.has_yielded:  # perhaps so that a script need not
            suspendable = [other for other in suspendable if not other.must_stay]
        if self._quota_at_best(claim, suspendable) < fewest:
            self.shortages[claim.job_id] = reasons.waits_for_quota(claim, fewest, ledger.quotas[claim.owner])
            return
        if any(other.priority == claim.priority for other in rivals):  # it would have to pass on what it won
            suspendable = [other for other in suspendable if other.priority < claim.priority]
        victims = None if _would_starve(claim, rivals) else find_room(ledger, claim, suspendable)
        if victims is None:
            if self._closures.shut_out(claim, devices_of(ledger.held[claim.job_id])):
                self.shortages[claim.job_id] = reasons.does_not_fit(self._closures, claim)
            else:
                self.shortages[claim.job_id] = reasons.waits_for_devices(claim, fewest, is_first=not rivals)
            self._blocked.append(claim)
            return
        ledger.yielding |= {victim.job_id: reasons.yields_to(victim, claim) for victim in victims}
        self._note_overtaking(claim, [other for other in rivals if other.priority == claim.priority])

    def _note_overtaking(self, claim: Claim, ahead: Sequence[Claim]) -> None:
        """Only each owner's first job becomes due, or one small job would fix the order of the whole queue."""
        firsts = {other.owner: other for other in reversed(ahead)}
        due = [other for other in ahead if other.standing.due_at is not None]
        passed = frozenset(other.job_id for other in (*firsts.values(), *due))
        self.overtook[claim.job_id] = passed
        self.overtaken |= passed

    def _quota_at_best(self, claim: Claim, suspendable: Sequence[Claim]) -> int:
        """With all that the owner's other jobs could be made to give."""
        ledger, gone = self._ledger, {other.job_id for other in suspendable}
        left = ledger.quota_left(claim.owner)
        for other in ledger.placed() if claim.owner in ledger.quotas else ():
            if other.owner == claim.owner and other.priority <= claim.priority:
                target, kept = ledger.target(other), 0 if other.job_id in gone else ledger.cluster.fewest(other)
                left += count_of(target.spares) + max(0, target.size - kept)
        return left


def _would_starve(claim: Claim, rivals: Sequence[Claim]) -> bool:
    """A script that cannot be started again never yields to a job that it overtook, so it passes none that is due."""
    due = (other for other in rivals if other.standing.due_at is not None and other.priority == claim.priority)
    is_new = not claim.may_restart and claim.started_at is None
    return is_new and any(other.job_id not in claim.standing.overtook for other in due)
