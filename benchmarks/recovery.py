"""What a fault costs in Everstep, Ray Train and torchrun. Usage: [FAULTS=N] python -m benchmarks.recovery [PART ...]

A fault's cost is read from each system's log of steps: the time from the last step before it until that step is
passed again, less one step. The repeated steps, timed on the layout that ran them, are one part; the pause is the rest.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import systems
from benchmarks.catching_up import seconds_behind
from benchmarks.systems import Training, wait_for

FAULTS = int(os.environ.get("FAULTS", 5))  # for each figure
SETTLED_STEPS = 4
LARGE_INTERVAL = 10  # the steps between the checkpoints of a peer that trains SmolLM2
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
MEDIUM = {"hidden_size": 384, "intermediate_size": 1088, "num_hidden_layers": 8}


@dataclass(frozen=True)
class Cost:
    pause_seconds: float
    repeated_steps: int
    repeated_seconds: float
    step_seconds: float

    @property
    def seconds(self) -> float:
        return self.pause_seconds + self.repeated_seconds


def job_of(sizes: dict | None = SMALL, rows: int = 8, seq_len: int = 256) -> dict:
    """With no sizes, SmolLM2-135M."""
    tiny = {"from": str(systems.ROOT / "examples/tiny-llama"), "init": "random", "tokenizer": "bytes"}
    return {
        "name": "benchmark",
        "model": {**tiny, "overrides": sizes} if sizes else "HuggingFaceTB/SmolLM2-135M",
        "data": {"train": "sample:python-stdlib", "seq_len": seq_len},
        "train": {"steps": 100_000, "global_batch_size": rows},
    }


def step_seconds(lines: list[dict]) -> list[float]:
    return [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(lines)]


def measure_fault(training: Training, inject: Callable[[int], None], number: int, every_steps: int = 1) -> Cost:
    """The faults are spread evenly over the time within a step, and over the steps between two checkpoints."""
    share = (number + 0.5) / FAULTS

    def is_due() -> list[dict] | None:
        lines = training.lines()
        recent = lines[-SETTLED_STEPS:]
        is_settled = len(recent) == SETTLED_STEPS and len({line["generation"] for line in recent}) == 1
        is_new = len(lines) >= seen + SETTLED_STEPS and lines[-1]["step"] > every_steps
        return recent if is_settled and is_new and lines[-1]["step"] % every_steps == int(share * every_steps) else None

    wait_for(lambda: training.lines() and len(training.pids()) == 2)
    seen = len(training.lines())
    recent = wait_for(is_due)
    usual_seconds, victim = statistics.median(step_seconds(recent)), training.pids()[number % 2]
    time.sleep(max(0, recent[-1]["time"] + share * usual_seconds - time.time()))
    inject(victim)

    def has_caught_up() -> tuple[dict, list[dict]] | None:
        lines = training.lines()
        position = max(index for index, line in enumerate(lines) if line["generation"] == recent[-1]["generation"])
        last, after = lines[position], lines[position + 1 :]
        return (last, after) if len(after) >= SETTLED_STEPS and after[-1]["step"] > last["step"] else None

    last, after = wait_for(has_caught_up)
    new_seconds = statistics.median(step_seconds(after))
    passed = next(line for line in after if line["step"] > last["step"])
    repeated = sum(line["step"] <= last["step"] for line in after)
    # The fault may have held up the last step too, so the clock starts at one that surely came before it.
    due = recent[-1]["time"] + (last["step"] - recent[-1]["step"]) * usual_seconds
    lost_seconds = passed["time"] - min(due, last["time"]) - new_seconds
    return Cost(lost_seconds - repeated * new_seconds, repeated, repeated * new_seconds, usual_seconds)


def measure_change(training: Training, change: Callable[[], object], has_standbys: bool) -> tuple[float, float]:
    """Returns the pause, and all time that is lost until the next standbys, which share the cores here, are ready."""

    def settle() -> list[dict]:
        wait_for(lambda: training.lines() and training.standbys() >= len(training.pids()) * has_standbys)
        seen = len(training.lines())
        wait_for(lambda: len(training.lines()) > seen + SETTLED_STEPS * 2)
        return training.lines()

    def usual(lines: list[dict]) -> float:
        return statistics.median(step_seconds(lines[-SETTLED_STEPS * 2 :]))

    before = settle()
    time.sleep(usual(before) / 2)
    change()
    wait_for(lambda: training.lines()[-1]["generation"] > before[-1]["generation"])
    lines = settle()
    first = next(index for index, line in enumerate(lines) if line["generation"] > before[-1]["generation"])
    last, start, end = lines[first - 1], before[-1], lines[-1]
    pause = lines[first]["time"] - last["time"] - (lines[first]["step"] - last["step"]) * usual(lines)
    useful = (last["step"] - start["step"]) * usual(before) + (end["step"] - last["step"]) * usual(lines)
    return pause, end["time"] - start["time"] - useful


def report(name: str, costs: list[Cost]) -> float:
    seconds, pause, repeated, step = (
        statistics.median(getattr(cost, part) for cost in costs)
        for part in ("seconds", "pause_seconds", "repeated_seconds", "step_seconds")
    )
    steps = [cost.repeated_steps for cost in costs]
    each = ", ".join(f"{cost.seconds:.2f}" for cost in costs)
    print(
        f"  {name:<12} {seconds:6.2f} s (pause {pause:.2f} s, repeated steps {repeated:.2f} s); "
        f"each: {each}; steps repeated: {steps}; a step: {step:.2f} s",
        flush=True,
    )
    return seconds


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


class Benchmark:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._every_steps: int | None = None

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def peers_interval(self) -> int:
        """The checkpoint interval that costs the peers 5% of their time."""
        if self._every_steps is None:
            every, rounds = 6, 6
            with systems.torchrun(self.folder(), job_of(), every) as training:
                wait_for(lambda: len(training.lines()) > every * (rounds + 2))
                seconds = step_seconds(training.lines()[2 * every - 1 : every * (rounds + 2)])
            # A save slows the steps just after it, and is over before the last two of the interval.
            usual = statistics.median(seconds[every - 1 :: every] + seconds[every - 2 :: every])
            save = statistics.median(
                sum(seconds[at : at + every]) - every * usual for at in range(0, len(seconds), every)
            )
            self._every_steps = max(1, round(save / (0.05 * usual)))
            print(f"A peer's save costs {save:.2f} s at steps of {usual:.2f} s: one every {self._every_steps} steps")
        return self._every_steps

    def killed_trainer(self) -> None:
        every = self.peers_interval()
        print("Killed trainer")
        with systems.everstep(self.folder(), job_of()) as training:
            ours = report("Everstep", [measure_fault(training, kill, number) for number in range(FAULTS)])
        for name, peer in (("torchrun", systems.torchrun), ("Ray Train", systems.ray_train)):
            with peer(self.folder(), job_of(), every) as training:
                theirs = report(name, [measure_fault(training, kill, number, every) for number in range(FAULTS)])
            print(f"  Everstep's cost is 1/{theirs / ours:.1f} of {name}'s")

    def compiled(self) -> None:
        self._with_and_without_compiling("The small Llama", job_of(), self.peers_interval())

    def compiled_smollm2(self) -> None:
        full = job_of(None, rows=2, seq_len=64)
        self._with_and_without_compiling("SmolLM2-135M", full, LARGE_INTERVAL)
        lora = full | {"model": {"from": full["model"], "lora": {"rank": 16}}}
        self._with_and_without_compiling("SmolLM2-135M with LoRA", lora, LARGE_INTERVAL)

    def _with_and_without_compiling(self, title: str, job: dict, every: int) -> None:
        """Each fault comes once the standbys are ready, as one that is hours after the last does."""
        print(f"{title}: a killed trainer and a resize, without compiling and with it")
        for compiles in (False, True):
            job = job | {"parallel": {"compile": compiles}}
            with systems.everstep(self.folder(), job) as training:
                changes = {
                    "a kill": [lambda: kill(training.pids()[0]), lambda: kill(training.pids()[1])] * 2,
                    "a resize": [functools.partial(training.act, "resize", {"devices": size}) for size in (1, 2, 1, 2)],
                }
                found = {
                    name: [measure_change(training, one, compiles) for one in changes[name][:FAULTS]]
                    for name in changes
                }
            costs = {name: [*map(statistics.median, zip(*found[name], strict=True))] for name in found}
            for name, (pause, lost) in costs.items():
                print(f"  compile {compiles}: {name} pauses {pause:.2f} s, and loses {lost:.2f} s in all", flush=True)
        for name, peer in (("torchrun", systems.torchrun), ("Ray Train", systems.ray_train)):
            with peer(self.folder(), job, every) as training:
                theirs = report(name, [measure_fault(training, kill, number, every) for number in range(FAULTS)])
            pause, lost = costs["a kill"]
            print(
                f"  Of {name}'s cost, Everstep's pause is 1/{theirs / pause:.1f}, and all it loses {lost / theirs:.2f}"
            )

    def lost_node(self) -> None:
        def lose_nodes(training: Training, every_steps: int) -> list[Cost]:
            costs = []
            for number in range(FAULTS):
                costs.append(measure_fault(training, training.kill_node_of, number, every_steps))
                training.add_node()
            return costs

        every = self.peers_interval()
        print("Lost node, and the job shrinks")
        with systems.everstep(self.folder(), job_of(), elastic=True) as training:
            ours = report("Everstep", lose_nodes(training, 1))
        with systems.ray_train(self.folder(), job_of(), every, elastic=True) as training:
            theirs = report("Ray Train", lose_nodes(training, every))
        print(f"  Everstep's cost is 1/{theirs / ours:.1f} of Ray Train's")

    def torchft(self) -> None:
        if not importlib.util.find_spec("torchft"):
            print("torchft is not installed")
            return
        print("Killed trainer under torchft, whose other replica goes on alone")
        with systems.torchft(self.folder(), job_of()) as training:
            turns = [(measure_fault(training, kill, number), seconds_behind(training)) for number in range(FAULTS)]
        report("torchft", [cost for cost, _ in turns])
        print(f"  with the time at half speed: {statistics.median(seconds for _, seconds in turns):.2f} s")

    def hung_rank(self) -> None:
        for kind, name in (("freeze", "Rank stopped by SIGSTOP"), ("hang", "Rank that spins in Python")):
            print(name)
            with systems.everstep(self.folder(), job_of()) as training:
                inject = functools.partial(training.drill, kind)
                report("Everstep", [measure_fault(training, inject, number) for number in range(FAULTS)])
                print("  named:", [(event["cause"], event["rank"]) for event in training.events() if "cause" in event])

    def state_sizes(self) -> None:
        print("Killed trainer, by the size of the state")
        for sizes in (MEDIUM, None):
            with systems.everstep(self.folder(), job_of(sizes, rows=2, seq_len=64)) as training:
                costs = [measure_fault(training, kill, number) for number in range(3)]
                events = {event["kind"]: event for event in training.events()}
                seconds = [event["seconds"] for event in training.events() if event["kind"] == "recovered"]
            print(f"  {events['started']['message']}\n  until training again: {statistics.median(seconds):.2f} s")
            report("Everstep", costs)


def main() -> None:
    parts = ["killed_trainer", "compiled", "compiled_smollm2", "lost_node", "torchft", "hung_rank", "state_sizes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="*", choices=[*parts, []])
    with tempfile.TemporaryDirectory(prefix="everstep-benchmark-") as scratch:
        benchmark = Benchmark(Path(scratch))
        for part in parser.parse_args().part or parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
