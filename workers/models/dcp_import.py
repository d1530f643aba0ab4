"""Turns a DCP folder into a checkpoint of Everstep's, a few chunks at a time. It runs in a subprocess."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.contract.config import StoredPart
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.contract.reports import FileChecksum
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.dcp_contents import Contents, Stored
from everstep.workers.models.dcp_folder import entries_of
from everstep.workers.models.export import MAX_FILE_VALUES, grouped
from everstep.workers.models.pretrained import from_stored, module_parts, narrowed_to_tensor, tensor_box
from everstep.workers.models.trained_weights import TILE_VALUES
from everstep.workers.processes.linux import die_with_parent
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.sharding import moments_of
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path


def examine(
    origin: str, folders: Sequence[str], shape: Architecture, takes_optimizer: bool
) -> tuple[int, list[str], dict[str, dict[str, object]]]:
    """Gives the step, the notices, and AdamW's settings by parameter. It reads only a few small entries."""
    with _opened(origin, folders, shape, takes_optimizer) as contents:
        return contents.step, contents.notices, contents.settings


def convert(
    origin: str, folders: Sequence[str], shape: Architecture, output: str, checkpoint: CheckpointId
) -> list[FileChecksum]:
    """Gives the indexes. The caller commits them, since only it knows that it still holds the output."""
    die_with_parent()
    with _opened(origin, folders, shape, checkpoint.step > 0) as contents:
        if contents.step != checkpoint.step:
            raise InputError(f"fork_from: {origin} has just changed from step {checkpoint.step}. Start the job again.")
        files, source = CheckpointFiles(Output(output), checkpoint), _Source(contents, shape)
        groups = enumerate(_fill_files(source.pieces))
        return [files.write_index(number, [files.write_shard(number, group, source)]) for number, group in groups]


@contextlib.contextmanager
def _opened(origin: str, folders: Sequence[str], shape: Architecture, takes_optimizer: bool) -> Iterator[Contents]:
    try:
        entries = {key: entry for folder in folders for key, entry in entries_of(storage_path(folder)).items()}
        yield Contents(entries, shape, origin, takes_optimizer)
    except DamagedStateError as error:
        raise InputError(f"fork_from: the checkpoint is damaged: {error}. Use another.") from None


class _Source:
    """A shard with all of the state. What the folder has no moments for gets zeros."""

    def __init__(self, contents: Contents, shape: Architecture) -> None:
        self._origins: dict[Piece, tuple[Stored | None, StoredPart]] = {}
        for found in (found for found in shape.weights if found.is_trained):
            for name in (found.name, *(f"{found.name}:{moment}" for moment in moments_of(found))):
                stored = contents.stored.get(name)
                for part in _parts(found, stored):
                    self._origins[Piece(name, found.shape, part.offset, part.shape)] = stored, part
        self.pieces = list(self._origins)

    def read(self, stored: Piece, part: Piece) -> Values:
        assert part == stored
        origin, where = self._origins[part]
        if origin is None:
            return np.zeros(part.shape, np.float32)
        if origin.form.rows is not None:
            return origin.entry.read(Piece.whole("", origin.form.shape))[origin.form.rows]
        return from_stored(where, origin.entry.read(tensor_box(where)))


def _parts(found: Parameter, stored: Stored | None) -> list[StoredPart]:
    whole, parts = Piece.whole("", found.in_module(found.shape)), module_parts(found)
    if stored and stored.form.rows is not None:
        return parts
    boxes = stored.entry.boxes(TILE_VALUES) if stored else whole.tiles(TILE_VALUES)
    shared = ((part, box.overlap(tensor_box(part))) for box in boxes for part in parts)
    return [narrowed_to_tensor(part, box) for part, box in shared if box]


def _fill_files(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """A safetensors file has each name once."""
    rounds, seen = collections.defaultdict[int, list[Piece]](list), collections.Counter[str]()
    for piece in pieces:
        rounds[seen[piece.name]].append(piece)
        seen[piece.name] += 1
    return [group for one in rounds.values() for group in grouped(one, lambda piece: piece.size, MAX_FILE_VALUES)]
