"""A step's rows, as a pure function of the configuration and the step."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataConfig, DataKind, unique_names
from everstep.workers.data.epochs import Epochs
from everstep.workers.data.rows import UNTRAINED, JoinedRows, PreferenceRows, Rows
from everstep.workers.data.run_rows import RunRows, RunTokens
from everstep.workers.data.summary import data_facts, describe_data
from everstep.workers.data.timetable import Timetable, batch_of_step, completed

__all__ = [
    "UNTRAINED",
    "Batch",
    "Batches",
    "Origin",
    "batch_of_step",
    "data_facts",
    "describe_data",
    "prepare_data",
    "without_batch_of",
]


@dataclass(frozen=True)
class Batch:
    """`labels[r][i]` is the target of position `i`. A position of 0 starts a sequence that sees nothing before it."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    is_desirable: NDArray[np.bool_] | None = None  # for each row of unpaired preferences

    @classmethod
    def blank(cls, rows: int, seq_len: int) -> "Batch":
        positions = np.tile(np.arange(seq_len), (rows, 1))
        return cls(np.zeros_like(positions), np.full_like(positions, UNTRAINED), positions)

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Batch":
        is_desirable = None if self.is_desirable is None else self.is_desirable[rows]
        return Batch(self.input_ids[rows], self.labels[rows], self.position_ids[rows], is_desirable)

    @property
    def trained_tokens(self) -> int:
        return int((self.labels != UNTRAINED).sum())

    @property
    def has_restarts(self) -> bool:
        return bool((self.position_ids[:, 1:] == 0).any())

    @property
    def is_real(self) -> NDArray[np.bool_]:
        """What follows a row's last trained position is padding."""
        return np.logical_or.accumulate(self.labels[:, ::-1] != UNTRAINED, axis=1)[:, ::-1]

    def joined(self) -> "Batch":
        """As one row, without padding."""
        if not (is_real := self.is_real).any():
            return Batch.blank(1, 1)
        return Batch(self.input_ids[is_real][None], self.labels[is_real][None], self.position_ids[is_real][None])

    def padded(self, rows: int) -> "Batch":
        """With rows that train nothing added, up to `rows`."""
        blank = Batch.blank(max(0, rows - len(self)), self.input_ids.shape[1])
        return Batch(
            np.concatenate([self.input_ids, blank.input_ids]),
            np.concatenate([self.labels, blank.labels]),
            np.concatenate([self.position_ids, blank.position_ids]),
        )


@dataclass(frozen=True)
class Origin:
    path: str
    document: int  # counted from 1 in its file, without blank ones


class Batches:
    def __init__(self, data: DataConfig, training: Sequence[Epochs], held_out: Sequence[Rows] = ()) -> None:
        self._data, self._training, self._held_out = data, training, held_out
        self._timetable = Timetable(data)
        self.held_out_rows = data.held_out_rows
        self.source_names = unique_names(data.sources)
        edges = itertools.accumulate((source.evaluated_rows for source in data.held_out), initial=0)
        ranges = itertools.starmap(range, itertools.pairwise(edges))
        self.held_out_sets = tuple(zip(unique_names(data.held_out), ranges, strict=True))

    @classmethod
    def of_run(cls, config: RunConfig, tokens: RunTokens | None = None) -> "Batches":
        """Cheap once `prepare_data` has run on this node."""
        data = completed(config)
        rows = RunRows(tokens or RunTokens.of_run(config), data)
        training = [rows.epochs(number) for number in range(len(data.sources))]
        return cls(data, training, [rows.rows(source, is_held_out=True) for source in data.held_out])

    def size_of_step(self, step: int) -> int:
        """The global batch size in force. The batch that ends the last epoch may have fewer rows."""
        return self._timetable.size_of_step(step)

    def rows_of_step(self, step: int) -> int:
        return self._timetable.rows_of_step(step)

    def of_step(self, step: int, rows: range | None = None) -> Batch:
        """The global batch, or only those of `rows` that it has."""
        return self._filled([(its_rows, row) for _, its_rows, row in self._rows(step, rows)])

    def sources_of_step(self, step: int, rows: range | None = None) -> list[int]:
        """For each row of `of_step`, its source's index in `source_names`."""
        return [draw.source for draw in self._timetable.draws(step, rows)]

    def held_out(self, rows: range) -> Batch:
        """Those of `rows` that are below `held_out_rows`."""
        chosen = []
        for (_, used), its_rows in zip(self.held_out_sets, self._held_out, strict=True):
            total = its_rows.tally.rows
            chosen += [(its_rows, (row - used.start) * total // len(used)) for row in rows if row in used]
        return self._filled(chosen)

    def origins(self, step: int) -> list[list[Origin]]:
        """The documents of each row of the global batch."""
        return [self._origins(*found) for found in self._rows(step, None)]

    def _origins(self, source: int, rows: Rows, row: int) -> list[Origin]:
        files = self._data.files_of(self._data.sources[source])
        places = (rows.cache.locate(document, files) for document in rows.documents(row))
        return [Origin(file.path, number) for file, number in places]

    def _rows(self, step: int, rows: range | None) -> list[tuple[int, Rows, int]]:
        draws = self._timetable.draws(step, rows)
        return [(draw.source, *self._training[draw.source].row(draw.number)) for draw in draws]

    def _filled(self, chosen: Sequence[tuple[Rows, int]]) -> Batch:
        batch = Batch.blank(len(chosen), self._data.row_len)
        for at, (rows, row) in enumerate(chosen):
            rows.fill(row, batch.input_ids[at], batch.labels[at], batch.position_ids[at])
            if self._data.separate_documents and isinstance(rows, JoinedRows):
                rows.restart_at_documents(row, batch.position_ids[at])
        if self._data.sources[0].kind is DataKind.UNPAIRED:
            verdicts = [isinstance(rows, PreferenceRows) and rows.is_desirable(row) for rows, row in chosen]
            return dataclasses.replace(batch, is_desirable=np.array(verdicts, bool))
        return batch


def prepare_data(config: RunConfig) -> None:
    """Puts the run's tokens and rows in this node's cache."""
    Batches.of_run(config, RunTokens.of_run(config, verifies=True))


def without_batch_of(data: DataConfig, step: int) -> DataConfig:
    """That step, and each later one, gets the batch of the next."""
    batch = batch_of_step(data, step)
    return dataclasses.replace(data, skip=tuple(sorted([*data.skip, (batch, batch)])))
