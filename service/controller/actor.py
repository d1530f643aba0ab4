"""Runs the controller as a Ray actor, and gives the service a handle on it."""

import gc
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from everstep.service.cluster import actors
from everstep.service.cluster.nodes import head_among
from everstep.service.cluster.own_node import OWN_NODE_LABEL
from everstep.service.controller.controller import Controller
from everstep.service.controller.messages import UPGRADED, ControllerSettings, Directives, StatusReport
from everstep.service.controller.ray_agents import RayAgents
from everstep.service.controller.runtime import Runtime
from everstep.service.scheduler.allocation import Devices, devices_of
from everstep.workers.processes import linux
from everstep.workers.storage.hub_access import token_of, use_in_process
from everstep.workers.storage.output import Output

_SILENCE_SECONDS = 15.0
_START_SECONDS = 120.0
_PATIENCE_SECONDS = 0.05
OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's 700 has it scan each report of thousands of agents, for no garbage


class ControllerLostError(Exception):
    pass


@ray.remote
class ControllerActor:
    def __init__(self, settings: ControllerSettings, directives: Directives) -> None:
        # The export reads a LoRA's base from the hub.
        use_in_process(token_of(settings.environment | settings.secrets, settings.withheld_logins))
        linux.raise_open_files_limit()  # it holds a connection to each agent
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        self._controller = Controller(
            settings, directives, RayAgents(settings), Runtime(Output(settings.config.output))
        )
        threading.Thread(target=self._controller.run, name="controller", daemon=True).start()

    def exchange(self, directives: Directives, cursor: int) -> StatusReport:
        return self._controller.exchange(directives, cursor)

    def await_event(self) -> None:
        self._controller.await_event()


class ControllerHandle:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._answer: Any = None
        self._event: Future[None] | None = None
        self._asked_at = 0.0
        self._asked: Directives | None = None
        self.last: StatusReport | None = None
        self._obeys: Directives | None = None

    @classmethod
    def start(cls, settings: ControllerSettings, directives: Directives) -> "ControllerHandle":
        options = ControllerActor.options(  # type: ignore[attr-defined]
            name=actors.controller_name(settings.job_id, settings.epoch),
            namespace=actors.NAMESPACE,
            lifetime="detached" if settings.outlives_service else None,
            num_cpus=0,
            max_concurrency=8,  # a service that has died may have left a call waiting
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(_lasting_node(), soft=False),  # or it goes anywhere
        )
        # Ray keeps an actor's inline arguments with its own state, which may be on a disk. These have secrets.
        return cls(options.remote(ray.put(settings), directives))

    @classmethod
    def adopt(cls, job_id: str, epoch: int) -> "ControllerHandle":
        try:
            return cls(ray.get_actor(actors.controller_name(job_id, epoch), actors.NAMESPACE))
        except ValueError:
            how = UPGRADED if actors.controller_names(job_id) else "it was gone when the service came back"
            raise ControllerLostError(how) from None

    def on_next_event(self, wake: Callable[[], None]) -> None:
        """Calls `wake` at the controller's next event, or at its death."""
        if self._event is None or self._event.done():
            self._event = self._actor.await_event.remote().future()
            self._event.add_done_callback(lambda _: wake())

    def exchange(self, directives: Directives, cursor: int) -> StatusReport | None:
        """Returns None while the answer is on its way, so that one slow controller holds up no other job."""
        if self._answer is None:
            self._answer = self._actor.exchange.remote(directives, cursor)
            self._asked, self._asked_at = directives, time.monotonic()
        if not ray.wait([self._answer], timeout=_PATIENCE_SECONDS)[0]:
            if time.monotonic() - self._asked_at > (_SILENCE_SECONDS if self.last else _START_SECONDS):
                raise ControllerLostError("it stopped answering")
            return None
        answer, self._answer = self._answer, None
        try:
            report: StatusReport = ray.get(answer)
        except RayError as error:
            raise ControllerLostError(str(error).strip().splitlines()[-1]) from None
        self.last, self._obeys = report, self._asked
        return report

    def devices_it_may_use(self) -> Devices:
        """Returns the devices in use, and those in any directives that the controller may still follow."""
        granted = (
            devices_of(directives.nodes + directives.spares) for directives in (self._obeys, self._asked) if directives
        )
        return (self.last.in_use | self.last.inherited if self.last else frozenset()).union(*granted)


def _lasting_node() -> str:
    """Returns the service's node, or the head if that node ends with the service. Controllers run there."""
    context = ray.get_runtime_context()
    head = head_among(ray.nodes()) if OWN_NODE_LABEL in context.get_node_labels() else None
    return head or str(context.get_node_id())
