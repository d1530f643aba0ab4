"""Holds the record of a job's run, and stores each change to it before any step depends on that change."""

import dataclasses
from collections.abc import Callable

from everstep.service.runs.exporting import remove_abandoned_model
from everstep.service.runs.records import write_run
from everstep.service.spec.changes import merged
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import CodeRecord, RunRecord
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output


class StoredRun:
    """A write that fails may yet arrive, so a change is never given up. `flush` tries again."""

    def __init__(self, record: RunRecord | CodeRecord, output: Output, generations: Generations) -> None:
        self._output, self._generations = output, generations
        self._record = self.stored = record
        self._rollbacks: list[tuple[int, str]] = []  # the step and the name of each that is not claimed yet
        self._back_to: list[int] = []  # the step of each that is claimed, and may have abandoned the output's model
        self._when_stored: list[Callable[[], None]] = []

    @property
    def config(self) -> AnyConfig:
        return self._record.config

    @property
    def record(self) -> RunRecord:
        assert isinstance(self._record, RunRecord)
        return self._record

    @property
    def is_just_rolled_back(self) -> bool:
        return self._generations.ends_with_users_rollback

    def with_skip(self, first: int, last: int) -> RunRecord:
        record, skips = self.record, merged([*self.record.config.data.skip, (first, last)])
        config = dataclasses.replace(record.config, data=dataclasses.replace(record.config.data, skip=skips))
        spec = record.spec | {"data": record.spec["data"] | {"skip": list(map(list, skips))}}
        return dataclasses.replace(record, spec=spec, config=config)

    def change(
        self, record: RunRecord, when_stored: Callable[[], None], rollback: tuple[int, str] | None = None
    ) -> None:
        self._record = record
        self._rollbacks += [rollback] if rollback else []
        self._when_stored.append(when_stored)
        self.flush()

    def flush(self) -> bool:
        if not self._when_stored:
            return True
        try:
            # Claims come first, or a state that has trained on newly skipped batches could be resumed.
            while self._rollbacks:
                self._generations.check_current()
                self._generations.claim(*self._rollbacks[0])
                self._back_to.append(self._rollbacks.pop(0)[0])
            self._generations.check_current()
            if self._back_to:
                remove_abandoned_model(self._output, min(self._back_to))
                self._back_to = []
            write_run(self._output, self._record)
        except (OSError, InputError):
            return False
        actions, self._when_stored, self.stored = self._when_stored, [], self._record
        for action in actions:
            action()
        return True
