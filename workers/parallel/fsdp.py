"""Data parallelism with ZeRO. A unit is what is fetched, used and freed together: a block, the embedding, the head."""

import collections
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.parallel.bucket import Bucket, Part
from everstep.workers.parallel.groups import ProcessGroup
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.quantised import QuantisedBucket
from everstep.workers.state.sharding import Holding, holdings_of

Unit = int | str  # a layer's number, or the name of the embedding or the head
OUTSIDE_BLOCKS = ""  # all other parameters, which the model uses when it likes


class ShardedParameters:
    def __init__(self, shape: Architecture, mesh: Mesh, dtype: torch.dtype, only_layer: int | None = None) -> None:
        self._shape, self._mesh = shape, mesh
        holdings = holdings_of(shape, mesh.layout, mesh.rank)
        holdings = {found: held for found, held in holdings.items() if only_layer in (None, found.layer)}
        grouped: dict[tuple[Unit, bool, bool, bool, bool], dict[Parameter, Holding]] = {}
        apart = (shape.embedding, shape.head) if shape.support.chunks_loss else ()
        for found, held in holdings.items():
            unit = (found.name if found.name in apart else OUTSIDE_BLOCKS) if found.layer is None else found.layer
            kind = unit, found.is_quantised, found.is_trained, found.is_expert, found.keeps_fp32
            grouped.setdefault(kind, {})[found] = held
        self.units = collections.defaultdict[Unit, list[Bucket]](list)
        self._quantised = collections.defaultdict[Unit, list[QuantisedBucket]](list)
        for (unit, is_quantised, *_), members in grouped.items():
            if is_quantised:
                self._quantised[unit].append(QuantisedBucket(members, mesh, dtype))
            else:
                self.units[unit].append(Bucket(members, mesh, dtype))
        homes = {part.parameter: (part, bucket) for bucket in self.buckets() for part in bucket.parts}
        parts = {part.parameter: part for unit, *_ in grouped for one in self._all_of(unit) for part in one.parts}
        self.parts: dict[str, Part] = {parameter.name: parts[parameter] for parameter in holdings}
        self.trained = [part for part in self.parts.values() if part.parameter.is_trained and part.held.piece.size]
        self.frozen = [part for part in self.parts.values() if not part.parameter.is_trained and part.master.numel()]
        self.gradients = [homes[part.parameter][1].gradient_of(part) for part in self.trained]
        sums = ((part.weight, bucket.lasting_sum(part)) for part, bucket in homes.values())
        self.lasting_sums: dict[Tensor, Tensor] = {weight: total for weight, total in sums if total is not None}
        self._reductions: list[Iterator[None]] = []

    def begin_pass(self, is_training: bool) -> None:
        for bucket in self.buckets():
            bucket.begin_pass(is_training)

    def fetch(self, unit: Unit, then: Unit | None = None) -> None:
        """The weights of `then` travel while those of `unit` compute."""
        for bucket in self._all_of(unit):
            bucket.fetch()
        for bucket in () if then is None else self._all_of(then):
            bucket.start_fetching()

    def release(self, unit: Unit) -> None:
        for bucket in self._all_of(unit):
            bucket.release()

    def collect(self, unit: Unit) -> None:
        for bucket in self.units[unit]:
            bucket.collect()

    def reduce(self, unit: Unit, is_last: bool) -> None:
        """After each backward pass through the unit. Its gradients travel while the next unit computes."""
        self._reductions += [bucket.reduce(is_last) for bucket in self.units[unit] if bucket.is_trained]
        self.advance_reductions()

    def finish_reductions(self) -> list[Tensor]:
        """Returns all sums of gradients that this rank keeps."""
        while self._reductions:
            self.advance_reductions()
        return [bucket.sums for bucket in self.buckets() if bucket.is_trained]

    def finish_gradients(self) -> None:
        self.finish_reductions()
        mesh, pairs = self._mesh, list(zip(self.trained, self.gradients, strict=True))
        for part, gradient in pairs:
            if self._shape.is_at_both_ends(part.parameter):  # with equal gradients, the two stay one weight
                mesh.pipeline_ends.all_reduce(gradient)
        unsplit = [(part.parameter.is_expert, gradient) for part, gradient in pairs if part.parameter.tp_dim is None]
        for of_experts, sharing in ((False, mesh.dense), (True, mesh.experts)) if mesh.tp.size > 1 else ():
            if gradients := [gradient for is_expert, gradient in unsplit if is_expert is of_experts]:
                self._sum_over_tp(gradients, sharing.replicas)

    def _sum_over_tp(self, gradients: list[Tensor], replicas: ProcessGroup) -> None:
        """Each TP rank has applied these weights to its own tokens or heads."""
        joined = self._mesh.tp.all_reduce(torch.cat([gradient.view(-1) for gradient in gradients]))
        if self._mesh.tp.size > 2:  # two groups may add in different orders, and their replicas would drift
            replicas.all_reduce(joined, dist.ReduceOp.MAX)
        for gradient, total in zip(gradients, joined.split([part.numel() for part in gradients]), strict=True):
            gradient.view(-1).copy_(total)

    def advance_reductions(self) -> None:
        """Waits for the collectives under way, which frees their buffers, and starts those that follow."""
        self._reductions = [reduction for reduction in self._reductions if next(reduction, True) is None]

    def _all_of(self, unit: Unit) -> list[Bucket | QuantisedBucket]:
        return [*self.units[unit], *self._quantised[unit]]

    def buckets(self) -> Iterator[Bucket]:
        return (bucket for buckets in self.units.values() for bucket in buckets)
