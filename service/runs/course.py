"""Follows a spec through its changes: each one's batch size, length and learning rate.

The course is always worked out from step 1, so it is the same whenever the entries were added.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from everstep.service.runs.objectives import choose_objective
from everstep.service.spec.changes import (
    BATCH_SIZE,
    EARLY_STOPPING,
    OF_OPTIMIZER,
    WARMUP,
    Stage,
    at_step,
    check_begins_in_time,
    check_ends_after,
    stages,
)
from everstep.service.spec.data_sources import TRAIN
from everstep.service.spec.fields import in_steps
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.workers.contract.config import (
    CoolDown,
    EarlyStopping,
    Fork,
    OptimizerPhase,
    RatePhase,
    Schedule,
    StoppingPhase,
    WarmupStart,
)
from everstep.workers.contract.data_config import DataConfig, ShortStep, SizePhase
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.row_tokens import row_tokens_until, rows_until
from everstep.workers.data.run_rows import RunRows, RunTokens
from everstep.workers.data.timetable import Timetable, rows_of_epochs, superseded, until_step

_LR_ON_PREFERENCES, _LR_OF_ADAPTERS_ON_PREFERENCES = 1e-6, 1e-5  # as TRL advises
_LR_FROM_RANDOM = 6e-4
_LR_FROM_PRETRAINED = 2e-5
_LR_OF_ADAPTERS = 2e-4
_MAX_WARMUP_STEPS = 2000
_FROM_ZERO = WarmupStart()


@dataclass(frozen=True)
class Course:
    data: DataConfig
    rates: tuple[RatePhase, ...]


def course_of(
    spec: JobSpec, data: DataConfig, fork: Fork | None, tokens: RunTokens, past: Sequence[RatePhase] = ()
) -> Course:
    """`data` has all sources and mixtures. Of the changes before a fork, only the values that they leave count."""
    data = replace(data, sizes=(first_size(spec.train),), short_steps=(), row_limit=None)
    data = _from_fork(data, fork) if fork else data
    forked_at = fork.step if fork else 0
    lengths: list[int] = []
    for stage in stages(spec):
        step, is_checked = stage.first_step, bool(lengths) and stage.first_step > forked_at
        with at_step(step) if lengths else contextlib.nullcontext():
            if is_checked and not (fork and step == forked_at + 1):
                check_begins_in_time(step, lengths[-1])
                data = _keeping_short_step(data, lengths[-1]) if step > lengths[-1] else data
            if BATCH_SIZE in stage.changed:
                data = replace(data, sizes=(*data.sizes, SizePhase(step, stage.train.global_batch_size)))
            data, steps = _with_length(_with_head_starts(data, step, tokens), stage, fork, is_checked)
            lengths.append(steps)
    if fork:
        check_outlasts_parent(lengths[-1], fork.step)
    _check_caps_allow(data, forked_at, lengths[-1])
    return Course(data, rates_of(spec, lengths, fork, past))


def rates_of(
    spec: JobSpec, lengths: Iterable[int], fork: Fork | None, past: Sequence[RatePhase] = ()
) -> tuple[RatePhase, ...]:
    """`lengths` has the run's length in each stage.

    The `past` phases have been trained. Their warm-ups stay, since in format 3 no change started one.
    """
    lr = auto_lr(spec)
    past_starts = {phase.first_step: phase.warmup_start for phase in past}
    rates: list[RatePhase] = []
    for stage, steps in zip(stages(spec), lengths, strict=False):
        step = stage.first_step
        warmup, start = (fork.warmup_steps, fork.warmup_start) if fork else (None, _FROM_ZERO)
        if rates and step > (fork.step if fork else 0):
            warmup = None if WARMUP in stage.changed else rates[-1].warmup_steps
            start = past_starts.get(step) or _warmup_start(stage, rates[-1], fork)
        with at_step(step) if rates else contextlib.nullcontext():
            rates.append(rate_phase(stage.train, step, steps, lr, warmup, fork.cool_down if fork else None, start))
    return tuple(rates)


def outline_of(spec: JobSpec) -> DataConfig:
    """The spec's batch sizes and sequence length, which need no data to be read."""
    resized = (stage for stage in stages(spec) if BATCH_SIZE in stage.changed)
    sizes = first_size(spec.train), *(SizePhase(one.first_step, one.train.global_batch_size) for one in resized)
    return DataConfig((), spec.data.seq_len, 0, None, sizes=sizes)


def expected_steps(spec: JobSpec, fork: Fork | None, sizes: Sequence[tuple[int, float | None]] = ()) -> int | None:
    """The run's length, before its data is read. One in epochs needs each source's rows and `max_epochs`."""
    train, data = stages(spec)[-1].train, outline_of(spec)
    if train.steps or train.tokens:
        return train.steps or _steps_for_tokens(data, fork, train.tokens or 0)
    return _unskipped(data).steps_for(_rows_in_epochs(train, sizes)) if sizes and not fork else None


