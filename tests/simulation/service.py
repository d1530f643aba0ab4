"""Stands in for the service: it runs the real scheduler, and keeps a real controller on each job as JobDriver does."""

import contextlib
import dataclasses
import math
from types import SimpleNamespace

from everstep.service.controller.controller import Controller
from everstep.service.controller.journal import journal_path, read_journal
from everstep.service.controller.messages import Amendment, ControllerSettings, Directives, Policy, base_of
from everstep.service.controller.runtime import Runtime
from everstep.service.domain.events import QUARANTINED, EntryKind, EventTotals
from everstep.service.domain.job_state import (
    BY_THE_SERVICE,
    Because,
    DesiredState,
    JobState,
    JobStatus,
    OperationKind,
    Stop,
)
from everstep.service.health.quarantine import Strike
from everstep.service.scheduler.allocation import Claim, Standing, allocate, devices_of
from everstep.service.scheduler.restrictions import Bar, Restriction
from everstep.service.store.node_history import KeptStrike, strikes_for_job
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.records.run_record import LastOperation, RunRecord, require_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.simulation.agents import Network
from tests.simulation.clock import Lock, Process, Worker
from tests.simulation.storage import MemoryPath

SILENCE_SECONDS = 15
_EXPORT_SECONDS = 0.5


class ControllerProcess(Process):
    def __init__(self, world, job, settings, directives):
        super().__init__(world.clock)
        self.job, self.epoch, self.network, self.controller = job, settings.epoch, Network(world, job), None
        self.answered_at, self.has_failed_to_start = world.clock.now, False
        runtime = Runtime(
            job.output,
            world.clock,
            new_worker=lambda name: Worker(self),
            repeat=self.repeat,
            new_lock=Lock,
            new_name=lambda: f"n{world.new_number()}",
            lock_output=lambda output: SimpleNamespace(release=lambda: None),
            export_model=job.export,
        )

        def run():
            try:
                self.controller = Controller(settings, directives, self.network, runtime)
            except OSError:
                self.has_failed_to_start = True
            else:
                self.controller.run()

        self.spawn(run)


class Job:
    """What the database holds of a job, and what exists of it in the cluster."""

    def __init__(self, world, name, config, record, demand, priority):
        self._world, self.id, self.config, self.demand, self.priority = world, name, config, demand, priority
        self.output = Output(MemoryPath(world.store, f"memory://{name}"))
        world.store.objects[str(self.output.record)] = record
        self.desired, self.status, self.operations, self.rollback = DesiredState.RUN, JobStatus(), (), False
        self.queued_at, self.started_at, self.standing = world.clock.now, None, Standing()
        self.amendment = self.process = self.report = self.directives = self.yields = self.how_lost = None
        self.epoch = self.cursor = self.interruptions = 0
        self.held, self.events, self.totals = frozenset(), [], EventTotals()
        self.agents, self.generations, self.bad_batches = {}, {}, set()
        self.parents = {}  # of each state that a step has made, the state before it
        self.trained_with = {}  # the batch and the learning rate, by state
        self.exported = None

    @property
    def trainers(self):
        """The newest generation's, if they are running."""
        newest = self.generations and self.generations[max(self.generations)]
        return newest if newest and newest.is_running else None

    def agent_at(self, address):
        agent = self.agents.get(address.host)
        return agent if agent and agent.address == address else None

    def read_checkpoint(self, checkpoint):
        for shard in CheckpointFiles(self.output, checkpoint).open():
            shard.check_header()
            if str(shard.path) in self._world.store.rotten:
                raise DamagedStateError(str(shard.path), "fails its checksum")

    def export(self, config, checkpoint, destination):
        self._world.clock.sleep(_EXPORT_SECONDS)
        self.read_checkpoint(checkpoint)
        (destination / "config.json").overwrite(b"{}")
        self.exported = checkpoint


