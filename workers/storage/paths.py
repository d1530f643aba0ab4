"""From a path or URL to the place that it names."""

import contextlib
import os
import shutil
from pathlib import Path

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.locations import canonical, checked_location, is_url
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.remote_path import RemotePath

_PRIVATE_TO_A_PROCESS = ("memory://",)


def storage_path(location: str | Path | StoragePath) -> LocalPath | RemotePath:
    if isinstance(location, LocalPath | RemotePath):
        return location
    text = str(location)
    if not (is_url(text) and is_url(text := canonical(text))):
        return LocalPath(text)
    scheme, _, rest = text.partition("://")
    bucket, *parts = rest.split("/")
    return RemotePath(f"{scheme}://{bucket}", tuple(parts))


def absolute_location(field: str, typed: str, folder: Path = Path()) -> str:
    """What a user typed, checked. A relative path starts at `folder`."""
    location = checked_location(field, typed)
    return location if is_url(location) else os.path.abspath(os.path.join(folder, os.path.expanduser(location)))


def lasting_location(field: str, typed: str, folder: Path = Path()) -> str:
    """For what is written, which other processes must see."""
    location = absolute_location(field, typed, folder)
    if location.startswith(_PRIVATE_TO_A_PROCESS):
        raise InputError(f"{field} is {location}, which only one process could see. Give a folder or an s3:// URL.")
    return location


def copy_files(source: StoragePath, destination: StoragePath) -> None:
    """Each replaces any file of its name. Of callers that race, one wins."""
    for file in source.files():
        target = destination / str(file).removeprefix(f"{source}/")
        target.parent.make_folder(parents=True)
        target.remove()
        with contextlib.suppress(FileExistsError), file.reading() as content, target.writing() as written:
            shutil.copyfileobj(content, written)
