"""The files in which a source's tokens are kept.

`tokens.bin` holds all documents end to end, `ends.bin` where each one ends, and `ids.bin` a hash of each one's content.
For chats, `trained.bin` has a flag for each token, and `splits.bin` says where a chat starts another sequence. Each has
a `.crc` beside it. `index.json` comes last. Until then, `progress.json` says how much of the others is good.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataFile
from everstep.workers.contract.errors import InputError
from everstep.workers.data.columns import TEXT
from everstep.workers.data.fingerprints import open_location
from everstep.workers.data.order import mixed
from everstep.workers.data.parts import Encoded
from everstep.workers.data.readers import read_documents
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.spans import Documents, Integers
from everstep.workers.storage.files import cache_folder, mark_used, replace_file

FORMAT_VERSION = 2  # version 1 lacks ids, splits and checksums
_SAVE_EVERY_SECONDS = 5
_CHECKED_BLOCK_BYTES = 1 << 13
_COPIED_VALUES = 1 << 22
_MOST_VERIFIED_BYTES = 1 << 30  # larger files of tokens are checked only as their rows are read


@dataclass
class TokenCache(SourceTokens):
    folder: Path
    tokens: NDArray[Any]
    ends: Integers
    trained: NDArray[np.bool_] | None = None
    file_ends: Sequence[int] = ()  # in documents
    rewritten: int = 0
    ids: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    splits: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    largest_token: int = 0
    digest: str = ""  # of the tokens, and of which are trained
    checksums: dict[str, NDArray[np.uint32]] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path, verifies: bool = False) -> "TokenCache":
        """Raises FileNotFoundError or ValueError unless it is whole."""
        mark_used(folder)
        index = json.loads((folder / "index.json").read_bytes())

        def mapped(name: str, dtype: str, count: int) -> NDArray[Any]:
            return np.asarray(np.memmap(folder / name, dtype, "r", shape=count)) if count else np.empty(0, dtype)

        cache = cls(
            folder,
            mapped("tokens.bin", index["dtype"], index["tokens"]),
            mapped("ends.bin", "<i8", index["documents"]),
            mapped("trained.bin", "?", index["tokens"]) if index.get("has_flags") else None,
            list(itertools.accumulate(index.get("file_documents", ()))),
            index.get("rewritten", 0),
            mapped("ids.bin", "<u8", index["documents"] * ("digest" in index)),
            mapped("splits.bin", "<i8", index.get("splits", 0)),
            index.get("largest_token", 0),
            index.get("digest", ""),
        )
        for name, array in cache.arrays().items() if cache.digest else ():
            cache.checksums[name] = mapped(f"{name}.crc", "<u4", -(-array.nbytes // _CHECKED_BLOCK_BYTES))
            is_verified = verifies and (array.nbytes <= _MOST_VERIFIED_BYTES or name not in ("tokens", "trained"))
            if is_verified and not np.array_equal(_checksums(array), cache.checksums[name]):
                raise ValueError(f"{name} has changed")
        return cache

    def arrays(self) -> dict[str, NDArray[Any]]:
        of_chats = {} if self.trained is None else {"trained": self.trained, "splits": self.splits}
        return {"tokens": self.tokens, "ends": self.ends, "ids": self.ids} | of_chats

    def read(self, name: str, span: slice) -> NDArray[Any]:
        array: NDArray[Any] = getattr(self, name)
        if (checksums := self.checksums.get(name)) is not None:
            block = _CHECKED_BLOCK_BYTES // array.itemsize
            for number in range(span.start // block, -(-span.stop // block)):
                if zlib.crc32(array[number * block : (number + 1) * block].data) != checksums[number]:
                    (self.folder / "index.json").unlink(missing_ok=True)
                    raise InputError(
                        f"{self.folder / name}.bin in the token cache has changed since it was written. "
                        "Resume the job, which tokenises its data again, and check that disk."
                    )
        return array[span]

    def compute_digest(self) -> str:
        arrays = (array for name, array in self.arrays().items() if name != "ids")
        return hashlib.sha256(b"".join(_checksums(array).tobytes() for array in arrays)).hexdigest()[:32]

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def document_count(self) -> int:
        return len(self.ends)

    @functools.cached_property
    def documents(self) -> Documents:
        return documents_of(self.ids, self.ends)

    def documents_at(self, places: Integers) -> Integers:
        return self.ends.searchsorted(places, "right")

    def ends_within(self, span: slice) -> Integers:
        return self.ends[slice(*self.ends.searchsorted([span.start + 1, span.stop]))]

    def locate(self, document: int, files: Sequence[DataFile]) -> tuple[DataFile, int]:
        if not self.file_ends:  # an earlier version made this cache
            counts = (sum(1 for _ in read_documents(open_location(file.path), column=TEXT)) for file in files[:-1])
            self.file_ends = [*itertools.accumulate(counts), len(self.ends)]
        return super().locate(document, files)


def documents_of(ids: NDArray[np.uint64], ends: Integers) -> Documents:
    """An epoch takes each copy of a document once, so an id also tells how many copies come before it."""
    order = np.argsort(ids, kind="stable")
    copies = np.empty(len(order), np.uint64)
    copies[order] = np.arange(len(order)) - ids[order].searchsorted(ids[order])
    return Documents((ids + mixed(copies)).view(np.int64), ends, ids.view(np.int64))


def _checksums(array: NDArray[Any]) -> NDArray[np.uint32]:
    content = array.view(np.uint8).data
    blocks = (content[start : start + _CHECKED_BLOCK_BYTES] for start in range(0, len(content), _CHECKED_BLOCK_BYTES))
    return np.fromiter(map(zlib.crc32, blocks), "<u4")


@dataclass
class Written:
    dtype: str
    has_flags: bool
    tokens: int = 0
    documents: int = 0
    rewritten: int = 0
    file_documents: list[int] = field(default_factory=list)  # of each file that is done
    items: int = 0  # that are done of the next file
    splits: int = 0
    largest_token: int = 0

    def sizes(self) -> dict[str, int]:
        sizes = {"tokens.bin": self.tokens * np.dtype(self.dtype).itemsize}
        sizes |= {"ends.bin": self.documents * 8, "ids.bin": self.documents * 8}
        return sizes | ({"trained.bin": self.tokens, "splits.bin": self.splits * 8} if self.has_flags else {})


class CacheWriter:
    """Goes on where an earlier one was stopped. The caller holds the folder's lock."""

    def __init__(self, folder: Path, dtype: str, has_flags: bool) -> None:
        self._folder = folder
        self.written = self._saved() or Written(dtype, has_flags)
        self._saved_at = time.monotonic()
        (folder / "index.json").unlink(missing_ok=True)
        for name, size in self.written.sizes().items():
            with open(folder / name, "ab") as file:
                file.truncate(size)

    def append(self, encoded: Encoded, file_documents: list[int], items: int) -> None:
        before = self.written
        ends, splits = ((places + before.tokens).astype("<i8") for places in (encoded.ends, encoded.splits))
        arrays = encoded.tokens.astype(before.dtype), ends, encoded.ids, encoded.trained, splits
        for name, array in zip(before.sizes(), arrays, strict=False):
            with open(self._folder / name, "ab") as file:
                file.write(np.asarray(array).data)
        self.written = dataclasses.replace(
            before,
            tokens=before.tokens + len(encoded.tokens),
            documents=before.documents + len(encoded.ends),
            rewritten=before.rewritten + encoded.rewritten,
            file_documents=before.file_documents + file_documents,
            items=items,
            splits=before.splits + len(splits),
            largest_token=max(before.largest_token, int(encoded.tokens.max(initial=0))),
        )
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    def extend(self, other: TokenCache) -> None:
        """With all the files of another. Nothing of it counts until all of it is written."""
        before = self.written
        for name, array in other.arrays().items():
            with open(self._folder / f"{name}.bin", "ab") as file:
                for start in range(0, len(array), _COPIED_VALUES):
                    values = other.read(name, slice(start, min(len(array), start + _COPIED_VALUES)))
                    file.write((values + before.tokens if name in ("ends", "splits") else values).data)
        self.written = dataclasses.replace(
            before,
            tokens=before.tokens + other.token_count,
            documents=before.documents + other.document_count,
            rewritten=before.rewritten + other.rewritten,
            file_documents=before.file_documents + np.diff(other.file_ends, prepend=0).tolist(),
            splits=before.splits + len(other.splits),
            largest_token=max(before.largest_token, other.largest_token),
        )
        self.save()

    def save(self) -> None:
        for content in self.written.sizes():
            with open(self._folder / content, "ab") as file:
                os.fsync(file.fileno())
        replace_file(self._folder / "progress.json", json.dumps(dataclasses.asdict(self.written)).encode())
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self.save()
        digest = hashlib.sha256()
        for name, size in self.written.sizes().items():
            content = np.memmap(self._folder / name, np.uint8, "r") if size else np.empty(0, np.uint8)
            replace_file(self._folder / name.replace(".bin", ".crc"), checksums := _checksums(content).tobytes())
            digest.update(checksums * (name != "ids.bin"))
        index = dataclasses.asdict(self.written) | {"digest": digest.hexdigest()[:32]}
        replace_file(self._folder / "index.json", json.dumps(index).encode())
        (self._folder / "progress.json").unlink(missing_ok=True)

    def _saved(self) -> Written | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            saved = Written(**json.loads((self._folder / "progress.json").read_bytes()))
            if all((self._folder / name).stat().st_size >= size for name, size in saved.sizes().items()):
                return saved
        (self._folder / "progress.json").unlink(missing_ok=True)
        return None


def tokens_folder() -> Path:
    return cache_folder() / "tokens"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mark_used(folder)
        with FileLock(folder / "lock"):
            yield
    except OSError as error:
        raise InputError(
            f"the token cache {folder} cannot be written ({error.strerror}). Set EVERSTEP_CACHE to another folder."
        ) from None
