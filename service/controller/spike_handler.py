"""Applies `health.on_spike` to a spike of the loss or the gradient norm."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from everstep.service.controller.journal import Journal
from everstep.service.controller.messages import Policy
from everstep.service.controller.source_selector import SourceSelector
from everstep.service.domain.events import ROLLED_BACK
from everstep.service.recovery.cadence import STEPS_AROUND_A_SPIKE
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import Spike
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output

_MOST_SKIPS_IN_A_ROW = 20  # beyond which the data has changed, or a whole stretch of it is bad
_NAMES = {"loss": "loss", "grad_norm": "gradient norm"}
_OUTCOMES = {
    "alert": "It was trained.",
    "skip": "It is skipped.",
    "rollback": "The run goes back to before it.",
    "suspend": "The job is suspended before it. A resume trains it, and `everstep rollback --skip` leaves it out.",
}
_FOR_DAMAGED_WEIGHTS = (
    "The job is suspended before it. Use `everstep rollback` to go back to earlier weights, and `everstep update` to "
    "lower train.lr. A resume trains on from here."
)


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
    def __init__(self, policy: Policy, output: Output, sources: SourceSelector, journal: Journal) -> None:
        self._output, self._sources, self._journal = output, sources, journal
        self.suspension: str | None = None  # why
        self.accepted_batch = self._last_step = self._in_a_row = 0
        self._rolled_back: set[int] = set()  # by batch, since a fault may bring a spike again
        self._policy = "alert"
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        if self._policy == "alert" != policy.on_spike:
            events = list(read_lines(self._output.events))
            self.accepted_batch = accepted_batch(events)
            self._rolled_back = {event["batch"] for event in events if event.get("action") == "rollback"}
        self._policy, self._max_rollbacks = policy.on_spike, policy.max_rollbacks

    def handle(self, spike: Spike, tell: Callable[[Signal], object], may_go_on: bool) -> None:
        """Trainers that have not applied the batch wait to be told whether they go on without it, or end."""
        # A curve that has moved up for good would raise an alert at each step, until that is its new level.
        follows_last, self._last_step = spike.step - self._last_step == spike.is_applied, spike.step
        self._in_a_row = self._in_a_row + 1 if follows_last else 1
        if spike.is_applied and self._in_a_row > _MOST_SKIPS_IN_A_ROW:
            return
        back_to, blames_weights = spike.step - 1 - STEPS_AROUND_A_SPIKE, spike.trial.blames_weights
        action = self._action(spike, back_to)
        outcome = _FOR_DAMAGED_WEIGHTS if blames_weights and action == "suspend" else _OUTCOMES[action]
        if (self._policy, action, blames_weights) == ("rollback", "suspend", True):
            is_spent = len(self._rolled_back - {spike.batch}) >= self._max_rollbacks
            lack = (
                f"health.max_rollbacks of {self._max_rollbacks} is used up" if is_spent else "No earlier state is left"
            )
            outcome = f"{lack}. {outcome}"
        message = f"{_finding(spike)} {outcome}"
        details = {name: getattr(spike, name) for name in ("batch", "figure", "value", "usual")}
        details |= {
            "blames": "weights" if blames_weights else "data",
            "rows": list(map(dataclasses.asdict, spike.rows)),
        }
        self._journal.event("spike", spike.step, message, action=action, **details)
        if not spike.is_applied and not (action == "skip" and may_go_on):
            tell(Signal.SKIP_REFUSED)
        if action == "skip":
            self._sources.skip_batch(spike.step, "it is a spike", lambda: may_go_on and tell(Signal.SKIP_STORED))
        elif action == "rollback":
            self._rolled_back.add(spike.batch)
            self._sources.roll_back(back_to, skip_until_step=spike.step + STEPS_AROUND_A_SPIKE)
        elif action == "suspend":
            self.suspension = message

    def _action(self, spike: Spike, back_to: int) -> str:
        """A bad batch has not been applied, so there is nothing to go back for. No skip mends damaged weights."""
        if spike.is_applied or self._policy == "suspend":
            return "alert" if spike.is_applied else "suspend"
        if not spike.trial.blames_weights:
            return "skip" if self._in_a_row <= _MOST_SKIPS_IN_A_ROW else "suspend"
        may_go_back = self._policy == "rollback" and len(self._rolled_back - {spike.batch}) < self._max_rollbacks
        return "rollback" if may_go_back and self._sources.can_go_back_to(back_to) else "suspend"


def _finding(spike: Spike) -> str:
    trial, figure = spike.trial, _NAMES[spike.figure]
    found = (
        f"Batch {spike.batch}, at step {spike.step}, has a {figure} of {spike.value:.3g}, where {spike.usual:.3g} is "
        "usual."
    )
    if trial.blames_weights:
        return (
            f"{found} The weights are damaged, and the data is not at fault: batch {trial.batch} now has "
            f"{trial.value_now:.3g} too, and had {trial.value_then:.3g} on earlier weights."
        )
    worst = spike.rows[0]
    return f"{found} Its worst row is from {', '.join(worst.documents[:3])}, and begins {worst.text[:60]!r}."
