"""Reaches a job's agents as Ray actors."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from everstep.service.cluster import actors
from everstep.service.controller.messages import ControllerSettings
from everstep.service.controller.runtime import AgentError
from everstep.service.planner.hardware import Node
from everstep.workers.agent.agent import AgentActor, AgentSettings
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.launch import Launch
from everstep.workers.contract.link import RunChange
from everstep.workers.storage.generations import SupersededError

_MOST_INLINE_LAUNCHES = 16
_AgentActor = ray.remote(AgentActor)


class RayAgents:
    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings
        self._launch: Launch | RunChange | None = None
        self._times_sent = 0
        self._stored_launch: Any = None

    def start(self, node: Node, config: AnyConfig) -> Any:
        settings = self._settings
        for_agent = AgentSettings(
            config,
            node.address,
            settings.secret,
            settings.environment,
            node_id=node.id,
            secrets=settings.secrets,
            compiles=settings.compiles,
            ray_address=ray.get_runtime_context().gcs_address or "",
            withheld_logins=settings.withheld_logins,
        )
        return _AgentActor.options(
            name=actors.agent_name(settings.job_id, node.id),
            namespace=actors.NAMESPACE,
            get_if_exists=True,
            lifetime="detached" if settings.outlives_service else None,
            num_cpus=0,
            max_concurrency=8,
            enable_task_events=False,  # a poll each second would crowd all else out of Ray's dashboard
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(ray.put(for_agent))  # inline, its secrets would be stored with Ray's own state

    def find(self) -> dict[str, Any]:
        return actors.find_agents(self._settings.job_id)

    def kill(self, agent: Any) -> None:
        ray.kill(agent)

    def call(self, agent: Any, method: str, *arguments: Any) -> Any:
        sent = (self._shared(value) if isinstance(value, Launch | RunChange) else value for value in arguments)
        return getattr(agent, method).remote(*sent)

    def wait(self, calls: Sequence[Any], timeout_seconds: float) -> list[Any]:
        ray.wait(list(calls), timeout=timeout_seconds)
        return list(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0])

    def result(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, SupersededError):
                raise SupersededError from None
            raise AgentError(f"its agent failed with {error.cause!r}", str(error)) from None
        except RayError as error:
            failed_to_start = isinstance(error, RayActorError) and error.actor_init_failed
            raise AgentError("its agent is gone", str(error) if failed_to_start else None, failed_to_start) from None

    def _shared(self, launch: Launch | RunChange) -> Any:
        """Ray pickles an argument for each call. Beyond a few agents, it is put in the object store once."""
        if launch is not self._launch:
            self._launch, self._times_sent, self._stored_launch = launch, 0, None
        self._times_sent += 1
        if self._times_sent <= _MOST_INLINE_LAUNCHES:
            return launch
        if self._stored_launch is None:
            self._stored_launch = ray.put(launch)
        return self._stored_launch
