"""What must hold whatever happens. It is judged from what the simulated cluster sees, and not by the controller."""

import collections
import json
import math
import signal

from everstep.service.domain.events import QUARANTINED, Cause
from everstep.service.domain.job_state import JobState
from everstep.workers.contract.config import learning_rate
from everstep.workers.contract.reports import ErrorKind, TrainerError
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId
from everstep.workers.data.batches import batch_of_step
from everstep.workers.records.run_record import require_record
from everstep.workers.state.checkpoint_files import MANIFEST, checkpoint_of
from everstep.workers.storage.json_lines import read_lines
from tests.simulation.clock import current_thread
from tests.simulation.storage import MemoryPath

CHECKPOINT_LOST = "a committed checkpoint is lost before its successor exists"
INCOMPLETE = "an incomplete checkpoint is committed"
SET_ASIDE_RESUMED = "state that was set aside is resumed"
TWO_WRITERS = "two generations write"
HELD_TWICE = "a device is held twice"
HEALTHY_QUARANTINED = "a healthy device is quarantined"
KEEPS_FAILING = "a device that keeps failing is not excluded"
VICTIM_BLAMED = "a victim is blamed"
UNFINISHED = "the job does not finish"
MISCOUNTED = "a step is not counted once"
STEP_LOST = "a step is lost with no fault"
OTHER_RUN = "a step is not that of the stored run"
MILESTONE_MISSING = "a milestone is not committed"
CRASHED = "the controller raises an exception"

MOST_FAULTS_OF_A_DEVICE = 7


