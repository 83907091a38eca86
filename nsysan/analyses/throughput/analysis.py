"""FLOP/s and bandwidth of a trace, from the counters of a separate, short run.

Operation counts do not depend on how fast the profiled run was, so they carry over to every
matching launch of the trace. Times always come from the trace.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ncuan.timeline import (
    INTEGER,
    INTEGER_TENSOR_WORK,
    PRECISIONS,
    TENSOR_NOT_MEASURED,
    Amount,
    ByPrecision,
    build_throughput_command,
    compute_launch_operations,
    compute_quantities,
    create_compiler_fp16_warning,
    mask_compiler_fp16,
    parse_bytes,
    parse_flops,
    split_by_precision,
)
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.signature import extract_function_name
from nscommon.patterns import find_matching_kernels
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result
from nscommon.units import format_quantity, format_share
from nsysan.analyses.runner import Analysis
from nsysan.model.arrays import filter_rows, to_numpy
from nsysan.model.counter_match import SHAPES, group_launches, match_launches, warn_counter_mismatch
from nsysan.model.intervals import Indices, Intervals, get_bounds, iter_groups, sum_by
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.view import View

COUNTS = (*PRECISIONS, "dram_bytes", INTEGER, "compiler_fp16")
PEAKS = (*(f"peak_{precision}" for precision in PRECISIONS), "peak_bytes_per_second")


def match_counters(keys: pd.DataFrame, counters: Profile, command: str) -> pd.DataFrame:
    """Give each (name, grid, block) of a trace the mean counts of the launches that match it.

    `by_bare_name` marks those for which a side lacks some of the template arguments.
    """
    if counters.metadata.kind != "counters":
        raise MissingData(counters.path, "holds no counters", f"Collect them with: {command}")
    measured = compute_launch_operations(counters).assign(
        integer=compute_quantities(counters)[INTEGER].values
    )
    measured["compiler_fp16"] = measured["fp16"].where(mask_compiler_fp16(counters).to_numpy())
    if measured[list(COUNTS)].isna().all(axis=None):
        raise MissingData(
            counters.path, "has no operation or DRAM counters", f"Collect them with: {command}"
        )
    usable = measured[list(COUNTS)].notna().any(axis=1).tolist()
    matches, by_bare_name = match_launches(keys, counters, usable, command)
    owners = np.repeat(np.arange(len(keys)), [len(rows) for rows in matches])
    rows = np.concatenate([np.array(rows, np.intp) for rows in matches])
    values = measured.rename(columns={"duration_ns": "counters_ns"})
    values = values[[*COUNTS, *PEAKS, "counters_ns", "overhead_ns"]].astype(float).iloc[rows]
    weights = np.maximum(to_numpy(counters.frame("kernels", "invocations")["invocations"]), 1)[rows]
    means = values.mul(weights, axis=0).groupby(owners).sum(min_count=1)
    means /= values.notna().mul(weights, axis=0).groupby(owners).sum().replace(0, np.nan)
    flops = values[list(PRECISIONS)].sum(axis=1, min_count=1).groupby(owners)
    means["spread"] = (flops.max() - flops.min()) / flops.mean().replace(0, np.nan)
    return keys.join(means).assign(
        matched=[bool(rows) for rows in matches], by_bare_name=by_bare_name
    )


def _find_estimated_peaks(counters: Profile) -> tuple[str, ...]:
    """Return the names of the peaks that are estimates, without the `peak_` prefix."""
    values = compute_quantities(counters)
    return tuple(
        key.removeprefix("peak_") for key in PEAKS if "estimate" in list(values[key].origins)
    )


GOOD_COVERAGE = 0.9
"""The suggested ncu command profiles the kernels that make up this share of kernel time."""
_MAX_SUGGESTED_KERNELS = 10
_MIN_VISIBLE_SHARE = 0.01
_WIDE_SPREAD = 0.1
"""Totals are called uncertain once launches with one key could move them by this share."""

_WARN_SEVERAL_SHAPES = register_warning_code(
    "several_shapes", "Your counts are applied to several kernels or launch shapes."
)
_WARN_LOW_COVERAGE = register_warning_code(
    "low_coverage", "The counters match under 90% of kernel time."
)
_WARN_PARTLY_MEASURED = register_warning_code(
    "partly_measured", "Only some of the matched kernels have a count."
)
_WARN_COUNTS_VARY = register_warning_code(
    "counts_vary", "Launches with one name, grid and block did different amounts of work."
)


@dataclass(frozen=True, repr=False)
class Throughput(Result):
    """Counts are over the matched launches, and None where they were not measured."""

    scope: Scope
    counters: str | None
    """The path of the counters, or None for the user's own counts."""
    counter_settings: Mapping[str, str]
    coverage: float
    """The matched share of the sum of kernel durations."""
    active_ns: int
    """The time in which a matched kernel ran, summed over GPUs."""
    flops: Mapping[str, float | None]
    dram_bytes: float | None
    peaks: Mapping[str, float | None]
    """Per precision in FLOP/s, and `bytes_per_second`, at the clocks of the counter run."""
    estimated_peaks: tuple[str, ...]
    """Those that come from the GPU's specification, because a counter is missing."""
    kernels: pd.DataFrame
    command: str
    """The ncu command that profiles the top kernels."""
    warnings: tuple[AnalysisWarning, ...]
    compiler_fp16: float = 0
    """The FP16 operations that the compiler seems to have added. `flops` includes them."""


