"""The steps, events and log of each job."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.events import ROLLED_BACK, Entry, EntryKind
from everstep.service.store.charts import summarise
from everstep.service.store.tables import NoteRow, StepRow, SummaryRow
from everstep.service.store.transactions import Page, page_of


def add_entries(connection: sa.Connection, job: int, entries: Sequence[Entry]) -> None:
    if steps := {entry.record["step"]: entry.record for entry in entries if entry.kind is EntryKind.STEP}:
        # One at a time: a backlog can hold more steps than a statement takes parameters.
        delete = sa.delete(StepRow).where(StepRow.job == job, StepRow.step == sa.bindparam("repeated"))
        connection.execute(delete, [{"repeated": step} for step in steps])
        connection.execute(sa.insert(StepRow), [{"job": job, "step": step, "record": steps[step]} for step in steps])
        summarise(connection, job, min(steps), max(steps))
    for event in (entry.record for entry in entries if entry.record.get("kind") == ROLLED_BACK):
        connection.execute(sa.delete(StepRow).where(StepRow.job == job, StepRow.step > event["step"]))
        connection.execute(sa.delete(SummaryRow).where(SummaryRow.job == job, SummaryRow.last > event["step"]))
    if notes := [entry for entry in entries if entry.kind is not EntryKind.STEP]:
        rows = [{"job": job, "kind": note.kind, "topic": _topic(note), "record": note.record} for note in notes]
        connection.execute(sa.insert(NoteRow), rows)


def read_page(
    connection: sa.Connection,
    job: int,
    kind: EntryKind,
    cursor: int | None,
    limit: int,
    topics: Collection[str],
    newest_first: bool,
) -> Page[dict[str, Any]]:
    if kind is EntryKind.STEP:
        key, query = StepRow.step, sa.select(StepRow.step, StepRow.record).where(StepRow.job == job)
    else:
        key = NoteRow.number
        query = sa.select(key, NoteRow.record).where(NoteRow.job == job, NoteRow.kind == kind)
        query = query.where(NoteRow.topic.in_(topics)) if topics else query
    if cursor is not None:
        query = query.where(key < cursor if newest_first else key > cursor)
    rows = connection.execute(query.order_by(key.desc() if newest_first else key).limit(limit + 1))
    return page_of([(number, record) for number, record in rows], limit)


def _topic(note: Entry) -> str | None:
    topic = note.record.get("kind" if note.kind is EntryKind.EVENT else "rank")
    return None if topic is None else str(topic)
