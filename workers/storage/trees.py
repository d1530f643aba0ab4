"""Measures and removes a file, or a folder with all that is in it. No link is followed."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.remote_path import RemotePath


def sizes_within(root: StoragePath | Path) -> dict[str, int]:
    """By path below `root`. A file with several hard links counts under the first."""
    if isinstance(root, RemotePath):
        return root.sizes_within()
    sizes, seen = {}, set[int]()
    for path, found in statuses_within(Path(str(root))):
        # A file of which only some blocks were fetched takes up only those.
        size_bytes = min(found.st_size, max(found.st_blocks * 512, 4096))
        sizes[path.removeprefix(f"{root}/")] = size_bytes * (found.st_ino not in seen)
        seen.add(found.st_ino)
    return sizes


def total_bytes(root: StoragePath | Path) -> int:
    return sum(sizes_within(root).values())


def statuses_within(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Of each regular file, or of `root` itself if it is one."""
    below = () if root.is_symlink() else os.walk(root)
    for path in (str(root), *(os.path.join(folder, name) for folder, _, names in below for name in names)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((found := os.lstat(path)).st_mode):
                yield path, found


def remove_tree(root: StoragePath | Path) -> None:
    if isinstance(root, RemotePath):
        root.map(lambda file: file.remove(), [root] if root.status() else root.files())
    elif (path := Path(str(root))).is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
