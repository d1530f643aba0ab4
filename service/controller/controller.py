"""The controller's state machine. It is either supervising a generation, or between two."""

import dataclasses
import threading
import time
import traceback

from everstep.service.controller.archive import Archive
from everstep.service.controller.chronicle import Chronicle
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import Journal, journal_path
from everstep.service.controller.orders import Briefing, ControllerSettings, Orders
from everstep.service.controller.safekeeping import Safekeeping
from everstep.service.health.diagnosis import Cause, Diagnosis, diagnose
from everstep.service.health.limits import learn_limits
from everstep.service.job_state import JobState, Wish
from everstep.service.planner.memory import peak_bytes
from everstep.service.planner.search import NoLayoutError, Plan, plan
from everstep.service.recovery.cadence import afford_protection, checkpoint_interval_seconds, peer_of
from everstep.service.recovery.policy import Fail, decide
from everstep.service.recovery.sources import Source, choose_source
from everstep.service.scheduler.allocation import Devices, devices_of
from everstep.workers.contract.launch import Launch
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import (
    CheckpointFailure,
    CheckpointPart,
    Inventory,
    LogLine,
    Message,
    StepRecord,
    TrainersReady,
)
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId
from everstep.workers.storage.generations import Generations, SupersededError
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock

_MAX_ENTRIES_A_BRIEFING = 5000
_MAX_STACKS = 64


