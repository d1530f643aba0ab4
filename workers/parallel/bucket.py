"""Parameters that are gathered, and whose gradients are reduced, in one collective.

From ZeRO 1 on, a rank updates only its own rows of each. From 2 on, it keeps only their gradients. With 3, it has
the other rows only while it computes with them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import Parameter
from everstep.workers.contract.layout import ceil_div
from everstep.workers.parallel.groups import Pending
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.offload import allocate_state
from everstep.workers.state.sharding import Holding, computed_piece, is_sharded


class Part:
    """What a rank has of one parameter."""

    def __init__(self, parameter: Parameter, held: Holding, mesh: Mesh, shards: int, dtype: torch.dtype) -> None:
        self.parameter, self.held = parameter, held
        shape, dim = computed_piece(parameter, mesh.layout, mesh.rank).shape, parameter.shard_dim
        self._matrices = math.prod(shape[:dim])  # each of which is cut
        # The values of each shard, with padding.
        self.chunk = self._matrices * ceil_div(shape[dim], shards) * math.prod(shape[dim + 1 :])
        padded = torch.empty(shards * self.chunk, dtype=dtype, device=mesh.device)
        self.weight = nn.Parameter(padded[: math.prod(shape)].view(parameter.in_module(shape)), parameter.is_trained)
        self.padded = padded.data  # autograd does not see writes through this, which bring back the same values
        self.master = self.padded

    def by_shard(self, whole: Tensor, shards: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in the whole weight, and in a tensor that has a row for each shard."""
        whole, size = whole.reshape(-1)[: self.weight.numel()].view(self._matrices, -1), self.chunk // self._matrices
        full, rest = divmod(whole.shape[1], size or 1)
        yield (
            whole[:, : full * size].unflatten(1, (full, size)),
            shards[:full].unflatten(1, (self._matrices, size)).transpose(0, 1),
        )
        if rest:
            yield whole[:, -rest:], shards[full, : self._matrices * rest].view(-1, rest)


