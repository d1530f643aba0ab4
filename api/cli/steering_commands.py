"""Commands that steer a job's run."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from everstep.api.cli.file_commands import checkpoint
from everstep.api.cli.options import AsJson, CheckpointStep, JobId, connect
from everstep.workers.contract.errors import EverstepError, InputError

if TYPE_CHECKING:
    from everstep.api.answers import Event, Job
    from everstep.api.client import Client

app = typer.Typer()
Unskipped = Annotated[list[str] | None, typer.Option(metavar="A-B", help="Skipped batches to train after all.")]
Resumes = Annotated[bool, typer.Option("--resume", help="Have a job that was cancelled train again.")]


@app.command()
def update(
    job_id: JobId,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Such as train.lr=1e-4.")
    ] = None,
    at_step: Annotated[
        int | None, typer.Option(min=1, help="By default the first that the trainers can take it at.")
    ] = None,
    unskip: Unskipped = None,
    resume: Resumes = False,
    as_json: AsJson = False,
) -> None:
    """Change a job from some step on: its rate, length, data, priority, or any field that a resume may change."""
    from everstep.api.cli.display import showing_transfers
    from everstep.service.spec.documents import parse_value

    if not (settings := settings or []) and not unskip:
        raise InputError("there is nothing to change. Give --set FIELD=VALUE, or --unskip A-B.")
    if strange := next((setting for setting in settings if "=" not in setting[1:]), None):
        raise InputError(f"--set {strange} has no field and value. Write it as --set train.lr=3e-4.")
    values = {field: parse_value(field, text) for field, _, text in (setting.partition("=") for setting in settings)}
    client = connect()
    if any(field.startswith("data") for field in values):
        with showing_transfers() as show:
            values = client.upload_settings(job_id, values, show)
    _print(_outcome(client, client.update(job_id, values, at_step, _spans("--unskip", unskip), resume)), as_json)


@app.command()
def rollback(
    job_id: JobId,
    to_step: Annotated[int, typer.Option(min=0, help="That of a checkpoint, or 0.")],
    skip: Annotated[list[str] | None, typer.Option(metavar="A-B", help="Batches to leave out.")] = None,
    unskip: Unskipped = None,
    resume: Resumes = False,
    as_json: AsJson = False,
) -> None:
    """Go back to a checkpoint, and set all later steps aside."""
    spans, client = (_spans("--skip", skip), _spans("--unskip", unskip)), connect()
    _print(_outcome(client, client.rollback(job_id, to_step, *spans, resume)), as_json)


@app.command()
def profile(
    job_id: JobId,
    steps: Annotated[int, typer.Option(min=1, max=20, help="How many to record.")] = 2,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default JOB_ID.trace.json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Record a few steps of a running job, as a trace for ui.perfetto.dev."""
    client, path = connect(), (output or Path(f"{job_id}.trace.json")).absolute()
    client.download_profile(job_id, _outcome(client, client.profile(job_id, steps))["act"], path)
    print(json.dumps({"path": str(path)}) if as_json else f"The trace is in {path}.")


@checkpoint.command()
def save(job_id: JobId, as_json: AsJson = False) -> None:
    """Have a running job save the step that it is making."""
    client = connect()
    _print(_outcome(client, client.save_checkpoint(job_id)), as_json)


@checkpoint.command()
def pin(job_id: JobId, step: CheckpointStep = None, as_json: AsJson = False) -> None:
    """Keep a job's checkpoint, by default the newest, from being pruned."""
    _set_pin(job_id, step, True, as_json)


@checkpoint.command()
def unpin(job_id: JobId, step: CheckpointStep = None, as_json: AsJson = False) -> None:
    """Let a checkpoint, by default the newest that is pinned, be pruned again."""
    _set_pin(job_id, step, False, as_json)


def _set_pin(job_id: str, step: int | None, is_pinned: bool, as_json: bool) -> None:
    client = connect()
    step = step or max(
        (
            found["step"]
            for found in client.checkpoints(job_id)
            if (not found["abandoned"] if is_pinned else found["pinned"])
        ),
        default=0,
    )
    if not step:
        raise InputError(f"job {job_id} has no {'' if is_pinned else 'pinned '}checkpoint.")
    found = client.pin(job_id, step, is_pinned)
    print(json.dumps(found) if as_json else f"Step {step} is {'' if is_pinned else 'no longer '}pinned.")


def _spans(option: str, given: list[str] | None) -> list[tuple[int, int]]:
    return [_span(option, text) for texts in given or () for text in texts.split(",")]


def _span(option: str, text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)):
        raise InputError(f"{option} is {text}. Give the first and the last batch, such as 120-135.")
    return int(found[1]), int(found[2] or found[1])


def _outcome(client: "Client", job: "Job") -> "Event":
    print("Asked. It is done even if this command is interrupted.", file=sys.stderr)
    event = client.outcome(job)
    if event["kind"] == "refused":
        raise EverstepError(event["message"])
    return event


def _print(event: "Event", as_json: bool) -> None:
    print(json.dumps(event) if as_json else event["message"])
