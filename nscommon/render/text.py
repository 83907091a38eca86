"""Rendering of a document as terminal text."""

import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from nscommon import document as doc
from nscommon.diagnostics import AnalysisWarning
from nscommon.render.cells import (
    COLORS,
    Cell,
    FindingCard,
    build_legend,
    compute_shares,
    find_max_time_ns,
    format_bar_time,
    format_location,
    format_rows,
    format_truncation_note,
    is_numeric,
    split_command,
    split_findings,
    split_warnings,
)
from nscommon.render.escape import escape_control_characters
from nscommon.units import format_share, format_time

_PIPED_WIDTH = 120
_BAR_WIDTH = 40
_SPARK_WIDTH = 60
_SHADES = "·░▒▓█"
_MIN_NAME_WIDTH = 16
_GUTTER = 2
_MAX_HEAT_MAP_ROWS = 16
_MAX_FINDINGS = 3


def to_text(document: doc.Document, *, for_terminal: bool = False) -> str:
    """Render as text. With `for_terminal`, a TTY gets color and its own width."""
    is_tty = for_terminal and sys.stdout.isatty()
    uses_terminal_width = is_tty or (for_terminal and os.environ.get("COLUMNS", "").isdecimal())
    width = max(shutil.get_terminal_size().columns, 60) if uses_terminal_width else _PIPED_WIDTH
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, force_terminal=is_tty, force_jupyter=False)
    for item in _render_document(document, width):
        # A command may overflow, because a wrapped one cannot be copied.
        console.print(item, crop=False, soft_wrap=isinstance(item, Text) and bool(item.no_wrap))
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def _create_text(text: str, style: str = "") -> Text:
    """Return Rich text with its control characters escaped."""
    return Text(escape_control_characters(text), style=style)


def _create_indented_text(text: str, indent: int, style: str = "") -> Padding:
    return Padding(_create_text(text, style), (0, 0, 0, indent))


def _render_document(document: doc.Document, width: int) -> Iterator[RenderableType]:
    yield _create_text(document.title, "bold")
    yield _create_text(
        " · ".join(f"{key}: {value}" for key, value in document.context.items()), "dim"
    )
    yield from map(_create_text, document.note.splitlines())
    yield ""
    yield _create_text(document.verdict, "bold")
    first, below = split_warnings(document)
    yield from _render_warnings(first)
    if document.key_metrics:
        grid = RichTable.grid(padding=(0, 2))
        for justify in ("left", "right", "left"):
            grid.add_column(justify=justify)
        for figure in document.key_metrics:
            grid.add_row(
                _create_text(figure.label),
                _create_text(figure.value, "bold"),
                _create_text(figure.basis),
            )
        yield Padding(grid, (1, 0, 0, 2))
    for block in document.overview:
        yield ""
        yield from _render_block(block, width)
    leading, rest = split_findings(document, _MAX_FINDINGS)
    for rank, card in enumerate(leading if document.first_screen_only else leading + rest, 1):
        yield from _render_finding(rank, card, is_verbose=not document.first_screen_only)
    if document.first_screen_only:
        yield ""
        for card in rest[:_MAX_FINDINGS]:
            name = f" [{card.finding.change}]" if card.finding.change else ""
            yield _create_text(
                f"Also: {card.finding.title}{name}{f' ({card.outcome})' if card.outcome else ''}"
            )
        yield _create_text(document.details_hint, "dim")
        return
    yield from _render_warnings(below)
    for section in document.sections:
        if items := [item for block in section.blocks for item in _render_block(block, width)]:
            yield ""
            yield _create_text(section.heading, "bold")
            yield from items
    if document.unavailable:
        yield ""
        yield _create_text("What this profile cannot show", "bold")
        for topic, remedy in document.unavailable.items():
            yield from _render_advice(f"{topic}. {remedy}", 2)


def _render_finding(rank: int, card: FindingCard, *, is_verbose: bool) -> Iterator[RenderableType]:
    finding, outcome = card.finding, (f" ({card.outcome})" if card.outcome else "")
    if finding.untraced:
        outcome = f": {card.outcome}"
    yield ""
    yield Text.assemble((f"{rank}. {escape_control_characters(finding.title)}", "bold"), outcome)
    yield _create_indented_text(finding.evidence, 3)
    if finding.location:
        yield _create_indented_text(f"Where: {format_location(finding)}", 3)
    yield from _render_advice(
        f"{'Fix' if finding.assumption else 'Next'}: {finding.fix}", 3, finding.line
    )
    if finding.risk:
        yield _create_indented_text(f"Risk: {finding.risk}", 3, "dim")
    if finding.assumption and (is_verbose or finding.best_case):
        yield _create_indented_text(f"Assumes: {finding.assumption}", 3, "dim")


