"""GPU utilization: busy time by GPU, stream, process, kernel and concurrency, and over time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.kernels import KernelClass
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result
from nscommon.units import format_share, format_time
from nsysan.analyses.runner import Analysis
from nsysan.analyses.step_events import StepEvents, collect_window_events
from nsysan.analyses.utilization import analysis
from nsysan.model.arrays import (
    NONE,
    concatenate_gpu_tables,
    filter_rows,
    get_category_codes,
    map_batches,
    pack_keys,
    split_keys,
    to_nullable,
    to_numpy,
)
from nsysan.model.gpu.operations import (
    OperationKind,
    compute_busy_intervals,
    compute_extents,
    get_call_extent,
    get_gpu_operations,
)
from nsysan.model.gpu.overlap import compute_effective_starts, warn_stream_overlap
from nsysan.model.intervals import (
    Indices,
    Intervals,
    Mask,
    Times,
    get_bounds,
    iter_groups,
    measure_concurrency,
    sum_by,
)
from nsysan.model.kernel_classes import classify_operations, persist_per_classification
from nsysan.model.lost_records import find_lost_records
from nsysan.model.scope import GpuIdentity, Scope, warn_hidden_kernels
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS, Window, resolve_window

_NCCL = re.compile(r"(?:void )?(?:\w+::)*nccl", re.IGNORECASE)
_MIN_STARTUP_SHARE = 0.25
"""From this share of the window, start-up dominates the utilization figure."""
_MIN_OVERHEAD_SHARE = 0.05

_WARN_NO_WORK_IN_WINDOW = register_warning_code(
    "no_work_in_window",
    "The window contains no GPU work, though the profile has some.",
    decisive=True,
)
_WARN_STARTUP_DOMINATES = register_warning_code(
    "startup_dominates", "Start-up takes a quarter of the window or more."
)
_WARN_PROFILER_OVERHEAD = register_warning_code(
    "profiler_overhead",
    "The profiler itself kept the GPU idle for 5% of the window or more.",
    decisive=True,
)


@dataclass(frozen=True, repr=False)
class Utilization(Result):
    """Every frame has a `device` column; times are clipped to the window."""

    scope: Scope
    devices: pd.DataFrame
    """Per GPU: busy, compute, transfer-only and idle time, and utilization."""
    windows: pd.DataFrame
    """Per GPU, the utilization in the `api`, `session` and `gpu` windows."""
    streams: pd.DataFrame
    processes: pd.DataFrame
    concurrency: pd.DataFrame
    """How long exactly 1, 2, 3… operations ran at once."""
    kernels: pd.DataFrame
    """The sum of durations per kernel name, largest first."""
    over_time: pd.DataFrame
    """Per GPU and bin, the shares spent on compute and on transfers only."""
    streams_over_time: pd.DataFrame
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()
    window_events: Sequence[StepEvents] = field(default=(), compare=False)


def compute_utilization(view: View, *, with_events: bool = False) -> Utilization:
    """Compute the share of the window in which each GPU ran any operation."""
    report_progress("Measuring utilization")
    profile, scope, work = view.profile, view.scope, get_gpu_operations(view.profile)
    rows, tables = [], {}
    for gpu, name in scope.gpus.items():
        row, tables[gpu] = _get_gpu_measurements(view, gpu)
        rows.append({"input": profile.path, "device": gpu, "name": name, **row})
    identities = pd.DataFrame([scope.identities.get(gpu, GpuIdentity()) for gpu in scope.gpus])
    devices = pd.DataFrame(rows).join(identities.astype({"cuda_number": "Int64"}))
    in_window = scope.mark_selected_gpus(work) & scope.span.contains_starts(get_bounds(work)[0])
    warnings = (
        *scope.warnings,
        *_find_warnings(scope, devices),
        *warn_hidden_kernels(profile),
        *warn_stream_overlap(profile, in_window),
    )
    events = collect_window_events(view) if with_events else ()
    return Utilization(
        scope,
        devices,
        warnings=warnings,
        findings=(),
        window_events=events,
        **concatenate_gpu_tables(tables),
    )


def _measure_gpu(view: View, gpu: int) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Return one GPU's row of `Utilization.devices`, and its rows of the other frames."""
    profile, window = view.profile, view.window
    on_gpu = get_gpu_operations(profile)["device"].to_numpy() == gpu
    work = filter_rows(get_gpu_operations(profile), on_gpu)
    span, window_ns = window.intervals, window.duration_ns
    ever_busy = compute_busy_intervals(profile)[gpu]
    busy = ever_busy & span
    computes = work["kind"].to_numpy() != OperationKind.TRANSFER
    compute = Intervals.from_frame(work, computes) & span
    # The profiler costs utilization only where it left the GPU idle.
    overhead = _find_profiler_intervals(profile) & span
    overhead_ns = overhead.total - (overhead & busy).total
    before = Intervals.from_span(window.start_ns, int(work["start_ns"].iloc[0])) & span
    after = Intervals.from_span(int(work["end_ns"].max()), window.end_ns) & span
    lost = (find_lost_records(profile).spans[gpu] & span) - busy
    row: dict[str, Any] = {
        "window_ns": window_ns,
        "busy_ns": busy.total,
        "compute_ns": compute.total,
        "transfer_only_ns": busy.total - compute.total,
        "idle_ns": window_ns - busy.total,
        "profiler_overhead_ns": overhead_ns,
        "utilization": busy.total / window_ns,
        "utilization_without_overhead": (
            busy.total / (window_ns - overhead_ns) if overhead_ns < window_ns else np.nan
        ),
        "startup_ns": 0 if profile.metadata.began_mid_run else (before - lost).total,
        "shutdown_ns": (after - lost).total,
        **_measure_communication(profile, work, span, compute),
        "lost_records_ns": lost.total,
    }
    over_time = analysis._compute_busy_bins(window, busy, compute)
    del busy, compute
    row["sm_active"], over_time["sm_active"] = analysis._measure_sm_activity(profile, gpu, window)
    streams, streams_over_time = analysis._summarize_streams(work, window)
    return row, {
        "windows": _measure_named_windows(profile, ever_busy),
        "streams": streams,
        "processes": analysis._summarize_processes(work, window, row["busy_ns"]),
        "concurrency": analysis._summarize_concurrency(work, window),
        "kernels": analysis._summarize_kernels(
            work, window, compute_effective_starts(profile)[slice(None) if on_gpu.all() else on_gpu]
        ),
        "over_time": over_time,
        "streams_over_time": streams_over_time,
    }


