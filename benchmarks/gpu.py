"""A Llama of a billion parameters on one GPU. Usage: make bench-gpu

It needs only torch and transformers: a real agent and real trainers, with this program in the controller's place.
With --tiny-on-cpu it runs anywhere, to show that it works.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.agents import Job, first_device
from benchmarks.plain_runs import llama, new_run, shape_of
from everstep.workers.contract.config import Precision
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import StepRecord, TrainerExit

IS_TINY = "--tiny-on-cpu" in sys.argv
SHAPE = llama(256, 64, 128, 2, 2, 2) if IS_TINY else llama(32_000, 2048, 8192, 16, 32, 8)
SEQ_LEN, ROWS, MICRO_BATCH_ROWS = (32, 4, 2) if IS_TINY else (2048, 32, 8)
WARM_STEPS, TIMED_STEPS = 6, 12


def measure(
    folder: Path, name: str, protection: Protection, deterministic: bool = False, compiles: bool = False
) -> float:
    job = Job(new_run(folder, SHAPE, ROWS, SEQ_LEN, Precision.BF16, deterministic), compiles=compiles)
    layout, device = Layout(zero=1, micro_batch_size=MICRO_BATCH_ROWS, compile=compiles), first_device(IS_TINY)
    pid = job.launch(layout, device, protection)[0]
    steps = job.wait_for(StepRecord, WARM_STEPS + TIMED_STEPS)
    seconds = statistics.mean(step.seconds for step in steps[WARM_STEPS:])
    flops = ROWS * SEQ_LEN * shape_of(SHAPE).flops_per_token(SEQ_LEN) / seconds
    mfu = f"{flops / job.peak_flops:.1%}" if job.peak_flops else "unknown"
    print(f"{name}: {ROWS * SEQ_LEN / seconds:,.0f} tokens/s, {flops / 1e12:.1f} TFLOP/s, MFU {mfu}")
    if protection.snapshots:
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        job.wait_for(TrainerExit, 1)
        job.launch(layout, device, protection, resumes=True)
        first = job.wait_for(StepRecord, 1)[0]
        print(f"  killed: training again after {first.time - first.seconds - killed_at:.2f} s, from step {first.step}")
    job.close()
    return seconds


def main() -> None:
    print(f"{shape_of(SHAPE).parameter_count():,} parameters, {ROWS} rows of {SEQ_LEN} tokens, bf16")
    with tempfile.TemporaryDirectory() as name:
        bare = measure(Path(name), "bare", Protection())
        protected = measure(Path(name), "protected", Protection(snapshots=True, verification=True))
        deterministic = measure(Path(name), "deterministic", Protection(), deterministic=True)
        measure(Path(name), "compiled", Protection(), compiles=True)
    print(f"Snapshots cost {protected / bare - 1:.1%}, and train.deterministic {deterministic / bare - 1:.1%}.")


if __name__ == "__main__":
    main()
