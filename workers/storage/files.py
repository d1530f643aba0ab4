"""Writes that a crash cannot leave half done."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everstep"
    return Path(os.environ.get("EVERSTEP_CACHE") or default)


def mark_used(entry: Path) -> None:
    """For the retention of the cache, as many disks keep no access times."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def replace_file(path: Path, content: bytes) -> None:
    with _staged(path, content) as staged:
        staged.replace(path)


def create_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Make `path` appear whole. Raises FileExistsError for all but the first of any number of callers."""
    with _staged(path, content, mode) as staged:
        os.link(staged, path)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _staged(path: Path, content: bytes, mode: int = 0o666) -> Iterator[Path]:
    staged = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield staged
        sync_path(path.parent)
    finally:
        staged.unlink(missing_ok=True)
