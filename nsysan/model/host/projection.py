"""NVTX projection: a range owns the GPU operations that were launched while it was open.

A launch belongs to the open ranges of its own thread. It is also inferred to belong to those of a
thread that its own works for, as `RangeOwnership` decides.

    main thread       [backward ·····················]
    autograd thread        k   k   k   k   k              inferred: these belong to backward

Ranges nest, so a table of (range, operation) pairs can be many times longer than the operations.
Launches are therefore kept in lists sorted by time, of which each range owns a slice.
A child that owns more than half of its parent's operations forms a chain with it. Each operation
is listed once per chain, for the innermost range, and totals accumulate outward. An operation is
thus listed O(log n) times at any nesting depth.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.model.arrays import (
    NONE,
    find_nearest_ancestors,
    find_true_indices,
    get_category_codes,
    is_ascending,
    map_batches,
    pack_keys,
    split_keys,
)
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.nvtx import find_range_parents, get_range_ownership
from nsysan.model.host.threads import get_host_lanes, get_thread_table
from nsysan.model.intervals import (
    Indices,
    Mask,
    Times,
    compute_previous_ends,
    expand_slices,
    get_bounds,
    sum_by,
)

_PAIR_BATCH_SIZE = 2**17
"""Pairs of a range and an operation are listed in batches of about this size, to bound memory."""


class _Slices:
    """Range i owns the operations `rows[firsts[i]:stops[i]]`. Times are positions in lanes."""

    def __init__(
        self, opens: Times, closes: Times, get_positions: Callable[[Indices], Times]
    ) -> None:
        self._opens, self._closes, self._get_positions = opens, closes, get_positions
        self.firsts, self.stops = np.zeros((2, len(opens)), np.intp)
        self._lists: list[Indices] = [find_true_indices(np.zeros(0, bool))]
        self._length = 0

    def assign_launches(self, launches: Indices, ranges: Indices) -> None:
        """Give each of `ranges` the slice of `launches` that falls within it."""
        if not is_ascending(times := map_batches(self._get_positions, launches)):
            launches = launches[np.argsort(times, kind="stable")]
            times.sort(kind="stable")
        self.firsts[ranges] = self._length + np.searchsorted(times, self._opens[ranges])
        self.stops[ranges] = self._length + np.searchsorted(times, self._closes[ranges])
        self._lists.append(launches)
        self._length += len(launches)

    @property
    def counts(self) -> Indices:
        return self.stops - self.firsts

    def contains_slices(self, parents: Indices, children: Indices) -> Mask:
        """Return whether each child's slice is empty or lies within its parent's."""
        is_inside: Mask = self.firsts[parents] <= self.firsts[children]
        is_inside &= self.stops[children] <= self.stops[parents]
        return is_inside | (self.stops[children] == self.firsts[children])

    def list_pairs(self, ranges: Indices, children: Indices) -> tuple[Indices, Indices]:
        """Return (index in `ranges`, operation) pairs, without those of each range's child."""
        if len(self._lists) > 1:
            self._lists = [np.concatenate(self._lists)]
        firsts, stops = self.firsts[ranges], self.stops[ranges]
        has_child = (children != NONE) & (self.stops[children] > self.firsts[children])
        gap_firsts = np.where(has_child, self.firsts[children], stops)
        gap_stops = np.where(has_child, self.stops[children], stops)
        halves, indices = expand_slices(
            np.column_stack([firsts, gap_stops]).ravel(),
            np.column_stack([gap_firsts, stops]).ravel(),
        )
        return halves // 2, self._lists[0][indices]


