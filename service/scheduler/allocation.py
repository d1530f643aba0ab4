"""Shares the cluster's devices out. A pass decides who is to have what, and grants as much of that as is free."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from everstep.service.planner.hardware import Node
from everstep.service.planner.ranking import WORTHWHILE_GAIN
from everstep.service.scheduler import reasons
from everstep.service.scheduler.admission import Admission
from everstep.service.scheduler.claims import Claim, Devices, Grant, Shares, Standing, count_of, devices_of, shares_of
from everstep.service.scheduler.closures import Closures
from everstep.service.scheduler.deviceless import place_deviceless
from everstep.service.scheduler.growth import grow
from everstep.service.scheduler.ledger import Cluster, Ledger
from everstep.service.scheduler.placement import Nodes, dearest_first, fit, pace_on, place_anew, place_spares
from everstep.service.scheduler.preemption import enforce_quotas
from everstep.service.scheduler.restrictions import Bar, Restriction, usable, without

__all__ = ["Claim", "Devices", "Grant", "Standing", "allocate", "devices_of", "shares_of"]

_NO_SHARES = Shares()


def allocate(
    claims: Sequence[Claim],
    nodes: Sequence[Node],
    holdings: Mapping[str, Devices],
    shares: Shares = _NO_SHARES,
    now: float = 0,
    restrictions: Collection[Restriction] = (),
) -> dict[str, Grant]:
    """`holdings` is what each job has reserved now, the jobs of other services included."""
    own = {claim.job_id for claim in claims}
    closures = Closures(nodes, restrictions, {key: devices for key, devices in holdings.items() if key not in own})
    # A cordoned device counts as taken: only a job that has it may keep it.
    nodes, holdings = usable(nodes, restrictions), {**holdings, Bar.CORDONED: closures.cordoned}
    grants = place_deviceless([claim for claim in claims if claim.demand.is_deviceless], nodes, closures)
    with_devices = [claim for claim in claims if claim.job_id not in grants]
    grants |= _share_devices(with_devices, nodes, holdings, shares, now, closures)
    return {claim.job_id: grants[claim.job_id] for claim in claims}


def _share_devices(
    claims: Sequence[Claim],
    nodes: Sequence[Node],
    holdings: Mapping[str, Devices],
    shares: Shares,
    now: float,
    closures: Closures,
) -> dict[str, Grant]:
    ledger = Ledger(claims, Cluster(nodes), holdings, shares.quotas)
    running = {claim.job_id: grant for claim in claims if (grant := _as_it_is(ledger, claim))}
    for claim in claims:
        if claim.job_id in running and not claim.is_leaving:
            ledger.assign(claim, running[claim.job_id])
    waiting = {claim.job_id: claim for claim in claims if claim.job_id not in running and not claim.is_leaving}

    enforce_quotas(ledger)
    admission = Admission(ledger, closures)
    admission.serve(list(waiting.values()), shares.usage)
    for claim in ledger.placed():
        if (claim.unreachable or claim.slowdowns) and not claim.must_stay:
            _replace_bad_devices(ledger, claim)
    grow(ledger)

    handover, grants = Handover(ledger), {}
    for claim in sorted(claims, key=lambda claim: -claim.priority):
        if claim.is_leaving or claim.job_id in ledger.yielding:
            grant = _until_it_has_left(ledger, claim, running.get(claim.job_id))
        elif claim.job_id in running:
            grant = handover.to_running(claim, running[claim.job_id])
        elif claim.job_id in admission.shortages:
            grant = handover.to_blocked(claim, admission.shortages[claim.job_id])
        else:
            grant = handover.to_admitted(claim)
        standing, eviction = _standing(claim, admission, waiting, now), closures.eviction(claim.in_use)
        grants[claim.job_id] = dataclasses.replace(grant, standing=standing, eviction=eviction)
    return grants


def _as_it_is(ledger: Ledger, claim: Claim) -> Grant | None:
    """None if it cannot train on what it holds. Without a controller it waits its turn, whatever it still holds."""
    if claim.is_saved and claim.started_at is None:
        return None
    scope = ledger.cluster.scope(claim.demand)
    held = [node for node in ledger.held[claim.job_id] if node.id in scope.node_ids]
    if not (nodes := fit(ledger.cluster, claim, dearest_first(claim, held))):
        return None
    return Grant(nodes, spares=place_spares(ledger, claim, nodes, count_of(held), only_held=True))


def _replace_bad_devices(ledger: Ledger, claim: Claim) -> None:
    """Only with idle ones: no other job is disturbed for it."""

    def out_of_reach(nodes: Nodes) -> int:
        return count_of(node for node in nodes if node.id in claim.unreachable)

    old = ledger.target(claim).nodes
    if not (new := place_anew(ledger, claim, count_of(old), only_idle=True)) or new == old:
        return
    is_nearer = count_of(new) == count_of(old) and out_of_reach(new) < out_of_reach(old)
    if is_nearer or pace_on(claim, new) * WORTHWHILE_GAIN < pace_on(claim, old):
        ledger.assign(claim, Grant(new))


def _until_it_has_left(ledger: Ledger, claim: Claim, as_it_is: Grant | None) -> Grant:
    spares = as_it_is.spares if as_it_is else ()
    nodes = tuple(without(ledger.held[claim.job_id], devices_of(spares)))
    return Grant(nodes, spares=spares, must_yield=ledger.yielding.get(claim.job_id))


def _standing(claim: Claim, admission: Admission, waiting: Collection[str], now: float) -> Standing:
    overtook = frozenset(job_id for job_id in claim.standing.overtook if job_id in waiting)
    if claim.job_id not in waiting:
        return Standing(waits_since=None, overtook=overtook)
    due_at, is_admitted = claim.standing.due_at, claim.job_id in admission.overtook
    if due_at is None and (is_admitted or claim.job_id in admission.overtaken):
        due_at = now
    waits_since = now if claim.standing.waits_since is None else claim.standing.waits_since
    return Standing(waits_since, due_at, overtook | admission.overtook[claim.job_id] if is_admitted else frozenset())


class Handover:
    """Turns targets into grants: a job gets its target only once no other job holds any of it."""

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
