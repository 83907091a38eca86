"""Loads frames from database tables, by a declarative mapping of columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from nscommon.io.sqlite import NULL, Database
from nscommon.profile import CallExtent, Source
from nscommon.schema import SCHEMA
from nscommon.units import MAX_DURATION_NS
from nsysan.importers.columns import to_categorical

Int64Array = NDArray[np.int64]
_INT32_MAX = 2**31 - 1
_SAMPLED_CALLS, _SAMPLED_THREADS = 2500, 4
_SAMPLED_ROWS = 2**13


@dataclass(frozen=True)
class ColumnMapping:
    """Computes a frame column: `convert` receives the `integers`, then the `blobs` columns.

    An integer column that the table lacks is passed as all NULL.
    """

    convert: Callable[..., Any]
    integers: tuple[str, ...] = ("",)
    blobs: tuple[str, ...] = ()


@dataclass(frozen=True)
class TableMapping:
    """Describes the rows that one table contributes to a frame."""

    table: str
    fields: Mapping[str, ColumnMapping]
    where: str = "1"
    timed: bool = True
    """Whether rows have a start and an end, which must be valid."""
    row_limit: int | None = None
    excluded_values: tuple[str, Sequence[int]] | None = None
    """A column, and the values that exclude a timed row. This is much faster than `where`."""


def to_nullable_ids(values: Int64Array, *, small: bool = False) -> pd.arrays.IntegerArray:
    """Mask negative `values` as missing. With `small`, narrow to int32 and mask what does
    not fit.
    """
    if small:
        return pd.arrays.IntegerArray(values.astype(np.int32), (values < 0) | (values > _INT32_MAX))
    return pd.arrays.IntegerArray(np.ascontiguousarray(values), values < 0)


def map_integer(column: str, *, small: bool = False) -> ColumnMapping:
    """Return a mapping that reads `column` as nullable integers."""
    return ColumnMapping(lambda values: to_nullable_ids(values, small=small), (column,))


def map_nonzero(column: str) -> ColumnMapping:
    """Map an integer column in which zero means missing."""
    return ColumnMapping(
        lambda values: to_nullable_ids(np.where(values == 0, NULL, values)), (column,)
    )


def map_enum(column: str, names: Mapping[int, str], default: str | None = None) -> ColumnMapping:
    """Map a column of enumeration values to their `names`."""
    return ColumnMapping(
        lambda values: to_categorical(values, lambda ids: {i: names.get(i, default) for i in ids}),
        (column,),
    )


def map_constant(text: str) -> ColumnMapping:
    """Return a mapping that gives every row the category `text`."""
    return map_enum("", {}, text)


LAUNCH_SHAPE: dict[str, ColumnMapping] = {
    **{
        f"{level}_{axis.lower()}": map_integer(level + axis)
        for level in ("grid", "block")
        for axis in "XYZ"
    },
    "registers_per_thread": map_integer("registersPerThread"),
    "static_shared_bytes": map_integer("staticSharedMemory"),
    "dynamic_shared_bytes": map_integer("dynamicSharedMemory"),
    "graph_node_id": map_nonzero("graphNodeId"),
}
"""nsys and nvprof both keep CUPTI's names for these."""


def is_id(value: int | None) -> bool:
    """Return True if `value` fits a frame's int32 ID column."""
    return value is not None and 0 <= value <= _INT32_MAX


def build_streams_frame(streams: Mapping[tuple[int, int], tuple[str | None, int]]) -> pd.DataFrame:
    """Build the `streams` frame from a mapping of (pid, stream) to (kind, context)."""
    rows = [
        (pid, stream, kind, context if is_id(context) else None)
        for (pid, stream), (kind, context) in streams.items()
        if (pid == -1 or is_id(pid)) and is_id(stream)  # nvprof's process may be unknown.
    ]
    return pd.DataFrame(rows, columns=["pid", "stream", "kind", "context"])


