"""A simulated cluster: its nodes, its store and its service, under one virtual clock."""

import collections
import dataclasses
import functools
import itertools
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from everstep.service.domain.job_state import JobState
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import cpu_node, gpu_node
from everstep.workers.agent.gpus import Gpu
from everstep.workers.records.run_record import FORMAT_VERSION, require_record
from everstep.workers.storage.output import Output
from tests.simulation.agents import Machine
from tests.simulation.clock import VirtualClock
from tests.simulation.invariants import Invariants
from tests.simulation.service import Job, Service
from tests.simulation.storage import Store
from tests.simulation.truths import Truths
from tests.support.specs import start_run, tiny_spec


@dataclass(frozen=True)
class Setup:
    nodes: int = 3
    devices_a_node: int = 1
    on_gpus: bool = False
    host_memory_bytes: int = 1 << 34
    steps: int = 12
    min_devices: int = 1
    max_devices: int | None = None
    spares: int = 0
    checkpoint_every_steps: int | None = None
    checkpoints_kept: int = 1
    milestone_every_steps: int | None = None
    replay_every_steps: int | None = None
    step_seconds: float = 0.5
    agent_start_seconds: float = 0.5
    start_seconds: float = 0.3
    context_seconds: float = 0  # more, for a trainer that was no standby
    connect_seconds: float = 0  # more, unless its standby has connected
    load_seconds: float = 0.2  # more, from a checkpoint
    halt_seconds: float = 0.02
    copy_seconds: float = 0.1
    save_seconds: float = 0.3
    runs_user_code: bool = False  # as a model with code of its own does


@functools.cache
def tiny_run():
    """A real run's record. The controller reads neither its data nor its weights."""
    with tempfile.TemporaryDirectory() as name:
        (corpus := Path(name) / "corpus.txt").write_text("Some words to train on. " * 4000)
        config = start_run(tiny_spec(Path(name), data={"train": str(corpus)}))
        return require_record(Output(config.output))


@functools.cache
def _run_of(steps, architecture):
    record = tiny_run()
    model, train = record.config.model, dataclasses.replace(record.config.train, steps=steps)
    config = dataclasses.replace(
        record.config, model=dataclasses.replace(model, architecture=architecture), train=train
    )
    return config, json.dumps({"version": FORMAT_VERSION, "spec": record.spec, "config": dataclasses.asdict(config)})


class World:
    def __init__(self, setup, seed):
        self.setup, self.chance, self.clock = setup, random.Random(seed), VirtualClock()
        self.began_at, self.history = self.clock.now, []
        self.new_number = itertools.count(1).__next__
        self.store, self.service, self.invariants = Store(self), Service(self), Invariants(self)
        self.truths = Truths(self)
        self.machines = {}
        self.agents = []  # all that run, even those that Ray counts as dead
        self.step_seconds = lambda layout: setup.step_seconds
        self.on_end = self.invariants.ended
        self.on_quarantine = lambda node_id: None
        self._moments, self._triggers = collections.Counter(), collections.defaultdict(list)
        self.clock.after(0, self._tick)

    def add_node(self, node=None):
        setup, name = self.setup, f"node-{len(self.machines)}"
        if not node and setup.on_gpus:
            gpus = [Gpu(f"GPU-{name}-{slot}", 80 << 30, True, "NVIDIA H100") for slot in range(setup.devices_a_node)]
            node = gpu_node(name, name, gpus, setup.host_memory_bytes)
        node = node or cpu_node(name, name, setup.devices_a_node, setup.host_memory_bytes)
        self.machines[node.id] = Machine(node)

    def remove_node(self, machine):
        """Ray has found that the node is dead."""
        machine.is_dead = machine.is_frozen = True
        for agent in [agent for agent in self.agents if agent.machine is machine]:
            agent.kill()

    def submit(self, name, steps, demand=None, priority=0, **resources):
        config = tiny_run().config
        demand = demand or Demand(config.model.architecture, 32, 8, config.train.precision, tp=1, pp=1, **resources)
        own_code = {"code_files": ("modeling.py",)} if self.setup.runs_user_code else {}
        config, record = _run_of(steps, dataclasses.replace(demand.architecture, **own_code))
        self.service.jobs.append(job := Job(self, name, config, record.encode(), demand, priority))
        return job

    def note(self, text, moment=None):
        self.history.append(((moment or self.clock.now) - self.began_at, text))

    def when(self, moment, count, action):
        """Runs the action as soon as controllers have reached a named moment, such as a launch, so many times."""
        self._triggers[moment, count].append(action)

    def reach(self, moment):
        self._moments[moment] += 1
        for action in self._triggers.pop((moment, self._moments[moment]), ()):
            self.clock.after(0, action)

    def run(self, seconds):
        """Runs until every job has succeeded, and returns False if that takes longer."""
        clock, check, deadline = self.clock, self.invariants.check, self.clock.now + seconds
        self._is_done = False
        try:
            while not self._is_done and clock.now < deadline:
                clock.run_next_event()
                check()
        finally:
            for process in self.service.processes:
                process.kill()
        return self._is_done

    def _tick(self):
        self.service.reconcile()
        self.invariants.check_devices()
        for agent in self.agents:
            agent.check_lease()
        self._is_done = all(job.status.state is JobState.SUCCEEDED for job in self.service.jobs)
        self.clock.at(self.clock.next_tick + 0.25, self._tick)
