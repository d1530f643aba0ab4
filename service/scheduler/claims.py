"""What a job asks of the cluster, and what it gets."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.devices import Devices, count_of, devices_of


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

    @property
    def devices(self) -> Devices:
        return devices_of((*self.nodes, *self.spares))

    @functools.cached_property
    def size(self) -> int:
        """The devices that it trains on."""
        return count_of(self.nodes)