def _render_warnings(warnings: Iterable[AnalysisWarning]) -> Iterator[RenderableType]:
    for warning in warnings:
        yield ""
        yield Text.assemble(("Warning: ", "yellow"), escape_control_characters(warning.message))
        yield from _render_advice(f"Next: {warning.next_step}", 2)


def _render_advice(text: str, indent: int, line: str = "") -> Iterator[RenderableType]:
    """Yield the wrapped prose, then its command or the code `line` unwrapped."""
    prose, command = split_command(text, line)
    yield _create_indented_text(prose, indent)
    for code_line in line.split("\n") if line else filter(None, [command]):
        yield Text(" " * (indent + 2) + escape_control_characters(code_line), no_wrap=True)


def _render_block(block: doc.Block, width: int) -> Iterator[RenderableType]:
    match block:
        case doc.Paragraph():
            yield _create_indented_text(block.text, 2)
        case doc.ShellCommand():
            yield Text("  " + escape_control_characters(block.line), no_wrap=True)
        case doc.NumberedList():
            yield from (
                _create_indented_text(f"{n}. {item}", 2) for n, item in enumerate(block.items, 1)
            )
        case doc.Table():
            yield from _render_table(block, width)
            if format_truncation_note(block):
                yield _create_indented_text(format_truncation_note(block), 2, "dim")
        case doc.StackedBar():
            yield _create_indented_text(block.label, 2)
            yield Padding(_render_stacked_bar(block, width), (0, 0, 0, 4))
        case doc.RangedBars():
            yield _create_indented_text(block.label, 2)
            yield Padding(_render_ranged_bars(block, width), (0, 0, 0, 4))
            if "idle" in (labels := build_legend(block)):
                yield _create_indented_text(f"█ GPU work  ░ {labels['idle']}", 4, "dim")
        case doc.Timeline():
            yield from _render_sparklines(block)
        case doc.HeatMap() if len(block.rows) <= _MAX_HEAT_MAP_ROWS:
            yield from _render_heat_map(block)


def _render_table(table: doc.Table, width: int) -> Iterator[RenderableType]:
    """Fit a table to `width` without truncating any number.

    Headings wrap, and text columns share the remaining width. A table that is still too wide is
    split, and its key columns are repeated.
    """
    rows = format_rows(table)
    natural_widths = [
        max(
            [cell_len(word) for word in column.label.split()]
            + [cell_len(row[i].text) + 2 * row[i].depth for row in rows]
            + [1]
        )
        for i, column in enumerate(table.columns)
    ]
    for number, indices in enumerate(_split_columns(table, natural_widths, width)):
        if number:
            yield ""
        columns = [table.columns[i] for i in indices]
        widths = _fit_column_widths(columns, [natural_widths[i] for i in indices], width)
        narrowed_widths = [
            column_width
            for i, column_width in zip(indices, widths, strict=True)
            if table.columns[i].kind == "kernel" and column_width < natural_widths[i]
        ]
        fitted_rows = format_rows(table, min(narrowed_widths)) if narrowed_widths else rows
        yield _build_rich_table(columns, widths, [[row[i] for i in indices] for row in fitted_rows])


def _compute_table_width(widths: Sequence[int]) -> int:
    return sum(widths) + _GUTTER * (len(widths) + 1)


def _split_columns(table: doc.Table, natural_widths: Sequence[int], width: int) -> list[list[int]]:
    """Return the column indices of each sub-table. Each repeats the leading key columns."""
    min_widths = [
        natural_width if is_numeric(column) else min(natural_width, _MIN_NAME_WIDTH)
        for column, natural_width in zip(table.columns, natural_widths, strict=True)
    ]
    first_text = next((i for i, c in enumerate(table.columns[:3]) if not is_numeric(c)), 0)
    key = list(range(min(first_text + 1, len(natural_widths))))
    parts = [list(key)]
    for i in range(len(key), len(natural_widths)):
        if (
            parts[-1] != key
            and _compute_table_width([min_widths[index] for index in (*parts[-1], i)]) > width
        ):
            parts.append(list(key))
        parts[-1].append(i)
    return parts


