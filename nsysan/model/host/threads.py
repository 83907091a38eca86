"""Thread numbers, and lanes: the timelines of all threads, end to end on one axis.

Every `thread` column in the model holds these numbers. With lanes, one `Intervals` operation serves
thousands of threads at once. Processes get lanes in the same way.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize, persist
from nscommon.errors import MissingData
from nscommon.profile import Profile
from nscommon.units import format_time
from nsysan.model.arrays import NONE, map_batches, to_numpy
from nsysan.model.gpu.operations import compute_extents
from nsysan.model.intervals import Indices, Intervals, Times

_OWNER = ("pid", "tid")


class ThreadTable:
    """Numbers the threads that call CUDA or open ranges, in order of process and thread ID."""

    def __init__(self, profile: Profile) -> None:
        self._index = pd.MultiIndex.from_arrays(_list_threads(profile))
        # The extra last entry maps NONE to NONE.
        self.pids: Times = concatenate(self._index.get_level_values(0).to_numpy(np.int64), NONE)
        self.tids: Times = concatenate(self._index.get_level_values(1).to_numpy(np.int64), NONE)
        self.processes: Indices = concatenate(pd.factorize(self.pids[:-1])[0], NONE)
        """Each thread's process, numbered from 0."""

    def __len__(self) -> int:
        return len(self._index)

    def lookup_threads(self, rows: pd.DataFrame) -> NDArray[np.int32]:
        """Return the thread number of each row of a host frame, or NONE for an unknown thread."""
        owners, lengths = _encode_thread_runs(rows)
        return np.repeat(self._index.get_indexer(owners).astype(np.int32), lengths)


@persist
def _list_threads(profile: Profile) -> tuple[NDArray[np.int32], Times]:
    """Return the process IDs and thread IDs of all threads, sorted."""
    owners = [
        _encode_thread_runs(profile.frame(frame, *_OWNER))[0] for frame in ("api_calls", "ranges")
    ]
    distinct = owners[0].append(owners[1]).unique().sort_values()
    return distinct.get_level_values(0).to_numpy(), distinct.get_level_values(1).to_numpy()


def _encode_thread_runs(rows: pd.DataFrame) -> tuple[pd.MultiIndex, Indices]:
    """Run-length encode the (process, thread) of `rows`; return the IDs and the run lengths."""
    pids, tids = to_numpy(rows["pid"], np.int32), to_numpy(rows["tid"])
    opens = np.ones(len(rows), bool)
    opens[1:] = (pids[1:] != pids[:-1]) | (tids[1:] != tids[:-1])
    firsts = np.flatnonzero(opens)
    owners = pd.MultiIndex.from_arrays([pids[firsts], tids[firsts]])
    return owners, np.diff(firsts, append=len(rows))


get_thread_table = memoize(ThreadTable)


Keys = NDArray[Any] | int
"""Numbers of threads or of processes. NONE has a lane too."""


@dataclass(frozen=True)
class Lanes:
    first_ns: int
    width_ns: int

    def to_positions(self, keys: Keys, times: Times) -> Times:
        """Convert times to positions on the axis. A time far outside the capture is clamped."""

        def compute_positions(lanes: NDArray[Any], batch: Times) -> Times:
            positions: Times = np.clip(batch - self.first_ns, 0, self.width_ns - 1)
            positions += (lanes.astype(np.int64) + 1) * self.width_ns
            return positions

        return map_batches(compute_positions, np.broadcast_to(keys, len(times)), np.asarray(times))

    def union_intervals(self, keys: Keys, starts: Times, ends: Times) -> Intervals:
        """Return the union of the intervals as lane positions, so that keys never merge."""
        return Intervals.from_bounds(self.to_positions(keys, starts), self.to_positions(keys, ends))

    def to_times(self, positions: Intervals) -> Intervals:
        """Convert positions back to times, and return their union over all lanes."""
        shift = self.first_ns - positions.starts // self.width_ns * self.width_ns
        return Intervals.from_bounds(positions.starts + shift, positions.ends + shift)


@dataclass(frozen=True, eq=False)
class LaneTimes:
    """The intervals in which each thread or process was in one state."""

    lanes: Lanes
    positions: Intervals

    @staticmethod
    def from_bounds(lanes: Lanes, keys: Keys, starts: Times, ends: Times) -> "LaneTimes":
        """Build the union of the intervals per key, dropping those whose key is NONE."""
        known = np.broadcast_to(np.asarray(keys) != NONE, starts.shape)
        if not known.all():
            keys, starts, ends = (
                np.broadcast_to(keys, known.shape)[known],
                starts[known],
                ends[known],
            )
        return LaneTimes(lanes, lanes.union_intervals(keys, starts, ends))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, key: int) -> Intervals:
        edges = np.array([key + 1, key + 2]) * self.lanes.width_ns
        rows = slice(*np.searchsorted(self.positions.starts, edges))
        return self.lanes.to_times(
            Intervals(self.positions.starts[rows], self.positions.ends[rows])
        )

    def __or__(self, other: "LaneTimes") -> "LaneTimes":
        return LaneTimes(self.lanes, self.positions | other.positions)

    def intersect_lanes(self, other: "LaneTimes") -> Intervals:
        """Return the times at which any one thread was in both states."""
        return self.lanes.to_times(self.positions & other.positions)

    def measure_overlap(self, keys: Keys, starts: Times, ends: Times) -> Times:
        """Return how much of each interval its own thread spent in the state."""
        return self.positions.measure_overlap(
            self.lanes.to_positions(keys, starts), self.lanes.to_positions(keys, ends)
        )

    def contains_times(self, keys: Keys, times: Times) -> NDArray[np.bool_]:
        """Mark each of `times` that lies in the intervals of its corresponding key."""
        return map_batches(
            lambda lanes, batch: self.positions.contains_times(
                self.lanes.to_positions(lanes, batch)
            ),
            np.broadcast_to(keys, len(times)),
            times,
        )


@memoize
def get_host_lanes(profile: Profile) -> Lanes:
    """Return lanes for all threads, with a margin of one capture length on either side."""
    first, last = compute_extents(profile)["session"]
    length_ns, threads = last - first + 1, len(get_thread_table(profile))
    if 3 * length_ns * (threads + 2) > np.iinfo(np.int64).max:
        raise MissingData(
            profile.path,
            f"has {threads:,} threads over {format_time(length_ns)}, so some of its times must be "
            "wrong",
            "Export it again.",
        )
    return Lanes(first - length_ns, 3 * length_ns)
