"""What is stored, and what happens when a database is locked, foreign or unreachable."""

import gzip
import re
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import nsysan
from nsysan.history.store import METADATA, VERSION_TABLE
from tests import sweeps
from tests.nsysan.history.builders import (
    add_commits,
    dump_tables,
    open_connection,
    write_marked_run,
)
from tests.nsysan.history.server import PASSWORD
from tests.nsysan.model.test_lost import add_kernel_loop
from tests.product.hostile import HOSTILE, write_hostile_profile
from tests.product.test_text_stays_text import CANARY, parse_tags
from tests.resources import FIXTURES, get_fixture_path, require_package, unpack_fixture
from tests.support.builder import NsysTrace, get_single_row, list_warning_codes

pytestmark = pytest.mark.slow


@pytest.fixture
def history(run, db):
    return lambda *arguments: run("nsysan", "history", *arguments, "--db", db)


def list_commits(db):
    table = nsysan.history.show("bench", db).commits
    return list(zip(table["commit"], table["runs"], strict=True))


def test_commits_keep_the_order_in_which_they_were_first_added(db, tmp_path):
    for number, commit in enumerate("zazm"):
        nsysan.history.add("bench", [write_marked_run(tmp_path, start=number)], commit, db)
    assert list_commits(db) == [("z", 2), ("a", 1), ("m", 1)]


def test_a_compressed_copy_of_a_run_is_stored_once(db, tmp_path):
    plain, packed = write_marked_run(tmp_path), tmp_path / "copy.sqlite.gz"
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    assert nsysan.history.add("bench", [plain, packed], "a", db).runs["stored"].sum() == 1
    assert not get_single_row(nsysan.history.add("bench", [plain], "a", db).runs)["stored"]
    assert list_commits(db) == [("a", 1)]
    assert "repeated_recording" in list_warning_codes(nsysan.history.add("bench", [plain], "b", db))


def test_list_and_remove(history, db, tmp_path):
    assert history("list", "--format", "json").json["histories"] == []
    for name, commit in [("bench", "a" * 40), ("bench", "b" * 40), ("other", "a" * 40)]:
        history(
            "add", name, write_marked_run(tmp_path), "--commit", commit, "--label", "branch=main"
        )
    assert nsysan.history.show("other", db).commits["labels"][0] == {"branch": "main"}
    for unclear in ("", "a", "c" * 7):
        history("remove", "bench", "--commit", unclear).assert_fails(2, "names no commit")
    assert history("remove", "bench", "--commit", "a" * 7).code == 0
    assert list_commits(db) == [("b" * 40, 1)]
    left = history("remove", "bench", "--format", "json").json
    assert (left["removed_runs"], [row["name"] for row in left["histories"]]) == (1, ["other"])
    history("show", "bench").assert_fails(3, "no history named 'bench'", "It has: 'other'")