def analyze_throughput(
    view: View,
    *,
    counters: Profile | None = None,
    kernel: str | None = None,
    flops: ByPrecision | None = None,
    dram_bytes: Amount | None = None,
) -> Throughput:
    """Join a trace with counters, or with `flops` and `dram_bytes` per launch of `kernel`."""
    given = _parse_user_counts(flops, dram_bytes)
    if bool(given) != (kernel is not None) or (given and counters):
        raise UsageError(
            "--kernel",
            "requires --flops or --bytes, and cannot be combined with --counters",
            "Give --counters FILE, or --kernel PATTERN with the counts of one launch.",
        )
    profile, scope = view.profile, view.scope
    report_progress("Matching kernels to counters")
    launches = _select_in_scope(profile.frame("kernels", *SHAPES["kernels"]), scope)
    if launches.empty:
        raise MissingData(
            profile.path,
            "has no kernels in this window",
            "Choose another --window; if the program uses graphs, record with: "
            f"{profile.metadata.capture.with_graph_nodes}",
        )
    keys, key_of = _aggregate_launches(launches)
    command = build_throughput_command(_find_top_kernels(keys))
    if counters:
        keys = match_counters(keys, counters, command)
    elif kernel is not None:
        keys = _assign_user_counts(profile, keys, kernel, given)
    else:
        raise MissingData(
            profile.path,
            "is a trace, which has no operation counts",
            f"Give --kernel with --flops or --bytes, or give --counters the file from: {command}"
            if scope.capture.is_nvidia
            else "Give --kernel with --flops or --bytes, or see nsysan operators.",
        )
    matched = keys["matched"].to_numpy(bool)[key_of]
    devices = to_numpy(launches["device"])[matched]
    active = (Intervals.from_frame(launches[matched], rows) for _, rows in iter_groups(devices))
    active_ns = sum((times & scope.span.intervals).total for times in active)
    graphs = _select_in_scope(profile.frame("graphs", "start_ns", "end_ns", "device"), scope)
    whole_ns = max(keys["total_ns"].sum() + graphs["inside_ns"].sum(), 1)
    coverage = float(keys.loc[keys["matched"], "total_ns"].sum() / whole_ns)
    totals = _to_optional_floats(keys[list(COUNTS)].mul(keys["weight"], axis=0).sum(min_count=1))
    peaks = _to_optional_floats(keys[list(PEAKS)].median()) if counters else {}
    warnings = (
        *scope.warnings,
        *_find_warnings(scope, counters, keys, coverage, command),
        *warn_hidden_kernels(profile),
    )
    return Throughput(
        scope,
        counters.path if counters else None,
        counters.metadata.settings if counters else {},
        coverage,
        active_ns,
        {precision: totals[precision] for precision in PRECISIONS},
        totals["dram_bytes"],
        {key.removeprefix("peak_"): peak for key, peak in peaks.items()},
        _find_estimated_peaks(counters) if counters else (),
        _aggregate_by_kernel(keys, whole_ns),
        command,
        warnings,
        totals["compiler_fp16"] or 0,
    )