def _steps_for_tokens(data: DataConfig, fork: Fork | None, tokens: int) -> int:
    since = fork.step if fork else 0
    rows = ceil_div(tokens - row_tokens_until(data, fork, since), data.seq_len)
    return _unskipped(data).steps_for(max(0, rows_until(data, since) + rows))


def _warmup_start(stage: Stage, before: RatePhase, fork: Fork | None) -> WarmupStart:
    """A change that gives the warm-up a length starts another one, unless one is under way."""
    last = stage.first_step - 1
    if stage.changed.get(WARMUP) in (None, 0, "auto") or last < max(1, before.warmup_end):
        return before.warmup_start
    return WarmupStart(last, fork.lr if fork and fork.lr is not None and last == fork.step else before.rate(last))


def optimizer_phases(spec: JobSpec) -> tuple[OptimizerPhase, ...]:
    trains = ((one.first_step, one.train) for one in stages(spec) if one.changed.keys() & OF_OPTIMIZER)
    return tuple(
        OptimizerPhase(
            step, one.betas, one.eps, one.weight_decay, one.clip_grad_norm or None, one.z_loss, one.router_z_loss
        )
        for step, one in trains
    )


def stopping_phases(spec: JobSpec) -> tuple[StoppingPhase, ...]:
    given = (one for one in stages(spec) if EARLY_STOPPING in one.changed or one.train.early_stopping)
    rules = ((one.first_step, one.train.early_stopping) for one in given)
    return tuple(
        StoppingPhase(step, EarlyStopping(rule.patience, rule.min_delta) if rule else None) for step, rule in rules
    )


def auto_lr(spec: JobSpec) -> float:
    """The spec's objective is resolved."""
    pretrained, has_lora = spec.model.init == "pretrained", spec.model.lora is not None
    if choose_objective(spec).is_preference:
        return _LR_OF_ADAPTERS_ON_PREFERENCES if has_lora else _LR_ON_PREFERENCES
    return _LR_OF_ADAPTERS if has_lora else _LR_FROM_PRETRAINED if pretrained else _LR_FROM_RANDOM


