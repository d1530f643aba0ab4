"""One step of the real engine at real sizes, on the meta device, as one rank among thousands that do not exist.

Usage: python -m benchmarks.dry_run [CASE ...]
"""

import dataclasses
import sys
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.meta_device import Counts, counting
from benchmarks.plain_runs import LLAMA_3_8B, llama, run_without_data
from everstep.service.planner.memory import memory_of, memory_of_stage
from everstep.service.planner.workload import Workload
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.data.batches import Batch
from everstep.workers.parallel.mesh import join_mesh
from everstep.workers.processes.progress import Progress
from everstep.workers.trainer.assembly import model_of
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.optim.optimizer import AdamW

LLAMA_3_70B, LLAMA_3_405B = llama(128_256, 8192, 28_672, 80, 64, 8), llama(128_256, 16_384, 53_248, 126, 128, 8)
QWEN3_30B_A3B = llama(151_936, 2048, 6144, 48, 32, 4) | {"model_type": "qwen3_moe", "head_dim": 128}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


@dataclass(frozen=True)
class Case:
    settings: dict
    seq_len: int
    rows: int
    layout: Layout


CASES = {
    "8B on 8": Case(LLAMA_3_8B, 8192, 16, Layout(dp=8)),
    "8B on 128": Case(LLAMA_3_8B, 8192, 128, Layout(dp=128, shard_size=32)),
    "70B on 512": Case(LLAMA_3_70B, 8192, 128, Layout(dp=16, tp=8, pp=4, zero=1, recompute="selective")),
    "405B on 16,384": Case(LLAMA_3_405B, 8192, 2048, Layout(dp=128, tp=8, pp=16, zero=2, recompute="full")),
    "30B-A3B with EP": Case(QWEN3_30B_A3B, 4096, 64, Layout(dp=16, pp=2, ep=8, zero=1, recompute="full")),
    "128k with CP": Case(LLAMA_3_8B, 131_072, 2, Layout(dp=2, cp=16)),
}


def run_step(config: RunConfig, layout: Layout, rank: int) -> Counts:
    """Tokens are taken to be routed evenly. Only the waits within the passes are counted."""
    experts, seq_len, rows = config.model.architecture.experts, config.data.seq_len, config.train.global_batch_size
    routed = layout.micro_batch_size * seq_len // layout.cp * (experts.per_token if experts else 0)
    mesh, model = join_mesh(layout, rank, torch.device("meta"), FakeStore(), Progress()), model_of(config.model)
    own = layout.replica_rows(rows, mesh.at.dp)
    ids = np.zeros((len(own), seq_len), np.int64)
    share = Share(Batch(ids, ids, ids + np.arange(seq_len)), own.start, rows)
    try:
        with counting(routed // layout.ep) as counts:
            engine = Engine(config, mesh, model)
            optimizer = AdamW(engine, config, mesh)
            counts.kernels.clear()
            counts.host_waits = 0
            engine.forward_backward(share)
            host_waits = counts.host_waits
            engine.squared_gradient_norm()
            optimizer.update(1, config.train.lr, config.train.optimizer_phase(1), rows * seq_len, 1.0)
    finally:
        dist.destroy_process_group()
    return dataclasses.replace(counts, host_waits=host_waits)


def measure(case: Case, every_stage: bool = True) -> tuple[Counts, int]:
    """The fullest rank's counts, and the planner's bytes. Without `every_stage`, the planner says which that is."""
    config, layout = run_without_data(case.settings, case.rows, case.seq_len, Precision.BF16), case.layout
    work = Workload(config.model.architecture, case.seq_len, case.rows, Precision.BF16, on_gpus=True)
    stages = sorted(work.holdings(layout), key=lambda held: -memory_of_stage(work, layout, held).total)
    first_ranks = {layout.coordinates(rank).pp: rank for rank in reversed(range(layout.devices))}
    steps = [run_step(config, layout, first_ranks[held.pp_rank]) for held in stages[: None if every_stage else 1]]
    return max(steps, key=lambda counts: counts.peak_bytes), memory_of(work, layout).total


def main() -> None:
    print("| case | layout | peak | the planner's | kernel calls | sent | waits |")
    for name in sys.argv[1:] or CASES:
        counts, planned = measure(CASES[name])
        memory = f"{counts.peak_bytes / 1e9:.1f} GB | {planned / counts.peak_bytes - 1:+.1%}"
        work = f"{counts.kernels.total():,} | {counts.sent_bytes / 1e9:,.0f} GB | {counts.host_waits}"
        print(f"| {name} | {CASES[name].layout} | {memory} | {work} |")


if __name__ == "__main__":
    main()
