"""What an admin has granted a user, which act of a job is checked, and which part of its output is a job's own."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("users", sa.Column("may_read_logs", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("users", sa.Column("shared_logins", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("run_id", sa.String(64)))
    op.add_column("jobs", sa.Column("base_generation", sa.Integer))
    op.add_column("jobs", sa.Column("taken_over_by", sa.String(32)))
    op.add_column("jobs", sa.Column("checked_act", sa.String(32)))
    op.execute(
        "UPDATE jobs SET taken_over_by = (SELECT later.id FROM jobs AS later WHERE later.output_key = jobs.output_key"
        " AND later.started_at > jobs.ended_at ORDER BY later.started_at LIMIT 1) WHERE epoch > 0"
    )
