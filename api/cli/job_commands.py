"""Commands that are clients of a service (EVERSTEP_URL, EVERSTEP_TOKEN)."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from everstep.api.cli.options import (
    AsJson,
    Average,
    Dtype,
    ExportedStep,
    JobId,
    JobOrOutput,
    Settings,
    SpecFile,
    connect,
    output_named,
    parse_step,
    print_export,
    print_listing,
)

if TYPE_CHECKING:
    from everstep.workers.storage.output import Output

app = typer.Typer()


@app.command()
def submit(
    job: SpecFile,
    settings: Settings = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="A.B=X,Y", help="Submit a job for each value, or for each combination."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a job to the service, and print its id.

    Local files that the service cannot see are uploaded, each content only once.
    """
    from everstep.api.cli.display import showing_transfers

    if sweeps:
        _submit_sweep(job, sweeps, settings or (), as_json)
        return
    with showing_transfers() as show:
        submitted = connect().submit_file(job, settings or (), show)
    print(json.dumps(submitted) if as_json else submitted["id"])


def _submit_sweep(job: Path, sweeps: Sequence[str], settings: Sequence[str], as_json: bool) -> None:
    from everstep.api.cli.display import showing_transfers

    client, submitted = connect(), []
    with showing_transfers() as show:
        specs = client.sweep_specs(job, sweeps, settings, show)
    for spec in specs:
        submitted.append(client.submit(spec))
        print(submitted[-1]["id"], file=sys.stderr if as_json else sys.stdout, flush=True)  # a later one may fail
    if as_json:
        print_listing(submitted, as_json)


@app.command()
def download(
    job_id: JobId,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    step: ExportedStep = None,
    average: Average = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a job's model, by default from its newest checkpoint, as a Hugging Face folder."""
    from everstep.api.cli.display import showing_transfers
    from everstep.workers.models.adapter_notes import notes_on_adapter
    from everstep.workers.storage.paths import storage_path

    steps = () if average is None else average.split(",")
    with showing_transfers() as show:
        fetched = connect().download(job_id, destination, parse_step(step), show, dtype=dtype, average=steps)
    folder = storage_path(destination.expanduser().resolve())
    print_export(fetched, average, folder, notes_on_adapter(folder), as_json)


@app.command("list")
def list_jobs(
    owner: Annotated[str | None, typer.Option(metavar="USER", help="Only that user's.")] = None,
    active: Annotated[bool, typer.Option("--active", help="Only those that wait or train.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the service's jobs, newest first."""
    from everstep.api.cli.display import JOB_COLUMNS, job_row

    jobs = connect().jobs(("queued", "starting", "running", "recovering") if active else (), owner)
    print_listing(jobs, as_json, JOB_COLUMNS, map(job_row, jobs))


@app.command()
def status(run: JobOrOutput, as_json: AsJson = False) -> None:
    """Show where a job stands, or the run in an output."""
    from everstep.api.cli.display import print_job

    if output := output_named(run):
        from everstep.service.runs.summary import summarise

        print_job(dataclasses.asdict(summarise(output)), as_json)
    else:
        print_job(connect().job(run), as_json)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="JOB_ID|OUTPUT...", help="Jobs' ids, or outputs of runs.")],
    as_json: AsJson = False,
) -> None:
    """Set runs side by side: their losses, and the fields in which their specs differ."""
    from everstep.api.cli import comparing

    comparing.compare(runs, as_json)


@app.command()
def logs(
    run: JobOrOutput,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only what that trainer printed.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's log, or the log in an output."""
    from everstep.api.cli.display import clock

    lines = _log_in(output, follow, rank) if (output := output_named(run)) else _log_of_job(run, follow, rank)
    if as_json:
        print_listing(list(lines), as_json)
        return
    for line in lines:
        source = "" if line["rank"] is None else f"[rank {line['rank']}] "
        print(f"{clock(line['time'])}  {source}{line['text']}", flush=True)


def _log_of_job(job_id: str, follows: bool, rank: int | None) -> Iterator[Any]:
    from everstep.service.domain.job_state import JobState

    client = connect()
    client.job(job_id)  # a service that was never there is not waited for
    with client.patient():
        feed = client.feed(job_id, "logs", rank=rank)
        yield from _followed(feed.read, lambda: follows and JobState(client.job(job_id)["state"]).is_active)


def _log_in(output: "Output", follows: bool, rank: int | None) -> Iterator[Any]:
    from everstep.service.runs.summary import reading
    from everstep.workers.records.run_record import require_any_record
    from everstep.workers.storage.json_lines import LineReader
    from everstep.workers.storage.output_lock import is_in_use

    with reading(output):
        require_any_record(output)
        lines = _followed(LineReader(output.logs).read, lambda: follows and is_in_use(output))
        yield from (line for line in lines if rank in (None, line["rank"]))


def _followed(read: Callable[[], Iterable[Any]], may_grow: Callable[[], bool]) -> Iterator[Any]:
    while may_grow():
        yield from read()
        time.sleep(0.5)
    yield from read()


@app.command()
def wait(job_id: JobId, as_json: AsJson = False) -> None:
    """Wait until a job ends or is suspended. Exit 0 if it succeeded."""
    from everstep.api.cli.display import print_outcome, watch

    client = connect()
    client.job(job_id)  # a service that was never there is not waited for
    with client.patient():
        job = watch(client, job_id, to_stderr=as_json)
    print_outcome(job, as_json)
    raise typer.Exit(0 if job["state"] == "succeeded" else 1)


@app.command()
def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """End a job at once. Its checkpoints stay."""
    _act(job_id, "cancel", as_json)


@app.command()
def suspend(job_id: JobId, as_json: AsJson = False) -> None:
    """Finish a job's step, save it, and free its devices."""
    _act(job_id, "suspend", as_json)


@app.command()
def resume(job_id: JobId, as_json: AsJson = False) -> None:
    """Queue a suspended job again."""
    _act(job_id, "resume", as_json)


@app.command()
def resize(
    job_id: JobId,
    devices: Annotated[str, typer.Argument(help="A number, a range such as 2-8, or auto.")],
    as_json: AsJson = False,
) -> None:
    """Change a job's devices. No step is lost."""
    fewest, dash, most = devices.partition("-")
    _act(job_id, "resize", as_json, {"devices": {"min": fewest, "max": most or None} if dash else devices})


@app.command()
def drill(
    job_id: JobId,
    kind: Annotated[str, typer.Argument(help="kill, freeze, hang, slow, bit-flip, nan or node-loss.")],
    rank: Annotated[int | None, typer.Option(min=0, help="The victim.  [default: a random one]")] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the recovery.")] = 900,
    as_json: AsJson = False,
) -> None:
    """Cause a real fault in a running job, and show what was found and what it cost.

    Exit 0 if the cause and the culprit were named, and the job trains on.
    """
    from everstep.api.cli.drill import run_drill

    raise typer.Exit(run_drill(connect(), job_id, kind, rank, timeout, as_json))


def _act(job_id: str, action: str, as_json: bool, body: dict[str, Any] | None = None) -> None:
    job = connect().act(job_id, action, body)
    print(json.dumps(job) if as_json else f"Job {job['id']} was asked to {action}. It is now {job['state']}.")
