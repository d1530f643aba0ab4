"""The database's tables. Each change to them needs a migration."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, Integer, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class JobRow(Base):
    __tablename__ = "jobs"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(String(32), unique=True)
    idempotency_key: Mapped[str | None] = mapped_column(String(255), unique=True)
    submitted_sha256: Mapped[str] = mapped_column(String(64))  # of the spec as it came; a resize changes `spec`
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


class StepRow(Base):
    __tablename__ = "steps"

    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"), primary_key=True)
    step: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    record: Mapped[dict[str, Any]] = mapped_column(JSON)


class NoteRow(Base):
    """An event, or a line of a log."""

    __tablename__ = "notes"
    __table_args__ = (Index("ix_notes_job_kind", "job", "kind", "number"),)

    number: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    job: Mapped[int] = mapped_column(ForeignKey("jobs.number"))
    kind: Mapped[str] = mapped_column(String(8))
    record: Mapped[dict[str, Any]] = mapped_column(JSON)


class RestrictionRow(Base):
    __tablename__ = "restrictions"

    node_id: Mapped[str] = mapped_column(String(64), primary_key=True)
    device: Mapped[str] = mapped_column(String(64), primary_key=True)
    bar: Mapped[str] = mapped_column(String(16))
    reason: Mapped[str] = mapped_column(Text)
