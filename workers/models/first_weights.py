"""The weights that a run starts from. They are the same on every layout. No torch."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from everstep.workers.contract.config import RunConfig
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.models.weight_files import check_same_base
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, read_parts

_BLOCK = 256


def first_weights(config: RunConfig, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Values]]:
    """Not those of a foreign model that starts from random weights, which takes torch."""
    model = config.model
    adapters = {parameter.name for parameter in model.architecture.parameters() if parameter.is_adapter}
    if stored := [piece for piece in wanted if model.pretrained and piece.name not in adapters]:
        check_same_base(model)
        yield from read_parts(stored, [Pretrained.open(model)], model.source.location)
    for piece in wanted:
        if piece.name.endswith(".lora_A.weight"):  # with the variance that PEFT gives it
            yield from _draw(piece, config.train.seed, (3 * piece.global_shape[1]) ** -0.5)
        elif piece.name in adapters:
            yield piece, np.zeros(piece.shape, np.float32)
        elif not model.pretrained:
            yield from _draw(piece, config.train.seed, model.architecture.init_std)


def _draw(piece: Piece, seed: int, std: float) -> Iterator[tuple[Piece, Values]]:
    """Each block of a matrix has a random stream of its own, so a rank draws only the blocks that it needs."""
    if len(piece.shape) == 1:
        yield piece, np.full(piece.shape, 0 if piece.name.endswith(".bias") else 1, np.float32)
        return
    name_key = int.from_bytes(hashlib.sha256(piece.name.encode()).digest()[:8])
    corners = (
        range(start // _BLOCK * _BLOCK, start + length, _BLOCK)
        for start, length in zip(piece.offset, piece.shape, strict=True)
    )
    for corner in itertools.product(*corners):
        shape = tuple(min(_BLOCK, total - start) for start, total in zip(corner, piece.global_shape, strict=True))
        block = Piece(piece.name, piece.global_shape, corner, shape)
        values = np.random.default_rng([seed, name_key, *corner]).standard_normal(shape, np.float32) * np.float32(std)
        if part := piece.overlap(block):
            yield part, values[part.within(block)]
