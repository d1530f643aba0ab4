"""The time that one device computes for: matmuls and attention by their FLOPs, the rest by the bytes that it moves."""

import functools
from typing import NamedTuple

from everstep.service.planner.machines import Machine
from everstep.service.planner.memory import mlp_width
from everstep.service.planner.sizes import Count, dropout_width_of
from everstep.service.planner.workload import FP32_BYTES, Workload
from everstep.workers.contract.config import Precision


class Times(NamedTuple):
    """For one micro-batch, forward and backward."""

    block: float
    recomputed: float  # of a block
    head: float
    attention: float  # which is a part of `block`
    weight_gradients: float  # likewise, without the experts'


_CPU_HALF_SIZE = 24
_LAUNCH_SECONDS = 1e-3  # the host takes this long to start a block's kernels
_LOGIT_PASSES = 8
_FUSED_PASSES = 0.6  # a compiled Llama's passes over memory, as a multiple of a GPT's
_ATTENTION_PASSES = 3.5  # the backward pass computes the scores again, so it has five matmuls to the forward's two
# Tiles on the diagonal are half masked, and each has a fixed cost. Figure 7 of the FlashAttention-2 paper fits this.
_WASTED_KEYS = 275
_SELECTIVE_PASSES = 0.09
_MASKING_BYTES = 11  # for each input of an adapter with dropout: its random number and its mask
_DEQUANTISING_BYTES = 12.5  # for each weight: its code, its index and its level, before it is written


@functools.lru_cache(4096)
def kernel_times(
    work: Workload, machine: Machine, tp: int, tokens: float, recompute: str, copies_of_experts: int
) -> Times:
    """`copies_of_experts` ranks send their tokens to each of this one's experts."""
    shape, device, sizes, size = work.shape, machine.device, work.sizes(tp), work.value_bytes
    efficiency, hidden = machine.efficiency, shape.hidden_size
    plain = Precision.BF16 if work.precision is Precision.FP8 else work.precision

    def matmul_seconds(parameters: float, rows: float, width: float, precision: Precision) -> float:
        """Returns the time of one pass."""
        rate = device.peak_flops(precision) * device.matmul_share
        # With so few rows or channels, moving the operands takes as long as multiplying them.
        half_size = rate * size / 2 / device.memory_rate if machine.has_gpus else _CPU_HALF_SIZE
        return 2 * parameters * rows / rate * (1 + half_size / rows + half_size / width)

    def with_backward(forward: Precision, parameters: Count, rows: float, width: float) -> float:
        """The weights' gradients are never in fp8."""
        trained, whole, *_ = parameters
        return 2 * matmul_seconds(whole, rows, width, forward) + matmul_seconds(trained, rows, width, plain)

    width = hidden / tp**0.5  # TP narrows one of a weight's two sides
    products = with_backward(work.precision, sizes.block, tokens, width)
    forward = matmul_seconds(sizes.block.whole, tokens, width, work.precision)
    weight_gradients = matmul_seconds(sizes.block.trained, tokens, width, plain)
    if experts := shape.experts:
        rows, width = tokens * copies_of_experts * experts.per_token / experts.count, min(hidden, experts.mlp_size / tp)
        products += with_backward(plain, sizes.experts, rows, width) / copies_of_experts
        forward += matmul_seconds(sizes.experts.whole, rows, width, plain) / copies_of_experts

    has_flash = work.has_gate or not device.has_bf16  # without bf16 units, its share is that of the plain kernels
    attention_share = device.attention_share * (1 if has_flash else efficiency.plain_attention)
    scores = tokens * (_keys_seen(work) + _WASTED_KEYS * machine.has_gpus) * shape.heads / tp
    attention = _ATTENTION_PASSES * 4 * scores * shape.head_size / (device.peak_flops(plain) * attention_share)
    a_pass = tokens * (8 * hidden + 2 * mlp_width(shape)) / tp * size / device.memory_rate
    unfused = 0 if work.is_tuned or work.is_compiled else efficiency.unfused_passes
    moving = a_pass * (_FUSED_PASSES * efficiency.passes + unfused if work.has_gate else efficiency.passes)
    moving += tokens * dropout_width_of(shape, tp) * (_MASKING_BYTES + 4 * size) / device.memory_rate
    selective = _SELECTIVE_PASSES * efficiency.passes * a_pass if work.is_tuned else moving / 3
    full = forward + attention / _ATTENTION_PASSES + moving / 3
    again = {"none": 0, "selective": selective, "full": full}[recompute]

    head_parameters = sizes.embedding if shape.tied else sizes.head
    head = with_backward(plain, head_parameters, tokens, hidden)
    head += _LOGIT_PASSES * FP32_BYTES * tokens * shape.vocab_size / tp / device.memory_rate
    quantised = sizes.block.quantised + sizes.experts.quantised / copies_of_experts
    dequantising = 2 * (_DEQUANTISING_BYTES + size) * quantised / device.memory_rate  # forward, and again backward
    block = max(products + attention + moving + dequantising, _LAUNCH_SECONDS)
    return Times(*(seconds / machine.speed for seconds in (block, again, head, attention, weight_gradients)))


def _keys_seen(work: Workload) -> float:
    """By an average query, under the causal mask."""
    shape, length = work.shape, work.seq_len
    window = min(length, shape.window or length)
    windowed = len(shape.windowed_layers) / shape.layers
    return windowed * window * (1 - window / length / 2) + (1 - windowed) * length / 2
