"""How the real controller's work for each step grows with the agents. No Ray runs, and nothing trains.

A stand-in answers the Ray calls that `Fleet` makes, as agents of 8 ranks would: each reports once a second, and two
tell each step. The service asks for a briefing once a second. The clock is the controller's own processor time plus its
waits, which are skipped. The time counted includes unpickling the reports, and nothing else that Ray would do.

Usage: python -m benchmarks.controller
"""

import collections
import contextlib
import dataclasses
import json
import pickle
import random
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks import plain_runs
from benchmarks.simulation import LLAMA_405B
from everstep.service.controller import fleet
from everstep.service.controller.controller import Controller
from everstep.service.controller.messages import ControllerSettings, Directives
from everstep.service.domain.job_state import DesiredState
from everstep.service.planner.demand import Demand
from everstep.service.runs.resolving import record_run, resolve
from everstep.service.simulation.job import like_nodes
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.config import Precision
from everstep.workers.contract.reports import (
    PROTOCOL,
    AgentReport,
    Inventory,
    Pace,
    Phase,
    RankProgress,
    StepRecord,
    TrainersReady,
)
from everstep.workers.contract.snapshots import Address
from everstep.workers.contract.usage import TimeParts, Usage

SIZES, STEP_SECONDS, FIRST_STEP, STEPS = (200, 2000), 8.0, 2, 3
ADDRESS = Address("", 0)


class Clock:
    def __init__(self):
        self.waited = self.not_counted = 0.0

    def work(self):
        return time.process_time() - self.not_counted

    def now(self):
        return self.work() + self.waited

    def sleep(self, seconds):
        self.waited += seconds

    @contextlib.contextmanager
    def stopped(self):
        began = time.process_time()
        yield
        self.not_counted += time.process_time() - began


@dataclasses.dataclass(eq=False)
class Answer:
    ready_at: float
    make: object


class Agent:
    def __init__(self, cluster):
        self._cluster, self._launch, self._ranks, self._messages = cluster, None, [], []
        self._offset = cluster.chance.random()
        self.poll = SimpleNamespace(remote=self._poll)
        self.halt = self._method(lambda cursor: (self._report(cursor), Inventory((), (), ADDRESS, ADDRESS)))
        self.launch = self._method(self._begin)
        self.signal = self._method(lambda signal: None)

    def _method(self, make):
        def remote(epoch, *arguments):
            return Answer(self._cluster.polled_at + self._offset / 10, lambda: make(*arguments))

        return SimpleNamespace(remote=remote)

    def _poll(self, epoch, cursor):
        """Agents are out of step with each other."""
        now = self._cluster.polled_at
        return Answer(now + 1 - (now - self._offset) % 1, lambda: self._report(cursor))

    def _begin(self, launch, assignments, peer, budget):
        self._launch, self._ranks = launch, [assignment.rank for assignment in assignments]
        self._cluster.launched_at = self._cluster.launched_at or self._cluster.polled_at
        return {rank: rank for rank in self._ranks}

    def _report(self, cursor):
        if not self._launch:
            return AgentReport(0, (), (), True, None, ADDRESS, PROTOCOL)
        number, made = self._launch.generation, self._cluster.step
        while self._ranks[0] in self._launch.reporting_ranks and (step := len(self._messages)) <= made:
            record = StepRecord(step, step, time.time(), 2.0, 1.0, 1e-4, 1 << 24, number, STEP_SECONDS)
            self._messages.append(record if step else TrainersReady(number, time.time()))
        progress = []
        for rank in self._ranks:
            busy = made * (7 + rank % 10 / 100)
            usage = Usage(made, TimeParts(busy, made * STEP_SECONDS - busy), 60 << 30, 1e15, random.random(), 60)
            pace = Pace(made, made * STEP_SECONDS, busy)
            progress.append(RankProgress(number, rank, made + 1, Phase.COMPUTING, None, 0.1, False, False, pace, usage))
        return AgentReport(
            len(self._messages), (*self._messages[cursor:],), (*progress,), True, None, ADDRESS, PROTOCOL
        )


