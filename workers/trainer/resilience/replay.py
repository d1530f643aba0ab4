"""Runs a step's rows a second time, to find a device that computes wrongly. All ranks take part."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.errors import MismatchError, NonFiniteError, PassingNonFiniteError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Group
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.trace import Notes, Origin, checksum_of, first_difference
from everstep.workers.trainer.device import deterministic_kernels, is_deterministic
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.resilience.verification import StateGuard, check_device


@dataclass(frozen=True)
class Pass:
    """This rank's share of a step's sums."""

    loss_sum: Tensor
    squared_norm: Tensor
    notes: Notes
    gradient_sums: list[Tensor] | None  # None if its kernels vary, so that it can put the blame on no device


class Replayer:
    def __init__(self, engine: Engine, guard: StateGuard, mesh: Mesh, shape: Architecture) -> None:
        self._engine = engine
        self._guard = guard
        self._mesh = mesh
        self._shape = shape
        self._frozen = [*engine.shards.frozen, *engine.teacher_parts]
        self._frozen_checksums: list[int] = []

    def note_frozen_weights(self) -> None:
        """Once they are loaded. They are too large to check at each step."""
        self._frozen_checksums = [int(checksum_of(part.master)) for part in self._frozen]

    def run(self, rows: Share, to_be_confirmed: bool) -> Pass:
        repeats = to_be_confirmed or is_deterministic(self._mesh.device)
        gradient_sums = self._mesh.trace.gradient_sums = list[Tensor]() if repeats else None
        loss_sum, notes = self._trace(rows) if to_be_confirmed else (self._engine.forward_backward(rows), [])
        squared_norm = self._engine.squared_gradient_norm()
        self._guard.verify()  # before the ranks next meet, so that a spoilt step is never applied
        return Pass(loss_sum, squared_norm, notes, gradient_sums)

    def confirm(self, step: int, rows: Share, first: Pass) -> None:
        """Raises MismatchError on all ranks, or WrongAnswerError on the one whose device fails."""
        self._judge(step, first_difference(first.notes, self.run(rows, to_be_confirmed=True).notes))

    def confirm_sample(self, step: int, rows: Share, passes: int) -> None:
        """The same, by that many passes of one micro-batch through this rank's blocks. It spoils the gradients."""
        trace, traces = self._mesh.trace, []
        trace.gradient_sums = None
        for _ in range(passes):
            with deterministic_kernels(self._mesh.device), trace.recording() as notes:
                self._engine.run_sample(rows)
            traces.append(notes)
        # A rank is to blame if it was the first to differ in any pass, whatever it received in others.
        origins = {first_difference(traces[0], notes) for notes in traces[1:]} - {None}
        self._judge(step, Origin.COMPUTED if Origin.COMPUTED in origins else next(iter(origins), None))

    def _judge(self, step: int, differs_in: Origin | None) -> None:
        check_device(self._mesh.device)
        for part, checksum in zip(self._frozen, self._frozen_checksums, strict=True):
            if checksum_of(part.master) != checksum:
                raise MismatchError(f"the frozen weight {part.parameter.name} has changed", (self._mesh.rank,))
        erred, differs, *sums = self._gather(
            differs_in is Origin.COMPUTED, differs_in is not None, *self._replica_checksums()
        )
        if any(differs):
            raise MismatchError(f"step {step} gave another result when it was replayed", _ranks(erred))
        for what, group, checksums in _replicas(self._mesh.layout, *sums):
            if len(tally := collections.Counter(checksums[rank] for rank in group)) > 1:
                outvoted = tuple(rank for rank in group if 2 * tally[checksums[rank]] <= len(group))
                raise MismatchError(f"the replicas of the {what} disagree at step {step}", outvoted)

    def explain_non_finite(self, step: int, summary: str, rows: Share, first: Pass) -> Exception:
        """The same result again is the job's own. Another one is the hardware's, if both had the same kernels."""
        if first.gradient_sums is None:
            return NonFiniteError(summary)
        again = self.run(rows, to_be_confirmed=True)
        own_gradients = sum(first.gradient_sums, torch.zeros_like(first.loss_sum))
        results = first.loss_sum, own_gradients, first.squared_norm, again.loss_sum + again.squared_norm
        bad_losses, bad_gradients, bad_norms, bad_again = self._gather(*(not result.isfinite() for result in results))
        if any(bad_again):
            self.confirm(step, rows, again)  # a device that keeps erring spoils each pass, but not in the same way
            return NonFiniteError(summary)
        # A bad loss spreads to all gradients, and comes from the replica that has it: any of its stages.
        layout = self._mesh.layout
        replicas = {layout.coordinates(rank).dp for rank in _ranks(bad_losses)}
        of_replicas = tuple(rank for rank in range(layout.devices) if layout.coordinates(rank).dp in replicas)
        suspects = of_replicas or _ranks(bad_gradients) or _ranks(bad_norms)
        return PassingNonFiniteError(f"{summary}, but not when it is replayed", suspects)

    def _trace(self, rows: Share) -> tuple[Tensor, Notes]:
        with deterministic_kernels(self._mesh.device), self._mesh.trace.recording() as notes:
            loss_sum = self._engine.forward_backward(rows)
            for result in (loss_sum, *self._engine.gradients()):
                self._mesh.trace.note(Origin.COMPUTED, result)
        return loss_sum, notes

    def _replica_checksums(self) -> list[int]:
        """Of the weights that TP does not split, those at both ends of a pipeline, the dense ones and the experts."""
        sums, shape = [0] * 4, self._shape
        checksums = dict(zip(self._guard.names, self._guard.checksums.tolist(), strict=True))
        for part in self._engine.shards.trained:
            checksum = checksums[part.parameter.name]
            sums[0] += checksum * (part.parameter.tp_dim is None)
            sums[1] += checksum * shape.is_at_both_ends(part.parameter)
            sums[2 + part.parameter.is_expert] += checksum
        return sums

    def _gather(self, *values: int) -> list[list[int]]:
        """For each value, that of every rank."""
        table = torch.zeros((len(values), self._mesh.layout.devices), dtype=torch.int64, device=self._mesh.device)
        table[:, self._mesh.rank] = torch.tensor(values, dtype=torch.int64)
        with self._mesh.progress.waiting(Group.WORLD):
            self._mesh.world.all_reduce(table)
            return table.tolist()


def _ranks(flags: Sequence[int]) -> tuple[int, ...]:
    return tuple(rank for rank, flag in enumerate(flags) if flag)


def _replicas(layout: Layout, *sums: list[int]) -> Iterator[tuple[str, Sequence[int], list[int]]]:
    """Each group of ranks that holds the same values, and the checksums of those."""
    groups: dict[tuple[int, Hashable], list[int]] = {}
    for rank in range(layout.devices):
        at, copy = layout.coordinates(rank), layout.copy_number(rank)
        is_end = not {0, layout.stages - 1}.isdisjoint(layout.stages_of(at.pp))
        keys = (
            (at.pp, copy),
            (at.tp, copy, 0 if is_end else at.pp),
            (at.tp, at.pp, copy % layout.shards),
            (at.tp, at.pp, copy % (layout.ep * layout.expert_shards)),
        )
        for kind, key in enumerate(keys):
            groups.setdefault((kind, key), []).append(rank)
    for (kind, _), ranks in groups.items():
        yield ("norms", "tied embedding or final norm", "weights", "experts")[kind], ranks, sums[kind]
