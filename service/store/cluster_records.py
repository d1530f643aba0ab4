"""What services tell each other: the cluster as the leader last saw it, its restrictions and usage, and drills."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.events import QUARANTINED, Cause, EventTotals
from everstep.service.domain.job_state import Worker
from everstep.service.health.quarantine import WHOLE_NODE
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.restrictions import Bar, Restriction
from everstep.service.store.node_history import (
    NodeEvent,
    NodeEventKind,
    NodeEventStatus,
    add_event,
    clear_strikes,
    pending_retests,
)
from everstep.service.store.tables import ClusterRow, DrillRow, NodeEventRow, RestrictionRow
from everstep.service.store.transactions import Transactions
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.link import Drill


@dataclass(frozen=True)
class Holding:
    job_id: str
    node_id: str
    devices: tuple[str, ...]


@dataclass(frozen=True)
class ClusterView:
    nodes: tuple[Node, ...] = ()
    preempted: tuple[str, ...] = ()  # the nodes that Ray is about to lose
    holdings: tuple[Holding, ...] = ()


class ClusterRecords:
    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions
        self._known = 0, ClusterView()

    def view(self) -> ClusterView:
        newer = sa.select(ClusterRow.version, ClusterRow.view).where(ClusterRow.version != self._known[0])
        for row in self._transactions.rows(newer):
            self._known = row.version, from_plain(ClusterView, row.view)
        return self._known[1]

    def publish(self, view: ClusterView) -> None:
        newer = sa.update(ClusterRow).values(version=ClusterRow.version + 1, view=dataclasses.asdict(view))
        self._transactions.write(newer)

    def restrictions(self) -> list[Restriction]:
        rows = self._transactions.rows(sa.select(RestrictionRow))
        return [Restriction(Bar(row.bar), row.node_id, row.device, row.reason, row.machine) for row in rows]

    def restrict(self, restriction: Restriction, user: str | None = None) -> None:
        with self._transactions.writing() as connection:
            message = restriction.reason or f"Node {restriction.node_id[:8]} is {restriction.bar}."
            _restrict(connection, restriction, {"message": message, "user": user})

    def uncordon(self, node: Node, user: str) -> None:
        """Lifts all of the node's restrictions, and clears its strikes."""
        lifted = [restriction for restriction in self.restrictions() if restriction.devices_on(node)]
        with self._transactions.writing() as connection:
            for restriction in lifted:
                _lift(connection, restriction)
            clear_strikes(connection, node)
            record = {"message": f"Node {node.id[:8]} is open to jobs, and its strikes are cleared.", "user": user}
            add_event(connection, NodeEventKind.UNCORDON, (node.id, WHOLE_NODE, node.machine), record)

    def ask_for_retests(self, node: Node, devices: Collection[str], user: str) -> list[NodeEvent]:
        """Returns one for each device. A device whose retest is pending gets no second one."""
        with self._transactions.writing() as connection:
            connection.execute(sa.update(ClusterRow).values(id=ClusterRow.id))  # so that requests take turns
            asked = {retest.device for retest in pending_retests(connection, node_id=node.id)}
            for device in sorted({*devices} - asked):
                record = {"message": "The test has not ended yet.", "user": user}
                add_event(connection, NodeEventKind.RETEST, (node.id, device, node.machine), record)
            return [retest for retest in pending_retests(connection, node_id=node.id) if retest.device in devices]

    def end_retest(self, retest: NodeEvent, message: str, passed_on: Node | None = None) -> None:
        """With the node on which it has passed, the quarantine is lifted and its strikes are cleared."""
        status = NodeEventStatus.PASSED if passed_on else NodeEventStatus.FAILED
        ended = sa.update(NodeEventRow).filter_by(number=retest.number)
        quarantines = [one for one in self.restrictions() if (one.bar, one.device) == (Bar.QUARANTINED, retest.device)]
        with self._transactions.writing() as connection:
            connection.execute(ended.values(status=status, record=retest.record | {"message": message}))
            if passed_on:
                for quarantine in (one for one in quarantines if one.devices_on(passed_on)):
                    _lift(connection, quarantine)
                clear_strikes(connection, passed_on, retest.device)

    def usage(self) -> dict[str, float]:
        return dict(self._transactions.rows(sa.select(ClusterRow.usage))[0].usage)

    def store_usage(self, usage: Mapping[str, float]) -> None:
        self._transactions.write(sa.update(ClusterRow).values(usage=dict(usage)))

    def tally(self) -> EventTotals:
        return from_plain(EventTotals, self._transactions.rows(sa.select(ClusterRow.tally))[0].tally)


