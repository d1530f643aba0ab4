"""What a run minimises."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from everstep.workers.trainer.micro_batches import MicroBatch

# Gives each trained token's cross-entropy. With a weight for all or for each, their weighted sum is what is minimised.
CrossEntropy = Callable[[float | Tensor | None], Tensor]


class Objective(Protocol):
    def token_losses(self, rows: MicroBatch, cross_entropy: CrossEntropy, scale: float | None) -> Tensor:
        """With a `scale` for the gradients, it calls `cross_entropy` with weights exactly once."""


class NextToken:
    def token_losses(self, rows: MicroBatch, cross_entropy: CrossEntropy, scale: float | None) -> Tensor:
        return cross_entropy(scale)
