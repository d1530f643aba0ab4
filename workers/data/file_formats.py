"""What a file's name says about how to read it. Only the last two suffixes count, since an upload shortens names."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath


class Kind(enum.Enum):
    TEXT = enum.auto()
    JSON = enum.auto()
    TABLE = enum.auto()
    PARQUET = enum.auto()
    ARROW = enum.auto()
    TOKENS = enum.auto()
    UNSUPPORTED = enum.auto()


_COMPRESSION_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd"}
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], Kind.JSON),
    **dict.fromkeys([".csv", ".tsv"], Kind.TABLE),
    ".parquet": Kind.PARQUET,
    ".arrow": Kind.ARROW,
    **dict.fromkeys([".bin", ".ds", ".npy"], Kind.TOKENS),
    # Read as plain text, these would train the model on their markup without anyone noticing.
    **dict.fromkeys([".bz2", ".gz", ".npz", ".xz", ".zip", ".zst"], Kind.UNSUPPORTED),
}


@dataclass(frozen=True)
class FileFormat:
    suffix: str  # of the content, as it is spelled
    compression_suffix: str

    @classmethod
    def of(cls, name: str) -> "FileFormat":
        path = PurePosixPath(name)
        if path.suffix.lower() in _COMPRESSION_SUFFIXES:
            return cls(PurePosixPath(path.stem).suffix, path.suffix)
        return cls(path.suffix, "")

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.suffix.lower(), Kind.TEXT)

    @property
    def has_records(self) -> bool:
        return self.kind in (Kind.JSON, Kind.TABLE, Kind.PARQUET, Kind.ARROW)

    @property
    def is_compressed(self) -> bool:
        return bool(self.compression_suffix)

    @property
    def cache_key(self) -> str:
        """Differs between names under which the same bytes give other documents."""
        if self.is_compressed and self.kind is Kind.TEXT:
            return self.compression_suffix
        return self.suffix + self.compression_suffix


def index_name(name: str) -> str | None:
    """Of the index that a file of tokens may have: Megatron's, or nanotron's."""
    return f"{name[:-4]}.idx" if name.endswith(".bin") else f"{name}.index" if name.endswith(".ds") else None


def tokens_name(name: str) -> str:
    """Of the file that an index belongs to. Any other name stays."""
    return f"{name[:-4]}.bin" if name.endswith(".idx") else name[:-6] if name.endswith(".ds.index") else name


def paired(names: Sequence[str]) -> list[tuple[int, int | None]]:
    """The place of each file that is no index, with that of the index which follows it."""
    is_index = [False, *(index_name(one) == following for one, following in itertools.pairwise(names)), False]
    return [(at, at + 1 if is_index[at + 1] else None) for at in range(len(names)) if not is_index[at]]
