"""The tensors of an export, which have the names and the form of those that the run started from. No torch."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.architecture import adapter_names
from everstep.workers.contract.config import ModelConfig, StoredPart
from everstep.workers.contract.errors import InputError
from everstep.workers.models.pretrained import (
    Pretrained,
    as_stored,
    narrowed_to_tensor,
    needs_base_weights,
    parameter_box,
    parts_of,
    tensor_box,
)
from everstep.workers.models.trained_weights import TILE_VALUES, TrainedWeights
from everstep.workers.models.weight_files import check_same_base
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.tensor_files import STORED_AS, TensorEntry, to_bf16_bits

_CONVERTED_VALUES = 1 << 20  # at a time, since rounding takes several times their memory
_DROPPED_BITS = {"BF16": 16, "F16": 13}  # of an fp32 value


@dataclass(frozen=True)
class ExportedTensor:
    """With neither `parts` nor `parameter`, its bytes are copied from the base model."""

    entry: TensorEntry
    parts: Sequence[StoredPart] = ()
    parameter: Piece | None = None  # whose values it has
    arrange: Callable[[Values], Values] | None = None  # if it has them in another order
    is_merged: bool = False  # with an adapter

    def read(self, weights: TrainedWeights) -> Iterator[memoryview]:
        if not (self.parts or self.parameter):
            yield from weights.open_base().read_bytes(self.entry.name)
            return
        noise = np.random.PCG64(zlib.crc32(self.entry.name.encode()))
        for tile in self._tiles(weights):
            flat = tile.reshape(-1)
            for start in range(0, len(flat), _CONVERTED_VALUES):
                values = np.ascontiguousarray(flat[start : start + _CONVERTED_VALUES])
                if self.is_merged and (dropped := _DROPPED_BITS.get(self.entry.dtype)):
                    values = _rounded_stochastically(values, dropped, noise)
                yield self._converted(values).data.cast("B")

    def _converted(self, values: Values) -> NDArray[Any]:
        if self.entry.dtype == "BF16":
            return to_bf16_bits(values)
        try:
            with np.errstate(over="raise"):
                return values.astype(STORED_AS[self.entry.dtype])
        except FloatingPointError:
            raise InputError(f"{self.entry.name} has values too large for fp16. Export it as bf16 or fp32.") from None

    def _tiles(self, weights: TrainedWeights) -> Iterator[Values]:
        if self.parameter and self.arrange:
            return iter([self.arrange(weights.merged(self.parameter))])
        if self.parameter:
            return map(weights.merged, self.parameter.tiles(TILE_VALUES))
        whole = Piece.whole(self.entry.name, self.entry.shape or (1,))
        return (self._assembled(tile, weights) for tile in whole.tiles(TILE_VALUES))

    def _assembled(self, tile: Piece, weights: TrainedWeights) -> Values:
        parts = [narrowed_to_tensor(part, box) for part in self.parts if (box := tile.overlap(tensor_box(part)))]
        if len(parts) == 1 and tensor_box(parts[0]).size == tile.size:
            return _values_of(parts[0], weights)
        values = np.zeros(tile.shape, np.float32)
        for part in parts:
            values[tensor_box(part).within(tile)] = _values_of(part, weights)
        return values


def model_tensors(
    model: ModelConfig, dtype: str, open_base: Callable[[], Pretrained], casts_frozen: bool = False
) -> list[ExportedTensor]:
    """What the run has changed gets `dtype`, as frozen weights do if asked. All else keeps its bits and its dtype."""
    cast = {parameter.name for parameter in model.architecture.parameters() if parameter.is_trained or casts_frozen}
    base = None
    if needs_base_weights(model) or model.unused_tensors:
        check_same_base(model)
        base = open_base()
    by_tensor: dict[str, list[StoredPart]] = {}
    for its_parts in parts_of(model).values():
        for part in sorted(its_parts, key=lambda part: part.offset):  # so that a parameter is read once, in order
            by_tensor.setdefault(part.tensor, []).append(part)
    in_fp32 = {found.name for found in model.architecture.weights if found.keeps_fp32}
    tensors = []
    for name in [*by_tensor, *model.unused_tensors]:
        parts = by_tensor.get(name, [])
        is_merged = any(not cast.isdisjoint(adapter_names(part.parameter)) for part in parts)
        if base and not is_merged and cast.isdisjoint(part.parameter for part in parts):
            tensors.append(ExportedTensor(replace(base.entry(name), name=name)))
        else:
            entry = TensorEntry.of_floats(
                name, "F32" if parts[0].parameter in in_fp32 else dtype, parts[0].tensor_shape
            )
            tensors.append(ExportedTensor(entry, parts, is_merged=is_merged))
    return tensors


def _rounded_stochastically(values: Values, dropped_bits: int, noise: np.random.BitGenerator) -> Values:
    """An adapter's update is often below half of a bf16 step, and rounding to the nearest would give the base back."""
    low = np.uint32((1 << dropped_bits) - 1)
    bits = (values.view(np.uint32) + (noise.random_raw(len(values)).astype(np.uint32) & low)) & ~low
    return np.where(np.isfinite(values), bits.view(np.float32), values)


def _values_of(part: StoredPart, weights: TrainedWeights) -> Values:
    return as_stored(part, weights.merged(parameter_box(part)))
