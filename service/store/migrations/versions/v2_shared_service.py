"""Users, their tokens and secrets; the lead, and what services tell each other; summaries for charts."""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_ACTIVE = ("queued", "starting", "running", "recovering")
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _add_access()
    _add_coordination()
    _extend_histories()
    _extend_jobs()


def _add_access() -> None:
    users = op.create_table(
        "users",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("max_devices", sa.Integer),
        sa.Column("max_priority", sa.Integer),
        sa.Column("may_run_code", sa.Boolean, nullable=False),
    )
    op.bulk_insert(users, [{"name": "admin", "role": "admin", "may_run_code": True}])
    op.create_table(
        "tokens",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("sha256", sa.String(64), nullable=False, unique=True),
        sa.Column("user_name", sa.String(64), sa.ForeignKey("users.name"), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_table(
        "logins",
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("token_sha256", sa.String(64), nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "secrets",
        sa.Column("user_name", sa.String(64), sa.ForeignKey("users.name"), primary_key=True),
        sa.Column("name", sa.String(128), primary_key=True),
        sa.Column("sealed", sa.Text, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
    )


def _add_coordination() -> None:
    op.add_column("restrictions", sa.Column("machine", sa.Text, nullable=False, server_default=""))
    cluster = op.create_table(
        "cluster",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("view", sa.JSON, nullable=False),
        sa.Column("usage", sa.JSON, nullable=False),
        sa.Column("tally", sa.JSON, nullable=False),
    )
    op.bulk_insert(cluster, [{"id": 1, "version": 0, "view": {}, "usage": {}, "tally": {}}])
    lead = op.create_table(
        "lead",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("term", sa.BigInteger, nullable=False),
        sa.Column("beat", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text, nullable=False),
    )
    op.bulk_insert(lead, [{"id": 1, "term": 0, "beat": 0, "holder": ""}])
    op.create_table(
        "drills",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.String(32), nullable=False, index=True),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("victim", sa.JSON, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("stage", sa.String(16), nullable=False, index=True),
    )
    op.create_table(
        "deliveries",
        sa.Column("number", _Serial, primary_key=True),
        sa.Column("address_key", sa.String(64), nullable=False, index=True),
        sa.Column("message", sa.JSON, nullable=False),
    )


def _extend_histories() -> None:
    op.add_column("notes", sa.Column("topic", sa.String(32)))
    notes = sa.table("notes", sa.column("kind"), sa.column("topic"), sa.column("record", sa.JSON))
    for kind, field in (("event", "kind"), ("log", "rank")):
        topic = sa.cast(notes.c.record[field].as_string(), sa.String(32))
        op.execute(notes.update().where(notes.c.kind == kind).values(topic=topic))
    op.create_index("ix_notes_topic", "notes", ["job", "kind", "topic", "number"])
    summaries = op.create_table(
        "summaries",
        sa.Column("job", sa.Integer, sa.ForeignKey("jobs.number"), primary_key=True),
        sa.Column("span", sa.BigInteger, primary_key=True),
        sa.Column("last", sa.BigInteger, primary_key=True),
        sa.Column("point", sa.JSON, nullable=False),
    )
    steps = sa.table("steps", sa.column("job"), sa.column("step"), sa.column("record", sa.JSON))
    for job in op.get_bind().scalars(sa.select(steps.c.job).distinct()).all():
        records = (
            op.get_bind().scalars(sa.select(steps.c.record).where(steps.c.job == job).order_by(steps.c.step)).all()
        )
        span = 4
        while span <= records[-1]["step"]:
            groups = itertools.groupby(records, lambda record, span=span: -(-record["step"] // span) * span)  # type: ignore[misc]
            rows = [{"job": job, "span": span, "last": last, "point": _point(list(own))} for last, own in groups]
            op.bulk_insert(summaries, [row for row in rows if row["last"] <= records[-1]["step"]])
            span *= 4


def _point(records: list[dict[str, Any]]) -> dict[str, Any]:
    curves = {name: [one[name] for one in records if one.get(name) is not None] for name in ("loss", "grad_norm", "lr")}
    curves["tokens_per_second"] = [one["tokens"] / one["seconds"] for one in records if one.get("seconds")]
    extremes = {name: [min(own), sum(own) / len(own), max(own)] for name, own in curves.items() if own}
    return {"step": records[-1]["step"], "steps": len(records), "time": records[-1].get("time"), "curves": extremes}


def _totals(events: Sequence[dict[str, Any]]) -> dict[str, Any]:
    pauses = [event["seconds"] for event in events if event["kind"] == "recovered"]
    saved = [{key: one[key] for key in ("step", "time", "seconds")} for one in events if one["kind"] == "checkpoint"]
    faults = Counter(event["cause"] for event in events if event["kind"] == "fault")
    last = saved[-1] if saved else None
    return {"faults": faults, "recoveries": len(pauses), "recovery_seconds": sum(pauses), "checkpoint": last}


def _extend_jobs() -> None:
    op.add_column("jobs", sa.Column("owner", sa.String(64), nullable=False, server_default="admin"))
    for name in ("output_key", "held_output_key"):
        op.add_column("jobs", sa.Column(name, sa.String(64)))
    for name in ("queued_at", "started_at", "ended_at"):
        op.add_column("jobs", sa.Column(name, sa.Double))
    op.add_column("jobs", sa.Column("tally", sa.JSON))
    plain = [sa.column("number", sa.Integer), sa.column("state"), sa.column("output_key"), sa.column("held_output_key")]
    jobs = sa.table("jobs", *plain, sa.column("spec", sa.JSON), sa.column("tally", sa.JSON))
    notes = sa.table("notes", sa.column("number"), sa.column("job"), sa.column("kind"), sa.column("record", sa.JSON))
    connection, held = op.get_bind(), set[str]()
    for number, state, spec in connection.execute(sa.select(jobs.c.number, jobs.c.state, jobs.c.spec)).all():
        events = sa.select(notes.c.record).where(notes.c.job == number, notes.c.kind == "event")
        key = hashlib.sha256(os.path.realpath(spec["output"]).encode(errors="surrogatepass")).hexdigest()
        values = {"output_key": key, "tally": _totals(connection.scalars(events.order_by(notes.c.number)).all())}
        if state in _ACTIVE and key not in held:
            values["held_output_key"] = key
            held.add(key)
        connection.execute(jobs.update().where(jobs.c.number == number).values(values))
    op.create_index("ix_jobs_owner", "jobs", ["owner", "number"])
    op.create_index("ix_jobs_output_key", "jobs", ["output_key"])
    op.create_index("ix_jobs_held_output_key", "jobs", ["held_output_key"], unique=True)
