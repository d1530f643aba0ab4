"""The memory that the fullest device of a layout needs, at its fullest moment."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from everstep.service.planner.demand import StateBytes
from everstep.service.planner.sizes import Count, Holding, dropout_width_of, holding_of, muon_work_of
from everstep.service.planner.workload import FP32_BYTES, Workload
from everstep.workers.contract.architecture import OWN_ATTENTION, Architecture
from everstep.workers.contract.layout import Layout, ceil_div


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
    masked = (size + 1) * dropout_width_of(shape, tp)
    return kept / tp + masked + 2 * size * (hidden / (tp if work.is_tuned else 1) + routed)


def activation_bytes(work: Workload, layout: Layout, held: Holding) -> float:
    tokens, under_way = tokens_at_once(work, layout), micro_batches_under_way(work, layout, held.pp_rank)
    kept = (held.layers - held.forward_only) * layer_bytes(work, layout.tp, layout.recompute)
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


_LOGITS_AT_ONCE = {False: 1 << 24, True: 1 << 28}  # in the engine's chunked loss, on a CPU and on a GPU
# These four are fitted to `benchmarks.planner`.
CPU_RUNTIME_BYTES = 245_000_000  # Python, PyTorch and transformers
_HEAP_SLACK = 0.25  # what malloc holds beside the tensors that come and go, as a share of them
_LOGIT_SLACK = 1.0  # beside the logits
_STATE_SLACK = 0.1  # and the gaps that making the model's state leaves, as a share of that
_BACKWARD_SHARE = 0.4  # the gradients of a block's activations that exist at once, as a share of what it keeps
_MUON_BYTES_A_VALUE = 16  # of the matrix that a rank orthogonalises: its pieces, and the iteration's products


class Memory(NamedTuple):
    """In bytes. PyTorch's own code, CUDA and NCCL come on top."""

    weights: float
    gradients: float
    optimizer: float  # with any fp32 master weights
    activations: float
    logits: float
    buffers: float  # gathered weights, gradients on their way, and a backward pass's working space

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return int(sum(self))


def memory_of(work: Workload, layout: Layout) -> Memory:
    return max(_full_moments(work, layout, work.holdings(layout)), key=sum)


def memory_of_stage(work: Workload, layout: Layout, held: Holding) -> Memory:
    return max(_full_moments(work, layout, [held]), key=sum)


def resident_bytes(work: Workload, layout: Layout) -> int:
    """Returns a CPU trainer's memory, without snapshots. With the heap's slack, another moment may be the fullest."""
    moments = _full_moments(work, layout, work.holdings(layout))
    return CPU_RUNTIME_BYTES + max(memory.total + _slack_bytes(work, layout, memory) for memory in moments)


def state_bytes(shape: Architecture, layout: Layout, pp_rank: int) -> int:
    """One rank's trained weights and optimizer state, which is what a snapshot holds."""
    held = holding_of(shape, layout, pp_rank)
    return int(held.dense.state_bytes / layout.shards + held.experts.state_bytes / layout.ep / layout.expert_shards)


def offloaded_frozen_bytes(work: Workload, layout: Layout, pp_rank: int) -> int:
    """One rank's frozen weights and its teacher's, which only ZeRO 3 offloads."""
    held = holding_of(work.shape, layout, pp_rank)
    dense, experts = (count.frozen_bytes(work.value_bytes) for count in (held.dense, held.experts))
    own = int(dense / layout.shards + experts / layout.ep / layout.expert_shards) * (layout.zero == 3)
    return own + (offloaded_frozen_bytes(work.of_teacher, layout, pp_rank) if work.of_teacher else 0)


def one_block_bytes(work: Workload, layout: Layout) -> int:
    """What a pass through one block takes alone: its weights, their gradients and its activations."""
    trained, whole, *_ = _block_of(work, layout)
    kept = tokens_at_once(work, layout) * layer_bytes(work, layout.tp, "none")
    return int(2 * work.value_bytes * whole + (work.value_bytes + FP32_BYTES) * trained + (1 + _BACKWARD_SHARE) * kept)


