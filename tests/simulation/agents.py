"""Simulated nodes and agents, and the network over which a controller reaches them."""

from everstep.service.controller.runtime import AgentError
from everstep.workers.contract.probes import AllReduceSpeed, Failure
from everstep.workers.contract.reports import (
    PROTOCOL,
    AgentReport,
    CheckpointFailure,
    CheckpointPart,
    ErrorKind,
    Inventory,
    StepRecord,
)
from everstep.workers.contract.snapshots import Address, Retention, ShardId, SnapshotId, SnapshotSource
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.storage.generations import SupersededError
from tests.simulation.clock import Pausable, current_thread
from tests.simulation.standbys import Standbys
from tests.simulation.trainers import Trainers

LEASE_SECONDS = 60
_WAKING_SECONDS = 1.5  # for which an agent runs on after its node wakes, until a waiting kill reaches it
_LINK_BYTES_PER_SECOND = 1e9


class Machine(Pausable):
    def __init__(self, node):
        super().__init__()
        self.node, self.id = node, node.id
        self.is_cut_off = False  # from other nodes, but not from the controller
        self.has_bad_card = False  # its collectives with other nodes fail, and TCP works
        self.is_dead = False
        self.defects = {}  # by device
        self.lossy_until = self.repeating_until = self.late_until = self.late_seconds = 0

    def reaches(self, other):
        return self is other or not (self.is_cut_off or other.is_cut_off or other.is_frozen or other.is_dead)


class Call:
    def __init__(self, network, agent, method, arguments):
        self.network, self.agent, self.method, self.arguments = network, agent, method, arguments
        self.is_done, self.is_answered, self.outcome = False, False, None


class Network:
    """The controller's `Agents`. Calls and answers may be lost, late or repeated."""

    def __init__(self, world, job):
        self._world, self._job, self._clock = world, job, world.clock
        self._waiting = None
        self.is_disowned = False  # Ray counts its controller as dead, and so starts and kills nothing for it

    def start(self, node, config):
        if self.is_disowned:
            return None
        if node.id not in self._job.agents:
            self._job.agents[node.id] = Agent(self._world, self._job, self._world.machines[node.id])
        return self._job.agents.get(node.id)

    def find(self):
        return dict(self._job.agents)

    def kill(self, agent):
        if agent and not self.is_disowned:
            agent.dismiss()

    def call(self, agent, method, *arguments):
        call = Call(self, agent, method, arguments)
        if agent is None or agent.is_dismissed or agent.machine.is_dead:
            self.deliver(call, AgentError("its agent is gone"))
            return call
        if method != "poll":
            self._world.reach(method)
        agent.open_calls.append(call)
        agent.send(agent.machine.when_awake, agent.receive, call)
        # A second launch would fork the trainers twice. Ray never repeats a call, so agents do not guard against it.
        if self._clock.now < agent.machine.repeating_until and method in ("signal", "save", "halt"):
            agent.send(agent.machine.when_awake, agent.receive, Call(self, agent, method, arguments))
        return call

    def wait(self, calls, timeout_seconds):
        done = [call for call in calls if call.is_done]
        if done or not timeout_seconds:
            return done
        self._waiting = current_thread()
        self._waiting.block(self._clock.next_tick)
        self._waiting = None
        return [call for call in calls if call.is_done]

    def result(self, call):
        if isinstance(call.outcome, Exception):
            raise call.outcome
        if call.method in ("poll", "halt"):
            report = call.outcome[0] if call.method == "halt" else call.outcome
            self._world.invariants.heard(report.messages)
        return call.outcome

    def answer(self, call, outcome):
        call.is_answered = True
        call.agent.send(self.deliver, call, outcome)

    def deliver(self, call, outcome):
        if not call.is_done:
            call.is_done, call.outcome = True, outcome
            if self._waiting:
                self._waiting.wake()
                self._waiting = None


