"""Takes devices from running jobs: for a waiting job that then fits, or for a lowered quota."""

import bisect
from collections.abc import Sequence

from everstep.service.scheduler import reasons
from everstep.service.scheduler.claims import Claim, Grant
from everstep.service.scheduler.ledger import NOTHING, Ledger
from everstep.service.scheduler.placement import Nodes, place_to_start
from everstep.service.scheduler.shrinking import Shrinker


def find_room(ledger: Ledger, claim: Claim, suspendable: Sequence[Claim]) -> list[Claim] | None:
    """Gives the job a target, and returns those that must yield to it. None, with nothing changed, if it cannot fit."""
    if nodes := place_to_start(ledger, claim, only_idle=True) or place_to_start(ledger, claim):
        ledger.assign(claim, Grant(nodes))
        return []
    mark, shrinker = ledger.mark(), _shrink_for(ledger, claim)
    if shrinker.at_most() + _gain(ledger, claim, suspendable) < _lacking(ledger, claim):
        return None
    victims: list[Claim] = []
    if not (nodes := _tighten_until_it_fits(ledger, claim, shrinker)):
        victims = _choose_victims(ledger, claim, suspendable)
        ledger.undo(mark)
        if not victims:
            return None
        for victim in victims:
            ledger.assign(victim, NOTHING)
        shrinker = _shrink_for(ledger, claim)
        if not (nodes := place_to_start(ledger, claim) or _tighten_until_it_fits(ledger, claim, shrinker)):
            ledger.undo(mark)
            return None
    ledger.assign(claim, Grant(nodes))
    shrinker.give_back()
    return victims


def _shrink_for(ledger: Ledger, claim: Claim) -> Shrinker:
    donors = [other for other in ledger.placed() if other.priority <= claim.priority]
    return Shrinker(ledger, claim.owner, ledger.cluster.scope(claim.demand), donors)


def _tighten_until_it_fits(ledger: Ledger, claim: Claim, shrinker: Shrinker) -> Nodes:
    """The right number of devices may be in the wrong places, so each try takes more."""
    at_least = 1
    while shrinker.tighten(ledger.cluster.fewest(claim), at_least):
        if nodes := place_to_start(ledger, claim):
            return nodes
        at_least *= 2
    return ()


def _lacking(ledger: Ledger, claim: Claim) -> int:
    """At least this many devices must come free."""
    closed = sum((node.id, name) in ledger.closed for node in ledger.held[claim.job_id] for name in node.devices)
    return ledger.cluster.fewest(claim) - ledger.vacancies(ledger.cluster.scope(claim.demand)) - closed


def _gain(ledger: Ledger, claim: Claim, victims: Sequence[Claim]) -> int:
    scope = ledger.cluster.scope(claim.demand)
    return sum(ledger.count_in(victim, scope) for victim in victims)


def _choose_victims(ledger: Ledger, claim: Claim, suspendable: Sequence[Claim]) -> list[Claim]:
    """Scripts that cannot be started again make up only what all the other jobs together leave lacking."""
    others = [other for other in suspendable if not other.must_stay]
    if victims := _fewest(ledger, claim, others, ()):
        return victims
    scripts = _fewest(ledger, claim, [other for other in suspendable if other.must_stay], others)
    return scripts and [*_fewest(ledger, claim, others, scripts), *scripts]


def _fewest(ledger: Ledger, claim: Claim, suspendable: Sequence[Claim], given: Sequence[Claim]) -> list[Claim]:
    """Of the lowest priorities that suffice with `given`: the largest, so that they are few, and none needlessly."""

    def suffice(chosen: Sequence[Claim]) -> bool:
        victims = [*given, *chosen]
        if _gain(ledger, claim, victims) < _lacking(ledger, claim):
            return False
        mark = ledger.mark()
        for victim in victims:
            ledger.assign(victim, NOTHING)
        nodes = place_to_start(ledger, claim)
        ledger.undo(mark)
        return bool(nodes)

    if given and suffice([]):
        return []
    priorities = sorted({other.priority for other in suspendable})
    up_to_each = ([other for other in suspendable if other.priority <= highest] for highest in priorities)
    candidates = next(filter(suffice, up_to_each), [])
    candidates.sort(key=lambda other: (-_gain(ledger, claim, [other]), other.priority, -other.queued_at))
    cheapest_first = sorted(candidates, key=lambda other: (other.priority, ledger.target(other).size, -other.queued_at))
    if one := next((other for other in cheapest_first if suffice([other])), None):
        return [one]
    count = bisect.bisect_left(range(len(candidates)), True, key=lambda count: suffice(candidates[:count]))
    victims = candidates[:count]
    for victim in reversed(candidates[:count]):
        if suffice(rest := [other for other in victims if other is not victim]):
            victims = rest
    return victims


def enforce_quotas(ledger: Ledger) -> None:
    """Spares go first, then elastic jobs shrink. If that is too little, the lowest and youngest jobs yield.

    A script that cannot be started again yields last.
    """
    for owner in [owner for owner in ledger.quotas if ledger.quota_left(owner) < 0]:
        jobs = [claim for claim in ledger.placed() if claim.owner == owner]
        jobs.sort(key=lambda claim: (not claim.must_stay, -claim.priority, claim.queued_at))
        mark, left, leaving = ledger.mark(), ledger.quotas[owner], []
        _shrink_into_quota(ledger, owner)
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
            _shrink_into_quota(ledger, owner)


def _shrink_into_quota(ledger: Ledger, owner: str) -> None:
    if jobs := [claim for claim in ledger.placed() if claim.owner == owner]:
        shrinker = Shrinker(ledger, owner, ledger.cluster.scope(jobs[0].demand), jobs)
        while ledger.quota_left(owner) < 0 and shrinker.tighten(0):
            pass
        shrinker.give_back()
