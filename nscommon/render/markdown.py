"""A short summary to paste into a pull request."""

import re
from collections.abc import Iterator

from nscommon import document as doc
from nscommon.render.cells import (
    FindingCard,
    compute_shares,
    format_bar_time,
    format_location,
    format_rows,
    is_numeric,
    split_findings,
    split_warnings,
)
from nscommon.render.escape import escape_control_characters
from nscommon.units import format_share, format_time

_MAX_ROWS = 5
_MAX_FINDINGS = 3
# Markup, and what GitHub turns into math, mentions, references, emoji or links.
_SPECIAL = re.compile(r"[\\`*_\[\]|~$]|(?<=\w):(?=[\w/])")
_ENTITIES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;", "#": "#&#8203;"}
)


def _escape_markdown(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", escape_control_characters(text)).translate(_ENTITIES)


def to_markdown(document: doc.Document) -> str:
    """Render the first screen as GitHub Markdown."""
    return "\n\n".join(part for part in _render_parts(document) if part) + "\n"


def _render_parts(document: doc.Document) -> Iterator[str]:
    """Yield the summary, overview and top findings; sections are not rendered."""
    yield f"### {_escape_markdown(document.title)}"
    yield _escape_markdown(" · ".join(f"{key}: {value}" for key, value in document.context.items()))
    yield "\n".join(f"> {_escape_markdown(line)}" for line in document.note.splitlines())
    yield f"**{_escape_markdown(document.verdict)}**"
    yield "\n".join(
        f"- Warning: {_escape_markdown(warning.message)}" for warning in split_warnings(document)[0]
    )
    yield _render_table(
        ["Metric", "Value", "Basis"],
        [False, True, False],
        [[figure.label, figure.value, figure.basis] for figure in document.key_metrics],
    )
    yield from map(_render_block, document.overview)
    cards = split_findings(document, _MAX_FINDINGS)[0]
    yield "\n".join(f"{rank}. {_render_finding(card)}" for rank, card in enumerate(cards, 1))


def _render_finding(card: FindingCard) -> str:
    finding = card.finding
    parts = [
        f"**{_escape_markdown(finding.title)}**{f' ({card.outcome})' if card.outcome else ''}.",
        _escape_markdown(finding.evidence),
        (_escape_markdown(f"Where: {format_location(finding)}.") if finding.location else ""),
        _escape_markdown(finding.fix.removesuffix(finding.line).strip()),
    ]
    lines = [
        escape_control_characters(line).replace("`", "")
        for line in finding.line.split("\n")
        if line
    ]
    if lines[1:]:
        parts.append("".join(f"\n   {line}" for line in ("```", *lines, "```", "")))
    elif lines:
        parts.append(f"`{lines[0]}`")
    notes = {"Risk": finding.risk, "Assumes": finding.assumption}
    parts += [f"*{label}: {_escape_markdown(text)}*" for label, text in notes.items() if text]
    return " ".join(filter(None, parts))


def _render_block(block: doc.Block) -> str:
    """Render a paragraph, bar chart or truncated table; other blocks give ""."""
    match block:
        case doc.Paragraph():
            return _escape_markdown(block.text)
        case doc.StackedBar():
            parts = (
                f"{part.label} {format_time(part.time_ns)} ({format_share(share)})"
                for part, share in compute_shares(block)
            )
            return _escape_markdown(f"{block.label}: {', '.join(parts)}.")
        case doc.RangedBars():
            rows = [[bar.label, format_bar_time(bar)] for bar in block.bars]
            return _render_table(["Plan", block.label], [False, False], rows)
        case doc.Table():
            return _render_table(
                [column.label for column in block.columns],
                [is_numeric(column) for column in block.columns],
                [[cell.text for cell in row] for row in format_rows(block)[:_MAX_ROWS]],
            )
    return ""


def _render_table(labels: list[str], is_numeric_column: list[bool], rows: list[list[str]]) -> str:
    """Return a Markdown table with numbers right-aligned, or "" without rows."""
    if not rows:
        return ""
    rule = ["--:" if is_right_aligned else "---" for is_right_aligned in is_numeric_column]
    lines = [
        list(map(_escape_markdown, labels)),
        rule,
        *(list(map(_escape_markdown, row)) for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
