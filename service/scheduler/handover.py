"""From targets to grants: a job gets its target only once no other job holds any of it."""

import sys
from collections import Counter

from everstep.service.scheduler import reasons
from everstep.service.scheduler.candidates import dearest_first
from everstep.service.scheduler.claims import Claim, Grant, count_of, devices_of
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.placement import Nodes, fit, place_spares


class Handover:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._held_by_owner = Counter[str]()
        for job_id, nodes in ledger.held.items():
            self._held_by_owner[ledger.claims[job_id].owner] += count_of(nodes)

    def to_running(self, claim: Claim, as_it_is: Grant) -> Grant:
        """A job that grows trains on until all of its new devices are free, and so restarts once."""
        ledger, target = self._ledger, self._ledger.target(claim)
        if self._can_have(claim, target.nodes):
            return self._grant(claim, target.nodes)
        left = dearest_first(claim, ledger.left_to(as_it_is.nodes, claim))
        return Grant(fit(ledger.cluster, claim, left, target.size) or as_it_is.nodes)

    def to_admitted(self, claim: Claim) -> Grant:
        ledger, target = self._ledger, self._ledger.target(claim)
        if self._can_have(claim, target.nodes):
            return self._grant(claim, target.nodes)
        # Others shrink within a step, which is worth waiting for, but a save can take long.
        holders = self._other_holders(claim, target.nodes)
        if any(ledger.claims[job_id].is_leaving or job_id in ledger.yielding for job_id in holders.values()):
            idle = ledger.cluster.shares(devices_of(target.nodes).difference(holders))
            if (nodes := fit(ledger.cluster, claim, idle)) and self._can_have(claim, nodes):
                self._count(claim, count_of(nodes))
                return Grant(nodes)
        held = ledger.held[claim.job_id]
        kept = ledger.cluster.shares(devices_of(held) & target.devices) if claim.is_saved else held
        return Grant(kept, reasons.BEING_FREED)

    def to_blocked(self, claim: Claim, shortage: str) -> Grant:
        """Its nodes stay warm for it, unless another job may need them. Two that wait would block each other."""
        ledger = self._ledger
        is_over_quota = self._quota_left(claim) < 0
        lets_go = claim.is_saved and (len(ledger.claims) > 1 or is_over_quota)
        return Grant(() if lets_go else ledger.held[claim.job_id], shortage)

    def _grant(self, claim: Claim, nodes: Nodes) -> Grant:
        """Spares come from what no job trains on, and no job waits for its own."""
        ledger, size = self._ledger, count_of(nodes)
        spares: Nodes = ()
        if claim.demand.spares:
            ledger.assign(claim, Grant(nodes))
            room_now = count_of(ledger.held[claim.job_id]) + max(0, self._quota_left(claim)) - size
            spares = place_spares(ledger, claim, nodes, min(room_now, ledger.quota_left(claim.owner)))
            ledger.assign(claim, Grant(nodes, spares=spares))
        self._count(claim, size + count_of(spares))
        return Grant(nodes, spares=spares)

    def _can_have(self, claim: Claim, nodes: Nodes) -> bool:
        more = count_of(nodes) - count_of(self._ledger.held[claim.job_id])
        return more <= max(0, self._quota_left(claim)) and not self._other_holders(claim, nodes)

    def _other_holders(self, claim: Claim, nodes: Nodes) -> dict[tuple[str, str], str]:
        holders = self._ledger.holders
        if nodes == self._ledger.held[claim.job_id]:
            return {}
        return {one: holders[one] for one in devices_of(nodes) if holders.get(one, claim.job_id) != claim.job_id}

    def _quota_left(self, claim: Claim) -> int:
        """Devices count until they are let go."""
        return self._ledger.quotas.get(claim.owner, sys.maxsize) - self._held_by_owner[claim.owner]

    def _count(self, claim: Claim, granted: int) -> None:
        self._held_by_owner[claim.owner] += max(0, granted - count_of(self._ledger.held[claim.job_id]))
