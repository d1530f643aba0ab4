"""A job's model as Hugging Face files: those of its export, or else made from a checkpoint as they are read."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from everstep.service.access.users import User
from everstep.service.jobs import Jobs
from everstep.service.provenance import OwnResults
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import ModelFile, model_files
from everstep.workers.state import pins
from everstep.workers.storage.hub_access import HubToken, token_of, using_token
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
    if job.spec.brings_code:
        raise InputError(f"job {job.id} runs its own code, and has no model of Everstep's making.")
    own = OwnResults(jobs.store, job, output)
    if step in (None, job.status.step) and own.has_export():
        places = ((place, place.status()) for place in output.model.files())
        files = [
            ModelFile(str(place).removeprefix(f"{output.model}/"), status.size_bytes, functools.partial(_read, place))
            for place, status in places
            if status
        ]
        return TrainedModel(job.status.step, files)
    checkpoint = own.checkpoint(step)
    with contextlib.suppress(OSError):  # a download asks for one file after another
        pins.hold(output, checkpoint, "download")
    # A LoRA's frozen weights may be on the hub. A secret that is gone by now must not keep the job's model from it.
    owner = jobs.owner_of(job)
    secrets = jobs.vault.values(owner.name, {"HF_TOKEN"} & {*job.spec.secrets} & {*jobs.vault.names(owner.name)})
    token = token_of(job.spec.env | secrets, owner.withheld_logins)
    with using_token(token):
        files = model_files(output.require_record().config, checkpoint)
    return TrainedModel(
        checkpoint.step,
        [
            dataclasses.replace(file, read=functools.partial(_read_held, output, checkpoint, file, token))
            for file in files
        ],
    )


def _read_held(
    output: Output, checkpoint: CheckpointId, file: ModelFile, token: HubToken
) -> Iterator[bytes | memoryview]:
    with pins.holding(output, checkpoint):
        chunks = file.read()
        while True:
            with using_token(token):  # anew for each chunk, as each may be asked for on another thread
                chunk = next(chunks, None)
            if chunk is None:
                break
            yield chunk
        with contextlib.suppress(OSError):
            pins.hold(output, checkpoint, "download")


def _read(place: Place) -> Iterator[bytes]:
    with place.reading() as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
