"""The devices that Ray has given to work other than Everstep's."""

import collections
import time
from collections.abc import Sequence

from everstep.service.cluster.ray_private import available_resources
from everstep.service.cluster.reservations import Reservations
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.allocation import Devices

# Ray's figures lag, so a device that Everstep has just freed looks busy for a moment.
_SETTLING_SECONDS = 2.0


class OtherWork:
    def __init__(self) -> None:
        self._sightings: collections.deque[tuple[float, dict[str, int]]] = collections.deque()

    def devices(self, nodes: Sequence[Node], reservations: Reservations) -> Devices:
        """Ray tells only how many they are. Any CPUs will do for those, but one busy GPU could be any of its node's."""
        available, ours, now = available_resources(), reservations.granted_by_ray, time.monotonic()
        fences, not_ours, counts = reservations.fences, {}, {}
        for node in (node for node in nodes if node.id in available):
            free = available[node.id].get(node.resource, 0)
            if node.gpu_memory_bytes:
                is_shared = node.id not in fences.standing and free < fences.gpu_counts.get(node.id, 0)
                not_ours[node.id], counts[node.id] = list(node.devices), len(node.devices) * is_shared
            else:
                not_ours[node.id] = [name for name in node.devices if (node.id, name) not in ours]
                counts[node.id] = len(not_ours[node.id]) - int(free)
        self._sightings.append((now, counts))
        while self._sightings[0][0] < now - _SETTLING_SECONDS:
            self._sightings.popleft()
        busy = {node_id: min(seen.get(node_id, 0) for _, seen in self._sightings) for node_id in counts}
        return frozenset(
            (node_id, name) for node_id, count in busy.items() if count > 0 for name in not_ours[node_id][-count:]
        )
