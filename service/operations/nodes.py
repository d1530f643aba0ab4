"""What an operator may do to nodes."""

from collections import defaultdict
from dataclasses import dataclass, field

from everstep.service.domain.job_state import NotFoundError
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.restrictions import Bar, Restriction

DEVICE_STATES = ("idle", "busy", *(bar.value for bar in Bar))


@dataclass(frozen=True)
class NodeStanding:
    node: Node
    restrictions: list[Restriction]
    holders: dict[str, str] = field(default_factory=dict)  # the job, by device

    def state_of(self, device: str) -> str:
        bars = {one.bar for one in self.restrictions if device in one.devices_on(self.node)}
        if Bar.QUARANTINED in bars:
            return Bar.QUARANTINED.value
        return "busy" if device in self.holders else min(bars).value if bars else "idle"


class NodeControls:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._cluster = jobs.store.cluster

    def all(self) -> list[NodeStanding]:
        view, holders = self._cluster.view(), defaultdict[str, dict[str, str]](dict)
        restrictions = [*self._cluster.restrictions(), *(Restriction(Bar.PREEMPTED, node) for node in view.preempted)]
        for holding in view.holdings:
            holders[holding.node_id] |= dict.fromkeys(holding.devices, holding.job_id)
        return [
            NodeStanding(node, [one for one in restrictions if one.devices_on(node)], holders[node.id])
            for node in view.nodes
        ]

    def restrict(self, node_id: str, bar: Bar) -> NodeStanding:
        self._cluster.restrict(Restriction(bar, self._get(node_id).node.id))
        self._jobs.changed.set()
        return self._get(node_id)

    def uncordon(self, node_id: str) -> NodeStanding:
        """Also ends a drain, and lifts the quarantine of the node's devices."""
        self._cluster.lift(self._get(node_id).restrictions)
        self._jobs.changed.set()
        return self._get(node_id)

    def _get(self, node_id: str) -> NodeStanding:
        """Events give only the start of an id, so that is enough."""
        found = [standing for standing in self.all() if standing.node.id.startswith(node_id)]
        if len(found) != 1:
            raise NotFoundError(f"there is no single node {node_id}. `everstep nodes` shows the ids.")
        return found[0]
