"""The training loop."""

import math
import time
from collections.abc import Mapping

import torch

from everstep.workers.contract.errors import NonFiniteError
from everstep.workers.contract.launch import Launch
from everstep.workers.contract.reports import Group, Phase, StepRecord, TrainerFinished, TrainersReady
from everstep.workers.contract.snapshots import ShardId
from everstep.workers.data.batches import Batches
from everstep.workers.data.token_cache import tokens_of_run
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.sharding import state_of
from everstep.workers.trainer.agent_link import Link
from everstep.workers.trainer.agreement import Agreement, agree
from everstep.workers.trainer.copiers import CudaCopier, HostCopier
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.learning_rate import learning_rate
from everstep.workers.trainer.optimizer import Optimizer
from everstep.workers.trainer.restore import restore
from everstep.workers.trainer.snapshotter import Snapshotter
from everstep.workers.trainer.verification import StateGuard


class Trainer:
    def __init__(self, launch: Launch, mesh: Mesh, link: Link) -> None:
        mesh.progress.enter(Phase.LOADING)
        self._launch = launch
        self._train = launch.config.train
        self._mesh = mesh
        self._link = link
        self._batches = Batches(tokens_of_run(launch.config).tokens, launch.config)
        self._own_rows = launch.layout.replica_rows(self._train.global_batch_size, mesh.at.dp)
        self._engine = Engine(launch.config, mesh)
        self._optimizer = Optimizer(self._engine, self._train, mesh.device)
        names = [held.piece.name for held in state_of(launch.config.model.architecture, launch.layout, mesh.rank)]
        self._guard = StateGuard(self._optimizer.state, names, launch.protection.verification)
        copier = CudaCopier() if mesh.device.type == "cuda" else HostCopier()
        self._snapshotter = Snapshotter(launch, mesh.rank, link, copier)

    def load(self, local_shards: Mapping[ShardId, str], transfer_secret: str) -> None:
        restore(self._launch, self._mesh, self._optimizer.state(), local_shards, transfer_secret)
        self._guard.accept_change()
        arrivals = torch.ones(1, device=self._mesh.device)
        with self._mesh.progress.waiting(Group.WORLD):
            self._mesh.all_reduce(arrivals, Group.WORLD)
            arrivals.item()
        if self._mesh.rank in self._launch.reporting_ranks:
            self._link.send(TrainersReady(self._launch.generation, time.time()))

    def train(self) -> None:
        progress = self._mesh.progress
        self._step_began = time.monotonic()
        for step in range(self._launch.resume_step + 1, self._train.steps + 1):
            progress.begin_step(step)
            rows = self._batches.of_step(step, self._own_rows)
            loss_sum = self._engine.forward_backward(rows)
            squared_norm = self._optimizer.squared_gradient_norm()
            self._guard.verify()  # before the ranks agree, so that a spoilt step is never applied
            agreed = agree(self._mesh, loss_sum, squared_norm, rows.trained_tokens, self._snapshotter.vote())
            if not math.isfinite(agreed.loss + agreed.grad_norm):
                raise NonFiniteError(f"step {step} has loss {agreed.loss} and gradient norm {agreed.grad_norm}")

            progress.enter(Phase.UPDATING)
            lr = learning_rate(self._train, step)
            self._optimizer.update(step, lr, agreed.tokens, agreed.grad_norm)
            self._guard.accept_change()
            # Before the snapshot, so that no state can be resumed whose step is missing from the log.
            self._report(step, lr, agreed)

            progress.enter(Phase.SNAPSHOTTING)
            final = agreed.votes.stop or step == self._train.steps
            self._snapshotter.after_step(step, self._guard, agreed.votes, final)
            if final:
                break
        progress.enter(Phase.FINISHED)
        self._link.send(TrainerFinished(self._launch.generation, self._mesh.rank))

    def _report(self, step: int, lr: float, agreed: Agreement) -> None:
        if self._mesh.rank in self._launch.reporting_ranks:
            began, self._step_began = self._step_began, time.monotonic()
            record = StepRecord(
                step=step,
                batch=step,
                time=time.time(),
                loss=agreed.loss,
                grad_norm=agreed.grad_norm,
                lr=lr,
                tokens=agreed.tokens,
                generation=self._launch.generation,
                seconds=self._step_began - began,
            )
            self._link.send(record)
