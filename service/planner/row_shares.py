"""On unequal devices, faster replicas take more rows of the same global batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from everstep.service.planner.demand import Demand
from everstep.service.planner.machines import device_of, machine_of
from everstep.service.planner.ranking import WORTHWHILE_GAIN
from everstep.service.planner.search import Plan, peak_bytes
from everstep.service.planner.timing import step_time
from everstep.service.planner.workload import workload_of
from everstep.workers.contract.layout import Layout

_LARGEST_SHARE = 16


def with_row_shares(demand: Demand, plan: Plan, speeds: Mapping[tuple[str, str], float]) -> Plan:
    """`speeds` are by node and device, and 1 is normal for its kind. The micro-batch stays as it is."""
    even = replace(plan, layout=replace(plan.layout, row_shares=()))
    if not demand.architecture or len(set(replica_speeds := _replica_speeds(demand, plan, speeds))) == 1:
        return even
    batch, work = demand.global_batch_size, workload_of(demand, bool(plan.nodes[0].gpu_memory_bytes))
    time = step_time(work, machine_of(plan.nodes), even.layout)
    # On CPUs, whose links are not known, all of a step is taken to follow its rows.
    fixed_share = (time.dp + time.optimizer) / time.total if work.on_gpus else 0

    def slowest(layout: Layout) -> float:
        return max(rows / speed for rows, speed in zip(_rows(layout, batch), replica_speeds, strict=True))

    def fits(option: Plan) -> bool:
        room_bytes = min(node.trainer_memory_bytes for node in plan.nodes) * demand.memory_share
        return peak_bytes(demand, option) <= max(room_bytes, peak_bytes(demand, even))

    options = (replace(plan, layout=replace(plan.layout, row_shares=shares)) for shares in _shares(replica_speeds))
    best = min([even, *filter(fits, options)], key=lambda option: slowest(option.layout))
    time_share = fixed_share + (1 - fixed_share) * slowest(best.layout) / slowest(even.layout)
    return best if time_share <= 2 - WORTHWHILE_GAIN else even


def _replica_speeds(demand: Demand, plan: Plan, speeds: Mapping[tuple[str, str], float]) -> list[float]:
    """A replica is as fast as its slowest device."""
    of_ranks = []
    for node in plan.nodes:
        kind = device_of(node)
        flops = kind.peak_flops(demand.precision) * kind.matmul_share
        of_ranks += [flops * max(1e-3, speeds.get((node.id, device), 1)) for device in node.devices]
    size = len(of_ranks) // plan.layout.dp
    return [min(of_ranks[start : start + size]) for start in range(0, len(of_ranks), size)]


def _shares(speeds: Sequence[float]) -> Iterator[tuple[int, ...]]:
    """The smallest numbers first."""
    fastest = max(speeds)
    for most in range(2, _LARGEST_SHARE + 1):
        yield tuple(max(1, round(most * speed / fastest)) for speed in speeds)


def _rows(layout: Layout, batch: int) -> Iterator[int]:
    return (len(layout.replica_rows(batch, replica)) for replica in range(layout.dp))
