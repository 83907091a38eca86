"""Joins the CUDA calls that use events to the events and streams that they refer to."""

from collections.abc import Iterator, Mapping
from enum import IntEnum, StrEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, is_ascending, iter_batches, sort_rows_by, to_numpy
from nsysan.model.host.calls import get_host_calls, get_launched_operations, match_names
from nsysan.model.host.threads import get_thread_table
from nsysan.model.host.waits import WaitTarget, classify_call_waits, match_event_calls
from nsysan.model.intervals import Indices, get_bounds, iter_groups


class EventAction(IntEnum):
    """The effect of a CUDA call on events."""

    RECORD = 0
    WAIT_FOR_EVENT = 1
    ORDER_STREAM = 2
    QUERY = 3
    CREATE = 4
    READ_TIMER = 5
    SYNCHRONIZE = 6
    BLOCKING_COPY = 7


CALL_NAMES: Mapping[EventAction, str] = {
    EventAction.RECORD: r"^cu(?:da)?EventRecord",
    EventAction.WAIT_FOR_EVENT: r"^cu(?:da)?EventSynchronize",
    EventAction.ORDER_STREAM: r"^cu(?:da)?StreamWaitEvent",
    EventAction.QUERY: r"^cu(?:da)?EventQuery",
    EventAction.CREATE: r"^cu(?:da)?EventCreate",
    EventAction.READ_TIMER: r"^cu(?:da)?EventElapsedTime",
    EventAction.SYNCHRONIZE: r"(?:Stream|Device|Ctx|Thread)Synchronize",
}
_ASYNC_COPY = r"^cu(?:da)?Memcpy.*Async"
# Only this call is known to make an event that keeps time: the others take flags.
_CREATES_TIMING_EVENT = r"^cudaEventCreate$"


class EventCall(NamedTuple):
    action: EventAction
    row: int
    previous_row: int
    """The thread's call before this one, of any kind."""
    thread: int
    start_ns: int
    end_ns: int
    launches_before: int
    follows_copy: bool
    follows_create: bool
    return_value: int
    event: int
    stream: int
    timestamp_ns: int | None


class StreamKind(StrEnum):
    DEFAULT = auto()
    """The legacy default stream."""
    BLOCKING = auto()
    NON_BLOCKING = auto()


def read_stream_kinds(profile: Profile, pid: int) -> dict[int, StreamKind]:
    """Return the kind of each of a process's streams, where the profile records it."""
    return {
        stream: StreamKind(kind)
        for stream, kind in read_by_stream(profile, "streams", "kind", pid).items()
    }


def read_by_stream(profile: Profile, frame: str, column: str, pid: int) -> dict[int, Any]:
    """Map each stream of process `pid` to its last distinct non-null `column` value."""
    listed = profile.frame(frame, "pid", "stream", column).dropna().drop_duplicates()
    listed = listed[to_numpy(listed["pid"]) == pid]
    return dict(zip(listed["stream"].tolist(), listed[column].tolist(), strict=True))


def _find_previous_calls(profile: Profile) -> NDArray[np.int32]:
    """Return, for each API call, the row of its thread's previous call, or NONE."""
    calls = get_host_calls(profile)
    threads, starts = calls["thread"].to_numpy(), get_bounds(calls)[0]
    order = None if is_ascending(starts) else np.argsort(starts, kind="stable")
    previous = np.full(len(calls), NONE, np.int32)
    latest = np.full(len(get_thread_table(profile)) + 1, NONE)
    for batch in iter_batches(len(calls)):
        rows = np.arange(*batch.indices(len(calls))) if order is None else order[batch]
        rows = sort_rows_by(threads, rows)
        batch_threads = threads[rows]
        opens, closes = (
            np.diff(batch_threads, prepend=NONE - 1) != 0,
            np.diff(batch_threads, append=NONE - 1) != 0,
        )
        previous[rows] = np.where(opens, latest[batch_threads], np.roll(rows, 1))
        latest[batch_threads[closes]] = rows[closes]
    return previous


