"""Kernels, graphs and transfers as one table, with each GPU's busy time and gaps."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.caching import memoize, persist
from nscommon.profile import CallExtent, ColumnSelection, Profile
from nsysan.model.arrays import (
    compress_constant,
    find_true_indices,
    get_category_codes,
    map_batches,
    to_numpy,
)
from nsysan.model.intervals import Indices, Intervals, Mask, get_bounds


class OperationKind(IntEnum):
    """The values of an operation's `kind` column."""

    KERNEL = 0
    GRAPH = 1
    """A CUDA graph that was traced as a whole."""
    TRANSFER = 2


FRAMES = ("kernels", "graphs", "transfers")
GRAPH_NAME = "[CUDA graph]"
_ID_COLUMNS = ("device", "pid", "stream")
OPERATIONS: ColumnSelection = {
    frame: ("start_ns", "end_ns", *_ID_COLUMNS, *(() if frame == "graphs" else ("name",)))
    for frame in FRAMES
}


@persist
def get_gpu_operations(profile: Profile) -> pd.DataFrame:
    """Return all kernels, graph executions and transfers, sorted by start.

    `row` is the position in the concatenation of those three frames.
    """
    profile.preload(OPERATIONS)
    frames = [profile.frame(frame, *OPERATIONS[frame]) for frame in FRAMES]
    frames[OperationKind.GRAPH] = frames[OperationKind.GRAPH].assign(
        name=pd.Categorical.from_codes(
            np.zeros(len(frames[OperationKind.GRAPH]), np.int8), pd.Index([GRAPH_NAME])
        )
    )
    starts = np.concatenate([frame["start_ns"].to_numpy(np.int64) for frame in frames])
    order = np.argsort(starts, kind="stable").astype(np.int32)
    columns: dict[str, Any] = {"start_ns": starts[order], "row": order}
    del starts
    columns["end_ns"] = np.concatenate([to_numpy(frame["end_ns"]) for frame in frames])[order]
    for column in _ID_COLUMNS:
        ids = compress_constant(np.concatenate([to_numpy(f[column], np.int32) for f in frames]))
        columns[column] = ids if ids.strides == (0,) else ids[order]
    columns["kind"] = np.repeat(np.array(list(OperationKind), np.int8), [len(f) for f in frames])[
        order
    ]
    names = pd.Index(sorted({name for frame in frames for name in frame["name"].cat.categories}))
    renumbered = [
        names.get_indexer(frame["name"].cat.categories).astype(np.int32)[
            get_category_codes(frame["name"])
        ]
        for frame in frames
    ]
    columns["name"] = pd.Categorical.from_codes(np.concatenate(renumbered)[order], names)
    return pd.DataFrame(columns, copy=False)


def read_operation_column(profile: Profile, column: str) -> NDArray[np.int64]:
    """Return an integer column of the three frames, in the order of `get_gpu_operations`."""
    values = [to_numpy(profile.frame(frame, column)[column]) for frame in FRAMES]
    return np.concatenate(values).take(get_gpu_operations(profile)["row"].to_numpy())


@persist
def list_used_gpus(profile: Profile) -> list[int]:
    """Return the sorted numbers of the GPUs that ran any work."""
    return sorted(pd.unique(get_gpu_operations(profile)["device"].to_numpy()).tolist())


@persist
def compute_busy_intervals(profile: Profile) -> dict[int, Intervals]:
    """Return, per GPU, when it ran any work during the whole profile."""
    work = get_gpu_operations(profile)
    devices = work["device"].to_numpy()
    used = pd.unique(devices).tolist()
    return {
        gpu: Intervals.from_frame(work, devices == gpu if len(used) > 1 else slice(None))
        for gpu in used
    }


Extent = tuple[int, int]


@persist
def get_call_extent(profile: Profile) -> CallExtent | None:
    return profile.compute_call_extent()


@persist
def compute_extents(profile: Profile) -> dict[str, Extent]:
    """Return the start and end of the `gpu`, `api` and `session` windows that the profile has."""
    work, calls = get_gpu_operations(profile), get_call_extent(profile)
    result: dict[str, Extent] = {}
    spans = []
    if len(work):
        result["gpu"] = int(work["start_ns"].iloc[0]), int(work["end_ns"].max())
        spans.append(result["gpu"])
    if calls:
        spans.append((calls.start_ns, calls.end_ns))
    if spans:
        result["api"] = _merge_extents(spans)
    spans.append((0, profile.metadata.duration_ns or 0))
    if profile.metadata.duration_ns is None:  # The capture lasted until its last record.
        for frame in ("os_calls", "ranges", "profiler_overhead"):
            if len(ends := profile.frame(frame, "start_ns", "end_ns")["end_ns"]):
                spans.append((0, int(ends.max())))
    return result | {"session": _merge_extents(spans)}


def _merge_extents(spans: list[Extent]) -> Extent:
    """Return the earliest start and the latest end of `spans`."""
    return min(start for start, _ in spans), max(end for _, end in spans)


@dataclass(frozen=True)
class Gaps:
    """One GPU's idle gaps, each with the row of the operation that ends it."""

    times: Intervals
    after: Indices


@memoize
def find_gaps(profile: Profile) -> dict[int, Gaps]:
    """Return the idle gaps of each GPU during the whole profile."""
    return {
        gpu: Gaps(
            Intervals(busy.ends[:-1], busy.starts[1:]), _find_first_operations(profile)[gpu][1:]
        )
        for gpu, busy in compute_busy_intervals(profile).items()
    }


@persist
def _find_first_operations(profile: Profile) -> dict[int, Indices]:
    """Return, per GPU, the row of the operation that starts each busy interval."""
    starts, openers = get_bounds(get_gpu_operations(profile))[0], {}
    for gpu, busy in compute_busy_intervals(profile).items():
        rows = find_true_indices(_mark_nonempty_operations(get_gpu_operations(profile), gpu))
        openers[gpu] = rows[map_batches(starts[rows].searchsorted, busy.starts)]
    return openers


def find_operation_before(profile: Profile, gpu: int, gap: int) -> int:
    """Return the row of the operation whose end starts a gap. It need not have started last."""
    first, stop = _find_first_operations(profile)[gpu][gap : gap + 2]
    work = get_gpu_operations(profile)[first:stop]
    ends_last = _mark_nonempty_operations(work, gpu) & (
        get_bounds(work)[1] == compute_busy_intervals(profile)[gpu].ends[gap]
    )
    return int(first + np.flatnonzero(ends_last)[-1])


def _mark_nonempty_operations(work: pd.DataFrame, gpu: int) -> Mask:
    """Mark the operations on `gpu` that have a positive duration."""
    starts, ends = get_bounds(work)
    lasting: Mask = (work["device"].to_numpy() == gpu) & (ends > starts)
    return lasting
