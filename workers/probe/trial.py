"""Runs the real engine on a shrunken model, with a forked process for each rank, and compares it with the reference."""

import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from everstep.workers.contract.architecture import Support
from everstep.workers.contract.config import ModelConfig, ModelSource, Precision, RunConfig, Schedule, TrainConfig
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.models.build import build_from
from everstep.workers.models.describe import architecture_of
from everstep.workers.parallel.mesh import join_mesh
from everstep.workers.probe.reference import Reference
from everstep.workers.processes.progress import Progress
from everstep.workers.state.pieces import Piece
from everstep.workers.trainer.assembly import with_kernels
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share

_PATIENCE_SECONDS = 60
_CRASH = "it crashes"
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = 1e-3  # of each weight's own
_NEGLIGIBLE = 1e-5  # of the whole gradient


class Trials:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.model = functools.cache(self._build)

    def config(self, support: Support) -> RunConfig:
        reference = self.reference
        shape = architecture_of(self.model(support.attention == "eager"), reference.blocks, support, is_random=False)
        experts = shape.experts and dataclasses.replace(
            shape.experts, balance_weight=0 if support.watches_routers else None
        )
        weights = tuple(found for found in shape.weights if found.name in reference.weights)
        shape = dataclasses.replace(shape, weights=weights, experts=experts, has_dropout=False, idle_parameters=0)
        rows, seq_len = reference.batch.input_ids.shape
        train = TrainConfig(1, rows, Precision.FP32, 0, 0, Schedule.CONSTANT, 0, 0, 0, (0, 0), 0, 0, None, False)
        model = ModelConfig(ModelSource(""), False, dict(reference.settings), shape)
        return RunConfig("", "", model, DataConfig((), seq_len, rows * seq_len, None), train)

    def failure(self, support: Support, layout: Layout) -> str | None:
        """Why the engine does not give the reference's loss and gradients, if it does not."""
        config, context = self.config(support), multiprocessing.get_context("fork")
        gc.freeze()  # or the collector of each fork would copy every page
        pipes = [context.Pipe(duplex=False) for _ in range(layout.devices)]
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                context.Process(target=self._report, args=(config, layout, rank, f"{folder}/store", theirs))
                for rank, (_, theirs) in enumerate(pipes)
            ]
            for process, (_, theirs) in zip(ranks, pipes, strict=True):
                process.start()
                theirs.close()
            try:
                failure = _first_failure([ours for ours, _ in pipes])
                if failure == _CRASH:
                    wait([process.sentinel for process in ranks], _PATIENCE_SECONDS)
                if failure and any(process.exitcode == -signal.SIGKILL for process in ranks):
                    raise MemoryError("a trial of a shrunken copy was killed")
                return failure
            finally:
                for process in ranks:
                    process.kill()
                    process.join()
                gc.unfreeze()

    def _build(self, is_eager: bool) -> Any:
        model = build_from(self.reference.settings, self.reference.code_source, "eager" * is_eager)
        self.reference.pass_over_others(model)
        return with_kernels(model)

    def _report(self, config: RunConfig, layout: Layout, rank: int, store: str, answer: Connection) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        try:
            answer.send(self._compare(config, layout, rank, dist.FileStore(store, layout.devices)))
        except Exception as error:
            words = " ".join(str(error).split())[:160].rstrip(".") or type(error).__name__
            answer.send(OSError(words) if is_fault_of_machine(error) else words)
        time.sleep(_PATIENCE_SECONDS)  # or the other ranks would report only that they have lost this one

    def _compare(self, config: RunConfig, layout: Layout, rank: int, store: dist.Store) -> str | None:
        reference, mesh = self.reference, join_mesh(layout, rank, torch.device("cpu"), store, Progress())
        engine = Engine(config, mesh, self.model(config.model.architecture.support.attention == "eager"))

        def own(whole: torch.Tensor, piece: Piece) -> torch.Tensor:
            return whole.detach().view(piece.global_shape)[piece.within(Piece.whole("", piece.global_shape))]

        for name, part in engine.shards.parts.items():
            part.master.copy_(own(reference.weights[name], part.held.piece))
        rows = layout.replica_rows(len(reference.batch), mesh.at.dp)
        loss = engine.forward_backward(Share(reference.batch[rows.start : rows.stop], rows.start, len(reference.batch)))
        if not abs(mesh.world.all_reduce(loss * (mesh.at.tp == 0)).item() / reference.loss - 1) <= _LOSS_TOLERANCE:
            return "its loss differs from that of transformers"
        norm = torch.stack([gradient.norm() for gradient in reference.gradients.values()]).norm()
        for part, gradient in zip(engine.shards.trained, engine.gradients(), strict=True):
            name = part.parameter.name
            whole = reference.gradients.get(name, torch.zeros_like(reference.weights[name]))
            if (
                not (gradient - own(whole, part.held.piece)).norm()
                <= _GRADIENT_TOLERANCE * whole.norm() + _NEGLIGIBLE * norm
            ):
                return f"the gradient of {name} differs from that of transformers"
        return None


def is_fault_of_machine(error: Exception) -> bool:
    """Such an error says nothing of the model, so it must not be cached as a refusal."""
    return isinstance(error, MemoryError | OSError | dist.DistError) or "can't allocate memory" in str(error)


def _first_failure(answers: list[Connection]) -> str | None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while answers:
        if not (ready := wait(answers, deadline - time.monotonic())):
            raise TimeoutError("a trial of a shrunken copy did not end")  # which says nothing that may be cached
        try:
            if failure := answers.pop(answers.index(ready[0])).recv():  # type: ignore[arg-type]
                if isinstance(failure, OSError):
                    raise failure
                return str(failure)
        except EOFError:
            return _CRASH
    return None
