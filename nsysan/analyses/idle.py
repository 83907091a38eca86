"""Attribution of each GPU's idle time to causes, NVTX ranges and gap sizes, and its findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.document import (
    Column,
    Document,
    KeyMetric,
    Lane,
    Section,
    Segment,
    StackedBar,
    Table,
    Timeline,
)
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import format_quantity, format_share, format_time, pluralize
from nsysan.analyses.documents import (
    CAUSE_LABELS,
    ReportPart,
    build_gpu_columns,
    build_time_columns,
    create_document,
    format_gpu_prefix,
    format_window,
    lowercase_first,
)
from nsysan.analyses.launches import build_launch_bound_finding
from nsysan.analyses.runner import (
    MIN_FINDING_SHARE,
    Analysis,
    format_gpu_average,
    public,
    run_analysis,
)
from nsysan.analyses.utilization.report import build_transfer_finding
from nsysan.model.arrays import NONE, concatenate_gpu_tables, get_category_codes
from nsysan.model.gpu.operations import compute_busy_intervals, find_gaps, find_operation_before
from nsysan.model.host.calls import (
    CALL_KINDS,
    LAUNCHES,
    CallKind,
    find_calls_during,
    get_host_calls,
    get_launched_operations,
    mark_first_launches,
    warn_unmatched_launches,
)
from nsysan.model.host.nvtx import RANGES, warn_unclosed_ranges
from nsysan.model.host.states import HOST_STATES, get_host_states
from nsysan.model.idle.causes import CAUSES, IdleCause, attribute_idle_time
from nsysan.model.idle.launch_bound import MAX_LAUNCH_GAP_NS, find_launch_bound_regions
from nsysan.model.idle.partition import Partition, RangeTimeline, build_idle_range_timeline
from nsysan.model.intervals import Intervals, Times, get_bounds, sum_by
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.steps.detection import find_loop
from nsysan.model.transfers import (
    PAGEABLE,
    find_dominant_transfers,
    find_pageable_copies,
    measure_compute_time,
)
from nsysan.model.view import View
from nsysan.model.windows import Window
from nsysan.optimizations.candidates import find_gainful_findings, merge_optimization_findings
from nsysan.optimizations.idle_causes import RECOMMENDATIONS
from nsysan.replay.call_sequence import REPLAY_COLUMNS

_GAP_SIZES_NS = (10_000, 100_000, 1_000_000, 10_000_000, 100_000_000)
_LONGEST_GAP_COUNT = 10
_MIN_HOST_CODE_SHARE = 0.05
"""From this share of the window, warn that untraced sleeps count as host code."""

_WARN_NO_OS_TRACE = register_warning_code(
    "no_os_trace", "OS calls were not traced, so host code may include sleeping and waiting."
)


@dataclass(frozen=True, repr=False)
class Idle(Result):
    """Every frame has a `device` column. `causes`, `ranges` and `gap_sizes` each add up to idle."""

    scope: Scope
    devices: pd.DataFrame
    """Per GPU: the window, its idle time, and the time lost to copies from pageable memory."""
    causes: pd.DataFrame
    ranges: pd.DataFrame
    """Idle time by the host's innermost NVTX range, with the main cause there."""
    gap_sizes: pd.DataFrame
    longest_gaps: pd.DataFrame
    over_time: pd.DataFrame
    """Per GPU and bin, the share of each cause."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()


def compute_idle_time(view: View) -> Idle:
    """Attribute all idle time in the window by cause, by NVTX range and by gap size."""
    report_progress("Explaining idle time")
    frames = concatenate_gpu_tables({gpu: _compute_gpu_frames(view, gpu) for gpu in view.gpus})
    frames["longest_gaps"] = frames["longest_gaps"].nlargest(_LONGEST_GAP_COUNT, "duration_ns")
    warnings = (*view.scope.warnings, *_find_warnings(view.profile, view.scope, frames["causes"]))
    return Idle(view.scope, warnings=warnings, findings=(), **frames)


@persist
def _compute_gpu_frames(view: View, gpu: int) -> dict[str, pd.DataFrame]:
    """Return one GPU's rows of each frame of `Idle`, by field name."""
    profile, window = view.profile, view.window
    causes, idle_ranges = attribute_idle_time(view, gpu), build_idle_range_timeline(view, gpu)
    idle_times = window.intervals - compute_busy_intervals(profile)[gpu]
    totals = {
        "window_ns": window.duration_ns,
        "idle_ns": idle_times.total,
        "pageable_copy_ns": find_pageable_copies(view, gpu).exposed.total,
    }
    gap_sizes = _build_gap_histogram(idle_times)
    del idle_times
    edges = window.compute_bin_edges()
    binned = {c: causes.measure_overlap(c, edges[:-1], edges[1:]) / np.diff(edges) for c in CAUSES}
    return {
        "devices": pd.DataFrame([totals]),
        "causes": pd.DataFrame({"cause": CAUSES, "idle_ns": [causes.sum_cause(c) for c in CAUSES]}),
        "ranges": _sum_by_range(idle_ranges, causes, window),
        "gap_sizes": gap_sizes,
        "longest_gaps": _find_longest_gaps(profile, gpu, causes, idle_ranges, window),
        "over_time": pd.DataFrame(binned),
    }


