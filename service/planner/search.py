"""Chooses a layout and places it on nodes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.memory import model_bytes, peak_bytes
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Seat
from everstep.workers.contract.layout import Layout, ceil_div

# Beyond this many tokens, a larger micro-batch costs memory and gains no speed.
_ENOUGH_TOKENS_ON_CPU = 2048
_ENOUGH_TOKENS_ON_GPU = 32768
_MICRO_BATCHES_A_STAGE = 4  # keeps a pipeline's idle share under a fifth


class NoLayoutError(InputError):
    pass


@dataclass(frozen=True)
class Plan:
    layout: Layout
    nodes: tuple[Node, ...]  # with the devices in use, in the order of the ranks

    def seats(self) -> dict[str, list[Seat]]:
        ranks = itertools.count()
        return {node.id: [Seat(next(ranks), device) for device in node.devices] for node in self.nodes}


def valid_tp_sizes(shape: Architecture) -> list[int]:
    most = min(shape.kv_heads, shape.mlp_size, shape.vocab_size)
    return [size for size in range(1, most + 1) if shape.kv_heads % size == 0]


def plan(demand: Demand, nodes: Sequence[Node]) -> Plan:
    """Earlier nodes and devices are preferred.

    It takes the least model parallelism that fits in memory, TP before PP, and as many replicas as have a row to train.
    """
    smallest_need = None
    for candidate in _candidates(demand, nodes):
        room = min(node.trainer_memory_bytes for node in candidate.nodes) * demand.memory_share
        for size in _micro_batch_sizes(demand, candidate):
            layout = dataclasses.replace(candidate.layout, micro_batch_size=size)
            need = peak_bytes(demand, layout)
            # With nothing left to choose, only the exact part of the estimate may refuse a layout.
            is_forced = demand.is_fixed and demand.tp and demand.pp and size in (1, demand.micro_batch_size)
            if need <= room or (is_forced and model_bytes(demand, layout, 0) <= room):
                return Plan(layout, candidate.nodes)
            smallest_need = min(smallest_need or (need, room), (need, room))
    raise NoLayoutError(_why_not(demand, nodes, smallest_need))


def _candidates(demand: Demand, nodes: Sequence[Node]) -> Iterator[Plan]:
    tps = [demand.tp] if demand.tp else valid_tp_sizes(demand.architecture)
    pps = [demand.pp] if demand.pp else range(1, demand.architecture.layers + 1)
    usable = {tp: sum(len(node.devices) // tp * tp for node in nodes) for tp in tps}
    for tp, pp in sorted(itertools.product(tps, pps), key=lambda sizes: (sizes[0] * sizes[1], sizes[1])):
        most = min(usable[tp], demand.max_devices or usable[tp]) // (tp * pp)
        fewest = ceil_div(demand.min_devices, tp * pp)
        if most >= fewest:
            layout = Layout(dp=max(fewest, min(most, demand.global_batch_size)), tp=tp, pp=pp)
            yield Plan(layout, _place(layout, nodes))


def _place(layout: Layout, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Each node gives whole TP groups, so none spans two."""
    placed, missing = [], layout.devices
    for node in nodes:
        if taken := min(missing, len(node.devices) // layout.tp * layout.tp):
            placed.append(node.with_devices(node.devices[:taken]))
            missing -= taken
    return tuple(placed)


def _micro_batch_sizes(demand: Demand, candidate: Plan) -> Iterator[int]:
    """Largest first, each the smallest that gives its number of micro-batches."""
    layout = candidate.layout
    rows = ceil_div(demand.global_batch_size, layout.dp)
    if demand.micro_batch_size:
        yield min(demand.micro_batch_size, rows)
        return
    enough_tokens = _ENOUGH_TOKENS_ON_GPU if candidate.nodes[0].gpu_memory_bytes else _ENOUGH_TOKENS_ON_CPU
    largest = rows if layout.pp == 1 else rows // (_MICRO_BATCHES_A_STAGE * layout.pp)
    size = max(1, min(largest, enough_tokens // demand.seq_len))
    while size:
        size = ceil_div(rows, ceil_div(rows, size))
        yield size
        size //= 2


def _why_not(demand: Demand, nodes: Sequence[Node], smallest_need: tuple[int, float] | None) -> str:
    devices = sum(len(node.devices) for node in nodes)
    if smallest_need:
        need, room = smallest_need
        return (
            f"no layout fits in memory: the smallest needs {need / 1e9:.1f} GB on a device, which has "
            f"{room / 1e9:.1f} GB. Give resources.devices more, or lower data.seq_len or train.micro_batch_size."
        )
    group = (demand.tp or 1) * (demand.pp or 1)
    needed = ceil_div(demand.min_devices, group) * group
    field = "resources.devices" if demand.min_devices >= group else "parallel.tp x parallel.pp"
    grouping = f", in groups of {demand.tp} on one node" if devices >= needed else ""
    return (
        f"{field} needs {needed} device{'s' * (needed > 1)}{grouping}, and {devices} can be had. "
        "Ask for fewer, or add nodes."
    )