class ViolationError(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


class _Run:
    """What has been seen of one job's output."""

    def __init__(self):
        self.claims = {}  # the step that each generation resumes from
        self.last_epoch = 0  # of the controllers that have claimed one
        self.committed, self.damaged, self.saved_steps = set(), set(), set()
        self.parts = collections.defaultdict(dict)  # the ranks and the total, by checkpoint and index
        self.writers = {}  # the agent, by checkpoint and index
        self.trained_on = set()  # (node, device), since the job last started
        self.wrong_results = []  # each error, with the last verified step and the agent that was told
        self.heard_by = collections.defaultdict(set)  # controllers, by the generation and rank of an error

    def is_set_aside(self, state):
        return any(number > state.generation and state.step > step for number, step in self.claims.items())


class Invariants:
    def __init__(self, world):
        self._world, self._violation = world, None
        self._runs = collections.defaultdict(_Run)
        self._late_writes = collections.Counter()
        self._listed_under = {}  # by thread, the last epoch that had claimed a generation when it last listed files
        self.culprits = set()  # (cause, node, device), where None stands for no node or device in particular
        self.unhealthy = set()  # (node, device), with "" for the whole node
        self.failing = set()  # (node, device) of those that fail until they are repaired
        self._faults_of = collections.defaultdict(set)  # their steps, by failing device
        self._blamed, self._quarantined_at = set(), {}
        self.has_had_faults = False

    def check(self):
        """Runs after each event. A controller's thread would swallow an exception, so the hooks only note theirs."""
        if self._violation:
            raise self._violation

    def require(self, holds, invariant, detail):
        if not holds:
            self._violation = self._violation or ViolationError(invariant, detail)

    def allow_blame(self, node_id, device, *causes):
        self.culprits.update((cause, node_id, place) for cause in causes for place in (device, None))

    def repaired(self, devices):
        self.failing -= devices
        for device in devices:
            self._faults_of.pop(device, None)
            self._quarantined_at.pop(device, None)

    # Storage

    def written(self, key, content):
        job_id, _, name = key.removeprefix("memory://").partition("/")
        run, thread = self._runs[job_id], current_thread()
        if name.startswith("generations/"):
            claim = json.loads(content)
            self._world.note(f"{job_id} claims generation {claim['generation']} from step {claim['resume_step']}")
            self.require(claim["generation"] not in run.claims, TWO_WRITERS, f"{key} is claimed twice")
            run.claims[claim["generation"]] = claim["resume_step"]
            run.last_epoch = max(run.last_epoch, thread.process.epoch if thread else 0)
        elif thread and not name.startswith("pins/") and thread.process.epoch < run.last_epoch:
            # A request that was on its way cannot be taken back. Readers ignore what it wrote.
            self._late_writes[thread] += 1
            self.require(self._late_writes[thread] == 1, TWO_WRITERS, f"a replaced controller goes on to write {key}")
        if key.endswith(MANIFEST):
            self._committed(run, key, [index["name"] for index in json.loads(content)["indexes"]])

    def listing(self, key):
        self._listed_under[current_thread()] = self._runs[key.split("/")[2]].last_epoch

    def removing(self, key):
        run, checkpoint = self._runs[key.split("/")[2]], checkpoint_of(MemoryPath(None, key))
        if "/checkpoints/" in key and (thread := current_thread()):
            # A removal of several files is one request, which is on its way once they have been listed.
            was_current = thread.process.epoch >= self._listed_under[thread]
            self.require(was_current, TWO_WRITERS, f"a replaced controller goes on to remove {key}")
        was_committed = checkpoint in run.committed
        run.committed.discard(checkpoint)
        if was_committed and checkpoint not in run.damaged and not run.is_set_aside(checkpoint):
            self._world.note(f"{key} is removed")
            self.require(self._has_successor(run, checkpoint), CHECKPOINT_LOST, key)

    def damaged(self, job, checkpoint):
        """The schedule has damaged it, so it is no loss if it goes."""
        self._runs[job.id].damaged.add(checkpoint)

    def forget_checkpoints(self, job):
        self._runs[job.id].committed.clear()

    def newest_checkpoint(self, job):
        return max(self._runs[job.id].committed, default=None)

    def saving(self, checkpoint, shards):
        named = SnapshotId(checkpoint.generation, checkpoint.step)
        self.require(all(shard.snapshot == named for shard in shards), INCOMPLETE, f"{checkpoint} holds another step")

    def part_written(self, job, agent, checkpoint, index_name, ranks, total_ranks):
        """Nothing stops the writes of an agent that wakes, so no two agents may ever be given the same file."""
        run = self._runs[job.id]
        is_own = run.writers.setdefault((checkpoint, index_name), agent) is agent
        self.require(is_own, TWO_WRITERS, f"{agent.machine.id} overwrites another agent's {index_name}")
        if agent.is_dismissed:
            self._world.note(f"a dismissed agent on {agent.machine.id} writes its part of {checkpoint}")
        run.parts[checkpoint][index_name] = ranks, total_ranks

    def _committed(self, run, key, index_names):
        checkpoint, folder = checkpoint_of(MemoryPath(None, key)), key.rpartition("/")[0]
        parts = [run.parts[checkpoint][name] for name in index_names]
        has_each_rank = sorted(rank for ranks, _ in parts for rank in ranks) == list(range(parts[0][1]))
        has_files = all(f"{folder}/{name}" in self._world.store.objects for name in index_names)
        # A replaced controller's request may land after its successor has pruned the files, for a later checkpoint.
        is_outdated = current_thread().process.network.is_disowned and self._has_successor(run, checkpoint)
        self.require(has_each_rank and (has_files or is_outdated or run.is_set_aside(checkpoint)), INCOMPLETE, key)
        if has_files:
            run.committed.add(checkpoint)
            run.saved_steps.add(checkpoint.step)

    def _has_successor(self, run, checkpoint):
        return any(one.step >= checkpoint.step and not run.is_set_aside(one) for one in run.committed)

    # Trainers

    def launching(self, job, agent, launch):
        run, source = self._runs[job.id], launch.source
        self.require(agent.trainers is None, HELD_TWICE, f"{agent.machine.id} still has trainers")
        self.require(run.claims.get(launch.generation) == launch.resume_step, TWO_WRITERS, "a launch has no claim")
        if launch.generation in job.generations:
            return
        state = source if isinstance(source, CheckpointId | None) else source.snapshot
        if state and launch.generation == max(run.claims):
            self.require(not run.is_set_aside(state), SET_ASIDE_RESUMED, state)
        for error, verified_step, witness in run.wrong_results:
            # The news is lost only with the agent, and with every controller that has heard it.
            listeners = run.heard_by[error.generation, error.rank]
            is_known = not witness.is_dismissed or any(not one.network.is_disowned for one in listeners)
            is_doubted = state and state.generation <= error.generation and state.step > verified_step
            self.require(not (is_known and is_doubted), SET_ASIDE_RESUMED, f"{state} came before a {error.kind}")
        made = max((trainers.step for trainers in job.generations.values()), default=0)
        self.require(self.has_had_faults or launch.resume_step == made, STEP_LOST, f"{made} to {launch.resume_step}")

    def said(self, job, trainers, agent, message):
        run, kind = self._runs[job.id], isinstance(message, TrainerError) and message.kind
        has_trained = (agent.machine.id, trainers.places[message.rank][1]) in run.trained_on
        if kind is ErrorKind.MISMATCH or (kind is ErrorKind.WRONG_ANSWER and has_trained):
            run.wrong_results.append((message, trainers.verified_step, agent))

    def heard(self, messages):
        for message in messages:
            if isinstance(message, TrainerError):
                process = current_thread().process
                self._runs[process.job.id].heard_by[message.generation, message.rank].add(process)

    def stepped(self, job, trainers):
        run, state = self._runs[job.id], trainers.state
        if not all(agent.is_dismissed for agent in trainers.ranks_of):
            run.trained_on.update((agent.machine.id, device) for agent, device in trainers.places.values())
        if later := [number for number in job.generations if number > state.generation]:
            # Trainers that wake may run on, but only if they have been killed and a claim has set their steps aside.
            is_fenced = all(agent.is_dismissed for agent in trainers.ranks_of) and run.is_set_aside(state)
            self.require(is_fenced, TWO_WRITERS, f"generation {state.generation} trains beside {later}")
            self._world.note(f"generation {state.generation} runs step {state.step} beside {later}")

    def check_devices(self):
        """Runs after each event that reserves a device or starts a trainer."""
        holders = {}
        for job in self._world.service.jobs:
            for device in job.held:
                self.require(holders.setdefault(device, job) is job, HELD_TWICE, f"two jobs have reserved {device}")
            for agent in job.agents.values():
                for rank in agent.trainers.ranks_of[agent] if agent.trainers else ():
                    device = agent.machine.id, agent.trainers.places[rank][1]
                    self.require(device in job.held, HELD_TWICE, f"{job.id} trains on {device}, which it does not hold")

    # What controllers tell the service

    def reported(self, job, report):
        self.require(not report.crash, CRASHED, report.crash and report.entries[-1].record["text"])

    def event(self, job, event):
        self._world.note(f"{job.id}: {event['kind']}: {event['message']}", event["time"])
        if event["kind"] == "fault" and event["node_id"]:
            blamed = Cause(event["cause"]), event["node_id"], event["device"]
            is_node_fault = blamed[0] in (Cause.NODE_LOST, Cause.PREEMPTED)  # which names a rank that is alone there
            self.require(((*blamed[:2], None) if is_node_fault else blamed) in self.culprits, VICTIM_BLAMED, blamed)
            self._check_exclusion(job, event)
        elif event["kind"] == QUARANTINED:
            self.require((event["node_id"], event["device"]) in self.unhealthy, HEALTHY_QUARANTINED, event["message"])
            if event["after"] == Cause.DEVICE and "wrong_answer" in event["message"]:  # its steps have been set aside
                self._runs[job.id].trained_on.discard((event["node_id"], event["device"]))
            self._quarantined_at[event["node_id"], event["device"]] = self._world.clock.now

    def _check_exclusion(self, job, fault):
        device = fault["node_id"], fault["device"]
        self._blamed.update([device] if "strike" in fault else [])
        if device not in self.failing or fault["cause"] not in (Cause.CRASH, Cause.HANG):
            return
        # A controller that takes over just as the quarantine is stored may still have the device for one start.
        is_late = fault["time"] > self._quarantined_at.get(device, math.inf) and job.process.epoch == 1
        self.require(not is_late, KEEPS_FAILING, f"{device} trains in quarantine")
        # Faults on a third device may be a bug that wanders, which a small job cannot tell from bad devices.
        is_from_outside = fault["evidence"].get("exit_status") == -signal.SIGKILL or "by a signal" in fault["message"]
        if len(self._blamed) <= 2 and not is_from_outside:
            self._faults_of[device].add(fault["step"])  # as a bug in that step would come again at it, on any device
        self.require(len(self._faults_of[device]) <= MOST_FAULTS_OF_A_DEVICE, KEEPS_FAILING, fault["message"])

    def ended(self, job):
        self._runs[job.id].trained_on.clear()
        if job.status.state is not JobState.SUCCEEDED:
            return
        state = SnapshotId(job.exported.generation, job.exported.step)
        self.require(not self._runs[job.id].is_set_aside(state), SET_ASIDE_RESUMED, f"{state} is exported")
        self._world.store.down_until = 0  # so that the log can be read
        logged = collections.Counter(SnapshotId(one["generation"], one["step"]) for one in read_lines(job.output.steps))
        # Until its successor claims a generation, a controller that could not be killed may log the same lines.
        survivors = sum(process.job is job and not process.is_dead for process in self._world.service.processes)
        stored, every = require_record(job.output).config, self._world.setup.milestone_every_steps
        for step in range(job.config.train.steps, 0, -1):
            self.require(state and state.step == step, MISCOUNTED, f"the model has {state} in place of step {step}")
            self.require(1 <= logged[state] <= 1 + survivors, MISCOUNTED, f"the log has {state} {logged[state]} times")
            planned = batch_of_step(stored.data, step), learning_rate(stored.train, step)
            self.require(job.trained_with.get(state) == planned, OTHER_RUN, f"{state} should have {planned}")
            is_missing = every and step % every == 0 and step not in self._runs[job.id].saved_steps
            self.require(not is_missing, MILESTONE_MISSING, f"step {step}")
            state = job.parents.get(state)