_get_gpu_measurements = persist_per_classification(_measure_gpu)


def _find_profiler_intervals(profile: Profile) -> Intervals:
    """Return the intervals in which the profiler blocked a thread that makes CUDA calls."""
    records = profile.frame("profiler_overhead", "start_ns", "end_ns", "pid", "tid")
    calls = get_call_extent(profile)
    threads = calls.threads if calls else frozenset()
    # nvprof charges some overhead to a whole process.
    held = threads | {(pid, NONE) for pid, _ in threads}
    owners = pd.MultiIndex.from_arrays([to_numpy(records["pid"]), to_numpy(records["tid"])])
    return Intervals.from_frame(records, owners.isin(list(held)))


def _measure_communication(
    profile: Profile, work: pd.DataFrame, span: Intervals, compute: Intervals
) -> dict[str, int]:
    """Return the total, exposed and overlapped time of collectives.

    `collective_*` covers every library, and `communication_*` only NCCL.
    """

    def split_exposed_time(prefix: str, mask: Mask) -> dict[str, int]:
        exposed_ns = total_ns = 0
        if mask.any():
            others = (
                Intervals.from_frame(
                    work, (work["kind"].to_numpy() != OperationKind.TRANSFER) & ~mask
                )
                & span
            )
            total_ns = (Intervals.from_frame(work, mask) & span).total
            exposed_ns = compute.total - others.total
        return {
            f"{prefix}_ns": total_ns,
            f"{prefix}_exposed_ns": exposed_ns,
            f"{prefix}_overlapped_ns": total_ns - exposed_ns,
        }

    is_nccl = np.array([bool(_NCCL.match(name)) for name in work["name"].cat.categories])
    return {
        **split_exposed_time(
            "communication", map_batches(is_nccl.take, get_category_codes(work["name"]))
        ),
        **split_exposed_time(
            "collective", classify_operations(profile, work) == KernelClass.COMMUNICATION
        ),
    }


