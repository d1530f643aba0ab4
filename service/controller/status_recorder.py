"""Keeps a job's status, records what happens to it as events, and feeds its trackers."""

import contextlib
import dataclasses
import math
import shlex
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import Journal
from everstep.service.controller.messages import ControllerSettings
from everstep.service.controller.runtime import Runtime
from everstep.service.controller.stored_run import StoredRun
from everstep.service.domain.events import QUARANTINED, ROLLED_BACK, SCORES, SKIPPED, STARTS, UPDATED, Cause, Scores
from everstep.service.domain.job_state import Because, JobState, JobStatus, Operation, OperationKind, Stop, Worker
from everstep.service.health.diagnosis import Diagnosis
from everstep.service.health.quarantine import Strike, quarantine_message
from everstep.service.recovery.sources import Tier
from everstep.service.runs import operation_events
from everstep.service.runs.summary import evaluations_of
from everstep.service.scheduler.allocation import Devices, devices_of
from everstep.service.spec.sections import TrackingSpec
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.reports import (
    REWARD_FIGURES,
    Evaluation,
    LogLine,
    RankProgress,
    Recomputed,
    ReferenceProgress,
    StepRecord,
    WorkerFailed,
    WorkerStarted,
)
from everstep.workers.data.batches import data_facts, describe_data
from everstep.workers.data.summary import data_notes
from everstep.workers.state.evaluations import EvalHistory
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import read_last_line

_STEP_LOG_SECONDS = 10
_SHOWN_PROMPT_CHARACTERS = 200
_MOST_STANDBY_EVENTS = 5
_LARGEST_LOSS = 700  # whose exponential a float holds
_TRACKED = (
    *("loss", "grad_norm", "lr", "mfu", "balance_loss", "expert_load", "loss_scale"),
    *("tokens_trained", "z_loss", "router_z_loss", "max_logit", "noise_scale", *REWARD_FIGURES),
)
_TRACKED_BY_NAME = {"source_losses": "source_loss", "weight_norms": "weight_norm", "grad_norms": "grad_norm"}
_GRANTED = "It waits for the nodes that it has been granted to answer."
_TIERS = {Tier.MEMORY: "memory", Tier.PEER: "a peer's copy", Tier.STORAGE: "storage"}


