"""Attributes each nanosecond of a GPU's idle time to one cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto

import numpy as np

from nscommon.caching import memoize, persist
from nscommon.concurrency import map_in_threads
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nsysan.model.arrays import BATCH_SIZE, NONE, find_true_indices, iter_batches, sort_rows_by
from nsysan.model.gpu.operations import compute_busy_intervals, find_gaps
from nsysan.model.host.calls import find_calls_during, get_launched_operations
from nsysan.model.host.states import HostStates, get_host_states
from nsysan.model.host.threads import LaneTimes, get_host_lanes, get_thread_table
from nsysan.model.host.waits import get_callback_intervals, mark_behind_callback
from nsysan.model.idle.partition import PackedIntervals, Partition, pack_intervals
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds
from nsysan.model.lost_records import find_lost_records
from nsysan.model.scope import has_unusable_clock
from nsysan.model.view import View


class IdleCause(StrEnum):
    """Why a GPU was idle. Each `CallKind` is a cause of the same name."""

    STARTUP = auto()
    """Before this GPU's first work. A capture that began mid-run has none."""
    SHUTDOWN = auto()
    """After its last work."""
    LAUNCH_LATENCY = auto()
    """The launch call had returned, and the work had not begun."""
    PROFILER = auto()
    """The profiler blocked the launching thread."""
    MODULE_LOAD = auto()
    """CUDA was loading or compiling code on that thread."""
    ALLOCATION = auto()
    """It was allocating or freeing memory."""
    SYNCHRONIZATION = auto()
    """It was in a synchronizing call."""
    COPY_CALL = auto()
    """It was in a copy or memset call."""
    LAUNCH_CALL = auto()
    """It was in a launch call."""
    OTHER_API = auto()
    """It was in another CUDA call."""
    OS_WAIT = auto()
    """It was in a traced OS call, such as a sleep or a read."""
    HOST_CODE = auto()
    """It ran non-CUDA code. Without OS tracing, a sleep looks like this too."""
    UNKNOWN = auto()
    """The work's launch is not in the profile, or the GPU's clock is unusable."""
    MPI = auto()
    """The launching thread was in an MPI call."""
    HOST_CALLBACK = auto()
    """The work was queued behind a host callback on its stream."""
    LOST_RECORDS = auto()
    """A kernel was launched and has no record, so the GPU may have been busy."""


CAUSES = tuple(map(str, IdleCause))


Attribution = tuple[IdleCause, Intervals]


@memoize
def attribute_idle_time(view: View, gpu: int) -> Partition:
    """Return the intervals of each cause. They partition the idle time of `gpu` in the window."""
    return Partition(_pack_idle_causes(view, gpu))


@persist
def _pack_idle_causes(view: View, gpu: int) -> dict[str, list[PackedIntervals]]:
    """Attribute the GPU's idle time in the window; return packed intervals per cause."""
    profile, window = view.profile, view.window.intervals
    lost = (find_lost_records(profile).spans[gpu] & window) - compute_busy_intervals(profile)[gpu]

    def pack_batch(attributions: Iterable[Attribution]) -> dict[str, list[PackedIntervals]]:
        by_cause: defaultdict[str, list[Intervals]] = defaultdict(list)
        for cause, times in attributions:
            by_cause[cause].append(times)
        return {
            cause: pack_intervals((Intervals.union_all(interval_sets) & window) - lost)
            for cause, interval_sets in by_cause.items()
        }

    batches = _list_attribution_batches(view, gpu)
    parts: dict[str, list[PackedIntervals]] = {cause: [] for cause in CAUSES}
    is_large = len(find_gaps(profile)[gpu].times) > BATCH_SIZE
    for index, packed in enumerate((map_in_threads if is_large else map)(pack_batch, batches)):
        report_progress(f"Explaining idle time: {index / len(batches):.0%}")
        for cause, chunks in packed.items():
            parts[cause] += chunks
    return parts | {IdleCause.LOST_RECORDS.value: pack_intervals(lost)}


def _list_attribution_batches(view: View, gpu: int) -> list[Iterable[Attribution]]:
    """Return lazy attributions in time order: start-up, each batch of gaps, and shutdown."""
    profile, window, gaps = view.profile, view.window, find_gaps(view.profile)[gpu]
    work, busy = get_launched_operations(profile), compute_busy_intervals(profile)[gpu]
    if has_unusable_clock(profile, gpu):
        return [[(IdleCause.UNKNOWN, window.intervals - busy)]]
    first, last = (int(busy.starts[0]), int(busy.ends[-1])) if len(busy) else (window.end_ns,) * 2
    before, previous = Intervals.from_span(window.start_ns, first), _find_previous_launches(profile)
    startup: Iterable[Attribution] = [(IdleCause.STARTUP, before)]
    if profile.metadata.began_mid_run and len(busy) and len(before):
        # The program was already running, so the time before the first work is one more gap.
        starts, ends = get_bounds(work)
        opening = np.argmax((work["device"].to_numpy() == gpu) & (ends > starts))
        startup = _attribute_gaps(profile, before, np.array([opening]), previous)

    def attribute_batch(rows: slice) -> Iterator[Attribution]:
        times = Intervals(gaps.times.starts[rows], gaps.times.ends[rows])
        if (relevant := window.intervals.measure_overlap(times.starts, times.ends) > 0).any():
            after = gaps.after[rows][relevant]
            yield from _attribute_gaps(profile, times.select_intervals(relevant), after, previous)

    shutdown = [(IdleCause.SHUTDOWN, Intervals.from_span(last, window.end_ns))]
    return [startup, *map(attribute_batch, iter_batches(len(gaps.times))), shutdown]