def rate_phase(
    train: TrainSpec,
    first_step: int,
    steps: int,
    lr_if_auto: float,
    warmup_if_auto: int | None = None,
    cool_down: CoolDown | None = None,
    start: WarmupStart = _FROM_ZERO,
) -> RatePhase:
    lr = lr_if_auto if train.lr == "auto" else train.lr
    if train.min_lr != "auto" and train.min_lr > lr:
        raise InputError(f"train.min_lr is {train.min_lr:g}, above train.lr of {lr:g}. Lower it, or leave it at auto.")
    min_lr = lr / 10 if train.min_lr == "auto" else train.min_lr
    warmup = (
        min(_MAX_WARMUP_STEPS, steps // 20) if train.warmup_steps == "auto" else in_steps(train.warmup_steps, steps)
    )
    if isinstance(train.warmup_steps, str) and warmup_if_auto is not None:  # a later length does not stretch it
        warmup = warmup_if_auto
    decay_after = cool_down.after_step if cool_down else 0
    room = max(0, steps - max(start.step + warmup, decay_after))
    auto_decay = min(room, ceil_div(steps, 5)) if train.schedule is Schedule.WSD else room
    decay = auto_decay if train.decay_steps == "auto" else train.decay_steps
    decays_at_once = start.step + warmup <= decay_after and (train.schedule is not Schedule.WSD or decay >= room)
    if cool_down and decays_at_once and lr == cool_down.parent_lr:
        lr, min_lr = cool_down.rate, min(min_lr, cool_down.rate)
    return RatePhase(first_step, steps, lr, train.schedule, warmup, decay, min_lr, decay_after, train.wsd_decay, start)


def first_size(train: TrainSpec) -> SizePhase:
    if (ramp := train.batch_ramp) is None:
        return SizePhase(1, train.global_batch_size)
    if ramp.start > train.global_batch_size:
        raise InputError(
            f"train.batch_ramp.start is {ramp.start}, more than train.global_batch_size of "
            f"{train.global_batch_size}, to which it rises. Lower it."
        )
    return SizePhase(1, train.global_batch_size, ramp.start, ramp.steps)


def check_outlasts_parent(steps: int, forked_at: int) -> None:
    if steps <= forked_at:
        raise InputError(
            f"train.steps, train.epochs or train.tokens ends the run by step {forked_at}, where it is forked. Each "
            f"counts the parent's steps too. Set train.steps to at least {forked_at + 1}."
        )


def _unskipped(data: DataConfig) -> Timetable:
    return Timetable(replace(data, skip=()))


def _with_head_starts(data: DataConfig, step: int, tokens: RunTokens) -> DataConfig:
    """Sets the head starts of the sources that begin at that step, and go on with the epoch of others."""
    if not any(source.follows for source in data.sources):
        return data
    rows = RunRows(tokens, replace(data, skip=(), row_limit=None))
    sources = (
        replace(source, head_start_rows=rows.epochs(at).head_start)
        if source.follows and data.first_step_of(at) == step
        else source
        for at, source in enumerate(data.sources)
    )
    return replace(data, sources=tuple(sources))


def _regrouped_rows(data: DataConfig, step: int) -> int:
    """What sources gave before others took their documents over, less what those count as having given."""
    if not any(source.follows for source in data.sources):
        return 0
    sources, taken = until_step(data, step).sources, _unskipped(data).taken_until(step - 1)
    given = sum(taken[at] + sources[at].head_start_rows for at in superseded(data, step))
    return given - sum(source.head_start_rows for source in sources if source.follows)


def _with_length(data: DataConfig, stage: Stage, fork: Fork | None, is_checked: bool) -> tuple[DataConfig, int]:
    data, step, steps = replace(data, row_limit=None), stage.first_step, stage.train.steps
    other_fix = ""
    if stage.train.tokens:
        steps = _steps_for_tokens(data, fork, stage.train.tokens)
        other_fix = f", or train.tokens above {row_tokens_until(data, fork, step - 1)},"
    elif steps is None:
        # A change at step 1 comes after the spec's own mixture.
        mixtures = (
            [phase for phase in data.mixtures if phase.first_step <= step] if stage.changed else data.mixtures[:1]
        )
        last = mixtures[-1]
        weighted = zip(data.sources, last.row_weights, last.max_epochs or itertools.repeat(None), strict=False)
        sizes = [(source.as_planned.rows, cap) for source, weight, cap in weighted if weight]
        epoch_rows = sum(rows for rows, _ in sizes)
        uncounted = rows_until(data, fork.step) - fork.counted if fork else 0
        uncounted += _regrouped_rows(data, step) if stage.changed else 0
        done = (rows_until(data, step - 1) - uncounted) / epoch_rows
        limit = max(0, _rows_in_epochs(stage.train, sizes) + uncounted)
        data, other_fix = replace(data, row_limit=limit), f", or train.epochs above {math.ceil(done * 1e3) / 1e3:g},"
        steps = _unskipped(data).steps_for(limit)
    if is_checked:
        check_ends_after(step, steps, other_fix)
    return data, steps


def _rows_in_epochs(train: TrainSpec, sizes: Iterable[tuple[int, float | None]]) -> int:
    """`sizes` has each source's rows and `max_epochs`."""
    total = Fraction()
    for rows, cap in sizes:
        wanted = rows_of_epochs(train.epochs or 1, rows)
        total += min(wanted, Fraction(math.floor(rows_of_epochs(cap, rows)))) if cap else wanted
    return math.ceil(total)


def _check_caps_allow(data: DataConfig, forked_at: int, steps: int) -> None:
    last = _unskipped(data).runs_out_after(forked_at + 1, steps) if steps else 0
    if last is not None:
        fix = f", or set train.steps to at most {last}" * (last > forked_at)
        raise InputError(
            f"{TRAIN} runs out after step {last}, as every source has then reached its max_epochs. "
            f"Raise one of those, or add a source{fix}."
        )


def _keeping_short_step(data: DataConfig, last_step: int) -> DataConfig:
    timetable = _unskipped(data)
    rows = timetable.rows_until(last_step) - timetable.rows_until(last_step - 1)
    is_short = rows < timetable.size_of_step(last_step)
    return replace(data, short_steps=(*data.short_steps, ShortStep(last_step, rows))) if is_short else data


def _from_fork(data: DataConfig, fork: Fork) -> DataConfig:
    places, sources = list(fork.places), []
    for number, source in enumerate(data.sources):
        contents = data.contents_of(source)
        fitting = (one for one in places if (one.digest == source.digest if one.digest else one.contents == contents))
        source = replace(source, follows=source.follows * (data.first_step_of(number) > fork.step + 1))
        if place := next(fitting, None):
            places.remove(place)
            rows = source.tally.rows if place.digest else source.as_planned.rows
            source = replace(source, taken_at_fork=place.taken * rows // place.rows, order=place.order)
        if place and place.digest:
            kept = ("shuffles_blocks", "inherited", "head_start_rows", "shift_rows")
            follows = source.follows * (not place.taken)
            source = replace(source, **{name: getattr(place, name) for name in kept}, follows=follows)
        sources.append(source)
    *before, last = (phase for phase in data.mixtures if phase.first_step <= fork.step + 1)
    if last.first_step > fork.step:
        first = [replace(last, drawn_at_fork=0)]
    else:
        first = [last, replace(last, first_step=fork.step + 1, listed=(), drawn_at_fork=fork.drawn)]
    return replace(data, sources=tuple(sources), mixtures=(*before, *first, *data.mixtures[len(before) + 1 :]))
