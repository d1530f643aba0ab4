"""Commands that show what fills the service's storage, and free it."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated, cast

import typer

from everstep.api.cli.options import AsJson, JobId, checked_days, connect, print_listing
from everstep.workers.contract.errors import InputError

if TYPE_CHECKING:
    from everstep.api.answers import Cleaning, JobUsage

app = typer.Typer()

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")]
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@app.command()
def disk(as_json: AsJson = False) -> None:
    """Show free space, and the size of uploads, caches and each job's output, largest first."""
    client = connect()
    found, jobs = client.disk(), sorted(client.jobs_on_disk(), key=lambda job: -sum(_sizes(job)))
    if as_json:
        print(json.dumps({**found, "jobs": jobs}))
        return
    for volume in found["volumes"]:
        print(f"{volume['location']} has {_shown(volume['free_bytes'])} free of {_shown(volume['total_bytes'])}.")
    rows = [(f"uploads of {one['user']}", one["size_bytes"], one["quota_bytes"]) for one in found["uploads"]]
    rows += [(f"cache of {part}", size_bytes, None) for part, size_bytes in found["caches"].items()]
    rows += [("database", found["database_bytes"], None)] if found["database_bytes"] else []
    rows.append(("jobs", sum(sum(_sizes(job)) for job in jobs), None))
    print_listing((), False, ("what", "size", "quota"), ((what, *map(_shown, sizes)) for what, *sizes in rows))
    print()
    headers = ("job", "name", "owner", "state", "checkpoints", "abandoned", "export", "logs", "other", "output")
    print_listing((), False, headers, map(_job_row, jobs))
    for job in (job for job in jobs if job["problem"]):
        print(f"The output of job {job['job']} was not measured: {job['problem']}", file=sys.stderr)


@app.command()
def clean(
    dry_run: DryRun = False,
    log_days: Annotated[
        float | None, typer.Option(metavar="N", help="Also remove the logs of jobs that ended over N days ago.")
    ] = None,
    export_days: Annotated[
        float | None, typer.Option(metavar="N", help="Also remove such jobs' model/, if a checkpoint can replace it.")
    ] = None,
    cache_days: Annotated[
        float | None, typer.Option(metavar="N", help="Also remove cache entries that were not used for N days.")
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Clean only this machine's cache, with no service. Needs --cache-days.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove abandoned checkpoints, unfinished saves, and uploads that no run needs.

    A user who is no admin removes only their own uploads. Exits 1 if a place could not be cleaned.
    """
    for option, days in {"--log-days": log_days, "--export-days": export_days, "--cache-days": cache_days}.items():
        checked_days(option, days)
    if not local:
        cleaning = connect().clean(dry_run=dry_run, log_days=log_days, export_days=export_days, cache_days=cache_days)
    elif cache_days is None or (log_days, export_days) != (None, None):
        raise InputError("--local cleans only this machine's cache. Give it --cache-days, and no other number of days.")
    else:
        cleaning = _clean_here(cache_days, dry_run)
    _print_cleaning(cleaning, as_json)
    raise typer.Exit(bool(cleaning["problems"]))


@app.command()
def delete(
    job_id: JobId,
    with_output: Annotated[
        bool, typer.Option("--with-output", help="Also remove its run: checkpoints, model and logs.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove a job that has ended from the service, with its curves, events and log."""
    _print_cleaning(connect().delete(job_id, with_output=with_output, dry_run=dry_run), as_json)
    if not as_json:
        print(f"Job {job_id} {'would be' if dry_run else 'is'} deleted." + " Its output stays." * (not with_output))


def _clean_here(cache_days: float, dry_run: bool) -> "Cleaning":
    from everstep.service.disk import caches, removals

    caches.remove_unused(removals.days_ago(cache_days), (), cleaning := removals.Cleaning(dry_run))
    return cast("Cleaning", dataclasses.asdict(cleaning))


def _print_cleaning(cleaning: "Cleaning", as_json: bool) -> None:
    for problem in cleaning["problems"]:
        print(problem, file=sys.stderr)
    if as_json:
        print(json.dumps(cleaning))
        return
    if removed := cleaning["removed"]:
        rows = ((one["kind"], _shown(one["size_bytes"]), one["job"], one["location"]) for one in removed)
        print_listing((), False, ("kind", "size", "job", "location"), rows)
    print(f"{_shown(sum(one['size_bytes'] for one in removed))} {'would be' if cleaning['dry_run'] else 'was'} freed.")


def _sizes(job: "JobUsage") -> tuple[int, ...]:
    return job["checkpoint_bytes"], job["abandoned_bytes"], job["export_bytes"], job["log_bytes"], job["other_bytes"]


def _job_row(job: "JobUsage") -> tuple[str, ...]:
    return job["job"], job["name"], job["owner"], job["state"], *map(_shown, _sizes(job)), job["output"]


def _shown(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    power = min(len(_UNITS) - 1, max(0, size_bytes.bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.{1 if power else 0}f} {_UNITS[power]}"
