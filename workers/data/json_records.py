"""Reads JSON objects: one on each line, in an array, or indented one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from everstep.workers.contract.errors import InputError
from everstep.workers.data.file_formats import FileFormat
from everstep.workers.data.records import MAX_RECORD_CHARACTERS, Position, Record
from everstep.workers.storage.path import StoragePath

_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string can mean only itself
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_BLOCK_CHARACTERS = 1 << 14
_LONGEST_TOKEN = 16  # of those that are no string or number: -Infinity, or a pair of escapes
_NOT_AN_OBJECT = 'is not a JSON object. Write it as {"text": "..."}.'


def read_json(path: StoragePath, file: TextIO) -> Iterator[Record]:
    cursor = _Cursor(path, file)
    if cursor.take("["):
        yield from _array(cursor)
    elif cursor.is_at_indented_object():
        while cursor.peek():
            yield cursor.take_object()
    else:
        yield from _lines(cursor.position, cursor.unread(), file)


def _lines(start: Position, begun: str, file: TextIO) -> Iterator[Record]:
    limit = MAX_RECORD_CHARACTERS if FileFormat.of(start.path.name).is_compressed else -1
    first_lines = (begun + file.readline(limit)).removesuffix("\n").split("\n")
    lines = itertools.chain(first_lines, iter(lambda: file.readline(limit), ""))
    for number, line in enumerate(lines, start.number):
        if 0 < limit <= len(line):
            raise Position(start.path, number).too_long()
        # Files that were joined with `cat` keep their byte-order marks.
        if line := line.lstrip("\ufeff").strip():
            yield _record_of_line(line, Position(start.path, number))


def _record_of_line(line: str, position: Position) -> Record:
    try:
        fields = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise position.error(f"is not valid JSON ({problem}). Write one whole object on each line.") from None
    if not isinstance(fields, dict):
        raise position.error(_NOT_AN_OBJECT)
    return Record(fields, position)


def _array(cursor: "_Cursor") -> Iterator[Record]:
    while not cursor.take("]"):
        if not cursor.peek():
            raise cursor.position.error("ends the file inside its array. Copy or save it again.")
        yield cursor.take_object()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise _invalid(cursor.position, "Expecting ',' or ']' after an object")
    if cursor.peek():
        raise cursor.position.error("goes on after the array's end. Keep one array in each file.")


def _invalid(position: Position, problem: str) -> InputError:
    return position.error(f"is not valid JSON ({problem}). Repair it.")


class _Cursor:
    """Holds a block of the file, or one object if that is longer, and counts the lines that it has passed."""

    def __init__(self, path: StoragePath, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1

    @property
    def position(self) -> Position:
        return Position(self._path, self._line)

    def unread(self) -> str:
        return self._text[self._at :]

    def peek(self) -> str:
        """Skips blanks, and gives the next character, or none at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def is_at_indented_object(self) -> bool:
        return self._text.startswith("{\n", self._at)

    def take_object(self) -> Record:
        if self.peek() != "{":
            raise self.position.error(_NOT_AN_OBJECT)
        while True:
            try:
                fields, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if not (may_go_on and self._read_more()):
                    self._move_to(error.pos)
                    raise _invalid(self.position, error.msg.removesuffix(" starting at")) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self.position, str(error)) from None
            else:
                record = Record(fields, self.position)
                self._move_to(end)
                return record

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held >= MAX_RECORD_CHARACTERS:
            raise self.position.too_long()
        # Doubling keeps the time that a long object takes linear.
        if block := self._file.read(max(_BLOCK_CHARACTERS, held)):
            self._text, self._at = self.unread() + block, 0
        return bool(block)
