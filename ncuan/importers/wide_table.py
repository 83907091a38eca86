"""Reads tables with one column per metric, or one column per launch.

These are ncu's raw page as CSV, the GUI's export, nvprof's metric trace, and handwritten tables:

    ID, Kernel Name, K,  gpu__time_duration.sum     the header: fields, labels and metrics
      ,            ,  ,  us                         units, unless the header has them
     0, sgemm,       4,  11.2                       one row per launch
      , Total,        ,  11.2                       a spreadsheet's own row, which is dropped

A table with one column per launch is transposed first.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from ncuan.importers import delimited
from ncuan.importers.assemble import NCU, NVPROF, ParsedText, extract_innermost_range
from ncuan.importers.names import FIELDS, is_known_unit, resolve_field, resolve_metric, split_header
from nscommon.diagnostics import register_warning_code
from nscommon.io.files import InputFile
from nscommon.io.text_tables import HeaderLine, find_headers, split_line
from nscommon.units import pluralize

_MAY_NAME_A_METRIC = re.compile(
    r"\w__\w|\.max|flop_|inst_|dram_|g(?:ld|st)_|_occupancy|\w ?\[", re.I
)
_VALUE = re.compile(r"[-+−\d.,'’\s]*\d(?:[eE][-+]?\d+)?(?: ?\{\d+\})?|n/a")
_HORIZONTAL_RULE = re.compile(r"[-:= ]*")

Rows = list[list[str]]


@dataclass(frozen=True)
class WideTable:
    """A table's cells as text. The first row is a header."""

    rows: Rows
    delimiter: str
    from_ncu: bool

    def split_at_headers(self) -> list[Rows]:
        """Each header with the rows under it."""
        starts = [i for i, row in enumerate(self.rows) if i == 0 or _is_header(row)]
        return [self.rows[start:end] for start, end in pairwise([*starts, len(self.rows)])]


def _iter_candidate_tables(file: InputFile, text: str) -> Iterator[WideTable]:
    """Yield the table that starts at each line with a metric name. It can be a title
    without rows.
    """
    for header in find_headers(
        text, _MAY_NAME_A_METRIC, _score_header, max_tries=delimited.MAX_HEADER_CANDIDATES
    ):
        start, delimiter, cells = header.start, header.delimiter, header.cells
        from_ncu = _is_ncu_header(cells)
        if is_transposed := _count_metrics(cells) == 1 and any(map(_is_value, cells)):
            start = _find_table_start(text, start, delimiter)
        table = delimited.remove_messages(text[start:], from_ncu)
        rows = delimited.read_rows(file, table, delimiter)
        rows = [row for row in rows if not _HORIZONTAL_RULE.fullmatch("".join(row))]
        if is_transposed:
            rows = _transpose_rows(rows)
        elif not table.endswith("\n") and _is_last_row_truncated(rows, from_ncu):
            raise delimited.create_truncation_error(file)
        yield WideTable(rows, delimiter, from_ncu)


def _score_header(header: HeaderLine) -> int:
    """Return the number of metric names in `header`, or 0 for a profiler message."""
    is_message = header.line.startswith("==")
    return 0 if is_message else _count_metrics(header.cells)


def _is_ncu_header(header: list[str]) -> bool:
    """Return True for the header of the raw page that the ncu command prints."""
    return "Process ID" in header


def _is_value(cell: str) -> bool:
    """Return True for a number in any locale, or for ncu's `n/a`."""
    return bool(_VALUE.fullmatch(cell[:80]))


def _count_metrics(cells: list[str]) -> int:
    return sum(resolve_metric(cell) is not None for cell in cells)


def _is_header(row: list[str]) -> bool:
    """Return whether `row` names a metric and holds no values."""
    return not any(map(_is_value, row)) and any(map(resolve_metric, row))


