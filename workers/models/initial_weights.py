"""The weights that a run starts from. They are the same on every layout. No torch."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from everstep.workers.contract.config import ModelConfig, RunConfig
from everstep.workers.models.adapter import read_adapter
from everstep.workers.models.pretrained import Pretrained, from_stored, narrowed, parameter_box, parts_of, tensor_box
from everstep.workers.models.weight_files import check_same_base
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, read_parts, read_piece

_BLOCK = 256
_MOST_THREADS = 8

Draw = Callable[[ModelConfig, int, Sequence[Piece]], Iterable[tuple[Piece, Values]]]


def initial_weights(config: RunConfig, wanted: Sequence[Piece], draw: Draw) -> Iterator[tuple[Piece, Values]]:
    """`draw` gives the random weights that have no plain distribution, which takes torch."""
    model, seed = config.model, config.train.seed
    parameters = {parameter.name: parameter for parameter in model.architecture.parameters()}
    adapted = set()
    for piece, values in read_adapter(model, wanted):
        adapted.add(piece.name)
        yield piece, values
    wanted = [piece for piece in wanted if piece.name not in adapted]
    for piece in (piece for piece in wanted if parameters[piece.name].is_adapter):
        yield piece, _drawn(piece, seed, *parameters[piece.name].initial)
    base = [piece for piece in wanted if not parameters[piece.name].is_adapter]
    if base and model.pretrained:
        check_same_base(model)
        yield from read_parts(base, [Pretrained.open(model)], model.source.location)
    elif base:
        stored = {parameter.name: parts for parameter, parts in parts_of(model).items()}
        for piece in (piece for piece in base if parameters[piece.name].initial):
            for part in stored[piece.name]:  # each tensor that an export has is drawn by its own name
                if box := piece.overlap(parameter_box(part)):
                    own = narrowed(part, box)
                    yield box, from_stored(own, _drawn(tensor_box(own), seed, *parameters[piece.name].initial))
        if others := [piece for piece in base if not parameters[piece.name].initial]:
            yield from draw(model, seed, others)


def base_reader(config: RunConfig, draw: Draw, open_base: Callable[[], Pretrained]) -> Callable[[Piece], Values]:
    """For many boxes of the base model, each of which it gives whole. `open_base` should keep what it opens."""

    def read(box: Piece) -> Values:
        if config.model.pretrained:
            return read_piece(box, [open_base()], config.model.source.location)
        values = np.empty(box.shape, np.float32)
        for part, part_values in initial_weights(config, [box], draw):
            values[part.within(box)] = part_values
        return values

    return read


def _drawn(piece: Piece, seed: int, mean: float, std: float) -> Values:
    """Each block of a matrix has a random stream of its own, so a rank draws only the blocks that it needs."""
    values = np.full(piece.shape, mean, np.float32)
    name_key = int.from_bytes(hashlib.sha256(piece.name.encode()).digest()[:8])
    corners = (
        range(start // _BLOCK * _BLOCK, start + length, _BLOCK)
        for start, length in zip(piece.offset, piece.shape, strict=True)
    )

    def fill(corner: tuple[int, ...]) -> None:
        shape = tuple(min(_BLOCK, total - start) for start, total in zip(corner, piece.global_shape, strict=True))
        block = Piece(piece.name, piece.global_shape, corner, shape)
        drawn = np.random.default_rng([seed, name_key, *corner]).standard_normal(shape, np.float32) * np.float32(std)
        if part := piece.overlap(block):
            values[part.within(piece)] += drawn[part.within(block)]

    # One core would take over two minutes for 8B parameters.
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        for_each: Callable[..., Iterable[None]] = pool.map if piece.size > _MOST_THREADS * _BLOCK**2 else map
        list(for_each(fill, itertools.product(*corners) if std else ()))
    return values