def _sum_by_range(idle_ranges: RangeTimeline, causes: Partition, window: Window) -> pd.DataFrame:
    """Return the idle time and its main cause per NVTX range, largest first."""
    table = pd.DataFrame(
        {
            cause: idle_ranges.sum_cause_by_range(causes, cause, window.intervals).to_numpy()
            for cause in causes
        }
    )
    ranges = pd.DataFrame(
        {
            "range": pd.Series([*idle_ranges.series.categories, None], dtype=object),
            "idle_ns": table.sum(axis=1),
            "main_cause": table.idxmax(axis=1),
            "main_cause_ns": table.max(axis=1),
        }
    )
    return ranges[ranges["idle_ns"] > 0].sort_values("idle_ns", ascending=False, kind="stable")


def _build_gap_histogram(idle_times: Intervals) -> pd.DataFrame:
    sizes = np.searchsorted(_GAP_SIZES_NS, idle_times.lengths, "right")
    count = len(_GAP_SIZES_NS) + 1
    return pd.DataFrame(
        {
            "from_ns": [0, *_GAP_SIZES_NS],
            "count": np.bincount(sizes, minlength=count),
            "idle_ns": sum_by(sizes, idle_times.lengths, count),
        }
    )


def _find_longest_gaps(
    profile: Profile, gpu: int, causes: Partition, idle_ranges: RangeTimeline, window: Window
) -> pd.DataFrame:
    gaps = find_gaps(profile)[gpu]
    inside = window.intervals.measure_overlap(gaps.times.starts, gaps.times.ends)
    rows = pd.Series(inside).nlargest(_LONGEST_GAP_COUNT).index.to_numpy()
    rows = rows[inside[rows] > 0]
    starts: Times = gaps.times.starts[rows]
    ends: Times = gaps.times.ends[rows]
    shares = np.array([causes.measure_overlap(cause, starts, ends) for cause in causes])
    names = get_launched_operations(profile)["name"].array
    pieces = [
        Intervals.from_span(*gap) & window.intervals for gap in zip(starts, ends, strict=True)
    ]
    return pd.DataFrame(
        {
            "start_ns": np.array([piece.starts[0] for piece in pieces], np.int64),
            "duration_ns": inside[rows],
            "cause": np.array(list(causes))[shares.argmax(axis=0)],
            "range": pd.Series(
                [_find_largest_label(idle_ranges.sum_by_range(piece)) for piece in pieces],
                dtype=object,
            ),
            "before": np.asarray(
                names.take([find_operation_before(profile, gpu, gap) for gap in rows])
            ),
            "after": np.asarray(names[gaps.after[rows]]),
        }
    )


