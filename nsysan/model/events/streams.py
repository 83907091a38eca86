"""The order of work on CUDA streams: what an event that is recorded on one must wait for.

An event happens once all of these have ended:
- the work that was launched on its stream before it;
- the events that its stream was told to wait for, with `cudaStreamWaitEvent`;
- on the legacy default stream, the earlier work of all blocking streams; and on a blocking stream,
  the earlier work of the default stream. Each context has a default stream of its own.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nscommon.profile import Profile
from nsysan.model.arrays import NONE, find_true_indices, sort_rows_by
from nsysan.model.events.calls import StreamKind, read_by_stream, read_stream_kinds
from nsysan.model.events.log import EventRecord, StreamWait
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.intervals import Indices, Intervals, Times, iter_groups

FAR_PAST = np.iinfo(np.int64).min


@dataclass(frozen=True)
class OrderedOperations:
    """GPU operations, as row numbers, in the order of their launch calls."""

    rows: Indices
    launched: Times
    finished: Times
    """When all operations up to each had ended."""

    def select_between(self, first_ns: int, last_ns: int) -> Indices:
        """Return the operations that were launched between two times."""
        return self.rows[slice(*np.searchsorted(self.launched, (first_ns, last_ns)))]

    def find_drain_time(self, time_ns: int) -> int:
        """Return the time by which all operations launched before `time_ns` had ended."""
        count = np.searchsorted(self.launched, time_ns)
        return int(self.finished[count - 1]) if count else FAR_PAST


class StreamOrder:
    """The ordering of one process's work on its streams."""

    def __init__(self, profile: Profile, pid: int, waits: Iterable[StreamWait]) -> None:
        work = get_launched_operations(profile)
        self._launched, self._ends = work["call_start_ns"].to_numpy(), work["end_ns"].to_numpy()
        self._streams, self._devices = work["stream"].to_numpy(), work["device"].to_numpy()
        rows = find_true_indices(
            (work["pid"].to_numpy() == pid) & (work["call"].to_numpy() != NONE)
        )
        rows = sort_rows_by(self._launched, rows)
        self.all = self._build_queue(rows)
        self._queues = {
            stream: self.all if len(indices) == len(rows) else self._build_queue(rows[indices])
            for stream, indices in iter_groups(self._streams[rows])
        }
        self.kinds = read_stream_kinds(profile, pid)
        self.gpus: dict[int, int] = read_by_stream(profile, "events", "device", pid) | {
            stream: int(self._devices[queue.rows[0]]) for stream, queue in self._queues.items()
        }
        self._contexts = read_by_stream(profile, "streams", "context", pid)
        self._covered: dict[int, OrderedOperations] = {}
        # For each stream: the time of each wait call, and when it and all earlier ones ended.
        self._wait_call_times: defaultdict[int, list[int]] = defaultdict(list)
        self._wait_end_times: defaultdict[int, list[int]] = defaultdict(list)
        # Each wait is resolved before the next, so a chain of them needs no recursion.
        for wait in waits:
            if wait.stream != NONE and wait.record.stream not in (NONE, wait.stream):
                happened = self.estimate_event_time(wait.record, wait.record.stream)
                self._wait_end_times[wait.stream].append(
                    max(happened, self.find_release_time(wait.stream, wait.time_ns))
                )
                self._wait_call_times[wait.stream].append(wait.time_ns)

    def _build_queue(self, rows: Indices) -> OrderedOperations:
        """Return the operations at `rows`, with the running maximum of their end times."""
        ends = self._ends[rows]
        return OrderedOperations(rows, self._launched[rows], np.maximum.accumulate(ends, out=ends))

    def _find_sibling_streams(self, stream: int, kind: StreamKind) -> list[int]:
        """Return the streams of `kind` that have work, in the same context and on the same GPU."""
        return [
            other
            for other in self._queues
            if self.kinds.get(other) is kind and self.is_same_context(stream, other)
        ]

    def is_same_context(self, stream: int, other: int) -> bool:
        """Return True unless the two streams are known to differ in GPU or context."""
        value_pairs = (
            {known.get(stream), known.get(other)} for known in (self.gpus, self._contexts)
        )
        return all(len(pair - {None}) < 2 for pair in value_pairs)

    def get_covered_queue(self, stream: int) -> OrderedOperations:
        """Return the stream's work, plus for the legacy default stream that of the blocking
        streams.
        """
        if stream not in self._covered:
            is_default = self.kinds.get(stream) is StreamKind.DEFAULT
            others = self._find_sibling_streams(stream, StreamKind.BLOCKING) if is_default else []
            if stream in self._queues and not others:
                return self._queues[stream]
            rows = self.all.rows[np.isin(self._streams[self.all.rows], [stream, *others])]
            self._covered[stream] = self._build_queue(rows)
        return self._covered[stream]

    def find_release_time(self, stream: int, time_ns: int) -> int:
        """Return when all `cudaStreamWaitEvent` dependencies issued before `time_ns` were met."""
        count = bisect_left(self._wait_call_times[stream], time_ns)
        return self._wait_end_times[stream][count - 1] if count else FAR_PAST

    def find_wait_intervals(self, stream: int, first_ns: int, last_ns: int) -> Intervals:
        """Return the intervals from each `cudaStreamWaitEvent` between two times until its
        event.
        """
        call_times = self._wait_call_times[stream]
        rows = slice(bisect_left(call_times, first_ns), bisect_left(call_times, last_ns))
        return Intervals.from_bounds(call_times[rows], self._wait_end_times[stream][rows])

    def estimate_event_time(self, record: EventRecord, stream: int) -> int:
        """Estimate when an event completed, which is no earlier than the end of its record call."""
        queues = [self.get_covered_queue(stream)]
        if self.kinds.get(stream) is StreamKind.BLOCKING:
            queues += [
                self._queues[default]
                for default in self._find_sibling_streams(stream, StreamKind.DEFAULT)
            ]
        drained = (queue.find_drain_time(record.start_ns) for queue in queues)
        return max(record.end_ns, self.find_release_time(stream, record.start_ns), *drained)
