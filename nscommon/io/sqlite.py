"""Read-only access to a SQLite database: `sqlite3` for small queries, ADBC for whole columns.

NumPy, pandas and Arrow are imported on first use, so that a prefetch can overlap their import.
"""

import os
import re
import shutil
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import adbc_driver_manager
import adbc_driver_sqlite

from nscommon.caching import memoize
from nscommon.concurrency import release_free_memory
from nscommon.io.files import InputFile
from nscommon.progress import report_progress

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from numpy.typing import NDArray

NULL = -(2**63)
"""Represents SQL's NULL in integer arrays."""
MAX_ROW_COUNT = 10**9
_JOURNAL_SUFFIXES = ("-wal", "-journal")
_ROWS_PER_READ = 2**16
_THREAD_COUNT = min(os.cpu_count() or 1, 4)
_IDS_PER_QUERY = 500
_MIN_ROW_BYTES = 16
_MAX_PREFETCHED_RANGES = 32
"""Bounds the memory that a prefetch holds: about 16 MB per column."""

type _Batch = tuple[int, list[NDArray[np.int64]]]
"""A row count, and the columns of those rows."""


def quote_identifier(identifier: str) -> str:
    """Quote with backticks: in double quotes, SQLite takes an unknown column for a string."""
    return "`" + identifier.replace("`", "``") + "`"


def format_file_uri(path: PurePath) -> str:
    """Format an absolute path as a SQLite URI, with a UNC server in the path component."""
    return "file://" + quote(os.fsencode(re.sub("^(?!/)", "/", path.as_posix())), safe="/:")


