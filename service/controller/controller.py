"""The controller of one job, as a state machine. Each state has a method that acts and returns the next state."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable

from everstep.service.controller.amender import Amender
from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.device_health import DeviceHealth
from everstep.service.controller.fault_handler import FaultHandler
from everstep.service.controller.final_save import FinalSave
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import JobLog, Journal, journal_path
from everstep.service.controller.messages import UPGRADED, ControllerSettings, Directives, Policy, StatusReport
from everstep.service.controller.milestones import answer_milestones
from everstep.service.controller.missed_fault import MissedFault
from everstep.service.controller.monitor import Monitor
from everstep.service.controller.output_watch import WatchedGenerations
from everstep.service.controller.placement import Placement
from everstep.service.controller.requests import Requests
from everstep.service.controller.restart_causes import why_restarted
from everstep.service.controller.restart_guard import RestartGuard
from everstep.service.controller.runtime import Agents, Runtime
from everstep.service.controller.safeguards import choose_safeguards
from everstep.service.controller.source_selector import SourceSelector
from everstep.service.controller.spike_handler import SpikeHandler
from everstep.service.controller.standbys import Standbys
from everstep.service.controller.states import LISTEN_SECONDS, TRANSITIONS, State
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.controller.stored_run import StoredRun
from everstep.service.domain.events import Cause, change_the_run
from everstep.service.domain.job_state import BY_THE_SERVICE, Because, DesiredState, JobState, Stop
from everstep.service.health.diagnosis import WRONG_RESULTS, Diagnosis, Distrust, diagnose_gpu, diagnose_lost_node
from everstep.service.planner.demand import Demand
from everstep.service.planner.search import NoLayoutError, Plan
from everstep.service.recovery.cadence import checkpoint_interval_seconds
from everstep.service.recovery.policy import RESUME_STARTS_OVER, why_state_cannot_follow
from everstep.service.recovery.sources import Source
from everstep.service.scheduler.allocation import devices_of
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import (
    PROTOCOL,
    ChangeHeard,
    CheckpointFailure,
    CheckpointPart,
    Evaluation,
    Inventory,
    LogLine,
    LoopStarted,
    Message,
    Phase,
    Profiled,
    RankState,
    Recomputed,
    ReferenceProgress,
    Spike,
    StagedCopies,
    StepRecord,
    TrainerError,
    TrainerMessage,
    TrainersReady,
    WorkerFailed,
    WorkerStarted,
)
from everstep.workers.contract.snapshots import SnapshotId
from everstep.workers.records.run_record import RunRecord, require_any_record
from everstep.workers.storage.generations import SupersededError

_MAX_ENTRIES_A_REPORT = 5000
_LAST_STEP_SECONDS = 30.0


class Controller:
    def __init__(self, settings: ControllerSettings, directives: Directives, agents: Agents, runtime: Runtime) -> None:
        self.state = State.TAKING_OVER if settings.replaces_lost_controller else State.WAITING
        self._settings = settings
        self._output, self._clock = output, clock = runtime.output, runtime.clock
        record = require_any_record(output)  # an earlier controller may have changed it
        config, policy = record.config, settings.policy
        self._output_lock = runtime.lock_output(output)
        self._generations = generations = WatchedGenerations(output, config.run_id)
        self._journal = journal = Journal(runtime, journal_path(output, settings.job_id, settings.epoch), generations)
        self._run = run = StoredRun(record, output, generations)
        self._committer = committer = CheckpointCommitter(runtime, policy.retention, generations, journal)
        self._recorder = recorder = StatusRecorder(
            runtime, run, settings, journal, generations, lambda: committer.newest_step
        )
        self._missed_fault = MissedFault(settings, generations.newest, recorder)
        self._log = JobLog(journal, recorder.status.log_bytes, lambda total: recorder.update(log_bytes=total))
        self._fleet = Fleet(agents, clock, settings.epoch)
        self._monitor = Monitor(self._fleet, clock, policy.hang_timeout_seconds)
        self._final_save = FinalSave(self._fleet, committer, runtime)
        self._sources = sources = SourceSelector(run, committer, generations, recorder)
        self._restarts = RestartGuard(settings, output, recorder)
        self._placement = placement = Placement(directives, clock, self._restarts.sized)
        self._unhalted = settings.inherited_devices
        placement.in_use |= settings.inherited_devices - devices_of(directives.spares)
        self._device_health = DeviceHealth(placement, recorder, journal, clock)
        self._faults = FaultHandler(sources, placement, self._device_health, recorder, clock, policy.skips_non_finite)
        self._standbys = Standbys(self._fleet, placement, recorder, runtime, settings.epoch)
        self._requests = Requests(self._fleet, committer, journal)
        self._spikes = SpikeHandler(policy, output, sources, journal)
        self._amender = Amender(run, self._fleet, recorder, self._follow)
        self._source: Source | None = None  # which PLANNING hands to LAUNCHING or FINISHING
        self._diagnosis: Diagnosis | None = None  # which RECOVERING acts on
        self._generation: Generation | None = None
        self._last_launch: tuple[Generation, Demand] | None = None
        self._inventories: dict[str, Inventory] = {}
        self._may_be_in_memory = settings.replaces_lost_controller
        self._awaited = self._placement.granted_nodes  # a generation waits for these, and for no newcomer
        self._unreachable: frozenset[str] = frozenset()
        self._inherited: set[str] = set()  # nodes with an earlier controller's agents, which may hold the state
        self._checkpoint_asked_at = 0.0
        self._old_trainers_end_by: float | None = None
        self._began_at = self._clock.time()
        self._has_code_succeeded = False
        self._early_stop: int | None = None  # the step after which the last trainers have found the run to end
        self._suspends_itself = False
        self._crash: str | None = None

    def exchange(self, directives: Directives, cursor: int) -> StatusReport:
        """Takes the service's directives, and returns the status and the journal. It runs on another thread."""
        in_use = self._placement.follow(directives, journal_read=cursor)
        crash, status = self._crash, self._recorder.status_given(directives.shortage)
        entries = self._journal.entries_after(cursor)
        if len(entries) > _MAX_ENTRIES_A_REPORT:
            self._journal.has_new_event.set()  # so that the service comes for the rest at once
            crash = None
            status = status if status.state.is_active else dataclasses.replace(status, state=JobState.RUNNING)
        told = tuple(entries[:_MAX_ENTRIES_A_REPORT])
        slowdowns = tuple(self._placement.slowdowns.items())
        suspends_itself = self._suspends_itself or bool(self._spikes.suspension)
        record = stored if change_the_run(told) and isinstance(stored := self._run.stored, RunRecord) else None
        of_devices = in_use, self._unreachable, slowdowns
        return StatusReport(
            status, told, *of_devices, suspends_itself, crash, self._unhalted, self._amender.missed, record
        )

    def await_event(self) -> None:
        """Blocks until the journal has a new event, so that the service need not poll often."""
        self._journal.has_new_event.wait()
        self._journal.has_new_event.clear()

    def run(self) -> None:
        handlers: dict[State, Callable[[], State]] = {
            State.TAKING_OVER: self._take_over,
            State.PLANNING: self._plan,
            State.LAUNCHING: self._place_and_launch,
            State.HALTING: self._halt_generation,
            State.RECOVERING: self._recover,
            State.FINISHING: self._finish,
            **dict.fromkeys((State.WAITING, State.SAVING), lambda: State.PLANNING),
            **dict.fromkeys((State.STARTING, State.TRAINING, State.PREPARING, State.STOPPING), self._supervise),
        }
        try:
            try:
                while self.state is not State.ENDED:
                    if self.state in LISTEN_SECONDS:
                        self._gather_news(LISTEN_SECONDS[self.state])
                    self._enter(handlers[self.state]())
            except SupersededError:
                reason = f"Another controller has taken over {self._settings.config.output}."
                self.state = self._end(JobState.FAILED, reason)
        except Exception as error:
            self.state = State.CRASHED
            self._report_crash(error)

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"{self.state.name} cannot go to {state.name}"
        self.state = state

    def _gather_news(self, timeout_seconds: float) -> None:
        if self._journal.is_superseded:  # by a controller on another cluster, of which no agent here knows
            self._fleet.halt()
            raise SupersededError
        if self._committer.error:
            raise self._committer.error
        if self._settings.failure:  # a last controller does only what the save needs
            self._listen(timeout_seconds)
            return
        self._keep_agents()
        self._listen(timeout_seconds)
        self._standbys.keep(self._generation)
        self._requests.run(self._placement.directives.operations, self._generation, self._recorder.status.step)
        self._recorder.scores(self._placement.directives.scores)
        training = self._generation if self.state is State.TRAINING else None
        self._amender.run(self._placement.directives, training, self._generation, self.state is State.WAITING)

    def _follow(self, policy: Policy, is_rollback: bool) -> None:
        self._settings = dataclasses.replace(self._settings, policy=policy)
        self._committer.retention, self._faults.skips_non_finite = policy.retention, policy.skips_non_finite
        self._monitor.hang_timeout_seconds = policy.hang_timeout_seconds
        self._recorder.track_with(policy.tracking)
        self._spikes.follow(policy)
        self._spikes.accepted_batch *= not is_rollback
        self._early_stop = None

    def _report_crash(self, error: Exception) -> None:
        """Leaves the agents and their snapshots as a kill would. The service then starts another controller."""
        self._journal.log(LogLine(self._clock.time(), None, f"The controller failed:\n{traceback.format_exc()}"))
        try:
            self._journal.close()
        finally:
            self._crash = f"it raised {error!r}"
            self._journal.has_new_event.set()

    def _take_over(self) -> State:
        self._inherited = self._fleet.adopt()
        self._awaited = set(self._inherited) if self._settings.failure else self._awaited | self._inherited
        self._faults.trained_on = devices_of(self._placement.held)
        self._faults.failure = self._settings.failure
        if self._settings.how_lost != UPGRADED:
            evidence = {"epoch": self._settings.epoch - 1, "how": self._settings.how_lost}
            diagnosis = Diagnosis(Cause.CRASH, "the job's controller was lost", evidence=evidence)
            self._recorder.fault(diagnosis, self._clock.time())
        return State.WAITING

    def _desired_state(self) -> DesiredState:
        """A job with an earlier release's agents is paused, so that the service starts it afresh."""
        if (desired := self._placement.directives.desired_state) is not DesiredState.RUN:
            return desired
        if self._spikes.suspension:
            return DesiredState.SUSPEND
        is_mixed = any(report.protocol != PROTOCOL for report in self._fleet.reports.values())
        return DesiredState.PAUSE if is_mixed and self._settings.replaces_lost_controller else desired

    def _keep_agents(self) -> None:
        in_use = self._placement.nodes_in_use
        self._fleet.keep(self._placement.held, in_use | self._inherited, self._run.config)
        self._monitor.links.readmit()
        warm = {node.id for node in self._placement.directives.spares} & self._fleet.ready
        self._recorder.update(spares=tuple(sorted(warm - in_use)))

    def _supervise(self) -> State:
        generation, desired = self._generation, self._desired_state()
        assert generation
        if generation.needs_no_other_node:
            self._placement.keep_only(generation.plan)
            self._inherited = set()
        if self._monitor.note_pace(generation):
            self._device_health.find_stragglers(generation)
        must_stop = desired is not DesiredState.RUN or self._faults.failure
        has_lost_output = self._generations.is_deleted and self._restarts.needs_output
        if generation.has_finished or desired is DesiredState.CANCEL or has_lost_output or self._amender.rollback:
            self._has_code_succeeded = generation.has_succeeded and generation.runs_own_code
            self._early_stop = generation.step if generation.has_succeeded else None
            return State.HALTING
        if self._restarts.history.rank_state_devices not in (0, generation.plan.layout.devices):
            return State.HALTING  # its Loop has found that the state cannot follow
        if diagnosis := self._monitor.diagnose(generation):
            if self.state is State.PREPARING:
                self._recorder.trained_until(self._clock.time() - diagnosis.unnoticed_seconds)
            self._diagnosis = diagnosis
            return State.RECOVERING
        if must_stop and not generation.is_ready:
            return State.HALTING
        saves_milestones = answer_milestones(generation, self._committer, self._fleet)
        stops_at_once = must_stop or not saves_milestones or self._would_pass_needed_step(generation)
        must_leave = self._handle_preemptions(generation) or stops_at_once or self._should_move(generation)
        if must_leave and (stops_at_once or not self._is_preparing(generation)):
            return self._stop(generation)
        if self._is_checkpoint_due(generation):
            self._checkpoint_asked_at = self._clock.monotonic()
            self._fleet.signal(generation.node_ids[:1], Signal.CHECKPOINT)
        return State.PREPARING if must_leave else State.TRAINING if generation.is_ready else State.STARTING

    def _would_pass_needed_step(self, generation: Generation) -> bool:
        """Trainers learn at their launch where to stop, so they are launched again for a step that is new."""
        new = (step for step in self._placement.directives.needed_steps if not generation.protection.is_milestone(step))
        return generation.is_ready and not generation.runs_own_code and any(step > generation.step for step in new)

    def _is_preparing(self, generation: Generation) -> bool:
        return self.state in (State.TRAINING, State.PREPARING) and self._standbys.is_preparing(generation)

    def _handle_preemptions(self, generation: Generation) -> bool:
        for notice in self._monitor.notices(generation, self._placement.directives.preempted):
            self._device_health.note_preemption(notice, generation)
        return bool(generation.under_notice)

    def _should_move(self, generation: Generation) -> bool:
        if isinstance(config := self._run.config, RunConfig):
            steps_left = config.train.steps - generation.step
            self._placement.note_steps(generation.plan.layout, generation.step_seconds, steps_left)
        if self.state in (State.PREPARING, State.STOPPING) or self._placement.should_share_rows_anew(generation.plan):
            return True
        may_grow = self._faults.may_grow and self._restarts.may_restart
        if not self._placement.should_leave(generation.plan, self._fleet.ready, self._unreachable, may_grow):
            return False
        if self._placement.is_leaving_avoided(generation.plan):
            self._recorder.leaves_bad_device()
        return True

    def _plan(self) -> State:
        desired = self._desired_state()
        if desired is DesiredState.CANCEL:
            return self._cancel()
        if self._generations.is_deleted and self._has_code_succeeded and not self._restarts.needs_output:
            return self._end(JobState.SUCCEEDED)
        if self._generations.is_deleted:
            reason = f"Its output {self._output.root} was deleted, so no step is saved."
            return self._end(JobState.FAILED, f"{reason} Submit the spec again to train from the first step.")
        self._amender.roll_back()
        source = self._source = self._choose_source()
        if source is None:
            return State.WAITING
        self._has_code_succeeded = self._has_code_succeeded or self._restarts.has_ended_at(source.step)
        if not self._restarts.store_end():
            self._recorder.waiting("It waits for its output folder, which cannot be written.")
            return State.WAITING
        if self._restarts.is_spent and desired is not DesiredState.SUSPEND and not self._has_code_succeeded:
            reason = self._faults.failure or self._restarts.refusal(self._placement.directives)
            return self._end(JobState.FAILED, reason)
        if self._committer.damage and source.state is None:
            advice = f"Restore the file, or remove {self._output.checkpoints} to train again from the first step."
            return self._end(JobState.FAILED, f"Every checkpoint is damaged: {self._committer.damage[-1]}. {advice}")
        is_given_up = self._faults.failure and self._final_save.problem
        if source.step == self._committer.owed_milestone and not is_given_up:
            self._final_save.save(source)
            return self._keep_saving()
        if self._faults.failure or desired is not DesiredState.RUN or self._is_complete(source):
            return State.FINISHING
        if mismatch := why_state_cannot_follow(self._placement.demand, self._restarts.history):
            if not (self._final_save.save(source) and self._final_save.confirm()):
                return State.SAVING
            self._suspends_itself = True
            return self._end(JobState.SUSPENDED, mismatch)
        if source.step in self._placement.directives.needed_steps and not self._final_save.save(source):
            return self._keep_saving()
        if self._amender.holds_back_launch(self._placement.directives):
            return State.WAITING
        may_launch = self._awaited <= self._fleet.ready and self._clock.monotonic() >= self._faults.restart_at
        return State.LAUNCHING if may_launch else State.WAITING

    def _cancel(self) -> State:
        """Saves nothing, but first sets aside what is in doubt, since a later job may resume from this output."""
        if not self._inherited <= self._fleet.reports.keys():  # their trainers may have seen a wrong result
            return State.WAITING
        if self._inherited - self._inventories.keys():
            self._halt()
        is_safe = self._sources.set_aside() or self._generations.is_deleted
        return self._end(JobState.CANCELLED) if is_safe else State.WAITING

    def _keep_saving(self) -> State:
        if self._final_save.problem:
            self._recorder.waiting(f"It waits for its output folder: {self._final_save.problem}.")
        return State.SAVING

    def _is_complete(self, source: Source) -> bool:
        if not isinstance(config := self._run.config, RunConfig):
            return self._has_code_succeeded
        return source.step >= config.train.steps or source.step == self._early_stop

    def _listen(self, timeout_seconds: float) -> None:
        news = self._fleet.listen(timeout_seconds)
        if self._generation and self._generation.meter.is_due(self._clock.monotonic()):
            self._recorder.measure(self._generation, self._fleet.progress(self._generation.number))
        for message in news.messages:
            (self._handle_despite_errors if self._settings.failure else self._handle)(message)
        self._device_health.remove_idle_gpus(self._generation)
        self._unreachable = self._fleet.unreachable
        self._inherited -= news.lost.keys()
        known = self._placement.granted_nodes | self._fleet.reports.keys() | self._inherited
        self._awaited &= known - news.lost.keys() - self._fleet.cut_off
        if self._generation:
            self._generation.lose(news.lost, news.silent_seconds)
        elif holders := (news.lost.keys() - news.problems.keys()) & self._inventories.keys():
            # Between two generations, as during a save, its agent holds some of the state.
            for node_id in sorted(holders & self._placement.nodes_in_use):
                fault = diagnose_lost_node(node_id, news.lost, (), news.silent_seconds)
                self._recorder.fault(fault, self._clock.time())
            self._inventories = {node: held for node, held in self._inventories.items() if node not in holders}
        for node_id, problem in news.problems.items():
            if self._recorder.has_trained:
                self._recorder.unfit_node(node_id, problem)
            else:  # most likely the job's own trouble, which every node has
                self._faults.fail(f"On node {node_id[:8]}: {problem}")

    def _handle_despite_errors(self, message: Message) -> None:
        """Ignores any error. The message may have stopped every earlier controller, and must not stop the save."""
        with contextlib.suppress(Exception):
            self._handle(message)
        if isinstance(message, StepRecord):  # a gap in the log is better than a snapshot that may not be used
            self._recorder.furthest_step = max(self._recorder.furthest_step, message.step)

    def _handle(self, message: Message) -> None:
        if isinstance(message, CheckpointPart):
            self._committer.verified_step = self._recorder.verified_step
            self._committer.needed_steps = self._placement.directives.needed_steps
            self._committer.add_part(message)
        elif isinstance(message, CheckpointFailure):
            self._committer.add_failure(message)
            if message.damaged and self._sources.distrust_snapshot(message.damaged) and message.corrupt_on:
                self._device_health.blame_host_memory(message.corrupt_on, message.reason)
        elif not isinstance(message, LogLine | GpuReport):
            self._handle_trainer_message(message)
        elif self._settings.replaces_lost_controller and message.time < self._began_at:
            return  # the earlier controller's news; what still ails a GPU is told again at each launch
        elif isinstance(message, LogLine):
            self._log.add(message)
        else:
            self._journal.log(LogLine(message.time, None, diagnose_gpu(message, None).summary))
            self._device_health.hear(message, self._generation)

    def _handle_trainer_message(self, message: TrainerMessage) -> None:
        generation = self._generation if self._generation and self._generation.number == message.generation else None
        if generation and isinstance(message, TrainersReady) and not generation.is_ready:
            self._recorder.training(generation, self._clock.time())
            self._checkpoint_asked_at = self._checkpoint_asked_at or self._clock.monotonic()
            self._faults.trained_on |= devices_of(generation.plan.nodes)
        self._missed_fault.hear(message)
        if generation:
            generation.hear(message)
        elif isinstance(message, TrainerError) and message.kind in WRONG_RESULTS:
            self._sources.hear_of_wrong_result(message.generation)
        if isinstance(message, Evaluation):
            self._recorder.evaluation(message)
        elif generation and isinstance(message, ReferenceProgress):
            self._recorder.reference(message)
        elif generation and isinstance(message, Spike):
            may_go_on = not self._amender.has_change_under_way(generation, message.step)
            self._spikes.handle(message, functools.partial(self._fleet.signal, generation.node_ids), may_go_on)
        elif isinstance(message, ChangeHeard):
            self._amender.hear(message)
        elif isinstance(message, Recomputed):
            self._recorder.recomputed(message)
        elif generation and isinstance(message, StagedCopies):
            self._recorder.staged_copies(generation.location_of(message.rank)[0], message.problem)
        elif isinstance(message, Profiled):
            self._requests.hear(message)
        elif isinstance(message, LoopStarted | RankState) and message.generation == self._generations.newest:
            self._restarts.hear(message)
        elif generation and isinstance(message, WorkerStarted | WorkerFailed):
            self._recorder.worker_news(message)
        elif isinstance(message, StepRecord):
            if message.must_be_saved:
                self._committer.note_milestone(SnapshotId(message.generation, message.step), not message.milestone)
            if self._recorder.step(message, generation):
                self._faults.note_progress(generation)

    def _recover(self) -> State:
        generation, noticed_at = self._generation, self._clock.time()
        assert generation
        assert self._diagnosis
        diagnosis = self._monitor.investigate(generation, self._diagnosis)
        self._halt()
        diagnosis = self._monitor.conclude(generation, diagnosis, self._placement.directives.spares)
        if diagnosis.cause is Cause.OUT_OF_MEMORY:
            self._standbys.note_out_of_memory(generation)
        self._faults.handle(
            diagnosis, generation, min(noticed_at, generation.noticeable_at(diagnosis.unnoticed_seconds))
        )
        return State.PLANNING

    def _stop(self, generation: Generation) -> State:
        """Tells the ranks to agree on their last step, and to finish it."""
        if self.state is State.PREPARING:
            self._recorder.trained_until(self._clock.time())
        if self.state is not State.STOPPING:
            told = generation.node_ids if generation.runs_own_code else generation.node_ids[:1]
            generation.was_told_to_stop = True
            self._fleet.signal(told, Signal.STOP)
        return State.STOPPING

    def _halt_generation(self) -> State:
        """Few faults matter to trainers that end anyway, but a wrong result or a lost node risks their state."""
        generation = self._generation
        assert generation
        self._halt()
        if generation.has_succeeded:
            self._restarts.note_end(generation)
        if generation.step_of_break and generation.has_succeeded:
            self._recorder.step(generation.step_of_break, generation)
        if (fault := self._monitor.diagnose_ended(generation)) and fault.distrust is Distrust.UNVERIFIED:
            self._faults.handle(fault, generation, self._clock.time())
        elif fault and fault.cause is Cause.NODE_LOST:
            self._recorder.fault(fault, self._clock.time(), generation=generation.number)
        return State.PLANNING

    def _halt(self) -> None:
        if self._generation:
            self._generation.is_halted = True
        self._inventories = self._fleet.halt()
        self._listen(0)
        if self._inherited <= self._inventories.keys():
            self._unhalted = frozenset()
        self._missed_fault.tell()
        self._log.flush()
        self._generation = None
        self._recorder.update(workers=())

    def _choose_source(self) -> Source | None:
        """Returns None while a later step may still turn up, since a claim would set that step aside for good."""
        if self._may_be_in_memory and not self._awaited <= self._fleet.reports.keys():
            return None
        if self._awaits_old_trainers():
            return None
        if self._fleet.reports.keys() != self._inventories.keys():
            self._halt()
        cut_off = self._fleet.cut_off
        return self._sources.choose({node: held for node, held in self._inventories.items() if node not in cut_off})

    def _awaits_old_trainers(self) -> bool:
        """An upgrade is no fault, so an earlier release's trainers may finish their step and its snapshot."""
        reports = self._fleet.reports if isinstance(self._run.config, RunConfig) else {}
        busy = [
            node_id
            for node_id, report in reports.items()
            if report.protocol != PROTOCOL and any(rank.phase is not Phase.FINISHED for rank in report.progress)
        ]
        if busy and self._old_trainers_end_by is None:
            self._old_trainers_end_by = self._clock.monotonic() + _LAST_STEP_SECONDS
            self._fleet.signal(busy, Signal.STOP)
        return bool(busy) and self._clock.monotonic() < (self._old_trainers_end_by or 0)

    def _is_checkpoint_due(self, generation: Generation) -> bool:
        if self._settings.policy.checkpoint_every_steps or not generation.is_ready:
            return False
        devices, seconds_run = generation.plan.layout.devices, self._clock.time() - self._began_at
        interval = checkpoint_interval_seconds(
            self._committer.save_seconds, devices, seconds_run, self._recorder.faults
        )
        return self._clock.monotonic() - self._checkpoint_asked_at >= interval

    def _place_and_launch(self) -> State:
        source = self._source
        assert source
        try:
            chosen = self._placement.choose_plan(self._fleet.ready & self._inventories.keys())
            # On nodes that have given notice, neither a snapshot nor its copy is safe.
            is_exposed = any(node.id in self._placement.under_notice for node in chosen.nodes)
            if is_exposed and not self._final_save.save(source) and not self._final_save.problem:
                return State.SAVING
            self._launch(chosen, source)
            return State.STARTING
        except NoLayoutError as error:
            if not (self._final_save.save(source) and self._final_save.confirm()):
                return State.SAVING
            self._placement.keep_only(None)
            self._inherited = set()
            why = self._placement.directives.shortage or f"It has too few devices left: {error}"
            self._recorder.lacks_devices(f"{why} Step {source.step} is saved.")
        except OSError as error:
            self._faults.restart_at = self._clock.monotonic() + 1
            self._recorder.waiting(f"It waits for its output folder, which cannot be written: {error.strerror}.")
        return State.STARTING if self._generation else State.WAITING

    def _launch(self, chosen: Plan, source: Source) -> None:
        every = self._settings.policy.checkpoint_every_steps
        self._journal.flush_steps()  # the nodes that could report them again may not be in the next generation
        self._generations.check_current()
        with self._restarts.starting(self._run.config, chosen.layout.devices) as config:
            number = self._generations.claim(source.step)
        generation = Generation(number, chosen, source, config, self._recorder.faults, self._clock)
        if every and source.step % every == 0:
            self._final_save.save(source)
        protection, node_protections = choose_safeguards(self._settings.policy, config, chosen, self._inventories)
        generation.protection = dataclasses.replace(
            protection,
            needed_steps=tuple(sorted(self._placement.directives.needed_steps)),
            accepted_spike=self._spikes.accepted_batch,
            replays_until_step=self._faults.replays_until_step(chosen, source.step),
        )
        self._generation, self._awaited, self._may_be_in_memory = generation, set(generation.node_ids), True
        self._early_stop = None
        self._recorder.launched(generation, self._cause_of(generation))
        prepared, verified_step = self._standbys.hand_over(chosen, self._inventories), self._recorder.verified_step
        launches = generation.launches(
            node_protections, self._inventories, verified_step, prepared, self._settings.policy.norms_every_steps
        )
        self._recorder.update(workers=generation.workers(self._fleet.call("launch", launches)))

    def _cause_of(self, generation: Generation) -> tuple[Because, str] | None:
        directives = self._placement.directives
        last, self._last_launch = self._last_launch, (generation, directives.demand)
        return last and why_restarted(last[0], generation, last[1] != directives.demand, directives.eviction)

    def _finish(self) -> State:
        source = self._source
        assert source
        is_saved = self._final_save.save(source) and self._final_save.confirm()
        if self._faults.failure and (is_saved or self._final_save.problem):
            return self._end(JobState.FAILED, self._faults.failure)
        if is_saved and not self._is_complete(source):
            reason = RESUME_STARTS_OVER if self._restarts.is_spent else self._spikes.suspension
            return self._end(JobState.SUSPENDED, reason)
        newest = self._committer.newest
        if is_saved and (
            self._has_code_succeeded or (newest and self._final_save.export(self._run.record.config, newest))
        ):
            self._note_best()
            return self._end(JobState.SUCCEEDED)
        if self._final_save.export_failure:
            return self._end(JobState.FAILED, self._final_save.export_failure)
        return self._keep_saving()

    def _note_best(self) -> None:
        """From the last checkpoint, since this controller may have seen no evaluation."""
        config, newest = self._run.config, self._committer.newest
        if isinstance(config, RunConfig) and config.train.eval_every_steps and newest:
            with contextlib.suppress(OSError):
                history = self._committer.eval_history(newest)
                self._recorder.best(history, self._committer.has_checkpoint_of(history.best_step))

    def _end(self, state: JobState, reason: str | None = None) -> State:
        stop = self._why_it_stops(state)
        self._committer.close()
        saved_step = self._committer.saved_step()
        self._output_lock.release()
        self._recorder.ended(state, reason, saved_step, stop)
        return State.ENDED

    def _why_it_stops(self, state: JobState) -> Stop | None:
        directives = self._placement.directives
        if state is not JobState.SUSPENDED:
            return directives.stop if state is JobState.CANCELLED else None
        if self._spikes.suspension or self._suspends_itself:
            return Stop(Because.SPIKE if self._spikes.suspension else Because.SCRIPT)
        is_upgraded = directives.desired_state is DesiredState.RUN
        return Stop(Because.UPGRADE, BY_THE_SERVICE.message) if is_upgraded else directives.stop
