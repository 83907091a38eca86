"""Exact arithmetic on half-open intervals of int64 nanoseconds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from nsysan.model.arrays import is_ascending, iter_batches, map_batches

Times = NDArray[np.int64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MIN_SEARCH_RATIO = 4
"""From this size ratio, a binary search of the larger set is faster than a merge."""


@dataclass(frozen=True, eq=False)
class Intervals:
    """A set of times, as sorted intervals that neither overlap nor are empty."""

    starts: Times
    ends: Times

    @staticmethod
    def from_bounds(starts: ArrayLike = (), ends: ArrayLike = ()) -> "Intervals":
        """Return the union of the given intervals, which may be unsorted or overlap."""
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        if len(first) and not (lasting := last > first).all():
            first, last = first[lasting], last[lasting]
        if len(first) < 2:
            return Intervals(first, last)
        # Starts and ends can be sorted apart: there is a break wherever as many ended as started.
        first, last = _ensure_sorted(first), _ensure_sorted(last)
        breaks = np.ones(len(first) + 1, bool)
        np.greater(first[1:], last[:-1], out=breaks[1:-1])
        if breaks.all():
            return Intervals(first, last)
        return Intervals(first[breaks[:-1]], last[breaks[1:]])

    @staticmethod
    def from_frame(
        rows: pd.DataFrame, selected: Mask | Indices | slice = slice(None)
    ) -> "Intervals":
        """Return the union of `start_ns` to `end_ns` over the selected rows."""
        starts, ends = get_bounds(rows)
        return Intervals.from_bounds(starts[selected], ends[selected])

    @staticmethod
    def from_span(start_ns: int, end_ns: int) -> "Intervals":
        return Intervals.from_bounds([start_ns], [end_ns])

    @staticmethod
    def union_all(sets: Iterable["Intervals"]) -> "Intervals":
        parts = [part for part in sets if len(part)] or [Intervals.from_bounds()]
        if len(parts) == 1:
            return parts[0]
        return Intervals.from_bounds(
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.ends for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Times:
        return self.ends - self.starts

    @cached_property
    def total(self) -> int:
        """The summed length of the intervals."""
        # The sums can wrap around, but their difference is exact.
        return (int(self.ends.sum()) - int(self.starts.sum())) % 2**64 if len(self) else 0

    def __and__(self, other: "Intervals") -> "Intervals":
        few, many = (self, other) if len(self) <= len(other) else (other, self)
        if not len(few):
            return few
        if not len(many := many.slice_overlapping(few.starts[0], few.ends[-1])):
            return many
        if len(few) == 1 and few.starts[0] <= many.starts[0] and many.ends[-1] <= few.ends[0]:
            return many
        if len(batches := many._split_batches()) > 1:
            return _join_sorted((few & batch for batch in batches), len(few) + len(many))
        if len(many) > _MIN_SEARCH_RATIO * len(few):
            return Intervals(*many._clip_intervals(few.starts, few.ends))
        # Merged, two intervals are open wherever the next start comes before an end.
        starts, ends = (
            _merge_sorted(few.starts, many.starts)[1:],
            _merge_sorted(few.ends, many.ends)[:-1],
        )
        return Intervals(starts, ends).select_intervals(ends > starts)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union_all((self, other))

    def __sub__(self, other: "Intervals") -> "Intervals":
        if len(self) < 1 or len(batches := other._split_batches()) < 2:
            return self.split_by(other)[1]
        # Each cut is the start of an interval of `other`, so it splits no interval of the result.
        cuts = [self.starts[0], *(batch.starts[0] for batch in batches[1:]), self.ends[-1]]
        parts = (
            (self & Intervals.from_span(*span)) - batch
            for span, batch in zip(pairwise(cuts), batches, strict=True)
        )
        return _join_sorted(parts, len(self) + len(other))

    def _split_batches(self) -> list["Intervals"]:
        """Return views of consecutive intervals, which bound the size of temporary arrays."""
        batches = list(iter_batches(len(self)))
        if len(batches) == 1:
            return [self]
        return [Intervals(self.starts[rows], self.ends[rows]) for rows in batches]

    def split_by(self, other: "Intervals") -> tuple["Intervals", "Intervals"]:
        """Return the intersection with `other`, and the remainder."""
        inside = self & other
        if not len(inside):
            return inside, self
        starts, ends = (
            _merge_sorted(self.starts, inside.ends),
            _merge_sorted(inside.starts, self.ends),
        )
        return inside, Intervals(starts, ends).select_intervals(ends > starts)

    def slice_overlapping(self, first_ns: int, last_ns: int) -> "Intervals":
        """Return a view of the whole intervals that overlap `first_ns` to `last_ns`."""
        rows = slice(self.ends.searchsorted(first_ns, "right"), self.starts.searchsorted(last_ns))
        return Intervals(self.starts[rows], self.ends[rows])

    def select_intervals(self, selected: Mask) -> "Intervals":
        rows = selected.nonzero()[0]
        return Intervals(self.starts[rows], self.ends[rows])

    def _clip_intervals(self, starts: Times, ends: Times) -> tuple[Times, Times]:
        """Return the parts of the given intervals that lie in this set."""
        owners, indices = expand_slices(
            np.searchsorted(self.ends, starts, "right"), np.searchsorted(self.starts, ends)
        )
        first, last = self.starts[indices], self.ends[indices]
        np.maximum(first, starts[owners], out=first)
        np.minimum(last, ends[owners], out=last)
        return first, last

    def measure_overlap(self, starts: Times, ends: Times) -> Times:
        """Return how many nanoseconds of each given interval lie in this set."""
        near = (
            self.slice_overlapping(int(starts.min()), int(ends.max()))
            if len(self) > 1 and len(starts)
            else self
        )
        if not len(near) or not len(starts):
            return np.zeros(len(starts), np.int64)
        if len(near) == 1:
            first, last = near.starts[0], near.ends[0]
            return map_batches(
                lambda a, b: np.maximum(np.minimum(b, last) - np.maximum(a, first), 0), starts, ends
            )
        covered = near.lengths
        np.cumsum(covered, out=covered)

        def measure_until(times: Times) -> Times:
            # A batch usually spans little time, so searching only that part is faster.
            low, high = np.searchsorted(near.starts, (times.min(), times.max()), "right")
            last = np.maximum(np.searchsorted(near.starts[low:high], times, "right") + (low - 1), 0)
            until = near.ends[last]
            result: Times = (
                covered[last] - until + np.minimum(np.maximum(times, near.starts[last]), until)
            )
            return result

        return map_batches(
            lambda a, b: np.maximum(measure_until(b) - measure_until(a), 0), starts, ends
        )

    def contains_times(self, times: Times) -> Mask:
        """Mark each of `times` that lies in an interval, start inclusive and end exclusive."""
        if not len(self):
            return np.zeros(len(times), bool)
        if len(self) == 1:
            return np.asarray((times >= self.starts[0]) & (times < self.ends[0]))

        def contains_batch(batch: Times) -> Mask:
            if not len(batch):
                return np.zeros(0, bool)
            near = self.slice_overlapping(int(batch.min()), int(batch.max()) + 1)
            if not len(near):
                return np.zeros(len(batch), bool)
            last = np.searchsorted(near.starts, batch, "right") - 1
            return np.asarray((last >= 0) & (batch < near.ends[last]))

        return map_batches(contains_batch, times)

    def compute_bin_shares(self, edges: Times) -> NDArray[np.float64]:
        """Return the covered fraction of each bin between `edges`."""
        return self.measure_overlap(edges[:-1], edges[1:]) / np.maximum(np.diff(edges), 1)


def _join_sorted(parts: Iterable[Intervals], max_count: int) -> Intervals:
    """Concatenate `parts`, which follow one another in time and have `max_count` rows at most."""
    starts, ends, count = np.empty(max_count, np.int64), np.empty(max_count, np.int64), 0
    for part in parts:
        rows = slice(count, count := count + len(part))
        starts[rows], ends[rows] = part.starts, part.ends
    return Intervals(starts[:count], ends[:count])


def _ensure_sorted(times: Times) -> Times:
    """Return `times` itself if it is sorted, else a sorted copy."""
    # The stable sort merges runs, so it takes linear time on a few sorted arrays laid end to end.
    return np.sort(times, kind="stable") if not is_ascending(times) else times


def _merge_sorted(first: Times, second: Times) -> Times:
    merged = np.concatenate((first, second))
    merged.sort(kind="stable")
    return merged


def get_bounds(rows: pd.DataFrame) -> tuple[Times, Times]:
    """Return the `start_ns` and `end_ns` columns as arrays."""
    return rows["start_ns"].to_numpy(np.int64), rows["end_ns"].to_numpy(np.int64)


def expand_slices(firsts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Enumerate the slices `firsts[i]:stops[i]`; return each element's slice number and index."""
    counts = np.maximum(stops - firsts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    members = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    members += np.arange(len(members))
    return owners, members


def sum_by(groups: NDArray[Any], values: NDArray[Any], count: int) -> Times:
    """Return exact integer totals per group. `np.bincount` would add in floating point."""
    totals = np.zeros(count, np.int64)
    for rows in iter_batches(len(groups)):
        np.add.at(totals, groups[rows], values[rows].astype(np.int64, copy=False))
    return totals


def compute_previous_ends(groups: Indices, ends: Times, floor: Times) -> Times:
    """Return the latest end among the earlier rows of each row's group, but at least `floor`.

    Rows must be sorted by group and start.
    """
    reach = np.roll(pd.Series(ends).groupby(groups, sort=False).cummax().to_numpy(), 1)
    return np.where(np.diff(groups, prepend=-1) == 0, np.maximum(reach, floor), floor)


def measure_union_by(groups: Indices, starts: Times, ends: Times, count: int) -> Times:
    """Return the length of each group's union. Rows must be sorted by group and start."""
    totals, reached = np.zeros(count, np.int64), np.iinfo(np.int64).min
    for rows in iter_batches(len(groups)):
        batch_groups, since = groups[rows], starts[rows].copy()
        if rows.start:  # A group can go on from the batch before.
            np.maximum(since, reached, out=since, where=batch_groups == groups[rows.start - 1])
        if len(batch_groups):
            since = compute_previous_ends(batch_groups, ends[rows], since)
            np.add.at(totals, batch_groups, np.maximum(ends[rows] - since, 0))
            reached = max(since[-1], ends[rows][-1])
    return totals


def iter_groups(keys: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct integer key in ascending order, with the indices of its rows."""
    if len(keys) and keys.min() == keys.max():
        yield int(keys[0]), np.arange(len(keys))
    elif len(keys):
        order = np.argsort(keys, kind="stable")
        ordered = keys[order]
        for rows in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
            yield int(keys[rows[0]]), rows


def measure_concurrency(starts: Times, ends: Times, window: Intervals, max_count: int) -> list[int]:
    """Return the time in `window` with exactly 1, 2, 3… intervals open.

    The last entry is for `max_count` or more.
    """
    starts, ends = _ensure_sorted(starts), _ensure_sorted(ends)
    cumulative_ns: list[int] = []
    # With starts and ends sorted apart, k or more are open from start i + k − 1 until end i.
    for extra in range(min(max_count, len(starts))):
        crowded = Intervals.from_bounds(starts[extra:], ends[: len(ends) - extra]) & window
        if not crowded.total:
            break
        cumulative_ns.append(crowded.total)
    return [time - more for time, more in zip(cumulative_ns, [*cumulative_ns[1:], 0], strict=False)]
