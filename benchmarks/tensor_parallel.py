"""Everstep's tensor parallelism beside PyTorch's DTensor, on the same decoder blocks.

Usage: torchrun --nproc-per-node=2 -m benchmarks.tensor_parallel
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.recovery import SMALL
from everstep.service.spec.llama_config import read_architecture
from everstep.workers.contract.layout import Layout
from everstep.workers.models.decoder import Decoder
from everstep.workers.parallel.mesh import Mesh, join_mesh
from everstep.workers.parallel.tensor import apply_tensor_parallel
from everstep.workers.processes.progress import Progress

SHAPE = read_architecture({"model_type": "llama", **SMALL, "num_hidden_layers": 6, "num_attention_heads": 4})
MIDDLE_STAGE = range(1, 5)
ROWS, SEQ_LEN, PASSES = 4, 256, 20


def ours(mesh: Mesh) -> Decoder:
    model = Decoder(SHAPE, MIDDLE_STAGE)
    apply_tensor_parallel(model, mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return model


def with_dtensor(mesh: Mesh) -> Decoder:
    model = Decoder(SHAPE, MIDDLE_STAGE)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for block in model.layers.values():
        parallelize_module(block, mesh.axes["tp"], plan)
    return model


def timed_pass(model: Decoder) -> float:
    hidden = torch.ones(ROWS, SEQ_LEN, SHAPE.hidden_size, requires_grad=True)
    dist.barrier()
    began = time.perf_counter()
    model(hidden, torch.arange(SEQ_LEN).expand(ROWS, -1)).sum().backward()
    return time.perf_counter() - began


def main() -> None:
    store, rank, _ = next(dist.rendezvous("env://"))
    mesh = join_mesh(Layout(tp=2), rank, torch.device("cpu"), store, Progress())
    models = ours(mesh), with_dtensor(mesh)
    (our_first, their_first), *later = [[timed_pass(model) for model in models] for _ in range(PASSES)]
    our_later, their_later = map(statistics.median, zip(*later, strict=True))
    if rank == 0:
        print(f"First pass: Everstep {our_first:.3f} s, DTensor {their_first:.3f} s, {their_first / our_first:.2f}x")
        print(f"Later ones: Everstep {our_later:.3f} s, DTensor {their_later:.3f} s, {their_later / our_later:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
