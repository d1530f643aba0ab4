"""Data parallelism, with weights, gradients and optimizer state sharded (FSDP2). It also casts for mixed precision."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from everstep.workers.contract.reports import Group
from everstep.workers.models.decoder import Decoder
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.torch_private import DefaultAllGather, DefaultReduceScatter
from everstep.workers.processes.progress import Progress


def apply_data_parallel(model: Decoder, mesh: Mesh, compute_dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    for block in model.layers.values():
        # A pipeline would otherwise gather each block again for every micro-batch.
        fully_shard(block, mesh=mesh.axes["dp"], mp_policy=policy, reshard_after_forward=mesh.layout.pp == 1)
    fully_shard(model, mesh=mesh.axes["dp"], mp_policy=policy, reshard_after_forward=False)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Gradients are summed here, and divided later by the global count of trained tokens.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_custom_all_gather(_WatchedAllGather(mesh.progress))
            module.set_custom_reduce_scatter(_WatchedReduceScatter(mesh.progress))


class _Watched:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._progress.waiting(Group.DP):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]


class _WatchedAllGather(_Watched, DefaultAllGather):
    pass


class _WatchedReduceScatter(_Watched, DefaultReduceScatter):
    pass
