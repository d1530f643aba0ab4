"""The entries of this machine's EVERSTEP_CACHE. Each is made again when it is next needed."""

import contextlib
import json
import re
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from everstep.service.disk.needs import Needs
from everstep.service.disk.removals import Cleaning, Kind, Removal
from everstep.workers.data.run_rows import RunTokens
from everstep.workers.data.timetable import completed
from everstep.workers.data.token_cache import tokens_folder
from everstep.workers.own_code.workdir import cached_workdir
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.output import Output
from everstep.workers.storage.trees import remove_tree, statuses_within, total_bytes

_DIGEST = "[0-9a-f]" * 32
# By what they hold. EVERSTEP_CACHE may be a folder with other things in it, so only these names count.
_ENTRIES = {
    "tokens": (f"tokens/{_DIGEST}",),
    "hub": (f"hub/blocks/{_DIGEST}", f"hub/absent/{_DIGEST}", "hub/*/models--*", "hub/*/datasets--*"),
    "weights": (f"weights/{_DIGEST}",),
    "answers": (f"answers/{_DIGEST}",),
    "code": (f"code/{_DIGEST}",),
    "compiled": ("compiled",),
}
_REMOVED = ".everstep-removed-"


def cache_sizes() -> dict[str, int]:
    return {part: total_bytes(cache_folder() / part) for part in _ENTRIES}


def needed_entries(needs: Needs) -> set[Path]:
    """Those of unfinished jobs, which may have opened them long ago."""
    needed, names = set[Path](), {name.replace("/", "--") for name in needs.hub_names()}
    for job in needs.unfinished.values():
        if isinstance(record := read_any_record(Output(str(job.spec.output))), RunRecord):
            needed.update(RunTokens.of_run(record.config).cache_folders(completed(record.config)))
        elif record:
            needed.add(cached_workdir(record.config))
    needed.update(path for path in cache_folder().glob("hub/*/*--*") if path.name.partition("--")[2] in names)
    return needed | ({cache_folder() / "compiled"} if needs.unfinished else set())


def remove_unused(before: float, needed: Collection[Path], cleaning: Cleaning) -> None:
    for entry in _entries():
        with cleaning.passing_over(entry), contextlib.suppress(Timeout, FileNotFoundError):
            if entry not in needed and _last_used(entry) < before and not _is_of_the_release(entry):
                size_bytes = total_bytes(entry)
                if cleaning.dry_run or _take_away(entry, before):
                    cleaning.removed.append(Removal(Kind.CACHE, str(entry), size_bytes))
    if not cleaning.dry_run:
        with cleaning.passing_over(cache_folder()):
            _remove_remains()


def _entries() -> Iterator[Path]:
    for pattern in (pattern for patterns in _ENTRIES.values() for pattern in patterns):
        yield from sorted(cache_folder().glob(pattern))


def _last_used(entry: Path) -> float:
    """Everstep marks what it uses. Other libraries' files have only their access times."""
    files = (found for path, found in statuses_within(entry) if not path.endswith(("/lock", "/index.json")))
    marks = [entry, *filter(Path.exists, [entry.with_name(f"{entry.name}.lock")])]
    return max([*(mark.stat().st_mtime for mark in marks), *(max(found.st_atime, found.st_mtime) for found in files)])


def _is_of_the_release(entry: Path) -> bool:
    """A run of format 3 finds its held-out documents from its old tokens, and any such run may yet resume."""
    with contextlib.suppress(OSError, ValueError):
        return entry.parent == tokens_folder() and "digest" not in json.loads((entry / "index.json").read_bytes())
    return False


def _take_away(entry: Path, before: float) -> bool:
    """By a rename, so that nobody finds half of an entry."""
    lock = entry / "lock"
    with FileLock(lock, timeout=0) if lock.exists() else contextlib.nullcontext():
        if _last_used(entry) >= before:
            return False
        entry.rename(entry.with_name(f"{_REMOVED}{uuid.uuid4().hex}"))
    return True


def _remove_remains() -> None:
    for depth in ("", "*/", "hub/*/"):
        for removed in cache_folder().glob(f"{depth}{_REMOVED}*"):
            with contextlib.suppress(FileNotFoundError):  # another cleaning is at it too
                remove_tree(removed)
    for note in tokens_folder().glob(f"run-{_DIGEST}"):
        if re.fullmatch(r"\w+", name := note.read_text()) and not note.with_name(name).exists():
            note.unlink(missing_ok=True)
