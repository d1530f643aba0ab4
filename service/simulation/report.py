"""Builds the answer of `everstep simulate`: the same faults under Everstep, the baseline and other settings."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from everstep.service.simulation.costs import Cost, Costs
from everstep.service.simulation.faults import DAY_SECONDS, History, Kind
from everstep.service.simulation.generation import save_seconds
from everstep.service.simulation.job import Job
from everstep.service.simulation.simulator import Baseline, Outcome, Simulator

_NOTICEABLE_GOODPUT = 0.0005


@dataclass(frozen=True)
class SparesTrial:
    spares: int
    goodput: float
    goodput_with_spares: float


@dataclass(frozen=True)
class IntervalTrial:
    every_steps: int
    goodput: float


@dataclass(frozen=True)
class Report:
    goodput: float
    goodput_with_spares: float  # as if the spares could have trained too
    baseline_goodput: float
    layout: str
    devices: int
    step_seconds: float
    spares: int
    faults: int
    days: float
    everstep: Outcome
    baseline: Outcome
    spares_tried: list[SparesTrial]
    intervals_tried: list[IntervalTrial]
    advice: list[str]
    notes: list[str]
    costs: list[Cost]


def simulate(
    job: Job, history: History, costs: Costs, spares: int, every_steps: int | None = None, given: Sequence[str] = ()
) -> Report:
    """`every_steps` is the spec's checkpoint interval, and `given` names the costs that the user has set."""
    run = functools.cache(lambda count, every: Simulator(job, history, costs, count, every).run())
    own, whole, nodes = run(spares, every_steps), job.whole, job.whole.granted_nodes

    def with_spares(count: int) -> SparesTrial:
        goodput = run(count, every_steps).goodput
        return SparesTrial(count, goodput, goodput * nodes / (nodes + count))

    counts = sorted({spares, *(math.ceil(own.most_nodes_down * quarter / 4) for quarter in range(5))})
    spares_tried = [with_spares(count) for count in counts]
    others = (run(spares, math.ceil(own.checkpoint_every_steps * times)) for times in (1 / 4, 4))
    intervals_tried = [IntervalTrial(other.checkpoint_every_steps, other.goodput) for other in others]
    baseline = _best_baseline(
        lambda every: Baseline(job, history, costs, spares, every).run(),
        math.ceil(save_seconds(whole, costs) / whole.step_seconds),
    )
    return Report(
        goodput=own.goodput,
        goodput_with_spares=with_spares(spares).goodput_with_spares,
        baseline_goodput=baseline.goodput,
        layout=str(whole.plan.layout),
        devices=whole.plan.layout.devices,
        step_seconds=whole.step_seconds,
        spares=spares,
        faults=len(history.faults),
        days=history.seconds / DAY_SECONDS,
        everstep=own,
        baseline=baseline,
        spares_tried=spares_tried,
        intervals_tried=intervals_tried,
        advice=[_on_spares(spares_tried), _on_intervals(own, intervals_tried, every_steps)],
        notes=[*history.notes, *_warnings(job, history)],
        costs=costs.listed(given),
    )


def _best_baseline(run: Callable[[int], Outcome], shortest_steps: int) -> Outcome:
    """Goodput rises with the interval and then falls, with some noise, so two steps down end the search."""
    tried = [run(shortest_steps)]
    while len(tried) < 3 or tried[-3].goodput < max(tried[-2].goodput, tried[-1].goodput):
        tried.append(run(math.ceil(tried[-1].checkpoint_every_steps * 1.6)))
    return max(tried, key=lambda outcome: outcome.goodput)


def _on_spares(tried: Sequence[SparesTrial]) -> str:
    cheapest = max(tried, key=lambda trial: trial.goodput_with_spares)
    most = max(trial.goodput for trial in tried)
    fastest = next(trial for trial in tried if trial.goodput >= most - _NOTICEABLE_GOODPUT)
    advice = (
        f"resources.spares: {cheapest.spares} gets the most from each node that is paid for "
        f"({cheapest.goodput_with_spares:.2%})."
    )
    return advice + f" With {fastest.spares}, goodput is {fastest.goodput:.2%}." * (fastest.spares > cheapest.spares)


def _on_intervals(own: Outcome, tried: Sequence[IntervalTrial], every_steps: int | None) -> str:
    best = max(tried, key=lambda trial: trial.goodput)
    present = f"{every_steps:,}" if every_steps else f"auto, which comes to {own.checkpoint_every_steps:,}"
    if best.goodput > own.goodput + _NOTICEABLE_GOODPUT:
        return f"checkpoint.every_steps: {best.every_steps:,} gives {best.goodput:.2%}, and beats {present}."
    return f"checkpoint.every_steps can stay at {present}: a quarter of that, or four times it, gains nothing of note."


def _warnings(job: Job, history: History) -> list[str]:
    protection, warnings = job.whole.protection, []
    if not protection.snapshots:
        warnings.append("Host memory cannot hold snapshots, so each fault goes back to a checkpoint.")
    elif not protection.peer_copies:
        warnings.append("There are no peer copies, so a lost node goes back to a checkpoint.")
    is_replayed = (job.replay_every_steps or math.inf) * job.whole.step_seconds < history.seconds
    if not is_replayed and any(fault.kind is Kind.CORRUPTION for fault in history.faults):
        warnings.append("With no replays, silent corruption is never found, and its wrong steps count as useful.")
    if (used := len(job.whole.plan.nodes)) < len(job.nodes) and any(fault.node is None for fault in history.faults):
        warnings.append(f"The job uses {used:,} of the {len(job.nodes):,} nodes, and all the faults strike those.")
    return warnings
