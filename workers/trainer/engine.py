"""One rank's part of the model, and the forward and backward passes over its rows."""

import torch
from torch import Tensor, nn

from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.reports import Phase
from everstep.workers.parallel.data import Shards
from everstep.workers.parallel.float8 import ALIGNMENT
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.pipeline import Stage, run_pipeline
from everstep.workers.parallel.products import Products
from everstep.workers.trainer.assembly import assemble
from everstep.workers.trainer.balance import Balance
from everstep.workers.trainer.compiling import Compiler
from everstep.workers.trainer.foreign_stage import ForeignStage
from everstep.workers.trainer.loss_scale import LossScale
from everstep.workers.trainer.micro_batches import MicroBatch, Share, cut
from everstep.workers.trainer.native_stage import NativeStage
from everstep.workers.trainer.tally import Tally

_DTYPES = {
    Precision.FP32: torch.float32,
    Precision.BF16: torch.bfloat16,
    Precision.FP16: torch.float16,
    Precision.FP8: torch.bfloat16,
}


class Engine:
    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        shape, layout = config.model.architecture, mesh.layout
        self._mesh, self._shape, self._dtype = mesh, shape, _DTYPES[config.train.precision]
        self._alignment = ALIGNMENT if config.train.precision is Precision.FP8 else 1
        self._micro_batch_size = 1 if shape.foreign and shape.foreign.has_dropout else layout.micro_batch_size
        self._compiler = Compiler() if layout.compile else None
        self._tally = Tally(torch.zeros(0, dtype=torch.float64, device=mesh.device))
        self.shards = Shards(shape, mesh, self._dtype)
        self.loss_scale = LossScale(config, mesh)
        self.balance = Balance(shape, shape.experts, mesh, self._tally) if shape.experts else None
        self.timed_modules: list[nn.Module] = []  # which are typical of the rank's computing
        # A hook within a compiled block would cut its graph. One with collectives is cut at those anyway.
        self.times_blocks = layout.compile and layout.tp == layout.cp == 1 and not shape.experts
        self._stages: dict[int, Stage[MicroBatch]] = {}
        for stage in layout.stages_of(mesh.at.pp):
            self._stages[stage] = self._foreign_stage(config) if shape.foreign else self._native_stage(config, stage)

    def weights(self) -> list[Tensor]:
        """This rank's fp32 parts of what is trained, in the order of `weights_of`."""
        return [part.master for part in self.shards.trained]

    def gradients(self) -> list[Tensor]:
        return self.shards.gradients

    def forward_backward(self, share: Share) -> Tensor:
        """Leaves the gradients of the global batch's summed loss, times the loss scale.

        Returns the loss of this rank's tokens, on the last stage.
        """
        if self.balance:
            self.balance.sums.zero_()
        loss_sum = self._run(share, self.loss_scale.value)
        self.shards.finish_gradients()
        return loss_sum

    def row_losses(self) -> Tensor:
        """Of the last pass, summed, for each row of the global batch. All ranks take part."""
        return self._mesh.world.all_reduce(self._tally.row_losses * (self._mesh.at.tp == 0))

    def evaluate(self, share: Share) -> Tensor:
        return self._run(share, None)

    def _run(self, share: Share, scale: float | None) -> Tensor:
        mesh, tally = self._mesh, self._tally
        tally.row_losses = tally.row_losses.new_zeros(share.global_batch_size + self._micro_batch_size)
        tally.scale = scale
        micro_batches, phase = cut(share, mesh, self._micro_batch_size, self._alignment), mesh.progress.phase
        if self._compiler and self._compiler.meets_new_case(micro_batches, tally.is_training):
            mesh.progress.enter(Phase.COMPILING)
        self.shards.begin_pass(tally.is_training)
        run_pipeline(self._stages, micro_batches, mesh, self._new_hidden, tally.is_training)
        mesh.progress.enter(phase)
        return tally.row_losses.sum()

    def _new_hidden(self, rows: MicroBatch) -> Tensor:
        tp = self._mesh.tp.size
        tokens = (1, rows.input_ids.numel() // tp) if tp > 1 else rows.input_ids.shape
        return torch.empty((*tokens, self._shape.hidden_size), dtype=self._dtype, device=self._mesh.device)

    def _native_stage(self, config: RunConfig, stage: int) -> NativeStage:
        products = Products(remakes_inputs=self._mesh.layout.recompute == "selective")
        model = assemble(config, stage, self._mesh, self.shards, products)
        if self.balance:
            self.balance.watch(model)
        timed = "self_attn.q_proj" if self._shape.experts else "mlp"  # experts wait for other ranks
        self.timed_modules += [
            block if self.times_blocks else block.get_submodule(timed) for block in model.layers.values()
        ]
        return NativeStage(model, self.shards, self._mesh, products, self._tally, self.balance)

    def _foreign_stage(self, config: RunConfig) -> ForeignStage:
        stage = ForeignStage(config, self.shards, self._mesh, self._tally)
        self.timed_modules += stage.blocks
        return stage
