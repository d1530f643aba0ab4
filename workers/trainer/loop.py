"""The training loop."""

import dataclasses
import functools
import math
import time

import torch

from everstep.workers.contract.config import RunConfig, learning_rate
from everstep.workers.contract.launch import PROBATION_STEPS, Launch, Protection
from everstep.workers.contract.link import InMemory, Signal
from everstep.workers.contract.reports import (
    Evaluation,
    Group,
    Phase,
    Recomputed,
    ReferenceProgress,
    Spike,
    StagedCopies,
    StepRecord,
    TrainerFinished,
    TrainerMessage,
    TrainersReady,
    Trial,
)
from everstep.workers.data.batches import Batches, batch_of_step, without_batch_of
from everstep.workers.kernels.host_memory import pinning_failures
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.offload import allocate_state
from everstep.workers.state.sharding import EVALUATIONS, LOSS_SCALE, RECENT_STEPS, RUNNING_TOTALS, state_of
from everstep.workers.state.snapshot import SlotMap
from everstep.workers.trainer.agent_link import Link
from everstep.workers.trainer.agreement import Agreement, Votes, agree
from everstep.workers.trainer.changes import Changes
from everstep.workers.trainer.evaluation import EvalWatch, evaluate
from everstep.workers.trainer.micro_batches import Counts, Share
from everstep.workers.trainer.optim.optimizer import AdamW, Optimizer
from everstep.workers.trainer.reference import ReferencePass
from everstep.workers.trainer.resilience.copiers import CudaCopier, HostCopier
from everstep.workers.trainer.resilience.drills import DrillableEngine
from everstep.workers.trainer.resilience.replay import Pass, Replayer
from everstep.workers.trainer.resilience.restore import restore
from everstep.workers.trainer.resilience.snapshotter import Snapshotter
from everstep.workers.trainer.resilience.spikes import LEVEL_STEPS, Excess, SpikeWatch, suspect_rows
from everstep.workers.trainer.resilience.verification import StateGuard
from everstep.workers.trainer.samples import write_samples
from everstep.workers.trainer.shares import Shares
from everstep.workers.trainer.telemetry.device_time import DeviceClock, mark_cuda_stream
from everstep.workers.trainer.telemetry.figures import StepFigures
from everstep.workers.trainer.telemetry.gauges import Gauges
from everstep.workers.trainer.telemetry.profiling import Profiler


