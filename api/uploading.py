"""Turns a local spec into one that the service can run, by uploading the files that only this machine has."""

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from everstep.api.transport import OnProgress, Transport
from everstep.service.runs.model_inputs import adapter_files, model_files, tokenizer_files
from everstep.service.runs.teachers import teacher_spec
from everstep.service.spec.changes import checked_settings, with_mixtures
from everstep.service.spec.data_sources import TRAIN, Entry, read_template, template_file, with_paths
from everstep.service.spec.loading import load_document, parse_spec, set_field
from everstep.service.spec.schema import JobSpec, Waits
from everstep.service.spec.sections import DataSpec
from everstep.service.spec.updates import split_settings, with_settings
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.file_formats import index_name, paired
from everstep.workers.data.sources import LEFT_OUT_OF_UPLOAD
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.output import Output

_CHUNK_BYTES = 1 << 20
_FILES_TO_COMPARE = 100
_DIGESTS_A_REQUEST = 1000
_MILESTONE_WORKDIR = "milestone_job.workdir"


def spec_for_service(
    service: Transport, path: Path, settings: Sequence[str], on_progress: OnProgress | None
) -> dict[str, Any]:
    document, folder = load_document(path, settings), path.absolute().parent
    spec = parse_spec(document, folder)

    def output_there(typed: str, here: str) -> str:
        is_beside_spec = not (is_url(typed) or os.path.isabs(os.path.expanduser(typed)))
        if is_beside_spec and path.is_file() and not _sees(service, [path.absolute()], own_output):
            return f"{service.request('GET', '/v1/me')['folder']}/{typed}"
        return here

    own_output, typed_waits = str(spec.output), TypeAdapter(Waits).validate_python(document.get("wait_for", []))
    pairs = zip(typed_waits, spec.wait_for, strict=True)
    spec = _with_awaited_outputs(spec, {wait.output: output_there(typed.output, wait.output) for typed, wait in pairs})
    plain, uploader = spec.plain(), _Uploader(service, on_progress or (lambda *_: None))
    for field, section in (("workdir", plain), (_MILESTONE_WORKDIR, plain["milestone_job"] or {})):
        if section.get("workdir"):
            section["workdir"] = _workdir_there(service, uploader, field, section["workdir"])
    if not spec.brings_code:
        for field, files in _local_inputs(spec).items():
            if files and not _sees(service, list(files.values())):
                set_field(plain, field, uploader.upload(field, files))
        plain |= _data_for_service(spec, service, uploader)
    plain["output"] = output_there(str(document.get("output") or f"runs/{spec.name}"), own_output)
    for field in (field for field in ("fork_from", "evaluates") if plain[field]):
        plain[field]["output"] = output_there(str(document[field]["output"]), plain[field]["output"])
    return plain


def _with_awaited_outputs(spec: JobSpec, there: Mapping[str, str]) -> JobSpec:
    """What a job reads in an output that it waits for lies where that output does, whatever this machine has."""

    def moved(place: Any) -> Any:
        within = (here for here in there if isinstance(place, str) and f"{place}/".startswith(f"{here}/"))
        return next((there[here] + place.removeprefix(here) for here in within), place)

    def moved_data(data: DataSpec) -> dict[str, Any]:
        return with_paths(data, lambda entry: moved(entry.source.path))

    plain = spec.plain() | {"workdir": moved(spec.workdir)}
    plain["wait_for"] = [wait | {"output": there[wait["output"]]} for wait in plain["wait_for"]]
    if not spec.brings_code:
        plain["model"] |= {field: moved(plain["model"][field]) for field in ("from", "tokenizer")}
        if spec.model.adapter:
            plain["model"]["lora"]["from"] = moved(spec.model.adapter)
        plain["train"]["teacher"] = moved(spec.train.teacher)
        plain |= {"data": moved_data(spec.data), "changes": with_mixtures(spec, lambda data: moved_data(data)["train"])}
    return JobSpec.model_validate(plain)


