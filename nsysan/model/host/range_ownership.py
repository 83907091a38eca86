"""Infers which threads' NVTX ranges own the launches of another thread.

    main      [step ·····[backward ··········]···]     leads
    autograd              k  k [cuBLAS k] k            works for it: backward has these kernels
    loader    [prefetch ·····][prefetch ·········]     runs beside them, and has none

No profile records that one thread works for another. A thread leads if it is the main thread, or
if it launches kernels on the same stream as another. Other threads' ranges own only the launches
that are unclaimed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, find_true_indices, get_category_codes, pack_keys
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.threads import LaneTimes, get_host_lanes, get_thread_table
from nsysan.model.intervals import Indices, Mask, Times, compute_previous_ends, get_bounds

DEFAULT_DOMAIN = NONE
_MIN_HELPER_RANGES = 5
_MIN_HELPER_SHARE = 0.9
"""A thread is a helper if this share of its outermost ranges fit the pattern."""


@dataclass(frozen=True, eq=False)
class Claim:
    """While open, the selected `ranges` own the selected `launches` of their process."""

    ranges: Mask
    launches: Mask


def _is_launched_kernel(work: pd.DataFrame) -> Mask:
    """Mark the non-transfer operations that have a matched launch call."""
    mask: Mask = (work["kind"].to_numpy() != OperationKind.TRANSFER) & (
        work["call"].to_numpy() != NONE
    )
    return mask


@persist
def _list_launchers(profile: Profile) -> pd.DataFrame:
    """Return the distinct (`pid`, `stream`, `thread`) combinations that launch kernels."""
    work = get_launched_operations(profile)
    columns = {column: work[column].to_numpy() for column in ("pid", "stream", "thread")}
    rows = find_true_indices(_is_launched_kernel(work))
    # Consecutive launches mostly share these values, so only changes are examined.
    opens = np.arange(len(rows)) == 0
    for column in columns.values():
        opens[1:] |= np.diff(column[rows]) != 0
    return pd.DataFrame({n: c[rows[opens]] for n, c in columns.items()}).drop_duplicates(
        ignore_index=True
    )


class RangeOwnership:
    """Decides which ranges own the launches of other threads.

    Per-thread arrays have an extra last entry for NONE.
    """

    def __init__(self, profile: Profile, ranges: pd.DataFrame) -> None:
        self._lanes, self._table = get_host_lanes(profile), get_thread_table(profile)
        self._ranges, self._threads = ranges, ranges["thread"].to_numpy()
        self._domains = get_category_codes(ranges["domain"])
        self._default = self._domains == DEFAULT_DOMAIN
        self._launchers = _list_launchers(profile)
        self._is_first = self._mark_main_threads()
        self._shares_stream = self._mark_stream_sharers()
        self._helps = self._mark_helpers(profile)
        leads = (self._is_first | self._shares_stream) & ~self._helps
        # A range that ends on another thread belongs to the whole process.
        self._leading = leads[self._threads] | ~ranges["one_thread"].to_numpy()

    def _mark_threads(self, threads: object) -> Mask:
        """Convert thread indices to a mask over all threads, with a final slot for NONE."""
        marked = np.zeros(len(self._table) + 1, bool)
        marked[np.asarray(threads)] = True
        return marked

    def _mark_main_threads(self) -> Mask:
        """On Linux, the main thread's ID is that of its process. Elsewhere it is the lowest."""
        table = self._table
        order = np.lexsort((table.tids[:-1] != table.pids[:-1], table.processes[:-1]))
        return self._mark_threads(order[np.diff(table.processes[order], prepend=NONE) != 0])

    def _mark_stream_sharers(self) -> Mask:
        """Mark the threads that launch on the same stream as another thread."""
        shared = self._launchers.duplicated(["pid", "stream"], keep=False)
        return self._mark_threads(self._launchers["thread"][shared])

    def _mark_helpers(self, profile: Profile) -> Mask:
        """Return a mask of the threads whose ranges lie inside the main thread's while it waits.

        PyTorch's autograd thread is one, if each operator has a range. The workers of a pool are
        not, because the main thread has ranges of the same name.
        """
        threads, (starts, ends) = self._threads, get_bounds(self._ranges)
        of_first = self._default & self._is_first[threads]
        rows = np.flatnonzero(self._default & ~of_first)
        rows = rows[np.argsort(threads[rows], kind="stable")]
        rows = rows[
            compute_previous_ends(threads[rows].astype(np.intp), ends[rows], starts[rows])
            < ends[rows]
        ]
        if not len(rows):
            return self._mark_threads(rows)
        processes, series = (
            self._table.processes[threads],
            get_category_codes(self._ranges["series"]),
        )
        row_processes, starts, ends = processes[rows], starts[rows], ends[rows]
        inside = (
            self._union_by_process(of_first).measure_overlap(row_processes, starts, ends)
            == ends - starts
        )
        work = get_launched_operations(profile)
        launchers = work["thread"].to_numpy()
        by_first = _is_launched_kernel(work) & self._is_first[launchers]
        at = work["call_start_ns"].to_numpy()[by_first]
        launching = LaneTimes.from_bounds(
            self._lanes, self._table.processes[launchers[by_first]], at, at + 1
        )
        has_same_name = np.isin(
            pack_keys(row_processes, series[rows]), pack_keys(processes, series)[of_first]
        )
        fits = (
            inside & ~has_same_name & (launching.measure_overlap(row_processes, starts, ends) == 0)
        )
        fit_counts, count = (
            np.bincount(threads[rows], w, len(self._table) + 1) for w in (fits, None)
        )
        helps: Mask = (fit_counts >= _MIN_HELPER_RANGES) & (fit_counts >= _MIN_HELPER_SHARE * count)
        return helps

    def _union_by_thread(self, ranges: Mask) -> LaneTimes:
        starts, ends = get_bounds(self._ranges)
        return LaneTimes.from_bounds(
            self._lanes, self._threads[ranges], starts[ranges], ends[ranges]
        )

    def _union_by_process(self, ranges: Mask) -> LaneTimes:
        starts, ends = get_bounds(self._ranges)
        processes = self._table.processes[self._threads[ranges]]
        return LaneTimes.from_bounds(self._lanes, processes, starts[ranges], ends[ranges])

    def iter_claims(self, threads: Indices, times: Times) -> Iterator[Claim]:
        """Yield which ranges own which launches of other threads. No range is in two claims."""
        default, leading, processes = self._default, self._leading, self._table.processes[threads]
        in_default = self._union_by_thread(default).contains_times(threads, times)
        in_named = self._union_by_thread(~default).contains_times(threads, times)
        # A library's thread with ranges and a stream of its own runs beside the program.
        launching = self._mark_threads(self._launchers["thread"])
        leader_launches = self._table.processes[
            self._threads[default & leading & launching[self._threads]]
        ]
        is_independent = (
            in_named & ~self._shares_stream[threads] & np.isin(processes, leader_launches)
        )
        yield Claim(default & leading, (~in_default | self._helps[threads]) & ~is_independent)
        is_unclaimed = (
            ~self._union_by_process(default & leading).contains_times(processes, times)
            & ~is_independent
        )
        yield Claim(
            default & ~leading, is_unclaimed & ~self._mark_threads(self._threads[default])[threads]
        )
        for domain in np.unique(self._domains[~default & leading]).tolist():
            in_domain = self._union_by_thread(self._domains == domain).contains_times(
                threads, times
            )
            yield Claim((self._domains == domain) & leading, ~in_domain & ~in_default)
        is_unclaimed = ~self._union_by_process(default | leading).contains_times(processes, times)
        yield Claim(
            ~default & ~leading,
            is_unclaimed & ~(self._mark_threads(self._threads) | self._is_first)[threads],
        )

    def iter_fallbacks(self) -> Iterator[tuple[Mask, Mask]]:
        """Yield, in order of preference, ranges that stand in for threads with none open.

        Each item is a mask of ranges, and a mask of the threads that it applies to.
        """
        unmarked = ~self._mark_threads(self._threads)
        yield self._leading, np.ones_like(unmarked)
        yield self._default & ~self._leading, ~self._mark_threads(self._threads[self._default])
        yield ~self._default & ~self._leading, unmarked & ~self._is_first
