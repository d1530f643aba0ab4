"""Turns a spec into the configuration of its run. Each `auto` that changes results is resolved here, once."""

import contextlib
import functools
import itertools
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from everstep.service.planner.hardware import Node
from everstep.service.runs.course import (
    Course,
    check_outlasts_parent,
    course_of,
    first_size,
    optimizer_phases,
    rates_of,
    stopping_phases,
)
from everstep.service.runs.data_checks import notices_on_held_out
from everstep.service.runs.data_resolving import DataReader, Listed, changed_sources
from everstep.service.runs.dcp import DcpParent, open_dcp_parent
from everstep.service.runs.extending import as_extension
from everstep.service.runs.fork_data import ParentData
from everstep.service.runs.forking import Parent, clear_for_fork, open_parent
from everstep.service.runs.inputs import open_inputs
from everstep.service.runs.model_inputs import check_model_can_learn, generation_settings
from everstep.service.runs.objectives import check_objective, choose_objective, with_objective
from everstep.service.runs.older_runs import upgraded
from everstep.service.runs.pinning import pinned, with_revisions
from everstep.service.runs.recipe import check_recipe, notices_on_new_warmups, notices_on_warmup
from everstep.service.runs.records import pin_earlier_milestones, write_run
from everstep.service.runs.resuming import run_to_resume
from everstep.service.runs.run_inputs import ChangedError, find_again, same_inputs
from everstep.service.runs.samples import with_samples
from everstep.service.runs.teachers import lasting_teacher
from everstep.service.spec.changes import all_entries, may_stop_early, merged, skips_after, stages, with_skips
from everstep.service.spec.data_sources import Entry, entries
from everstep.service.spec.fields import in_steps
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.workers.contract.config import Fork, Precision, RunConfig, TrainConfig
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.batches import Batches
from everstep.workers.data.parts import HERE, Tokenising
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.span_files import copy_to_output
from everstep.workers.data.timetable import completed, until_step
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.weight_files import fingerprinted
from everstep.workers.records.run_record import LastOperation, RunRecord, require_record
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.state.reference_table import inherit_reference
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.output import Output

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
    parent: Parent | DcpParent | None = None  # of a fork whose checkpoint is yet to be copied
    generation_settings: dict[str, Any] = field(default_factory=dict)  # of a new run
    notices: tuple[str, ...] = ()  # each becomes an event


def resolve(spec: JobSpec, nodes: Sequence[Node], how: Tokenising = HERE, made: int | None = None) -> Resolved:
    """Reads and tokenises all the data. It writes to the cache, and nothing to the output.

    The steps up to `made` must stay as they are. By default those are all that the run has made.
    """
    spec, of_length = as_extension(spec, made)
    check_train(spec)
    if record := run_to_resume(spec, made):
        resumed = _resumed(spec, record, how, steps_made(Output(record.config.output)) if made is None else made)
        return replace(resumed, notices=(*of_length, *resumed.notices))
    parent = open_parent(spec)
    spec = parent.inherited_by(spec) if parent else spec
    inputs = open_inputs(spec)
    if parent:
        parent.check_fits(spec, inputs)
    dcp = open_dcp_parent(spec, inputs.model.architecture)
    run_id, version, model = uuid.uuid4().hex, version_of("transformers"), fingerprinted(inputs.model)
    of_run = run_id, str(spec.output), spec.train.seed, model.architecture.vocab_size, version
    tokens = RunTokens(*of_run, lambda: inputs.tokenizer, how, verifies=True)
    reader = DataReader(spec, tokens, parent.config.data.files if parent else ())
    check_objective(spec := with_objective(spec, reader.objective))
    if parent:
        parent.check_objective(reader.objective)
    data, fork, of_fork = _first_data(spec, parent, reader, tokens)
    course = course_of(spec, data, fork, tokens)
    if dcp:
        check_outlasts_parent(course.rates[-1].steps, dcp.step)
        fork, of_fork = dcp.fork, list(dcp.notices)
    check_model_can_learn(model, data)
    check_recipe(spec, model.architecture)
    train = _train_config(spec, course, choose_precision(spec, nodes))
    revisions = parent.config.revisions if parent else ()
    config = RunConfig(run_id, str(spec.output), model, course.data, train, revisions, fork, version)
    config = replace(config, teacher=lasting_teacher(inputs.teacher, parent.config.teacher if parent else None))
    config = with_samples(config, spec, inputs.tokenizer)
    config = with_revisions(config, spec, inputs.tokenizer_source)
    batches, settings = Batches.of_run(config, tokens), generation_settings(model)
    notices = *inputs.notices, *reader.notices, *notices_on_held_out(config.data, tokens), *of_fork
    notices += tuple(notices_on_warmup(course.rates[-1]))
    return Resolved(config, inputs.tokenizer, batches, pinned(spec, config), False, parent or dcp, settings, notices)


