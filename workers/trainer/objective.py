"""What a run minimises, and the sums of its losses over one batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from everstep.workers.trainer.micro_batches import MicroBatch


@dataclass
class LossAccumulator:
    row_losses: Tensor  # summed, for each row of the global batch, and then for padding
    scale: float | None = None  # of the gradients; None while evaluating

    @property
    def is_training(self) -> bool:
        return self.scale is not None

    def add(self, rows: MicroBatch, losses: Tensor) -> None:
        """`losses` has one for each trained token."""
        by_position = losses.new_zeros(rows.input_ids.numel()).index_copy_(0, rows.trained_at, losses)
        self.row_losses.index_add_(0, rows.row_numbers, by_position.view_as(rows.input_ids).double().sum(dim=1))


# Gives each trained token's cross-entropy. With a weight for all or for each, their weighted sum is what is minimised.
CrossEntropy = Callable[[float | Tensor | None], Tensor]


class Objective(Protocol):
    def token_losses(self, rows: MicroBatch, cross_entropy: CrossEntropy, scale: float | None) -> Tensor:
        """With a `scale` for the gradients, it calls `cross_entropy` with weights exactly once."""


class NextToken:
    def token_losses(self, rows: MicroBatch, cross_entropy: CrossEntropy, scale: float | None) -> Tensor:
        return cross_entropy(scale)
