"""A group of ranks, and their collectives. Each is watched, so a hang or a wrong value can be traced to its root.

A method whose name begins with `start` returns at once. Calling what it gives waits, and gives the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everstep.workers.contract.reports import Group
from everstep.workers.parallel.trace import Origin, Trace
from everstep.workers.processes.progress import Progress

Pending = Callable[[], Tensor]

# PyTorch 2.13 renamed these two, and warns of the names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class ProcessGroup:
    kind: Group
    size: int
    index: int
    group: dist.ProcessGroup | None  # without one, it has no peers yet, and receives zeros
    progress: Progress
    trace: Trace
    is_gloo: bool = False  # whose all-gather and reduce-scatter are slow

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        return self.start_all_reduce(tensor, op)()

    def start_all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Pending:
        """In place."""
        if self.size == 1:
            return lambda: tensor
        return self._start(tensor, tensor, lambda: [dist.all_reduce(tensor, op, self.group, async_op=True)])

    def broadcast(self, tensor: Tensor, sender: int) -> Tensor:
        """In place."""
        if self.size == 1:
            return tensor
        sent = tensor if sender == self.index else None
        return self._start(
            sent, tensor, lambda: [dist.broadcast(tensor, group=self.group, async_op=True, group_src=sender)]
        )()

    def start_all_gather(self, own: Tensor, whole: Tensor | None = None) -> Pending:
        """Along the first dimension."""
        whole = own.new_empty((self.size * len(own), *own.shape[1:])) if whole is None else whole
        if not self.is_gloo:
            return self._start(own, whole, lambda: [_all_gather(whole, own, self.group, async_op=True)])
        # Gloo's own gathers into a second buffer, and takes twice as long.
        parts = whole.view(self.size, *own.shape)
        parts[self.index] = own
        return self._start(
            own,
            whole,
            lambda: [
                dist.broadcast(part, group=self.group, async_op=True, group_src=at) for at, part in enumerate(parts)
            ],
        )

    def start_reduce_scatter(self, whole: Tensor) -> Pending:
        """Along the first dimension."""
        if not self.is_gloo:
            own = whole.new_empty((len(whole) // self.size, *whole.shape[1:]))
            return self._start(whole, own, lambda: [_reduce_scatter(own, whole, group=self.group, async_op=True)])
        parts = whole.unflatten(0, (self.size, -1))
        received = self._start_swapping(parts)  # gloo's own is an all-reduce, which sends twice as much

        def add_up() -> Tensor:
            total, *others = received().unbind()
            for part in (*others, parts[self.index]):
                total += part
            return total

        return add_up

    def start_all_to_all(self, sent: Tensor, counts: tuple[list[int], list[int]] | None = None) -> Pending:
        """`counts` are the rows that go to each rank, and those that come from each."""
        giving, taking = counts or (None, None)
        received = sent.new_empty((sum(taking) if taking else len(sent), *sent.shape[1:]))
        return self._start(
            sent, received, lambda: [dist.all_to_all_single(received, sent, taking, giving, self.group, async_op=True)]
        )

    def start_passing_on(self, sent: Tensor) -> Pending:
        """To the next rank of a ring, and from the one before."""
        received = sent.new_empty(sent.shape)

        def post() -> Sequence[Any]:
            send = dist.P2POp(dist.isend, sent, group=self.group, group_peer=(self.index + 1) % self.size)
            receive = dist.P2POp(dist.irecv, received, group=self.group, group_peer=(self.index - 1) % self.size)
            return dist.batch_isend_irecv([send, receive])

        return self._start(sent, received, post)

    def start_sending(self, sent: Tensor, to: int) -> Pending:
        return self._start(sent, sent, lambda: [dist.isend(sent, group=self.group, group_dst=to)])

    def start_receiving(self, buffer: Tensor, sender: int) -> Pending:
        return self._start(None, buffer, lambda: [dist.irecv(buffer, group=self.group, group_src=sender)])

    def _start_swapping(self, parts: Tensor) -> Pending:
        """An all-to-all that leaves out this rank's own part, whose copy would take as long as the rest."""
        received, at = parts.new_empty((self.size - 1, *parts.shape[1:])), self.index
        lower, higher = [int(rank < at) for rank in range(self.size)], [int(rank > at) for rank in range(self.size)]
        ways = (received[at:], parts[:at], higher, lower), (received[:at], parts[at + 1 :], lower, higher)
        return self._start(
            parts, received, lambda: [dist.all_to_all_single(*way, self.group, async_op=True) for way in ways]
        )

    def _start(self, sent: Tensor | None, result: Tensor, post: Callable[[], Sequence[Any]]) -> Pending:
        if sent is not None:
            self.trace.note(Origin.COMPUTED, sent)
        with self.progress.waiting(self.kind):
            works = post() if self.group else ()
        if not self.group and result is not sent:
            result.zero_()

        def finish(_kept_until_now: Tensor | None = sent) -> Tensor:
            with self.progress.waiting(self.kind):
                for work in works:
                    work.wait()
            self.trace.note(Origin.RECEIVED, result)
            return result

        return finish


class World:
    """All ranks, with no communicator over them: NCCL's start grows with a communicator's size."""

    def __init__(self, *axes: ProcessGroup) -> None:
        self._axes = [replace(axis, kind=Group.WORLD) for axis in axes if axis.size > 1]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place, axis by axis. One group computes each sum and hands it down, so all get the same bits."""
        return _sum_over(self._axes, tensor, 0)

    def sum_and_max(self, sums: Tensor, largest: Tensor) -> Tensor:
        """The sums, and then the largest of all ranks' `largest`, in the collectives that the sums alone would take."""
        slots = max((axis.size for axis in self._axes), default=1)
        return _sum_over(self._axes, torch.cat([sums, largest.expand(slots)]), slots)[: len(sums) + 1]


def _sum_over(axes: Sequence[ProcessGroup], tensor: Tensor, slots: int) -> Tensor:
    """The last `slots` values carry a maximum: each rank of an axis puts its own in a slot that the others leave 0."""
    if axes and slots:
        tail, own = tensor[-slots:], tensor[-slots].clone()
        tail.zero_()[axes[0].index] = own
        axes[0].all_reduce(tensor)
        tail[0] = tail[: axes[0].size].max()
    elif axes:
        axes[0].all_reduce(tensor)
    if axes[1:]:
        axes[0].all_reduce(tensor.zero_() if axes[0].index else _sum_over(axes[1:], tensor, slots))
    return tensor
