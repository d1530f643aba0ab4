"""Distillation. The teacher is frozen, and spread over the ranks as the student is."""

import dataclasses

from torch import Tensor

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.schedules import stage_layers
from everstep.workers.models.build import build
from everstep.workers.parallel.fsdp import ShardedParameters
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.pipeline import run_pipeline
from everstep.workers.trainer.assembly import DTYPES, Assembly, with_kernels
from everstep.workers.trainer.micro_batches import MicroBatch
from everstep.workers.trainer.objective import Logits, LossAccumulator, Objective
from everstep.workers.trainer.stage import Span, Stage, new_hidden


class _TeacherStage(Stage):
    """It stops before the head, since hidden states are far smaller than logits."""

    hidden: dict[MicroBatch, Tensor]

    def _use_hidden(self, rows: MicroBatch, trained: Tensor) -> None:
        self.hidden[rows] = trained

    def teach(self, rows: MicroBatch, logits: Logits, scale: float | None) -> Tensor:
        self._shards.fetch(self._head)
        head = self._plain_head()
        losses = logits.losses(scale, (self.hidden.pop(rows).to(head.weight.dtype), head))
        self._shards.release(self._head)
        return losses


class Teacher(Objective):
    """Before each pass, it runs all of the pass's micro-batches."""

    def __init__(self, run: RunConfig, mesh: Mesh) -> None:
        # Uncompiled, so that no recovery waits for it.
        config, layout = run.of_teacher, dataclasses.replace(mesh.layout, compile=False, recompute="none")
        self._mesh = mesh = dataclasses.replace(mesh, layout=layout)
        self._shape, self._dtype = config.model.architecture, DTYPES[config.train.precision]
        self.shards = ShardedParameters(self._shape, mesh, self._dtype)
        assembly = Assembly(config, with_kernels(build(config.model)).eval(), mesh, self.shards, self._dtype, None)
        shared = assembly, self.shards, mesh, LossAccumulator(mesh.device), None
        layers, last = stage_layers(self._shape, layout.stages), layout.stages - 1
        self._stages = {
            at: _TeacherStage(config, Span(layers[at], at == 0, at == last), *shared)
            for at in layout.stages_of(mesh.at.pp)
        }

    def begin(self, micro_batches: list[MicroBatch], sums: LossAccumulator) -> None:
        for stage in self._stages.values():
            stage.hidden = {}
        run_pipeline(self._stages, micro_batches, self._mesh, self._new_hidden, False)

    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        sums.add(rows, self._stages[self._mesh.layout.stages - 1].teach(rows, logits, sums.scale))

    def _new_hidden(self, rows: MicroBatch) -> Tensor:
        return new_hidden(rows, self._shape, self._mesh, self._dtype)
