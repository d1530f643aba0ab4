"""Joins reads of neighbouring bytes, since a store is slow to answer and quick to send."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from everstep.workers.storage.place import Place, Readable


def read_span(place: Readable, start: int, length: int) -> NDArray[np.uint8]:
    """Shorter than `length` if the file ends first."""
    raw = np.empty(length, np.uint8)
    return raw[: place.read_into(raw.data, start)]


class ReadAhead:
    """Holds at most one run of planned spans, and only until its last is read."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._runs: dict[tuple[int, int], range] = {}
        self._held: tuple[range, NDArray[np.uint8]] | None = None

    def plan(self, spans: Iterable[tuple[int, int]], at_most_bytes: int) -> None:
        """Each span is a start and a length."""
        runs: list[list[tuple[int, int]]] = []
        for start, length in sorted(spans):
            if runs and sum(runs[-1][-1]) == start and start + length - runs[-1][0][0] <= at_most_bytes:
                runs[-1].append((start, length))
            else:
                runs.append([(start, length)])
        self._runs = {span: range(run[0][0], sum(run[-1])) for run in runs for span in run}

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        run = self._runs.get((start, length))
        if run is None:
            return read_span(self._place, start, length)
        raw = self._held[1] if self._held and self._held[0] == run else read_span(self._place, run.start, len(run))
        self._held = (run, raw) if start + length < run.stop else None
        return raw[start - run.start :][:length]
