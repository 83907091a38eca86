"""The host's tracks: each thread's nested ranges and calls, the steps, and the critical path."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from nscommon.kernels import shorten_kernel_names
from nscommon.profile import Profile
from nsysan.exporters.timeline.alignment import AlignedView
from nsysan.exporters.timeline.tracks import (
    EventCategory,
    FlowEndpoints,
    LaunchFlows,
    Slices,
    Track,
    clip_rows,
)
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import get_host_calls
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import iter_groups
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View, find_main_process, get_operations
from nsysan.replay.critical_path import PartKind, trace_critical_path
from nsysan.replay.simulation import build_replay

_SPAN = ["start_ns", "end_ns", "name"]
_OPERATOR_ARGUMENTS = {
    "shape": "Input Dims",
    "input_types": "Input type",
    "input_values": "Concrete Inputs",
    "sequence": "Sequence number",
}

ClipFunction = Callable[[pd.DataFrame], pd.DataFrame]


def build_host_tracks(view: View, launches: LaunchFlows) -> dict[int, list[Track]]:
    """Build tracks by pid, omitting threads that neither call CUDA nor open ranges."""
    profile, threads = view.profile, get_thread_table(view.profile)

    def clip_to_window(rows: pd.DataFrame) -> pd.DataFrame:
        return clip_rows(rows, launches.host_start_ns, view.window.end_ns)

    ranges = clip_to_window(get_nvtx_ranges(profile))
    on_thread: defaultdict[int, list[Slices]] = defaultdict(list)
    for category, rows in _iter_host_records(
        profile, ranges[ranges["one_thread"]], launches, clip_to_window
    ):
        for thread, at in iter_groups(rows["thread"].to_numpy()):
            thread_rows = rows.iloc[at].drop(columns="thread")
            arrows = (
                _build_flow_sources(thread_rows, launches.work)
                if category is EventCategory.CALL
                else None
            )
            on_thread[thread].append(Slices(category, thread_rows, arrows))
    tracks: defaultdict[int, list[Track]] = defaultdict(list)
    for thread in sorted(on_thread.keys() - {NONE}):
        tid = threads.tids[thread]
        name = "Thread" if tid == NONE else f"Thread {tid}"
        tracks[int(threads.pids[thread])].append(Track(name, on_thread[thread], nests=True))
    crossing = ranges[~ranges["one_thread"]]
    for pid, at in iter_groups(crossing["pid"].to_numpy()):
        slices = Slices(EventCategory.RANGE, crossing.iloc[at][[*_SPAN, "domain"]])
        tracks[pid].append(Track("Ranges across threads", [slices], nests=True))
    return tracks


def _iter_host_records(
    profile: Profile, ranges: pd.DataFrame, launches: LaunchFlows, clip: ClipFunction
) -> Iterator[tuple[EventCategory, pd.DataFrame]]:
    """Yield each category's rows with their `thread`, from the outermost to the innermost."""

    def read_frame(name: str, *columns: str) -> pd.DataFrame:
        rows = clip(profile.frame(name, *_SPAN, "pid", "tid", *columns))
        return rows[[*_SPAN, *columns]].assign(
            thread=get_thread_table(profile).lookup_threads(rows)
        )

    yield EventCategory.RANGE, ranges[[*_SPAN, "domain", "thread"]]
    frames = read_frame("python_frames", "file", "line", "package")
    user_frames = frames[frames["package"].isna()]
    names = [f"{row.file}({row.line}): {row.name}" for row in user_frames.itertuples()]
    yield EventCategory.PYTHON, user_frames[[*_SPAN, "thread"]].assign(name=names)
    operators = read_frame("operators", *_OPERATOR_ARGUMENTS, "is_backward")
    backward = operators.pop("is_backward").astype("Int64").where(operators["sequence"].notna())
    operators = operators.assign(**{"Fwd thread id": backward})
    yield EventCategory.OPERATOR, operators.rename(columns=_OPERATOR_ARGUMENTS)
    yield EventCategory.MPI_CALL, read_frame("mpi_calls", "bytes")
    calls = clip(get_host_calls(profile))[[*_SPAN, "thread"]]
    yield EventCategory.CALL, calls.assign(correlation=launches.first_id + calls.index)
    yield EventCategory.OVERHEAD, read_frame("cuda_overhead")
    yield EventCategory.OVERHEAD, read_frame("profiler_overhead")
    yield EventCategory.OS_CALL, read_frame("os_calls")


