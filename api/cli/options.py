"""The arguments and the plain output that several commands share. Slow imports wait until a command runs."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from everstep.workers.contract.errors import InputError

SpecFile = Annotated[Path, Argument(metavar="JOB", help="The job spec: YAML or JSON.", readable=False)]
Settings = Annotated[list[str] | None, Option("--set", metavar="A.B=VALUE", help="Override a field of the spec.")]
JobId = Annotated[str, Argument(metavar="JOB_ID")]
JobOrOutput = Annotated[str, Argument(metavar="JOB_ID|OUTPUT", help="A job's id, or the output of a run.")]
NodeId = Annotated[str, Argument(metavar="NODE_ID", help="The start of the id is enough.")]
OutputFolder = Annotated[str, Argument(metavar="OUTPUT", help="The output of a job: a folder or a URL.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else, on standard output.")]
Nodes = Annotated[int | None, Option(min=1, help="Ray nodes to start on this machine.  [default: 1]")]
DevicesPerNode = Annotated[
    int | None, Option(min=1, help="Devices of each such node.  [default: an equal share of the GPUs, or of the cores]")
]
RayAddress = Annotated[str | None, Option(help="Use this Ray cluster, and start none.")]
CheckpointStep = Annotated[int | None, Option("--step", help="The checkpoint's step.")]
ExportedStep = Annotated[
    str | None, Option("--step", metavar="N|best", help="The checkpoint's step. best has the lowest eval loss.")
]
Dtype = Annotated[str | None, Option(metavar="fp32|bf16|fp16", help="The weights' type.  [default: the training's]")]
Average = Annotated[str | None, Option(metavar="STEPS", help="Take the mean of these checkpoints, such as 10,20,30.")]


if TYPE_CHECKING:
    from everstep.api.client import Client
    from everstep.workers.storage.output import Output


def connect() -> "Client":
    from everstep.api.client import Client

    return Client()


def output_named(typed: str) -> "Output | None":
    """None for what can only be a job's id."""
    if not ("/" in typed or os.path.isfile(f"{typed}/run.json")):  # a download may be named after its job
        return None
    from everstep.workers.storage.output import Output
    from everstep.workers.storage.paths import absolute_location

    return Output(absolute_location("OUTPUT", typed))


def parse_step(typed: str | None) -> int | Literal["best"] | None:
    if typed is None or typed == "best":
        return None if typed is None else "best"
    if not re.fullmatch(r" *[0-9]{1,16} *", typed):
        raise InputError(f"--step is {typed!r}. Give the number of a step, or best.")
    return int(typed)


def checked_days(option: str, days: float | None) -> float | None:
    from everstep.service.domain.settings import MOST_DAYS

    if days is not None and not 0 <= days <= MOST_DAYS:
        raise InputError(f"{option} is {days:g}. Give a number of days from 0 to {MOST_DAYS:,}.")
    return days


def print_export(step: int, average: str | None, path: object, notes: Iterable[str], as_json: bool) -> None:
    what = f"The mean of steps {average}" if average else f"Step {step}"
    print(json.dumps({"step": step, "path": str(path)}) if as_json else f"{what} is in {path}.")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def print_listing(
    items: Sequence[object], as_json: bool, headers: Sequence[str] = (), rows: Iterable[Sequence[object]] = ()
) -> None:
    from everstep.api.cli.display import print_table

    print(json.dumps({"items": items, "next": None})) if as_json else print_table(headers, rows)


_PARAGRAPH_WIDTH = 120


def print_columns(rows: Sequence[Sequence[str]], align: Callable[[str, int], str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("  ".join(map(align, row, widths)).rstrip() for row in rows), "", sep="\n")


def print_paragraphs(paragraphs: Iterable[str]) -> None:
    print(*(textwrap.fill(paragraph, _PARAGRAPH_WIDTH) for paragraph in paragraphs), sep="\n")
