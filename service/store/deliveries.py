"""Webhooks' messages. They are stored with the events that they tell of, so that none is lost in a crash."""

import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.privacy import public_event
from everstep.service.store.tables import DeliveryRow, digest
from everstep.service.store.transactions import Transactions

_ANNOUNCED = ("fault", "quarantined", "succeeded", "failed", "cancelled")


class Deliveries:
    def __init__(self, transactions: Transactions, addresses: Collection[str]) -> None:
        self._transactions = transactions
        self.addresses = addresses

    def add(self, connection: sa.Connection, job: Mapping[str, str], events: Iterable[Mapping[str, Any]]) -> None:
        for event in (public_event(event) for event in events if event.get("kind") in _ANNOUNCED):
            message = {
                "version": 1,
                "id": uuid.uuid4().hex,
                "text": f"{job['name']} ({job['id']}), {event['kind']}: {event['message']}",
                "job": job,
                "event": event,
            }
            for address in self.addresses:
                connection.execute(sa.insert(DeliveryRow).values(address_key=digest(address), message=message))

    def oldest(self, address: str) -> tuple[int, dict[str, Any]] | None:
        query = sa.select(DeliveryRow.number, DeliveryRow.message).filter_by(address_key=digest(address))
        with self._transactions.reading() as connection:
            row = connection.execute(query.order_by(DeliveryRow.number).limit(1)).first()
            return (row.number, row.message) if row else None

    def remove(self, number: int) -> None:
        with self._transactions.writing() as connection:
            connection.execute(sa.delete(DeliveryRow).filter_by(number=number))
