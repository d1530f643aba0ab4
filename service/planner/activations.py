"""What a forward pass keeps for the backward pass."""

import functools

from everstep.service.planner.sizes import Holding
from everstep.service.planner.workload import FP32_BYTES, Workload
from everstep.workers.contract.architecture import OWN_ATTENTION, Architecture
from everstep.workers.contract.layout import Layout


@functools.lru_cache(1024)
def layer_bytes(work: Workload, tp: int, recompute: str) -> float:
    """For each token. A 16-bit GPT layer with dropout has Korthikanti et al.'s 34h + 5as, or 34h / t if selective."""
    shape, size = work.shape, work.value_bytes
    hidden, queries, keys = shape.hidden_size, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    if recompute == "full":
        return size * hidden / tp
    routed = hidden * shape.experts.per_token * _expert_share(shape) if shape.experts else 0
    if recompute == "selective" and (work.has_gate or not work.is_tuned):  # the input, and each matmul's output
        hidden_values = hidden * (2 if work.is_tuned else 3)
        return size * ((hidden_values + 2 * queries + 2 * keys + (1 + work.has_gate) * mlp_width(shape)) / tp + routed)
    normed = 2 * hidden + (queries + keys) * shape.qk_norm
    is_unfused = work.has_gate and not work.on_gpus  # the CPU's RMSNorm keeps an fp32 result from half way
    kept: float = size * (normed + 2 * queries + 2 * keys) + is_unfused * FP32_BYTES * normed * (1 if size == 4 else 2)
    mlp_values = 2 + work.has_gate
    if shape.model_class == "GPT2LMHeadModel" and not work.is_tuned:  # its GELU is written out in steps
        mlp_values += 3
    kept += size * mlp_values * mlp_width(shape)
    if shape.has_dropout:
        mask_bytes = 1 if size == 2 else size
        kept += 2 * mask_bytes * hidden
        if recompute == "none" and not work.on_gpus:  # only a GPU has fused attention with dropout
            kept += (2 * size + mask_bytes) * shape.heads * work.seq_len
    return kept / tp + 2 * size * (hidden / (tp if work.is_tuned else 1) + routed)


def activation_bytes(work: Workload, layout: Layout, held: Holding) -> float:
    tokens, under_way = tokens_at_once(work, layout), micro_batches_under_way(work, layout, held.pp_rank)
    kept = held.layers * layer_bytes(work, layout.tp, layout.recompute)
    if layout.pp > 1 and layout.schedule == "zero_bubble":  # each matmul's gradient waits with its input
        under_way = min(under_way + held.pp_rank, layout.micro_batches(work.global_batch_size))
        kept = max(kept, held.layers * layer_bytes(work, layout.tp, "none") * held.pp_rank / under_way)
    if work.shape.support.attention != OWN_ATTENTION and not work.is_tuned:  # transformers' mask, for all layers
        kept += work.value_bytes * work.seq_len
    return tokens * under_way * kept


def tokens_at_once(work: Workload, layout: Layout) -> float:
    """Those of a micro-batch on one CP rank."""
    return (1 if work.goes_row_by_row else layout.micro_batch_size) * work.seq_len / layout.cp


def micro_batches_under_way(work: Workload, layout: Layout, pp_rank: int) -> float:
    """The most that a rank has run forward and not yet backward, each counted for all of the rank's layers."""
    if layout.pp == 1:
        return 1
    count = layout.micro_batches(work.global_batch_size)
    if layout.schedule == "interleaved":
        in_a_round = -(-count // max(1, count // layout.pp))
        return min(count, (in_a_round + 2 * (layout.pp - 1 - pp_rank) + 1) / 2)
    most = {"gpipe": count, "dualpipe": layout.pp + 0.5}.get(layout.schedule, layout.pp - pp_rank)
    return min(count, most)


def mlp_width(shape: Architecture) -> float:
    share = _expert_share(shape)
    routed = shape.experts.per_token * shape.experts.mlp_size if shape.experts else 0
    return share * routed + (1 - share) * shape.mlp_size


def _expert_share(shape: Architecture) -> float:
    return len(shape.experts.layers) / shape.layers if shape.experts else 0
