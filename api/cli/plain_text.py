"""Columns and paragraphs that are not fitted to the terminal, which would cut figures short."""

import textwrap
from collections.abc import Callable, Iterable, Sequence

_PARAGRAPH_WIDTH = 120


def print_columns(rows: Sequence[Sequence[str]], align: Callable[[str, int], str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("  ".join(map(align, row, widths)).rstrip() for row in rows), "", sep="\n")


def print_paragraphs(paragraphs: Iterable[str]) -> None:
    print(*(textwrap.fill(paragraph, _PARAGRAPH_WIDTH) for paragraph in paragraphs), sep="\n")
