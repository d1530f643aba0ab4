"""Reads a model's parameters from its files, under whatever names and in whatever form they are stored. No torch."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from everstep.workers.contract.architecture import Parameter
from everstep.workers.contract.config import ModelConfig, StoredPart
from everstep.workers.contract.errors import InputError
from everstep.workers.models.quantised import Tensors
from everstep.workers.models.weight_files import open_files
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.tensor_files import STORED_AS, TensorEntry, WeightFile

_ROWS_AT_ONCE = 4096


class Pretrained:
    """A shard that has every parameter of the base model. Raises InputError unless the files fit the config."""

    def __init__(self, model: ModelConfig, files: Sequence[WeightFile]) -> None:
        self._model = model
        self._tensors = Tensors(files)
        self._parts, self._means = dict[Piece, StoredPart](), dict[Piece, Values]()
        self._grown: set[str] = set()
        for parameter, parts in parts_of(model).items():
            for part in parts:
                piece = Piece(parameter.name, parameter.shape, part.offset, part.shape)
                if model.new_rows and model.architecture.has_a_row_for_each_token(parameter):
                    self._grown.add(parameter.name)
                    part = with_rows(part, model.new_rows.stored)
                self._parts[piece] = self._checked(part)
        self.pieces = list(self._parts)

    @classmethod
    def open(cls, model: ModelConfig) -> "Pretrained":
        """A small model on the hub is downloaded. A large one, and one in a store, is read in parts."""
        return cls(model, open_files(model.source))

    def read(self, stored: Piece, part: Piece) -> Values:
        own, new = self._parts[stored], self._model.new_rows
        if not (new and stored.name in self._grown):
            return read_part(self._tensors, narrowed(own, part))
        values, rows = np.empty(part.shape, np.float32), part.offset[0] + np.arange(part.shape[0])
        if old := part.overlap(parameter_box(own)):
            values[old.within(part)] = read_part(self._tensors, narrowed(own, old))
        if (is_new := (rows >= new.stored) | np.isin(rows, new.reused)).any():
            values[is_new] = self._mean_row(stored)[part.within(stored)[1:]]
        return values

    def _mean_row(self, stored: Piece) -> Values:
        if stored not in self._means:
            own = self._parts[stored]
            spans = (range(own.shape[0])[first:][:_ROWS_AT_ONCE] for first in range(0, own.shape[0], _ROWS_AT_ONCE))
            tables = (read_part(self._tensors, narrowed(own, parameter_box(own).narrow(0, span))) for span in spans)
            total = sum(table.sum(axis=0, dtype=np.float64) for table in tables)
            self._means[stored] = np.asarray(total / own.shape[0], np.float32)
        return self._means[stored]

    def entry(self, tensor: str) -> TensorEntry:
        """A base model's files leave out the prefix that its parameters have in a causal model."""
        bare = tensor.removeprefix(f"{self._model.architecture.base_prefix}.")
        if found := self._tensors.entries.get(tensor) or self._tensors.entries.get(bare):
            return found
        shape = self._model.architecture
        hint = " (is tie_word_embeddings right?)" * (tensor in (shape.embedding, shape.head))
        raise _misfit(self._model, f"lack {tensor}, which its config needs{hint}")

    def usual_dtype(self) -> str:
        """That in which most of its values are stored."""
        counts = collections.Counter[str]()
        for piece, part in self._parts.items():
            counts[self._tensors.entries[part.tensor].dtype] += piece.size
        return counts.most_common(1)[0][0]

    def read_bytes(self, tensor: str) -> Iterator[memoryview]:
        return self._tensors.read_bytes(self.entry(tensor).name)

    def _checked(self, part: StoredPart) -> StoredPart:
        entry = self.entry(part.tensor)
        if (entry.shape or (1,)) != (part.tensor_shape or (1,)):
            raise wrong_shape(self._model, part.tensor, entry.shape, part.tensor_shape)
        if entry.dtype not in STORED_AS:
            raise InputError(
                f"model.from: {self._model.source.location} has {part.tensor} as {entry.dtype}. "
                "Quantised weights are read only as fp8 or mxfp4. Use the model's bf16, fp16 or fp32 weights."
            )
        return replace(part, tensor=entry.name)


