"""The cluster as the leader last saw it, the restrictions on its nodes, and who has used it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.events import QUARANTINED, EventTotals
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.restrictions import Bar, Restriction
from everstep.service.store.tables import ClusterRow, RestrictionRow
from everstep.service.store.transactions import Transactions
from everstep.workers.contract.codec import from_plain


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
        with self._transactions.reading() as connection:
            if row := connection.execute(newer).first():
                self._known = row.version, from_plain(ClusterView, row.view)
        return self._known[1]

    def publish(self, view: ClusterView) -> None:
        with self._transactions.writing() as connection:
            connection.execute(
                sa.update(ClusterRow).values(version=ClusterRow.version + 1, view=dataclasses.asdict(view))
            )

    def restrictions(self) -> list[Restriction]:
        with self._transactions.reading() as connection:
            rows = connection.execute(sa.select(RestrictionRow))
            return [Restriction(Bar(row.bar), row.node_id, row.device, row.reason, row.machine) for row in rows]

    def restrict(self, restriction: Restriction) -> None:
        with self._transactions.writing() as connection:
            _restrict(connection, restriction)

    def lift(self, restrictions: Collection[Restriction]) -> None:
        with self._transactions.writing() as connection:
            for lifted in restrictions:
                _lift(connection, lifted)

    def usage(self) -> dict[str, float]:
        with self._transactions.reading() as connection:
            return connection.scalars(sa.select(ClusterRow.usage)).one()

    def store_usage(self, usage: Mapping[str, float]) -> None:
        with self._transactions.writing() as connection:
            connection.execute(sa.update(ClusterRow).values(usage=dict(usage)))

    def tally(self) -> EventTotals:
        with self._transactions.reading() as connection:
            return from_plain(EventTotals, connection.scalars(sa.select(ClusterRow.tally)).one())


def note_events(connection: sa.Connection, events: Iterable[Mapping[str, Any]]) -> None:
    """What a job's events mean for the whole cluster."""
    for event in events:
        if event.get("kind") == QUARANTINED and not event.get("lifted"):
            _restrict(connection, Restriction(Bar.QUARANTINED, event["node_id"], event["device"], event["message"]))
        elif event.get("kind") in ("fault", "recovered"):
            tally = from_plain(EventTotals, connection.scalars(sa.select(ClusterRow.tally).with_for_update()).one())
            connection.execute(sa.update(ClusterRow).values(tally=dataclasses.asdict(tally.counting([event]))))


def _restrict(connection: sa.Connection, restriction: Restriction) -> None:
    view = connection.scalars(sa.select(ClusterRow.view).with_for_update()).one()  # or two at once would both insert
    machines = {node.id: node.machine for node in from_plain(ClusterView, view).nodes}
    restriction = dataclasses.replace(restriction, machine=machines.get(restriction.node_id, ""))
    _lift(connection, restriction)
    connection.execute(sa.insert(RestrictionRow).values(dataclasses.asdict(restriction)))


def _lift(connection: sa.Connection, restriction: Restriction) -> None:
    connection.execute(sa.delete(RestrictionRow).filter_by(node_id=restriction.node_id, device=restriction.device))
