"""The leader process: it stands for election, then serves one term until it is stopped or deposed.

Usage: python -m everstep.service.leader DESCRIPTOR
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

import sqlalchemy as sa

from everstep.service.cluster.connection import embedded, joined
from everstep.service.cluster.own_node import own_node
from everstep.service.disk.cleaning import applying_retention
from everstep.service.domain.job_state import DesiredState, WrongStateError
from everstep.service.leader.election import Election
from everstep.service.leader.process import LOG_FORMAT, LeaderSetup
from everstep.service.operations.jobs import Jobs
from everstep.service.reporting.webhooks import sending_webhooks
from everstep.service.store.database import OUTAGES, connect_to_database
from everstep.service.store.store import Store
from everstep.service.store.transactions import DeposedError
from everstep.workers.contract.errors import EverstepError
from everstep.workers.processes import linux
from everstep.workers.processes.stop_signals import StopSignals
from everstep.workers.processes.terminal import escape_standard_streams

if TYPE_CHECKING:
    from everstep.service.cluster.nodes import NodeList

_log = logging.getLogger("everstep.service.leader")
_ELECTION_SECONDS = 0.5
_BEAT_SECONDS = 1
_STUCK_SECONDS = 120


class Term:
    def __init__(self, setup: LeaderSetup, engine: sa.Engine, number: int, changed: threading.Event) -> None:
        self._setup = setup
        self._store = Store(engine, setup.settings.webhooks, number, setup.settings.announces_checkpoints)
        self._lead = Store(engine).lead
        self._jobs = Jobs(self._store, settings=setup.settings)
        self._jobs.changed = changed
        self._over = threading.Event()

    def serve(self, node_list: "NodeList | None", signals: StopSignals, on_ready: Callable[[int], None]) -> None:
        """With no `node_list`, on an embedded Ray. `on_ready` gets the number of nodes."""
        threading.Thread(target=self._keep_beating, name="beat", daemon=True).start()
        with contextlib.ExitStack() as stack:
            stack.callback(self._give_up)
            setup = self._setup
            node_list = node_list or stack.enter_context(embedded(setup.local_nodes, setup.ray_record, lose_ray))

            from everstep.service.leader.reconciler import Reconciler

            node_list.has_gpus |= setup.settings.gpus_only
            nodes = node_list.refresh(timeout_seconds=10)
            signals.be_patient()
            self._until_done(self._resume_paused, signals)
            stack.enter_context(sending_webhooks(self._store.deliveries, setup.settings.webhook_secret))
            stack.enter_context(applying_retention(self._jobs))
            reconciler = Reconciler(self._jobs, node_list, detached=True)
            stack.callback(reconciler.stop)
            reconciler.has_seen_cluster.wait(10)
            _log.info("This service leads, in term %d.", self._store.term)
            on_ready(len(nodes))
            while not (signals.received or self._over.wait(0.2)):
                if time.monotonic() - reconciler.moved_at > _STUCK_SECONDS:
                    lose_ray()
            if not setup.ray_address:  # on a cluster that lives on, so do the jobs
                self._until_done(self._pause_all, None)

    def _keep_beating(self) -> None:
        try:
            while not self._over.wait(_BEAT_SECONDS):
                with contextlib.suppress(*OUTAGES):
                    self._store.confirm_lead()
        except DeposedError:
            _log.warning("Another service has taken the lead.")
            self._over.set()

    def _give_up(self) -> None:
        self._over.set()
        with contextlib.suppress(*OUTAGES):
            self._lead.give_up(self._store.term)

    def _until_done(self, attempt: Callable[[], bool], signals: StopSignals | None) -> None:
        while not (self._over.is_set() or (signals and signals.received)):
            with contextlib.suppress(DeposedError, *OUTAGES):
                if attempt():
                    return
            time.sleep(0.1)

    def _resume_paused(self) -> bool:
        for job in self._store.paused_jobs():
            try:
                if job.status.state.is_active:
                    self._store.update(job, wish=DesiredState.RUN)
                else:
                    self._jobs.resume(job.id, by_the_service=True)
            except EverstepError as error:
                self._store.update(job, wish=DesiredState.SUSPEND)
                _log.warning("Job %s was not resumed: %s", job.id, error)
        return True

    def _pause_all(self) -> bool:
        active = self._store.active_jobs()
        for job in (job for job in active if job.wish is DesiredState.RUN):
            _log.info("Saving job %s. The next leader resumes it.", job.id)
            with contextlib.suppress(WrongStateError):
                self._jobs.suspend(job.id, DesiredState.PAUSE)
        return not active


def lose_ray() -> NoReturn:
    """A process cannot leave a Ray that has died, so the service starts another."""
    _log.warning("Ray does not answer.")
    os._exit(1)


def main(line: Connection, setup: LeaderSetup) -> None:
    signals, engine, changed = StopSignals(), connect_to_database(setup.database_url), threading.Event()
    threading.Thread(target=_listen, args=[line, changed], name="listener", daemon=True).start()
    with contextlib.ExitStack() as stack:
        if setup.ray_address and setup.joins_as_node:
            line.send("while it joins Ray")
            stack.enter_context(own_node(setup.ray_address, lose_ray))
        node_list = stack.enter_context(joined(setup.ray_address)) if setup.ray_address else None
        signals.install()
        election = Election(Store(engine).lead, time.monotonic)
        if (number := election.stand()) is None:
            line.send("while another service leads")
        while number is None:
            time.sleep(_ELECTION_SECONDS)
            number = election.stand()
        Term(setup, engine, number, changed).serve(node_list, signals, lambda nodes: line.send(f"with {nodes} nodes"))


def _listen(line: Connection, changed: threading.Event) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            line.recv_bytes()
            changed.set()
    os._exit(1)  # the service has crashed, and the jobs go on


if __name__ == "__main__":
    linux.die_with_parent()
    escape_standard_streams()
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("everstep").setLevel(logging.INFO)
    to_service = Connection(int(sys.argv[1]))
    os.set_inheritable(to_service.fileno(), False)
    try:
        main(to_service, to_service.recv())
    except EverstepError as error:
        to_service.send(error)
        sys.exit(1)