def _fit_column_widths(columns: Sequence[doc.Column], widths: list[int], width: int) -> list[int]:
    """Adjust `widths` in place: shrink text columns to fit, then fit the headings."""
    flexible = [i for i, column in enumerate(columns) if not is_numeric(column)]
    for _ in range(_compute_table_width(widths) - width):
        widest = max(flexible, key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _MIN_NAME_WIDTH:
            break
        widths[widest] -= 1
    for i, column in enumerate(columns):  # Spare width keeps headings on one line.
        if _compute_table_width(widths) - _GUTTER + cell_len(column.label) - widths[i] < width:
            widths[i] = max(widths[i], cell_len(column.label))
    return widths


def _build_rich_table(
    columns: Sequence[doc.Column], widths: Sequence[int], rows: Sequence[Sequence[Cell]]
) -> RichTable:
    view = RichTable(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
        header_style="dim",
        width=sum(widths) + _GUTTER * len(widths) - 1,
    )
    for column, column_width in zip(columns, widths, strict=True):
        justify: Literal["left", "right"] = "right" if is_numeric(column) else "left"
        view.add_column(_create_text(column.label), justify=justify, width=column_width)
    for row in rows:
        view.add_row(
            *(
                Text("  " * cell.depth + cell.text, no_wrap=cell.column.kind != "text")
                for cell in row
            )
        )
    return view


def _render_stacked_bar(bar: doc.StackedBar, width: int) -> RichTable:
    grid = RichTable.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        grid.add_column(justify=justify, no_wrap=justify == "right")
    full = min(_BAR_WIDTH, width // 3)
    for part, share in compute_shares(bar):
        blocks = Text("█" * round(share * full), style=COLORS[part.category], no_wrap=True)
        grid.add_row(
            _create_text(part.label), format_time(part.time_ns), format_share(share), blocks
        )
    return grid


def _render_ranged_bars(bars: doc.RangedBars, width: int) -> RichTable:
    grid = RichTable.grid(padding=(0, 2))
    scale = min(_BAR_WIDTH, width // 3) / find_max_time_ns(bars)
    for bar in bars.bars:
        ends = np.rint(np.cumsum([0, *(part.time_ns for part in bar.parts)]) * scale).astype(int)
        blocks = (
            (("░" if part.category == "idle" else "█") * count, COLORS[part.category])
            for part, count in zip(bar.parts, np.diff(ends), strict=True)
        )
        grid.add_row(
            _create_text(bar.label), format_bar_time(bar), Text.assemble(*blocks, no_wrap=True)
        )
    return grid


def _render_heat_map(heat: doc.HeatMap) -> Iterator[RenderableType]:
    for label, values in zip(heat.rows, heat.values, strict=True):
        chunks = np.array_split(np.clip(values, 0, 1), min(_SPARK_WIDTH, len(values)))
        shades = (_SHADES[round(chunk.max() * (len(_SHADES) - 1))] for chunk in chunks)
        yield _create_indented_text(f"{''.join(shades)}  {label}", 2)
    yield _create_indented_text(
        f"{heat.columns[0]} to {heat.columns[-1]}; {_SHADES[-1]} {heat.max_label}", 2, "dim"
    )


def _render_sparklines(timeline: doc.Timeline) -> Iterator[RenderableType]:
    """Yield a line of shaded characters for each tall lane, and then a key."""
    lanes = [lane for lane in timeline.lanes if isinstance(lane, doc.Lane) and lane.tall]
    for lane in lanes:
        filled = np.sum([np.asarray(layer) for layer in lane.layers.values()], axis=0)
        means = [chunk.mean() for chunk in np.array_split(filled, min(_SPARK_WIDTH, len(filled)))]
        levels = np.ceil(np.clip(means, 0, 1) * (len(_SHADES) - 1) - 1e-9).astype(int)
        yield _create_indented_text(
            f"{''.join(_SHADES[level] for level in levels)}  {lane.label}", 2
        )
    if lanes:
        span = f"{format_time(timeline.start_ns)} to {format_time(timeline.end_ns)}"
        key = f"Share of the time: {_SHADES[0]} 0%, up to {_SHADES[-1]} over 75%"
        yield _create_indented_text(f"{span}. {key}", 2, "dim")
