"""The reference pass of DPO and KTO: the initial weights score each answer that the run will meet, once."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import NonFiniteError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.contract.reports import Group, Phase
from everstep.workers.data.answers import keys_of
from everstep.workers.data.timetable import first_new_step
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.reference_table import Coverage, Entries, ReferenceFiles, ReferenceTable
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.preference import Scoring
from everstep.workers.trainer.resilience.restore import load_initial_weights
from everstep.workers.trainer.shares import Shares

SAVE_EVERY_SECONDS = 10  # the most work that a fault loses
OnProgress = Callable[[float, int], None]  # gets the share of the batches that is done, and the answers scored


class ReferencePass:
    """All ranks take part, and keep the same table. Only rank 0 reads and writes its files."""

    def __init__(self, config: RunConfig, engine: Engine, mesh: Mesh) -> None:
        self.table, self._engine, self._mesh = ReferenceTable(), engine, mesh
        self._files = functools.cache(lambda: ReferenceFiles(config))
        self._complete_for: RunConfig | None = None

    def is_due(self, config: RunConfig) -> bool:
        return config.train.objective.is_preference and config is not self._complete_for

    def run(
        self, config: RunConfig, shares: Shares, first_step: int, must_stop: Callable[[], bool], on_progress: OnProgress
    ) -> bool:
        """Returns False if it was told to stop. The caller lets nothing read the weights meanwhile."""
        self._mesh.progress.enter(Phase.WAITING)  # storage may be slow
        needed, earlier = Coverage.of(config, first_step), self._complete_for
        is_covered = Coverage.of(earlier, first_step) == needed if earlier else self._load(needed)
        if not is_covered:
            new_from = first_new_step(earlier, config, first_step) if earlier else None
            if not self._score_missing(config, shares, first_step, new_from, must_stop, on_progress):
                return False
            self._mesh.progress.enter(Phase.WAITING)
            if self._mesh.rank == 0:
                self._save(self.table.entries, needed)
            self._sum(np.zeros(1, np.int64))  # so that no rank waits for that within a step
        self._complete_for = config
        return True

    def _load(self, needed: Coverage) -> bool:
        entries, coverages = self._files().read() if self._mesh.rank == 0 else (np.empty((2, 0), np.int64), [])
        count, is_covered = self._sum(np.array([entries.shape[1], any(one.includes(needed) for one in coverages)]))
        if count:
            self.table.add(self._sum(np.pad(entries, ((0, 0), (0, count - entries.shape[1])))))
        return bool(is_covered)

    def _score_missing(
        self,
        config: RunConfig,
        shares: Shares,
        first_step: int,
        new_from: int | None,
        must_stop: Callable[[], bool],
        on_progress: OnProgress,
    ) -> bool:
        """With `new_from`, the held-out rows and the steps before that one are known to have their values."""
        steps, size = range(new_from or first_step, config.train.steps + 1), config.train.global_batch_size
        held_out = 0 if new_from else sum(ceil_div(len(rows), size) for _, rows in shares.batches.held_out_sets)
        evaluated = itertools.islice((share for _, share in shares.held_out()), held_out)
        every, total = itertools.chain(evaluated, map(shares.of_step, steps)), held_out + len(steps)
        unsaved: list[Entries] = []
        scored, saved_at = 0, time.monotonic()
        with contextlib.ExitStack() as stack:
            saver = stack.enter_context(ThreadPoolExecutor(1, "reference"))
            for done, share in ((at, part) for at, one in enumerate(every) for part in (one, one.mismatched) if part):
                missing, counts, stops = self._find_missing(share, must_stop())
                if stops:
                    saver.submit(self._save_part, unsaved)
                    return False
                if counts.any() and not scored:
                    on_progress(done / total, 0)
                    stack.enter_context(self._initial_weights(config, are_current=first_step == 1 and not config.fork))
                if counts.any():
                    unsaved.append(self._score(missing, counts))
                    self.table.add(unsaved[-1])
                    scored += unsaved[-1].shape[1]
                if unsaved and time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    saver.submit(self._save_part, unsaved)
                    unsaved, saved_at = [], time.monotonic()
                    on_progress(done / total, scored)
            self._mesh.progress.enter(Phase.WAITING)
        if scored:
            on_progress(1, scored)
        return True

    def _find_missing(self, share: Share, must_stop: bool) -> tuple[Share, Entries, bool]:
        """This replica's rows that lack a value, how many each replica has, and whether any rank must stop."""
        assert share.reference is not None
        at, replicas, is_missing = self._mesh.at, self._mesh.layout.dp, np.isnan(share.reference.sum(axis=1))
        table = np.zeros(replicas + 1, np.int64)
        table[at.dp], table[-1] = is_missing.sum() * (at.tp == at.cp == at.pp == 0), must_stop
        table = self._sum(table)
        size = replicas * int(table[:-1].max())
        missing = Share(share.rows[is_missing], 0, size, share.reference[is_missing], joins_rows=share.joins_rows)
        return missing, table[:-1], bool(table[-1])

    def _score(self, share: Share, counts: Entries) -> Entries:
        """Of all replicas."""
        at, scoring = self._mesh.at, Scoring(share, self._mesh)
        self._mesh.progress.enter(Phase.EVALUATING)
        self._engine.forward(share, scoring)
        values = scoring.log_probabilities.cpu().numpy()
        entries = np.zeros((2, counts.sum(), values.shape[1]), np.int64)
        own = entries[:, counts[: at.dp].sum() :][:, : len(values)]
        own[0], own[1] = keys_of(share.rows, values.shape[1]) * (at.tp == at.cp == at.pp == 0), values.view(np.int64)
        entries = self._sum(entries.reshape(2, -1))
        self._mesh.progress.enter(Phase.READING)
        if not np.isfinite(entries[1].view(np.float64)).all():
            raise NonFiniteError("the reference model gives an answer a log-probability that is not finite")
        return entries

    @contextlib.contextmanager
    def _initial_weights(self, config: RunConfig, are_current: bool) -> Iterator[None]:
        """The trained weights wait in the gradients' place, so no second model takes memory."""
        parts = [] if are_current else self._engine.shards.trained
        places = list(zip(parts, self._engine.gradients(), strict=False))
        self._mesh.progress.enter(Phase.WAITING)
        for part, place in places:
            place.copy_(part.master)
        load_initial_weights(config, parts, self._mesh)
        self._sum(np.zeros(1, np.int64))
        yield
        for part, place in places:
            part.master.copy_(place)

    def _save_part(self, parts: list[Entries]) -> None:
        if parts and self._mesh.rank == 0:
            self._save(np.concatenate(parts, axis=1), None)

    def _save(self, entries: Entries, coverage: Coverage | None) -> None:
        try:
            self._files().write(entries, coverage)
        except OSError as error:
            print(f"The reference's log-probabilities could not be stored, so a restart computes them again: {error}")

    def _sum(self, values: Entries) -> Entries:
        with self._mesh.progress.waiting(Group.WORLD):
            return self._mesh.world.all_reduce(torch.from_numpy(values).to(self._mesh.device)).cpu().numpy()
