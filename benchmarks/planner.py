"""The planner against real runs on this machine's CPUs: peak resident memory, and its choice against the fastest.

Usage: python -m benchmarks.planner [--devices 1|2]
"""

import argparse
import dataclasses
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import cpu_node
from everstep.service.planner.machines import machine_of
from everstep.service.planner.memory import resident_bytes
from everstep.service.planner.search import plan
from everstep.service.planner.timing import step_time
from everstep.service.planner.workload import workload_of
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.processes.warm_parent import WarmParent
from tests.support.local_training import LocalJob, start_warm_parent
from tests.support.specs import start_run, tiny_spec

STEPS, WARM_STEPS = 3, 1
ROUNDS = 3  # the heap differs from run to run, and the machine drifts
HOST_BYTES = 1 << 34


class Job(NamedTuple):
    hidden: int
    layers: int
    vocabulary: int
    seq_len: int
    batch: int


# Activations take most of the memory in the first, state in the second and logits in the third. The last is even.
JOBS = Job(256, 8, 8192, 512, 4), Job(640, 6, 16384, 64, 4), Job(384, 4, 32768, 256, 4), Job(512, 4, 12288, 384, 4)


class Run(NamedTuple):
    peak_bytes: int
    step_seconds: float


def config_of(job: Job, folder: Path) -> RunConfig:
    overrides = {
        "hidden_size": job.hidden,
        "intermediate_size": 3 * job.hidden,
        "num_hidden_layers": job.layers,
        "num_attention_heads": job.hidden // 64,
        "vocab_size": job.vocabulary,
        "max_position_embeddings": job.seq_len,
    }
    train = {"steps": 1000, "global_batch_size": job.batch}
    spec = tiny_spec(folder, model={"overrides": overrides}, data={"seq_len": job.seq_len}, train=train)
    config: RunConfig = start_run(spec)
    return config


def rivals(devices: int, batch: int) -> list[Layout]:
    changes: list[dict[str, Any]] = [{}, {"micro_batch_size": 1}, {"recompute": "selective"}, {"recompute": "full"}]
    if devices > 1:
        changes += [{"zero": 0}, {"zero": 2}, {"zero": 3}, {"dp": 1, "pp": 2, "micro_batch_size": 1}]
        changes += [{"dp": 1, axis: 2, "micro_batch_size": batch} for axis in ("tp", "cp")]
    plain = Layout(dp=devices, zero=1, micro_batch_size=batch // devices)
    return [dataclasses.replace(plain, **change) for change in changes]


def run(config: RunConfig, parent: WarmParent, layout: Layout) -> Run:
    """With no snapshots, whose memory is budgeted apart. The quickest step is the least disturbed by other work."""
    with LocalJob(config, parent) as job:
        job.launch(layout).reach(STEPS)
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in job.pids.values()]
        peak_kilobytes = max(int(size) for status in statuses for size in re.findall(r"VmHWM:\s+(\d+)", status))
        return Run(1024 * peak_kilobytes, min(step["seconds"] for step in job.steps()[WARM_STEPS:]))


def compare(job: Job, devices: int, parent: WarmParent) -> list[float]:
    """Gives the errors in memory."""
    with tempfile.TemporaryDirectory() as folder:
        config, nodes = config_of(job, Path(folder)), [cpu_node("local", "", devices, HOST_BYTES)]
        demand = Demand(config.model.architecture, job.seq_len, job.batch, Precision.FP32)
        chosen, work = plan(demand, nodes).layout, workload_of(demand, on_gpus=False)
        print(f"{demand.shape.parameter_count() / 1e6:.0f}M parameters, {job.batch} rows of {job.seq_len} tokens")
        layouts = list(dict.fromkeys([chosen, *rivals(devices, job.batch)]))
        rounds = [[run(config, parent, layout) for layout in layouts] for _ in range(ROUNDS)]
        runs, errors = {}, []
        for layout, *repeats in zip(layouts, *rounds, strict=True):
            peaks, seconds = zip(*repeats, strict=True)
            runs[layout] = measured = Run(statistics.median(peaks), min(seconds))
            predicted = resident_bytes(work, layout)
            errors.append(predicted / measured.peak_bytes - 1)
            print(
                f"  {layout}, ZeRO {layout.zero}, micro-batch {layout.micro_batch_size}, recompute {layout.recompute}: "
                f"{measured.peak_bytes / 1e6:.0f} MB ({min(peaks) / 1e6:.0f} to {max(peaks) / 1e6:.0f}), "
                f"predicted {predicted / 1e6:.0f} ({errors[-1]:+.1%}); "
                f"{measured.step_seconds:.2f} s, predicted {step_time(work, machine_of(nodes), layout).total:.2f}",
                flush=True,
            )
    fastest = min(measured.step_seconds for measured in runs.values())
    print(f"  The planner's choice, the first, is {runs[chosen].step_seconds / fastest - 1:.1%} behind the fastest.")
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, choices=(1, 2), default=2)
    devices, parent = parser.parse_args().devices, start_warm_parent()
    try:
        sizes = [abs(error) for job in JOBS for error in compare(job, devices, parent)]
    finally:
        parent.close()
    print(f"Memory over {len(sizes)} layouts: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}.")


if __name__ == "__main__":
    main()
