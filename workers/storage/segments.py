"""A log on a store that cannot append: numbered objects, each written once.

They lie in folders of a thousand, so that two short listings find the last of any number.
"""

import contextlib
import re
from collections.abc import Iterator

from everstep.workers.storage.path import StoragePath

_SEGMENTS_IN_A_FOLDER = 1000


class SegmentWriter:
    def __init__(self, log: StoragePath) -> None:
        self._log = log
        self._next_number: int | None = None
        self._may_have_arrived = False
        self._arrived_bytes = 0  # of an append that failed

    def append(self, content: bytes) -> StoragePath:
        """After an error, call it again with the same content, and any more after that. None of it is stored twice."""
        if self._next_number is None:
            last = last_segment(self._log)
            self._next_number = int(last.name.removesuffix(".jsonl")) + 1 if last else 0
        while True:
            segment = self._log / f"{self._next_number // _SEGMENTS_IN_A_FOLDER:06d}/{self._next_number:09d}.jsonl"
            is_retry, self._may_have_arrived = self._may_have_arrived, True
            rest = content[self._arrived_bytes :]
            try:
                segment.create(rest)
                self._arrived_bytes = len(content)
            except FileExistsError:
                if is_retry and rest.startswith(found := segment.read_bytes()):
                    self._arrived_bytes += len(found)
            self._next_number, self._may_have_arrived = self._next_number + 1, False
            if self._arrived_bytes == len(content):
                self._arrived_bytes = 0
                return segment


def read_segments(log: StoragePath, first: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each with its number."""
    for folder in (folder for folder in _folders(log) if int(folder.name) >= first // _SEGMENTS_IN_A_FOLDER):
        for segment in _segments(folder):
            if (number := int(segment.name.removesuffix(".jsonl"))) >= first:
                with contextlib.suppress(FileNotFoundError):  # a journal drops what has been handed over
                    yield number, segment.read_bytes()


def last_segment(log: StoragePath) -> StoragePath | None:
    return next((segments[-1] for folder in reversed(_folders(log)) if (segments := _segments(folder))), None)


def _folders(log: StoragePath) -> list[StoragePath]:
    return [log / name for name in log.names() if name.isdecimal()]


def _segments(folder: StoragePath) -> list[StoragePath]:
    return [folder / name for name in folder.names() if re.fullmatch(r"\d+\.jsonl", name)]
