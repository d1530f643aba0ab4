"""Logs of one JSON object a line. A line that a crash cut short is never read, and is dropped by the next append."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_TAIL_BYTES = 1 << 16


def append_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Append all the records or, on an error such as a full disk, none of them."""
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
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


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open(path, "rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def read_last_line(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with open(path, "rb") as file:
        end = _start_of_line(file, file.seek(0, os.SEEK_END))
        if end == 0:
            return None
        file.seek(_start_of_line(file, end - 1))
        record: dict[str, Any] = json.loads(file.readline())
        return record


def _start_of_line(file: BinaryIO, position: int) -> int:
    while position > 0:
        start = file.seek(max(0, position - _TAIL_BYTES))
        newline = file.read(position - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        position = start
    return 0
