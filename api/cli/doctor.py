"""`everstep doctor`: checks a cluster, and prints what it found."""

import collections
import contextlib
import json
import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from everstep.service.cluster.connection import embedded, joined
from everstep.service.cluster.machine import LOOPBACK, divide_machine
from everstep.service.cluster.own_node import own_node
from everstep.service.doctor.findings import Check, Finding, Status
from everstep.service.doctor.folders import nearest_folder
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.stop_signals import StopSignals

if TYPE_CHECKING:
    from everstep.service.cluster.nodes import NodeList


def check_cluster(
    nodes: int | None,
    devices_per_node: int | None,
    ray_address: str | None,
    output: str,
    as_json: bool,
    trains: bool = False,
    joins_as_node: bool = False,
) -> bool:
    """True if no check failed."""
    StopSignals()
    folder = _folder(output)
    local_nodes = [] if ray_address else divide_machine(nodes, devices_per_node)
    if local_nodes:
        print(f"Starting {len(local_nodes)} Ray node{'s' * (len(local_nodes) > 1)}", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:  # Ray prints its own news there
        if ray_address and joins_as_node:
            stack.enter_context(own_node(ray_address, on_loss=lambda: None))
        node_list = stack.enter_context(joined(ray_address) if ray_address else embedded(local_nodes, record=None))
        StopSignals()  # joining Ray puts its own handler in

        from everstep.service.doctor.examination import examine

        findings = examine(folder, _print_stage)
        if trains:
            findings += _train(stack, node_list, findings, folder)
    return print_findings(findings, as_json)


def _print_stage(stage: str) -> None:
    print(f"Checking {stage}", file=sys.stderr)


def _train(stack: contextlib.ExitStack, nodes: "NodeList", findings: Sequence[Finding], folder: Path) -> list[Finding]:
    from everstep.api.cli.acceptance import check_training, layout_for
    from everstep.api.cli.own_service import scratch_jobs, start_serving
    from everstep.api.client import Client
    from everstep.api.rest.server import bind
    from everstep.service.store.cluster_records import ClusterView

    if any(finding.status is Status.FAILED for finding in findings):
        return [Finding(Check.TRAINING, Status.SKIPPED, "It waits until the other checks pass.")]
    tested = (one for one in findings if one.check is Check.DEVICE and one.status is not Status.SKIPPED)
    if not (idle := collections.Counter(finding.node_id for finding in tested)):
        return [Finding(Check.TRAINING, Status.FAILED, "No device is idle. Suspend a job, or add a node.")]
    jobs, token = scratch_jobs(stack, ()), secrets.token_urlsafe()
    jobs.store.cluster.publish(ClusterView(tuple(nodes.refresh(timeout_seconds=10))))
    url = start_serving(stack, jobs, nodes, stack.enter_context(bind(LOOPBACK, 0)), token, is_embedded=False)
    return list(
        check_training(Client(url, token), layout_for(list(idle.values())), nearest_folder(folder), _print_stage)
    )


def print_findings(findings: Sequence[Finding], as_json: bool) -> bool:
    """True if no check failed."""
    counts = collections.Counter(finding.status for finding in findings)
    ok = not counts[Status.FAILED]
    if as_json:
        print(json.dumps({"ok": ok, "checks": [finding.as_json() for finding in findings]}))
        return ok

    from everstep.api.cli.display import print_table

    # What is wrong comes last, where it stays on the screen.
    order = (Status.OK, Status.SKIPPED, Status.WARNING, Status.FAILED)
    rows = (
        (finding.status, finding.check, (finding.node_id or "")[:8], (finding.device or "")[:12], finding.message)
        for finding in sorted(findings, key=lambda finding: order.index(finding.status))
    )
    print_table(("status", "check", "node", "device", "result"), rows)
    print("\nChecks: " + ", ".join(f"{counts[status]} {status}" for status in order if counts[status]) + ".")
    return ok


def _folder(output: str) -> Path:
    if "://" in output:
        raise InputError("--output is a URL, but those checked here can only be folders. `validate` checks a store.")
    folder = Path(os.path.abspath(os.path.expanduser(output)))
    with contextlib.suppress(OSError):  # the storage check reports it
        nearest_folder(folder)
    return folder
