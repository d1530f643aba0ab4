"""A model's files, from a folder, a store or the Hugging Face hub.

Files are fetched by name, because many mirrors do not answer requests for a listing.
"""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.hub_requests import download
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

CONFIG = "config.json"
GENERATION_SETTINGS = "generation_config.json"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def pin(location: str, revision: str, file_name: str) -> ModelSource | None:
    """The source with its revision as a commit, or None if it has no such file."""
    if is_folder(location):
        return ModelSource(location) if find_file(ModelSource(location), file_name) else None
    path = find_file(ModelSource(location, revision), file_name)
    # The hub's cache keeps files under snapshots/<commit>/.
    return ModelSource(location, path.parent.name) if path else None


def find_file(source: ModelSource, name: str) -> StoragePath | None:
    if source.revision is None:
        place = storage_path(source.location) / name
        try:
            return place if place.status() else None
        except OSError as error:
            raise InputError(f"{source.location} cannot be read ({error.strerror}).") from None

    path = download(source, name)
    return storage_path(path) if path else None


def require_file(source: ModelSource, name: str) -> StoragePath:
    path = find_file(source, name)
    if path is None:
        raise InputError(f"model.from: {source.location} lacks {name}. Restore the file.")
    return path


def is_folder(location: str) -> bool:
    """Of a spec's location, which otherwise is a hub id."""
    return is_url(location) or Path(location).is_absolute()


def is_hub_id(location: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) is not None and ".." not in location


def lfs_problem(start: bytes) -> str | None:
    """Of a file that begins with those bytes."""
    if start.removeprefix(codecs.BOM_UTF8).startswith(_LFS_POINTER):
        return "is only a Git LFS pointer to its content. Run `git lfs pull` in its repository."
    return None


def read_file(path: StoragePath) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    if problem := lfs_problem(content):
        raise InputError(f"{path} {problem}")
    return content


def read_json_object(path: StoragePath) -> dict[str, Any]:
    try:
        content = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Repair the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, such as {{...}}. Repair the file.")
    return content