class Projection:
    """Maps NVTX ranges to the operations that they launched.

    `ranges` must keep the index that it has in `get_nvtx_ranges`.
    """

    def __init__(
        self, profile: Profile, ranges: pd.DataFrame, work: pd.DataFrame, *, same_thread: bool
    ) -> None:
        self._work, self._parents, lanes = work, find_range_parents(ranges), get_host_lanes(profile)
        times, threads = work["call_start_ns"].to_numpy(), work["thread"].to_numpy()
        launched, owners = work["call"].to_numpy() != NONE, ranges["thread"].to_numpy()

        def create_slices(lane_of: Indices) -> _Slices:
            opens, closes = (
                lanes.to_positions(lane_of[owners], edge) for edge in get_bounds(ranges)
            )
            return _Slices(
                opens, closes, lambda rows: lanes.to_positions(lane_of[threads[rows]], times[rows])
            )

        processes = get_thread_table(profile).processes
        self._direct = create_slices(concatenate(np.arange(len(processes) - 1), NONE))
        self._inferred = create_slices(processes)
        usable = ranges["one_thread"].to_numpy() | (not same_thread)
        self._direct.assign_launches(find_true_indices(launched), np.flatnonzero(usable))
        for claim in (
            () if same_thread else get_range_ownership(profile).iter_claims(threads, times)
        ):
            if len(claiming := np.flatnonzero(claim.ranges[ranges.index])):
                self._inferred.assign_launches(
                    find_true_indices(launched & claim.launches), claiming
                )

    def _iter_batches(self) -> Iterator[tuple[Indices, Indices, Indices]]:
        """Yield whole chains of ranges, innermost first: the ranges, their chains and children."""
        counts, parents = self._direct.counts + self._inferred.counts, self._parents
        nested = np.flatnonzero((parents != NONE) & (2 * counts > counts[parents]))
        for slices in (self._direct, self._inferred):
            nested = nested[slices.contains_slices(parents[nested], nested)]
        children = np.full(len(counts), NONE)
        children[parents[nested]] = nested
        is_head = ~np.isin(np.arange(len(counts)), children, kind="table")
        heads = find_nearest_ancestors(parents, is_head)
        order = np.lexsort((-np.arange(len(counts)), heads))
        sizes = np.cumsum(counts * is_head)[heads[order]]
        for ranges in np.split(order, np.flatnonzero(np.diff(sizes // _PAIR_BATCH_SIZE)) + 1):
            yield ranges, heads[ranges], children[ranges]

    def compute_totals(self, groups: Indices) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the GPU work of each range, and each kernel's totals per group of ranges.

        The first frame has a row per range: `gpu_start_ns`, `gpu_span_ns`, `gpu_busy_ns`,
        `operation_count`, `kernel_count`, `kernel_ns` and `inferred_count`. The second has
        `group`, `kernel`, `count` and `total_ns`.
        """
        starts, ends = get_bounds(self._work)
        is_kernel = self._work["kind"].to_numpy() == OperationKind.KERNEL
        names = get_category_codes(self._work["name"])
        per_range, per_kernel = [], []
        for ranges, chains, children in self._iter_batches():
            pairs = (
                slices.list_pairs(ranges, children) for slices in (self._direct, self._inferred)
            )
            owners, rows = map(np.concatenate, zip(*pairs, strict=True))
            # Operations are numbered in order of their starts.
            order = np.argsort(pack_keys(chains[owners], rows), kind="stable")
            owners, rows = owners[order], rows[order]
            table = _sum_by_range(chains, owners, starts[rows], ends[rows], is_kernel[rows])
            per_range.append(table.set_axis(pd.Index(ranges)))
            owners, rows = owners[is_kernel[rows]], rows[is_kernel[rows]]
            durations = ends[rows] - starts[rows]
            per_kernel.append(
                _sum_by_kernel(chains, groups[ranges], owners, names[rows], durations)
            )
        summed = pd.concat(per_kernel).groupby(level=0).sum()
        group, name = split_keys(summed.index.to_numpy(np.int64))
        kernels = pd.DataFrame(
            {
                "group": group,
                "kernel": self._work["name"].cat.categories[name],
                "count": summed["size"].to_numpy(np.int64),
                "total_ns": summed["sum"].to_numpy(np.int64),
            }
        )
        instances = pd.concat(per_range).sort_index(ignore_index=True)
        return instances.assign(inferred_count=self._inferred.counts), kernels


def _sum_by_range(
    chains: Indices, owners: Indices, starts: Times, ends: Times, is_kernel: Mask
) -> pd.DataFrame:
    """Return each range's totals, from operations sorted by chain and start."""
    count, limits = len(chains), np.iinfo(np.int64)
    first, last = np.full(count, limits.max), np.full(count, limits.min)
    np.minimum.at(first, owners, starts)
    np.maximum.at(last, owners, ends)
    increments = {
        "gpu_busy_ns": _compute_busy_increments(chains, owners, starts, ends),
        "operation_count": np.bincount(owners, minlength=count),
        "kernel_count": np.bincount(owners[is_kernel], minlength=count),
        "kernel_ns": sum_by(owners, (ends - starts) * is_kernel, count),
    }
    table = pd.DataFrame(increments).groupby(chains).cumsum()
    first = pd.Series(first).groupby(chains).cummin().to_numpy(np.int64)
    last = pd.Series(last).groupby(chains).cummax().to_numpy(np.int64)
    has_work = table["operation_count"].to_numpy() > 0
    table.insert(0, "gpu_start_ns", np.where(has_work, first, 0))
    table.insert(1, "gpu_span_ns", np.where(has_work, last - first, 0))
    return table


def _compute_busy_increments(chains: Indices, owners: Indices, starts: Times, ends: Times) -> Times:
    """Return the busy time that each range adds to that of the inner ranges of its chain."""
    uncovered_from = compute_previous_ends(chains[owners], ends, starts)
    added = np.maximum(ends - uncovered_from, 0)
    if (uncovered_from == starts).all() or (np.diff(chains) != 0).all():
        return sum_by(owners, added, len(chains))
    # Lay the chains' busy times end to end, and give each piece to the innermost range on it.
    starts, durations = np.cumsum(added) - added - (uncovered_from - starts), ends - starts
    edges = np.unique(concatenate(starts, starts + durations))
    firsts, stops = np.searchsorted(edges, starts), np.searchsorted(edges, starts + durations)
    innermost = _compute_covering_minimum(firsts, stops, owners, len(edges) - 1)
    return sum_by(innermost, np.diff(edges), len(chains))


def _compute_covering_minimum(
    firsts: Indices, stops: Indices, values: Indices, count: int
) -> Indices:
    """Return, for each of `count` cells, the least value among the slices that cover it.

    Each slice is two blocks of a power-of-two length, which are halved level by level.
    """
    minimum = np.full(count, np.iinfo(np.intp).max)
    levels = np.frexp(stops - firsts)[1] - 1
    for level in range(levels.max(), -1, -1):
        size, rows = 2**level, levels == level
        minimum[size:] = np.minimum(minimum[size:], minimum[:-size])
        np.minimum.at(minimum, firsts[rows], values[rows])
        np.minimum.at(minimum, stops[rows] - size, values[rows])
    return minimum


def _sum_by_kernel(
    chains: Indices, groups: Indices, owners: Indices, names: Indices, durations: Times
) -> pd.DataFrame:
    """Return the `size` and `sum` of `durations`, indexed by `pair_keys(group, name)`."""
    totals = pd.Series(durations).groupby(pack_keys(names, owners)).agg(["size", "sum"])
    names, owners = split_keys(totals.index.to_numpy(np.int64))
    series = pack_keys(names, chains[owners])
    totals = totals.groupby(series).cumsum()
    # A running total holds from its range out to the next one that launches this kernel itself.
    stops = np.searchsorted(chains, chains[owners], "right")
    stops[:-1] = np.where(series[1:] == series[:-1], owners[1:], stops[:-1])
    rows, ranges = expand_slices(owners, stops)
    return totals.iloc[rows].groupby(pack_keys(groups[ranges], names[rows])).sum()
