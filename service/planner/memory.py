"""The memory that the fullest device of a layout needs, at its fullest moment."""

from collections.abc import Iterator
from typing import NamedTuple

from everstep.service.planner.activations import activation_bytes, layer_bytes, tokens_at_once
from everstep.service.planner.demand import StateBytes
from everstep.service.planner.sizes import Holding, holding_of
from everstep.service.planner.workload import FP32_BYTES, Workload
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.layout import Layout, ceil_div

_LOGITS_AT_ONCE = {False: 1 << 24, True: 1 << 28}  # in the engine's chunked loss, on a CPU and on a GPU
# These four are fitted to `benchmarks.planner`.
_CPU_RUNTIME_BYTES = 245_000_000  # Python, PyTorch and transformers
_HEAP_SLACK = 0.25  # what malloc holds beside the tensors that come and go, as a share of them
_LOGIT_SLACK = 1.0  # beside the logits
_STATE_SLACK = 0.1  # and the gaps that making the model's state leaves, as a share of that
_BACKWARD_SHARE = 0.4  # the gradients of a block's activations that exist at once, as a share of what it keeps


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
    return max(_full_moments(work, layout), key=sum)


def resident_bytes(work: Workload, layout: Layout) -> int:
    """Of a trainer on a CPU, without its snapshots. With the heap's slack, another moment may be the fullest."""
    moments = _full_moments(work, layout)
    return _CPU_RUNTIME_BYTES + max(memory.total + _slack_bytes(work, layout, memory) for memory in moments)


def state_bytes(shape: Architecture, layout: Layout, pp_rank: int) -> int:
    """One rank's trained weights and optimizer state, which is what a snapshot holds."""
    held = holding_of(shape, layout, pp_rank)
    trained = held.dense.trained / layout.shards + held.experts.trained / layout.ep / layout.expert_shards
    return int(3 * FP32_BYTES * trained)


def zero_bytes(parameters: float, zero: int, shards: int, each: StateBytes) -> StateBytes:
    """Rajbhandari et al.: stage 1 shards the optimizer, 2 also the gradients, and 3 also the weights."""
    whole, part = parameters, parameters / shards
    return StateBytes(
        each.weights * (part if zero >= 3 else whole),
        each.gradients * (part if zero >= 2 else whole),
        each.optimizer * (part if zero >= 1 else whole),
    )


def _slack_bytes(work: Workload, layout: Layout, memory: Memory) -> int:
    slack = _HEAP_SLACK * (memory.activations + memory.buffers) + _STATE_SLACK * memory.state
    if memory.logits:  # they are too large for the gaps that the blocks have left
        slack += _LOGIT_SLACK * memory.logits + _working_bytes(work, layout)
    return int(slack)


def _full_moments(work: Workload, layout: Layout) -> Iterator[Memory]:
    for held in work.holdings(layout):
        state = _state_of_rank(work, layout, held)
        yield from (Memory(*state, *moment) for moment in _moments_of_rank(work, layout, held))


def _state_of_rank(work: Workload, layout: Layout, held: Holding) -> tuple[float, float, float]:
    each, is_offloaded = _bytes_of_a_parameter(work, layout), _is_offloaded(work, layout)
    frozen_bytes = 0 if is_offloaded and layout.zero == 3 else work.value_bytes
    weights = gradients = optimizer = 0.0
    for count, owners, shards in ((held.dense, 1, layout.shards), (held.experts, layout.ep, layout.expert_shards)):
        if count.whole:
            state = zero_bytes(count.trained / owners, layout.zero, shards, each)
            frozen = frozen_bytes * (count.whole - count.trained) / owners / (shards if layout.zero == 3 else 1)
            weights += state.weights + frozen
            gradients += state.gradients
            optimizer += state.optimizer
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
    """Activations, logits and buffers: in a block's backward pass, at the loss, and as the embedding is reduced."""
    sizes, size, tokens = work.sizes(layout.tp), work.value_bytes, tokens_at_once(work, layout)
    is_sharded = layout.shards > 1
    gathered = size if layout.zero == 3 and (is_sharded or size < FP32_BYTES or layout.offload != "none") else 0
    summed = FP32_BYTES if layout.zero >= 2 and is_sharded else 0  # a whole gradient, until it is reduced
    received = 0 if work.on_gpus else FP32_BYTES * (1 - 1 / layout.shards)  # on gloo, the others' parts arrive unsummed
    block_trained, block = (own + experts / layout.ep for own, experts in zip(sizes.block, sizes.experts, strict=True))
    head = sizes.embedding if work.shape.tied else sizes.head
    kept = activation_bytes(work, layout, held)

    # Throughout the backward pass: the weights that make whole logits, and a tied embedding's gradient.
    if work.has_whole_logits:
        lasting = gathered * (sizes.embedding.whole + sizes.head.whole + sizes.rest.whole) + size * head.trained
    else:
        lasting = summed * head.trained * (work.shape.tied and held.has_embedding and held.has_head)
    in_block = 2 * gathered * block + (size + 2 * summed + received) * block_trained + _working_bytes(work, layout)
    moments = [(kept, 0.0, lasting + in_block)]
    if held.has_head:
        at_head = max(lasting, gathered * head.whole + summed * head.trained)
        moments.append((kept, _logit_bytes(work, layout, tokens), at_head))
    if held.has_embedding or held.has_head:
        moments.append((kept * (layout.pp > 1), 0.0, (summed + received) * head.trained))
    return moments


def _working_bytes(work: Workload, layout: Layout) -> float:
    """Of one block's backward pass."""
    kept = tokens_at_once(work, layout) * layer_bytes(work, layout.tp, "none")
    return kept * (
        _BACKWARD_SHARE + (layout.recompute == "full" or (layout.recompute == "selective" and not work.is_tuned))
    )


def _logit_bytes(work: Workload, layout: Layout, tokens: float) -> float:
    width, size = ceil_div(work.shape.vocab_size, layout.tp), work.value_bytes
    if work.has_whole_logits:  # their softmax, its gradient and theirs
        return 3 * FP32_BYTES * tokens * width
    chunks = -(-tokens // max(1, _LOGITS_AT_ONCE[work.on_gpus] // width))
    logits = tokens / chunks * width * (FP32_BYTES + size * (size < FP32_BYTES))
    return logits + 4 * size * tokens * work.shape.hidden_size  # the final norm's input and output, and gradients
