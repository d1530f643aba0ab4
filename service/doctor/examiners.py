"""An examiner on each node, as Ray actors that end with this process. No call waits for long on a silent one."""

import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from everstep.service.cluster.reservations import OtherWork, Reservations
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.allocation import Devices, devices_of
from everstep.workers.agent.examiner import Examiner
from everstep.workers.contract.errors import EverstepError
from everstep.workers.contract.probes import Failure

START_SECONDS = 30.0
_SILENCE_SECONDS = 10.0
_PING_SECONDS = 1.0
_CLOSE_SECONDS = 3.0

_ExaminerActor = ray.remote(Examiner)


class Examiners:
    def __init__(self, addresses: Mapping[str, str]) -> None:
        self.lost: dict[str, Failure] = {}
        self._actors: dict[str, Any] = {
            node_id: _ExaminerActor.options(
                num_cpus=0, max_concurrency=8, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
            ).remote(address)
            for node_id, address in addresses.items()
        }
        self._has_answered: set[str] = set()

    def call(self, method: str, arguments: Mapping[str, Sequence[Any]], timeout_seconds: float) -> dict[str, Any]:
        """Calls nodes at once. Each gives its result, or a `Failure`."""
        pending = {
            getattr(self._actors[node_id], method).remote(*values): node_id
            for node_id, values in arguments.items()
            if node_id not in self.lost
        }
        results: dict[str, Any] = {}
        pings: dict[str, tuple[Any, float]] = {}
        deadline = time.monotonic() + timeout_seconds
        while pending and time.monotonic() < deadline:
            for answer in ray.wait(list(pending), num_returns=len(pending), timeout=_PING_SECONDS)[0]:
                node_id = pending.pop(answer)
                results[node_id] = self._result(node_id, answer)
            for node_id in pending.values():
                self._keep_pinging(node_id, pings)
            pending = {answer: node_id for answer, node_id in pending.items() if node_id not in self.lost}
        late = Failure(f"did not answer in {timeout_seconds:.0f} s")
        return {node_id: results.get(node_id, self.lost.get(node_id, late)) for node_id in arguments}

    def close(self) -> None:
        try:
            self.call("close", dict.fromkeys(self._has_answered, ()), _CLOSE_SECONDS)
        finally:
            for actor in self._actors.values():
                ray.kill(actor)

    def _keep_pinging(self, node_id: str, pings: dict[str, tuple[Any, float]]) -> None:
        """Tells a node that is busy from one that is gone, which Ray would take much longer to."""
        if node_id not in self._has_answered:
            return
        if node_id not in pings or ray.wait([pings[node_id][0]], timeout=0)[0]:
            pings[node_id] = self._actors[node_id].ping.remote(), time.monotonic()
        elif time.monotonic() - pings[node_id][1] > _SILENCE_SECONDS:
            self.lost[node_id] = Failure(f"fell silent for {_SILENCE_SECONDS:.0f} s")

    def _result(self, node_id: str, answer: Any) -> Any:
        try:
            result = ray.get(answer, timeout=_SILENCE_SECONDS)
        except RayTaskError as error:
            cause = error.cause
            said = _gist(cause) if isinstance(cause, EverstepError) else f"{type(cause).__name__}: {_gist(cause)}"
            result = Failure(f"failed: {said}")
        except RayError as error:
            what = "was lost" if node_id in self._has_answered else "cannot run the checks"
            self.lost[node_id] = Failure(f"{what}: {_gist(error)}")
            return self.lost[node_id]
        self._has_answered.add(node_id)
        return result


def _gist(error: BaseException) -> str:
    """A traceback may lie between the first line and the last."""
    lines = [line.strip().rstrip(".") for line in str(error).splitlines() if line.strip()]
    return "; ".join(lines[:1] + lines[1:][-1:])


_SETTLING_SECONDS = 2  # a device that was just freed looks busy for a moment
_RESERVING_SECONDS = 10
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def reserved(nodes: Sequence[Node]) -> Iterator[tuple[Devices, dict[tuple[str, str], str]]]:
    """Gives the devices that it holds, and who has each of the others. Ray frees them if this process dies."""
    name = f"doctor-{uuid.uuid4().hex[:8]}"
    try:
        wanted = _idle(nodes)
        deadline = time.monotonic() + _RESERVING_SECONDS
        while True:
            reservations = Reservations(detached=False)
            holders = _holders(reservations, name)
            wanted = frozenset(wanted - holders.keys())  # a job that starts meanwhile comes first
            granted = reservations.hold(name, wanted, {node.id: node for node in nodes})
            held = frozenset(device for device in wanted if device[0] in granted)
            if held == wanted or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        reservations.hold(name, held, {node.id: node for node in nodes})
        holders = _holders(Reservations(detached=False), name)
        held = frozenset(held - holders.keys())
        yield held, {device: holders.get(device, "other Ray work") for device in devices_of(nodes) - held}
    finally:
        Reservations(detached=False).hold(name, frozenset(), {})


def _idle(nodes: Sequence[Node]) -> Devices:
    other_work, deadline = OtherWork(), time.monotonic() + _SETTLING_SECONDS
    while (busy := other_work.devices(nodes, Reservations(detached=False))) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return devices_of(nodes) - busy


def _holders(reservations: Reservations, own_name: str) -> dict[tuple[str, str], str]:
    others = {job_id: devices for job_id, devices in reservations.holdings.items() if job_id != own_name}
    return {device: f"job {job_id}" for job_id, devices in others.items() for device in devices}
