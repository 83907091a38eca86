"""Infers which event records are the start and the stop of a timer.

No profile says which two events `cudaEventElapsedTime` was given. Passes apply the evidence from
strongest to weakest, each to the records that are still unpaired. Without event IDs, only each
thread's order of calls is available.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from nsysan.analyses.events.pairs import (
    MAX_OPEN_RECORDS,
    EventPair,
    PairingEvidence,
    are_copy_fences,
    assign_proofs,
    can_start_timer,
    choose_start_by_order,
    close_start,
    has_work_between,
    is_fence,
    is_second_start,
)
from nsysan.model.events.log import EventLog, EventRecord


def _remove_markers(log: EventLog) -> list[EventRecord]:
    """Drop the events that a library records repeatedly, with no partner and no wait."""
    waited = {record.event for record in log.records if record.waited_on}
    records = Counter(record.event for record in log.records)
    repeats = Counter(a.event for a, b in pairwise(log.records) if a.event == b.event)
    markers = {event for event, n in repeats.items() if 2 * n > records[event]} - waited
    return [record for record in log.records if record.event not in markers]


def _find_fences(log: EventLog) -> set[int]:
    """Return the IDs of the events that the host waits on after launching more work."""
    return {record.event for record in log.records if is_fence(record)}


def _are_created_consecutively(start: EventRecord, stop: EventRecord) -> bool:
    """Programs create a start just before its stop, so a timer's event IDs are consecutive."""
    return start.event + 1 == stop.event


def _is_start_valid(start: EventRecord, stop: EventRecord) -> bool:
    """Return True if the start's event has not been recorded again before the stop."""
    return start.replaced_ns is None or start.replaced_ns > stop.start_ns


