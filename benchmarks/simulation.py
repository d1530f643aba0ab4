"""Goodput at 16,384 GPUs with Llama 3's faults, and on a real trace. Nothing runs but the simulator.

Usage: python -m benchmarks.simulation
"""

import dataclasses
import time
from pathlib import Path

from benchmarks import plain_runs
from everstep.service.planner.demand import Demand
from everstep.service.simulation.costs import Costs, Origin
from everstep.service.simulation.faults import random_history, read_trace
from everstep.service.simulation.job import Job, like_nodes
from everstep.service.simulation.report import simulate
from everstep.service.simulation.simulator import Simulator
from everstep.workers.contract.config import Precision

TRACE = Path(__file__).parents[2] / "shared/data/fault-trace/fault_trace.json"
TARGET, SEEDS, SPARES = 0.99, 5, 16
LLAMA_405B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def job_on(nodes):
    # The batch, TP and PP are those of Llama 3's report.
    demand = Demand(plain_runs.shape_of(LLAMA_405B), 8192, 2048, Precision.BF16, tp=8, pp=16)
    return Job(demand, like_nodes(f"{nodes}x8:h100-80gb", 256e9))


def show(title, nodes, history_of):
    job, usual = job_on(nodes), Costs()
    print(f"\n{title}: {job.whole.plan.layout}, {job.whole.step_seconds:.2f} s a step, {SPARES} spares")
    for name, costs in {"the usual costs": usual, "assumed costs 10 times worse": usual.worse(10)}.items():
        began = time.process_time()
        report = simulate(job, history_of(0), costs, SPARES)
        own, verdict = report.everstep, "met" if report.goodput >= TARGET else "missed"
        print(
            f"  {name}: {report.goodput:.2%} ({TARGET:.0%} is {verdict}), {report.goodput_with_spares:.2%} counting "
            f"spares; baseline {report.baseline_goodput:.2%}, saving every {report.baseline.checkpoint_every_steps} "
            f"steps; simulated in {time.process_time() - began:.0f} s"
        )
        for system, outcome in ("Everstep", own), ("baseline", report.baseline):
            print(f"    {system} loses:", ", ".join(f"{loss} {share:.2%}" for loss, share in outcome.losses.items()))
        print(f"    sources {dict(own.sources)}, {own.growths} growths, {own.failures} failures")
        print("    by spares:", ", ".join(f"{trial.spares}: {trial.goodput:.2%}" for trial in report.spares_tried))
        print("   ", *report.advice)
    others = {
        "assumed costs but the repair time 10 times worse": dataclasses.replace(
            usual.worse(10), repair_seconds=usual.repair_seconds
        ),
        "only published costs 10 times worse": usual.worse(10, Origin.PUBLISHED),
    }
    for name, costs in others.items():
        print(f"  {name}: {Simulator(job, history_of(0), costs, SPARES, None).run().goodput:.2%}")
    goodputs = [Simulator(job, history_of(seed), usual, SPARES, None).run().goodput for seed in range(SEEDS)]
    print(f"  the usual costs, over {SEEDS} seeds: {min(goodputs):.2%} to {max(goodputs):.2%}")


def main():
    show("Llama 3 405B on 16,384 GPUs, 419 faults in 54 days", 2048, lambda seed: random_history(419, 54, seed))
    if TRACE.exists():
        show("The same job on the trace's 400 nodes", 400, lambda seed: read_trace(TRACE, 400, seed))
    else:
        print(f"\nThe real trace is left out, as {TRACE} is absent.")


if __name__ == "__main__":
    main()
