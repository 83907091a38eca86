"""Launches that have no GPU record, and the times in which those records are missing.

    host   k  k  K  K     k       K: a launch with no record
    GPU     ██ ██·········██
    lost        [·········]       until the thread's next recorded work begins

Only kernels and graphs count, since an empty copy or memset rightly leaves no record. Nor is a
launch lost if it failed, went into a graph that was being captured, or was still queued when the
capture ended.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.profile import Profile
from nscommon.units import format_share, format_time, pluralize
from nsysan.model.arrays import NONE, find_true_indices, pack_keys, to_numpy
from nsysan.model.gpu.operations import (
    OperationKind,
    compute_busy_intervals,
    compute_extents,
    find_gaps,
    get_call_extent,
    get_gpu_operations,
)
from nsysan.model.host.calls import LAUNCHES, get_host_calls, get_launched_operations, match_names
from nsysan.model.host.threads import get_host_lanes, get_thread_table
from nsysan.model.host.waits import get_callback_intervals, mark_behind_callback
from nsysan.model.intervals import (
    Indices,
    Intervals,
    Mask,
    Times,
    compute_previous_ends,
    get_bounds,
    iter_groups,
)

_MAX_GRAPH_GAP_NS = 100_000
"""An idle GPU never waits this long between two graph nodes, so it is running unrecorded work."""
_MAX_START_LATENCY_NS = 1_000_000
"""The same bound for starting any launch, or for waking a waiting thread."""
_MIN_HOLE_COUNT = 3
_START_SHARE = 0.01
"""A wait is at the start of a capture if the GPU has been busy for less than this share of it."""


def find_earlier_work(profile: Profile, gpu: int) -> Intervals:
    """Return when the first launches waited for work that was queued before the capture began."""
    busy, (first_ns, last_ns) = (
        compute_busy_intervals(profile)[gpu],
        compute_extents(profile)["api"],
    )
    if not profile.metadata.began_mid_run or not len(busy):
        return Intervals.from_bounds()
    waited = busy.starts - concatenate(first_ns, busy.ends[:-1])
    opens = _START_SHARE * waited > np.cumsum(busy.lengths) - busy.lengths
    # A short wait changes no result, and skipping it avoids reading the calls.
    opens &= waited > max(_MAX_START_LATENCY_NS, _START_SHARE * (last_ns - first_ns) / 10)
    for at in np.flatnonzero(opens)[::-1].tolist():
        work, start_ns = get_launched_operations(profile), int(busy.starts[at])
        is_first = (work["start_ns"] == start_ns) & (work["device"] == gpu) & (work["call"] != NONE)
        held = (
            is_first
            & (start_ns - work["call_end_ns"] > _MAX_START_LATENCY_NS)
            & ~mark_behind_callback(profile)
        )
        if held.any():
            # The queue may have been empty long before the launch; the profile cannot show that.
            called_ns = int(work["call_start_ns"][held].min())
            return Intervals.from_span(max(first_ns, 2 * called_ns - start_ns), start_ns)
    return Intervals.from_bounds()


def find_graph_holes(profile: Profile, gpu: int) -> Intervals:
    """Return when graph replays stalled for so long that nodes must be missing from the profile."""
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    launches = work["call"].to_numpy()
    in_graph = concatenate(match_names(calls, "GraphLaunch"), False)[launches]
    in_graph &= (work["kind"].to_numpy() != OperationKind.GRAPH) & (
        work["device"].to_numpy() == gpu
    )
    if not in_graph.any():
        return Intervals.from_bounds()
    gaps, ends = find_gaps(profile)[gpu], get_bounds(work)[1]
    times, after = gaps.times, gaps.after
    since = np.maximum(times.starts, work["call_end_ns"].to_numpy()[after])
    waits = np.where(
        (launches[after] == NONE) | mark_behind_callback(profile)[after], 0, times.ends - since
    )
    queued = Intervals(since, times.ends)
    replays = work[in_graph].groupby("call").agg({"start_ns": "min", "end_ns": "max"})
    inside = Intervals.from_frame(replays).contains_times(times.starts)
    follows = pd.Index(times.starts).isin(ends[in_graph])
    long = waits > np.where(inside, _MAX_GRAPH_GAP_NS, _MAX_START_LATENCY_NS)
    holes = queued.select_intervals(long & (inside | follows | in_graph[after]))
    if len(compute_busy_intervals(profile)) == 1:
        # Where the last nodes are missing, the host's wait for the replay outlasts the records.
        waiting = Intervals.from_frame(
            calls, match_names(calls, "Synchronize")
        ) & times.select_intervals(follows)
        outlasts = (waiting.lengths > _MAX_START_LATENCY_NS) & pd.Index(waiting.starts).isin(
            times.starts
        )
        holes |= waiting.select_intervals(outlasts & (2 * outlasts.sum() > len(replays)))
    holes -= get_callback_intervals(profile)
    if len(holes) < _MIN_HOLE_COUNT:
        return Intervals.from_bounds()
    # With nodes missing, any work that waits for long may be waiting behind one.
    unlaunched = (launches[after] == NONE) & (times.lengths > _MAX_GRAPH_GAP_NS)
    return (
        holes
        | queued.select_intervals(waits > _MAX_GRAPH_GAP_NS)
        | times.select_intervals(unlaunched)
    )


_LAUNCH_PATTERN = r"^cu(?:da)?(?:GraphLaunch|Launch(?!HostFunc))"
_MAX_QUEUE_DEPTH = 2048
"""No driver queues more launches than this."""
_END_SHARE = 0.01
"""The capture ended with work queued if GPU work reaches this last share of the call time."""
_MIN_LOST_SHARE = 0.01
"""From this share of the launches or of the window, lost records can change a result."""

_WARN_LOST_GPU_RECORDS = register_warning_code(
    "lost_gpu_records",
    "Some kernels were launched, but the profile has no GPU record of them.",
    decisive=True,
)
_WARN_EARLIER_WORK = register_warning_code(
    "earlier_work",
    "The capture begins while the GPU runs work of which it has no record.",
    decisive=True,
)


@dataclass(frozen=True, eq=False)
class LostRecords:
    calls: Indices
    """The rows of `get_host_calls` that launched work of which there is no record."""
    launch_count: int
    """The launches that should have a record, those included."""
    spans: Mapping[int, Intervals]
    """For every GPU, when that work may have run. Its busy and idle time are unknown there."""
    earlier: Mapping[int, Intervals]
    """The part of `spans` in which it ran work from before the capture."""
    in_graphs: Mapping[int, Intervals]
    """The part of `spans` in which it ran nodes of graphs."""

    @property
    def share(self) -> float:
        """The fraction of launches whose GPU record is missing."""
        return len(self.calls) / max(self.launch_count, 1)

    def get_intervals(self, gpus: Sequence[int]) -> Intervals:
        """Return when records of any of `gpus` are missing."""
        return Intervals.union_all(self.spans[gpu] for gpu in gpus)


@persist
def find_lost_records(profile: Profile) -> LostRecords:
    """Find launches with no GPU record, and the intervals where GPU activity is unknown."""
    nothing = dict.fromkeys(compute_busy_intervals(profile), Intervals.from_bounds())
    lost, spans, in_graphs = np.arange(0), nothing, nothing
    count = int((get_gpu_operations(profile)["kind"].to_numpy() != OperationKind.TRANSFER).sum())
    extent = get_call_extent(profile)
    # If the counts agree, the API calls need not be read. They are the largest table.
    if extent and extent.launch_count != count:
        profile.preload(LAUNCHES)
        launches, has_record = _find_successful_launches(profile)
        count = len(launches)
        if not has_record.all():
            excused = ~has_record & _mark_captured(profile, launches)
            excused |= _mark_still_queued(profile, launches, ~has_record & ~excused)
            lost, count = np.sort(launches[~has_record & ~excused]), int((~excused).sum())
            spans = _find_lost_intervals(profile, lost, count) if len(lost) else nothing
        in_graphs = {gpu: find_graph_holes(profile, gpu) for gpu in nothing}
    earlier = {gpu: find_earlier_work(profile, gpu) - spans[gpu] for gpu in nothing}
    spans = {gpu: spans[gpu] | earlier[gpu] | in_graphs[gpu] for gpu in nothing}
    return LostRecords(lost, count, spans, earlier, in_graphs)


def _find_successful_launches(profile: Profile) -> tuple[Indices, Mask]:
    """Return the successful launch calls, and which have a GPU record. Nested calls count once."""
    calls = get_host_calls(profile)
    facts = profile.frame("api_calls", "return_value", "correlation_id")
    rows = find_true_indices(
        match_names(calls, _LAUNCH_PATTERN)
        & (facts["return_value"].to_numpy(np.int32, na_value=0) == 0)
        & facts["correlation_id"].notna().to_numpy()
    )
    matched = np.zeros(len(calls) + 1, bool)  # The extra entry absorbs NONE.
    matched[get_launched_operations(profile)["call"].to_numpy()] = True
    if matched[rows].all():
        return rows, matched[rows]
    starts, ends = get_bounds(calls)
    threads = calls["thread"].to_numpy()
    rows = rows[np.lexsort((-ends[rows], starts[rows], threads[rows]))]
    nested = ends[rows] <= compute_previous_ends(
        threads[rows].astype(np.intp), ends[rows], ends[rows] - 1
    )
    # Rows that repeat an id are the same launch too.
    ids = pack_keys(
        get_thread_table(profile).pids[threads[rows]], to_numpy(facts["correlation_id"])[rows]
    )
    has_record = np.isin(ids, ids[matched[rows]])
    outer = np.flatnonzero(~nested)
    return rows[outer], np.logical_or.reduceat(has_record, outer)


def _get_call_processes(profile: Profile) -> Indices:
    """Return the process index (not the pid) of each host call."""
    return get_thread_table(profile).processes[get_host_calls(profile)["thread"].to_numpy()]


def _mark_captured(profile: Profile, launches: Indices) -> Mask:
    """Return a mask of the launches made while their process was capturing a CUDA graph."""
    calls, lanes = get_host_calls(profile), get_host_lanes(profile)
    placed = lanes.to_positions(_get_call_processes(profile), get_bounds(calls)[0])
    begins, ends = (
        np.sort(placed[match_names(calls, f"Stream{edge}Capture")]) for edge in ("Begin", "End")
    )

    def count_before(marks: Times, at: Times) -> Indices:
        return np.searchsorted(marks, at) - np.searchsorted(marks, at - at % lanes.width_ns)

    # An end with no beginning closes a capture that began before the profile did.
    unopened = np.zeros(len(get_thread_table(profile)) + 1, np.intp)
    np.maximum.at(
        unopened, ends // lanes.width_ns, count_before(ends, ends + 1) - count_before(begins, ends)
    )
    at = placed[launches]
    captured: Mask = unopened[at // lanes.width_ns] + count_before(begins, at) > count_before(
        ends, at
    )
    return captured


def _mark_still_queued(profile: Profile, launches: Indices, missing: Mask) -> Mask:
    """Return a mask of the last launches that were still queued when the capture ended."""
    work, (starts, ends) = get_launched_operations(profile), get_bounds(get_host_calls(profile))
    processes = _get_call_processes(profile)
    by_process = get_thread_table(profile).processes[work["thread"].to_numpy()]
    table = pd.concat(
        [
            pd.Series(starts).groupby(processes).min().rename("first_ns"),
            pd.Series(ends).groupby(processes).max().rename("last_ns"),
            work[["call_start_ns", "end_ns"]].groupby(by_process).max(),
        ],
        axis=1,
    ).loc[processes[launches]]
    last = missing & (starts[launches] > table["call_start_ns"].to_numpy())
    length_ns = table["last_ns"] - table["first_ns"]
    cut = (table["end_ns"] >= table["last_ns"] - _END_SHARE * length_ns).to_numpy()
    few = np.bincount(processes[launches], last)[processes[launches]] <= _MAX_QUEUE_DEPTH
    loses_others = np.isin(processes[launches], processes[launches[missing & ~last]])
    queued: Mask = last & cut & few & ~loses_others
    return queued


def _find_lost_intervals(
    profile: Profile, lost: Indices, launch_count: int
) -> dict[int, Intervals]:
    """Return, per GPU, when the lost launches may have run.

    A launch does not name its GPU, so it counts for every GPU that its thread or process used.
    """
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    work = work[work["call"].to_numpy() != NONE]
    threads, processes = calls["thread"].to_numpy()[lost], get_thread_table(profile).processes
    starts, ends = get_bounds(calls)[0][lost], _find_completion_bounds(profile, lost, work)
    new_thread = ~np.isin(threads, work["thread"])
    new_process = ~np.isin(processes[threads], processes[work["thread"].to_numpy()])
    by_gpu, spans = dict(iter_groups(work["device"].to_numpy())), {}
    for gpu in compute_busy_intervals(profile):
        gpu_work = work.iloc[by_gpu.get(gpu, np.arange(0))]
        users = np.unique(gpu_work["thread"])
        is_on_gpu = np.isin(threads, users) | new_process
        is_on_gpu |= new_thread & np.isin(processes[threads], processes[users])
        spans[gpu] = Intervals.from_bounds(starts[is_on_gpu], ends[is_on_gpu])
        if is_on_gpu.sum() >= _MIN_LOST_SHARE * launch_count:
            waits = (
                Intervals.from_bounds(gpu_work["call_start_ns"], gpu_work["start_ns"])
                - compute_busy_intervals(profile)[gpu]
            )
            spans[gpu] |= waits.select_intervals(waits.lengths > _MAX_GRAPH_GAP_NS)
    return spans


def _find_completion_bounds(profile: Profile, lost: Indices, work: pd.DataFrame) -> Times:
    """Return when each thread's next recorded work started, or its next device sync ended."""
    calls, lanes = get_host_calls(profile), get_host_lanes(profile)
    threads, (starts, ends) = calls["thread"].to_numpy(), get_bounds(calls)
    drains = np.flatnonzero(match_names(calls, r"(?:Device|Ctx|Thread)Synchronize"))
    latest = np.full(len(lost), compute_extents(profile)["api"][1])
    for rows, times in ((work["call"].to_numpy(), get_bounds(work)[0]), (drains, ends[drains])):
        if len(rows):
            positions = lanes.to_positions(threads[rows], starts[rows])
            order = np.argsort(positions, kind="stable")
            at = np.searchsorted(positions[order], lanes.to_positions(threads[lost], starts[lost]))
            following = order.take(at, mode="clip")
            has_following = (at < len(rows)) & (threads[rows[following]] == threads[lost])
            latest = np.where(has_following, np.minimum(latest, times[following]), latest)
    return latest


