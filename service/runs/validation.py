"""All checks that can be made in seconds, with no cluster started."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.runs.course import check_outlasts_parent, expected_steps, rates_of
from everstep.service.runs.data_estimate import estimate_sources
from everstep.service.runs.data_samples import Sample
from everstep.service.runs.dcp import open_dcp_parent
from everstep.service.runs.demand import check_demand, code_demand, demand_of, own_code_demand
from everstep.service.runs.extending import as_extension
from everstep.service.runs.forking import check_fits_coming_parent, open_parent
from everstep.service.runs.inputs import open_inputs
from everstep.service.runs.objectives import check_objective, with_objective
from everstep.service.runs.pinning import pinned
from everstep.service.runs.recipe import check_recipe, notices_on_warmup
from everstep.service.runs.records import check_code, find_evaluated, history_of
from everstep.service.runs.resolving import check_train, choose_precision
from everstep.service.runs.resuming import run_to_resume
from everstep.service.runs.run_inputs import same_inputs
from everstep.service.runs.samples import samples_of
from everstep.service.runs.waits import input_within
from everstep.service.spec.changes import all_entries, stages, until
from everstep.service.spec.limits import check_limits
from everstep.service.spec.milestones import about_milestone_job, milestone_spec
from everstep.service.spec.schema import JobSpec
from everstep.service.trackers.settings import check_tracking
from everstep.workers.contract.config import Fork
from everstep.workers.data.timetable import completed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.adapter_notes import NOT_FOR_VLLM
from everstep.workers.records.run_record import RunRecord
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.output import Output


@dataclass(frozen=True)
class Validated:
    demand: Demand
    data_files: int
    resumes: bool
    notes: tuple[str, ...] = ()  # sentences on what is not trained, or may not be as the user thinks

    @property
    def parameters(self) -> int:
        """0 for a job that brings its own code."""
        return self.demand.architecture.parameter_count() if self.demand.architecture else 0


def check_milestone_job(spec: JobSpec) -> None:
    if spec.milestone_job:
        with about_milestone_job():
            check_code(milestone_spec(spec))


def validate_new(spec: JobSpec, nodes: Sequence[Node], awaited: Mapping[str, JobSpec | None]) -> Validated:
    """Of a job that has not begun. `awaited` has the outputs that it still waits for, with their jobs' specs."""
    check_milestone_job(spec)
    if spec.evaluates and spec.evaluates.output not in awaited:
        find_evaluated(spec.evaluates)
    if field := input_within(spec, awaited):
        check_tracking(spec.tracking, str(spec.output))
        note = f"Its inputs are checked after its wait, since {field} lies in the output of a job that it waits for."
        return Validated(code_demand(spec), 0, False, (note,))
    return validate(spec, nodes, awaited=awaited)


def validate(
    spec: JobSpec,
    nodes: Sequence[Node],
    made: int | None = None,
    awaited: Mapping[str, JobSpec | None] = MappingProxyType({}),
) -> Validated:
    check_limits(spec)  # which an update may have passed
    check_tracking(spec.tracking, str(spec.output))
    if spec.brings_code:
        return Validated(own_code_demand(spec, history_of(spec)), 0, check_code(spec) is not None)
    spec, of_length = as_extension(spec, made)
    tokenizer: Callable[[], Tokenizer]
    if record := run_to_resume(spec, made):
        architecture, (files, notes) = record.config.model.architecture, _check_resumed(spec, record, made)
        fork, tokenizer = record.config.parent_course, lambda: Tokenizer.of_run(record.config)
        spec, teacher = pinned(spec, record.config), record.config.teacher
    else:
        coming = spec.fork_from.output if spec.fork_from and spec.fork_from.output in awaited else None
        parent = None if coming else open_parent(spec)
        inputs = open_inputs(parent.inherited_by(spec) if parent else spec)
        if parent:
            parent.check_fits(spec, inputs)
            parent.check_checkpoint()
        if coming and (parent_spec := awaited[coming]):
            check_fits_coming_parent(spec, inputs, parent_spec)
        spec, teacher = with_objective(spec, inputs.sample.objective), inputs.teacher
        architecture, files = inputs.model.architecture, len(inputs.sample.locations)
        notes = inputs.sample.notes + inputs.notices
        fork, tokenizer = parent.outline(spec) if parent else None, lambda: inputs.tokenizer
        if dcp := open_dcp_parent(spec, architecture):
            check_outlasts_parent(expected_steps(spec, None) or dcp.step + 1, dcp.step)
            notes += dcp.notices
    precision = record.config.train.precision if record else choose_precision(spec, nodes)
    check_train(spec)
    check_recipe(spec, architecture)
    if record or inputs.sample.knows_objective:
        check_objective(spec)
    if spec.train.samples:
        has_chats = bool(record.config.data.turn_end_ids) if record else inputs.sample.has_chats
        samples_of(spec, tokenizer(), architecture.vocab_size, has_chats)
    notes += _notes_on_warmup(spec, fork, tokenizer, architecture.vocab_size)
    notes += [NOT_FOR_VLLM] if architecture.lora and architecture.lora.train_modules else []
    demand = demand_of(spec, architecture, precision, teacher.architecture if teacher else None)
    check_demand(demand, Path(spec.model.source).name, nodes)
    return Validated(demand, files, record is not None, (*of_length, *notes))


def _notes_on_warmup(
    spec: JobSpec, fork: Fork | None, tokenizer: Callable[[], Tokenizer], vocab_size: int
) -> list[str]:
    """A warm-up at `auto` fits its run, so only a given one is worth an estimate of the data."""
    steps, is_given = (
        expected_steps(spec, fork),
        any(isinstance(length := one.train.warmup_steps, int) and length for one in stages(spec)),
    )
    if is_estimate := steps is None and is_given and not (fork or spec.fork_from):
        steps = expected_steps(spec, fork, estimate_sources(spec, tokenizer(), vocab_size))
    return notices_on_warmup(rates_of(spec, itertools.repeat(steps), fork)[-1], is_estimate) if steps else []


def _check_resumed(spec: JobSpec, record: RunRecord, made: int | None) -> tuple[int, list[str]]:
    """Checks a resumed run. It samples only the data that the run has not tokenised in this format."""
    spec, output = pinned(spec, record.config), Output(record.config.output)
    same = same_inputs(spec, record.config, steps_made(output) if made is None else made)
    data, entries = completed(same.config), all_entries(spec)
    if record.config.transformers_version:
        known = {*all_entries(JobSpec.model_validate(record.spec)), *all_entries(until(spec, 0))}
        entries = [entry for entry in entries if entry not in known]
    sample = Sample(spec, entries)
    if record.config.transformers_version:
        apart = (source for source in data.held_out if not source.held_out_share)
        sample.check_held_out_is_apart(file.path for source in apart for file in data.files_of(source))
    if entries:
        sample.check_with(Tokenizer.of_run(same.config), same.config.model.architecture.vocab_size)
    return len({*sample.locations, *(file.path for file in data.files)} - {*same.added}), sample.notes + same.notices