def settings_for_service(
    service: Transport, spec: JobSpec, settings: Mapping[str, Any], folder: Path, on_progress: OnProgress | None = None
) -> dict[str, Any]:
    """The `set` of a change to the job with that spec. Relative paths start at `folder`."""
    steering, others = split_settings(settings)
    checked = checked_settings(spec, steering, folder) if steering else {}
    uploader = _Uploader(service, on_progress or (lambda *_: None))
    path_there = functools.cache(functools.partial(_path_there, spec, service, uploader))

    def mixture_there(data: DataSpec) -> Any:
        return with_paths(data, path_there)["train"]

    section = others.get("milestone_job")
    names_workdir = others.get(_MILESTONE_WORKDIR) or (isinstance(section, Mapping) and section.get("workdir"))
    if others.get("changes") or names_workdir:
        updated = with_settings(spec, 1, others, folder)
        if others.get("changes"):
            others["changes"] = with_mixtures(updated, mixture_there)
        if names_workdir and updated.milestone_job:
            workdir = _workdir_there(service, uploader, _MILESTONE_WORKDIR, str(updated.milestone_job.workdir))
            if isinstance(section, Mapping):
                others["milestone_job"] = {**section, "workdir": workdir}
            if _MILESTONE_WORKDIR in others:
                others[_MILESTONE_WORKDIR] = workdir
    if TRAIN in checked:
        checked[TRAIN] = mixture_there(DataSpec(train=checked[TRAIN]))
    return checked | others


def _workdir_there(service: Transport, uploader: "_Uploader", field: str, workdir: str) -> str:
    files = _code_files(workdir)
    return uploader.upload(field, files) if files and not _sees(service, list(files.values())) else workdir


def _code_files(workdir: str | None) -> dict[str, Path]:
    """Without hidden files, caches, virtual environments and runs."""
    files: dict[str, Path] = {}
    for folder, folders, names in os.walk(workdir) if workdir else ():
        is_foreign = folder != workdir and not {"pyvenv.cfg", "run.json"}.isdisjoint(names)
        folders[:] = [name for name in folders if not (is_foreign or name.startswith((".", "__pycache__")))]
        paths = (Path(folder, name) for name in names if not (is_foreign or name.startswith(".")))
        files |= {str(path.relative_to(str(workdir))): path for path in paths if path.is_file()}
    return files


def _local_inputs(spec: JobSpec) -> dict[str, dict[str, Path]]:
    """The files of each field, by their names in the upload. What is not on this machine is left to the service."""

    def within(folder: str | None, files: Sequence[object]) -> dict[str, Path]:
        return {os.path.relpath(str(file), folder): Path(str(file)) for file in files}

    model, inputs = spec.model, {}
    if _is_here(model.source):
        own_tokenizer = [] if model.tokenizer else tokenizer_files(model)
        inputs["model.from"] = within(model.source, [*model_files(model), *own_tokenizer])
    if _is_here(model.tokenizer):
        inputs["model.tokenizer"] = within(model.tokenizer, tokenizer_files(model))
    if _is_here(model.adapter):
        inputs["model.lora.from"] = within(model.adapter, adapter_files(model))
    if (teacher := teacher_spec(spec)) and _is_here(teacher.source):
        inputs["train.teacher"] = within(teacher.source, [*model_files(teacher), *tokenizer_files(teacher)])
    return inputs


def _data_for_service(spec: JobSpec, service: Transport, uploader: "_Uploader") -> dict[str, Any]:
    """The spec's `data` and `changes`."""
    path_there = functools.cache(functools.partial(_path_there, spec, service, uploader))
    data, template = with_paths(spec.data, path_there), template_file(spec.data)
    if template and _is_here(template) and not _sees(service, [Path(template)]):
        data["chat_template"] = read_template(spec.data)  # small enough to travel in the spec
    return {"data": data, "changes": with_mixtures(spec, lambda mixture: with_paths(mixture, path_there)["train"])}


