"""How the real controller's work for each step, and for a recovery, grows with the agents. No Ray runs.

A stand-in answers the controller's calls as agents of 8 ranks would: each reports once a second, and two report each
step. The service asks for the status once a second. The clock is the controller's own processor time plus its waits,
which are skipped. The time counted includes unpickling the reports, and nothing else that Ray would do.

Usage: python -m benchmarks.controller
"""

import contextlib
import dataclasses
import gc
import json
import pickle
import random
import tempfile
import time
from pathlib import Path

from benchmarks import plain_runs
from benchmarks.simulation import LLAMA_405B
from everstep.service.controller.actor import OBJECTS_BETWEEN_COLLECTIONS
from everstep.service.controller.controller import Controller
from everstep.service.controller.messages import ControllerSettings, Directives
from everstep.service.controller.runtime import Runtime
from everstep.service.domain.job_state import DesiredState, JobState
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
    TrainerExit,
    TrainersReady,
)
from everstep.workers.contract.snapshots import Address, ShardId, SnapshotId
from everstep.workers.contract.usage import TimeParts, Usage
from everstep.workers.storage.output import Output

SIZES, STEP_SECONDS, FIRST_STEP, STEPS = (200, 2000), 8.0, 2, 3
LLAMA_3_FAULTS = 419
ADDRESS = Address("", 0)


class Clock:
    def __init__(self):
        self.waited = self.not_counted = 0.0

    def work(self):
        return time.process_time() - self.not_counted

    def monotonic(self):
        return self.work() + self.waited

    time = monotonic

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
        self._cluster, self._launch, self._ranks, self.messages = cluster, None, [], []
        self.offset, self._told_step = cluster.chance.random(), 0

    def poll(self, cursor):
        if not self._launch:
            return AgentReport(len(self.messages), (), (), True, None, ADDRESS, PROTOCOL)
        number, made = self._launch.generation, self._cluster.step
        while self._ranks[0] in self._launch.reporting_ranks and self._told_step < made:
            step = self._told_step = self._told_step + 1
            self.messages.append(StepRecord(step, step, time.time(), 2.0, 1.0, 1e-4, 1 << 24, number, STEP_SECONDS))
        progress = []
        for rank in self._ranks:
            busy = made * (7 + rank % 10 / 100)
            usage = Usage(made, TimeParts(busy, made * STEP_SECONDS - busy), 60 << 30, 1e15, random.random(), 60)
            pace = Pace(made, made * STEP_SECONDS, busy)
            progress.append(RankProgress(number, rank, made + 1, Phase.COMPUTING, None, 0.1, False, False, pace, usage))
        return AgentReport(len(self.messages), (*self.messages[cursor:],), (*progress,), True, None, ADDRESS, PROTOCOL)

    def halt(self, cursor):
        report, launch, self._launch = self.poll(cursor), self._launch, None
        shards = [ShardId(SnapshotId(launch.generation, FIRST_STEP), launch.layout, rank) for rank in self._ranks]
        self._ranks = []
        return dataclasses.replace(report, progress=()), Inventory((*shards,), (), ADDRESS, ADDRESS)

    def launch(self, launch, assignments, protection):
        self._launch, self._ranks = launch, [assignment.rank for assignment in assignments]
        self._cluster.launched_at = self._cluster.launched_at or self._cluster.polled_at
        if self._ranks[0] in launch.reporting_ranks:
            self.messages.append(TrainersReady(launch.generation, time.time()))
        return {rank: rank for rank in self._ranks}

    def signal(self, signal):
        pass

    def stand_by(self, order):
        pass


class Cluster:
    """The controller's `Agents`. After some steps a rank crashes, and the job is cancelled once it has recovered."""

    def __init__(self, clock, demand, nodes):
        self._clock, self._demand, self._nodes, self._asked_at = clock, demand, nodes, 0.0
        self.chance, self.polled_at, self.launched_at, self.step = random.Random(0), clock.monotonic(), 0.0, 0
        self.work_at_step, self.waits_at_step, self._waits = {}, {}, 0
        self.controller = self.work_at_crash = self.recovery_seconds = None

    def start(self, node, config):
        self._last_agent = Agent(self)
        return self._last_agent

    def call(self, agent, method, epoch, *arguments):
        """Agents are out of step with each other."""
        now = self.polled_at
        seconds = 1 - (now - agent.offset) % 1 if method == "poll" else agent.offset / 10
        return Answer(now + seconds, lambda: getattr(agent, method)(*arguments))

    def wait(self, answers, timeout_seconds):
        clock = self._clock
        clock.sleep(max(0, min(timeout_seconds, min(answer.ready_at for answer in answers) - clock.monotonic())))
        now = self.polled_at = clock.monotonic()
        self.step = int((now - self.launched_at) / STEP_SECONDS) if self.launched_at else 0
        self.work_at_step.setdefault(self.step, (clock.work(), now))
        self._waits += timeout_seconds > 0
        self.waits_at_step.setdefault(self.step, self._waits)
        if now - self._asked_at >= 1:
            self._asked_at = now
            self._act_as_service()
        return [answer for answer in answers if answer.ready_at <= now]

    def result(self, answer):
        with self._clock.stopped():
            sent = pickle.dumps(answer.make())
        return pickle.loads(sent)

    def _act_as_service(self):
        desired = DesiredState.CANCEL if self.recovery_seconds else DesiredState.RUN
        status = self.controller.exchange(Directives(desired, self._demand, self._nodes), 0).status
        if self.step >= FIRST_STEP + STEPS and not self.work_at_crash:
            assert (status.generation, len(status.workers)) == (1, 8 * len(self._nodes)), status.reason
            self.work_at_crash = self._clock.work()
            self._last_agent.messages.append(TrainerExit(1, 0, time.time(), -9))
        elif (status.generation, status.state) == (2, JobState.RUNNING) and not self.recovery_seconds:
            self.recovery_seconds = self._clock.work() - self.work_at_crash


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
    cluster, directives = Cluster(clock, demand, nodes), Directives(DesiredState.RUN, demand, nodes)
    with tempfile.TemporaryDirectory() as folder:
        config = run_config(Path(folder))
        runtime = Runtime(Output(config.output), clock)
        cluster.controller = Controller(ControllerSettings("job", 1, config, ""), directives, cluster, runtime)
        cluster.controller.run()
    assert cluster.recovery_seconds, cluster.controller.exchange(directives, 0).crash
    (work_before, began), (work, ended) = (cluster.work_at_step[step] for step in (FIRST_STEP, FIRST_STEP + STEPS))
    share = (work - work_before) / (ended - began)
    turns = (cluster.waits_at_step[FIRST_STEP + STEPS] - cluster.waits_at_step[FIRST_STEP]) / STEPS
    print(
        f"{agents:,} agents: {share * STEP_SECONDS:.3f} s and {turns:.0f} turns for each step of {STEP_SECONDS:g} s, "
        f"{share:.1%} of a core. A recovery takes {cluster.recovery_seconds:.2f} s of processor time, "
        f"and {LLAMA_3_FAULTS} of them {LLAMA_3_FAULTS * cluster.recovery_seconds:,.0f} s"
    )
    return share * STEP_SECONDS


def main():
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    few, many = (measure(agents) for agents in SIZES)
    print(f"With {SIZES[1] // SIZES[0]} times the agents: {many / few:.1f} times the work")


if __name__ == "__main__":
    main()
