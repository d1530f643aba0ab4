"""Knows a file by its content, and hashes it again only when its size or time has changed."""

import functools
import hashlib
import stat
from collections.abc import Sequence
from pathlib import Path

from everstep.workers.contract.data_config import DataFile
from everstep.workers.data.records import DataError
from everstep.workers.storage.hub_datasets import HUB_PREFIX, fetch
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of


def open_location(location: str | Path | Place) -> Place:
    """A file of a hub data set is downloaded first."""
    return fetch(location) if isinstance(location, str) and location.startswith(HUB_PREFIX) else place_of(location)


def fingerprints(files: Sequence[str | Place], known: Sequence[DataFile] = ()) -> tuple[DataFile, ...]:
    by_path = {file.path: file for file in known}
    # A hub file counts as local, so its download stays on this thread, which has the job's token.
    return tuple(place_of(files[0]).map(lambda file: fingerprint(file, by_path.get(str(file))), files)) if files else ()


def fingerprint(file: str | Path | Place, known: DataFile | None = None) -> DataFile:
    place = open_location(file)
    try:
        if isinstance(place, Path) and not stat.S_ISREG(place.stat().st_mode):  # reading a pipe would never end
            raise DataError(f"{place} is not a regular file. Save its content to one.")
        version = version_of(place)
        is_known = known is not None and known.version == version
        return DataFile(str(file), known.sha256 if known and is_known else _sha256(place_of(place), version), version)
    except OSError as error:
        raise DataError(f"{place} cannot be read ({error.strerror}). Every node must reach it.") from None


def version_of(place: Place) -> str:
    return f"{status.size_bytes} {status.version}" if (status := place.status()) else "absent"


@functools.lru_cache(maxsize=100_000)
def _sha256(place: Place, _version: str) -> str:
    with place.reading() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
