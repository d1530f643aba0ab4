"""Finds the files that `data.train` names."""

import functools
import glob
import hashlib
import os
import stat
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from everstep.workers.contract.config import DataFile
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.output import Output

SAMPLE_PREFIX = "sample:"
PYTHON_STDLIB = "sample:python-stdlib"


def list_files(source: str, output: Output | None = None) -> list[Path]:
    """In an order that depends on the names alone. Hidden files, and what the run itself writes, are left out."""
    if source == PYTHON_STDLIB:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if source.startswith(SAMPLE_PREFIX):
        raise InputError(f"data.train is {source}, but there is no such sample. Use {PYTHON_STDLIB}.")
    matches = _matches(source)
    if not matches:
        raise InputError(
            f"data.train is {source}, which does not exist. Correct the path: "
            "a relative one starts at the spec file's folder, or at the service's over REST."
        )
    files = _each_once(sorted({file for match in matches for file in _files_under(match)}), output)
    if not files:
        raise InputError(f"data.train is {source}, which is empty. Put text files or JSON Lines in it.")
    return files


def fingerprint(path: Path) -> DataFile:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
            raise InputError(f"data.train: {path} is not a regular file. Save its content to one.")
        return DataFile(str(path), _sha256(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise InputError(f"data.train: {path} cannot be read ({error.strerror}). Every node must reach it.") from None


@functools.lru_cache(maxsize=100_000)
def _sha256(path: Path, *_file_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _matches(source: str) -> list[Path]:
    """Only the part that does not exist is a pattern, so a folder may be called `data [v2]`."""
    path = Path(source)
    if os.path.exists(path):
        return [path]
    root = next((folder for folder in path.parents if os.path.isdir(folder)), path.parent)
    return [root / match for match in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]


def _files_under(path: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # a link may lead back up
        try:
            names = os.listdir(path)
        except OSError as error:
            raise InputError(f"data.train: {path} cannot be read ({error.strerror}). Check its permissions.") from None
        for name in names:
            if not name.startswith("."):
                yield from _files_under(path / name, above | {real})


def _each_once(files: Sequence[Path], output: Output | None) -> list[Path]:
    """Links can give one file several names."""
    by_real_path: dict[str, Path] = {}
    for file in files:
        by_real_path.setdefault(os.path.realpath(file), file)
    written = vars(Output(os.path.realpath(output.root))) if output else {}
    own = tuple(f"{path}/" for name, path in written.items() if name != "root")
    return [file for real, file in by_real_path.items() if not f"{real}/".startswith(own)]
