"""Finds a model's weight files, and knows whether they are still those that a run began with."""

import dataclasses
import hashlib
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.contract.data_config import DataFile
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.data.fingerprints import fingerprints, version_of
from everstep.workers.models.adapter_notes import ADAPTER_WEIGHTS
from everstep.workers.processes.calls import CallError, call
from everstep.workers.state.tensor_files import WeightFile
from everstep.workers.storage import hub
from everstep.workers.storage.files import cache_folder, mark_used
from everstep.workers.storage.hub_blocks import HubBlocks
from everstep.workers.storage.hub_requests import HubFile, cached_file
from everstep.workers.storage.path import Readable, StoragePath
from everstep.workers.storage.paths import storage_path

SINGLE_FILE = "model.safetensors"
INDEX = f"{SINGLE_FILE}.index.json"
_PICKLED_FILE = "pytorch_model.bin"
_CONVERSION_SECONDS = 3600
_REQUESTS_AT_ONCE = 16
# A smaller model is downloaded whole while the node warms up, before its ranks are known.
_MOST_DOWNLOADED_BYTES = 16 << 30


def listed_files(source: ModelSource) -> list[StoragePath]:
    """Those of a folder that are there, with their index."""
    names, index = _names(source, hub.find_file)
    return [*filter(None, [index, *(hub.find_file(source, name) for name in names)])]


def open_files(source: ModelSource, downloads: bool = True) -> list[WeightFile]:
    """Without `downloads`, safetensors files on the hub are read in parts, and no part is kept."""
    names = _required_names(source, hub.find_file if source.revision is None else _find_undownloaded)
    try:
        files: Sequence[Readable]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            if names[0].endswith(".bin"):
                files = [_as_safetensors(hub.require_file(source, name)) for name in names]
            elif source.revision and not downloads:
                files = [_undownloaded(source, name, HubFile) for name in names]
            elif not (source.revision and (files := _in_blocks(source, names, pool))):
                files = [hub.require_file(source, name) for name in names]
            return list(pool.map(WeightFile, files))
    except OSError as error:
        raise InputError(f"model.from: the weights of {source.location} cannot be read ({error.strerror}).") from None
    except DamagedStateError as error:
        raise InputError(f"model.from: {error}. Fetch the file again.") from None


def open_adapter_file(source: ModelSource, sha256: str = "") -> WeightFile:
    """With `sha256`, it is refused unless it still has that."""
    if not (path := hub.find_file(source, ADAPTER_WEIGHTS)):
        raise InputError(f"model.lora.from: {source.location} has no {ADAPTER_WEIGHTS}. Save the adapter as that.")
    try:
        if sha256 and fingerprints([str(path)])[0].sha256 != sha256:
            raise InputError(f"model.lora.from: {path} has changed since the run began. Restore it.")
        return WeightFile(path)
    except OSError as error:
        raise InputError(f"model.lora.from: {path} cannot be read ({error.strerror}).") from None
    except DamagedStateError as error:
        raise InputError(f"model.lora.from: {error}. Fetch the file again.") from None


def fingerprinted(model: ModelConfig) -> ModelConfig:
    """With the digests of a folder's weights as they are now. A hub model needs none, as its revision is pinned."""
    if model.source.revision or not model.pretrained:
        return model
    paths = [str(hub.require_file(model.source, name)) for name in _required_names(model.source, hub.find_file)]
    files = fingerprints(paths, list(map(DataFile, paths, model.base_sha256, model.base_versions)))
    digests, versions = zip(*((file.sha256, file.version) for file in files), strict=True)
    return dataclasses.replace(model, base_sha256=digests, base_versions=versions)


def same_base(model: ModelConfig) -> ModelConfig:
    """With the sizes and times that its files have now. It is refused if their content has changed."""
    now = fingerprinted(model)
    if model.base_sha256 not in ((), now.base_sha256):
        raise InputError(
            f"model.from: the weights in {model.source.location} have changed since the run began. "
            "Restore them, or resume with their new place, such as OUTPUT.1/model after --restart. Or start a new run."
        )
    return now


