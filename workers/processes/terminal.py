"""Keeps users' text from acting on a terminal: names, paths, logs and data may hold escape sequences."""

import io
import re
import sys
from typing import Any, TextIO, cast

# Control characters but for the tab and the line feed, and those that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z|")  # how the hub library's progress bars begin a write


def escaped(text: str) -> str:
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _EscapingStream:
    def __init__(self, stream: TextIO, shows_progress: bool) -> None:
        self.unescaped = stream
        self._shows_progress = shows_progress

    def write(self, text: str) -> int:
        redraw = found[0] if self._shows_progress and (found := _REDRAW.match(text)) else ""
        self.unescaped.write(redraw + escaped(text[len(redraw) :]))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)


def escape_standard_streams() -> None:
    """All that this process prints or logs from now on shows control characters as Python writes them."""
    for name in ("stdout", "stderr"):
        stream = unescaped(getattr(sys, name))
        if isinstance(stream, io.TextIOWrapper):  # data and logs hold any character, and a terminal may not
            stream.reconfigure(errors="backslashreplace")
        if stream:
            setattr(sys, name, _EscapingStream(stream, shows_progress=name == "stderr"))


def unescaped(stream: TextIO) -> TextIO:
    """For a writer that styles its text, and escapes the rest by itself."""
    return cast(TextIO, getattr(stream, "unescaped", stream))