def _measure_named_windows(profile: Profile, busy: Intervals) -> pd.DataFrame:
    """Return the utilization of `busy` relative to each non-empty named window."""
    # Each of the three holds all GPU work, so only the denominator differs.
    rows = [
        (name, window.description, window.duration_ns, busy.total, busy.total / window.duration_ns)
        for name in NAMED_WINDOWS
        if compute_extents(profile)[name][0] < compute_extents(profile)[name][1]
        for window in [resolve_window(profile, name)]
    ]
    return pd.DataFrame(rows, columns=["window", "meaning", "window_ns", "busy_ns", "utilization"])


def _find_warnings(scope: Scope, devices: pd.DataFrame) -> Iterator[AnalysisWarning]:
    window_ns = scope.span.duration_ns
    startup_ns, overhead_ns = devices["startup_ns"].min(), devices["profiler_overhead_ns"].max()
    if not devices["busy_ns"].any():
        yield _WARN_NO_WORK_IN_WINDOW(
            "No GPU work ran in this window, though the profile has some elsewhere.",
            "Check the window; --window gpu includes all GPU work.",
        )
    elif startup_ns >= _MIN_STARTUP_SHARE * window_ns:
        yield _WARN_STARTUP_DOMINATES(
            f"Start-up lowers this figure: {format_share(startup_ns / window_ns)} of the window "
            "passes before the first GPU work.",
            "Use --window gpu, or --window nvtx:NAME for the part that matters.",
        )
    if overhead_ns >= _MIN_OVERHEAD_SHARE * window_ns:
        yield _WARN_PROFILER_OVERHEAD(
            f"The profiler itself kept the GPU idle for {format_time(overhead_ns)}, "
            f"{format_share(overhead_ns / window_ns)} of the window.",
            "Call cudaProfilerStart() after warm-up, and record with: "
            f"{scope.capture.steady_state}",
        )


UTILIZATION = Analysis("utilization", compute_utilization)

MAX_CONCURRENCY = 64
"""The last concurrency level counts this many operations or more."""
_MAX_STREAM_LANES = 12


def _clip_to_window(work: pd.DataFrame, window: Window) -> tuple[NDArray[np.int64], Mask]:
    """Return each operation's time inside `window`, and a mask of those that count there."""
    starts, ends = get_bounds(work)
    inside = window.intervals.measure_overlap(starts, ends)
    return inside, (inside > 0) | window.contains_starts(starts)


def _summarize_streams(work: pd.DataFrame, window: Window) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each stream's busy time, busiest first, and the busiest streams' binned shares."""
    counts = _clip_to_window(work, window)[1]
    computes = work["kind"].to_numpy() != OperationKind.TRANSFER
    rows, lanes, edges = [], {}, window.compute_bin_edges()

    def measure_busy_time(members: Mask | Indices | slice) -> tuple[int, NDArray[np.float64]]:
        times = Intervals.from_frame(work, members) & window.intervals
        return times.total, times.compute_bin_shares(edges)

    for key, members in list(iter_groups(pack_keys(work["pid"], work["stream"]))):
        if operations := int(counts[members].sum()):
            busy_ns, busy = measure_busy_time(members if len(members) < len(work) else slice(None))
            compute_ns, compute = measure_busy_time(members[computes[members]])
            rows.append((*split_keys(key), operations, busy_ns, compute_ns))
            lanes[split_keys(key)] = {"compute": compute, "transfer_only": busy - compute}
    streams = pd.DataFrame(rows, columns=["pid", "stream", "operations", "busy_ns", "compute_ns"])
    streams = streams.sort_values("busy_ns", ascending=False, kind="stable", ignore_index=True)
    streams["utilization"] = streams["busy_ns"] / window.duration_ns
    busiest = streams.head(_MAX_STREAM_LANES)
    binned = [
        pd.DataFrame({"pid": pid, "stream": stream, **lanes[pid, stream]})
        for pid, stream in sorted(zip(busiest["pid"], busiest["stream"], strict=True))
    ]
    empty = pd.DataFrame(columns=["pid", "stream", "compute", "transfer_only"])
    over = pd.concat(binned or [empty], ignore_index=True)
    return streams.assign(
        pid=to_nullable(streams["pid"]), stream=to_nullable(streams["stream"])
    ), over


def _summarize_processes(work: pd.DataFrame, window: Window, busy_ns: int) -> pd.DataFrame:
    """Return each process's busy time. Processes can overlap, so the sum may exceed `busy_ns`."""
    counts = _clip_to_window(work, window)[1]
    rows = [
        (
            pid,
            int(counts[members].sum()),
            busy_ns
            if len(members) == len(work)
            else (Intervals.from_frame(work, members) & window.intervals).total,
        )
        for pid, members in iter_groups(work["pid"].to_numpy())
    ]
    processes = pd.DataFrame(rows, columns=["pid", "operations", "busy_ns"])
    return processes.assign(
        pid=to_nullable(processes["pid"]), utilization=processes["busy_ns"] / window.duration_ns
    )


