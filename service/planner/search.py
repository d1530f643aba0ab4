"""Chooses a layout and places it on nodes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.memory import model_bytes, peak_bytes
from everstep.service.planner.timing import step_time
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
    """The fastest layout that fits in memory; of equals, that with the least model parallelism, TP before PP.

    Earlier nodes and devices are preferred. GPUs with less memory than others are left out if nothing fits on them.
    """
    pools = [
        [node for node in nodes if (node.gpu_memory_bytes or 0) >= least]
        for least in sorted({node.gpu_memory_bytes or 0 for node in nodes})
    ]
    for pool in pools:
        fitting = (
            next((candidate for candidate in _candidates(demand, pool, tp, pp) if _fits(demand, candidate)), None)
            for tp, pp in _splits(demand)
        )
        if plans := [candidate for candidate in fitting if candidate]:
            best = min(plans, key=lambda candidate: step_time(demand, candidate.layout))
            # The controller plans again on what the scheduler grants, and must come to the same answer.
            return best if best.layout.devices == sum(len(node.devices) for node in nodes) else plan(demand, best.nodes)
    refused = [found for pool in pools for tp, pp in _splits(demand) for found in _candidates(demand, pool, tp, pp)]
    raise NoLayoutError(_why_too_large(demand, refused) if refused else _why_too_few(demand, nodes))


def _splits(demand: Demand) -> list[tuple[int, int]]:
    tps = [demand.tp] if demand.tp else valid_tp_sizes(demand.architecture)
    pps = [demand.pp] if demand.pp else range(1, demand.architecture.layers + 1)
    return sorted(itertools.product(tps, pps), key=lambda sizes: (sizes[0] * sizes[1], sizes[1]))


def _candidates(demand: Demand, nodes: Sequence[Node], tp: int, pp: int) -> Iterator[Plan]:
    """Best first: as many replicas as have a row to train, and the largest micro-batch."""
    usable = sum(len(node.devices) // tp * tp for node in nodes)
    most = min(usable, demand.max_devices or usable) // (tp * pp)
    fewest = ceil_div(demand.min_devices, tp * pp)
    if most < fewest:
        return
    for dp in range(max(fewest, min(most, demand.global_batch_size)), fewest - 1, -1):
        layout = Layout(dp=dp, tp=tp, pp=pp)
        placed = _place(layout, nodes)
        for size in _micro_batch_sizes(demand, Plan(layout, placed)):
            yield Plan(dataclasses.replace(layout, micro_batch_size=size), placed)
        if placed[0].gpu_memory_bytes:
            return  # only CPU devices, which share their host's memory, have more of it when they are fewer


def _fits(demand: Demand, candidate: Plan) -> bool:
    layout, room = candidate.layout, _room_bytes(demand, candidate)
    # With nothing left to choose, only the exact part of the estimate may refuse a layout.
    if demand.is_fixed and demand.tp and demand.pp and (demand.micro_batch_size or layout.micro_batch_size == 1):
        return model_bytes(demand, layout, 0) <= room
    return peak_bytes(demand, layout) <= room


def _room_bytes(demand: Demand, candidate: Plan) -> float:
    return min(node.trainer_memory_bytes for node in candidate.nodes) * demand.memory_share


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
        size -= 1


def _why_too_large(demand: Demand, refused: Sequence[Plan]) -> str:
    sizes = ((peak_bytes(demand, candidate.layout), _room_bytes(demand, candidate)) for candidate in refused)
    need, room = max(sizes, key=lambda size: size[1] / size[0])
    return (
        f"no layout fits in memory: the smallest needs {need / 1e9:.1f} GB on a device, which has "
        f"{room / 1e9:.1f} GB. Give resources.devices more, or lower data.seq_len or train.micro_batch_size."
    )


def _why_too_few(demand: Demand, nodes: Sequence[Node]) -> str:
    devices = sum(len(node.devices) for node in nodes)
    group = (demand.tp or 1) * (demand.pp or 1)
    needed = ceil_div(demand.min_devices, group) * group
    if demand.max_devices and needed > demand.max_devices:
        return (
            f"resources.devices allows no multiple of {group}, which parallel.tp x parallel.pp needs. "
            "Change one of them."
        )
    field = "resources.devices" if demand.min_devices >= group else "parallel.tp x parallel.pp"
    grouping = f", in groups of {demand.tp} on one node" if devices >= needed else ""
    return (
        f"{field} needs {needed} device{'s' * (needed > 1)}{grouping}, and {devices} can be had. "
        "Ask for fewer, or add nodes."
    )
