"""Reads the entries of a DCP folder through PyTorch's reader, in parts. This unpickles the folder's metadata."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.models.dcp_names import METADATA
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.random_access import RandomAccess

_BUFFER_BYTES = 1 << 20
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Entry:
    def __init__(self, reader: FileSystemReader, metadata: Any, key: str, folder: StoragePath) -> None:
        self._reader, self._metadata, self._folder, self.key = reader, metadata, folder, key
        stored = metadata.state_dict_metadata[key]
        self.tensor = stored if isinstance(stored, TensorStorageMetadata) else None
        self.shape = tuple(self.tensor.size) if self.tensor else ()

    def value(self) -> Any:
        """Of a small entry. A tensor is given as plain numbers."""
        state = {self.key: torch.empty(self.shape, dtype=torch.float64) if self.tensor else None}
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, self._metadata)
        self._load(create_default_local_load_plan(state, self._metadata), planner)
        return found.tolist() if isinstance(found := state[self.key], torch.Tensor) else found

    def read(self, box: Piece) -> Values:
        """PyTorch loads each stored chunk whole that has some of the box."""
        assert self.tensor
        dims = len(self.shape)  # a tensor of no dimension counts as one of one value
        chunk = ChunkStorageMetadata(torch.Size(box.offset[:dims]), torch.Size(box.shape[:dims]))
        target = torch.empty(chunk.sizes, dtype=torch.float32)
        self._load(LoadPlan(create_read_items_for_chunk_list(self.key, self.tensor, [chunk])), _Into(target))
        return target.numpy().reshape(box.shape)

    def boxes(self, most_values: int) -> list[Piece]:
        """The stored chunks, with small neighbours joined, so that each is loaded once."""
        assert self.tensor
        chunks = (
            Piece(self.key, self.shape or (1,), tuple(chunk.offsets) or (0,), tuple(chunk.sizes) or (1,))
            for chunk in self.tensor.chunks
        )
        boxes: list[Piece] = []
        for chunk in sorted((one for one in chunks if one.size), key=lambda one: (one.offset[1:], one.offset[0])):
            if boxes and (last := boxes[-1]).size + chunk.size <= most_values:
                rows = range(last.shape[0], last.shape[0] + chunk.shape[0])
                if last.narrow(0, rows) == chunk:
                    chunk = boxes.pop().narrow(0, range(rows.stop))
            boxes.append(chunk)
        return boxes

    @property
    def is_whole(self) -> bool:
        chunks = self.tensor.chunks if self.tensor else []
        return sum(math.prod(chunk.sizes) for chunk in chunks) == math.prod(self.shape)

    def _load(self, plan: LoadPlan, planner: DefaultLoadPlanner) -> None:
        with _reading(self._folder, f"has {self.key}, which PyTorch cannot read"):
            self._reader.read_data(plan, planner).wait()


def entries_of(folder: StoragePath) -> dict[str, Entry]:
    """By their keys, without what compiling and wrapping a module add to its parameters' names."""
    reader = FileSystemReader("")
    reader.fs = _Storage(folder)
    with _reading(folder / METADATA, "is not the metadata of a DCP checkpoint"):
        metadata = reader.read_metadata()
        reader.set_up_storage_reader(metadata, True)
        ends = sorted((one.relative_path, one.offset + one.length) for one in metadata.storage_data.values())
    sizes = folder.sizes()
    for name, end in dict(ends).items():
        if sizes.get(name, -1) < end:
            raise DamagedStateError(str(folder / name), "is cut short" if name in sizes else "is missing")
    return {_WRAPPERS.sub("", key): Entry(reader, metadata, key, folder) for key in metadata.state_dict_metadata}


@contextlib.contextmanager
def _reading(path: StoragePath, problem: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # unpickling raises anything
        raise DamagedStateError(str(path), f"{problem} ({' '.join(str(error).split())[:200]})") from None


class _Storage(FileSystem):
    """So that the folder may lie in an object store."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        file = self._folder / str(path)
        with io.BufferedReader(RandomAccess(file), _BUFFER_BYTES) if file.is_remote else file.reading() as stream:
            yield stream


class _Into(DefaultLoadPlanner):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return cast(torch.Tensor, self.transform_tensor(read_item, self._target))