def _summarize_concurrency(work: pd.DataFrame, window: Window) -> pd.DataFrame:
    """Return the time for which 0, 1, 2… operations ran concurrently. It sums to the window."""
    times = measure_concurrency(*get_bounds(work), window.intervals, MAX_CONCURRENCY)
    levels = pd.DataFrame({"time_ns": [window.duration_ns - sum(times), *times]})
    levels.insert(0, "operations", range(len(levels)))
    return levels.assign(share=levels["time_ns"] / window.duration_ns)


def _summarize_kernels(work: pd.DataFrame, window: Window, adds_from: Times) -> pd.DataFrame:
    """Return each kernel's total duration. A graph that was traced whole counts as one kernel.

    `added_ns` excludes the time in which an earlier kernel on its stream was still running.
    """
    inside, counts = _clip_to_window(work, window)
    counts &= work["kind"].to_numpy() != OperationKind.TRANSFER
    names, name_codes = work["name"].cat.categories, get_category_codes(work["name"])
    inside *= counts
    totals = sum_by(name_codes, inside, len(names))
    inside = window.intervals.measure_overlap(adds_from, get_bounds(work)[1])
    inside *= counts
    kernels = pd.DataFrame(
        {
            "name": names,
            "count": sum_by(name_codes, counts, len(names)),
            "total_ns": totals,
            "added_ns": sum_by(name_codes, inside, len(names)),
        }
    )
    kernels = kernels[kernels["count"] > 0]
    kernels = kernels.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True)
    kernels.insert(3, "share", kernels["total_ns"] / max(kernels["total_ns"].sum(), 1))
    return kernels


def _compute_busy_bins(window: Window, busy: Intervals, compute: Intervals) -> pd.DataFrame:
    """Return the compute and transfer-only shares of equal bins across `window`."""
    edges = window.compute_bin_edges()
    bins = pd.DataFrame(
        {"start_ns": edges[:-1], "end_ns": edges[1:], "compute": compute.compute_bin_shares(edges)}
    )
    return bins.assign(transfer_only=busy.compute_bin_shares(edges) - bins["compute"])


def _measure_sm_activity(
    profile: Profile, gpu: int, window: Window
) -> tuple[float, NDArray[np.float64]]:
    """Return the mean sampled share of active SMs, overall and per bin; NaN without samples."""
    samples = profile.frame("samples")
    samples = samples[
        (to_numpy(samples["device"]) == gpu) & (samples["name"] == "sm_active").to_numpy()
    ]
    samples = samples[window.intervals.contains_times(to_numpy(samples["timestamp_ns"]))]
    edges = window.compute_bin_edges()
    bins = np.searchsorted(edges, to_numpy(samples["timestamp_ns"]), "right") - 1
    means = samples["value"].groupby(bins).mean().reindex(range(len(edges) - 1))
    # A sample covers the time since the one before it, which can be several bins.
    filled = means.bfill().where(means.ffill().notna())
    return float(samples["value"].mean()), filled.to_numpy(float)