class Agent:
    """Answers the calls of `workers.agent.agent.Agent`, and holds the names of snapshots in place of their bytes."""

    def __init__(self, world, job, machine):
        self._world, self._job, self._clock, self.machine = world, job, world.clock, machine
        self.address = Address(machine.id, world.new_number())
        self.is_dismissed = self.is_dead = self._is_ready = False
        self.open_calls, self._polls, self._messages = [], [], []
        self.own, self.copies, self._retention = {}, {}, Retention(SnapshotId(0, 0))
        self.trainers, self.standbys = None, Standbys(world, job, self)
        self._epoch, self._heard_at, self._written_at = 0, world.clock.now, 0
        world.agents.append(self)
        machine.when_awake(self.later, world.setup.agent_start_seconds, self._warm_up)

    def later(self, seconds, action, *arguments):
        self._clock.after(seconds, self.machine.when_awake, action, *arguments)

    def say(self, message):
        self._messages.append(message)
        if self._polls and not isinstance(message, StepRecord):
            self.later(0, self._answer_polls)

    def send(self, action, *arguments):
        """Carries a message over the network, to this agent or from it."""
        now, chance, machine = self._clock.now, self._world.chance, self.machine
        if now < machine.lossy_until and chance.random() < 0.3:
            return
        if now < machine.late_until:
            self._clock.after(chance.random() * machine.late_seconds, action, *arguments)
        else:
            action(*arguments)

    def dismiss(self):
        """Ray counts the agent as dead at once. It and its trainers run on until the kill reaches their node."""
        if not self.is_dismissed:
            self.send(self._receive_kill)
            self._leave_ray()

    def kill(self):
        if not self.is_dead:
            self.is_dead = True
            self._world.agents.remove(self)
            self._end_trainers()
            self._leave_ray()

    def _receive_kill(self):
        if self.machine.is_frozen:
            self.machine.when_awake(self.later, _WAKING_SECONDS, self.kill)
        else:
            self.kill()

    def _leave_ray(self):
        if not self.is_dismissed:
            self.is_dismissed = True
            del self._job.agents[self.machine.id]
            for call in self.open_calls:
                call.network.deliver(call, AgentError("its agent is gone"))

    def receive(self, call):
        if self.is_dead:
            return
        self.open_calls = [other for other in self.open_calls if not other.is_done]
        epoch, *arguments = call.arguments
        if epoch < self._epoch:
            call.network.answer(call, SupersededError())
            return
        self._epoch, self._heard_at = epoch, self._clock.now
        if call.method == "poll":
            self._polls.append(call)
            is_urgent = any(not isinstance(message, StepRecord) for message in self._messages[arguments[0] :])
            self.later(0 if is_urgent else self._clock.next_tick - self._clock.now, self._answer_poll, call)
        elif call.method == "halt" and self.trainers:
            self.later(self._world.setup.halt_seconds, call.network.answer, call, self.halt(*arguments))
        else:
            call.network.answer(call, getattr(self, call.method)(*arguments))

    def check_lease(self):
        if self.trainers and not self.machine.is_frozen and self._clock.now - self._heard_at > LEASE_SECONDS:
            trainers = self.trainers
            self._end_trainers()
            self.standbys.follow(None)
            self.say(trainers.error(trainers.ranks_of[self][0], ErrorKind.COMMUNICATION))

    def launch(self, launch, assignments, protection):
        resumed = launch.source.snapshot if isinstance(launch.source, SnapshotSource) else None
        keep = tuple(filter(None, (resumed, launch.last_copied, launch.last_verified, launch.fallback)))
        self.retain(Retention(SnapshotId(launch.generation, 0), keep))
        self._world.invariants.launching(self._job, self, launch)
        if launch.generation not in self._job.generations:
            self._job.generations[launch.generation] = Trainers(self._world, self._job, launch)
        self.trainers = self._job.generations[launch.generation]
        self.trainers.join(self, assignments, protection, self.standbys.take(launch, assignments))
        self._world.invariants.check_devices()
        return {assignment.rank: assignment.rank for assignment in assignments}

    def stand_by(self, order):
        self.standbys.follow(order)

    def open_standby_rendezvous(self):
        return self.address

    def signal(self, signal):
        if self.trainers:
            self.trainers.signal(self, signal)

    def offer(self, change):
        if self.trainers and self.trainers.number == change.generation:
            self.later(self._world.chance.choice((0, 0.5)), self.trainers.offers.__setitem__, self, change)

    def stacks(self):
        return {}

    def halt(self, cursor):
        self._end_trainers()
        own, copies = (
            tuple(ShardId(snapshot, held.layout, rank) for snapshot, held in slots.items() for rank in held.ranks)
            for slots in (self.own, self.copies)
        )
        return self._report(cursor), Inventory(own, copies, self.address, self.address, None, self.standbys.prepared)

    def save(self, checkpoint, shards):
        self._world.invariants.saving(checkpoint, shards)
        held = [self.holding(shard.snapshot, shard.rank) for shard in shards]
        if all(held):
            self.write(checkpoint, tuple(shard.rank for shard in shards), held)
        else:
            self.say(CheckpointFailure(checkpoint, "the snapshot is no longer in memory", shards[0].snapshot))

    def measure_links(self, peers):
        return {peer: _LINK_BYTES_PER_SECOND * self.machine.reaches(self._world.machines[peer]) for peer in peers}

    def open_rendezvous(self):
        return self.address

    def all_reduce(self, all_reduce, assignments):
        """A node whose card is bad fails each pair that it is in, which its own ranks are enough to show."""
        assert not self.trainers, "a link test needs the devices to itself"
        is_sound = not self.machine.has_bad_card
        result = AllReduceSpeed(_LINK_BYTES_PER_SECOND, 0, 1) if is_sound else Failure("did not finish", is_victim=True)
        return {assignment.device: result for assignment in assignments}

    def end_probes(self):
        pass

    def holding(self, snapshot, rank):
        found = (slots.get(snapshot) for slots in (self.own, self.copies))
        return next((held for held in found if held and held.has(rank)), None)

    def retain(self, retention):
        if retention.horizon > self._retention.horizon:
            self._retention = retention
            for slots in (self.own, self.copies):
                for snapshot in [snapshot for snapshot in slots if not retention.needs(snapshot)]:
                    del slots[snapshot]

    def keep(self, snapshot, held, is_copy=False):
        if self._retention.needs(snapshot):
            (self.copies if is_copy else self.own)[snapshot] = held

    def write(self, checkpoint, ranks, held):
        """Checkpoints are written one after another."""
        seconds = self._world.setup.save_seconds * (8 if self._clock.now < self._world.store.slow_until else 1)
        self._written_at = max(self._written_at, self._clock.now) + seconds
        self.later(self._written_at - self._clock.now, self._write, checkpoint, ranks, held, seconds)

    def _write(self, checkpoint, ranks, held, seconds):
        if self.is_dead:
            return
        if any(one.is_damaged for one in held):
            snapshot = SnapshotId(checkpoint.generation, checkpoint.step)
            self.say(CheckpointFailure(checkpoint, "the snapshot fails its checksum", snapshot, self.machine.id))
            return
        files = CheckpointFiles(self._job.output, checkpoint)
        try:
            index = files.write_index(min(ranks), [files.write_shard(min(ranks), [], None)])
        except OSError as error:
            self.say(CheckpointFailure(checkpoint, str(error)))
        else:
            self._world.invariants.part_written(self._job, self, checkpoint, index.name, ranks, held[0].layout.devices)
            self.say(CheckpointPart(checkpoint, index, ranks, held[0].layout.devices, seconds))

    def _warm_up(self):
        self._is_ready = True
        self._answer_polls()

    def _end_trainers(self):
        trainers, self.trainers = self.trainers, None
        if trainers:
            trainers.leave(self)

    def _answer_polls(self):
        for call in self._polls[:]:
            self._answer_poll(call)

    def _answer_poll(self, call):
        if not (call.is_answered or self.is_dead):
            self._polls.remove(call)
            call.network.answer(call, self._report(call.arguments[1]))

    def _report(self, cursor):
        if self._clock.now < self.machine.repeating_until:
            cursor = self._world.chance.randint(0, cursor)
        progress = self.trainers.progress(self) if self.trainers else ()
        messages = tuple(self._messages[cursor:])
        cursor, standbys = len(self._messages), self.standbys.status()
        return AgentReport(cursor, messages, progress, self._is_ready, None, self.address, PROTOCOL, standbys)
