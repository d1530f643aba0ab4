"""The files of one checkpoint: safetensors files, an index for each node, and the manifest that commits them.

The manifest has a checksum of itself and of each index. An index has one of each file's header and of each piece.
"""

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.reports import FileChecksum
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard, Values
from everstep.workers.state.tensor_files import header_for
from everstep.workers.storage.files import create_file, sync_path
from everstep.workers.storage.output import Output, check_version

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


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


def checkpoint_of(path: Path) -> CheckpointId | None:
    """The checkpoint that a file belongs to, by its name."""
    match = re.fullmatch(r"step-(\d+)/g(\d+)\.(\w+)-.*", f"{path.parent.name}/{path.name}")
    return CheckpointId(int(match[1]), int(match[2]), match[3]) if match else None


class CheckpointFiles:
    def __init__(self, output: Output, checkpoint: CheckpointId) -> None:
        self.id = checkpoint
        self.folder = output.checkpoints / f"step-{checkpoint.step:08d}"
        self.manifest = self._path(MANIFEST)

    def write_shard(self, number: int, pieces: Sequence[Piece], source: Shard) -> FileEntry:
        # Not `parents=True`: were the output's disk unmounted, that would write to whatever lies below it.
        self.folder.parent.mkdir(exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        path, header = self._path(f"shard{number:05d}.safetensors"), header_for(pieces)
        stored = []
        with open(path, "xb") as file:
            file.write(header)
            for piece in pieces:
                values = source.read(piece, piece).data
                stored.append(StoredPiece(piece, file.tell(), zlib.crc32(values)))
                file.write(values)
            file.flush()
            os.fsync(file.fileno())
            return FileEntry(path.name, file.tell(), len(header), zlib.crc32(header), tuple(stored))

    def write_index(self, number: int, entries: Sequence[FileEntry]) -> FileChecksum:
        path = self._path(f"index{number:05d}.json")
        content = json.dumps({"files": [dataclasses.asdict(entry) for entry in entries]}).encode()
        create_file(path, content)
        return FileChecksum(path.name, zlib.crc32(content))

    def commit(self, indexes: Sequence[FileChecksum]) -> None:
        body = {
            "version": FORMAT_VERSION,
            "step": self.id.step,
            "generation": self.id.generation,
            "indexes": [dataclasses.asdict(index) for index in indexes],
        }
        create_file(self.manifest, _signed(body))
        sync_path(self.folder.parent)

    def paths(self) -> list[Path]:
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
        return [shard for index in body["indexes"] for shard in self._open_index(FileChecksum(**index))]

    def _open_index(self, index: FileChecksum) -> list["CheckpointShard"]:
        content = _read(self.folder / index.name)
        if zlib.crc32(content) != index.crc32:
            raise DamagedStateError(str(self.folder / index.name), "fails its checksum")
        return [CheckpointShard(self.folder, from_plain(FileEntry, entry)) for entry in json.loads(content)["files"]]

    def _path(self, name: str) -> Path:
        return self.folder / f"g{self.id.generation:06d}.{self.id.attempt}-{name}"


class CheckpointShard:
    def __init__(self, folder: Path, entry: FileEntry) -> None:
        self.path = folder / entry.name
        self.size_bytes = entry.size_bytes
        self.pieces = [stored.piece for stored in entry.pieces]
        self._entry = entry
        self._stored = {stored.piece: stored for stored in entry.pieces}
        self._header_checked = False

    def read(self, stored: Piece, part: Piece) -> Values:
        if not self._header_checked:
            self.check_header()
        where = self._stored[stored]
        try:
            raw = np.fromfile(self.path, np.uint8, stored.size_bytes, offset=where.start)
        except FileNotFoundError:
            raise DamagedStateError(str(self.path), "is missing") from None
        if len(raw) != stored.size_bytes or zlib.crc32(raw.data) != where.crc32:
            raise DamagedStateError(str(self.path), f"fails its checksum at {stored.name}")
        return raw.view(np.float32).reshape(stored.shape)[part.within(stored)]

    def check_header(self) -> None:
        header = _read(self.path, self._entry.header_bytes)
        if (size := self.path.stat().st_size) != self.size_bytes:
            raise DamagedStateError(str(self.path), f"has {size:,} bytes, not {self.size_bytes:,}")
        if zlib.crc32(header) != self._entry.header_crc32:
            raise DamagedStateError(str(self.path), "fails its checksum in the header")
        self._header_checked = True

    def verify(self) -> None:
        self.check_header()
        for piece in self.pieces:
            self.read(piece, piece)


def _signed(body: dict[str, Any]) -> bytes:
    return json.dumps({**body, "crc32": zlib.crc32(json.dumps(body).encode())}).encode()


def _read(path: Path, size_bytes: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size_bytes)
    except FileNotFoundError:
        raise DamagedStateError(str(path), "is missing") from None
