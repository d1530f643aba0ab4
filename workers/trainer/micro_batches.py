"""A replica's rows, cut into what one forward pass takes on this rank."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.batches import UNTRAINED, Batch
from everstep.workers.kernels.host_memory import to_device
from everstep.workers.parallel.context import Sequences, chunks_of
from everstep.workers.parallel.mesh import Mesh


class Counts(NamedTuple):
    tokens: int = 0  # that are trained
    terms: int = 0


@dataclass(frozen=True)
class Share:
    """A replica's part of a global batch."""

    rows: Batch
    first_row: int
    global_batch_size: int
    reference: NDArray[np.float64] | None = None  # for DPO and KTO: the log-probability of each side of each row
    mismatched: "Share | None" = None  # for KTO
    joins_rows: bool = False  # a micro-batch is one row with no padding, and its shape varies

    @property
    def row_terms(self) -> NDArray[np.int64]:
        """How many terms each row adds to the loss, which is their mean: its trained tokens, or one preference."""
        tokens: NDArray[np.int64] = (self.rows.labels != UNTRAINED).sum(axis=1)
        return tokens if self.reference is None else np.ones_like(tokens)

    @property
    def counts(self) -> Counts:
        return Counts(self.rows.trained_tokens, int(self.row_terms.sum()))


class MicroBatch:
    def __init__(self, rows: Batch, first_row: int, is_last: bool, mesh: Mesh, alignment: int, packs: bool) -> None:
        self.first_row, self.is_last, self._device = first_row, is_last, mesh.device
        width = rows.input_ids.shape[1]
        rows, starts = _unpacked(rows) if rows.has_restarts and not packs else (rows, width * np.arange(len(rows)))
        self.origins = [divmod(first_row * width + start, width) for start in starts.tolist()]  # rows and columns
        self.row_numbers = self.on_device(first_row + starts // width)  # in the global batch
        self.whole = rows = _widened(rows, math.lcm(mesh.tp.size, alignment) * _chunks(mesh))
        own = chunks_of(rows.input_ids.shape[1], mesh.cp.size, mesh.cp.index)
        self.columns = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in own])
        self.sequences = Sequences(rows.position_ids, mesh.cp)
        self.input_ids = self.on_device(rows.input_ids[:, self.columns])
        self.position_ids = self.on_device(rows.position_ids[:, self.columns])
        labels = rows.labels[:, self.columns].reshape(-1)
        self.trained_at = self.on_device(np.flatnonzero(labels != UNTRAINED))
        self.targets = self.on_device(labels[labels != UNTRAINED])

    @functools.cached_property
    def answers(self) -> Tensor:
        """For each sequence that trains anything, a 1 at those of this rank's trained tokens that it has."""
        is_trained = self.whole.labels != UNTRAINED
        numbers = np.cumsum(self.whole.position_ids == 0).reshape(is_trained.shape)
        own = numbers[:, self.columns][is_trained[:, self.columns]]
        return (self.on_device(np.unique(numbers[is_trained]))[:, None] == self.on_device(own)).double()

    @functools.cached_property
    def by_length(self) -> tuple[list[Tensor], Tensor]:
        """Tables with the places of a sequence's tokens in each row, and where each token is among all of those.

        The lengths in a table are within a factor of 2. A short sequence repeats its last token.
        """
        width = self.whole.input_ids.shape[1]
        starts = np.concatenate([row * width + bounds[:-1] for row, bounds in enumerate(self.sequences.bounds)])
        lengths = np.diff(starts, append=self.whole.input_ids.size)
        tables, classes = [], np.frexp(lengths)[1]
        for own in (classes == found for found in np.unique(classes)):
            tables.append(starts[own, None] + np.minimum(np.arange(lengths[own].max()), lengths[own, None] - 1))
        _, back = np.unique(np.concatenate([table.ravel() for table in tables]), return_index=True)
        return list(map(self.on_device, tables)), self.on_device(back)

    def on_device(self, array: NDArray[np.generic]) -> Tensor:
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self._device)


def cut(share: Share, mesh: Mesh, size: int, alignment: int, packs: bool) -> list[MicroBatch]:
    """A short replica runs empty rows, so that all ranks make the same collective calls."""
    count = max(1, ceil_div(mesh.layout.most_rows(share.global_batch_size), size))
    if mesh.layout.row_shares and not mesh.layout.compile:  # ranks meet in each, so a slow one has less in each
        size = max(1, ceil_div(len(share.rows), count))
    fewest = size if mesh.layout.compile else 1  # each new shape would be compiled
    parts = [share.rows[number * size : (number + 1) * size] for number in range(count)]
    return [
        MicroBatch(
            rows.joined() if share.joins_rows else rows.padded(fewest),
            share.first_row + min(number * size, len(share.rows)),
            number == count - 1,
            mesh,
            alignment,
            packs,
        )
        for number, rows in enumerate(parts)
    ]


def _chunks(mesh: Mesh) -> int:
    return 2 * mesh.cp.size if mesh.cp.size > 1 else 1


def _widened(rows: Batch, multiple: int) -> Batch:
    """With columns that train nothing, and that no earlier one sees."""
    padding = ((0, 0), (0, -rows.input_ids.shape[1] % multiple))
    return Batch(
        np.pad(rows.input_ids, padding),
        np.pad(rows.labels, padding, constant_values=UNTRAINED),
        np.pad(rows.position_ids, padding, constant_values=1),
    )


def _unpacked(rows: Batch) -> tuple[Batch, NDArray[np.int64]]:
    """Each sequence that trains anything in a row of its own, and where it began among all tokens."""
    ids, labels = rows.input_ids.reshape(-1), rows.labels.reshape(-1)
    spans = np.split(np.arange(len(ids)), np.flatnonzero(rows.position_ids.reshape(-1) == 0)[1:])
    spans = [span for span in spans if (labels[span] != UNTRAINED).any()] or spans[:1]
    batch = Batch.blank(len(spans), max(map(len, spans)))
    for row, span in enumerate(spans):
        batch.input_ids[row, : len(span)], batch.labels[row, : len(span)] = ids[span], labels[span]
        batch.position_ids[row, len(span) :] = 1
    return batch, np.array([span[0] for span in spans])