def note_events(connection: sa.Connection, job_id: str, events: Iterable[Mapping[str, Any]]) -> None:
    """What a job's events mean for the whole cluster."""
    for event in events:
        if event.get("kind") == QUARANTINED and not event.get("lifted"):
            quarantine = Restriction(Bar.QUARANTINED, event["node_id"], event["device"], event["message"])
            _restrict(connection, quarantine, event, job_id)
        elif event.get("kind") in ("fault", "recovered"):
            tally = from_plain(EventTotals, connection.scalars(sa.select(ClusterRow.tally).with_for_update()).one())
            connection.execute(sa.update(ClusterRow).values(tally=dataclasses.asdict(tally.counting([event]))))
        if (strike := event.get("strike")) and strike["cause"] != Cause.DEVICE:  # whose quarantine follows at once
            place = strike["node_id"], strike["device"], _machine_of(connection, strike["node_id"])
            # The evidence is large, and only its names decide who may read the message.
            record = {**event, "evidence": dict.fromkeys(event["evidence"])}
            add_event(connection, NodeEventKind.STRIKE, place, record, job_id)


_KINDS = {
    Bar.CORDONED: NodeEventKind.CORDON,
    Bar.DRAINING: NodeEventKind.DRAIN,
    Bar.QUARANTINED: NodeEventKind.QUARANTINE,
}


def _restrict(
    connection: sa.Connection, restriction: Restriction, record: Mapping[str, Any], job_id: str | None = None
) -> None:
    restriction = dataclasses.replace(restriction, machine=_machine_of(connection, restriction.node_id))
    _lift(connection, restriction)
    if restriction.machine and restriction.bar is not Bar.QUARANTINED:  # it replaces that of an earlier node there
        earlier = RestrictionRow.machine == restriction.machine, RestrictionRow.bar != Bar.QUARANTINED
        connection.execute(sa.delete(RestrictionRow).where(*earlier))
    connection.execute(sa.insert(RestrictionRow).values(dataclasses.asdict(restriction)))
    place = restriction.node_id, restriction.device, restriction.machine
    add_event(connection, _KINDS[restriction.bar], place, record, job_id)


def _machine_of(connection: sa.Connection, node_id: str) -> str:
    view = connection.scalars(sa.select(ClusterRow.view).with_for_update()).one()  # or two at once would both insert
    return next((node.machine for node in from_plain(ClusterView, view).nodes if node.id == node_id), "")


def _lift(connection: sa.Connection, restriction: Restriction) -> None:
    connection.execute(sa.delete(RestrictionRow).filter_by(node_id=restriction.node_id, device=restriction.device))


_COLUMNS = DrillRow.number, DrillRow.job_id, DrillRow.kind, DrillRow.victim, DrillRow.time


class Stage(StrEnum):
    ASKED = "asked"
    TAKEN = "taken"
    INJECTED = "injected"
    MISSED = "missed"


@dataclass(frozen=True)
class DrillOrder:
    number: int
    job_id: str
    kind: Drill
    victim: Worker
    time: float


class DrillOrders:
    """Holds drills on their way from the service that was asked to the one that leads."""

    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions

    def add(self, job_id: str, generation: int, kind: Drill, victim: Worker, time: float) -> int:
        row = {"job_id": job_id, "kind": kind, "victim": dataclasses.asdict(victim), "time": time, "stage": Stage.ASKED}
        row["generation"] = generation
        with self._transactions.writing() as connection:
            return connection.scalars(sa.insert(DrillRow).values(row).returning(DrillRow.number)).one()

    def stage_of(self, number: int) -> Stage:
        return Stage(self._transactions.rows(sa.select(DrillRow.stage).filter_by(number=number))[0].stage)

    def at(self, stage: Stage) -> list[DrillOrder]:
        return self._orders(stage=stage)

    def of_generation(self, job_id: str, generation: int) -> list[DrillOrder]:
        return self._orders(job_id=job_id, generation=generation)

    def advance(self, number: int, before: Stage, after: Stage) -> bool:
        """False if someone else has moved it on."""
        change = sa.update(DrillRow).filter_by(number=number, stage=before).values(stage=after)
        return self._transactions.write(change) == 1

    def _orders(self, **columns: object) -> list[DrillOrder]:
        rows = self._transactions.rows(sa.select(*_COLUMNS).filter_by(**columns).order_by(DrillRow.number))
        return [from_plain(DrillOrder, row._asdict()) for row in rows]
