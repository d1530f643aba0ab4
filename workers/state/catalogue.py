"""Where each piece of a checkpoint's weights or moments lies, for a reader that wants all of them."""

import functools
from array import array
from collections.abc import Sequence

import numpy as np

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import CheckpointFiles, Manifest
from everstep.workers.state.older_checkpoints import as_today
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, check_shape
from everstep.workers.state.shard_files import CheckpointShard, StoredPiece
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_LEADING_COLUMNS = 5


class Catalogue:
    """A large run has millions of pieces, so each is a row of numbers and not an object."""

    def __init__(self, files: CheckpointFiles, manifest: Manifest, weights: tuple[Piece, ...]) -> None:
        self._files = files
        self._shards: list[CheckpointShard] = []
        self._running_crc32s = array("I")
        # A row is the shard, the start, the CRC, where its running CRCs begin and end, the offset and the shape.
        self._rows = {piece.name: array("q") for piece in weights}
        shapes = {piece.name: piece.shape for piece in weights}
        wants_moments = any(":" in name for name in shapes)
        for entry in files.entries(manifest.indexes):
            for plain in entry["pieces"]:
                if (":" in plain["piece"]["name"]) == wants_moments:
                    stored = from_plain(StoredPiece, plain)
                    if (piece := as_today(stored.piece, shapes)).name in shapes:
                        check_shape(piece, shapes[piece.name], str(files.manifest))
                        self._add(piece, stored)
            self._shards.append(CheckpointShard(files.folder, entry | {"pieces": ()}))

    def read(self, box: Piece) -> Values:
        """From a store, several pieces at a time."""
        rows = np.frombuffer(self._rows[box.name], np.int64).reshape(-1, _LEADING_COLUMNS + 2 * len(box.shape))
        offsets, shapes = np.split(rows[:, _LEADING_COLUMNS:], 2, axis=1)
        overlaps = ((offsets < np.add(box.offset, box.shape)) & (offsets + shapes > box.offset)).all(axis=1)
        values = np.empty(box.shape, np.float32)

        def copy(row: list[int]) -> int:
            shard, start, crc32, first, stop, *place = row
            piece = Piece(box.name, box.global_shape, tuple(place[: len(box.shape)]), tuple(place[len(box.shape) :]))
            part = box.overlap(piece)
            assert part
            where = StoredPiece(piece, start, crc32, tuple(self._running_crc32s[first:stop]))
            values[part.within(box)] = self._shards[shard].read_at(where, part)
            return part.size

        if sum(self._files.folder.map(copy, rows[overlaps].tolist())) != box.size:
            raise DamagedStateError(str(self._files.manifest), f"lacks {box.name}")
        return values

    def _add(self, piece: Piece, stored: StoredPiece) -> None:
        first = len(self._running_crc32s)
        self._running_crc32s.extend(stored.running_crc32s)
        row = len(self._shards), stored.start, stored.crc32, first, len(self._running_crc32s)
        self._rows[piece.name].extend((*row, *piece.offset, *piece.shape))


def catalogues_of(output: Output, checkpoints: Sequence[CheckpointId], weights: tuple[Piece, ...]) -> list[Catalogue]:
    """The last are kept, since an export and a download ask for one file after another."""
    manifests = tuple((found, CheckpointFiles(output, found).read_manifest()) for found in checkpoints)
    return _catalogues(output.root, manifests, weights)


def forget_catalogue() -> None:
    """So that the next reader checks the size and the header of each file again."""
    _catalogues.cache_clear()


@functools.lru_cache(1)
def _catalogues(
    root: StoragePath, manifests: tuple[tuple[CheckpointId, Manifest], ...], weights: tuple[Piece, ...]
) -> list[Catalogue]:
    return [Catalogue(CheckpointFiles(Output(root), found), manifest, weights) for found, manifest in manifests]