class Service:
    def __init__(self, world):
        self._world, self._clock = world, world.clock
        self.jobs, self.restrictions, self.processes = [], [], []
        self.strikes = []
        self.down_until = 0
        self.can_kill_controllers = True
        self._last_allocation = None, None

    def reconcile(self):
        if self._clock.now < self.down_until:
            return
        active = [job for job in self.jobs if job.status.state.is_active and self._is_schedulable(job)]
        nodes = [machine.node for machine in self._world.machines.values() if not machine.is_dead]
        claims = [self._claim(job) for job in active]
        question = claims, nodes, [*self.restrictions], {job.id: job.held for job in self.jobs if job.held}
        if question != self._last_allocation[0]:  # most passes change nothing
            grants = allocate(claims, nodes, question[3], now=self._clock.now, restrictions=self.restrictions)
            self._world.truths.decided(claims, nodes, grants)
            self._last_allocation = question, grants
        for job in active:
            self._drive(job, self._last_allocation[1][job.id])

    def resume(self, job):
        job.desired = DesiredState.RUN
        if not job.status.state.is_active and job.status.state is not JobState.SUCCEEDED:
            job.status, job.queued_at = dataclasses.replace(job.status, state=JobState.QUEUED), self._clock.now

    def lift_restrictions(self):
        """As retests and uncordons do, once what was quarantined has been repaired."""
        repaired = {(one.node_id, one.device) for one in self.restrictions if one.bar is Bar.QUARANTINED}
        self.strikes = [one for one in self.strikes if one.strike.location not in repaired]
        self.restrictions = [one for one in self.restrictions if one.bar is Bar.PREEMPTED]
        self._world.invariants.repaired(repaired)

    def _is_schedulable(self, job):
        if not job.process and job.desired is not DesiredState.RUN:
            state = JobState.CANCELLED if job.desired is DesiredState.CANCEL else JobState.SUSPENDED
            self._end(job, dataclasses.replace(job.status, state=state))
            return False
        if not job.process and job.rollback:
            try:
                self._roll_back(job)
            except OSError:
                return False
        return True

    def _roll_back(self, job):
        steps = [0, *(checkpoint.step for checkpoint in list_checkpoints(job.output))]
        step = self._world.chance.choice(steps)
        self._world.note(f"{job.id} is rolled back to step {step}")
        Generations(job.output).claim(step, rollback=f"rollback {self._world.new_number()}")
        job.rollback, job.status = False, dataclasses.replace(job.status, step=step)

    def _claim(self, job):
        report = job.report
        return Claim(
            job.id,
            job.demand,
            unreachable=report.unreachable if report else (),
            is_saved=not (report.in_use if report else job.process),
            in_use=report.in_use if report else frozenset(),
            slowdowns=dict(report.slowdowns) if report else {},
            priority=job.priority,
            queued_at=job.queued_at,
            started_at=job.started_at if job.process else None,
            is_leaving=job.desired is not DesiredState.RUN or job.yields is not None,
            standing=job.standing,
        )

    def _drive(self, job, grant):
        job.standing, may_use = grant.standing, job.held if job.process else frozenset()
        if job.report:
            may_use = (
                job.report.in_use | job.report.inherited | devices_of(job.directives.nodes + job.directives.spares)
            )
        machines = self._world.machines
        job.held = frozenset(device for device in grant.devices | may_use if not machines[device[0]].is_dead)
        desired = job.desired
        if desired is DesiredState.RUN and job.process:
            job.yields = job.yields or grant.must_yield
            desired = DesiredState.PAUSE if job.yields or job.rollback else desired
        preempted = frozenset(one.node_id for one in self.restrictions if one.bar is Bar.PREEMPTED)
        directives = Directives(
            desired,
            job.demand,
            grant.nodes,
            preempted,
            grant.spares,
            operations=job.operations,
            stop=None if desired is DesiredState.RUN else self._stop_of(job),
            shortage=grant.shortage,
            eviction=grant.eviction,
            amendment=self._amendment(job),
        )
        if self.strikes:
            strikes = strikes_for_job(self.strikes, job.id, grant.nodes + grant.spares)
            directives = dataclasses.replace(directives, strikes=strikes)
        if job.how_lost:
            self._replace_controller(job, directives)
        elif job.process:
            self._exchange(job, directives)
        elif not grant.shortage:
            job.started_at = self._clock.now
            self._start_controller(job, directives)

    def _stop_of(self, job):
        if job.desired is not DesiredState.RUN:
            return BY_THE_SERVICE if job.desired is DesiredState.PAUSE else Stop(Because.USER, "Stopped.", "ada")
        return Stop(Because.SCHEDULER, job.yields) if job.yields else Stop(Because.ROLLBACK, "It goes back.", "ada")

    def _policy(self):
        setup = self._world.setup
        return Policy(
            setup.checkpoint_every_steps,
            setup.checkpoints_kept,
            setup.milestone_every_steps,
            replay_every_steps=setup.replay_every_steps,
            skips_non_finite=True,
        )

    def _amendment(self, job):
        """As LiveAmendments offers them. An update sets a new learning rate, and is offered until it is in time."""
        operation = next((one for one in job.operations if one.needs_a_stop), None)
        if job.amendment and (
            job.amendment.operation != operation or (job.report and job.report.missed == job.amendment.key)
        ):
            job.amendment = None
        is_held = job.process and job.process.controller and job.process.controller._run.is_just_rolled_back
        if operation and not job.amendment and (job.status.state is JobState.RUNNING or is_held):
            with contextlib.suppress(OSError, InputError):
                record, chance = require_record(job.output), self._world.chance
                first_step, train = job.status.step + chance.randint(1, 6), record.config.train
                if operation.kind is OperationKind.ROLLBACK:
                    target = chance.choice([None, *list_checkpoints(job.output)])
                    first_step = 1 + (target.step if target else 0)
                    if target:
                        pins.hold(job.output, target, operation.id, math.inf)
                rate = dataclasses.replace(train.rate_phase(1), first_step=first_step, lr=chance.random())
                config = dataclasses.replace(
                    record.config,
                    train=dataclasses.replace(train, rates=(*(train.rates or [train.rate_phase(1)]), rate)),
                )
                new = RunRecord(record.spec, config, LastOperation(operation.id, first_step, first_step))
                ends = chance.random() < 0.2
                job.amendment = Amendment(operation, new, base_of(record), self._policy(), first_step, ends)
                self._world.truths.offered(job, job.amendment)
        return job.amendment

    def _start_controller(self, job, directives):
        state = JobState.RECOVERING if job.how_lost else JobState.STARTING
        job.epoch, job.cursor, job.status = job.epoch + 1, 0, dataclasses.replace(job.status, state=state, reason=None)
        settings = ControllerSettings(
            job.id,
            job.epoch,
            job.config,
            secret="",
            status=job.status,
            replaces_lost_controller=bool(job.how_lost),
            how_lost=job.how_lost or "",
            inherited_devices=job.held if job.how_lost else frozenset(),
            inherited_workers=job.status.workers,
            totals=job.totals,
            policy=self._policy(),
        )
        job.process, job.how_lost = ControllerProcess(self._world, job, settings, directives), None
        self.processes.append(job.process)

    def _exchange(self, job, directives):
        process = job.process
        if process.is_dead or process.has_failed_to_start:
            self._lose_controller(job, "its process died")
        elif process.is_frozen or not process.controller:
            if self._clock.now - process.answered_at > SILENCE_SECONDS:
                self._lose_controller(job, "it stopped answering")
        else:
            report = process.controller.exchange(directives, job.cursor)
            process.answered_at, job.report, job.directives = self._clock.now, report, directives
            self._store(job, report.entries)
            self._world.invariants.reported(job, report)
            self._world.truths.reported(job, report, directives)
            if report.status.state.is_active:
                job.status = report.status
            elif report.status.state is JobState.SUSPENDED and job.desired is DesiredState.RUN:
                self._end(job, dataclasses.replace(report.status, state=JobState.QUEUED))
            else:
                self._end(job, report.status)

    def _store(self, job, entries):
        for entry in entries:
            job.cursor = entry.number
            if entry.kind is EntryKind.EVENT:
                job.events.append(event := entry.record)
                job.totals = job.totals.counting([event])
                self._world.invariants.event(job, event)
                self._world.truths.event(job, event)
                job.operations = tuple(one for one in job.operations if one.id != event.get("act"))
                if strike := from_plain(Strike, event.get("strike")):
                    self.strikes.append(KeptStrike(*strike.location, "", job.id, strike))
                if event["kind"] == QUARANTINED:
                    self.restrictions.append(Restriction(Bar.QUARANTINED, event["node_id"], event["device"]))
                    self._world.on_quarantine(event["node_id"])

    def _lose_controller(self, job, how):
        self._world.note(f"{job.id} loses controller {job.epoch}: {how}")
        if self.can_kill_controllers:
            job.process.kill()
        job.process.network.is_disowned, job.report, job.how_lost = True, None, how

    def _replace_controller(self, job, directives):
        try:
            entries = read_journal(journal_path(job.output, job.id, job.epoch), job.cursor)
        except OSError:
            return
        self._store(job, entries)
        self._start_controller(job, dataclasses.replace(directives, operations=job.operations))

    def _end(self, job, status):
        if job.process:
            job.process.kill()
        for agent in list(job.agents.values()):
            agent.dismiss()
        job.status, job.held, job.operations = status, frozenset(), ()
        job.process = job.report = job.yields = None
        self._world.on_end(job)
