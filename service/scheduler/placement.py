"""Which devices one job would take. Nothing here changes the ledger."""

from collections.abc import Sequence

from everstep.service.planner.hardware import Node, by_rack, rack_crossings, whole_pipelines_first
from everstep.service.planner.layouts import fewest_devices
from everstep.service.planner.node_classes import classes_of
from everstep.service.planner.plainest import pace_of
from everstep.service.planner.search import Plan, plan_within
from everstep.service.scheduler.candidates import Candidates, dearest_first, sound
from everstep.service.scheduler.claims import Claim, count_of, devices_of
from everstep.service.scheduler.cluster import Cluster
from everstep.service.scheduler.ledger import Ledger

Nodes = tuple[Node, ...]  # in the cluster's order, and empty where nothing fits

WORTHWHILE_GAIN = 1.05


def fit(cluster: Cluster, claim: Claim, ranked: Sequence[Node], limit: int | None = None) -> Nodes:
    """On the first of `ranked`. Slow devices are replaced or dropped only if the job gains by it."""
    chosen = plan_within(claim.demand, ranked, limit)
    if chosen and _slowdown(claim, chosen.nodes) > 1:
        other = plan_within(claim.demand, sound(claim, ranked), limit)
        if other and _pace(claim, other) * WORTHWHILE_GAIN < _pace(claim, chosen):
            chosen = other
    # The controller will see them in the cluster's order, in which it must use them all.
    while chosen:
        granted = cluster.shares(devices_of(chosen.nodes))
        chosen = plan_within(claim.demand, granted)
        if chosen and chosen.layout.devices == count_of(granted):
            return granted
    return ()


def fit_smallest(cluster: Cluster, claim: Claim, ranked: Sequence[Node], limit: int) -> Nodes:
    fewest = fewest_devices(claim.demand, classes_of(ranked))
    return fit(cluster, claim, ranked, fewest) if fewest and fewest <= limit else ()


def place_to_start(ledger: Ledger, claim: Claim, only_idle: bool = False) -> Nodes:
    """At its smallest, and where it has room to grow."""
    cluster, limit = ledger.cluster, ledger.quota_left(claim.owner)
    fewest, own = cluster.fewest(claim), _own(ledger, claim)
    if min(limit, ledger.vacancies(cluster.scope(claim.demand)) + count_of(own)) < fewest:
        return ()
    candidates = Candidates(ledger, claim, own, only_idle)
    wanted = min(limit, cluster.most(claim))
    nodes = fit(cluster, claim, candidates.first(fewest, wanted), fewest)
    nodes = nodes or fit_smallest(cluster, claim, candidates.all(wanted), limit)
    return nodes if own or not nodes else _with_whole_pipelines(cluster, claim, nodes, candidates)


def place_anew(ledger: Ledger, claim: Claim, limit: int, only_idle: bool = False) -> Nodes:
    """On up to `limit` devices, keeping those that it has."""
    candidates = Candidates(ledger, claim, _own(ledger, claim), only_idle)
    return fit(ledger.cluster, claim, candidates.first(limit, limit), limit)


def place_spares(ledger: Ledger, claim: Claim, nodes: Nodes, limit: int, only_held: bool = False) -> Nodes:
    """Each can stand in for any of `nodes`. They have `limit` devices at most."""
    share, used = max(len(node.devices) for node in nodes), {node.id for node in nodes}
    wanted = min(claim.demand.spares, limit // share)
    if wanted <= 0:
        return ()
    own = _own(ledger, claim)
    ranked = dearest_first(claim, own) if only_held else Candidates(ledger, claim, own, only_idle=True).all(share)
    large_enough = [node for node in sound(claim, ranked) if node.id not in used and len(node.devices) >= share]
    return ledger.cluster.shares((node.id, name) for node in large_enough[:wanted] for name in node.devices[:share])


def pace_on(claim: Claim, nodes: Nodes) -> float:
    """The time of a step on nodes that `fit` gave."""
    chosen = plan_within(claim.demand, nodes)
    assert chosen
    return _pace(claim, chosen)


def _pace(claim: Claim, chosen: Plan) -> float:
    return pace_of(claim.demand, chosen.layout) * _slowdown(claim, chosen.nodes)


def _slowdown(claim: Claim, nodes: Sequence[Node]) -> float:
    return max(claim.slowdowns.get(device, 1) for device in devices_of(nodes)) if claim.slowdowns else 1


def _own(ledger: Ledger, claim: Claim) -> list[Node]:
    held = devices_of(ledger.left_to(ledger.held[claim.job_id], claim))
    scope = ledger.cluster.scope(claim.demand)
    return [node for node in ledger.cluster.shares(held | ledger.target(claim).devices) if node.id in scope.node_ids]


def _with_whole_pipelines(cluster: Cluster, claim: Claim, nodes: Nodes, candidates: Candidates) -> Nodes:
    """Two nodes from each of two racks are better than three and one, if a pipeline takes two."""

    def crossings(option: Nodes) -> tuple[int, int]:
        chosen = plan_within(claim.demand, option)
        assert chosen
        pipeline_devices = chosen.layout.devices // chosen.layout.dp
        return rack_crossings(chosen.nodes, pipeline_devices), pipeline_devices

    before, pipeline_devices = crossings(nodes)
    if not before:
        return nodes
    size, zones = count_of(nodes), {node.zone for node in nodes}
    racks = by_rack(node for node in sound(claim, candidates.all(size)) if node.zone in zones)
    other = fit(cluster, claim, whole_pipelines_first(racks.values(), pipeline_devices), size)
    return other if other and crossings(other)[0] < before and pace_on(claim, other) <= pace_on(claim, nodes) else nodes
