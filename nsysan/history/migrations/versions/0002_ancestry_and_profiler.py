"""Add a commit's sequence number and lineage, and a run's profiler."""

import sqlalchemy as sa
from alembic import op

from nscommon.render.escape import escape_control_characters
from nsysan.history.summary import format_profiler

revision = "2"
down_revision = "1"


def upgrade() -> None:
    sequence_number = sa.Column("turn", sa.Integer, nullable=False, server_default="0")
    op.add_column("nsysan_commits", sequence_number)
    op.add_column("nsysan_commits", sa.Column("lineage", sa.JSON))
    op.add_column("nsysan_runs", sa.Column("profiler", sa.Text, nullable=False, server_default=""))
    op.execute(
        "UPDATE nsysan_commits SET turn = "
        "(SELECT coalesce(max(id), 0) FROM nsysan_runs WHERE commit_id = nsysan_commits.id)"
    )
    runs = sa.table(
        "nsysan_runs", sa.column("id"), sa.column("details", sa.JSON), sa.column("profiler")
    )
    connection = op.get_bind()
    for run_id, settings in connection.execute(
        sa.select(runs.c.id, runs.c.details["settings"])
    ).all():
        # A corrupt run has no settings. It is reported when it is read.
        name = (
            escape_control_characters(format_profiler(settings))
            if isinstance(settings, dict)
            else ""
        )
        connection.execute(sa.update(runs).where(runs.c.id == run_id).values(profiler=name))
