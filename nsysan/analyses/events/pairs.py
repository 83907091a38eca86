"""Pairs of event records, shared pairing heuristics, and the proof that a pair is a timer."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from nsysan.model.events.log import EventLog, EventRecord

MAX_OPEN_RECORDS = 256
"""Limits the search for a stop's start, which keeps pairing linear."""


class PairingEvidence(StrEnum):
    """The reason for which two records were paired, strongest first."""

    READ_TOGETHER = auto()
    """Both were queried back to back, once they had finished."""
    LAPS = auto()
    """They are adjacent in a chain of events that times consecutive phases."""
    WAITED_ON = auto()
    """The host synchronized on the stop."""
    STREAM_ORDER = auto()
    """They follow each other on one stream."""


class TimerProof(StrEnum):
    """The reason for which a pair counts as a timer, strongest first."""

    READ = auto()
    """`cudaEventElapsedTime` was called, or the two queries that PyTorch makes before it."""
    TIMING_EVENTS = auto()
    """Both events came from `cudaEventCreate`. Libraries that only order work turn timing off."""
    WAITED_AT_ONCE = auto()
    """One thread recorded the start, launched work, recorded the stop and waited for it."""
    NO_OTHER_USE = auto()
    """Nothing else explains the process's events."""


@dataclass(frozen=True)
class EventPair:
    start: EventRecord
    stop: EventRecord
    evidence: PairingEvidence
    proof: TimerProof | None = None
    not_ready: bool = False
    """The program read the timer before the stop had happened, and got no time."""

    @property
    def waited(self) -> bool:
        """Whether the stop is known to have happened by the time that the timer was read."""
        stop = self.stop
        sure = self.proof is TimerProof.READ or stop.covered or stop.waited_on or stop.polled
        return sure and not self.not_ready


def has_work_between(first: EventRecord, second: EventRecord) -> bool:
    return second.launches_before > first.launches_before


def is_fence(record: EventRecord) -> bool:
    """Return True if the host waited on `record` only after more launches, as it never does on a
    start.
    """
    return record.waited_on and record.launches_before_wait > record.launches_before


def can_start_timer(record: EventRecord) -> bool:
    """Return whether `record` is neither a fence nor a polled guard of a copy's buffer."""
    guards_a_buffer = record.follows_copy and record.polled
    return not guards_a_buffer and not is_fence(record)


def are_copy_fences(first: EventRecord, second: EventRecord) -> bool:
    """Return True if both records only mark the completion of copies."""
    return first.follows_copy and first.waited_on and second.follows_copy


def is_second_start(start: EventRecord, record: EventRecord, following: EventRecord | None) -> bool:
    """Return True if, in the order `start, record, work, following`, `record` starts
    another timer.
    """
    return bool(
        following and not has_work_between(start, record) and has_work_between(record, following)
    )


def choose_start_by_order(candidates: Sequence[EventRecord], stop: EventRecord) -> EventRecord:
    """Choose the latest open record, or the first if it encloses the others as nested timers."""
    first, last = candidates[0], candidates[-1]
    if len(candidates) >= 3 and len(candidates) % 2:
        inner = zip(candidates[1::2], candidates[2::2], strict=True)
        back_to_back = not has_work_between(first, candidates[1]) or not has_work_between(
            last, stop
        )
        if back_to_back and all(has_work_between(*pair) for pair in inner):
            return first
    return last


def close_start(
    open_records: list[EventRecord], start: EventRecord, stops: Container[int]
) -> list[EventRecord]:
    """Return `open_records` without `start`, and without neighbors that pair among themselves.

    A later pass pairs those. `stops` holds the IDs of the events that the host waits on: a record
    of the event created just before one of them is its start, and stays open.
    """
    position = open_records.index(start)
    before, inside = (
        [r for r in part if r.stream == start.stream and not r.orders_a_stream]
        for part in (open_records[:position], open_records[position + 1 :])
    )
    closed = {start}
    if len(inside) % 2 == 0 and not any(record.event + 1 in stops for record in inside):
        closed.update(inside)
    if before and len(before) % 2 == 0 and not has_work_between(before[-1], start):
        closed.update(before)
    return [record for record in open_records if record not in closed]


_MIN_IMMEDIATE_WAIT_SHARE = 0.8
"""Without event IDs, an immediate wait is proof only if this share of stops have one."""


def assign_proofs(pairs: Sequence[EventPair], log: EventLog) -> list[EventPair]:
    """Return `pairs`, each with the proof that it is a timer, if there is one.

    Frameworks record many events to order streams and guard buffers, and some form pairs by chance.
    """
    only_times = not any(r.orders_a_stream or r.polled or r.waited_elsewhere for r in log.records)
    waits = [_is_waited_immediately(pair) for pair in pairs if pair.stop.waited_on]
    trusts_waits = log.has_ids or sum(waits) >= _MIN_IMMEDIATE_WAIT_SHARE * len(waits)

    def find_proof(pair: EventPair) -> TimerProof | None:
        start, stop = pair.start, pair.stop
        if pair.evidence is PairingEvidence.READ_TOGETHER or stop.queried_when_complete:
            return TimerProof.READ
        if {start.event, stop.event} <= log.timing_events or (
            not log.has_ids and log.timing_events_created > 1 and stop.waited_at_once
        ):
            return TimerProof.TIMING_EVENTS
        if trusts_waits and _is_waited_immediately(pair):
            return TimerProof.WAITED_AT_ONCE
        return TimerProof.NO_OTHER_USE if only_times else None

    proven = [replace(pair, proof=find_proof(pair)) for pair in pairs]
    return _match_reads(proven, log) if log.reads else proven


def _is_waited_immediately(pair: EventPair) -> bool:
    """Return whether the pair encloses work, is awaited at once and has no other use."""
    start, stop = pair.start, pair.stop
    other_use = start.polled or stop.orders_a_stream
    other_use |= start.orders_a_stream and start.event + 1 != stop.event
    at_once = stop.waited_at_once and start.thread == stop.thread
    return at_once and has_work_between(start, stop) and not other_use


def _match_reads(pairs: list[EventPair], log: EventLog) -> list[EventPair]:
    """Keep a proof only for the pairs that a `cudaEventElapsedTime` call read.

    A read does not name its events. A successful one takes the oldest unread pair that had other
    proof, or else the newest. A premature one takes the newest, and may be retried.
    """
    pairs = sorted(pairs, key=lambda pair: pair.stop.start_ns)
    matched = [replace(pair, proof=None) for pair in pairs]
    likely: list[int] = []
    others: list[int] = []
    seen = 0
    for read in log.reads:
        while seen < len(pairs) and pairs[seen].stop.start_ns < read.time_ns:
            (likely if pairs[seen].proof else others).append(seen)
            seen += 1
        for unread, index in ((likely, 0 if read.ready else -1), (others, -1)):
            while unread and _is_replaced(pairs[unread[index]], read.time_ns):
                unread.pop(index)
            if unread:
                number = unread.pop(index) if read.ready else unread[index]
                matched[number] = replace(
                    pairs[number], proof=TimerProof.READ, not_ready=not read.ready
                )
                break
    return matched


def _is_replaced(pair: EventPair, time_ns: int) -> bool:
    """Return whether the stop event was recorded again before `time_ns`."""
    return pair.stop.replaced_ns is not None and pair.stop.replaced_ns < time_ns
