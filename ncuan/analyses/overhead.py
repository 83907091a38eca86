"""Launch overhead: the part of a launch in which no SM was running the kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ncuan.model import counters
from ncuan.model.collection import (
    DIFFERENT_DEVICES,
    find_collection_warnings,
    list_file_names,
    merge_warnings,
)
from ncuan.model.commands import build_overhead_command
from ncuan.model.metrics import (
    Values,
    get_durations_ns,
    get_label_columns,
    index_metrics,
    select_launches,
)
from ncuan.model.operations import compute_overhead_cycles, compute_overhead_ns
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.profile import Profile
from nscommon.result import Result
from nscommon.units import format_count, pluralize

NEGATIVE_OVERHEAD = register_warning_code(
    "negative_overhead",
    "The two cycle counters come from different passes, and contradict each other.",
)
MISSING_VALUES = register_warning_code(
    "missing_values",
    "Some launches lack a cycle counter, and are excluded from the overhead figures.",
)
SUMMARY_ONLY = register_warning_code(
    "summary_only", "Each row of counters is a mean, which hides spread and spikes."
)

MISS_CYCLES = 800
"""A miss in the instruction cache, the constant cache or a TLB costs up to about this much."""
SPIKE_DEVIATIONS = 3.5
"""Robust standard deviations above the median: the usual limit for an outlier."""
_MAD_TO_DEVIATION = 1.4826
MIN_SPIKE_CYCLES = 200
"""Identical launches normally differ by up to this many cycles."""
MIN_SPIKE_LAUNCHES = 5
"""With fewer launches, the median is too uncertain to detect a spike."""
GRID, ORDER = "grid", "order"


@dataclass(frozen=True, repr=False, eq=False)
class LaunchOverhead(Result):
    """Estimates of the GPU-side cost of launching."""

    profiles: tuple[Profile, ...]
    launches: pd.DataFrame
    """One row per launch. `spike` is `small` (under 800 cycles above the median of identical
    launches), `large` or None.
    """
    kernels: pd.DataFrame
    """Medians and quartiles, per file and kernel."""
    files: pd.DataFrame
    """The same per file."""
    labels: pd.DataFrame
    """The labels of each row of `launches`."""
    by: str
    """What to plot against: `grid`, `order` or a label."""
    floor_cycles: float | None
    """An empty kernel's overhead, where one was given."""
    warnings: tuple[AnalysisWarning, ...]


def overhead(
    profile: Profile,
    *others: Profile,
    kernel: str | Sequence[str] = (),
    by: str | None = None,
    floor: Profile | float | None = None,
) -> LaunchOverhead:
    """Estimate each launch's overhead, for one profile or for several side by side.

    `kernel` selects by name. `by` is `grid`, `order` or a label. `floor` is a profile of an empty
    kernel, or its overhead in cycles.
    """
    profiles = tuple(select_launches(each, kernel) for each in (profile, *others))
    tables = [_measure_launches(each) for each in profiles]
    warnings = [
        (each, [*_find_overhead_warnings(each, table), *find_collection_warnings(each)])
        for each, table in zip(profiles, tables, strict=True)
    ]
    named = [
        table.assign(file=name)
        for table, name in zip(tables, list_file_names(profiles), strict=True)
    ]
    launches = pd.concat(named, ignore_index=True)
    labels = pd.concat([get_label_columns(each) for each in profiles], ignore_index=True)
    floor_cycles = _resolve_floor(floor)
    kernels = _summarize_launches(launches, ["input", "file", "kernel"])
    kernels["above_floor_cycles"] = kernels["median_cycles"] - (floor_cycles or np.nan)
    merged = merge_warnings(warnings)
    if isinstance(floor, Profile):
        merged += tuple(_find_floor_warnings(floor, profiles))
    return LaunchOverhead(
        profiles,
        launches,
        kernels,
        _summarize_launches(launches, ["input", "file"]),
        labels,
        _choose_axis(by, launches, labels),
        floor_cycles,
        merged,
    )


def _measure_launches(profile: Profile) -> pd.DataFrame:
    """Return each launch's overhead and spike; raise `MissingData` if none has one."""
    metrics = index_metrics(profile)
    cycles = compute_overhead_cycles(profile)
    if cycles.isna().all():
        raise _create_missing_metrics_error(profile)
    elapsed = metrics[counters.ELAPSED_MAX]
    shortcut_elapsed = metrics.get_first(counters.DETAILS_ELAPSED, counters.ELAPSED_MAX)
    launches = metrics.launches.assign(
        duration_ns=get_durations_ns(profile),
        elapsed_cycles=elapsed,
        active_cycles=metrics[counters.ACTIVE_MAX],
        overhead_cycles=cycles,
        overhead_ns=compute_overhead_ns(profile),
        overhead_share=cycles / elapsed,
        passes=metrics[counters.PASSES],
        shortcut_cycles=shortcut_elapsed - metrics[counters.DETAILS_ACTIVE],
    )
    launches.insert(0, "input", profile.path)
    excess = _compute_spike_excess(launches)
    size = pd.Series(np.where(excess < MISS_CYCLES, "small", "large"), dtype=object)
    return launches.assign(spike=size.where(excess.notna(), None), spike_cycles=excess)


def _create_missing_metrics_error(profile: Profile) -> MissingData:
    metrics = index_metrics(profile)
    absent = [name for name in (counters.ELAPSED_MAX, counters.ACTIVE_MAX) if name not in metrics]
    cause = f"lacks {' and '.join(absent)}" if absent else "has no launch with both cycle counters"
    if any(warning.code == "failed_launch" for warning in find_collection_warnings(profile)):
        cause += ", and a launch in it failed"
    elif counters.DETAILS_ACTIVE in metrics:
        cause += " (SM Active Cycles is an average over all SMs, idle ones too, and no substitute)"
    return MissingData(profile.path, cause, f"Record with: {build_overhead_command()}")


