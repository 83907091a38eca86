"""NVTX ranges: clipped to the capture, sorted, grouped into series and nested."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize, persist
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.patterns import matches_pattern
from nscommon.profile import ColumnSelection, Profile
from nscommon.units import pluralize
from nsysan.model.arrays import NONE, get_category_codes, to_numpy
from nsysan.model.gpu.operations import compute_extents
from nsysan.model.host.range_ownership import RangeOwnership
from nsysan.model.host.threads import Lanes, get_host_lanes, get_thread_table
from nsysan.model.intervals import Indices, Mask, Times, get_bounds, iter_groups

RANGES: ColumnSelection = {
    "ranges": ("start_ns", "end_ns", "pid", "tid", "end_tid", "name", "domain")
}

_NUMBER = re.compile(r"(\d{1,18})", re.ASCII)
_MIN_COUNTER_VALUES = 5
"""With fewer values, a number is a counter only if it is a separate word and counts by one."""
_MIN_SERIES_SIZE = 20
"""This many names that differ only in their numbers are always a series."""
_END_TOLERANCE = 0.1
"""Ranges may end this share of the session after it, because its stated length is inexact."""

_WARN_UNCLOSED_RANGES = register_warning_code(
    "unclosed_ranges", "Some NVTX ranges have no end, or a time outside the capture."
)


@persist
def get_nvtx_ranges(profile: Profile) -> pd.DataFrame:
    """Return the ranges sorted by start and then longest first, so parents precede children."""
    ranges = profile.frame("ranges", *RANGES["ranges"])
    starts, ends = get_bounds(ranges)
    first, last = compute_extents(profile)["session"]
    # A range that was open when the capture stopped can carry a time from another clock.
    slack = round((last - first) * _END_TOLERANCE)
    order = np.lexsort((-ends, starts))
    order = order[(starts[order] <= last + slack) & (ends[order] >= first - slack)]
    names = ranges["name"].iloc[order].cat.remove_unused_categories()
    series_codes, series = pd.factorize(
        np.array(derive_series_names(list(names.cat.categories)), object)
    )
    tids, end_tids = to_numpy(ranges["tid"]), to_numpy(ranges["end_tid"])
    return pd.DataFrame(
        {
            "start_ns": np.where(starts < first - slack, first, starts)[order],
            "end_ns": np.where(ends > last + slack, np.maximum(last, starts), ends)[order],
            "pid": to_numpy(ranges["pid"])[order],
            "thread": get_thread_table(profile).lookup_threads(ranges)[order],
            "one_thread": ((end_tids == NONE) | (end_tids == tids))[order],
            "name": names.array,
            "series": pd.Categorical.from_codes(
                series_codes[get_category_codes(names)], pd.Index(series)
            ),
            "domain": ranges["domain"].iloc[order].array,
        }
    )


def warn_unclosed_ranges(profile: Profile) -> Iterator[AnalysisWarning]:
    """Yield a warning if NVTX ranges were dropped for a missing end or invalid time."""
    recorded = len(profile.frame("ranges", *RANGES["ranges"])) + profile.count_dropped_rows(
        "ranges"
    )
    if unusable := recorded - len(get_nvtx_ranges(profile)):
        yield _WARN_UNCLOSED_RANGES(
            f"Left out: {pluralize(unusable, 'NVTX range')} with no end, or with a time outside "
            "the capture.",
            "Close each range before the capture stops.",
        )


def derive_series_names(names: Sequence[str]) -> list[str]:
    """Replace counters in `names` by N, as in `step N`. Other names are unchanged."""
    by_template: defaultdict[tuple[str, ...], list[tuple[int, list[str]]]] = defaultdict(list)
    for position, name in enumerate(names):
        pieces = _NUMBER.split(name)
        by_template[tuple(pieces[::2])].append((position, pieces[1::2]))
    series = list(names)
    for texts, members in by_template.items():
        columns = [set(column) for column in zip(*(numbers for _, numbers in members), strict=True)]
        varying = [n for n, column in enumerate(columns) if len(column) > 1]
        is_counter = (_is_counter(columns[n], texts[n], texts[n + 1]) for n in varying)
        if varying and (len(members) >= _MIN_SERIES_SIZE or all(is_counter)):
            fillers = ["N" if len(column) > 1 else next(iter(column)) for column in columns]
            name = "".join(
                text + filler for text, filler in zip(texts, [*fillers, ""], strict=True)
            )
            for position, _ in members:
                series[position] = name
    return series


def _is_counter(numbers: set[str], before: str, after: str) -> bool:
    """Return True if `numbers` mostly take equal steps, unlike sizes (16, 32) or variants (v2)."""
    steps = np.diff(sorted(map(int, numbers)))
    if after[:1].isalpha() or np.median(steps) != steps.min():
        return False
    return len(numbers) >= _MIN_COUNTER_VALUES or (steps.min() == 1 and not before[-1:].isalpha())


@dataclass(frozen=True, eq=False)
class RangeStack:
    """Nested ranges, usually of one thread. `rows` are their positions in the source frame."""

    rows: Indices
    starts: Times
    ends: Times

    @cached_property
    def parents(self) -> Indices:
        """For each range, the nearest earlier one that does not end before it, or NONE."""
        parents = np.arange(len(self.rows)) - 1
        pending = np.arange(1, len(self.rows))
        while len(pending := pending[self.ends[parents[pending]] < self.ends[pending]]):
            parents[pending] = parents[parents[pending]]
            pending = pending[parents[pending] != NONE]
        return parents

    @cached_property
    def _ancestor_tables(self) -> list[Indices]:
        """The 1st, 2nd, 4th, 8th… ancestor of each range. The extra last entry maps NONE."""
        tables = [concatenate(self.parents, NONE)]
        while ((further := tables[-1][tables[-1]]) != NONE).any():
            tables.append(further)
        return tables

    def find_innermost(self, times: Times) -> Indices:
        """Return the row of the latest-opened range that is open at each time, or NONE."""
        latest = np.searchsorted(self.starts, times, "right") - 1
        closed = np.flatnonzero(latest != NONE)
        closed = closed[self.ends[latest[closed]] <= times[closed]]
        if len(closed):
            # Ends never decrease towards the root, so bisection finds the outermost closed range.
            outermost, closed_times = latest[closed], times[closed]
            for table in reversed(self._ancestor_tables):
                ancestors = table[outermost]
                is_closed = (ancestors != NONE) & (self.ends[ancestors] <= closed_times)
                outermost = np.where(is_closed, ancestors, outermost)
            latest[closed] = self.parents[outermost]
        return np.where(latest == NONE, NONE, self.rows[latest])


def build_stacks(ranges: pd.DataFrame, by: str) -> dict[int, RangeStack]:
    """Return a stack for each value of the column `by`."""
    starts, ends = get_bounds(ranges)
    return {
        k: RangeStack(rows, starts[rows], ends[rows])
        for k, rows in iter_groups(ranges[by].to_numpy())
    }


def _build_lane_stack(
    ranges: pd.DataFrame, lanes: Lanes, keys: Indices, mask: Mask | None = None
) -> RangeStack:
    """Return the selected ranges as one stack, with a lane for each of `keys`."""
    rows = np.arange(len(ranges)) if mask is None else np.flatnonzero(mask)
    rows = rows[np.argsort(keys[rows], kind="stable")]
    return RangeStack(
        rows, *(lanes.to_positions(keys[rows], times[rows]) for times in get_bounds(ranges))
    )


@memoize
def get_range_ownership(profile: Profile) -> RangeOwnership:
    return RangeOwnership(profile, get_nvtx_ranges(profile))


@memoize
def _build_lookup_stacks(profile: Profile) -> tuple[RangeStack, list[tuple[RangeStack, Mask]]]:
    """Return the per-thread range stack, and (per-process stack, thread mask) fallbacks."""
    ranges, lanes = get_nvtx_ranges(profile), get_host_lanes(profile)
    threads = ranges["thread"].to_numpy()
    processes = get_thread_table(profile).processes[threads]
    return _build_lane_stack(ranges, lanes, threads), [
        (_build_lane_stack(ranges, lanes, processes, range_mask), thread_mask)
        for range_mask, thread_mask in get_range_ownership(profile).iter_fallbacks()
        if range_mask.any()
    ]


def find_innermost_ranges(profile: Profile, threads: Times, times: Times) -> Indices:
    """Return the innermost range open on each thread at each time, or NONE.

    A thread with no open range uses that of a thread that it works for.
    """
    if get_nvtx_ranges(profile).empty:
        return np.full(len(times), NONE)
    (thread_stack, fallbacks), lanes = _build_lookup_stacks(profile), get_host_lanes(profile)
    range_rows = thread_stack.find_innermost(lanes.to_positions(threads, times))
    for stack, thread_mask in fallbacks:
        rows = np.flatnonzero((range_rows == NONE) & thread_mask[threads])
        processes = get_thread_table(profile).processes[threads[rows]]
        range_rows[rows] = stack.find_innermost(lanes.to_positions(processes, times[rows]))
    return range_rows


def get_range_labels(profile: Profile, rows: Indices, column: str = "series") -> pd.Categorical:
    """Return the `series` or `name` of the ranges at `rows`; missing for NONE."""
    names = get_nvtx_ranges(profile)[column]
    return pd.Categorical.from_codes(
        concatenate(get_category_codes(names), NONE)[rows], names.cat.categories
    )


def match_ranges(ranges: pd.DataFrame, pattern: str) -> Mask:
    """Return a mask of the ranges whose name matches the glob `pattern`, or whose series is it."""
    names = np.array(
        [matches_pattern(name, pattern) for name in ranges["name"].cat.categories], bool
    )
    mask: Mask = (
        names[get_category_codes(ranges["name"])] | (ranges["series"] == pattern).to_numpy()
    )
    return mask


def find_range_parents(ranges: pd.DataFrame) -> Indices:
    """Return the position of each range's enclosing range on its thread, or NONE."""
    parents = np.full(len(ranges), NONE)
    if len(ranges):
        starts, ends = get_bounds(ranges)
        lanes = Lanes(int(starts.min()), int(ends.max() - starts.min()) + 1)
        stack = _build_lane_stack(ranges, lanes, pd.factorize(ranges["thread"])[0])
        parents[stack.rows] = np.where(stack.parents == NONE, NONE, stack.rows[stack.parents])
    return parents
