"""Places each timer on the GPU's clock, splits it into parts, and names the cause of its excess.

start event                                                     stop event
|··before··[kernel]··between··[transfer]··between··[kernel]··after··|
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache

import numpy as np

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.analyses.events.pairs import EventPair
from nsysan.model.arrays import NONE
from nsysan.model.events.calls import StreamKind
from nsysan.model.events.log import EventLog, EventRecord
from nsysan.model.events.streams import FAR_PAST, StreamOrder
from nsysan.model.gpu.operations import OperationKind, compute_busy_intervals
from nsysan.model.host.calls import (
    CallKind,
    get_host_calls,
    get_launched_operations,
    mark_first_launches,
)
from nsysan.model.host.states import get_host_states
from nsysan.model.host.waits import mark_behind_callback
from nsysan.model.intervals import Indices, Intervals, Mask, Times, get_bounds


class TimestampSource(StrEnum):
    """Where the times of a timer's events come from."""

    DEVICE = auto()
    ESTIMATE = auto()


@dataclass(frozen=True)
class Timer:
    """A pair of events on the GPU's clock. Operations are rows of `get_launched_operations`."""

    pair: EventPair
    device: int
    stream: int
    source: TimestampSource
    start_ns: int
    stop_ns: int
    covered: Indices
    """The operations that it times, in order of their starts."""
    starts: Times
    ends: Times
    """When those ran, cut to the timer."""
    kernel_ns: int
    transfer_ns: int
    kernel_count: int
    graph_count: int
    elsewhere: Indices
    """What its thread launched between the two records, on streams that it does not cover."""

    @property
    def elapsed_ns(self) -> int:
        return self.stop_ns - self.start_ns

    def compute_parts(self) -> dict[str, int]:
        """Return five durations that sum exactly to `elapsed_ns`."""
        before_ns = int(self.starts[0]) - self.start_ns if len(self.covered) else self.elapsed_ns
        after_ns = self.stop_ns - int(self.ends.max()) if len(self.covered) else 0
        rest_ns = self.elapsed_ns - self.kernel_ns - self.transfer_ns - before_ns - after_ns
        return {
            "kernel_ns": self.kernel_ns,
            "transfer_ns": self.transfer_ns,
            "before_ns": before_ns,
            "between_ns": rest_ns,
            "after_ns": after_ns,
        }


class TimerBuilder:
    """Converts one process's pairs into timers on the GPU's clock."""

    def __init__(self, profile: Profile, log: EventLog, streams: StreamOrder) -> None:
        self._has_ids, self._streams = log.has_ids, streams
        work = get_launched_operations(profile)
        self._starts, self._ends = get_bounds(work)
        self._kinds, self._threads = work["kind"].to_numpy(), work["thread"].to_numpy()
        self._on_stream, self._on_device = work["stream"].to_numpy(), work["device"].to_numpy()

    def build_timer(self, pair: EventPair) -> Timer:
        streams, between = self._streams, (pair.start.start_ns, pair.stop.start_ns)
        launched = streams.all.select_between(*between)
        by_thread = launched[self._threads[launched] == pair.stop.thread]
        stream = pair.stop.stream if self._has_ids else self._infer_stream(by_thread, pair.stop)
        source, start_ns, stop_ns = self._find_event_times(pair, stream)
        covered = np.sort(streams.get_covered_queue(stream).select_between(*between))
        all_covered = len(covered) == len(launched)
        elsewhere = by_thread[:0] if all_covered else np.setdiff1d(by_thread, covered)
        starts = np.clip(self._starts[covered], start_ns, stop_ns)
        ends = np.clip(self._ends[covered], start_ns, stop_ns)
        computes = self._kinds[covered] != OperationKind.TRANSFER
        kernel_ns = Intervals.from_bounds(starts[computes], ends[computes]).total
        return Timer(
            pair,
            streams.gpus.get(stream, self._find_device(covered, elsewhere, streams.all.rows)),
            stream,
            source,
            start_ns,
            stop_ns,
            covered,
            starts,
            ends,
            kernel_ns,
            transfer_ns=Intervals.from_bounds(starts, ends).total - kernel_ns,
            kernel_count=int(computes.sum()),
            graph_count=int((self._kinds[covered] == OperationKind.GRAPH).sum()),
            elsewhere=elsewhere,
        )

    def _find_event_times(self, pair: EventPair, stream: int) -> tuple[TimestampSource, int, int]:
        """Return (source, start_ns, stop_ns): device timestamps if valid, else estimates."""
        first, last = pair.start.timestamp_ns, pair.stop.timestamp_ns
        if first is not None and last is not None and first <= last:
            return TimestampSource.DEVICE, first, last
        first = self._streams.estimate_event_time(
            pair.start, pair.start.stream if self._has_ids else stream
        )
        return (
            TimestampSource.ESTIMATE,
            first,
            max(self._streams.estimate_event_time(pair.stop, stream), first),
        )

    def _find_device(self, *nearest_first: Indices) -> int:
        """Return the GPU of the first operation in the first non-empty list."""
        return next((int(self._on_device[rows[0]]) for rows in nearest_first if len(rows)), NONE)

    def _infer_stream(self, launched: Indices, stop: EventRecord) -> int:
        """Infer a timer's stream from the work between its records, or from the last work
        before.
        """
        kinds, used = self._streams.kinds, np.unique(self._on_stream[launched]).tolist()
        legacy = (StreamKind.BLOCKING, StreamKind.DEFAULT)
        if len(used) > 1 and all(kinds.get(stream) in legacy for stream in used):
            defaults = (s for s, kind in kinds.items() if kind is StreamKind.DEFAULT)
            return next(
                (s for s in defaults if self._streams.is_same_context(s, used[0])), int(used[0])
            )
        earlier = (
            launched if len(launched) else self._streams.all.select_between(FAR_PAST, stop.start_ns)
        )
        return int(self._on_stream[earlier[-1]]) if len(earlier) else NONE


