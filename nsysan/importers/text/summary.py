"""Saved summaries: the output of `nsys stats`, old and new, and nvprof's default output."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nscommon.diagnostics import UNREADABLE_ROWS, AnalysisWarning, register_warning_code
from nscommon.io.files import InputFile
from nscommon.io.numbers import DecimalMark, detect_decimal_mark
from nscommon.io.nvprof import read_summary
from nscommon.io.text_tables import (
    SPACE_ALIGNED,
    PrintedTable,
    extract_numbers,
    find_tables,
    parse_quantities,
)
from nscommon.profile import Metadata, Profile, Source
from nscommon.units import MAX_DURATION_NS, NANOSECONDS, pluralize
from nsysan.importers import vocabulary
from nsysan.importers.text.trace import NSYS_BYTES, detect_capture, detect_size_mark

_HINT = re.compile("total|time", re.IGNORECASE)
_COUNT = ("instances", "num calls", "calls", "count", "operations")
_NAME = ("name", "operation", "range", "kernel name")
_TIMES = {
    "total_ns": ("total time",),
    "mean_ns": ("avg", "average"),
    "median_ns": ("med", "median"),
    "min_ns": ("min", "minimum"),
    "max_ns": ("max", "maximum"),
    "stddev_ns": ("stddev",),
}
_CATEGORIES = {"CUDA_KERNEL": "kernel", "MEMORY_OPER": "transfer", "CUDA_API": "api_call"}
_OTHER_APIS = re.compile("openacc|openmp|mpi|vulkan|opengl|dx1|syscall|video", re.IGNORECASE)
_NEXT_REPORT = re.compile(r"\s*(?:\[\d+/\d+\]|\*\*|Processing|Generat|Running|SKIPPED)")
_NUMBER = re.compile(r"\d[\d.,'’\s]*(?:%|[num]?s)?")

_SEVERAL_SUMMARIES = register_warning_code(
    "several_summaries", "The file holds one report several times, and the first is used."
)


def load_printed_summary(file: InputFile, text: str) -> Profile | None:
    """Load the summaries in `text`, or return None if it has none."""
    rows, tool, repeated, cut = read_summary(file, text), "nvprof", False, 0
    if rows.empty:
        rows, repeated, cut = _parse_nsys_summaries(file, text)
        tool = "Nsight Systems"
    if rows.empty:
        return None
    valid = rows["count"].between(1, 2**53) & (rows["count"] % 1 == 0)
    valid &= rows["total_ns"].between(0, MAX_DURATION_NS)
    if not valid.any():
        raise file.create_error(
            "has no row with a readable count and time", "Save the summary again."
        )
    rows = rows[valid].copy()
    is_call = rows["kind"] == "api_call"
    rows.loc[is_call, "name"] = rows.loc[is_call, "name"].map(vocabulary.strip_api_version)
    warnings = tuple(_find_warnings(cut + int((~valid).sum()), repeated))
    metadata = Metadata(
        kind="summary",
        format="saved summary",
        tool=tool,
        warnings=warnings,
        capture=detect_capture(text),
    )
    return Profile(file.display_path, metadata, Source({"summaries": rows}))


def _is_header(headings: Sequence[str]) -> bool:
    """Return whether `headings` start any nsys report, even one that is not read."""
    # Reports that we do not read must end the table before them, so any with a total counts.
    return len(headings) > 2 and any(h.startswith("total") or h == "pid" for h in headings)


def _parse_nsys_summaries(file: InputFile, text: str) -> tuple[pd.DataFrame, bool, int]:
    """Return the rows, whether a report is repeated, and the number of unreadable rows."""
    tables, unreadable_count = [], 0
    for table in find_tables(text, _HINT, _is_header):
        if None not in (
            table.find_column(*_COUNT),
            table.find_column(*_NAME),
            table.find_column("total time", "total"),
        ):
            cells, incomplete = _split_rows(table)
            unreadable_count += incomplete
            if len(cells):
                tables.append((table, cells))
    numbers: set[str] = set()
    integers: set[str] = set()
    for table, cells in (part for part in tables if "total time" in part[0].headings):
        for position, heading in enumerate(table.headings):
            is_whole = heading in _COUNT or (
                heading == "total time" and _find_unit(table, position) == "ns"
            )
            if heading not in (*_NAME, "gridxyz", "blockxyz"):
                (integers if is_whole else numbers).update(extract_numbers(cells[position]))
    mark = detect_decimal_mark(file, numbers, integers)
    frames: list[pd.DataFrame] = []
    sizes: dict[str, float] = {}
    seen: set[tuple[str, ...]] = set()
    repeated, unreadable_sizes = False, 0
    for table, cells in tables:
        if (total := table.find_column("total")) is not None:
            values = parse_quantities(
                list(cells[total]),
                detect_size_mark(file, cells[total]) or mark,
                _find_unit(table, total),
                NSYS_BYTES,
            )
            unreadable_sizes += int(np.isnan(values).sum())
            sizes = dict(zip(cells[table.find_column(*_NAME)], values, strict=True)) | sizes
            continue
        rows = _parse_time_rows(table, cells, mark)
        signature = (*table.headings, *sorted(set(rows["kind"])))
        repeated |= signature in seen and len(rows) > 0
        seen.add(signature)
        # Several reports can list the same kernels; the first is used.
        frames.append(rows[~rows["kind"].isin({k for frame in frames for k in frame["kind"]})])
    if not any(len(frame) for frame in frames):
        return pd.DataFrame(), False, 0
    rows = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    return (
        rows.assign(total_bytes=rows["name"].map(sizes).astype(float)),
        repeated,
        unreadable_count + unreadable_sizes,
    )


def _split_rows(table: PrintedTable) -> tuple[pd.DataFrame, int]:
    """Return (the complete rows as text cells, the number of incomplete rows)."""
    rows, incomplete, width = [], 0, len(table.headings)
    count, name = table.find_column(*_COUNT) or 0, table.find_column(*_NAME) or 0
    for line in table.lines:
        if _NEXT_REPORT.match(line):
            break
        cells = table.split_row(line)
        if len(cells) < width and table.delimiter == SPACE_ALIGNED and len(cells) == 1:
            cells = line.split(maxsplit=width - 1)  # Pasted through something that eats spaces.
        if len(cells) == width and _NUMBER.fullmatch(cells[count]) and cells[name]:
            rows.append(cells)
        elif len(cells) > 1 and all(map(_NUMBER.fullmatch, cells[:2])):
            incomplete += 1
    return pd.DataFrame(rows, columns=range(width), dtype=object), incomplete


def _find_unit(table: PrintedTable, position: int) -> str:
    """Return a column's unit. Old versions give it once, in the title or the first column."""
    total = table.find_column("total time", "total") or 0
    in_title = re.findall(r"\((?:by size in )?(nanoseconds|[KM]i?B)\)", table.title)
    usual = "ns" if table.headings[total] == "total time" else "unknown"
    if usual != "ns" and in_title:
        usual = in_title[-1]
    return table.units[position] or table.units[total] or usual


