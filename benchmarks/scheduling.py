"""How a scheduling pass grows with the cluster. The jobs grow with it: one for each ten nodes of 8 GPUs.

Usage: python -m benchmarks.scheduling
"""

import dataclasses
import random
import time
from collections.abc import Sequence

from benchmarks import plain_runs
from everstep.service.planner import layouts
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node, gpu_node
from everstep.service.scheduler.allocation import Claim, Devices, allocate, devices_of
from everstep.service.scheduler.claims import Shares
from everstep.service.scheduler.restrictions import Bar, Restriction, usable
from everstep.workers.agent.gpus import Gpu
from everstep.workers.contract.config import Precision

SIZES, REPEATS, OWNERS = (200, 500, 1000, 2000), 5, 10
LLAMA_8B = plain_runs.shape_of(
    {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
)


def node(index: int) -> Node:
    gpus = [Gpu(f"GPU-{index}-{slot}", 80 << 30, True, "NVIDIA H100 80GB HBM3") for slot in range(8)]
    labels = {
        "ray.io/availability-zone": f"zone-{index // 20 % 2}",
        "ray.io/market-type": "spot" if index // 20 % 5 == 0 else "on-demand",
        "everstep.io/rack": f"rack-{index // 20}",
    }
    return gpu_node(f"node-{index}", "", gpus, 2 << 40, labels)


def claim(index: int) -> Claim:
    """A fifth are elastic. Together they ask for more than the cluster has."""
    least = (8, 32, 64, 128, 16, 256, 4, 512, 64, 32)[index % 10]
    demand = Demand(
        LLAMA_8B,
        seq_len=4096,
        global_batch_size=1024 + index,  # no two jobs share a remembered layout
        precision=Precision.BF16,
        min_devices=least,
        max_devices=8 * least if index % 5 == 4 else least,
        tp=8 if index % 10 in (3, 5) else None,
        pp=4 if index % 10 == 5 else None,
        spares=int(index % 10 == 2),
        gpu="h100-80gb" if index % 4 == 0 else None,
        spot="never" if index % 10 == 1 else "allow",
    )
    owner = f"user-{random.Random(index).randrange(OWNERS)}"
    return Claim(f"job-{index}", demand, is_saved=True, owner=owner, priority=int(index % 20 == 3), queued_at=index)


class Scene:
    def __init__(self, size: int) -> None:
        self.nodes = [node(index) for index in range(size)]
        self.restrictions = [Restriction(Bar.QUARANTINED, one.id, one.devices[0]) for one in self.nodes[::100]]
        self.shares = Shares({f"user-{index}": 3 * size for index in range(OWNERS)})
        self.claims = [claim(index) for index in range(size // 10)]
        self.holdings: dict[str, Devices] = {}

    def pass_seconds(self, newcomers: Sequence[Claim] = (), remembers: bool = True) -> float:
        times = []
        for _ in range(REPEATS):
            for search in () if remembers else (layouts.best_layout, layouts.fewest_devices, layouts.nearest_miss):
                search.cache_clear()
            began = time.perf_counter()
            allocate([*self.claims, *newcomers], usable(self.nodes, self.restrictions), self.holdings, self.shares)
            times.append(time.perf_counter() - began)
        return min(times)

    def carry_out_a_pass(self) -> None:
        grants = allocate(self.claims, usable(self.nodes, self.restrictions), self.holdings, self.shares)
        self.holdings = {job_id: grant.devices for job_id, grant in grants.items()}
        for index, one in enumerate(self.claims):
            grant = grants[one.job_id]
            in_use = frozenset() if grant.shortage or grant.must_yield else devices_of(grant.nodes)
            self.claims[index] = dataclasses.replace(
                one, in_use=in_use, is_saved=not in_use, started_at=0 if in_use else None, standing=grant.standing
            )


def measure(size: int) -> dict[str, float]:
    scene = Scene(size)
    seconds = {"all jobs start": scene.pass_seconds(remembers=False)}
    for _ in range(5):
        scene.carry_out_a_pass()
    seconds["steady"] = scene.pass_seconds()
    quarter = Demand(LLAMA_8B, 4096, 8192, Precision.BF16, 2 * size, 2 * size, tp=8)
    seconds["a job takes a quarter"] = scene.pass_seconds([Claim("urgent", quarter, is_saved=True, priority=2)])
    running = sum(bool(one.in_use) for one in scene.claims)
    times = ", ".join(f"{name} {value * 1000:.0f} ms" for name, value in seconds.items())
    print(f"{size} nodes, {running} jobs running and {len(scene.claims) - running} waiting: {times}")
    return seconds


def main() -> None:
    first, *_, last = [measure(size) for size in SIZES]
    ratios = ", ".join(f"{name} {last[name] / first[name]:.1f}x" for name in first)
    print(f"With {SIZES[-1] // SIZES[0]} times the nodes and jobs: {ratios}")


if __name__ == "__main__":
    main()
