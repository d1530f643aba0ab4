"""Nodes, reduced to what decides a layout. Thousands of like nodes are one entry."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from everstep.service.planner.hardware import Node, memory_for_a_trainer
from everstep.workers.contract.layout import Layout


class Run(NamedTuple):
    """Neighbours in a list of nodes that are alike."""

    devices: int
    gpu_memory_bytes: int
    host_memory_bytes: int
    nodes: int


NodeClasses = tuple[Run, ...]


def classes_of(nodes: Iterable[Node]) -> NodeClasses:
    kinds = (
        (len(node.devices), node.gpu_memory_bytes or 0, 0 if node.gpu_memory_bytes else node.host_memory_bytes)
        for node in nodes
        if node.devices
    )
    return tuple(Run(*kind, len(list(alike))) for kind, alike in itertools.groupby(kinds))


def usable_devices(classes: NodeClasses, tp: int) -> int:
    return sum(run.devices // tp * tp * run.nodes for run in classes)


def least_trainer_memory_bytes(classes: NodeClasses, layout: Layout) -> int:
    """Of the first nodes, which the layout is placed on."""
    rooms, missing = [], layout.devices
    for run in classes:
        if taken := min(missing, run.devices // layout.tp * layout.tp):
            rooms.append(memory_for_a_trainer(run.gpu_memory_bytes, run.host_memory_bytes, taken))
            missing -= min(missing, taken * run.nodes)
    return min(rooms)
