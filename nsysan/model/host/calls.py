"""CUDA API calls by kind, and the call that launched each GPU operation."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum, auto
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize, persist
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.profile import ColumnSelection, Profile
from nscommon.progress import report_progress
from nscommon.units import pluralize
from nsysan.importers.vocabulary import JAX_WAIT_PATTERN
from nsysan.model.arrays import (
    NONE,
    get_category_codes,
    is_ascending,
    iter_batches,
    map_batches,
    pack_keys,
    to_numpy,
)
from nsysan.model.gpu.operations import (
    FRAMES,
    OPERATIONS,
    OperationKind,
    get_gpu_operations,
    read_operation_column,
)
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Indices, Mask, Times, get_bounds

_CALL_TIMES = ("start_ns", "end_ns", "pid", "tid", "correlation_id")
LAUNCH_TIMES: ColumnSelection = {
    **{frame: (*OPERATIONS[frame], "correlation_id") for frame in FRAMES},
    "api_calls": _CALL_TIMES,
}
LAUNCHES: ColumnSelection = {**LAUNCH_TIMES, "api_calls": (*_CALL_TIMES, "name", "return_value")}

_BLOCK_SIZE = 1024
_ID_FILTER_SIZE = 2**22

_WARN_UNMATCHED_LAUNCHES = register_warning_code(
    "unmatched_launches", "Some GPU operations have no launch call in the profile."
)


class CallKind(StrEnum):
    MODULE_LOAD = auto()
    ALLOCATION = auto()
    SYNCHRONIZATION = auto()
    COPY_CALL = auto()
    LAUNCH_CALL = auto()
    OTHER_API = auto()


CALL_KINDS: Mapping[CallKind, re.Pattern[str]] = {
    CallKind.MODULE_LOAD: re.compile(r"(?:Module|Library)Load|cuLink"),
    CallKind.ALLOCATION: re.compile(
        r"Malloc|Free|Alloc|Host(?:Unr|R)egister|Array\w*(?:Create|Destroy)"
        r"|Mem(?:Create|Release|Map|Unmap|SetAccess|Address|PoolTrim)"
    ),
    CallKind.SYNCHRONIZATION: re.compile(f"Synchronize|{JAX_WAIT_PATTERN}"),
    CallKind.COPY_CALL: re.compile(r"^cu(?:da)?(?:Memcpy|Memset|MemPrefetch)"),
    CallKind.LAUNCH_CALL: re.compile(r"^cu(?:da)?(?:Graph)?Launch"),
    CallKind.OTHER_API: re.compile(""),
}
"""A call is of the first kind that its name matches."""


def translate_hip_name(name: str) -> str:
    """Return the CUDA equivalent of a HIP call's name, so that one set of patterns matches both."""
    return re.sub(r"^hip(?:Ext|Hcc)?(?:Module(?=Launch))?", "cuda", name)


@memoize
def get_host_calls(profile: Profile) -> pd.DataFrame:
    """Return `api_calls` in its own row order, with each call's `thread` and `kind`."""
    profile.preload({"api_calls": LAUNCHES["api_calls"]})
    calls = profile.frame("api_calls", "start_ns", "end_ns", "name")
    patterns = list(CALL_KINDS.values())
    kinds = [
        next(kind for kind, pattern in enumerate(patterns) if pattern.search(name))
        for name in map(translate_hip_name, calls["name"].cat.categories)
    ]
    kind_codes = map_batches(np.array(kinds, np.int8).take, get_category_codes(calls["name"]))
    return pd.DataFrame(
        {
            "start_ns": calls["start_ns"],
            "end_ns": calls["end_ns"],
            "name": calls["name"],
            "thread": get_call_threads(profile),
            "kind": pd.Categorical.from_codes(
                kind_codes, pd.Index(list(map(str, CALL_KINDS))), validate=False
            ),
        },
        copy=False,
    )


@persist
def get_call_threads(profile: Profile) -> NDArray[np.int32]:
    """Return the thread number of each row of `api_calls`."""
    return get_thread_table(profile).lookup_threads(profile.frame("api_calls", "pid", "tid"))


def match_names(rows: pd.DataFrame, pattern: str) -> Mask:
    """Return a mask of the rows whose `name` contains a match of the regular expression."""
    matches = [bool(re.search(pattern, translate_hip_name(n))) for n in rows["name"].cat.categories]
    if not any(matches):
        return np.zeros(len(rows), bool)
    return map_batches(np.array([*matches, False]).take, get_category_codes(rows["name"]))


def find_calls(profile: Profile, pids: Times, correlation_ids: Times) -> Indices:
    """Return the row of the host call for each (process, correlation ID), or NONE."""
    if not len(pids):
        return np.full(0, NONE)
    record_keys = map_batches(pack_keys, pids, correlation_ids)
    keys = record_keys if is_ascending(record_keys) else np.sort(record_keys, kind="stable")
    call_rows = _lookup_calls(profile, keys)

    def take_calls(batch: Times) -> NDArray[np.int32]:
        first, stop = np.searchsorted(keys, [batch.min(), batch.max()])
        return call_rows[np.searchsorted(keys[first:stop], batch) + first]

    rows = map_batches(take_calls, record_keys)
    rows[correlation_ids == NONE] = NONE
    return rows


