"""A summary of one rank's activity per step, whose size does not grow with the profile."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import ColumnSelection
from nsysan.distributed.clock_fit import Floats
from nsysan.distributed.collectives import (
    ON_HOST,
    find_collectives,
    select_compute_kernels,
    select_local_operations,
)
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.host.calls import CallKind, get_host_calls
from nsysan.model.host.nvtx import find_range_parents, get_nvtx_ranges
from nsysan.model.idle.causes import attribute_idle_time
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds
from nsysan.model.steps.loop import Loop
from nsysan.model.steps.ranges import LIBRARY_RANGE
from nsysan.model.view import View

GRIDS: ColumnSelection = {"kernels": ("grid_x", "grid_y", "grid_z")}
_MAX_SLICES = 100
_MIN_SLICE_SHARE = 0.002
"""What takes a smaller share of a slice is left out of its table."""
_LONG_CALL_NS = 100_000
_MAX_DRAWN = 2048
_MIN_DRAWN_SHARE = 0.02
"""Of a step: shorter ranges are not drawn."""
_COLLECTIVE_PREFIXES = ("nccl", "MPI_", "c10d::", "record_param_comms")


class ActivityKind(StrEnum):
    BUSY = auto()
    """The union of all GPU work but collectives."""
    KERNEL = auto()
    """One kernel, or one kind of copy."""
    IDLE = auto()
    HOST = auto()
    """The host's time in a range, less its waits for the GPU and for MPI."""
    ALL_HOST = auto()
    """The same for the whole step."""
    LAUNCHED = auto()
    """The GPU time that was launched in a range."""


@dataclass(frozen=True, eq=False)
class Activity:
    edges: Times
    """Slice i lasts from edge i to edge i + 1. It is a step, or several in a long run."""
    spent: pd.DataFrame
    """`slice`, `kind`, `name`, `ns`, and a kernel's count of thread `blocks`."""
    computed: tuple[Times, Times]
    """Sample times, and the cumulative compute time at each."""
    phases: pd.DataFrame
    """The longest of the ranges that lie directly inside the steps: `name` and span."""

    def interpolate_compute(self, starts: Floats, ends: Floats) -> Floats:
        """Return the approximate compute time in each interval."""
        return np.interp(ends, *self.computed) - np.interp(starts, *self.computed)


def summarize_activity(view: View, loop: Loop | None) -> Activity:
    """Summarize a rank's GPU and host time per slice of steps, or of the window."""
    if loop:
        steps = loop.steps
        lasts = np.unique(np.linspace(0, len(steps) - 1, _MAX_SLICES).astype(int))
        edges = concatenate(steps["start_ns"].iloc[0], steps["end_ns"].to_numpy()[lasts])
        on_host = concatenate(steps["host_from_ns"].iloc[0], steps["host_end_ns"].to_numpy()[lasts])
    else:
        edges = on_host = view.window.compute_bin_edges()[::4]
    ranges = _select_phase_ranges(view, loop)
    tables = list(_iter_activity_tables(view, ranges, edges, on_host))
    spent = pd.DataFrame({key: np.concatenate([t[key] for t in tables]) for key in tables[0]})
    spent = spent.astype({"slice": np.int16, "kind": "category", "name": "category"})
    return Activity(
        edges, spent, _sample_cumulative_compute(view), _select_drawn_phases(ranges, loop)
    )


def _select_phase_ranges(view: View, loop: Loop | None) -> pd.DataFrame:
    """Return the ranges of the launching threads, without the steps and those around them."""
    ranges, threads = (
        get_nvtx_ranges(view.profile),
        select_local_operations(view)["thread"].unique(),
    )
    passed = [
        name for name in ranges["series"].cat.categories if name.startswith(_COLLECTIVE_PREFIXES)
    ]
    if loop:
        threads = concatenate(threads, loop.steps["thread"].unique())
        marked = Intervals.from_bounds(loop.steps["host_start_ns"], loop.steps["host_end_ns"])
        held = marked.measure_overlap(*get_bounds(ranges))
        by_series = pd.Series(held).groupby(ranges["series"].array, observed=True).sum()
        passed += list(by_series.index[by_series >= 0.98 * marked.total])
    return ranges[ranges["thread"].isin(threads) & ~ranges["series"].isin(passed)]


_Table = dict[str, NDArray[np.generic]]


