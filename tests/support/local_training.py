"""Real agents and forked trainers, with the test in the controller's place. No Ray."""

import dataclasses
import os

from everstep.service.recovery.sources import choose_source
from everstep.workers.agent.agent import Agent, AgentSettings
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.launch import Launch, NodeProtection, Protection, RankAssignment
from everstep.workers.contract.reports import (
    CheckpointFailure,
    CheckpointPart,
    LogLine,
    StepRecord,
    TrainerError,
    TrainerExit,
    TrainerFinished,
)
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.processes.environment import WARM_IMPORTS, trainer_environment
from everstep.workers.processes.warm_parent import WarmParent
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.support.specs import ROOT, wait_for

EPOCH = 1


def start_warm_parent(
    module="everstep.workers.trainer.forked", environment=None, is_strict="PYTEST_VERSION" in os.environ
):
    """In tests its trainers have the strict process group, and in benchmarks PyTorch's own."""
    environment = dict(environment or {})
    if is_strict:
        environment[WARM_IMPORTS] = f"{environment.get(WARM_IMPORTS, '')} tests.support.strict_trainers"
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(ROOT)]))
    parent = WarmParent(module, trainer_environment(environment), lambda: None)
    wait_for(lambda: parent.ready or parent.ended, "the warm parent")
    assert parent.ready, parent.import_error
    return parent


class LocalJob:
    def __init__(self, config, parent, nodes=1, budget_bytes=1 << 33, **settings):
        class SharingAgent(Agent):  # one warm parent for all tests saves each of them importing torch
            def _start_parent(self):
                return parent

        self.config = config
        self.output = Output(config.output)
        self.budget_bytes = budget_bytes
        agent_settings = AgentSettings(config, "127.0.0.1", "secret", **settings)
        self.agents = {f"node-{number}": SharingAgent(agent_settings) for number in range(nodes)}
        self.cursors = dict.fromkeys(self.agents, 0)
        self.messages = []
        self.pids = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.halt()
        for agent in self.agents.values():
            agent.stand_by(EPOCH, None)

    def launch(self, layout, source=None, prepared="", norms_every_steps=100, **protection):
        inventories, names = self.halt(), list(self.agents)
        launch = Launch(self.config, 0, layout, inventories[names[0]].rendezvous, source, Protection(**protection))
        launch = dataclasses.replace(launch, norms_every_steps=norms_every_steps)
        self.generation = Generations(self.output).claim(launch.resume_step)
        self.layout, launch = layout, dataclasses.replace(launch, generation=self.generation, prepared=prepared)
        each = layout.devices // len(names)
        for number, name in enumerate(names):
            assignments = [RankAssignment(number * each + index, f"cpu:{index}") for index in range(each)]
            peer = inventories[names[(number + 1) % len(names)]].transfer
            own = NodeProtection(self.budget_bytes, peer, frozen_bytes=self.budget_bytes)
            self.pids |= self.agents[name].launch(EPOCH, launch, assignments, own)
        return self

    def heard(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]

    def of_generation(self, kind):
        return [message for message in self.heard(kind) if message.generation == self.generation]

    def listen_until(self, condition, what, faults_expected=False, seconds=150):
        def listen():
            for name, agent in self.agents.items():
                self._absorb(name, agent.poll(EPOCH, self.cursors[name]))
            assert faults_expected or not self.of_generation(TrainerError | TrainerExit), self.messages[-12:]
            return condition()

        return wait_for(lambda: condition() or listen(), what, seconds)

    def reach(self, step):
        self.listen_until(lambda: any(record.step >= step for record in self.of_generation(StepRecord)), f"step {step}")

    def finish(self):
        self.listen_until(lambda: len(self.of_generation(TrainerFinished)) == self.layout.devices, "the last step")
        return self.steps()

    def steps(self):
        return list({record.step: dataclasses.asdict(record) for record in self.heard(StepRecord)}.values())

    def halt(self):
        inventories = {}
        for name, agent in self.agents.items():
            report, inventories[name] = agent.halt(EPOCH, self.cursors[name])
            self._absorb(name, report)
        return inventories

    def source(self):
        return choose_source(self.halt(), None, lambda _: True, has_replicas=isinstance(self.config, RunConfig))

    def save(self):
        source = self.source()
        checkpoint = CheckpointId(source.step, source.state.snapshot.generation, "saved")
        for name, shards in source.shards_by_node.items():
            self.agents[name].save(EPOCH, checkpoint, shards)
        return self.commit(checkpoint)

    def commit(self, checkpoint):
        def parts():
            assert not [failure for failure in self.heard(CheckpointFailure) if failure.checkpoint == checkpoint]
            found = [part for part in self.heard(CheckpointPart) if part.checkpoint == checkpoint]
            return found if found and sum(len(part.ranks) for part in found) == found[0].total_ranks else None

        written = self.listen_until(parts, "the checkpoint", faults_expected=True)
        CheckpointFiles(self.output, checkpoint).commit([part.index for part in written], written[0].layout)
        return checkpoint

    def _absorb(self, name, report):
        self.cursors[name] = report.cursor
        self.messages += report.messages


def train(config, parent, layout, source=None, **protection):
    with LocalJob(config, parent) as job:
        return job.launch(layout, source, **protection).finish()


def ending_at(config, step):
    """The same run, cut short. Its cosine schedule stays as it was."""
    return dataclasses.replace(config, train=dataclasses.replace(config.train, steps=step))


def done_after_taking_over(job, rank):
    """What a trainer of `telling_trainer` had left to do when its generation was launched."""

    def told():
        lines = [line.text for line in job.heard(LogLine) if line.rank == rank]
        return next((line for line in lines if line.startswith(f"generation {job.generation} has had to")), None)

    return job.listen_until(told, "its second step").partition(":")[2].split()
