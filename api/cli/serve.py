"""`everstep serve`: the control plane."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import time
from collections.abc import Sequence

from everstep.api.rest.server import Tls, bind, serving
from everstep.service.cluster.machine import divide_machine
from everstep.service.cluster.own_node import split_address
from everstep.service.domain.home import ensure_secret_key, ensure_token, make_home_folder, where_token_is
from everstep.service.domain.settings import Settings, default_roots, parse_groups
from everstep.service.leader.process import LOG_FORMAT, LeaderProcess, LeaderSetup
from everstep.service.reporting.webhooks import check_address
from everstep.service.store.database import connect_to_database, open_database
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.stop_signals import StopSignals
from everstep.workers.storage.paths import lasting_location

_log = logging.getLogger("everstep")


def read_settings(
    users_folder: str | None,
    roots: Sequence[str],
    read_roots: Sequence[str],
    webhooks: Sequence[str],
    max_upload_bytes: int,
    gpus_only: bool,
    worker_groups: str,
    announces_checkpoints: bool = False,
) -> Settings:
    for address in webhooks:
        check_address(address)
    if announces_checkpoints and not webhooks:
        raise InputError("--webhook-checkpoints is given, but there is no address to tell. Add --webhook URL.")
    usual = default_roots()
    allowed = dataclasses.replace(
        usual,
        users_folder=lasting_location("--users-folder", users_folder or usual.users_folder),
        writable=tuple(lasting_location("--root", root) for root in roots),
        readable=tuple(lasting_location("--read-root", root) for root in read_roots),
    )
    return Settings(
        roots=allowed,
        secret_key=ensure_secret_key(),
        webhooks=tuple(dict.fromkeys(webhooks)),
        webhook_secret=os.environ.get("EVERSTEP_WEBHOOK_SECRET") or None,
        announces_checkpoints=announces_checkpoints,
        gpus_only=gpus_only,
        worker_groups=parse_groups(worker_groups),
        max_upload_bytes=max_upload_bytes,
    )


def database_url(db: str | None) -> str:
    return db or f"sqlite:///{make_home_folder() / 'everstep.db'}"


def serve_jobs(
    host: str,
    port: int,
    db: str | None,
    ray_address: str | None,
    nodes: int | None,
    devices_per_node: int | None,
    settings: Settings | None = None,
    tls: Tls | None = None,
    joins_as_node: bool = False,
) -> None:
    logging.basicConfig(format=LOG_FORMAT)
    _log.setLevel(logging.INFO)
    signals, home, token = StopSignals(), make_home_folder(), ensure_token()
    settings = settings or Settings(secret_key=ensure_secret_key())
    local_nodes = [] if ray_address else divide_machine(nodes, devices_per_node)
    url = database_url(db)
    if joins_as_node:
        split_address(ray_address)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        identity, own_files = _identify(url)
        settings = _closing_to_users(settings, [*own_files, *([tls.key] if tls else [])])
        engine = open_database(url)
        ray_record = home / f"service-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.ray.json"
        leader = LeaderProcess(LeaderSetup(url, settings, ray_address, tuple(local_nodes), ray_record, joins_as_node))
        try:
            # Slow to import, so while Ray starts.
            from everstep.api.rest.app import create_app
            from everstep.service.operations.jobs import Jobs
            from everstep.service.store.store import Store

            jobs = Jobs(Store(engine, settings.webhooks), settings=settings)
            app, standing = create_app(jobs, token), leader.wait_until_ready()
            leader.pass_on(jobs.changed)
            signals.be_patient()
            address = stack.enter_context(serving(app, listener, tls))
            _log.info("Everstep is serving at %s, %s. The admin's token is in %s.", address, standing, where_token_is())
            while not signals.received:
                leader.tend()
                time.sleep(0.2)
        finally:
            leader.stop()


def _identify(url: str) -> tuple[str, list[str]]:
    """A name for the database that holds no password, and its files."""
    address = connect_to_database(url).url
    if address.get_backend_name() != "sqlite":
        return f"{address.host or address.query.get('host')}:{address.port}/{address.database}", []
    path = os.path.realpath(str(address.database))
    return path, [path, f"{path}-wal", f"{path}-shm"]


def _closing_to_users(settings: Settings, files: Sequence[str]) -> Settings:
    roots = dataclasses.replace(settings.roots, private=(*settings.roots.private, *files))
    return dataclasses.replace(settings, roots=roots)
