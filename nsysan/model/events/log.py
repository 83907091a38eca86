"""Each process's CUDA event records, and the waits, queries and reads that followed them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nscommon.profile import Profile
from nsysan.model.arrays import NONE
from nsysan.model.events.calls import (
    CALL_NAMES,
    EventAction,
    EventCall,
    EventCalls,
    StreamKind,
    read_stream_kinds,
)
from nsysan.model.host.calls import get_host_calls, match_names


@dataclass(eq=False)
class EventRecord:
    """One `cudaEventRecord`. Ids are NONE where the profile lacks the table of events."""

    row: int
    """In `get_host_calls`."""
    thread: int
    start_ns: int
    end_ns: int
    event: int
    """Ids count in the order in which the events were created."""
    stream: int
    timestamp_ns: int | None
    launches_before: int
    """How many operations the process had launched by then."""
    created_before: int
    """How many events the process had created by then."""
    follows_copy: bool
    """The thread's last call was an asynchronous copy, apart from creating this event."""
    just_created: bool

    # What happened to it afterwards.
    waited_on: bool = False
    """The host synchronized on this very event."""
    launches_before_wait: int = 0
    waited_at_once: bool = False
    """That was the next call of the thread that recorded it."""
    waited_elsewhere: bool = False
    """Another thread waited for it."""
    covered: bool = False
    """Some wait of the host's was sure to outlast it, before the event was recorded again."""
    missed_ns: int | None = None
    """When the host last waited for some other stream instead, with nothing launched since."""
    completed: bool = False
    """The host waited for the GPU in any way, before the event was recorded again."""
    completed_at_once: bool = False
    """It did so by synchronizing a stream or the device, and launched nothing in between."""
    orders_a_stream: bool = False
    polled: bool = False
    queried_when_complete: bool = False
    replaced_ns: int | None = None
    """When the event was recorded again."""


@dataclass(frozen=True)
class StreamWait:
    """At `time_ns`, the host made `stream` wait for `record`, with `cudaStreamWaitEvent`."""

    stream: int
    time_ns: int
    record: EventRecord


class TimerRead(NamedTuple):
    """One `cudaEventElapsedTime`, which only some profiles have."""

    time_ns: int
    ready: bool


@dataclass
class EventLog:
    """One process's use of events."""

    pid: int
    has_ids: bool
    """Whether the profile says which event each call used."""
    timing_events_created: int
    timing_events: frozenset[int]
    """The ids of the events that are known to keep time."""
    records: list[EventRecord] = field(default_factory=list)
    stream_waits: list[StreamWait] = field(default_factory=list)
    read_together: list[tuple[EventRecord, EventRecord]] = field(default_factory=list)
    """Two finished events queried back to back, which is how PyTorch reads a timer."""
    reads: list[TimerRead] = field(default_factory=list)


_NOT_READY = 600
_MAX_READ_DELAY_NS = 1_000_000
"""A host that continues this long after a synchronization has already read its timer."""


def build_event_logs(profile: Profile) -> list[EventLog]:
    """Build each process's log from its event-related calls, in time order."""
    if not match_names(get_host_calls(profile), CALL_NAMES[EventAction.RECORD]).any():
        return []
    calls, logs = EventCalls(profile), []
    for pid, rows in calls.group_by_process():
        log = EventLog(pid, calls.has_event_ids(rows), *calls.find_timing_events(rows))
        kinds = read_stream_kinds(profile, pid)
        reader = (_LogBuilderWithIds if log.has_ids else _LogBuilderWithoutIds)(log, kinds)
        for call in calls.iter_calls(pid, rows):
            reader.process_call(call)
        logs.append(log)
    return logs


