"""LongRoPE and dynamic RoPE take their factors from the last position of a pass. Here each sequence gets its own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from everstep.workers.data.batches import UNTRAINED, Batch


class RopeBySequence:
    def __init__(self, model: nn.Module) -> None:
        self.batch: Batch | None = None  # that the model is about to run
        for module in model.modules():
            kinds = str(getattr(module, "rope_type", ""))  # one, or one for each type of layer
            if "longrope" in kinds or "dynamic" in kinds:
                module.forward = functools.partial(self._tables, module.forward)

    def _tables(
        self, forward: Callable[..., Any], hidden: Tensor, position_ids: Tensor, *more: Any, **named: Any
    ) -> Any:
        whole = forward(hidden, position_ids, *more, **named)
        for row, span in _sequences(self.batch) if self.batch else ():
            forward(hidden, position_ids[..., :1, :1], *more, **named)  # dynamic RoPE forgets a longer one only so
            own = forward(hidden, position_ids[..., row : row + 1, span], *more, **named)
            for table, values in zip(whole, own, strict=True) if isinstance(whole, tuple) else [(whole, own)]:
                table[row, span] = values[0]
        return whole


def _sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each up to its last trained position, which leaves the padding out."""
    for row, (positions, labels) in enumerate(zip(batch.position_ids, batch.labels, strict=True)):
        starts = np.flatnonzero(positions == 0)
        for start, part in zip(starts, np.split(labels, starts[1:]), strict=True):
            if len(trained := np.flatnonzero(part != UNTRAINED)):
                yield row, slice(start, start + trained[-1] + 1)
