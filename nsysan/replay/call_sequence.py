"""The calls that order a run's work, and the handoffs between the threads that make them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.profile import ColumnSelection
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import find_calls_during, get_host_calls, match_names
from nsysan.model.host.waits import WAITS, WaitTarget, classify_call_waits, get_call_arguments
from nsysan.model.intervals import Indices, Intervals, Mask, Times, get_bounds, iter_groups
from nsysan.model.view import View, get_operations


class CallAction(IntEnum):
    NOTHING = 0
    LAUNCH = auto()
    BLOCKING = auto()
    """A copy, or a launch, that returns once its operation has ended."""
    RECORD = auto()
    STREAM_WAIT = auto()
    EVENT_SYNC = auto()
    STREAM_SYNC = auto()
    DEVICE_SYNC = auto()
    POLL = auto()
    """A run of queries, which waits for whatever ends during it."""
    STEP_END = auto()
    UNSEEN_LAUNCH = auto()
    """Stands for the launch of an operation that has no call in the profile."""


_ACTION_PATTERNS = {
    CallAction.RECORD: r"^cu(?:da)?EventRecord",
    CallAction.STREAM_WAIT: r"^cu(?:da)?StreamWaitEvent",
    CallAction.POLL: r"^cu(?:da)?(?:Event|Stream)Query",
}
_WAIT_ACTIONS = {
    WaitTarget.EVENT: CallAction.EVENT_SYNC,
    WaitTarget.STREAM: CallAction.STREAM_SYNC,
    WaitTarget.DEVICE: CallAction.DEVICE_SYNC,
}
_MIN_POLL_COUNT = 5
"""Allocators and timers query a few events in a row, and wait for none."""
_MIN_BLOCKING_KERNEL_NS = 15_000
"""A shorter kernel can end before a launch returns that did not wait for it."""
_SAMPLE_SIZE, _MIN_BLOCKED_COUNT, _MIN_BLOCKED_SHARE = 20_000, 10, 0.9
REPLAY_COLUMNS: ColumnSelection = {**WAITS, "kernels": ("grid_x", "grid_y", "grid_z")}
"""The columns that a replay reads. Rules compare its steps by their grids."""


class CallRecord(NamedTuple):
    start_ns: int
    end_ns: int
    action: CallAction
    thread: int
    call: int
    stream: int = NONE
    event: int = NONE
    rows: Sequence[int] = ()
    """The operations that it launched, by start. For a step's end, the step."""


