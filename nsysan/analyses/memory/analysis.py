"""GPU memory: usage over time, peak, growth per step, and allocation sites."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.errors import MissingData
from nscommon.result import Result
from nsysan.analyses.memory.usage import (
    HOST_KINDS,
    MemoryUsage,
    estimate_growth_per_step,
    find_allocating_threads,
    mask_live_allocations,
    read_memory_events,
)
from nsysan.analyses.runner import Analysis
from nsysan.model.arrays import concatenate_gpu_tables
from nsysan.model.host.calls import LAUNCH_TIMES
from nsysan.model.host.nvtx import RANGES, find_innermost_ranges, get_range_labels
from nsysan.model.operators.tree import find_origins
from nsysan.model.scope import Scope
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View

_SITE_COLUMNS = ["range", "operator", "source"]
_NULLABLE_COLUMNS = (
    "growth_bytes_per_step",
    "change_bytes",
    "reserved_bytes",
    "capacity_bytes",
    "steps_until_full",
)

_WARN_MEMORY_BEFORE_CAPTURE = register_warning_code(
    "memory_before_capture",
    "Memory that was allocated before the capture is not recorded, so the peak is a lower bound.",
)


@dataclass(frozen=True, repr=False)
class Memory(Result):
    scope: Scope
    allocator: str
    """`cuda` for the blocks that the program took from CUDA, `pytorch` or `xla` for tensors."""
    devices: pd.DataFrame
    """Per GPU: `peak_bytes` at `peak_ns`, `start_bytes`, `end_bytes`, `reserved_bytes`,
    `capacity_bytes`; and over `step_count` steps, `change_bytes`, `growth_bytes_per_step` (0 unless
    it is steady, missing without steps) and `steps_until_full`."""
    ranges: pd.DataFrame
    """By `device`, `range`, `operator` and `source`: `count`, `allocated_bytes`, and `kept_bytes`,
    which the steps allocated and had not freed by their end. Sorted by `kept_bytes`, descending."""
    kinds: pd.DataFrame
    """The `peak_bytes` of each `kind` of memory, pinned host memory included."""
    steps: pd.DataFrame
    """Per `step` after warm-up: its `peak_bytes`, and the `end_bytes` that it leaves."""
    over_time: pd.DataFrame
    """The `peak_bytes` of equal bins that begin at `start_ns`."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()

    @property
    def grows(self) -> bool:
        return bool((self.devices["growth_bytes_per_step"].fillna(0) > 0).any())


def analyze_memory(view: View) -> Memory:
    """Accumulate each GPU's allocations and frees, and track the total across steps."""
    profile, scope = view.profile, view.scope
    events = read_memory_events(profile)
    if view.device is not None:
        events = events[events["device"] == view.device]
    on_gpu = events[~events["kind"].isin(HOST_KINDS)]
    if on_gpu.empty:
        raise MissingData(
            profile.path,
            "has no records of GPU memory",
            f"Record with: {scope.capture.with_memory}",
        )
    steps, tables, is_complete = _find_step_boundaries(view), {}, True
    for gpu in sorted(on_gpu["device"].unique().tolist()):
        gpu_events = on_gpu[on_gpu["device"] == gpu]
        usage = MemoryUsage.from_events(gpu_events, began_mid_run=profile.metadata.began_mid_run)
        edges = view.window.compute_bin_edges()
        is_complete &= usage.is_complete
        tables[gpu] = {
            "devices": _summarize_device(view, gpu, gpu_events, usage, steps),
            "ranges": _aggregate_by_site(view, gpu_events, steps),
            "kinds": _aggregate_by_kind(view, events[events["device"] == gpu]),
            "steps": _aggregate_by_step(usage, steps),
            "over_time": pd.DataFrame(
                {"start_ns": edges[:-1], "peak_bytes": usage.compute_bin_peaks(edges)}
            ),
        }
    return Memory(
        scope,
        str(on_gpu["allocator"].iloc[0]),
        **concatenate_gpu_tables(tables),
        warnings=(*scope.warnings, *_find_warnings(is_complete)),
        findings=(),
    )


def _find_step_boundaries(view: View) -> "pd.Series[Any]":
    """Return the host's start of the first step after warm-up, then its end of each step.

    The host allocates, so its times apply even if the GPU lags behind.
    """
    loop = find_loop(view)
    if loop is None or loop.steps.empty:
        return pd.Series([], dtype="int64")
    steps = loop.steps.loc[loop.counted.index[0] : loop.counted.index[-1]]
    times = concatenate(steps["host_from_ns"].iloc[0], steps["host_end_ns"])
    return pd.Series(times, [steps.index[0] - 1, *steps.index], np.int64)


