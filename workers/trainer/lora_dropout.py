"""Dropout on the adapters' inputs, whose masks no layout changes.

Each token has a random odd number from the seed, the batch, its row and its column, and each input feature of an
adapter has one from the adapter's name. Their product modulo 2^32 is uniform, and says whether that value is dropped.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from everstep.workers.contract.architecture import Parameter
from everstep.workers.contract.config import RunConfig
from everstep.workers.data.batches import batch_of_step
from everstep.workers.kernels.host_memory import to_device
from everstep.workers.models.build import seed_of
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.tensor import own_part
from everstep.workers.state.sharding import computed_piece
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.sequences import SequenceKeeper


def odd_numbers(count: int, *key: object) -> NDArray[np.int32]:
    """A longer draw begins with the same."""
    numbers: NDArray[np.int32] = np.random.default_rng(seed_of(*key)).integers(-(2**31), 2**31, count, np.int32)
    numbers |= 1
    return numbers


class LoraDropout:
    def __init__(self, rate: float, mesh: Mesh, sequences: SequenceKeeper) -> None:
        self._mesh, self._sequences = mesh, sequences
        self._least_kept, self._gain = int(rate * 2**32) - 2**31, 1 / (1 - rate)
        self._tokens: Tensor | None = None  # None in an evaluation

    def turn_to(self, rows: MicroBatch, config: RunConfig, is_training: bool) -> None:
        self._tokens = None
        if is_training:
            key = config.train.seed, batch_of_step(config.data, self._mesh.progress.step)
            width = rows.whole.input_ids.shape[1]
            numbers = [odd_numbers(first + width, *key, row)[first + rows.columns] for row, first in rows.origins]
            self._tokens = rows.on_device(np.stack(numbers))

    def of_adapter(self, down: Parameter) -> Callable[[Tensor], tuple[Tensor, float]]:
        """It gives the inputs that are left, and the gain that makes up for the others."""
        own = computed_piece(down, self._mesh.layout, self._mesh.rank)
        features = odd_numbers(down.shape[-1], down.name)[own.offset[-1] :][: own.shape[-1]]
        return functools.partial(self._drop, to_device(torch.from_numpy(features), self._mesh.device))

    def _drop(self, features: Tensor, inputs: Tensor) -> tuple[Tensor, float]:
        if (tokens := self._tokens) is None:
            return inputs, 1
        count = inputs.numel() // len(features)
        if (places := self._sequences.places) is not None:
            tokens = tokens.flatten()[places]
        elif count < tokens.numel():  # outside the modules that TP splits
            tokens = own_part(tokens, self._mesh.tp, 1)
        if count != tokens.numel():
            raise ValueError("model.lora.dropout needs adapted layers that take each token once. Set it to 0.")
        return inputs * (tokens.view(*inputs.shape[:-1], 1) * features >= self._least_kept), self._gain
