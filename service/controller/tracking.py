"""What a job's trackers are told."""

import time
from collections.abc import Mapping

from everstep.service.controller.journal import Journal
from everstep.service.controller.messages import ControllerSettings
from everstep.service.trackers.trackers import Trackers
from everstep.workers.contract.reports import StepRecord
from everstep.workers.storage.output import Output

_FIGURES = ("loss", "grad_norm", "lr", "mfu", "balance_loss", "expert_load", "loss_scale")


class Tracking:
    def __init__(self, settings: ControllerSettings, journal: Journal) -> None:
        config, self._step = settings.config, 0
        self._trackers = settings.tracking and Trackers(
            settings.tracking,
            settings.name,
            config.run_id,
            Output(config.output),
            settings.environment | settings.secrets,
            lambda problem: journal.event("tracker_failed", self._step, problem),
        )

    def step(self, record: StepRecord) -> None:
        self._step = record.step
        figures = (record.metrics or {}) | {name: getattr(record, name) for name in _FIGURES}
        figures["tokens_per_second"] = record.tokens / record.seconds or None
        self._log(record.step, record.time, "train", figures)

    def evaluation(self, step: int, figures: Mapping[str, float]) -> None:
        self._log(step, time.time(), "eval", figures)

    def rewind(self, step: int) -> None:
        if self._trackers:
            self._trackers.rewind(step)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()

    def _log(self, step: int, at: float, section: str, figures: Mapping[str, float | None]) -> None:
        if self._trackers:
            self._trackers.log(
                step, at, {f"{section}/{name}": value for name, value in figures.items() if value is not None}
            )
