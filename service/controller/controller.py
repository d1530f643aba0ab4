"""The controller's state machine. It is either supervising a generation, or between two."""

import contextlib
import dataclasses
import gc
import time
import traceback

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.culprits import Culprits
from everstep.service.controller.final_save import FinalSave
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.job_log import JobLog
from everstep.service.controller.journal import Journal, journal_path
from everstep.service.controller.messages import UPGRADED, ControllerSettings, Directives, StatusReport
from everstep.service.controller.monitor import Monitor
from everstep.service.controller.output_watch import WatchedGenerations
from everstep.service.controller.placing import Placing
from everstep.service.controller.requests import Requests
from everstep.service.controller.response import Response
from everstep.service.controller.resumption import Resumption
from everstep.service.controller.script import Script
from everstep.service.controller.spike_answers import SpikeAnswers
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import DesiredState, JobState
from everstep.service.health.diagnosis import Diagnosis, diagnose_gpu
from everstep.service.planner.search import NoLayoutError, Plan
from everstep.service.recovery.cadence import (
    PROBATION_STEPS,
    RetentionPolicy,
    afford_protection,
    checkpoint_interval_seconds,
)
from everstep.service.recovery.restarts import RESUME_STARTS_OVER, why_state_cannot_follow
from everstep.service.recovery.sources import Source
from everstep.service.scheduler.allocation import devices_of
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import (
    PROTOCOL,
    CheckpointFailure,
    CheckpointPart,
    ErrorKind,
    Evaluation,
    Inventory,
    LogLine,
    LoopStarted,
    Message,
    Profiled,
    RankState,
    Spike,
    StepRecord,
    TrainerError,
    TrainerMessage,
    TrainersReady,
    WorkerFailed,
    WorkerStarted,
)
from everstep.workers.records.run_record import require_config
from everstep.workers.storage.generations import SupersededError
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock

_MAX_ENTRIES_A_REPORT = 5000
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's 700 has it scan each report of thousands of agents, for no garbage


