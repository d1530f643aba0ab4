"""The loss on each held-out set."""

import math

import torch
from torch import Tensor

from everstep.workers.contract.reports import Evaluation, Phase
from everstep.workers.parallel.mesh import Mesh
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
