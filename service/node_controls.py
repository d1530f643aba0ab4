"""What an operator may do to nodes."""

from dataclasses import dataclass

from everstep.service.jobs import Jobs, NotFoundError
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.restrictions import Bar, Restriction


@dataclass(frozen=True)
class NodeStanding:
    node: Node
    restrictions: list[Restriction]


class NodeControls:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def all(self) -> list[NodeStanding]:
        restrictions = self._jobs.restrictions()
        return [NodeStanding(node, [one for one in restrictions if one.devices_on(node)]) for node in self._jobs.nodes]

    def restrict(self, node_id: str, bar: Bar) -> NodeStanding:
        self._jobs.store.restrict(Restriction(bar, self._get(node_id).node.id))
        self._jobs.changed.set()
        return self._get(node_id)

    def uncordon(self, node_id: str) -> NodeStanding:
        """Also ends a drain, and lifts the quarantine of the node's devices."""
        self._jobs.store.lift(self._get(node_id).restrictions)
        self._jobs.changed.set()
        return self._get(node_id)

    def _get(self, node_id: str) -> NodeStanding:
        """Events give only the start of an id, so that is enough."""
        found = [standing for standing in self.all() if standing.node.id.startswith(node_id)]
        if len(found) != 1:
            raise NotFoundError(f"there is no single node {node_id}. `everstep nodes` shows the ids.")
        return found[0]