def _first_data(
    spec: JobSpec, parent: Parent | None, reader: DataReader, tokens: RunTokens
) -> tuple[DataConfig, Fork | None, list[str]]:
    listed = {entry: reader.listed(entry) for entry in all_entries(spec)}
    first = [listed[entry] for entry in entries(spec.data)]
    if parent is None:
        data = reader.first(first)
    else:
        files = [file for its_files, _ in listed.values() for file in its_files]
        theirs = ParentData(parent.spec, parent.config, parent.checkpoint.step, files, tokens.how)
        data = reader.first(first, theirs.held_out, theirs.choose_held_out, theirs.eval_tokens)
    data = reader.with_mixtures(replace(data, skip=merged(spec.data.skip)), 0, lambda _, entry: listed[entry])
    if parent is None:
        return data, None, []
    fork = parent.fork(spec, data, *theirs.places(data, tokens))
    return data, theirs.with_lineage(fork), theirs.notices(data, tokens)


def check_train(spec: JobSpec) -> None:
    """What can be known to be wrong in `train` before the data is read."""
    if spec.train.eval_every_steps != "auto" and spec.data.eval is None:
        raise InputError(
            "train.eval_every_steps is set, but there is no data.eval to evaluate. Add it, or remove this."
        )
    if spec.data.eval is None and may_stop_early(spec):
        raise InputError("train.early_stopping is set, but there is no data.eval to judge by. Add it, or remove this.")
    first_size(spec.train)
    rates_of(spec, itertools.repeat(1), None)


def record_run(spec: JobSpec, resolved: Resolved, operation: LastOperation | None = None) -> None:
    """The caller holds the output's lock. A fork that lacks its checkpoint counts as not begun, so that comes last."""
    output = Output(str(spec.output))
    if not resolved.resumes:
        if resolved.parent or output.checkpoints.exists():
            clear_for_fork(output)
        resolved.tokenizer.save(output.tokenizer)
        output.generation_settings.overwrite(json.dumps(resolved.generation_settings).encode())
    elif not require_record(output).config.transformers_version:
        resolved.tokenizer.save(output.tokenizer)
    if resolved.resumes:
        pin_earlier_milestones(output, spec)
    for name in _span_files(resolved.config):
        copy_to_output(name, output)
    write_run(output, RunRecord(resolved.spec.plain(), resolved.config, operation))
    if isinstance(resolved.parent, Parent):
        inherit_reference(resolved.parent.config, resolved.config)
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
        eval_every_steps=_eval_interval(spec, [phase.steps for phase in course.rates], course.data),
        rates=course.rates if spec.changes or spec.fork_from else (),
        wsd_decay=train.wsd_decay,
        z_loss=train.z_loss,
        router_z_loss=train.router_z_loss,
        no_weight_decay=tuple(train.no_weight_decay),
        optimizer_phases=optimizer_phases(spec),
        stopping_phases=stopping_phases(spec),
        objective=choose_objective(spec),
        beta=train.beta,
    )


