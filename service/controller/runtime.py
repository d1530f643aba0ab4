"""Defines what a controller takes from outside. Ray and this process supply it, or a simulated cluster does."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from everstep.service.planner.hardware import Node
from everstep.service.trackers.trackers import Trackers
from everstep.workers.contract.config import AnyConfig, RunConfig
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import export_model
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock
from everstep.workers.storage.path import StoragePath


class Clock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class AgentError(Exception):
    """A call to an agent has failed. `start_problem` says what to tell the user if the agent never started."""

    def __init__(self, how: str, start_problem: str | None = None, failed_to_start: bool = False) -> None:
        super().__init__(how)
        self.start_problem, self.failed_to_start = start_problem, failed_to_start


class Agents(Protocol):
    """Reaches a job's agents. Handles of agents and of calls are opaque, and only `wait` blocks."""

    def start(self, node: Node, config: AnyConfig) -> Any:
        """Returns the handle of the node's agent, which is started unless it exists."""

    def find(self) -> dict[str, Any]:
        """Returns the handles of the agents that exist, by node."""

    def kill(self, agent: Any) -> None: ...

    def call(self, agent: Any, method: str, *arguments: Any) -> Any: ...

    def wait(self, calls: Sequence[Any], timeout_seconds: float) -> list[Any]:
        """Waits until one of the calls has ended, and returns all that have."""

    def result(self, call: Any) -> Any:
        """Raises AgentError, or SupersededError if the agent has heard from a later controller."""


def _repeat_on_a_thread(name: str, seconds: float, action: Callable[[], bool]) -> None:
    def repeat() -> None:
        while action():
            time.sleep(seconds)

    threading.Thread(target=repeat, name=name, daemon=True).start()


@dataclass(frozen=True)
class Runtime:
    """Holds a controller's storage, clock and background work. The defaults are the real ones."""

    output: Output
    clock: Clock = time
    new_worker: Callable[[str], Executor] = lambda name: ThreadPoolExecutor(1, name)  # runs its tasks in order
    repeat: Callable[[str, float, Callable[[], bool]], None] = _repeat_on_a_thread  # until the action returns False
    new_lock: Callable[[], AbstractContextManager[Any]] = threading.Lock  # one that is held while storage answers
    new_name: Callable[[], str] = lambda: uuid.uuid4().hex[:6]
    lock_output: Callable[[Output], OutputLock] = lambda output: OutputLock(output, first=False)
    export_model: Callable[[RunConfig, CheckpointId, StoragePath], None] = export_model
    open_trackers: Callable[..., Trackers] = Trackers
