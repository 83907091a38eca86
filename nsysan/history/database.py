"""Locates and opens a history's database: one transaction per command, after a schema check."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from nscommon.errors import MissingData, ProfileError, UnreadableInput, UsageError
from nscommon.output import StrPath
from nsysan.history.store import REVISION, VERSION_TABLE

HISTORY_VARIABLE = "NSYSAN_HISTORY"
DEFAULT_FILE = ".nsysan-history.sqlite"
_DRIVER = "postgresql+psycopg"
_URL_FORMAT_HINT = (
    "Pass a file, or postgresql://USER@HOST/DATABASE. Put a password in PGPASSWORD, or "
    "percent-encode its special characters."
)
_KEYWORDS = re.compile(
    r"(?:^|[\s;])(?:host|hostaddr|port|dbname|user|password|pwd|service|sslmode)\s*=", re.IGNORECASE
)
_URL_LIKE = re.compile(
    r"://|^(?:postgres[\w+]*|sqlite)(?::|//)|^[\w.-]{2,}:\d+(?:/|$)|^(?![a-z]:[\\/]).*:.*@",
    re.IGNORECASE | re.DOTALL,
)
_TRAILING_HOST = re.compile(r"@([\w.-]+:\d+)/\w+$")
_MULTI_HOST_URL = re.compile(r"([^/]*//(?:[^@]*@)?+)([^/?@]*,[^/?@]*)(.*)", re.DOTALL)


@dataclass(frozen=True)
class DatabaseLocation:
    url: URL = field(repr=False)
    label: str
    """The name in error messages. It has no user and no password."""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For a server: libpq's parameters."""

    @property
    def file(self) -> Path | None:
        """The path of an SQLite file, or None for a server."""
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    @property
    def short_label(self) -> str:
        """The name in results and pages, which are shared: it has no directory, host or user."""
        if self.file:
            return self.file.name
        return f"{self.options.get('dbname', '')} (PostgreSQL)".strip()


def locate_database(db: StrPath | None) -> DatabaseLocation:
    """Resolve `db`, or else NSYSAN_HISTORY, or else the default file at the repository root."""
    if db is None and HISTORY_VARIABLE not in os.environ:
        return _locate_file(_find_default_file())
    source, given = (
        (HISTORY_VARIABLE, os.environ[HISTORY_VARIABLE]) if db is None else ("--db", os.fspath(db))
    )
    if not (text := given.strip()):
        raise UsageError(
            source, "is empty", "Set it to a file or a URL. In CI, check that the secret exists."
        )
    if not (_KEYWORDS.search(text) or _URL_LIKE.search(text)):
        return _locate_file(text)
    try:
        return _parse_connection_string(text)
    except ImportError:
        raise UsageError(
            source, "needs PostgreSQL's driver", 'Install it: pip install "nsysan[postgres]"'
        ) from None
    except (ArgumentError, ValueError):
        # A mistyped URL can hold its password anywhere, so only a trailing host is quoted.
        host = _TRAILING_HOST.search(text)
        subject = f"{source} (for {host[1]})" if host else source
        raise UsageError(
            subject, "is not a database that nsysan can use", _URL_FORMAT_HINT
        ) from None


def _locate_file(path: str) -> DatabaseLocation:
    return DatabaseLocation(URL.create("sqlite", database=path), path)


def _parse_connection_string(text: str) -> DatabaseLocation:
    """Parse a SQLite or PostgreSQL URL or libpq keywords, or raise `ValueError`."""
    if "://" not in text.partition("=")[0]:
        if not _KEYWORDS.search(text):
            raise ValueError
        return _locate_server(_parse_conninfo(text))
    hosts = _MULTI_HOST_URL.fullmatch(text)
    url = make_url(hosts[1] + hosts[3] if hosts else text)
    backend = url.drivername.partition("+")[0]
    if backend == "sqlite" and url.database and url.database != ":memory:" and not url.host:
        return _locate_file(url.database)
    if backend not in ("postgresql", "postgres"):
        raise ValueError
    # The dialect also reads SQLAlchemy's own form of several hosts: ?host=a:5432&host=b:5432.
    dialect = url.set(drivername=_DRIVER).get_dialect()()
    options = dict(dialect.create_connect_args(url)[1])
    options |= _parse_conninfo(f"postgresql://{hosts[2]}") if hosts else {}
    return _locate_server({key: str(value) for key, value in options.items()})


def _parse_conninfo(text: str) -> dict[str, str]:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        return {key: str(value) for key, value in conninfo_to_dict(text).items()}
    except ProgrammingError:
        raise ValueError from None


def _locate_server(options: dict[str, str]) -> DatabaseLocation:
    """Return a PostgreSQL location whose label omits the user and the password."""
    import_module("psycopg")
    # A value with one of these characters holds part of a password, which errors would quote.
    shown = (value for key, value in options.items() if key in ("host", "port", "dbname"))
    if re.search("[@=;]", "".join(shown)) or not re.fullmatch(r"[\d,]*", options.get("port", "")):
        raise ValueError
    host, port, name = (options.get(key, "") for key in ("host", "port", "dbname"))
    label = f"postgresql://{host}{(':' if port else '')}{port}/{name}"
    return DatabaseLocation(URL.create(_DRIVER), label, options)


def _find_default_file() -> str:
    """Return the relative path of `DEFAULT_FILE` in the Git root, else in the cwd."""
    here = Path.cwd()
    project = next(
        (directory for directory in (here, *here.parents) if (directory / ".git").exists()), here
    )
    return os.path.relpath(project / DEFAULT_FILE)