def check_same_base(model: ModelConfig) -> None:
    if model.base_sha256:
        same_base(model)


def current_versions(model: ModelConfig) -> tuple[str, ...] | None:
    """None unless it is a folder that has weights now."""
    if model.source.revision or not model.pretrained:
        return None
    folder = storage_path(model.source.location)
    return tuple(version_of(folder / name) for name in _names(model.source, hub.find_file)[0]) or None


def _required_names(source: ModelSource, find: Callable[[ModelSource, str], object]) -> list[str]:
    if names := _names(source, find)[0]:
        return names
    raise InputError(
        f"model.from: {source.location} has no {SINGLE_FILE} or {_PICKLED_FILE}. "
        "Add weights in that format, or set model.init to random."
    )


def _names(source: ModelSource, find: Callable[[ModelSource, str], object]) -> tuple[list[str], StoragePath | None]:
    """In the order in which transformers prefers them."""
    for single in (SINGLE_FILE, _PICKLED_FILE):
        if find(source, single):
            return [single], None
        if index := hub.find_file(source, f"{single}.index.json"):
            return _indexed_names(index), index
    return [], None


def _indexed_names(index: StoragePath) -> list[str]:
    paths = hub.read_json_object(index).get("weight_map")
    if not (isinstance(paths, dict) and paths and all(isinstance(name, str) for name in paths.values())):
        raise InputError(f"model.from: {index} has no weight_map of tensors to file names. Restore the file.")
    names = sorted(set(paths.values()))
    for name in names:
        if not name.isprintable() or {"", ".."} & set(name.split("/")):
            raise InputError(f"model.from: {index} names {name!r}, outside the model's folder. Restore the file.")
    return names


def _in_blocks(source: ModelSource, names: Sequence[str], pool: ThreadPoolExecutor) -> list[Readable]:
    """The files of a model so large that a node fetches only what its ranks read. No files, for any other model."""
    files = [_undownloaded(source, name, HubBlocks) for name in names]
    statuses = list(pool.map(lambda file: file.status(), files))
    is_large = sum(status.size_bytes for status in statuses if status) > _MOST_DOWNLOADED_BYTES
    return files if is_large and all(file.is_served_in_parts for file in files if isinstance(file, HubBlocks)) else []


def _undownloaded(source: ModelSource, name: str, on_hub: Callable[[ModelSource, str], Readable]) -> Readable:
    return storage_path(path) if (path := cached_file(source, name)) else on_hub(source, name)


def _find_undownloaded(source: ModelSource, name: str) -> object:
    return _undownloaded(source, name, HubBlocks).status()


def _as_safetensors(pickled: StoragePath) -> StoragePath:
    """Converted once on each node, so that a rank can read only its own rows."""
    folder = cache_folder() / "weights"
    converted = folder / hashlib.sha256(f"{pickled} {pickled.status()}".encode()).hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(converted.with_suffix(".lock")):
        if not converted.exists():
            _convert(pickled, converted)
    mark_used(converted.with_suffix(".lock"))  # its own time is its version
    return storage_path(converted)


def _convert(pickled: StoragePath, converted: Path) -> None:
    local, staged = converted.with_suffix(".bin"), converted.with_suffix(".partial")
    with pickled.reading() as file:
        if problem := hub.lfs_problem(file.peek(64)):
            raise InputError(f"model.from: {pickled} {problem}")
        if pickled.is_remote:
            with open(local, "wb") as copy:
                shutil.copyfileobj(file, copy)
    try:
        arguments = str(local if pickled.is_remote else pickled), str(staged)
        function = "everstep.workers.models.conversions:unpickle_weights"
        call(function, *arguments, timeout_seconds=_CONVERSION_SECONDS, with_torch=True)
        staged.replace(converted)
    except CallError as error:
        raise InputError(
            f"model.from: {pickled} cannot be loaded as weights alone ({error}). Save it as safetensors."
        ) from None
    finally:
        local.unlink(missing_ok=True)
        staged.unlink(missing_ok=True)
