"""Idle time partitioned by cause and by NVTX range.

A trace has several idle intervals per kernel, which makes this the largest table. It is stored in
chunks of 32-bit offsets, and summed chunk by chunk.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.profile import Profile
from nsysan.model.arrays import find_true_indices
from nsysan.model.gpu.operations import compute_busy_intervals, find_gaps
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.nvtx import find_innermost_ranges, get_nvtx_ranges, get_range_labels
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds, sum_by
from nsysan.model.view import View

_MIN_SPLIT_COUNT = 1024


@dataclass(frozen=True, eq=False)
class PackedIntervals:
    first_ns: int
    starts: NDArray[Any]
    ends: NDArray[Any]

    def unpack_intervals(self) -> Intervals:
        return Intervals(
            *(np.add(a, self.first_ns, dtype=np.int64) for a in (self.starts, self.ends))
        )


def pack_intervals(times: Intervals) -> list[PackedIntervals]:
    """Split `times` into chunks whose offsets fit in 32 bits."""
    if not len(times):
        return []
    first = int(times.starts[0])
    fits = times.ends[-1] - first <= np.iinfo(np.uint32).max
    if fits or len(times) < _MIN_SPLIT_COUNT:
        kind = np.uint32 if fits else np.int64
        return [
            PackedIntervals(
                first, (times.starts - first).astype(kind), (times.ends - first).astype(kind)
            )
        ]
    halves = zip(np.array_split(times.starts, 2), np.array_split(times.ends, 2), strict=True)
    return [part for half in halves for part in pack_intervals(Intervals(*half))]


class Partition(Mapping[str, Intervals]):
    """Maps each cause to its intervals. Indexing unpacks them all, which the methods avoid."""

    def __init__(self, parts: Mapping[str, Sequence[PackedIntervals]]) -> None:
        self._parts = parts

    def __getitem__(self, cause: str) -> Intervals:
        return Intervals.union_all(self.iter_chunks(cause))

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def iter_chunks(self, cause: str) -> Iterator[Intervals]:
        """Yield the intervals of `cause` in non-empty chunks."""
        return map(PackedIntervals.unpack_intervals, self._parts[cause])

    def sum_cause(self, cause: str, within: Intervals | None = None) -> int:
        """Return the total time of `cause`, optionally only `within` a set."""
        total_ns = 0
        for chunk in self._parts[cause]:
            first_ns, last_ns = chunk.first_ns, chunk.first_ns + int(chunk.ends[-1])
            near = None if within is None else within.slice_overlapping(first_ns, last_ns)
            if near is None or ((near.starts <= first_ns) & (near.ends >= last_ns)).any():
                total_ns += int((chunk.ends - chunk.starts).sum(dtype=np.int64))
            elif len(near):
                total_ns += int(
                    chunk.unpack_intervals().measure_overlap(near.starts, near.ends).sum()
                )
        return total_ns

    def measure_overlap(self, cause: str, starts: Times, ends: Times) -> Times:
        """Return how much of each given interval belongs to `cause`."""
        totals = np.zeros(len(starts), np.int64)
        for chunk in self._parts[cause]:
            last_ns = chunk.first_ns + int(chunk.ends[-1])
            if len(near := np.flatnonzero((ends > chunk.first_ns) & (starts < last_ns))):
                totals[near] += chunk.unpack_intervals().measure_overlap(starts[near], ends[near])
        return totals


@dataclass(frozen=True, eq=False)
class RangeTimeline:
    """The host's innermost range over time: `series[i]` lasts from `edges[i]` to `edges[i + 1]`."""

    edges: Times
    series: pd.Categorical

    @staticmethod
    def from_threads(
        profile: Profile, since: Times, threads: Indices, end_ns: int
    ) -> "RangeTimeline":
        """Build the timeline that follows `threads[i]` from `since[i]` to `since[i + 1]`."""
        starts = np.unique(np.concatenate([since, *get_bounds(get_nvtx_ranges(profile))]))
        followed = threads[np.maximum(np.searchsorted(since, starts, "right") - 1, 0)]
        series = get_range_labels(profile, find_innermost_ranges(profile, followed, starts))
        return RangeTimeline(concatenate(starts, max(end_ns, starts[-1])), series)

    def sum_by_range(self, times: Intervals) -> "pd.Series[int]":
        """Return the length of `times` per series. The last entry, None, is for no range."""
        return self._sum_by_series(times.measure_overlap(self.edges[:-1], self.edges[1:]))

    def sum_cause_by_range(
        self, causes: Partition, cause: str, within: Intervals
    ) -> "pd.Series[int]":
        """Return the time of `cause` that lies `within` a set, per series."""
        cut = (
            Intervals(self.edges[:-1], self.edges[1:]).select_intervals(np.diff(self.edges) > 0)
            & within
        )
        pieces = np.searchsorted(self.edges[:-1], cut.starts, "right") - 1
        inside = causes.measure_overlap(cause, cut.starts, cut.ends)
        return self._sum_by_series(sum_by(pieces, inside, len(self.series)))

    def _sum_by_series(self, inside: Times) -> "pd.Series[int]":
        """Sum `inside` by range series; the last label, None, is for time in no range."""
        names = [*self.series.categories, None]
        return pd.Series(sum_by(self.series.codes, inside, len(names)), np.array(names, object))


@memoize
def build_idle_range_timeline(view: View, gpu: int) -> RangeTimeline:
    """Return the ranges of the thread that launches the operation after each gap of `gpu`."""
    work, busy = get_launched_operations(view.profile), compute_busy_intervals(view.profile)[gpu]
    gpu_rows = find_true_indices(work["device"].to_numpy() == gpu)
    since = concatenate(busy.ends.min(initial=view.window.start_ns), busy.ends)
    awaited = np.concatenate([gpu_rows[:1], find_gaps(view.profile)[gpu].after, gpu_rows[-1:]])
    threads = work["thread"].to_numpy()[awaited[: len(since)]]
    changes = concatenate(True, threads[1:] != threads[:-1])
    return RangeTimeline.from_threads(
        view.profile, since[changes], threads[changes], view.window.end_ns
    )
