"""What a run minimises, and the sums of its losses over one batch."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from everstep.workers.parallel.vocabulary import Head
from everstep.workers.trainer.micro_batches import MicroBatch, Share


class LossAccumulator:
    """This rank's sums over one pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.begin(NextToken(), 0, None)

    def begin(
        self, objective: "Objective", rows: int, scale: float | None, z_loss: float = 0, router_z_loss: float = 0
    ) -> None:
        """`scale` is that of the gradients, and None while evaluating."""
        self.objective, self.scale, self.z_loss, self.router_z_loss = objective, scale, z_loss, router_z_loss
        # Summed, for each row of the global batch, and then for padding.
        self.row_losses = torch.zeros(rows, dtype=torch.float64, device=self._device)
        self.squared_log_sum_exp = self.row_losses.new_zeros(())
        self.max_logit = torch.full((), -math.inf, device=self._device)
        self.others: dict[str, Tensor] = {}  # the objective's own

    @property
    def is_training(self) -> bool:
        return self.scale is not None

    def add(self, rows: MicroBatch, losses: Tensor) -> None:
        """`losses` has one for each trained token."""
        by_position = losses.new_zeros(rows.input_ids.numel()).index_copy_(0, rows.trained_at, losses)
        self.row_losses.index_add_(0, rows.row_numbers, by_position.view_as(rows.input_ids).double().sum(dim=1))

    def note_logits(self, log_sum_exp: Tensor, largest: Tensor) -> None:
        self.squared_log_sum_exp += log_sum_exp.double().square().sum()
        self.max_logit = self.max_logit.maximum(largest)


class TokenLosses(Protocol):
    def __call__(self, weights: float | Tensor | None, teacher: tuple[Tensor, Head] | None = None) -> Tensor:
        """Each trained token's cross-entropy or, with a teacher's hidden states and head, its KL divergence.

        With a weight for all or for each, their weighted sum is what is minimised.
        """


class Logits(NamedTuple):
    """What can be asked of the logits of a micro-batch's trained tokens, which never exist all at once."""

    losses: TokenLosses
    most_likely: Callable[[], Tensor]


# Runs a share forward only, for another objective.
Forward = Callable[[Share, "Objective"], object]


class Objective:
    def prepare(self, forward: Forward) -> None:
        """Before the pass."""

    def begin(self, micro_batches: list[MicroBatch], sums: LossAccumulator) -> None:
        """Once the pass's rows are cut."""

    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        """On the last stage. While training, its last call of `logits.losses` is the only one with weights."""
        raise NotImplementedError


class NextToken(Objective):
    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        sums.add(rows, logits.losses(sums.scale))
