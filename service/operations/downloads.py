"""What users fetch of a job: its model as Hugging Face files, and the joined trace of a profile."""

import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import tarfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from everstep.service.domain.job_state import NotFoundError
from everstep.service.domain.users import User
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults
from everstep.service.runs.exporting import ChosenStep, chosen_checkpoints
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.adapter_notes import ADAPTER
from everstep.workers.models.export import ModelFile, model_files, parse_dtype
from everstep.workers.records.run_record import require_record
from everstep.workers.state import pins
from everstep.workers.storage.hub_access import HubToken, token_of, using_token
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_CHUNK_BYTES = 1 << 20
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class TrainedModel:
    step: int
    files: list[ModelFile]


def open_model(
    jobs: Jobs, job_id: str, step: ChosenStep, caller: User, dtype: str | None = None, average: str | None = None
) -> TrainedModel:
    job = jobs.get_own(job_id, caller, "download")
    output = jobs.output_of(job, caller)
    if job.spec.brings_code:
        raise InputError(f"job {job.id} runs its own code, and has no model of Everstep's making.")
    own = OwnResults(jobs.store, job, output)
    if step in (None, job.status.step) and dtype is None and average is None and own.has_export():
        paths = ((path, path.status()) for path in output.model.files())
        files = [
            ModelFile(str(path).removeprefix(f"{output.model}/"), status.size_bytes, functools.partial(_read, path))
            for path, status in paths
            if status
        ]
        return TrainedModel(job.status.step, files)
    precision, checkpoints = parse_dtype(dtype), chosen_checkpoints(output, step, average, own.checkpoint)
    _hold_for_next_file(output, checkpoints)
    # A LoRA's frozen weights may be on the hub. A secret that is gone by now must not keep the job's model from it.
    owner = jobs.owner_of(job)
    secrets = jobs.vault.values(owner.name, {"HF_TOKEN"} & {*job.spec.secrets} & {*jobs.vault.names(owner.name)})
    token = token_of(job.spec.env | secrets, owner.withheld_logins)
    with using_token(token):
        files = model_files(require_record(output).config, checkpoints[-1], precision, checkpoints[:-1])
    read = functools.partial(_read_held, output, checkpoints, token)
    held = [dataclasses.replace(file, read=functools.partial(read, file)) for file in files]
    return TrainedModel(checkpoints[-1].step, held)


def archive_of(model: TrainedModel, folder: str, only_adapter: bool) -> ModelFile:
    """A tar file with one folder. Its size is known before any weight is read."""
    files = {file.name: file for file in model.files}
    if only_adapter:
        files = {
            name.removeprefix(f"{ADAPTER}/"): file for name, file in files.items() if name.startswith(f"{ADAPTER}/")
        }
    if not files:
        raise NotFoundError("the model has no adapter, as its run does not use model.lora.")
    parts = []
    for name, file in files.items():
        entry = tarfile.TarInfo(f"{folder}/{name}")
        entry.size, entry.mtime = file.size_bytes, int(time.time())
        parts.append((entry.tobuf(), file, bytes(-file.size_bytes % tarfile.BLOCKSIZE)))

    def read() -> Iterator[bytes | memoryview]:
        for header, file, padding in parts:
            yield from itertools.chain([header], file.read(), [padding])
        yield _END_OF_ARCHIVE

    size_bytes = sum(len(header) + file.size_bytes + len(padding) for header, file, padding in parts)
    return ModelFile(f"{folder}.tar", size_bytes + len(_END_OF_ARCHIVE), read)


def _hold_for_next_file(output: Output, checkpoints: Sequence[CheckpointId]) -> None:
    """A download asks for one file after another."""
    for checkpoint in checkpoints:
        with contextlib.suppress(OSError):
            pins.hold(output, checkpoint, "download")


def _read_held(
    output: Output, checkpoints: Sequence[CheckpointId], token: HubToken, file: ModelFile
) -> Iterator[bytes | memoryview]:
    with contextlib.ExitStack() as holds:
        for checkpoint in checkpoints:
            holds.enter_context(pins.holding(output, checkpoint))
        chunks = file.read()
        while True:
            with using_token(token):  # anew for each chunk, as each may be asked for on another thread
                chunk = next(chunks, None)
            if chunk is None:
                break
            yield chunk
        _hold_for_next_file(output, checkpoints)


def _read(path: StoragePath) -> Iterator[bytes]:
    with path.reading() as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def open_profile(jobs: Jobs, job_id: str, name: str, caller: User) -> Iterator[bytes]:
    job = jobs.get_own(job_id, caller, "profile")
    files = sorted((jobs.output_of(job, caller).profiles / name).glob("rank-*.json.gz"), key=str)
    if not files:
        raise NotFoundError(f"job {job.id} has no profile {name}. Its log says why, if one could not be written.")
    return _joined(files)


def _joined(files: list[StoragePath]) -> Iterator[bytes]:
    """In the Chrome trace format. Each of a rank's processes and devices gets a track that names the rank."""
    tracks, separator, first_base = dict[tuple[int, object], int](), b"", None
    yield b'{"traceEvents": ['
    for file in files:
        rank = int(file.name.removeprefix("rank-").partition(".")[0])
        trace = json.loads(gzip.decompress(file.read_bytes()))
        base = trace.get("baseTimeNanoseconds", 0)
        first_base = base if first_base is None else first_base
        for event in trace["traceEvents"]:
            event["pid"] = tracks.setdefault((rank, event.get("pid")), len(tracks) + 1)
            event["ts"] = event.get("ts", 0) + (base - first_base) / 1000
            if event.get("name") == "process_name":
                event["args"]["name"] = f"rank {rank}"
            if "id" in event:  # of an arrow
                event["id"] += rank << 32
        yield separator + json.dumps(trace["traceEvents"]).encode()[1:-1]
        separator = b","
    yield b"]}"