TOLERANCE = 0.05
"""A timer is the kernel time if kernels fill all but this share of it."""
HOST_DELAY_NS = 20_000
"""A host that gets from one call to the next within this is launching as fast as it can."""
_SLOW_FIRST_LAUNCH = 10
"""Where loading is not traced, it shows as a first launch this many times slower than usual."""
_WRONG_STREAM_RATIO = 5
"""A timer with some work of its own is on the wrong stream if it misses this many times more."""


class TimerCause(StrEnum):
    NONE = auto()
    """The timer is within 5% of the kernel time."""
    LAUNCH_COST = auto()
    """The work is so short that launching and recording dominate."""
    MODULE_LOAD = auto()
    """A first launch loaded its code inside the timer."""
    HOST_LATE = auto()
    """The host took over 20 µs before the first launch."""
    HOST_GAPS = auto()
    """The host took over 20 µs between launches."""
    LATE_STOP = auto()
    """The host took over 20 µs before recording the stop event."""
    INCLUDES_TRANSFER = auto()
    """Copies are inside the timer."""
    WAITS_ON_OTHER_STREAM = auto()
    """The stream waited for another's event, or for its work to leave the GPU."""
    WRONG_STREAM = auto()
    """The work went to a stream that the timer does not cover."""
    NO_WORK = auto()
    """Nothing was launched. All of the timer counts as `before_ns`."""
    NOT_READY = auto()
    """It was read before its stop, so the program got `cudaErrorNotReady` and no time."""
    HOST_CALLBACK = auto()
    """A host callback blocked the stream inside the timer."""


