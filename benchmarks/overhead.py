"""What Everstep costs when nothing breaks. Usage: python -m benchmarks.overhead

A shared machine's speed drifts by far more than the cost. So Everstep and its bare trainer are both kept running, and
take short turns: all processes of the one are stopped while the other is timed.
"""

import collections
import contextlib
import math
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import systems
from benchmarks.recovery import job_of
from benchmarks.systems import Training, wait_for
from everstep.service.recovery.replays import AUTO_REPLAY_EVERY_STEPS

TURNS = 20
STEPS_A_TURN = 3
LEAST_STEP_SECONDS = 1.0
MICRO_BATCH_ROWS = 4
_WARM_STEPS = 6


class Contender:
    def __init__(self, training: Training, others: set[psutil.Process]) -> None:
        wait_for(lambda: len(training.lines()) >= _WARM_STEPS)
        self.training = training
        self.processes = [process for process in psutil.Process().children(recursive=True) if process not in others]
        self.step_seconds: list[float] = []  # the mean of each turn
        self.processor_seconds: collections.Counter[psutil.Process] = collections.Counter()
        self._send(signal.SIGSTOP, self.processes)

    def take_turn(self) -> None:
        before, began = self._processor_times(), time.time()
        self.wake()
        timed: list[float] = []
        while len(timed) < STEPS_A_TURN:
            time.sleep(0.25)
            timed = [line["seconds"] for line in self.training.lines() if line["time"] - line["seconds"] > began]
        self._send(signal.SIGSTOP, self.processes)
        self.step_seconds.append(statistics.mean(timed))
        self.processor_seconds += self._processor_times() - before

    def wake(self) -> None:
        self._send(signal.SIGCONT, self.processes[::-1])

    def _processor_times(self) -> collections.Counter[psutil.Process]:
        alive = (process for process in self.processes if process.is_running())
        return collections.Counter({process: sum(process.cpu_times()[:2]) for process in alive})

    def _send(self, number: int, processes: list[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def job_with(rows: int) -> dict:
    job = job_of(rows=rows) | {"health": {"hang_timeout": 600}}  # the other's turn must not pass for a hang
    job["train"]["micro_batch_size"] = MICRO_BATCH_ROWS
    job["parallel"] = {"zero": 3, "tp": 1, "pp": 1, "cp": 1, "recompute": "none"}  # which the bare trainer has
    return job


def rows_for_long_steps(folder: Path) -> int:
    rows = 4 * MICRO_BATCH_ROWS
    with systems.bare_trainer(folder, job_with(rows), MICRO_BATCH_ROWS) as training:
        wait_for(lambda: len(training.lines()) >= 2 * _WARM_STEPS)
        seconds = min(line["seconds"] for line in training.lines())
    return 2 * MICRO_BATCH_ROWS * math.ceil(2 * LEAST_STEP_SECONDS / seconds)


def describe(name: str, contender: Contender) -> None:
    used = contender.processor_seconds.most_common()
    total, others = sum(seconds for _, seconds in used), collections.Counter[str]()
    for process, seconds in used[2:]:
        others[process.name()] += seconds
    parts = ", ".join(f"{part} {seconds / total:.2%}" for part, seconds in others.most_common(6))
    print(f"  {name:<12} a step: {statistics.mean(contender.step_seconds):.3f} s")
    print(f"  {'':<12} processor time outside the trainers: {others.total() / total:.1%} ({parts})")


def main() -> None:
    with contextlib.ExitStack() as stack:
        folders = _folders(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="everstep-benchmark-"))))
        job = job_with(rows_for_long_steps(next(folders)))
        bare = Contender(stack.enter_context(systems.bare_trainer(next(folders), job, MICRO_BATCH_ROWS)), set())
        ours = Contender(stack.enter_context(systems.everstep(next(folders), job)), set(bare.processes))
        stack.callback(ours.wake)
        for _ in range(TURNS):
            bare.take_turn()
            ours.take_turn()
        if faults := [event["message"] for event in ours.training.events() if event["kind"] == "fault"]:
            raise SystemExit(f"The run was not calm: {faults}")
        print(f"No fault, {job['train']['global_batch_size']} rows a step, {TURNS} turns each")
        describe("bare trainer", bare)
        describe("Everstep", ours)
    costs = [one / other - 1 for one, other in zip(ours.step_seconds, bare.step_seconds, strict=True)]
    error = statistics.stdev(costs) / math.sqrt(TURNS)
    print(f"  Ray, the service, snapshots, peer copies and checks cost {statistics.mean(costs):.1%} ± {error:.1%}")
    print(f"  A replay every {AUTO_REPLAY_EVERY_STEPS} steps, not timed here, adds {1 / AUTO_REPLAY_EVERY_STEPS:.1%}")


def _folders(scratch: Path) -> Iterator[Path]:
    while True:
        yield Path(tempfile.mkdtemp(dir=scratch))


if __name__ == "__main__":
    main()
