"""Aligns a GPU's clock with the host's.

No work starts before its launch call, or ends after a synchronization on it has returned. The first
constraint gives a lower bound on the shift of the GPU's times, and the second an upper bound.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import Profile

GPU_FRAMES = ("kernels", "graphs", "transfers")
TOLERANCE_NS = 10_000
"""Clock errors below this do not affect any result."""
MAX_IGNORED_ERROR_NS = 100_000
"""A violation that no shift corrects is ignored up to this size."""
MIN_VIOLATION_COUNT = 3
"""Fewer violations are attributed to the records, and not to the clock."""
_LATENCY_NS = 5_000
"""From the start of a launch call to that of its kernel, on an idle GPU."""
_MAX_DRIFT = 0.05
_DEVICE_SYNCHRONIZATION = re.compile("(?:Device|Ctx|Thread)Synchronize")
_IDS, _SPAN_AND_DEVICE = ("pid", "correlation_id"), ("start_ns", "end_ns", "device")
_NONE = -1

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class ClockShift:
    """A linear correction to add to a GPU's timestamps."""

    offset_ns: int = 0
    drift: float = 0.0
    since_ns: int = 0

    def compute_offsets(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the nanoseconds to add to each of `times`: offset plus drift."""
        shifts: NDArray[np.int64] = np.rint(self.drift * (times - self.since_ns)).astype(np.int64)
        return shifts + self.offset_ns


def build_launched_work(profile: Profile, cuts: pd.DataFrame) -> pd.DataFrame:
    """Return the GPU records that have a launch call, by `frame` and `row`, with `cuts` applied.

    Each must start after `called_ns`, and end before `awaited_ns`, which may be missing.
    """
    calls = profile.frame("api_calls", "start_ns", "end_ns", "tid", "name", "return_value", *_IDS)
    work = _concatenate_gpu_frames(profile)
    for frame, row, end_ns in cuts[["frame", "row", "end_ns"]].to_numpy() if len(cuts) else ():
        work["end_ns"][(work["row"] == row) & (work["frame"] == frame)] = end_ns
    launches = _find_launch_calls(calls, work["pid"], work.pop("correlation_id"))
    rows = np.flatnonzero(launches != _NONE)
    returned = _to_int64(calls, "end_ns")[launches[rows]]
    rows, returned = rows[order := np.argsort(returned, kind="stable")], returned[order]
    work, launches = {name: column[rows] for name, column in work.items()}, launches[rows]
    awaited = _find_next_synchronizations(calls, launches, work["pid"], work["device"])
    # The driver must hand pageable bytes over before the call returns.
    awaited[work["is_pageable"]] = returned[work["is_pageable"]]
    times = {"called_ns": _to_int64(calls, "start_ns")[launches], "awaited_ns": awaited}
    return pd.DataFrame({**work, **times}, copy=False)


def _to_int64(rows: pd.DataFrame, column: str) -> Integers:
    """Return `column` as an int64 array, with `_NONE` for missing values."""
    return rows[column].to_numpy(np.int64, na_value=_NONE)


def _concatenate_gpu_frames(profile: Profile) -> dict[str, NDArray[Any]]:
    """Return all GPU operations as column arrays, with their source frame and row."""
    parts = []
    for frame in GPU_FRAMES:
        rows = profile.frame(
            frame, *_SPAN_AND_DEVICE, *_IDS, *(() if frame == "graphs" else ("name",))
        )
        part: dict[str, NDArray[Any]] = {
            name: _to_int64(rows, name) for name in (*_SPAN_AND_DEVICE, *_IDS)
        }
        part["name"] = rows["name"].to_numpy(object) if "name" in rows else np.full(len(rows), None)
        part["frame"], part["row"] = np.full(len(rows), frame, object), np.arange(len(rows))
        part["is_pageable"] = np.zeros(len(rows), bool)
        parts.append(part)
    destinations = profile.frame("transfers", "destination_memory")["destination_memory"]
    parts[-1]["is_pageable"] = (destinations == "pageable").to_numpy(bool)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _index_pairs(first: Integers, second: Integers) -> Integers:
    """Return a dense index for each distinct pair of values."""
    codes: Integers = pd.factorize(pd.factorize(first)[0] * len(first) + pd.factorize(second)[0])[0]
    return codes


def _find_launch_calls(calls: pd.DataFrame, pids: Integers, ids: Integers) -> Integers:
    """Return each record's row in `calls`. An ID shared by calls that do not nest gives none."""
    starts, ends, call_ids = (
        _to_int64(calls, name) for name in ("start_ns", "end_ns", "correlation_id")
    )
    order = np.argsort(starts, kind="stable")
    order = order[call_ids[order] != _NONE]
    keys = _index_pairs(
        concatenate(_to_int64(calls, "pid")[order], pids), concatenate(call_ids[order], ids)
    )
    of_calls, of_records = keys[: len(order)], keys[len(order) :]
    outer = order[np.unique(of_calls, return_index=True)[1]]
    call_rows = concatenate(outer, np.full(len(ids), _NONE))
    call_rows[of_calls[starts[order] > ends[outer[of_calls]]]] = _NONE
    return call_rows[of_records]


def _find_next_synchronizations(
    calls: pd.DataFrame, launches: Integers, pids: Integers, gpus: Integers
) -> pd.arrays.IntegerArray:
    """Return, for each launch, the end of the next device synchronization on its thread."""
    names = calls["name"].cat
    is_wait = np.array(
        [*(bool(_DEVICE_SYNCHRONIZATION.search(n)) for n in names.categories), False]
    )
    starts, ends, owners = (_to_int64(calls, name) for name in ("start_ns", "end_ns", "pid"))
    # A wait is for the thread's current GPU, which is known only if the process has one GPU.
    with_a_gpu = pids[np.unique(_index_pairs(pids, gpus), return_index=True)[1]]
    processes, counts = np.unique(with_a_gpu, return_counts=True)
    succeeded = calls["return_value"].to_numpy(np.int64, na_value=0) == 0
    waits = np.flatnonzero(
        is_wait[names.codes] & succeeded & np.isin(owners, processes[counts == 1])
    )
    # Launches and waits in one order, by thread and time. Each launch takes the next wait.
    rows = concatenate(launches, waits)
    threads = _index_pairs(owners[rows], _to_int64(calls, "tid")[rows])
    order = np.lexsort((concatenate(ends[launches], starts[waits]), threads))
    wait_positions = np.flatnonzero(order >= len(launches))
    following = np.empty(len(rows), np.intp)
    following[order] = concatenate(order[wait_positions], _NONE)[
        np.searchsorted(wait_positions, np.arange(len(rows)))
    ]
    next_wait = following[: len(launches)]
    missing = (next_wait == _NONE) | (threads[next_wait] != threads[: len(launches)])
    return pd.arrays.IntegerArray(ends[rows[next_wait]], missing)


def fit_clock_shift(work: pd.DataFrame) -> ClockShift | None:
    """Fit the shift that satisfies the constraints of one GPU's `work`. None if none does."""
    is_awaited = work["awaited_ns"].notna().to_numpy()
    starts, ends = _to_int64(work, "start_ns"), _to_int64(work, "end_ns")[is_awaited]
    lower_bounds = _to_int64(work, "called_ns") - starts
    upper_bounds = _to_int64(work, "awaited_ns")[is_awaited] - ends
    violations = np.concatenate([lower_bounds, -upper_bounds])
    worst, count = violations.max(), int((violations > TOLERANCE_NS).sum())
    if not count:
        return ClockShift()
    since = int(starts.min())

    def compute_bounds(drift: float) -> tuple[float, float]:
        highest = (upper_bounds - drift * (ends - since)).min(initial=np.inf)
        return (lower_bounds - drift * (starts - since)).max(), highest

    def compute_slack(drift: float) -> float:
        lowest, highest = compute_bounds(drift)
        return highest - lowest

    if count >= min(MIN_VIOLATION_COUNT, len(work)):
        low, high = (0.0, 0.0) if compute_slack(0.0) >= -TOLERANCE_NS else (-_MAX_DRIFT, _MAX_DRIFT)
        while high - low > 1e-9:  # The slack has one maximum, so a ternary search finds it.
            left, right = low + (high - low) / 3, high - (high - low) / 3
            low, high = (left, high) if compute_slack(left) < compute_slack(right) else (low, right)
        if compute_slack(low) >= -TOLERANCE_NS:
            # Some launch meets an idle GPU in any program, so the lower limit is the closer one.
            return ClockShift(
                round(compute_bounds(low)[0] + min(_LATENCY_NS, compute_slack(low) / 2)), low, since
            )
    return None if worst > MAX_IGNORED_ERROR_NS else ClockShift()
