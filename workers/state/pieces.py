"""A piece is a box within a named tensor. All state is pieces, and nothing is keyed by rank or stage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's
MOMENTUM = "momentum_buffer"  # Muon's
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

    @property
    def strides(self) -> list[int]:
        """In values, of an array that holds this piece."""
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def span(self, outer: "Piece") -> range:
        """From this piece's first value to its last, in a flat array that holds `outer`."""
        pairs = list(zip(self.within(outer), outer.strides, strict=True))
        first = sum(at.start * stride for at, stride in pairs)
        return range(first, sum((at.stop - 1) * stride for at, stride in pairs) + 1)

    def stretches(self, outer: "Piece", least_gap: int) -> Iterator["Piece"]:
        """This piece, cut wherever at least that many other values of `outer` lie between two of its own."""
        dim = next((dim for dim, length in enumerate(self.shape) if length > 1), None)
        if dim is None or outer.strides[dim] - len(self.narrow(dim, range(1)).span(outer)) < least_gap:
            yield self
            return
        for at in range(self.shape[dim]):
            yield from self.narrow(dim, range(at, at + 1)).stretches(outer, least_gap)

    def tiles(self, most_values: int) -> Iterator["Piece"]:
        """Boxes whose values, one box after another, are those of this piece in order."""
        if self.size <= most_values:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        rows, step = range(self.shape[dim]), max(1, most_values // self.strides[dim])
        for start in rows[::step]:
            yield from self.narrow(dim, rows[start : start + step]).tiles(most_values)

    def between(self, span: range) -> Iterator["Piece"]:
        """Boxes whose values, one box after another, are that span of this piece's."""
        if len(span) in (0, self.size):
            yield from [self] * bool(span)
            return
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        stride, start = self.strides[dim], span.start
        while start < span.stop:
            row, within = divmod(start, stride)
            rows = 1 if within else max(1, (span.stop - start) // stride)
            length = min(span.stop - start, rows * stride - within)
            yield from self.narrow(dim, range(row, row + rows)).between(range(within, within + length))
            start += length

    def _stops(self) -> list[int]:
        return [start + length for start, length in zip(self.offset, self.shape, strict=True)]
