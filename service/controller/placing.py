"""Which of the granted devices a job uses, and in what layout."""

import contextlib
import dataclasses
import threading
from collections.abc import Collection

from everstep.service.controller.orders import Orders
from everstep.service.planner.memory import peak_bytes
from everstep.service.planner.search import NoLayoutError, Plan, plan
from everstep.service.scheduler.allocation import Devices, devices_of
from everstep.service.scheduler.restrictions import without


class Placing:
    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.in_use: Devices = devices_of(orders.nodes)
        self._memory_share = 1.0
        self._shunned: Devices = frozenset()
        self._lock = threading.Lock()

    @property
    def granted_nodes(self) -> set[str]:
        return {node.id for node in self.orders.nodes}

    def obey(self, orders: Orders) -> Devices:
        """From now on, no device is used but those of `orders` and those returned."""
        with self._lock:
            self.orders = orders
            self._shunned &= devices_of(orders.nodes)
            return self.in_use

    def shun(self, node_id: str, device: str) -> None:
        """Until the service, which may be down, has taken the device away."""
        with self._lock:
            self._shunned |= {(node_id, device)}

    def take(self, ready_nodes: Collection[str]) -> Plan:
        """Raises NoLayoutError. The devices used before stay in use, as the state is still on their nodes."""
        with self._lock:
            try:
                chosen = self._plan(ready_nodes, self._memory_share)
            except NoLayoutError:  # the scheduler knows nothing of the margin, and would never grant more
                chosen = self._plan(ready_nodes, 1.0)
            self.in_use |= devices_of(chosen.nodes)
            return chosen

    def keep_only(self, current: Plan | None) -> None:
        self.in_use = devices_of(current.nodes if current else ())

    def should_leave(self, current: Plan, ready_nodes: Collection[str], unreachable: Collection[str]) -> bool:
        devices, granted = devices_of(current.nodes), devices_of(self.orders.nodes)
        if devices == granted and len(devices) >= self.orders.demand.min_devices:
            return False
        if self.granted_nodes - {*ready_nodes, *unreachable}:
            return False  # newcomers warm up while the job trains
        try:
            return not devices <= granted or self._plan(ready_nodes, self._memory_share).layout.devices > len(devices)
        except NoLayoutError:
            return True

    def use_less_memory_than(self, failed: Plan) -> None:
        """If nothing is smaller, the same layout is tried until the policy gives up."""
        room = min(node.trainer_memory_bytes for node in failed.nodes)
        share = 0.9 * peak_bytes(self.orders.demand, failed.layout) / room
        with contextlib.suppress(NoLayoutError):
            self._plan(self.granted_nodes, share)
            self._memory_share = share

    def _plan(self, node_ids: Collection[str], memory_share: float) -> Plan:
        orders = self.orders
        demand = dataclasses.replace(orders.demand, memory_share=memory_share)
        return plan(demand, [node for node in without(orders.nodes, self._shunned) if node.id in node_ids])