class Bucket:
    def __init__(self, holdings: Mapping[Parameter, Holding], mesh: Mesh, dtype: torch.dtype) -> None:
        """The parameters are all trained or all frozen, all dense or all experts', and all of one dtype."""
        first, layout = next(iter(holdings)), mesh.layout
        sharing = mesh.experts if first.is_expert else mesh.dense
        self._mesh, self._replicas = mesh, sharing.replicas
        self._shards = sharing.shards if is_sharded(first, layout) else mesh.alone
        self.is_trained, self.is_expert = first.is_trained, first.is_expert
        self.is_first_replica = sharing.replicas.index == 0
        self.on_next_gradients: Callable[[Tensor], None] | None = None  # gets this rank's own, once, before any sum
        dtype = torch.float32 if first.keeps_fp32 else dtype
        master_dtype = torch.float32 if self.is_trained else dtype
        is_apart = master_dtype != dtype or (layout.offload != "none" and is_sharded(first, layout))
        self._frees = layout.zero == 3 and (is_apart or self._shards.size > 1)
        self._is_one_run = not first.shard_dim or self._shards.size == 1  # a shard's values, within the weight
        self._is_own_master = self._is_one_run and not (is_apart or self._frees)
        self._keeps_whole_gradients = layout.zero <= 1 or self._shards.size == 1
        self.parts = [Part(parameter, held, mesh, self._shards.size, dtype) for parameter, held in holdings.items()]
        *self._starts, self._length = itertools.accumulate((part.chunk for part in self.parts), initial=0)
        self._own = (
            None if self._is_own_master else allocate_state(self._length, master_dtype, mesh, travels=True).zero_()
        )
        for part, start in zip(self.parts, self._starts, strict=True):
            own, start = (part.padded, self._shards.index * part.chunk) if self._own is None else (self._own, start)
            part.master = own[start : start + part.held.piece.size].view(part.held.piece.shape)
        # Each weight's in one run, so that a matmul can add to it. The reduced rows take the place of the first.
        kept = self.is_trained * self._length * (self._shards.size if self._keeps_whole_gradients else 1)
        self.sums = torch.zeros(kept, device=mesh.device)
        self.gradients = self.sums[: self._length]
        self._outgoing: Tensor | None = None  # a row for each shard, which is the order that a reduce-scatter wants
        self._staged: set[Part] = set()  # in that
        self._fetching: Pending | None = None
        self._is_fetched = False
        self.release()

    def gradient_of(self, part: Part) -> Tensor:
        """This rank's rows, in fp32."""
        start = self._starts[self.parts.index(part)]
        return self.gradients[start : start + part.held.piece.size].view(part.held.piece.shape)

    def lasting_sum(self, part: Part) -> Tensor | None:
        """The whole weight's gradient in fp32, where that is kept from one micro-batch to the next."""
        if not (self.is_trained and self._keeps_whole_gradients):
            return None
        start = self._shards.size * self._starts[self.parts.index(part)]
        return self.sums[start : start + part.weight.numel()].view_as(part.weight)

    def whole_gradient(self) -> Tensor:
        """To add to, for a bucket of one parameter."""
        (part,) = self.parts
        if (total := self.lasting_sum(part)) is not None:
            return total
        return self._stage(part, None).view(-1)[: part.weight.numel()].view_as(part.weight)

    def begin_pass(self, is_training: bool) -> None:
        self._is_fetched = False  # the master weights may have changed
        if is_training:
            self.sums.zero_()

    def start_fetching(self) -> None:
        if self._is_fetched or self._fetching or (self._is_own_master and self._shards.size == 1):
            return
        first = self.parts[0].padded
        for part in self.parts if self._frees else ():
            part.padded.untyped_storage().resize_(part.padded.nbytes)
        own = self._packed() if self._own is None else self._own.to(first, non_blocking=True)
        if self._shards.size == 1:
            self._fetching = lambda: own
        else:
            is_direct = len(self.parts) == 1 and self._is_one_run
            self._fetching = self._shards.start_all_gather(own, first if is_direct else None)

    def fetch(self) -> None:
        self.start_fetching()
        if self._fetching:
            gathered, self._fetching, self._is_fetched = self._fetching(), None, True
            for part, start in zip(self.parts, self._starts, strict=True):
                if gathered is not part.padded:
                    shards = gathered.view(self._shards.size, -1)[:, start : start + part.chunk]
                    for target, source in part.by_shard(part.padded, shards):
                        target.copy_(source)

    def release(self) -> None:
        if self._fetching:  # and not needed after all
            self.fetch()
        if self._frees:
            self._is_fetched = False
            for part in self.parts:
                part.padded.untyped_storage().resize_(0)

    def reduce(self, is_last: bool) -> Iterator[None]:
        """Adds up what autograd has left on the weights. It yields whenever it would otherwise wait."""
        self.collect()
        scatters = self._shards.size > 1 and (is_last or not self._keeps_whole_gradients)
        own = self._take_outgoing() if scatters else self.sums
        if observer := self.on_next_gradients:
            self.on_next_gradients = None
            observer(own)
        if scatters:
            reduced = self._shards.start_reduce_scatter(own)
            del own
            yield
            (self.gradients.copy_ if self._keeps_whole_gradients else self.gradients.add_)(reduced()[0])
            del reduced
        if is_last and self._replicas.size > 1:
            if self._shards.size == 1:
                self._mesh.trace.note_gradients(self.gradients)
            summed = self._replicas.start_all_reduce(self.gradients)
            yield
            summed()

    def _packed(self) -> Tensor:
        own = self.parts[0].padded.new_zeros(self._length)
        for part, start in zip(self.parts, self._starts, strict=True):
            own[start : start + part.master.numel()] = part.master.view(-1)
        return own

    def _take_outgoing(self) -> Tensor:
        if self._keeps_whole_gradients and self._is_one_run and len(self.parts) == 1:
            outgoing = self.sums.view(self._shards.size, -1)
        else:
            for part in self.parts:
                self._stage(part, self.lasting_sum(part))
            assert self._outgoing is not None
            outgoing, self._outgoing, self._staged = self._outgoing, None, set()
        self._mesh.trace.note_gradients(outgoing)
        return outgoing

    def _stage(self, part: Part, gradient: Tensor | None) -> Tensor:
        """Adds to the part's outgoing columns. The first gradient is cast and put in place in one pass."""
        if self._outgoing is None:
            self._outgoing = self.sums.new_empty((self._shards.size, self._length))
        start, is_first = self._starts[self.parts.index(part)], part not in self._staged
        columns = self._outgoing[:, start : start + part.chunk]
        self._staged.add(part)
        if is_first and (gradient is None or gradient.numel() < columns.numel()):
            columns.zero_()
        for source, target in () if gradient is None else part.by_shard(gradient, columns):
            (target.copy_ if is_first else target.add_)(source)
        return columns

    def collect(self) -> None:
        """Takes what autograd has left on the weights into fp32."""
        for part in self.parts:
            if part.weight.grad is not None:
                gradient, part.weight.grad = part.weight.grad, None
                if (total := self.lasting_sum(part)) is not None:
                    total += gradient
                else:
                    self._stage(part, gradient)
