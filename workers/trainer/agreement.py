"""The step's one all-reduce over all ranks. It carries the sums, and every decision that they must take together."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from everstep.workers.contract.reports import Group
from everstep.workers.parallel.mesh import Mesh


@dataclass(frozen=True)
class Votes:
    """Each holds for all ranks if it holds for any."""

    stop: bool = False
    checkpoint: bool = False
    snapshot_missing: bool = False
    snapshot_too_soon: bool = False
    copy_pending: bool = False
    copy_failed: bool = False


@dataclass(frozen=True)
class Agreement:
    loss: float
    grad_norm: float
    tokens: int
    votes: Votes


def agree(mesh: Mesh, loss_sum: Tensor, squared_norm: Tensor, tokens: int, votes: Votes) -> Agreement:
    speaks_for_replica = mesh.at.tp == 0 and mesh.at.pp == mesh.layout.pp - 1
    counts = [tokens * speaks_for_replica, *dataclasses.astuple(votes)]
    from_device = torch.stack([loss_sum * speaks_for_replica, squared_norm])
    # On a GPU the host has run ahead, and both copies wait for all of the step's collectives.
    with mesh.progress.waiting(Group.WORLD):
        sums = torch.cat([from_device, torch.tensor(counts, dtype=torch.float64, device=mesh.device)])
        mesh.all_reduce(sums, Group.WORLD)
        loss, squares, all_tokens, *tallies = sums.tolist()
    divisor = max(all_tokens, 1)
    return Agreement(loss / divisor, squares**0.5 / divisor, int(all_tokens), Votes(*map(bool, tallies)))