def warn_lost_records(
    profile: Profile, gpus: Sequence[int], window: Intervals
) -> Iterator[AnalysisWarning]:
    """Yield warnings if enough records are missing in `window` to change its figures."""
    lost = find_lost_records(profile)

    def measure_unknown(spans: Mapping[int, Intervals]) -> int:
        idle = ((spans[gpu] & window) - compute_busy_intervals(profile)[gpu] for gpu in gpus)
        return max((times.total for times in idle), default=0)

    def format_apparent_idle(time_ns: int) -> str:
        share = format_share(time_ns / window.total)
        return f"For {format_time(time_ns)}, {share} of the window, it may only look idle."

    capture, matters_ns = profile.metadata.capture, _MIN_LOST_SHARE * window.total
    unknown_ns = measure_unknown({gpu: lost.spans[gpu] - lost.earlier[gpu] for gpu in gpus})
    touched = (lost.get_intervals(gpus) & window).total > 0
    if measure_unknown(lost.in_graphs) >= matters_ns:
        yield _WARN_LOST_GPU_RECORDS(
            "CUDA graph replays have long gaps with no record, so nodes are missing or the GPU "
            f"ran another process. {format_apparent_idle(unknown_ns)}",
            "Record the program once without its graphs, or with the newest profiler and driver.",
        )
    elif len(lost.calls) and (
        (touched and lost.share >= _MIN_LOST_SHARE) or unknown_ns >= matters_ns
    ):
        launches = pluralize(lost.launch_count, "kernel launch", "kernel launches")
        yield _WARN_LOST_GPU_RECORDS(
            f"{len(lost.calls):,} of {launches} ({format_share(lost.share)}) have no GPU record, "
            f"so the GPU was busier than shown. {format_apparent_idle(unknown_ns)}",
            "Synchronize before the capture stops or the program exits, and record a shorter "
            f"part with: {capture.steady_state}",
        )
    if (earlier_ns := measure_unknown(lost.earlier)) >= matters_ns:
        end_ns = max(int(lost.earlier[gpu].ends.max(initial=0)) for gpu in gpus)
        yield _WARN_EARLIER_WORK(
            "The first launches wait for work that the GPU was given before the capture began, or "
            f"that was cut from the file. {format_apparent_idle(earlier_ns)}",
            f"Leave that out with --window {end_ns}ns: (the colon is part of it), or synchronize "
            "before the capture starts.",
        )
