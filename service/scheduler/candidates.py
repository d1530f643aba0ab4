"""The devices that one job could take, in the order that keeps it in the fewest zones, racks and nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from everstep.service.planner.hardware import Node, Rack, by_rack
from everstep.service.scheduler.claims import Claim, count_of
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.restrictions import without

T = TypeVar("T")


def closest_first(nodes: Sequence[Node], wanted: int, tp: int, beside: Sequence[Node]) -> Iterator[Node]:
    """For `wanted` more devices, for a job that has the nodes `beside`."""
    racks = by_rack(node for node in nodes if len(node.devices) >= tp)
    sizes = {rack: sum(len(node.devices) // tp * tp for node in members) for rack, members in racks.items()}
    for rack in _racks_in_order(sizes, wanted, list(by_rack(beside))):
        members = racks[rack]
        for index in _best_fit({index: len(node.devices) // tp * tp for index, node in enumerate(members)}, wanted):
            yield members[index]
        wanted -= sizes[rack]


def _racks_in_order(sizes: Mapping[Rack, int], wanted: int, own: Sequence[Rack]) -> Iterator[Rack]:
    near = [rack for rack in own if rack in sizes]
    yield from near
    wanted -= sum(sizes[rack] for rack in near)
    zones: dict[str, dict[Rack, int]] = defaultdict(dict)
    for rack, size in sizes.items():
        if rack not in near:
            zones[rack[0]][rack] = size
    own_zones = {zone for zone, _ in own}

    def distance(zone: str) -> tuple[bool, int, int]:
        missing, racks = wanted, 0
        for size in sorted(zones[zone].values(), reverse=True):
            missing, racks = missing - size, racks + (missing > 0)
        return zone not in own_zones, max(0, missing), racks

    for zone in sorted(zones, key=distance):
        yield from _best_fit(zones[zone], wanted)
        wanted -= sum(zones[zone].values())


def _best_fit(sizes: Mapping[T, int], wanted: int) -> list[T]:
    """The largest first, but the smallest that completes the job, which leaves the large ones whole for others."""
    order = sorted(sizes, key=sizes.__getitem__, reverse=True)
    for index, item in enumerate(order):
        if 0 < wanted <= sizes[item]:
            order.remove(last := min((one for one in order[index:] if sizes[one] >= wanted), key=sizes.__getitem__))
            order.insert(index, last)
            break
        wanted -= sizes[item]
    return order


def dearest_first(claim: Claim, own: Iterable[Node]) -> list[Node]:
    """A move restarts the trainers, so first what the job trains on, and last the nodes that it cannot reach."""
    ranked = []
    for node in own:
        used = [name for name in node.devices if (node.id, name) in claim.in_use]
        rank = node.id in claim.unreachable, -len(used), -len(node.devices)
        ranked.append((rank, node.with_devices(dict.fromkeys((*used, *node.devices)))))
    return [node for _, node in sorted(ranked, key=lambda entry: entry[0])]


def sound(claim: Claim, nodes: Sequence[Node]) -> list[Node]:
    return without([node for node in nodes if node.id not in claim.unreachable], frozenset(claim.slowdowns))


class Candidates:
    """A job's own devices, then vacant ones. With `only_idle`, none that another job has yet to let go of."""

    def __init__(self, ledger: Ledger, claim: Claim, own: Sequence[Node], only_idle: bool) -> None:
        self._claim = claim
        self._own = dearest_first(claim, own)
        scope = ledger.cluster.scope(claim.demand)
        vacant = ledger.cluster.in_order(node for node in ledger.vacant.values() if node.id in scope.node_ids)
        self._others = {node.id: node for node in vacant}
        for node_id in ledger.held_node_ids.intersection(self._others):
            node = self._others[node_id]
            idle = [name for name in node.devices if (node_id, name) not in ledger.holders]
            self._others[node_id] = node.with_devices(idle if only_idle else dict.fromkeys((*idle, *node.devices)))
        self._beside = {node.id: self._others.pop(node.id).devices for node in own if node.id in self._others}

    def all(self, wanted: int) -> list[Node]:
        return self.first(None, wanted)

    def first(self, limit: int | None, wanted: int) -> list[Node]:
        """Enough to choose `limit` devices from, for a job that hopes for `wanted`."""
        claim, tp = self._claim, self._claim.demand.tp or 1
        had = count_of(sound(claim, self._own))
        ranked, room = [], None if limit is None else max(0, limit - had)
        for node in self._own:
            more = [name for name in self._beside.get(node.id, ()) if name not in node.devices]
            if room is not None:  # or its first nodes would fill up, and push its last ones out
                more = more[: max(0, (len(node.devices) + min(room, len(more))) // tp * tp - len(node.devices))]
                room -= count_of(sound(claim, [node.with_devices(more)]))
            ranked.append(node.with_devices((*node.devices, *more)))
        reachable = [node for node in self._others.values() if node.id not in claim.unreachable]
        offered, hoped_for = -len(claim.slowdowns), wanted - count_of(sound(claim, ranked))
        for node in closest_first(reachable, hoped_for, tp, self._own):
            if limit is not None and offered >= limit:
                break
            ranked.append(node)
            offered += len(node.devices) // tp * tp
        ranked += [self._others[node_id] for node_id in sorted(claim.unreachable) if node_id in self._others]
        return sorted(ranked, key=lambda node: node.id in claim.unreachable)
