"""The step's one all-reduce over all ranks. It carries the sums, and every decision that they must take together."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from everstep.workers.contract.reports import Group
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.micro_batches import Counts


@dataclass(frozen=True)
class Votes:
    """Each holds for all ranks if it holds for any."""

    stop: bool = False
    checkpoint: bool = False
    snapshot_missing: bool = False
    snapshot_too_soon: bool = False
    copy_pending: bool = False
    copy_failed: bool = False
    lacks_change: bool = False
    refuses_change: bool = False


@dataclass(frozen=True)
class Agreement:
    loss: float
    grad_norm: float
    tokens: int
    terms: int  # of which the loss is the mean
    votes: Votes
    sums: dict[str, list[float]]  # the others, by name
    max_logit: float

    def why_not_finite(self, step: int) -> str | None:
        is_finite = math.isfinite(self.loss + self.grad_norm)
        return None if is_finite else f"step {step} has loss {self.loss} and gradient norm {self.grad_norm}"


def agree(
    mesh: Mesh,
    loss_sum: Tensor,
    squared_norm: Tensor,
    own: Counts,
    votes: Votes,
    others: Mapping[str, Tensor] | None = None,
    max_logit: Tensor | None = None,
) -> Agreement:
    """`own` are the replica's, and `loss_sum` is the same throughout a TP group."""
    at, others = mesh.at, others or {}
    counts = [*(count * (at.tp == at.cp == at.pp == 0) for count in own), *dataclasses.astuple(votes)]
    from_device = torch.stack([loss_sum * (at.tp == 0), squared_norm])
    # On a GPU the host has run ahead, and both copies wait for all of the step's collectives.
    with mesh.progress.waiting(Group.WORLD):
        from_host = torch.tensor(counts, dtype=torch.float64, device=mesh.device)
        sums = torch.cat([from_device, from_host, *(values.view(-1) for values in others.values())])
        largest = sums.new_zeros(()) if max_logit is None else max_logit.double()
        loss, squares, tokens, terms, *rest, most = mesh.world.sum_and_max(sums, largest).tolist()
    divisor, values = max(terms, 1), iter(rest)
    agreed = Votes(*map(bool, itertools.islice(values, len(counts) - len(own))))
    by_name = {name: list(itertools.islice(values, part.numel())) for name, part in others.items()}
    return Agreement(loss / divisor, squares**0.5 / divisor, int(tokens), int(terms), agreed, by_name, most)
