"""Accumulates allocations and frees into memory usage, and detects steady growth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, to_numpy
from nsysan.model.host.calls import find_calls, get_call_threads
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Indices, Mask, Times
from nsysan.model.windows import Window

ByteCounts = NDArray[np.int64]
HOST_KINDS = ("pinned", "pageable")


@dataclass(frozen=True, eq=False)
class MemoryUsage:
    """`levels[0]` bytes are in use at first, and `levels[i + 1]` from `times[i]` on."""

    times: Times
    levels: ByteCounts
    is_complete: bool
    """If not, an unknown amount that was allocated before the capture is missing."""

    @staticmethod
    def from_events(events: pd.DataFrame, *, began_mid_run: bool) -> "MemoryUsage":
        """Accumulate rows of the `memory` frame, which must be in time order."""
        times, sizes = events["timestamp_ns"].to_numpy(), to_numpy(events["bytes"])
        if not events["allocated_bytes"].hasnans:
            totals = to_numpy(events["allocated_bytes"])
            return MemoryUsage(times, concatenate(totals[0] - sizes[0], totals), True)
        # nsys repeats all that came before a capture range at time zero, in no reliable order.
        earlier = int(np.searchsorted(times, 0, "right"))
        levels = concatenate(0, sizes.cumsum())[earlier:]
        freed_unseen = max(-int(levels.min()), 0)
        is_whole = not freed_unseen and (earlier > 0 or not began_mid_run)
        return MemoryUsage(times[earlier:], levels + freed_unseen, is_whole)

    def get_levels(self, times: Times) -> ByteCounts:
        """Return the bytes in use at each of `times`, including events at that time."""
        return self.levels[np.searchsorted(self.times, times, "right")]

    def find_peak(self, window: Window) -> tuple[int, int]:
        """Return the peak bytes in `window`, and the time at which it is first reached."""
        inside = window.contains_starts(self.times)
        times = concatenate(window.intervals.starts, self.times[inside])
        levels = concatenate(self.get_levels(window.intervals.starts), self.levels[1:][inside])
        return int(levels.max()), int(times[levels == levels.max()].min())

    def compute_bin_peaks(self, edges: Times) -> ByteCounts:
        """Return the peak bytes between each of `edges` and the next."""
        peaks = self.get_levels(edges[:-1])
        bins = np.searchsorted(edges, self.times, "left") - 1
        inside = (bins >= 0) & (bins < len(peaks))
        np.maximum.at(peaks, bins[inside], self.levels[1:][inside])
        return peaks


def read_memory_events(profile: Profile) -> pd.DataFrame:
    """Return the `memory` frame in time order. An unknown kind counts as device memory."""
    events = profile.frame("memory").dropna(subset=["bytes", "device"])
    events = events.sort_values("timestamp_ns", kind="stable", ignore_index=True)
    return events.assign(kind=events["kind"].astype(object).fillna("device"))


def find_allocating_threads(profile: Profile, events: pd.DataFrame) -> Indices:
    """Return each event's thread, or else that of its CUDA call, or NONE."""
    calls = find_calls(profile, to_numpy(events["pid"]), to_numpy(events["correlation_id"]))
    named = get_thread_table(profile).lookup_threads(events)
    return np.where(named == NONE, concatenate(get_call_threads(profile), NONE)[calls], named)


def mask_live_allocations(events: pd.DataFrame, until_ns: int) -> Mask:
    """Mask the allocations that have not been freed by `until_ns`."""
    so_far = events[events["timestamp_ns"] <= until_ns]
    last = so_far[~so_far.duplicated(["pid", "address"], keep="last")]
    return np.asarray(events.index.isin(last.index[last["bytes"] > 0]))


MIN_STEP_COUNT = 3
_ONE_OFF_RATIO = 5
"""A rise of this many times the next largest is a single allocation, such as an optimizer's."""
_MAX_RATE_RATIO = 2.5
"""An allocator grows by whole blocks, so one third of a run can get two and the next only one."""
_MIN_GROWTH_TO_SCATTER = 4
"""Batches of varied sizes leave a lasting rise of up to about twice the median scatter."""


def estimate_growth_per_step(levels: NDArray[np.int64]) -> int | None:
    """Estimate bytes leaked per step from the `levels` before the first step and after each.

    Only memory that is never freed counts, and one outlying allocation is ignored. The rest must
    rise at a similar rate in each third of the run, and by more than the scatter. Returns 0 without
    steady growth, and None for too few steps.
    """
    if len(levels) <= MIN_STEP_COUNT:
        return None
    lasting = np.minimum.accumulate(levels[::-1])[::-1]
    rises = np.diff(lasting)
    second, largest = np.argsort(rises)[-2:]
    if rises[largest] > _ONE_OFF_RATIO * rises[second]:
        rises[largest] = np.median(rises)
    rates = [third.mean() for third in np.array_split(rises, 3)]
    steady = 0 < max(rates) <= _MAX_RATE_RATIO * min(rates)
    if not steady or rises.sum() <= _MIN_GROWTH_TO_SCATTER * np.median(levels - lasting):
        return 0
    # Measured from one rise to another, a staircase has no error from where the capture cut it.
    first, last = np.flatnonzero(rises)[[0, -1]]
    return max(round(rises[first + 1 :].sum() / (last - first)), 1)