def _build_flow_sources(calls: pd.DataFrame, work: pd.DataFrame) -> FlowEndpoints:
    """Build the launch arrows' sources. `calls` is indexed by row in the API calls."""
    rows, ids = calls.index.get_indexer(pd.Index(work["call"])), work["arrow"].to_numpy()
    drawn = np.flatnonzero((rows != NONE) & (ids != NONE))
    return FlowEndpoints(rows[drawn], ids[drawn], is_source=True)


def find_visible_steps(placed: AlignedView, pid: int) -> pd.DataFrame:
    """Return a process's steps in the window, numbered as in the whole profile."""
    whole, window = placed.whole, placed.view.window
    loop = find_loop(whole) if pid == find_main_process(whole) else find_loop(whole, pid)
    if loop is None:
        return pd.DataFrame(columns=["start_ns", "end_ns"])
    return clip_rows(loop.steps, window.start_ns, window.end_ns)


def build_step_track(steps: pd.DataFrame) -> Track:
    if steps.empty:
        return Track("Steps", [])
    names = [f"step {index} ({kind.replace('_', '-')})" for index, kind in steps["kind"].items()]
    rows = steps[["start_ns", "end_ns", "kind", "duration_ns", "busy_ns", "kernel_count"]]
    rows = rows.assign(name=names, index=steps.index, marked_by=steps["name"])
    return Track("Steps", [Slices(EventCategory.STEP, rows)])


def build_critical_path_track(placed: AlignedView, steps: pd.DataFrame) -> tuple[Track, int]:
    """Return the main process's critical path, and the number of `steps` that it covers."""
    whole, window, work = placed.whole, placed.view.window, get_operations(placed.whole)
    process_work = clip_rows(
        work[work["pid"] == find_main_process(whole)], window.start_ns, window.end_ns
    )
    if process_work.empty or (steps.empty and find_loop(whole)):
        return Track("Critical path", []), 0
    step_numbers = tuple(steps.index) if len(steps) else None
    replayed = build_replay(whole.with_window(replace(window, steps=step_numbers)))
    pieces = clip_rows(trace_critical_path(replayed), window.start_ns, window.end_ns)
    kernels = pieces["name"][pieces["kind"] == PartKind.KERNEL]
    names = kernels.map(shorten_kernel_names(kernels.unique())).reindex(pieces.index)
    on_host = "host: " + pieces["name"][pieces["kind"] == PartKind.HOST].astype(str)
    rows = pieces[["start_ns", "end_ns", "kind"]].assign(
        name=names.astype(object).fillna(on_host).fillna(pieces["name"])
    )
    covered = pieces["step"].nunique() if step_numbers else 0
    return Track(
        "Critical path", [Slices(EventCategory.CRITICAL_PATH, _merge_host_segments(rows))]
    ), covered


def _merge_host_segments(pieces: pd.DataFrame) -> pd.DataFrame:
    """Merge adjacent host segments that have the same name."""
    before = pieces.shift()
    is_continuation = (pieces["kind"] == PartKind.HOST) & (pieces["name"] == before["name"])
    is_continuation &= pieces["start_ns"] == before["end_ns"]
    columns = {"start_ns": "first", "end_ns": "last", "name": "first", "kind": "first"}
    return pieces.groupby((~is_continuation).cumsum().to_numpy()).agg(columns)
