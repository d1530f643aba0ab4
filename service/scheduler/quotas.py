"""Brings owners whose quota was lowered back within it."""

from everstep.service.scheduler import reasons
from everstep.service.scheduler.ledger import NOTHING, Ledger
from everstep.service.scheduler.squeeze import Squeeze


def enforce_quotas(ledger: Ledger) -> None:
    """Spares go first, then elastic jobs shrink. If that is too little, the lowest and youngest jobs yield.

    A script that cannot be started again yields last.
    """
    for owner in [owner for owner in ledger.quotas if ledger.quota_left(owner) < 0]:
        jobs = [claim for claim in ledger.placed() if claim.owner == owner]
        jobs.sort(key=lambda claim: (not claim.must_stay, -claim.priority, claim.queued_at))
        mark, left, leaving = ledger.mark(), ledger.quotas[owner], []
        _squeeze_into_quota(ledger, owner)
        for claim in jobs:
            if (size := ledger.target(claim).size) <= left:
                left -= size
            else:
                leaving.append(claim)
        if leaving:
            ledger.undo(mark)
            for claim in leaving:
                ledger.assign(claim, NOTHING)
                ledger.yielding[claim.job_id] = reasons.yields_for_quota(claim, ledger.quotas[owner])
            _squeeze_into_quota(ledger, owner)


def _squeeze_into_quota(ledger: Ledger, owner: str) -> None:
    if jobs := [claim for claim in ledger.placed() if claim.owner == owner]:
        squeeze = Squeeze(ledger, owner, ledger.cluster.scope(jobs[0].demand), jobs)
        while ledger.quota_left(owner) < 0 and squeeze.tighten(0):
            pass
        squeeze.give_back()
