"""When each host thread was in a CUDA, OS, MPI or profiler call."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.profile import ColumnSelection, Profile
from nsysan.model.arrays import NONE, get_category_codes, to_numpy
from nsysan.model.host.calls import (
    CALL_KINDS,
    CallKind,
    find_calls_during,
    get_host_calls,
    match_names,
)
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.threads import Keys, LaneTimes, get_host_lanes, get_thread_table
from nsysan.model.intervals import Indices, Mask, Times, get_bounds

_HOST_COLUMNS = ("start_ns", "end_ns", "pid", "tid")
HOST_STATES: ColumnSelection = {
    "os_calls": (*_HOST_COLUMNS, "name"),
    "profiler_overhead": _HOST_COLUMNS,
    "cuda_overhead": (*_HOST_COLUMNS, "kind"),
    "mpi_calls": _HOST_COLUMNS,
}
# Calls in which a thread waits for another thread, and not for time to pass or for a file.
_THREAD_WAIT_PATTERN = (
    r"^(?:pthread_cond_\w*wait|pthread_join|futex|sem_\w*wait|WaitFor|SleepCondition)"
)
_PROFILER_CONTROL_PATTERN = r"Profiler(?:Start|Stop)"
_CREATE_PATTERN, _MIN_LOAD_NS = r"^cuda(?:Stream|Event)Create", 50_000_000
"""Creation takes microseconds. A longer call is a library's first, which loads its code non-
lazily."""
# Older versions of nsys record MPI's calls as NVTX ranges in a domain of this name.
MPI_DOMAIN = "MPI"


class HostStates:
    """Each attribute is a `LaneTimes`: index it by a thread for the times in that state."""

    def __init__(self, profile: Profile) -> None:
        profile.preload(HOST_STATES)
        self._profile, self._lanes = profile, get_host_lanes(profile)
        self._calls, self._threads = get_host_calls(profile), get_thread_table(profile)
        os_calls, cuda = self._read_frame("os_calls"), self._read_frame("cuda_overhead")
        self.has_os_calls = len(os_calls) > 0
        self.in_os = self._union_by_thread(os_calls)
        self.waiting = self._union_by_thread(os_calls[match_names(os_calls, _THREAD_WAIT_PATTERN)])
        creating = self._calls[match_names(self._calls, _CREATE_PATTERN)]
        first_use = creating[creating["end_ns"] - creating["start_ns"] > _MIN_LOAD_NS]
        self.loading = self._union_by_thread(cuda[cuda["kind"] == "module_load"])
        self.loading |= self._union_by_thread(first_use)
        self.queue_full = self._union_by_thread(cuda[cuda["kind"] == "queue_full"])

    def _read_frame(self, name: str) -> pd.DataFrame:
        return self._profile.frame(name, *HOST_STATES[name])

    def _union_by_thread(self, rows: pd.DataFrame) -> LaneTimes:
        threads = (
            rows["thread"].to_numpy() if "thread" in rows else self._threads.lookup_threads(rows)
        )
        return LaneTimes.from_bounds(self._lanes, threads, *get_bounds(rows))

    @cached_property
    def in_mpi(self) -> LaneTimes:
        """The time that each thread spent in MPI calls or in MPI's NVTX ranges."""
        ranges = get_nvtx_ranges(self._profile)
        as_ranges = ranges[ranges["domain"] == MPI_DOMAIN]
        return self._union_by_thread(self._read_frame("mpi_calls")) | self._union_by_thread(
            as_ranges
        )

    @cached_property
    def in_profiler(self) -> LaneTimes:
        """The time that each thread spent in profiler overhead or profiler control calls."""
        records = self._read_frame("profiler_overhead")
        switching = self._calls[match_names(self._calls, _PROFILER_CONTROL_PATTERN)]
        # nvprof attributes some overhead to a whole process.
        shared = records[records["tid"].isna()]
        shared = shared.assign(pid=to_numpy(shared["pid"])).merge(
            pd.DataFrame({"pid": self._threads.pids[:-1], "thread": range(len(self._threads))})
        )
        return (
            self._union_by_thread(records)
            | self._union_by_thread(switching)
            | self._union_by_thread(shared)
        )

    def iter_call_states(self, rows: Indices) -> Iterator[tuple[CallKind, LaneTimes]]:
        """Yield each call kind with the times at which threads were in those of the calls at
        `rows`.
        """
        starts, ends = get_bounds(self._calls)
        threads, kinds = (
            self._calls["thread"].to_numpy(),
            get_category_codes(self._calls["kind"])[rows],
        )
        for number, kind in enumerate(CALL_KINDS):
            kind_rows = rows[kinds == number]
            yield (
                kind,
                LaneTimes.from_bounds(
                    self._lanes, threads[kind_rows], starts[kind_rows], ends[kind_rows]
                ),
            )

    def merge_by_process(self, state: LaneTimes) -> LaneTimes:
        """Return, per process, when any of its CUDA-calling threads was in `state`."""
        width_ns, positions = self._lanes.width_ns, state.positions
        threads = positions.starts // width_ns - 1
        shift = self._lanes.first_ns - (threads + 1) * width_ns
        processes = np.where(self._calls_cuda[threads], self._threads.processes[threads], NONE)
        return LaneTimes.from_bounds(
            self._lanes, processes, positions.starts + shift, positions.ends + shift
        )

    @cached_property
    def _calls_cuda(self) -> Mask:
        """A mask over threads: True for those that made any CUDA API call."""
        calling = np.zeros(len(self._threads) + 1, bool)
        calling[self._calls["thread"].to_numpy()] = True
        return calling

    def find_next_calls(self, threads: Keys, times: Times, until_ns: int) -> Times:
        """Return when each thread next entered CUDA; a time after the capture if not by
        `until_ns`.
        """
        rows = find_calls_during(self._profile, int(times.min()), until_ns)
        entries = self._lanes.to_positions(
            self._calls["thread"].to_numpy()[rows], get_bounds(self._calls)[0][rows]
        )
        entries.sort(kind="stable")
        positions = self._lanes.to_positions(threads, times)
        following = concatenate(entries, positions.max() + self._lanes.width_ns)
        return np.asarray(times + following[np.searchsorted(entries, positions)] - positions)


get_host_states = memoize(HostStates)
