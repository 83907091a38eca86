"""Findings and warnings derived from a comparison."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

import pandas as pd

from nscommon.diagnostics import (
    AnalysisWarning,
    Estimate,
    Finding,
    register_finding_code,
    register_warning_code,
)
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.units import format_change, format_estimate, format_number, format_time, pluralize
from nsysan.analyses.compare.analysis import OVERLAP, Comparison
from nsysan.analyses.compare.runs import NO_RANGE
from nsysan.model.view import View
from nsysan.replay.untraced import build_untraced_model

_MIN_NOTABLE_SHARE = 0.02
"""Minimum relative change of a kernel, a range or the overlap that is reported."""
_MAX_LISTED_NAMES = 4


def format_per_step(result: Comparison) -> str:
    """Return " per step" if steps were compared, else an empty string."""
    return " per step" if result.step else ""


def _split_changed_kernels(result: Comparison) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the kernels that appeared, and those that vanished."""
    kernels = result.kernels[result.kernels["kind"] == "kernel"]
    return kernels[kernels["status"] == "appeared"], kernels[kernels["status"] == "vanished"]


def describe_replaced_kernels(result: Comparison) -> str:
    """Describe kernels that replaced others, as after a change of dtype, shape or compiler.

    Return an empty string unless some kernels appeared and others vanished.
    """
    appeared, vanished = _split_changed_kernels(result)
    if not result.complete or appeared.empty or vanished.empty:
        return ""
    return (
        f"{pluralize(len(appeared), 'new kernel')} ({format_time(appeared['after_ns'].sum())}"
        f"{format_per_step(result)}) replaced {len(vanished):,} "
        f"({format_time(vanished['before_ns'].sum())})."
    )


register_finding_code("kernels_appeared", "Kernels were added, and replace none.")
register_finding_code("kernels_vanished", "Kernels were removed, and none replaces them.")
register_finding_code("overlap_lost", "Less GPU work runs concurrently after the change.")
register_finding_code("range_changed", "The host's time in one range doubled.")


def find_comparison_findings(view: View, result: Comparison) -> Iterator[Finding]:
    """Yield findings on added or removed kernels, lost overlap and a slower range."""
    if not result.complete:
        return
    kernels = result.kernels[result.kernels["kind"] == "kernel"]
    appeared, vanished = _split_changed_kernels(result)
    for rows, status, next_step in (
        (appeared, "appeared", "Check that this work was added on purpose."),
        (vanished, "vanished", "Check that the work was removed on purpose."),
    ):
        if len(rows) and not describe_replaced_kernels(result):
            range_names = [
                f"“{shorten_name(name, 30)}”" for name in rows["range"].unique() if name != NO_RANGE
            ]
            where = f", in {', '.join(range_names[:_MAX_LISTED_NAMES])}" if range_names else ""
            launches = format_number(round((rows["after_count"] + rows["before_count"]).sum(), 1))
            evidence = (
                f"{_format_kernel_names(rows)}: {launches} launches and "
                f"{format_change(rows['change_ns'].sum())}{format_per_step(result)}."
            )
            yield Finding(
                f"kernels_{status}",
                f"{pluralize(len(rows), 'kernel')} {status}{where}",
                evidence,
                next_step,
            )
    lost_ns = result.kernels.loc[result.kernels["name"] == OVERLAP, "change_ns"].sum()
    if lost_ns > _MIN_NOTABLE_SHARE * result.gpu_time.before_ns:
        retained = kernels[kernels["status"] == "kept"]
        faster = retained[
            retained["after_ns"] / retained["after_count"]
            < (1 - _MIN_NOTABLE_SHARE) * retained["before_ns"] / retained["before_count"]
        ]
        evidence = f"{format_time(lost_ns)} less work{format_per_step(result)} runs concurrently."
        if len(faster):
            evidence += (
                " These got faster, perhaps only because they now run alone: "
                f"{_format_kernel_names(faster)}."
            )
        title = "Kernels got faster, but overlap was lost" if len(faster) else "Overlap was lost"
        yield Finding(
            "overlap_lost",
            title,
            evidence,
            "Look for a new synchronization, or work that moved to one stream.",
        )
    [top] = result.ranges.head(1).to_dict("records")
    if (
        top["name"] != NO_RANGE
        and top["change_ns"] > _MIN_NOTABLE_SHARE * result.wall_time.before_ns
        and _has_doubled(top)
    ):
        is_slower = result.wall_time.verdict == "slower"
        yield Finding(
            "range_changed",
            f"Host time changed most in “{shorten_name(top['name'], 40)}”",
            f"It went from {format_time(top['before_ns'])} to "
            f"{format_time(top['after_ns'])}{format_per_step(result)}.",
            "Look at what changed in that range."
            if is_slower
            else "Look at that range; more runs would confirm its effect on wall time.",
        )


def _has_doubled(row: Mapping[Any, Any]) -> bool:
    """Host time shifts between ranges from run to run, so only a doubling is reported."""
    return bool(row["after_ns"] > 2 * row["before_ns"])


def _format_kernel_names(kernels: pd.DataFrame) -> str:
    names = list(dict.fromkeys(shorten_kernel_name(name, 40) for name in kernels["name"]))
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    )


_MIN_OVERHEAD_SHARE = 0.25
"""The warning needs at least this share of the change to be estimated as profiler overhead."""
_MIN_WALL_CHANGE = 0.05

WARN_PROFILER_COST = register_warning_code(
    "profiler_cost_changed", "The change in wall time includes a change in profiler overhead."
)


def find_overhead_warnings(
    result: Comparison, before: View, after: View
) -> Iterator[AnalysisWarning]:
    """Warn if profiler overhead explains part of the change in wall time, judging by one run per
    side.
    """
    wall, gpu = result.wall_time, result.gpu_time
    change_ns = wall.after_ns - wall.before_ns
    idle_ns = max(wall.before_ns - gpu.before_ns, wall.after_ns - gpu.after_ns)
    is_small = abs(change_ns) < _MIN_WALL_CHANGE * wall.before_ns
    if (
        is_small
        or not (result.step and result.complete)
        or idle_ns < _MIN_OVERHEAD_SHARE * abs(change_ns)
    ):
        return
    old, new = _estimate_untraced(before, wall.before_ns), _estimate_untraced(after, wall.after_ns)
    if 1 - (new.expected_ns - old.expected_ns) / change_ns >= _MIN_OVERHEAD_SHARE:
        # The share is not stated: it is the difference of two estimates, so it is too uncertain.
        yield WARN_PROFILER_COST(
            f"The {format_time(abs(change_ns))} change in wall time includes profiler overhead, "
            "which scales with host work, so the real change is smaller. Without the profiler, the "
            f"step time is {format_estimate(old)} before and {format_estimate(new)} after.",
            "Time both versions without a profiler.",
        )


def _estimate_untraced(view: View, traced_ns: float) -> Estimate:
    """Scale `traced_ns`, the mean of several runs, by the untraced / traced ratio of one run."""
    model = build_untraced_model(view)
    factor = traced_ns / max(model.run.measured_ns, 1)
    return Estimate(*(round(time_ns * factor) for time_ns in astuple(model.untraced)))
