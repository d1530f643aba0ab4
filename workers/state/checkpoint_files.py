"""The files of one checkpoint: safetensors files, an index for each node, and the manifest that commits them.

The manifest has a checksum of itself and of each index. An index has one of each file's header and of each piece.
"""

import dataclasses
import json
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.reports import FileChecksum
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.older_checkpoints import with_fused_experts
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard, Values, read_parts
from everstep.workers.state.tensor_files import ReadAhead, header_for, read_span
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.path import StoragePath

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_MOST_VERIFIED_BYTES = 8 << 30
READ_AHEAD_BYTES = 128 << 20


@dataclass(frozen=True)
class StoredPiece:
    piece: Piece
    start: int
    crc32: int


@dataclass(frozen=True)
class FileEntry:
    name: str
    size_bytes: int
    header_bytes: int
    header_crc32: int
    pieces: tuple[StoredPiece, ...]


def checkpoint_of(path: StoragePath) -> CheckpointId | None:
    """The checkpoint that a file belongs to, by its name."""
    match = re.fullmatch(r"step-(\d+)/g(\d+)\.(\w+)-.*", f"{path.parent.name}/{path.name}")
    return CheckpointId(int(match[1]), int(match[2]), match[3]) if match else None


class CheckpointFiles:
    def __init__(self, output: Output, checkpoint: CheckpointId) -> None:
        self.id = checkpoint
        self.folder: StoragePath = output.checkpoints / f"step-{checkpoint.step:08d}"
        self.manifest = self._path(MANIFEST)

    def write_shard(self, number: int, pieces: Sequence[Piece], source: Shard) -> FileEntry:
        # Not `parents=True`: were the output's disk unmounted, that would write to whatever lies below it.
        self.folder.parent.make_folder()
        self.folder.make_folder()
        path, header = self._path(f"shard{number:05d}.safetensors"), header_for(pieces)
        stored, position = [], len(header)
        with path.writing() as file:
            file.write(header)
            for piece in pieces:
                values = source.read(piece, piece).data
                stored.append(StoredPiece(piece, position, zlib.crc32(values)))
                file.write(values)
                position += values.nbytes
        return FileEntry(path.name, position, len(header), zlib.crc32(header), tuple(stored))

    def write_index(self, number: int, entries: Sequence[FileEntry]) -> FileChecksum:
        path = self._path(f"index{number:05d}.json")
        content = json.dumps({"files": [dataclasses.asdict(entry) for entry in entries]}).encode()
        path.create(content)
        return FileChecksum(path.name, zlib.crc32(content))

    def commit(self, indexes: Sequence[FileChecksum]) -> None:
        body = {
            "version": FORMAT_VERSION,
            "step": self.id.step,
            "generation": self.id.generation,
            "time": time.time(),
            "indexes": [dataclasses.asdict(index) for index in indexes],
        }
        self.manifest.create(_signed(body))
        self.folder.parent.sync()

    def committed_at(self) -> float:
        """0 if the manifest does not say."""
        try:
            return float(json.loads(self.manifest.read_bytes())["time"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return 0

    def copy_from(self, original: "CheckpointFiles") -> None:
        """Every byte is checked on the way."""
        for path in self.paths():  # of an attempt that was cut short
            path.remove()
        shards = enumerate(original.open())
        self.commit([self.write_index(at, [self.write_shard(at, shard.pieces, shard)]) for at, shard in shards])

    def paths(self) -> list[StoragePath]:
        return list(self.folder.glob(self._path("*").name))

    def open(self) -> list["CheckpointShard"]:
        """Checks the manifest and the indexes. The large files are checked as they are read."""
        content = _read(self.manifest)
        try:
            body = {key: value for key, value in json.loads(content).items() if key != "crc32"}
        except (ValueError, AttributeError):
            raise DamagedStateError(str(self.manifest), "is not a JSON object") from None
        if _signed(body) != content:
            raise DamagedStateError(str(self.manifest), "fails its checksum")
        check_version(self.manifest, body["version"], FORMAT_VERSION)
        if (body["step"], body["generation"]) != (self.id.step, self.id.generation):
            raise DamagedStateError(str(self.manifest), f"belongs to step {body['step']}")
        by_index = self.folder.map(self._open_index, (FileChecksum(**index) for index in body["indexes"]))
        return [shard for shards in by_index for shard in shards]

    def check(self) -> None:
        """Raises DamagedStateError. Of a large checkpoint, it reads only the files' sizes and headers."""
        shards = self.open()
        is_small = sum(shard.size_bytes for shard in shards) <= _MOST_VERIFIED_BYTES
        self.manifest.map(CheckpointShard.verify if is_small else CheckpointShard.check_header, shards)

    def read(self, wanted: Sequence[Piece], may_lack: Sequence[Piece] = ()) -> Iterator[tuple[Piece, Values]]:
        shards, by_name = self.open(), {piece.name: piece for piece in wanted}
        for shard in shards:
            shard.expect(by_name)
        absent = set(may_lack).difference(*(shard.pieces for shard in shards))
        needed = [piece for piece in wanted if piece not in absent]
        return read_parts(needed, with_fused_experts(shards, needed), str(self.manifest))

    def _open_index(self, index: FileChecksum) -> list["CheckpointShard"]:
        content = _read(self.folder / index.name)
        if zlib.crc32(content) != index.crc32:
            raise DamagedStateError(str(self.folder / index.name), "fails its checksum")
        return [CheckpointShard(self.folder, from_plain(FileEntry, entry)) for entry in json.loads(content)["files"]]

    def _path(self, name: str) -> StoragePath:
        return self.folder / f"g{self.id.generation:06d}.{self.id.attempt}-{name}"


class CheckpointShard:
    def __init__(self, folder: StoragePath, entry: FileEntry) -> None:
        self.path = folder / entry.name
        self.size_bytes = entry.size_bytes
        self.pieces = [stored.piece for stored in entry.pieces]
        self._entry = entry
        self._stored = {stored.piece: stored for stored in entry.pieces}
        self._header_checked = False
        self._read_ahead = ReadAhead(self.path)

    def expect(self, wanted: Mapping[str, Piece], at_most_bytes: int = READ_AHEAD_BYTES) -> None:
        """From a store, neighbouring pieces that overlap the wanted ones will be fetched together."""
        if self.path.is_remote:
            alike = (piece for piece in self.pieces if piece.name in wanted)
            needed = (
                piece
                for piece in alike
                if len(piece.shape) == len(wanted[piece.name].shape) and piece.overlap(wanted[piece.name])
            )
            self._read_ahead.plan([(self._stored[piece].start, piece.size_bytes) for piece in needed], at_most_bytes)

    def read(self, stored: Piece, part: Piece) -> Values:
        if not self._header_checked:
            self.check_header()
        where = self._stored[stored]
        try:
            raw = self._read_ahead.read(where.start, stored.size_bytes)
        except FileNotFoundError:
            raise DamagedStateError(str(self.path), "is missing") from None
        if len(raw) != stored.size_bytes or zlib.crc32(raw.data) != where.crc32:
            raise DamagedStateError(str(self.path), f"fails its checksum at {stored.name}")
        return raw.view(np.float32).reshape(stored.shape)[part.within(stored)]

    def check_header(self) -> None:
        try:
            header = read_span(self.path, 0, self._entry.header_bytes)
        except FileNotFoundError:
            raise DamagedStateError(str(self.path), "is missing") from None
        if (size := status.size_bytes if (status := self.path.status()) else 0) != self.size_bytes:
            raise DamagedStateError(str(self.path), f"has {size:,} bytes, not {self.size_bytes:,}")
        if zlib.crc32(header.data) != self._entry.header_crc32:
            raise DamagedStateError(str(self.path), "fails its checksum in the header")
        self._header_checked = True

    def verify(self) -> None:
        self.check_header()
        self.expect({piece.name: piece for piece in self.pieces})
        for piece in self.pieces:
            self.read(piece, piece)


def _signed(body: dict[str, Any]) -> bytes:
    return json.dumps({**body, "crc32": zlib.crc32(json.dumps(body).encode())}).encode()


def _read(path: StoragePath) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedStateError(str(path), "is missing") from None
