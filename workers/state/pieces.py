"""A piece is a box within a named tensor. All state is pieces, and nothing is keyed by rank or stage."""

import math
from dataclasses import dataclass

MOMENTS = ("exp_avg", "exp_avg_sq")
BYTES_PER_VALUE = 4  # state is always fp32


@dataclass(frozen=True)
class Piece:
    name: str
    global_shape: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "Piece":
        return cls(name, shape, (0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * BYTES_PER_VALUE

    def narrow(self, dim: int, part: range) -> "Piece":
        offset, shape = list(self.offset), list(self.shape)
        offset[dim] += part.start
        shape[dim] = len(part)
        return Piece(self.name, self.global_shape, tuple(offset), tuple(shape))

    def of_moment(self, moment: str) -> "Piece":
        return Piece(f"{self.name}:{moment}", self.global_shape, self.offset, self.shape)

    def overlap(self, other: "Piece") -> "Piece | None":
        starts = tuple(map(max, self.offset, other.offset))
        shape = tuple(stop - start for start, stop in zip(starts, map(min, self._stops(), other._stops()), strict=True))
        return Piece(self.name, self.global_shape, starts, shape) if min(shape) > 0 else None

    def within(self, outer: "Piece") -> tuple[slice, ...]:
        """Where this piece lies in an array that holds `outer`."""
        return tuple(
            slice(start - origin, stop - origin)
            for start, stop, origin in zip(self.offset, self._stops(), outer.offset, strict=True)
        )

    def _stops(self) -> list[int]:
        return [start + length for start, length in zip(self.offset, self.shape, strict=True)]
