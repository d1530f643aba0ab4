"""The names of Everstep's Ray actors, by which a new service or controller finds them again."""

import contextlib
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayError

from everstep.service.domain.job_state import Worker
from everstep.workers.contract.link import Drill
from everstep.workers.contract.reports import PROTOCOL

NAMESPACE = "everstep"
_DRILL_SECONDS = 10


def controller_name(job_id: str, epoch: int) -> str:
    """It has the protocol, so that a service never calls a controller that could not read its messages."""
    return f"{job_id}/controller/{epoch}/{PROTOCOL}"


def controller_names(job_id: str) -> list[str]:
    return [name for name in all_names() if name.startswith(f"{job_id}/controller/")]


def agent_name(job_id: str, node_id: str) -> str:
    return f"{job_id}/agent/{node_id}"


def job_of(name: str) -> str:
    return name.partition("/")[0]


def all_names() -> set[str]:
    listed: list[dict[str, str]] = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in listed if actor["namespace"] == NAMESPACE}


def find_agents(job_id: str) -> dict[str, Any]:
    """By node."""
    prefix, found = agent_name(job_id, ""), {}
    for name in (name for name in all_names() if name.startswith(prefix)):
        with contextlib.suppress(ValueError):  # gone since
            found[name.removeprefix(prefix)] = ray.get_actor(name, NAMESPACE)
    return found


def end_actors(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(ValueError):  # already gone
            ray.kill(ray.get_actor(name, NAMESPACE))


def inject(job_id: str, victim: Worker, kind: Drill) -> bool:
    """False if that trainer, or its agent, is gone."""
    try:
        agent = ray.get_actor(agent_name(job_id, victim.node_id), NAMESPACE)
        return bool(ray.get(agent.drill.remote(kind, victim.pid), timeout=_DRILL_SECONDS))
    except (ValueError, RayError):
        return False