def _lookup_calls(profile: Profile, keys: Times) -> NDArray[np.int32]:
    """Return the call, or NONE, at the first occurrence of each sorted (process, ID) key.

    The calls are the larger table, so they are looked up among the keys.
    """
    calls = profile.frame("api_calls", "start_ns", "end_ns", "pid", "correlation_id")
    pids, ids = to_numpy(calls["pid"], np.int32), to_numpy(calls["correlation_id"])
    (starts, ends), call_rows = get_bounds(calls), np.full(len(keys), NONE, np.int32)
    # This bitmap of the IDs' low bits rules out most other calls without a search.
    is_candidate = np.zeros(_ID_FILTER_SIZE, bool)
    for batch in iter_batches(len(keys)):
        is_candidate[keys[batch] & (_ID_FILTER_SIZE - 1)] = True
    for batch in iter_batches(len(calls)):
        rows = np.flatnonzero(is_candidate[ids[batch] & (_ID_FILTER_SIZE - 1)]) + batch.start
        if not len(call_keys := pack_keys(pids[rows], ids[rows])):
            continue
        first, stop = np.searchsorted(keys, [call_keys.min(), call_keys.max()])
        positions = np.minimum(np.searchsorted(keys[first:stop], call_keys) + first, len(keys) - 1)
        is_match = keys[positions] == call_keys
        positions, rows = positions[is_match], rows[is_match]
        earlier, call_rows[positions] = call_rows[positions], rows
        if (taken := earlier != NONE).any() or (call_rows[positions] != rows).any():
            # A runtime call and the driver call inside it can share an id. The outer one counts.
            positions, rows = (
                concatenate(positions[taken], positions),
                concatenate(earlier[taken], rows),
            )
            order = np.lexsort((-ends[rows], starts[rows], positions))
            outer = order[np.diff(positions[order], prepend=NONE) != 0]
            call_rows[positions[outer]] = rows[outer]
    return call_rows


@persist
def _index_call_blocks(profile: Profile) -> tuple[Times, Times]:
    """Return the first start and the last end in each block of host calls."""
    starts, ends = get_bounds(get_host_calls(profile))
    firsts = np.arange(0, len(starts), _BLOCK_SIZE)
    return np.minimum.reduceat(starts, firsts), np.maximum.reduceat(ends, firsts)


def find_calls_during(profile: Profile, first_ns: int, last_ns: int) -> Indices:
    """Return the rows of the host calls that overlap `first_ns` to `last_ns`."""
    (starts, ends), (earliest, latest) = (
        get_bounds(get_host_calls(profile)),
        _index_call_blocks(profile),
    )
    blocks = np.flatnonzero((earliest <= last_ns) & (latest >= first_ns))
    parts = [np.arange(0)]
    for run in np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1) if len(blocks) else ():
        rows = slice(run[0] * _BLOCK_SIZE, (run[-1] + 1) * _BLOCK_SIZE)
        parts.append(
            np.flatnonzero((starts[rows] <= last_ns) & (ends[rows] >= first_ns)) + rows.start
        )
    return np.concatenate(parts)


@memoize
def get_launched_operations(profile: Profile) -> pd.DataFrame:
    """Return the GPU operations with their launch's `call`, `thread`, `call_start_ns`,
    `call_end_ns`.

    If the launch is not in the profile, `call` and `thread` are NONE and the two times are
    undefined.
    """
    launches, work = _match_launches(profile), get_gpu_operations(profile)
    return pd.DataFrame(
        {**{column: work[column] for column in work.columns}, **launches}, copy=False
    )


@persist
def _match_launches(profile: Profile) -> dict[str, NDArray[Any]]:
    """Return the launch call's row (or NONE), thread and times for each GPU operation."""
    profile.preload(LAUNCH_TIMES)
    work, calls = get_gpu_operations(profile), profile.frame("api_calls", "start_ns", "end_ns")
    report_progress("Matching GPU work to its launches")
    rows = find_calls(
        profile, work["pid"].to_numpy(), read_operation_column(profile, "correlation_id")
    )
    times = [time[rows] if len(calls) else rows.astype(np.int64) for time in get_bounds(calls)]
    threads = np.where(rows == NONE, NONE, get_call_threads(profile)[rows]) if len(calls) else rows
    return {"call": rows, "thread": threads, "call_start_ns": times[0], "call_end_ns": times[1]}


@persist
def mark_first_launches(profile: Profile) -> Mask:
    """Return a mask of each kernel's first execution per process and GPU."""
    work = get_gpu_operations(profile)
    kernels = work[["pid", "device"]].assign(name=get_category_codes(work["name"]))
    firsts = pd.concat(
        [_drop_duplicate_kernels(kernels[rows]) for rows in iter_batches(len(work))]
    ).drop_duplicates()
    first = np.zeros(len(work), bool)
    first[firsts.index] = work["kind"].to_numpy()[firsts.index] != OperationKind.TRANSFER
    return first


def _drop_duplicate_kernels(kernels: pd.DataFrame) -> pd.DataFrame:
    """Keep only the first row of each (pid, device, name)."""
    device_keys = pd.factorize(pack_keys(kernels["pid"], kernels["device"]))[0]
    return kernels[~pd.Index(pack_keys(device_keys, kernels["name"])).duplicated()]


def warn_unmatched_launches(
    profile: Profile, work: pd.DataFrame, consequence: str
) -> Iterator[AnalysisWarning]:
    """Yield a warning with the number of operations in `work` that have no launch call."""
    if missing := int((work["call"] == NONE).sum()):
        yield _WARN_UNMATCHED_LAUNCHES(
            f"The profile has no launch call for {missing:,} of "
            f"{pluralize(len(work), 'GPU operation')}. {consequence}",
            "A printed trace, a trimmed export and unified-memory migrations have none. "
            f"For a whole trace: {profile.metadata.capture.trace}",
        )
