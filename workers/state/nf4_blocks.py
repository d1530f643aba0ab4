"""Which of a quantised matrix's blocks a rank holds. A block is 64 values in a row of the whole, flattened matrix."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.architecture import NF4_BLOCK_VALUES, Parameter
from everstep.workers.contract.layout import Layout, ceil_div
from everstep.workers.state.pieces import Piece
from everstep.workers.state.sharding import computed_piece, own_shard


class Runs:
    """A piece, as the runs of neighbouring values that it has in the whole. Each takes all blocks that it touches."""

    def __init__(self, piece: Piece) -> None:
        whole = Piece.whole(piece.name, piece.global_shape)
        cut = max((dim for dim, size in enumerate(piece.shape) if size != whole.shape[dim]), default=0)
        self.length, self._starts = math.prod(piece.shape[cut:]), np.array([piece.span(whole).start])
        for size, stride in zip(piece.shape[:cut], whole.strides, strict=False):
            self._starts = np.add.outer(self._starts, np.arange(size) * stride).ravel()
        self._leads = self._starts % NF4_BLOCK_VALUES
        self._blocks_each = ceil_div(int(self._leads.max()) + self.length, NF4_BLOCK_VALUES)
        self.blocks = len(self._starts) * self._blocks_each

    @property
    def fill_their_blocks(self) -> bool:
        return self.length == self._blocks_each * NF4_BLOCK_VALUES

    def places(self) -> NDArray[np.int64]:
        """Where each run begins, among the values of the piece's blocks."""
        places: NDArray[np.int64] = np.arange(len(self._starts)) * self._blocks_each * NF4_BLOCK_VALUES + self._leads
        return places

    def numbers_of(self, blocks: range) -> NDArray[np.int64]:
        """In the whole, of those of the piece's blocks. They never fall."""
        runs, steps = np.divmod(np.arange(blocks.start, blocks.stop), self._blocks_each)
        last = (self._starts[runs] + self.length - 1) // NF4_BLOCK_VALUES
        numbers: NDArray[np.int64] = np.minimum(self._starts[runs] // NF4_BLOCK_VALUES + steps, last)
        return numbers


@dataclass(frozen=True)
class HeldBlocks:
    computed: Piece
    own: range  # of the blocks of that piece, which ZeRO 3 shares out


def held_blocks(parameter: Parameter, layout: Layout, rank: int) -> HeldBlocks:
    computed = computed_piece(parameter, layout, rank)
    return HeldBlocks(computed, own_shard(parameter, layout, rank, Runs(computed).blocks))