class _LogBuilder:
    """Fills an `EventLog` call by call. Subclasses decide which record a call refers to."""

    def __init__(self, log: EventLog, kinds: Mapping[int, StreamKind]) -> None:
        self.log, self._kinds = log, kinds
        self._uncovered: defaultdict[int, list[EventRecord]] = defaultdict(list)
        self._joined: defaultdict[int, set[int]] = defaultdict(set)
        """For each stream, the streams that it has ever waited for."""
        self._latest: dict[int, EventRecord] = {}
        self._created = 0
        self._unfinished: list[EventRecord] = []
        """The records since the host last waited."""
        self._just_finished: list[EventRecord] = []
        """The records that its last wait finished."""
        self._last_query: dict[int, tuple[int, EventRecord]] = {}
        """For each thread, the row of its last query, and the record that it asked about."""

    def process_call(self, call: EventCall) -> None:
        match call.action:
            case EventAction.RECORD:
                self._add_record(call)
            case EventAction.WAIT_FOR_EVENT:
                self._wait_for_event(call)
                self._finish_records(call)
                self._mark_covered(
                    call, record.stream if (record := self._find_record(call)) else NONE
                )
            case EventAction.SYNCHRONIZE | EventAction.BLOCKING_COPY:
                self._finish_records(call)
                self._mark_covered(call, call.stream)
            case EventAction.ORDER_STREAM if record := self._find_record(call):
                record.orders_a_stream = True
                self._joined[call.stream] |= {record.stream, *self._joined[record.stream]}
                self.log.stream_waits.append(StreamWait(call.stream, call.start_ns, record))
            case EventAction.QUERY if record := self._find_record(call):
                self._handle_query(call, record)
            case EventAction.CREATE:
                self._created += 1
            case EventAction.READ_TIMER if call.return_value in (NONE, 0, _NOT_READY):
                self.log.reads.append(TimerRead(call.start_ns, call.return_value != _NOT_READY))

    def _get_event_key(self, call: EventCall) -> int:
        """Return a key that is equal for calls that refer to the same event."""
        raise NotImplementedError

    def _handle_consecutive_queries(
        self, call: EventCall, first: EventRecord, second: EventRecord
    ) -> None:
        """Handle two consecutive queries of records that had both completed."""
        raise NotImplementedError

    def _find_record(self, call: EventCall) -> EventRecord | None:
        """Return the latest record of the call's event (without IDs, its thread), or None."""
        return self._latest.get(self._get_event_key(call))

    def _add_record(self, call: EventCall) -> None:
        record = self._latest[self._get_event_key(call)] = EventRecord(
            call.row,
            call.thread,
            call.start_ns,
            call.end_ns,
            call.event,
            call.stream,
            call.timestamp_ns,
            call.launches_before,
            self._created,
            call.follows_copy,
            call.follows_create,
        )
        self.log.records.append(record)
        self._unfinished.append(record)
        self._uncovered[record.stream].append(record)

    def _wait_for_event(self, call: EventCall) -> None:
        """Mark the record that `call` synchronizes on as waited for."""
        record = self._find_record(call)
        # An event that is already complete can have no row of its own in the table of waits.
        if not record and call.event == NONE and self.log.records:
            last = self.log.records[-1]
            record = last if last.thread == call.thread else None
        if record and not record.waited_on:
            record.waited_on, record.launches_before_wait = True, call.launches_before
            record.waited_at_once = call.previous_row == record.row
            record.waited_elsewhere = call.thread != record.thread

    def _mark_covered(self, call: EventCall, waited_for: int) -> None:
        """Mark the records that a synchronization of stream `waited_for` (NONE for all)
        outlasts.
        """
        for stream in list(self._uncovered):
            kinds = {self._kinds.get(stream), self._kinds.get(waited_for)}
            if (
                waited_for in (NONE, stream)
                or stream in {NONE, *self._joined[waited_for]}
                or kinds == {StreamKind.DEFAULT, StreamKind.BLOCKING}
            ):
                for record in self._uncovered.pop(stream):
                    # A wait for the whole GPU, long after one for the wrong stream, is too late.
                    since_ns = call.start_ns - (record.missed_ns or call.start_ns)
                    too_late = waited_for == NONE and since_ns > _MAX_READ_DELAY_NS
                    record.covered = record.replaced_ns is None and not too_late
            elif (last := self._uncovered[stream][-1]).launches_before == call.launches_before:
                last.missed_ns = call.end_ns

    def _finish_records(self, call: EventCall) -> None:
        """Mark all unfinished records as completed by `call`, unless they were replaced."""
        for record in self._unfinished:
            record.completed = record.replaced_ns is None
            record.completed_at_once = (
                record.completed
                and call.action is EventAction.SYNCHRONIZE
                and record.launches_before == call.launches_before
            )
        self._just_finished, self._unfinished = self._unfinished or self._just_finished, []

    def _handle_query(self, call: EventCall, record: EventRecord) -> None:
        """Mark `record` as polled, and detect consecutive queries of completed records."""
        record.polled = True
        row, before = self._last_query.get(call.thread, (NONE, None))
        self._last_query[call.thread] = (call.row, record)
        if before and row == call.previous_row and before.completed and record.completed:
            self._handle_consecutive_queries(call, before, record)


class _LogBuilderWithIds(_LogBuilder):
    """A call is about the latest record of the event that it names."""

    def _get_event_key(self, call: EventCall) -> int:
        return call.event

    def _add_record(self, call: EventCall) -> None:
        if call.event == NONE:
            return  # It went into a graph that was being captured.
        if replaced := self._find_record(call):
            replaced.replaced_ns = call.start_ns
        super()._add_record(call)

    def _handle_consecutive_queries(
        self, call: EventCall, first: EventRecord, second: EventRecord
    ) -> None:
        if first.start_ns < second.start_ns:
            self.log.read_together.append((first, second))
            del self._last_query[call.thread]


class _LogBuilderWithoutIds(_LogBuilder):
    """A call is taken to be about the latest record of its thread."""

    def _get_event_key(self, call: EventCall) -> int:
        """Return the call's thread, which substitutes for the unknown event ID."""
        return call.thread

    def _handle_consecutive_queries(
        self, call: EventCall, first: EventRecord, second: EventRecord
    ) -> None:
        for record in self._just_finished:
            record.queried_when_complete = True
        self._just_finished = []