class IdentifierSet(Set[str]):
    """Table or column names, which SQL compares without regard to case."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = {name.lower() for name in names}

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class _Partitioning:
    """A table divided into rowid ranges, which separate connections can read in parallel."""

    uri: str
    table: str
    max_row_count: int
    rowid_ranges: list[range]

    def format_from_clause(self, rowids: range, where: str = "1") -> str:
        between = f"rowid BETWEEN {rowids.start} AND {rowids.stop - 1}"
        return f"FROM {quote_identifier(self.table)} NOT INDEXED WHERE {between} AND ({where})"


class _Query:
    """A query on its own ADBC connection. The constructor runs it, with the GIL released."""

    def __init__(self, uri: str, sql: str) -> None:
        with ExitStack() as stack:
            database = stack.enter_context(adbc_driver_sqlite.connect(uri))
            connection = stack.enter_context(adbc_driver_manager.AdbcConnection(database))
            statement = stack.enter_context(adbc_driver_manager.AdbcStatement(connection))
            statement.set_sql_query("PRAGMA cache_size = 16")  # A scan reads each page once.
            statement.execute_update()
            # The driver infers column types from its first batch, so one batch holds all rows.
            statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_ROWS_PER_READ + 1)})
            statement.set_sql_query(sql)
            self._stream, _ = statement.execute_query()
            stack.callback(self._stream.release)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def read_table(self) -> Any:
        """Return the result as an Arrow table, and close the connection."""
        import pyarrow as pa

        try:
            return pa.RecordBatchReader.from_stream(self._stream).read_all()
        finally:
            self._close()


_prefetches: dict[str, tuple[frozenset[str], dict[range, Future[_Query]]]] = {}
"""The columns and the queries of each prefetch that no read has taken yet."""


class Database:
    """One committed state of a database. Opening it writes nothing in the file's directory.

    Only table and column names from the importers' own lists ever reach a query.
    """

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self._path = file.path.resolve()
        self._version = self._read_version()
        with self._translate_errors():
            snapshot = self._recover_snapshot()
            self._check_length(snapshot)
            self._size = snapshot.size
            # SQLite creates files beside a database in WAL mode, unless it is immutable.
            options = "&immutable=1" if snapshot.head[18:19] == b"\2" else ""
            self._uri = f"{format_file_uri(snapshot.path.resolve())}?mode=ro{options}"
            self._connection = _open_connection(self._uri)
        weakref.finalize(self, self._connection.close)
        listed = self.run_query(
            "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view')"
        )
        self.tables = IdentifierSet(name for name, _ in listed)
        """Includes views, which are read like tables."""
        self._views = IdentifierSet(name for name, kind in listed if kind == "view")

    def _recover_snapshot(self) -> InputFile:
        """Return the file, or a private copy with its WAL applied or its journal rolled back.

        Doing either in place would write to the user's directory.
        """
        suffixes = [suffix for suffix in _JOURNAL_SUFFIXES if _is_active(f"{self._path}{suffix}")]
        if not suffixes:
            return self.file
        report_progress(f"Copying {self.file.path.name} to recover its last committed state")
        copy = self.file.get_temporary_directory() / "snapshot"
        version = self._read_version(*suffixes)
        try:
            for suffix in ("", *suffixes):
                shutil.copyfile(f"{self._path}{suffix}", f"{copy}{suffix}")
        except OSError as error:
            raise self.file.create_error(
                f"cannot be copied with its {suffixes[0]} file for recovery ({error.strerror})",
                "Free some space in TMPDIR, or open it once with sqlite3 to recover it in place.",
            ) from error
        if self._read_version(*suffixes) != version:
            raise self.file.create_error(
                "is being written by another program", "Wait for it to finish."
            )
        with closing(sqlite3.connect(copy)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
        return InputFile(copy)

    def _check_length(self, snapshot: InputFile) -> None:
        """Raise `UnreadableInput` if the file is shorter than its header declares."""
        head, size = snapshot.head, snapshot.size
        page_size = int.from_bytes(head[16:18])
        expected_size = int.from_bytes(head[28:32]) * (65536 if page_size == 1 else page_size)
        # The page count is valid only while these two counters agree.
        if size < 512 or (head[24:28] == head[92:96] and size < expected_size):
            raise self.file.create_error(
                f"is truncated at {size:,} bytes", "Copy or export it again."
            )

    def _read_version(self, *suffixes: str) -> list[tuple[int, int, int]] | None:
        """Return the inode, size and mtime of the database and of its files with `suffixes`."""
        try:
            statuses = [Path(f"{self._path}{suffix}").stat() for suffix in ("", *suffixes)]
        except OSError:
            return None
        # A cached export never changes, but the cache records each use in its mtime.
        return [
            (s.st_ino, s.st_size, s.st_mtime_ns if self.file.original_path else 0) for s in statuses
        ]

    def _check_unchanged(self) -> None:
        """Frames are read on first use, and must all come from one state of the file."""
        if self._read_version() != self._version:
            raise self.file.create_error(
                "was changed or removed after it was loaded", "Load it again."
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `UnreadableInput` for a database error, or if the file has changed."""
        try:
            yield
            self._check_unchanged()
        except (
            sqlite3.Error,
            adbc_driver_manager.Error,
            OSError,
            UnicodeError,
            OverflowError,
        ) as error:
            self._check_unchanged()
            if "locked" in str(error):
                raise self.file.create_error(
                    "is locked by another program", "Wait for the export to end, or copy the file."
                ) from error
            raise self.file.create_error(
                f"is a damaged database ({str(error).partition('\n')[0][:80]})",
                "Copy or export it again.",
            ) from error

    def run_query(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        with self._translate_errors():
            return self._connection.execute(sql, parameters).fetchall()

    @memoize
    def get_columns(self, table: str) -> IdentifierSet:
        """Return the column names of `table`, or none if it does not exist."""
        if table not in self.tables:
            return IdentifierSet()
        sql = f"PRAGMA table_xinfo({quote_identifier(table)})"
        return IdentifierSet(row[1] for row in self.run_query(sql))

    @memoize
    def has_rowid(self, table: str) -> bool:
        """Return False for a view or a WITHOUT ROWID table."""
        with suppress(sqlite3.OperationalError):
            self._connection.execute(f"SELECT rowid FROM {quote_identifier(table)} LIMIT 0")
            return table not in self._views
        return False

    def read_rows(self, table: str, **column_types: type) -> list[tuple[Any, ...]]:
        """Read a small table. A value that is absent or not of its column's type is None."""
        if not (present := self.get_columns(table)):
            return []
        selected = (quote_identifier(name) if name in present else "NULL" for name in column_types)
        rows = self.run_query(f"SELECT {', '.join(selected)} FROM {quote_identifier(table)}")
        return [tuple(map(_convert_value, row, column_types.values())) for row in rows]

    def read_strings(self, table: str, key: str, ids: Iterable[int]) -> dict[int, str]:
        """Look up only `ids`, because a string table also holds the environment and paths."""
        id_list, key = list(ids), quote_identifier(key)
        strings: dict[int, str] = {}
        for offset in range(0, len(id_list), _IDS_PER_QUERY):
            batch = id_list[offset : offset + _IDS_PER_QUERY]
            sql = (
                f"SELECT {key}, CAST(value AS TEXT) FROM {quote_identifier(table)} "
                f"WHERE {key} IN ({','.join('?' * len(batch))}) AND value IS NOT NULL"
            )
            strings.update(self.run_query(sql, batch))
        return strings

    def read_columns(
        self,
        table: str,
        integers: Sequence[str],
        blobs: Sequence[str] = (),
        where: str = "1",
        row_limit: int | None = None,
    ) -> "tuple[dict[str, NDArray[np.int64]], dict[str, pd.Categorical]]":
        """Read the `integers` and `blobs` columns of the rows that match `where`, in row order.

        A missing integer is `NULL`. Text and blobs are returned as categoricals of bytes.
        With `row_limit`, only that many of the first rows are scanned.
        """
        import pyarrow as pa

        partitioning = self._partition_table(table)
        prefetched = {} if blobs or row_limit else self._take_prefetched(table, integers, where)
        row_count, rowid_ranges = partitioning.max_row_count, partitioning.rowid_ranges
        if row_limit:
            row_count = min(row_count, row_limit)
            rowid_ranges = [rowids[:row_limit] for rowids in rowid_ranges[:1]]
        names = [*map(quote_identifier, integers)]
        blob_terms = [f"coalesce(CAST({quote_identifier(blob)} AS BLOB), x'')" for blob in blobs]
        chunks: dict[str, list[Any]] = {blob: [] for blob in blobs}

        def fetch_rows(rowids: range) -> Any:
            def select_terms(terms: list[str]) -> Any:
                source = partitioning.format_from_clause(rowids, where)
                sql = f"SELECT {', '.join(terms + blob_terms)} {source}"
                return _Query(partitioning.uri, sql).read_table()

            query = prefetched.pop(rowids, None)
            rows = query.result().read_table().select(integers) if query else select_terms(names)
            # One REAL makes the driver return its column as doubles, which rounds large integers.
            if any(map(pa.types.is_floating, rows.schema.types)):
                return select_terms([f"CAST({name} AS INTEGER)" for name in names])
            return rows

        def split_columns(rows: Any) -> _Batch:
            for blob, column in zip(blobs, rows.columns[len(integers) :], strict=True):
                chunks[blob] += column.cast(pa.large_binary()).chunks
            return len(rows), list(map(_to_integers, rows.columns[: len(integers)]))

        with self._open_thread_pool() as pool:
            batches = map(split_columns, filter(len, pool.map(fetch_rows, rowid_ranges)))
            try:
                arrays = _concatenate_batches(table, integers, batches, row_count)
            except pa.ArrowException as error:
                raise sqlite3.DataError(error) from error
        if len(rowid_ranges) > 1:
            release_free_memory()
        return arrays, {blob: _to_categorical(parts) for blob, parts in chunks.items()}

    def prefetch_columns(self, table: str, integers: Sequence[str], where: str = "1") -> None:
        """Start reading a large table on a background thread, for a later `read_columns`.

        That call may be on another `Database` for the same state of the file.
        """
        if (
            not self.has_rowid(table)
            or (key := self._get_prefetch_key(table, where)) in _prefetches
        ):
            return
        partitioning = self._partition_table(table)
        if len(partitioning.rowid_ranges) < 2:
            return
        names = [name for name in integers if name in self.get_columns(table)]
        selected = ", ".join(f"{name} AS {name}" for name in map(quote_identifier, names))
        executor = ThreadPoolExecutor(1)
        queries = {
            rowids: executor.submit(
                _Query,
                partitioning.uri,
                f"SELECT {selected} {partitioning.format_from_clause(rowids, where)}",
            )
            for rowids in partitioning.rowid_ranges[:_MAX_PREFETCHED_RANGES]
        }
        executor.shutdown(wait=False)
        _prefetches[key] = frozenset(names), queries

    def _get_prefetch_key(self, table: str, where: str) -> str:
        return repr((self._uri, self._version, table, where))

    def _take_prefetched(
        self, table: str, integers: Sequence[str], where: str
    ) -> "dict[range, Future[_Query]]":
        """Stop the prefetch of `table`, and return its queries if they cover `integers`."""
        names, queries = _prefetches.pop(self._get_prefetch_key(table, where), (frozenset(), {}))
        started = {rowids: query for rowids, query in queries.items() if not query.cancel()}
        return started if names.issuperset(integers) else {}

    def count_rows(self, table: str, *conditions: str) -> dict[range, list[int]]:
        """Count the rows that meet each of `conditions`, by rowid range."""
        selected = ", ".join(f"count(*) FILTER (WHERE {condition})" for condition in conditions)
        partitioning = self._partition_table(table)

        def fetch_counts(rowids: range) -> list[int]:
            sql = f"SELECT {selected} {partitioning.format_from_clause(rowids)}"
            return [
                column[0].as_py() for column in _Query(partitioning.uri, sql).read_table().columns
            ]

        report_progress(f"Scanning {table}")
        with self._open_thread_pool() as pool:
            counts = pool.map(fetch_counts, partitioning.rowid_ranges)
            return dict(zip(partitioning.rowid_ranges, counts, strict=True))

    def aggregate_rows(
        self, table: str, selected: str, where: str, rowid_ranges: Iterable[range]
    ) -> list[tuple[Any, ...]]:
        """Select the aggregates in `selected`, grouped by its first term, in each rowid range."""
        partitioning = self._partition_table(table)

        def fetch_groups(rowids: range) -> list[tuple[Any, ...]]:
            sql = f"SELECT {selected} {partitioning.format_from_clause(rowids, where)} GROUP BY 1"
            with closing(_open_connection(partitioning.uri)) as connection:
                return connection.execute(sql).fetchall()

        with self._open_thread_pool() as pool:
            return [row for rows in pool.map(fetch_groups, rowid_ranges) for row in rows]

    @contextmanager
    def _open_thread_pool(self) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(_THREAD_COUNT)
        try:
            with self._translate_errors():
                yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def _partition_table(self, table: str) -> _Partitioning:
        """Split `table` into rowid ranges, materializing it if it has no rowid."""
        name = quote_identifier(table)
        uri = self._uri if self.has_rowid(table) else self._materialize_table(table)
        with self._translate_errors(), closing(_open_connection(uri)) as connection:
            bounds = f"SELECT (SELECT min(rowid) FROM {name}), (SELECT max(rowid) FROM {name})"
            first, last = connection.execute(bounds).fetchone()
            if not isinstance(first, int) or not isinstance(last, int):
                return _Partitioning(uri, table, 0, [])
            row_count = last - first + 1
            if not 0 < row_count <= self._size // _MIN_ROW_BYTES:  # The rowids are sparse.
                [row_count] = connection.execute(f"SELECT max(count(*), 1) FROM {name}").fetchone()
        if row_count > MAX_ROW_COUNT:
            raise self.file.create_error(
                f"has more than {MAX_ROW_COUNT:,} rows in one table", "Export a shorter time range."
            )
        step = max(last - first, 0) // -(-row_count // _ROWS_PER_READ) + 1
        ranges = [range(low, min(low + step, last + 1)) for low in range(first, last + 1, step)]
        return _Partitioning(uri, table, row_count, ranges)

    @memoize
    def _materialize_table(self, table: str) -> str:
        """Copy a table that has no rowid into a temporary database, and return that one's URI.

        Columns are read by separate queries, and only a rowid gives them all the same row order.
        """
        name, uri = (
            quote_identifier(table),
            format_file_uri(self.file.get_temporary_directory() / table),
        )
        with self._translate_errors(), closing(_open_connection(uri)) as connection:
            connection.execute("ATTACH ? AS source", [self._uri])
            # A view can generate rows without end. Stored rows take at least a byte each.
            connection.execute(
                f"CREATE TABLE main.{name} AS SELECT * FROM source.{name} LIMIT {self._size}"
            )
            if (
                connection.execute(f"SELECT max(rowid) FROM main.{name}").fetchone()[0]
                == self._size
            ):
                raise self.file.create_error(
                    f"its view {table} has more rows than the file has bytes", "Export it again."
                )
        return uri


def _is_active(journal: str) -> bool:
    """Return True unless the journal or WAL is absent, empty, or starts with zeros."""
    with suppress(FileNotFoundError), Path(journal).open("rb") as stream:
        return any(stream.read(8))
    return False


def _open_connection(uri: str) -> sqlite3.Connection:
    """Connect, replacing invalid UTF-8 and denying recursive queries."""
    connection = sqlite3.connect(uri, uri=True, timeout=1, check_same_thread=False)
    connection.text_factory = lambda data: data.decode("utf-8", "replace")
    # A recursive view may never end.
    connection.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_RECURSIVE else 0
    )
    return connection