class CauseFinder:
    """Explains one process's timers."""

    def __init__(self, profile: Profile, streams: StreamOrder) -> None:
        self._profile, self._streams = profile, streams
        work = get_launched_operations(profile)
        self._starts, self._ends = get_bounds(work)
        self._called = work["call_start_ns"].to_numpy()
        self._returned = work["call_end_ns"].to_numpy()
        self._kinds = work["kind"].to_numpy()
        self._loading = self._find_loading()

    def find_cause(self, timer: Timer) -> tuple[TimerCause, int]:
        """Return the main reason why `timer` differs from its kernel time, and the time it
        explains.
        """
        missed_ns = timer.pair.stop.missed_ns
        waited_elsewhere = missed_ns is not None and missed_ns < timer.stop_ns
        if timer.pair.not_ready or (waited_elsewhere and not timer.pair.waited):
            return TimerCause.NOT_READY, timer.elapsed_ns
        stop_ns = timer.pair.stop.start_ns
        released_ns = min(self._streams.find_release_time(timer.stream, stop_ns), timer.stop_ns)
        is_empty = not len(timer.covered) and released_ns <= timer.start_ns
        # Work on another stream is not missed if the timer's stream waited for it.
        unfinished = timer.elsewhere[self._ends[timer.elsewhere] > released_ns]
        missed = Intervals.from_bounds(self._starts[unfinished], self._ends[unfinished])
        outside_ns = (missed - Intervals.from_span(timer.start_ns, timer.stop_ns)).total
        if missed.total and (is_empty or outside_ns > _WRONG_STREAM_RATIO * timer.elapsed_ns):
            return TimerCause.WRONG_STREAM, missed.total
        if is_empty:
            return TimerCause.NO_WORK, timer.elapsed_ns
        excess_ns = timer.elapsed_ns - timer.kernel_ns
        if excess_ns <= TOLERANCE * timer.elapsed_ns and len(timer.covered):
            return TimerCause.NONE, excess_ns
        return max(self._attribute_excess(timer).items(), key=lambda share: share[1])

    def _attribute_excess(self, timer: Timer) -> dict[TimerCause, int]:
        """Split the timer's non-kernel time by cause. Where causes overlap, the first
        listed wins.
        """
        stop, covered = timer.pair.stop, timer.covered
        # Gap i lies before operation i; the last gap lies before the stop event.
        gap_starts = concatenate(timer.start_ns, np.maximum.accumulate(timer.ends))
        gap_ends = concatenate(timer.starts, timer.stop_ns)
        gaps = np.arange(len(gap_starts))
        called = concatenate(self._called[covered], stop.start_ns)
        returned = concatenate(self._returned[covered], stop.end_ns)
        is_copy = concatenate(self._kinds[covered] == OperationKind.TRANSFER, False)
        called_late = np.minimum(called, gap_ends) - gap_starts > HOST_DELAY_NS
        queued = gap_ends - np.maximum(returned, gap_starts) > HOST_DELAY_NS
        held = concatenate(mark_behind_callback(self._profile)[covered], False)
        gpu_busy = compute_busy_intervals(self._profile).get(timer.device, Intervals.from_bounds())
        behind_others = Intervals.from_bounds(returned[queued], gap_ends[queued]) & gpu_busy
        event_waits = self._streams.find_wait_intervals(
            timer.stream, timer.pair.start.start_ns, stop.start_ns
        )

        def find_host_delay(mask: Mask) -> Intervals:
            return Intervals.from_bounds(gap_starts[called_late & mask], called[called_late & mask])

        claims = {
            TimerCause.HOST_CALLBACK: Intervals.from_bounds(returned[held], gap_ends[held]),
            TimerCause.WAITS_ON_OTHER_STREAM: event_waits | behind_others,
            TimerCause.MODULE_LOAD: self._loading(stop.thread),
            TimerCause.INCLUDES_TRANSFER: Intervals.from_bounds(called[is_copy], returned[is_copy]),
            TimerCause.HOST_LATE: find_host_delay(gaps == 0),
            TimerCause.LATE_STOP: find_host_delay(gaps == gaps[-1]),
            TimerCause.HOST_GAPS: find_host_delay(gaps > 0),
        }
        left, shares = Intervals.from_bounds(gap_starts, gap_ends), {}
        for cause, times in claims.items():
            claimed, left = left.split_by(times)
            shares[cause] = claimed.total
        shares[TimerCause.INCLUDES_TRANSFER] += timer.transfer_ns
        return shares | {TimerCause.LAUNCH_COST: left.total}

    def _find_loading(self) -> Callable[[int], Intervals]:
        """Return a function that gives a thread's module-loading intervals, whole launch calls
        included.
        """
        profile, rows = self._profile, self._streams.all.rows
        calls = get_host_calls(profile)
        explicit = calls[calls["kind"] == CallKind.MODULE_LOAD]
        firsts = rows[mark_first_launches(profile)[rows]]
        first_threads = get_launched_operations(profile)["thread"].to_numpy()[firsts]
        kernels = rows[self._kinds[rows] != OperationKind.TRANSFER]
        # A closure over `self` would form a cycle, and keep the streams' arrays alive.
        called, returned = self._called, self._returned
        usual_ns = np.median(returned[kernels] - called[kernels]) if len(kernels) else 0
        slow_ns = _SLOW_FIRST_LAUNCH * min(usual_ns, HOST_DELAY_NS)

        @cache
        def find_intervals(thread: int) -> Intervals:
            traced, first_rows = (
                get_host_states(profile).loading[thread],
                firsts[first_threads == thread],
            )
            starts, ends = called[first_rows], returned[first_rows]
            loads = (traced.measure_overlap(starts, ends) > 0) | (ends - starts > slow_ns)
            in_calls = Intervals.from_frame(explicit, explicit["thread"].to_numpy() == thread)
            return traced | Intervals.from_bounds(starts[loads], ends[loads]) | in_calls

        return find_intervals
