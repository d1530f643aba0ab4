"""The loss on each held-out set, and what follows from it: the best step, and an early stop."""

import dataclasses
import math

import torch
from torch import Tensor

from everstep.workers.contract.config import RunConfig, TrainConfig
from everstep.workers.contract.reports import Evaluation, Group, Phase
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.evaluations import EvalHistory, history_from, is_on_interval, logged_eval_losses
from everstep.workers.storage.output import Output
from everstep.workers.trainer.agreement import Votes, agree
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Counts
from everstep.workers.trainer.preference import REWARDS, read_rewards
from everstep.workers.trainer.shares import Shares
from everstep.workers.trainer.telemetry.figures import means_by_name


def evaluate(engine: Engine, shares: Shares, mesh: Mesh, generation: int, step: int) -> Evaluation:
    names = [name for name, _ in shares.batches.held_out_sets]
    losses, terms = torch.zeros(len(names), dtype=torch.float64, device=mesh.device), [0] * len(names)
    others, tokens, has_kl = dict[str, Tensor](), 0, False
    mesh.progress.enter(Phase.READING)  # a stall of storage is no fault of the device
    for number, share in shares.held_out():
        mesh.progress.enter(Phase.EVALUATING)
        losses[number] += engine.evaluate(share)
        others = {name: values + others.get(name, 0) for name, values in engine.losses.others.items()}
        tokens, terms[number] = tokens + share.counts.tokens, terms[number] + share.counts.terms
        has_kl = share.mismatched is not None
        mesh.progress.enter(Phase.READING)
    mesh.progress.enter(Phase.EVALUATING)
    at = mesh.at
    others["sets"] = torch.cat([losses, losses.new_tensor(terms) * (at.cp == at.pp == 0)])
    counted = {name: values * (at.tp == 0) for name, values in others.items()}
    agreed = agree(mesh, losses.sum(), losses.new_zeros(()), Counts(tokens, sum(terms)), Votes(), counted)
    finite = {name: loss for name, loss in means_by_name(names, agreed.sums["sets"]).items() if math.isfinite(loss)}
    rewards = read_rewards(agreed.sums[REWARDS], has_kl) if REWARDS in others and math.isfinite(agreed.loss) else None
    return Evaluation(generation, step, agreed.loss, agreed.tokens, finite if len(names) > 1 else None, rewards)


class EvalWatch:
    """`state` is the piece EVALUATIONS. All ranks have the same losses, and so come to the same answers."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state
        self._history = EvalHistory()

    def resume(self, config: RunConfig, step: int, mesh: Mesh) -> None:
        if config.fork and step == config.fork.step:  # the parent's steps are not this run's to keep
            self._state.zero_()
        elif step and config.train.eval_every_steps and not self._state.any():  # an earlier release kept no history
            losses = logged_eval_losses(Output(config.output)) if mesh.rank == 0 else {}
            values = torch.tensor(history_from(losses, step).values(), dtype=torch.float32, device=mesh.device)
            with mesh.progress.waiting(Group.WORLD):
                self._state.copy_(mesh.world.all_reduce(values))
        self._history = EvalHistory.from_values(self._state.tolist())

    def count(self, train: TrainConfig, result: Evaluation) -> Evaluation:
        history = self._history.with_candidate(result.step, result.loss)
        if is_on_interval(train, result.step):  # a last step off it would not be evaluated in a longer run
            history = history.counting(result.loss, train.early_stopping(result.step))
        self._history = history
        self._state.copy_(torch.tensor(history.values()))
        if not history.best_step:
            return result
        return dataclasses.replace(result, best_step=history.best_step, best_loss=history.best_loss)

    def is_best(self, step: int) -> bool:
        return self._history.best_step == step

    def may_stop_after(self, train: TrainConfig, step: int) -> bool:
        """Before the step is evaluated."""
        return is_on_interval(train, step) and self._history.exhausts(train.early_stopping(step), 1)

    def stops_after(self, train: TrainConfig, step: int) -> bool:
        return self._history.stops_after(train, step)
