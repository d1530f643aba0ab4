"""One rank's part of the model, and the forward and backward passes over its rows."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import Role
from everstep.workers.contract.config import Objective as Named
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.reports import Phase
from everstep.workers.contract.schedules import splits_backward, stage_layers
from everstep.workers.kernels.float8 import ALIGNMENT
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.fsdp import ShardedParameters
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.pipeline import run_pipeline
from everstep.workers.parallel.trace import Origin
from everstep.workers.trainer.assembly import DTYPES, Assembly, Compiler, compiles, model_of, packs
from everstep.workers.trainer.load_balancing import LoadBalancing
from everstep.workers.trainer.micro_batches import MicroBatch, Share, cut
from everstep.workers.trainer.objective import LossAccumulator, NextToken, Objective
from everstep.workers.trainer.optim.loss_scale import LossScale
from everstep.workers.trainer.preference import Dpo, Kto
from everstep.workers.trainer.stage import Span, Stage, new_hidden
from everstep.workers.trainer.teacher import Teacher
from everstep.workers.trainer.telemetry.noise_scale import NoiseSample


class Engine:
    def __init__(self, config: RunConfig, mesh: Mesh, model: Any = None, only_layer: int | None = None) -> None:
        """By default it builds the config's model. With `only_layer` it holds one block, and can only run samples."""
        shape, layout = config.model.architecture, mesh.layout
        self._mesh, self._shape, self._dtype = mesh, shape, DTYPES[config.train.precision]
        self._alignment = ALIGNMENT if config.train.precision is Precision.FP8 else 1
        self.teacher = Teacher(config, mesh) if config.teacher and only_layer is None else None
        self._packs = packs(config)
        self._micro_batch_size = 1 if shape.has_dropout else layout.micro_batch_size
        self._compiler = Compiler() if compiles(config, mesh) else None
        if layout.compile and not self._compiler:
            print("The blocks are not compiled: this model runs each sequence as a row, whose shapes keep changing.")
        self._train, self.losses = config.train, LossAccumulator(mesh.device)
        self.samples_noise = False
        self.noise: NoiseSample | None = None  # of the last training pass
        self.shards = ShardedParameters(shape, mesh, self._dtype, only_layer)
        self.loss_scale = LossScale(config, mesh)
        experts = shape.experts
        if (
            experts and config.train.objective.is_preference
        ):  # the balance loss is a mean over tokens, and theirs is not
            experts = dataclasses.replace(experts, balance_weight=None)
        self.balance = LoadBalancing(shape, experts, mesh, self.losses) if experts else None
        self._assembly = Assembly(config, model or model_of(config.model), mesh, self.shards, self._dtype, self.balance)
        shared = self._assembly, self.shards, mesh, self.losses, self.balance
        layers, last = stage_layers(shape, layout.stages), layout.stages - 1
        self._spans = {at: Span(layers[at], at == 0, at == last) for at in layout.stages_of(mesh.at.pp)}
        if only_layer is not None:
            self._spans = {0: Span(range(only_layer, only_layer + 1))}
        self._stages = {number: Stage(config, span, *shared) for number, span in self._spans.items()}
        self.timed_modules, self.timed_share = self._typical_modules()

    def weights(self) -> list[Tensor]:
        """This rank's fp32 parts of what is trained."""
        return [part.master for part in self.shards.trained]

    @property
    def teacher_parts(self) -> list[Part]:
        return self.teacher.shards.frozen if self.teacher else []

    def follow(self, config: RunConfig) -> None:
        """Takes a change of the run, which leaves the model and the layout as they are."""
        self._train = config.train
        for stage in self._stages.values():
            stage.config = config

    def gradients(self) -> list[Tensor]:
        return self.shards.gradients

    def squared_gradient_norm(self) -> Tensor:
        """This rank's share. Summed over all ranks, it counts each element once."""
        pairs = zip(self.shards.trained, self.gradients(), strict=True)
        own = (gradient for part, gradient in pairs if part.held.primary)
        return squared_norm([torch.zeros(1, device=self._mesh.device), *own]) / self.loss_scale.value**2

    def forward_backward(self, share: Share) -> Tensor:
        """Leaves the gradients of the global batch's summed loss, times the loss scale.

        Returns the loss of this rank's tokens, on the last stage.
        """
        if self.balance:
            self.balance.begin_step()
        self.noise = NoiseSample(self.shards, self._mesh, self.loss_scale.value) if self.samples_noise else None
        loss_sum = self._run(share, self.loss_scale.value, self.noise)
        if self.noise:
            self.shards.finish_reductions()
            self.noise.add_whole()
        self.shards.finish_gradients()
        return loss_sum

    def row_losses(self) -> Tensor:
        """Of the last pass, summed, for each row of the global batch. All ranks take part."""
        return self._mesh.world.all_reduce(self.losses.row_losses * (self._mesh.at.tp == 0))

    def evaluate(self, share: Share) -> Tensor:
        return self._run(share, None)

    def forward(self, share: Share, objective: Objective) -> None:
        with self._passing(share, objective, None) as micro_batches:
            run_pipeline(self._stages, micro_batches, self._mesh, self._new_hidden, False)

    def run_sample(self, share: Share, is_training: bool = True) -> None:
        """Runs the first micro-batch through this rank's stages on made-up inputs, so it waits for no other stage.

        The trace gets all results. The gradients that it leaves are of no use.
        """
        mesh, generator = self._mesh, torch.Generator(self._mesh.device).manual_seed(0)
        with self._passing(share, NextToken(), self.loss_scale.value if is_training else None, most=1) as (rows,):
            rows.is_last = False
            for number, stage in sorted(self._stages.items(), reverse=True):  # as a backward pass comes to them
                hidden, gradient = (self._new_hidden(rows).normal_(generator=generator) for _ in range(2))
                results = [stage.forward(rows, hidden if self._takes_gradient(self._spans[number]) else None)]
                if is_training:
                    results.append(stage.backward(rows, None if self._spans[number].has_head else gradient))
                if is_training and splits_backward(mesh.layout):
                    stage.weights(rows)
                for result in (result for result in results if result is not None):
                    mesh.trace.note(Origin.COMPUTED, result)
            for result in (self.losses.row_losses, *self.shards.finish_reductions()):
                mesh.trace.note(Origin.COMPUTED, result)

    def _takes_gradient(self, span: Span) -> bool:
        """Whether its first block's input comes from outside, and needs a gradient."""
        if span.has_embedding:
            return False
        if span.layers.start > 0:
            return True
        embeddings = (one for one in self._shape.parameters() if one.name == self._shape.embedding)
        return self.losses.is_training and any(one.is_trained for one in embeddings)

    def _run(self, share: Share, scale: float | None, noise: NoiseSample | None = None) -> Tensor:
        objective = self._objective_of(share)
        objective.prepare(self.forward)
        with self._passing(share, objective, scale) as micro_batches:
            if noise:
                noise.watch(micro_batches[0])
            run_pipeline(self._stages, micro_batches, self._mesh, self._new_hidden, self.losses.is_training)
        return self.losses.row_losses.sum()

    def _objective_of(self, share: Share) -> Objective:
        if self._train.objective.is_preference:
            return (Dpo if self._train.objective is Named.DPO else Kto)(share, self._mesh, self._train.beta)
        return self.teacher or NextToken()

    @contextlib.contextmanager
    def _passing(
        self, share: Share, objective: Objective, scale: float | None, most: int | None = None
    ) -> Iterator[list[MicroBatch]]:
        mesh, losses = self._mesh, self.losses
        now = self._train.optimizer_phase(mesh.progress.step)
        losses.begin(objective, share.global_batch_size + self._micro_batch_size, scale, now.z_loss, now.router_z_loss)
        # As in TRL: with dropout, a policy that equals its reference would seem to differ from it.
        if self._assembly.model.training != (drops := losses.is_training and not self._train.objective.is_preference):
            self._assembly.model.train(drops)
        micro_batches = cut(share, mesh, self._micro_batch_size, self._alignment, self._packs)[:most]
        phase = mesh.progress.phase
        if self._compiler and not share.joins_rows and self._compiler.meets_new_case(micro_batches, losses.is_training):
            mesh.progress.enter(Phase.COMPILING)
        objective.begin(micro_batches, losses)
        self.shards.begin_pass(losses.is_training)
        yield micro_batches
        mesh.progress.enter(phase)

    def _new_hidden(self, rows: MicroBatch) -> Tensor:
        return new_hidden(rows, self._shape, self._mesh, self._dtype)

    def _typical_modules(self) -> tuple[list[nn.Module], float]:
        """Some that wait for no other rank, and their share of the blocks' computing."""
        layout, shape = self._mesh.layout, self._shape
        held = [part.parameter for part in self.shards.parts.values() if part.parameter.layer is not None]
        layers = sorted({found.layer or 0 for found in held})
        dense = sorted(
            (found for found in held if found.role is Role.LINEAR and not found.is_expert), key=lambda one: one.size
        )
        largest = {found.layer: found for found in dense}.values()
        # A hook within a compiled block would cut its graph, which collectives do anyway.
        if not largest or layout.tp == layout.cp == layout.ep == 1:
            return [self._assembly.blocks[layer] for layer in layers], 1
        share = sum(found.size for found in largest) / (len(layers) * shape.active_block_parameter_count)
        return [self._assembly.model.get_submodule(found.module) for found in largest], share


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """By rows, then in fp64: one fp32 sum over a large matrix would depend on how it is sharded."""
    norms = [torch.linalg.vector_norm(tensor, dim=-1).reshape(-1) for tensor in tensors]
    return torch.cat(norms).double().square().sum()