def _is_last_row_truncated(rows: Rows, from_ncu: bool) -> bool:
    """Return True if the last row lacks cells that all earlier rows have."""
    if len(rows) <= 2:
        return False
    *earlier, last = rows
    widths = {len(row) for row in earlier}
    is_launch = any(map(_is_value, last)) and (from_ncu or len(last) > 1)
    ends_at_delimiter = from_ncu and not last[-1] and bool(earlier[-1][-1])
    return is_launch and len(widths) == 1 and (len(last) < min(widths) or ends_at_delimiter)


def _find_table_start(text: str, start: int, delimiter: str) -> int:
    """Return the offset of a transposed table, whose launch fields precede the metric row at
    `start`.
    """
    while start > 0:
        above = text.rfind("\n", 0, start - 1) + 1
        line = text[above : start - 1]
        if line.strip() and (delimiter not in line or line.startswith(("==", "#"))):
            break
        start = above
    return start


def _transpose_rows(rows: Rows) -> Rows:
    """Transpose `rows`, starting at the column of metric names. Titles and blank lines are
    dropped.
    """
    filled = [row for row in rows if sum(map(bool, row)) > 1]
    columns = [list(column) for column in zip_longest(*filled, fillvalue="") if any(column)]
    first = next((i for i, column in enumerate(columns) if _count_metrics(column)), 0)
    return columns[first:] or [[]]


TOTAL_ROW = register_warning_code(
    "total_row", "A row of totals or averages was excluded from a table of metrics."
)
_NUMBER = re.compile(r"(?:\(!\) ?)?[-+−]?[.,]?\d")
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?", re.I)
_STATISTIC = re.compile(r"(?:sum|average|avg|mean|median|min|max):?", re.I)
_PRIVATE = re.compile(r"host|process|command|path|environment|:", re.I)
"""Headers that are not labels: they identify the machine, or are ncu's own."""

Grid = NDArray[np.object_]
"""Text cells, by row and column."""


@dataclass(frozen=True)
class _ColumnRoles:
    """The role of each column of a header."""

    header: list[str]
    metrics: dict[int, str]
    """The metrics' names, by position."""
    from_ncu: bool

    @property
    def others(self) -> list[int]:
        """The positions of the launch's fields and of the user's labels."""
        return [index for index in range(len(self.header)) if index not in self.metrics]


@dataclass(frozen=True)
class _TableSegment:
    """The launches under one header. Concatenated exports have several headers."""

    launches: pd.DataFrame
    cells: pd.DataFrame
    labels: pd.DataFrame
    total_rows: int


def read_raw_page(file: InputFile, text: str) -> ParsedText | None:
    """Read an unedited raw page in CSV with Arrow, or return None for `read_wide_table` to try.

    A raw page can have a million launches, which are too many to handle row by row.
    """
    start = text.find('"ID","Process ID"')
    header = split_line(text[start : text.find("\n", start)], ",")
    if start < 0 or "Metric Name" in header:
        return None
    columns = _classify_columns(file, header)
    table = delimited.read_quoted_table(delimited.remove_messages(text[start:], True), len(header))
    if table is None or not columns.metrics or len(table) < 2 or table[0][0].as_py():
        return None
    units = [table[index][0].as_py().strip("[]()") for index in columns.metrics]
    table = table.slice(1)
    if not pc.all(pc.ascii_is_decimal(table[0])).as_py():
        return None
    row_count, metric_count = len(table), len(columns.metrics)
    rows, metrics = np.divmod(np.arange(row_count * metric_count), metric_count)
    by_column = pa.concat_arrays([c for index in columns.metrics for c in table[index].chunks])
    cells = {
        "row": rows,
        "name": pd.Categorical(list(columns.metrics.values())).take(metrics),
        "unit": pd.Categorical(units).take(metrics),
        "value": pd.arrays.ArrowExtensionArray(by_column.take(metrics * row_count + rows)),
    }
    launches = _extract_fields(columns, lambda index: table[index].to_pandas(), row_count)
    description, tool = _detect_format(header)
    return ParsedText(description, launches, pd.DataFrame(cells), delimiter=",", tool=tool)


