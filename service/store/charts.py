"""Summaries of each 4, 16, 64, ... steps, by which a chart of any length reads only the rows that it shows."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from everstep.service.domain.events import SCORES
from everstep.service.store.tables import StepRow, SummaryRow
from everstep.workers.contract.layout import ceil_div
from everstep.workers.contract.reports import NAMED_FIGURES, REWARD_FIGURES

CURVES = (
    *("loss", "grad_norm", "lr", "tokens_per_second", "mfu", "peak_memory_bytes", "eval_loss", "expert_load"),
    *("tokens_trained", "z_loss", "router_z_loss", "balance_loss", "max_logit", "noise_scale", *REWARD_FIGURES),
)


@with_config(ConfigDict(use_attribute_docstrings=True))
class Point(TypedDict):
    step: int
    """The last of its steps."""
    steps: int
    time: float | None
    curves: dict[str, list[float]]
    """The least, the mean and the most of each. Scores, and those of sources, eval sets and layers, are FIGURE/NAME."""


def point_of_step(record: Mapping[str, Any]) -> Point:
    rate = record["tokens"] / record["seconds"] if record.get("seconds") else None
    values = {name: rate if name == "tokens_per_second" else record.get(name) for name in CURVES}
    groups = (*NAMED_FIGURES, SCORES)
    values |= {f"{field}/{name}": value for field in groups for name, value in record.get(field, {}).items()}
    curves = {name: [value] * 3 for name, value in values.items() if value is not None and math.isfinite(value)}
    return Point(step=record["step"], steps=1, time=record.get("time"), curves=curves)


def merged(points: Sequence[Point]) -> Point:
    curves = {}
    for name in dict.fromkeys(name for point in points for name in point["curves"]):
        parts = [(point["steps"], *point["curves"][name]) for point in points if name in point["curves"]]
        weights, least, means, most = zip(*parts, strict=True)
        curves[name] = [min(least), sum(map(operator.mul, weights, means)) / sum(weights), max(most)]
    last = points[-1]
    return Point(step=last["step"], steps=sum(point["steps"] for point in points), time=last["time"], curves=curves)


_FAN = 4
_OF_LAYERS = ("weight_norms/", "grad_norms/")
_MOST_POINTS_WITH_LAYERS = 60
_SUMMARIES_AT_ONCE = 2048


def summarise(connection: sa.Connection, job: int, first: int, last: int) -> None:
    """Renews those that hold any of these steps. A summary is made once the job has reached its end."""
    newest, span = _extent(connection, job)[1], _FAN
    while (end := min(ceil_div(last, span), newest // span) * span) >= first:
        for start in range((first - 1) // span * span, end, span * _SUMMARIES_AT_ONCE):
            _renew(connection, job, span, start, min(end, start + span * _SUMMARIES_AT_ONCE))
        span *= _FAN


def chart(connection: sa.Connection, job: int, first: int | None, last: int | None, most_points: int) -> list[Point]:
    """The outermost points may reach beyond `first` and `last`."""
    oldest, newest = _extent(connection, job)
    first, last, span = max(first or 0, oldest), min(last or newest, newest), 1
    if not newest or first > last:
        return []
    while ceil_div(last, span) - (first - 1) // span > most_points:
        span *= _FAN
    start, end = (first - 1) // span * span, ceil_div(last, span) * span
    points = _points(connection, job, span, start, end)
    # The steps after the last whole span make one more point, from ever finer summaries.
    rest: list[Point] = []
    while end > newest and newest % span:
        start, span = newest // span * span, span // _FAN
        if newest - start >= span:
            rest += _points(connection, job, span, start, newest)
    return _with_fewer_layer_norms([*points, merged(rest)] if rest else points)


def _with_fewer_layer_norms(points: list[Point]) -> list[Point]:
    """A deep model's would be nearly all of a chart."""
    having = [point for point in points if any(name.startswith(_OF_LAYERS) for name in point["curves"])]
    for place, point in enumerate(reversed(having)):
        if place % ceil_div(len(having), _MOST_POINTS_WITH_LAYERS):
            point["curves"] = {name: one for name, one in point["curves"].items() if not name.startswith(_OF_LAYERS)}
    return points


def _extent(connection: sa.Connection, job: int) -> tuple[int, int]:
    # Two queries in one: asked for both at once, SQLite reads every row.
    ends = (sa.select(end(StepRow.step)).where(StepRow.job == job) for end in (sa.func.min, sa.func.max))
    oldest, newest = connection.execute(sa.select(*(end.scalar_subquery() for end in ends))).one()
    return oldest or 0, newest or 0


def _points(connection: sa.Connection, job: int, span: int, after: int, last: int) -> list[Point]:
    if span == 1:
        steps = sa.select(StepRow.record).where(StepRow.job == job, StepRow.step.between(after + 1, last))
        return [point_of_step(record) for record in connection.scalars(steps.order_by(StepRow.step)).all()]
    summaries = sa.select(SummaryRow.point).where(*_among(job, span, after, last)).order_by(SummaryRow.last)
    return list(connection.scalars(summaries).all())


def _renew(connection: sa.Connection, job: int, span: int, after: int, last: int) -> None:
    finer = _points(connection, job, span // _FAN, after, last)
    groups = itertools.groupby(finer, lambda point: ceil_div(point["step"], span) * span)
    if rows := [{"job": job, "span": span, "last": end, "point": merged(list(group))} for end, group in groups]:
        connection.execute(sa.delete(SummaryRow).where(*_among(job, span, after, last)))
        connection.execute(sa.insert(SummaryRow), rows)


def _among(job: int, span: int, after: int, last: int) -> list[sa.ColumnElement[bool]]:
    return [SummaryRow.job == job, SummaryRow.span == span, SummaryRow.last.between(after + 1, last)]
