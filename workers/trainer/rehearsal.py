"""Compiles a job's blocks ahead, by running one of each kind with no peers and no state."""

import contextlib
import functools
import gc
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch
from torch import nn

from everstep.workers.contract.config import Objective, RunConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.standby import CONTEXT_BYTES
from everstep.workers.data.batches import Batch
from everstep.workers.models.build import build
from everstep.workers.parallel.mesh import unconnected_mesh
from everstep.workers.trainer.assembly import compiles, is_one_sequence, with_kernels
from everstep.workers.trainer.device import deterministic_kernels, is_deterministic
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.telemetry.device_time import DeviceClock, mark_cuda_stream

_SHARDS = 16  # so that it holds few master weights and gradients
_MOST_KINDS = 8


def rehearsed_layout(layout: Layout) -> Layout:
    """Keeps all that a compiled block depends on."""
    kept = {name: getattr(layout, name) for name in ("tp", "cp", "ep", "micro_batch_size", "recompute", "compile")}
    return Layout(dp=_SHARDS * layout.ep, **kept)


def rehearse(config: RunConfig, layout: Layout, tp_rank: int, device: torch.device, memory_bytes: int) -> None:
    mesh = unconnected_mesh(layout, tp_rank, device)
    if not compiles(config, mesh):
        return
    with _within(device, memory_bytes):
        for layer in _first_of_each_kind(config):
            engine = Engine(config, mesh, with_kernels(build(config.model)), only_layer=layer)
            if device.type == "cuda":  # its hooks are a part of what is compiled
                DeviceClock(engine.timed_modules, engine.timed_share, functools.partial(mark_cuda_stream, timed=True))
            for rows in _kinds_of_rows(config, layout):
                share = Share(rows, 0, layout.dp * len(rows))
                engine.run_sample(share)
                if not is_deterministic(device):
                    with deterministic_kernels(device):
                        engine.run_sample(share)
                if config.train.eval_every_steps or config.train.objective is Objective.KTO:
                    engine.run_sample(share, is_training=False)
            del engine
            gc.collect()


def _first_of_each_kind(config: RunConfig) -> list[int]:
    """A kind also says which weights are trained, and whether the input needs a gradient."""
    shape, model, firsts = config.model.architecture, build(config.model), dict[Hashable, int]()
    embeds = any(found.is_trained for found in shape.parameters() if found.name == shape.embedding)
    for layer, path in enumerate(shape.blocks):
        settings = tuple(map(_settings_of, model.get_submodule(path).modules()))
        trained = tuple(found.is_trained for found in shape.parameters(range(layer, layer + 1)) if found.layer == layer)
        takes_gradient = embeds or layer > shape.leading_frozen_layers
        firsts.setdefault((settings, layer in shape.windowed_layers, trained, takes_gradient), layer)
    return list(firsts.values())[:_MOST_KINDS]


def _settings_of(module: nn.Module) -> tuple[object, ...]:
    plain = (pair for pair in vars(module).items() if isinstance(pair[1], int | float | str) and pair[0] != "layer_idx")
    return type(module), tuple(plain), tuple(weight.shape for weight in module.parameters(recurse=False))


def _kinds_of_rows(config: RunConfig, layout: Layout) -> Iterator[Batch]:
    """Packed rows come first. They cut a block's graph, and whole rows then run through its parts too."""
    whole = Batch.blank(layout.micro_batch_size, config.data.row_len)
    if not is_one_sequence(config):
        yield replace(whole, position_ids=whole.position_ids % max(1, config.data.seq_len // 2))
    yield whole


@contextlib.contextmanager
def _within(device: torch.device, memory_bytes: int) -> Iterator[None]:
    """On a GPU, it is the standby that runs out of memory, and never the trainer beside it."""
    if device.type != "cuda":
        yield
        return
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    usual = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(
        min(max(0, memory_bytes - CONTEXT_BYTES), 0.8 * free_bytes) / total_bytes, device
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(usual, device)
