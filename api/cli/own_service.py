"""A service that lasts as long as one command, for `run` and `doctor --train`."""

import contextlib
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from everstep.api.rest.app import create_app
from everstep.api.rest.server import serving
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import Node
from everstep.service.store.database import open_database
from everstep.service.store.store import Store

if TYPE_CHECKING:
    from everstep.service.cluster.nodes import NodeList


def scratch_jobs(stack: contextlib.ExitStack, nodes: Sequence[Node], kind: type[Store] = Store) -> Jobs:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="everstep-run-")))
    return Jobs(kind(open_database(f"sqlite:///{scratch / 'everstep.db'}")), nodes)


def start_serving(
    stack: contextlib.ExitStack, jobs: Jobs, nodes: "NodeList", listener: socket.socket, token: str, is_embedded: bool
) -> str:
    """Returns its URL."""
    from everstep.service.leader.reconciler import Reconciler  # not before Ray has its settings

    # On another's cluster, only actors that are not detached end when this process is killed.
    stack.callback(Reconciler(jobs, nodes, detached=is_embedded).stop)
    return stack.enter_context(serving(create_app(jobs, token), listener))
