"""Each test that takes `db` runs on an SQLite file, and on a PostgreSQL server of its own."""

import os
import socket
from itertools import count

import pytest

from nsysan.history import summary
from tests import sweeps
from tests.nsysan.history.server import PostgresServer, start_server

_numbers = count()


@pytest.fixture(autouse=True)
def no_default_database(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PG", "NSYSAN_HISTORY"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def with_review():
    """For a test of what the review adds to a summary."""


@pytest.fixture(autouse=True)
def without_review(request, monkeypatch):
    """The review is most of an add's time, and has no part in the gate."""
    if "with_review" not in request.fixturenames and not sweeps.IS_FULL:
        monkeypatch.setattr(summary, "run_review", lambda *choices: ([], None))


@pytest.fixture(scope="session")
def server():
    with start_server() as started:
        yield started


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def db(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "history.sqlite")
    return request.getfixturevalue("server").create_database(f"test_{next(_numbers)}")


@pytest.fixture
def closed_server():
    """A reserved local port on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield PostgresServer(held.getsockname()[1])
