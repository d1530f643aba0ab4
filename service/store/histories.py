"""The steps, events and log of each job. Webhooks' messages are stored with their events, so a crash loses none."""

import dataclasses
import itertools
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.events import NO_SCORES, ROLLED_BACK, SCORES, Entry, EntryKind, SavedStep, Scores
from everstep.service.domain.privacy import public_event
from everstep.service.store.charts import chart, summarise
from everstep.service.store.tables import DeliveryRow, NoteRow, StepRow, SummaryRow, digest
from everstep.service.store.transactions import Transactions

POINTS_OF_A_BRANCH = 300


def add_entries(connection: sa.Connection, job: int, entries: Sequence[Entry]) -> None:
    """A rollback abandons the steps that were told before it, and none that follow it."""
    for is_rollback, run in itertools.groupby(entries, lambda entry: entry.record.get("kind") == ROLLED_BACK):
        _add(connection, job, [_abandon(connection, job, entry) if is_rollback else entry for entry in run])


def add_scores(connection: sa.Connection, job: int, scores: Scores) -> None:
    of_step = StepRow.job == job, StepRow.step == scores.step
    if record := connection.scalar(sa.select(StepRow.record).where(*of_step)):
        scored = record | {SCORES: record.get(SCORES, {}) | scores.values}
        connection.execute(sa.update(StepRow).where(*of_step).values(record=scored))
        summarise(connection, job, scores.step, scores.step)


def find_saved(connection: sa.Connection, job: int, step: int) -> SavedStep | None:
    """The job's last checkpoint of that step."""
    query = sa.select(NoteRow.record).filter_by(job=job, kind=EntryKind.EVENT, topic="checkpoint")
    query = query.where(NoteRow.record["step"].as_float() == step).order_by(NoteRow.number.desc()).limit(1)
    event = connection.scalar(query)
    return SavedStep(step, event["time"], event["seconds"]) if event else None


def _abandon(connection: sa.Connection, job: int, rollback: Entry) -> Entry:
    """Removes the later steps, and returns the event with their curves."""
    step = rollback.record["step"]
    branch = chart(connection, job, step + 1, None, POINTS_OF_A_BRANCH)
    connection.execute(sa.delete(StepRow).where(StepRow.job == job, StepRow.step > step))
    connection.execute(sa.delete(SummaryRow).where(SummaryRow.job == job, SummaryRow.last > step))
    return dataclasses.replace(rollback, record={"abandoned": branch} | rollback.record)


def _add(connection: sa.Connection, job: int, entries: Sequence[Entry]) -> None:
    if steps := {entry.record["step"]: entry.record for entry in entries if entry.kind is EntryKind.STEP}:
        # One at a time: a backlog can hold more steps than a statement takes parameters.
        delete = sa.delete(StepRow).where(StepRow.job == job, StepRow.step == sa.bindparam("repeated"))
        connection.execute(delete, [{"repeated": step} for step in steps])
        connection.execute(sa.insert(StepRow), [{"job": job, "step": step, "record": steps[step]} for step in steps])
        summarise(connection, job, min(steps), max(steps))
    if notes := [entry for entry in entries if entry.kind is not EntryKind.STEP]:
        rows = [{"job": job, "kind": note.kind, "topic": _topic(note), "record": note.record} for note in notes]
        connection.execute(sa.insert(NoteRow), rows)


def _topic(note: Entry) -> str | None:
    topic = note.record.get("kind" if note.kind is EntryKind.EVENT else "rank")
    return None if topic is None else str(topic)


_ANNOUNCED = ("fault", "quarantined", "succeeded", "failed", "cancelled")
_OF_CHECKPOINTS = ("checkpoint", SCORES, NO_SCORES)


class Deliveries:
    def __init__(self, transactions: Transactions, addresses: Collection[str], announces_checkpoints: bool) -> None:
        self._transactions = transactions
        self._kinds = _ANNOUNCED + _OF_CHECKPOINTS * announces_checkpoints
        self.addresses = addresses

    def add(self, connection: sa.Connection, job: Mapping[str, str], events: Iterable[Mapping[str, Any]]) -> None:
        for event in (
            public_event(event) for event in events if event.get("kind") in self._kinds or event.get("unasked")
        ):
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
        rows = self._transactions.rows(query.order_by(DeliveryRow.number).limit(1))
        return (rows[0].number, rows[0].message) if rows else None

    def remove(self, number: int) -> None:
        self._transactions.write(sa.delete(DeliveryRow).filter_by(number=number))
