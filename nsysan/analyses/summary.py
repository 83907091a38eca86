"""Totals per name: kernels, API calls, transfers and OS calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Column, Document, KeyMetric, Section, Table
from nscommon.kernels import shorten_kernel_name
from nscommon.profile import ColumnSelection, Profile
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.documents import ReportPart, build_time_columns, create_document, rank_kernels
from nsysan.analyses.runner import Analysis, open_summary_view, public, run_analysis
from nsysan.model.arrays import get_category_codes, to_numpy
from nsysan.model.gpu.operations import OPERATIONS, OperationKind, get_gpu_operations
from nsysan.model.gpu.overlap import compute_effective_starts, warn_stream_overlap
from nsysan.model.gpu_usage import mark_gpu_calls, mark_gpu_processes, mark_gpu_threads
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Mask, get_bounds, sum_by
from nsysan.model.scope import (
    Scope,
    build_summary_scope,
    create_no_gpu_work_error,
    warn_hidden_kernels,
    warn_no_gpu_work,
)
from nsysan.model.statistics import read_summary_rows, summarize_by_name
from nsysan.model.view import View

_TIMED = ("start_ns", "end_ns", "name")
_COLUMNS: ColumnSelection = {
    "kernels": (*_TIMED, "device"),
    "api_calls": (*_TIMED, "pid", "tid"),
    "transfers": (*_TIMED, "device", "bytes"),
    "os_calls": (*_TIMED, "pid", "tid"),
}
_KINDS: Mapping[str, str] = {frame: frame.removesuffix("s") for frame in _COLUMNS}


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """One row per name, the largest total first. Totals are sums: overlapping work counts twice."""

    scope: Scope
    kernels: pd.DataFrame
    """From a timeline also `added_ns`: the total, less overlap on each stream."""
    api_calls: pd.DataFrame
    transfers: pd.DataFrame
    """Also the bytes moved, and the bandwidth while a transfer ran."""
    os_calls: pd.DataFrame
    warnings: tuple[AnalysisWarning, ...]


def analyze_summary(view: View) -> Summary:
    """Summarize the records that begin in the window and belong to the selected GPUs."""
    profile, scope = view.profile, view.scope
    if profile.metadata.kind == "summary":
        return _load_saved_summary(profile)
    report_progress("Summarizing")
    totals = _compute_totals(view)
    if not scope.gpus and not any(len(profile.frame(frame, "start_ns")) for frame in _COLUMNS):
        raise create_no_gpu_work_error(profile)
    warnings = (
        *scope.warnings,
        *warn_hidden_kernels(profile),
        *totals.warnings,
        *warn_no_gpu_work(profile, scope),
    )
    return Summary(scope, **totals.tables, warnings=warnings)


@dataclass(frozen=True)
class _SummaryTables:
    tables: dict[str, pd.DataFrame]
    warnings: list[AnalysisWarning]


@persist
def _compute_totals(view: View) -> _SummaryTables:
    profile, work = view.profile, get_gpu_operations(view.profile)
    counts = view.scope.mark_selected_gpus(work) & (
        view.window.contains_starts(get_bounds(work)[0])
        if view.window.host_intervals is None
        else view.window.contains_operations(get_launched_operations(profile))
    )
    tables = {
        "kernels": _aggregate_kernels(profile, counts),
        "api_calls": _aggregate_host_calls(view, "api_calls"),
        "transfers": _aggregate_transfers(profile, counts),
        "os_calls": _aggregate_host_calls(view, "os_calls"),
    }
    return _SummaryTables(tables, list(warn_stream_overlap(profile, counts)))


def _aggregate_kernels(profile: Profile, counts: Mask) -> pd.DataFrame:
    """Return duration statistics per kernel name, for the operations in mask `counts`."""
    work = get_gpu_operations(profile)
    selected = counts & (work["kind"].to_numpy() == OperationKind.KERNEL)
    table, names, added = (
        summarize_by_name(work, selected),
        work["name"],
        get_bounds(work)[1] - compute_effective_starts(profile),
    )
    added[~selected] = 0
    added = sum_by(get_category_codes(names), added, len(names.cat.categories))
    return table.assign(added_ns=added[names.cat.categories.get_indexer(pd.Index(table["name"]))])


def _aggregate_transfers(profile: Profile, counts: Mask) -> pd.DataFrame:
    """Return time and byte totals per transfer name, for operations in mask `counts`."""
    work, rows = get_gpu_operations(profile), profile.frame("transfers", *_COLUMNS["transfers"])
    selected = work["row"].to_numpy()[counts & (work["kind"].to_numpy() == OperationKind.TRANSFER)]
    rows = rows.iloc[selected - (len(work) - len(rows))]
    sizes = rows["bytes"].astype(float).groupby(rows["name"].astype(str))
    return _add_byte_columns(summarize_by_name(rows), sizes.sum(min_count=1))


def _aggregate_host_calls(view: View, frame: str) -> pd.DataFrame:
    profile, gpu = view.profile, view.device
    rows = profile.frame(frame, *_TIMED)
    selected = view.window.contains_calls(get_bounds(rows)[0])
    if gpu is not None and frame == "api_calls":
        selected &= mark_gpu_calls(profile, gpu)
    elif gpu is not None:
        owners = profile.frame(frame, "pid", "tid")
        selected &= mark_gpu_processes(profile, gpu, to_numpy(owners["pid"]))
        selected &= mark_gpu_threads(profile, gpu)[get_thread_table(profile).lookup_threads(owners)]
    return summarize_by_name(rows, selected)


def _add_byte_columns(transfers: pd.DataFrame, sizes: "pd.Series[float]") -> pd.DataFrame:
    """Return a copy with total, mean and per-second bytes; `sizes` is totals by name."""
    total = transfers["name"].map(sizes).astype(float)
    seconds = transfers["total_ns"].astype(float).replace(0, np.nan) / 1e9
    return transfers.assign(
        total_bytes=total.where(total < 2**63).round().astype("Int64"),
        mean_bytes=total / transfers["count"].astype(float),
        bytes_per_second=total / seconds,
    )


def _load_saved_summary(profile: Profile) -> Summary:
    tables = {frame: read_summary_rows(profile, kind) for frame, kind in _KINDS.items()}
    sizes = tables["transfers"].groupby("name")["total_bytes"].first()
    # Sizes are printed in megabytes to three decimals, so a small one reads as zero.
    tables["transfers"] = _add_byte_columns(tables["transfers"], sizes.replace(0, np.nan))
    for frame in ("kernels", "api_calls", "os_calls"):
        del tables[frame]["total_bytes"]
    scope = build_summary_scope(profile)
    return Summary(scope, **tables, warnings=scope.warnings)


SUMMARY = Analysis("summary", analyze_summary, [_COLUMNS, OPERATIONS], needs_work=False)


METHOD = (
    "Totals are sums of durations, so work that overlaps, and calls on several threads, count more "
    "than once. They are not shares of the run. Bandwidth is bytes over the time that the "
    "transfers ran, in decimal units. The standard deviation divides by n − 1.",
)
_TOPICS = {
    "kernels": ("Kernels", "Kernel"),
    "api_calls": ("CUDA calls", "Call"),
    "transfers": ("Transfers", "Transfer"),
    "os_calls": ("OS calls", "Call"),
}


@public
def summary(profile: Profile, window: str = "session", device: int | None = None) -> Summary:
    """Totals per kernel, API call, transfer and OS call, from a timeline or a saved summary."""
    if profile.metadata.kind == "summary":
        return SUMMARY.run(open_summary_view(profile, window, device))
    return run_analysis(SUMMARY, profile, window, device)


@build_document.register
def build_summary_document(result: Summary) -> Document:
    frames = build_json(result)
    stacked = [rows.assign(kind=kind) for kind, rows in frames.items() if len(rows)]
    table = pd.concat(stacked or [result.kernels.assign(kind="kernels")], ignore_index=True)
    return create_document(
        result.scope,
        frames,
        analysis="summary",
        title="Profile summary",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=build_key_metrics(result),
        sections=list(build_sections(result, *_TOPICS)),
        unavailable=find_unavailable_topics(result),
        method=METHOD,
        table=table[["kind", *table.columns.drop("kind")]],
    )


def build_json(result: Summary) -> dict[str, pd.DataFrame]:
    return {kind: getattr(result, kind) for kind in _TOPICS}


def format_summary(result: Summary) -> str:
    kernels = result.kernels
    if kernels.empty:
        return "No kernels are listed here."
    kernels, total_ns = rank_kernels(kernels, result.warnings, "")[0], kernels["total_ns"].sum()
    name = shorten_kernel_name(kernels["name"].iloc[0], 50)
    launches = pluralize(kernels["count"].sum(), "kernel launch", "kernel launches")
    if len(kernels) == 1:
        return f"{launches} of {name} ran for {format_time(total_ns)} in total."
    share = format_share(kernels["share"].iloc[0])
    if any(warning.code == "stream_overlap" for warning in result.warnings):
        return (
            f"{launches} added {format_time(kernels['added_ns'].sum())} to their streams; the "
            f"largest kernel, {name}, is {share} of that."
        )
    return (
        f"{launches} ran for {format_time(total_ns)} in total; the largest kernel, {name}, is "
        f"{share} of that."
    )


def build_key_metrics(result: Summary) -> list[KeyMetric]:
    return [
        KeyMetric(
            _TOPICS[kind][0],
            format_time(rows["total_ns"].sum()),
            f"the sum over {rows['count'].sum():,}",
        )
        for kind, rows in build_json(result).items()
        if len(rows)
    ]


def build_sections(result: Summary, *kinds: str, limit: int = 15) -> Iterator[Section]:
    for kind in kinds:
        rows: pd.DataFrame = getattr(result, kind)
        if rows.empty:
            continue
        topic, label = _TOPICS[kind]
        name = Column("name", label, "kernel" if kind == "kernels" else "name")
        columns = [name, Column("count", "Count", "count")]
        rows, totals = rank_kernels(rows, result.warnings, "Total")
        columns += totals + build_time_columns(
            mean_ns="Mean", median_ns="Median", min_ns="Min", max_ns="Max"
        )
        if kind == "transfers":
            columns[-2:] = [
                Column("total_bytes", "Size", "bytes"),
                Column("bytes_per_second", "Bandwidth", "bandwidth"),
            ]
        shown = [column for column in columns if rows[column.key].notna().any()]
        yield Section(f"{topic}, by total time", [Table(rows, shown, limit)])


def find_unavailable_topics(result: Summary) -> dict[str, str]:
    """Map the topic that the profile lacks data for, if any, to recording advice."""
    if result.scope.window is None:
        topic = "Utilization, idle time, launch delays and timers"
        return {
            topic: "A summary has totals, but no timestamps. "
            f"For a timeline: {result.scope.capture.trace}"
        }
    if result.os_calls.empty:
        return {
            "OS calls": f"None were traced. To trace them: {result.scope.capture.with_os_calls}"
        }
    return {}


def build_report_part(result: Summary) -> ReportPart:
    return ReportPart(
        build_json(result), list(build_sections(result, "transfers", "api_calls", limit=5))
    )
