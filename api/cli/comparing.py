"""`everstep compare`: sets jobs and output folders side by side."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from everstep.api.cli.display import print_table, shown_loss
from everstep.api.cli.options import connect, output_named
from everstep.service.runs.summary import summarise
from everstep.service.spec.fields import shown
from everstep.service.spec.schema import JobSpec
from everstep.workers.records.run_record import require_any_record

_FIGURES = (
    "name",
    "state",
    "step",
    "total_steps",
    "loss",
    "eval_loss",
    "best_step",
    "best_eval_loss",
    "tokens_per_second",
)
_ALWAYS_DIFFER = "name", "output"
# An output has these resolved, and a job's spec may not.
_UNRESOLVED = {"train.precision": "auto", "train.objective": "auto", "model.revision": "main"}


def compare(runs: Sequence[str], as_json: bool) -> None:
    client, items, specs = functools.cache(connect), list[dict[str, Any]](), []
    for run in runs:
        standing: Mapping[str, Any]
        if output := output_named(run):
            standing, spec = (
                dataclasses.asdict(summarise(output)),
                JobSpec.model_validate(require_any_record(output).spec).plain(),
            )
        else:
            standing, spec = client().job(run), client().spec(run)
        items.append({"run": run} | {name: standing.get(name) for name in _FIGURES})
        specs.append(dict(_by_field({key: value for key, value in spec.items() if key not in _ALWAYS_DIFFER})))
    is_mixed = len({output_named(run) is None for run in runs}) > 1
    fields = dict.fromkeys(field for spec in specs for field in spec)
    differences = {field: [spec.get(field) for spec in specs] for field in fields}
    differences = {field: values for field, values in differences.items() if _differ(field, values, is_mixed)}
    if as_json:
        print(json.dumps({"items": items, "differences": differences}))
        return
    figures = {
        "run": runs,
        "name": [item["name"] for item in items],
        "state": [item["state"] for item in items],
        "step": [f"{item['step']}/{item['total_steps'] or '?'}" for item in items],
        "loss": [shown_loss(item["loss"]) for item in items],
        "eval loss": [shown_loss(item["eval_loss"]) for item in items],
        "best eval loss": [shown_loss(item["best_eval_loss"]) for item in items],
        "best step": [item["best_step"] for item in items],
        "tokens/s": [item["tokens_per_second"] and f"{item['tokens_per_second']:,.0f}" for item in items],
    }
    rows = [(title, *cells) for title, cells in figures.items() if any(cells)]
    print_table((), [*rows, *((field, *map(shown, values)) for field, values in differences.items())])


def _differ(field: str, values: Sequence[object], is_mixed: bool) -> bool:
    known = [value for value in values if not (is_mixed and (field, value) in _UNRESOLVED.items())]
    return any(value != known[0] for value in known)


def _by_field(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _by_field(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
