"""The formatting and the colors that all renderers share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from nscommon import units
from nscommon.diagnostics import AnalysisWarning, Finding, is_decisive
from nscommon.document import Column, Document, RangedBar, RangedBars, Segment, StackedBar, Table
from nscommon.kernels.names import TABLE_NAME_WIDTH, shorten_kernel_names, shorten_name
from nscommon.render.escape import escape_control_characters

_Formats = Mapping[str, Callable[[Any], str]]
_FORMATS: _Formats = {
    "text": str,
    "formatted": str,
    "name": shorten_name,
    "count": units.format_count,
    "number": units.format_number,
    "time": units.format_time,
    "instant": partial(units.format_time, digits=6),
    "change": units.format_change,
    "share": units.format_share,
    "bar": units.format_share,
    "bytes": partial(units.format_quantity, unit="B"),
    "bandwidth": partial(units.format_quantity, unit="B/s"),
    "flops": partial(units.format_quantity, unit="FLOP"),
    "flop_rate": partial(units.format_quantity, unit="FLOP/s"),
}
_MAX_EMBEDDED_ROWS = 100
_COMMAND = re.compile(r"(?<=: )(?:nsys|ncu|nvprof|nsysan|ncuan|compute-sanitizer) .*[^.]$")


@dataclass(frozen=True)
class Cell:
    text: str
    value: Any
    column: Column
    depth: int = 0


@dataclass(frozen=True)
class FindingCard:
    finding: Finding
    outcome: str


def is_numeric(column: Column) -> bool:
    """Return whether `column` is of any kind but text, name or kernel."""
    return column.kind not in ("text", "name", "kernel")


def format_rows(table: Table, kernel_width: int = TABLE_NAME_WIDTH) -> list[list[Cell]]:
    """Return the cells of the displayed rows. Shortened kernel names stay distinct."""
    head = table.rows.head(table.limit)
    keys = [column.key for column in table.columns if column.kind == "kernel"]
    kernels = shorten_kernel_names(
        (name for key in keys for name in head[key].dropna()), kernel_width
    )
    formats = {**_FORMATS, "kernel": kernels.__getitem__}
    rows = []
    for row in head.to_dict("records"):
        depth = int(row[table.indent_by]) if table.indent_by else 0
        rows.append(
            [
                _format_cell(row[column.key], column, depth if position == 0 else 0, formats)
                for position, column in enumerate(table.columns)
            ]
        )
    return rows


def format_hidden_rows(table: Table) -> list[list[Cell]]:
    """Return rows beyond `table.limit`, which a page reveals on sorting, filtering or request."""
    if table.indent_by or len(table.rows) <= table.limit:
        return []
    return format_rows(replace(table, limit=_MAX_EMBEDDED_ROWS))[table.limit :]


def compute_sort_key(cell: Cell) -> str:
    """Return the number of a numeric cell, as text that JavaScript's `parseFloat` accepts."""
    if isinstance(cell.value, str):
        return cell.value.replace(",", "").replace("−", "-")
    return "" if cell.value is None else f"{float(cell.value):.13g}"


def _format_cell(value: Any, column: Column, depth: int, formats: _Formats) -> Cell:
    if pd.isna(value):
        return Cell(column.missing, None, column, depth)
    return Cell(escape_control_characters(formats[column.kind](value)), value, column, depth)


def format_truncation_note(table: Table) -> str:
    """Return a note on the omitted rows, or an empty string if there are none."""
    if len(table.rows) <= table.limit:
        return ""
    return f"The first {table.limit:,} of {len(table.rows):,} rows."


def compute_shares(bar: StackedBar) -> list[tuple[Segment, float]]:
    """Return each nonzero segment with its fraction of the total."""
    total = sum(part.time_ns for part in bar.parts)
    return [(part, part.time_ns / total) for part in bar.parts if part.time_ns > 0 and total > 0]


def format_gain(finding: Finding) -> str:
    """Format a finding's predicted time or, without a prediction, its potential saving."""
    if finding.is_risk and finding.gain_ns == 0 and not finding.needs:
        return "the mean time is unchanged"
    if finding.untraced:
        after = f"after {' and '.join(finding.needs)}" if finding.needs else "alone"
        estimate = ("at best " if finding.best_case else "") + units.format_estimate(
            finding.untraced
        )
        return f"{after}, {estimate} without the profiler"
    after_ns = (
        finding.predicted_window_ns
        if finding.predicted_step_ns is None
        else finding.predicted_step_ns
    )
    if finding.gain_ns and after_ns is not None:
        before, after = units.format_distinct_times(after_ns + finding.gain_ns, after_ns)
        whole = "for the window" if finding.predicted_step_ns is None else "per step"
        return f"{before} → {'at best' if finding.best_case else 'about'} {after} {whole}"
    if not finding.at_stake_ns:
        return ""
    bound = f"potential saving of {units.format_time(finding.at_stake_ns)}"
    if finding.share is None:
        return bound
    return f"{bound}, {units.format_share(finding.share)} of the window"


