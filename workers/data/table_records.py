"""Reads CSV and TSV. The header shows the separator: the one that sets the wanted column apart."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from everstep.workers.data.records import MAX_RECORD_CHARACTERS, Position, Record, first_present, spellings, why_not_one
from everstep.workers.storage.path import StoragePath

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoded text cannot hold it
_EXCEL_HINT = re.compile(r"sep=.\s*")
_QUOTING = 'Put a cell that holds a separator, a line break or a " in quotes, and double each " inside.'


def read_table(path: StoragePath, file: TextIO, columns: Sequence[str]) -> Iterator[Record]:
    """It must have one of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(path, file)
    first = next(((number, line) for number, line in enumerate(lines, 1) if not _is_above_header(line)), None)
    if first is None:
        return
    start, header_line = Position(path, first[0]), first[1]
    column = first_present(columns, re.split(f'[{_SEPARATORS}"]', header_line))
    separator = _separator(start, header_line, column)
    first_lines = [header_line, *itertools.islice(lines, 1)]
    # Typed as `id, text`. A stray space in the header alone must not cost the documents their indentation.
    is_spaced = all(line.partition(separator)[2].startswith(" ") for line in first_lines)
    rows = _rows(start, itertools.chain(first_lines, lines), separator, is_spaced)
    _, header = next(rows, (start, []))
    if len(alike := spellings(column, header)) != 1:
        hint = "" if alike else " Remove any title or comment above the header."
        raise start.error(f"is the header, and {why_not_one(column, filter(None, header), 'column')}{hint}")
    for position, cells in rows:
        if len(cells) != len(header):
            count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            raise position.error(f"has {count}, but the header has {len(header)}. {_QUOTING}")
        # Files that were joined with `cat` repeat their header. In one column, the word may be a document.
        is_header = [cells[0].lstrip("\ufeff"), *cells[1:]] == header and (len(header) > 1 or cells != header)
        if not is_header:
            yield Record(dict(zip(header, cells, strict=True)), position)


def _lines(path: StoragePath, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(line) >= MAX_RECORD_CHARACTERS:
            raise Position(path, number).too_long()
        if "\0" in line:
            raise Position(path, number).error("holds NUL bytes, so it is not UTF-8 text. Save it as such.")
        yield line


def _is_above_header(line: str) -> bool:
    return not line.strip(f'{_SEPARATORS}" \n') or bool(_EXCEL_HINT.fullmatch(line))


def _separator(start: Position, header_line: str, column: str) -> str:
    names = {mark: next(csv.reader([header_line], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS}
    fitting = [mark for mark in _SEPARATORS if len(names[mark]) > 1 and spellings(column, names[mark])]
    if len(fitting) > 1:
        raise start.error(f"is the header, and may be split at {fitting[0]!r} or {fitting[1]!r}. Quote its names.")
    if fitting:
        return fitting[0]
    # A table of one column has none, so a comma in it is text.
    return next((mark for mark in _SEPARATORS if len(names[mark]) > 1), _NO_SEPARATOR)


def _rows(
    start: Position, lines: Iterator[str], separator: str, is_spaced: bool
) -> Iterator[tuple[Position, list[str]]]:
    """Those that are not empty, each with its first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    position = start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield position, cells
            position = Position(start.path, start.number + reader.line_num)
    except csv.Error as error:
        problem = "more text after a closing quote" if "expected after" in str(error) else "a quote that is not closed"
        raise position.error(f"starts a row with {problem}. {_QUOTING}") from None
