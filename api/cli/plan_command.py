"""`everstep plan`"""

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Argument, Option

from everstep.api.cli.options import AsJson, Settings, connect, print_columns, print_paragraphs

if TYPE_CHECKING:
    from everstep.api.answers import PlannedProtection, PlanReport

app = typer.Typer()

_COLUMNS = ("dp", "tp", "pp", "cp", "ep", "zero", "shards", "micro", "schedule", "recompute")
_FIGURES = ("GB", "step s", "tokens/s", "mfu")
_NO_NOISE_SCALE = (
    "The run's last step has no gradient noise scale, so its critical batch size is not known. That needs "
    "tracking.norms_every_steps above 0, several replicas or micro-batches, and more steps."
)


@app.command()
def plan(
    job: Annotated[str, Argument(metavar="JOB", help="A spec file, or the output of a run.")],
    cluster: Annotated[
        str | None, Option(metavar="NxG:GPU", help="Such as 16x8:h100-80gb.  [default: the service's own cluster]")
    ] = None,
    tokens: Annotated[str | None, Option(help="The budget, such as 15T.  [default: that of train.steps]")] = None,
    price: Annotated[str | None, Option(metavar="DOLLARS", help="Dollars for one device and hour.")] = None,
    network_gbps: Annotated[str | None, Option(metavar="GBIT/S", help="The network of each node.")] = None,
    link_gbps: Annotated[
        str | None, Option(metavar="GBIT/S", help="From one device to the others of its node.")
    ] = None,
    tflops: Annotated[float | None, Option(help="What a device reaches on large matrices.")] = None,
    doctor: Annotated[
        Path | None, Option(metavar="FILE", help="Take those three from a saved `everstep doctor --json`.")
    ] = None,
    bytes_per_parameter: Annotated[
        str | None, Option(metavar="W,G,O", help="The bytes of weights, gradients and optimizer state, such as 2,2,12.")
    ] = None,
    host_gb_per_gpu: Annotated[
        float | None, Option(help="Host memory, which holds the snapshots.  [default: the nodes', or 256]")
    ] = None,
    top: Annotated[int, Option(help="How many layouts to list.")] = 10,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Rank layouts by speed, with memory, days and cost. It needs only config.json.

    On a run's output, it also says where more replicas stop paying.
    Exit 1 if no layout fits.
    """
    from everstep.service.planner.options import options_of_doctor, read_options
    from everstep.service.runs.planning import for_a_plan, plan_report, run_to_plan
    from everstep.service.spec.loading import document_of, load_document, parse_spec

    given: dict[str, object] = {"cluster": cluster, "tokens": tokens, "price": price}
    given["bytes_per_parameter"] = bytes_per_parameter
    given |= {"network_gbps": network_gbps, "link_gbps": link_gbps, "tflops": tflops, "top": top}
    run = run_to_plan(job)
    given |= {"host_gb_per_gpu": host_gb_per_gpu, "noise_scale": run.noise_scale if run else None}
    measured = options_of_doctor(doctor) if doctor else {}
    options = read_options({name: measured.get(name) if value is None else value for name, value in given.items()})
    document = document_of(run.spec, job, settings or ()) if run else load_document(Path(job), settings or ())
    spec = parse_spec(for_a_plan(document), Path(job).absolute().parent)
    if cluster is None:
        report = connect().plan(spec.plain(), **options.model_dump())
    else:
        report = cast("PlanReport", dataclasses.asdict(plan_report(spec, options)))
    if run and not run.noise_scale:
        report["notes"].append(_NO_NOISE_SCALE)
    print(json.dumps(report)) if as_json else _print_report(report)
    raise typer.Exit(0 if report["layouts"] else 1)


def _print_report(report: "PlanReport") -> None:
    budget = f", {report['tokens']:,} tokens at ${report['price']:g} a device-hour" if report["tokens"] else ""
    print(f"{report['parameters']:,} parameters in {report['precision']} on {report['cluster']}{budget}.\n")
    paragraphs = [report["why"], *report["notes"]]
    if report["layouts"]:
        _print_layouts(report)
        best = report["layouts"][0]
        memory = (f"{name} {size / 1e9:.3g}" for name, size in best["memory_parts"].items() if size)
        time = (f"{name} {seconds:.3g}" for name, seconds in best["step_parts"].items() if seconds)
        paragraphs += [f"Memory of the first, in GB: {', '.join(memory)}.", f"Its step, in seconds: {', '.join(time)}."]
    if report["protection"]:
        paragraphs.append(_in_words(report["protection"]))
    print_paragraphs(paragraphs)
    if report["changes"]:
        print("Everstep could run it after any one of these:", *report["changes"], sep="\n  ")


def _in_words(found: "PlannedProtection") -> str:
    memory = f"{found['host_bytes'] / 1e9:,.1f} GB of the {found['budget_bytes'] / 1e9:,.0f} GB that a node allows them"
    sentences = [f"With the first, {found['summary']}. Snapshots take {memory}."]
    if needed := found["next_level_host_bytes"]:
        sentences.append(f"With {math.ceil(needed / 1e9):,} GB of host memory on a node, {found['next_level']}.")
    if found["standby_bytes"]:
        sentences.append(f"A standby trainer takes {found['standby_bytes'] / 1e9:.2g} GB more on each device.")
    return " ".join(sentences)


def _print_layouts(report: "PlanReport") -> None:
    rows = [[*_COLUMNS, *_FIGURES, *(("days", "dollars") if report["tokens"] else ())]]
    for entry in report["layouts"]:
        sizes = entry["dp"], entry["tp"], entry["pp"], entry["cp"], entry["ep"], entry["zero"], entry["shard_size"]
        row = [*map(str, (*sizes, entry["micro_batch_size"])), entry["schedule"] if entry["pp"] > 1 else "-"]
        row += [entry["recompute"], f"{entry['memory_bytes'] / 1e9:.1f}", f"{entry['step_seconds']:.3g}"]
        row += [f"{entry['tokens_per_second']:,.0f}", f"{entry['mfu']:.1%}"]
        rows.append(row + ([f"{entry['days']:,.2f}", f"{entry['dollars']:,.0f}"] if report["tokens"] else []))
    print_columns(rows, str.rjust)
