"""Transfer totals, and copies of pageable memory, which the driver stages through its own
buffer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nscommon.caching import persist
from nscommon.profile import ColumnSelection
from nsysan.model.arrays import to_numpy
from nsysan.model.gpu.operations import OperationKind, get_gpu_operations
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.view import View

_MEMORY = ("source_memory", "destination_memory", "bytes")
PAGEABLE: ColumnSelection = {"transfers": ("start_ns", "end_ns", "device", "direction", *_MEMORY)}


class TransferTotal(NamedTuple):
    direction: str
    byte_count: float
    duration_ns: int


@dataclass(frozen=True)
class PageableCopies:
    exposed: Intervals
    """When they ran while no kernel did."""
    bytes_per_second: float


@persist
def measure_compute_time(view: View, gpu: int) -> int:
    """Return the nanoseconds in the window during which a kernel or graph ran on `gpu`."""
    return _find_compute_intervals(view, gpu).total


def _find_compute_intervals(view: View, gpu: int) -> Intervals:
    work = get_gpu_operations(view.profile)
    computes = (work["device"].to_numpy() == gpu) & (
        work["kind"].to_numpy() != OperationKind.TRANSFER
    )
    return Intervals.from_frame(work, computes) & view.window.intervals


@persist
def find_pageable_copies(view: View, gpu: int) -> PageableCopies:
    """Return when pageable copies ran with no kernel running, and their byte rate."""
    profile, window = view.profile, view.window
    copies = profile.frame("transfers", *PAGEABLE["transfers"])
    pageable = (copies["source_memory"] == "pageable") | (
        copies["destination_memory"] == "pageable"
    )
    copies = copies[pageable.to_numpy() & (to_numpy(copies["device"]) == gpu)]
    copies = copies[window.intervals.measure_overlap(*get_bounds(copies)) > 0]
    seconds = (copies["end_ns"] - copies["start_ns"]).sum() / 1e9
    rate = copies["bytes"].astype(float).sum() / seconds if seconds else np.nan
    times = Intervals.from_frame(copies) & window.intervals
    return PageableCopies(times - _find_compute_intervals(view, gpu) if len(times) else times, rate)


def find_dominant_transfers(view: View) -> TransferTotal | None:
    """Return the totals of the copy direction that takes the most time in the window."""
    copies = view.profile.frame("transfers", *PAGEABLE["transfers"])
    starts, ends = get_bounds(copies)
    mask = view.window.contains_starts(starts) & np.isin(to_numpy(copies["device"]), view.gpus)
    copies = copies.assign(duration_ns=ends - starts, bytes=copies["bytes"].astype(float))[mask]
    totals = copies.groupby("direction", observed=True)[["bytes", "duration_ns"]].sum()
    totals = totals[(totals > 0).all(axis=1)].nlargest(1, "duration_ns")
    return next((TransferTotal(*row) for row in totals.itertuples()), None)
