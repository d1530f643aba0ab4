"""Which pieces each rank of a layout holds and saves, and which ranks have a given piece."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.contract.layout import Coordinates, Layout, ceil_div, even_share
from everstep.workers.contract.schedules import stage_layers
from everstep.workers.state.pieces import MOMENTS, MOMENTUM, Piece

# Each begins as zeros, also where a checkpoint is too old to have it.
LOSS_SCALE = Piece.whole("loss_scale", (2,))
RECENT_STEPS = Piece.whole("recent_steps", (64, 2))
RUNNING_TOTALS = Piece.whole("running_totals", (5,))
EVALUATIONS = Piece.whole("evaluations", (5,))
SCALARS = (LOSS_SCALE, RECENT_STEPS, RUNNING_TOTALS, EVALUATIONS)
_MOST_WRITING_REPLICAS = 64  # a rank that restores reads an index of each


@dataclass(frozen=True)
class Holding:
    piece: Piece
    primary: bool  # of the ranks that hold the same piece, only this one's is counted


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
    holdings = {}
    for parameter in _parameters_of(architecture, layout, at.pp):
        replica, shard = _place(parameter, layout, copy)
        piece, dim = computed_piece(parameter, layout, rank), parameter.shard_dim
        piece = piece.narrow(dim, shard_rows(piece.shape[dim], _shards(parameter, layout), shard))
        holdings[parameter] = Holding(piece, replica == 0 and not _is_repeated(architecture, parameter, at))
    return holdings


def own_shard(parameter: Parameter, layout: Layout, rank: int, rows: int) -> range:
    """The rank's, of that many rows of the parameter."""
    return shard_rows(rows, _shards(parameter, layout), _place(parameter, layout, layout.copy_number(rank))[1])


def is_sharded(parameter: Parameter, layout: Layout) -> bool:
    return parameter.is_trained or layout.zero == 3


def weights_of(architecture: Architecture, layout: Layout, rank: int) -> list[Holding]:
    """The trained ones. Empty pieces are left out."""
    holdings = holdings_of(architecture, layout, rank).items()
    return [held for parameter, held in holdings if parameter.is_trained and held.piece.size]


def state_of(architecture: Architecture, layout: Layout, rank: int) -> list[Holding]:
    """The weights, then each of the optimizer's states, then the scalars."""
    holdings = holdings_of(architecture, layout, rank)
    weights = {found: held.piece for found, held in holdings.items() if found.is_trained and held.piece.size}
    own = [Holding(piece, holdings[found].primary) for found, piece in _with_moments(weights)]
    return own + [Holding(piece, rank == 0) for piece in SCALARS]


def moments_of(parameter: Parameter) -> tuple[str, ...]:
    """The names of its optimizer's states."""
    return (MOMENTUM,) if parameter.uses_muon else MOMENTS


def saved_by(architecture: Architecture, layout: Layout, rank: int) -> list[Piece]:
    """The rank's part of a checkpoint. Replicas, which hold the same pieces, each write some of them."""
    at, copy = layout.coordinates(rank), layout.copy_number(rank)
    writers = _writing_replicas(architecture, layout, at.pp)
    weights = {
        parameter: held.piece
        for parameter, held in holdings_of(architecture, layout, rank).items()
        if parameter.is_trained and held.piece.size and not _is_repeated(architecture, parameter, at)
    }
    own = [piece for found, piece in _with_moments(weights) if writers[piece.name] == _place(found, layout, copy)[0]]
    return own + [*SCALARS] * (rank == 0)


def writers_of(architecture: Architecture, layout: Layout, wanted: Iterable[Piece]) -> list[int]:
    """The ranks whose parts of a checkpoint overlap `wanted`."""
    writers = functools.cache(functools.partial(_writing_replicas, architecture, layout))
    return _ranks_with(architecture, layout, wanted, lambda _, pp_rank, name: writers(pp_rank)[name])


def holders_of(architecture: Architecture, layout: Layout, wanted: Iterable[Piece], reader: int) -> list[int]:
    """Ranks that together hold `wanted`. Readers are sent to different replicas."""
    return _ranks_with(architecture, layout, wanted, lambda found, *_: reader % _replicas(found, layout))


