"""Runs all-reduces: between neighbours first, so that a bad node is named and left out of the one over all."""

from collections.abc import Mapping, Sequence

from everstep.service.doctor.examiners import Examiners
from everstep.service.doctor.findings import Check, Finding, Status
from everstep.service.doctor.link_findings import (
    Outcome,
    blamed,
    bytes_per_second,
    in_rounds,
    judge_all_reduce,
    judge_pairs,
    verdict_on,
)
from everstep.service.health.links import Link, links_to_test
from everstep.service.planner.hardware import Node
from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.probes import AllReduce, Failure

_MEETING_SECONDS = 6.0
_MEETING_SECONDS_PER_RANK = 0.25
_TIMEOUT_SECONDS = {"CPU": 10.0, "GPU": 60.0}  # NCCL is slow to start
_TIMEOUT_SECONDS_PER_RANK = 1.0
_CALL_SECONDS = 20.0


def check_collectives(examiners: Examiners, nodes: Sequence[Node]) -> list[Finding]:
    """`nodes` have only their healthy devices."""
    links = _measure_links(examiners, {node.id: node.with_devices(node.devices[:1]) for node in nodes})
    findings = list(judge_pairs(links, {node.id: node.address for node in nodes}))
    verdict, unfit = verdict_on(links), {*blamed(links), *examiners.lost}
    left_out = [node.id for node in nodes if node.id in unfit]
    rest = [node for node in nodes if node.id not in left_out]
    if any(not bytes_per_second(links[pair]) for pair in verdict.bad_links if not set(pair) & set(left_out)):
        return [*findings, Finding(Check.ALL_REDUCE, Status.SKIPPED, "It cannot work while those links fail.")]
    if sum(len(node.devices) for node in rest) < 2:
        return [*findings, Finding(Check.ALL_REDUCE, Status.SKIPPED, "It needs two idle, healthy devices.")]
    return [*findings, judge_all_reduce(_all_reduce(examiners, [rest])[0], left_out)]


def _measure_links(examiners: Examiners, nodes: Mapping[str, Node]) -> dict[Link, Outcome]:
    def measure(pairs: Sequence[Link]) -> dict[Link, Outcome]:
        groups = [[nodes[node_id] for node_id in pair] for pair in pairs]
        return dict(zip(pairs, _all_reduce(examiners, groups), strict=True))

    links: dict[Link, Outcome] = {}
    for pairs in in_rounds(links_to_test(list(nodes))):
        links |= measure(pairs)
    # One slow measurement may be chance.
    for pairs in in_rounds([pair for pair in verdict_on(links).bad_links if bytes_per_second(links[pair])]):
        for pair, outcome in measure(pairs).items():
            links[pair] = max(links[pair], outcome, key=bytes_per_second)
    return links


def _all_reduce(examiners: Examiners, groups: Sequence[Sequence[Node]]) -> list[Outcome]:
    """One in each group, all at once. No node is in two."""
    addresses = examiners.call("open_rendezvous", {group[0].id: () for group in groups}, _CALL_SECONDS)
    orders: dict[str, tuple[AllReduce, list[RankAssignment]]] = {}
    for group in (group for group in groups if not isinstance(addresses[group[0].id], Failure)):
        count = sum(len(node.devices) for node in group)
        meeting_seconds = _MEETING_SECONDS + _MEETING_SECONDS_PER_RANK * count
        timeout_seconds = _TIMEOUT_SECONDS[group[0].resource] + _TIMEOUT_SECONDS_PER_RANK * min(count, 120)
        order, ranks = AllReduce(count, addresses[group[0].id], meeting_seconds, timeout_seconds), iter(range(count))
        orders |= {node.id: (order, [RankAssignment(next(ranks), device) for device in node.devices]) for node in group}
    longest_seconds = max((order.meeting_seconds + order.timeout_seconds for order, _ in orders.values()), default=0)
    answers = addresses | examiners.call("all_reduce", orders, longest_seconds + _CALL_SECONDS)
    examiners.call("end_probes", dict.fromkeys(orders, ()), _CALL_SECONDS)
    outcomes: list[Outcome] = []
    for group in groups:
        by_node = {node: answers.get(node.id, Failure("had no rendezvous", is_victim=True)) for node in group}
        outcomes.append(
            {
                (node.id, device): answer if isinstance(answer, Failure) else answer[device]
                for node, answer in by_node.items()
                for device in node.devices
            }
        )
    return outcomes
