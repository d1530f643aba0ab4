"""Reads a large source of tokens where it lies, with no copy and no pass over its tokens or its indexes."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataFile, FileOptions, Source, contents_key
from everstep.workers.data.file_batches import sizes_of
from everstep.workers.data.file_formats import paired
from everstep.workers.data.fingerprints import SAME_TIME, fingerprint, is_as_written, is_sampled, size_of, version_of
from everstep.workers.data.order import mixed
from everstep.workers.data.records import DataError
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.spans import Documents, Integers, content_id
from everstep.workers.data.streams import open_raw
from everstep.workers.data.token_cache import documents_of, locked, tokens_folder
from everstep.workers.data.token_indexes import MarkedDocuments, TokenIndex, open_index
from everstep.workers.data.token_layouts import TokenLayout, check_ids, has_array_header, layout_of
from everstep.workers.storage.files import mark_used, replace_file
from everstep.workers.storage.hub_datasets import HUB_PREFIX
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

_MOST_COPIED_BYTES = 1 << 30
_STRETCH_TOKENS = 1 << 20  # stored runs name their held-out tokens by these
_MOST_MAPPED_INDEXES = 64


def is_read_in_place(locations: Sequence[str], known: Sequence[DataFile], options: FileOptions) -> bool:
    """A file that the run or its parent has `known` is read as it was, or its tokens would not be known again."""
    suffixes = (".bin", ".ds", ".npy") if options.dtype else (".bin", ".ds")
    flat = [one for one in locations if one.endswith(suffixes) and not one.startswith(HUB_PREFIX)]
    if not flat:
        return False
    sizes = dict(zip(flat, sizes_of(list(map(storage_path, flat))), strict=True))
    before = _read_before(sizes, [file for file in known if file.path.endswith(suffixes)])
    can_be = len(flat) == len(paired(locations)) and not any(map(is_url, locations))
    can_be = can_be and not any(has_array_header(storage_path(one)) for one in flat)  # its padding is to be left out
    if True in before and (False in before or not can_be):
        raise DataError(
            f"{before[True]} is read in place, and cannot share a source with files that are copied to the cache. "
            "Give it a source of its own, on a file system."
        )
    return True in before or (can_be and not before and sum(sizes.values()) > _MOST_COPIED_BYTES)


def _read_before(sizes: dict[str, int], known: Sequence[DataFile]) -> dict[bool, str]:
    """For each way of reading, in place or not, one of the `known` files that is among those with these sizes."""

    @functools.cache
    def samples_of(size: int) -> set[str]:
        return {fingerprint(one, samples=True).sha256 for one in sizes if sizes[one] == size}

    def has_moved_here(file: DataFile) -> bool:
        """Shards often have equal sizes. Where samples cannot be had, the size alone decides."""
        if is_sampled(file):
            return file.sha256 in samples_of(size_of(file))
        return not os.path.isfile(file.path) or fingerprint(file.path, samples=True).sha256 in samples_of(size_of(file))

    before, all_sizes = dict[bool, str](), set(sizes.values())
    for file in known:
        if is_sampled(file) not in before and (
            file.path in sizes or (size_of(file) in all_sizes and has_moved_here(file))
        ):
            before[is_sampled(file)] = file.path
    return before


class InPlaceTokens(SourceTokens):
    """Each read checks that its file is unchanged, and that its ids are within the vocabulary.

    To hash documents would take a pass over all tokens, so `documents` are stretches of a file, known by their place.
    """

    def __init__(self, files: Sequence[DataFile], source: Source, vocab_size: int, verifies: bool = False) -> None:
        pairs = paired([file.path for file in files])
        self._files = [files[at] for at, _ in pairs]
        self._indexes = [None if at is None else files[at] for _, at in pairs]
        self._source, self._vocab_size = source, vocab_size
        how = "" if all(self._indexes) else f" {source.options.dtype} {source.delimiters}"
        self.digest = hashlib.sha256(f"{contents_key(files)}{how}".encode()).hexdigest()[:32]
        self.folder = tokens_folder() / self.digest
        mark_used(self.folder)
        self.trained, self.splits, self.rewritten = None, np.empty(0, np.int64), 0
        self._mapped = functools.lru_cache(_MOST_MAPPED_INDEXES)(self._map)
        for file in files if verifies else ():
            _unchanged(file)
        self._layouts = self._read_layouts()
        self._first_tokens = np.cumsum([0, *(layout.tokens for layout in self._layouts)])
        self._first_documents = np.cumsum([0, *(layout.documents for layout in self._layouts)])
        self.file_ends = np.repeat(self._first_documents[1:], [1 + bool(index) for index in self._indexes]).tolist()

    @property
    def token_count(self) -> int:
        return int(self._first_tokens[-1])

    @property
    def document_count(self) -> int:
        return int(self._first_documents[-1])

    @functools.cached_property
    def ends(self) -> Integers:  # type: ignore[override]
        """Only rows that are not packed need them all."""
        return np.concatenate([self._index(at).ends() + self._first_tokens[at] for at in range(len(self._files))])

    @functools.cached_property
    def ids(self) -> NDArray[np.uint64]:  # type: ignore[override]
        keys = (np.uint64(content_id(file.sha256.encode())) for file in self._files)
        pairs = zip(keys, self._layouts, strict=True)
        return np.concatenate([mixed(key + mixed(np.arange(0, one.tokens, _STRETCH_TOKENS))) for key, one in pairs])

    @functools.cached_property
    def documents(self) -> Documents:
        edges = itertools.pairwise(self._first_tokens)
        ends = [np.minimum(np.arange(start, stop, _STRETCH_TOKENS) + _STRETCH_TOKENS, stop) for start, stop in edges]
        return documents_of(self.ids, np.concatenate(ends))

    def read(self, name: str, span: slice) -> NDArray[Any]:
        return np.concatenate([self._read(*part) for part in self._in_files(span.start, span.stop)])

    def documents_at(self, places: Integers) -> Integers:
        homes, numbers = self._first_tokens.searchsorted(places, "right") - 1, np.empty_like(places)
        for at in np.unique(homes).tolist():
            within = places[homes == at] - self._first_tokens[at]
            numbers[homes == at] = self._first_documents[at] + self._index(at).documents_at(within)
        return numbers

    def ends_within(self, span: slice) -> Integers:
        parts = self._in_files(span.start + 1, span.stop)
        starts = [self._index(at).starts_within(start, stop) + self._first_tokens[at] for at, start, stop in parts]
        return np.concatenate([np.empty(0, np.int64), *starts])

    def _in_files(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each file that has some of those tokens, and where it has them."""
        while start < stop:
            at = bisect.bisect_right(self._first_tokens, start) - 1
            origin, end = int(self._first_tokens[at]), min(stop, int(self._first_tokens[at + 1]))
            yield at, start - origin, end - origin
            start = end

    def _read(self, at: int, start: int, stop: int) -> NDArray[Any]:
        file, layout = self._files[at], self._layouts[at]
        tokens = np.empty(stop - start, layout.dtype)
        with open_raw(_unchanged(file)) as content:
            content.seek(layout.header_bytes + start * tokens.itemsize)
            content.readinto(tokens.data)
        check_ids(_unchanged(file), tokens, start, self._vocab_size)  # a change during the read counts too
        return tokens.astype(np.int64)  # NumPy would join uint64 and another file's int32 as floats

    def _index(self, at: int) -> TokenIndex:
        if (index := self._indexes[at]) is None:
            return MarkedDocuments(self._layouts[at], self._source.delimiters, functools.partial(self._read, at))
        _unchanged(index)
        return self._mapped(at, index)

    def _map(self, at: int, index: DataFile) -> TokenIndex:
        with open_raw(path := _unchanged(index)) as content:
            mapped = np.memmap(content, np.uint8, "r") if size_of(index) else np.empty(0, np.uint8)
        return open_index(_unchanged(self._files[at]), path, self._layouts[at], mapped)

    def _read_layouts(self) -> list[TokenLayout]:
        """A note in the cache spares each trainer from opening every file."""
        note = self.folder / "layouts.json"
        with contextlib.suppress(OSError, ValueError):
            return [TokenLayout(*plain) for plain in json.loads(note.read_bytes())]
        dtype, pairs = self._source.options.dtype, zip(self._files, self._indexes, strict=True)
        self._layouts = [
            layout_of(_unchanged(file), _unchanged(index) if index else None, dtype, self._vocab_size)
            for file, index in pairs
        ]
        for at in range(len(self._files)):
            self._index(at).check_edges()
        with locked(self.folder):
            replace_file(note, json.dumps(list(map(dataclasses.astuple, self._layouts))).encode())
        return self._layouts


def _unchanged(file: DataFile) -> StoragePath:
    path = storage_path(file.path)
    if path.is_remote:
        raise DataError(f"{path} is in a store, but the run reads it in place. Put it on a file system.")
    if not is_as_written(file, version_of(path)):
        fingerprint(path, file)  # which names a file that cannot be read
        raise DataError(f"{path} has changed since the run began{SAME_TIME}. Restore the file.")
    return path
