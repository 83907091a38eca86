"""Sites in a replayed loop at which an optimization could apply: copies, waits and pauses."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.kernels import Framework, KernelClass
from nscommon.kernels.classification import LAYOUT_CONVERSION
from nsysan.model.arrays import NONE, filter_rows, find_nearest_ancestors
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import CallKind, get_host_calls, match_names
from nsysan.model.host.nvtx import (
    find_innermost_ranges,
    find_range_parents,
    get_nvtx_ranges,
    get_range_labels,
)
from nsysan.model.idle.launch_bound import MIN_GAP_COUNT
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds, iter_groups
from nsysan.model.kernel_classes import classify_operations, identify_framework
from nsysan.model.operators.tree import build_operator_tree, find_operators_at, get_launch_midpoints
from nsysan.model.steps.loop import get_host_intervals
from nsysan.model.steps.ranges import LIBRARY_RANGE
from nsysan.model.view import View
from nsysan.replay.graph import EdgeKind
from nsysan.replay.simulation import build_replay

LOADER_RANGE = r"^enumerate\(DataLoader\)#"

_MIN_PAUSE_NS = 200_000
"""No launch needs so long a preparation, unless a framework makes it."""
_FRAMEWORK_PAUSE_RATIO, _FRAMEWORK_PAUSE_NS = 10, 1_000_000
"""In a framework, a pause is long from this multiple of the median, or from this duration."""
_MAX_BOOKKEEPING_SHARE = 0.08
"""A framework's own bookkeeping, such as an optimizer's, can take this share of a step at once."""
_MAX_LAUNCH_PAUSE_NS = 10_000_000
"""However long the step, a pause of this length is other work than launching."""
_MIN_EAGER_DISPATCH_NS = 50_000
"""A compiled function launches far faster. One operation at a time takes at least this long."""
_MIN_PLANNING_NS, _MIN_PLAN_COUNT = 500_000, 3
"""cuDNN plans a convolution in 1 to 2 ms, and launches a planned one in a tenth of that."""
SCALAR_BYTES = 64
_UPLOAD_LOOKAHEAD = 3
"""A pause prepares input if one of this many next operations copies from the host."""


@memoize
def describe_transfers(view: View) -> pd.DataFrame:
    """Return `bytes`, `pageable`, `to_gpu` and `to_host` for each of `Replay.operations`."""
    profile, work = view.profile, build_replay(view).operations
    is_copy = (work["kind"] == OperationKind.TRANSFER).to_numpy()
    before = sum(len(profile.frame(frame, "start_ns")) for frame in ("kernels", "graphs"))
    columns = ("bytes", "direction", "source_memory", "destination_memory")
    rows = profile.frame("transfers", *columns).iloc[work["row"][is_copy] - before]
    facts = pd.DataFrame(
        {
            "bytes": rows["bytes"].fillna(0).to_numpy(np.int64),
            "pageable": rows[list(columns[2:])].eq("pageable").any(axis=1).to_numpy(),
            "to_gpu": (rows["direction"] == "Host-to-Device").to_numpy(),
            "to_host": (rows["direction"] == "Device-to-Host").to_numpy(),
        },
        work.index[is_copy],
    )
    return facts.astype(np.int64).reindex(work.index, fill_value=0).astype(facts.dtypes)


@memoize
def select_replayed_calls(view: View) -> pd.DataFrame:
    """Return the host calls that the replayed threads made in the replayed steps."""
    run, calls = build_replay(view), get_host_calls(view.profile)
    calls = calls[get_host_intervals(run.steps).contains_times(get_bounds(calls)[0])]
    calls = calls[calls["thread"].isin(run.host["thread"].unique())]
    at = np.searchsorted(run.steps["host_end_ns"].to_numpy(), get_bounds(calls)[0], "right")
    steps = run.steps.index.to_numpy().take(at, mode="clip")
    return calls.assign(step=steps, weight=run.get_step_weights(steps))


def union_by_thread(rows: pd.DataFrame) -> Mapping[int, Intervals]:
    (starts, ends), threads = get_bounds(rows), iter_groups(rows["thread"].to_numpy())
    return {
        thread: Intervals.from_bounds(starts[indices], ends[indices]) for thread, indices in threads
    }


@memoize
def find_waits(view: View) -> pd.DataFrame:
    """Return the replayed calls that wait for the GPU.

    `after` is the position in `Replay.operations` of the operation launched last before each.
    """
    run, calls = build_replay(view), select_replayed_calls(view)
    waiting = run.graph.targets[run.graph.kinds == EdgeKind.WAIT]
    waiting = waiting[np.unique(run.graph.calls[waiting], return_index=True)[1]]
    after = np.searchsorted(run.operations["node"].to_numpy(), waiting) - 1
    positions = pd.DataFrame({"after": np.maximum(after, 0)}, run.graph.calls[waiting])
    return calls.join(positions, how="inner")


@memoize
def find_pauses(view: View) -> pd.DataFrame:
    """The rows of `Replay.host` that are too long to be the cost of launching.

    Pauses in one `range` and before one operation share a `site`. It `feeds` if a copy from the
    host follows, of more than a scalar.
    """
    run = build_replay(view)
    host, work, long_ns = run.host, run.operations, float(_MIN_PAUSE_NS)
    if in_framework := identify_framework(view.profile) is not None:
        long_ns = np.clip(
            _FRAMEWORK_PAUSE_RATIO * host["duration_ns"].median(), long_ns, _FRAMEWORK_PAUSE_NS
        )
    long = host[host["duration_ns"] >= long_ns]
    # The last step's last pause is followed by what follows every other step: the first launch.
    following = np.searchsorted(work["node"].to_numpy(), long["node"].to_numpy())
    near = following[:, None] + np.arange(_UPLOAD_LOOKAHEAD)
    middles = (long["start_ns"] + long["end_ns"]).to_numpy() // 2
    inputs = describe_transfers(view)["to_gpu"] & (describe_transfers(view)["bytes"] > SCALAR_BYTES)
    long = long.assign(
        range=find_user_ranges(view, long["thread"].to_numpy(), middles),
        before=work["name"].astype(str).to_numpy().take(following, mode="wrap"),
        feeds=np.asarray(inputs.to_numpy().take(near, mode="wrap").any(axis=1)),
    )
    long["site"] = long.groupby(["range", "before"]).ngroup()
    at_site_ns = (long["duration_ns"] * long["weight"]).groupby(long["site"]).transform("sum")
    large = np.maximum(at_site_ns, long["duration_ns"]) >= _MAX_BOOKKEEPING_SHARE * run.loop.step_ns
    large |= long["duration_ns"] >= _MAX_LAUNCH_PAUSE_NS
    is_other_work = (large & (not is_uncompiled(view))) | long["feeds"] | (not in_framework)
    return filter_rows(long, np.asarray(is_other_work))


@memoize
def find_cudnn_planning(view: View) -> pd.DataFrame:
    """Return the rows of `Replay.host` in which cuDNN plans convolutions of new sizes."""
    run = build_replay(view)
    work, long = run.operations, run.host[run.host["duration_ns"] >= _MIN_PLANNING_NS]
    convolves = np.asarray(classify_operations(view.profile, work) == KernelClass.CONVOLUTION)
    following = np.searchsorted(work["node"].to_numpy(), long["node"].to_numpy())
    needs_plan = concatenate(convolves | match_names(work, LAYOUT_CONVERSION), False)
    planning: pd.DataFrame = long[needs_plan[following]]
    if planning["weight"][planning["step"].isin(run.loop.steady.index)].sum() < _MIN_PLAN_COUNT:
        return planning.head(0)
    grids = view.profile.frame("kernels", "grid_x", "grid_y", "grid_z").iloc[work["row"][convolves]]
    sizes = grids.astype(float).prod(axis=1).groupby(work["step"].to_numpy()[convolves]).sum()
    return planning if 2 * sizes.nunique() > max(len(sizes), 2) else planning.head(0)


@memoize
def find_loader_intervals(view: View) -> Intervals:
    """Return when PyTorch's DataLoader produced or fetched a batch, if the profile records it."""
    ranges = get_nvtx_ranges(view.profile)
    return Intervals.from_frame(ranges, match_names(ranges, LOADER_RANGE))


