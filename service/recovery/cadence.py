"""Decides how often to checkpoint, and which checkpoints to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

# Meta saw 419 faults in 54 days on 16,384 GPUs while it trained Llama 3.
_DEVICE_SECONDS_BETWEEN_FAULTS = 54 * 86400 * 16384 / 419
_LONGEST_ASSUMED_CALM_SECONDS = 3 * 3600
SHORTEST_INTERVAL_SECONDS = 30.0
STEPS_AROUND_A_SPIKE = 10  # whose batches a rollback skips, on each side
LONGEST_INTERVAL_SECONDS = 1800.0


def checkpoint_interval_seconds(save_seconds: float, devices: int, seconds_run: float, faults: int) -> float:
    """Applies Young and Daly's rule. The assumed time between faults counts as one observation."""
    assumed = min(_LONGEST_ASSUMED_CALM_SECONDS, _DEVICE_SECONDS_BETWEEN_FAULTS / devices)
    between_faults = (assumed + seconds_run) / (1 + faults)
    return min(LONGEST_INTERVAL_SECONDS, max(SHORTEST_INTERVAL_SECONDS, math.sqrt(2 * save_seconds * between_faults)))


# The last checkpoint of each of the last two whole periods of these lengths stays, counted from the run's start.
_PERIODS_SECONDS = (3600, 6 * 3600, 24 * 3600)
_PERIODS_KEPT = 2


@dataclass(frozen=True)
class RetentionPolicy:
    newest: int = 3
    milestone_every_steps: int | None = None
    rolls_back_spikes: bool = False
    keeps_best: bool = False


def steps_to_keep(seconds_by_step: Mapping[int, float], retention: RetentionPolicy, verified_step: int) -> set[int]:
    """`seconds_by_step` says how long after the run's start each checkpoint was made."""
    steps, every = sorted(seconds_by_step), retention.milestone_every_steps
    kept = {*steps[-retention.newest :], *(step for step in steps if every and step % every == 0)}
    kept.update([step for step in steps if step <= verified_step][-1:])  # where a replay that differs sends the job
    if retention.rolls_back_spikes:
        kept.update([step for step in steps if step <= steps[-1] - STEPS_AROUND_A_SPIKE][-1:])
    for period in _PERIODS_SECONDS:
        last_of_each = {max(0, seconds_by_step[step]) // period: step for step in steps}
        kept.update(sorted(last_of_each.values())[-_PERIODS_KEPT - 1 :])
    return kept