def _path_there(spec: JobSpec, service: Transport, uploader: "_Uploader", entry: Entry) -> str:
    path = entry.source.path
    try:
        locations, left_out = entry.listing(Output(str(spec.output))) if os.path.isabs(path) else ({}, [])
    except InputError:
        if _is_here(path):
            raise
        return path
    if not (files := list(map(Path, locations))) or _sees(service, files):
        return path
    with tempfile.TemporaryDirectory() as folder:
        names = Path(folder, LEFT_OUT_OF_UPLOAD)  # so that the job can still say what was left out
        names.write_text("".join(f"{_printable(name)}\n" for name in left_out), "utf-8")
        return uploader.upload(entry.field, _numbered(files) | ({names.name: names} if left_out else {}))


def _numbered(files: Sequence[Path]) -> dict[str, Path]:
    """So that their order, and with it the run, stays the same. An index keeps the name of its tokens."""
    named = {}
    for at, index in paired(list(map(str, files))):
        named[name := f"{at:08d}-{_printable(files[at].name)[-50:]}"] = files[at]
        if index is not None:
            named[str(index_name(name))] = files[index]
    return named


def _is_here(location: str | None) -> bool:
    return location is not None and os.path.isabs(location) and os.path.exists(location)


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "_" for letter in name)


def _sees(service: Transport, files: Sequence[Path], output: str | None = None) -> bool:
    sample = files[:: ceil_div(len(files), _FILES_TO_COMPARE)]
    versions = {str(file): status.version if (status := LocalPath(file).status()) else "" for file in sample}
    answer = service.request("POST", "/v1/uploads/lookup", content=json.dumps({"files": versions, "output": output}))
    return bool(answer["shared"])


class _Uploader:
    def __init__(self, service: Transport, on_progress: OnProgress) -> None:
        self._service = service
        self._on_progress = on_progress
        self._deed, self._done_bytes, self._total_bytes = "", 0, 0

    def upload(self, field: str, files: Mapping[str, Path]) -> str:
        """Gives the folder in which the service then has them."""
        if strange := next((file for file in files.values() if not file.is_file()), None):
            raise InputError(
                f"{field}: {strange} is not a regular file, so it cannot be uploaded. Save its content to one."
            )
        try:
            self._begin(f"Hashing {field}", list(files.values()))
            digests = {name: self._digest(file) for name, file in files.items()}
            by_digest = {digests[name]: file for name, file in files.items()}
            missing = self._missing(list(by_digest))
            self._begin(f"Uploading {field}", [by_digest[digest] for digest in missing])
            for digest in missing:
                size = {"Content-Length": str(by_digest[digest].stat().st_size)}
                self._service.request(
                    "PUT", f"/v1/uploads/files/{digest}", content=self._read(by_digest[digest]), headers=size
                )
        except OSError as error:
            raise InputError(
                f"{field}: {error.filename} cannot be read ({error.strerror}). Check its permissions."
            ) from None
        listing = json.dumps({"version": 1, "files": digests}, sort_keys=True).encode()
        digest = hashlib.sha256(listing).hexdigest()
        self._service.request("PUT", f"/v1/uploads/files/{digest}", content=listing)
        # A store copies each file into the folder, which takes as long as it takes.
        return str(self._service.request("PUT", f"/v1/uploads/folders/{digest}", timeout=None)["location"])

    def _missing(self, digests: Sequence[str]) -> list[str]:
        parts = (digests[start : start + _DIGESTS_A_REQUEST] for start in range(0, len(digests), _DIGESTS_A_REQUEST))
        answers = (self._service.request("POST", "/v1/uploads/missing", json={"sha256": part}) for part in parts)
        return [digest for answer in answers for digest in answer["sha256"]]

    def _begin(self, deed: str, files: Sequence[Path]) -> None:
        self._deed, self._done_bytes, self._total_bytes = deed, 0, sum(file.stat().st_size for file in files)

    def _digest(self, file: Path) -> str:
        digest = hashlib.sha256()
        for chunk in self._read(file):
            digest.update(chunk)
        return digest.hexdigest()

    def _read(self, path: Path) -> Iterator[bytes]:
        with open(path, "rb") as file:
            left = os.fstat(file.fileno()).st_size
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                yield chunk
                left, self._done_bytes = left - len(chunk), self._done_bytes + len(chunk)
                self._on_progress(self._deed, self._done_bytes, self._total_bytes)