def is_uncompiled(view: View) -> bool:
    """Return True if JAX or TensorFlow runs eagerly, so that its pauses are tracing and
    dispatch.
    """
    run = build_replay(view)
    if identify_framework(view.profile) not in (Framework.JAX, Framework.TENSORFLOW):
        return False
    launches = run.operations.drop_duplicates("call")
    if view.profile.metadata.is_xla:
        # Only the first launch of each compiled function is a dispatch from Python.
        roots = concatenate(build_operator_tree(view.profile)["root"], NONE)
        roots = roots[find_operators_at(view.profile, *get_launch_times(launches))]
        launches = launches[~pd.Series(roots).duplicated().to_numpy() & (roots != NONE)]
        if len(launches) < 2:
            return False
    between = np.diff(np.sort(launches["call_start_ns"].to_numpy()))
    return bool(
        launches["weight"].sum() >= MIN_GAP_COUNT and np.median(between) >= _MIN_EAGER_DISPATCH_NS
    )


def find_user_ranges(view: View, threads: Indices, times: Times) -> NDArray[np.object_]:
    """Return the innermost range at each time that is neither a library's nor the step, or ""."""
    ranges = get_nvtx_ranges(view.profile)
    label = build_replay(view).loop.label
    passed = [bool(LIBRARY_RANGE.match(s)) or s == label for s in ranges["series"].cat.categories]
    skipped = concatenate(np.array(passed, bool)[ranges["series"].cat.codes], False)
    rows = find_innermost_ranges(view.profile, threads, times)
    if skipped[rows].any():
        nearest = find_nearest_ancestors(find_range_parents(ranges), ~skipped[:-1])
        rows = concatenate(nearest, NONE)[rows]
    series = get_range_labels(view.profile, rows)
    names = concatenate(np.asarray(series.categories, object), "")
    return np.asarray(names.take(series.codes))


def find_allocations(view: View) -> pd.DataFrame:
    """Return the replayed calls that allocate or free memory, other than from a stream's pool."""
    calls = select_replayed_calls(view)
    calls = calls[calls["kind"] == CallKind.ALLOCATION]
    return calls[~calls["name"].astype(str).str.contains("Async")]


def is_still_allocating(view: View) -> bool:
    """Return True if most steps allocate, including later ones, so it is not just warm-up."""
    steps = build_replay(view).steps
    allocates = steps.index[steps["weight"] > 0].isin(find_allocations(view)["step"])
    return bool(2 * allocates.sum() >= len(allocates) and allocates[len(allocates) // 2 :].any())


def get_launch_times(work: pd.DataFrame) -> tuple[Indices, Times]:
    """Return `get_launch_midpoints`, with thread NONE for an operation that has no call."""
    threads, middles = get_launch_midpoints(work)
    return np.where(work["call"] == NONE, NONE, threads), middles
