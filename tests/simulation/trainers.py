"""The simulated trainers of one generation. They follow the real loop and snapshotter, and compute nothing."""

import collections
import dataclasses
import signal
from dataclasses import dataclass
from enum import Enum, auto

from everstep.workers.contract.config import learning_rate
from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.link import ProfileOrder, Signal
from everstep.workers.contract.reports import (
    ChangeHeard,
    ErrorKind,
    Group,
    Pace,
    Phase,
    Profiled,
    RankProgress,
    StepRecord,
    TrainerError,
    TrainerExit,
    TrainerFinished,
    TrainersReady,
)
from everstep.workers.contract.snapshots import CheckpointId, Retention, SnapshotId, SnapshotSource
from everstep.workers.data.batches import batch_of_step

_STRAGGLER_SLOWDOWN = 2.5


class Defect(Enum):
    """What is wrong with a device, in every generation that uses it."""

    SEGFAULTS = auto()
    MISCALCULATES = auto()  # which only a replay finds
    FAILS_ITS_TEST = auto()
    SLOW = auto()


@dataclass
class Held:
    """The shards of one snapshot that an agent has."""

    layout: object
    ranks: tuple
    is_damaged: bool = False

    def has(self, rank):
        return self.layout.first_replica(rank) in map(self.layout.first_replica, self.ranks)


