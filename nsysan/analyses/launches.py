"""The cost of kernel launches: API call time, queue time and kernel duration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.document import (
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Section,
    Segment,
    StackedBar,
    Table,
)
from nscommon.errors import MissingData
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.documents import (
    MAX_REPORT_ROWS,
    ReportPart,
    build_gpu_columns,
    build_time_columns,
    create_document,
)
from nsysan.analyses.runner import Analysis, format_gpu_average, public, run_analysis
from nsysan.model.arrays import NONE, get_category_codes, iter_batches, mark_first_occurrences
from nsysan.model.gpu.operations import GRAPH_NAME, OperationKind, compute_busy_intervals
from nsysan.model.gpu.overlap import warn_stream_overlap
from nsysan.model.gpu_usage import mark_gpu_calls
from nsysan.model.host.calls import (
    LAUNCHES,
    get_host_calls,
    get_launched_operations,
    mark_first_launches,
    warn_unmatched_launches,
)
from nsysan.model.host.nvtx import RANGES
from nsysan.model.host.waits import mark_behind_callback, mark_blocking_calls
from nsysan.model.idle.launch_bound import (
    MAX_LAUNCH_GAP_NS,
    MIN_GAP_COUNT,
    find_launch_bound_regions,
)
from nsysan.model.intervals import Mask, Times, get_bounds, iter_groups, sum_by
from nsysan.model.lost_records import find_lost_records
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.statistics import GroupedDurations
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View
from nsysan.optimizations.candidates import merge_optimization_findings
from nsysan.replay.call_sequence import REPLAY_COLUMNS
from nsysan.replay.simulation import build_replay

_WARN_GRAPH_LAUNCHES = register_warning_code(
    "graph_launches", "Several kernels share one launch call, a graph's."
)


@dataclass(frozen=True)
class LaunchTotals:
    """Totals over all launches in the window. A median over no launches is NaN."""

    count: int
    matched: int
    call_count: int
    """Fewer than `matched` where one call launched a graph of kernels."""
    call_ns: int
    """Host time in the launch calls, a graph's one call counted once."""
    kernel_ns: int
    warm_count: int
    warm_api_median_ns: float
    kernel_median_ns: float
    first_count: int
    first_api_median_ns: float
    backlog_count: int
    backlog_median_ns: float
    idle_count: int
    idle_latency_median_ns: float


