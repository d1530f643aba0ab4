"""Finds the files that `data.train` names."""

import functools
import glob
import hashlib
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from everstep.workers.contract.config import DataFile
from everstep.workers.contract.errors import InputError

SAMPLE_PREFIX = "sample:"
PYTHON_STDLIB = "sample:python-stdlib"


def list_files(source: str) -> list[Path]:
    """In an order that depends on the names alone. Hidden files in a folder are left out."""
    if source == PYTHON_STDLIB:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if source.startswith(SAMPLE_PREFIX):
        raise InputError(f"data.train is {source}, but there is no such sample. Use {PYTHON_STDLIB}.")
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    if not matches:
        raise InputError(
            f"data.train is {source}, which does not exist. Correct the path: "
            "a relative one starts at the spec file's folder, or at the service's over REST."
        )
    files = sorted({file for match in matches for file in _files_under(Path(match))})
    if not files:
        raise InputError(f"data.train is {source}, which is empty. Put text files or JSON Lines in it.")
    return files


def fingerprint(path: Path) -> DataFile:
    try:
        status = path.stat()
        return DataFile(str(path), _sha256(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise InputError(f"data.train: {path} cannot be read ({error.strerror}). Every node must reach it.") from None


@functools.lru_cache(maxsize=100_000)
def _sha256(path: Path, *_file_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if not name.startswith("."))
