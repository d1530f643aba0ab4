"""Attention over a rank's tokens. Under context parallelism, keys and values go round a ring.

A row is then cut into twice as many chunks as there are ranks. Each rank takes one from either end, so under the
causal mask all have the same work.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from everstep.workers.kernels.attention import Block, Scoring, attend, attend_backward
from everstep.workers.kernels.linear import Tape
from everstep.workers.parallel.groups import ProcessGroup


def chunks_of(length: int, ranks: int, rank: int) -> tuple[range, ...]:
    if ranks == 1:
        return (range(length),)
    size = length // (2 * ranks)
    return range(rank * size, (rank + 1) * size), range(length - (rank + 1) * size, length - rank * size)


class Sequences:
    """Where they lie in a micro-batch's whole rows. A rank's tokens are its chunks of each row, end to end."""

    def __init__(self, position_ids: NDArray[np.int64], group: ProcessGroup) -> None:
        self.group, self._length = group, position_ids.shape[1]
        self.bounds = [np.append(np.union1d([0], np.flatnonzero(row == 0)), self._length) for row in position_ids]
        self.are_whole_rows = group.size == 1 and all(len(bounds) == 2 for bounds in self.bounds)

    def blocks(self, turn: int, window: int | None) -> Iterator[Block]:
        """What meets once the keys have been passed on `turn` times. Nothing that is wholly masked does."""
        if turn == 0:
            yield self._diagonal
        holder, reach = (self.group.index - turn) % self.group.size, window or self._length
        for row, bounds in enumerate(self.bounds if self.group.size > 1 else ()):
            for (own, queries), (theirs, keys) in itertools.product(self._chunks(row), self._chunks(row, holder)):
                # Only the sequence of the first query can have begun in an earlier chunk.
                after = int(bounds.searchsorted(queries.start, "right"))
                first = max(keys.start, int(bounds[after - 1]), queries.start - reach + 1)
                if first < keys.stop <= queries.start:
                    stop = min(queries.stop, int(bounds[after]), keys.stop - 1 + reach)
                    spans = (own + queries.start, own + stop), (theirs + first, theirs + keys.stop)
                    yield Block(*spans, queries.start - first)

    @functools.cached_property
    def _diagonal(self) -> Block:
        edges = [
            shift + np.clip(bounds, chunk.start, chunk.stop)
            for row, bounds in enumerate(self.bounds)
            for shift, chunk in self._chunks(row)
        ]
        bounds = tuple(np.unique(np.concatenate(edges)).tolist())
        return Block(bounds, bounds)

    def _chunks(self, row: int, rank: int | None = None) -> Iterator[tuple[int, range]]:
        """With what turns a column of the row into a place among the rank's tokens."""
        chunks = chunks_of(self._length, self.group.size, self.group.index if rank is None else rank)
        for number, chunk in enumerate(chunks):
            yield (row * len(chunks) + number) * len(chunk) - chunk.start, chunk


def attend_sequences(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    sequences: Sequences,
    scoring: Scoring,
    tape: Tape,
) -> Tensor:
    """Each is (tokens, heads, head size). A head's sink is the score of a key whose value is 0."""
    mixed: Tensor = _Attention.apply(queries, keys, values, sinks, sequences, scoring, tape)  # type: ignore[no-untyped-call]
    return mixed


def _round_trip(keys: Tensor, values: Tensor, group: ProcessGroup) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each rank's keys and values in turn. The next travel while these are used."""
    width, pairs = keys.shape[-1], torch.cat([keys, values], dim=-1) if group.size > 1 else keys
    for turn in range(group.size - 1):
        arriving = group.start_passing_on(pairs)
        yield turn, keys, values
        pairs = arriving()
        keys, values = pairs[..., :width], pairs[..., width:]
    yield group.size - 1, keys, values


def _merge(mixed: Tensor, log_sums: Tensor, part: Tensor | None, part_sums: Tensor) -> None:
    """In place."""
    total = torch.logaddexp(log_sums, part_sums)
    mixed.mul_((log_sums - total).exp().T[..., None])
    if part is not None:
        mixed.addcmul_(part, (part_sums - total).exp().T[..., None])
    log_sums.copy_(total)


def _forward(
    queries: Tensor, own_keys: Tensor, own_values: Tensor, sinks: Tensor | None, sequences: Sequences, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    results = (
        (block, *attend(queries[block.queries], keys[block.keys], values[block.keys], block, scoring))
        for turn, keys, values in _round_trip(own_keys, own_values, sequences.group)
        for block in sequences.blocks(turn, scoring.window)
    )
    _, mixed, log_sums = next(results)  # the diagonal has all queries
    for block, part, part_sums in results:
        mixed = mixed.float()
        _merge(mixed[block.queries], log_sums[:, block.queries], part, part_sums)
    if sinks is not None:
        _merge(mixed, log_sums, None, sinks.float()[:, None])
    return mixed.to(queries.dtype).contiguous(), log_sums


class _Attention(torch.autograd.Function):
    """Autograd cannot merge blocks, as a fused kernel's backward pass ignores the gradient of its log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.sequences, ctx.scoring, tape = arguments
        mixed, log_sums = tape.keep(lambda: _forward(*arguments[:-1]))
        ctx.save_for_backward(*tensors, mixed, log_sums)
        return cast(Tensor, mixed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, own_keys, own_values, sinks, mixed, log_sums = ctx.saved_tensors
        group, totals = ctx.sequences.group, list[Tensor]()
        for turn, keys, values in _round_trip(own_keys, own_values, group):
            for block in ctx.sequences.blocks(turn, ctx.scoring.window):
                asking, asked = block.queries, block.keys
                sides = gradient[asking], queries[asking], keys[asked], values[asked], mixed[asking]
                parts = attend_backward(*sides, log_sums[:, asking], block, ctx.scoring)
                for total, span, part in zip(totals, (asking, asked, asked), parts, strict=False):
                    total[span] += part
                totals = totals or [part.float() if group.size > 1 else part for part in parts]
            if group.size > 1:  # they follow their keys, and at last reach home
                arrived = group.start_passing_on(torch.cat(totals[1:], dim=-1))()
                totals[1:] = arrived.split([keys.shape[-1], values.shape[-1]], dim=-1)
        of_sinks = None
        if sinks is not None:
            effects = (gradient.float() * mixed).sum(dim=-1).T
            of_sinks = -((sinks.float()[:, None] - log_sums).exp() * effects).sum(dim=1).to(sinks.dtype)
        return *(total.to(queries.dtype) for total in totals), of_sinks, None, None, None
