"""What a step's logged figures cost. Usage: python -m benchmarks.figures

One run's steps take turns at four kinds: with no figures, ordinary, with a sample of the noise scale, and with that and
the layers' norms. So the machine's drift touches all alike.
"""

import json
import math
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks import systems
from benchmarks.recovery import job_of
from benchmarks.systems import wait_for

ROUNDS = 25
NONE, ORDINARY, NOISE, NORMS = range(4)
SHARES = {ORDINARY: 0.9, NOISE: 0.09, NORMS: 0.01}  # of all steps, by default
LAYOUTS = {"DP 2": [], "CP 2": ["--cp=2"]}


def train() -> None:
    from everstep.workers.trainer import __main__ as trainer
    from everstep.workers.trainer.objective import LossAccumulator
    from everstep.workers.trainer.telemetry.figures import StepFigures

    sums, note_logits = StepFigures.sums, LossAccumulator.note_logits

    def begin(figures: StepFigures, step: int) -> bool:
        LossAccumulator.note_logits = None if step % 4 == NONE else note_logits
        figures._norms_every_steps = int(step % 4 == NORMS)
        return step % 4 >= NOISE

    StepFigures.samples_noise_at = begin
    StepFigures.sums = lambda figures, step, share: {} if step % 4 == NONE else sums(figures, step, share)
    trainer.main()


def measure(folder: Path, options: list[str]) -> list[list[float]]:
    job, sources = job_of(), ["sample:python-stdlib", str(systems.ROOT / "README.md")]
    job["data"]["train"] = [{"path": path, "weight": 1} for path in sources]
    systems.record(folder, job)
    command = [*systems.TORCHRUN, "-m", "benchmarks.figures", folder / "run", "--micro-batch-size=2", *options]
    with systems.running(folder, command, {}) as log:
        wait_for(lambda: log.read_text().count("}\n") >= 4 * ROUNDS + 4)
        seconds = [json.loads(line)["seconds"] for line in log.read_text().splitlines() if line.endswith("}")]
    return [seconds[first : first + 4] for first in range(3, 4 * ROUNDS, 4)]


def main() -> None:
    for name, options in LAYOUTS.items():
        with tempfile.TemporaryDirectory(prefix="everstep-benchmark-") as folder:
            rounds = measure(Path(folder), options)
        costs = [sum(share * one[kind] for kind, share in SHARES.items()) / one[NONE] - 1 for one in rounds]
        each = ", ".join(f"{statistics.median(one[kind] / one[NONE] - 1 for one in rounds):+.1%}" for kind in SHARES)
        error = statistics.stdev(costs) / math.sqrt(len(costs))
        print(f"{name}: a step with no figures takes {statistics.median(one[NONE] for one in rounds):.3f} s")
        print(f"  ordinary, noise and norms: {each}; by default {statistics.mean(costs):.1%} ± {error:.1%}", flush=True)


if __name__ == "__main__":
    train() if "RANK" in os.environ else main()
