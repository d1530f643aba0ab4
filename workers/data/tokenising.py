"""Tokenises once, in parts. The cache is keyed by the content of the files and of the tokenizer."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from everstep.workers.contract.data_config import DataFile, DataKind
from everstep.workers.data.encoders import Encoder
from everstep.workers.data.file_batches import file_batches, sizes_of
from everstep.workers.data.file_formats import FileFormat, Kind
from everstep.workers.data.fingerprints import fingerprint, open_location
from everstep.workers.data.parts import HERE, MapParts, Progress, Tokenising, map_here
from everstep.workers.data.records import DataError
from everstep.workers.data.token_cache import FORMAT_VERSION, CacheWriter, TokenCache, Written, locked, tokens_folder
from everstep.workers.storage.path import StoragePath

_PART_CHARACTERS = 1 << 20
_ITEM_CHARACTERS = 64  # what an item costs beyond its text
_USUAL_COMPRESSION = 3
_COPIED = (DataKind.TOKENS, DataKind.LABELLED)


@dataclass
class _Part:
    items: list[Any] = field(default_factory=list)
    characters: int = 0
    file_documents: list[int] = field(default_factory=list)  # of the files that end in it
    items_of_next_file: int = 0  # that are in it or before it
    path: str = ""
    share: float = 1


def tokenise(files: Sequence[DataFile], encoder: Encoder, how: Tokenising = HERE) -> TokenCache:
    file_keys = [(FileFormat.of(file.path).cache_key, file.sha256) for file in files]
    contents = [FORMAT_VERSION, encoder.key, file_keys]
    folder = tokens_folder() / hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:32]
    cache = _built(folder, files, encoder, Tokenising(map_here, how.on_progress) if encoder.kind in _COPIED else how)
    if not cache.document_count or (not encoder.kind.has_chats and cache.token_count < 2):
        raise DataError(f"{files[0].path} is empty. Give a file with text in it.")
    return cache


def _built(folder: Path, files: Sequence[DataFile], encoder: Encoder, how: Tokenising) -> TokenCache:
    with locked(folder):
        with contextlib.suppress(FileNotFoundError, ValueError):  # not built, cut short, or changed
            return TokenCache.open(folder, verifies=True)
        writer = CacheWriter(folder, "<u2" if encoder.vocab_size <= 1 << 16 else "<u4", encoder.kind.has_labels)
        try:
            _write_batches(writer, folder / "batches", files, encoder, how)
            _write(writer, files, encoder, how)
        except BaseException:
            writer.save()
            raise
        writer.finish()
        shutil.rmtree(folder / "batches", ignore_errors=True)
        return TokenCache.open(folder)


def _write_batches(
    writer: CacheWriter, folder: Path, files: Sequence[DataFile], encoder: Encoder, how: Tokenising
) -> None:
    """Nodes that share the cache each read and tokenise whole files into it, and only their tokens are joined here."""
    if not how.map_files or writer.written.items:
        return
    paths = [open_location(file.path) for file in files]  # a hub's files are downloaded here, with the job's token
    sizes = sizes_of(paths)
    if not (batches := file_batches(sizes, len(writer.written.file_documents))):
        return
    folder.mkdir(exist_ok=True)
    (proof := folder / uuid.uuid4().hex).touch()
    local = [replace(file, path=str(path)) for file, path in zip(files, paths, strict=True)]
    work = [(folder / f"{batch.start}-{batch.stop}", local[batch.start : batch.stop]) for batch in batches]
    bytes_before = list(itertools.accumulate(sizes, initial=0))

    def tell() -> None:
        done = len(writer.written.file_documents)
        path = files[min(done, len(files) - 1)].path
        how.on_progress(Progress(path, bytes_before[done] / bytes_before[-1], writer.written.tokens))

    for built in how.map_files(functools.partial(_build_batch, encoder, proof), work, tell):
        writer.extend(TokenCache.open(built))
        shutil.rmtree(built, ignore_errors=True)
        tell()


def _build_batch(encoder: Encoder, proof: Path, batch: tuple[Path, Sequence[DataFile]], map_parts: MapParts) -> Path:
    if not proof.exists():
        raise FileNotFoundError(f"it does not share the service's cache, {proof.parents[2]}")
    return _built(*batch, encoder, Tokenising(map_parts)).folder


def _write(writer: CacheWriter, files: Sequence[DataFile], encoder: Encoder, how: Tokenising) -> None:
    pending = collections.deque[_Part]()

    def items_of_parts() -> Iterator[list[Any]]:
        for part in _parts(files, encoder, writer.written):
            pending.append(part)
            yield part.items

    for encoded in how.map_parts(encoder.encode, items_of_parts()):
        part = pending.popleft()
        writer.append(encoded, part.file_documents, part.items_of_next_file)
        how.on_progress(Progress(part.path, part.share, writer.written.tokens))


def _parts(files: Sequence[DataFile], encoder: Encoder, done: Written) -> Iterator[_Part]:
    """Those that are still to do. None holds text of a file that is not as its fingerprint says."""
    paths = [open_location(file.path) for file in files]
    sizes = sizes_of(paths)
    first, part = len(done.file_documents), _Part()
    bytes_before, total_bytes = sum(sizes[:first]), max(1, sum(sizes))
    for index in range(first, len(files)):
        file, documents, characters = files[index], 0, 0
        for number, (item, length, ended) in enumerate(encoder.read(paths, index), 1):
            documents, characters = documents + ended, characters + length
            if index == first and number <= done.items:
                continue
            part.items.append(item)
            part.characters += length + _ITEM_CHARACTERS
            if part.characters >= _PART_CHARACTERS:
                _check_unchanged(file, paths[index])
                share = (bytes_before + min(sizes[index], _stored_bytes(file, characters))) / total_bytes
                part.items_of_next_file, part.path, part.share = number, file.path, share
                yield part
                part = _Part()
        _check_unchanged(file, paths[index])
        part.file_documents.append(documents)
        bytes_before += sizes[index]
    part.path = files[-1].path
    yield part


def _check_unchanged(file: DataFile, place: StoragePath) -> None:
    if fingerprint(place, file).sha256 != file.sha256:
        raise DataError(f"{file.path} has changed since the run began. Restore the file.")


def _stored_bytes(file: DataFile, characters: int) -> int:
    file_format = FileFormat.of(file.path)
    is_compressed = file_format.is_compressed or file_format.kind is Kind.PARQUET
    return characters // _USUAL_COMPRESSION if is_compressed else characters
