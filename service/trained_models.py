"""A job's model as Hugging Face files: those of its export, or else made from a checkpoint as they are read."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from everstep.service.access.users import User
from everstep.service.job_state import JobState
from everstep.service.jobs import Jobs
from everstep.service.refusals import WrongStateError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import ModelFile, model_files
from everstep.workers.state import pins
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints
from everstep.workers.storage.output import Output
from everstep.workers.storage.place import Place

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class TrainedModel:
    step: int
    files: list[ModelFile]


def open_model(jobs: Jobs, job_id: str, step: int | None, caller: User) -> TrainedModel:
    job = jobs.get_own(job_id, caller, "download")
    output = jobs.output_of(job, caller)
    output.read_record()  # which refuses a run of own code
    is_final = job.status.state is JobState.SUCCEEDED and step in (None, job.status.step)
    if is_final and (output.model / "config.json").exists():
        places = ((place, place.status()) for place in output.model.files())
        files = [
            ModelFile(str(place).removeprefix(f"{output.model}/"), status.size_bytes, functools.partial(_read, place))
            for place, status in places
            if status
        ]
        return TrainedModel(job.status.step, files)
    if not list_checkpoints(output):
        raise WrongStateError(f"job {job.id} has no checkpoint yet. `everstep suspend` makes one.")
    checkpoint = find_checkpoint(output, step)
    with contextlib.suppress(OSError):  # a download asks for one file after another
        pins.hold(output, checkpoint, "download")
    files = model_files(output.require_record().config, checkpoint)
    return TrainedModel(
        checkpoint.step,
        [dataclasses.replace(file, read=functools.partial(_read_held, output, checkpoint, file)) for file in files],
    )


def _read_held(output: Output, checkpoint: CheckpointId, file: ModelFile) -> Iterator[bytes | memoryview]:
    with pins.holding(output, checkpoint):
        yield from file.read()
        with contextlib.suppress(OSError):
            pins.hold(output, checkpoint, "download")


def _read(place: Place) -> Iterator[bytes]:
    with place.reading() as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
