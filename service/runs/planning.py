"""From a spec to a plan's report. Of all that the spec names, only the model's config.json is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everstep.service.planner.hardware import Node, matching, why_none_match
from everstep.service.planner.options import PlanOptions, live_cluster, named_cluster
from everstep.service.planner.pins import check_pins
from everstep.service.planner.report import Report, report_on
from everstep.service.runs.course import expected_steps, outline_of
from everstep.service.runs.demand import code_demand, demand_of
from everstep.service.runs.model_inputs import shape_of
from everstep.service.runs.teachers import teacher_shape
from everstep.service.spec.changes import without_mixtures
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.data.row_tokens import row_tokens_until
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.json_lines import read_last_line
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import absolute_location

_UNREAD_DATA = {"train": "sample:python-stdlib", "eval": None, "chat_template": None}


@dataclass(frozen=True)
class RunToPlan:
    spec: bytes
    noise_scale: float | None


def run_to_plan(location: str) -> RunToPlan | None:
    """None unless the location is a folder or a URL, which must then be a run's output."""
    if not (is_url(location) or Path(location).is_dir()):
        return None
    output = Output(absolute_location("the output", location, Path.cwd()))
    require_record(output)
    return RunToPlan(output.spec.read_bytes(), (read_last_line(output.steps) or {}).get("noise_scale"))


def for_a_plan(document: Any) -> Any:
    """The spec without the places that a plan never looks at, so that they need not exist or be permitted."""
    if not isinstance(document, dict):
        return document
    if not document.get("model"):
        raise InputError("model is missing. A plan needs one: a hub id, or a folder with config.json.")
    model, data = document["model"], document.get("data")
    return (
        {"name": "plan"}
        | document
        | {
            "output": None,
            "changes": without_mixtures(document.get("changes") or [], _UNREAD_DATA["train"]),
            "fork_from": None,
            "wait_for": [],
            "milestone_job": None,
            "model": (model if isinstance(model, dict) else {"from": model}) | {"init": "random", "tokenizer": "bytes"},
            "data": (data if isinstance(data, dict) else {}) | _UNREAD_DATA,
        }
    )


def plan_report(spec: JobSpec, options: PlanOptions, nodes: Sequence[Node] = ()) -> Report:
    """`nodes` are the live cluster, which counts if `options` name no other."""
    if options.cluster is not None:
        cluster = named_cluster(options)
    elif allowed := matching(code_demand(spec), nodes):
        cluster = live_cluster(options, allowed)
    else:
        problem = why_none_match(code_demand(spec), nodes) if nodes else "the cluster has no nodes."
        raise InputError(f"{problem}\nName a cluster to plan for, such as 16x8:h100-80gb.")
    auto = Precision.BF16 if cluster.has_bf16 else Precision.FP32
    precision = auto if spec.train.precision == "auto" else Precision(spec.train.precision)
    demand = demand_of(spec, shape_of(spec), precision, teacher_shape(spec))
    check_pins(demand, Path(spec.model.source).name, None)
    return report_on(demand, cluster, options, options.tokens or _own_tokens(spec), spec.health.verify_every_steps != 0)


def _own_tokens(spec: JobSpec) -> int | None:
    """None for a length in epochs, which only the data can tell."""
    steps = expected_steps(spec, None)
    return row_tokens_until(outline_of(spec), None, steps) if steps else None
