"""What takes longer in a slow step than in a steady one."""

from collections.abc import Iterator
from enum import StrEnum, auto

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nsysan.model.arrays import NONE, filter_rows, get_category_codes
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import CallKind, get_host_calls
from nsysan.model.host.nvtx import find_range_parents, get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Indices, Intervals, get_bounds
from nsysan.model.steps.detection import require_loop
from nsysan.model.steps.loop import Loop, StepKind
from nsysan.model.view import View, get_operations

_MIN_EXTRA_SHARE = 0.02
"""Of a step's extra time. A smaller item is listed only if the steady steps lack it."""
_MIN_NEW_SHARE = 0.001
_MAX_ITEMS_PER_STEP = 6
_STEADY_SAMPLE_SIZE = 20
_MAX_SLOW_STEPS = 20
COLUMNS = ["index", "kind", "name", "extra_count", "extra_ns", "is_new"]


class ContentKind(StrEnum):
    KERNEL = auto()
    TRANSFER = auto()
    RANGE = auto()
    """The time in a range, less that in the ranges inside it."""
    CUDA_CALL = auto()
    OS_CALL = auto()
    PROFILER = auto()
    HOST_CODE = auto()
    """The time in which no thread of the process was in a CUDA call."""


@memoize
def explain_slow_steps(view: View) -> pd.DataFrame:
    """Return what took longer in each outlier and warm-up step than in a steady one, largest first.

    The rows can overlap, as a copy and the call that waits for it do, so they do not add up.
    """
    loop = require_loop(view)
    slow = loop.select_kinds(StepKind.OUTLIER, StepKind.WARM_UP).drop(
        loop.steady.index, errors="ignore"
    )
    if (slow := slow.nlargest(_MAX_SLOW_STEPS, "duration_ns")).empty:
        return pd.DataFrame(columns=COLUMNS)
    steady = loop.representative.iloc[:: max(len(loop.representative) // _STEADY_SAMPLE_SIZE, 1)]
    records = pd.concat(_iter_step_records(view, loop, pd.concat([steady, slow]).sort_index()))
    totals = records.groupby(["index", "kind", "name"])["ns"].agg(["size", "sum"])
    steps = totals.index.get_level_values("index")
    mean = totals[steps.isin(steady.index)].groupby(["kind", "name"]).sum() / len(steady)
    rows = totals[steps.isin(slow.index)].join(mean.add_suffix("_usual")).fillna(0).reset_index()
    rows["extra_count"] = (rows["size"] - rows["size_usual"]).round().astype(int)
    rows["extra_ns"] = (rows["sum"] - rows["sum_usual"]).round().astype(int)
    rows["is_new"] = rows["size_usual"] == 0
    share = rows["extra_ns"] / (rows["index"].map(slow["duration_ns"]) - loop.step_ns)
    rows = rows[share >= np.where(rows["is_new"], _MIN_NEW_SHARE, _MIN_EXTRA_SHARE)]
    rows = rows.sort_values(["index", "extra_ns"], ascending=[True, False])
    return rows.groupby("index").head(_MAX_ITEMS_PER_STEP)[COLUMNS].reset_index(drop=True)


def _iter_step_records(view: View, loop: Loop, steps: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield frames of `index`, `kind`, `name` and `ns`, with a row per record in `steps`."""
    profile, threads = view.profile, get_thread_table(view.profile)
    firsts, lasts = steps["host_from_ns"].to_numpy(), steps["host_end_ns"].to_numpy()

    def select_in_steps(records: pd.DataFrame) -> pd.DataFrame:
        starts = get_bounds(records)[0]
        records = records[Intervals.from_bounds(firsts, lasts).contains_times(starts)]
        records = records[threads.pids[records["thread"]] == loop.pid]
        at = np.searchsorted(lasts, get_bounds(records)[0], "right")
        # What outlasts its step, such as a loader thread's long wait, is no part of it.
        return filter_rows(
            records.assign(index=steps.index[at]), get_bounds(records)[1] <= lasts[at]
        )

    owned = loop.mark_operations(steps)
    work = get_operations(view)[owned].assign(index=loop.owner[owned])
    yield _build_rows(work[work["kind"] == OperationKind.TRANSFER], ContentKind.TRANSFER)
    yield _build_rows(work[work["kind"] != OperationKind.TRANSFER], ContentKind.KERNEL)
    calls = select_in_steps(get_host_calls(profile))
    # A longer wait for the GPU is the effect of something else.
    yield _build_rows(calls[calls["kind"] != CallKind.SYNCHRONIZATION], ContentKind.CUDA_CALL)
    outside_ns = lasts - firsts - Intervals.from_frame(calls).measure_overlap(firsts, lasts)
    yield pd.DataFrame(
        {"index": steps.index, "kind": ContentKind.HOST_CODE, "name": "", "ns": outside_ns}
    )
    for frame, kind in (
        ("os_calls", ContentKind.OS_CALL),
        ("profiler_overhead", ContentKind.PROFILER),
    ):
        records = profile.frame(frame, "start_ns", "end_ns", "pid", "tid", "name")
        records = records.assign(thread=threads.lookup_threads(records))
        yield _build_rows(select_in_steps(records[records["thread"].isin(steps["thread"])]), kind)
    ranges = select_in_steps(get_nvtx_ranges(profile))
    self_ns = _compute_self_times(ranges, find_range_parents(ranges))
    is_step = get_bounds(ranges)[0] == ranges["index"].map(steps["host_start_ns"])
    is_step &= get_bounds(ranges)[1] == ranges["index"].map(steps["host_end_ns"])
    yield _build_rows(ranges.assign(name=ranges["series"]), ContentKind.RANGE).assign(ns=self_ns)[
        ~is_step
    ]


def _build_rows(records: pd.DataFrame, kind: ContentKind) -> pd.DataFrame:
    starts, ends = get_bounds(records)
    names = np.asarray(records["name"].cat.categories, object)[get_category_codes(records["name"])]
    return records[["index"]].assign(kind=kind.value, name=names, ns=ends - starts)


def _compute_self_times(ranges: pd.DataFrame, parents: Indices) -> Indices:
    """Return each range's duration minus the durations of its direct children."""
    starts, ends = get_bounds(ranges)
    self_ns = ends - starts
    np.subtract.at(self_ns, parents[parents != NONE], (ends - starts)[parents != NONE])
    return self_ns
