"""Reads and writes an object of any size, with a few blocks in memory."""

import io
from collections.abc import Callable
from typing import Any

from everstep.workers.storage.path import FileStatus, StoragePath
from everstep.workers.storage.store_errors import store_error, translated

BLOCK_BYTES = 32 << 20  # S3 takes 10,000 parts, which makes 335 GB
_FIRST_BLOCK_BYTES = 256 << 10


class Download(io.RawIOBase):
    """Blocks start small, for those who only look at the beginning."""

    def __init__(self, path: StoragePath, status: FileStatus, fetch: Callable[[int, int], bytes]) -> None:
        self._place, self._status, self._fetch = path, status, fetch
        self._fetched_bytes = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._block and self._fetched_bytes < self._status.size_bytes:
            self._fetch_block()
        count = min(len(buffer), len(self._block))
        buffer[:count], self._block = self._block[:count], self._block[count:]
        return count

    def _fetch_block(self) -> None:
        start, size_bytes = self._fetched_bytes, self._status.size_bytes
        stop = min(size_bytes, start + min(BLOCK_BYTES, max(_FIRST_BLOCK_BYTES, 7 * start)))
        self._block, self._fetched_bytes = memoryview(self._fetch(start, stop)), stop
        is_last_of_several = start > 0 and stop == size_bytes
        if len(self._block) != stop - start or (is_last_of_several and self._place.status() != self._status):
            raise store_error(str(self._place), "it changed while it was read")


class Upload:
    def __init__(self, url: str, file: Any) -> None:
        self._url, self._file = url, file

    def write(self, content: bytes | memoryview) -> None:
        view = memoryview(content)
        flat = view.cast("B") if view.nbytes else memoryview(b"")
        with translated(self._url):
            for start in range(0, len(flat), BLOCK_BYTES):  # fsspec copies all that it is given
                self._file.write(flat[start : start + BLOCK_BYTES])

    def finish(self) -> None:
        with translated(self._url):
            self._file.close()

    def abandon(self) -> None:
        with translated(self._url):
            try:
                self._file.discard()
            finally:
                self._file.closed = True  # or the garbage collector would publish what was written so far
