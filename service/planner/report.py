"""What `everstep plan` answers."""

import dataclasses
import math
from dataclasses import dataclass, replace

from everstep.service.planner import advice
from everstep.service.planner.calibration import calibrated
from everstep.service.planner.critical_batch import on_critical_batch
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import USABLE_GPU_MEMORY
from everstep.service.planner.memory import memory_of, resident_bytes
from everstep.service.planner.options import Cluster, PlanOptions
from everstep.service.planner.pins import refused_setting
from everstep.service.planner.protection import Footprint, Level, describe_protection
from everstep.service.planner.ranking import Estimate, Question, nearly_as_fast, rank_layouts
from everstep.service.planner.search import Plan
from everstep.service.planner.standby import standby_memory, wants_standbys
from everstep.service.planner.workload import Workload, workload_of
from everstep.workers.contract.architecture import Technique
from everstep.workers.contract.config import Precision
from everstep.workers.contract.layout import Layout

_FULLEST_GPU = 0.97  # the rest is CUDA's and NCCL's own, with nothing for fragmentation
_DAY_SECONDS = 86400


@dataclass(frozen=True)
class Entry:
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    zero: int
    shard_size: int
    micro_batch_size: int
    schedule: str
    recompute: str
    devices: int
    memory_bytes: int
    memory_parts: dict[str, int]
    step_seconds: float
    step_parts: dict[str, float]
    tokens_per_second: float
    mfu: float
    days: float | None
    dollars: float | None
    runs_in_everstep: bool


@dataclass(frozen=True)
class ProtectionReport:
    """Sizes of host memory are those of the fullest node."""

    summary: str
    host_bytes: int
    budget_bytes: int
    next_level: str | None
    next_level_host_bytes: int | None  # that a node must have in all
    standby_bytes: int  # on each device; 0 if there is none


@dataclass(frozen=True)
class Report:
    parameters: int
    cluster: str
    precision: str
    tokens: int | None
    price: float  # dollars for one device and hour
    layouts: list[Entry]  # best first
    why: str  # the first wins, or none fits
    notes: list[str]
    changes: list[str]  # each would let Everstep run the job; the smallest first
    protection: ProtectionReport | None  # of the first layout


def report_on(
    demand: Demand, cluster: Cluster, options: PlanOptions, tokens: int | None, replays: bool = True
) -> Report:
    work = replace(workload_of(demand, cluster.machine.has_gpus), state_bytes=options.state_bytes)
    usual = Question(
        demand, work, calibrated(cluster.machine, work, options.measured), cluster.devices, cluster.room_bytes
    )
    asked, found, notes = _first_that_fits(usual, options.top)
    if (demand.tp or 1) > cluster.machine.node_devices:
        notes.append(f"TP {demand.tp} would span nodes. Everstep keeps a TP group within one, and refuses this.")
    if found and (fewer := nearly_as_fast(asked, found[0])):
        notes.append(
            f"On {fewer.layout.devices:,} devices, {fewer.layout} takes {fewer.time.total:.3g} s a step, for much less "
            "money. Set resources.devices, or a larger train.global_batch_size."
        )
    if found and options.noise_scale:
        notes += on_critical_batch(options.noise_scale, demand.global_batch_size, demand.seq_len, found[0].layout.dp)
    if options.state_bytes:
        notes.append("Memory is for the given bytes of a parameter. `runs_in_everstep` goes by the engine's own.")
    notes += [*advice.on_precision(demand.precision, cluster.machine.device), *advice.on_speed(usual.machine)]
    price = cluster.machine.device.dollars_an_hour if options.price is None else options.price
    return Report(
        parameters=demand.shape.parameter_count(),
        cluster=str(cluster),
        precision=demand.precision.value,
        tokens=tokens,
        price=price,
        layouts=[_entry(asked, estimate, tokens, price) for estimate in found],
        why=advice.why_it_wins(found, cluster.devices) if found else advice.why_none_fits(usual),
        notes=[*cluster.notes, *notes],
        changes=[] if found and asked is usual else advice.smallest_changes(usual),
        protection=_protection_of(found[0].layout, usual.work, cluster, replays) if found else None,
    )