def read_wide_table(file: InputFile, text: str) -> ParsedText | None:
    """Parse the table in `text`, or return None if it has none."""
    for table in _iter_candidate_tables(file, text):
        parts = [_parse_segment(file, rows, table.delimiter) for rows in table.split_at_headers()]
        if table.from_ncu or any(len(part.cells) for part in parts):
            return _concatenate_segments(parts, table.rows[0], table.delimiter)
    return None


def _parse_segment(file: InputFile, rows: Rows, delimiter: str) -> _TableSegment:
    """Parse one header row and the rows under it into launches, cells and labels."""
    columns = _classify_columns(file, rows[0])
    grid = _build_grid(file, rows[1:], columns, delimiter)
    units, grid = _extract_units(grid, columns)
    grid, total_rows = _select_launch_rows(grid, columns)
    cells = {
        "row": np.repeat(np.arange(len(grid)), len(columns.metrics)),
        "name": np.tile(np.array(list(columns.metrics.values()), dtype=object), len(grid)),
        "unit": np.tile(np.array(units, dtype=object), len(grid)),
        "value": grid[:, list(columns.metrics)].ravel(),
    }
    return _TableSegment(
        _extract_fields(columns, lambda index: grid[:, index], len(grid)),
        pd.DataFrame(cells),
        _extract_labels(grid, columns),
        total_rows,
    )


def _classify_columns(file: InputFile, header: list[str]) -> _ColumnRoles:
    """Find the metric columns of `header`; raise if a metric occurs twice."""
    while header and not header[-1]:
        header = header[:-1]
    metrics = {i: name for i, cell in enumerate(header) if (name := resolve_metric(cell))}
    if from_ncu := _is_ncu_header(header):
        # ncu's own columns come first, and all that follow are metrics, whatever their names.
        rest = range(min(metrics, default=len(header)), len(header))
        metrics = {i: split_header(header[i])[0] for i in rest if header[i].lower() not in FIELDS}
    if len(set(metrics.values())) < len(metrics):
        names = pd.Series(metrics)
        raise file.create_error(
            f"is ambiguous: it has {names[names.duplicated()].iloc[0][:80]} twice",
            "Give each run its own row, with a column that names the run.",
        )
    return _ColumnRoles(header, metrics, from_ncu)


def _build_grid(file: InputFile, body: Rows, columns: _ColumnRoles, delimiter: str) -> Grid:
    """Return the rows without program output, each padded to the width of the header."""
    width = len(columns.header)
    body = [row for row in body if len(row) > 1 or _NUMBER.match(row[0])]
    if columns.from_ncu:
        # A launch starts with its id, and the row of units with an empty cell.
        body = [row for row in body if not row[0] or _is_value(row[0])]
    for row in body:
        if any(map(_is_value, row[width:])):
            raise file.create_error(
                f"is ambiguous: the row that starts with {row[0][:30]!r} has more cells than "
                "the header",
                f"Quote the values that hold {delimiter!r}, or write them without it.",
            )
    padded = [(row + [""] * width)[:width] for row in body]
    return np.array(padded, dtype=object).reshape(len(body), width)


def _extract_units(grid: Grid, columns: _ColumnRoles) -> tuple[list[str], Grid]:
    """Return each metric's unit, from the first row or else from the header, and the remaining
    rows.
    """
    in_header = [split_header(columns.header[index])[1] for index in columns.metrics]
    if not len(grid):
        return in_header, grid
    first_row = grid[0, list(columns.metrics)].tolist()
    in_row = [cell.strip("[]()") for cell in first_row]
    # `1/ns` is a unit, though it starts with a digit.
    has_number = any(_NUMBER.match(cell) for cell in first_row if not cell.startswith("1/"))
    lacks_id = columns.from_ncu and not grid[0, 0]
    if has_number or not (lacks_id or any(map(is_known_unit, in_row))):
        return in_header, grid
    return [below or above for above, below in zip(in_header, in_row, strict=True)], grid[1:]


