"""Short sequences in rows of 16,384 tokens and in rows of 1,024. Usage: python -m benchmarks.long_rows [--gpu]

A micro-batch has 16,384 tokens either way. The two take turns, each in a new trainer.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.agents import Job, first_device
from benchmarks.plain_runs import llama, new_run
from everstep.workers.contract.config import Precision
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import StepRecord

ON_GPU = "--gpu" in sys.argv
SETTINGS = llama(32_000, 2048, 8192, 16, 32, 8) if ON_GPU else llama(512, 128, 384, 4, 4, 2)
TOKENS, LENGTHS = 16_384, range(40, 400)
TURNS, WARM_STEPS, TIMED_STEPS = (1, 3, 12) if ON_GPU else (3, 1, 3)


def main() -> None:
    precision, found = Precision.BF16 if ON_GPU else Precision.FP32, {1024: [], TOKENS: []}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        runs = {
            size: new_run(Path(folder), SETTINGS, TOKENS // size, size, precision, False, LENGTHS) for size in found
        }
        for seq_len in [*found] * TURNS:
            job = stack.enter_context(contextlib.closing(Job(runs[seq_len])))
            job.launch(Layout(zero=1, micro_batch_size=TOKENS // seq_len), first_device(not ON_GPU), Protection())
            steps = job.wait_for(StepRecord, WARM_STEPS + TIMED_STEPS)[WARM_STEPS:]
            found[seq_len].append((statistics.median(step.seconds for step in steps), job.peak_memory_bytes))
            stack.close()
    (short_seconds, short_bytes), (seconds, size_bytes) = (
        map(statistics.median, zip(*own, strict=True)) for own in found.values()
    )
    print(f"rows of 1,024: {short_seconds:.3f} s a step, {short_bytes / 1e6:,.0f} MB at most")
    print(
        f"rows of {TOKENS:,}: {seconds / short_seconds:.2f} of the time, {size_bytes / short_bytes:.2f} of the memory"
    )


if __name__ == "__main__":
    main()
