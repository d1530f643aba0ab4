"""Finds the files that `data.train` or `data.eval` names."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from everstep.workers.contract.errors import InputError
from everstep.workers.data.records import DataError, about
from everstep.workers.data.remote_sources import list_objects
from everstep.workers.data.streams import open_text
from everstep.workers.data.token_files import with_indexes
from everstep.workers.storage.data_sets import CARD, Choice, choose_files
from everstep.workers.storage.locations import canonical
from everstep.workers.storage.output import Output
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of
from everstep.workers.storage.remote_place import RemotePlace

SAMPLE_PREFIX = "sample:"
PYTHON_STDLIB = "sample:python-stdlib"
LEFT_OUT_OF_UPLOAD = ".left-out"  # names, one a line
# An upload is named by a SHA-256, and numbers the files that the client has chosen.
_UPLOADED = re.compile(r".*/[0-9a-f]{64}/\d{8}-[^/]*", re.DOTALL)
_CARD_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class Listing:
    files: list[Place]
    left_out: list[Place]  # of a folder: its other splits, its card and its metadata


def list_source(source: str, output: Output | None = None, choice: Choice = Choice()) -> Listing:
    """A folder is a data set. A file or a glob is taken as written."""
    files, folder = list_files(source, output, choice.field), f"{place_of(source)}/"
    is_folder = not source.startswith(SAMPLE_PREFIX) and all(str(file).startswith(folder) for file in files)
    if not is_folder and (choice.config or choice.split):
        raise InputError(f"{choice.field} gives a config or split for {source}, which is no folder. Remove it.")
    if not is_folder:
        return Listing(files, [])
    if all(_UPLOADED.fullmatch(str(file)) and str(file) == folder + file.name for file in files):
        return Listing(files, _left_out_of_upload(place_of(source), choice.field))
    by_name = {str(file).removeprefix(folder): file for file in files}
    with about(choice.field):
        chosen = set(choose_files(source, list(by_name), _start_of(by_name.get(CARD)), choice))
    return Listing(*([file for name, file in by_name.items() if (name in chosen) is side] for side in (True, False)))


def list_files(source: str, output: Output | None = None, field: str = "data.train") -> list[Place]:
    """In an order that depends on the names alone. Hidden files, and what the run itself writes, are left out."""
    if source == PYTHON_STDLIB:
        return list(map(place_of, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    if source.startswith(SAMPLE_PREFIX):
        raise InputError(f"{field} is {source}, but there is no such sample. Use {PYTHON_STDLIB}.")
    with about(field):
        if isinstance(place := place_of(source), RemotePlace):
            return with_indexes(list_objects(place, output, field))
        matches = _matches(source)
        if not matches:
            raise InputError(
                f"{field} is {source}, which does not exist. Correct the path: "
                "a relative one starts at the spec file's folder, or at the service's over REST."
            )
        files = _each_once(sorted({file for match in matches for file in _files_under(match)}), output)
        if not files:
            raise InputError(f"{field} is {source}, which is empty. Put text, JSON Lines, CSV or Parquet files in it.")
        return with_indexes(list(map(place_of, files)))


def _left_out_of_upload(folder: Place, field: str) -> list[Place]:
    """Only the client has these files."""
    with about(field):
        names = _start_of(listed).splitlines() if (listed := folder / LEFT_OUT_OF_UPLOAD).status() else []
    return [folder / name for name in names if not {"", ".", ".."} & set(name.split("/"))]


def _start_of(file: Place | None) -> str:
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
    own = tuple(f"{place}/" for place in Output(canonical(str(output.root))).written()) if output else ()
    return [file for real, file in by_real_path.items() if not f"{real}/".startswith(own)]