def _protection_of(layout: Layout, work: Workload, cluster: Cluster, replays: bool) -> ProtectionReport:
    each, node = cluster.machine.node_devices, cluster.node
    counts = [min(each, layout.devices - first) for first in range(0, layout.devices, each)]
    plan = Plan(layout, tuple(replace(node, id=str(at), devices=node.devices[:n]) for at, n in enumerate(counts)))
    footprint = Footprint(work, plan, replays)
    level = footprint.best_level({one.id: one.snapshot_memory_bytes for one in plan.nodes})
    better = next(iter(footprint.levels[footprint.levels.index(level) + 1 :]), None)
    standby = standby_memory(work, layout, (layout,), node.gpu_memory_bytes or node.trainer_memory_bytes)

    def host_bytes(wanted: Level) -> int:
        shares = (footprint.bytes_of(wanted, one.id) / max(1, one.snapshot_memory_bytes) for one in plan.nodes)
        return math.ceil(max(shares) * node.host_memory_bytes)

    return ProtectionReport(
        summary=describe_protection(level.protection, len(counts)),
        host_bytes=max(footprint.bytes_of(level, one.id) for one in plan.nodes),
        budget_bytes=plan.nodes[0].snapshot_memory_bytes,
        next_level=better and describe_protection(better.protection, len(counts)),
        next_level_host_bytes=better and host_bytes(better),
        standby_bytes=standby.allowed_bytes * (standby.fits and wants_standbys(plan)),
    )


def _first_that_fits(usual: Question, count: int) -> tuple[Question, list[Estimate], list[str]]:
    """Within the margin that `auto` keeps; else without it; else in a trainer that has what the engine lacks."""
    tight = (
        replace(usual, room_bytes=usual.room_bytes * _FULLEST_GPU / USABLE_GPU_MEMORY) if usual.work.on_gpus else usual
    )
    lack = _lack_of_the_model(usual)
    if not lack and (found := rank_layouts(usual, count)):
        return usual, found, []
    if not lack and (found := rank_layouts(tight, count)):
        note = (
            f"These need over {USABLE_GPU_MEMORY:.0%} of a GPU's memory, which `auto` never plans on. To try one, pin "
            "resources.devices and all of the layout."
        )
        return tight, found, [note]
    tuned = replace(usual, work=replace(usual.work, is_tuned=True))
    found = rank_layouts(tuned, count) or rank_layouts(replace(tuned, room_bytes=tight.room_bytes), count)
    if lack := lack or usual.work.shape.support.refusal_of(Technique.TP):
        note = f"Everstep cannot run these layouts for this model: {lack}."
    else:
        note = (
            "These fit only in a trainer that, like Megatron, keeps no gathered tokens under TP and overlaps "
            "TP's collectives. The figures are for such a trainer. Everstep keeps them unless it recomputes."
        )
    return tuned, found, [note] if found else []


def _lack_of_the_model(question: Question) -> str | None:
    demand = question.demand
    if refused := refused_setting(demand):
        return f"it cannot have {refused.field} {refused.value}, as {refused.reason}"
    if question.work.goes_row_by_row and (demand.micro_batch_size or 1) > 1:
        return "it has dropout, so it would train one row at a time"
    return None


def _entry(question: Question, estimate: Estimate, tokens: int | None, price: float) -> Entry:
    (layout, memory, time), work, machine = estimate, question.work, question.machine
    memory_parts = {name: round(size) for name, size in memory._asdict().items()}
    memory_parts["runtime"] = 0 if work.on_gpus else resident_bytes(work, layout) - memory.total
    tokens_per_second = work.global_batch_size * work.seq_len / time.total
    days = tokens / tokens_per_second / _DAY_SECONDS if tokens else None
    peak_flops = machine.device.peak_flops(Precision.BF16 if work.precision is Precision.FP8 else work.precision)
    names = {field.name for field in dataclasses.fields(Entry)} - {"shard_size"}
    return Entry(
        **{name: value for name, value in vars(layout).items() if name in names},
        shard_size=layout.shards,
        devices=layout.devices,
        memory_bytes=sum(memory_parts.values()),
        memory_parts=memory_parts,
        step_seconds=time.total,
        step_parts=time._asdict(),
        tokens_per_second=tokens_per_second,
        mfu=tokens_per_second * work.shape.flops_per_token(work.seq_len) / (layout.devices * peak_flops),
        days=days,
        dollars=days and days * 24 * layout.devices * price,
        runs_in_everstep=not work.is_tuned and layout.tp <= machine.node_devices and _engine_fits(question, layout),
    )


def _engine_fits(question: Question, layout: Layout) -> bool:
    device_bytes = question.machine.device.memory_bytes * _FULLEST_GPU or question.room_bytes
    return memory_of(replace(question.work, state_bytes=None), layout).total <= max(device_bytes, question.room_bytes)
