"""Usage: python -m everstep.service.leader DESCRIPTOR"""

import contextlib
import logging
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from everstep.service.cluster.connection import joined
from everstep.service.cluster.own_node import own_node
from everstep.service.leader.election import Election
from everstep.service.leader.process import LOG_FORMAT, LeaderSetup
from everstep.service.leader.term import Term, lose_ray
from everstep.service.store.database import connect_to_database
from everstep.service.store.store import Store
from everstep.workers.contract.errors import EverstepError
from everstep.workers.processes import linux
from everstep.workers.processes.stop_signals import StopSignals
from everstep.workers.processes.terminal import escape_standard_streams

_ELECTION_SECONDS = 0.5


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
