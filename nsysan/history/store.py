"""The history's tables and queries. A schema change needs a migration and a new `REVISION`."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import sqlalchemy as sa

from nsysan.history.ancestry import Lineage, sort_commits

REVISION = 2
VERSION_TABLE = "nsysan_version"

METADATA = sa.MetaData()

COMMITS = sa.Table(
    "nsysan_commits",
    METADATA,
    # Ids give the commit order wherever `lineage` does not.
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("commit", sa.Text, nullable=False),
    # A sequence number: the highest marks the commit that was last added to.
    sa.Column("turn", sa.Integer, nullable=False, server_default="0"),
    # What git knew of the commit, or null: see ancestry.py.
    sa.Column("lineage", sa.JSON(none_as_null=True)),
    sa.UniqueConstraint("name", "commit", name="nsysan_commits_once"),
)

RUNS = sa.Table(
    "nsysan_runs",
    METADATA,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("commit_id", sa.ForeignKey(COMMITS.c.id, name="nsysan_runs_commit"), nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("added_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("gpu", sa.Text, nullable=False),
    # The step's name. Empty for a run without steps, whose times are those of its window.
    sa.Column("step", sa.Text, nullable=False),
    sa.Column("window", sa.Text, nullable=False),
    sa.Column("step_count", sa.Integer, nullable=False),
    sa.Column("step_ns", sa.BigInteger),
    sa.Column("wall_ns", sa.Double, nullable=False),
    sa.Column("gpu_ns", sa.Double, nullable=False),
    sa.Column("peak_bytes", sa.BigInteger),
    sa.Column("labels", sa.JSON, nullable=False),
    sa.Column("details", sa.JSON, nullable=False),
    # The profiler, its version and its options.
    sa.Column("profiler", sa.Text, nullable=False, server_default=""),
    sa.UniqueConstraint("commit_id", "fingerprint", name="nsysan_runs_once"),
)


_SUMMARY_COLUMNS = [column for column in RUNS.c if column.name not in ("commit_id", "details")]


def register_commit(
    connection: sa.Connection, name: str, commit: str, lineage: Lineage | None
) -> int:
    """Insert `commit` if it is new, mark it as the last one added to, and return its id.

    The caller must hold the write lock.
    """
    known = sa.select(COMMITS.c.id).filter_by(name=name, commit=commit)
    if connection.scalar(known) is None:
        connection.execute(sa.insert(COMMITS).values(name=name, commit=commit, lineage=lineage))
    commit_id: int = connection.execute(known).scalar_one()
    sequence_number = connection.execute(sa.select(sa.func.max(COMMITS.c.turn))).scalar_one() + 1
    connection.execute(sa.update(COMMITS).filter_by(id=commit_id).values(turn=sequence_number))
    return commit_id


def insert_run(connection: sa.Connection, commit_id: int, run: Mapping[str, Any]) -> bool:
    """Insert `run` and return True, or return False if the commit already has that recording."""
    same = sa.select(RUNS.c.id).filter_by(commit_id=commit_id, fingerprint=run["fingerprint"])
    if connection.scalar(same) is not None:
        return False
    connection.execute(sa.insert(RUNS), {**run, "commit_id": commit_id})
    return True


def find_commits_with_recording(
    connection: sa.Connection, name: str, fingerprint: str
) -> list[str]:
    query = (
        sa.select(COMMITS.c.commit)
        .join_from(COMMITS, RUNS)
        .where(COMMITS.c.name == name, RUNS.c.fingerprint == fingerprint)
    )
    return list(connection.scalars(query.order_by(COMMITS.c.id)))


def _read_sorted_commits(connection: sa.Connection, name: str) -> list[str]:
    query = sa.select(COMMITS.c.commit, COMMITS.c.lineage).filter_by(name=name)
    return sort_commits(
        {row.commit: row.lineage for row in connection.execute(query.order_by("id"))}
    )


def read_runs(connection: sa.Connection, name: str) -> pd.DataFrame:
    """Return a history's runs in commit order, without `details`, and with `commit`, `number` and
    `turn`.
    """
    query = sa.select(COMMITS.c.commit, COMMITS.c.turn, *_SUMMARY_COLUMNS).join_from(COMMITS, RUNS)
    runs = _query_frame(connection, query.where(COMMITS.c.name == name))
    runs["number"] = pd.Index(_read_sorted_commits(connection, name)).get_indexer(
        pd.Index(runs["commit"])
    )
    return runs.sort_values(["number", "id"], ignore_index=True)


def read_details(connection: sa.Connection, run_ids: Iterable[int]) -> dict[int, Any]:
    """Map each run's ID to its stored details, as unvalidated JSON values."""
    query = sa.select(RUNS.c.id, RUNS.c.details).where(RUNS.c.id.in_(list(run_ids)))
    return {row.id: row.details for row in connection.execute(query)}


def read_histories(connection: sa.Connection) -> pd.DataFrame:
    """Return one row per `name`, with its counts of `commits` and `runs`, and its
    `newest_commit`.
    """
    commits, runs = sa.func.count(COMMITS.c.id.distinct()), sa.func.count()
    query = sa.select(COMMITS.c.name, commits.label("commits"), runs.label("runs"))
    table = _query_frame(connection, query.join_from(COMMITS, RUNS).group_by(COMMITS.c.name))
    table["newest_commit"] = [_read_sorted_commits(connection, name)[-1] for name in table["name"]]
    return table.sort_values("name", ignore_index=True)


def delete_commits(connection: sa.Connection, name: str, commit: str | None) -> int:
    """Delete `commit`, or all commits if it is None, and return the number of deleted runs."""
    conditions = [COMMITS.c.name == name] + ([] if commit is None else [COMMITS.c.commit == commit])
    ids = sa.select(COMMITS.c.id).where(*conditions)
    deleted = connection.execute(sa.delete(RUNS).where(RUNS.c.commit_id.in_(ids))).rowcount
    connection.execute(sa.delete(COMMITS).where(*conditions))
    return deleted


def _query_frame(connection: sa.Connection, query: sa.Executable) -> pd.DataFrame:
    rows = connection.execute(query)
    return pd.DataFrame(rows.all(), columns=list(rows.keys()))