class TableSource(Source):
    """Reads only the requested columns. Small frames are passed in already built."""

    def __init__(
        self,
        database: Database,
        layouts: Mapping[str, Sequence[TableMapping]],
        frames: Mapping[str, pd.DataFrame],
        origin_ns: int,
        thread: tuple[str, Callable[[int], tuple[int, int]]],
        is_launch: str | None = None,
    ) -> None:
        """`thread` is SQL that identifies the thread of a call, and a function that decodes it.

        `is_launch` is SQL that is true for launch calls.
        """
        super().__init__(frames)
        self._database = database
        self._layouts = layouts
        self._origin_ns = origin_ns
        self._thread, self._is_launch = thread, is_launch
        self._valid: dict[tuple[str, str], NDArray[np.bool_] | None] = {}

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        if frame not in self._layouts:
            return super().read_frame(frame, columns)
        names = [column for column in columns if column != "duration_ns"]
        parts = [
            self._read_table(frame, layout, names) for layout in self._find_existing_tables(frame)
        ]
        if not parts:
            return pd.DataFrame()
        joined = {
            column: _concatenate_columns([part.pop(column) for part in parts]) for column in names
        }
        return pd.DataFrame(joined, copy=False)

    def prefetch_frame(self, frame: str, columns: Sequence[str]) -> None:
        """Start reading `columns` in the background, where all are stored as integers."""
        for layout in self._find_existing_tables(frame) if frame in self._layouts else ():
            integers, blobs = self._list_inputs(frame, layout, columns)
            if not blobs and not layout.row_limit and integers != ["rowid"]:
                self._database.prefetch_columns(layout.table, integers, layout.where)

    def create_sample(self) -> Source:
        """Return a source that reads at most `_SAMPLED_ROWS` rows of each table."""
        layouts = {
            frame: [replace(item, row_limit=_SAMPLED_ROWS) for item in mappings]
            for frame, mappings in self._layouts.items()
        }
        return TableSource(self._database, layouts, self._frames, self._origin_ns, self._thread)

    def scan_call_extent(self) -> CallExtent | None:
        """Return the API calls' time span and threads by SQL; None if rows must be read."""
        tables = [layout.table for layout in self._find_existing_tables("api_calls")]
        if not all(map(self._database.has_rowid, tables)):
            return None
        scans = [self._scan_calls(table) for table in tables]
        parts = [part for _, rows in scans for part in rows]
        low, high = self._get_valid_time_range()
        times = [time for part in parts for time in part[1:]]
        # Checking each row in SQL would double the time. If any is suspect, the rows are read.
        if (
            not all(isinstance(time, int) and low <= time <= high for time in times)
            or not all(isinstance(part[0], int) for part in parts)
            or not parts
        ):
            return None
        return CallExtent(
            min(times) - self._origin_ns,
            max(times) - self._origin_ns,
            frozenset(self._thread[1](part[0]) for part in parts),
            sum(launches for launches, _ in scans) if self._is_launch else None,
        )

    def _scan_calls(self, table: str) -> tuple[int, list[tuple[Any, ...]]]:
        """Return the launch count, and rows of (thread, first start, last end).

        Rows sampled from both ends of the table usually give the result. The others are only
        counted if they would extend it, which is twice as fast as aggregating them.
        """
        thread, valid = self._thread[0], "`end` >= start AND `end`"
        summary = f"{thread}, min(start), max(`end`)"
        ends = " UNION ALL ".join(
            f"SELECT * FROM (SELECT * FROM {table} ORDER BY rowid {order} LIMIT {_SAMPLED_CALLS})"
            for order in ("ASC", "DESC")
        )
        known = self._database.run_query(
            f"SELECT {summary} FROM ({ends}) WHERE {valid} "
            f"GROUP BY 1 ORDER BY count(*) DESC LIMIT {_SAMPLED_THREADS}"
        )
        adds = "1"
        if known and all(isinstance(value, int) for row in known for value in row):
            threads, firsts, lasts = zip(*known, strict=True)
            is_new = " AND ".join(f"{thread} IS NOT {number}" for number in threads)
            adds = f"start < {min(firsts)} OR `end` > {max(lasts)} OR {is_new}"
        counts = self._database.count_rows(table, self._is_launch or "0", adds)
        adding = [rowids for rowids, (_, count) in counts.items() if count]
        more = self._database.aggregate_rows(table, summary, f"({adds}) AND {valid}", adding)
        return sum(launches for launches, _ in counts.values()), known + more

    def _get_valid_time_range(self) -> tuple[int, int]:
        """Return the (lowest, highest) raw time within `MAX_DURATION_NS` of the origin."""
        return self._origin_ns - MAX_DURATION_NS, min(self._origin_ns + MAX_DURATION_NS, 2**63 - 1)

    def _find_existing_tables(self, frame: str) -> list[TableMapping]:
        """Return the mappings whose table exists; raise if one lacks its time columns."""
        layouts = [item for item in self._layouts[frame] if item.table in self._database.tables]
        for layout in layouts:
            if layout.timed and not {"start", "end"} <= self._database.get_columns(layout.table):
                raise self._database.file.create_error(
                    f"its table {layout.table} has no start and end columns", "Export it again."
                )
        return layouts

    def _list_inputs(
        self, frame: str, layout: TableMapping, columns: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Return the table's integer and blob columns from which `columns` are computed."""
        is_first_read = (frame, layout.table) not in self._valid
        fields = [layout.fields[column] for column in columns if column in layout.fields]
        present = self._database.get_columns(layout.table)
        integers = [name for field in fields for name in field.integers if name in present]
        if layout.timed and (is_first_read or {"start_ns", "end_ns"} & set(columns)):
            integers += ["start", "end"]
        if layout.excluded_values and is_first_read:
            integers.append(layout.excluded_values[0])
        blobs = [name for field in fields for name in field.blobs]
        return list(dict.fromkeys(integers or ["rowid"])), list(dict.fromkeys(blobs))

    def _read_table(
        self, frame: str, layout: TableMapping, columns: Sequence[str]
    ) -> dict[str, Any]:
        """Return the converted `columns` of the valid rows; unmapped ones are NA."""
        key = (frame, layout.table)
        fields = {column: layout.fields[column] for column in columns if column in layout.fields}
        integers, blobs = self._database.read_columns(
            layout.table, *self._list_inputs(frame, layout, columns), layout.where, layout.row_limit
        )
        if layout.timed and key not in self._valid:
            self._valid[key] = self._find_valid_rows(frame, layout, integers)
        if (valid := self._valid.get(key)) is not None:
            for name in integers:
                integers[name] = integers[name][valid]
            blobs = {name: values[valid] for name, values in blobs.items()}
        length = len(next(iter(integers.values())))
        absent = np.broadcast_to(np.int64(NULL), length)
        part: dict[str, Any] = {}
        for column in columns:
            if field := fields.get(column):
                inputs = [integers.get(name, absent) for name in field.integers]
                part[column] = field.convert(*inputs, *(blobs[name] for name in field.blobs))
            elif layout.timed and column in ("start_ns", "end_ns"):
                times = integers[column.removesuffix("_ns")]
                part[column] = (
                    times - self._origin_ns if self._origin_ns else np.ascontiguousarray(times)
                )
            else:
                part[column] = _create_missing_column(length, SCHEMA[frame][column])
        return part

    def _find_valid_rows(
        self, frame: str, layout: TableMapping, columns: Mapping[str, Int64Array]
    ) -> NDArray[np.bool_] | None:
        """Return a mask of the rows to keep, or None for all, and count the dropped rows."""
        (low, high), start, end = self._get_valid_time_range(), columns["start"], columns["end"]
        # CUPTI writes zeros where it could not take a timestamp.
        valid = (start >= low) & (end >= start) & (end <= high) & (end != 0)
        is_included = np.ones(len(valid), bool)
        if layout.excluded_values:
            name, values = layout.excluded_values
            for value in values:
                is_included &= columns[name] != value
        self.dropped[frame] = self.dropped.get(frame, 0) + int(
            np.count_nonzero(is_included & ~valid)
        )
        valid &= is_included
        return None if valid.all() else valid


def _create_missing_column(length: int, dtype: str) -> Any:
    if dtype == "category":
        return to_categorical(np.zeros(length, np.int64), lambda _: {})
    return pd.array(np.full(length, np.nan)).astype(cast(Any, dtype))


def _concatenate_columns(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], pd.Categorical):
        return union_categoricals(parts)
    return pd.concat([pd.Series(part, copy=False) for part in parts], ignore_index=True)
