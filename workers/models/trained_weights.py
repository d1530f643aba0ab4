"""A run's weights after some step, one whole tensor at a time. No torch."""

import functools
from collections.abc import Sequence

import numpy as np

from everstep.workers.contract.architecture import Role, adapter_names
from everstep.workers.contract.config import ModelConfig, RunConfig
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.processes.calls import call
from everstep.workers.state.checkpoint_files import READ_AHEAD_BYTES, CheckpointFiles
from everstep.workers.state.older_checkpoints import with_fused_experts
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
        whole = [Piece.whole(found.name, found.shape) for found in self._parameters.values()]
        for holder in with_fused_experts(shards, whole):
            for name in {piece.name for piece in holder.pieces}:
                self._holders.setdefault(name, []).append(holder)

    def merged(self, name: str) -> Values:
        """With its adapter's product added, if it has one. The last is kept, as each expert may be a tensor."""
        if self._last is None or self._last[0] != name:
            self._last = None  # so that two are never held
            shape, values = self._config.model.architecture, self._read(name)
            down, up = adapter_names(name)
            if shape.lora and down in self._parameters:
                found, factor = self._parameters[name], self._read(down)
                update = self._read(up).reshape(*factor.shape[:-2], -1, shape.lora.rank) @ factor
                update *= np.float32(shape.lora.alpha / shape.lora.rank)
                values += (update.swapaxes(-1, -2) if found.role is Role.TRANSPOSED_LINEAR else update).reshape(
                    found.shape
                )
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
        values = np.empty(piece.shape, np.float32)
        for part, part_values in initial_weights(self._config, [piece], self._draw):
            values[part.within(piece)] = part_values
        return values

    def _draw(self, _model: ModelConfig, _seed: int, wanted: Sequence[Piece]) -> list[tuple[Piece, Values]]:
        return [(piece, self._drawn_by_torch[piece.name]) for piece in wanted]

    @functools.cached_property
    def _drawn_by_torch(self) -> dict[str, Values]:
        model, frozen = self._config.model, (found for found in self._parameters.values() if not found.is_trained)
        pieces = [Piece.whole(found.name, found.shape) for found in frozen if not found.initial]
        environment = hub_access.environment() if model.code_source else None
        function, arguments = "everstep.workers.models.build:draw_whole", (model, self._config.train.seed, pieces)
        return dict(
            call(function, *arguments, timeout_seconds=_DRAWING_SECONDS, with_torch=True, environment=environment)
        )
