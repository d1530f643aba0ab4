"""What stays the same during a pass: the nodes, and what each job could do with all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node, matching
from everstep.service.planner.layouts import best_layout, fewest_devices
from everstep.service.planner.node_classes import NodeClasses, classes_of
from everstep.service.scheduler.claims import Claim, by_node


@dataclass(frozen=True, eq=False)
class Scope:
    """The nodes that match a job. Jobs that match the same nodes share one."""

    node_ids: frozenset[str]
    classes: NodeClasses

    def overlaps(self, other: "Scope") -> bool:
        return not self.node_ids.isdisjoint(other.node_ids)


class Cluster:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.by_id = {node.id: node for node in nodes}
        self._positions = {node.id: position for position, node in enumerate(nodes)}
        self._scopes: dict[object, Scope] = {}
        self._fewest: dict[str, int | None] = {}

    def in_order(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=lambda node: self._positions[node.id]))

    def shares(self, devices: Iterable[tuple[str, str]]) -> tuple[Node, ...]:
        """As `shares_of`, in a time that does not grow with the cluster."""
        names = by_node(devices)
        nodes = self.in_order(self.by_id[node_id] for node_id in names if node_id in self.by_id)
        shares = (node.with_devices(filter(names[node.id].__contains__, node.devices)) for node in nodes)
        return tuple(share for share in shares if share.devices)

    def scope(self, demand: Demand) -> Scope:
        asked = demand.gpu, demand.labels, demand.spot
        if asked not in self._scopes:
            nodes = sorted(
                matching(demand, self.nodes),
                key=lambda node: (node.gpu_memory_bytes or node.host_memory_bytes, len(node.devices)),
                reverse=True,
            )
            node_ids = frozenset(node.id for node in nodes)
            self._scopes[asked] = self._scopes.setdefault(node_ids, Scope(node_ids, classes_of(nodes)))
        return self._scopes[asked]

    def can_fit(self, claim: Claim) -> bool:
        return bool(self.most(claim))

    def fewest(self, claim: Claim) -> int:
        """The devices that it needs on the best nodes."""
        if claim.job_id not in self._fewest:
            self._fewest[claim.job_id] = fewest_devices(claim.demand, self.scope(claim.demand).classes)
        return self._fewest[claim.job_id] or claim.demand.min_devices

    def most(self, claim: Claim) -> int:
        """The devices that it would use if it had the cluster to itself."""
        best = best_layout(claim.demand, self.scope(claim.demand).classes, None)
        return best[0].devices if best else 0
