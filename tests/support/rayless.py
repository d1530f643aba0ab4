"""The real job driver, scheduler and controller in one process. Threads stand in for Ray, and the test for trainers."""

import concurrent.futures
import contextlib
import copy
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np

from everstep.service.cluster import actors
from everstep.service.controller import actor, ray_agents
from everstep.service.controller.controller import Controller
from everstep.service.controller.runtime import Runtime
from everstep.service.domain.events import EntryKind
from everstep.service.domain.users import ADMIN
from everstep.service.leader.follow_ups import FollowUps
from everstep.service.leader.job_driver import JobDriver
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import cpu_node
from everstep.service.scheduler.allocation import allocate, devices_of
from everstep.service.spec.loading import parse_spec
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.agent.agent import Agent
from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import LoopStarted, StepRecord, TrainerFinished, TrainersReady
from everstep.workers.contract.snapshots import ShardId, SnapshotId
from everstep.workers.state.pieces import Piece
from everstep.workers.state.sharding import Holding
from everstep.workers.state.snapshot import SlotMap
from everstep.workers.storage.output import Output
from tests.support.specs import wait_for


class ScriptedAgent(Agent):
    """A real agent, but that it forks nothing."""

    def __init__(self, settings, launches):
        self.launches = launches
        super().__init__(settings)
        self.say = self._outbox.put

    def launch(self, epoch, launch, assignments, protection):
        self._pool.budget_bytes = protection.budget_bytes
        self.launches.append(launch)
        self.say(TrainersReady(launch.generation, time.time()))
        return {assignment.rank: 0 for assignment in assignments}

    def signal(self, epoch, signal):
        if signal is Signal.STOP:
            self.finish(has_succeeded=False)

    def finish(self, has_succeeded=True):
        for rank in range(self.launches[-1].layout.devices):
            self.say(TrainerFinished(self.launches[-1].generation, rank, has_succeeded))

    def step(self, step):
        """As a Loop does, with a snapshot."""
        launch, slot_map = self.launches[-1], SlotMap([Holding(Piece.whole("zeros", (4,)), True)], is_described=True)
        self.say(LoopStarted(launch.generation))
        for rank in range(launch.layout.devices):
            shard = ShardId(SnapshotId(launch.generation, step), launch.layout, rank)
            slot = self._pool.acquire(shard, slot_map.size_bytes)
            np.frombuffer(slot.shared.memory, np.uint8)[:] = 0
            slot.shared.memory[: len(slot_map.description)] = slot_map.description
            self._pool.seal(slot)
            self._pool.release(slot)
        self.say(StepRecord(step, step, time.time(), 1.0, None, None, 0, launch.generation, 0.1, step))

    def _start_parent(self):
        return SimpleNamespace(ready=True, ended=False, close=lambda: None)


class SharingAgent(Agent):
    """A real agent, whose trainers are forks of the tests' warm parent. A command has a parent of its own."""

    def __init__(self, settings, launches, parent):
        self.launches, self._shared_parent = launches, copy.copy(parent)
        self._shared_parent.close = lambda: None
        super().__init__(settings)

    def launch(self, epoch, launch, *arguments):
        self.launches.append(launch)
        return super().launch(epoch, launch, *arguments)

    def _start_parent(self):
        return super()._start_parent() if isinstance(self._settings.config, CodeConfig) else self._shared_parent


class _Handle:
    def __init__(self, instance):
        self.instance = instance

    def __getattr__(self, method):
        def remote(*arguments):
            answer = concurrent.futures.Future()
            answer.future = lambda: answer
            call = getattr(self.instance, method)
            threading.Thread(target=lambda: answer.set_result(call(*arguments)), daemon=True).start()
            return answer

        return SimpleNamespace(remote=remote)


