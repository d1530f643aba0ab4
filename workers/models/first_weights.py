"""The weights that a run starts from. They are the same on every layout. No torch."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import ModelConfig, ModelSource, RunConfig
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.data.sources import fingerprints
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, read_parts
from everstep.workers.state.tensor_files import WeightFile
from everstep.workers.storage import hub
from everstep.workers.storage.places import place_of

_BLOCK = 256
_COMPARED_ROWS = 512


def first_weights(config: RunConfig, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Values]]:
    """Not those of a foreign model that starts from random weights, which takes torch."""
    model = config.model
    adapters = {parameter.name for parameter in model.architecture.parameters() if parameter.is_adapter}
    if stored := [piece for piece in wanted if model.pretrained and piece.name not in adapters]:
        yield from read_parts(stored, open_pretrained(model.source, model.architecture), model.source.location)
    for piece in wanted:
        if piece.name.endswith(".lora_A.weight"):  # with the variance that PEFT gives it
            yield from _draw(piece, config.train.seed, (3 * piece.global_shape[1]) ** -0.5)
        elif piece.name in adapters:
            yield piece, np.zeros(piece.shape, np.float32)
        elif not model.pretrained:
            yield from _draw(piece, config.train.seed, model.architecture.init_std)


def open_pretrained(source: ModelSource, architecture: Architecture) -> list[WeightFile]:
    """Checks that the model's files fit the architecture. Those on the hub are fetched, and those in a store not."""
    paths = hub.weight_files(source)
    try:
        files = place_of(source.location).map(WeightFile, paths)
    except OSError as error:
        raise InputError(f"model.from: the weights of {source.location} cannot be read ({error.strerror}).") from None
    except DamagedStateError as error:
        raise InputError(f"model.from: {error}. Fetch the file again.") from None
    parameters = {parameter.name: parameter for parameter in architecture.base_parameters()}
    if architecture.foreign:
        prefix = f"{architecture.foreign.base_prefix}."
        for file in files:
            file.rename({name.removeprefix(prefix): name for name in parameters} | {name: name for name in parameters})
    shapes = {piece.name: piece.shape for file in files for piece in file.pieces}
    for parameter in parameters.values():
        if (found := shapes.get(parameter.name)) != parameter.shape:
            problem = f"lack {parameter.name}" if found is None else f"have {parameter.name} as {found}"
            may_be_tied = found is None and parameter.name in (architecture.embedding, architecture.head)
            raise InputError(
                f"model.from: the weights of {source.location} {problem}, but its config needs {parameter.shape}"
                f"{' (is tie_word_embeddings right?)' * may_be_tied}. "
                "Correct model.overrides, or set model.init to random."
            )
    return files


def check_tied(files: Sequence[WeightFile], architecture: Architecture) -> None:
    """Where a tied model's files hold a head of its own, transformers uses that, and tying would drop it."""
    stored = {piece.name: (file, piece) for file in files for piece in file.pieces}
    if not (architecture.tied and architecture.head in stored):
        return
    embedding, head = (
        file.read(piece, piece.narrow(0, range(min(_COMPARED_ROWS, piece.shape[0]))))
        for file, piece in (stored[architecture.embedding], stored[architecture.head])
    )
    if not np.array_equal(embedding, head, equal_nan=True):
        raise InputError(
            f"model.from: its config ties the head to the embedding, but its weights have another {architecture.head}. "
            "Set model.overrides.tie_word_embeddings to false to keep that, or to true to drop it."
        )


def keeps_frozen_weights(model: ModelConfig) -> bool:
    """They are in no snapshot or checkpoint, so each start and each export reads the model's own files."""
    return model.pretrained and not all(parameter.is_trained for parameter in model.architecture.parameters())


def base_sha256(model: ModelConfig) -> tuple[str, ...]:
    """A hub model needs none, as its revision is pinned."""
    if model.source.revision or not keeps_frozen_weights(model):
        return ()
    return tuple(file.sha256 for file in fingerprints(hub.weight_files(model.source)))


def check_same_base(model: ModelConfig) -> None:
    if model.base_sha256 and base_sha256(model) != model.base_sha256:
        raise InputError(
            f"model.from: the weights in {model.source.location} have changed since the run began, and its "
            "checkpoints hold only what it trains. Restore them."
        )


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