def _find_largest_label(totals: "pd.Series[int]") -> object:
    """Return the index label of the largest total."""
    return totals.index[int(totals.to_numpy().argmax())]


def _find_warnings(
    profile: Profile, scope: Scope, causes: pd.DataFrame
) -> Iterator[AnalysisWarning]:
    totals = causes.groupby("cause")["idle_ns"].mean()
    if totals[IdleCause.UNKNOWN]:
        work = scope.filter_operations(get_launched_operations(profile))
        yield from warn_unmatched_launches(
            profile, work, "The gaps before them have an unknown cause."
        )
    is_significant = totals[IdleCause.HOST_CODE] >= _MIN_HOST_CODE_SHARE * scope.span.duration_ns
    if is_significant and not get_host_states(profile).has_os_calls:
        yield _WARN_NO_OS_TRACE(
            f"OS calls were not traced, so the {format_time(totals[IdleCause.HOST_CODE])} "
            "attributed to host code may include sleeping and waiting.",
            "The trace has stacks: open it in Perfetto to see what Python ran in the longest gaps."
            if "with_stack" in profile.metadata.settings
            else f"To tell them apart: {profile.metadata.capture.with_os_calls}",
        )
    yield from warn_hidden_kernels(profile)
    yield from warn_unclosed_ranges(profile)


_LAUNCH_CAUSES = (
    IdleCause.LAUNCH_CALL,
    IdleCause.LAUNCH_LATENCY,
    IdleCause.HOST_CODE,
    IdleCause.OTHER_API,
    IdleCause.COPY_CALL,
)
"""Inside a launch-bound region, these causes all count as launch overhead."""
_MIN_VISIBLE_SHARE = 0.005
"""A smaller share is lost in rounding to three digits."""
_MIN_RANGE_SHARE = 0.2

_OPTIMIZATIONS = (
    "cuda_graph",
    "keep_memory",
    "fewer_syncs",
    "pin_memory",
    "stable_shapes",
    "debug_mode_off",
    "loader_workers",
    "move_to_gpu",
    "shorter_host_work",
)
"""The optimizations that remove idle time from a loop."""

IDLE = Analysis(
    "idle",
    compute_idle_time,
    [LAUNCHES, HOST_STATES, PAGEABLE, RANGES, REPLAY_COLUMNS],
    prefetches=[lambda view: find_loop(view) and find_gainful_findings(view, *_OPTIMIZATIONS)],
)


def find_idle_findings(view: View, result: Idle) -> Iterator[Finding]:
    """Yield the findings. A prediction replaces the measured finding with the same code."""
    yield from merge_optimization_findings(
        view, [*list_cause_findings(view), *_find_transfer_findings(view, result)], *_OPTIMIZATIONS
    )


def find_measured_idle_findings(view: View, result: Idle) -> Iterator[Finding]:
    """Yield the findings without predictions, for a single rank of a distributed job."""
    yield from merge_optimization_findings(
        view, [*list_cause_findings(view), *_find_transfer_findings(view, result)]
    )