@memoize
def has_blocking_launches(view: View) -> bool:
    """Return True if launches return only after their kernels, as with CUDA_LAUNCH_BLOCKING=1."""
    work = get_operations(view)
    work = work.iloc[:: max(len(work) // _SAMPLE_SIZE, 1)]
    starts, ends = get_bounds(work)
    long = (
        (work["kind"] == OperationKind.KERNEL)
        & (work["call"] != NONE)
        & (ends - starts > _MIN_BLOCKING_KERNEL_NS)
    )
    return bool(
        long.sum() >= _MIN_BLOCKED_COUNT
        and (work["call_end_ns"] >= ends)[long].mean() > _MIN_BLOCKED_SHARE
    )


def build_call_sequence(
    view: View, steps: pd.DataFrame, rows: Indices, moments: Sequence[CallRecord] = ()
) -> list[CallRecord]:
    """Return the calls of the consecutive `steps` in time order. `rows` are their operations."""
    work, calls = get_operations(view).iloc[rows], get_host_calls(view.profile)
    launched: defaultdict[int, list[int]] = defaultdict(list)
    for row, call in zip(rows.tolist(), work["call"].tolist(), strict=True):
        launched[call].append(row)
    unseen = launched.pop(NONE, [])
    first_ns, last_ns = steps["host_from_ns"].min(), steps["host_end_ns"].max()
    call_rows = find_calls_during(view.profile, first_ns, last_ns - 1)
    call_rows = call_rows[get_bounds(calls)[0][call_rows] >= first_ns]
    threads = np.union1d(work["thread"], steps["thread"])
    call_rows = call_rows[np.isin(calls["thread"].to_numpy()[call_rows], threads)]
    call_rows = np.union1d(call_rows, np.array(list(launched), np.intp))
    records = list(_merge_nested_calls(_iter_call_records(view, call_rows, launched)))
    records += _iter_step_ends(steps, records)
    records += [*_iter_unrecorded_launches(work, rows, unseen), *moments]
    return sorted(
        records, key=lambda record: (record.start_ns, record.action != CallAction.STEP_END)
    )


def _iter_call_records(
    view: View, call_rows: Indices, launched: Mapping[int, list[int]]
) -> Iterator[CallRecord]:
    """Yield the calls that launch, record or wait, by thread and then by start."""
    calls = get_host_calls(view.profile).iloc[call_rows]
    actions = np.zeros(len(calls), np.int8)
    for action, pattern in _ACTION_PATTERNS.items():
        actions[match_names(calls, pattern)] = action
    waits = classify_call_waits(view.profile)[call_rows]
    for wait, action in _WAIT_ACTIONS.items():
        actions[waits == wait] = action
    launches = np.isin(call_rows, list(launched))
    actions[launches] = CallAction.LAUNCH
    actions[launches & ((waits == WaitTarget.COPY) | has_blocking_launches(view))] = (
        CallAction.BLOCKING
    )
    streams, events = get_call_arguments(view.profile, call_rows)
    starts, ends = get_bounds(calls)
    threads = calls["thread"].to_numpy()
    order = np.lexsort((-ends, starts, threads))
    columns = (starts, ends, actions, threads, call_rows, streams, events)
    table = zip(
        *(column[order[actions[order] != CallAction.NOTHING]].tolist() for column in columns),
        strict=True,
    )
    records = (CallRecord._make((*row, launched.get(row[4], ()))) for row in table)
    for (action, _), group in groupby(records, lambda record: (record.action, record.thread)):
        run = list(group)
        if action != CallAction.POLL:
            yield from run
        elif len(run) >= _MIN_POLL_COUNT:
            yield run[0]._replace(end_ns=run[-1].end_ns)


def _merge_nested_calls(records: Iterable[CallRecord]) -> Iterator[CallRecord]:
    """Merge each driver call into the runtime call around it."""
    outer = None
    for record in records:
        if outer and outer.thread == record.thread and record.start_ns < outer.end_ns:
            action = outer.action if outer.rows or not record.rows else record.action
            outer = outer._replace(action=action, rows=sorted([*outer.rows, *record.rows]))
        else:
            yield from [outer] if outer else ()
            outer = record
    yield from [outer] if outer else ()


def _iter_step_ends(steps: pd.DataFrame, records: Sequence[CallRecord]) -> Iterator[CallRecord]:
    """Yield a record for each step's end. A step that ends during a call ends with that call."""
    keys = [(record.thread, record.start_ns) for record in records]
    for step, thread, end_ns in zip(
        steps.index, steps["thread"], steps["host_end_ns"], strict=True
    ):
        at = bisect_left(keys, (thread, end_ns)) - 1
        if at >= 0 and records[at].thread == thread:
            end_ns = max(end_ns, records[at].end_ns)
        yield CallRecord(end_ns, end_ns, CallAction.STEP_END, thread, NONE, rows=[step])


def is_migration(work: pd.DataFrame) -> Mask:
    """Return a mask of the managed-memory migrations, which have no call and are not replayed."""
    unlaunched = (work["call"] == NONE) & (work["kind"] == OperationKind.TRANSFER)
    return unlaunched.to_numpy() & match_names(work, "Unified")


def _iter_unrecorded_launches(
    work: pd.DataFrame, rows: Indices, unseen: Sequence[int]
) -> Iterator[CallRecord]:
    """Yield a launch for each operation without one: before it started, and before later
    launches.
    """
    if not unseen:
        return
    missing = np.isin(rows, unseen)
    times = pd.Series(np.where(missing, work["start_ns"], work["call_start_ns"] - 1)[::-1])
    latest = np.asarray(times.groupby(work["stream"].to_numpy()[::-1]).cummin(), np.int64)[::-1]
    missing &= ~is_migration(work)
    for row, time_ns in zip(rows[missing].tolist(), latest[missing].tolist(), strict=True):
        yield CallRecord(time_ns, time_ns, CallAction.UNSEEN_LAUNCH, NONE, NONE, rows=[row])


_MIN_FILL_SHARE = 0.5
_MAX_THREADS = 64


@dataclass(frozen=True)
class ThreadHandoffs:
    follows: Mapping[int, int]
    """For a call after a pause, the other thread's call that it waited for."""
    helpers: frozenset[int]
    """The threads that the main one waited for."""


def find_thread_handoffs(
    records: Sequence[CallRecord], lanes: Indices, main: int, in_os: Intervals | None
) -> ThreadHandoffs:
    """Infer which calls waited for another thread, which CUDA does not record.

    The `main` thread waited for another if that one's calls began after its own, filled most of its
    pause, and were not already under way. Any other thread is assumed to be driven by `main`.
    `lanes` has each call's thread, and `in_os` when `main` was in OS calls, if they were traced.
    """
    starts = np.array([resumed.start_ns for resumed in records], np.int64)
    ends = np.array([resumed.end_ns for resumed in records], np.int64)
    by_lane = dict(iter_groups(lanes))
    by_lane.pop(NONE, None)
    main_calls = by_lane.pop(main, np.arange(0))
    follows: dict[int, int] = {}
    helpers = set()
    for lane in sorted(by_lane, key=lambda lane: -len(by_lane[lane]))[:_MAX_THREADS]:
        other = by_lane[lane]
        resumed, first, last, fills = _find_filled_pauses(main_calls, other, starts, ends)
        # The other thread was quiet until then if its call before lies before our last one.
        earlier = other[np.maximum(np.searchsorted(other, first) - 1, 0)]
        main_earlier = main_calls[np.maximum(np.searchsorted(main_calls, resumed) - 2, 0)]
        waited = fills & (
            first > main_calls[np.maximum(np.searchsorted(main_calls, resumed) - 1, 0)]
        )
        waited &= (earlier == first) | (earlier < main_earlier)
        if in_os is not None:
            waited &= in_os.measure_overlap(starts[first], ends[last]) >= _MIN_FILL_SHARE * (
                ends[last] - starts[first]
            )
        for later, before in zip(resumed[waited].tolist(), last[waited].tolist(), strict=True):
            follows[later] = max(before, follows.get(later, before))
        helpers.update([lane] if waited.any() else [])
        called_on = first[waited]
        resumed, _, last, fills = _find_filled_pauses(other, main_calls, starts, ends)
        driven = fills | np.isin(resumed, called_on) | (resumed == other[0])
        follows.update(zip(resumed[driven].tolist(), last[driven].tolist(), strict=True))
    return ThreadHandoffs(follows, frozenset(helpers))


def _find_filled_pauses(
    calls: Indices, other: Indices, starts: Times, ends: Times
) -> tuple[Indices, Indices, Indices, Mask]:
    """Return the `calls` that follow a pause in which calls of `other` end.

    With each come the first and last of those, and whether they fill most of the pause. The first
    can have begun before the pause.
    """
    since = concatenate(starts[0], ends[calls[:-1]])[: len(calls)]
    first = np.searchsorted(ends[other], since, "right")
    last = np.searchsorted(ends[other], starts[calls], "right") - 1
    holds = first <= last
    resumed, first, last = calls[holds], other[first[holds]], other[last[holds]]
    since = since[holds]
    fills = ends[last] - np.maximum(starts[first], since) >= _MIN_FILL_SHARE * (
        starts[resumed] - since
    )
    earlier = last < resumed
    return resumed[earlier], first[earlier], last[earlier], fills[earlier]