def _convert_value(value: object, value_type: type) -> object:
    """Return `value` if it is a `value_type` (a float may become int), else None."""
    if value_type is int and isinstance(value, float) and abs(value) < 2**63:
        return int(value)  # pandas writes an integer column that has NULLs as REAL.
    return value if isinstance(value, value_type) else None


def _concatenate_batches(
    table: str, names: Sequence[str], batches: Iterable[_Batch], max_row_count: int
) -> "dict[str, NDArray[np.int64]]":
    """Concatenate `batches` by column. A long constant column becomes a broadcast scalar."""
    import numpy as np

    arrays, row_count = {name: np.empty(max_row_count, np.int64) for name in names}, 0
    constants: dict[str, int] = {}
    for length, columns in batches:
        if row_count + length > max_row_count:
            raise sqlite3.DatabaseError("its rows are out of order")
        for name, column in zip(names, columns, strict=True):
            if not row_count and max_row_count > _ROWS_PER_READ:
                constants[name] = column[0]
            if name in constants and (column != constants[name]).any():
                arrays[name][:row_count] = constants.pop(name)
            if name not in constants:
                arrays[name][row_count : row_count + length] = column
        row_count += length
        report_progress(f"Reading {table}: {row_count:,} of {max_row_count:,} rows")
    arrays |= {name: np.broadcast_to(np.int64(v), row_count) for name, v in constants.items()}
    return {name: array[:row_count] for name, array in arrays.items()}


def _to_integers(column: Any) -> Any:
    """Convert an Arrow column to a NumPy int64 array, with `NULL` for nulls."""
    values = column.cast("int64", safe=False)
    return (values.fill_null(NULL) if values.null_count else values).to_numpy()


def _to_categorical(chunks: list[Any]) -> "pd.Categorical":
    """Join Arrow `chunks` into a categorical whose categories are bytes."""
    import pandas as pd
    import pyarrow as pa

    encoded = pa.chunked_array(chunks, pa.large_binary()).combine_chunks().dictionary_encode()
    categories = pd.Index(encoded.dictionary.to_pylist(), dtype=object)
    return pd.Categorical.from_codes(encoded.indices.to_numpy(), categories)
