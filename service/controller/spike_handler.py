"""Applies `health.on_spike` to a spike of the loss or the gradient norm."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from everstep.service.controller.journal import Journal
from everstep.service.controller.source_selector import SourceSelector
from everstep.service.domain.events import ROLLED_BACK
from everstep.workers.contract.reports import Spike
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output

_MOST_SKIPS_IN_A_ROW = 20  # beyond which the model is to blame, and not the data
_NAMES = {"loss": "loss", "grad_norm": "gradient norm"}
_OUTCOMES = {
    "alert": "It was trained.",
    "skip": "It is skipped.",
    "suspend": "The job is suspended before it. A resume trains it, and `everstep rollback --skip` leaves it out.",
}


def accepted_batch(events: Iterable[Mapping[str, Any]]) -> int:
    """Returns the batch of the last spike that suspended the job, which a user has since resumed, or else 0."""
    found = accepted = 0
    for event in events:
        if event["kind"] == "spike" and event["action"] == "suspend":
            found = event["batch"]
        elif event["kind"] == "suspended":
            accepted = found
        elif event["kind"] == ROLLED_BACK:
            found = accepted = 0
    return accepted


class SpikeHandler:
    def __init__(self, policy: str, output: Output, sources: SourceSelector, journal: Journal) -> None:
        self._policy, self._sources, self._journal = policy, sources, journal
        self.stops_trainers = policy != "alert"
        self.suspension: str | None = None  # why
        self.accepted_batch = accepted_batch(read_lines(output.events) if self.stops_trainers else ())
        self._last_step = self._in_a_row = 0

    def handle(self, spike: Spike) -> None:
        # A curve that has moved up for good would raise an alert at each step, until that is its new level.
        follows_last, self._last_step = spike.step - self._last_step == spike.is_applied, spike.step
        self._in_a_row = self._in_a_row + 1 if follows_last else 1
        if spike.is_applied and self._in_a_row > _MOST_SKIPS_IN_A_ROW:
            return
        action = "suspend" if self._policy == "skip" and self._in_a_row > _MOST_SKIPS_IN_A_ROW else self._policy
        worst = spike.rows[0]
        message = (
            f"Batch {spike.batch}, at step {spike.step}, has a {_NAMES[spike.figure]} of {spike.value:.3g}, where "
            f"{spike.usual:.3g} is usual. Its worst row is from {', '.join(worst.documents[:3])}, and begins "
            f"{worst.text[:60]!r}. {_OUTCOMES[action]}"
        )
        details = {name: getattr(spike, name) for name in ("batch", "figure", "value", "usual")}
        rows = [dataclasses.asdict(row) for row in spike.rows]
        self._journal.event("spike", spike.step, message, action=action, **details, rows=rows)
        if action == "skip":
            self._sources.skip_batch(spike.step, "it is a spike")
        elif action == "suspend":
            self.suspension = message
