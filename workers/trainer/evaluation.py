"""The loss on each held-out set."""

import math

import torch

from everstep.workers.contract.reports import Evaluation, Phase
from everstep.workers.data.batches import Batches
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.agreement import Votes, agree
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.telemetry.figures import means_by_name


def evaluate(engine: Engine, batches: Batches, mesh: Mesh, batch_size: int, generation: int, step: int) -> Evaluation:
    names, sets = zip(*batches.held_out_sets, strict=True)
    losses, tokens = torch.zeros(len(sets), dtype=torch.float64, device=mesh.device), [0] * len(sets)
    for number, its_rows in enumerate(sets):
        for first in its_rows[::batch_size]:
            size = min(batch_size, its_rows.stop - first)
            own = mesh.layout.replica_rows(size, mesh.at.dp)
            mesh.progress.enter(Phase.READING)  # a stall of storage is no fault of the device
            rows = batches.held_out(range(first + own.start, first + own.stop))
            mesh.progress.enter(Phase.EVALUATING)
            losses[number] += engine.evaluate(Share(rows, own.start, size))
            tokens[number] += rows.trained_tokens
    at = mesh.at
    by_set = torch.cat([losses, losses.new_tensor(tokens) * (at.cp == at.pp == 0)]) * (at.tp == 0)
    agreed = agree(mesh, losses.sum(), losses.new_zeros(()), sum(tokens), Votes(), {"sets": by_set})
    finite = {name: loss for name, loss in means_by_name(names, agreed.sums["sets"]).items() if math.isfinite(loss)}
    return Evaluation(generation, step, agreed.loss, agreed.tokens, finite if len(names) > 1 else None)
