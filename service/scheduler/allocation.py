"""Shares the cluster's devices out. A pass decides who is to have what, and grants as much of that as is free."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from everstep.service.planner.hardware import Node
from everstep.service.scheduler.admission import Admission
from everstep.service.scheduler.candidates import dearest_first
from everstep.service.scheduler.claims import Claim, Devices, Grant, Shares, Standing, count_of, devices_of, shares_of
from everstep.service.scheduler.cluster import Cluster
from everstep.service.scheduler.growth import grow
from everstep.service.scheduler.handover import Handover
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.placement import WORTHWHILE_GAIN, Nodes, fit, pace_on, place_anew, place_spares
from everstep.service.scheduler.preemption import enforce_quotas
from everstep.service.scheduler.restrictions import without

__all__ = ["Claim", "Devices", "Grant", "Standing", "allocate", "devices_of", "shares_of"]

_NO_SHARES = Shares()


def allocate(
    claims: Sequence[Claim],
    nodes: Sequence[Node],
    holdings: Mapping[str, Devices],
    shares: Shares = _NO_SHARES,
    now: float = 0,
) -> dict[str, Grant]:
    """`holdings` is what each job has reserved now, the jobs of other services included."""
    ledger = Ledger(claims, Cluster(nodes), holdings, shares.quotas)
    running = {claim.job_id: grant for claim in claims if (grant := _as_it_is(ledger, claim))}
    for claim in claims:
        if claim.job_id in running and not claim.is_leaving:
            ledger.assign(claim, running[claim.job_id])
    waiting = {claim.job_id: claim for claim in claims if claim.job_id not in running and not claim.is_leaving}

    enforce_quotas(ledger)
    admission = Admission(ledger)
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
        grants[claim.job_id] = dataclasses.replace(grant, standing=_standing(claim, admission, waiting, now))
    return {claim.job_id: grants[claim.job_id] for claim in claims}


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
