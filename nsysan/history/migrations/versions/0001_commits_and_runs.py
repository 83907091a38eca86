"""Commits and their runs."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "nsysan_commits",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("commit", sa.Text, nullable=False),
        sa.UniqueConstraint("name", "commit", name="nsysan_commits_once"),
    )
    op.create_table(
        "nsysan_runs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("commit_id", sa.Integer, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("added_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("gpu", sa.Text, nullable=False),
        sa.Column("step", sa.Text, nullable=False),
        sa.Column("window", sa.Text, nullable=False),
        sa.Column("step_count", sa.Integer, nullable=False),
        sa.Column("step_ns", sa.BigInteger),
        sa.Column("wall_ns", sa.Double, nullable=False),
        sa.Column("gpu_ns", sa.Double, nullable=False),
        sa.Column("peak_bytes", sa.BigInteger),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sa.ForeignKeyConstraint(["commit_id"], ["nsysan_commits.id"], name="nsysan_runs_commit"),
        sa.UniqueConstraint("commit_id", "fingerprint", name="nsysan_runs_once"),
    )
