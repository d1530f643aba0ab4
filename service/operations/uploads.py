"""A user's uploads. Each file is kept once, under its SHA-256, and a folder under that of the list of its files."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from everstep.service.domain.users import Role, Roots, User
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.path import Sink, StoragePath
from everstep.workers.storage.paths import storage_path

SHA256 = r"^[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=SHA256)]
_MAX_LISTING_BYTES = 64 << 20


class _Listing(BaseModel):
    version: Literal[1]
    files: dict[str, Digest]


class Uploads:
    def __init__(self, roots: Roots, user: User) -> None:
        user.require(Role.USER, "upload files")
        self._roots = roots
        self._user = user
        self._folder: StoragePath = storage_path(roots.uploads_folder(user))

    def is_shared(self, versions: Mapping[str, str], output: str | None) -> bool:
        """True if the user's jobs may use the very files that the client has, and that output."""
        if output and ("\0" in output or not self._roots.allows(self._user, output, to_write=True)):
            return False
        return all(
            os.path.isabs(path)
            and (status := LocalPath(path).status())
            and self._roots.allows(self._user, path)
            and status.version == version
            for path, version in versions.items()
        )

    def missing(self, digests: Sequence[str]) -> list[str]:
        found = self._folder.map(lambda digest: self._file(digest).status(), digests)
        return [digest for digest, status in zip(digests, found, strict=True) if status is None]

    def add_file(self, digest: str, chunks: Iterable[bytes]) -> None:
        actual = hashlib.sha256()
        with _appearing_whole(self._file(digest)) as file:
            for chunk in chunks:
                actual.update(chunk)
                file.write(chunk)
            if actual.hexdigest() != digest:
                raise InputError(f"the upload's SHA-256 is {actual.hexdigest()}, not {digest}. Did the file change?")

    def add_folder(self, digest: str) -> str:
        """Gives its location. `digest` is that of an uploaded list of files."""
        files, folder = self._read_listing(digest), self._folder / digest
        if absent := self.missing(sorted(set(files.values()))):
            raise InputError(f"the list names the file {absent[0]}, which has not been uploaded.")
        folder.map(lambda name: _copy(self._file(files[name]), folder / name), files)
        return str(folder)

    def _read_listing(self, digest: str) -> dict[str, str]:
        status, files = self._file(digest).status(), {}
        with contextlib.suppress(ValidationError):
            if status and status.size_bytes <= _MAX_LISTING_BYTES:
                files = _Listing.model_validate_json(self._file(digest).read_bytes()).files
        if not files:
            raise InputError(f'{digest} is not an uploaded list such as {{"version": 1, "files": {{NAME: SHA256}}}}.')
        for name in files:
            if not name.isprintable() or any(part in ("", ".", "..") for part in name.split("/")):
                raise InputError(f"the list names {name!r}, which is no path within a folder.")
        return files

    def _file(self, digest: str) -> StoragePath:
        return self._folder / "files" / digest


@contextlib.contextmanager
def _appearing_whole(path: StoragePath) -> Iterator[Sink]:
    if not isinstance(path, LocalPath):  # an object does by itself
        with path.writing() as file:
            yield file
        return
    path.parent.make_folder(parents=True)
    staged = path.with_name(f".{uuid.uuid4().hex}.partial")
    with staged.writing() as file:
        yield file
    staged.replace(path)
    path.parent.sync()


def _copy(source: StoragePath, target: StoragePath) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.link(source, target)
    elif target.status() is None:
        with source.reading() as original, target.writing() as file:
            shutil.copyfileobj(original, file)