def test_the_defaults_are_head_and_a_file_at_the_repository_root(run, tmp_path, monkeypatch):
    profile = write_marked_run(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    run("nsysan", "history", "add", "bench", profile).assert_fails(2, "Pass --commit")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["commit", "-qm", "First", "--allow-empty"], ["tag", "v1"]):
        subprocess.run([*git, *arguments], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    assert run("nsysan", "history", "add", "bench", profile).code == 0
    assert list_commits(tmp_path / ".nsysan-history.sqlite") == [(head, 1)]


def test_the_environment_names_the_database(db, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSAN_HISTORY", db)
    nsysan.history.add("bench", [write_marked_run(tmp_path)], "a")
    assert len(dump_tables(db)["nsysan_runs"]) == 1


@pytest.mark.sweep(1)
def test_nothing_private_is_stored(db, tmp_path, with_review):
    profile = unpack_fixture("capture_range", tmp_path).rename(tmp_path / "secret-project.sqlite")
    assert CANARY.encode() in profile.read_bytes()
    nsysan.history.add("bench", [profile, FIXTURES / "kineto/leak.json.gz"], "a", db)
    stored = str(dump_tables(db))
    assert "NVIDIA H200" in stored
    for private in (CANARY, "secret-project", str(tmp_path), "planted", "leak.json"):
        assert private not in stored


@pytest.mark.sweep(1)
def test_peak_memory_and_findings_are_stored(db, tmp_path, with_review):
    nsysan.history.add("bench", [get_fixture_path("leak")], "a", db)
    peak = get_single_row(nsysan.history.show("bench", db).commits)["peak_bytes"]
    assert (
        peak
        == get_single_row(nsysan.memory(get_fixture_path("leak")).devices)["peak_bytes"]
        > 2**31
    )
    nsysan.history.add("bench", [write_marked_run(tmp_path, load_us=3000)], "b", db)
    assert re.search("code.: .host_code", str(dump_tables(db)["nsysan_runs"]))


@pytest.mark.parametrize("form", ["text", "json", "csv", "markdown"])
@pytest.mark.sweep(3)
def test_names_stay_text(history, tmp_path, form):
    name = HOSTILE.replace("\x1b", "")
    for profile, commit in [
        (write_marked_run(tmp_path), "a"),
        (write_hostile_profile(tmp_path), name),
    ]:
        assert history("add", name, profile, "--commit", commit, "--label", f"a={name}").code == 0
    outcome = history("show", name, "--format", form, "--html", "page.html")
    assert (outcome.code, "\x1b" in outcome.out) == (0, False)
    page = Path("page.html").read_text("utf-8")
    assert not parse_tags(page) & {"img", "onerror"}
    # The page's own scripts have a type attribute.
    assert ("<script>" in name, "<script>" in page) == (True, False)


def test_a_run_with_lost_records_rejects_the_whole_add(history, db, tmp_path):
    add_commits(db, tmp_path, {})
    cut = add_kernel_loop(NsysTrace(tmp_path), lost=[4, 5]).save()
    outcome = history(
        "add", "bench", write_marked_run(tmp_path), cut, "--commit", "b", "--step", "none"
    )
    outcome.assert_fails(3, "lacks GPU records")
    assert list_commits(db) == [("c0", 1)]


WRITERS = f"""
import multiprocessing, sys
import nsysan.history
db, *profiles = sys.argv[1:]
if {not sweeps.IS_FULL}:
    nsysan.history.summary.run_review = lambda *choices: ([], None)
forking = multiprocessing.get_context("fork")
together = forking.Barrier(8)

def write(n):
    together.wait()
    nsysan.history.add("bench", [profiles[n]], "shared", db)
    nsysan.history.add("bench", [profiles[8 + n]], f"c{{n}}", db)

with forking.Pool(8) as pool:
    pool.map(write, range(8), chunksize=1)
"""


@pytest.mark.sweep(1)
def test_eight_writers_at_once_lose_nothing_even_in_a_new_database(db, tmp_path):
    profiles = [write_marked_run(tmp_path, start=start) for start in range(16)]
    subprocess.run([sys.executable, "-c", WRITERS, db, *profiles], check=True)
    assert dict(list_commits(db)) == {"shared": 8, **{f"c{n}": 1 for n in range(8)}}


KILLED = """
import os, signal, sys
import sqlalchemy as sa
import nsysan
db, fatal, *profiles = sys.argv[1:]

@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *rest):
    if fatal in statement:
        os.kill(os.getpid(), signal.SIGKILL)

nsysan.history.add("bench", profiles, "killed", db)
"""


@pytest.mark.parametrize("fatal", ["CREATE TABLE nsysan_runs", "INSERT INTO nsysan_runs"])
@pytest.mark.sweep(2)
def test_a_killed_add_leaves_nothing(db, tmp_path, fatal):
    if fatal.startswith("INSERT"):
        add_commits(db, tmp_path, {})
    before = dump_tables(db)
    profiles = [write_marked_run(tmp_path, start=start) for start in (10, 11)]
    assert subprocess.run([sys.executable, "-c", KILLED, db, fatal, *profiles]).returncode == -9
    assert nsysan.history.list(db).histories["runs"].sum() == bool(before)
    assert dump_tables(db) == before
    nsysan.history.add("bench", profiles, "again", db)
    assert list_commits(db)[-1] == ("again", 2)


def list_commands(profile):
    add = ["add", "bench", profile, "--commit", "a"]
    return [add, ["show", "bench"], ["list"], ["remove", "bench"]]


@pytest.mark.parametrize(
    ("sql", "phrase"),
    [
        ("CREATE TABLE customers (name TEXT)", "is not a history"),
        (f"UPDATE {VERSION_TABLE} SET version_num = '999'", "a newer nsysan"),
    ],
)
@pytest.mark.sweep(2)
def test_a_foreign_or_newer_database_is_not_modified(history, db, tmp_path, sql, phrase):
    if sql.startswith("UPDATE"):
        add_commits(db, tmp_path, {})
    with open_connection(db) as connection:
        connection.exec_driver_sql(sql)
    before = dump_tables(db)
    for arguments in list_commands(write_marked_run(tmp_path)):
        outcome = history(*arguments)
        outcome.assert_fails(2, phrase)
        assert PASSWORD not in outcome.err
    assert dump_tables(db) == before


@pytest.mark.parametrize("kind", ["text", "profile"])
def test_another_kind_of_file_is_not_modified(run, tmp_path, kind):
    other = write_marked_run(tmp_path)
    if kind == "text":
        other.write_text("Some notes. " * 100)
    before = other.read_bytes()
    for arguments in list_commands(write_marked_run(tmp_path)):
        run("nsysan", "history", *arguments, "--db", other).assert_fails(2, other.name)
    assert other.read_bytes() == before


def test_reading_creates_no_file(run, tmp_path):
    run("nsysan", "history", "show", "bench", "--db", "h").assert_fails(3, "nsysan history add")
    assert run("nsysan", "history", "list", "--db", "h").code == 0
    assert not list(tmp_path.iterdir())


def test_a_damaged_run_is_named(history, db, tmp_path):
    add_commits(db, tmp_path, {})
    with open_connection(db) as connection:
        connection.exec_driver_sql("UPDATE nsysan_runs SET details = '[]'")
    history("show", "bench").assert_fails(2, "damaged run", "c0")
    assert history("remove", "bench", "--commit", "c0").code == 0


@pytest.mark.parametrize("password", [PASSWORD, f"{PASSWORD}%40x", f"x@{PASSWORD}"])
@pytest.mark.sweep(1)
def test_an_unreachable_server_is_reported_without_the_password(
    run, closed_server, tmp_path, monkeypatch, password
):
    require_package("psycopg")
    url = closed_server.build_url("runs", password)
    monkeypatch.setenv("NSYSAN_HISTORY", url)
    for arguments in list_commands(write_marked_run(tmp_path)):
        for option in ([], ["--db", url], [f"--db={url}"]):
            outcome = run("nsysan", "history", *arguments, *option)
            outcome.assert_fails(2, f"127.0.0.1:{closed_server.port}")
            assert PASSWORD not in outcome.err


@pytest.mark.parametrize(
    "text",
    [
        "postgresql//bob:{}@host/db",
        "postgresql:/bob:{}@host/db",
        "postgres:bob:{}@host/db",
        "postgersql://bob:{}@host/db",
        "postgresql://bob:{}/db",
        "bob:{}@host",
        "bob:/{}@host/db",
        "host=h password=my {}",
        "Host=h;Password={}",
        "host=h;password={}",
    ],
)
def test_a_mistyped_url_is_neither_echoed_nor_treated_as_a_file(run, tmp_path, monkeypatch, text):
    require_package("psycopg")
    text, profile = text.format(PASSWORD), write_marked_run(tmp_path)
    monkeypatch.setenv("NSYSAN_HISTORY", text)
    for option in ([], ["--db", text], [f"--db={text}"]):
        outcome = run("nsysan", "history", "add", "bench", profile, "--commit", "a", *option)
        outcome.assert_fails(2, "nsysan can use")
        assert PASSWORD not in outcome.err
    assert list(tmp_path.iterdir()) == [profile]


@pytest.mark.parametrize(
    "form",
    [
        "host=127.0.0.1 port={up} dbname={name} user=team password={password}",
        "postgresql://team:{password}@127.0.0.1:{down},127.0.0.1:{up}/{name}",
        "postgresql://team:{password}@/{name}?host=127.0.0.1:{down}&host=127.0.0.1:{up}",
        "postgres://127.0.0.1:{up}/{name}?user=team&password={password}",
    ],
)
def test_alternative_libpq_connection_strings_are_supported(
    run, server, closed_server, tmp_path, form
):
    name = f"forms_{uuid4().hex}"
    add_commits(server.create_database(name), tmp_path, {})
    text = form.format(up=server.port, down=closed_server.port, name=name, password=PASSWORD)
    outcome = run("nsysan", "history", "show", "bench", "--db", text, "--html", "page.html")
    assert (outcome.code, f"{name} (PostgreSQL)" in outcome.out) == (0, True)
    assert PASSWORD not in outcome.out + outcome.err + Path("page.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["job@2/runs.db", "postgres/runs.db", "runs-12:30.db", "a=b.db"])
def test_an_odd_file_name_is_still_a_file(tmp_path, name):
    Path(name).parent.mkdir(exist_ok=True)
    add_commits(name, tmp_path, {})
    assert Path(name).stat().st_size


@pytest.mark.parametrize("value", ["", " "])
def test_a_missing_secret_starts_no_local_history(run, tmp_path, monkeypatch, value):
    monkeypatch.setenv("NSYSAN_HISTORY", value)
    profile = write_marked_run(tmp_path)
    for arguments in list_commands(profile):
        run("nsysan", "history", *arguments).assert_fails(2, "NSYSAN_HISTORY: is empty")
    assert list(tmp_path.iterdir()) == [profile]


def test_a_misplaced_url_is_not_quoted_with_its_password(run, closed_server):
    url = closed_server.build_url("runs")
    for arguments in (["history", "list", url], ["history", "list", "--bd", url], ["summary", url]):
        outcome = run("nsysan", *arguments)
        assert (outcome.code, PASSWORD in outcome.err) == (2, False)


def test_a_wrong_password_is_refused_and_not_printed(run, server):
    outcome = run("nsysan", "history", "list", "--db", server.build_url("postgres", "guesswork"))
    outcome.assert_fails(2, "password authentication failed")
    assert "guesswork" not in outcome.err


@pytest.mark.parametrize("form", ["text", "json", "markdown"])
@pytest.mark.sweep(4)
def test_results_and_pages_hold_no_password_user_host_or_directory(run, db, tmp_path, form):
    add_commits(db, tmp_path, {})
    new = write_marked_run(tmp_path, start=9).name
    for arguments in (
        ["history", "show", "bench"],
        ["report", new, "--history", "bench"],
        ["report", new, "--history", "unknown"],
    ):
        outcome = run("nsysan", *arguments, "--db", db, "--format", form, "--html", "page.html")
        assert outcome.code == 0
        output = outcome.out + outcome.err + Path("page.html").read_text("utf-8")
        for private in (PASSWORD, "team:", "team@", "127.0.0.1", tmp_path.name):
            assert private not in output


def test_the_migrations_create_the_declared_tables(db, tmp_path):
    add_commits(db, tmp_path, {})
    with open_connection(db) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, METADATA) == []


def test_no_other_command_imports_sqlalchemy(tmp_path):
    profile = write_marked_run(tmp_path)
    for arguments in (["report", profile, "--baseline", profile], ["history", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "nsysan", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert ("typer" in imports, "sqlalchemy" in imports) == (True, False)