class EventCalls:
    """Joins the rows of `get_host_calls` to the tables that name their events and streams."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        calls = get_host_calls(profile)
        self._starts, self._ends = get_bounds(calls)
        self._threads = calls["thread"].to_numpy()
        # In these, an extra last element is the value for index NONE.
        self._actions = np.full(len(calls) + 1, NONE, np.int8)
        for action, pattern in CALL_NAMES.items():
            self._actions[:-1][match_names(calls, pattern)] = action
        self._actions[:-1][classify_call_waits(profile) == WaitTarget.COPY] = (
            EventAction.BLOCKING_COPY
        )
        self._is_copy = concatenate(match_names(calls, _ASYNC_COPY), False)
        self._keeps_time = match_names(calls, _CREATES_TIMING_EVENT)
        self._previous = _find_previous_calls(profile)
        self._recorded, self._awaited = self._read_ids("events"), self._read_ids("syncs")
        work = get_launched_operations(profile)
        copies = work[self._actions[work["call"].to_numpy()] == EventAction.BLOCKING_COPY]
        on_streams = zip(copies["call"].tolist(), copies["stream"].tolist(), strict=True)
        self._awaited |= {call: (NONE, stream, None) for call, stream in on_streams}
        self._returned = to_numpy(
            profile.frame("api_calls", "return_value")["return_value"], np.int32
        )

    def _read_ids(self, frame: str) -> dict[int, tuple[int, int, int | None]]:
        """Map each call's row to the event, stream and device timestamp that `frame` gives
        for it.
        """
        rows = self._profile.frame(frame, "event_id", "stream")
        calls = match_event_calls(self._profile)[frame]
        stamps = [None] * len(rows)
        if frame == "events":
            column = self._profile.frame(frame, "timestamp_ns")["timestamp_ns"]
            stamps = column.astype(object).where(column.notna(), None).tolist()
        events, streams = to_numpy(rows["event_id"]).tolist(), to_numpy(rows["stream"]).tolist()
        return dict(zip(calls.tolist(), zip(events, streams, stamps, strict=True), strict=True))

    def group_by_process(self) -> Iterator[tuple[int, Indices]]:
        """Yield (pid, rows of its event-related calls in start order)."""
        rows = np.flatnonzero(self._actions != NONE)
        rows = rows[np.argsort(self._starts[rows], kind="stable")]
        for pid, indices in iter_groups(get_thread_table(self._profile).pids[self._threads[rows]]):
            yield pid, rows[indices]

    def has_event_ids(self, rows: Indices) -> bool:
        """Return whether any of the calls at `rows` has recorded event arguments."""
        return any(row in self._recorded for row in rows.tolist())

    def find_timing_events(self, rows: Indices) -> tuple[int, frozenset[int]]:
        """Return the number of timing-enabled events, and their IDs. IDs count creations from 1."""
        keeps_time = self._keeps_time[rows[self._actions[rows] == EventAction.CREATE]]
        used = {self._recorded.get(row, (NONE,))[0] for row in rows.tolist()} - {NONE}
        if max(used, default=0) <= len(keeps_time):
            known = frozenset((np.flatnonzero(keeps_time) + 1).tolist())
        else:  # Some were made before the capture began, so creation order and IDs do not match.
            known = frozenset(used if len(keeps_time) > 1 and keeps_time.all() else ())
        return int(keeps_time.sum()), known

    def iter_calls(self, pid: int, rows: Indices) -> Iterator[EventCall]:
        work = get_launched_operations(self._profile)
        in_process = (work["pid"].to_numpy() == pid) & (work["call"].to_numpy() != NONE)
        launch_times = work["call_start_ns"].to_numpy()[in_process]
        launch_times.sort(kind="stable")
        previous = self._previous[rows]
        follows_create = self._actions[previous] == EventAction.CREATE
        columns = (
            self._actions[rows],
            rows,
            previous,
            self._threads[rows],
            self._starts[rows],
            self._ends[rows],
            np.searchsorted(launch_times, self._starts[rows]),
            self._is_copy[np.where(follows_create, self._previous[previous], previous)],
            follows_create,
            self._returned[rows],
        )
        actions = list(EventAction)
        for action, row, *values in zip(*(column.tolist() for column in columns), strict=True):
            ids = self._recorded if action == EventAction.RECORD else self._awaited
            yield EventCall._make(
                (actions[action], row, *values, *ids.get(row, (NONE, NONE, None)))
            )
