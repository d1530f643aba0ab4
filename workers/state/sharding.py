"""Which pieces each rank of a layout holds."""

from dataclasses import dataclass, replace

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.contract.layout import Layout, ceil_div, even_share
from everstep.workers.contract.schedules import stage_layers
from everstep.workers.state.pieces import MOMENTS, Piece

# Each begins as zeros, also where a checkpoint is too old to have it.
LOSS_SCALE = Piece.whole("loss_scale", (2,))
RECENT_STEPS = Piece.whole("recent_steps", (64, 2))
SCALARS = (LOSS_SCALE, RECENT_STEPS)


@dataclass(frozen=True)
class Holding:
    piece: Piece
    primary: bool  # of the ranks that hold the same piece, only this one's is counted and saved


def computed_piece(parameter: Parameter, layout: Layout, rank: int) -> Piece:
    """What the rank computes with: its experts, and its part under TP."""
    piece = Piece.whole(parameter.name, parameter.shape)
    if parameter.is_expert:
        piece = piece.narrow(0, layout.experts_of(parameter.shape[0], rank))
    if (dim := parameter.tp_dim) is None:
        return piece
    return piece.narrow(dim, even_share(parameter.shape[dim], layout.tp, layout.coordinates(rank).tp))


def holdings_of(architecture: Architecture, layout: Layout, rank: int) -> dict[Parameter, Holding]:
    """For each parameter that the rank computes with. ZeRO splits the rows of what EP and TP have left."""
    at, copy = layout.coordinates(rank), layout.copy_number(rank)
    layers = stage_layers(architecture, layout.stages)
    holdings = {}
    for parameter in (found for stage in layout.stages_of(at.pp) for found in architecture.parameters(layers[stage])):
        number, shards = (copy // layout.ep, layout.expert_shards) if parameter.is_expert else (copy, layout.shards)
        shards = shards if is_sharded(parameter, layout) else 1
        piece, dim = computed_piece(parameter, layout, rank), parameter.shard_dim
        piece = piece.narrow(dim, _chunk(piece.shape[dim], shards, number % shards))
        is_replica = (parameter.tp_dim is None and at.tp > 0) or (at.pp > 0 and architecture.is_at_both_ends(parameter))
        holdings[parameter] = Holding(piece, number < shards and not is_replica)
    return holdings


def is_sharded(parameter: Parameter, layout: Layout) -> bool:
    return parameter.is_trained or layout.zero == 3


def weights_of(architecture: Architecture, layout: Layout, rank: int) -> list[Holding]:
    """The trained ones. Empty pieces are left out."""
    holdings = holdings_of(architecture, layout, rank).items()
    return [held for parameter, held in holdings if parameter.is_trained and held.piece.size]


def state_of(architecture: Architecture, layout: Layout, rank: int) -> list[Holding]:
    """The weights, then each of AdamW's two states, then the scalars."""
    weights = weights_of(architecture, layout, rank)
    moments = [replace(held, piece=held.piece.of_moment(moment)) for moment in MOMENTS for held in weights]
    return weights + moments + [Holding(piece, rank == 0) for piece in SCALARS]


def _chunk(rows: int, shards: int, index: int) -> range:
    """As torch.chunk splits: the last shards may get fewer rows, or none."""
    size = ceil_div(rows, shards)
    return range(min(rows, index * size), min(rows, (index + 1) * size))
