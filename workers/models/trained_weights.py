"""A run's weights after some step, or their mean over several, read box by box in bounded memory. No torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from everstep.workers.contract.architecture import Lora, Parameter, Role, adapter_names
from everstep.workers.contract.config import ModelConfig, RunConfig
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.initial_weights import base_reader
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.processes.calls import call
from everstep.workers.state.catalogue import Catalogue, catalogues_of
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.storage import hub_access
from everstep.workers.storage.output import Output

TILE_VALUES = 1 << 24
_DRAWING_SECONDS = 3600


class TrainedWeights:
    def __init__(
        self, config: RunConfig, checkpoints: Sequence[CheckpointId], open_base: Callable[[], Pretrained]
    ) -> None:
        self._config, self.open_base = config, open_base
        self._parameters = {parameter.name: parameter for parameter in config.model.architecture.parameters()}
        trained = tuple(Piece.whole(one.name, one.shape) for one in self._parameters.values() if one.is_trained)
        self._catalogues = catalogues_of(Output(config.output), checkpoints, trained)
        self._last: tuple[Piece, Values] | None = None

    def merged(self, box: Piece) -> Values:
        """With its adapter's product added, if it has one. The values must not be changed."""
        whole = Piece.whole(box.name, self._parameters[box.name].shape)
        box = replace(box, global_shape=whole.shape)
        parts = [(tile, part) for tile in whole.tiles(TILE_VALUES) if (part := box.overlap(tile))]
        if len(parts) == 1:
            return self._tile(parts[0][0])[box.within(parts[0][0])]
        values = np.empty(box.shape, np.float32)
        for tile, part in parts:
            values[part.within(box)] = self._tile(tile)[part.within(tile)]
        return values

    def _tile(self, tile: Piece) -> Values:
        """The last is kept, as each of its experts may be a tensor."""
        if self._last is None or self._last[0] != tile:
            self._last = None  # so that two are never held
            values, lora = self._read(tile), self._config.model.architecture.lora
            if lora and adapter_names(tile.name)[0] in self._parameters:
                # The mean of the products, which the product of the factors' means is not.
                values += self._mean(functools.partial(self._update, self._parameters[tile.name], tile, lora))
            self._last = tile, values
        return self._last[1]

    def _mean(self, read: Callable[[Catalogue], Values]) -> Values:
        first, *others = self._catalogues
        if not others:
            return read(first)
        total = read(first).astype(np.float64)
        for catalogue in others:
            total += read(catalogue)
        total /= len(self._catalogues)
        return total.astype(np.float32)

    def _update(self, weight: Parameter, box: Piece, lora: Lora, catalogue: Catalogue) -> Values:
        is_transposed, lead = weight.role is Role.TRANSPOSED_LINEAR, [0] * weight.is_expert
        inputs = len(lead) if is_transposed else len(box.shape) - 1
        outputs = [dim for dim in range(len(lead), len(box.shape)) if dim != inputs]

        def factor(name: str, dims: list[int | None]) -> Values:
            """`dims` are the weight's, with None for LoRA's rank."""
            offset = tuple(0 if dim is None else box.offset[dim] for dim in dims)
            shape = tuple(lora.rank if dim is None else box.shape[dim] for dim in dims)
            return catalogue.read(Piece(name, self._parameters[name].shape, offset, shape))

        down_name, up_name = adapter_names(weight.name)
        down, up = factor(down_name, [*lead, None, inputs]), factor(up_name, [*lead, *outputs, None])
        update = up.reshape(*down.shape[:-2], -1, lora.rank) @ down
        update *= np.float32(lora.alpha / lora.rank)
        return (update.swapaxes(-1, -2) if is_transposed else update).reshape(box.shape)

    def _read(self, box: Piece) -> Values:
        if self._parameters[box.name].is_trained:
            return self._mean(lambda catalogue: catalogue.read(box))
        return base_reader(self._config, self._draw, self.open_base)(box)

    def _draw(self, _model: ModelConfig, _seed: int, wanted: Sequence[Piece]) -> list[tuple[Piece, Values]]:
        return [
            (box, self._drawn_by_torch[box.name][box.within(Piece.whole(box.name, box.global_shape))]) for box in wanted
        ]

    @functools.cached_property
    def _drawn_by_torch(self) -> dict[str, Values]:
        model, frozen = self._config.model, (found for found in self._parameters.values() if not found.is_trained)
        pieces = [Piece.whole(found.name, found.shape) for found in frozen if not found.initial]
        environment = hub_access.environment() if model.code_source else None
        function, arguments = "everstep.workers.models.build:draw_whole", (model, self._config.train.seed, pieces)
        return dict(
            call(function, *arguments, timeout_seconds=_DRAWING_SECONDS, with_torch=True, environment=environment)
        )
