"""The order in which waiting jobs are served: by priority, then fair share, then age."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from everstep.service.scheduler.claims import Claim
from everstep.service.scheduler.ledger import Ledger

# What an owner has now, or has further up the queue, counts as if it had been used for this long.
_HORIZON_SECONDS = 3600.0


def in_turn(ledger: Ledger, waiting: Sequence[Claim], usage: Mapping[str, float]) -> list[Claim]:
    """Within a priority, jobs that are due come first, and then those that have lost devices while they ran."""
    by_age = sorted(waiting, key=lambda claim: (-claim.priority, claim.queued_at))
    due_at = _due_times(by_age)
    devices = Counter[str]()
    for claim in ledger.placed():
        devices[claim.owner] += ledger.target(claim).size
    turns = {}
    for claim in by_age:
        used = usage.get(claim.owner, 0) + devices[claim.owner] * _HORIZON_SECONDS
        fairness = (claim.started_at is None, used) if due_at[claim.job_id] == math.inf else (False, 0)
        turns[claim.job_id] = -claim.priority, due_at[claim.job_id], fairness, claim.queued_at
        devices[claim.owner] += ledger.cluster.fewest(claim)
    return sorted(by_age, key=lambda claim: turns[claim.job_id])


def has_overtaken(running: Claim, waiting: Claim) -> bool:
    """Among one owner's jobs the order is by age alone, so it needs no record."""
    is_younger = running.owner == waiting.owner and running.queued_at > waiting.queued_at
    waits_since = waiting.standing.waits_since
    came_meanwhile = waits_since is not None and (running.started_at or 0) >= waits_since
    has_passed = (is_younger and came_meanwhile) or waiting.job_id in running.standing.overtook
    return has_passed and running.priority == waiting.priority and running.may_restart


def _due_times(by_age: Sequence[Claim]) -> dict[str, float]:
    """A job that is due takes its owner's older ones along, as it would have to yield to them at once."""
    earliest: dict[tuple[str, int], float] = {}
    due_at = {}
    for claim in reversed(by_age):
        line, own = (claim.owner, claim.priority), claim.standing.due_at
        due_at[claim.job_id] = earliest[line] = min(earliest.get(line, math.inf), math.inf if own is None else own)
    return due_at
