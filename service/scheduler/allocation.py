"""Shares the cluster's devices out: oldest job first, and each starts whole or not at all."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.search import NoLayoutError, plan

Devices = frozenset[tuple[str, str]]  # (node id, device)


@dataclass(frozen=True)
class Claim:
    job_id: str
    demand: Demand
    unreachable: Collection[str] = ()  # nodes that Ray still counts, but the job cannot reach
    is_saved: bool = False  # none of its state is only in memory


@dataclass(frozen=True)
class Grant:
    nodes: tuple[Node, ...]
    shortage: str | None = None  # why the job cannot train on them

    @property
    def devices(self) -> Devices:
        return devices_of(self.nodes)


def devices_of(nodes: Sequence[Node]) -> Devices:
    return frozenset((node.id, device) for node in nodes for device in node.devices)


def allocate(claims: Sequence[Claim], nodes: Sequence[Node], holdings: Mapping[str, Devices]) -> dict[str, Grant]:
    """`holdings` is what each job has reserved now, the jobs of other services included."""
    taken = set[tuple[str, str]]().union(*holdings.values())
    grants = {}
    for claim in claims:
        held = holdings.get(claim.job_id, frozenset())
        try:
            chosen, shortage = _choose(claim, nodes, held, taken), None
        except NoLayoutError as error:
            # Its nodes stay warm for it, unless another job may need them. Two that wait would block each other.
            chosen = frozenset() if claim.is_saved and len(claims) > 1 else held
            shortage = _shortage(claim.demand, nodes, error)
        taken |= chosen
        grants[claim.job_id] = Grant(shares_of(nodes, chosen), shortage)
    return grants


def _choose(claim: Claim, nodes: Sequence[Node], held: Devices, taken: set[tuple[str, str]]) -> Devices:
    """A move restarts the trainers, so a job stays where it is unless it can grow or has lost a node."""
    best = devices_of(plan(claim.demand, _within_reach(claim, nodes, held, taken)).nodes)
    if best != held:
        reachable = [node for node in nodes if node.id not in claim.unreachable]
        with contextlib.suppress(NoLayoutError):
            staying = devices_of(plan(claim.demand, shares_of(reachable, held)).nodes)
            if len(staying) >= len(best):
                return staying
    return best


def shares_of(nodes: Sequence[Node], devices: Devices) -> tuple[Node, ...]:
    """The nodes that have any of `devices`, each with only those."""
    shares = (node.with_devices(device for device in node.devices if (node.id, device) in devices) for node in nodes)
    return tuple(share for share in shares if share.devices)


def _within_reach(claim: Claim, nodes: Sequence[Node], held: Devices, taken: set[tuple[str, str]]) -> list[Node]:
    """Best first: what the job already has, then the emptiest nodes, and last those that it cannot reach."""
    ranked = []
    for node in nodes:
        own = [device for device in node.devices if (node.id, device) in held]
        free = [device for device in node.devices if (node.id, device) not in taken]
        ranked.append(((node.id in claim.unreachable, -len(own), -len(free)), node.with_devices(own + free)))
    return [node for _, node in sorted(ranked, key=lambda entry: entry[0])]


def _shortage(demand: Demand, nodes: Sequence[Node], now: NoLayoutError) -> str:
    try:
        plan(demand, nodes)
    except NoLayoutError as even_if_idle:
        return f"It waits for a larger cluster: {even_if_idle}"
    return f"It waits for other jobs to free devices: {now}"