class Controller:
    def __init__(self, settings: ControllerSettings, directives: Directives) -> None:
        self._settings = settings
        self._output = output = Output(settings.config.output)
        config = require_config(output)  # an earlier controller may have skipped a batch
        self._output_lock = OutputLock(output, first=False)
        self._generations = WatchedGenerations(output, config.run_id)
        self._journal = Journal(output, journal_path(output, settings.job_id, settings.epoch), self._generations)
        self._committer = CheckpointCommitter(
            config,
            RetentionPolicy(settings.checkpoints_kept, settings.milestone_every_steps),
            self._generations,
            self._journal,
        )
        self._recorder = StatusRecorder(config, settings, self._journal, self._generations, self._committer.newest_step)
        self._fleet = Fleet(settings)
        self._monitor = Monitor(self._fleet, settings.hang_timeout_seconds)
        self._final_save = FinalSave(self._fleet, self._committer)
        self._resumption = Resumption(config, self._committer, self._generations, self._recorder)
        self._log = JobLog(self._journal, self._recorder)
        self._script = Script(settings, self._recorder)
        self._placing = Placing(directives, self._script.sized)
        self._culprits = Culprits(self._placing, self._recorder, self._journal)
        self._response = Response(
            self._resumption, self._placing, self._culprits, self._recorder, settings.skips_non_finite
        )
        self._requests = Requests(self._fleet, self._committer, self._journal)
        self._spikes = SpikeAnswers(settings.on_spike, output, self._resumption, self._journal)
        self._generation: Generation | None = None
        self._inventories: dict[str, Inventory] = {}
        self._may_be_in_memory = settings.replaces_lost_controller
        self._awaited = self._placing.granted_nodes  # a generation waits for these, and for no newcomer
        self._unreachable: frozenset[str] = frozenset()
        self._inherited: set[str] = set()  # nodes with an earlier controller's agents, which may hold the state
        self._checkpoint_asked_at = 0.0
        self._began_at = time.time()
        self._has_code_succeeded = False
        self._suspends_itself = False
        self._crash: str | None = None

    def brief(self, directives: Directives, cursor: int) -> StatusReport:
        """Called by the service, on another thread."""
        in_use = self._placing.obey(directives, journal_read=cursor)
        crash, status, entries = self._crash, self._recorder.status, self._journal.entries_after(cursor)
        if len(entries) > _MAX_ENTRIES_A_REPORT:
            self._journal.has_new_event.set()  # so that the service comes for the rest at once
            crash = None
            status = status if status.state.is_active else dataclasses.replace(status, state=JobState.RUNNING)
        told = tuple(entries[:_MAX_ENTRIES_A_REPORT])
        slowdowns = tuple(self._placing.slowdowns.items())
        suspends_itself = self._suspends_itself or bool(self._spikes.suspension)
        return StatusReport(status, told, in_use, self._unreachable, slowdowns, suspends_itself, crash)

    def await_event(self) -> None:
        """Called by the service, which then need not ask often."""
        self._journal.has_new_event.wait()
        self._journal.has_new_event.clear()

    def run(self) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            try:
                if self._settings.replaces_lost_controller:
                    self._take_over()
                while self._recorder.status.state.is_active:
                    self._take_turn()
            except SupersededError:
                self._end(JobState.FAILED, f"Another controller has taken over {self._settings.config.output}.")
        except Exception as error:
            self._give_way(error)

    def _take_turn(self) -> None:
        if self._journal.is_superseded:  # by a controller on another cluster, of which no agent here knows
            self._fleet.halt()
            raise SupersededError
        if self._committer.error:
            raise self._committer.error
        if self._settings.failure:
            self._listen(0.05)
            self._go_on(self._wish())
            return
        self._tend_nodes()
        self._listen(0.5 if self._generation else 0.05)
        self._requests.run(self._placing.directives.acts, self._generation, self._recorder.status.step)
        if self._generation:
            self._supervise(self._generation, self._wish())
        if not self._generation:
            self._go_on(self._wish())

    def _give_way(self, error: Exception) -> None:
        """Leaves the agents and their snapshots as a kill would. The service then starts another controller."""
        self._journal.log(LogLine(time.time(), None, f"The controller failed:\n{traceback.format_exc()}"))
        try:
            self._journal.close()
        finally:
            self._crash = f"it raised {error!r}"
            self._journal.has_new_event.set()

    def _take_over(self) -> None:
        self._inherited = self._fleet.adopt()
        self._awaited = set(self._inherited) if self._settings.failure else self._awaited | self._inherited
        self._response.trained_on = devices_of(self._placing.held)
        self._response.failure = self._settings.failure
        if self._settings.how_lost != UPGRADED:
            evidence = {"epoch": self._settings.epoch - 1, "how": self._settings.how_lost}
            diagnosis = Diagnosis(Cause.CRASH, "the job's controller was lost", evidence=evidence)
            self._recorder.fault(diagnosis, time.time())

    def _wish(self) -> DesiredState:
        """With an earlier release's agents, the job is saved and stopped. The service then starts it afresh."""
        wish = self._placing.directives.wish
        if wish is DesiredState.RUN and self._spikes.suspension:
            return DesiredState.SUSPEND
        is_mixed = any(report.protocol != PROTOCOL for report in self._fleet.reports.values())
        return (
            DesiredState.PAUSE
            if is_mixed and wish is DesiredState.RUN and self._settings.replaces_lost_controller
            else wish
        )

    def _tend_nodes(self) -> None:
        in_use = self._placing.nodes_in_use
        self._fleet.keep(self._placing.held, also=in_use | self._inherited)
        self._monitor.links.readmit()
        warm = {node.id for node in self._placing.directives.spares} & self._fleet.ready
        self._recorder.update(spares=tuple(sorted(warm - in_use)))

    def _supervise(self, generation: Generation, wish: DesiredState) -> None:
        if generation.needs_no_other_node:
            self._placing.keep_only(generation.plan)
            self._inherited = set()
        if self._monitor.note_pace(generation):
            self._culprits.judge_pace(generation)
        must_stop = wish is not DesiredState.RUN or self._response.failure
        has_lost_output = self._generations.is_deleted and self._script.needs_output
        if generation.has_finished or wish is DesiredState.CANCEL or has_lost_output:
            self._has_code_succeeded = generation.has_succeeded
            self._halt()
        elif self._script.history.rank_state_devices not in (0, generation.plan.layout.devices):
            self._halt()  # its Loop has found that the state cannot follow
        elif diagnosis := self._monitor.diagnose(generation):
            self._recover(generation, diagnosis)
        elif must_stop and not generation.is_ready:
            self._halt()
        elif self._heed_notices(generation) or must_stop or self._should_move(generation):
            self._stop(generation)
        elif self._is_checkpoint_due(generation):
            self._checkpoint_asked_at = time.monotonic()
            self._fleet.call("signal", {generation.node_ids[0]: [Signal.CHECKPOINT]})

    def _heed_notices(self, generation: Generation) -> bool:
        for notice in self._monitor.notices(generation, self._placing.directives.preempted):
            self._culprits.heed(notice, generation)
        return bool(generation.under_notice)

    def _should_move(self, generation: Generation) -> bool:
        if isinstance(config := self._resumption.config, RunConfig):
            steps_left = config.train.steps - generation.step
            self._placing.note_steps(generation.plan.layout, generation.step_seconds, steps_left)
        if generation.is_stopping or self._placing.should_share_rows_anew(generation.plan):
            return True
        may_grow = self._response.may_grow and self._script.may_restart
        if not self._placing.should_leave(generation.plan, self._fleet.ready, self._unreachable, may_grow):
            return False
        if self._placing.is_leaving_avoided(generation.plan):
            self._recorder.interrupted("It leaves a device that is slow, or whose node has given notice.", time.time())
        return True

    def _go_on(self, wish: DesiredState) -> None:
        if wish is DesiredState.CANCEL:
            self._end(JobState.CANCELLED)
        elif self._generations.is_deleted and self._has_code_succeeded and not self._script.needs_output:
            self._end(JobState.SUCCEEDED)
        elif self._generations.is_deleted:
            advice = "Submit the spec again to train from the first step."
            self._end(JobState.FAILED, f"Its output {self._output.root} was deleted, so no step is saved. {advice}")
        elif (source := self._choose_source()) is None:
            return
        elif self._script.is_spent and wish is not DesiredState.SUSPEND and not self._has_code_succeeded:
            self._end(JobState.FAILED, self._response.failure or self._script.refusal(self._placing.directives))
        elif self._committer.damage and source.state is None:
            advice = f"Restore the file, or remove {self._output.checkpoints} to train again from the first step."
            self._end(JobState.FAILED, f"Every checkpoint is damaged: {self._committer.damage[-1]}. {advice}")
        elif self._response.failure or wish is not DesiredState.RUN or self._is_complete(source):
            self._wind_up(source)
        elif reason := why_state_cannot_follow(self._placing.demand, self._script.history):
            if self._final_save.save(source) and self._final_save.confirm():
                self._suspends_itself = True
                self._end(JobState.SUSPENDED, reason)
        elif self._owes_milestone(source):
            if self._final_save.problem:
                self._recorder.waiting(f"It waits for its output folder: {self._final_save.problem}.")
        elif self._awaited <= self._fleet.ready and time.monotonic() >= self._response.restart_at:
            self._start_or_wait(source)

    def _owes_milestone(self, source: Source) -> bool:
        every = self._settings.milestone_every_steps
        return bool(every and source.step % every == 0 and not self._final_save.save(source))

    def _is_complete(self, source: Source) -> bool:
        config = self._resumption.config
        return source.step >= config.train.steps if isinstance(config, RunConfig) else self._has_code_succeeded

    def _listen(self, timeout_seconds: float) -> None:
        news = self._fleet.listen(timeout_seconds)
        if self._generation and self._generation.meter.is_due(time.monotonic()):
            self._recorder.measure(self._generation, self._fleet.progress(self._generation.number))
        for message in news.messages:
            (self._hear_at_any_cost if self._settings.failure else self._hear)(message)
        self._culprits.remove_idle_gpus(self._generation)
        self._unreachable = self._fleet.unreachable
        self._inherited -= news.lost.keys()
        known = self._placing.granted_nodes | self._fleet.reports.keys() | self._inherited
        self._awaited &= known - news.lost.keys() - self._fleet.cut_off
        if self._generation:
            self._generation.lose(news.lost, news.silent_seconds)
        for node_id, problem in news.problems.items():
            if self._recorder.has_trained:
                self._recorder.unfit_node(node_id, problem)
            else:  # most likely the job's own trouble, which every node has
                self._response.fail(f"On node {node_id[:8]}: {problem}")

    def _hear_at_any_cost(self, message: Message) -> None:
        """This message may be what stopped every earlier controller, and it must not stop the last save."""
        with contextlib.suppress(Exception):
            self._hear(message)
        if isinstance(message, StepRecord):  # a gap in the log is better than a snapshot that may not be used
            self._recorder.furthest_step = max(self._recorder.furthest_step, message.step)

    def _hear(self, message: Message) -> None:
        if isinstance(message, CheckpointPart):
            self._committer.verified_step = self._recorder.verified_step
            self._committer.add_part(message)
        elif isinstance(message, CheckpointFailure):
            self._committer.add_failure(message)
            if message.damaged and self._resumption.distrust_snapshot(message.damaged) and message.corrupt_on:
                self._culprits.blame_host_memory(message.corrupt_on, message.reason)
        elif not isinstance(message, LogLine | GpuReport):
            self._hear_trainer(message)
        elif self._settings.replaces_lost_controller and message.time < self._began_at:
            return  # the earlier controller's news; what still ails a GPU is told again at each launch
        elif isinstance(message, LogLine):
            self._log.add(message)
        else:
            self._journal.log(LogLine(message.time, None, diagnose_gpu(message, None).summary))
            self._culprits.hear(message, self._generation)

    def _hear_trainer(self, message: TrainerMessage) -> None:
        generation = self._generation if self._generation and self._generation.number == message.generation else None
        if generation and isinstance(message, TrainersReady) and not generation.is_ready:
            self._recorder.training(generation, time.time())
            self._checkpoint_asked_at = self._checkpoint_asked_at or time.monotonic()
            self._response.trained_on |= devices_of(generation.plan.nodes)
        if generation:
            generation.hear(message)
        elif isinstance(message, TrainerError) and message.kind is ErrorKind.MISMATCH:
            self._resumption.hear_of_mismatch(message.generation)
        if isinstance(message, Evaluation):
            self._recorder.evaluation(message)
        elif generation and isinstance(message, Spike):
            self._spikes.answer(message)
        elif isinstance(message, Profiled):
            self._requests.hear(message)
        elif isinstance(message, LoopStarted | RankState) and message.generation == self._generations.newest:
            self._script.hear(message)
        elif generation and isinstance(message, WorkerStarted | WorkerFailed):
            self._recorder.worker_news(message)
        elif isinstance(message, StepRecord) and self._recorder.step(message, generation):
            self._response.note_progress()

    def _recover(self, generation: Generation, diagnosis: Diagnosis) -> None:
        noticed_at = time.time()
        diagnosis = self._monitor.investigate(generation, diagnosis)
        self._halt()
        self._response.answer(self._monitor.conclude(generation, diagnosis), generation, noticed_at)

    def _stop(self, generation: Generation) -> None:
        """The ranks agree on their last step, and finish it."""
        if not generation.is_stopping:
            generation.is_stopping = True
            told = generation.node_ids if generation.runs_own_code else generation.node_ids[:1]
            self._fleet.call("signal", {node_id: [Signal.STOP] for node_id in told})

    def _halt(self) -> None:
        self._inventories = self._fleet.halt()
        self._listen(0)
        self._log.flush()
        self._generation = None
        self._recorder.update(workers=())

    def _choose_source(self) -> Source | None:
        """None while a later step may still turn up: a claim would set it aside for good."""
        if self._may_be_in_memory and not self._awaited <= self._fleet.reports.keys():
            return None
        if self._fleet.reports.keys() != self._inventories.keys():
            self._halt()
        cut_off = self._fleet.cut_off
        return self._resumption.choose({node: held for node, held in self._inventories.items() if node not in cut_off})

    def _is_checkpoint_due(self, generation: Generation) -> bool:
        if self._settings.checkpoint_every_steps or not generation.is_ready:
            return False
        devices, seconds_run = generation.plan.layout.devices, time.time() - self._began_at
        interval = checkpoint_interval_seconds(
            self._committer.save_seconds, devices, seconds_run, self._recorder.faults
        )
        return time.monotonic() - self._checkpoint_asked_at >= interval

    def _start_or_wait(self, source: Source) -> None:
        try:
            chosen = self._placing.take(self._fleet.ready & self._inventories.keys())
            # On nodes that have given notice, neither a snapshot nor its copy is safe.
            is_exposed = any(node.id in self._placing.under_notice for node in chosen.nodes)
            if not is_exposed or self._final_save.save(source) or self._final_save.problem:
                self._launch(chosen, source)
        except NoLayoutError as error:
            if self._final_save.save(source) and self._final_save.confirm():
                self._placing.keep_only(None)
                self._inherited = set()
                self._recorder.waiting(f"It waits, with step {source.step} saved: {error}")
        except OSError as error:
            self._response.restart_at = time.monotonic() + 1
            self._recorder.waiting(f"It waits for its output folder, which cannot be written: {error.strerror}.")

    def _launch(self, chosen: Plan, source: Source) -> None:
        every = self._settings.checkpoint_every_steps
        self._generations.check_current()
        with self._script.starting(self._resumption.config, chosen.layout.devices) as config:
            number = self._generations.claim(source.step)
        generation = Generation(number, chosen, source, config, self._recorder.faults)
        if every and source.step % every == 0:
            self._final_save.save(source)
        protection = Protection(True, len(chosen.nodes) > 1, every)  # of a size that only the code knows
        if isinstance(config, RunConfig):
            protection = afford_protection(config.model.architecture, chosen, every, self._settings.replay_every_steps)
        protection = dataclasses.replace(
            protection,
            verification=self._settings.verifies_state,
            milestone_every_steps=self._settings.milestone_every_steps,
            stops_at_spikes=self._spikes.stops_trainers,
            accepted_spike=self._spikes.accepted_batch,
            replays_until_step=source.step + PROBATION_STEPS if self._response.suspects_a_device else 0,
        )
        self._generation, self._awaited, self._may_be_in_memory = generation, set(generation.node_ids), True
        self._recorder.launched(generation, protection)
        launches = generation.launches(protection, self._inventories, self._recorder.verified_step)
        self._recorder.update(workers=generation.workers(self._fleet.call("launch", launches)))

    def _wind_up(self, source: Source) -> None:
        is_saved = self._final_save.save(source) and self._final_save.confirm()
        if self._response.failure and (is_saved or self._final_save.problem):
            self._end(JobState.FAILED, self._response.failure)
        elif is_saved and not self._is_complete(source):
            self._end(JobState.SUSPENDED, RESUME_STARTS_OVER if self._script.is_spent else self._spikes.suspension)
        elif (is_saved and self._has_code_succeeded) or (
            is_saved and (newest := self._committer.newest) and self._final_save.export(newest)
        ):
            self._end(JobState.SUCCEEDED)
        elif self._final_save.export_failure:
            self._end(JobState.FAILED, self._final_save.export_failure)
        elif self._final_save.problem:
            self._recorder.waiting(f"It waits for its output folder: {self._final_save.problem}.")

    def _end(self, state: JobState, reason: str | None = None) -> None:
        self._committer.close()
        saved_step = self._committer.saved_step()
        self._output_lock.release()
        self._recorder.ended(state, reason, saved_step)
