"""Jobs, their steps, events and logs, and restrictions on nodes."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String(32), nullable=False, unique=True),
        sa.Column("idempotency_key", sa.String(255), unique=True),
        sa.Column("submitted_sha256", sa.String(64), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("wish", sa.String(16), nullable=False),
        sa.Column("state", sa.String(16), nullable=False, index=True),
        sa.Column("status", sa.JSON, nullable=False),
        sa.Column("total_steps", sa.BigInteger),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("has_controller", sa.Boolean, nullable=False),
        sa.Column("journal_cursor", sa.BigInteger, nullable=False),
        sa.Column("transfer_secret", sa.Text, nullable=False),
    )
    op.create_table(
        "steps",
        sa.Column("job", sa.Integer, sa.ForeignKey("jobs.number"), primary_key=True),
        sa.Column("step", sa.BigInteger, primary_key=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_table(
        "notes",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("job", sa.Integer, sa.ForeignKey("jobs.number"), nullable=False),
        sa.Column("kind", sa.String(8), nullable=False),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_index("ix_notes_job_kind", "notes", ["job", "kind", "number"])
    op.create_table(
        "restrictions",
        sa.Column("node_id", sa.String(64), primary_key=True),
        sa.Column("device", sa.String(64), primary_key=True),
        sa.Column("bar", sa.String(16), nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
    )
