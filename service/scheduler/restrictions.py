"""Nodes and devices that jobs must not get, or must leave."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from everstep.service.planner.hardware import Node
from everstep.service.scheduler.claims import Devices, by_node


class Bar(StrEnum):
    CORDONED = "cordoned"  # jobs stay, and no more come
    DRAINING = "draining"
    PREEMPTED = "preempted"  # by Ray's own notice
    QUARANTINED = "quarantined"


@dataclass(frozen=True)
class Restriction:
    bar: Bar
    node_id: str
    device: str = ""  # empty for the whole node
    reason: str = ""
    machine: str = ""  # the node's, so that it holds for the next node there

    def devices_on(self, node: Node) -> list[str]:
        is_its_node = node.id == self.node_id or "" != self.machine == node.machine
        if not self.device:
            return list(node.devices) if is_its_node else []
        # A GPU keeps its UUID when its node comes back under a new id.
        return [self.device] if self.device in node.devices and (is_its_node or node.gpu_memory_bytes) else []


def barred(nodes: Sequence[Node], restrictions: Collection[Restriction], *bars: Bar) -> Devices:
    by_name = defaultdict(list)
    for node in nodes:
        for name in filter(None, (node.id, node.machine, *(node.devices if node.gpu_memory_bytes else ()))):
            by_name[name].append(node)
    return frozenset(
        (node.id, device)
        for restriction in restrictions
        if restriction.bar in bars
        for name in (restriction.node_id, restriction.machine, restriction.device)
        for node in by_name.get(name, ())
        for device in restriction.devices_on(node)
    )


def usable(nodes: Sequence[Node], restrictions: Collection[Restriction]) -> list[Node]:
    """Without the devices that jobs must leave."""
    closed = barred(nodes, restrictions, Bar.DRAINING, Bar.PREEMPTED, Bar.QUARANTINED)
    return without(nodes, closed)


def without(nodes: Sequence[Node], devices: Devices) -> list[Node]:
    gone = by_node(devices)
    rest = (
        node.with_devices(name for name in node.devices if name not in gone[node.id]) if node.id in gone else node
        for node in nodes
    )
    return [node for node in rest if node.devices]
