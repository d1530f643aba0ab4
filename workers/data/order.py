"""A shuffle that gives any one of its positions at once, so that no order is ever stored or replayed."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.layout import ceil_div, even_share
from everstep.workers.data.spans import Spans, union

_ROUNDS = 6
_OPEN_BLOCKS = 16384
_FEWEST_HALVED_BLOCKS = 2048  # with fewer, the same blocks would always share a batch
_MOST_BLOCK_TOKENS = 1 << 20


def shuffled(position: int, size: int, seed: int, epoch: object) -> int:
    """The item at `position` of a permutation of range(size): a Feistel network, repeated until it lands in range."""
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {round_number} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & mask)
        position = left << half_bits | right
        if position < size:
            return position


@dataclass(frozen=True)
class RowOrder:
    """One epoch's order of rows. With blocks, many are open at a time, and each gives its next row in turn.

    What is left of an epoch is then long stretches of text, which can be cut into rows of another length.
    """

    size: int
    seed: int
    epoch: int
    block_rows: int = 1

    def row(self, position: int) -> int:
        if self.block_rows == 1:
            return shuffled(position, self.size, self.seed, self.epoch)
        if (extra := position - self._blocks * self.block_rows) >= 0:  # the first few blocks have one row more
            return even_share(self.size, self._blocks, extra).stop - 1
        group = self._group(position // self.block_rows)
        turn, place = divmod(position - group.start * self.block_rows, len(group))
        # Each half is shuffled by itself, so a block's rows are half a turn apart, and no batch has two of them.
        middle = len(group) // 2 * (len(group) >= _FEWEST_HALVED_BLOCKS)
        half = group[:middle] if place < middle else group[middle:]
        place -= half.start - group.start
        return self._first_row(half[shuffled(place, len(half), self.seed, (self.epoch, half.start, turn))]) + turn

    def first_rows(self, count: int) -> Spans:
        """Those at the positions below `count`."""
        whole, done, spans = min(count, self._blocks * self.block_rows), 0, []
        if self.block_rows > 1 and whole:
            group = self._group((whole - 1) // self.block_rows)
            turns = (whole - group.start * self.block_rows) // len(group)
            lengths = [self.block_rows] * group.start + [turns] * len(group)
            spans = [(first := self._first_row(at), first + length) for at, length in enumerate(lengths)]
            done = group.start * self.block_rows + turns * len(group)
        spans += [(row := self.row(position), row + 1) for position in range(done, count)]
        return union(np.array(spans, np.int64).reshape(-1, 2).T)

    @property
    def _blocks(self) -> int:
        return self.size // self.block_rows

    def _group(self, place: int) -> range:
        """The places in the blocks' order that are open together with that one."""
        groups = ceil_div(self._blocks, _OPEN_BLOCKS)
        group = ((place + 1) * groups - 1) // self._blocks
        return range(group * self._blocks // groups, (group + 1) * self._blocks // groups)

    def _first_row(self, place: int) -> int:
        return even_share(self.size, self._blocks, shuffled(place, self._blocks, self.seed, self.epoch)).start


def block_rows_for(rows: int, seq_len: int) -> int:
    """So few that there are four times as many blocks as a block has rows."""
    return max(1, min(math.isqrt(rows) // 2, _MOST_BLOCK_TOKENS // seq_len))


def mixed(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64, as NumPy's generators may change between versions. Different numbers stay different."""
    keys = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


def scattered(count: int) -> NDArray[np.int64]:
    """A fixed shuffle of range(count), whole."""
    return np.argsort(mixed(np.arange(count)), kind="stable")
