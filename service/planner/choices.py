"""The values that each part of a layout may take, given what the job pins."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from everstep.service.planner.demand import Demand
from everstep.service.planner.workload import Workload
from everstep.workers.contract.architecture import Architecture, Technique
from everstep.workers.contract.layout import TWO_STAGE_SCHEDULES, Layout, ceil_div

# Beyond this many tokens, a larger micro-batch costs memory and gains no speed.
_ENOUGH_TOKENS_ON_CPU = 2048
_ENOUGH_TOKENS_ON_GPU = 32768
_MICRO_BATCHES_A_STAGE = 4  # keeps a pipeline's idle share under a fifth
_FEWEST_CP_TOKENS = 1024  # on a rank, for `auto`
RECOMPUTATIONS = {"selective": Technique.SELECTIVE, "full": Technique.FULL}


class Split(NamedTuple):
    dp: int
    tp: int
    pp: int
    cp: int


def valid_tp_sizes(shape: Architecture) -> list[int]:
    """For a model that cannot have TP, returns the sizes that another trainer could use."""
    divisor = shape.tp_divisor if shape.allows(Technique.TP) else shape.kv_heads
    return [size for size in range(1, min(divisor, shape.mlp_size, shape.vocab_size) + 1) if divisor % size == 0]


def splits(demand: Demand, work: Workload, devices_at: Callable[[int], int], with_cp: bool) -> Iterator[Split]:
    """Each with as many replicas as have a row to train. `devices_at` gives the devices that a TP size can use."""
    shape = work.shape
    most_pp = (
        max(1, demand.layers // (1 + (demand.schedule in TWO_STAGE_SCHEDULES))) if work.allows(Technique.PP) else 1
    )
    most_cp = max(1, work.seq_len // _FEWEST_CP_TOKENS) if work.allows(Technique.CP) and with_cp else 1
    for tp in [demand.tp] if demand.tp else valid_tp_sizes(shape) if work.allows(Technique.TP) else [1]:
        groups = devices_at(tp) // tp
        for cp in [demand.cp] if demand.cp else [1 << power for power in range(most_cp.bit_length())]:
            step = dp_multiple(demand, cp)
            useful = max(1, work.global_batch_size // step) * step
            for pp in [demand.pp] if demand.pp else range(1, min(groups // cp, most_pp) + 1):
                most = groups // (cp * pp * step) * step
                if most * tp * pp * cp >= demand.min_devices:
                    yield Split(max(fewest_dp(demand, tp * pp * cp, step), min(most, useful)), tp, pp, cp)


def dp_multiple(demand: Demand, cp: int) -> int:
    return math.lcm(demand.copies_multiple, cp) // cp


def fewest_dp(demand: Demand, replica_devices: int, multiple: int) -> int:
    return ceil_div(demand.min_devices, replica_devices * multiple) * multiple


def zero_stages(demand: Demand) -> Sequence[int]:
    """Stage 0 sends as much as stage 1, and holds more."""
    return (1, 2, 3)[: 2 + demand.shape.allows(Technique.ZERO3)] if demand.zero is None else (demand.zero,)


def recomputations(demand: Demand, work: Workload) -> Sequence[str]:
    if demand.recompute:
        return (demand.recompute,)
    return ("none", *(name for name, technique in RECOMPUTATIONS.items() if work.allows(technique)))


def ep_sizes(demand: Demand, split: Split) -> Sequence[int]:
    if demand.ep or not (demand.shape.experts and demand.shape.allows(Technique.EP)):
        return (demand.ep or 1,)
    most = math.gcd(demand.shape.experts.count, split.dp * split.cp)
    return [size for size in range(1, most + 1) if most % size == 0]


def micro_batch_sizes(demand: Demand, work: Workload, split: Split) -> list[int]:
    """Largest first, each the smallest that gives its number of micro-batches."""
    rows = ceil_div(work.global_batch_size, split.dp)
    if demand.micro_batch_size:
        return [min(demand.micro_batch_size, rows)]
    if work.goes_row_by_row:
        return [1]
    enough_tokens = (_ENOUGH_TOKENS_ON_GPU if work.on_gpus else _ENOUGH_TOKENS_ON_CPU) * split.cp
    largest = rows if split.pp == 1 else rows // (_MICRO_BATCHES_A_STAGE * split.pp)
    sizes, size = [], max(1, min(largest, enough_tokens // work.seq_len))
    while size:
        sizes.append(ceil_div(rows, ceil_div(rows, size)))
        size = sizes[-1] - 1
    return sizes


def layout_of(
    demand: Demand,
    work: Workload,
    split: Split,
    ep: int,
    zero: int,
    recompute: str,
    micro_batch_size: int,
    schedule: str = "1f1b",
    shard_size: int | None = None,
) -> Layout:
    return Layout(
        *split,
        ep=ep,
        zero=zero,
        micro_batch_size=micro_batch_size,
        schedule=demand.schedule or schedule,
        recompute=recompute,
        offload=demand.offload,
        compile=work.is_compiled,
        shard_size=demand.shard_size or shard_size,
    )


def leanest(demand: Demand, work: Workload, split: Split) -> Layout:
    """The layout of that split which needs least memory."""
    zero, recompute = zero_stages(demand)[-1], recomputations(demand, work)[-1]
    size = min(demand.micro_batch_size or 1, ceil_div(work.global_batch_size, split.dp))
    return layout_of(demand, work, split, ep_sizes(demand, split)[-1], zero, recompute, size)
