"""A model, reduced to the few sums that estimates need. A search asks for them thousands of times."""

import functools
from collections import defaultdict
from typing import NamedTuple

from everstep.workers.contract.architecture import NF4_BLOCK_BYTES, NF4_BLOCK_VALUES, Architecture, Technique, can_adapt
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.schedules import stage_layers


class Count(NamedTuple):
    """Parameters on one TP rank."""

    trained: float
    whole: float  # with the frozen ones
    muon: float = 0  # of the trained ones
    quantised: float = 0  # of the frozen ones

    @property
    def state_bytes(self) -> float:
        """The trained weights and their optimizer's state, in fp32. Muon has one moment, and AdamW two."""
        return 12 * self.trained - 4 * self.muon

    def frozen_bytes(self, value_bytes: int) -> float:
        return self.weight_bytes(value_bytes) - value_bytes * self.trained

    def weight_bytes(self, value_bytes: int) -> float:
        """As they are held, and as they travel."""
        return value_bytes * (self.whole - self.quantised) + NF4_BLOCK_BYTES / NF4_BLOCK_VALUES * self.quantised


class Sizes(NamedTuple):
    block: Count  # an average one, without its experts
    experts: Count  # all of an average block's
    embedding: Count
    head: Count  # none if it is tied
    rest: Count  # the final norm, and any learned positions. Both ends of a pipeline have them


class Holding(NamedTuple):
    """What one rank of a pipeline has."""

    pp_rank: int
    layers: int
    has_embedding: bool
    has_head: bool
    dense: Count
    experts: Count  # before EP shares them out
    forward_only: int = 0  # of its layers, which come before all that is trained


class _Part(NamedTuple):
    blocks: int
    is_first: bool
    is_last: bool
    forward_only: int
    trained_shares: tuple[float, float]  # of its dense weights and its experts, as multiples of an average block's


@functools.lru_cache(256)
def sizes_of(shape: Architecture, tp: int) -> Sizes:
    sums = _sums(shape)

    def count(kind: str, parts: int = 1) -> Count:
        return Count(*((sums[kind, field, True] / tp + sums[kind, field, False]) / parts for field in Count._fields))

    blocks = count("block", shape.layers), count("experts", shape.layers)
    return Sizes(*blocks, count("embedding"), count("head"), count("rest"))


class MuonWork(NamedTuple):
    flops: float  # of a step's orthogonalisations
    largest_flops: float  # of one matrix, which no two ranks share
    largest_values: int


@functools.lru_cache
def muon_work_of(shape: Architecture) -> MuonWork:
    flops, each, values = 0.0, [0.0], [0]
    for found in (found for found in shape.parameters() if found.is_trained and found.uses_muon):
        short, long = sorted(found.matrix_shape)
        each.append(5 * (4 * short**2 * long + 2 * short**3))  # three matmuls in each Newton-Schulz step
        values.append(short * long)
        flops += each[-1] * found.size / values[-1]
    return MuonWork(flops, max(each), max(values))


@functools.lru_cache(256)
def dropout_width_of(shape: Architecture, tp: int) -> float:
    """The inputs of an average block's adapters that LoRA's dropout masks on one TP rank, for each token."""
    downs = [one for one in shape.parameters() if one.module.endswith(".lora_A") and shape.lora and shape.lora.dropout]
    return sum(one.shape[-1] / (1 if one.tp_dim is None else tp) for one in downs) / shape.layers


def holding_of(shape: Architecture, layout: Layout, pp_rank: int) -> Holding:
    part = _part_of(shape, stage_layers(shape, layout.stages), layout, pp_rank)
    return _holding(sizes_of(shape, layout.tp), shape.tied, pp_rank, part)


@functools.lru_cache(4096)
def distinct_holdings(shape: Architecture, tp: int, pp: int, schedule: str) -> tuple[Holding, ...]:
    """Returns one holding for each set of like ranks: that of the first, which has the most micro-batches under way."""
    sizes, layout = sizes_of(shape, tp), Layout(pp=pp, schedule=schedule)
    layers = stage_layers(shape, layout.stages)
    first_ranks = {_part_of(shape, layers, layout, pp_rank): pp_rank for pp_rank in reversed(range(pp))}
    return tuple(_holding(sizes, shape.tied, pp_rank, part) for part, pp_rank in first_ranks.items())


def _part_of(shape: Architecture, layers: tuple[range, ...], layout: Layout, pp_rank: int) -> _Part:
    stages = layout.stages_of(pp_rank)
    own = [layer for stage in stages for layer in layers[stage]]
    dense, experts = (
        sum(shares[layer] for layer in own) / max(1, len(own)) if shares else 1 for shares in _trained_shares(shape)
    )
    forward_only = min(shape.leading_frozen_layers, len(layers[0])) * (0 in stages)  # a later stage goes back anyway
    return _Part(len(own), 0 in stages, len(layers) - 1 in stages, forward_only, (dense, experts))


@functools.lru_cache
def _trained_shares(shape: Architecture) -> tuple[list[float], ...]:
    """For each layer's dense weights, and for its experts. They are empty unless some matrices are frozen."""
    sizes = [0] * shape.layers, [0] * shape.layers
    if any(can_adapt(found) and not found.is_trained for found in shape.weights):
        for found in shape.parameters():
            if found.layer is not None and found.is_trained:
                sizes[found.is_expert][found.layer] += found.size
    return tuple([size * len(own) / sum(own) for size in own] if any(own) else [] for own in sizes)


def _holding(sizes: Sizes, is_tied: bool, pp_rank: int, part: _Part) -> Holding:
    blocks, is_first, is_last, forward_only, shares = part
    embeds = is_first or (is_last and is_tied)
    own_block, own_experts = (
        count._replace(trained=share * count.trained, muon=share * count.muon)
        for count, share in zip((sizes.block, sizes.experts), shares, strict=True)
    )
    dense = (
        blocks * block + embeds * embedding + is_last * head + (is_first or is_last) * rest
        for block, embedding, head, rest in zip(own_block, sizes.embedding, sizes.head, sizes.rest, strict=True)
    )
    experts = (blocks * size for size in own_experts)
    return Holding(pp_rank, blocks, is_first, is_last, Count(*dense), Count(*experts), forward_only)


@functools.lru_cache
def _sums(shape: Architecture) -> dict[tuple[str, str, bool], int]:
    """By kind, field of Count, and whether TP splits them."""
    sums: dict[tuple[str, str, bool], int] = defaultdict(int)
    named = {shape.embedding: "embedding", shape.head: "head"}
    for parameter in shape.parameters():
        in_block = "experts" if parameter.is_expert else "block"
        kind = named.get(parameter.name, "rest") if parameter.layer is None else in_block
        is_split = parameter.tp_dim is not None if shape.allows(Technique.TP) else len(parameter.shape) > 1
        counts = Count(parameter.is_trained, True, parameter.is_trained and parameter.uses_muon, parameter.is_quantised)
        for field, is_counted in counts._asdict().items():
            sums[kind, field, is_split] += parameter.size * is_counted
    return sums