def split_findings(
    document: Document, max_count: int
) -> tuple[list[FindingCard], list[FindingCard]]:
    """Split into the first screen's findings and the rest.

    The first screen has the plan and the risks or, without a plan, the first `max_count` findings.
    """
    first = [
        FindingCard(
            stage.finding,
            ("then at best " if stage.finding.best_case else "then ")
            + units.format_estimate(stage.after),
        )
        for stage in document.plan
    ]
    planned = [stage.finding for stage in document.plan]
    rest = [
        FindingCard(finding, format_gain(finding))
        for finding in document.findings
        if finding not in planned
    ]
    if first:
        return first + [c for c in rest if c.finding.is_risk], [
            c for c in rest if not c.finding.is_risk
        ]
    count = document.leading_finding_count or max_count
    return rest[:count], rest[count:]


def format_location(finding: Finding) -> str:
    """Format as `train.py:12, forward`."""
    if not (location := finding.location):
        return ""
    source = f"{location.file}:{location.line}"
    if location.is_definition:
        return f"inside {location.function}, defined at {source}"
    return f"{source} (the line to edit)"


def build_legend(bars: RangedBars) -> dict[str, str]:
    """Map the category of each segment with a positive time to its label."""
    return {
        part.category: part.label for bar in bars.bars for part in bar.parts if part.time_ns > 0
    }


def has_ranges(bars: RangedBars) -> bool:
    """Return whether any bar's estimate has distinct low and high ends."""
    return any(bar.estimate.low_ns < bar.estimate.high_ns for bar in bars.bars)


def format_bar_time(bar: RangedBar, *, with_range: bool = True) -> str:
    """Format as `14.9 ms, measured` or `about 15 ms (12 to 19), predicted`."""
    estimate = bar.estimate
    if bar.source == "measured" or bar.is_exact:
        text = units.format_time(estimate.expected_ns)
    else:
        text = units.format_estimate(estimate, with_range=with_range)
    return f"{text}, {bar.source}" if bar.source else text


def find_max_time_ns(bars: RangedBars) -> int:
    """Return the largest upper bound of the bars' estimates, and at least 1."""
    return max(1, *(bar.estimate.high_ns for bar in bars.bars))


def split_warnings(document: Document) -> tuple[list[AnalysisWarning], list[AnalysisWarning]]:
    """Split into the warnings at the top of the page and those at the bottom."""
    first = [w for w in document.warnings if not document.decisive_first or is_decisive(w)]
    first = [warning for warning in first if warning not in document.side_warnings]
    return first, [warning for warning in document.warnings if warning not in first]


def split_command(advice: str, line: str = "") -> tuple[str, str]:
    """Split `advice` into its prose and its trailing code `line` or shell command."""
    if line:
        return advice.removesuffix(line).rstrip(), line
    command = _COMMAND.search(advice)
    return (advice[: command.start()].rstrip(), command[0]) if command else (advice, "")


# One color per category, from Okabe and Ito's and Paul Tol's color-blind-safe palettes.
COLORS: Mapping[str, str] = {
    # GPU activity.
    "compute": "#0072b2",
    "transfer": "#e69f00",
    "idle": "#d5d9de",
    "communication": "#882255",
    "communication_hidden": "#88ccee",
    "wait": "#d55e00",
    "sm_active": "#009e73",
    # Kernel classes.
    "matmul": "#0072b2",
    "convolution": "#004488",
    "attention": "#56b4e9",
    "normalization": "#009e73",
    "elementwise": "#9ad0c2",
    "reduction": "#6f4c9b",
    "optimizer": "#b58fc2",
    "memory": "#f0e442",
    "other": "#5c7f9e",
    "operator": "#c9d6c3",
    "range": "#9fb3c8",
    "waiting": "#7b8794",
    # Idle causes, which are also the host's states.
    "startup": "#7b8794",
    "shutdown": "#3e4c59",
    "launch_latency": "#88ccee",
    "profiler": "#cc79a7",
    "module_load": "#332288",
    "allocation": "#999933",
    "synchronization": "#7f5539",
    "copy_call": "#ddcc77",
    "launch_call": "#44aa99",
    "other_api": "#aa4499",
    "os_wait": "#117733",
    "host_code": "#d55e00",
    "unknown": "#b8bfc7",
    "mpi": "#661100",
    "host_callback": "#cc6677",
    "lost_records": "#9aa5b1",
    # A server's iterations.
    "prefill": "#e69f00",
    "decode": "#0072b2",
    "mixed": "#cc79a7",
    # The intervals of an event timer in which no work ran.
    "before": "#7b8794",
    "between": "#b8bfc7",
    "after": "#3e4c59",
    # Reference lines and outliers.
    "reference": "#52606d",
    "outlier": "#d55e00",
}

SERIES_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#332288", "#56b4e9", "#999933")
