"""The devices that jobs ask for by number, in the terms of Ray's autoscaler."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from everstep.service.domain.settings import WorkerGroup
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node, matching
from everstep.service.planner.labels import ACCELERATOR, MARKET, SPOT, first_value, ray_accelerator_types
from everstep.service.planner.layouts import classes_of, fewest_devices
from everstep.service.scheduler.claims import Claim, Shares, by_node
from everstep.workers.contract.layout import ceil_div


class Headroom:
    """With no groups, there is no known limit."""

    def __init__(self, groups: Sequence[WorkerGroup]) -> None:
        self._groups = groups
        self._nodes = [Counter({group.devices: group.max_nodes}) for group in groups]  # how many have so many free

    def take(self, bundles: int, size: int, selector: Mapping[str, str], in_lots_of: int = 1) -> int:
        """As many as fit, in whole lots."""
        if not self._groups:
            return bundles // in_lots_of * in_lots_of
        pools = [
            free for group, free in zip(self._groups, self._nodes, strict=True) if _selects(selector, group.labels)
        ]
        room = sum(devices // size * nodes for free in pools for devices, nodes in free.items())
        taken = left = min(bundles, room) // in_lots_of * in_lots_of
        for free in pools:
            while left and (fitting := [devices for devices, nodes in free.items() if nodes and devices >= size]):
                devices = min(fitting)
                each = min(left, devices // size)
                nodes = min(free[devices], left // each)
                free[devices] -= nodes
                free[devices - each * size] += nodes
                left -= each * nodes
        return taken


def _selects(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    def holds(wanted: str, value: str | None) -> bool:
        if wanted.startswith("!"):
            return not holds(wanted[1:], value)
        return value in (wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted])

    return all(holds(wanted, labels.get(key)) for key, wanted in selector.items())


_LABEL_WORD = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9_.-]{0,61}[a-zA-Z0-9])?")
_MOST_DEVICES_A_JOB = 65536  # each may be a bundle, and a spec may name any number
_PLENTY_OF_NODES = 2048


@dataclass(frozen=True)
class Bundle:
    """`count` devices on one node. `labels` is a label selector of Ray's."""

    resource: str
    count: int
    labels: Mapping[str, str]


def wanted_devices(
    claims: Sequence[Claim],
    nodes: Sequence[Node],
    shares: Shares,
    has_gpus: bool = False,
    groups: Sequence[WorkerGroup] = (),
    barred_devices: int = 0,
) -> list[Bundle]:
    """The total, with what jobs hold already. Quotas and groups go to minimums first, then growth, then spares."""
    has_gpus = has_gpus or any(node.gpu_memory_bytes for node in nodes)
    claims = [claim for claim in claims if not (claim.demand.is_deviceless and matching(claim.demand, nodes))]
    staying = sorted(
        (claim for claim in claims if not claim.is_leaving and _can_be_labels(claim.demand)),
        key=lambda claim: (-claim.priority, claim.started_at is None, claim.queued_at),
    )
    asked, of_job, headroom, bundles = Counter[str](), Counter[str](), Headroom(groups), list[Bundle]()

    def take(claim: Claim, devices: int, size: int, lot: int) -> None:
        """In bundles of `size`, and whole lots of `lot` devices."""
        room = shares.quotas.get(claim.owner, math.inf) - asked[claim.owner]
        if (devices := int(min(devices, room, _MOST_DEVICES_A_JOB))) >= lot:
            selector = _selector(claim.demand, nodes)
            count = headroom.take(devices // size, size, selector, lot // size)
            bundles.extend([Bundle("GPU" if has_gpus or claim.demand.gpu else "CPU", size, selector)] * count)
            asked[claim.owner] += count * size
            of_job[claim.job_id] += count * size

    for claim in staying:
        least = _least_devices(claim, nodes)
        take(claim, least, claim.demand.tp or 1, least)
    admitted = [claim for claim in staying if of_job[claim.job_id]]
    if admitted:  # Ray takes them for capacity
        bundles += [Bundle("GPU" if has_gpus else "CPU", 1, {})] * headroom.take(barred_devices, 1, {})
    for claim in admitted:
        more = (claim.demand.max_devices or 0) - of_job[claim.job_id]
        take(claim, more, claim.demand.tp or 1, claim.demand.replica_devices)
    for claim in (claim for claim in admitted if claim.demand.spares):
        size = _spare_size(claim, of_job[claim.job_id], nodes)
        take(claim, claim.demand.spares * size, size, size)
    return bundles


def _least_devices(claim: Claim, nodes: Sequence[Node]) -> int:
    """For want of memory, a job that waits may need more than its minimum of the nodes that the cluster has."""
    demand, least = claim.demand, claim.demand.min_devices
    if not (demand.is_fixed or claim.in_use) and (classes := classes_of(matching(demand, nodes))):
        plenty = max(classes, key=lambda run: (run.gpu_memory_bytes, run.devices))._replace(nodes=_PLENTY_OF_NODES)
        least = fewest_devices(demand, (plenty,)) or least
    return ceil_div(least, demand.replica_devices) * demand.replica_devices


def _can_be_labels(demand: Demand) -> bool:
    """No node can match a job that fails this, and one bad selector would make Ray refuse the whole request."""
    keys = (key.rsplit("/", 1) for key, _ in demand.labels)
    words = [value for _, value in demand.labels if value] + ray_accelerator_types(demand.gpu or "")
    return all(map(_LABEL_WORD.fullmatch, itertools.chain(words, *keys)))


def _spare_size(claim: Claim, devices: int, nodes: Sequence[Node]) -> int:
    """The job's largest share of a node, which is a guess until it runs."""
    if claim.in_use:
        return max(map(len, by_node(claim.in_use).values()))
    largest = max((node.device_count for node in matching(claim.demand, nodes)), default=1)
    return max(claim.demand.tp or 1, min(devices, largest))


def _selector(demand: Demand, nodes: Sequence[Node]) -> dict[str, str]:
    selector = {}
    if demand.gpu:
        seen = {first_value(node.labels, [ACCELERATOR]) for node in matching(demand, nodes)} - {""}
        if types := sorted({*seen, *ray_accelerator_types(demand.gpu)}):
            selector[ACCELERATOR] = f"in({','.join(types)})"
    if demand.spot != "allow":
        selector[MARKET] = SPOT if demand.spot == "only" else f"!{SPOT}"
    return selector | dict(demand.labels)
