"""An agent's copies of its ranks' frozen weights, such as LoRA's base or a teacher, which are in no snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass

from everstep.workers.contract.architecture import NF4_BLOCK_BYTES
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.link import FrozenSlot
from everstep.workers.state.nf4_blocks import HeldBlocks, held_blocks
from everstep.workers.state.pieces import Piece
from everstep.workers.state.sharding import holdings_of
from everstep.workers.state.slots import SharedMemory

CHECKSUM_BYTES = 8
ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _Contents:
    pieces: tuple[Piece | HeldBlocks, ...]
    size_bytes: int


class FrozenStore:
    """Ranks with the same pieces share a slot. The first of them fills it, and all check what they read."""

    def __init__(self) -> None:
        self._slots: dict[_Contents, SharedMemory] = {}

    @property
    def size_bytes(self) -> int:
        return sum(contents.size_bytes for contents in self._slots)

    def assign(
        self, config: RunConfig, layout: Layout, ranks: Sequence[int], budget_bytes: int
    ) -> dict[int, FrozenSlot]:
        """Returns the slot of each rank that the budget has room for, and drops all other slots."""
        wanted = {rank: _contents_of(config, layout, rank) for rank in ranks} if _has_frozen(config) else {}
        earlier, self._slots, assigned = self._slots, {}, {}
        for rank, contents in wanted.items():
            is_first = contents not in self._slots
            if is_first and contents.pieces and self.size_bytes + contents.size_bytes <= budget_bytes:
                self._slots[contents] = earlier.get(contents) or SharedMemory("frozen", contents.size_bytes)
            if contents in self._slots:
                assigned[rank] = FrozenSlot(self._slots[contents].path, fills=is_first)
        return assigned


def _has_frozen(config: RunConfig) -> bool:
    shape = config.model.architecture
    return bool(config.teacher or shape.lora) or shape.trained_count() < shape.parameter_count()


def _contents_of(config: RunConfig, layout: Layout, rank: int) -> _Contents:
    runs = (config, config.of_teacher) if config.teacher else (config,)
    sizes = [pair for run in runs for pair in _sizes(run, layout, rank).items()]
    return _Contents(tuple(piece for piece, _ in sizes), sum(size for _, size in sizes) + 2 * ALIGNMENT_BYTES)


def _sizes(config: RunConfig, layout: Layout, rank: int) -> dict[Piece | HeldBlocks, int]:
    is_fp32, sizes = config.train.precision is Precision.FP32, dict[Piece | HeldBlocks, int]()
    for found, held in holdings_of(config.model.architecture, layout, rank).items():
        if found.is_quantised:
            blocks = held_blocks(found, layout, rank)
            sizes[blocks] = len(blocks.own) * NF4_BLOCK_BYTES
        elif not found.is_trained:
            sizes[held.piece] = held.piece.size * (4 if is_fp32 or found.keeps_fp32 else 2)
    return {piece: size + CHECKSUM_BYTES + ALIGNMENT_BYTES for piece, size in sizes.items() if size}
