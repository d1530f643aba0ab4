"""What a rank's stages share during one pass over a batch."""

from dataclasses import dataclass

from torch import Tensor

from everstep.workers.trainer.micro_batches import MicroBatch


@dataclass
class Tally:
    row_losses: Tensor  # summed, for each row of the global batch, and then for padding
    scale: float | None = None  # of the gradients; None while evaluating

    @property
    def is_training(self) -> bool:
        return self.scale is not None

    def add(self, rows: MicroBatch, losses: Tensor) -> None:
        """`losses` has one for each trained token."""
        by_position = losses.new_zeros(rows.input_ids.numel()).index_copy_(0, rows.trained_at, losses)
        self.row_losses.index_add_(0, rows.row_numbers, by_position.view_as(rows.input_ids).double().sum(dim=1))
