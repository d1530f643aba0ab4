"""A file in any storage, for libraries that seek."""

import io
from typing import Any

from everstep.workers.storage.path import StoragePath


class RandomAccess(io.RawIOBase):
    def __init__(self, path: StoragePath) -> None:
        status = path.status()
        self._path, self._size_bytes, self._at = path, status.size_bytes if status else 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size_bytes}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = self._path.read_into(memoryview(buffer), self._at)
        self._at += count
        return count
