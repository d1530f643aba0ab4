"""Finds, with no data read, what would be wrong with the course of a run after an update."""

from collections.abc import Iterable
from dataclasses import replace

from everstep.service.runs.course import course_of, expected_steps, stopping_phases
from everstep.service.spec.changes import at_step, check_ends_after, stages
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.timetable import completed
from everstep.workers.records.run_record import read_record
from everstep.workers.state.evaluations import history_of_step
from everstep.workers.storage.output import Output


def check_course(spec: JobSpec, made: int, fields: Iterable[str]) -> None:
    """`fields` are those that the pending updates set. A length in epochs of new data is known only later."""
    config = record.config if (record := read_record(Output(str(spec.output)))) else None
    has_new_data = any(field in ("data", "data.train", "changes") for field in fields)
    if config and config.transformers_version and not has_new_data:
        past = [phase for phase in config.train.rates if phase.first_step <= made]
        course_of(spec, completed(config), config.parent_course, RunTokens.of_run(config), past)
    elif config or not spec.fork_from:
        last, steps = stages(spec)[-1].first_step, expected_steps(spec, config.parent_course if config else None)
        if steps and last > made + (not spec.changes):
            with at_step(last):
                check_ends_after(last, steps)


def check_not_stopped_early(spec: JobSpec, made: int) -> None:
    if is_stopped_early(spec, made):
        raise InputError(
            f"the run stopped early after step {made}, and would train no step with that change. "
            "Also set train.early_stopping to null, or give it more patience."
        )


def is_stopped_early(spec: JobSpec, made: int) -> bool:
    """Whether the spec's rules end its run at the step that it has made."""
    output, phases = Output(str(spec.output)), stopping_phases(spec)
    if not (phases and (record := read_record(output))):
        return False
    train = replace(record.config.train, stopping_phases=phases, steps=made + 1)
    return history_of_step(output, made).stops_after(train, made)