class StatusRecorder:
    def __init__(
        self,
        runtime: Runtime,
        run: StoredRun,
        settings: ControllerSettings,
        journal: Journal,
        generations: Generations,
        checkpoint_step: Callable[[], int],
    ) -> None:
        self._run, self._generations, status = run, generations, settings.status
        self._journal, self._clock, self._output = journal, runtime.clock, runtime.output
        self._checkpoint_step = checkpoint_step
        self._tracked_step = 0
        self._scored_by: set[str] = set()
        self._staging_nodes: set[str] = set()
        self._standby_problems: set[str] = set()
        self._trackers = settings.policy.tracking and runtime.open_trackers(
            settings.policy.tracking,
            settings.withheld_logins,
            settings.name,
            run.config.run_id,
            runtime.output,
            settings.environment | settings.secrets,
            lambda problem: journal.event("tracker_failed", self._tracked_step, problem),
        )
        last = read_last_line(self._output.steps) or {"generation": 0, "step": 0, "loss": None}
        self._last_logged = self._last_evaluated = (last["generation"], last["step"])
        self._last_logged_at = last.get("time", 0)
        self.furthest_step = max(generations.not_rolled_back(last["generation"], last["step"]), checkpoint_step())
        self.verified_step: int = min(last.get("verified_step", self.furthest_step), self.furthest_step)
        loss = last["loss"] if last["step"] == self.furthest_step else None
        self._status = dataclasses.replace(
            status, state=JobState.STARTING, reason=None, workers=(), standbys=0, step=self.furthest_step, loss=loss
        )
        if settings.replaces_lost_controller:  # which may have died before it told of its last one
            self.update(generation=generations.newest)
        if not status.generation and self.furthest_step and isinstance(run.config, RunConfig):
            self._inherit_evaluation()
        self._clock_began: float | None = None
        self._trained_layout = status.layout if status.state is JobState.RECOVERING else None
        self._trained_on: Devices = frozenset()
        self._last_reference = -1, 0, 0
        self._cause: tuple[Because, str] = Because.SERVICE, "Another controller has taken over."  # of the next start
        self._is_rolled_back = self._lacks_devices = self._is_best_saved = False
        self._waits_since: float | None = None
        change = settings.totals.change
        self._inherited_start = change.time if settings.replaces_lost_controller and change.kind in STARTS else None
        self._kept: tuple[bool, bool] | None = None
        self._fault_at: float | None = None
        self._step_logged_at = 0.0
        self.faults = 0
        self.last_fault: Diagnosis | None = None  # since the last launch

    @property
    def status(self) -> JobStatus:
        if self._clock_began is None:
            return self._status
        return dataclasses.replace(self._status, elapsed_seconds=self._clock.time() - self._clock_began)

    def status_given(self, shortage: str | None) -> JobStatus:
        """While the job lacks devices, its reason is the scheduler's."""
        status = self.status
        is_waiting = self._lacks_devices and status.state is JobState.QUEUED
        return dataclasses.replace(status, reason=shortage or _GRANTED) if is_waiting else status

    @property
    def has_trained(self) -> bool:
        return self._trained_layout is not None

    @property
    def runs_user_code(self) -> bool:
        if not isinstance(config := self._run.config, RunConfig):
            return True
        return any(model and model.code_source for model in (config.model, config.teacher))

    def update(self, **changes: Any) -> None:
        self._status = dataclasses.replace(self._status, **changes)

    def measure(self, generation: Generation, progress: Sequence[RankProgress]) -> None:
        self._status = generation.meter.read(self._status, progress, self._clock.monotonic())

    def step(self, record: StepRecord, generation: Generation | None) -> bool:
        """Logs a step once. Returns True if the job has never been this far."""
        # Two nodes tell each step, and a new controller is told again. Ray Train repeats steps within a generation.
        is_repeated_by_code = not isinstance(self._run.config, RunConfig) and record.time > self._last_logged_at
        if (record.generation, record.step) <= self._last_logged and not is_repeated_by_code:
            return False
        self._last_logged, self._last_logged_at = (record.generation, record.step), record.time
        record = generation.meter.completed(record) if generation else record
        self._journal.step(record)
        self._track(record)
        self.verified_step = record.verified_step
        is_new = record.step > self.furthest_step
        self.furthest_step = max(self.furthest_step, record.step)
        seconds = (
            statistics.median(generation.step_seconds) if generation and generation.step_seconds else record.seconds
        )
        self.update(
            step=record.step,
            loss=record.loss,
            grad_norm=record.grad_norm,
            lr=record.lr,
            tokens_trained=record.tokens_trained,
            step_seconds=seconds,
            tokens_per_second=record.tokens / seconds or None,
            mfu=generation.meter.mfu(record.tokens / seconds) if generation else self._status.mfu,
            useful_seconds=self._status.useful_seconds + record.seconds * is_new,
        )
        if not isinstance(self._run.config, RunConfig):
            return is_new
        if record.time - self._step_logged_at >= _STEP_LOG_SECONDS or record.step == self._run.config.train.steps:
            self._step_logged_at = record.time
            text = (
                f"step {record.step}: loss {record.loss:.4f}, gradient norm {record.grad_norm:.3f}, lr {record.lr:.3g}"
            )
            self._journal.log(LogLine(record.time, None, text))
        return is_new

    def evaluation(self, result: Evaluation) -> None:
        if (result.generation, result.step) > self._last_evaluated:
            self._last_evaluated = result.generation, result.step
            is_finite, config = result.loss < _LARGEST_LOSS, self._run.config
            figures = {"loss": result.loss} | (result.rewards or {}) if is_finite else {}
            told = f"{result.loss:.4f}"
            if is_finite and result.rewards:
                told += f", and preference accuracy {result.rewards['reward_accuracy']:.1%}"
            elif is_finite and not (isinstance(config, RunConfig) and config.teacher):
                figures["perplexity"] = math.exp(result.loss)
                told += f", and perplexity {figures['perplexity']:,.2f}"
            self.update(eval_loss=figures.get("loss"), best_step=result.best_step, best_eval_loss=result.best_loss)
            each = ", ".join(f"{name} {loss:.4f}" for name, loss in (result.sets or {}).items())
            message = f"After step {result.step}, held-out loss is {told}." + f" By set: {each}." * bool(each)
            sets = ({"sets": result.sets} if result.sets else {}) | self._best_details()
            self._journal.event("evaluation", result.step, message, **figures, tokens=result.tokens, **sets)
            if self._trackers:
                figures |= {f"{name}/loss": loss for name, loss in (result.sets or {}).items()}
                self._trackers.log(result.step, self._clock.time(), {f"eval/{name}": figures[name] for name in figures})
            if result.samples:
                self._samples(result)

    def _inherit_evaluation(self) -> None:
        """For a new job in an output that has been trained."""
        with contextlib.suppress(InputError):
            if earlier := evaluations_of(self._output):
                last = earlier[max(earlier)]
                best = {name: last.get(name) for name in ("best_step", "best_eval_loss")}
                self.update(eval_loss=last.get("loss"), **best)

    def best(self, history: EvalHistory, is_saved: bool) -> None:
        if history.best_step:
            self._is_best_saved = is_saved
            self.update(best_step=history.best_step, best_eval_loss=history.best_loss)

    def track_with(self, tracking: TrackingSpec | None) -> None:
        if self._trackers and tracking:
            self._trackers.follow(tracking, self._status.step)

    def _samples(self, result: Evaluation) -> None:
        """An event of their own, since others see an evaluation, and not what the model has learnt to say."""
        answers = (f"> {one.prompt[-_SHOWN_PROMPT_CHARACTERS:]}\n{one.text}" for one in result.samples)
        message = "\n".join([f"After step {result.step}, the model writes:", *answers])
        self._journal.event("samples", result.step, message, samples=list(map(vars, result.samples)))
        if self._trackers:
            self._trackers.log_samples(result.step, self._clock.time(), result.samples)

    def reference(self, news: ReferenceProgress) -> None:
        """A long pass gets an event for each tenth."""
        self.update(reference_answers=news.answers)
        if (told := (news.generation, news.step, int(news.share * 10))) > self._last_reference:
            self._last_reference = told
            message = f"The reference pass is {news.share:.0%} done, with {news.answers:,} answers scored."
            if not news.answers:
                message = "The reference pass scores each new answer with the initial weights, before training goes on."
            self._journal.event("reference", news.step, message, share=news.share, answers=news.answers)

    def scores(self, unlogged: Sequence[Scores]) -> None:
        for scores in (one for one in unlogged if one.job not in self._scored_by):
            self._scored_by.add(scores.job)
            if self._trackers:
                self._trackers.log_scores(scores, self._clock.time())
            self._journal.event(SCORES, scores.step, scores.message, job=scores.job, scores=scores.values)

    def worker_news(self, news: WorkerStarted | WorkerFailed) -> None:
        """Records that one of Ray Train's workers has started or failed."""
        workers = {worker.rank: worker for worker in self._status.workers}
        if isinstance(news, WorkerStarted):
            workers[news.rank] = Worker(news.rank, news.node_id, news.device, news.pid, news.rank, 0, 0, 0)
            self.update(workers=tuple(workers.values()))
        elif worker := workers.get(news.rank):
            cause = Cause.CRASH if news.has_died else Cause.USER_ERROR
            summary = f"Ray Train's worker {news.rank} failed: {news.summary}"
            self.finding(Diagnosis(cause, summary, news.rank, worker.node_id), worker.device)

    def launched(self, generation: Generation, cause: tuple[Because, str] | None) -> None:
        protection, self._cause = generation.protection, cause or self._cause
        has_waited = self._status.state in (JobState.QUEUED, JobState.STARTING)
        state = JobState.RECOVERING if self._fault_at and not has_waited else JobState.STARTING
        state = JobState.RUNNING if self._status.state is JobState.RUNNING else state
        if self._status.state is JobState.QUEUED:
            self._event("starting", "Its wait is over, and its trainers are starting.", because=Because.WAIT)
        self.update(state=state, reason=None, generation=generation.number, layout=generation.plan.layout)
        self.last_fault = None
        kept = protection.snapshots, protection.peer_copies or protection.has_replicas
        lacks_copies = len(generation.plan.nodes) > 1 and not kept[1]
        if kept != self._kept and (lacks_copies or not protection.snapshots):
            what, when = (
                ("copies of peers' snapshots", "a lost node") if protection.snapshots else ("snapshots", "a fault")
            )
            self._event("unprotected", f"Host memory cannot hold {what}, so {when} will be recovered from storage.")
        self._kept = kept

    def training(self, generation: Generation, since: float) -> None:
        layout, source = generation.plan.layout, generation.source
        details = {"layout": dataclasses.asdict(layout), "devices": layout.devices, "generation": generation.number}
        details["checkpoint_step"] = self._checkpoint_step()
        resumes_itself = generation.runs_own_code and not source.state
        steps_lost = self._status.step - source.step
        self.update(state=JobState.RUNNING, reason=None, step=source.step + resumes_itself * self._status.step)
        if self._trackers and not resumes_itself:
            self._trackers.rewind(source.step)
        self._clock_began = self._clock_began or since - self._status.elapsed_seconds
        self._tell_of_start(generation, since, details)
        if self._fault_at is not None:
            seconds = max(0.0, since - self._paused_since(self._fault_at, marks_steps=not resumes_itself))
            origin = _TIERS[source.tier] if source.step else "the initial weights"
            message = (
                f"Training again from {origin} after {seconds:.2f} s, with {_count(steps_lost, 'step')} to repeat."
            )
            state: dict[str, Any] = {"source": source.tier, "steps_lost": steps_lost}
            if resumes_itself:  # only its code knows from what
                message, state = f"Its code was started again after {seconds:.2f} s.", dict.fromkeys(state)
            self._event("recovered", message, seconds=seconds, **state, **details)
        self._trained_layout, self._trained_on = layout, devices_of(generation.plan.nodes)
        self._fault_at = self._waits_since = self._inherited_start = None
        self._is_rolled_back = False

    def _tell_of_start(self, generation: Generation, now: float, details: dict[str, Any]) -> None:
        layout, before, step = generation.plan.layout, self._trained_layout, generation.source.step
        where = f"{layout} on {_count(len(generation.plan.nodes), 'node')}"
        if before is None:
            config = self._run.config
            facts = {"data": data_facts(config)} if isinstance(config, RunConfig) else {}
            beginning = f"Resuming after step {step}" if step else "Starting"
            notes = data_notes(config.data.sources) if isinstance(config, RunConfig) else []
            self._event(
                "started", " ".join([f"{beginning} with {where}: {self._scope()}.", *notes]), **details, **facts
            )
            return
        because, why = self._why_it_starts(now)
        details = details | {"because": because, "from_devices": before.devices}
        if layout != before:
            others = (f"{name} {value}" for name, value in vars(layout).items() if value != getattr(before, name))
            change = f"after {before}" if str(before) != str(layout) else f"now with {' and '.join(others)}"
            self._event("resized", f"{why} Going on with {where}, {change}.".lstrip(), **details)
        elif because is not Because.FAULT:  # which `recovered` tells of
            kind = "restarted" if devices_of(generation.plan.nodes) == self._trained_on else "moved"
            self._event(kind, f"{why} Training again with {where}.", **details)

    def _why_it_starts(self, now: float) -> tuple[Because, str]:
        if self._fault_at is not None:
            return Because.FAULT, ""
        if self._waits_since is not None:
            return Because.WAIT, f"Its wait is over, after {now - self._waits_since:,.0f} s."
        return (Because.ROLLBACK, "The run was rolled back.") if self._is_rolled_back else self._cause

    def _paused_since(self, fault_at: float, marks_steps: bool) -> float:
        """A lost controller's trainers may have stopped long before this one came."""
        if self._inherited_start is None or not marks_steps:
            return fault_at
        return min(fault_at, max(self._inherited_start, self._last_logged_at + (self._status.step_seconds or 0)))

    def fault(
        self,
        diagnosis: Diagnosis,
        noticed_at: float,
        device: str | None = None,
        strike: Strike | None = None,
        generation: int | None = None,
    ) -> None:
        """`generation` is the one that the fault has ended."""
        self.faults, self.last_fault = self.faults + 1, diagnosis
        self._interrupted(_sentence(diagnosis.summary), noticed_at - diagnosis.unnoticed_seconds)
        self.finding(diagnosis, device, strike, generation)

    def finding(
        self,
        diagnosis: Diagnosis,
        device: str | None = None,
        strike: Strike | None = None,
        generation: int | None = None,
    ) -> None:
        """Records a fault's event, and leaves the job's state as it is."""
        culprit = {"rank": diagnosis.rank, "node_id": diagnosis.node_id, "device": device}
        optional = {
            "strike": strike and dataclasses.asdict(strike),
            "at_step": diagnosis.step,
            "generation": generation,
        }
        details = culprit | {name: value for name, value in optional.items() if value}
        message = _sentence(diagnosis.summary)
        self._event("fault", message, cause=diagnosis.cause, evidence=dict(diagnosis.evidence), **details)

    def recomputed(self, news: Recomputed) -> None:
        summary = f"{news.summary}, but not when it ran again. Its kernels vary, so no device is blamed"
        self.finding(Diagnosis(Cause.NON_FINITE, summary, evidence={"repeats": False, "recomputed": True}))

    def staged_copies(self, node_id: str, problem: str) -> None:
        if node_id not in self._staging_nodes:
            self._staging_nodes.add(node_id)
            message = f"Node {node_id[:8]} cannot pin host memory, so its GPUs use slower, staged copies: {problem}."
            self._event("staged_copies", message, node_id=node_id)

    def leaves_bad_device(self) -> None:
        reason, is_news = "It leaves a device that is slow, or whose node has given notice.", self._fault_at is None
        self._interrupted(reason, self._clock.time())
        if is_news:
            self._event("leaving", reason, because=Because.FAULT)

    def _interrupted(self, reason: str, since: float) -> None:
        self._fault_at = min(since, self._fault_at or since)
        self.update(state=JobState.RECOVERING, reason=reason)

    def trained_until(self, moment: float) -> None:
        """The job went on training after an interruption's cause, so its pause begins only now."""
        self._fault_at = self._fault_at and max(self._fault_at, moment)

    def no_standby(self, why: str) -> None:
        if why not in self._standby_problems and len(self._standby_problems) < _MOST_STANDBY_EVENTS:
            self._standby_problems.add(why)
            self._event("no_standby", f"A standby trainer is not fully warm, so a recovery may take longer: {why}.")

    def skipped(self, step: int, batch: int, why: str) -> None:
        message = f"Batch {batch} is left out for good, as {why}. Step {step} gets the next."
        self._event(SKIPPED, message, batch=batch)

    def rolled_back(self, step: int, message: str, **details: Any) -> None:
        from_step = self._status.step
        self.furthest_step, self.verified_step = step, min(step, self.verified_step)
        self._status, self._is_rolled_back = self._status.rolled_back_to(step), True
        self.update(generation=self._generations.newest)
        self._event(ROLLED_BACK, message, **details, from_step=from_step, checkpoint_step=self._checkpoint_step())

    def amended(self, operation: Operation, at_step: int, notices: Sequence[str] = ()) -> None:
        if operation.kind is OperationKind.ROLLBACK:
            message, details = operation_events.of_rollback(operation, at_step - 1)
            self.rolled_back(at_step - 1, message, **details)
        else:
            message, details = operation_events.of_update(operation, at_step)
            self._event(UPDATED, message, **details)
        for notice in notices:
            self._event("notice", notice)

    def wake_service(self) -> None:
        self._journal.has_new_event.set()

    def waiting(self, reason: str) -> None:
        """For its output."""
        if (self._status.state, self._status.reason) != (JobState.QUEUED, reason):
            self._wait(reason, Because.STORAGE)

    def lacks_devices(self, reason: str) -> None:
        if not (self._lacks_devices and self._status.state is JobState.QUEUED):
            self._wait(reason, Because.SCHEDULER)

    def _wait(self, reason: str, because: Because) -> None:
        has_stopped, self._lacks_devices = self._status.state is not JobState.QUEUED, because is Because.SCHEDULER
        self._waits_since = self._waits_since or self._clock.time()
        self.update(state=JobState.QUEUED, reason=reason)
        self._event("waiting", reason, because=because, unasked=has_stopped)

    def quarantined(self, culprit: Strike, fault: Diagnosis, strikes: int) -> None:
        message = quarantine_message(culprit, fault, strikes)
        place = {"node_id": culprit.node_id, "device": culprit.device}
        self._event(QUARANTINED, message, **place, after=fault.cause, generation=self._status.generation)

    def unfit_node(self, node_id: str, problem: str) -> None:
        self._event("node_unfit", f"Node {node_id[:8]} is left out: {problem}", node_id=node_id)

    def ended(self, state: JobState, reason: str | None, saved_step: int | None, stop: Stop | None) -> None:
        """Records the job's end. `saved_step` is None if the output cannot be read."""
        saved = f"Step {saved_step} is saved." if saved_step else "No step is saved."
        has_model = isinstance(self._run.config, RunConfig)
        saved = saved if saved_step or has_model else "Everstep holds none of its state."
        saved = "Its output cannot be read." if saved_step is None else saved
        if stop:
            kind = "waiting" if stop.requeues and state is JobState.SUSPENDED else state.value
            is_unasked = not stop.user and state is JobState.SUSPENDED and self._status.state is not JobState.QUEUED
            message = f"{stop.message} {reason or saved}".lstrip()
            self._event(kind, message, because=stop.because, user=stop.user, unasked=is_unasked)
        elif state is JobState.SUCCEEDED:
            self._event(state.value, self._outcome(), **self._best_details())
        else:
            self._event(state.value, reason or f"{'Stopped' if state is JobState.SUSPENDED else 'Cancelled'}. {saved}")
        if self._trackers:
            self._trackers.close()
        self._journal.close()
        self._status, self._clock_began = dataclasses.replace(self.status, state=state, reason=reason, workers=()), None
        self._journal.has_new_event.set()

    def _outcome(self) -> str:
        if not isinstance(config := self._run.config, RunConfig):
            script = self._status.script
            left = f" It left its loop at step {script.ended_at}, and trains on only if its script or env changes."
            return "Its code has ended." + left * script.has_left_loop
        status, sentences = self._status, [f"The model is in {self._output.model}."]
        if status.step < config.train.steps and (rule := config.train.early_stopping(status.step)):
            waited = f"held-out loss had not improved in {_count(rule.patience, 'evaluation')}"
            sentences.insert(0, f"It stopped early, after step {status.step} of {config.train.steps}, as {waited}.")
        if status.best_step not in (None, status.step):
            last = f", against {status.eval_loss:.4f} at the end" if status.eval_loss is not None else ""
            sentences += [f"Held-out loss was lowest after step {status.best_step}: {status.best_eval_loss:.4f}{last}."]
            command = f"everstep export {shlex.quote(str(self._output.root))} DEST --step best"
            sentences += [f"`{command}` gives that model." if self._is_best_saved else "That step has no checkpoint."]
        return " ".join(sentences)

    def _best_details(self) -> dict[str, Any]:
        status = self._status
        return {"best_step": status.best_step, "best_eval_loss": status.best_eval_loss} if status.best_step else {}

    def _track(self, record: StepRecord) -> None:
        if self._trackers:
            self._tracked_step = record.step
            figures = (record.metrics or {}) | {name: getattr(record, name) for name in _TRACKED}
            figures["tokens_per_second"] = record.tokens / record.seconds or None
            known = {f"train/{name}": value for name, value in figures.items() if value is not None}
            for field, group in _TRACKED_BY_NAME.items():
                known |= {f"{group}/{name}": value for name, value in (getattr(record, field) or {}).items()}
            self._trackers.log(record.step, record.time, known)

    def _event(self, kind: str, message: str, **details: Any) -> None:
        self._journal.event(kind, self._status.step, message, **details)

    def _scope(self) -> str:
        if not isinstance(config := self._run.config, RunConfig):
            return config.ray_train or shlex.join(config.command)
        shape = config.model.architecture
        trained = f", of which {'LoRA' if shape.lora else 'it'} trains {shape.trained_count():,},"
        trained *= shape.trained_count() != shape.parameter_count()
        return f"{describe_data(config)}, {shape.parameter_count():,} parameters{trained} in {config.train.precision}"


def _sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
