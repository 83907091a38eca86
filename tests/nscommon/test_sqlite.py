"""Databases that a user's script has edited, or that another program is writing."""

import os
import shutil
import sqlite3
from concurrent.futures import wait
from contextlib import closing

import pandas as pd
import pytest

import nsysan
from nscommon.io import sqlite
from nscommon.io.files import InputFile
from nscommon.io.sqlite import NULL, Database
from tests.resources import edit_fixture, unpack_fixture
from tests.support.builder import CUPTI, get_single_row

KERNEL, MEMCPY, RUNTIME = (CUPTI + name for name in ("KERNEL", "MEMCPY", "RUNTIME"))
BUSY_NS = 180_056_403
"""Of the fixture `idle`."""


def replace_with_view(table):
    return f"ALTER TABLE {table} RENAME TO raw_{table}; CREATE VIEW {table} AS SELECT * FROM raw_{table};"  # noqa: E501


def rename_to_lower_case(table):
    return f"ALTER TABLE {table} RENAME TO t; ALTER TABLE t RENAME TO {table.lower()};"


def remove_rowid(table):
    columns = "start, `end`, deviceId, streamId, globalPid, correlationId"
    return (
        f"CREATE TABLE t ({columns}, PRIMARY KEY (`end`, correlationId)) WITHOUT ROWID;"
        f"INSERT INTO t SELECT {columns} FROM {table};"
        f"DROP TABLE {table}; ALTER TABLE t RENAME TO {table};"
    )


def get_busy_ns(profile):
    return get_single_row(nsysan.utilization(profile).devices)["busy_ns"]


def create_database(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)
    return path


@pytest.mark.parametrize(
    "sql",
    [
        "".join(map(replace_with_view, [MEMCPY, RUNTIME, "StringIds"])),
        "".join(map(rename_to_lower_case, [MEMCPY, RUNTIME, "StringIds"])),
        f"ALTER TABLE {KERNEL} RENAME start TO START; ALTER TABLE {KERNEL} RENAME globalPid TO globalpid",  # noqa: E501
        remove_rowid(KERNEL) + remove_rowid(MEMCPY),
    ],
    ids=["view", "lower_case_table", "column_case", "without_rowid"],
)
def test_an_equivalent_schema_gives_the_same_result(tmp_path, sql):
    device = get_single_row(nsysan.utilization(edit_fixture("idle", tmp_path, sql)).devices)
    assert (device["busy_ns"], device["window_ns"]) == (BUSY_NS, 509_091_790)


def test_columns_of_a_view_stay_aligned_when_an_index_covers_one(tmp_path):
    path = create_database(
        tmp_path / "db",
        "CREATE TABLE raw (a, b, c); INSERT INTO raw VALUES (2, 20, 0), (1, 10, 0);"
        "CREATE INDEX by_a ON raw (a); CREATE VIEW t AS SELECT a, b FROM raw",
    )
    database = Database(InputFile(path))
    a, b = (database.read_columns("t", [name])[0][name] for name in "ab")
    assert (b == 10 * a).all()


def test_an_endless_view_is_refused(tmp_path):
    path = create_database(
        tmp_path / "db",
        "CREATE VIEW t AS WITH r(a) AS (SELECT 1 UNION ALL SELECT a FROM r) SELECT a FROM r",
    )
    with pytest.raises(nsysan.UnreadableInput):
        Database(InputFile(path)).read_rows("t", a=int)


def test_a_float_value_does_not_round_the_integers_in_its_column(tmp_path):
    epoch_ns = 1_700_000_000_000_000_001
    path = create_database(
        tmp_path / "db",
        f"CREATE TABLE t (a); INSERT INTO t VALUES ({epoch_ns}), (2.0), (NULL), ({epoch_ns + 2})",
    )
    integers, _ = Database(InputFile(path)).read_columns("t", ["a"])
    assert integers["a"].tolist() == [epoch_ns, 2, NULL, epoch_ns + 2]


def test_primary_keys_generated_columns_and_a_row_limit_are_supported(tmp_path):
    path = create_database(
        tmp_path / "db",
        "CREATE TABLE t (a INTEGER PRIMARY KEY, b AS (a + 1)); INSERT INTO t VALUES (1), (2), (3);"
        "ALTER TABLE t ADD COLUMN c DEFAULT 4",
    )
    integers, _ = Database(InputFile(path)).read_columns("t", list("abc"), row_limit=2)
    assert pd.DataFrame(integers).to_numpy().tolist() == [[1, 2, 4], [2, 3, 4]]