def _select_launch_rows(grid: Grid, columns: _ColumnRoles) -> tuple[Grid, int]:
    """Return the rows that are launches, and the number of total rows that were dropped."""
    values = grid[:, list(columns.metrics)]
    has_number = np.array([any(map(_NUMBER.match, row)) for row in values], dtype=bool)
    # A launch that failed has `n/a` for every number, but still has its id or its labels.
    failed = (grid[:, columns.others] != "").any(axis=1) & (values != "").all(axis=1)
    is_total = np.zeros(len(grid), dtype=bool)
    if not columns.from_ncu:
        for index in columns.others:
            is_total |= np.array(_mask_total_labels(grid[:, index].tolist()), dtype=bool)
    return grid[(has_number | failed) & ~is_total], int((is_total & has_number).sum())


def _mask_total_labels(column: list[str]) -> list[bool]:
    """Return True for each label of a spreadsheet's summary row. Among names, `sum` can be a
    kernel.
    """
    names = [cell for cell in column if cell and not _is_value(cell)]
    among_numbers = len(names) < len(column) and all(
        _TOTAL.fullmatch(name) or _STATISTIC.fullmatch(name) for name in names
    )
    return [
        bool(_TOTAL.fullmatch(cell) or (among_numbers and _STATISTIC.fullmatch(cell)))
        for cell in column
    ]


def _extract_fields(
    columns: _ColumnRoles, get_column: Callable[[int], ArrayLike], row_count: int
) -> pd.DataFrame:
    """Return the fields of each launch. If two columns hold one field, the first is used."""
    indices = {resolve_field(columns.header[index]): index for index in reversed(columns.others)}
    fields = {field: get_column(index) for field, index in indices.items() if field}
    launches = pd.DataFrame(fields, index=range(row_count))
    if "nvtx" in launches:
        launches["nvtx"] = launches["nvtx"].astype("category").map(extract_innermost_range)
    return launches


def _extract_labels(grid: Grid, columns: _ColumnRoles) -> pd.DataFrame:
    """Return the user's own columns. ncu's exports have none."""
    indices = (
        [] if columns.from_ncu else [i for i in columns.others if _is_label(columns.header[i])]
    )
    return pd.DataFrame({columns.header[i]: grid[:, i] for i in indices}, index=range(len(grid)))


def _is_label(header: str) -> bool:
    """Return whether `header` is a user's column: not a known or private field."""
    name = split_header(header)[0]
    return bool(name) and name.lower() not in FIELDS and not _PRIVATE.search(name)


def _concatenate_segments(
    parts: list[_TableSegment], header: list[str], delimiter: str
) -> ParsedText:
    first_rows = np.cumsum([0, *(len(part.launches) for part in parts[:-1])])
    cells = [
        part.cells.assign(row=part.cells["row"] + first_row)
        for part, first_row in zip(parts, first_rows, strict=True)
    ]
    warnings = []
    if totals := sum(part.total_rows for part in parts):
        message = f"Excluded as totals or averages: {pluralize(totals, 'row')}."
        warnings.append(TOTAL_ROW(message, "If it is a launch, give it another name."))
    description, tool = _detect_format(header)
    return ParsedText(
        description,
        pd.concat([part.launches for part in parts], ignore_index=True),
        pd.concat(cells, ignore_index=True),
        pd.concat([part.labels for part in parts], ignore_index=True),
        delimiter,
        tool,
        tuple(warnings),
    )


def _detect_format(header: list[str]) -> tuple[str, str]:
    """Return a description of the format, and the tool that wrote it."""
    if _is_ncu_header(header):
        return "an ncu raw page (CSV)", NCU
    if {"Kernel", "Context"} <= set(header) and not any("__" in cell for cell in header):
        return "an nvprof metric trace (CSV)", NVPROF
    if {"Function Name", "Demangled Name"} & set(header):
        return "an export of the ncu GUI", NCU
    return "a table of metrics", "unknown"