def _summarize_device(
    view: View, gpu: int, events: pd.DataFrame, usage: MemoryUsage, steps: "pd.Series[Any]"
) -> pd.DataFrame:
    """Return a one-row table of the GPU's peak, growth per step and steps until full."""
    peak_bytes, peak_ns = usage.find_peak(view.window)
    start_bytes, end_bytes = usage.get_levels(np.array([view.window.start_ns, view.window.end_ns]))
    levels = usage.get_levels(steps.to_numpy(np.int64))
    growth = estimate_growth_per_step(levels)
    listed = view.profile.frame("devices", "device", "memory_bytes").dropna()
    capacity = dict(listed.to_numpy().tolist()).get(gpu)
    so_far = events[events["timestamp_ns"] <= view.window.end_ns]
    row = {
        "peak_bytes": peak_bytes,
        "growth_bytes_per_step": growth,
        "peak_ns": peak_ns,
        "start_bytes": start_bytes,
        "end_bytes": end_bytes,
        "reserved_bytes": so_far["reserved_bytes"].max(),
        "capacity_bytes": capacity,
        "step_count": max(len(steps) - 1, 0),
        "change_bytes": levels[-1] - levels[0] if len(levels) else None,
        "steps_until_full": (
            (capacity - peak_bytes) // growth
            if growth and capacity and capacity > peak_bytes
            else None
        ),
    }
    return pd.DataFrame([row]).astype(dict.fromkeys(_NULLABLE_COLUMNS, "Int64"))


def _aggregate_by_step(usage: MemoryUsage, steps: "pd.Series[Any]") -> pd.DataFrame:
    """Return each step's peak and final bytes; `steps` holds the boundary timestamps."""
    edges = steps.to_numpy(np.int64)
    return pd.DataFrame(
        {
            "step": steps.index[1:],
            "peak_bytes": usage.compute_bin_peaks(edges),
            "end_bytes": usage.get_levels(edges[1:]),
        }
    )


def _aggregate_by_kind(view: View, events: pd.DataFrame) -> pd.DataFrame:
    """Return the peak bytes of each memory kind in the window, largest first."""
    peaks = [
        (kind, MemoryUsage.from_events(kind_events, began_mid_run=False).find_peak(view.window)[0])
        for kind, kind_events in events.groupby("kind")
    ]
    table = pd.DataFrame(peaks, columns=["kind", "peak_bytes"])
    return table.sort_values("peak_bytes", ascending=False, ignore_index=True)


def _aggregate_by_site(view: View, events: pd.DataFrame, steps: "pd.Series[Any]") -> pd.DataFrame:
    """Attribute each allocation to its innermost range, outermost operator and source line."""
    times = events["timestamp_ns"].to_numpy()
    first, last = steps.iloc[[0, -1]] if len(steps) else (0, view.window.end_ns)
    is_retained = mask_live_allocations(events, last) & (times > first)
    mask = (
        (events["bytes"].to_numpy(np.int64) > 0) & (times > 0) & view.window.contains_starts(times)
    )
    events, times = events[mask], times[mask]
    threads = find_allocating_threads(view.profile, events)
    origins = find_origins(view.profile, threads, times)
    sizes = events["bytes"].to_numpy(np.int64)
    allocations = pd.DataFrame(
        {
            "range": get_range_labels(
                view.profile, find_innermost_ranges(view.profile, threads, times)
            ),
            "operator": origins["outer"],
            "source": origins["source"],
            "count": 1,
            "allocated_bytes": sizes,
            # Early PyTorch records no addresses, so its frees match no allocation.
            "kept_bytes": pd.arrays.IntegerArray(
                sizes * is_retained[mask], np.full(len(sizes), events["address"].hasnans)
            ),
        }
    ).astype(dict.fromkeys(_SITE_COLUMNS, object))
    table = allocations.groupby(_SITE_COLUMNS, dropna=False).sum(min_count=1).reset_index()
    return table.sort_values(["kept_bytes", "allocated_bytes"], ascending=False, ignore_index=True)


def _find_warnings(is_complete: bool) -> Iterator[AnalysisWarning]:
    if not is_complete:
        yield _WARN_MEMORY_BEFORE_CAPTURE(
            "The profile lacks the memory that was allocated before the capture began, so more "
            "was in use than shown. Growth is not affected.",
            "For the true peak, record from the program's start, or with a newer profiler.",
        )


MEMORY = Analysis("memory", analyze_memory, [LAUNCH_TIMES, RANGES], needs_work=False)