class Cluster:
    """Stands in for the module `ray`, and for the agents' class."""

    def __init__(self, clock, brief):
        self._clock, self._brief, self._briefed_at = clock, brief, 0.0
        self.chance, self.polled_at, self.launched_at, self.step = random.Random(0), clock.now(), 0.0, 0
        self.work_at_step, self.waits_at_step, self._waits = {}, {}, 0

    def get_runtime_context(self):
        return SimpleNamespace(gcs_address="")

    def options(self, **options):
        return SimpleNamespace(remote=lambda settings: Agent(self))

    def wait(self, answers, timeout, num_returns=1):
        clock = self._clock
        clock.sleep(max(0, min(timeout, min(answer.ready_at for answer in answers) - clock.now())))
        now = self.polled_at = clock.now()
        self.step = int((now - self.launched_at) / STEP_SECONDS) if self.launched_at else 0
        self.work_at_step.setdefault(self.step, (clock.work(), now))
        self._waits += timeout > 0
        self.waits_at_step.setdefault(self.step, self._waits)
        if now - self._briefed_at >= 1:
            self._briefed_at = now
            self._brief(DesiredState.RUN if self.step < FIRST_STEP + STEPS else DesiredState.CANCEL)
        return [answer for answer in answers if answer.ready_at <= now][:num_returns], None

    def get(self, answer):
        with self._clock.stopped():
            sent = pickle.dumps(answer.make())
        return pickle.loads(sent)


def run_config(folder):
    """Of a small run, as the controller reads neither its data nor its weights."""
    small = LLAMA_405B | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(small))
    (folder / "corpus.txt").write_text("Some words to train on. " * 1000)
    document = {
        "name": "controller",
        "model": {"from": str(folder), "init": "random", "tokenizer": "bytes"},
        "data": {"train": "corpus.txt", "seq_len": 32},
        "train": {"steps": 100_000},
        "output": "out",
    }
    spec = parse_spec(document, folder)
    (folder / "out").mkdir()
    record_run(spec, resolved := resolve(spec, ()))
    return resolved.config


def measure(agents):
    """Processor seconds for each step."""
    nodes, clock = tuple(like_nodes(f"{agents}x8:h100-80gb", 256e9)), Clock()
    demand = Demand(plain_runs.shape_of(LLAMA_405B), 8192, 2000, Precision.BF16, tp=8, pp=20)
    directives = Directives(DesiredState.RUN, demand, nodes)
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(ControllerSettings("job", 1, run_config(Path(folder)), ""), directives)
        statuses = collections.deque(maxlen=2)
        cluster = Cluster(
            clock, lambda wish: statuses.append(controller.brief(Directives(wish, demand, nodes), 0).status)
        )
        with (
            mock.patch.multiple(time, monotonic=clock.now, sleep=clock.sleep),
            mock.patch.multiple(fleet, ray=cluster, _AgentActor=cluster, NodeAffinitySchedulingStrategy=mock.Mock),
        ):
            controller.run()
    status = statuses[0]
    assert (status.generation, len(status.workers)) == (1, 8 * agents), controller.brief(directives, 0).status.reason
    assert status.step >= FIRST_STEP + STEPS - 1
    (work_before, began), (work, ended) = (cluster.work_at_step[step] for step in (FIRST_STEP, FIRST_STEP + STEPS))
    share = (work - work_before) / (ended - began)
    turns = (cluster.waits_at_step[FIRST_STEP + STEPS] - cluster.waits_at_step[FIRST_STEP]) / STEPS
    print(
        f"{agents:,} agents: {share * STEP_SECONDS:.3f} s and {turns:.0f} turns for each step of {STEP_SECONDS:g} s, "
        f"{share:.1%} of a core"
    )
    return share * STEP_SECONDS


def main():
    few, many = (measure(agents) for agents in SIZES)
    print(f"With {SIZES[1] // SIZES[0]} times the agents: {many / few:.1f} times the work")


if __name__ == "__main__":
    main()
