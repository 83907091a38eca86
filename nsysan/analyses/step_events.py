"""The events of one step, for its timeline: ranges, operators, calls, GPU work and the path."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nscommon.errors import skip_if_missing_data
from nscommon.profile import ColumnSelection
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import find_calls_during, get_host_calls
from nsysan.model.host.nvtx import find_range_parents, get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.idle.causes import attribute_idle_time
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds
from nsysan.model.kernel_classes import classify_operations, persist_per_classification
from nsysan.model.operators.tree import (
    build_operator_tree,
    find_origins,
    iter_ancestors,
    parse_operator,
)
from nsysan.model.steps.detection import require_loop
from nsysan.model.steps.loop import Loop
from nsysan.model.view import View, get_operations
from nsysan.replay.critical_path import PartKind, trace_critical_path
from nsysan.replay.sample import MAX_REPLAYED_OPERATIONS, sample_steps
from nsysan.replay.simulation import Replay, build_replay, build_step_replay
from nsysan.replay.sites import get_launch_times

RANGES, OPERATORS, CALLS, STREAM, IDLE, PATH = range(6)
"""The kinds of track, in display order."""
OTHER_STEP, PATH_HOST, PATH_WAIT = "idle", "host_code", "waiting"
"""The categories of GPU work that another step launched, and of the path outside GPU work."""
DETAIL_COLUMNS = ("grid", "block", "bytes", "operator", "shape", "source")
LAUNCH_SHAPE_COLUMNS: ColumnSelection = {
    "kernels": tuple(f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz")
}
_MIN_SLOWEST_RATIO = 1.05
"""The slowest step is included if it takes this many times as long as the typical one."""
_MAX_WINDOW_OPERATIONS = 100_000
_DEFAULTS: Mapping[str, object] = {
    **dict.fromkeys(("start_ns", "end_ns", "kind", "depth"), 0),
    **dict.fromkeys(("owner", "stream", "launch"), NONE),
    **dict.fromkeys(("name", "category", *DETAIL_COLUMNS), ""),
}

type Columns = dict[str, Any]
"""Some columns of `StepEvents.events`, each as an array or as one value for all rows."""


@dataclass(frozen=True)
class StepEvents:
    index: int | None
    """None for the whole window of a profile without steps."""
    start_ns: int
    end_ns: int
    first_ns: int
    """When the host began the step. It precedes `start_ns` if the host runs ahead of the GPU."""
    events: pd.DataFrame
    """`start_ns`, `end_ns`, `name`, `category`, `depth`, `DETAIL_COLUMNS`, and the track as its
    `kind`, `owner` (a thread ID or GPU) and `stream`. `launch` is the row of a launch call."""

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


@persist_per_classification
def collect_main_loop_events(view: View) -> list[StepEvents]:
    return collect_step_events(view, require_loop(view))


def collect_step_events(view: View, loop: Loop, max_count: int = 2) -> list[StepEvents]:
    """Return the events of a typical step and, if it is notably slower, of the slowest step."""
    # Findings refer to the replayed steps, so the typical step is one of those.
    replayed = [index for run in sample_steps(loop) for index in run.index[run["weight"] > 0]]
    usual = loop.representative["duration_ns"]
    errors = (usual[usual.index.isin(replayed)] - loop.step_ns).abs()
    indices, durations = [int(errors.index[int(errors.argmin())])], loop.counted["duration_ns"]
    if durations.max() > _MIN_SLOWEST_RATIO * usual[indices[0]]:
        indices.append(int(durations.index[int(durations.argmax())]))
    results = []
    for index in indices[:max_count]:
        [step] = loop.steps.loc[[index]].to_dict("records")
        first_ns = min(step["start_ns"], step["host_from_ns"])
        work = _select_overlapping(get_operations(view), first_ns, step["end_ns"])
        work = work.assign(is_in_step=loop.owner[work.index] == index)
        can_replay = 0 < work["is_in_step"].sum() <= MAX_REPLAYED_OPERATIONS
        run = build_step_replay(view, loop, index) if can_replay else None
        events = _collect_events(view, work, first_ns, step["end_ns"], run, step["thread"])
        results.append(StepEvents(index, step["start_ns"], step["end_ns"], first_ns, events))
    return results


def collect_window_events(view: View) -> list[StepEvents]:
    """Return the events of the whole window, unless it has too many operations."""
    start_ns, end_ns = view.window.start_ns, view.window.end_ns
    work = _select_overlapping(get_operations(view), start_ns, end_ns).assign(is_in_step=True)
    if not 0 < len(work) <= _MAX_WINDOW_OPERATIONS:
        return []
    run = None
    if len(work) <= MAX_REPLAYED_OPERATIONS:
        with skip_if_missing_data("the window's critical path"):
            run = build_replay(view)
    events = _collect_events(view, work, start_ns, end_ns, run)
    return [StepEvents(None, start_ns, end_ns, start_ns, events)]


def _select_overlapping(rows: pd.DataFrame, start_ns: int, end_ns: int) -> pd.DataFrame:
    starts, ends = get_bounds(rows)
    return rows[(ends > start_ns) & (starts < end_ns)]


def _collect_events(
    view: View,
    work: pd.DataFrame,
    start_ns: int,
    end_ns: int,
    run: Replay | None,
    main_thread: int = NONE,
) -> pd.DataFrame:
    """Return one table of the interval's host, GPU, idle and critical-path events."""
    profile = view.profile
    threads = list({main_thread, *work["thread"][work["is_in_step"]].unique()} - {NONE})
    call_rows = np.sort(find_calls_during(profile, start_ns + 1, end_ns - 1))
    calls = get_host_calls(profile).iloc[call_rows]
    calls = calls[calls["thread"].isin(threads)]
    ranges, operators = (
        rows[rows["thread"].isin(threads)]
        for table in (get_nvtx_ranges(profile), build_operator_tree(profile))
        for rows in [_select_overlapping(table, start_ns, end_ns)]
    )
    # With emit_nvtx, operators are also ranges. They appear once, as operators.
    parsed = {name: parse_operator(name) for name in ranges["name"].unique()}
    operator_ranges = [name for name, item in parsed.items() if item and item.is_operator]
    ranges = ranges[~ranges["name"].isin(operator_ranges if len(operators) else [])]
    gpu_events = _build_gpu_events(view, work, calls.index)
    parts = [
        # The calls come first, so that `launch` is a position in both tables.
        _build_host_events(view, calls, CALLS, calls["kind"].to_numpy(object)),
        _build_host_events(view, ranges, RANGES, "range"),
        _build_host_events(view, operators, OPERATORS, "operator"),
        gpu_events,
        *_build_idle_events(view, work, start_ns, end_ns),
        *(_build_path_events(run, gpu_events, work.index) if run else ()),
    ]
    columns: dict[str, Any] = {}
    for name, default in _DEFAULTS.items():
        dtype = object if isinstance(default, str) else np.int64
        values = np.concatenate(
            [np.full(len(part["start_ns"]), part.get(name, default), dtype) for part in parts]
        )
        if dtype is object:
            values[pd.isna(values)] = default
        columns[name] = pd.Categorical(values) if dtype is object else values
    return pd.DataFrame(columns)