class Trainers:
    def __init__(self, world, job, launch):
        self._world, self._job, self._clock, self._setup, self.launch = world, job, world.clock, world.setup, launch
        self.number, self.step = launch.generation, launch.resume_step
        self.ranks_of, self.places, self._peers = {}, {}, {}  # places: the agent and device of each rank
        self.phase, self._moved_at, self._epoch = Phase.LOADING, world.clock.now, 0
        self.is_broken = False  # for good
        self._is_stalled, self.start_seconds = False, 0
        self._not_waiting, self._stopped, self.told_to_end, self._signals = set(), set(), set(), set()
        self._steps, self._seconds, self._computed = 0, 0.0, {}
        source = launch.source
        self.state = source and SnapshotId(getattr(source, "snapshot", source).generation, launch.resume_step)
        self._complete = source.snapshot if isinstance(source, SnapshotSource) else None
        self._copied, self._verified, self.verified_step = (
            launch.last_copied,
            launch.last_verified,
            launch.verified_step,
        )
        self._unsealed = self._latest = self._copying = self._copy_outcome = None
        self._latest_is_verified = False
        self.offers, self._change, self._milestone = {}, None, None
        self._told, self._on_told = collections.defaultdict(set), None  # the agents, by a signal that all must get

    @property
    def is_running(self):
        return (
            not self.is_broken and self.phase is not Phase.FINISHED and len(self.places) == self.launch.layout.devices
        )

    def join(self, agent, assignments, protection, start_seconds):
        self.ranks_of[agent], self._peers[agent] = tuple(one.rank for one in assignments), protection
        self.places.update({one.rank: (agent, one.device) for one in assignments})
        self.start_seconds = max(self.start_seconds, self._setup.start_seconds + start_seconds)
        if self.is_running:
            from_storage = isinstance(self.launch.source, CheckpointId)
            self._clock.after(self.start_seconds + from_storage * self._setup.load_seconds, self._load)

    def leave(self, agent):
        """The agent has ended its trainers, and the others lose touch with them."""
        if not self.is_broken and self.phase is not Phase.FINISHED:
            self.fail({}, lost=self.ranks_of[agent])

    def signal(self, agent, message):
        if isinstance(message, ProfileOrder):
            for rank in self.ranks_of[agent]:
                agent.later(1, self._tell, rank, Profiled(self.number, rank, message.name))
        elif message in (Signal.STOP, Signal.CHECKPOINT):
            self._signals.add(message)
        else:
            self._told[message].add(agent)
            if retry := self._on_told:
                self._on_told = None
                self.phase = Phase.COMPUTING if self.is_broken else self.phase  # they stall in the next step
                self._clock.after(0, retry)

    def _take(self, message):
        if has_come := len(self._told[message]) == len(self.ranks_of):
            self._told[message].clear()
        return has_come

    def _wait_for_controller(self, retry):
        self.phase, self._moved_at, self._on_told = Phase.WAITING, self._clock.now, retry

    def _vote_on_change(self, step):
        if not self._change and len(self.offers) == len(self.ranks_of):
            change, self.offers = next(iter(self.offers.values())), {}
            self._change = change if step < change.first_step else None
            self._tell(0, ChangeHeard(self.number, step < change.first_step))

    def give_notice(self, agent):
        self.told_to_end.update(self.ranks_of[agent])

    def progress(self, agent):
        idle, step = self._clock.now - self._moved_at, self.step + (self.phase is Phase.COMPUTING)
        waits = Group.WORLD if self._is_stalled or self.is_broken else None
        return tuple(
            RankProgress(
                self.number,
                rank,
                step,
                self.phase,
                None if rank in self._not_waiting else waits,
                idle if waits else 0,
                rank in self._stopped,
                rank in self.told_to_end,
                Pace(self._steps, self._seconds, self._computed.get(rank, 0)),
            )
            for rank in self.ranks_of[agent]
        )

    def error(self, rank, kind, **details):
        step = self.step + 1 if self.phase is Phase.COMPUTING else 0
        return TrainerError(self.number, rank, self._clock.now, step, kind, f"a simulated {kind}", **details)

    def crash(self, rank, number, out_of_memory=False):
        self.fail({rank: TrainerExit(self.number, rank, self._clock.now, -number, out_of_memory)})

    def raise_on(self, rank, kind, **details):
        self.fail({rank: self.error(rank, kind, **details)})

    def raise_on_all(self, kind, suspects=()):
        self.fail({rank: self.error(rank, kind, suspects=suspects) for rank in self.places})

    def fail(self, last_words, lost=()):
        """The other ranks are victims. They may speak before the culprit does, and NCCL's watchdog may abort them."""
        self.hang([*last_words, *lost])
        self._job.interruptions += bool(last_words)
        chance = self._world.chance
        aborts, delay = chance.random() < 0.3, chance.choice((0, 0, 0.3))
        for rank, message in last_words.items():
            self.places[rank][0].later(delay * isinstance(message, TrainerExit), self._tell, rank, message, True)
        for agent, ranks in self.ranks_of.items():
            if victims := [rank for rank in ranks if rank not in self._not_waiting]:
                agent.later(chance.choice((0, 0.1)), self._lose_touch, victims, aborts and bool(last_words))

    def hang(self, ranks, is_stopped=False):
        self.is_broken, self._moved_at = True, self._clock.now
        self._not_waiting.update(ranks)
        self._stopped.update(ranks if is_stopped else ())

    def _lose_touch(self, ranks, aborts):
        for rank in ranks:
            self._tell(rank, self.error(rank, ErrorKind.COMMUNICATION))
            if aborts:
                self._tell(rank, TrainerExit(self.number, rank, self._clock.now, -signal.SIGABRT))

    def _tell(self, rank, message, is_last_word=False):
        agent = self.places[rank][0]
        if agent.trainers is self:
            agent.say(message)
            if is_last_word:
                self._world.invariants.said(self._job, self, agent, message)

    def _report(self, message):
        for rank in self.launch.reporting_ranks:
            self._tell(rank, message)

    def _can_go_on(self, retry):
        """A frozen node stalls all ranks until it wakes. A node that is cut off breaks their collectives."""
        if self.is_broken:
            return False
        machines = [agent.machine for agent in self.ranks_of]
        if frozen := next((machine for machine in machines if machine.is_frozen), None):
            self._is_stalled = True
            frozen.when_awake(retry)
            return False
        self._is_stalled = False
        if len(machines) > 1 and any(machine.is_cut_off or machine.has_bad_card for machine in machines):
            self._job.interruptions += 1
            self.fail({})
            return False
        return True

    def _with(self, defect):
        return [rank for rank, (agent, device) in self.places.items() if agent.machine.defects.get(device) is defect]

    def _load(self):
        if not self._can_go_on(self._load):
            return
        source = self.launch.source
        if wrong := self._with(Defect.FAILS_ITS_TEST):
            self.fail({rank: self.error(rank, ErrorKind.WRONG_ANSWER) for rank in wrong})
        elif isinstance(source, CheckpointId):
            try:
                self._job.read_checkpoint(source)
            except DamagedStateError:
                self.raise_on(0, ErrorKind.DAMAGED_STATE)
            except OSError:
                self._clock.after(1, self._load)
                return
        elif source:
            self._fetch(source)
        if not self.is_broken:
            self.phase = Phase.COMPUTING
            self._report(TrainersReady(self.number, self._clock.now))
            self._begin_step()

    def _fetch(self, source):
        for agent, ranks in self.ranks_of.items():
            for rank in ranks if source.layout == self.launch.layout else range(source.layout.devices):
                address = None if agent.holding(source.snapshot, rank) else source.holders[rank][0]
                holder = self._job.agent_at(address) if address else agent
                held = holder and agent.machine.reaches(holder.machine) and holder.holding(source.snapshot, rank)
                if not held:
                    self._job.interruptions += 1
                    self.fail({})
                    return
                if held.is_damaged:
                    reader = rank if rank in ranks else ranks[0]
                    self.raise_on(reader, ErrorKind.DAMAGED_STATE, suspects=(rank,), holder=address)
                    return

    def _begin_step(self):
        if self.is_broken:
            return
        if self._change and self._change.first_step == self.step + 1:
            if not self._take(Signal.CHANGE_STORED):
                self._wait_for_controller(self._begin_step)
                return
            self.launch, self._change = dataclasses.replace(self.launch, config=self._change.config), None
        self.phase = Phase.COMPUTING
        self._moved_at, slow = self._clock.now, self._with(Defect.SLOW)
        seconds = (
            self._world.step_seconds(self.launch.layout)
            * (_STRAGGLER_SLOWDOWN if slow else 1)
            * (1 + self._is_replayed())
        )
        self._clock.after(seconds, self._end_step, seconds, slow)

    def _is_milestone(self):
        return self.step + 1 == self.launch.run.train.steps or self.launch.protection.is_milestone(self.step + 1)

    def _is_replayed(self):
        protection, step = self.launch.protection, self.step + 1
        return protection.next_replay(step) == step or bool(protection.replay_every_steps and self._is_milestone())

    def _end_step(self, seconds, slow):
        if not self._can_go_on(lambda: self._end_step(seconds, slow)):
            return None
        self._seal()
        step, is_replayed, protection = self.step + 1, self._is_replayed(), self.launch.protection
        batch = batch_of_step(self.launch.run.data, step)
        if (crashing := self._with(Defect.SEGFAULTS)) and step > self.launch.resume_step + 2:
            return self.crash(crashing[0], signal.SIGSEGV)
        if batch in self._job.bad_batches:
            return self.raise_on_all(ErrorKind.NON_FINITE)
        if is_replayed and (erring := self._with(Defect.MISCALCULATES)):
            return self.raise_on_all(ErrorKind.MISMATCH, suspects=(erring[0],))
        if is_replayed or not protection.replay_every_steps:
            self.verified_step = step
        self._vote_on_change(step)
        needs_other_layout = self._change and self._change.ends_generation and self._change.first_step == step + 1
        is_final = bool(Signal.STOP in self._signals or step == self.launch.run.train.steps or needs_other_layout)
        self._job.parents[SnapshotId(self.number, step)] = self.state
        self.step, self.state, lr = step, SnapshotId(self.number, step), learning_rate(self.launch.run.train, step)
        self._job.trained_with[self.state] = batch, lr
        self._world.invariants.stepped(self._job, self)
        self._note_pace(seconds, slow)
        record = StepRecord(step, batch, self._clock.now, 2.0, 1.0, lr, 256, self.number, seconds, self.verified_step)
        self._report(dataclasses.replace(record, milestone=True) if protection.is_milestone(step) else record)
        return self._keep_safe(is_final, is_replayed)

    def _keep_safe(self, is_final, is_replayed):
        if self.is_broken:
            return
        if self._milestone and self._take(Signal.MILESTONE_SAVED):
            self._milestone = None
        if self.launch.protection.is_milestone(self.step) and not is_final:
            if self._milestone and not self._take(Signal.MILESTONE_FAILED):
                self._wait_for_controller(lambda: self._keep_safe(is_final, is_replayed))
                return
            is_final = bool(self._milestone) or not self.launch.protection.goes_past_milestones
            self._milestone = self._milestone if is_final else self.state
        self._take_snapshot(is_final, is_replayed)
        if is_final:
            self.phase = Phase.FINISHED
            for rank in self.places:
                self._tell(rank, TrainerFinished(self.number, rank))
        else:
            self._begin_step()

    def _note_pace(self, seconds, slow):
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        usual = seconds / (_STRAGGLER_SLOWDOWN if slow else 1)
        for rank in self.places:
            self._computed[rank] = self._computed.get(rank, 0) + 0.9 * (seconds if rank in slow else usual)

    def _take_snapshot(self, is_final, is_replayed):
        protection = self.launch.protection
        if self._latest:
            self._complete = self._latest if protection.snapshots else None
            self._verified = self._latest if self._latest_is_verified else self._verified
        if self._copying and self._copy_outcome:
            older = None if protection.waits_for_copies and self._complete == self._copying else self._copied
            self._copied = self._copying if self._copy_outcome is Signal.COPY_LANDED else older
            self._copying = None
        every = protection.checkpoint_every_steps
        is_held_back = protection.waits_for_copies and self._copying
        is_due = (Signal.CHECKPOINT in self._signals and not is_held_back) or bool(every and self.step % every == 0)
        is_due |= self._milestone == self.state
        if not is_held_back:
            self._signals.discard(Signal.CHECKPOINT)
        self._latest, self._latest_is_verified = None, is_replayed and protection.keeps_verified
        if not (is_final or is_due or self._latest_is_verified or (protection.snapshots and not is_held_back)):
            return
        for_peer = protection.peer_copies and not (self._copying or is_final)
        kept = tuple(filter(None, (self._copying, self._copied, self._complete, self._verified)))
        if protection.waits_for_copies:
            kept = kept[:1]
            self._copied, self._complete = (one if one in kept else None for one in (self._copied, self._complete))
        retention, self._latest = Retention(self.state, (*kept, self._milestone)), self.state
        for agent in self.ranks_of:
            agent.retain(retention)
        if for_peer:
            self._copying, self._copy_outcome = self.state, None
        self._unsealed = retention, is_due and not is_final, for_peer
        if is_final or not self._setup.on_gpus:  # a GPU's copy runs beside the next step
            self._seal()

    def _seal(self):
        if self._unsealed:
            (retention, for_checkpoint, for_peer), self._unsealed = self._unsealed, None
            snapshot = retention.horizon
            for agent, ranks in self.ranks_of.items():
                agent.keep(snapshot, held := Held(self.launch.layout, ranks))
                if for_checkpoint:
                    agent.write(CheckpointId(snapshot.step, snapshot.generation), ranks, [held])
            if for_peer:
                self._clock.after(self._setup.copy_seconds, self._land_copies, retention)

    def _land_copies(self, retention):
        self._copy_outcome = Signal.COPY_LANDED
        for agent, ranks in self.ranks_of.items():
            peer, ranks = self._job.agent_at(self._peers[agent].peer), {*ranks} - self._peers[agent].replicated_ranks
            if not ranks:
                continue
            if peer and not (agent.is_dead or agent.machine.is_frozen) and agent.machine.reaches(peer.machine):
                peer.retain(retention)
                peer.keep(retention.horizon, Held(self.launch.layout, (*ranks,)), is_copy=True)
            else:
                self._copy_outcome = Signal.COPY_FAILED