def _pair_by_queries(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Yield the pairs that `log` shows were read together, except pinned-memory fences."""
    for start, stop in dict.fromkeys(log.read_together):
        # An allocator of pinned memory also queries its events in a row, and each follows a copy.
        if stop.waited_on or not (start.follows_copy and stop.follows_copy):
            yield EventPair(start, stop, PairingEvidence.READ_TOGETHER)


def _pair_laps(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Pair chains of three or more consecutive events, each ending one phase and starting
    the next.
    """
    chains: list[list[EventRecord]] = []
    for record in records:
        if chains and _is_next_lap(chains[-1][-1], record):
            chains[-1].append(record)
        else:
            chains.append([record])
    fences = _find_fences(log)
    for chain in chains:
        if (
            len(chain) > 2
            and _is_awaited(chain[-1])
            and not any(r.polled or r.orders_a_stream or r.event in fences for r in chain[:-1])
            and all(has_work_between(*lap) for lap in pairwise(chain))
        ):
            yield from (EventPair(*lap, PairingEvidence.LAPS) for lap in pairwise(chain))


def _is_next_lap(last: EventRecord, record: EventRecord) -> bool:
    """Return whether `record` continues a series of timestamps after un-awaited `last`."""
    return (
        _are_created_consecutively(last, record)
        and (last.stream, last.created_before) == (record.stream, record.created_before)
        and not _is_awaited(last)
    )


def _is_awaited(record: EventRecord) -> bool:
    """Return whether the host waited on the record, or it completed immediately."""
    return record.waited_on or record.completed_at_once


def _pair_by_event_wait(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Pair each record that the host waits on with an open start. Other records become starts."""
    fences = _find_fences(log)
    ordering = {record.event for record in records if record.orders_a_stream}
    starts = _OpenStarts({record.event for record in records if record.waited_on})
    for record, following in zip(records, [*records[1:], None], strict=False):
        if record.waited_on:
            start, evidence = starts.close_for_wait(record, following), PairingEvidence.WAITED_ON
        elif record.completed_at_once and record.event not in ordering and can_start_timer(record):
            start, evidence = starts.close_for_sync(record, following), PairingEvidence.STREAM_ORDER
        else:
            start = None
        if start:
            yield EventPair(start, record, evidence)
        elif can_start_timer(record) and record.event not in fences:
            starts.add_start(record)


class _OpenStarts:
    """The records that may yet turn out to start a timer, oldest first."""

    def __init__(self, stops: set[int]) -> None:
        self._stops = stops
        """The ids of the events that the host ever waits on."""
        self._open: list[EventRecord] = []
        self._last_start: dict[int, EventRecord] = {}
        """For the id of each stop, the start that it had last time."""

    def add_start(self, record: EventRecord) -> None:
        """Append `record`, dropping the oldest starts beyond `MAX_OPEN_RECORDS`."""
        self._open = [*self._open[-MAX_OPEN_RECORDS:], record]

    def close_for_wait(
        self, stop: EventRecord, following: EventRecord | None
    ) -> EventRecord | None:
        """Return and close the start of a `stop` on which the host synchronized."""
        if start := self._choose_start(stop, following):
            return self._close_start(start, stop)
        # A stop that is recorded again against the same start gives a running total.
        earlier = self._last_start.get(stop.event)
        return earlier if earlier and _is_start_valid(earlier, stop) else None

    def close_for_sync(
        self, stop: EventRecord, following: EventRecord | None
    ) -> EventRecord | None:
        """Return and close the start of a `stop` that a stream or device synchronization
        followed.
        """
        start = self._choose_start(stop, following)
        if start and start.stream == stop.stream and has_work_between(start, stop):
            return self._close_start(start, stop)
        return None

    def _close_start(self, start: EventRecord, stop: EventRecord) -> EventRecord:
        self._open = close_start(self._open, start, self._stops)
        self._last_start[stop.event] = start
        return start

    def _choose_start(self, stop: EventRecord, following: EventRecord | None) -> EventRecord | None:
        """Return the open start that pairs with `stop`, preferring a repeated one, or None."""
        if not (candidates := self._find_candidates(stop)):
            return None
        start = self._find_repeated_start(candidates, stop) or self._choose_new_start(
            candidates, stop
        )
        return None if _is_start_of_next_pair(start, stop, following) else start

    def _find_candidates(self, stop: EventRecord) -> list[EventRecord]:
        """Return the open records on the stop's stream, or else those of its thread."""
        possible = [
            record
            for record in self._open
            if record.event != stop.event
            and _is_start_valid(record, stop)
            and not are_copy_fences(record, stop)
            # A start may also fork other streams, or be waited on. But so are events that time
            # nothing, and only their ids tell the two apart.
            and (
                _are_created_consecutively(record, stop)
                or not (record.orders_a_stream or record.waited_on)
            )
        ]
        same_stream = [record for record in possible if record.stream == stop.stream]
        return same_stream or [record for record in possible if record.thread == stop.thread]

    def _find_repeated_start(
        self, candidates: list[EventRecord], stop: EventRecord
    ) -> EventRecord | None:
        """Return the record of the start event that this stop had last time, as in a loop."""
        last = self._last_start.get(stop.event)
        return last and next((r for r in reversed(candidates) if r.event == last.event), None)

    def _choose_new_start(self, candidates: list[EventRecord], stop: EventRecord) -> EventRecord:
        """Choose the event created just before the stop, if the records between them allow it.

        IDs are no evidence if events are created as they are recorded, or come from two arrays.
        """
        by_order = choose_start_by_order(candidates, stop)
        partner = next(
            (r for r in reversed(candidates) if _are_created_consecutively(r, stop)), None
        )
        if not partner or by_order is not candidates[-1] or stop.just_created:
            return by_order
        between = candidates[candidates.index(partner) + 1 :]
        nested = len(between) % 2 == 0
        overlapping = all(record.event + 1 in self._stops for record in between) or (
            len(candidates) <= 3 and all(has_work_between(*two) for two in pairwise(candidates[1:]))
        )
        return partner if nested or overlapping else by_order


def _is_start_of_next_pair(
    start: EventRecord, record: EventRecord, following: EventRecord | None
) -> bool:
    """Return True if `record` looks like a stop, but was created together with `following`."""
    return bool(
        following
        and following.waited_on
        and _are_created_consecutively(record, following)
        and not _are_created_consecutively(start, record)
        and not following.just_created
        and record.launches_before_wait == record.launches_before
        and has_work_between(record, following)
    )


def _pair_in_stream_order(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Pair the remaining records like brackets, on each stream."""
    ordering = {record.event for record in log.records if record.orders_a_stream} | _find_fences(
        log
    )
    by_stream: defaultdict[int, list[EventRecord]] = defaultdict(list)
    for record in records:
        if record.event not in ordering and not record.waited_on:
            by_stream[record.stream].append(record)
    for stream_records in by_stream.values():
        starts: list[EventRecord] = []
        for record, following in zip(stream_records, [*stream_records[1:], None], strict=True):
            starts = [start for start in starts[-MAX_OPEN_RECORDS:] if start.event != record.event]
            if following and any(start.event == following.event for start in starts):
                following = None  # The loop begins again there.
            if starts and not is_second_start(starts[-1], record, following):
                start = starts.pop()
                if has_work_between(start, record) or starts or log.timing_events_created >= 2:
                    yield EventPair(start, record, PairingEvidence.STREAM_ORDER)
            elif can_start_timer(record):
                starts.append(record)


_PASSES_WITH_IDS = (_pair_by_queries, _pair_laps, _pair_by_event_wait, _pair_in_stream_order)


def _pair_by_thread_wait(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Without event IDs, pair each record that the host waits on with an open one of its thread."""
    open_records: list[EventRecord] = []
    for record in records:
        if record.waited_on and (candidates := _find_thread_candidates(open_records, record)):
            start = choose_start_by_order(candidates, record)
            open_records = close_start(open_records, start, stops=())
            yield EventPair(start, record, PairingEvidence.WAITED_ON)
        elif can_start_timer(record):
            open_records = [*open_records[-MAX_OPEN_RECORDS:], record]


def _find_thread_candidates(
    open_records: Sequence[EventRecord], stop: EventRecord
) -> list[EventRecord]:
    """Return the open records of `stop`'s thread, except stream and copy fences."""
    return [
        record
        for record in open_records
        if record.thread == stop.thread
        and not record.orders_a_stream
        and not are_copy_fences(record, stop)
    ]


def _pair_in_call_order(records: Sequence[EventRecord], log: EventLog) -> Iterator[EventPair]:
    """Pair the remaining records in each thread's call order, if there is other evidence of
    timing.
    """
    all_count = _uses_events_only_to_time(log)
    by_thread: defaultdict[int, list[EventRecord]] = defaultdict(list)
    for record in records:
        if not record.orders_a_stream and (all_count or record.queried_when_complete):
            by_thread[record.thread].append(record)
    for thread_records in by_thread.values():
        starts: list[EventRecord] = []
        for record, following in zip(thread_records, [*thread_records[1:], None], strict=True):
            if starts and not is_second_start(starts[-1], record, following):
                start = starts.pop()
                if has_work_between(start, record) or starts or log.timing_events_created >= 2:
                    yield EventPair(start, record, PairingEvidence.STREAM_ORDER)
            elif can_start_timer(record):
                starts.append(record)


def _uses_events_only_to_time(log: EventLog) -> bool:
    seen_to_time = log.timing_events_created >= 2 or bool(log.reads)
    only_waits = any(r.waited_on for r in log.records) and not any(r.polled for r in log.records)
    return (seen_to_time or only_waits) and not log.stream_waits


_PASSES_WITHOUT_IDS = (_pair_by_thread_wait, _pair_in_call_order)


def find_pairs(log: EventLog) -> list[EventPair]:
    """Return one process's timers, and with `proof` None, the pairs that only resemble timers."""
    passes = _PASSES_WITH_IDS if log.has_ids else _PASSES_WITHOUT_IDS
    unpaired = _remove_markers(log) if log.has_ids else log.records
    pairs: list[EventPair] = []
    for find in passes:
        new_pairs = list(find(unpaired, log))
        taken = {record for pair in new_pairs for record in (pair.start, pair.stop)}
        pairs += new_pairs
        unpaired = [record for record in unpaired if record not in taken]
    return assign_proofs(pairs, log)
