"""Drills on their way from the service that was asked to the one that leads."""

import dataclasses
from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa

from everstep.service.domain.job_state import Worker
from everstep.service.store.tables import DrillRow
from everstep.service.store.transactions import Transactions
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.link import Drill


class Stage(StrEnum):
    ASKED = "asked"
    TAKEN = "taken"
    INJECTED = "injected"
    MISSED = "missed"
    PARDONED = "pardoned"  # it has lifted a quarantine, and lifts no other


@dataclass(frozen=True)
class DrillOrder:
    number: int
    job_id: str
    kind: Drill
    victim: Worker
    time: float


class DrillOrders:
    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions

    def add(self, job_id: str, kind: Drill, victim: Worker, time: float) -> int:
        row = {"job_id": job_id, "kind": kind, "victim": dataclasses.asdict(victim), "time": time, "stage": Stage.ASKED}
        with self._transactions.writing() as connection:
            return connection.scalars(sa.insert(DrillRow).values(row).returning(DrillRow.number)).one()

    def stage_of(self, number: int) -> Stage:
        with self._transactions.reading() as connection:
            return Stage(connection.scalars(sa.select(DrillRow.stage).filter_by(number=number)).one())

    def at(self, stage: Stage, job_id: str | None = None) -> list[DrillOrder]:
        query = sa.select(DrillRow).filter_by(stage=stage).order_by(DrillRow.number)
        with self._transactions.reading() as connection:
            rows = connection.execute(query.filter_by(job_id=job_id) if job_id else query)
            return [
                DrillOrder(row.number, row.job_id, Drill(row.kind), from_plain(Worker, row.victim), row.time)
                for row in rows
            ]

    def advance(self, number: int, before: Stage, after: Stage) -> bool:
        """False if someone else has moved it on."""
        with self._transactions.writing() as connection:
            change = sa.update(DrillRow).filter_by(number=number, stage=before).values(stage=after)
            return connection.execute(change).rowcount == 1
