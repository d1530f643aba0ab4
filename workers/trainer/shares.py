"""A replica's share of each batch of a run, with all that its objective needs beside the rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from everstep.workers.contract.config import Objective, RunConfig
from everstep.workers.data.answers import keys_of, mismatched
from everstep.workers.data.batches import Batch, Batches
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.reference_table import ReferenceTable
from everstep.workers.trainer.micro_batches import Share


class Shares:
    def __init__(self, config: RunConfig, batches: Batches, mesh: Mesh, reference: ReferenceTable) -> None:
        self.batches, self._train, self._mesh, self._reference = batches, config.train, mesh, reference

    def of_step(self, step: int) -> Share:
        batches = self.batches
        return self._share(
            lambda own: batches.of_step(step, own), batches.size_of_step(step), batches.rows_of_step(step)
        )

    def held_out(self) -> Iterator[tuple[int, Share]]:
        """Each with the number of its set."""
        for number, (_, rows) in enumerate(self.batches.held_out_sets):
            for at in range(0, len(rows), self._train.global_batch_size):
                yield number, self._held_out(rows[at : at + self._train.global_batch_size])

    def _held_out(self, rows: range) -> Share:
        return self._share(lambda own: self.batches.held_out(rows[own.start : own.stop]), len(rows), len(rows))

    def _share(self, read: Callable[[range], Batch], size: int, count: int) -> Share:
        """The batch has `count` rows, and is divided as one of `size` is."""
        own = self._mesh.layout.replica_rows(size, self._mesh.at.dp)
        joins_rows = self._train.objective.is_preference and not self._mesh.layout.compile
        share = Share(read(own), own.start, size, joins_rows=joins_rows)
        if self._train.objective is Objective.KTO:
            before = (own.start - 1) % count
            rows = mismatched(share.rows, read(range(before, before + 1)))
            share = replace(share, mismatched=self._with_reference(replace(share, rows=rows)))
        return self._with_reference(share) if self._train.objective.is_preference else share

    def _with_reference(self, share: Share) -> Share:
        return replace(share, reference=self._reference.find(keys_of(share.rows, self._train.objective.sides)))