def test_a_zeroed_page_is_reported(tmp_path):
    rows = ",".join(f"({number})" for number in range(400))
    sql = f"PRAGMA page_size = 512; CREATE TABLE t (a); INSERT INTO t VALUES {rows}"
    data = create_database(tmp_path / "db", sql).read_bytes()
    (tmp_path / "db").write_bytes(data[:2048] + bytes(512) + data[2560:])
    with pytest.raises(nsysan.UnreadableInput, match="damaged database"):
        Database(InputFile(tmp_path / "db")).read_columns("t", ["a"])


def test_a_wal_commit_after_load_is_not_visible(tmp_path):
    path = unpack_fixture("idle", tmp_path)
    with closing(sqlite3.connect(path)) as writer:
        writer.executescript("PRAGMA journal_mode = wal; UPDATE NVTX_EVENTS SET text = 'before'")
        profile = nsysan.load(path)
        writer.executescript(f"DELETE FROM {MEMCPY}; UPDATE NVTX_EVENTS SET text = 'after'")
        assert (get_busy_ns(profile), set(profile.ranges["name"])) == (BUSY_NS, {"before"})


@pytest.mark.parametrize(
    ("suffix", "sql", "expected_name"),
    [
        ("-journal", f"PRAGMA cache_size = 1; BEGIN; DELETE FROM {KERNEL} WHERE rowid % 2", "a"),
        ("-wal", "PRAGMA journal_mode = wal; UPDATE NVTX_EVENTS SET text = 'b'", "b"),
    ],
)
def test_a_crashed_writers_last_commit_is_read_and_nothing_is_written(
    tmp_path, suffix, sql, expected_name
):
    path = edit_fixture("idle", tmp_path, "UPDATE NVTX_EVENTS SET text = 'a'")
    (crashed := tmp_path / "crashed").mkdir()
    with closing(sqlite3.connect(path, autocommit=True)) as writer:
        writer.executescript(sql)
        for name in (path, f"{path}{suffix}"):
            shutil.copy(name, crashed)
    before = {file: file.read_bytes() for file in crashed.iterdir()}
    profile = nsysan.load(crashed / path.name)
    assert (get_busy_ns(profile), set(profile.ranges["name"])) == (BUSY_NS, {expected_name})
    assert {file: file.read_bytes() for file in crashed.iterdir()} == before


@pytest.mark.parametrize("columns", [["b", "a"], ["a", "c"]], ids=["covered", "not_covered"])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_prefetch_gives_the_same_rows_as_a_plain_read(tmp_path, monkeypatch, columns, is_changed):
    monkeypatch.setattr("nscommon.io.sqlite._ROWS_PER_READ", 8)
    monkeypatch.setattr("nscommon.io.sqlite._MAX_PREFETCHED_RANGES", 3)
    expected = pd.DataFrame({"a": range(50), "b": range(50, 100), "c": 7})
    with closing(sqlite3.connect(path := tmp_path / "db")) as connection:
        expected.to_sql("t", connection, index=False)
    os.utime(path, (1e9, 1e9))
    Database(InputFile(path)).prefetch_columns("t", ["a", "b", "absent"])
    wait([query for _, queries in sqlite._prefetches.values() for query in queries.values()])
    if is_changed:
        create_database(path, "UPDATE t SET a = -a")
        expected["a"] *= -1
    integers, _ = Database(InputFile(path)).read_columns("t", columns)
    pd.testing.assert_frame_equal(pd.DataFrame(integers), expected[columns])


def test_a_command_reads_prefetched_kernels_without_a_second_query(run, tmp_path, monkeypatch):
    monkeypatch.setattr("nscommon.io.sqlite._ROWS_PER_READ", 512)
    monkeypatch.setattr("nsysan.importers.loader._MIN_PREFETCH_BYTES", 0)
    monkeypatch.setattr(sqlite, "_prefetches", {})
    taken, take = [], Database._take_prefetched

    def wait_and_take(database, table, *arguments):
        wait([query for _, queries in sqlite._prefetches.values() for query in queries.values()])
        queries = take(database, table, *arguments)
        taken.extend([table] * bool(queries))
        return queries

    monkeypatch.setattr(Database, "_take_prefetched", wait_and_take)
    result = run("nsysan", "idle", unpack_fixture("idle", tmp_path), "--format", "json").json
    assert ({KERNEL, RUNTIME} <= set(taken), sqlite._prefetches) == (True, {})
    assert result["devices"][0]["idle_ns"] == 509_091_790 - BUSY_NS
