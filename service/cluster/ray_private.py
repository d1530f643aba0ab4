"""Every private name of Ray that Everstep uses."""

from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.state import available_resources_per_node, state


def start_node(is_head: bool, **options: Any) -> list[int]:
    """Gives the pids without which the node is dead. Its processes die with this one.

    `ray start` adds no second node to a cluster that is kept to loopback, so this does as ray.cluster_utils does.
    """
    # Unless it is marked as a local cluster, a head tells Ray's statistics server that statistics are off.
    node = Node(RayParams(**options), head=is_head, shutdown_at_exit=True, spawn_reaper=True, ray_init_cluster=is_head)
    return [info.process.pid for name in ("gcs_server", "raylet") for info in node.all_processes.get(name, [])]


def available_resources() -> dict[str, dict[str, float]]:
    """By node. It lags a moment behind."""
    available: dict[str, dict[str, float]] = available_resources_per_node()
    return available


def draining_nodes() -> list[str]:
    """Those that Ray has been told it will lose, as by a cloud's preemption notice."""
    return list(state.get_draining_nodes())
