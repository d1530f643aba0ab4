"""A place in an object store, or in any other store that fsspec opens. A folder is the prefix of some objects."""

import contextlib
import errno
import fnmatch
import functools
import io
import os
import posixpath
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

from everstep.workers.storage.connections import Connection, connect
from everstep.workers.storage.path import FileStatus, R, Sink, StoragePath, T
from everstep.workers.storage.remote_streams import BLOCK_BYTES, REQUESTS_AT_ONCE, Download, S3Upload, Upload
from everstep.workers.storage.store_errors import ConflictError, StoreError, store_error, translated

_CONFLICT_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "last_modified", "mtime", "created")


@dataclass(frozen=True)
class RemotePath:
    is_remote: ClassVar[bool] = True
    bucket_url: str
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join((self.bucket_url, *self.parts))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.bucket_url, self.parts[:-1])

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.bucket_url, (*self.parts, *name.split("/")))

    def exists(self) -> bool:
        return self._info() is not None

    def status(self) -> FileStatus | None:
        info = self._info()
        if info is None or info["type"] != "file":
            return None
        if info["size"] is None:
            raise store_error(str(self), "the store does not tell its size")
        return FileStatus(info["size"], str([info.get(field) for field in _VERSION_FIELDS]))

    def modified(self) -> float:
        """In Unix seconds, by the store's clock."""
        return float(self._call("modified").timestamp())

    def names(self) -> list[str]:
        return sorted({name.rstrip("/") for name in self._listed("ls", detail=False)})

    def sizes(self) -> dict[str, int]:
        try:
            listed = self._call("ls", detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(info["name"]): info["size"] for info in listed if info["type"] == "file"}

    def sizes_within(self) -> dict[str, int]:
        """Of the objects at any depth, by their paths below this one, from one listing."""
        try:
            listed = self._call("find", detail=True)
        except FileNotFoundError:
            return {}
        prefix = f"{self._path()}/"
        files = (path for path in listed if path.startswith(prefix) and not path.endswith("/"))  # no folder's mark
        return {path.removeprefix(prefix): listed[path]["size"] or 0 for path in files}

    def files(self) -> list[StoragePath]:
        keys = (key for key in self._listed("find") if not key.endswith("/"))  # those only mark a folder
        return [self / key for key in sorted(keys, key=lambda key: key.split("/"))]

    def glob(self, pattern: str) -> list[StoragePath]:
        wanted = pattern.split("/")
        below = ((file, str(file).removeprefix(f"{self}/").split("/")) for file in self.files())
        return [
            file for file, parts in below if len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))
        ]

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file"))

    def read_into(self, buffer: memoryview, start: int) -> int:
        def read_block(offset: int) -> int:
            block = self._fetch(start + offset, start + min(len(buffer), offset + BLOCK_BYTES))
            buffer[offset : offset + len(block)] = block
            return len(block)

        return sum(self.map(read_block, range(0, len(buffer), BLOCK_BYTES)))

    def reading(self) -> io.BufferedReader:
        status = self.status()
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return io.BufferedReader(Download(self, status, self._fetch), 1 << 16)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Sink]:
        upload = self._begin_upload()
        try:
            yield upload
            upload.finish()
        except BaseException:
            with contextlib.suppress(OSError):
                upload.abandon()
            raise

    def create(self, content: bytes) -> None:
        if not self._connection().creates_safely:
            self.parent.check_create()
        try:
            self._put_if_absent(content)
        except FileExistsError:
            if self.read_bytes() != content:  # a request whose answer was lost is sent again, and meets itself
                raise

    def check_create(self) -> None:
        """Tries create-if-absent in this folder, since some stores accept the condition and ignore it."""
        connection, trial = self._connection(), self / f".trial-{uuid.uuid4().hex}"
        trial.exists()  # finds a missing bucket, which some stores would make at the first write
        if connection.only_imitates_create or not trial._keeps_first_content():
            problem = "the store lacks create-if-absent (If-None-Match), so a replaced controller could damage the run"
            raise store_error(str(self), problem, errno.ENOTSUP)
        connection.creates_safely = True

    def overwrite(self, content: bytes) -> None:
        self._call("pipe_file", content)

    def sync(self) -> None:
        """An object is durable once it is written."""

    def make_folder(self, *, parents: bool = False) -> None:
        """A prefix needs no making, and a missing bucket is never made."""

    @contextlib.contextmanager
    def replacing_folder(self) -> Iterator[StoragePath]:
        """A store cannot rename, so the old files go first, and the new ones appear one by one."""
        self.remove_files()
        try:
            yield self
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove_files()
            raise

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file")

    def remove_files(self) -> None:
        for file in self.files():
            file.remove()

    def remove_if_empty(self) -> None:
        """A prefix goes with its last object."""

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        if len(items) < 2:
            return [request(item) for item in items]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "store") as threads:
            return list(threads.map(request, items))

    def _put_if_absent(self, content: bytes) -> None:
        for pause_seconds in _CONFLICT_PAUSES_SECONDS:
            with contextlib.suppress(ConflictError):
                self._call("pipe_file", content, mode="create")
                return
            time.sleep(random.uniform(0.5, 1) * pause_seconds)  # rivals must not keep meeting
        self._call("pipe_file", content, mode="create")

    def _begin_upload(self) -> Upload | S3Upload:
        if not self.bucket_url.startswith("s3://"):
            return Upload(str(self), self._call("open", "wb", block_size=BLOCK_BYTES))
        bucket, _, key = self._path().partition("/")
        request = functools.partial(self._connection().file_system.call_s3, Bucket=bucket, Key=key)
        return S3Upload(str(self), request, self.overwrite)

    def _keeps_first_content(self) -> bool:
        try:
            for content in (b"first", b"second"):
                with contextlib.suppress(FileExistsError):
                    self._put_if_absent(content)
            kept = self.read_bytes()
        except StoreError as error:
            if error.errno == errno.ENOTSUP:
                return False
            raise
        self.remove()
        return kept == b"first"

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            block: bytes = self._call("cat_file", start=start, end=stop)
        except StoreError as error:
            if error.errno == errno.ERANGE:
                return b""
            raise
        if len(block) > stop - start:
            raise store_error(str(self), "the store cannot read a part of a file", errno.ENOTSUP)
        return block

    def _info(self) -> dict[str, Any] | None:
        try:
            return dict(self._call("info"))
        except FileNotFoundError:
            return None

    def _listed(self, method: str, **options: Any) -> list[str]:
        try:
            paths = self._call(method, **options)
        except FileNotFoundError:
            return []
        prefix = f"{self._path()}/"
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix) and path != prefix]

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with translated(str(self)):
            return getattr(self._connection().file_system, method)(self._path(), *arguments, **options)

    def _path(self) -> str:
        return "/".join((self._connection().root, *self.parts))

    def _connection(self) -> Connection:
        with translated(str(self)):
            return connect(self.bucket_url)
