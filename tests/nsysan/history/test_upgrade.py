"""Databases written by version 1.1.0 open without data loss."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

import nsysan
from nsysan.history import database
from tests.nsysan.history.builders import dump_tables, open_connection, write_unmarked_run
from tests.nsysan.history.server import PASSWORD
from tests.resources import FIXTURES, get_fixture_path
from tests.support.builder import get_single_row

SHOWN = json.loads(lzma.decompress((FIXTURES / "history/1.1.0.json.xz").read_bytes()))
"""What 1.1.0 showed for each history of its database."""
TABLES = ("nsysan_commits", "nsysan_runs")


@pytest.fixture
def old(db, tmp_path):
    """The fixture as it is, or its rows on a server with the first schema."""
    file = tmp_path / "history.sqlite"
    file.write_bytes(lzma.decompress((FIXTURES / "history/1.1.0.sqlite.xz").read_bytes()))
    if db != str(file):
        with open_connection(file) as source, open_connection(db) as server:
            config = Config(attributes={"connection": server})
            scripts = Path(database.__file__).with_name("migrations")
            config.set_main_option("script_location", str(scripts))
            command.upgrade(config, "1")
            for name in TABLES:
                table = sa.Table(name, sa.MetaData(), autoload_with=source)
                server.execute(table.insert(), source.execute(table.select()).mappings().all())
                server.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
    return db


def test_every_commit_and_change_is_shown_as_before(old):
    for name in ("train", "fusion", "whole"):
        before, now = SHOWN[name], nsysan.history.show(name, old).to_dict()
        assert (
            now["verdict"] == before["verdict"].replace("most of all", "mainly") or name == "whole"
        )
        for key in ("commits", "changes"):
            for was, row in zip(before[key], now[key], strict=True):
                for column, value in was.items():
                    close = pytest.approx(value) if isinstance(value, float) else value
                    assert row[column] == close, (name, key, column)


def test_an_add_keeps_every_stored_value_and_continues_the_series(old):
    before = dump_tables(old)
    nsysan.history.add("train", [get_fixture_path("train_slow_loader")], "next", old)
    after = dump_tables(old)
    for table in TABLES:
        retained = [row[: len(before[table][0])] for row in sorted(after[table])]
        assert retained[:-1] == [tuple(row) for row in sorted(before[table])]
    result = nsysan.history.show("train", old)
    assert (result.commit, len(result.breaks), result.not_judged()) == ("next", 0, None)


def test_steps_stored_with_another_period_are_rescaled(old, tmp_path):
    assert "2.00×" in SHOWN["unmarked"]["verdict"]
    assert nsysan.history.show("unmarked", old).changes.empty
    nsysan.history.add("unmarked", [write_unmarked_run(tmp_path, slower=1.5)], "c3", old)
    slowdowns = nsysan.history.show("unmarked", old).slowdowns()
    assert slowdowns["ratio"].tolist() == pytest.approx([1.5, 1.5], abs=0.01)


def test_reading_an_older_file_leaves_it_as_it_is(tmp_path):
    db = shutil.copy(FIXTURES / "history/schema_1.sqlite", tmp_path)
    change = get_single_row(nsysan.history.show("train", db).changes)
    assert (change["commit"], change["range"]) == ("clipped_1", "optimizer")
    result = nsysan.compare(
        nsysan.history.baseline("train", db), get_fixture_path("train_slow_loader")
    )
    assert result.gpu_time.verdict == "faster"
    assert Path(db).read_bytes() == (FIXTURES / "history/schema_1.sqlite").read_bytes()


def test_reading_never_migrates_and_needs_only_select(old):
    reader, before, new = old, dump_tables(old), nsysan.load(get_fixture_path("train_slow_loader"))
    if old.startswith("postgresql"):
        with open_connection(old) as connection:
            connection.exec_driver_sql(f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'")
            connection.exec_driver_sql("GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
        reader = old.replace("team:", "reader:")
    for db in (old, reader):
        assert len(nsysan.history.show("train", db).commits) == len(SHOWN["train"]["commits"])
        assert len(nsysan.history.list(db).histories) == len(SHOWN)
        assert nsysan.compare(nsysan.history.baseline("train", db), new).before
    assert dump_tables(old) == before