def _find_transfer_findings(view: View, result: Idle) -> Iterator[Finding]:
    """Yield findings on pageable and other transfers that ran with no kernel running."""
    gpus = view.gpus
    pageable = [find_pageable_copies(view, gpu) for gpu in gpus]
    if pageable_ns := sum(copies.exposed.total for copies in pageable) // len(gpus):
        rate = max(pageable, key=lambda copies: copies.exposed.total).bytes_per_second
        yield Finding(
            "pageable_copies",
            "Copies from pageable memory",
            f"Copies to or from pageable host memory ran for {format_time(pageable_ns)}"
            f"{format_gpu_average(len(gpus))} with no kernel running, at "
            f"{format_quantity(rate, 'B/s')}. "
            "They count as busy, not as idle.",
            "",
            pageable_ns,
        )
    compute_ns = sum(measure_compute_time(view, gpu) for gpu in gpus)
    busy_ns = int((result.devices["window_ns"] - result.devices["idle_ns"]).sum())
    rest_ns = (busy_ns - compute_ns) // len(gpus) - pageable_ns
    subject = "Other copies and memsets" if 100 * pageable_ns > rest_ns else "Copies and memsets"
    finding = build_transfer_finding(rest_ns, compute_ns // len(gpus), len(gpus), subject)
    if rest_ns > pageable_ns and (total := find_dominant_transfers(view)):
        size = format_quantity(total.byte_count, "B") + (" in total" if gpus[1:] else "")
        rate_text = format_quantity(total.byte_count / total.duration_ns * 1e9, "B/s")
        copies = f"{total.direction.capitalize()} copies move {size}, at {rate_text}."
        finding = replace(finding, evidence=f"{copies} {finding.evidence}")
    yield finding


def list_cause_findings(view: View) -> list[Finding]:
    """Return a finding for each significant idle cause. Times are means over the GPUs."""
    return [Finding(**values) for values in _compute_cause_finding_fields(view)]


@persist
def _compute_cause_finding_fields(view: View) -> list[dict[str, Any]]:
    """Return the idle-cause findings as dicts of their fields, which can be persisted."""
    names = ("code", "title", "evidence", "next_step", "at_stake_ns", "subject")
    return [{name: getattr(item, name) for name in names} for item in _iter_cause_findings(view)]


def _iter_cause_findings(view: View) -> Iterator[Finding]:
    gpus, window_ns = view.gpus, view.window.duration_ns
    launching_ns = 0
    regions = [find_launch_bound_regions(view, gpu) for gpu in gpus]
    for cause, advice in RECOMMENDATIONS.items():
        charged, within = _resolve_cause(view, cause)
        causes = [attribute_idle_time(view, gpu) for gpu in gpus]
        whole_ns = sum(item.sum_cause(charged, within) for item in causes)
        excluded = [
            item.times if cause in _LAUNCH_CAUSES else Intervals.from_bounds() for item in regions
        ]
        times = [within - item for item in excluded]
        total_ns = sum(
            item.sum_cause(charged, remaining)
            for item, remaining in zip(causes, times, strict=True)
        )
        launching_ns += whole_ns - total_ns
        if total_ns and total_ns >= MIN_FINDING_SHARE * window_ns * len(gpus):
            excluded_note = ""
            if whole_ns - total_ns > _MIN_VISIBLE_SHARE * whole_ns:
                more = format_time((whole_ns - total_ns) / len(gpus))
                excluded_note = f" Another {more} falls in launch-bound regions, and counts there."
            name, share = _find_dominant_range(view, charged, times)
            range_note = (
                f" {format_share(share)} of it lies in the NVTX range “{shorten_name(name, 40)}”."
            )
            evidence = (
                "The GPU was idle for "
                f"{format_time(total_ns / len(gpus))}{format_gpu_average(len(gpus))} "
                f"{advice.circumstance}."
                f"{_format_dominant_call(view, cause, times)}{range_note if name else ''}"
                f"{excluded_note}"
            )
            yield Finding(
                cause,
                advice.title,
                evidence,
                advice.next_step.format(capture=view.scope.capture),
                total_ns // len(gpus),
                subject=name or None,
            )
    if launching_ns:
        table = pd.concat([item.table for item in regions if len(item.table)])
        yield build_launch_bound_finding(table, launching_ns // len(gpus), len(gpus))


def _resolve_cause(view: View, code: str) -> tuple[str, Intervals]:
    """Return the idle cause behind the finding code, and the intervals in which it counts.

    Untraced lazy module loading appears as slow first launches, which a CUDA graph does not remove,
    so they are split off from the other launch calls.
    """
    window = view.window.intervals
    if code not in (IdleCause.LAUNCH_CALL, "first_launches"):
        return code, window
    work = get_launched_operations(view.profile)[mark_first_launches(view.profile)]
    slow = work[
        (work["call"] != NONE) & (work["call_end_ns"] - work["call_start_ns"] > MAX_LAUNCH_GAP_NS)
    ]
    first, rest = window.split_by(Intervals.from_bounds(slow["call_start_ns"], slow["call_end_ns"]))
    return IdleCause.LAUNCH_CALL, rest if code == IdleCause.LAUNCH_CALL else first


def _format_dominant_call(view: View, cause: str, within: Sequence[Intervals]) -> str:
    """Return a sentence naming the CUDA call with at least half of the cause's time, if any."""
    if cause != IdleCause.STARTUP and cause not in CALL_KINDS:
        return ""
    calls = get_host_calls(view.profile)
    names, (starts, ends) = calls["name"].cat.categories, get_bounds(calls)
    pieces: Iterable[Intervals] = (
        piece & selection
        for gpu, selection in zip(view.gpus, within, strict=True)
        for piece in attribute_idle_time(view, gpu).iter_chunks(cause)
    )
    totals, whole_ns = np.zeros(len(names), np.int64), 0
    for intervals in filter(len, [Intervals.union_all(pieces)] if view.gpus[1:] else pieces):
        whole_ns += intervals.total
        selection = find_calls_during(view.profile, intervals.starts[0], intervals.ends[-1])
        if cause != IdleCause.STARTUP:
            selection = selection[
                get_category_codes(calls["kind"])[selection]
                == list(CALL_KINDS).index(CallKind(cause))
            ]
        totals += sum_by(
            get_category_codes(calls["name"])[selection],
            intervals.measure_overlap(starts[selection], ends[selection]),
            len(names),
        )
    if not len(totals) or 2 * totals.max() < whole_ns:
        return ""
    return f" Most of that was in {shorten_name(names[int(np.argmax(totals))])}."


def _find_dominant_range(view: View, cause: str, within: Sequence[Intervals]) -> tuple[str, float]:
    """Return the NVTX range with most of the cause's time and its share, or `("", 0)`."""
    parts = [
        build_idle_range_timeline(view, gpu).sum_cause_by_range(
            attribute_idle_time(view, gpu), cause, intervals
        )
        for gpu, intervals in zip(view.gpus, within, strict=True)
    ]
    totals = np.sum([part.to_numpy() for part in parts], axis=0)
    if not totals[:-1].any():
        return "", 0
    largest = int(totals[:-1].argmax())
    share = totals[largest] / totals.sum()
    return (parts[0].index[largest], share) if share >= _MIN_RANGE_SHARE else ("", 0)


METHOD = (
    "Each idle gap ends with some GPU work. After that work's launch call returned, the gap is "
    "launch latency. Earlier time is attributed to the launching thread's activity or, if that "
    "thread was waiting for work, to the active thread's. The causes add up to the idle time, "
    "exactly. An NVTX range tells where the host was during a gap, and not why.",
    "Gains are upper bounds: they assume that the idle time is removed and that nothing else "
    "delays the GPU. No time is counted twice.",
)
_CIRCUMSTANCES = {
    "unknown": "of a cause that the profile cannot show",
    "lost_records": "where GPU records are missing, so it may not have been idle at all",
    "mpi": "while the host was inside an MPI call",
    "host_callback": "while a host callback blocked the stream",
}
_MIN_LEGEND_SHARE = 0.005
"""A cause with a smaller share of the total gets no legend entry."""


@public
def idle(profile: Profile, window: str = "api", device: int | None = None) -> Idle:
    """Account for all idle time: by cause, by NVTX range and by the size of the gap."""
    return run_analysis(IDLE, profile, window, device, find_idle_findings)


@build_document.register
def describe_idle(result: Idle) -> Document:
    window = result.scope.span
    idle_ns = result.devices["idle_ns"].mean()
    lanes = [
        Lane(f"GPU {gpu} idle", lane.layers, tall=True)
        for gpu, lane in build_cause_lanes(result).items()
    ]
    description = "Height is the idle share of each bin, coloured by cause; blank means busy."
    timeline = Timeline(description, window.start_ns, window.end_ns, lanes, build_legend(result))
    label = f"Why the GPU was idle: {format_time(idle_ns)} in total"
    label += f", on average over {len(lanes)} GPUs" if len(lanes) > 1 else ""
    return create_document(
        result.scope,
        build_json(result),
        analysis="idle",
        title="GPU idle time",
        verdict=_format_summary(result),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result),
        overview=[StackedBar(label, build_cause_segments(result))] if idle_ns else [],
        findings=result.findings,
        sections=[Section("When it was idle", [timeline]), *build_sections(result)]
        if idle_ns
        else [],
        method=METHOD,
        table=result.causes,
    )


def build_json(result: Idle) -> dict[str, object]:
    causes = result.causes.pivot(index="device", columns="cause", values="idle_ns")[list(CAUSES)]
    return {
        "devices": result.devices.assign(causes=np.array(causes.to_dict("records"), object)),
        "ranges": result.ranges,
        "gap_sizes": result.gap_sizes,
        "longest_gaps": result.longest_gaps,
    }


def _compute_cause_means(causes: pd.DataFrame) -> "pd.Series[float]":
    """Return each cause's idle time averaged over the GPUs, largest first."""
    return causes.groupby("cause")["idle_ns"].mean().sort_values(ascending=False, kind="stable")


def build_cause_segments(result: Idle) -> list[Segment]:
    """Return one segment per cause, largest first, as means over the GPUs."""
    return [
        Segment(CAUSE_LABELS[str(cause)], ns, str(cause))
        for cause, ns in _compute_cause_means(result.causes).items()
    ]


def build_window_segments(causes: pd.DataFrame, window_ns: float) -> list[Segment]:
    """Return the causes as segments of the window's bar, with the small ones merged."""
    means = _compute_cause_means(causes)
    small = means < _MIN_LEGEND_SHARE * window_ns
    named = [
        Segment(format_idle_label(str(cause)), ns, str(cause))
        for cause, ns in means[~small].items()
    ]
    return [
        *named,
        Segment("Idle: smaller causes" if named else "Idle", means[small].sum(), "idle"),
    ]


def format_idle_label(cause: str) -> str:
    state = "Unknown" if cause == IdleCause.LOST_RECORDS else "Idle"
    return f"{state}: {lowercase_first(CAUSE_LABELS[cause])}"


def build_cause_lanes(result: Idle) -> dict[int, Lane]:
    """Return a timeline lane per GPU index, with one layer per idle cause."""
    order = list(_compute_cause_means(result.causes).index)
    return {
        gpu: Lane(
            f"{format_gpu_prefix(result.scope, gpu)}why idle", {c: list(bins[c]) for c in order}
        )
        for gpu in result.scope.gpus
        for bins in [result.over_time[result.over_time["device"] == gpu]]
    }


def build_legend(result: Idle) -> dict[str, str]:
    """Map category to label for the causes above `_MIN_LEGEND_SHARE` of idle time."""
    segments = build_cause_segments(result)
    total_ns = sum(part.time_ns for part in segments)
    return {
        part.category: part.label
        for part in segments
        if part.time_ns > _MIN_LEGEND_SHARE * total_ns
    }


def _format_summary(result: Idle) -> str:
    window, idle_ns = result.scope.span, result.devices["idle_ns"].mean()
    subject = (
        "The GPU was"
        if len(result.devices) == 1
        else f"On average, {len(result.devices)} GPUs were"
    )
    if not idle_ns:
        return f"{subject} never idle in {format_window(window)}."
    main = build_cause_segments(result)[0]
    circumstance = _CIRCUMSTANCES.get(main.category) or RECOMMENDATIONS[main.category].circumstance
    if any(warning.code in ("lost_gpu_records", "earlier_work") for warning in result.warnings):
        subject += " apparently"
    return (
        f"{subject} idle for {format_share(idle_ns / window.duration_ns)} of "
        f"{format_window(window)}; "
        f"{format_share(main.time_ns / idle_ns)} of that was "
        f"{circumstance}."
    )


def _build_key_metrics(result: Idle) -> list[KeyMetric]:
    window_ns = result.scope.span.duration_ns
    idle_ns, pageable_ns = result.devices[["idle_ns", "pageable_copy_ns"]].mean()
    of_window = f"of the {format_time(window_ns)} window"
    metrics = [
        KeyMetric("Idle", format_share(idle_ns / window_ns), f"{format_time(idle_ns)} {of_window}")
    ]
    for part in build_cause_segments(result)[:2]:
        if part.time_ns:
            basis = f"{format_time(part.time_ns)} of the {format_time(idle_ns)} idle"
            metrics.append(KeyMetric(part.label, format_share(part.time_ns / idle_ns), basis))
    if len(result.longest_gaps):
        gap_count = result.gap_sizes["count"].sum()
        basis = f"of {pluralize(gap_count, 'idle gap')}, between two GPU operations"
        metrics.append(
            KeyMetric("Longest gap", format_time(result.longest_gaps["duration_ns"].max()), basis)
        )
    basis = f"{format_time(pageable_ns)} {of_window}; busy, not idle"
    return [*metrics, KeyMetric("Pageable copies", format_share(pageable_ns / window_ns), basis)]


def build_sections(result: Idle, gap_count: int = 10) -> Iterator[Section]:
    gpu = build_gpu_columns(result.scope)
    total_ns = max(result.devices["idle_ns"].sum(), 1)
    idle = [Column("idle_ns", "Idle", "time"), Column("share", "Share of idle time", "bar")]
    has_ranges = result.ranges["range"].notna().any()
    range_column = Column("range", "NVTX range", "name", missing="(no range)")
    if has_ranges:
        ranges = result.ranges.sort_values("idle_ns", ascending=False, kind="stable")
        shares = (ranges["main_cause_ns"] / ranges["idle_ns"]).map(format_share)
        ranges = ranges.assign(
            share=ranges["idle_ns"] / total_ns,
            cause=ranges["main_cause"].map(CAUSE_LABELS).astype(str) + ", " + shares.astype(str),
        )
        table = Table(
            ranges, [*gpu, range_column, *idle, Column("cause", "Largest cause there")], 10
        )
        yield Section("Idle time by the innermost NVTX range that the host was in", [table])
    sizes = result.gap_sizes.groupby("from_ns", as_index=False)[["count", "idle_ns"]].sum()
    edges = [format_time(edge, 1) for edge in sizes["from_ns"]]
    labels = [f"{low} to {high}" for low, high in pairwise(edges[1:])]
    sizes = sizes.assign(
        length=[f"under {edges[1]}", *labels, f"{edges[-1]} or more"],
        share=sizes["idle_ns"] / total_ns,
    )
    columns = [Column("length", "Length"), Column("count", "Gaps", "count"), *idle]
    yield Section("Idle time by the length of the gap", [Table(sizes[sizes["count"] > 0], columns)])
    if len(gaps := result.longest_gaps.head(gap_count)):
        columns = [
            *gpu,
            *build_time_columns(duration_ns="Length"),
            Column("start_ns", "At", "instant"),
        ]
        columns += [Column("cause", "Main cause"), *([range_column] if has_ranges else [])]
        columns += [
            Column("before", "Work before", "kernel"),
            Column("after", "Work after", "kernel"),
        ]
        gaps = gaps.assign(cause=gaps["cause"].map(CAUSE_LABELS))
        yield Section("The longest gaps between two GPU operations", [Table(gaps, columns)])


def build_report_part(result: Idle) -> ReportPart:
    shown = list(build_sections(result, gap_count=3)) if result.devices["idle_ns"].any() else []
    return ReportPart(build_json(result), shown, METHOD)
