"""Logs of one JSON object a line. A line that a crash cut short is never read, and is dropped by the next append.

On a file system a log is one file. In an object store it is a folder of numbered segments.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.segments import SegmentWriter, last_segment, read_segments

_TAIL_BYTES = 1 << 16


class LineWriter:
    def __init__(self, log: Path | StoragePath) -> None:
        self._log = storage_path(log)
        self._segments = SegmentWriter(self._log)

    def append(self, records: Iterable[dict[str, Any]]) -> StoragePath:
        """Gives the file that they went to. After an error, such as a full disk, give the same records first."""
        content = "".join(json.dumps(record) + "\n" for record in records).encode()
        if isinstance(self._log, Path):
            _append_to_file(self._log, content)
        elif content:
            return self._segments.append(content)
        return self._log


def append_lines(log: Path | StoragePath, records: Iterable[dict[str, Any]]) -> None:
    """Append all the records or none of them."""
    LineWriter(log).append(records)


class LineReader:
    """Each `read` gives the records that have come since the last."""

    def __init__(self, log: Path | StoragePath) -> None:
        self._log = storage_path(log)
        self._position = 0  # in bytes, or in segments

    def read(self) -> Iterator[dict[str, Any]]:
        if not isinstance(self._log, Path):
            for number, segment in read_segments(self._log, self._position):
                self._position = number + 1
                yield from map(json.loads, segment.splitlines())
        elif self._log.exists():
            with open(self._log, "rb") as file:
                file.seek(self._position)
                # A line that is being written may be finished meanwhile, and its end is no line of its own.
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    self._position += len(line)
                    yield json.loads(line)


def read_lines(log: Path | StoragePath) -> Iterator[dict[str, Any]]:
    return LineReader(log).read()


def read_last_line(log: Path | StoragePath) -> dict[str, Any] | None:
    path = storage_path(log)
    if isinstance(path, Path):
        line = _last_line_of_file(path)
    else:
        segment = last_segment(path)
        line = segment.read_bytes().rstrip(b"\n").rpartition(b"\n")[2] if segment else None
    record: dict[str, Any] | None = None if line is None else json.loads(line)
    return record


def _append_to_file(path: Path, content: bytes) -> None:
    with open(path, "a+b", buffering=0) as file:
        whole = _start_of_line(file, file.seek(0, os.SEEK_END))
        if whole < file.seek(0, os.SEEK_END):
            file.truncate(whole)
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(whole)
            raise


def _last_line_of_file(path: Path) -> bytes | None:
    if not path.exists():
        return None
    with open(path, "rb") as file:
        end = _start_of_line(file, file.seek(0, os.SEEK_END))
        if end == 0:
            return None
        file.seek(_start_of_line(file, end - 1))
        return file.readline()


def _start_of_line(file: BinaryIO, position: int) -> int:
    while position > 0:
        start = file.seek(max(0, position - _TAIL_BYTES))
        newline = file.read(position - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        position = start
    return 0
