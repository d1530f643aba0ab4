"""A place on a file system.

An NFS client remembers for up to a minute that a name was missing, unless its folder is opened meanwhile. So nothing
here is called missing before that is done: another node may just have written a claim or a checkpoint.
"""

import contextlib
import glob
import io
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import PosixPath
from typing import Any, ClassVar, Self

from everstep.workers.storage.files import create_file, replace_file, sync_path
from everstep.workers.storage.path import FileStatus, R, Sink, StoragePath, T


class LocalPath(PosixPath):
    is_remote: ClassVar[bool] = False

    def exists(self, **options: bool) -> bool:
        return super().exists(**options) or (self._look_again() and super().exists(**options))

    def status(self) -> FileStatus | None:
        if not (os.path.isfile(self) or (self._look_again() and os.path.isfile(self))):
            return None
        found = self.stat()
        return FileStatus(found.st_size, f"{found.st_mtime_ns}-{found.st_ctime_ns}")

    def names(self) -> list[str]:
        try:
            return sorted(self._freshly(lambda: os.listdir(self)))
        except FileNotFoundError:
            return []

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):  # removed since the listing
                if stat.S_ISREG((found := os.stat(os.path.join(self, name))).st_mode):
                    sizes[name] = found.st_size
        return sizes

    def files(self) -> list[StoragePath]:
        return [path for path in sorted(self.rglob("*")) if path.is_file()] if self.exists() else []

    def glob(self, pattern: str, **options: Any) -> Generator[Self, None, None]:
        if self.exists():
            yield from super().glob(pattern, **options)

    def read_bytes(self) -> bytes:
        with self.reading() as file:
            return file.read()

    def read_into(self, buffer: memoryview, start: int) -> int:
        with self.reading() as file:
            file.seek(start)
            return file.readinto(buffer)

    def reading(self) -> io.BufferedReader:
        return self._freshly(lambda: open(self, "rb"))

    @contextlib.contextmanager
    def writing(self) -> Iterator[Sink]:
        with open(self, "xb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                self.remove()
                raise

    def create(self, content: bytes) -> None:
        create_file(self, content)

    def overwrite(self, content: bytes) -> None:
        replace_file(self, content)

    def sync(self) -> None:
        if self.exists():
            sync_path(self)

    def make_folder(self, *, parents: bool = False) -> None:
        self.mkdir(parents=parents, exist_ok=True)

    @contextlib.contextmanager
    def replacing_folder(self) -> Iterator[StoragePath]:
        """The new folder appears only once it is whole."""
        staged = self.with_name(f".{self.name}.{uuid.uuid4().hex[:8]}.partial")
        for abandoned in self.parent.glob(staged_folders(self.name)):
            shutil.rmtree(abandoned, ignore_errors=True)
        staged.mkdir(parents=True)
        try:
            yield staged
            shutil.rmtree(self, ignore_errors=True)
            staged.rename(self)
            sync_path(self.parent)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def remove(self) -> None:
        self.unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.rmdir()

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [request(item) for item in items]

    def _freshly(self, look: Callable[[], R]) -> R:
        try:
            return look()
        except FileNotFoundError:
            self._look_again()
            return look()

    def _look_again(self) -> bool:
        """Opens the nearest folder above it that is known to exist."""
        for folder in self.parents:
            with contextlib.suppress(OSError, ValueError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                return True
        return False


def staged_folders(name: str) -> str:
    """A glob for what a kill may leave beside a folder of that name, while it is replaced."""
    return f".{glob.escape(name)}.*.partial"
