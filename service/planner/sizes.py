"""A model, reduced to the few sums that estimates need. A search asks for them thousands of times."""

import functools
from collections import defaultdict
from typing import NamedTuple

from everstep.workers.contract.architecture import NF4_BLOCK_BYTES, NF4_BLOCK_VALUES, Architecture, Technique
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


def holding_of(shape: Architecture, layout: Layout, pp_rank: int) -> Holding:
    part = _part_of(stage_layers(shape, layout.stages), layout, pp_rank)
    return _holding(sizes_of(shape, layout.tp), shape.tied, pp_rank, *part)


@functools.lru_cache(4096)
def distinct_holdings(shape: Architecture, tp: int, pp: int, schedule: str) -> tuple[Holding, ...]:
    """Returns one holding for each set of like ranks: that of the first, which has the most micro-batches under way."""
    sizes, layout = sizes_of(shape, tp), Layout(pp=pp, schedule=schedule)
    layers = stage_layers(shape, layout.stages)
    first_ranks = {_part_of(layers, layout, pp_rank): pp_rank for pp_rank in reversed(range(pp))}
    return tuple(_holding(sizes, shape.tied, pp_rank, *part) for part, pp_rank in first_ranks.items())


def _part_of(layers: tuple[range, ...], layout: Layout, pp_rank: int) -> tuple[int, bool, bool]:
    stages = layout.stages_of(pp_rank)
    return sum(len(layers[stage]) for stage in stages), 0 in stages, len(layers) - 1 in stages


def _holding(sizes: Sizes, is_tied: bool, pp_rank: int, blocks: int, is_first: bool, is_last: bool) -> Holding:
    embeds = is_first or (is_last and is_tied)
    dense = (
        blocks * block + embeds * embedding + is_last * head + (is_first or is_last) * rest
        for block, embedding, head, rest in zip(sizes.block, sizes.embedding, sizes.head, sizes.rest, strict=True)
    )
    return Holding(pp_rank, blocks, is_first, is_last, Count(*dense), Count(*(blocks * size for size in sizes.experts)))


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