@dataclass(frozen=True, repr=False)
class Launches(Result):
    scope: Scope
    totals: LaunchTotals
    kernels: pd.DataFrame
    """Per kernel, the medians of the launch call, the queue and the run."""
    graphs: pd.DataFrame
    """The same for graphs that were traced as a whole."""
    calls: pd.DataFrame
    """Per API function, the calls that waited for the GPU in separate rows from the others."""
    stretches: pd.DataFrame
    """The launch-bound regions, sorted by idle time, largest first."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()


def compute_launch_costs(view: View) -> Launches:
    """Time the launch of every kernel that starts in the window."""
    scope = view.scope
    report_progress("Timing launches")
    costs = _measure_launches(view)
    is_graph = costs.kernels["name"] == GRAPH_NAME
    regions = [find_launch_bound_regions(view, gpu) for gpu in scope.gpus]
    region_rows = pd.concat([region.table for region in regions])
    region_rows = region_rows.sort_values(
        "idle_ns", ascending=False, kind="stable", ignore_index=True
    )
    return Launches(
        scope,
        costs.totals,
        costs.kernels[~is_graph].reset_index(drop=True),
        costs.kernels[is_graph].reset_index(drop=True),
        _summarize_api_calls(view),
        region_rows,
        (*scope.warnings, *costs.warnings),
    )


@dataclass(frozen=True)
class _LaunchCosts:
    totals: LaunchTotals
    kernels: pd.DataFrame
    warnings: list[AnalysisWarning]


@persist
def _measure_launches(view: View) -> _LaunchCosts:
    profile, work = view.profile, get_launched_operations(view.profile)
    on_gpus, computes = (
        view.scope.mark_selected_gpus(work),
        work["kind"].to_numpy() != OperationKind.TRANSFER,
    )
    if not (on_gpus & computes).any():
        raise MissingData(
            profile.path,
            "has copies, but no kernel launches",
            "Use nsysan summary, or record an interval that launches kernels with: "
            f"{profile.metadata.capture.trace}",
        )
    in_window = on_gpus & view.window.contains_operations(work)
    parts = _split_launch_phases(profile, in_window & computes)
    totals, timed = _compute_totals(profile, parts), work[["call"]][parts["kernel"].applies]
    warnings = [
        *warn_unmatched_launches(
            profile, timed, "Their GPU time counts; their launch cost is unknown."
        ),
        *_find_graph_warnings(totals),
        *warn_hidden_kernels(profile),
        *warn_stream_overlap(profile, in_window),
    ]
    return _LaunchCosts(totals, _summarize_by_kernel(work["name"], parts), warnings)


def _find_graph_warnings(totals: LaunchTotals) -> Iterator[AnalysisWarning]:
    """Yield a warning if kernels share launch calls, as those of a CUDA graph do."""
    if totals.call_count < totals.matched:
        yield _WARN_GRAPH_LAUNCHES(
            f"{totals.matched:,} kernels came from {pluralize(totals.call_count, 'launch call')}. "
            "In a kernel's row, the call time of a graph is that of the whole graph.",
            "Compare host launch time with kernel time, which counts each call once.",
        )


class _LaunchPhase(NamedTuple):
    """One interval per row of `get_launched_operations`, valid where `applies` is True."""

    applies: Mask
    since: Times
    until: Times

    def compute_durations(self, mask: Mask | bool = True) -> Times:
        rows = self.applies & mask
        times = self.until[rows]
        times -= self.since[rows]
        return times


def _split_launch_phases(profile: Profile, timed: Mask) -> dict[str, _LaunchPhase]:
    """Return the row mask and time bounds of each launch phase (api, queue, kernel…)."""
    work, first = get_launched_operations(profile), mark_first_launches(profile)
    (starts, ends), devices = get_bounds(work), work["device"].to_numpy()
    called, returned = work["call_start_ns"].to_numpy(), work["call_end_ns"].to_numpy()
    matched = timed & (work["call"].to_numpy() != NONE)
    # A backlog is healthy: the launch returned, and then waited behind other work.
    backlog, gpu_was_idle = np.zeros((2, len(work)), bool)
    for batch in iter_batches(len(work)):
        for gpu, rows in iter_groups(devices[batch]):
            rows += batch.start
            waits = returned[rows], starts[rows]
            backlog[rows] = compute_busy_intervals(profile)[gpu].measure_overlap(*waits) > 0
            lost = find_lost_records(profile).spans[gpu].measure_overlap(*waits) > 0
            gpu_was_idle[rows] = ~backlog[rows] & ~lost
    gpu_was_idle &= ~mark_behind_callback(profile)
    return {
        "api": _LaunchPhase(matched, called, returned),
        # As in nsys, a kernel that starts before its launch returns has no queue time.
        "queue": _LaunchPhase(matched & (starts >= returned), returned, starts),
        "kernel": _LaunchPhase(timed, starts, ends),
        "first_api": _LaunchPhase(matched & first, called, returned),
        "warm_api": _LaunchPhase(matched & ~first, called, returned),
        "backlog": _LaunchPhase(matched & backlog, returned, starts),
        "idle_latency": _LaunchPhase(matched & gpu_was_idle & ~first, called, starts),
    }


def _summarize_by_kernel(
    names: "pd.Series[str]", parts: Mapping[str, _LaunchPhase]
) -> pd.DataFrame:
    """Return counts and median phase times per kernel name, by descending total time."""
    kernels, count = get_category_codes(names), len(names.cat.categories)
    counts, medians = {}, {}
    for name, part in parts.items():
        times = GroupedDurations(kernels[part.applies], part.compute_durations(), count)
        counts[name], medians[f"{name}_median_ns"] = times.counts, times.compute_medians()
    runs = parts["kernel"]
    table = pd.DataFrame(
        {
            "name": names.cat.categories.astype(str),
            "count": counts["kernel"],
            "matched": counts["api"],
            "queued": counts["queue"],
            "backlog_count": counts["backlog"],
            **medians,
            "kernel_total_ns": sum_by(kernels[runs.applies], runs.compute_durations(), count),
        }
    )
    return table[table["count"] > 0].sort_values(
        ["kernel_total_ns", "name"], ascending=[False, True], ignore_index=True
    )


def _compute_totals(profile: Profile, parts: Mapping[str, _LaunchPhase]) -> LaunchTotals:
    # The kernels of a graph share one call, which is counted with the first of them.
    calls = get_launched_operations(profile)["call"].to_numpy()
    is_first_of_call = mark_first_occurrences(calls, parts["api"].applies)

    def count_calls(part: str) -> int:
        return int(np.count_nonzero(parts[part].applies & is_first_of_call))

    def compute_median(part: str, mask: Mask | bool = is_first_of_call) -> float:
        times = parts[part].compute_durations(mask)
        return float(np.median(times, overwrite_input=True)) if len(times) else np.nan

    return LaunchTotals(
        count=int(np.count_nonzero(parts["kernel"].applies)),
        matched=int(np.count_nonzero(parts["api"].applies)),
        call_count=count_calls("api"),
        warm_count=count_calls("warm_api"),
        call_ns=int(parts["api"].compute_durations(is_first_of_call).sum()),
        kernel_ns=int(parts["kernel"].compute_durations().sum()),
        warm_api_median_ns=compute_median("warm_api"),
        kernel_median_ns=compute_median("kernel", True),
        first_count=count_calls("first_api"),
        first_api_median_ns=compute_median("first_api"),
        backlog_count=count_calls("backlog"),
        backlog_median_ns=compute_median("backlog"),
        idle_count=count_calls("idle_latency"),
        idle_latency_median_ns=compute_median("idle_latency"),
    )


@persist
def _summarize_api_calls(view: View) -> pd.DataFrame:
    """Return count, total and mean time per API name, split by whether calls blocked."""
    profile, calls = view.profile, get_host_calls(view.profile)
    starts, ends = get_bounds(calls)
    names, mask = calls["name"].cat.categories, view.window.contains_calls(starts)
    mask &= mark_gpu_calls(profile, view.device)
    counts, totals = np.zeros((2, 2 * len(names)), np.int64)
    for rows in iter_batches(len(calls)):
        keys = (
            get_category_codes(calls["name"])[rows].astype(np.intp) * 2
            + mark_blocking_calls(profile)[rows]
        )
        counts += np.bincount(keys[mask[rows]], minlength=len(counts))
        np.add.at(totals, keys, (ends[rows] - starts[rows]) * mask[rows])
    table = pd.DataFrame(
        {
            "name": np.repeat(np.asarray(names), 2),
            "blocking": np.tile([False, True], len(names)),
            "count": counts,
            "total_ns": totals,
            "mean_ns": totals / np.maximum(counts, 1),
        }
    )
    return table[counts > 0].sort_values(
        "total_ns", ascending=False, kind="stable", ignore_index=True
    )


LAUNCH_COSTS = Analysis(
    "launches",
    compute_launch_costs,
    [LAUNCHES, RANGES, REPLAY_COLUMNS],
    prefetches=[lambda view: find_loop(view) and build_replay(view)],
)


def find_launch_findings(view: View, result: Launches) -> Iterator[Finding]:
    if idle_ns := int(result.stretches["idle_ns"].sum()) // len(view.gpus):
        measured = build_launch_bound_finding(result.stretches, idle_ns, len(view.gpus))
        yield from merge_optimization_findings(view, [measured], "cuda_graph")


def build_launch_bound_finding(regions: pd.DataFrame, at_stake_ns: int, gpu_count: int) -> Finding:
    """`at_stake_ns` is per GPU, and may exclude time that another finding claims."""
    operations = max(int(regions["operations"].sum()), 1)
    period_ns = regions["duration_ns"].sum() / operations
    work_ns = period_ns - regions["idle_ns"].sum() / operations
    return Finding(
        "launch_bound",
        "Launching too slowly to fill the GPU",
        f"In {pluralize(len(regions), 'region')}, the host launched an operation "
        f"every {format_time(period_ns)} and the GPU finished it in {format_time(work_ns)}, on "
        f"average. The gaps total {format_time(at_stake_ns)}{format_gpu_average(gpu_count)}. "
        "Tracing slows "
        "launches, so they are shorter without it.",
        "Replay the launches as a CUDA graph, fuse the kernels, or give each more work.",
        at_stake_ns,
    )


METHOD = (
    "Queue time runs from the launch call's return to the kernel's start. A kernel that starts "
    "before the call returns has none. A launch is backlog if the GPU ran other work during that "
    "wait. Otherwise its latency runs from the call's start to the kernel's start, leaving out "
    "first launches. Tracing lengthens every launch call.",
    f"A launch-bound region is a run of {MIN_GAP_COUNT} or more gaps, each under "
    f"{format_time(MAX_LAUNCH_GAP_NS)} and ended by a launch that had not returned when the GPU "
    "became idle, in which the GPU is idle for more than half the time.",
)


@public
def launches(profile: Profile, window: str = "api", device: int | None = None) -> Launches:
    """Time the launch of every kernel that starts in the window."""
    return run_analysis(LAUNCH_COSTS, profile, window, device, find_launch_findings)


@build_document.register
def describe_launches(result: Launches) -> Document:
    calls = result.calls.groupby("blocking")["total_ns"].sum()
    launching_ns = min(result.totals.call_ns, calls.get(False, 0))
    parts = [
        Segment("Launching kernels", launching_ns, "launch_call"),
        Segment("Other calls that did not block", calls.get(False, 0) - launching_ns, "other_api"),
        Segment("Calls that waited for the GPU", calls.get(True, 0), "synchronization"),
    ]
    bar = StackedBar(
        f"The host's {format_time(calls.sum())} in CUDA calls, over all threads", parts
    )
    return create_document(
        result.scope,
        build_json(result),
        analysis="launches",
        title="Kernel launches",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result),
        overview=[bar] if calls.sum() else [],
        findings=result.findings,
        sections=[*build_kernel_sections(result), *_build_call_sections(result)],
        method=METHOD,
        table=result.kernels,
    )


def build_json(result: Launches) -> dict[str, object]:
    frames = ("totals", "kernels", "graphs", "calls")
    return {name: getattr(result, name) for name in frames} | {
        "stretches": result.stretches.head(100)
    }


def format_summary(result: Launches) -> str:
    totals = result.totals
    if not totals.count:
        return "No kernel starts in this window."
    run = format_time(totals.kernel_median_ns)
    if not totals.matched:
        return f"The median kernel ran for {run}; the profile has no launch calls to time."
    if totals.matched >= 2 * totals.call_count:
        return (
            f"{pluralize(totals.call_count, 'launch call')} took {format_time(totals.call_ns)} on "
            "the host, and "
            f"started {totals.matched:,} kernels that ran for {format_time(totals.kernel_ns)} in "
            "total."
        )
    if not totals.warm_count:
        return (
            f"Every launch here is a kernel's first, which can include loading it: the median took "
            f"{format_time(totals.first_api_median_ns)} on the host, for a kernel of {run}."
        )
    return (
        f"The median warm launch took {format_time(totals.warm_api_median_ns)} on the host, and "
        f"the median {'graph' if result.kernels.empty else 'kernel'} ran for {run}."
    )


def _build_key_metrics(result: Launches) -> list[KeyMetric]:
    totals = result.totals
    if not totals.matched:
        return []

    def build_median_metric(label: str, time_ns: float, count: int, qualifier: str) -> KeyMetric:
        return KeyMetric(
            label,
            format_time(time_ns),
            f"median of {pluralize(count, 'launch', 'launches')} {qualifier}".strip(),
        )

    return [
        build_median_metric("Warm launch call", totals.warm_api_median_ns, totals.warm_count, ""),
        build_median_metric(
            "First launch call", totals.first_api_median_ns, totals.first_count, ""
        ),
        build_median_metric(
            "Latency on an idle GPU",
            totals.idle_latency_median_ns,
            totals.idle_count,
            "from call to start",
        ),
        KeyMetric(
            "Backlog (healthy)",
            format_share(totals.backlog_count / totals.call_count),
            f"of {totals.call_count:,} launches queued behind other work",
        ),
        KeyMetric(
            "Host launch time",
            format_time(totals.call_ns),
            f"vs. {format_time(totals.kernel_ns)} of kernel time, both summed",
        ),
    ]


def build_kernel_sections(result: Launches, limit: int = 15) -> Iterator[Section]:
    columns = [Column("count", "Launches", "count")]
    if result.totals.matched < result.totals.count:
        columns.append(Column("matched", "With a call", "count"))
    columns += build_time_columns(
        first_api_median_ns="First call",
        warm_api_median_ns="Warm call",
        idle_latency_median_ns="Latency, idle GPU",
    )
    columns.append(Column("backlog_count", "In a backlog", "count"))
    columns += build_time_columns(
        queue_median_ns="Queue", kernel_median_ns="Run", kernel_total_ns="Run, summed"
    )
    for noun, rows in (("kernel", result.kernels), ("graph", result.graphs)):
        if len(rows):
            table = Table(rows, [Column("name", noun.capitalize(), "kernel"), *columns], limit)
            yield Section(f"The median call, queue and run time of each {noun}", [table])


def _build_call_sections(result: Launches) -> Iterator[Section]:
    columns = [Column("name", "Call", "name"), Column("count", "Calls", "count")]
    columns += build_time_columns(total_ns="Total", mean_ns="Mean")
    headings = {
        True: "Calls that made the host wait for the GPU",
        False: "Calls that did not block",
    }
    for blocking, heading in headings.items():
        if len(rows := result.calls[result.calls["blocking"] == blocking]):
            yield Section(heading, [Table(rows, columns, 8)])
    if len(stretches := result.stretches):
        text = (
            f"The GPU is idle in them for {format_time(stretches['idle_ns'].sum())}. "
            "nsysan report predicts what a graph or fusion would gain."
        )
        columns = [
            *build_gpu_columns(result.scope),
            Column("range", "Begins in", "name", "(no range)"),
        ]
        columns += [
            Column("start_ns", "At", "instant"),
            Column("operations", "Operations", "count"),
        ]
        columns += build_time_columns(duration_ns="Length", idle_ns="Idle")
        yield Section("Launch-bound regions", [Paragraph(text), Table(stretches, columns, 5)])


def build_report_part(result: Launches) -> ReportPart:
    shown = list(build_kernel_sections(result, MAX_REPORT_ROWS)) if result.totals.matched else []
    return ReportPart(build_json(result), shown, METHOD)
