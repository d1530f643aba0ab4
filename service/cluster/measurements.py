"""What `everstep doctor` last measured. Ray's head keeps it, for as long as the nodes that it is about can last."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from everstep.service.cluster import ray_private
from everstep.service.planner.calibration import measured_by_doctor
from everstep.service.planner.hardware import Node

_KEY = "everstep/measurements/1"


def keep_measurements(checks: Sequence[Mapping[str, Any]]) -> None:
    """A figure that these checks lack stays as it was."""
    kept, whole, by_node = _kept(), measured_by_doctor(checks), dict[str, list[Mapping[str, Any]]]()
    for check in checks:
        by_node.setdefault(check["node_id"], []).append(check)
    for node_id, own in by_node.items():
        if flops := measured_by_doctor(own).product_flops:
            figures = {"product_flops": flops, "link_rate": whole.link_rate, "network_rate": whole.network_rate}
            kept[node_id] = kept.get(node_id, {}) | {name: value for name, value in figures.items() if value}
    ray_private.store_value(_KEY, json.dumps(kept).encode())


def with_measurements(nodes: Sequence[Node]) -> list[Node]:
    kept: dict[str, dict[str, Any]] = _kept()
    return [replace(node, **kept[node.id]) if node.id in kept else node for node in nodes]


def _kept() -> dict[str, dict[str, float]]:
    kept: dict[str, dict[str, float]] = json.loads(ray_private.stored_value(_KEY) or "{}")
    return kept
