"""What a timeline holds: groups of tracks, on which slices must nest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pandas as pd

from nsysan.model.arrays import NONE, to_nullable
from nsysan.model.intervals import Indices, Mask, Times, get_bounds
from nsysan.model.view import View, get_operations


class EventCategory(StrEnum):
    """PyTorch's names where it has them, so that its tools and our importer read the file."""

    KERNEL = "kernel"
    GRAPH = "gpu_graph"
    COPY = "gpu_memcpy"
    MEMSET = "gpu_memset"
    RANGE = "user_annotation"
    PYTHON = "python_function"
    OPERATOR = "cpu_op"
    CALL = "cuda_runtime"
    OVERHEAD = "overhead"
    OS_CALL = "os_call"
    MPI_CALL = "mpi_call"
    STEP = "step"
    IDLE = "idle"
    CRITICAL_PATH = "critical_path"
    NOTE = "note"


@dataclass(frozen=True)
class FlowEndpoints:
    """One end of some launch arrows. `rows` are indices into a set of slices."""

    rows: Indices
    ids: Indices
    is_source: bool


@dataclass(frozen=True)
class Slices:
    category: EventCategory
    rows: pd.DataFrame
    """`start_ns`, `end_ns` and `name`. Any other column is shown when a slice is selected."""
    arrows: FlowEndpoints | None = None


@dataclass(frozen=True)
class Track:
    name: str
    slices: Sequence[Slices]
    """Of two that begin and end together, the earlier in this list is drawn around the other."""
    nests: bool = False
    """If not, slices that overlap in any way are drawn side by side."""


@dataclass(frozen=True)
class CounterTrack:
    name: str
    times: Times
    bytes: Times


@dataclass(frozen=True)
class TrackGroup:
    """A process of the trace format: a host process or a GPU."""

    name: str
    tracks: Sequence[Track]
    counters: Sequence[CounterTrack] = field(default_factory=list)


def _mask_overlapping(rows: pd.DataFrame, start_ns: int, end_ns: int) -> Mask:
    """Mask the rows that overlap the interval, or are instants within it."""
    starts, ends = get_bounds(rows)
    instant = (starts == ends) & (starts >= start_ns) & (ends <= end_ns)
    mask: Mask = ((starts < end_ns) & (ends > start_ns)) | instant
    return mask


def clip_rows(rows: pd.DataFrame, start_ns: int, end_ns: int) -> pd.DataFrame:
    """Return the rows that overlap the interval, clipped to it, with their index."""
    overlapping = rows[_mask_overlapping(rows, start_ns, end_ns)]
    starts, ends = get_bounds(overlapping)
    return overlapping.assign(
        start_ns=np.maximum(starts, start_ns), end_ns=np.minimum(ends, end_ns)
    )


def assign_lanes(starts: Times, ends: Times, order: Indices, *, nests: bool) -> Indices:
    """Give each slice the first lane on which it overlaps no other, or lies wholly inside it.

    A viewer drops a slice that only partly overlaps another on its track. `order` is by start,
    the longer first. Each lane keeps the ends of its open slices as a stack.
    """
    stacks: list[list[int]] = [[]]
    assigned = []
    for start, end in zip(starts[order].tolist(), ends[order].tolist(), strict=True):
        lane = 0
        while True:
            stack = stacks[lane]
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or (nests and end <= stack[-1]):
                break
            lane += 1
            if lane == len(stacks):
                stacks.append([])
        stack.append(end)
        assigned.append(lane)
    result = np.empty(len(order), np.intp)
    result[order] = assigned
    return result


@dataclass(frozen=True)
class LaunchFlows:
    """The GPU operations in the window, with the IDs that link them to their calls."""

    work: pd.DataFrame
    """Rows of `operations(view)`, cut to the window, with `correlation` and `arrow` (or NONE)."""
    first_id: int
    """Processes repeat each other's correlation ids, so a call gets this plus its row."""
    next_id: int
    host_start_ns: int
    """A host that runs ahead launched the window's first operations before the window."""


def build_launch_flows(view: View, first_id: int) -> LaunchFlows:
    """Give the window's GPU work correlation and arrow IDs, from `first_id` on."""
    window, everything = view.window, get_operations(view)
    work = clip_rows(everything, window.start_ns, window.end_ns)
    calls, called_ns = work["call"].to_numpy(), work["call_start_ns"].to_numpy()
    # Where the clocks of host and GPU disagree, an arrow would point back in time.
    drawn = (calls != NONE) & (called_ns <= work["start_ns"].to_numpy())
    call_count = len(view.profile.frame("api_calls", "start_ns"))
    return LaunchFlows(
        work.assign(
            correlation=to_nullable(np.where(calls == NONE, NONE, first_id + calls)),
            arrow=np.where(drawn, first_id + np.arange(len(work)), NONE),
        ),
        first_id,
        first_id + max(call_count, len(work)),
        int(called_ns[drawn].min(initial=window.start_ns)),
    )