def wrong_shape(model: ModelConfig, tensor: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> InputError:
    problem = f"have {tensor} as {stored}, but its config needs {wanted}"
    if wanted[:1] == (model.architecture.vocab_size,) and stored[1:] == wanted[1:] and stored < wanted:
        fix = "To add tokens, list them in model.new_tokens, and leave vocab_size as the weights have it."
        return _misfit(model, problem, fix)
    return _misfit(model, problem)


def _misfit(
    model: ModelConfig, problem: str, fix: str = "Correct model.overrides, or set model.init to random."
) -> InputError:
    return InputError(f"model.from: the weights of {model.source.location} {problem}. {fix}")


def with_rows(part: StoredPart, rows: int) -> StoredPart:
    """Of a table that is stored whole, had it that many rows."""
    shape = tuple(rows if dim == part.tensor_dims[0] else size for dim, size in enumerate(part.tensor_shape))
    return replace(part, shape=(rows, *part.shape[1:]), tensor_shape=shape)


def parts_of(model: ModelConfig) -> dict[Parameter, list[StoredPart]]:
    mapped: dict[str, list[StoredPart]] = {}
    for part in model.stored_parts:
        mapped.setdefault(part.parameter, []).extend(_unfolded(part))
    return {
        found: [
            half
            for part in mapped.get(found.name) or [whole_part(found.name, found.in_module(found.shape))]
            for half in _halves(part, found)
        ]
        for found in model.architecture.weights
    }


def module_parts(found: Parameter) -> list[StoredPart]:
    """Of the tensor that the parameter's module holds."""
    return list(_halves(whole_part(found.name, found.in_module(found.shape)), found))


def _unfolded(part: StoredPart) -> list[StoredPart]:
    if part.count == 1:
        return [part]
    return [
        replace(part, tensor=part.tensor.format(at), offset=(at, *part.offset[1:]), count=1) for at in range(part.count)
    ]


def _halves(part: StoredPart, parameter: Parameter) -> Iterator[StoredPart]:
    """From a box of the module's weight to boxes of the parameter, which may have the gate and the up half apart."""
    if (dim := parameter.halves_dim) is None:
        yield part
        return
    size, whole = parameter.shape[dim + 1], Piece.whole("", parameter.in_module(parameter.shape))
    for half in range(2):
        if box := parameter_box(part).overlap(whole.narrow(dim, range(half * size, (half + 1) * size))):
            own = widened(narrowed(part, box), dim)
            yield replace(own, offset=(*box.offset[:dim], half, box.offset[dim] - half * size, *box.offset[dim + 1 :]))


def widened(part: StoredPart, dim: int) -> StoredPart:
    """With a new dimension of length 1."""

    def inserted(values: tuple[Any, ...], value: object) -> tuple[Any, ...]:
        return (*values[:dim], value, *values[dim:])

    offset, shape = inserted(part.offset, 0), inserted(part.shape, 1)
    return replace(part, offset=offset, shape=shape, tensor_dims=inserted(part.tensor_dims, None))


def whole_part(name: str, shape: tuple[int, ...]) -> StoredPart:
    origin = (0,) * len(shape)
    return StoredPart(name, origin, shape, name, shape, origin, tuple(range(len(shape))))


def narrowed(part: StoredPart, box: Piece) -> StoredPart:
    """To a box of the parameter that lies within it."""
    tensor_offset = list(part.tensor_offset)
    for dim, start, origin in zip(part.tensor_dims, box.offset, part.offset, strict=True):
        if dim is not None:
            tensor_offset[dim] += start - origin
    return replace(part, offset=box.offset, shape=box.shape, tensor_offset=tuple(tensor_offset))


def narrowed_to_tensor(part: StoredPart, box: Piece) -> StoredPart:
    """To a box of the tensor that lies within it."""
    own, within = parameter_box(part), box.within(tensor_box(part))
    for dim, tensor_dim in enumerate(part.tensor_dims):
        if tensor_dim is not None:
            own = own.narrow(dim, range(within[tensor_dim].start, within[tensor_dim].stop))
    return narrowed(part, own)


def parameter_box(part: StoredPart) -> Piece:
    return Piece(part.parameter, (), part.offset, part.shape)


def tensor_box(part: StoredPart) -> Piece:
    """A tensor of no dimension counts as one of one value."""
    shape = part.tensor_shape or (1,)
    lengths = dict(zip(part.tensor_dims, part.shape, strict=True))
    return Piece(
        part.tensor, shape, part.tensor_offset or (0,), tuple(lengths.get(dim, 1) for dim in range(len(shape)))
    )


def read_part(tensors: Tensors, part: StoredPart) -> Values:
    return from_stored(part, tensors.read(tensor_box(part)))


def from_stored(part: StoredPart, values: Values) -> Values:
    """The values of the tensor's box, in the form of the parameter's."""
    dims = [dim for dim in part.tensor_dims if dim is not None]
    return np.moveaxis(values, dims, range(len(dims))).reshape(part.shape)


def as_stored(part: StoredPart, values: Values) -> Values:
    """The values of the parameter's box, in the form of the tensor's."""
    order = np.argsort([-1 if dim is None else dim for dim in part.tensor_dims])
    return values.transpose(order).reshape(tensor_box(part).shape)


def needs_base_weights(model: ModelConfig) -> bool:
    """Frozen weights are in no snapshot or checkpoint, so each start and each export reads the model's own files."""
    return model.pretrained and not all(parameter.is_trained for parameter in model.architecture.parameters())
