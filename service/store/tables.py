"""The database's tables. Each change to them needs a migration."""

import hashlib
from typing import Any

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, Integer, String, Text, false
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from everstep.workers.storage.locations import canonical

_Serial = BigInteger().with_variant(Integer, "sqlite")


class Base(DeclarativeBase):
    pass


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (Index("ix_jobs_owner", "owner", "number"),)

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(String(32), unique=True)
    idempotency_key: Mapped[str | None] = mapped_column(String(255), unique=True)
    submitted_spec: Mapped[dict[str, Any]] = mapped_column(JSON, server_default="{}")  # a resize changes `spec`
    created_at: Mapped[float] = mapped_column(Double)
    spec: Mapped[dict[str, Any]] = mapped_column(JSON)
    wish: Mapped[str] = mapped_column(String(16))
    state: Mapped[str] = mapped_column(String(16), index=True)
    status: Mapped[dict[str, Any]] = mapped_column(JSON)
    total_steps: Mapped[int | None] = mapped_column(BigInteger)
    epoch: Mapped[int]  # of its latest controller
    has_controller: Mapped[bool]
    journal_cursor: Mapped[int] = mapped_column(BigInteger)
    transfer_secret: Mapped[str] = mapped_column(Text)
    owner: Mapped[str] = mapped_column(String(64), server_default="admin")
    # Both are the digest of the output's canonical name. The second is null unless the job is active.
    output_key: Mapped[str | None] = mapped_column(String(64), index=True)
    held_output_key: Mapped[str | None] = mapped_column(String(64), index=True, unique=True)
    queued_at: Mapped[float | None] = mapped_column(Double)  # when it was last resumed
    started_at: Mapped[float | None] = mapped_column(Double)  # when it last got devices
    ended_at: Mapped[float | None] = mapped_column(Double)
    tally: Mapped[dict[str, Any] | None] = mapped_column(JSON)
    acts: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON)
    checked_operation: Mapped[str | None] = mapped_column(String(32))  # the last of `acts` that was checked whole
    # The output's run and its newest generation, when the job last took the output. Null until it first does.
    run_id: Mapped[str | None] = mapped_column(String(64))
    base_generation: Mapped[int | None]
    taken_over_by: Mapped[str | None] = mapped_column(String(32))  # the next job that took its output
    stop: Mapped[dict[str, Any] | None] = mapped_column(JSON)  # who or what has set `wish`
    stopped_at: Mapped[float | None] = mapped_column(Double, index=True)  # while it is stopped with nobody having asked
    follow_ups: Mapped[int] = mapped_column(server_default="0", index=True)  # news that the leader has yet to act on
    unlogged_scores: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON)  # which its trackers still lack


class NeededStepRow(Base):
    """A checkpoint in another output that a job needs."""

    __tablename__ = "needed_steps"

    output_key: Mapped[str] = mapped_column(String(64), primary_key=True)
    step: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)


class StepRow(Base):
    __tablename__ = "steps"

    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)
    step: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    record: Mapped[dict[str, Any]] = mapped_column(JSON)


class SummaryRow(Base):
    """A run of `span` steps that ends with step `last`, for charts."""

    __tablename__ = "summaries"

    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)
    span: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    last: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    point: Mapped[dict[str, Any]] = mapped_column(JSON)


class NoteRow(Base):
    """An event, or a line of a log."""

    __tablename__ = "notes"
    __table_args__ = (
        Index("ix_notes_job_kind", "job", "kind", "number"),
        Index("ix_notes_topic", "job", "kind", "topic", "number"),
    )

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"))
    kind: Mapped[str] = mapped_column(String(8))
    topic: Mapped[str | None] = mapped_column(String(32))  # an event's kind, or a line's rank
    record: Mapped[dict[str, Any]] = mapped_column(JSON)


class RestrictionRow(Base):
    __tablename__ = "restrictions"

    node_id: Mapped[str] = mapped_column(String(64), primary_key=True)
    device: Mapped[str] = mapped_column(String(64), primary_key=True)
    bar: Mapped[str] = mapped_column(String(16))
    reason: Mapped[str] = mapped_column(Text)
    machine: Mapped[str] = mapped_column(Text, server_default="")


class NodeEventRow(Base):
    """An entry in the history of a node or a device."""

    __tablename__ = "node_events"
    __table_args__ = (Index("ix_node_events_status", "status", "time"),)

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    time: Mapped[float] = mapped_column(Double)
    kind: Mapped[str] = mapped_column(String(16))
    node_id: Mapped[str] = mapped_column(String(64), index=True)
    device: Mapped[str] = mapped_column(String(64), index=True)
    machine: Mapped[str] = mapped_column(Text, index=True)
    status: Mapped[str | None] = mapped_column(String(16))  # of a strike or a retest
    job_id: Mapped[str | None] = mapped_column(String(32))
    record: Mapped[dict[str, Any]] = mapped_column(JSON)


class ClusterRow(Base):
    """The one row in which the leader tells the other services what it sees."""

    __tablename__ = "cluster"

    id: Mapped[int] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(BigInteger)  # of `view`
    view: Mapped[dict[str, Any]] = mapped_column(JSON)
    usage: Mapped[dict[str, float]] = mapped_column(JSON)
    tally: Mapped[dict[str, Any]] = mapped_column(JSON)


class LeadRow(Base):
    """The one row that says which service leads."""

    __tablename__ = "lead"

    id: Mapped[int] = mapped_column(primary_key=True)
    term: Mapped[int] = mapped_column(BigInteger)
    beat: Mapped[int] = mapped_column(BigInteger)
    holder: Mapped[str] = mapped_column(Text)


class DrillRow(Base):
    __tablename__ = "drills"

    number: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(String(32), index=True)
    kind: Mapped[str] = mapped_column(String(16))
    victim: Mapped[dict[str, Any]] = mapped_column(JSON)
    time: Mapped[float] = mapped_column(Double)
    stage: Mapped[str] = mapped_column(String(16), index=True)
    generation: Mapped[int | None]  # of the victim


class DeliveryRow(Base):
    """A webhook's message that has not arrived yet."""

    __tablename__ = "deliveries"

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    address_key: Mapped[str] = mapped_column(String(64), index=True)  # a digest, as an address may hold a secret
    message: Mapped[dict[str, Any]] = mapped_column(JSON)


class UserRow(Base):
    __tablename__ = "users"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    role: Mapped[str] = mapped_column(String(16))
    max_devices: Mapped[int | None]
    max_priority: Mapped[int | None]
    max_upload_bytes: Mapped[int | None] = mapped_column(BigInteger)
    may_run_code: Mapped[bool]
    may_read_logs: Mapped[bool] = mapped_column(server_default=false())
    shared_logins: Mapped[list[str]] = mapped_column(JSON, server_default="[]")


class TokenRow(Base):
    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64), unique=True)
    user: Mapped[str] = mapped_column("user_name", ForeignKey("users.name"))
    created_at: Mapped[float] = mapped_column(Double)


class LoginRow(Base):
    """A browser's cookie, which is worth as much as the token that it was given for."""

    __tablename__ = "logins"

    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    token_sha256: Mapped[str] = mapped_column(String(64))
    expires_at: Mapped[float] = mapped_column(Double)


class SecretRow(Base):
    __tablename__ = "secrets"

    user: Mapped[str] = mapped_column("user_name", ForeignKey("users.name"), primary_key=True)
    name: Mapped[str] = mapped_column(String(128), primary_key=True)
    sealed: Mapped[str] = mapped_column(Text)
    updated_at: Mapped[float] = mapped_column(Double)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def output_key(output: str) -> str:
    return digest(canonical(output))
