"""The answers in rows of preferences: what each is known by, and the mismatched rows of KTO."""

import itertools

import numpy as np
from numpy.typing import NDArray

from everstep.workers.data.batches import UNTRAINED, Batch
from everstep.workers.data.spans import content_id


def keys_of(rows: Batch, sides: int) -> NDArray[np.int64]:
    """A digest of each sequence's tokens and labels, so it holds wherever the sequence turns up again."""
    whole = rows.joined()
    edges = [*np.flatnonzero(whole.position_ids[0] == 0), None][: len(rows) * sides + 1]
    both = np.stack([whole.input_ids[0], whole.labels[0]], axis=1).astype("<i4")
    keys = [content_id(both[start:stop].tobytes()) for start, stop in itertools.pairwise(edges)]
    return np.array(keys, np.uint64).view(np.int64).reshape(-1, sides)


def mismatched(rows: Batch, before: Batch) -> Batch:
    """Each prompt with the answer of the row before, cut to a row's length. `before` precedes the first row."""
    result = Batch.blank(*rows.input_ids.shape)
    for at in range(len(rows)):
        (prompt, _, _), (_, answer, labels) = _parts(rows[at : at + 1]), _parts(rows[at - 1 : at] if at else before)
        ids = np.concatenate([prompt, answer])[: result.input_ids.shape[1] - 1]
        result.input_ids[at, : len(ids)] = ids
        result.labels[at, len(prompt) - 1 : len(ids)] = labels[: len(ids) + 1 - len(prompt)]
    return result


def _parts(row: Batch) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The prompt's tokens, the answer's but the last, and the answer's labels."""
    first, last = np.flatnonzero(row.labels[0] != UNTRAINED)[[0, -1]]
    return row.input_ids[0, : first + 1], row.input_ids[0, first + 1 : last + 1], row.labels[0, first : last + 1]
