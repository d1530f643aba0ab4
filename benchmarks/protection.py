"""What protection alone costs when nothing breaks. Usage: python -m benchmarks.protection

Two copies of one job train on two nodes' agents, with no Ray, and take turns. One has snapshots, peer copies, checksums
and replays, as the controller sets them. The other has none.
"""

import dataclasses
import math
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.overhead import MICRO_BATCH_ROWS, job_with, rows_for_long_steps
from benchmarks.turns import Side, note_step

TURNS, STEPS_A_TURN, WARM_TURNS = 50, 5, 2  # which span a whole interval between two replays
BLOCKS = 5


def train(folder: Path, name: str) -> None:
    from everstep.service.recovery.replays import AUTO_REPLAY_EVERY_STEPS, with_sampled_replays
    from everstep.service.spec.loading import parse_spec
    from everstep.workers.contract.launch import Protection
    from everstep.workers.contract.layout import Layout
    from tests.support.local_training import LocalJob, start_warm_parent
    from tests.support.specs import start_run

    kind, rows = name.split()
    config, layout = start_run(parse_spec(job_with(int(rows)), folder)), Layout(dp=2, micro_batch_size=MICRO_BATCH_ROWS)
    whole = Protection(True, True, verification=True, replay_every_steps=AUTO_REPLAY_EVERY_STEPS, keeps_verified=True)
    protection = with_sampled_replays(whole, config.model.architecture, layout, int(rows))
    with LocalJob(config, start_warm_parent(), nodes=2) as job:
        job.launch(layout, **dataclasses.asdict(protection) if kind == "protected" else {})
        for step in range(STEPS_A_TURN, config.train.steps, STEPS_A_TURN):
            job.reach(step)
            note_step(folder, step)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows, module = rows_for_long_steps(Path(tempfile.mkdtemp(dir=scratch))), "benchmarks.protection"
        with (
            Side(Path(scratch, "without"), module, f"unprotected {rows}") as without,
            Side(Path(scratch, "with"), module, f"protected {rows}") as protected,
        ):
            turns = [(without.step()[1], protected.step()[1]) for _ in range(WARM_TURNS + TURNS)][WARM_TURNS:]
    plain, safe = (statistics.mean(side) / STEPS_A_TURN for side in zip(*turns, strict=True))
    # An agent tells of a step up to a second late, which one turn loses and the next gains.
    blocks = [
        [*map(sum, zip(*turns[at : at + TURNS // BLOCKS], strict=True))] for at in range(0, TURNS, TURNS // BLOCKS)
    ]
    error = statistics.stdev(one / other for other, one in blocks) / math.sqrt(BLOCKS)
    print(f"A step of {rows} rows takes {plain:.3f} s without protection, and {safe:.3f} s with it.")
    print(f"Protection costs {safe / plain - 1:.1%} ± {error:.1%}")


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
