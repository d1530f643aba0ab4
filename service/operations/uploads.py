"""A user's uploads. Each file is kept once, under its SHA-256, and a folder under that of the list of its files."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from everstep.service.domain.users import Roots, User
from everstep.service.operations.upload_quota import UploadMeter
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.path import Sink, StoragePath
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.trees import remove_tree, total_bytes

SHA256 = r"^[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=SHA256)]
_MAX_LISTING_BYTES = 64 << 20
_STALE_SECONDS = 3600  # of a file that was arriving when a service died
_meter_of = functools.cache(UploadMeter)


class _Listing(BaseModel):
    version: Literal[1]
    files: dict[str, Digest]


class Uploads:
    def __init__(self, roots: Roots, user: User) -> None:
        self._roots = roots
        self._user = user
        self.folder: StoragePath = storage_path(roots.uploads_folder(user))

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
        self._mark_used()
        found = self.folder.map(lambda digest: self._file(digest).status(), digests)
        return [digest for digest, status in zip(digests, found, strict=True) if status is None]

    def add_file(self, digest: str, chunks: Iterable[bytes], stated_bytes: int = 0) -> None:
        """One that is there already is only checked, so it needs no room, and its folders keep sharing it."""
        actual, size_bytes = hashlib.sha256(), 0
        with contextlib.ExitStack() as stack:
            if is_new := self._file(digest).status() is None:
                grow_to = stack.enter_context(_meter_of(str(self.folder)).receiving(self._user))
                grow_to(stated_bytes)
                file = stack.enter_context(_appearing_whole(self._file(digest)))
            for chunk in chunks:
                actual.update(chunk)
                if is_new:
                    grow_to(size_bytes := size_bytes + len(chunk))
                    file.write(chunk)
            if actual.hexdigest() != digest:
                raise InputError(f"the upload's SHA-256 is {actual.hexdigest()}, not {digest}. Did the file change?")
        self._mark_used()

    def add_folder(self, digest: str) -> str:
        """Gives its location. `digest` is that of an uploaded list of files."""
        files, folder = self._read_listing(digest), self.folder / digest
        if absent := self.missing(sorted(set(files.values()))):
            raise InputError(f"the list names the file {absent[0]}, which has not been uploaded.")
        with _meter_of(str(self.folder)).receiving(self._user) as grow_to:
            if folder.is_remote and self._user.max_upload_bytes is not None:  # which has copies, and no links
                sizes = (self.folder / "files").sizes()
                grow_to(sum(sizes[one] for one in files.values()) - total_bytes(folder))
            folder.map(lambda name: _copy(self._file(files[name]), folder / name), files)
        self._mark_used()
        return str(folder)

    def last_used(self) -> float:
        """When the user last began or finished an upload."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return float((self.folder / ".used").read_bytes())
        return 0

    def remove_all_but(self, needed: Collection[str], dry_run: bool) -> Iterator[tuple[str, int]]:
        """Gives each folder or file that goes, with its size. `needed` are paths or globs within the uploads."""
        kept = set()
        for place in needed:
            if not (found := re.match(r"(?:files/)?([0-9a-f]{64})", place.removeprefix(f"{self.folder}/"))):
                return  # such a glob may take in any of them
            kept.add(found[1])
        folders = [name for name in self.folder.names() if re.fullmatch(SHA256, name)]
        in_use, sizes = set(kept), (self.folder / "files").sizes()
        for name in kept.intersection(folders):
            in_use.update(self._listed_in(name))
        # Each folder goes before its files, and is told with those that no other has.
        for name in (name for name in folders if name not in kept):
            own = {name, *self._listed_in(name)}.intersection(sizes) - in_use
            size_bytes = sum(map(sizes.pop, own)) + (total_bytes(self.folder / name) if self.folder.is_remote else 0)
            for path in () if dry_run else (self.folder / name, *map(self._file, own)):
                remove_tree(path)
            yield str(self.folder / name), size_bytes
        for name in (name for name in sizes if name not in in_use and not self._is_arriving(name)):
            if not dry_run:
                self._file(name).remove()
            yield str(self._file(name)), sizes[name]

    def _listed_in(self, digest: str) -> Collection[str]:
        with contextlib.suppress(InputError):
            return self._read_listing(digest).values()
        return ()

    def _is_arriving(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return name.startswith(".") and time.time() - os.path.getmtime(str(self._file(name))) < _STALE_SECONDS
        return True

    def _mark_used(self) -> None:
        self.folder.make_folder(parents=True)
        (self.folder / ".used").overwrite(str(time.time()).encode())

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
        return self.folder / "files" / digest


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
