"""Launch-bound regions, in which the GPU runs each operation as soon as the host launches it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import persist
from nsysan.model.arrays import NONE, find_true_indices, map_batches
from nsysan.model.gpu.operations import compute_busy_intervals, find_gaps
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.nvtx import find_innermost_ranges, get_range_labels
from nsysan.model.intervals import Indices, Intervals, Mask, Times
from nsysan.model.lost_records import find_lost_records
from nsysan.model.view import View

MAX_LAUNCH_GAP_NS = 200_000
"""A framework spends tens of microseconds per launch. A longer gap has another cause."""
MIN_GAP_COUNT = 10
"""A shorter run of gaps does not justify a CUDA graph."""


@dataclass(frozen=True)
class LaunchBoundRegions:
    times: Intervals
    """Their idle time is the most that graphs or fusion could save."""
    table: pd.DataFrame


@persist
def find_launch_bound_regions(view: View, gpu: int) -> LaunchBoundRegions:
    """Return runs of short gaps that ended with a late launch, and that are mostly idle."""
    profile, window, gaps = view.profile, view.window, find_gaps(view.profile)[gpu]
    work, times, after = get_launched_operations(profile), gaps.times, gaps.after
    calls, returned = work["call"].to_numpy(), work["call_end_ns"].to_numpy()

    def is_starved(starts: Times, ends: Times, launches: Indices) -> Mask:
        mask: Mask = (calls[launches] != NONE) & (ends - starts <= MAX_LAUNCH_GAP_NS)
        # The launch had not returned when the GPU ran dry: there was no backlog.
        mask &= returned[launches] > starts
        mask &= window.intervals.measure_overlap(starts, ends) > 0
        mask &= find_lost_records(profile).spans[gpu].measure_overlap(starts, ends) == 0
        return mask

    rows = find_true_indices(map_batches(is_starved, times.starts, times.ends, after))
    joins = times.starts[rows[1:]] - times.ends[rows[:-1]] <= MAX_LAUNCH_GAP_NS
    firsts = np.flatnonzero(concatenate(True, ~joins)[: len(rows)])
    counts = np.diff(concatenate(firsts, len(rows)))
    is_long = counts >= MIN_GAP_COUNT
    opening = rows[firsts[is_long]]
    starts, ends = times.starts[opening], times.ends[rows[(firsts + counts - 1)[is_long]]]
    busy = compute_busy_intervals(profile)[gpu]
    mostly_idle = 2 * busy.measure_overlap(starts, ends) < ends - starts
    starts, ends, opening = starts[mostly_idle], ends[mostly_idle], after[opening[mostly_idle]]
    regions = Intervals(starts, ends) & window.intervals
    idle_ns = concatenate(
        0, np.cumsum(regions.lengths - busy.measure_overlap(regions.starts, regions.ends))
    )
    gpu_starts = work["start_ns"].to_numpy()[work["device"].to_numpy() == gpu]
    threads, launched = (work[column].to_numpy()[opening] for column in ("thread", "call_start_ns"))
    table = pd.DataFrame(
        {
            "device": gpu,
            "start_ns": starts,
            "duration_ns": window.intervals.measure_overlap(starts, ends),
            "operations": np.searchsorted(gpu_starts, ends, "right")
            - np.searchsorted(gpu_starts, starts),
            "idle_ns": np.subtract(
                *(idle_ns[regions.starts.searchsorted(t)] for t in (ends, starts))
            ),
            "range": get_range_labels(profile, find_innermost_ranges(profile, threads, launched)),
        }
    )
    return LaunchBoundRegions(regions, table)