def _parse_time_rows(table: PrintedTable, cells: pd.DataFrame, mark: DecimalMark) -> pd.DataFrame:
    """Return each row's name, count, times in ns and kind; drop unknown kinds."""
    names = cells[table.find_column(*_NAME)]
    rows = pd.DataFrame(
        {"name": names, "count": parse_quantities(list(cells[table.find_column(*_COUNT)]), mark)}
    )
    for column, headings in _TIMES.items():
        at = table.find_column(*headings)
        if at is None:
            rows[column] = np.nan
        else:
            rows[column] = parse_quantities(
                list(cells[at]), mark, _find_unit(table, at), NANOSECONDS
            ).round(3)
    if (category := table.find_column("category")) is not None:
        rows["kind"] = cells[category].map(_CATEGORIES)
    else:
        rows["kind"] = _infer_row_kind(table, names)
    return rows[rows["kind"].notna()]


def _infer_row_kind(table: PrintedTable, names: "pd.Series[str]") -> str | None:
    """Infer the rows' kind from the columns and names, since a CSV has no title."""
    if "range" in table.headings:
        return "range"
    if names.str.startswith("[CUDA ").all():
        return "transfer"
    if _OTHER_APIS.search(table.title.rpartition("\n")[2]):
        return None
    if "instances" in table.headings:
        return "kernel"
    if names.str.match("cu(?:da)?[A-Z]").mean() > 0.5:
        return "api_call"
    return "os_call" if names.str.fullmatch(r"[\w:. ]+").mean() > 0.5 else None


def _find_warnings(unreadable: int, repeated: bool) -> Iterator[AnalysisWarning]:
    """Warn of `unreadable` rows, and of a report that is `repeated` in the file."""
    if unreadable:
        yield UNREADABLE_ROWS(
            f"Left out: {pluralize(unreadable, 'row')} cut short, "
            "or with a count, time or size that cannot be read.",
            "Save the summary again, or use the profiler's database.",
        )
    if repeated:
        yield _SEVERAL_SUMMARIES(
            "The file holds the same report more than once. Only the first is used.",
            "Save each run's summary in a separate file.",
        )
