"""What jobs ask of the cluster, what their owners may hold, and what each job gets."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node

Devices = frozenset[tuple[str, str]]  # (node id, device)


def devices_of(nodes: Iterable[Node]) -> Devices:
    return frozenset((node.id, device) for node in nodes for device in node.devices)


def count_of(nodes: Iterable[Node]) -> int:
    return sum(len(node.devices) for node in nodes)


def by_node(devices: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    names = defaultdict(set)
    for node_id, device in devices:
        names[node_id].add(device)
    return dict(names)


def shares_of(nodes: Sequence[Node], devices: Devices) -> tuple[Node, ...]:
    """The nodes that have any of `devices`, each with only those."""
    shares = (node.with_devices(device for device in node.devices if (node.id, device) in devices) for node in nodes)
    return tuple(share for share in shares if share.devices)


@dataclass(frozen=True)
class Standing:
    """What one pass tells the next about a job: each claim carries that of the job's last grant.

    Usage drifts, so who was ahead of whom cannot be worked out later. Losing this costs a job only its turn.
    """

    waits_since: float | None = 0  # 0 until it has had to leave devices, and None while it runs
    due_at: float | None = None  # since when it keeps its turn: it was overtaken, or devices are being freed for it
    overtook: frozenset[str] = frozenset()  # jobs that were ahead of it when it started, and still wait


@dataclass(frozen=True)
class Claim:
    job_id: str
    demand: Demand
    unreachable: Collection[str] = ()  # nodes that Ray still counts, but the job cannot reach
    is_saved: bool = False  # none of its state is only in memory
    in_use: Devices = frozenset()  # the others that it holds are spares
    # By how much a device slows the job; infinite for one whose node has given notice.
    slowdowns: Mapping[tuple[str, str], float] = field(default_factory=dict)
    owner: str = ""
    priority: int = 0
    queued_at: float = 0  # when a user submitted or resumed it
    started_at: float | None = None  # of its controller, while it has one
    is_leaving: bool = False  # it is saving and stopping, so its devices will come free
    standing: Standing = Standing()
    may_restart: bool = True  # False for a script that a stop would end for good

    @property
    def must_stay(self) -> bool:
        """It runs, and would not survive a move."""
        return not self.may_restart and self.started_at is not None

    @property
    def has_yielded(self) -> bool:
        return self.started_at is None and self.standing.waits_since != 0

    @property
    def is_elastic(self) -> bool:
        return not (self.demand.is_fixed or self.must_stay)


@dataclass(frozen=True)
class Grant:
    nodes: tuple[Node, ...]
    shortage: str | None = None  # why the job cannot train on them
    spares: tuple[Node, ...] = ()
    must_yield: str | None = None  # to which job it must save and stop, and why
    standing: Standing = Standing()
    eviction: str | None = None  # why some devices that it uses are closed to it

    @property
    def devices(self) -> Devices:
        return devices_of((*self.nodes, *self.spares))

    @functools.cached_property
    def size(self) -> int:
        """The devices that it trains on."""
        return count_of(self.nodes)


HALF_LIFE_SECONDS = 24 * 3600.0
_FORGOTTEN_DEVICE_SECONDS = 1e-3


@dataclass(frozen=True)
class Shares:
    quotas: Mapping[str, int] = field(default_factory=dict)  # devices; an owner who is missing has no limit
    usage: Mapping[str, float] = field(default_factory=dict)  # as `aged_usage` gives it


def aged_usage(
    usage: Mapping[str, float], devices_held_by_owner: Mapping[str, int], seconds: float
) -> dict[str, float]:
    """Device-seconds, which count half after a day. The result does not depend on how the time is cut into calls."""
    mean_life_seconds = HALF_LIFE_SECONDS / math.log(2)
    faded = -math.expm1(-max(0.0, seconds) / mean_life_seconds)
    aged = {
        owner: usage.get(owner, 0) * (1 - faded) + devices_held_by_owner.get(owner, 0) * mean_life_seconds * faded
        for owner in (*usage, *devices_held_by_owner)
    }
    return {owner: used for owner, used in aged.items() if used >= _FORGOTTEN_DEVICE_SECONDS}
