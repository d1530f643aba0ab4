"""A step's time, by part. Communication counts only as far as computing does not hide it."""

import functools
import math
from typing import NamedTuple

from everstep.service.planner.kernels import Times, kernel_times
from everstep.service.planner.machines import Machine
from everstep.service.planner.memory import tokens_at_once
from everstep.service.planner.sizes import Holding, muon_work_of
from everstep.service.planner.workload import FP32_BYTES, Workload
from everstep.workers.contract.config import Objective, Precision
from everstep.workers.contract.layout import Layout, ceil_div
from everstep.workers.contract.schedules import splits_backward

LINK_SHARE = 0.8  # of a link's rate, which NCCL reaches
_LAUNCH_SECONDS = 10e-6
_HOP_SECONDS = 1e-6  # within a node
_NETWORK_HOP_SECONDS = 6e-6
_GLOO_HOP_SECONDS = 200e-6


class Cost(NamedTuple):
    latency_seconds: float
    seconds_a_byte: float

    def of(self, size_bytes: float) -> float:
        return self.latency_seconds + size_bytes * self.seconds_a_byte


FREE = Cost(0, 0)


def ring(machine: Machine, ranks: int, in_node: int) -> Cost:
    """An all-gather or reduce-scatter, by the bytes of the whole, among ranks of which a node has room for `in_node`.

    An all-reduce is both. A ring leaves a node through the network share of each of its ranks there.
    """
    if ranks == 1:
        return FREE
    local, rate = min(ranks, max(1, in_node)), machine.device.link_rate
    if local < ranks:
        rate = min(rate, local * machine.network_rate / machine.node_devices)
    return Cost(_latency(machine, ranks - 1, ranks // local - 1), (ranks - 1) / ranks / (rate * LINK_SHARE))


def all_to_all(machine: Machine, ranks: int, in_node: int) -> Cost:
    """By the bytes that each rank has."""
    local = min(ranks, max(1, in_node))
    within = (local - 1) / machine.device.link_rate
    across = (ranks - local) * machine.node_devices / machine.network_rate
    return Cost(_latency(machine, ranks - 1, local < ranks), max(within, across) / ranks / LINK_SHARE)


def to_neighbour(machine: Machine, ranks: int, in_node: int) -> Cost:
    """A send to the next of `ranks`, over the slowest link between any two."""
    rate = machine.device.link_rate if ranks <= in_node else machine.network_rate / machine.node_devices
    return Cost(_latency(machine, 1, ranks > in_node), 1 / (rate * LINK_SHARE))


def _stage_devices(layout: Layout) -> int:
    """Counts the neighbouring ranks of one pipeline stage. The mesh order is TP, CP, EP, PP, and the rest of DP."""
    return layout.tp * math.lcm(layout.cp, layout.ep)


def _latency(machine: Machine, hops: int, network_hops: int) -> float:
    hop_seconds = _HOP_SECONDS if machine.has_gpus else _GLOO_HOP_SECONDS
    return _LAUNCH_SECONDS + hops * hop_seconds + network_hops * _NETWORK_HOP_SECONDS


_BACKWARD_SHARE = 0.6  # of the time of a block, of which few weights or none have a gradient
_UPDATE_BYTES = 40  # for each parameter: the norm, fused AdamW, zeroing the gradient, and the cast
_OFFLOAD_RATES = {"cpu": 10e9, "disk": 2e9}  # in bytes a second for each device, with the update on the host


class StepTime(NamedTuple):
    """In seconds, on the busiest rank."""

    compute: float
    recompute: float
    tp: float
    cp: float
    ep: float
    pp: float  # sends that a stage waits for
    bubble: float
    dp: float
    optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


def step_time(work: Workload, machine: Machine, layout: Layout) -> StepTime:
    rows, at_once = layout.most_rows(work.global_batch_size), tokens_at_once(work, layout)
    count = ceil_div(rows, round(at_once * layout.cp / work.seq_len))
    tokens = rows / count * work.seq_len / layout.cp  # of an average micro-batch
    times = kernel_times(work, machine, layout.tp, tokens, layout.recompute, layout.ep)
    held = max(
        work.holdings(layout),
        key=lambda held: held.layers * (times.block + times.recomputed) + held.has_head * times.head,
    )
    trained = held.dense.trained + held.experts.trained / layout.ep
    compute = (held.layers - _BACKWARD_SHARE * held.forward_only) * times.block + held.has_head * times.head
    compute += _forward_passes(work, machine, layout, tokens, held, times)
    compute += _accumulation_bytes(work, layout) * trained / machine.device.memory_rate
    recompute = (held.layers - held.forward_only) * times.recomputed
    tp, cp, ep = (held.layers * seconds for seconds in _within_a_block(work, machine, layout, tokens, times))
    busy, idle = compute + recompute + tp + cp + ep, bubble_micro_batches(layout, count, work.puts_gradients_off)
    return StepTime(
        compute=count * compute,
        recompute=count * recompute,
        tp=count * tp,
        cp=count * cp,
        ep=count * ep,
        pp=_sends(work, machine, layout, tokens, count),
        bubble=idle * busy,
        dp=_data_parallel(work, machine, layout, held, count, busy),
        optimizer=_update(machine, layout, held) + _orthogonalisation(work, machine, layout, held),
    )


def _forward_passes(
    work: Workload, machine: Machine, layout: Layout, tokens: float, held: Holding, own: Times
) -> float:
    """What an objective adds to a micro-batch: a teacher, KTO's mismatched answers, and the head run twice."""
    if teacher := work.of_teacher:
        times = kernel_times(teacher, machine, layout.tp, tokens, "full", layout.ep)
        return teacher.shape.layers / layout.pp * times.recomputed + held.has_head * times.head / 2
    if work.objective is Objective.KTO:
        forward = kernel_times(work, machine, layout.tp, tokens, "full", layout.ep).recomputed
        return held.layers * forward + held.has_head * own.head * 2 / 3
    return held.has_head * own.head / 3 * work.objective.is_preference


def _accumulation_bytes(work: Workload, layout: Layout) -> int:
    """Returns the memory traffic that takes a parameter's gradient to fp32, in each micro-batch."""
    if layout.zero >= 2 and layout.shards > 1:
        return 6  # it is cast into the reduce-scatter's buffer
    return 10 if work.is_compiled else 8  # an eager matmul adds straight into the sum


def bubble_micro_batches(layout: Layout, count: int, puts_gradients_off: bool = True) -> float:
    """A rank's idle time, in the time that it takes for one micro-batch. `bubble_ratio` is exact, and slow."""
    others, missing = layout.pp - 1, max(0, layout.pp - count)
    if layout.schedule == "interleaved" or (layout.schedule == "dualpipe" and not puts_gradients_off):
        return (others + missing) / 2
    if layout.schedule == "zero_bubble" and puts_gradients_off:
        return (others + missing) / 3
    if layout.schedule == "dualpipe":
        return (others + 2 * missing + max(0, min(others, 2 * layout.pp - count))) / 6
    return others


def _within_a_block(
    work: Workload, machine: Machine, layout: Layout, tokens: float, times: Times
) -> tuple[float, float, float]:
    """TP's, CP's and EP's collectives, for one micro-batch."""
    shape, size, forwards = work.shape, work.value_bytes, 1 + (layout.recompute == "full")
    values, tp, cp, ep = tokens * shape.hidden_size, 0.0, 0.0, 0.0
    if layout.tp > 1:
        # Attention and the MLP each have an all-gather and a reduce-scatter in every pass.
        each = ring(machine, layout.tp, machine.node_devices).of(values * size)
        tp = (4 * (forwards + 1) + 2 * (work.is_tuned or layout.recompute == "selective")) * each
        if work.is_tuned:
            tp = _exposed(machine, tp, times.block - times.attention)
        elif not (splits_backward(layout) and work.puts_gradients_off):
            tp += _exposed(machine, 2 * each, times.weight_gradients) - 2 * each  # the backward reduce-scatters
    if layout.cp > 1:
        send = to_neighbour(machine, layout.cp, machine.node_devices // layout.tp)
        pairs = 2 * tokens * shape.kv_heads * shape.head_size / layout.tp
        # Keys and values travel while attention computes. Their gradients do not.
        hidden = (forwards + 1) * (layout.cp - 1) * send.of(pairs * size)
        cp = _exposed(machine, hidden, times.attention) + layout.cp * send.of(pairs * FP32_BYTES)
    if layout.ep > 1 and shape.experts:
        exchange = all_to_all(machine, layout.ep, machine.node_devices // layout.tp)
        ep = 2 * (forwards + 1) * exchange.of(values * shape.experts.per_token * size)
    return tp, cp, ep


def _sends(work: Workload, machine: Machine, layout: Layout, tokens: float, count: int) -> float:
    if layout.pp == 1:
        return 0
    send = to_neighbour(machine, layout.pp, machine.node_devices // _stage_devices(layout))
    each = send.of(tokens * work.shape.hidden_size * work.value_bytes / layout.tp)
    return 2 * each * (layout.pp - 1 + machine.efficiency.interference * count * layout.stages / layout.pp)


def _data_parallel(work: Workload, machine: Machine, layout: Layout, held: Holding, count: int, busy: float) -> float:
    """Weights travel beside forward passes, and gradients beside backward ones. `busy` is a micro-batch's time."""
    if layout.copies == 1:
        return 0
    stage, units = _stage_devices(layout), held.layers + held.has_embedding + held.has_head
    in_node = min(stage, machine.node_devices) // layout.tp * max(1, machine.node_devices // (stage * layout.pp))
    in_node = machine.node_devices // layout.tp if layout.pp == 1 else in_node
    gather = scatter = replicate = 0.0
    gradient_bytes = work.state_bytes.gradients if work.state_bytes else FP32_BYTES
    for group, owners, shards in ((held.dense, 1, layout.shards), (held.experts, layout.ep, layout.expert_shards)):
        if group.whole:
            trained, all_bytes = group.trained / owners / units, group.weight_bytes(work.value_bytes) / owners / units
            among = ring(machine, shards, in_node // owners)
            across = ring(machine, layout.copies // (owners * shards), in_node // (owners * shards))
            gather += units * among.of(all_bytes if layout.zero == 3 else trained * work.value_bytes)
            scatter += units * among.of(trained * gradient_bytes)
            replicate += units * 2 * across.of(trained * gradient_bytes / shards)
    regather, forward, backward = gather * (layout.zero == 3), busy / 3, 2 * busy / 3
    once = _exposed(machine, gather, forward) + _exposed(machine, regather + scatter + replicate, backward)
    # A tuned pipeline runs micro-batches in rounds, and reduces a part of a stage when its round is over.
    rescatter = scatter * (layout.zero >= 2) / (layout.pp if work.is_tuned else 1)
    others = _exposed(machine, regather, forward) + _exposed(machine, regather + rescatter, backward)
    # The first block's weights come before any computing, and the last gradients go after all of it.
    sizes = work.sizes(layout.tp)
    edge_share = max(1 / units, sizes.embedding.trained / max(1.0, held.dense.trained + held.experts.trained))
    return once + (count - 1) * others + min(1, edge_share) * (gather + scatter + replicate) * machine.has_gpus


def _exposed(machine: Machine, seconds: float, beside_seconds: float) -> float:
    """A CPU has to copy the bytes itself."""
    return (
        max(seconds - beside_seconds, 0) + machine.efficiency.interference * min(seconds, beside_seconds)
        if machine.has_gpus
        else seconds
    )


def _update(machine: Machine, layout: Layout, held: Holding) -> float:
    own = held.dense.trained / layout.shards + held.experts.trained / layout.ep / layout.expert_shards
    return _UPDATE_BYTES * own / min(machine.device.memory_rate, _OFFLOAD_RATES.get(layout.offload, float("inf")))


def _orthogonalisation(work: Workload, machine: Machine, layout: Layout, held: Holding) -> float:
    """Muon's matrices travel in bf16 to the ranks that work on them, back, and on to the other replicas."""
    if not work.shape.uses_muon:
        return 0
    muon, device, in_node = muon_work_of(work.shape), machine.device, machine.node_devices // layout.tp
    flops = max(muon.flops * held.layers / work.shape.layers / (layout.tp * layout.copies), muon.largest_flops)
    precision = Precision.BF16 if machine.has_gpus and device.has_bf16 else Precision.FP32
    own_bytes = 2 * (held.dense.muon / layout.shards + held.experts.muon / layout.ep / layout.expert_shards)
    replicas = layout.copies // layout.shards
    exchanges = all_to_all(machine, layout.shards, in_node), all_to_all(machine, layout.tp, machine.node_devices)
    sending = sum(2 * cost.of(own_bytes / replicas) for cost in exchanges)
    sending += ring(machine, replicas, in_node // layout.shards).of(own_bytes)
    return flops / (device.peak_flops(precision) * device.matmul_share * machine.speed) + sending


def least_seconds(work: Workload, machine: Machine, layout: Layout) -> float:
    """No layout of that split and schedule is faster. It costs little, so a search can leave most at this."""
    layers, rows = work.shape.layers, ceil_div(work.global_batch_size, layout.dp)
    blocks, head = _least_for_a_row(work, machine, layout.tp, layout.cp)
    busiest = max(blocks * ceil_div(layers, layout.pp) / layers, (blocks + head) / layout.pp)
    return (rows + bubble_micro_batches(layout, rows)) * busiest


@functools.lru_cache(1024)
def _least_for_a_row(work: Workload, machine: Machine, tp: int, cp: int) -> tuple[float, float]:
    """In all blocks, and in the head, when it is one of many in a micro-batch."""
    rows, layout = work.global_batch_size, Layout(tp=tp, cp=cp)
    tokens = rows * work.seq_len / cp
    times = kernel_times(work, machine, tp, tokens, "none", work.shape.experts.count if work.shape.experts else 1)
    block = times.block + sum(_within_a_block(work, machine, layout, tokens, times))
    return (work.shape.layers - work.shape.leading_frozen_layers) * block / rows, times.head / rows
