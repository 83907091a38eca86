"""Parses nvprof's summary tables, from text or CSV."""

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from nscommon.io.files import InputFile
from nscommon.io.numbers import detect_decimal_mark
from nscommon.io.text_tables import (
    SPACE_ALIGNED,
    PrintedTable,
    extract_numbers,
    find_tables,
    parse_quantities,
)
from nscommon.units import NANOSECONDS

_HINT = re.compile("duration|calls", re.IGNORECASE)
_STATISTICS = {"time": "total_ns", "avg": "mean_ns", "min": "min_ns", "max": "max_ns"}
_KINDS = {"gpu activities": "kernel", "api calls": "api_call"}
_PREAMBLE = re.compile(r'"?==\d+==')
_STARTS_AS_ROW = re.compile(r'\s*(?:"?(?:GPU activities|API calls)\b|[\d.,]+%\s+[\d.,]+[num]?s\b)')
_TEXT_ROW = re.compile(
    r"\s*(?:([A-Za-z][A-Za-z ()]*):\s*)?([\d.,]+%)" + r"\s+(\S+)" * 5 + r"\s+(.+)"
)


def read_summary(file: InputFile, text: str) -> pd.DataFrame:
    """nvprof's default output as rows of the `summaries` frame; empty if the text has none.

    Each process has its own table, so a name can come more than once. A row that was cut short
    has no name and no figures.
    """
    rows: list[dict[str, str]] = []
    for table in find_tables(text, _HINT, _is_summary_header):
        # Tables per NVTX range repeat work that the main table has counted.
        if not re.search(r'==\s+Range "', table.title.rpartition("\n")[2]):
            rows += _iter_summary_rows(table)
    if not rows:
        return pd.DataFrame()
    printed = pd.DataFrame(rows)
    times = [cell for heading in _STATISTICS for cell in printed[heading]]
    mark = detect_decimal_mark(
        file, extract_numbers(times), extract_numbers(printed["calls"]), default="."
    )
    summary = printed[["kind", "name"]].assign(count=parse_quantities(list(printed["calls"]), mark))
    for heading, column in _STATISTICS.items():
        summary[column] = parse_quantities(list(printed[heading]), mark, "", NANOSECONDS).round(3)
    summary.loc[summary["name"].str.match(r"\[(?:CUDA|Unified) "), "kind"] = "transfer"
    return summary


def _is_summary_header(headings: Sequence[str]) -> bool:
    return {"calls", "name", *_STATISTICS} <= set(headings)


def _iter_summary_rows(table: PrintedTable) -> Iterator[dict[str, str]]:
    """Yield each row's kind, name, calls and times; a truncated row has only a kind."""
    # Before CUDA 9 there is no Type column, and API calls have a table of their own.
    kind: str | None = "api_call" if table.title.rstrip(',;"\t ').endswith("calls:") else "kernel"
    units = dict(zip(table.headings, table.units, strict=True))
    for line in table.lines:
        if _PREAMBLE.match(line):
            return
        if table.delimiter == SPACE_ALIGNED:
            match = _TEXT_ROW.fullmatch(line.rstrip())
            keys = ("type", "percent", "time", "calls", "avg", "min", "max", "name")
            row = dict(zip(keys, match.groups(""), strict=True)) if match else {}
        else:
            row = dict(zip(table.headings, table.split_row(line), strict=False))
        if row.get("time", "").lower() in NANOSECONDS:
            units = row
            continue
        if row.get("type"):
            kind = _KINDS.get(row["type"].lower().rstrip(":"))
        if kind and _is_summary_header(list(row)) and row["name"] and row["calls"][:1].isdigit():
            times_with_units = {
                heading: row[heading] + (units.get(heading, "") if row[heading][-1:] != "s" else "")
                for heading in _STATISTICS
            }
            yield {"kind": kind, "name": row["name"], "calls": row["calls"], **times_with_units}
        elif kind and _STARTS_AS_ROW.match(line):
            yield {"kind": kind, "name": "", "calls": "", **dict.fromkeys(_STATISTICS, "")}
