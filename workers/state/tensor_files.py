"""The safetensors layout, written as a stream and read in parts.

The safetensors library needs a whole file's tensors at once, and torch to read bf16.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BF16_NAN = 0x7FC0


def header_for(pieces: Sequence[Piece], dtype: str = "F32") -> bytes:
    """What comes before the values of `pieces`, which must follow in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for piece in pieces:
        stop = start + piece.size * np.dtype(_STORED_AS[dtype]).itemsize
        entries[piece.name] = {"dtype": dtype, "shape": piece.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def to_bf16_bits(values: Values) -> NDArray[np.uint16]:
    """Rounds to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = _BF16_NAN  # the carry would turn some into zero or infinity
    return rounded


class WeightFile:
    """A shard that is one of a Hugging Face model's files. Only the pages of the parts asked for are read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._bytes = np.memmap(path, np.uint8, "r")
            self._data_start = 8 + int.from_bytes(self._bytes[:8].tobytes(), "little")
            if self._data_start > len(self._bytes):
                raise ValueError("its header is longer than the file")
            self._entries = json.loads(self._bytes[8 : self._data_start].tobytes())
            self._entries.pop("__metadata__", None)
            self.pieces = [Piece.whole(name, tuple(entry["shape"])) for name, entry in self._entries.items()]
            if self._data_start + max(entry["data_offsets"][1] for entry in self._entries.values()) > len(self._bytes):
                raise ValueError("it is cut short")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedStateError(str(path), f"is not a safetensors file: {error}") from None

    def read(self, stored: Piece, part: Piece) -> Values:
        entry = self._entries[stored.name]
        if entry["dtype"] not in _STORED_AS:
            raise DamagedStateError(str(self._path), f"has {stored.name} as {entry['dtype']}, not as F32, F16 or BF16")
        start = self._data_start + entry["data_offsets"][0]
        whole = np.frombuffer(self._bytes, _STORED_AS[entry["dtype"]], math.prod(stored.shape), start)
        values = whole.reshape(stored.shape)[part.within(stored)]
        if entry["dtype"] == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)
