"""Turns a spec into the configuration of its run. Each `auto` that changes results is settled here, once."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from everstep.service.planner.hardware import Node
from everstep.service.spec.changes import at_step, stages, with_skips
from everstep.service.spec.course import Course, auto_lr, course_of, first_size, rate_phase
from everstep.service.spec.data_resolving import DataReader
from everstep.service.spec.forking import Parent, clear_for_fork, open_parent
from everstep.service.spec.inputs import open_inputs
from everstep.service.spec.model_inputs import check_model_can_learn, generation_settings, settled
from everstep.service.spec.pinning import pinned, with_revisions
from everstep.service.spec.records import write_run
from everstep.service.spec.resuming import run_to_resume, same_data
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.service.spec.skips import merged, skips_after
from everstep.workers.contract.config import ModelSource, Precision, RunConfig, TrainConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.batches import Batches
from everstep.workers.data.parts import HERE, Tokenising
from everstep.workers.data.timetable import completed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.output import Output, RunRecord

_EVALUATIONS_A_RUN = 10
_MOST_STEPS_BETWEEN_EVALUATIONS = 1000
_ROWS_TRAINED_A_ROW_EVALUATED = 3  # a forward pass is a third of a step, so evaluating adds about a tenth


@dataclass(frozen=True)
class Resolved:
    config: RunConfig
    tokenizer: Tokenizer
    batches: Batches
    spec: JobSpec  # as it now stands: a new run of it would be the same
    resumes: bool = False
    parent: Parent | None = None  # of a fork whose checkpoint is yet to be copied
    generation_settings: dict[str, Any] = field(default_factory=dict)  # of a new run


def resolve(spec: JobSpec, nodes: Sequence[Node], how: Tokenising = HERE, made: int | None = None) -> Resolved:
    """Reads and tokenises all the data. It writes to the cache, and nothing to the output.

    The steps up to `made` must stay as they are. By default those are all that the run has made.
    """
    check_train(spec)
    if record := run_to_resume(spec, made):
        return _resumed(spec, record, how, steps_made(Output(record.config.output)) if made is None else made)
    parent = open_parent(spec)
    spec = parent.settle(spec) if parent else spec
    inputs = open_inputs(spec)
    if parent:
        parent.check_fits(spec, inputs)
    reader = DataReader(spec, inputs.tokenizer, inputs.model.architecture.vocab_size, how)
    data = reader.with_mixtures(replace(reader.first(), skip=merged(spec.data.skip)))
    fork = parent.fork(spec, data) if parent else None
    course = course_of(spec, data, fork)
    check_model_can_learn(inputs.model, data)
    train = _train_config(spec, course, choose_precision(spec, nodes))
    revisions = parent.config.revisions if parent else ()
    config = RunConfig(uuid.uuid4().hex, str(spec.output), settled(inputs.model), course.data, train, revisions, fork)
    config = with_revisions(config, spec)
    batches = Batches(course.data, train.seed, reader.training, reader.held_out)
    return Resolved(
        config, inputs.tokenizer, batches, pinned(spec, config), False, parent, generation_settings(inputs.model)
    )


def check_train(spec: JobSpec) -> None:
    """What can be known to be wrong in `train` before the data is read."""
    if spec.train.eval_every_steps != "auto" and spec.data.eval is None:
        raise InputError(
            "train.eval_every_steps is set, but there is no data.eval to evaluate. Add it, or remove this."
        )
    first_size(spec.train)
    lr = auto_lr(spec.model.init == "pretrained", spec.model.lora is not None)
    rate_phase(spec.train, 1, 1, lr)
    for stage in stages(spec)[1:]:
        with at_step(stage.first_step):
            rate_phase(stage.train, 1, 1, lr)


def record_run(spec: JobSpec, resolved: Resolved) -> None:
    """The caller holds the output's lock. A fork that lacks its checkpoint counts as not begun, so that comes last."""
    output = Output(str(spec.output))
    if not resolved.resumes:
        if resolved.parent or output.checkpoints.exists():
            clear_for_fork(output)
        resolved.tokenizer.save(output.tokenizer)
        output.generation_settings.overwrite(json.dumps(resolved.generation_settings).encode())
    write_run(output, RunRecord(resolved.spec.plain(), resolved.config))
    if resolved.parent:
        resolved.parent.copy_checkpoint(output)


def choose_precision(spec: JobSpec, nodes: Sequence[Node]) -> Precision:
    if spec.train.precision != "auto":
        return Precision(spec.train.precision)
    return Precision.BF16 if nodes and all(node.has_bf16 for node in nodes) else Precision.FP32


def _train_config(spec: JobSpec, course: Course, precision: Precision) -> TrainConfig:
    train, first, steps = spec.train, course.rates[0], course.rates[-1].steps
    return TrainConfig(
        steps=steps,
        global_batch_size=spec.largest_batch_size,
        precision=precision,
        seed=train.seed,
        lr=first.lr,
        schedule=first.schedule,
        warmup_steps=first.warmup_steps,
        decay_steps=first.decay_steps,
        min_lr=first.min_lr,
        betas=train.betas,
        eps=train.eps,
        weight_decay=train.weight_decay,
        clip_grad_norm=train.clip_grad_norm or None,
        deterministic=train.deterministic,
        eval_every_steps=eval_every_steps(stages(spec)[-1].train, steps, course.data.held_out_rows),
        rates=course.rates if spec.changes or spec.fork_from else (),
    )


def eval_every_steps(train: TrainSpec, steps: int, held_out_rows: int) -> int | None:
    if not held_out_rows:
        return None
    if train.eval_every_steps != "auto":
        return train.eval_every_steps
    wanted = min(ceil_div(steps, _EVALUATIONS_A_RUN), _MOST_STEPS_BETWEEN_EVALUATIONS)
    affordable = ceil_div(_ROWS_TRAINED_A_ROW_EVALUATED * held_out_rows, train.global_batch_size)
    return min(steps, max(wanted, affordable))


def _resumed(spec: JobSpec, record: RunRecord, how: Tokenising, made: int) -> Resolved:
    """The stored configuration, with the spec's later changes and skips, and the paths at which its inputs are now."""
    config, skips = record.config, skips_after(spec.data.skip, record.config, made)
    spec = with_skips(pinned(spec, config), skips)
    files = same_data(spec, record, made)
    tokenizer = Tokenizer.load(ModelSource(str(Output(config.output).tokenizer)))
    model = replace(config.model, source=ModelSource(spec.model.source, config.model.source.revision))
    if spec.changes or config.train.rates:
        old = completed(config)
        first = replace(old.mixtures[0], drawn_at_fork=None)
        data = replace(old, files=files, skip=skips, sources=old.sources[: len(first.row_weights)], mixtures=(first,))
        data = DataReader(spec, tokenizer, model.architecture.vocab_size, how, record).with_mixtures(data)
        if data.template_token_ids != old.template_token_ids:
            check_model_can_learn(model, data)
        course = course_of(spec, data, config.fork)
        config = replace(config, data=course.data, train=_train_config(spec, course, config.train.precision))
    else:
        config = replace(config, data=replace(config.data, files=files, skip=skips))
    config = with_revisions(replace(config, model=model), spec)
    return Resolved(config, tokenizer, Batches.of_run(config, how), pinned(spec, config), resumes=True)
