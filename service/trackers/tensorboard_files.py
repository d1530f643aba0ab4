"""Writes TensorBoard's event files to any storage, by the field numbers of its event.proto and summary.proto."""

import ctypes
import functools
import re
import struct
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from everstep.service.trackers.feed import Point
from everstep.workers.contract.reports import Sample
from everstep.workers.storage.path import StoragePath

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\..*")
_OBJECT_BYTES = 256 << 10  # a store cannot append, so an object is written again until it is this large
_OF_STRINGS = b"\x08\x07"
_SESSION_START = b"\x08\x01"


def _records(is_new_file: bool, starts: Sequence[int], points: Sequence[Point]) -> Iterator[bytes]:
    if is_new_file:
        yield _record(time.time(), 0, _field(3, b"brain.Event:2"))
    for step in starts:  # each makes TensorBoard forget what it has read for this step and later ones
        yield _record(time.time(), step, _field(7, _SESSION_START))
    for point in points:
        scalars = b"".join(_field(1, _scalar(name, value)) for name, value in point.values.items())
        texts = b"".join(_field(1, _text(f"samples/{at}", one)) for at, one in enumerate(point.samples, 1))
        yield _record(point.time, point.step, _field(5, scalars + texts))


def _text(name: str, sample: Sample) -> bytes:
    """TensorBoard renders Markdown, in which indented lines stay as they are."""
    shown = "\n\nAnswer:\n\n".join(
        "\n".join(f"    {line}" for line in text.splitlines()) for text in (sample.prompt, sample.text)
    )
    tensor = _OF_STRINGS + _field(2, b"") + _field(8, shown.encode())
    return _field(1, name.encode()) + _field(9, _field(1, _field(1, b"text"))) + _field(8, tensor)


def _scalar(name: str, value: float) -> bytes:
    # The cast makes infinity of what is too large for 32 bits, where packing would raise.
    return _field(1, name.encode()) + b"\x15" + struct.pack("<f", ctypes.c_float(value).value)


def _record(time: float, step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time) + b"\x10" + _varint(step) + content
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, masked as in TFRecord files."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


class TensorBoardFiles:
    title = "TensorBoard"

    def __init__(self, folder: StoragePath) -> None:
        self.pause_seconds = 30.0 if folder.is_remote else 1.0
        self._folder = folder
        self._file: StoragePath | None = None
        self._stored = b""

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        # After a failed append the file may end in half a record, which would hide all that follows it.
        file, self._file = self._file, None
        starts = [] if rewound_to is None else [rewound_to + 1]
        is_new = file is None or len(self._stored) >= _OBJECT_BYTES
        if file is None or is_new:
            file, is_first = self._next_file()
            self._stored = b""
            if is_first:  # TensorBoard takes only a run's later starts for rewinds
                starts = [0]
        content = b"".join(_records(is_new, starts, points))
        if isinstance(file, Path):
            with open(file, "ab") as stream:
                stream.write(content)
        else:
            file.overwrite(self._stored + content)
            self._stored += content
        self._file = file

    def finish(self) -> None:
        """No file is held open."""

    def _next_file(self) -> tuple[StoragePath, bool]:
        """Files are read in the order of their names, whatever the clocks of their writers said."""
        self._folder.make_folder()
        numbers = [int(match[1]) for name in self._folder.names() if (match := _FILE_NAME.fullmatch(name))]
        number = max(int(time.time()), max(numbers, default=0) + 1)
        return self._folder / f"events.out.tfevents.{number:010}.everstep-{uuid.uuid4().hex[:8]}", not numbers
