"""The tensors of an export, which have the names and the form of those that the run started from. No torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from everstep.workers.contract.architecture import adapter_names
from everstep.workers.contract.config import ModelConfig, StoredPart
from everstep.workers.models.pretrained import (
    Pretrained,
    as_stored,
    needs_base_weights,
    parameter_box,
    parts_of,
    tensor_box,
)
from everstep.workers.models.trained_weights import TrainedWeights
from everstep.workers.models.weight_files import check_same_base
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.tensor_files import STORED_AS, TensorEntry, to_bf16_bits


@dataclass(frozen=True)
class ExportedTensor:
    entry: TensorEntry
    parts: Sequence[StoredPart] = ()  # none, if its bytes are copied from the base model
    parameters: Sequence[Piece] = ()  # that the parts are of
    arrange: Callable[[Values], Values] | None = None  # in place of parts: makes it from its one parameter

    def read(self, weights: TrainedWeights) -> Iterator[memoryview]:
        if not self.parameters:
            yield from weights.base.read_bytes(self.entry.name)
            return
        values = self._assembled(weights)
        stored = (
            to_bf16_bits(values)
            if self.entry.dtype == "BF16"
            else values.astype(STORED_AS[self.entry.dtype], copy=False)
        )
        yield np.ascontiguousarray(stored).data.cast("B")

    def _assembled(self, weights: TrainedWeights) -> Values:
        if self.arrange:
            return self.arrange(weights.merged(self.parameters[0].name))
        whole = Piece.whole(self.entry.name, self.entry.shape or (1,))
        if len(self.parts) == 1 and tensor_box(self.parts[0]).size == whole.size:
            return _values_of(self.parts[0], weights)
        values = np.zeros(whole.shape, np.float32)
        for part in self.parts:
            values[tensor_box(part).within(whole)] = _values_of(part, weights)
        return values


def model_tensors(model: ModelConfig, dtype: str) -> list[ExportedTensor]:
    """What the run has changed gets `dtype`. All else keeps its bits and its own dtype."""
    trained = {parameter.name for parameter in model.architecture.parameters() if parameter.is_trained}
    base = None
    if needs_base_weights(model) or model.unused_tensors:
        check_same_base(model)
        base = Pretrained.open(model)
    by_tensor: dict[str, list[StoredPart]] = {}
    for part in itertools.chain(*parts_of(model).values()):
        by_tensor.setdefault(part.tensor, []).append(part)
    whole = {found.name: Piece.whole(found.name, found.shape) for found in model.architecture.weights}
    in_fp32 = {found.name for found in model.architecture.weights if found.keeps_fp32}
    tensors = []
    for name in [*by_tensor, *model.unused_tensors]:
        parts = by_tensor.get(name, [])
        parameters = [whole[part.parameter] for part in parts]
        if base and all(trained.isdisjoint([piece.name, *adapter_names(piece.name)]) for piece in parameters):
            tensors.append(ExportedTensor(replace(base.entry(name), name=name)))
        else:
            entry = TensorEntry.of_floats(
                name, "F32" if parts[0].parameter in in_fp32 else dtype, parts[0].tensor_shape
            )
            tensors.append(ExportedTensor(entry, parts, parameters))
    return tensors


def _values_of(part: StoredPart, weights: TrainedWeights) -> Values:
    values = weights.merged(part.parameter)
    return as_stored(part, values[parameter_box(part).within(Piece.whole(part.parameter, values.shape))])