class Controller:
    def __init__(self, settings: ControllerSettings, orders: Orders) -> None:
        self._settings = settings
        self._config = settings.config
        self._orders = orders
        output = Output(settings.config.output)
        self._output_lock = OutputLock(output, first=False)
        self._generations = Generations(output)
        self._journal = Journal(output, journal_path(output, settings.job_id, settings.epoch), self._generations)
        self._archive = Archive(self._config, settings.checkpoints_kept, self._generations, self._journal)
        self._chronicle = Chronicle(self._config, settings.status, self._journal, self._archive.newest_step)
        self._fleet = Fleet(settings)
        self._safekeeping = Safekeeping(self._fleet, self._archive)
        self._generation: Generation | None = None
        self._inventories: dict[str, Inventory] | None = None
        self._awaited = {node.id for node in orders.nodes}  # a generation waits for these, and for no newcomer
        self._in_use: Devices = devices_of(orders.nodes)
        self._unreachable: frozenset[str] = frozenset()
        self._planning = threading.Lock()
        self._streak: list[Diagnosis] = []
        self._damaged_snapshots: set[SnapshotId] = set()
        self._failure: str | None = None
        self._memory_share = 1.0
        self._slowest_start_seconds: float | None = None
        self._restart_at = self._checkpoint_asked_at = 0.0
        self._began_at = time.time()

    def brief(self, orders: Orders, cursor: int) -> Briefing:
        """Called by the service, on another thread."""
        with self._planning:
            self._orders, in_use = orders, self._in_use
        status, entries = self._chronicle.status, self._journal.entries_after(cursor)
        if len(entries) > _MAX_ENTRIES_A_BRIEFING and not status.state.is_active:
            status = dataclasses.replace(status, state=JobState.RUNNING)
        return Briefing(status, tuple(entries[:_MAX_ENTRIES_A_BRIEFING]), in_use, self._unreachable)

    def run(self) -> None:
        try:
            if self._settings.replaces_lost_controller:
                self._fleet.dismiss_strangers(self._orders.nodes)
                self._chronicle.fault(Diagnosis(Cause.CRASH, "the job's controller was lost"), time.time())
            while self._chronicle.status.state.is_active:
                self._fleet.keep(self._orders.nodes, also={node_id for node_id, _ in self._in_use})
                self._listen(0.1)
                if self._generation:
                    self._supervise(self._generation)
                else:
                    self._go_on()
        except SupersededError:
            self._end(JobState.FAILED, f"Another controller has taken over {self._config.output}.")
        except Exception:
            self._end(JobState.FAILED, f"The controller failed:\n{traceback.format_exc()}")

    def _supervise(self, generation: Generation) -> None:
        if generation.has_own_snapshot:
            self._in_use = devices_of(generation.plan.nodes)
        if generation.has_finished or self._orders.wish is Wish.CANCEL:
            self._halt()
        elif diagnosis := self._diagnose(generation):
            self._recover(generation, diagnosis)
        elif generation.is_stopping:
            return
        elif self._orders.wish is not Wish.RUN and not generation.is_ready:
            self._halt()
        elif self._orders.wish is not Wish.RUN or self._failure or self._has_better_plan(generation):
            generation.is_stopping = True
            self._fleet.call("signal", {generation.node_ids[0]: [Signal.STOP]})
        elif self._is_checkpoint_due(generation):
            self._checkpoint_asked_at = time.monotonic()
            self._fleet.call("signal", {generation.node_ids[0]: [Signal.CHECKPOINT]})

    def _go_on(self) -> None:
        if self._orders.wish is Wish.CANCEL:
            self._end(JobState.CANCELLED)
            return
        may_be_in_memory = self._settings.replaces_lost_controller or self._inventories is not None
        if may_be_in_memory and not self._awaited <= self._fleet.reports.keys():
            return
        source = self._choose_source()
        if self._archive.damage and source.state is None:
            self._end(
                JobState.FAILED,
                f"Every checkpoint is damaged: {self._archive.damage[-1]}. Restore the file, or remove "
                f"{Output(self._config.output).checkpoints} to train again from the first step.",
            )
        elif self._failure or self._orders.wish is not Wish.RUN or source.step == self._config.train.steps:
            self._wind_up(source)
        elif self._awaited <= self._ready_nodes() and time.monotonic() >= self._restart_at:
            self._start_or_wait(source)

    def _listen(self, timeout_seconds: float) -> None:
        news = self._fleet.listen(timeout_seconds)
        for message in news.messages:
            self._hear(message)
        self._unreachable = self._fleet.unreachable
        self._awaited -= news.lost.keys()
        self._awaited &= {node.id for node in self._orders.nodes} | self._fleet.reports.keys()
        if self._generation:
            self._generation.lose(news.lost)
        for node_id, report in self._fleet.reports.items():
            if report.problem:
                self._failure = self._failure or f"On node {node_id[:8]}: {report.problem}"

    def _hear(self, message: Message) -> None:
        if isinstance(message, CheckpointPart):
            self._archive.add_part(message)
        elif isinstance(message, CheckpointFailure):
            self._archive.add_failure(message)
            self._damaged_snapshots |= {message.damaged} if message.damaged else set()
        elif isinstance(message, LogLine):
            if message.time >= self._began_at or not self._settings.replaces_lost_controller:
                self._journal.log(message)
        else:
            generation = (
                self._generation if self._generation and self._generation.number == message.generation else None
            )
            if generation:
                generation.hear(message)
            if generation and isinstance(message, TrainersReady):
                self._chronicle.training(generation, time.time())
                self._checkpoint_asked_at = self._checkpoint_asked_at or time.monotonic()
            if isinstance(message, StepRecord) and self._chronicle.step(message, generation):
                self._streak.clear()

    def _diagnose(self, generation: Generation) -> Diagnosis | None:
        first_step, timeout = generation.source.step + 1, self._settings.hang_timeout_seconds
        start_seconds = max(filter(None, (generation.start_seconds, self._slowest_start_seconds)), default=None)
        self._slowest_start_seconds = start_seconds
        limits = learn_limits(timeout, first_step, generation.step_seconds, start_seconds)
        all_heard = self._fleet.heard_since(generation.node_ids, (generation.first_error_at or 0) + 1)
        return diagnose(generation.signals(self._fleet.progress(generation.number), all_heard), limits)

    def _recover(self, generation: Generation, diagnosis: Diagnosis) -> None:
        noticed_at = time.time()
        if diagnosis.cause in (Cause.HANG, Cause.NETWORK):
            diagnosis = self._with_stacks(generation, diagnosis)
        self._halt()
        # A dying node may have had time to report its trainers' deaths, but not its own.
        if (fuller := self._diagnose(generation)) and fuller.cause is Cause.NODE_LOST:
            diagnosis = fuller
        state = generation.source.state
        if diagnosis.cause is Cause.CORRUPTION and not generation.is_ready:
            if isinstance(state, CheckpointId):
                self._archive.mark_damaged(state, diagnosis.summary)
                return
            self._damaged_snapshots |= {state.snapshot} if state else set()
        devices = [device for node in generation.plan.nodes for device in node.devices]
        self._chronicle.fault(diagnosis, noticed_at, None if diagnosis.rank is None else devices[diagnosis.rank])
        self._streak.append(diagnosis)
        decision = decide(self._streak)
        if isinstance(decision, Fail):
            self._failure = self._failure or decision.reason
            return
        self._restart_at = time.monotonic() + decision.delay_seconds
        if decision.with_less_memory:
            self._plan_for_less_memory(generation.plan)

    def _with_stacks(self, generation: Generation, diagnosis: Diagnosis) -> Diagnosis:
        answers = self._fleet.call("stacks", dict.fromkeys(generation.node_ids, ()))
        stacks = {rank: stack for by_rank in answers.values() for rank, stack in by_rank.items()}
        ranks = sorted(stacks, key=lambda rank: (rank != diagnosis.rank, rank))[:_MAX_STACKS]
        evidence = {**diagnosis.evidence, "stacks": {str(rank): stacks[rank] for rank in ranks}}
        return dataclasses.replace(diagnosis, evidence=evidence)

    def _plan_for_less_memory(self, failed: Plan) -> None:
        room = min(node.trainer_memory_bytes for node in failed.nodes)
        share = 0.9 * peak_bytes(self._orders.demand, failed.layout) / room
        try:
            plan(dataclasses.replace(self._orders.demand, memory_share=share), self._orders.nodes)
            self._memory_share = share
        except NoLayoutError:
            pass  # nothing is smaller: the same layout is tried until the policy gives up

    def _halt(self) -> None:
        self._inventories = self._fleet.halt()
        self._listen(0)
        self._generation = None
        self._chronicle.update(workers=())

    def _choose_source(self) -> Source:
        if self._fleet.reports.keys() != (self._inventories or {}).keys():
            self._halt()

        def is_usable(snapshot: SnapshotId) -> bool:
            return (
                snapshot not in self._damaged_snapshots
                and snapshot.step <= self._chronicle.furthest_step  # or the log would have a gap
                and self._generations.counts(snapshot.generation, snapshot.step)
            )

        return choose_source(self._inventories or {}, self._archive.newest, is_usable)

    def _ready_nodes(self) -> set[str]:
        return {node_id for node_id, report in self._fleet.reports.items() if report.ready}

    def _plan(self) -> Plan:
        ready, orders = self._ready_nodes(), self._orders
        demand = dataclasses.replace(orders.demand, memory_share=self._memory_share)
        return plan(demand, [node for node in orders.nodes if node.id in ready])

    def _has_better_plan(self, generation: Generation) -> bool:
        demand, devices = self._orders.demand, devices_of(generation.plan.nodes)
        granted = devices_of(self._orders.nodes)
        if devices == granted and len(devices) >= demand.min_devices:
            return False
        if not {node.id for node in self._orders.nodes} - self._unreachable <= self._ready_nodes():
            return False  # newcomers warm up while the job trains
        try:
            return not devices <= granted or self._plan().layout.devices > len(devices)
        except NoLayoutError:
            return True

    def _is_checkpoint_due(self, generation: Generation) -> bool:
        if self._settings.checkpoint_every_steps or not generation.is_ready:
            return False
        devices, seconds_run = generation.plan.layout.devices, time.time() - self._began_at
        interval = checkpoint_interval_seconds(self._archive.save_seconds, devices, seconds_run, self._chronicle.faults)
        return time.monotonic() - self._checkpoint_asked_at >= interval

    def _start_or_wait(self, source: Source) -> None:
        try:
            with self._planning:
                chosen = self._plan()
                self._in_use |= devices_of(chosen.nodes)
            if chosen.nodes[0].id in (self._inventories or {}):
                self._launch(chosen, source)
        except NoLayoutError as error:
            if self._safekeeping.save(source):
                self._in_use = frozenset()
                self._chronicle.waiting(f"It waits, with step {source.step} saved: {error}")
        except OSError as error:
            self._restart_at = time.monotonic() + 1
            self._chronicle.waiting(f"It waits for its output folder, which cannot be written: {error.strerror}.")

    def _launch(self, chosen: Plan, source: Source) -> None:
        inventories, every = self._inventories or {}, self._settings.checkpoint_every_steps
        generation = Generation(self._generations.claim(source.step), chosen, source)
        if every and source.step % every == 0:
            self._safekeeping.save(source)
        protection = afford_protection(self._config.model.architecture, chosen, every)
        rendezvous = inventories[chosen.nodes[0].id].rendezvous
        last_copied = source.last_copied if protection.peer_copies else None
        launch = Launch(
            self._config, generation.number, chosen.layout, rendezvous, source.state, protection, last_copied
        )
        peers = {node_id: inventories[peer].transfer for node_id, peer in peer_of(chosen).items()}
        seats = chosen.seats()
        self._generation, self._awaited = generation, set(generation.node_ids)
        self._chronicle.launched(generation, protection)
        answers = self._fleet.call(
            "launch",
            {
                node.id: [launch, seats[node.id], peers.get(node.id), node.snapshot_memory_bytes]
                for node in chosen.nodes
            },
        )
        pids = {rank: pid for by_rank in answers.values() for rank, pid in by_rank.items()}
        self._chronicle.update(workers=generation.workers(pids))

    def _wind_up(self, source: Source) -> None:
        is_saved = self._safekeeping.save(source)
        if self._failure and (is_saved or self._safekeeping.problem):
            self._end(JobState.FAILED, self._failure)
        elif is_saved and source.step < self._config.train.steps:
            self._end(JobState.SUSPENDED)
        elif is_saved and (newest := self._archive.newest) and self._safekeeping.export(newest):
            self._end(JobState.SUCCEEDED)
        elif self._safekeeping.problem:
            self._chronicle.waiting(f"It waits for its output folder: {self._safekeeping.problem}.")

    def _end(self, state: JobState, reason: str | None = None) -> None:
        self._archive.close()
        saved_step = self._archive.newest_step
        saved = f"Step {saved_step} is saved." if saved_step else "No step is saved."
        messages = {
            JobState.SUCCEEDED: f"The model is in {Output(self._config.output).model}.",
            JobState.SUSPENDED: f"Stopped. {saved}",
            JobState.CANCELLED: f"Cancelled. {saved}",
        }
        self._chronicle.ended(state, reason, reason or messages[state])
