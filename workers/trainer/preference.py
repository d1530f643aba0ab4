"""DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024), on the summed log-probabilities of answers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from everstep.workers.contract.reports import Group
from everstep.workers.kernels.host_memory import to_device
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.micro_batches import MicroBatch, Share
from everstep.workers.trainer.objective import Forward, Logits, LossAccumulator, Objective

REWARDS = "rewards"
_CHOSEN, _CHOSEN_COUNT, _REJECTED, _REJECTED_COUNT, _RIGHT, _TERMS, _KL = range(_SUMS := 7)


class Scoring(Objective):
    """Finds the log-probability of each answer of a share."""

    def __init__(self, share: Share, mesh: Mesh) -> None:
        assert share.reference is not None
        self._share, self._mesh = share, mesh
        self._reference = to_device(torch.from_numpy(share.reference), mesh.device)
        # Only one rank of each replica fills it, so that a sum over all ranks counts each answer once.
        self.log_probabilities = torch.zeros_like(self._reference)
        self._is_counted = mesh.at.tp == mesh.at.cp == 0
        self.log_ratio_sum = self._reference.new_zeros(())

    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        own, found = self._score(rows, logits.losses(None))
        if self._is_counted:
            self.log_probabilities[own] = found
            self.log_ratio_sum += (found - self._reference[own]).sum()

    def _score(self, rows: MicroBatch, losses: Tensor) -> tuple[slice, Tensor]:
        """Which of the share's rows the micro-batch has, and a log-probability for each of their sides."""
        sides, first = self._reference.shape[1], rows.first_row - self._share.first_row
        own = slice(first, first + len(rows.answers) // sides)
        summed = rows.answers @ losses.double()  # not index_add, whose order varies on a GPU
        return own, -(self._mesh.cp.all_reduce(summed) if len(summed) else summed).view(-1, sides)


class _Preferring(Scoring):
    def __init__(self, share: Share, mesh: Mesh, beta: float) -> None:
        super().__init__(share, mesh)
        self._beta = beta

    def begin(self, micro_batches: list[MicroBatch], sums: LossAccumulator) -> None:
        sums.others[REWARDS] = sums.row_losses.new_zeros(_SUMS)

    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        own, found = self._score(rows, logits.losses(None))
        losses, slopes, figures = self._judge(own, self._beta * (found - self._reference[own]))
        if self._mesh.at.cp == 0:
            sums.row_losses[rows.first_row : rows.first_row + len(losses)] = losses
            sums.others[REWARDS] += figures
        if sums.scale is not None:  # a token's loss is minus its log-probability
            logits.losses((-self._beta * sums.scale * slopes.reshape(-1) @ rows.answers).float())

    def _judge(self, own: slice, rewards: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss, its slope by each reward, and the sums of the figures."""
        raise NotImplementedError


class Dpo(_Preferring):
    def _judge(self, own: slice, rewards: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen, rejected = rewards.unbind(dim=1)
        margins, ones = chosen - rejected, torch.ones_like(chosen)
        slopes = torch.sigmoid(-margins)
        figures = torch.stack([chosen, ones, rejected, ones, margins > 0, ones, 0 * ones]).sum(dim=1)
        return -functional.logsigmoid(margins), torch.stack([-slopes, slopes], dim=1), figures


class Kto(_Preferring):
    def prepare(self, forward: Forward) -> None:
        """Estimates the KL term for the global batch."""
        mesh, mismatched = self._mesh, self._share.mismatched
        assert mismatched
        forward(mismatched, scoring := Scoring(mismatched, mesh))
        count = len(mismatched.rows) * (mesh.at.tp == mesh.at.cp == mesh.at.pp == 0)
        with mesh.progress.waiting(Group.WORLD):
            total = mesh.world.all_reduce(torch.stack([scoring.log_ratio_sum, self._reference.new_full((), count)]))
        self._kl = (total[0] / total[1]).clamp(min=0)
        self._is_desirable = to_device(torch.from_numpy(self._share.rows.is_desirable), mesh.device)

    def _judge(self, own: slice, rewards: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        reward, good = rewards[:, 0], self._is_desirable[own].double()
        signs, ones = 2 * good - 1, torch.ones_like(good)
        gains = signs * (reward - self._beta * self._kl)
        figures = torch.stack([reward * good, good, reward * (1 - good), 1 - good, gains > 0, ones, self._kl * ones])
        losses = torch.sigmoid(-gains)
        return losses, -signs * losses * torch.sigmoid(gains), figures.sum(dim=1)


def read_rewards(sums: Sequence[float], has_kl: bool) -> dict[str, float]:
    """From the sums of all ranks. A batch with no desirable answer, or no other, lacks that reward and the margin."""
    figures = {"reward_accuracy": sums[_RIGHT] / sums[_TERMS]} | ({"kl": sums[_KL] / sums[_TERMS]} if has_kl else {})
    if sums[_CHOSEN_COUNT]:
        figures["chosen_reward"] = sums[_CHOSEN] / sums[_CHOSEN_COUNT]
    if sums[_REJECTED_COUNT]:
        figures["rejected_reward"] = sums[_REJECTED] / sums[_REJECTED_COUNT]
    if sums[_CHOSEN_COUNT] and sums[_REJECTED_COUNT]:
        figures["reward_margin"] = figures["chosen_reward"] - figures["rejected_reward"]
    return figures