def _iter_activity_tables(
    view: View, ranges: pd.DataFrame, edges: Times, on_host: Times
) -> Iterator[_Table]:
    """Yield one table per `ActivityKind`, with time summed by slice and name."""
    work, lengths = select_local_operations(view), np.diff(edges)
    starts, ends = get_bounds(work)

    def sum_by_slice(
        kind: ActivityKind,
        slices: Indices,
        names: Indices,
        labels: object,
        ns: Times,
        blocks: Floats | None = None,
    ) -> _Table:
        """Sum records by slice and name."""
        labels, inside = np.asarray(labels, object), (slices >= 0) & (slices < len(lengths))
        cells, cell = np.unique((slices * len(labels) + names)[inside], return_inverse=True)
        slices, names = np.divmod(cells, max(len(labels), 1))
        totals = np.bincount(cell, ns[inside], len(cells)).astype(np.int64)
        weights = None if blocks is None else blocks[inside]
        is_large = totals >= _MIN_SLICE_SHARE * lengths[slices]
        return {
            "slice": slices[is_large],
            "kind": np.full(is_large.sum(), kind.value, object),
            "name": labels[names[is_large]],
            "blocks": np.bincount(cell, weights, len(cells))[is_large].astype(np.float32),
            "ns": totals[is_large],
        }

    def build_totals_table(kind: ActivityKind, times: dict[str, Times]) -> _Table:
        names, slices = np.divmod(np.arange(len(times) * len(lengths)), len(lengths))
        return sum_by_slice(kind, slices, names, list(times), np.concatenate(list(times.values())))

    causes, spans = attribute_idle_time(view, view.gpus[0]), (edges[:-1], edges[1:])
    yield build_totals_table(
        ActivityKind.BUSY, {"": Intervals.from_frame(work).measure_overlap(*spans)}
    )
    yield build_totals_table(
        ActivityKind.IDLE, {cause: causes.measure_overlap(cause, *spans) for cause in causes}
    )
    slices = np.searchsorted(edges, starts, "right") - 1
    yield sum_by_slice(
        ActivityKind.KERNEL,
        slices,
        get_category_codes(work["name"]),
        work["name"].cat.categories,
        ends - starts,
        _count_blocks(view, work),
    )

    blocked, every = _find_blocked_intervals(view), np.arange(len(lengths))
    host_ns = np.diff(on_host) - blocked.measure_overlap(on_host[:-1], on_host[1:])
    yield sum_by_slice(ActivityKind.ALL_HOST, every, 0 * every, [""], host_ns)
    opens, closes = get_bounds(ranges)
    slices = np.searchsorted(on_host, (opens + closes) // 2, "right") - 1
    series = get_category_codes(ranges["series"]), ranges["series"].cat.categories
    yield sum_by_slice(
        ActivityKind.HOST, slices, *series, closes - opens - blocked.measure_overlap(opens, closes)
    )
    launched = np.flatnonzero(work["call"].to_numpy() != NONE)
    launched = launched[np.argsort(work["call_start_ns"].to_numpy()[launched], kind="stable")]
    times, until = work["call_start_ns"].to_numpy()[launched], np.cumsum((ends - starts)[launched])
    before, after = (concatenate(0, until)[np.searchsorted(times, t)] for t in (opens, closes))
    yield sum_by_slice(ActivityKind.LAUNCHED, slices, *series, after - before)


def _count_blocks(view: View, work: pd.DataFrame) -> Floats:
    """Return the grid size of each operation; 1 if it has none."""
    grids = view.profile.frame("kernels", *GRIDS["kernels"]).astype(float).prod(axis=1)
    return np.asarray(concatenate(grids, 1).take(work["row"].to_numpy(), mode="clip"))


def _find_blocked_intervals(view: View) -> Intervals:
    """Return when the host waited: for MPI, in a synchronization, or in a long call during work."""
    calls, rows = get_host_calls(view.profile), find_collectives(view)
    is_launching = calls["thread"].isin(select_local_operations(view)["thread"].unique()).to_numpy()
    is_long = np.subtract(*get_bounds(calls)[::-1]) >= _LONG_CALL_NS
    running = Intervals.from_frame(select_compute_kernels(view)) | Intervals.from_frame(rows)
    return Intervals.union_all(
        [
            Intervals.from_frame(rows, rows["stream"].to_numpy() == ON_HOST),
            Intervals.from_frame(
                calls, is_launching & (calls["kind"] == CallKind.SYNCHRONIZATION).to_numpy()
            ),
            Intervals.from_frame(calls, is_launching & is_long) & running,
        ]
    )


def _sample_cumulative_compute(view: View) -> tuple[Times, Times]:
    """Return the cumulative compute time at both ends of the longest gaps."""
    compute = Intervals.from_frame(select_compute_kernels(view))
    if not len(compute):
        return np.zeros(1, np.int64), np.zeros(1, np.int64)
    gaps = np.sort(np.argsort(compute.ends[:-1] - compute.starts[1:], kind="stable")[:_MAX_DRAWN])
    totals = np.cumsum(compute.lengths)
    times = np.column_stack([compute.ends[gaps], compute.starts[gaps + 1]]).ravel()
    return (
        np.concatenate([compute.starts[:1], times, compute.ends[-1:]]),
        np.concatenate([[0], np.repeat(totals[gaps], 2), totals[-1:]]),
    )


def _select_drawn_phases(ranges: pd.DataFrame, loop: Loop | None) -> pd.DataFrame:
    """Return the loop's longest top-level ranges, preferring the user's own ranges."""
    shown = ranges[:0]
    if loop:
        lengths = ranges["end_ns"] - ranges["start_ns"]
        shown = ranges[ranges["thread"].isin(loop.steps["thread"])]
        shown = shown[lengths[shown.index] >= _MIN_DRAWN_SHARE * loop.step_ns]
        user_names = [name for name in shown["series"].unique() if not LIBRARY_RANGE.match(name)]
        shown = shown[shown["series"].isin(user_names)] if user_names else shown
        shown = shown[find_range_parents(shown) == NONE]
        shown = shown.loc[lengths[shown.index].nlargest(_MAX_DRAWN).index.sort_values()]
    names = shown["series"].cat.remove_unused_categories()
    return shown[["start_ns", "end_ns"]].assign(name=names)
