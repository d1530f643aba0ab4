"""Moves a run out of its output, whole and in one rename, so that a spec can start over there."""

import itertools
import os
from pathlib import Path

from everstep.service.disk.needs import inputs_of
from everstep.service.runs.inputs import data_locations
from everstep.service.runs.records import write_spec
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import read_any_record
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.locations import is_within
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock, is_in_use


def place_aside(spec: JobSpec) -> Path | None:
    """The free name, beside the output, that its run would get. None if it holds no run."""
    output = Output(str(spec.output))
    try:
        if read_any_record(output) is None:
            return None
    except OSError as error:
        raise InputError(f"output {output.root} cannot be used: {error.strerror}. Choose another output.") from None
    if output.root.is_remote:
        raise InputError(f"--restart would rename {output.root}, which an object store cannot. Choose another output.")
    folder = Path(str(output.root)).resolve()
    # A path in the output that a command names is where it writes.
    inputs = [str(spec.workdir)] if spec.brings_code else inputs_of(spec.model_copy(update={"env": {}}))
    inputs += [spec.fork_from.output] if spec.fork_from else []
    needed = (os.getcwd(), *filter(is_folder, inputs))
    if inside := next((place for place in needed if is_within(place, str(folder))), None):
        raise InputError(f"--restart would move {output.root}, and with it {inside}, which the job needs. Move that.")
    sources = [] if spec.brings_code else [place for _, place in data_locations(spec) if is_folder(place)]
    if around := next((place for place in sources if is_within(str(folder), place)), None):
        raise InputError(f"--restart would leave the earlier run among the data in {around}. Choose another output.")
    inner = (Output(lock.parent) for lock in folder.glob(f"*/**/{output.lock.name}") if lock.is_file())
    if busy := next(filter(is_in_use, inner), None):
        raise InputError(
            f"--restart would move {output.root}, and with it {busy.root}, where a job runs. Stop that job."
        )
    names = (folder.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def set_aside(spec: JobSpec, place: Path) -> None:
    output = Output(str(spec.output))
    lock, folder = OutputLock(output, first=True), Path(str(output.root)).resolve()
    try:
        folder.rename(place)
        folder.mkdir()  # the output may be a link to it
    except OSError as error:
        raise InputError(
            f"--restart cannot move {folder} to {place}: {error.strerror}. Choose another output."
        ) from None
    finally:
        lock.release()
    if record := read_any_record(moved := Output(place)):  # or its spec would resume the new run
        write_spec(moved, record.spec | {"output": str(place)})
