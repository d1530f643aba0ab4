"""Keeps the parts of a hub file that this node's ranks have read, so that each part is fetched once."""

import contextlib
import fcntl
import hashlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.layout import ceil_div
from everstep.workers.storage.files import cache_folder, mark_used, replace_file
from everstep.workers.storage.hub_access import access
from everstep.workers.storage.hub_requests import HubFile
from everstep.workers.storage.path import FileStatus
from everstep.workers.storage.remote_streams import REQUESTS_AT_ONCE

BLOCK_BYTES = 1 << 20
_BLOCKS_A_REQUEST = 16


class HubBlocks:
    """`content` is a sparse copy of the file. `marks` has a byte for each block, which is set once that is durable."""

    def __init__(self, source: ModelSource, name: str) -> None:
        from huggingface_hub import constants  # slow to import

        self._file, self._version = HubFile(source, name), str(source.revision)
        # As with whole files, each token has a cache of its own.
        key = f"{access()['cache_dir'] or constants.HF_HUB_CACHE} {source.location} {source.revision} {name}"
        self._folder = cache_folder() / "hub" / "blocks" / hashlib.sha256(key.encode()).hexdigest()[:32]
        mark_used(self._folder)

    def __str__(self) -> str:
        return str(self._file)

    @property
    def is_served_in_parts(self) -> bool:
        """A mirror may answer each request with the whole file."""
        return self.status() is not None and (self._folder / "size").exists()

    def status(self) -> FileStatus | None:
        if (note := self._folder / "size").exists():
            return FileStatus(int(note.read_bytes()), self._version)
        if (status := self._file.status()) and self._file.serves_ranges:
            with contextlib.suppress(OSError):  # the file is then downloaded whole
                self._folder.mkdir(parents=True, exist_ok=True)
                for name in ("content", "marks"):
                    (self._folder / name).touch()
                replace_file(note, str(status.size_bytes).encode())
        return status

    def read_into(self, buffer: memoryview, start: int) -> int:
        size_bytes = status.size_bytes if (status := self.status()) else 0
        if (stop := min(size_bytes, start + len(buffer))) <= start:
            return 0
        blocks = range(start // BLOCK_BYTES, ceil_div(stop, BLOCK_BYTES))
        with open(self._folder / "marks", "r+b", 0) as marks, open(self._folder / "content", "r+b") as content:
            fcntl.lockf(marks, fcntl.LOCK_EX, len(blocks), blocks.start)  # until it is closed
            if missing := _unmarked(marks, blocks):
                with ThreadPoolExecutor(REQUESTS_AT_ONCE, "hub") as threads:
                    list(threads.map(lambda run: self._fetch(run, size_bytes, content), missing))
                os.fsync(content.fileno())
                os.pwrite(marks.fileno(), b"\1" * len(blocks), blocks.start)
            content.seek(start)
            return content.readinto(buffer[: stop - start])

    def _fetch(self, blocks: range, size_bytes: int, content: BinaryIO) -> None:
        start = blocks.start * BLOCK_BYTES
        fetched = bytearray(min(size_bytes, blocks.stop * BLOCK_BYTES) - start)
        if self._file.read_into(memoryview(fetched), start) < len(fetched):
            raise OSError(0, f"the hub gave only a part of {self._file.name}")
        if os.pwrite(content.fileno(), fetched, start) < len(fetched):
            raise OSError(0, f"the disk of {self._folder} is full")


def _unmarked(marks: BinaryIO, blocks: range) -> list[range]:
    """Runs of blocks, each for one request."""
    found = os.pread(marks.fileno(), len(blocks), blocks.start).ljust(len(blocks), b"\0")
    runs, first = [], blocks.start
    for mark, alike in itertools.groupby(found):
        run = range(first, first := first + len(list(alike)))
        runs += [run[at : at + _BLOCKS_A_REQUEST] for at in range(0, len(run), _BLOCKS_A_REQUEST) if not mark]
    return runs