def zero_bytes(parameters: float, zero: int, shards: int, each: StateBytes) -> StateBytes:
    """Rajbhandari et al.: stage 1 shards the optimizer, 2 also the gradients, and 3 also the weights."""
    whole, part = parameters, parameters / shards
    return StateBytes(
        each.weights * (part if zero >= 3 else whole),
        each.gradients * (part if zero >= 2 else whole),
        each.optimizer * (part if zero >= 1 else whole),
    )


def _block_of(work: Workload, layout: Layout) -> Count:
    """With the experts that one rank computes with."""
    sizes = work.sizes(layout.tp)
    return Count(*(own + experts / layout.ep for own, experts in zip(sizes.block, sizes.experts, strict=True)))


def _slack_bytes(work: Workload, layout: Layout, memory: Memory) -> int:
    slack = _HEAP_SLACK * (memory.activations + memory.buffers) + _STATE_SLACK * memory.state
    if memory.logits:  # they are too large for the gaps that the blocks have left
        slack += _LOGIT_SLACK * memory.logits + _working_bytes(work, layout)
    return int(slack)


def _full_moments(work: Workload, layout: Layout, holdings: Iterable[Holding]) -> Iterator[Memory]:
    for held in holdings:
        state = _state_of_rank(work, layout, held)
        moments = (Memory(*state, *moment) for moment in _moments_of_rank(work, layout, held))
        yield from _with_teacher(work.of_teacher, layout, held.pp_rank, list(moments)) if work.of_teacher else moments


def _with_teacher(teacher: Workload, layout: Layout, pp_rank: int, moments: list[Memory]) -> Iterator[Memory]:
    """It keeps its weights, and the last hidden states of all of a step's tokens."""
    held, sizes, size = holding_of(teacher.shape, layout, pp_rank), teacher.sizes(layout.tp), teacher.value_bytes
    weights, tokens = _state_of_rank(teacher, layout, held)[0], tokens_at_once(teacher, layout)
    all_tokens = layout.most_rows(teacher.global_batch_size) * teacher.seq_len / layout.cp
    hidden = held.has_head * size * teacher.shape.hidden_size * all_tokens
    gathered = size * (layout.zero == 3 and (layout.shards > 1 or layout.offload != "none"))
    head = gathered * (sizes.embedding if teacher.shape.tied else sizes.head).whole
    for own in moments:
        at_loss = {"logits": 3 * own.logits, "buffers": own.buffers + head} if own.logits else {}
        yield own._replace(weights=own.weights + weights, activations=own.activations + hidden, **at_loss)
    in_block = 2 * gathered * _block_of(teacher, layout).whole + tokens * layer_bytes(teacher, layout.tp, "none")
    yield own._replace(weights=own.weights + weights, activations=hidden, logits=0, buffers=in_block)


def _state_of_rank(work: Workload, layout: Layout, held: Holding) -> tuple[float, float, float]:
    each, is_offloaded = _bytes_of_a_parameter(work, layout), _is_offloaded(work, layout)
    holds_frozen = not (is_offloaded and layout.zero == 3)
    weights = gradients = optimizer = 0.0
    for count, owners, shards in ((held.dense, 1, layout.shards), (held.experts, layout.ep, layout.expert_shards)):
        if count.whole:
            state = zero_bytes(count.trained / owners, layout.zero, shards, each)
            frozen = holds_frozen * count.frozen_bytes(work.value_bytes) / owners / (shards if layout.zero == 3 else 1)
            weights += state.weights + frozen
            gradients += state.gradients
            optimizer += state.optimizer
            if not (work.state_bytes or is_offloaded):  # Muon has one moment less
                optimizer -= FP32_BYTES * count.muon / owners / shards
    return weights, gradients, optimizer


