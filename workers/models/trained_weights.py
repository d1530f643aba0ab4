"""A run's weights after some step, one whole tensor at a time. No torch."""

import functools
from collections.abc import Sequence

import numpy as np

from everstep.workers.contract.config import RunConfig
from everstep.workers.models.first_weights import first_weights
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.processes.calls import call
from everstep.workers.state.checkpoint_files import READ_AHEAD_BYTES, CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard, Values, read_piece
from everstep.workers.storage import hub_access

_READ_AHEAD_OF_ALL_SHARDS_BYTES = 1 << 30
_DRAWING_SECONDS = 3600


class TrainedWeights:
    def __init__(self, config: RunConfig, checkpoint: CheckpointFiles, expected: Sequence[Piece]) -> None:
        self._config = config
        self._origin = str(checkpoint.manifest)
        self._parameters = {parameter.name: parameter for parameter in config.model.architecture.parameters()}
        self._last: tuple[str, Values] | None = None
        self._holders: dict[str, list[Shard]] = {}
        shards, wanted = checkpoint.open(), {piece.name: piece for piece in expected}
        for shard in shards:
            shard.expect(wanted, min(READ_AHEAD_BYTES, _READ_AHEAD_OF_ALL_SHARDS_BYTES // len(shards)))
            for piece in shard.pieces:
                self._holders.setdefault(piece.name, []).append(shard)

    def merged(self, name: str) -> Values:
        """With its adapter's product added, if it has one. The last is kept, as each expert may be a tensor."""
        if self._last is None or self._last[0] != name:
            self._last = None  # so that two are never held
            shape, values = self._config.model.architecture, self._read(name)
            down, up = adapter_names(name)
            if shape.lora and down in self._parameters:
                update = self._read(up) @ self._read(down) * np.float32(shape.lora.alpha / shape.lora.rank)
                values += update.T if shape.foreign and shape.foreign.are_linears_transposed else update
            self._last = name, values
        return self._last[1]

    @functools.cached_property
    def base(self) -> Pretrained:
        return Pretrained.open(self._config.model)

    def _read(self, name: str) -> Values:
        model, piece = self._config.model, Piece.whole(name, self._parameters[name].shape)
        if self._parameters[name].is_trained:
            return read_piece(piece, self._holders.get(name, []), self._origin)
        if model.pretrained:
            return read_piece(piece, [self.base], model.source.location)
        if model.architecture.foreign:
            return self._drawn_buffers[name]
        values = np.empty(piece.shape, np.float32)
        for part, part_values in first_weights(self._config, [piece]):
            values[part.within(piece)] = part_values
        return values

    @functools.cached_property
    def _drawn_buffers(self) -> dict[str, Values]:
        model = self._config.model
        pieces = [Piece.whole(found.name, found.shape) for found in self._parameters.values() if not found.is_trained]
        environment = hub_access.environment() if model.architecture.foreign.code_files else None  # type: ignore[union-attr]
        function, arguments = "everstep.workers.models.foreign:draw_whole", (model, self._config.train.seed, pieces)
        return dict(
            call(function, *arguments, timeout_seconds=_DRAWING_SECONDS, with_torch=True, environment=environment)
        )


def adapter_names(weight: str) -> tuple[str, str]:
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
