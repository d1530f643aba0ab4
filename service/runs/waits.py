"""What an output alone tells of a wait for it."""

from collections.abc import Collection

from everstep.service.runs.exporting import exported_checkpoint
from everstep.service.runs.inputs import data_locations, model_locations
from everstep.service.spec.schema import JobSpec, Wait
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints
from everstep.workers.state.evaluations import history_at
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.locations import is_within
from everstep.workers.storage.output import Output


def open_waits(spec: JobSpec) -> list[Wait]:
    """A fork that has its checkpoint needs its parent no more."""
    has_forked = any(wait.field == "fork_from" for wait in spec.waits) and saved_steps("output", str(spec.output))
    return [wait for wait in spec.waits if not (has_forked and wait.field == "fork_from")]


def saved_steps(field: str, output: str) -> list[int]:
    try:
        return [found.step for found in list_checkpoints(Output(output))]
    except OSError as error:
        raise InputError(f"{field}: {output} cannot be read: {error.strerror}.") from error


def is_in_output(wait: Wait) -> bool:
    """Whether the output holds that step or, with none, a run that has ended."""
    steps, output = saved_steps(wait.field, wait.output), Output(wait.output)
    if wait.step is not None or not steps:
        return wait.step in steps
    if not (isinstance(record := read_any_record(output), RunRecord) and output.model.exists()):
        return False
    if steps[-1] >= (train := record.config.train).steps or not train.stopping_phases:
        return steps[-1] >= train.steps
    newest, export = find_checkpoint(output, None), exported_checkpoint(output)
    return bool(export and export.step == newest.step) and history_at(output, newest).stops_after(train, newest.step)


def input_within(spec: JobSpec, outputs: Collection[str]) -> str | None:
    """The first field that names files in one of those outputs."""
    if spec.brings_code:
        named = [("workdir", spec.workdir)]
    else:
        named = [*data_locations(spec), *model_locations(spec)]
        named += [("fork_from.output", spec.fork_from.output)] if spec.fork_from and spec.fork_from.is_dcp else []
    places = ((field, place) for field, place in named if place and is_folder(place))
    return next((field for field, place in places if any(is_within(place, output) for output in outputs)), None)
