"""A plan's reasons, in words."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from everstep.service.planner import choices
from everstep.service.planner.machines import GPUS, Device, Machine
from everstep.service.planner.memory import memory_of, offloaded_frozen_bytes, state_bytes
from everstep.service.planner.pins import refused_setting
from everstep.service.planner.ranking import Estimate, Question, rank_layouts
from everstep.workers.contract.architecture import Technique
from everstep.workers.contract.config import Precision
from everstep.workers.contract.layout import Layout

_TIME_PARTS = {
    "compute": "computing",
    "recompute": "recomputation",
    "tp": "TP's collectives",
    "cp": "ring attention",
    "ep": "sending tokens to experts",
    "pp": "sends between stages",
    "bubble": "the pipeline's bubble",
    "dp": "waiting for weights and gradients",
    "optimizer": "the update",
}
# Those that change least about a run come first.
_PINS = ("micro_batch_size", "recompute", "zero", "shard_size", "schedule", "ep", "tp", "cp", "pp")
_MOST_NODES = 1 << 13
_SHORTEST_SEQ_LEN = 128


def why_it_wins(found: Sequence[Estimate], devices: int) -> str:
    best = found[0]
    words = f"{_named(best.layout)} computes for {best.time.compute / best.time.total:.0%} of each step"
    overheads = {name: seconds for name, seconds in best.time._asdict().items() if name != "compute"}
    most = max(overheads, key=overheads.__getitem__)
    words += f", and its largest other cost is {_TIME_PARTS[most]} ({overheads[most] / best.time.total:.0%})."
    if best.layout.devices < devices:
        words += f" It uses {best.layout.devices:,} of the {devices:,} devices."
    if len(found) == 1:
        return words
    other = next((one for one in found if str(one.layout) != str(best.layout)), found[1])
    if other.time.total == best.time.total:
        return words
    gaps = {name: theirs - own for name, theirs, own in zip(best.time._fields, other.time, best.time, strict=True)}
    return (
        f"{words} {_named(other.layout)} is {other.time.total / best.time.total - 1:.1%} slower, mostly from "
        f"{_TIME_PARTS[max(gaps, key=gaps.__getitem__)]}."
    )


def why_none_fits(question: Question) -> str:
    demand, work = question.demand, question.work
    layouts = [choices.leanest(demand, work, split) for split in question.splits()]
    if not layouts:
        needed = max(demand.min_devices, demand.replica_devices)
        multiple = f"in a multiple of {demand.replica_devices}, " * (demand.replica_devices > 1)
        return (
            f"No layout is possible: resources.devices and {demand.multiple_fields} need at least {needed:,} devices, "
            f"{multiple}and the cluster has {question.devices:,}."
        )
    memory, layout = min(((memory_of(work, layout), layout) for layout in layouts), key=lambda pair: pair[0].total)
    size, part = max(zip(memory, memory._fields, strict=True))
    return (
        f"No layout fits in memory. The smallest, {_named(layout)}, needs {memory.total / 1e9:,.1f} GB on a device "
        f"({size / 1e9:,.1f} GB of it for the {part}), and a trainer may use {question.room_bytes / 1e9:,.1f} GB."
    )


def smallest_changes(question: Question) -> list[str]:
    """Each is enough by itself. Of the pinned values, only the first that helps is named."""
    unpinned = next(_unpinnings(question), None)
    others = _more_nodes(question), _offloading(question), _larger_gpu(question), _shorter_rows(question)
    return [change for change in (unpinned, *others, _quantising(question)) if change]


def on_precision(precision: Precision, device: Device) -> Iterator[str]:
    if not device.memory_bytes:
        return
    if precision in (Precision.BF16, Precision.FP8) and not device.has_bf16:
        yield f"A {device.name} has no bf16, so it would be far slower than this. Set train.precision to fp16."
    elif precision is Precision.FP8 and not device.has_fp8:
        yield f"A {device.name} has no fp8 units, so it would be slower than these figures, which are bf16's."
    elif precision is Precision.FP32 and not device.has_bf16:
        yield f"With train.precision fp16, a {device.name} is several times as fast."


def on_speed(machine: Machine) -> Iterator[str]:
    if machine.speed != 1:
        flops = machine.device.flops if machine.has_gpus else machine.device.fp32_flops
        tflops = machine.speed * flops * machine.device.matmul_share / 1e12
        yield f"A device is taken to reach {tflops:.3g} TFLOP/s, which is {machine.speed:.3g} times the table's figure."


def _named(layout: Layout) -> str:
    return f"{layout} (ZeRO {layout.zero})"


def _fits(question: Question) -> bool:
    demand, work = question.demand, question.work
    if refused_setting(demand):
        return False
    if work.goes_row_by_row and (demand.micro_batch_size or 1) > 1:
        return False
    layouts = (choices.leanest(demand, work, split) for split in question.splits())
    return any(memory_of(work, layout).total <= question.room_bytes for layout in layouts)


def _with(question: Question, **changes: Any) -> Question:
    return replace(question, demand=replace(question.demand, **changes))


def _unpinnings(question: Question) -> Iterator[str]:
    pinned = [name for name in _PINS if getattr(question.demand, name) is not None]
    for names in [*([name] for name in pinned), pinned] if pinned else ():
        if _fits(freed := _with(question, **dict.fromkeys(names))) and (found := rank_layouts(freed, 1)):
            values = {name: getattr(found[0].layout, name) or "auto" for name in names}
            settings = (
                f"{'train' if name == 'micro_batch_size' else 'parallel'}.{name} to {value}"
                for name, value in values.items()
                if value != getattr(question.demand, name)
            )
            yield f"Set {', '.join(settings)}."
    if question.demand.max_devices and _fits(_with(question, min_devices=1, max_devices=None)):
        yield "Set resources.devices to auto."


def _more_nodes(question: Question) -> str | None:
    node_devices = question.machine.node_devices

    def fits_on(nodes: int) -> bool:
        return _fits(replace(_with(question, max_devices=None), devices=nodes * node_devices))

    too_few = enough = question.devices // node_devices
    if fits_on(enough):
        return None
    while not fits_on(enough := 2 * enough):
        if enough > _MOST_NODES:
            return None
        too_few = enough
    counts = range(too_few + 1, enough + 1)
    nodes = counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=fits_on)]
    limit = ", and let resources.devices take them" if question.demand.max_devices else ""
    return f"Use {nodes:,} nodes of {node_devices}{limit}."


def _offloading(question: Question) -> str | None:
    place = "cpu" if question.work.on_gpus else "disk"
    if question.demand.offload != "none" or not _fits(_with(question, offload=place)):
        return None
    work, layout = question.work, Layout(zero=3 if question.demand.zero is None else question.demand.zero)
    size_gb = (state_bytes(work.shape, layout, 0) + offloaded_frozen_bytes(work, layout, 0)) / 1e9
    return f"Set parallel.offload to {place}, which needs {size_gb:,.0f} GB there in all, and makes steps slower."


def _larger_gpu(question: Question) -> str | None:
    own_bytes = question.machine.device.memory_bytes
    for gpu in sorted(GPUS, key=lambda gpu: gpu.memory_bytes) if own_bytes else ():
        room_bytes = question.room_bytes * gpu.memory_bytes / own_bytes
        if gpu.memory_bytes > own_bytes and _fits(replace(question, room_bytes=room_bytes)):
            return f"Use {gpu.name} GPUs."
    return None


def _shorter_rows(question: Question) -> str | None:
    seq_len = question.work.seq_len
    while (seq_len := seq_len // 2) >= _SHORTEST_SEQ_LEN:
        if _fits(replace(question, work=replace(question.work, seq_len=seq_len))):
            return f"Set data.seq_len to {seq_len // question.work.objective.sides}, which changes the run."
    return None


def _quantising(question: Question) -> str | None:
    shape = question.work.shape
    if not shape.lora or shape.lora.quantises or not shape.allows(Technique.ZERO3):
        return None
    work = replace(question.work, shape=replace(shape, lora=replace(shape.lora, quantises=True)))
    return "Set model.lora.quantize to nf4, which changes the run." if _fits(replace(question, work=work)) else None
