"""Where a run stands, from its output alone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from everstep.service.domain.events import ROLLED_BACK, STARTS
from everstep.service.domain.job_state import JobState
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import RunRecord, require_any_record
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.json_lines import read_last_line, read_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import is_in_use

_ENDS = (JobState.SUSPENDED, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
_UNENDED = "No job is at work in it, and the last left no word of its end. Run its spec to resume it."


@dataclass(frozen=True)
class RunSummary:
    """Its fields mean what those of a job do."""

    name: str
    output: str
    run_id: str
    state: str  # running, one of the ends, or stopped
    reason: str | None
    step: int
    total_steps: int | None
    generation: int
    layout: dict[str, Any] | None
    loss: float | None
    eval_loss: float | None
    best_step: int | None
    best_eval_loss: float | None
    tokens_per_second: float | None


def summarise(output: Output) -> RunSummary:
    with reading(output):
        record, is_running, step = require_any_record(output), is_in_use(output), steps_made(output)
        last = read_last_line(output.steps) or {}
        figures = last if last.get("step") == step else {}
        start, end, evaluations = _from_events(output)
    evaluation = evaluations[max(evaluations)] if evaluations else {}
    state, reason = (end["kind"], end["message"]) if end else ("stopped", _UNENDED)
    return RunSummary(
        name=record.spec["name"],
        output=str(output.root),
        run_id=record.config.run_id,
        state=JobState.RUNNING if is_running else state,
        reason=None if is_running else reason,
        step=step,
        total_steps=record.config.train.steps if isinstance(record, RunRecord) else None,
        generation=start.get("generation", 0),
        layout=start.get("layout"),
        loss=figures.get("loss"),
        eval_loss=evaluation.get("loss"),
        best_step=evaluation.get("best_step"),
        best_eval_loss=evaluation.get("best_eval_loss"),
        tokens_per_second=figures["tokens"] / figures["seconds"] or None if figures.get("seconds") else None,
    )


def evaluations_of(output: Output) -> dict[int, dict[str, Any]]:
    """The event of each evaluation that no rollback has abandoned, by its step."""
    with reading(output):
        return _from_events(output)[2]


@contextlib.contextmanager
def reading(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{output.root} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{output.root} holds a log with a line that is not Everstep's ({error!r}).") from None


def _from_events(output: Output) -> tuple[dict[str, Any], dict[str, Any], dict[int, dict[str, Any]]]:
    """The last start, any end after it, and the evaluations."""
    start, end, evaluations = dict[str, Any](), dict[str, Any](), dict[int, dict[str, Any]]()
    for event in read_lines(output.events):
        if (kind := event["kind"]) in STARTS:
            start, end = event, {}
        elif kind in _ENDS:
            end = event
        elif kind == "evaluation":
            evaluations[event["step"]] = event
        elif kind == ROLLED_BACK:
            evaluations = {step: one for step, one in evaluations.items() if step <= event["step"]}
            end = end if end.get("kind") == JobState.SUSPENDED else {}
    return start, end, evaluations
