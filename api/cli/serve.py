"""`everstep serve`: the control plane."""

import contextlib
import hashlib
import logging
import os
import time

from filelock import FileLock, Timeout

from everstep.api.cli.stop_signals import StopSignals
from everstep.api.rest.app import create_app
from everstep.api.rest.server import bind, serving
from everstep.service.access.token import ensure_token, make_home_folder
from everstep.service.cluster.connection import embedded, joined
from everstep.service.cluster.machine import divide_machine
from everstep.service.job_state import Wish
from everstep.service.jobs import Jobs, WrongStateError
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.contract.errors import EverstepError, InputError

_log = logging.getLogger("everstep")


def serve_jobs(
    host: str, port: int, db: str | None, ray_address: str | None, nodes: int | None, devices_per_node: int | None
) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    _log.setLevel(logging.INFO)
    signals, home, token = StopSignals(), make_home_folder(), ensure_token()
    local_nodes = [] if ray_address else divide_machine(nodes, devices_per_node)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        engine = open_database(db or f"sqlite:///{home / 'everstep.db'}")
        identity = os.path.realpath(str(engine.url.database)) if engine.dialect.name == "sqlite" else str(engine.url)
        own_files = home / f"service-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        try:
            stack.enter_context(FileLock(own_files.with_suffix(".lock"), timeout=2))
        except Timeout:
            raise InputError(
                f"--db {identity} is in use by another `everstep serve`. Stop it, or use another."
            ) from None
        cluster = joined(ray_address) if ray_address else embedded(local_nodes, own_files.with_suffix(".ray.json"))
        node_list = stack.enter_context(cluster)

        from everstep.service.reconciler import Reconciler  # imports Ray, which must come after `embedded`

        jobs = Jobs(Store(engine), node_list.refresh(timeout_seconds=10))
        _resume_paused(jobs)
        signals.be_patient()
        stack.callback(Reconciler(jobs, node_list, detached=True).stop)
        url = stack.enter_context(serving(create_app(jobs, token), listener))
        where = "EVERSTEP_TOKEN" if os.environ.get("EVERSTEP_TOKEN") else home / "token"
        _log.info("Everstep is serving at %s, with %d nodes. The token is in %s.", url, len(jobs.nodes), where)
        while not signals.received:
            time.sleep(0.1)
        if not ray_address:  # on a cluster that lives on, so do the jobs
            _pause_all(jobs)


def _resume_paused(jobs: Jobs) -> None:
    for job in jobs.store.paused_jobs():
        try:
            if job.status.state.is_active:
                jobs.store.update(job, wish=Wish.RUN)
            else:
                jobs.resume(job.id)
        except EverstepError as error:
            jobs.store.update(job, wish=Wish.SUSPEND)
            _log.warning("Job %s was not resumed: %s", job.id, error)


def _pause_all(jobs: Jobs) -> None:
    while active := jobs.store.active_jobs():
        for job in (job for job in active if job.wish is Wish.RUN):
            _log.info("Saving job %s. The next `everstep serve` resumes it.", job.id)
            with contextlib.suppress(WrongStateError):
                jobs.suspend(job.id, Wish.PAUSE)
        time.sleep(0.1)