def _ranks_with(
    architecture: Architecture,
    layout: Layout,
    wanted: Iterable[Piece],
    replica_of: Callable[[Parameter, int, str], int],
) -> list[int]:
    """Inverts `holdings_of` by arithmetic, so it costs nothing for the ranks that it leaves out."""
    homes = {
        found.name: (found, pp_rank)
        for pp_rank in reversed(range(layout.pp))  # of the two ends, the first counts
        for found in _parameters_of(architecture, layout, pp_rank)
    }
    ranks = []
    for piece in wanted:
        if piece in SCALARS:
            ranks.append(0)
            continue
        found, pp_rank = homes[piece.name.partition(":")[0]]
        ep, dim, shards = _ep_size(found, layout), found.shard_dim, _shards(found, layout)
        first_shard = replica_of(found, pp_rank, piece.name) * shards
        tp_ranks = [0] if found.tp_dim is None else _shares_with(piece, found.tp_dim, layout.tp)
        for ep_rank, tp_rank in itertools.product(_shares_with(piece, 0, ep), tp_ranks):
            computed = computed_piece(found, layout, layout.rank_of(ep_rank, pp_rank, tp_rank))
            if part := piece.overlap(computed):
                rows, size = part.within(computed)[dim], ceil_div(computed.shape[dim], shards)
                numbers = range(first_shard + rows.start // size, first_shard + ceil_div(rows.stop, size))
                ranks += [layout.rank_of(number * ep + ep_rank, pp_rank, tp_rank) for number in numbers]
    return list(dict.fromkeys(ranks))


def _shares_with(piece: Piece, dim: int, parts: int) -> range:
    """Those of the even shares of that dimension that have some of the piece."""
    total, start = piece.global_shape[dim], piece.offset[dim]
    first, last = (
        bisect.bisect(range(parts), place, key=lambda index: even_share(total, parts, index).stop)
        for place in (start, start + piece.shape[dim] - 1)
    )
    return range(first, last + 1)


@functools.lru_cache(16)
def _writing_replicas(architecture: Architecture, layout: Layout, pp_rank: int) -> dict[str, int]:
    """By the pieces' names. Each writer gets about as many bytes, and the writers lie far apart, on different nodes."""
    trained = [found for found in _parameters_of(architecture, layout, pp_rank) if found.is_trained]
    chosen = {}
    for of_experts in (False, True):  # which have replicas of their own
        pairs = list(
            _with_moments({one: Piece.whole(one.name, one.shape) for one in trained if one.is_expert == of_experts})
        )
        total, before = sum(piece.size for _, piece in pairs), 0
        for found, piece in pairs:
            replicas = _replicas(found, layout)
            writers = min(replicas, _MOST_WRITING_REPLICAS)
            chosen[piece.name] = (before + piece.size // 2) * writers // max(1, total) * replicas // writers
            before += piece.size
    return chosen


def _with_moments(weights: dict[Parameter, Piece]) -> Iterator[tuple[Parameter, Piece]]:
    yield from weights.items()
    for moment in (*MOMENTS, MOMENTUM):
        yield from ((found, piece.of_moment(moment)) for found, piece in weights.items() if moment in moments_of(found))


def _parameters_of(architecture: Architecture, layout: Layout, pp_rank: int) -> Iterator[Parameter]:
    layers = stage_layers(architecture, layout.stages)
    return (found for stage in layout.stages_of(pp_rank) for found in architecture.parameters(layers[stage]))


def _is_repeated(architecture: Architecture, parameter: Parameter, at: Coordinates) -> bool:
    """Whether an earlier TP or PP rank of the same replica has it too."""
    return (parameter.tp_dim is None and at.tp > 0) or (at.pp > 0 and architecture.is_at_both_ends(parameter))


def _place(parameter: Parameter, layout: Layout, copy_number: int) -> tuple[int, int]:
    """Which replica of the parameter's state the rank belongs to, and which shard of that it holds."""
    return divmod(copy_number // _ep_size(parameter, layout), _shards(parameter, layout))


def _ep_size(parameter: Parameter, layout: Layout) -> int:
    return layout.ep if parameter.is_expert else 1


def _shards(parameter: Parameter, layout: Layout) -> int:
    if not is_sharded(parameter, layout):
        return 1
    return layout.expert_shards if parameter.is_expert else layout.shards


def _replicas(parameter: Parameter, layout: Layout) -> int:
    return max(1, layout.copies // _ep_size(parameter, layout) // _shards(parameter, layout))


def shard_rows(rows: int, shards: int, index: int) -> range:
    """As torch.chunk splits: the last shards may get fewer rows, or none."""
    size = ceil_div(rows, shards)
    return range(min(rows, index * size), min(rows, (index + 1) * size))
