"""`everstep doctor`: checks a cluster, and prints what it found."""

import collections
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from everstep.service.cluster.connection import embedded, joined
from everstep.service.cluster.machine import divide_machine
from everstep.service.doctor.findings import Finding, Status
from everstep.service.doctor.storage_checks import nearest_folder
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.stop_signals import StopSignals


def check_cluster(
    nodes: int | None, devices_per_node: int | None, ray_address: str | None, output: str, as_json: bool
) -> bool:
    """True if no check failed."""
    StopSignals()
    folder = _folder(output)
    local_nodes = [] if ray_address else divide_machine(nodes, devices_per_node)
    if local_nodes:
        print(f"Starting {len(local_nodes)} Ray node{'s' * (len(local_nodes) > 1)}", file=sys.stderr)
    with joined(ray_address) if ray_address else embedded(local_nodes, record=None):
        StopSignals()  # joining Ray puts its own handler in

        from everstep.service.doctor.examination import examine

        findings = examine(folder, lambda stage: print(f"Checking {stage}", file=sys.stderr))
    return print_findings(findings, as_json)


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
