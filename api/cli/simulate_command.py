"""`everstep simulate`"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from everstep.api.cli.options import AsJson, Settings, SpecFile, print_columns, print_paragraphs
from everstep.workers.contract.errors import InputError

if TYPE_CHECKING:
    from everstep.service.simulation.faults import History
    from everstep.service.simulation.report import Report

app = typer.Typer()


@app.command()
def simulate(
    job: SpecFile,
    cluster: Annotated[str, Option(metavar="NxG:GPU", help="Such as 2048x8:h100-80gb.")],
    trace: Annotated[Path | None, Option(metavar="FILE", help="Faults to replay, as JSON.", readable=False)] = None,
    faults: Annotated[int | None, Option(min=0, help="So many faults in --days, with Llama 3's causes.")] = None,
    faults_per_day: Annotated[float | None, Option(help="Likewise, as a rate for the whole job.")] = None,
    days: Annotated[float | None, Option(help="How long the job runs.  [default: as long as the trace]")] = None,
    spares: Annotated[
        int | None, Option(min=0, max=100_000, help="Warm nodes beyond the cluster.  [default: resources.spares]")
    ] = None,
    seed: Annotated[int, Option(help="Decides when and where faults come.")] = 0,
    cost: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Replace a cost. The answer lists all.")
    ] = None,
    worse: Annotated[float, Option(help="Make each assumed cost so many times worse.")] = 1,
    host_gb_per_gpu: Annotated[float, Option(help="Host memory, which holds the snapshots.")] = 256,
    plot: Annotated[Path | None, Option(metavar="FILE.html", help="Write a plot that needs no network.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Replay faults on a simulated clock, and give goodput. It needs only config.json."""
    from everstep.service.runs.course import expected_steps
    from everstep.service.runs.demand import checkpoint_every_steps
    from everstep.service.runs.planning import for_a_plan
    from everstep.service.simulation import report as reporting
    from everstep.service.simulation.costs import Costs, read_costs
    from everstep.service.simulation.job import job_of, like_nodes
    from everstep.service.spec.loading import load_document, parse_spec

    _check_range("--worse", worse, 0.001, 1000)
    _check_range("--host-gb-per-gpu", host_gb_per_gpu, 0.001, 1e6)
    if plot and (plot.suffix.lower() not in (".html", ".htm") or not plot.parent.is_dir()):
        raise InputError(f"--plot is {plot}. Name an .html file in a folder that exists.")
    given, nodes = read_costs(cost or ()), like_nodes(cluster, host_gb_per_gpu * 1e9)
    history = _history(trace, faults, faults_per_day, days, len(nodes), seed)
    spec = parse_spec(for_a_plan(load_document(job, settings or ())), job.absolute().parent)
    report = reporting.simulate(
        job_of(spec, nodes),
        history,
        dataclasses.replace(Costs().worse(worse), **given),
        spec.resources.spares if spares is None else spares,
        checkpoint_every_steps(spec, expected_steps(spec, None)),
        list(given),
    )
    if plot:
        _write_plot(report, plot)
    print(json.dumps(dataclasses.asdict(report))) if as_json else _print_report(report)


def _history(
    trace: Path | None, faults: int | None, per_day: float | None, days: float | None, nodes: int, seed: int
) -> "History":
    from everstep.service.simulation.faults import MOST_DAYS, MOST_FAULTS, random_history, read_trace

    if [trace, faults, per_day].count(None) != 2:
        raise InputError("give one of --trace FILE, --faults N and --faults-per-day RATE. The last two need --days.")
    _check_range("--days", days, 0.001, MOST_DAYS)
    _check_range("--faults-per-day", per_day, 0, MOST_FAULTS)
    if trace:
        return read_trace(trace, nodes, seed, days)
    if days is None:
        raise InputError("--days is missing. Say how long the job runs, such as --days 54.")
    return random_history(faults or round((per_day or 0) * days), days, seed)


def _check_range(option: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise InputError(f"{option} is {value:g}. Give a number from {least:g} to {most:g}.")


def _write_plot(report: "Report", path: Path) -> None:
    try:
        path.write_text(_plot(report), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--plot {path} cannot be written ({error.strerror}).") from None


def _plot(report: "Report") -> str:
    """Returns one HTML page that needs no network."""
    from plotly.io import to_html  # type: ignore[import-untyped]

    from everstep.service.simulation.faults import DAY_SECONDS

    traces: list[dict[str, object]] = []
    for name, outcome, colour in (
        ("Everstep", report.everstep, "#2563eb"),
        ("Restart from a checkpoint", report.baseline, "#d97706"),
    ):
        style = {"name": f"{name}: {outcome.goodput:.2%}", "legendgroup": name, "marker": {"color": colour}}
        days = [seconds / DAY_SECONDS for seconds, _ in outcome.course]
        behind = [(seconds - useful) / 3600 for seconds, useful in outcome.course]
        traces.append({"type": "scatter", "mode": "lines", "x": days, "y": behind, **style})
        parts = {"x": [loss.replace("_", " ") for loss in outcome.losses], "y": list(outcome.losses.values())}
        traces.append({"type": "bar", "xaxis": "x2", "yaxis": "y2", "showlegend": False, **parts, **style})
    title = f"Goodput of {report.devices:,} GPUs, with {report.faults:,} faults in {report.days:.4g} days (simulated)"
    layout = {
        "title": {"text": title},
        "xaxis": {"title": {"text": "day"}},
        "yaxis": {"title": {"text": "hours behind a run with no fault"}, "domain": [0.56, 1]},
        "xaxis2": {"anchor": "y2"},
        "yaxis2": {"title": {"text": "share of the time lost"}, "domain": [0, 0.42], "tickformat": ".2%"},
    }
    return str(to_html({"data": traces, "layout": layout}, include_plotlyjs=True, validate=False))


def _print_report(report: "Report") -> None:
    own, baseline = report.everstep, report.baseline
    print(f"{report.layout} on {report.devices:,} GPUs, at {report.step_seconds:.3g} s a step.", end=" ")
    print(f"Faults: {report.faults:,} in {report.days:.4g} days. Spare nodes: {report.spares:,}.\n")
    rows = [["", "Everstep", "restart from a checkpoint"], ["goodput", f"{own.goodput:.2%}", f"{baseline.goodput:.2%}"]]
    rows += [
        [f"lost: {name.replace('_', ' ')}", f"{share:.2%}", f"{baseline.losses[name]:.2%}"]
        for name, share in own.losses.items()
    ]
    rows += [["checkpoint.every_steps", f"{own.checkpoint_every_steps:,}", f"{baseline.checkpoint_every_steps:,}"]]
    print_columns(rows, str.ljust)
    sources = ", ".join(f"{count:,} from {tier}" for tier, count in own.sources.items()) or "none"
    spares = ", ".join(f"{trial.spares}: {trial.goodput:.2%}" for trial in report.spares_tried)
    paragraphs = [
        "Goodput is the steps that are kept, over those of a run with no fault and no safeguards. If the spares "
        f"count as nodes that could have trained, it is {report.goodput_with_spares:.2%}.",
        f"Recoveries: {sources}. Restarts to grow: {own.growths:,}. Times that the job failed: {own.failures:,}.",
        f"Goodput by spares: {spares}.",
        *report.advice,
        *report.notes,
    ]
    print_paragraphs([*paragraphs, ""])
    costs = [[cost.name, f"{cost.value:.5g}", f"{cost.origin}: {cost.about}"] for cost in report.costs]
    print_columns(costs, str.ljust)