def _attribute_gaps(
    profile: Profile, times: Intervals, after: Indices, previous: Indices
) -> Iterator[Attribution]:
    """Attribute the gaps `times`. `after` has the operation that ends each."""
    work = get_launched_operations(profile)
    launched = work["call"].to_numpy()[after] != NONE
    yield IdleCause.UNKNOWN, times.select_intervals(~launched)
    times, after = times.select_intervals(launched), after[launched]
    if not len(times):
        return
    returned = np.clip(work["call_end_ns"].to_numpy()[after], times.starts, times.ends)
    in_callback = times.select_intervals(
        mark_behind_callback(profile)[after]
    ) | get_callback_intervals(profile)
    on_host: Iterable[Attribution] = ()
    if len(late := np.flatnonzero(returned > times.starts)):
        launches = after[late]
        on_host = _attribute_host_time(
            profile, times.starts[late], returned[late], launches, previous[launches]
        )
    for cause, intervals in [
        (IdleCause.LAUNCH_LATENCY, Intervals.from_bounds(returned, times.ends)),
        *on_host,
    ]:
        # Work that is queued behind a callback waits for it, and so does a synchronization.
        if cause in (IdleCause.LAUNCH_LATENCY, IdleCause.SYNCHRONIZATION):
            held, rest = intervals.split_by(in_callback)
            yield from ((IdleCause.HOST_CALLBACK, held), (cause, rest))
        else:
            yield cause, intervals


def _iter_library_states(
    states: HostStates, calls: Indices
) -> Iterator[tuple[IdleCause, LaneTimes]]:
    """Yield the host states other than OS calls, in order of precedence."""
    yield IdleCause.PROFILER, states.in_profiler
    yield IdleCause.MPI, states.in_mpi
    yield IdleCause.MODULE_LOAD, states.loading
    for kind, times in states.iter_call_states(calls):
        yield IdleCause(kind), times


def _attribute_host_time(
    profile: Profile, starts: Times, ends: Times, launches: Indices, previous: Indices
) -> Iterator[Attribution]:
    """Attribute the time until each gap's next launch returned, by the state of its thread."""
    states, lanes = get_host_states(profile), get_host_lanes(profile)
    threads = get_launched_operations(profile)["thread"].to_numpy()[launches]
    # Each gap lies in the lane of its own thread, where only that thread's states meet it.
    remaining = lanes.union_intervals(threads, starts, ends)
    inside = list(_iter_library_states(states, find_calls_during(profile, starts[0], ends[-1])))
    for cause, state in inside:
        intervals, remaining = remaining.split_by(state.positions)
        yield cause, lanes.to_times(intervals)
    unexplained, remaining_by_thread = lanes.to_times(remaining), LaneTimes(lanes, remaining)
    handoffs = _find_handoffs(profile, threads, starts, ends, previous)
    handoff_times = lanes.to_times(handoffs.positions)
    waiting = (
        remaining_by_thread.intersect_lanes(states.waiting)
        if states.has_os_calls
        else unexplained & handoff_times
    )
    in_os, computing = (unexplained - waiting).split_by(
        remaining_by_thread.intersect_lanes(states.in_os)
    )
    yield IdleCause.OS_WAIT, in_os
    yield IdleCause.HOST_CODE, computing
    # A thread that waited for work explains nothing: follow the threads that were active.
    if len(waiting):
        waited = waiting.measure_overlap(starts, ends) > 0
        processes = get_thread_table(profile).processes[threads[waited]]
        process = LaneTimes.from_bounds(lanes, processes, starts[waited], ends[waited])
        for cause, state in inside:
            intervals, waiting = waiting.split_by(
                process.intersect_lanes(states.merge_by_process(state))
            )
            yield cause, intervals
    computing, waiting = waiting.split_by(handoff_times - handoffs.intersect_lanes(states.in_os))
    yield IdleCause.HOST_CODE, computing
    yield IdleCause.OS_WAIT, waiting


def _find_previous_launches(profile: Profile) -> Indices:
    """Return, for each operation, the one that its process launched before it, or NONE."""
    work = get_launched_operations(profile)
    rows, pids = find_true_indices(work["call"].to_numpy() != NONE), work["pid"].to_numpy()
    rows = sort_rows_by(pids, sort_rows_by(work["call_start_ns"].to_numpy(), rows))
    previous = np.full(len(work), NONE, rows.dtype)
    earlier, later = rows[:-1], rows[1:]
    is_same_process = pids[later] == pids[earlier]
    previous[later] = np.where(is_same_process, earlier, NONE)
    return previous


def _find_handoffs(
    profile: Profile, threads: Indices, starts: Times, ends: Times, previous: Indices
) -> LaneTimes:
    """Return the times before a newly launching thread entered CUDA, in the previous one's lane."""
    work = get_launched_operations(profile)
    previous_threads = work["thread"].to_numpy()[previous]
    switches = np.flatnonzero((previous != NONE) & (previous_threads != threads))
    until = ends[switches]
    if len(switches):
        handed_over = work["call_start_ns"].to_numpy()[previous[switches]]
        entered = get_host_states(profile).find_next_calls(
            threads[switches], handed_over, until[-1]
        )
        until = np.minimum(entered, until)
    return LaneTimes.from_bounds(
        get_host_lanes(profile), previous_threads[switches], starts[switches], until
    )