def _get_basic_columns(rows: pd.DataFrame) -> Columns:
    """Return the `start_ns`, `end_ns` and `name` columns as arrays."""
    starts, ends = get_bounds(rows)
    return {"start_ns": starts, "end_ns": ends, "name": rows["name"].to_numpy(object)}


def _find_origin_columns(view: View, threads: Indices, times: Times) -> Columns:
    """Return the `operator`, its `shape` and the `source` line of each thread at each time."""
    origins = find_origins(view.profile, threads, times)
    columns = {name: origins[name].to_numpy(object) for name in ("operator", "shape", "source")}
    has_source = pd.notna(columns["source"])
    columns["source"] = columns["source"].copy()
    columns["source"][has_source] += ", " + origins["function"].to_numpy(object)[has_source]
    return columns


def _build_host_events(view: View, rows: pd.DataFrame, kind: int, category: Any) -> Columns:
    threads, (starts, ends) = rows["thread"].to_numpy(), get_bounds(rows)
    order = np.lexsort((-ends, starts))
    depths = np.zeros(len(rows), np.int64)
    for nested, _ in iter_ancestors(find_range_parents(rows.iloc[order])):
        depths[order[nested]] += 1
    events = _get_basic_columns(rows)
    if kind != RANGES and len(rows):
        events |= _find_origin_columns(view, threads, starts + (ends - starts) // 2)
    if kind == OPERATORS:
        events |= {"operator": "", "shape": rows["shape"].to_numpy(object)}
    owners = get_thread_table(view.profile).tids[threads]
    return events | {"kind": kind, "owner": owners, "category": category, "depth": depths}


def _build_gpu_events(view: View, work: pd.DataFrame, call_rows: "pd.Index[int]") -> Columns:
    """Build the event columns of `work`; `launch` is the position in `call_rows`."""
    profile, source_rows = view.profile, work["row"].to_numpy()
    classes = np.asarray(classify_operations(profile, work), object)
    events = _get_basic_columns(work) | _find_origin_columns(view, *get_launch_times(work))
    events |= {name: np.full(len(work), "", object) for name in ("grid", "block", "bytes")}
    is_kernel = work["kind"].to_numpy() == OperationKind.KERNEL
    for level in ("grid", "block"):
        sizes = profile.frame("kernels", *(f"{level}_{axis}" for axis in "xyz"))
        triples = sizes.iloc[source_rows[is_kernel]].to_numpy(np.int64, na_value=0).tolist()
        events[level][is_kernel] = [f"{x} × {y} × {z}" if x else "" for x, y, z in triples]
    is_transfer = work["kind"].to_numpy() == OperationKind.TRANSFER
    offset = sum(len(profile.frame(frame, "start_ns")) for frame in ("kernels", "graphs"))
    counts = profile.frame("transfers", "bytes")["bytes"].iloc[source_rows[is_transfer] - offset]
    events["bytes"][is_transfer] = ["" if pd.isna(count) else f"{count:,}" for count in counts]
    return events | {
        "kind": np.full(len(work), STREAM),
        "owner": work["device"].to_numpy(),
        "stream": work["stream"].to_numpy(),
        "category": np.where(work["is_in_step"], classes, OTHER_STEP),
        "launch": call_rows.get_indexer(pd.Index(work["call"])),
    }


def _build_idle_events(
    view: View, work: pd.DataFrame, start_ns: int, end_ns: int
) -> Iterator[Columns]:
    interval = Intervals.from_span(start_ns, end_ns)
    for gpu in sorted(set(work["device"][work["is_in_step"]]) & set(view.gpus)):
        causes = attribute_idle_time(view, gpu)
        for cause in causes:
            for chunk in causes.iter_chunks(cause):
                gaps = chunk.slice_overlapping(start_ns, end_ns) & interval
                labels = {"name": str(cause), "category": str(cause), "kind": IDLE, "owner": gpu}
                yield {"start_ns": gaps.starts, "end_ns": gaps.ends, **labels}


def _build_path_events(
    run: Replay, gpu_events: Columns, operation_rows: "pd.Index[int]"
) -> Iterator[Columns]:
    """Yield the path's GPU pieces, with their operations' details, and then the other pieces."""
    pieces = trace_critical_path(run)
    positions = operation_rows.get_indexer(pd.Index(pieces["row"]))
    on_gpu = positions != NONE
    events = {name: values[positions[on_gpu]] for name, values in gpu_events.items()}
    track = {"kind": PATH, "owner": NONE, "stream": NONE}
    yield events | _get_basic_columns(pieces[on_gpu]) | track
    events = _get_basic_columns(pieces[~on_gpu])
    is_host = pieces["kind"].to_numpy()[~on_gpu] == PartKind.HOST
    events["name"] = np.where(is_host, "Host time: " + events["name"], events["name"])
    yield events | track | {"category": np.where(is_host, PATH_HOST, PATH_WAIT)}
