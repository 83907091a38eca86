"""The summary of one rank that a worker returns. Its size does not grow with the profile."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.profile import Capture
from nsysan.distributed.activity import Activity, summarize_activity
from nsysan.distributed.collectives import find_collectives, select_compute_kernels
from nsysan.distributed.rank_graph import (
    MIN_REPLAYED_STEPS,
    RankGraph,
    RankGraphRequest,
    build_rank_graph,
)
from nsysan.model.gpu.operations import Extent, compute_extents
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.processes import filter_process, list_ranks
from nsysan.model.steps.detection import find_loop, open_view
from nsysan.model.steps.loop import Loop, StepSource
from nsysan.model.view import View, find_main_process, get_operations


@dataclass(frozen=True, eq=False)
class RankRecord:
    """Times are the profile's own."""

    input: str
    pid: int
    device: int
    recorded_rank: int | None
    world_size: int | None
    start_epoch_ns: int | None
    capture: Capture
    session: Extent
    gpu_extent: Extent
    """From its first GPU operation to its last."""
    window: Intervals
    busy_ns: int
    compute_ns: int
    """The union of the kernels that are no collectives, in the window."""
    exposed_ns: int
    collectives: pd.DataFrame
    """The rows of `collectives`, with the number in the name of their `step`, or NaN."""
    steps: pd.DataFrame
    """`name`, `kind`, `start_ns` and `end_ns`. It is empty where nothing repeats."""
    activity: Activity
    link_bytes_per_second: float | None
    """Of the link between its GPU and its host."""
    operations_per_step: float
    graph: RankGraph | None
    """None if it was not requested, or is too large."""


def build_rank_views(view: View) -> list[tuple[int, View]]:
    """Return each rank's process ID, and a view of that rank alone."""
    ranks = list_ranks(view.profile)
    ranks = ranks[ranks["device"].isin(view.gpus)]
    if ranks.empty:  # The selected GPU belongs to no rank.
        return [(find_main_process(view), view)]
    views = []
    for pid, gpus in ranks.groupby("pid")["device"]:
        process_profile = filter_process(view.profile, int(str(pid)))
        for gpu in gpus.tolist():
            alone = process_profile is view.profile and view.gpus == [gpu]
            rank_view = (
                view if alone else open_view(process_profile, view.window.name, gpu, step=view.step)
            )
            views.append((int(str(pid)), rank_view))
    return views


def build_rank_records(view: View, request: RankGraphRequest | None = None) -> list[RankRecord]:
    """Build a record per rank in `view`, with replay graphs if requested for 2+ ranks."""
    views = build_rank_views(view)
    request = request and replace(request, ranks=request.ranks * len(views))
    request = request if request and request.ranks > 1 else None
    return [_build_record(rank_view, pid, request) for pid, rank_view in views]


def _build_record(view: View, pid: int, request: RankGraphRequest | None) -> RankRecord:
    profile, window, work = view.profile, view.window.intervals, get_operations(view)
    loop, rows = find_loop(view), find_collectives(view)
    loop = None if loop and loop.concurrent else loop
    compute = Intervals.from_frame(select_compute_kernels(view)) & window
    recorded = profile.metadata.ranks.get(pid)
    columns = ["name", "kind", "start_ns", "end_ns"]
    texts = dict.fromkeys(("kernel", "family", "operation", "communicator"), "category")
    return RankRecord(
        profile.path,
        pid,
        view.gpus[0],
        recorded.rank if recorded else None,
        recorded.world_size if recorded else None,
        profile.metadata.start_epoch_ns,
        profile.metadata.capture,
        compute_extents(profile)["session"],
        (int(work["start_ns"].min()), int(work["end_ns"].max())),
        window,
        (Intervals.from_frame(work) & window).total,
        compute.total,
        ((Intervals.from_frame(rows) & window) - compute).total,
        rows.drop(columns=["row", "thread"])
        .astype(texts)
        .assign(step=_parse_step_numbers(rows, loop)),
        loop.steps[columns] if loop else pd.DataFrame(columns=columns),
        summarize_activity(view, loop),
        get_gpu_peaks(profile, view.gpus[0]).link_bytes_per_second,
        loop.counted["operation_count"].mean() if loop else len(work) / MIN_REPLAYED_STEPS,
        build_rank_graph(view, pid, loop, request) if request and len(rows) else None,
    )


def _parse_step_numbers(
    rows: pd.DataFrame, loop: Loop | None
) -> "np.ndarray[tuple[int], np.dtype[np.float64]]":
    """Return the number in the name of each collective's step, or NaN. All ranks share them."""
    if not loop or loop.source == StepSource.PATTERN or not loop.steps["name"].is_unique:
        return np.full(len(rows), np.nan)
    numbers = loop.steps["name"].str.extract(r"([0-9]{1,15})[^0-9]*$")[0].astype(float)
    edges = concatenate(loop.steps["start_ns"].iloc[0], loop.steps["end_ns"])
    padded = np.concatenate([[np.nan], numbers, [np.nan]])
    return padded[np.searchsorted(edges, get_bounds(rows)[1])]