class Rayless:
    """A service with one node. It drives its jobs only while a test waits. With `parent`, its trainers are real."""

    def __init__(self, folder, monkeypatch, devices=4, parent=None):
        self.folder, self.output, self._parent = folder, Output(folder / "out"), parent
        self.nodes = [cpu_node("node", "127.0.0.1", devices, 1 << 34)]
        self.jobs = Jobs(Store(open_database(f"sqlite:///{folder}/jobs.db")), self.nodes)
        self._follow_ups = FollowUps(self.jobs)
        self.launches, self.held, self._drivers, self._actors = {}, {}, {}, {}
        for module in (ray_agents, actor):
            monkeypatch.setattr(module, "ray", self)
            monkeypatch.setattr(module, "NodeAffinitySchedulingStrategy", lambda *_, **__: None)
        monkeypatch.setattr(actors, "ray", self)
        monkeypatch.setattr(actor, "_lasting_node", lambda: "")
        monkeypatch.setattr(ray_agents, "_AgentActor", self._actor_class(self._new_agent))
        monkeypatch.setattr(actor, "ControllerActor", self._actor_class(self._new_controller))
        self.util = SimpleNamespace(
            list_named_actors=lambda **_: [{"name": name, "namespace": actors.NAMESPACE} for name in [*self._actors]]
        )

    def submit(self, **fields):
        (self.folder / "train.py").touch()
        document = {"name": "own", "output": "out", "command": ["python", "train.py"]} | fields
        return self.jobs.submit(parse_spec(document, self.folder), caller=ADMIN).id

    def start(self, **fields):
        job_id = self.submit(**fields)
        self.wait_for_start(job_id, 1)
        return job_id

    def agent(self, job_id):
        return self._actors[actors.agent_name(job_id, self.nodes[0].id)].instance

    def kill_controller(self, job_id):
        self.kill(self._actors[actors.controller_name(job_id, self.status_of(job_id, "epoch"))])

    def status_of(self, job_id, field="status"):
        return getattr(self.jobs.get(job_id), field)

    def records(self, job_id, kind=EntryKind.EVENT):
        return self.jobs.store.records_page(self.jobs.get(job_id), kind, None, 1_000_000).items

    def wait_until(self, condition, what):
        return wait_for(lambda: self.reconcile() or condition(), what, seconds=60)

    def wait_for_start(self, job_id, count):
        def has_started():
            status = self.status_of(job_id)
            assert status.state.is_active, status.reason
            launches = self.launches.get(job_id, [])
            return len(launches) >= count and (status.state, status.generation) == ("running", launches[-1].generation)

        self.wait_until(has_started, f"start number {count}")
        return self.launches[job_id][count - 1]

    def train(self, job_id, step):
        self.agent(job_id).step(step)
        self.wait_until(lambda: self.status_of(job_id).step == step, f"step {step}")

    def wait_for_end(self, job_id):
        self.wait_until(lambda: not self.status_of(job_id).state.is_active, "the job to stop")
        return self.status_of(job_id)

    def restart(self):
        """The next leader has only the database, and the actors that live on."""
        self._end_leader()
        self._drivers, self._follow_ups = {}, FollowUps(self.jobs)

    def _end_leader(self):
        self._follow_ups.close()
        for driver in self._drivers.values():
            driver.close()

    def close(self):
        self._end_leader()
        for handle in [*self._actors.values()]:
            self.kill(handle)

    def reconcile(self):
        active = self.jobs.store.active_jobs()
        self._follow_ups.advance()
        for job in active:
            if job.id not in self._drivers or self._drivers[job.id].has_ended:
                self._drivers[job.id] = JobDriver(self.jobs, job, detached=True)
        self.held = {job.id: self.holdings_of(job.id) for job in active}
        claims = {job.id: claim for job in active if (claim := self._drivers[job.id].claim(job))}
        grants = allocate([*claims.values()], self.nodes, self.held, now=time.time())
        for job in (job for job in active if job.id in claims):
            nodes = {node.id: node for node in self.nodes}
            self._drivers[job.id].drive(job, claims[job.id], grants[job.id], self, nodes, frozenset())

    # As Reservations.

    def holdings_of(self, job_id):
        return self.held.get(job_id, frozenset())

    def hold(self, job_id, devices, nodes):
        self.held[job_id] = devices & devices_of(nodes.values())
        return {node_id for node_id, _ in self.held[job_id]}

    # As the module `ray`.

    def get_runtime_context(self):
        return SimpleNamespace(gcs_address="")

    def wait(self, answers, timeout, num_returns=1):
        done, _ = concurrent.futures.wait(answers, timeout, concurrent.futures.FIRST_COMPLETED)
        return list(done)[:num_returns], None

    def put(self, value):
        return value

    def get(self, answer):
        if isinstance(result := answer.result(), Exception):
            raise result
        return result

    def get_actor(self, name, namespace):
        if name not in self._actors:
            raise ValueError(name)
        return self._actors[name]

    def kill(self, handle):
        self._actors = {name: other for name, other in self._actors.items() if other is not handle}
        handle.instance.close()

    def _actor_class(self, make):
        def options(name, **_):
            def remote(*arguments):
                self._actors[name] = self._actors.get(name) or _Handle(make(name, *arguments))
                return self._actors[name]

            return SimpleNamespace(remote=remote)

        return SimpleNamespace(options=options)

    def _new_agent(self, name, settings):
        launches = self.launches.setdefault(actors.job_of(name), [])
        return SharingAgent(settings, launches, self._parent) if self._parent else ScriptedAgent(settings, launches)

    def _new_controller(self, name, settings, directives):
        runtime = Runtime(Output(settings.config.output))
        controller = Controller(settings, directives, ray_agents.RayAgents(settings), runtime)

        def run():
            with contextlib.suppress(SystemExit):
                controller.run()

        def die():
            controller.exchange = lambda *_: actor.RayError("its process died")
            controller._fleet.listen = lambda _: sys.exit()
            thread.join()
            controller._journal.close()
            if trackers := controller._recorder._trackers:  # whose threads a real kill ends too
                trackers.close()
            controller._output_lock.release()

        thread, controller.close = threading.Thread(target=run, daemon=True), die
        thread.start()
        return controller
