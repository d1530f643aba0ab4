"""What an operator may do to nodes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from everstep.service.domain.job_state import NotFoundError, WrongStateError
from everstep.service.health.quarantine import WHOLE_NODE
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.restrictions import Bar, Restriction, located
from everstep.service.store.node_history import NodeEvent
from everstep.service.store.transactions import Page

DEVICE_STATES = ("idle", "busy", *(bar.value for bar in Bar))


@dataclass(frozen=True)
class NodeStanding:
    node: Node
    restrictions: list[Restriction]
    holders: dict[str, str] = field(default_factory=dict)  # the job, by device
    strikes: dict[str, int] = field(default_factory=dict)  # by device, with WHOLE_NODE for the node's own

    @property
    def state(self) -> str:
        bars = [one.bar for one in self.restrictions if not one.device]
        if bars[-1:] == [Bar.DRAINING] and not self.holders:
            return "drained"
        return bars[-1].value if bars else "ready"

    def state_of(self, device: str) -> str:
        bars = {one.bar for one in self.restrictions if device in one.devices_on(self.node)}
        if Bar.QUARANTINED in bars:
            return Bar.QUARANTINED.value
        return "busy" if device in self.holders else min(bars).value if bars else "idle"


class NodeControls:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._cluster, self._history = jobs.store.cluster, jobs.store.node_history

    def all(self) -> list[NodeStanding]:
        view, holders = self._cluster.view(), defaultdict[str, dict[str, str]](dict)
        restrictions = [*self._cluster.restrictions(), *(Restriction(Bar.PREEMPTED, node) for node in view.preempted)]
        for holding in view.holdings:
            holders[holding.node_id] |= dict.fromkeys(holding.devices, holding.job_id)
        strikes = defaultdict[str, Counter[str]](Counter)
        for strike, node in located(view.nodes, self._history.strikes()):
            strikes[node.id][strike.device] += 1
        return [
            NodeStanding(
                node, [one for one in restrictions if one.devices_on(node)], holders[node.id], strikes[node.id]
            )
            for node in view.nodes
        ]

    def get(self, node_id: str) -> NodeStanding:
        """Events give only the start of an id, so that is enough."""
        found = [standing for standing in self.all() if standing.node.id.startswith(node_id)]
        if len(found) != 1:
            raise NotFoundError(f"there is no single node {node_id}. `everstep nodes` shows the ids.")
        return found[0]

    def history(self, node_id: str, before: int | None, limit: int) -> Page[NodeEvent]:
        """Newest first."""
        return self._history.page(self.get(node_id).node, before, limit)

    def restrict(self, node_id: str, bar: Bar, user: str) -> NodeStanding:
        node = self.get(node_id).node
        reason = f"{user} {'drained' if bar is Bar.DRAINING else 'cordoned'} node {node.id[:8]}."
        self._cluster.restrict(Restriction(bar, node.id, reason=reason), user)
        self._jobs.changed.set()
        return self.get(node_id)

    def uncordon(self, node_id: str, user: str) -> NodeStanding:
        """Also ends a drain, lifts the quarantine of the node's devices, and clears their strikes."""
        self._cluster.uncordon(self.get(node_id).node, user)
        self._jobs.changed.set()
        return self.get(node_id)

    def retest(self, node_id: str, device: str | None, user: str) -> list[NodeEvent]:
        """Asks the leader to test what is quarantined there, or only the device whose name starts with `device`."""
        standing = self.get(node_id)
        node, name = standing.node, standing.node.id[:8]
        quarantined = {one.device for one in standing.restrictions if one.bar is Bar.QUARANTINED}
        if device:
            named = [device] if device in node.devices else [one for one in node.devices if one.startswith(device)]
            if len(named) != 1:
                raise NotFoundError(f"node {name} has no single device {device}. It has {', '.join(node.devices)}.")
            if named[0] not in quarantined:
                advice = " Leave the device out to test the whole node." * (WHOLE_NODE in quarantined)
                raise WrongStateError(f"device {named[0]} of node {name} has no quarantine of its own.{advice}")
            quarantined = {*named}
        if not quarantined:
            raise WrongStateError(f"nothing is quarantined on node {name}. `everstep doctor` tests idle devices.")
        retests = self._cluster.ask_for_retests(node, quarantined, user)
        self._jobs.changed.set()
        return retests