def _compute_spike_excess(launches: pd.DataFrame) -> Values:
    """Return each spike's cycles above the median of launches with the same kernel, grid
    and block.
    """
    keys = [launches[key] for key in ("kernel", "grid", "block")]
    cycles = launches["overhead_cycles"]
    excess = cycles - cycles.groupby(keys).transform("median")
    deviation = _MAD_TO_DEVIATION * excess.abs().groupby(keys).transform("median")
    has_median = cycles.groupby(keys).transform("count") >= MIN_SPIKE_LAUNCHES
    limit = (SPIKE_DEVIATIONS * deviation).clip(lower=MIN_SPIKE_CYCLES)
    return excess.where(has_median & (excess > limit))


def _summarize_launches(launches: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return overhead statistics grouped by `keys`, omitting unmeasured launches."""
    measured = launches[launches["overhead_cycles"].notna()]
    times = measured["invocations"].where(measured["overhead_ns"].notna())
    groups = measured.assign(
        total_overhead_ns=measured["overhead_ns"] * times,
        total_duration_ns=measured["duration_ns"] * times,
        shortcut_ratio=measured["shortcut_cycles"]
        / measured["overhead_cycles"].where(lambda c: c > 0),
    ).groupby(keys, sort=False)
    cycles = groups["overhead_cycles"]
    return pd.DataFrame(
        {
            "launches": groups["invocations"].sum(),
            "median_cycles": cycles.median(),
            "lower_quartile_cycles": cycles.quantile(0.25),
            "upper_quartile_cycles": cycles.quantile(0.75),
            "min_cycles": cycles.min(),
            "max_cycles": cycles.max(),
            "median_ns": groups["overhead_ns"].median(),
            "median_duration_ns": groups["duration_ns"].median(),
            "median_share": groups["overhead_share"].median(),
            "total_overhead_ns": groups["total_overhead_ns"].sum(min_count=1),
            "total_duration_ns": groups["total_duration_ns"].sum(min_count=1),
            "spikes": groups["spike_cycles"].count(),
            "shortcut_median_cycles": groups["shortcut_cycles"].median(),
            "shortcut_median_ratio": groups["shortcut_ratio"].median(),
        }
    ).reset_index()


def _find_overhead_warnings(profile: Profile, launches: pd.DataFrame) -> Iterator[AnalysisWarning]:
    """Warn of negative overhead, missing counters and rows that are means."""
    cycles = launches["overhead_cycles"]
    of_all = f"of {pluralize(len(launches), 'launch', 'launches')}"
    if negative := int((cycles < 0).sum()):
        yield NEGATIVE_OVERHEAD(
            f"The overhead is negative in {negative:,} {of_all} (down to "
            f"{format_count(cycles.min())} cycles), which is impossible in a single pass. When "
            "ncu needs several passes, as for --set full, the two counters come from different "
            "runs of the kernel. The values are kept, and the others carry the same noise.",
            f"Collect both in one pass: {build_overhead_command()}",
        )
    if lacking := int(cycles.isna().sum()):
        yield MISSING_VALUES(
            f"A cycle counter is missing in {lacking:,} {of_all}, which no figure includes.",
            f"Record with: {build_overhead_command()}",
        )
    if (launches["invocations"] > 1).any():
        yield SUMMARY_ONLY(
            "Each row is the mean of a kernel's launches, so spread and spikes are hidden.",
            "Export again without ncu's --print-summary.",
        )


def _resolve_floor(floor: Profile | float | None) -> float | None:
    """Return the floor in cycles. From a profile, use the smallest grid, where an empty kernel
    costs least.
    """
    if isinstance(floor, Profile):
        launches = _measure_launches(floor).dropna(subset="overhead_cycles")
        blocks = launches["blocks"].fillna(math.inf)
        smallest = launches[blocks == blocks.min()]
        return float(smallest.groupby("kernel")["overhead_cycles"].median().min())
    if floor is not None and not 0 < floor < math.inf:
        raise UsageError(
            "--floor", f"{floor} is not a number of cycles", "Pass a value above zero."
        )
    return floor


def _find_floor_warnings(floor: Profile, profiles: Sequence[Profile]) -> Iterator[AnalysisWarning]:
    """Warn if the empty-kernel profile `floor` took several passes or another GPU."""
    for warning in find_collection_warnings(floor):
        if warning.code == "multi_pass":
            yield replace(warning, message=f"The floor: {warning.message}")
    gpus = {str(name) for each in (floor, *profiles) for name in each.devices["name"].dropna()}
    if len(gpus) > 1:
        yield DIFFERENT_DEVICES(
            f"The floor and the launches come from different GPUs ({', '.join(sorted(gpus))}).",
            "Record the empty kernel on the same GPU.",
        )


def _choose_axis(by: str | None, launches: pd.DataFrame, labels: pd.DataFrame) -> str:
    """Validate `by`, or else choose the first quantity that varies."""
    choices = [ORDER, *([GRID] if launches["blocks"].notna().any() else []), *labels.columns]
    if by is not None:
        for choice in choices:
            if by == choice or (by not in choices and by.lower() == choice.lower()):
                return choice
        raise UsageError(
            "--by", f"the launches have no {by!r}", f"Choose from: {', '.join(choices)}"
        )
    for label in labels.columns:
        values = pd.to_numeric(labels[label], errors="coerce")
        if values.notna().all() and values.nunique() > 1:
            return str(label)
    sizes = launches.groupby("kernel")["blocks"].nunique()
    return GRID if (sizes > 1).all() else ORDER
