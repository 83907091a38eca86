"""Which CUDA calls block the host until GPU work ends, and which work waits for host callbacks.

A call's name is not enough. An asynchronous copy to pageable memory blocks, and a plain
`cudaMemcpy` within the GPU does not.
"""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize, persist
from nscommon.profile import ColumnSelection, Profile
from nsysan.importers.vocabulary import JAX_WAIT_PATTERN
from nsysan.model.arrays import NONE, map_batches, pack_keys, to_numpy
from nsysan.model.gpu.operations import OperationKind, compute_busy_intervals
from nsysan.model.host.calls import (
    CallKind,
    find_calls,
    get_host_calls,
    get_launched_operations,
    match_names,
)
from nsysan.model.host.states import get_host_states
from nsysan.model.host.threads import get_host_lanes, get_thread_table
from nsysan.model.intervals import Indices, Intervals, Mask, Times, get_bounds


class WaitTarget(IntEnum):
    """What must have ended before a call returns."""

    NOTHING = 0
    DEVICE = 1
    """All that the process has queued on the GPU."""
    STREAM = 2
    """One stream's work. The legacy default stream also waits for the blocking streams."""
    EVENT = 3
    COPY = 4
    """Its own copy, and so the work ahead of that on its stream."""


_FREE_PATTERN = r"^cu(?:da)?(?:Mem)?Free(?!.*Async)"
_WAIT_PATTERNS: Mapping[WaitTarget, str] = {
    WaitTarget.DEVICE: rf"(?:Device|Ctx|Thread)Synchronize|{_FREE_PATTERN}|{JAX_WAIT_PATTERN}",
    WaitTarget.STREAM: r"^cu(?:da)?StreamSynchronize",
    WaitTarget.EVENT: r"^cu(?:da)?EventSynchronize",
    WaitTarget.COPY: r"^cu(?:da)?Memcpy(?!.*Async|Peer|3DPeer|[DA]to[DA])",
}
_COPIES = ("direction", "source_memory", "destination_memory")
_IDS = ("pid", "correlation_id", "event_id", "stream")
WAITS: ColumnSelection = {"transfers": _COPIES, "events": _IDS, "syncs": _IDS}


@persist
def classify_call_waits(profile: Profile) -> NDArray[np.int8]:
    """Return the `WaitTarget` of each host call, whether or not any work was still pending."""
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    waits = np.zeros(len(calls), np.int8)
    for wait, pattern in _WAIT_PATTERNS.items():
        waits[match_names(calls, pattern)] = wait
    is_transfer = work["kind"].to_numpy() == OperationKind.TRANSFER
    rows = np.flatnonzero(is_transfer & (work["call"].to_numpy() != NONE))
    rows = rows[match_names(calls, r"^cu(?:da)?Memcpy")[work["call"].to_numpy()[rows]]]
    call = work["call"].to_numpy()[rows]
    copies = profile.frame("transfers", *_COPIES)
    copies = copies.iloc[work["row"].to_numpy()[rows] - (len(work) - len(copies))]
    within_gpus = copies["direction"].isin(["Device-to-Device", "Peer-to-Peer"]).to_numpy()
    to_pageable = (copies["destination_memory"] == "pageable").to_numpy()
    # Pageable input goes through a staging buffer, and blocks the host only if it does not fit.
    # Where the profile does not record the kind of memory, the times decide in the same way.
    staged = ((copies["source_memory"] == "pageable") | copies["source_memory"].isna()).to_numpy()
    if staged.any():
        waits[call[staged & _mark_blocking_copies(work, rows)]] = WaitTarget.COPY
    waits[call[to_pageable]] = WaitTarget.COPY
    waits[call[within_gpus]] = WaitTarget.NOTHING
    return waits


def _mark_blocking_copies(work: pd.DataFrame, rows: Indices) -> Mask:
    """Return a mask of the copies that, with the work ahead of them, filled most of their call."""
    starts, ends = get_bounds(work)
    ahead = pd.Series(ends).groupby(pack_keys(work["pid"], work["stream"])).shift(fill_value=0)
    called, returned = (work[c].to_numpy()[rows] for c in ("call_start_ns", "call_end_ns"))
    queued_ns = np.clip(ahead.to_numpy()[rows], called, returned) - called
    copying_ns = np.minimum(ends[rows], returned) - starts[rows]
    held: Mask = (copying_ns > 0) & (2 * (queued_ns + copying_ns) > returned - called)
    return held


