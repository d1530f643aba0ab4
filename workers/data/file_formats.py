"""What a file's name says about how to read it. Only the last two suffixes count, since an upload shortens names."""

import enum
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
    **dict.fromkeys([".bin", ".npy"], Kind.TOKENS),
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
    def is_compressed(self) -> bool:
        return bool(self.compression_suffix)

    @property
    def cache_key(self) -> str:
        """Differs between names under which the same bytes give other documents."""
        if self.is_compressed and self.kind is Kind.TEXT:
            return self.compression_suffix
        return self.suffix + self.compression_suffix
