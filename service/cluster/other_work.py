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
        """Ray tells only how many they are, so they are taken to be the last of those that Everstep does not have."""
        available, ours, now = available_resources(), reservations.granted_by_ray, time.monotonic()
        not_ours = {node.id: [name for name in node.devices if (node.id, name) not in ours] for node in nodes}
        free = {node.id: int(available[node.id].get(node.resource, 0)) for node in nodes if node.id in available}
        self._sightings.append((now, {node_id: len(not_ours[node_id]) - count for node_id, count in free.items()}))
        while self._sightings[0][0] < now - _SETTLING_SECONDS:
            self._sightings.popleft()
        busy = {node_id: min(counts.get(node_id, 0) for _, counts in self._sightings) for node_id in free}
        return frozenset(
            (node_id, name) for node_id, count in busy.items() if count > 0 for name in not_ours[node_id][-count:]
        )