@persist
def match_event_calls(profile: Profile) -> dict[str, Indices]:
    """Return the host call, or NONE, for each row of the frames `events` and `syncs`."""
    events, syncs = (profile.frame(frame, *_IDS[:2]) for frame in ("events", "syncs"))
    ids = (concatenate(to_numpy(events[column]), to_numpy(syncs[column])) for column in _IDS[:2])
    calls = find_calls(profile, *ids)
    return {"events": calls[: len(events)], "syncs": calls[len(events) :]}


@memoize
def _index_call_arguments(profile: Profile) -> pd.DataFrame:
    """Return the stream and event ID of event-related calls, indexed by call row."""
    parts = [
        profile.frame(frame, "stream", "event_id").set_axis(pd.Index(calls))
        for frame, calls in match_event_calls(profile).items()
    ]
    arguments = pd.concat(parts)
    return arguments[~arguments.index.duplicated(keep="last")]


def get_call_arguments(profile: Profile, rows: Indices) -> tuple[NDArray[np.int32], Times]:
    """Return the stream and the event that each of the calls at `rows` names, or NONE."""
    arguments = _index_call_arguments(profile).reindex(rows)
    return to_numpy(arguments["stream"], np.int32), to_numpy(arguments["event_id"])


@persist
def mark_blocking_calls(profile: Profile) -> Mask:
    """Return a mask of the host calls that wait for the GPU, or for space in its launch queue."""
    calls = get_host_calls(profile)
    starts, ends = get_bounds(calls)
    blocked: Mask = classify_call_waits(profile) != WaitTarget.NOTHING
    blocked |= (calls["kind"] == CallKind.SYNCHRONIZATION).to_numpy()
    # Freeing memory has work of its own to do, so it counts only if the GPU was busy meanwhile.
    frees = np.flatnonzero(match_names(calls, _FREE_PATTERN))
    blocked[frees] = False
    for busy in compute_busy_intervals(profile).values():
        blocked[frees[busy.measure_overlap(starts[frees], ends[frees]) > 0]] = True
    if len(full := get_host_states(profile).queue_full):
        threads = calls["thread"].to_numpy()
        blocked |= map_batches(
            lambda *batch: full.measure_overlap(*batch) > 0, threads, starts, ends
        )
    return blocked


CALLBACK_PATTERN = r"^cu(?:da)?(?:LaunchHostFunc|StreamAddCallback)"


@memoize
def get_callback_intervals(profile: Profile) -> Intervals:
    """Return when host callbacks ran, in the few profiles that record them."""
    return Intervals.from_frame(profile.frame("host_callbacks", "start_ns", "end_ns"))


@memoize
def mark_behind_callback(profile: Profile) -> Mask:
    """Return a mask of the operations that follow a host callback on their stream.

    The call does not name its stream. It counts for an operation if the process queued it between
    the launch of the stream's previous operation and the launch of this one.
    """
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    queued = np.flatnonzero(match_names(calls, CALLBACK_PATTERN))
    if not len(queued):
        return np.zeros(len(work), bool)
    lanes, processes = get_host_lanes(profile), get_thread_table(profile).processes
    marks = lanes.to_positions(
        processes[calls["thread"].to_numpy()[queued]], get_bounds(calls)[0][queued]
    )
    launched, owners = work["call_start_ns"].to_numpy(), processes[work["thread"].to_numpy()]
    by_stream = pd.Series(launched).groupby(pack_keys(work["pid"], work["stream"]))
    previous = np.asarray(by_stream.shift(fill_value=lanes.first_ns), np.int64)
    since, until = (
        np.searchsorted(np.sort(marks), lanes.to_positions(owners, t)) for t in (previous, launched)
    )
    behind: Mask = (until > since) & (work["call"].to_numpy() != NONE)
    return behind
