"""Commands that are clients of a service (EVERSTEP_URL, EVERSTEP_TOKEN)."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from everstep.api.cli.options import (
    AsJson,
    Average,
    CheckpointStep,
    Dtype,
    JobId,
    Settings,
    SpecFile,
    connect,
    print_export,
    print_listing,
)

app = typer.Typer()


@app.command()
def submit(job: SpecFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """Give a job to the service, and print its id.

    Local files that the service cannot see are uploaded, each content only once.
    """
    from everstep.api.cli.display import showing_transfers

    with showing_transfers() as show:
        submitted = connect().submit_file(job, settings or (), show)
    print(json.dumps(submitted) if as_json else submitted["id"])


@app.command()
def download(
    job_id: JobId,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    step: CheckpointStep = None,
    average: Average = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a job's model, by default from its newest checkpoint, as a Hugging Face folder."""
    from everstep.api.cli.display import showing_transfers

    steps = () if average is None else average.split(",")
    with showing_transfers() as show:
        step = connect().download(job_id, destination, step, show, dtype=dtype, average=steps)
    print_export(step, average, destination.expanduser().resolve(), as_json)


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
def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show where a job stands."""
    from everstep.api.cli.display import print_job

    print_job(connect().job(job_id), as_json)


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only what that trainer printed.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's log."""
    from everstep.api.cli.display import clock
    from everstep.service.domain.job_state import JobState

    client, lines = connect(), []
    feed, is_last = client.feed(job_id, "logs", rank=rank), False
    client.job(job_id)  # a service that was never there is not waited for
    with client.patient():
        while not is_last:
            is_last = not (follow and JobState(client.job(job_id)["state"]).is_active)
            for line in feed.read():
                if as_json:
                    lines.append(line)
                else:
                    source = "" if line["rank"] is None else f"[rank {line['rank']}] "
                    print(f"{clock(line['time'])}  {source}{line['text']}", flush=True)
            if not is_last:
                time.sleep(0.5)
    if as_json:
        print_listing(lines, as_json)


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
