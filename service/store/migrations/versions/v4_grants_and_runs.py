"""Users' grants; a job's submitted spec, checked operation, part of its output, and follow-ups; nodes' histories."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("users", sa.Column("may_read_logs", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("users", sa.Column("shared_logins", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("users", sa.Column("max_upload_bytes", sa.BigInteger))
    op.add_column("jobs", sa.Column("run_id", sa.String(64)))
    op.add_column("jobs", sa.Column("base_generation", sa.Integer))
    op.add_column("jobs", sa.Column("taken_over_by", sa.String(32)))
    op.add_column("jobs", sa.Column("checked_operation", sa.String(32)))
    op.add_column("jobs", sa.Column("submitted_spec", sa.JSON, nullable=False, server_default="{}"))
    op.execute("UPDATE jobs SET submitted_spec = spec WHERE idempotency_key IS NOT NULL")
    op.drop_column("jobs", "submitted_sha256")
    op.execute(
        "UPDATE jobs SET taken_over_by = (SELECT later.id FROM jobs AS later WHERE later.output_key = jobs.output_key"
        " AND later.started_at > jobs.ended_at ORDER BY later.started_at LIMIT 1) WHERE epoch > 0"
    )
    cluster = sa.table("cluster", sa.column("view", sa.JSON))
    for view in op.get_bind().scalars(sa.select(cluster.c.view)).all():
        for node in view.get("nodes", ()):
            node["matmul_flops"] = node.pop("product_flops", None)
        op.execute(cluster.update().values(view=view))
    op.add_column("jobs", sa.Column("stop", sa.JSON))
    op.add_column("jobs", sa.Column("stopped_at", sa.Double))
    op.create_index("ix_jobs_stopped_at", "jobs", ["stopped_at"])
    op.add_column("jobs", sa.Column("follow_ups", sa.Integer, nullable=False, server_default="0"))
    op.create_index("ix_jobs_follow_ups", "jobs", ["follow_ups"])
    op.add_column("jobs", sa.Column("unlogged_scores", sa.JSON))
    op.create_table(
        "needed_steps",
        sa.Column("output_key", sa.String(64), primary_key=True),
        sa.Column("step", sa.BigInteger, primary_key=True),
        sa.Column("job", sa.Integer, sa.ForeignKey("jobs.number"), primary_key=True),
    )
    op.add_column("drills", sa.Column("generation", sa.Integer))
    op.create_table(
        "node_events",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("node_id", sa.String(64), nullable=False, index=True),
        sa.Column("device", sa.String(64), nullable=False, index=True),
        sa.Column("machine", sa.Text, nullable=False, index=True),
        sa.Column("status", sa.String(16)),
        sa.Column("job_id", sa.String(32)),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_index("ix_node_events_status", "node_events", ["status", "time"])