def _select_in_scope(work: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    """Select the `work` in the window, with the fraction of each launch inside it as `weight`."""
    starts, ends = get_bounds(work)
    inside = scope.span.intervals.measure_overlap(starts, ends)
    weight = np.where(
        ends > starts, inside / np.maximum(ends - starts, 1), scope.span.contains_starts(starts)
    )
    mask = (weight > 0) & np.isin(to_numpy(work["device"]), list(scope.gpus))
    return filter_rows(work.assign(inside_ns=inside, weight=weight), mask)


def _to_optional_floats(values: "pd.Series[float]") -> dict[str, float | None]:
    return {str(key): None if pd.isna(value) else float(value) for key, value in values.items()}


def _parse_user_counts(flops: ByPrecision | None, dram_bytes: Amount | None) -> dict[str, float]:
    """Parse counts keyed by precision (default fp32), plus `dram_bytes` if given."""
    given = {
        key or "fp32": parse_flops(n) for key, n in split_by_precision(flops, "--flops").items()
    }
    return given if dram_bytes is None else given | {"dram_bytes": parse_bytes(dram_bytes)}


def _aggregate_launches(launches: pd.DataFrame) -> tuple[pd.DataFrame, Indices]:
    """Group `launches` by name, grid and block, with each group's count and time."""
    keys, key_of = group_launches(launches)
    keys["count"] = np.bincount(key_of)
    keys["weight"] = np.bincount(key_of, launches["weight"])
    keys["total_ns"] = sum_by(key_of, launches["inside_ns"].to_numpy(), len(keys))
    return keys, key_of


def _find_top_kernels(keys: pd.DataFrame) -> list[str]:
    """Return the largest function names that reach `GOOD_COVERAGE`, up to a maximum."""
    totals = (
        keys.groupby(keys["name"].map(extract_function_name))["total_ns"]
        .sum()
        .sort_values(ascending=False)
    )
    needed = int((totals.cumsum() < GOOD_COVERAGE * totals.sum()).sum()) + 1
    return list(totals.index[: min(needed, _MAX_SUGGESTED_KERNELS)])


def _assign_user_counts(
    profile: Profile, keys: pd.DataFrame, pattern: str, given: Mapping[str, float]
) -> pd.DataFrame:
    """Return `keys` with `given` counts on kernels matching `pattern`; raise if none."""
    matched = keys["name"].isin(find_matching_kernels(keys["name"].unique(), pattern))
    if not matched.any():
        names = ", ".join(
            repr(shorten_kernel_name(name, 40)) for name in _find_top_kernels(keys)[:5]
        )
        raise UsageError(
            profile.path,
            f"no kernel matches {pattern!r}",
            f"Use a glob; its main kernels are {names}.",
        )
    counts = {key: np.where(matched, given.get(key, np.nan), np.nan) for key in COUNTS}
    unmeasured = dict.fromkeys(["counters_ns", "overhead_ns", "spread"], np.nan)
    return keys.assign(matched=matched, **counts, **unmeasured)


def _aggregate_by_kernel(keys: pd.DataFrame, whole_ns: int) -> pd.DataFrame:
    """Compute counts and rates per kernel name. Durations are means over the matched launches."""
    weights = keys["weight"].where(keys["matched"], 0)
    sums = keys[[*COUNTS, "counters_ns", "overhead_ns"]].mul(weights, axis=0)
    sums = sums.assign(
        count=keys["count"],
        matched=keys["count"].where(keys["matched"], 0),
        weight=weights,
        total_ns=keys["total_ns"],
        matched_ns=keys["total_ns"].where(keys["matched"], 0),
    )
    sums = (
        sums.groupby(keys["name"])
        .sum(min_count=1)
        .sort_values("total_ns", ascending=False, kind="stable")
    )
    flops = sums[list(PRECISIONS)].sum(axis=1, min_count=1)
    # A matrix multiply on tensor cores has no other arithmetic: unmeasured, it is not 0 FLOP/s.
    flops = flops.where((flops > 0) | sums["tensor"].notna())
    launches, seconds = (
        sums["weight"].replace(0, np.nan),
        sums["matched_ns"].replace(0, np.nan) / 1e9,
    )
    table = sums[["count", "matched", "total_ns"]].assign(
        share=sums["total_ns"] / whole_ns,
        **{f"{precision}_flops": sums[precision] for precision in PRECISIONS},
        flops_per_second=flops / seconds,
        dram_bytes=sums["dram_bytes"],
        dram_bytes_per_second=sums["dram_bytes"] / seconds,
        intensity=flops / sums["dram_bytes"].replace(0, np.nan),
        trace_duration_ns=sums["matched_ns"] / launches,
        counters_duration_ns=sums["counters_ns"] / launches,
        overhead_ns=sums["overhead_ns"] / launches,
        spread=keys.groupby("name")["spread"].max(),
    )
    return table.reset_index()


def _find_warnings(
    scope: Scope, counters: Profile | None, keys: pd.DataFrame, coverage: float, command: str
) -> Iterator[AnalysisWarning]:
    matched = keys[keys["matched"]]
    if counters is None:
        if len(matched) > 1:
            yield _WARN_SEVERAL_SHAPES(
                f"The pattern matches {len(matched):,} kernels or launch shapes, and your counts "
                "are applied to every launch of each.",
                "Narrow --kernel or --window if they do different amounts of work.",
            )
        return
    yield from warn_counter_mismatch(scope, counters, keys)
    weighted = matched[list(COUNTS)].mul(matched["weight"], axis=0)
    if (
        weighted["compiler_fp16"].sum()
        > _MIN_VISIBLE_SHARE * weighted[list(PRECISIONS)].sum().sum()
    ):
        kernels = matched["name"][matched["compiler_fp16"] > 0].nunique()
        yield create_compiler_fp16_warning(kernels, "The counts include them.")
    if integer := weighted[INTEGER].sum():
        yield INTEGER_TENSOR_WORK(
            f"Tensor cores also did {format_quantity(integer, 'OP')} of integer work, which is "
            "excluded from FLOP counts.",
            "For its rate against its own peak, run ncuan throughput on the counters.",
        )
    if coverage < GOOD_COVERAGE:
        yield _WARN_LOW_COVERAGE(
            f"The counters match only {format_share(coverage)} of kernel time. The figures leave "
            "out the rest.",
            f"Collect counters from the same program and input: {command}",
        )
    if matched["tensor"].isna().any():
        yield TENSOR_NOT_MEASURED(
            "Tensor-core work was not measured. Matmuls do most of their arithmetic "
            "there, so the FLOP/s can be far below the true total.",
            "Collect it with the ncu command at the end of this report.",
        )
    for column in [*PRECISIONS, "dram_bytes"]:
        if matched[column].isna().any() and matched[column].notna().any():
            yield _WARN_PARTLY_MEASURED(
                f"Only some matched kernels have a count of {column}; its total leaves out the "
                "others.",
                "Collect the same metrics for all kernels.",
            )
    flops = matched[list(PRECISIONS)].sum(axis=1) * matched["count"]
    if (flops * matched["spread"].fillna(0)).sum() > _WIDE_SPREAD * flops.sum():
        yield _WARN_COUNTS_VARY(
            "Launches with the same name, grid and block did different amounts of work, so each "
            "is given their mean. The totals hold only if the counter run has the trace's mix of "
            "launches.",
            "Collect counters for whole steps of the program.",
        )


THROUGHPUT = Analysis("throughput", analyze_throughput, [SHAPES])