def _eval_interval(spec: JobSpec, lengths: Sequence[int], data: DataConfig) -> int | None:
    """Early stopping counts evaluations, so there no later change may move them."""
    stage = 0 if may_stop_early(spec) else -1
    return eval_every_steps(stages(spec)[stage].train, lengths[stage], data.held_out_rows)


def eval_every_steps(train: TrainSpec, steps: int, held_out_rows: int) -> int | None:
    if not held_out_rows:
        return None
    if train.eval_every_steps != "auto":
        return max(1, in_steps(train.eval_every_steps, steps))
    wanted = min(ceil_div(steps, _EVALUATIONS_A_RUN), _MOST_STEPS_BETWEEN_EVALUATIONS)
    affordable = ceil_div(_ROWS_TRAINED_A_ROW_EVALUATED * held_out_rows, train.global_batch_size)
    return max(1, min(steps, max(wanted, affordable)))


def _span_files(config: RunConfig) -> set[str]:
    places = config.fork.places if config.fork else ()
    names = {place.inherited.trained_spans for place in places if place.inherited}
    return names | set(filter(None, [config.data.held_out_spans, config.fork.trained_spans if config.fork else None]))


def _resumed(spec: JobSpec, record: RunRecord, how: Tokenising, made: int) -> Resolved:
    """The stored configuration, with the spec's later changes and skips, and the paths at which its inputs are now."""
    skips = skips_after(spec.data.skip, record.config, made)
    spec = with_skips(pinned(spec, record.config), skips)
    same = same_inputs(spec, record.config, made)
    config, notices = same.config, same.notices
    check_recipe(spec, config.model.architecture)
    check_objective(spec)
    if not config.transformers_version:
        older = upgraded(spec, config, made, how)
        config, notices = older.config, notices + older.notices
    tokens = RunTokens.of_run(config, how, verifies=True)
    config = replace(config, data=replace(config.data, skip=skips))
    if spec.changes or config.train.rates:
        listed = functools.partial(_listed_before, record, Output(config.output))
        reader = DataReader(spec, tokens, config.data.files)
        data = reader.with_mixtures(until_step(config.data, made), made, listed)
        if data.template_token_ids != record.config.data.template_token_ids:
            check_model_can_learn(config.model, data)
        past = [phase for phase in config.train.rates if phase.first_step <= made]
        course = course_of(spec, data, config.parent_course, tokens, past)
        config = replace(config, data=course.data, train=_train_config(spec, course, config.train.precision))
        notices += [*reader.notices, *notices_on_held_out(config.data, tokens, completed(record.config))]
        notices += notices_on_new_warmups(record.config.train.rates, course.rates)
    elif spec.train.eval_every_steps != record.spec["train"].get("eval_every_steps", "auto"):
        every = _eval_interval(spec, [config.train.steps], config.data)
        config = replace(config, train=replace(config.train, eval_every_steps=every))
    batches = Batches.of_run(config, tokens)
    if config.transformers_version != (version := version_of("transformers")):
        notices.append(
            f"The run goes on with transformers {version}, after {config.transformers_version}, on the same tokens."
        )
    config = with_samples(config, spec, tokens.tokenizer())
    config = with_revisions(replace(config, transformers_version=version), spec)
    return Resolved(config, tokens.tokenizer(), batches, pinned(spec, config), resumes=True, notices=tuple(notices))


def _listed_before(record: RunRecord, output: Output, step: int, entry: Entry) -> Listed | None:
    """A change that is yet to come keeps the files that it had when it was added, so long as they are as they were."""
    data = completed(record.config)
    for its_step, stored, source in changed_sources(JobSpec.model_validate(record.spec), data):
        if (its_step, stored) == (step, entry) and record.config.transformers_version:
            with contextlib.suppress(ChangedError):
                return tuple(find_again(entry, data.files_of(source), output)[0]), source.left_out
    return None
