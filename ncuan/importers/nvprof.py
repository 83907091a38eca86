"""Reads nvprof's metric tables as text, and its kernel times from a run without metrics."""

import re
from collections.abc import Sequence

import pandas as pd

from ncuan.importers.assemble import NVPROF, ParsedText
from ncuan.importers.delimited import create_truncation_error
from ncuan.model import counters
from ncuan.model.collection import INSTRUMENTED_DURATION
from nscommon.io.files import InputFile
from nscommon.io.nvprof import read_summary
from nscommon.io.text_tables import find_tables

_METRIC_HEADER = re.compile(r"Invocations\s+(Metric|Event) Name")
_DEVICE = re.compile(r'Device "(.*)"')
_LEVEL = re.compile(r"\b(?:Idle|Low|Mid|High|Max) \((\d+)\)")
_TRACE_HINT = re.compile("Duration")
_CORRELATION_ID = re.compile(r" \[\d+\]$")
_COLLECTED_METRICS = re.compile(
    r"==\d+== (?:Metric|Event) result|will be replayed|Replaying kernel"
)
_CELLS = ["row", "name", "unit", "minimum", "maximum", "value"]


def read_metric_text(file: InputFile, text: str) -> ParsedText | None:
    """Parse the output of `nvprof --metrics` or `--events`, or return None if `text` has none."""
    start = _METRIC_HEADER.search(text)
    if start is None:
        return None
    launches: dict[tuple[int, str, str], dict[str, str]] = {}
    rows: dict[tuple[int, str, str], int] = {}
    cells = []
    process, device, kernel, has_total = 0, "", "", False
    lines = text[start.start() :].split("\n")
    for line in map(str.strip, lines):
        tokens = _LEVEL.sub(r"\1", line).split()
        if header := _METRIC_HEADER.match(line):
            kernel, has_total = "", header[1] == "Event" and tokens[-1] == "Total"
        elif line.startswith("=="):
            process, kernel = process + ("Profiling application" in line), ""
        elif named := _DEVICE.fullmatch(line):
            device = named[1]
        elif line.startswith("Kernel: "):
            kernel = line.removeprefix("Kernel: ")
        elif kernel and len(tokens) >= 5 and tokens[0].isdigit():
            key = (process, device, kernel)
            launches[key] = {"name": kernel, "device": device, "invocations": tokens[0]}
            values = tokens[-4:-1] if has_total else tokens[-3:]
            cells.append([rows.setdefault(key, len(rows)), tokens[1], "", *values])
    # All rows have the same length, so a shorter last row without a newline is truncated.
    lengths = [len(line.rstrip()) for line in lines[:-1] if line.strip()[:1].isdigit()]
    if kernel and lines[-1].strip()[:1].isdigit() and len(lines[-1]) < min(lengths, default=0):
        raise create_truncation_error(file)
    return ParsedText(
        "an nvprof metric table (text)",
        pd.DataFrame(list(launches.values())),
        pd.DataFrame(cells, columns=_CELLS),
        tool=NVPROF,
    )


def read_timings(file: InputFile, text: str) -> ParsedText | None:
    """Parse nvprof's summary or GPU trace, with the duration as the only metric."""
    printed = _parse_trace(text) or _parse_summary(file, text)
    if printed is None:
        return None
    kind, launches, cells = printed
    if cells.empty:
        raise file.create_error(
            f"is {kind} with no kernel in it", "For its copies and calls, run: nsysan summary FILE"
        )
    warnings = []
    if _COLLECTED_METRICS.search(text):
        warnings.append(
            INSTRUMENTED_DURATION(
                "These times come from an nvprof run that also collected metrics, which can make "
                "them several times too long.",
                "Time the kernels again with no --metrics and no --events.",
            )
        )
    cells = cells.assign(row=range(len(cells)), name=counters.DURATION)
    return ParsedText(kind, launches, cells, tool=NVPROF, warnings=tuple(warnings))


def _parse_summary(file: InputFile, text: str) -> tuple[str, pd.DataFrame, pd.DataFrame] | None:
    """Return (format name, launches, duration cells), or None without a summary."""
    summary = read_summary(file, text)
    if summary.empty:
        return None
    if (summary["name"].eq("") & summary["kind"].eq("kernel")).any():
        raise create_truncation_error(file)
    kernels = summary[summary["kind"] == "kernel"].dropna(subset=["count", "total_ns"])
    kernels = kernels[kernels["count"] > 0]
    times = {"value": "mean_ns", "minimum": "min_ns", "maximum": "max_ns"}
    cells = {key: kernels[column].map("{:.0f}".format).tolist() for key, column in times.items()}
    launches = kernels[["name"]].assign(invocations=kernels["count"].map("{:.0f}".format))
    return "an nvprof summary", launches, pd.DataFrame(cells).assign(unit="ns")


def _is_trace_header(headings: Sequence[str]) -> bool:
    has_grid = "grid size" in headings or "grid x" in headings
    return has_grid and {"start", "duration", "name"} <= set(headings)


def _parse_trace(text: str) -> tuple[str, pd.DataFrame, pd.DataFrame] | None:
    """Return (format name, launches, duration cells), or None without a GPU trace."""
    tables = find_tables(text, _TRACE_HINT, _is_trace_header)
    if not tables:
        return None
    rows = []
    for table in tables:
        unit = ""
        for line in table.lines:
            row = dict(zip(table.headings, table.split_row(line), strict=False))
            duration = row.get("duration", "")
            if duration.isalpha():
                unit = duration
            elif duration[:1].isdigit() and "name" in row:
                # CSV has a column for each dimension, and text one for all three.
                grid, block = (
                    row.get(f"{level} size")
                    or ", ".join(row.get(f"{level} {a}", "") for a in "xyz")
                    for level in ("grid", "block")
                )
                if any(map(str.isdigit, grid)):
                    name = _CORRELATION_ID.sub("", row["name"])
                    where = (row.get("device", ""), row.get("stream", ""))
                    rows.append((name, grid, block, *where, duration, unit))
    columns = ["name", "grid", "block", "device", "stream", "value", "unit"]
    kernels = pd.DataFrame(rows, columns=columns)
    return "an nvprof GPU trace", kernels, kernels[["value", "unit"]]
