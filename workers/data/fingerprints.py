"""Knows a file by its content, and hashes it again only when its size or time has changed."""

import functools
import hashlib
import stat
from collections.abc import Sequence
from pathlib import Path

from everstep.workers.contract.data_config import DataFile
from everstep.workers.data.records import DataError
from everstep.workers.storage.hub_datasets import HUB_PREFIX, fetch
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path


def open_location(location: str | Path | StoragePath) -> StoragePath:
    """A file of a hub data set is downloaded first."""
    return fetch(location) if isinstance(location, str) and location.startswith(HUB_PREFIX) else storage_path(location)


def fingerprints(files: Sequence[str | StoragePath], known: Sequence[DataFile] = ()) -> tuple[DataFile, ...]:
    by_path = {file.path: file for file in known}
    # A hub file counts as local, so its download stays on this thread, which has the job's token.
    return (
        tuple(storage_path(files[0]).map(lambda file: fingerprint(file, by_path.get(str(file))), files))
        if files
        else ()
    )


def fingerprint(file: str | Path | StoragePath, known: DataFile | None = None) -> DataFile:
    path = open_location(file)
    try:
        if isinstance(path, Path) and not stat.S_ISREG(path.stat().st_mode):  # reading a pipe would never end
            raise DataError(f"{path} is not a regular file. Save its content to one.")
        version = version_of(path)
        is_known = known is not None and known.version == version
        return DataFile(
            str(file), known.sha256 if known and is_known else _sha256(storage_path(path), version), version
        )
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}). Every node must reach it.") from None


def version_of(path: StoragePath) -> str:
    return f"{status.size_bytes} {status.version}" if (status := path.status()) else "absent"


@functools.lru_cache(maxsize=100_000)
def _sha256(path: StoragePath, _version: str) -> str:
    with path.reading() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
