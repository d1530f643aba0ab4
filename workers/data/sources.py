"""Finds the files that `data.train` or `data.eval` names."""

import fnmatch
import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from everstep.workers.contract.errors import InputError
from everstep.workers.data.records import DataError, about
from everstep.workers.data.streams import open_text
from everstep.workers.data.token_files import with_indexes
from everstep.workers.storage.data_sets import CARD, Choice, choose_files
from everstep.workers.storage.locations import canonical
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.remote_path import RemotePath


def list_objects(source: RemotePath, output: Output | None, field: str) -> list[StoragePath]:
    try:
        found = [source] if source.status() else _with_prefix(source) or _remote_matches(source)
    except OSError as error:
        raise InputError(f"{field} is {source}, which cannot be read ({error.strerror}).") from None
    own = tuple(f"{path}/" for path in output.written()) if output else ()
    files = [file for file in found if not f"{file}/".startswith(own)]
    if not files:
        raise InputError(f"{field} is {source}, which does not exist or is empty. Correct the URL.")
    return files


def _with_prefix(source: RemotePath) -> list[StoragePath]:
    """Megatron names its two files by what they have in common."""
    tokens = source.parent / f"{source.name}.bin"
    return [tokens] if source.parts and tokens.status() else []


def _remote_matches(source: RemotePath) -> list[StoragePath]:
    """Only the part that does not exist is a pattern, so a folder may be called `data [v2]`."""
    root = source
    while glob.has_magic("/".join(root.parts)) and not root.exists():
        root = root.parent
    pattern = source.parts[len(root.parts) :]
    return [file for file in root.files() if _is_named(str(file).removeprefix(f"{root}/").split("/"), pattern)]


def _is_named(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """A pattern that matches a folder names all under it. Only a dot matches the dot of a hidden name."""
    if not pattern:
        return not any(part.startswith(".") for part in parts)
    if not parts:
        return False
    is_hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _is_named(parts, pattern[1:]) or (not is_hidden and _is_named(parts[1:], pattern))
    return not is_hidden and fnmatch.fnmatchcase(parts[0], pattern[0]) and _is_named(parts[1:], pattern[1:])


SAMPLE_PREFIX = "sample:"
PYTHON_STDLIB = "sample:python-stdlib"
LEFT_OUT_OF_UPLOAD = ".left-out"  # names, one a line
# An upload is named by a SHA-256, and numbers the files that the client has chosen.
_UPLOADED = re.compile(r".*/[0-9a-f]{64}/\d{8}-[^/]*", re.DOTALL)
_CARD_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class Listing:
    files: list[StoragePath]
    left_out: list[StoragePath]  # of a folder: its other splits, its card and its metadata


def list_source(source: str, output: Output | None = None, choice: Choice = Choice()) -> Listing:
    """A folder is a data set. A file or a glob is taken as written."""
    files, folder = list_files(source, output, choice.field), f"{storage_path(source)}/"
    is_folder = not source.startswith(SAMPLE_PREFIX) and all(str(file).startswith(folder) for file in files)
    if not is_folder and (choice.config or choice.split):
        raise InputError(f"{choice.field} gives a config or split for {source}, which is no folder. Remove it.")
    if not is_folder:
        return Listing(files, [])
    if all(_UPLOADED.fullmatch(str(file)) and str(file) == folder + file.name for file in files):
        return Listing(files, _left_out_of_upload(storage_path(source), choice.field))
    by_name = {str(file).removeprefix(folder): file for file in files}
    with about(choice.field):
        chosen = set(choose_files(source, list(by_name), _start_of(by_name.get(CARD)), choice))
    return Listing(*([file for name, file in by_name.items() if (name in chosen) is side] for side in (True, False)))


def list_files(source: str, output: Output | None = None, field: str = "data.train") -> list[StoragePath]:
    """In an order that depends on the names alone. Hidden files, and what the run itself writes, are left out."""
    if source == PYTHON_STDLIB:
        return list(map(storage_path, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    if source.startswith(SAMPLE_PREFIX):
        raise InputError(f"{field} is {source}, but there is no such sample. Use {PYTHON_STDLIB}.")
    with about(field):
        if isinstance(path := storage_path(source), RemotePath):
            return with_indexes(list_objects(path, output, field))
        matches = _matches(source)
        if not matches:
            raise InputError(
                f"{field} is {source}, which does not exist. Correct the path: "
                "a relative one starts at the spec file's folder, or at the service's over REST."
            )
        files = _each_once(sorted({file for match in matches for file in _files_under(match)}), output)
        if not files:
            raise InputError(f"{field} is {source}, which is empty. Put text, JSON Lines, CSV or Parquet files in it.")
        return with_indexes(list(map(storage_path, files)))


def name_before_upload(file: str) -> str | None:
    """None unless the file lies in an upload."""
    return file.rpartition("/")[2].partition("-")[2] if _UPLOADED.fullmatch(file) else None


def _left_out_of_upload(folder: StoragePath, field: str) -> list[StoragePath]:
    """Only the client has these files."""
    with about(field):
        names = _start_of(listed).splitlines() if (listed := folder / LEFT_OUT_OF_UPLOAD).status() else []
    return [folder / name for name in names if not {"", ".", ".."} & set(name.split("/"))]


def _start_of(file: StoragePath | None) -> str:
    if file is None:
        return ""
    with open_text(file, None) as content:
        return content.read(_CARD_CHARACTERS)


def _matches(source: str) -> list[Path]:
    """Only the part that does not exist is a pattern, so a folder may be called `data [v2]`."""
    path = Path(source)
    # Megatron names its two files by what they have in common, and caches its indexes in a folder of that name.
    if os.path.isfile(tokens := f"{source}.bin") and not os.path.isfile(path):
        return [Path(tokens)]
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
            raise DataError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
        for name in names:
            if not name.startswith("."):
                yield from _files_under(path / name, above | {real})


def _each_once(files: Sequence[Path], output: Output | None) -> list[Path]:
    """Links can give one file several names."""
    by_real_path: dict[str, Path] = {}
    for file in files:
        by_real_path.setdefault(os.path.realpath(file), file)
    own = tuple(f"{path}/" for path in Output(canonical(str(output.root))).written()) if output else ()
    return [file for real, file in by_real_path.items() if not f"{real}/".startswith(own)]
