"""A Llama of a billion parameters on one GPU. Usage: make bench-gpu

It needs only torch and transformers: a real agent and real trainers, with this program in the controller's place.
With --tiny-on-cpu it runs anywhere, to show that it works.
"""

import importlib.util
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.plain_runs import llama, new_run
from everstep.service.recovery.sources import choose_source
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.launch import Launch, Protection, Seat
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import StepRecord, TrainerError, TrainerExit

IS_TINY = "--tiny-on-cpu" in sys.argv
SHAPE = llama(256, 64, 128, 2, 2, 2) if IS_TINY else llama(32_000, 2048, 8192, 16, 32, 8)
SEQ_LEN, ROWS, MICRO_BATCH_ROWS = (32, 4, 2) if IS_TINY else (2048, 32, 8)
WARM_STEPS, TIMED_STEPS = 6, 12
_SNAPSHOT_BYTES = 60 << 30
_EPOCH = 1


class Job:
    def __init__(self, config: RunConfig, protection: Protection, compiles: bool) -> None:
        if "pynvml" not in sys.modules and not importlib.util.find_spec("pynvml"):
            sys.modules["pynvml"] = mock.MagicMock(**{"nvmlDeviceGetMemoryInfo.return_value.used": 0})
        from everstep.workers.agent.agent import Agent, AgentSettings

        self._config, self._protection, self._compiles = config, protection, compiles
        self._agent = Agent(AgentSettings(config, "127.0.0.1", os.urandom(16).hex(), compiles=compiles))
        self._cursor = self._generation = 0
        self.peak_flops = 0.0
        while not (report := self._agent.poll(_EPOCH, 0)).ready:
            assert not report.problem, report.problem

    def launch(self) -> int:
        """From the newest snapshot. Gives the trainer's pid."""
        report, held = self._agent.halt(_EPOCH, self._cursor)
        self._cursor, self._generation = report.cursor, self._generation + 1
        layout = Layout(zero=1, micro_batch_size=MICRO_BATCH_ROWS, compile=self._compiles)
        source = choose_source({"node": held}, None, lambda _: True).state
        launch = Launch(self._config, self._generation, layout, held.rendezvous, source, self._protection)
        return self._agent.launch(_EPOCH, launch, [Seat(0, first_device())], None, _SNAPSHOT_BYTES)[0]

    def wait_for(self, kind: type, count: int) -> list:
        found = []
        while len(found) < count:
            report = self._agent.poll(_EPOCH, self._cursor)
            self._cursor, self.peak_flops = report.cursor, report.progress[0].usage.peak_flops
            found += [message for message in report.messages if isinstance(message, kind)]
            failures = [message for message in report.messages if isinstance(message, TrainerError | TrainerExit)]
            assert kind is TrainerExit or not failures, failures
        return found

    def close(self) -> None:
        self._agent.close()


def first_device() -> str:
    return "cpu:0" if IS_TINY else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def measure(
    folder: Path, name: str, protection: Protection, deterministic: bool = False, compiles: bool = False
) -> float:
    job = Job(new_run(folder, SHAPE, ROWS, SEQ_LEN, Precision.BF16, deterministic), protection, compiles)
    pid = job.launch()
    steps = job.wait_for(StepRecord, WARM_STEPS + TIMED_STEPS)
    seconds = statistics.mean(step.seconds for step in steps[WARM_STEPS:])
    flops = ROWS * SEQ_LEN * SHAPE.flops_per_token(SEQ_LEN) / seconds
    mfu = f"{flops / job.peak_flops:.1%}" if job.peak_flops else "unknown"
    print(f"{name}: {ROWS * SEQ_LEN / seconds:,.0f} tokens/s, {flops / 1e12:.1f} TFLOP/s, MFU {mfu}")
    if protection.snapshots:
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        job.wait_for(TrainerExit, 1)
        job.launch()
        first = job.wait_for(StepRecord, 1)[0]
        print(f"  killed: training again after {first.time - first.seconds - killed_at:.2f} s, from step {first.step}")
    job.close()
    return seconds


def main() -> None:
    print(f"{SHAPE.parameter_count():,} parameters, {ROWS} rows of {SEQ_LEN} tokens, bf16")
    with tempfile.TemporaryDirectory() as name:
        bare = measure(Path(name), "bare", Protection())
        protected = measure(Path(name), "protected", Protection(snapshots=True, verification=True))
        deterministic = measure(Path(name), "deterministic", Protection(), deterministic=True)
        measure(Path(name), "compiled", Protection(), compiles=True)
    print(f"Snapshots cost {protected / bare - 1:.1%}, and train.deterministic {deterministic / bare - 1:.1%}.")


if __name__ == "__main__":
    main()
