"""Serves the queue. A job that does not fit lets later ones pass, which yield to it once that makes it fit."""

from collections.abc import Mapping, Sequence

from everstep.service.scheduler import reasons
from everstep.service.scheduler.claims import Claim
from everstep.service.scheduler.devices import count_of
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.preemption import find_room
from everstep.service.scheduler.queue import has_overtaken, in_turn


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self.shortages: dict[str, str] = {}
        self.overtook: dict[str, frozenset[str]] = {}  # of the jobs that were given a target
        self.overtaken: set[str] = set()
        self._ledger = ledger
        self._blocked: list[Claim] = []  # by other jobs' devices, and not by a quota or the cluster's size

    def serve(self, waiting: Sequence[Claim], usage: Mapping[str, float]) -> None:
        cluster, hopeful = self._ledger.cluster, []
        for claim in waiting:
            quota = self._ledger.quotas.get(claim.owner)
            if not cluster.can_fit(claim):
                self.shortages[claim.job_id] = reasons.never_fits(cluster, claim)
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
