"""Finds the objects that a URL in `data.train` or `data.eval` names, by the rules that hold for local files."""

import fnmatch
import glob
from collections.abc import Sequence

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.output import Output
from everstep.workers.storage.place import Place
from everstep.workers.storage.remote_place import RemotePlace


def list_objects(source: RemotePlace, output: Output | None, field: str) -> list[Place]:
    try:
        found = [source] if source.status() else _with_prefix(source) or _matches(source)
    except OSError as error:
        raise InputError(f"{field} is {source}, which cannot be read ({error.strerror}).") from None
    own = tuple(f"{place}/" for place in output.written()) if output else ()
    files = [file for file in found if not f"{file}/".startswith(own)]
    if not files:
        raise InputError(f"{field} is {source}, which does not exist or is empty. Correct the URL.")
    return files


def _with_prefix(source: RemotePlace) -> list[Place]:
    """Megatron names its two files by what they have in common."""
    tokens = source.parent / f"{source.name}.bin"
    return [tokens] if source.parts and tokens.status() else []


def _matches(source: RemotePlace) -> list[Place]:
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
