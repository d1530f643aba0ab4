"""Commands that start or join a cluster."""

import dataclasses
from typing import Annotated

import typer

from everstep.api.cli.options import AsJson, DevicesPerNode, Nodes, RayAddress, Settings, SpecFile, checked_days
from everstep.workers.contract.errors import InputError

app = typer.Typer()

Database = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="EVERSTEP_DB", help="SQLite or PostgreSQL.  [default: SQLite in EVERSTEP_HOME]"),
]
JoinAsNode = Annotated[
    bool,
    typer.Option("--join-as-node", help="This machine is no node of --ray-address: start one with no devices."),
]


@app.command()
def run(
    job: SpecFile,
    nodes: Nodes = None,
    devices_per_node: DevicesPerNode = None,
    ray_address: RayAddress = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port of the REST API.  [default: any]", show_default=False)
    ] = 0,
    time_limit: Annotated[
        str | None, typer.Option(metavar="T", help="Save and exit 75 within this time: 3600, 90m, 2h or 1-12:00:00.")
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start over. The run that the output holds moves to OUTPUT.1.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Train one job, with nothing else running.

    Ctrl-C or SIGTERM saves the step and stops. Run again with the same output, the job resumes, on any layout.
    """
    from everstep.api.cli.run import run_job
    from everstep.api.cli.time_limit import TimeLimit
    from everstep.service.spec.loading import load_spec

    _check_one_cluster(nodes, devices_per_node, ray_address)
    limit = None if time_limit is None else TimeLimit.from_now(time_limit)
    spec = load_spec(job, settings or ())
    raise typer.Exit(run_job(spec, nodes, devices_per_node, ray_address, port, as_json, limit, restart))


@app.command()
def serve(
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8470,
    db: Database = None,
    ray_address: RayAddress = None,
    nodes: Nodes = None,
    devices_per_node: DevicesPerNode = None,
    root: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FOLDER", envvar="EVERSTEP_ROOTS", help="Jobs may read and write here. It may hold {user}."
        ),
    ] = None,
    read_root: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER", envvar="EVERSTEP_READ_ROOTS", help="Jobs may read here.")
    ] = None,
    users_folder: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            envvar="EVERSTEP_USERS_FOLDER",
            help="Holds each user's uploads and runs, and all nodes must reach it.  [default: in EVERSTEP_HOME]",
        ),
    ] = None,
    max_upload_gb: Annotated[
        float, typer.Option(min=0, max=1e6, help="The largest file that a user may upload.")
    ] = 100,
    keep_logs_days: Annotated[
        float | None,
        typer.Option(metavar="N", envvar="EVERSTEP_KEEP_LOGS_DAYS", help="Remove a job's log N days after it ends."),
    ] = None,
    keep_caches_days: Annotated[
        float | None,
        typer.Option(metavar="N", envvar="EVERSTEP_KEEP_CACHES_DAYS", help="Remove cache entries unused for N days."),
    ] = None,
    webhook: Annotated[
        list[str] | None, typer.Option(metavar="URL", envvar="EVERSTEP_WEBHOOKS", help="Is told of faults and ends.")
    ] = None,
    webhook_checkpoints: Annotated[
        bool,
        typer.Option(
            "--webhook-checkpoints",
            envvar="EVERSTEP_WEBHOOK_CHECKPOINTS",
            help="Tell the webhooks of each checkpoint, and of its scores.",
        ),
    ] = False,
    join_as_node: JoinAsNode = False,
    gpus_only: Annotated[
        bool, typer.Option("--gpus-only", help="Wait for GPUs, and ask for them, while the cluster has none.")
    ] = False,
    worker_groups: Annotated[
        str,
        typer.Option(
            metavar="JSON", envvar="EVERSTEP_WORKER_GROUPS", help="The nodes that Ray's autoscaler can start."
        ),
    ] = "[]",
    tls_cert: Annotated[str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="Its key, unless that file has it.")] = None,
) -> None:
    """Run the control plane: the REST API, the dashboard and the scheduler.

    A folder may be the URL of a store. --root, --read-root and --webhook may be given more than once.
    """
    from everstep.api.cli.serve import read_settings, serve_jobs
    from everstep.api.rest.server import read_tls
    from everstep.service.domain.settings import DiskRetention

    _check_one_cluster(nodes, devices_per_node, ray_address)
    places, upload_bytes = (users_folder, root or (), read_root or ()), int(max_upload_gb * 1e9)
    settings = read_settings(*places, webhook or (), upload_bytes, gpus_only, worker_groups, webhook_checkpoints)
    log_days = checked_days("--keep-logs-days", keep_logs_days)
    retention = DiskRetention(log_days, cache_days=checked_days("--keep-caches-days", keep_caches_days))
    settings = dataclasses.replace(settings, retention=retention)
    tls = read_tls(tls_cert, tls_key)
    serve_jobs(host, port, db, ray_address, nodes, devices_per_node, settings, tls, join_as_node)


@app.command()
def migrate(db: Database = None) -> None:
    """Bring the database to this version, as `serve` does when it starts."""
    from everstep.api.cli.serve import database_url
    from everstep.service.store.database import open_database

    open_database(database_url(db)).dispose()
    print("The database is up to date.")


@app.command()
def leave(
    ray_address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The head of this machine's Ray node.")],
    timeout: Annotated[float, typer.Option(min=0, help="Seconds until the machine is gone.")] = 600,
) -> None:
    """Give notice for this machine, and wait until its jobs have left. No step is lost.

    Run it on the machine, before it is shut down or its pod is evicted. Exits 1 if a job is still there at the end.
    """
    from everstep.service.cluster.leaving import leave_cluster

    leave_cluster(ray_address, timeout)
    print("No job is left on this machine.")


@app.command()
def doctor(
    nodes: Nodes = None,
    devices_per_node: DevicesPerNode = None,
    ray_address: RayAddress = None,
    output: Annotated[str, typer.Option(metavar="FOLDER", help="Where the outputs of jobs will go.")] = ".",
    train: Annotated[
        bool, typer.Option("--train", help="Also train a small model through a kill, a lost node and a resize.")
    ] = False,
    join_as_node: JoinAsNode = False,
    as_json: AsJson = False,
) -> None:
    """Check a cluster's devices, network and shared storage.

    Devices that jobs hold are skipped. Exits 1 if a check failed.
    """
    from everstep.api.cli.doctor import check_cluster
    from everstep.service.cluster.own_node import split_address

    _check_one_cluster(nodes, devices_per_node, ray_address)
    if join_as_node:
        split_address(ray_address)
    raise typer.Exit(not check_cluster(nodes, devices_per_node, ray_address, output, as_json, train, join_as_node))


def _check_one_cluster(nodes: int | None, devices_per_node: int | None, ray_address: str | None) -> None:
    if ray_address and (nodes or devices_per_node):
        raise InputError("--nodes and --devices-per-node start a cluster, and --ray-address names one. Give only one.")