_CONNECT_TIMEOUT_S = 10
_LOCK_TIMEOUT_S = 60
_WRITE_LOCK_KEY = int.from_bytes(b"nsysan")
"""The key of PostgreSQL's advisory lock. SQLite serializes writers itself."""
FIRST_ADD_HINT = "Create one with: nsysan history add NAME PROFILE"
_OTHER_DATABASE_HINT = "Name a new file, or an empty PostgreSQL database, with --db."


class NoHistoryError(MissingData):
    """The database is empty, or the file does not exist."""


@contextmanager
def open_for_reading(location: DatabaseLocation) -> Iterator[sa.Connection]:
    """Yield a read-only snapshot of the database. Nothing is created or migrated."""
    absent = NoHistoryError(location.short_label, "holds no history", FIRST_ADD_HINT)
    if location.file and not location.file.exists():
        raise absent
    with _open_transaction(location, writes=False) as connection:
        revision = _read_revision(location, connection)
        if revision is None:
            raise absent
        if revision == REVISION:
            yield connection
        else:
            with _upgrade_in_memory(connection, revision) as copy:
                yield copy


@contextmanager
def _upgrade_in_memory(source: sa.Connection, revision: int) -> Iterator[sa.Connection]:
    """Copy a database of an older `revision` into memory, and migrate the copy.

    The source can be read-only, or shared with an older nsysan that a migration would lock out.
    """
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as copy:
        _run_migrations(copy, str(revision))
        metadata = sa.MetaData()
        metadata.reflect(copy, only=lambda name, _: name != VERSION_TABLE)
        for table in metadata.sorted_tables:
            if rows := [row._asdict() for row in source.execute(table.select())]:
                copy.execute(table.insert(), rows)
        _run_migrations(copy)
        yield copy


@contextmanager
def open_for_writing(location: DatabaseLocation) -> Iterator[sa.Connection]:
    """Yield a connection that holds the write lock. Its changes, migrations included, are
    atomic.
    """
    with _open_transaction(location, writes=True) as connection:
        if _read_revision(location, connection) != REVISION:
            _run_migrations(connection)
        yield connection


def check_writable(location: DatabaseLocation) -> None:
    """Reject an unusable database before minutes are spent on reading profiles."""
    if location.file and not location.file.parent.is_dir():
        raise UsageError(location.label, "its directory does not exist", "Create it first.")
    if not location.file or location.file.exists():
        with _open_transaction(location, writes=False) as connection:
            _read_revision(location, connection)


@contextmanager
def _open_transaction(location: DatabaseLocation, *, writes: bool) -> Iterator[sa.Connection]:
    """Yield a transaction that holds the write lock if `writes`, else is read-only."""
    try:
        with _create_engine(location, writes=writes).begin() as connection:
            if location.file:
                connection.exec_driver_sql(f"PRAGMA query_only = {not writes}")
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            else:
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT_S}s'")
                if writes:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_WRITE_LOCK_KEY)))
            yield connection
    except SQLAlchemyError as error:
        # The driver's error may quote the URL, so it is not chained.
        raise _translate_error(location, error) from None


def _create_engine(location: DatabaseLocation, *, writes: bool) -> sa.Engine:
    if location.file:
        # By default, Python's sqlite3 runs DDL outside a transaction.
        options = {"timeout": _LOCK_TIMEOUT_S, "isolation_level": None}
        return sa.create_engine(location.url, poolclass=sa.NullPool, connect_args=options)
    return sa.create_engine(
        location.url,
        poolclass=sa.NullPool,
        connect_args={"connect_timeout": _CONNECT_TIMEOUT_S, **location.options},
        # A writer must see what was committed while it waited for the lock.
        isolation_level="READ COMMITTED" if writes else "REPEATABLE READ",
        execution_options={"postgresql_readonly": not writes},
    )


def _read_revision(location: DatabaseLocation, connection: sa.Connection) -> int | None:
    """Return the schema revision, or None for an empty database. Reject a foreign or newer one."""
    tables = sa.inspect(connection).get_table_names()
    if not tables:
        return None
    stored = sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE))
    version = str(connection.scalar(stored)) if VERSION_TABLE in tables else None
    if version is None:
        raise UnreadableInput(
            location.label,
            "holds other tables and is not a history, so it was not modified",
            _OTHER_DATABASE_HINT,
        )
    if version not in map(str, range(1, REVISION + 1)):
        raise UnreadableInput(
            location.label,
            f"was written by a newer nsysan (schema {version[:20]}, and this one knows up to "
            f"{REVISION}), so it was not modified",
            "Upgrade nsysan.",
        )
    return int(version)


def _run_migrations(connection: sa.Connection, revision: str = "head") -> None:
    from alembic import command  # Slow to import, and seldom needed.
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    command.upgrade(config, revision)


def _translate_error(location: DatabaseLocation, error: SQLAlchemyError) -> ProfileError:
    """Return an `UnreadableInput` with the error's first line, password masked."""
    lines = str(getattr(error, "orig", None) or error).strip().splitlines() or ["no reason given"]
    reason = " ".join(lines[0].split())
    if password := location.options.get("password"):
        reason = reason.replace(password, "***").replace(quote(password, safe=""), "***")
    if location.file:
        advice = "Check that it is a history, and that you may write to it and to its directory."
    else:
        advice = "Check that the server runs, and the host, port, user and password in the URL."
    return UnreadableInput(location.label, f"cannot be used ({reason})", advice)