def _bytes_of_a_parameter(work: Workload, layout: Layout) -> StateBytes:
    if work.state_bytes:
        return work.state_bytes
    has_master = work.value_bytes < FP32_BYTES or layout.offload != "none"
    weights = 0 if has_master and layout.zero == 3 else work.value_bytes  # they are cast anew for each use
    return StateBytes(weights, FP32_BYTES, 0 if _is_offloaded(work, layout) else FP32_BYTES * (2 + has_master))


def _is_offloaded(work: Workload, layout: Layout) -> bool:
    return layout.offload == "disk" or (layout.offload == "cpu" and work.on_gpus)


def _moments_of_rank(work: Workload, layout: Layout, held: Holding) -> list[tuple[float, float, float]]:
    """Activations, logits and buffers: in a block's backward pass, at the loss, at the embedding, in the update."""
    sizes, size, tokens = work.sizes(layout.tp), work.value_bytes, tokens_at_once(work, layout)
    is_sharded = layout.shards > 1
    gathered = size if layout.zero == 3 and (is_sharded or size < FP32_BYTES or layout.offload != "none") else 0
    summed = FP32_BYTES if layout.zero >= 2 and is_sharded else 0  # a whole gradient, until it is reduced
    outgoing = FP32_BYTES * is_sharded * (1 if work.on_gpus else 1 + (layout.zero >= 2))  # gloo lets go of one late
    received = 0 if work.on_gpus else FP32_BYTES * (1 - 1 / layout.shards)  # on gloo, the others' parts arrive unsummed
    block = _block_of(work, layout)
    head = sizes.embedding if work.shape.tied else sizes.head
    kept = activation_bytes(work, layout, held)

    # Throughout the backward pass: the weights that make whole logits, and a tied embedding's gradient.
    if work.has_whole_logits:
        lasting = gathered * (sizes.embedding.whole + sizes.head.whole + sizes.rest.whole) + size * head.trained
    else:
        lasting = summed * head.trained * (work.shape.tied and held.has_embedding and held.has_head)
    # Two blocks are gathered at a time, and one of them is dequantised.
    fetched = 2 * block.weight_bytes(size) * bool(gathered) + size * block.quantised
    in_block = fetched + (size + outgoing + received) * block.trained + _working_bytes(work, layout)
    moments = [(kept, 0.0, lasting + in_block)]
    if held.has_head:
        at_head = max(lasting, gathered * head.whole + summed * head.trained)
        moments.append((kept, _logit_bytes(work, layout, tokens), at_head))
    if held.has_embedding or held.has_head:
        of_tokens = (2 * size + FP32_BYTES) * tokens * work.shape.hidden_size
        moments.append(
            (kept * (layout.pp > 1), 0.0, (summed + received) * head.trained + summed * block.trained + of_tokens)
        )
    if work.shape.uses_muon:
        moments.append((0.0, 0.0, _MUON_BYTES_A_VALUE * muon_work_of(work.shape).largest_values))
    return moments


def _working_bytes(work: Workload, layout: Layout) -> float:
    """Returns the working memory of one block's backward pass."""
    kept = tokens_at_once(work, layout) * layer_bytes(work, layout.tp, "none")
    return kept * (
        _BACKWARD_SHARE + (layout.recompute == "full" or (layout.recompute == "selective" and not work.is_tuned))
    )


def _logit_bytes(work: Workload, layout: Layout, tokens: float) -> float:
    width, size = ceil_div(work.shape.vocab_size, layout.tp), work.value_bytes
    if work.has_whole_logits:  # their softmax, its gradient and theirs
        return 3 * FP32_BYTES * tokens * width
    chunks = -(-tokens // max(1, _LOGITS_AT_ONCE[work.on_gpus] // width))
    logits = tokens / chunks * width * (FP32_BYTES + (size + FP32_BYTES) * (size < FP32_BYTES))
    return logits + 4 * size * tokens * work.shape.hidden_size  # the final norm's input and output, and gradients
