"""The devices that are closed to jobs, and why, so that a job which waits for them or leaves them can say so."""

import functools
from collections.abc import Collection, Mapping, Sequence

from everstep.service.planner.hardware import Node, matching
from everstep.service.scheduler.claims import Claim, Devices
from everstep.service.scheduler.ledger import Cluster
from everstep.service.scheduler.restrictions import Bar, Restriction, barred, located, without

UNCHECKED = "not checked yet"  # stands in the holdings for GPUs whose health has not been read
_OTHER_WORK = "other work"
_MOST_NAMED = 5
_WORDS = {  # for one node, and for several
    Bar.CORDONED: ("is cordoned", "are cordoned"),
    Bar.DRAINING: ("is drained", "are drained"),
    Bar.PREEMPTED: ("is being taken away", "are being taken away"),
    Bar.QUARANTINED: ("has devices in quarantine", "have devices in quarantine"),
    UNCHECKED: ("has GPUs that are being checked", "have GPUs that are being checked"),
    _OTHER_WORK: ("has devices that other work holds", "have devices that other work holds"),
}


class Closures:
    def __init__(
        self, nodes: Sequence[Node], restrictions: Collection[Restriction], foreign: Mapping[str, Devices]
    ) -> None:
        """`foreign` is what others hold than the jobs that are being scheduled."""
        self._nodes, self._restrictions = nodes, restrictions
        self._closed: dict[str, Devices] = {bar: barred(nodes, restrictions, bar) for bar in Bar}
        self._closed[UNCHECKED] = foreign.get(UNCHECKED, frozenset())
        self._closed[_OTHER_WORK] = frozenset().union(*(held for key, held in foreign.items() if key != UNCHECKED))
        self.cordoned = self._closed[Bar.CORDONED]
        self.devices: Devices = frozenset().union(*self._closed.values())
        self._to_leave = self._closed[Bar.DRAINING] | self._closed[Bar.PREEMPTED] | self._closed[Bar.QUARANTINED]

    @functools.cached_property
    def whole(self) -> Cluster:
        """As if nothing were closed."""
        return Cluster(self._nodes)

    @functools.cached_property
    def _open(self) -> Cluster:
        return Cluster(without(self._nodes, self.devices))

    def shut_out(self, claim: Claim, held: Devices) -> bool:
        """Whether it would not fit even if it were the only job. It may keep the closed devices that it holds."""
        if not self.devices:
            return False
        kept = held & self.devices
        return not (Cluster(without(self._nodes, self.devices - kept)) if kept else self._open).most(claim)

    def in_words(self, claim: Claim) -> str:
        """Names the closed nodes that match the job."""
        own = {node.id for node in matching(claim.demand, self._nodes)}
        by_cause = {cause: own & {node_id for node_id, _ in devices} for cause, devices in self._closed.items()}
        return " ".join(_sentence(node_ids, cause) for cause, node_ids in by_cause.items() if node_ids)

    def eviction(self, held: Devices) -> str | None:
        """Why a job must leave some of those devices."""
        if not (self._to_leave and (lost := held & self._to_leave)):
            return None
        nodes = [self.whole.by_id[node_id] for node_id in sorted({node_id for node_id, _ in lost})]
        causes = (
            (one.bar is Bar.DRAINING and one.reason) or _sentence([node.id], one.bar)
            for one, node in located(nodes, self._restrictions)
            if one.bar is not Bar.CORDONED and any((node.id, device) in lost for device in one.devices_on(node))
        )
        return " ".join(list(dict.fromkeys(causes))[:_MOST_NAMED])


def _sentence(node_ids: Collection[str], cause: str) -> str:
    names = [node_id[:8] for node_id in sorted(node_ids)]
    *first, last = names if len(names) <= _MOST_NAMED else [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return f"Nodes {', '.join(first)} and {last} {_WORDS[cause][1]}." if first else f"Node {last} {_WORDS[cause][0]}."