class Trainer:
    def __init__(self, launch: Launch, mesh: Mesh, link: Link) -> None:
        mesh.progress.enter(Phase.LOADING)
        self._launch = launch
        self._train, self._protection = launch.run.train, launch.protection
        self._has_told_of_staging, self._reports = False, mesh.rank in launch.reporting_ranks
        self._mesh = mesh
        self._link = link
        self._batches = Batches.of_run(launch.run)
        shape, on_gpu = launch.run.model.architecture, mesh.device.type == "cuda"
        self._engine = engine = DrillableEngine(launch.run, mesh, link)
        self._reference = ReferencePass(launch.run, engine, mesh)
        self._shares = Shares(launch.run, self._batches, mesh, self._reference.table)
        self._optimizer: Optimizer = AdamW(engine, launch.run, mesh)
        recent_steps = allocate_state(RECENT_STEPS.size, torch.float32, mesh).zero_().view(RECENT_STEPS.shape)
        self._spikes = SpikeWatch(launch.run, recent_steps)
        totals = allocate_state(RUNNING_TOTALS.size, torch.float32, mesh).zero_()
        self._figures = StepFigures(launch.run, engine, self._batches, mesh, launch.norms_every_steps, totals)
        evaluations = allocate_state(EVALUATIONS.size, torch.float32, mesh).zero_()
        self._evaluations, self._may_be_last = EvalWatch(evaluations), False
        self._changes = Changes(launch.generation, mesh, link)
        self._profiler = Profiler(launch, mesh, link)
        state = state_of(shape, launch.layout, mesh.rank)
        # All that a resume needs but the step.
        self._state = self._optimizer.state() | {
            LOSS_SCALE.name: engine.loss_scale.state,
            RECENT_STEPS.name: recent_steps,
            RUNNING_TOTALS.name: totals,
            EVALUATIONS.name: evaluations,
        }
        names = [held.piece.name for held in state]
        self._guard = StateGuard(lambda: [self._state[name] for name in names], names, launch.protection.verification)
        self._replayer = Replayer(engine, self._guard, mesh, shape)
        self._verified_step = launch.verified_step
        copier = CudaCopier(mesh.device) if on_gpu and launch.layout.offload == "none" else HostCopier()
        self._snapshotter = Snapshotter(launch, mesh.rank, link, copier, functools.cache(lambda: SlotMap(state)))
        self._gauges = Gauges(mesh.device, self._train.precision)
        self._take_compute_seconds = mesh.progress.take_busy_seconds
        if on_gpu:
            mark = functools.partial(mark_cuda_stream, timed=True)
            clock = DeviceClock(engine.timed_modules, engine.timed_share, mark)
            self._take_compute_seconds = clock.take_seconds

    def load(self, in_memory: InMemory) -> None:
        engine = self._engine
        restore(self._launch, self._mesh, self._state, engine.shards.frozen, in_memory, engine.teacher_parts)
        self._evaluations.resume(self._launch.run, self._launch.resume_step, self._mesh)
        self._guard.accept_change()
        self._replayer.note_frozen_weights()
        self._figures.resume(self._launch.resume_step)
        with self._mesh.progress.waiting(Group.WORLD):
            self._mesh.world.all_reduce(torch.ones(1, device=self._mesh.device)).item()
        self._tell(TrainersReady(self._launch.generation, time.time()))

    def train(self) -> None:
        progress = self._mesh.progress
        step = self._launch.resume_step
        is_final = self._is_last(step) or not self._complete_reference(step + 1)
        if step == 0 and not is_final:
            self._evaluate(0)
        self._step_began = time.monotonic()
        while step < self._train.steps and not is_final:
            step += 1
            if change := self._changes.take_due(step):
                self._follow(change.config, change.protection, change.norms_every_steps)
            if not self._complete_reference(step):
                break
            self._may_be_last = step == self._train.steps or self._evaluations.may_stop_after(self._train, step)
            self._profiler.before_step()
            progress.begin_step(step)
            share = self._shares.of_step(step)
            agreed = self._compute(step, share)
            self._changes.count(agreed.votes)
            if not self._stops_at_spike(step, agreed):
                self._apply(step, share, agreed)
                is_final = self._keep_safe(step, agreed.votes)
                self._profiler.after_step(is_final)
            else:
                is_final, step = not self._skips_batch(step, agreed.votes), step - 1
        progress.enter(Phase.FINISHED)
        # With a change to come, the next generation decides.
        stops_early = self._evaluations.stops_after(self._train, step) and not self._changes.is_pending
        self._link.send(TrainerFinished(self._launch.generation, self._mesh.rank, stops_early))

    def _apply(self, step: int, share: Share, agreed: Agreement) -> None:
        self._mesh.progress.enter(Phase.UPDATING)
        lr = learning_rate(self._train, step)
        self._optimizer.update(step, lr, self._train.optimizer_phase(step), agreed.terms, agreed.grad_norm)
        if balance := self._engine.balance:
            balance.move_biases(self._engine.shards.trained, agreed.sums["balance"])
        self._spikes.remember(step, agreed.loss, agreed.grad_norm)
        self._figures.count(agreed)
        self._guard.accept_change()
        if self._is_sampled(step):
            self._mesh.progress.enter(Phase.COMPUTING)
            self._replayer.confirm_sample(step, share, self._protection.sample_passes)
            self._verified_step = step
        # Before the snapshot, so that no state can be resumed whose step is missing from the log.
        self._report(step, lr, agreed)

    def _keep_safe(self, step: int, votes: Votes) -> bool:
        """Returns whether the generation ends with this step."""
        is_final = votes.stop or self._is_last(step) or self._changes.end_generation_at(step)
        is_asked_for, goes_past = self._protection.is_milestone(step), self._protection.goes_past_milestones
        if (is_milestone := is_asked_for or self._is_saved_as_best(step)) and not is_final:
            self._mesh.progress.enter(Phase.WAITING)
            is_final = not self._snapshotter.wait_for_milestone() or (is_asked_for and not goes_past)
        self._mesh.progress.enter(Phase.SNAPSHOTTING)
        self._snapshotter.after_step(step, self._guard, votes, is_final, self._is_tested(step), is_milestone)
        if is_milestone and not (is_final or goes_past):  # a best step, whose snapshot needs the room of the next
            self._snapshotter.settle()
            self._mesh.progress.enter(Phase.WAITING)
            self._snapshotter.wait_for_milestone()
        return is_final

    def _skips_batch(self, step: int, votes: Votes) -> bool:
        """After a spike, the controller stores the skip of the step's batch, or has the generation end before it."""
        self._mesh.progress.enter(Phase.WAITING)
        if self._link.wait_for(Signal.SKIP_STORED, Signal.SKIP_REFUSED) is Signal.SKIP_REFUSED or votes.stop:
            self._mesh.progress.enter(Phase.SNAPSHOTTING)
            self._snapshotter.before_stop(step - 1, self._guard, votes)
            return False
        self._snapshotter.repeat_step(votes)
        config = dataclasses.replace(self._launch.run, data=without_batch_of(self._launch.run.data, step))
        self._follow(config, self._protection, self._launch.norms_every_steps)
        return True

    def _follow(self, config: RunConfig, protection: Protection, norms_every_steps: int) -> None:
        if config.data != self._launch.run.data:
            self._batches = Batches.of_run(config)
        until_step = self._protection.replays_until_step
        self._train, self._protection = config.train, dataclasses.replace(protection, replays_until_step=until_step)
        self._launch = dataclasses.replace(
            self._launch, config=config, protection=protection, norms_every_steps=norms_every_steps
        )
        self._snapshotter.follow(self._launch)
        self._guard.follow(protection.verification)
        self._shares = Shares(config, self._batches, self._mesh, self._reference.table)
        self._spikes = SpikeWatch(config, self._spikes.state)
        self._engine.follow(config)
        self._figures.follow(config, self._batches, norms_every_steps)

    def _complete_reference(self, step: int) -> bool:
        """For DPO and KTO, before the first step and after a change. Returns False if the generation ends instead."""
        if not self._reference.is_due(self._launch.run):
            return True
        self._snapshotter.settle()
        must_stop = functools.partial(self._link.take_signal, Signal.STOP)
        tell = functools.partial(ReferenceProgress, self._launch.generation, step - 1)
        is_complete = self._reference.run(
            self._launch.run, self._shares, step, must_stop, lambda *now: self._tell(tell(*now))
        )
        if not is_complete:
            nothing = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
            votes = agree(self._mesh, nothing, nothing, Counts(), self._snapshotter.vote()).votes
            self._mesh.progress.enter(Phase.SNAPSHOTTING)
            self._snapshotter.before_stop(step - 1, self._guard, votes)
        self._step_began = time.monotonic()
        self._take_compute_seconds()  # which are not the next step's
        return is_complete

    def _compute(self, step: int, share: Share) -> Agreement:
        """Leaves the step's gradients, and raises unless they may be applied."""
        self._mesh.progress.enter(Phase.COMPUTING)
        self._engine.samples_noise = self._figures.samples_noise_at(step)
        first, agreed = self._make_pass(step, share, None)
        overflow = agreed.why_not_finite(step) if first.gradient_sums is None else None
        if overflow:  # it may be the kernel's own. Replays have deterministic ones, and can name a device that errs
            self._protection = dataclasses.replace(self._protection, replays_until_step=step + PROBATION_STEPS)
            first, agreed = self._make_pass(step, share, agreed.votes)
        if summary := agreed.why_not_finite(step):
            raise self._replayer.explain_non_finite(step, summary, share, first)
        if self._is_replayed(step):
            self._replayer.confirm(step, share, first)
        if self._is_replayed(step) or not self._protection.replay_every_steps:
            self._verified_step = step
        if overflow and self._mesh.rank == 0:
            self._link.send(Recomputed(self._launch.generation, step, overflow))
        return agreed

    def _make_pass(self, step: int, share: Share, votes: Votes | None) -> tuple[Pass, Agreement]:
        """In fp16, as often as its gradients overflow."""
        made = self._replayer.run(share, to_be_confirmed=self._is_replayed(step))
        sums = made.loss_sum, made.squared_norm, share.counts
        figures = self._figures.sums(step, share), self._engine.losses.max_logit
        agreed = agree(self._mesh, *sums, votes or self._changes.vote(self._snapshotter.vote(), step), *figures)
        if math.isfinite(agreed.loss) and not math.isfinite(agreed.grad_norm) and self._engine.loss_scale.lower():
            self._guard.accept_change()
            return self._make_pass(step, share, agreed.votes)
        return made, agreed

    def _is_replayed(self, step: int) -> bool:
        return self._is_tested(step) and not self._is_sampled(step)

    def _is_sampled(self, step: int) -> bool:
        return self._protection.is_sampled(step) and not self._is_milestone(step)

    def _is_tested(self, step: int) -> bool:
        return self._protection.next_replay(step) == step or (
            self._protection.replay_every_steps is not None and self._is_milestone(step)
        )

    def _is_last(self, step: int) -> bool:
        return step >= self._train.steps or self._evaluations.stops_after(self._train, step)

    def _is_milestone(self, step: int) -> bool:
        return self._may_be_last or self._protection.is_milestone(step)

    def _is_saved_as_best(self, step: int) -> bool:
        return self._protection.keeps_best and self._evaluations.is_best(step)

    def _stops_at_spike(self, step: int, agreed: Agreement) -> bool:
        excess, protection = self._spikes.check(step, agreed.loss, agreed.grad_norm), self._protection
        if not excess or (batch := batch_of_step(self._launch.run.data, step)) == protection.accepted_spike:
            return False
        losses, trial = self._engine.row_losses(), self._try_ordinary_batch(step, excess)
        # Damaged weights spike on, and a user who has resumed from the first such step has chosen to train on.
        follows_accepted = protection.accepted_spike and 0 < batch - protection.accepted_spike <= LEVEL_STEPS
        stops = protection.stops_at_spikes and not (trial.blames_weights and follows_accepted)
        if excess.figure == "grad_norm" and not stops:  # the trial has overwritten the gradients
            self._make_pass(step, self._shares.of_step(step), agreed.votes)
        if self._mesh.rank == 0:
            rows = () if trial.blames_weights else suspect_rows(self._launch.run, self._batches, step, losses)
            found = self._launch.generation, step, batch, excess.figure, excess.value, excess.usual
            self._link.send(Spike(*found, rows=rows, is_applied=not stops, trial=trial))
        return stops

    def _try_ordinary_batch(self, step: int, excess: Excess) -> Trial:
        """Tells bad data from damaged weights, on which a batch that was ordinary a few steps ago spikes too."""
        earlier, then = self._spikes.ordinary_step(step, excess)
        engine, share = self._engine, self._shares.of_step(earlier)
        if excess.figure == "loss":
            loss_sum = engine.evaluate(share)
            now = agree(self._mesh, loss_sum, torch.zeros_like(loss_sum), share.counts, Votes()).loss
        else:
            sums = engine.forward_backward(share), engine.squared_gradient_norm()
            now = agree(self._mesh, *sums, share.counts, Votes()).grad_norm
        return excess.trial(batch_of_step(self._launch.run.data, earlier), then, now)

    def _evaluate(self, step: int) -> Evaluation | None:
        """If that is due."""
        every = self._train.eval_every_steps
        if not every or (step % every and step != self._train.steps):
            return None
        self._mesh.progress.enter(Phase.EVALUATING)
        result = evaluate(self._engine, self._shares, self._mesh, self._launch.generation, step)
        samples = write_samples(self._engine, self._launch.run, self._mesh, self._reports)
        result = dataclasses.replace(result, samples=samples)
        self._take_compute_seconds()  # which are not the next step's
        if step:
            self._guard.verify()  # or accepting the next change would hide any other
            result = self._evaluations.count(self._train, result)
            self._guard.accept_change()
        self._tell(result)
        return result

    def _report(self, step: int, lr: float, agreed: Agreement) -> None:
        seconds, compute_seconds = time.monotonic() - self._step_began, self._take_compute_seconds()
        gauges, scale = self._gauges, self._engine.loss_scale
        self._mesh.progress.show_usage(gauges.peak_memory_bytes(), gauges.peak_flops, gauges.utilisation())
        if step > self._launch.resume_step + 1:  # the first also connects and allocates
            self._mesh.progress.count_step(seconds, compute_seconds, self._figures.load(agreed))
        held_out, self._step_began = self._evaluate(step), time.monotonic()
        record = StepRecord(
            step=step,
            batch=batch_of_step(self._launch.run.data, step),
            time=time.time(),
            loss=agreed.loss,
            grad_norm=agreed.grad_norm,
            lr=lr,
            tokens=agreed.tokens,
            generation=self._launch.generation,
            seconds=seconds,
            verified_step=self._verified_step,
            eval_loss=held_out.loss if held_out else None,
            eval_losses=held_out.sets if held_out else None,
            eval_rewards=held_out.rewards if held_out else None,
            milestone=self._protection.is_milestone(step) or None,
            best=self._is_saved_as_best(step) or None,
            loss_scale=scale.value if scale.is_used else None,
            **self._figures.of_step(step, agreed),
        )
        self._tell(record)
        if pinning_failures and not self._has_told_of_staging:
            self._has_told_of_staging = True
            self._link.send(StagedCopies(self._launch.generation, self._mesh.rank, pinning_failures[0]))

    def _tell(self, message: TrainerMessage) -> None:
        if self._reports:
            self._link.send(message)
