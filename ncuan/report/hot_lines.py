"""The source lines where a kernel spends its time, with their stall reasons and wasted work."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ncuan.diagnostics.explain import STALL_TEXTS, format_cause
from ncuan.diagnostics.rule import Bottleneck, KernelCause
from ncuan.diagnostics.slow_variants import detect_debug_build
from ncuan.diagnostics.verdicts import RULES
from ncuan.model.code import HotLine
from ncuan.model.launch import Launch
from ncuan.report import common
from ncuan.report.common import format_kernel_subject
from nscommon.document import Column, Paragraph, Section, Table
from nscommon.units import format_share

_MIN_SHARE = 0.03
_NOT_STALLED = ("stall_selected", "stall_not_selected")


def list_hot_lines(launch: Launch) -> list[dict[str, Any]]:
    """Return the lines with the most samples, and those with the most waste of a bottleneck."""
    if not launch.code.lines:
        return []
    rules = [d for d in RULES.values() if d.measure and isinstance(d.detect(launch), Bottleneck)]
    rows: list[dict[str, Any]] = [
        {
            "source": line.source,
            "code": line.code,
            "share": line.sample_share,
            "stall": _find_top_stall(line),
            "waste": {
                each.cause.value: line.shares[each.measure]
                for each in rules
                if line.shares.get(each.measure, 0) >= _MIN_SHARE
            },
        }
        for line in launch.code.lines
    ]
    return [row for row in rows if row["waste"] or row["share"] >= _MIN_SHARE]


def _find_top_stall(line: HotLine) -> str | None:
    """Return the line's largest stall reason without its `stall_` prefix, or None."""
    stalls = [
        name for name in line.shares if name.startswith("stall_") and name not in _NOT_STALLED
    ]
    top_stall = max(stalls, key=line.shares.__getitem__, default=None)
    return top_stall and top_stall.removeprefix("stall_")


def build_hot_lines_section(names: dict[str, str], launch: Launch) -> Iterator[Section]:
    """Yield nothing for a library kernel, which the user cannot edit, or for a debug build."""
    if launch.library or detect_debug_build(launch) or not (lines := list_hot_lines(launch)):
        return
    rows = pd.DataFrame(lines).assign(
        stall=pd.Series([_describe_stall(row["stall"]) for row in lines], dtype=object),
        waste=[
            ", ".join(
                f"{format_share(share)} ({format_cause(KernelCause(cause))})"
                for cause, share in row["waste"].items()
            )
            for row in lines
        ],
    )
    sampled = launch.code.lines[0].is_sampled
    has_lines = rows["source"].notna().any()
    columns = [
        Column("source", "Line", "name"),
        Column("code", "Code" if has_lines else "Offset and instruction", "name"),
        Column("share", "Of the samples" if sampled else "Of the instructions", "bar"),
        Column("stall", "Mostly waits for"),
        Column("waste", "Of the waste"),
    ]
    text = "A warp waits at the instruction that needs a result, not at the load before it."
    if not has_lines:
        text += f" For source lines: {format_line_info_hint(launch)}."
    note = Paragraph(text)
    name = format_kernel_subject(names[launch.kernel]).replace("The kernel", "the kernel")
    table = Table(rows, common.select_nonempty_columns(rows, columns))
    yield Section(
        f"The hottest {'lines' if has_lines else 'instructions'} of {name}",
        [table, note] if sampled else [table],
    )


def format_line_info_hint(launch: Launch) -> str:
    """Return how to compile with source line information in the kernel's language."""
    return launch.select_by_language(
        "compile with nvcc -lineinfo",
        triton="leave TRITON_DISABLE_LINE_INFO unset",
        numba="use @cuda.jit(lineinfo=True)",
    )


def _describe_stall(stall: str | None) -> str | None:
    """Return what warps wait for in `stall`, falling back to its name."""
    if stall is None:
        return None
    terms = STALL_TEXTS.get(f"stall_{stall.removesuffix('s')}")
    return terms.waits_for if terms else stall.replace("_", " ")
