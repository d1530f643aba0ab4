"""The names of Everstep's Ray actors, by which a new service or controller finds them again."""

import contextlib
from collections.abc import Iterable

import ray

NAMESPACE = "everstep"


def controller_name(job_id: str, epoch: int) -> str:
    return f"{job_id}/controller/{epoch}"


def agent_name(job_id: str, node_id: str) -> str:
    return f"{job_id}/agent/{node_id}"


def job_of(name: str) -> str:
    return name.partition("/")[0]


def all_names() -> set[str]:
    listed: list[dict[str, str]] = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in listed if actor["namespace"] == NAMESPACE}


def agent_names(job_id: str) -> set[str]:
    return {name for name in all_names() if name.startswith(agent_name(job_id, ""))}


def end_actors(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(ValueError):  # already gone
            ray.kill(ray.get_actor(name, NAMESPACE))
