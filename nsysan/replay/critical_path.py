"""The critical path: from a step's end, back along the critical edges to its start."""

from collections.abc import Iterator
from enum import StrEnum, auto

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.nvtx import find_innermost_ranges, get_nvtx_ranges, get_range_labels
from nsysan.model.intervals import Indices, Mask, Times, expand_slices, get_bounds
from nsysan.model.view import get_operations
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.graph import NEVER, EdgeKind, Schedule
from nsysan.replay.simulation import Replay

NO_RANGE = "(no range)"
LAUNCH_LATENCY = "launch latency"
BETWEEN_OPERATIONS = "between operations"
EARLIER_WORK = "work from before the step"
UNEXPLAINED = "unexplained"
_MAX_LAUNCH_LATENCY_NS = 100_000
"""An operation that starts later than this waits for something that is not in the profile."""


class PartKind(StrEnum):
    KERNEL = auto()
    GRAPH = auto()
    TRANSFER = auto()
    GPU = auto()
    """The three above, where the path is split by range."""
    HOST = auto()
    WAIT = auto()


def trace_critical_path(replay: Replay, edited: EditedGraph | None = None) -> pd.DataFrame:
    """Return the path's segments in time order: `step`, `kind`, `name`, `start_ns`, `end_ns`,
    `row`.

    A step's segments partition it. Without `edited`, they are those of the recording.
    """
    timing = edited.compute_schedule() if edited else replay.recorded
    walked = np.array(list(_walk_path(replay, timing)), np.int64).reshape(-1, 5)
    segments = pd.DataFrame(walked, columns=["step", "node", "edge", "start_ns", "end_ns"])
    graph, edges, nodes = replay.graph, segments["edge"].to_numpy(), segments["node"].to_numpy()
    kinds = concatenate(graph.kinds, 0)[edges]
    runs = (edges == NONE) & (graph.rows[nodes] != NONE)
    rows = graph.rows[nodes[runs]]
    work = get_operations(replay.view).iloc[rows]
    running = segments[runs].assign(
        kind=get_part_kinds(work),
        name=work["name"].astype(str).to_numpy(),
        row=rows,
    )
    copies = (
        get_operations(replay.view)["kind"].to_numpy()[graph.rows[nodes]] == OperationKind.TRANSFER
    )
    names = label_waits(kinds, concatenate(graph.lags, 0)[edges], copies)
    names = np.where(edges == NONE, EARLIER_WORK, names)
    waiting = segments.assign(kind=PartKind.WAIT.value, name=names, row=NONE)[
        ~runs & (kinds != EdgeKind.HOST)
    ]
    on_host = _split_by_range(
        replay, edited or EditedGraph(replay.graph), segments[kinds == EdgeKind.HOST]
    )
    parts = [part for part in (running, waiting, on_host) if len(part)] or [waiting]
    return pd.concat(parts).sort_values(["step", "start_ns"], ignore_index=True)


def get_part_kinds(work: pd.DataFrame) -> list[str]:
    return [PartKind[OperationKind(kind).name].value for kind in work["kind"]]


def label_waits(kinds: NDArray[np.int8], lags: Times, to_copies: Mask) -> NDArray[np.str_]:
    """Return a label for the lag of each edge."""
    # A copy from pageable memory starts only once the host has staged it.
    long = (lags > _MAX_LAUNCH_LATENCY_NS) & ~(to_copies & (kinds == EdgeKind.LAUNCH))
    return np.select(
        [long, kinds == EdgeKind.LAUNCH], [UNEXPLAINED, LAUNCH_LATENCY], BETWEEN_OPERATIONS
    )


def _walk_path(replay: Replay, timing: Schedule) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the step, node, edge (NONE for the node's own duration), start and end of each
    segment.
    """
    times, critical_edges = timing.times.tolist(), timing.critical_edges.tolist()
    durations, sources = timing.durations.tolist(), replay.graph.sources.tolist()
    spans = replay.compute_step_spans(timing)
    spans = spans[spans["weight"] > 0]
    columns = (spans.index, spans["start_ns"], spans["end_ns"], spans["node"])
    for step, start_ns, until_ns, node in zip(*columns, strict=True):
        while until_ns > start_ns:
            edge = critical_edges[node]
            earlier = start_ns if edge == NONE else times[sources[edge]]
            for through, since_ns in ((NONE, times[node] - durations[node]), (edge, earlier)):
                if (since_ns := max(since_ns, start_ns)) < until_ns:
                    yield step, node, through, since_ns, until_ns
                    until_ns = since_ns
            node = sources[edge]


def _split_by_range(replay: Replay, edited: EditedGraph, segments: pd.DataFrame) -> pd.DataFrame:
    """Split the host's segments wherever the innermost range changes."""
    graph, profile = replay.graph, replay.view.profile
    edges, nodes = segments["edge"].to_numpy(), segments["node"].to_numpy()
    firsts = graph.times[graph.sources[edges]]
    owners, starts, ends = split_at_ranges(profile, firsts, graph.times[nodes])
    threads = graph.threads[nodes][owners]
    # Lay the cut pieces back from the end of each whole one. Its start may be cut off by the step.
    is_last = np.diff(owners, append=NONE) != 0
    lengths = (
        edited.compute_host_time(threads, starts, ends) + is_last * edited.added_ns[nodes][owners]
    )
    to_the_end = pd.Series(lengths[::-1]).groupby(owners[::-1]).cumsum().to_numpy()[::-1]
    whole = segments.iloc[owners]
    since, until = get_bounds(whole)
    begins = np.where(starts == firsts[owners], since, np.maximum(until - to_the_end, since))
    finishes = np.where(is_last, until, np.roll(begins, -1))
    names = find_range_names(profile, threads, starts)
    cut = whole.assign(
        start_ns=begins, end_ns=finishes, kind=PartKind.HOST.value, name=names, row=NONE
    )
    return cut[finishes > begins]


def split_at_ranges(profile: Profile, firsts: Times, lasts: Times) -> tuple[Indices, Times, Times]:
    """Split intervals wherever a range begins or ends; return each part's interval, start
    and end.
    """
    cuts = concatenate(np.unique(np.concatenate(get_bounds(get_nvtx_ranges(profile)))), -NEVER)
    owners, at = expand_slices(
        np.searchsorted(cuts, firsts, "right"),
        np.searchsorted(cuts, np.maximum(lasts, firsts + 1)) + 1,
    )
    ends = np.minimum(cuts[at], lasts[owners])
    starts = np.where(np.diff(owners, prepend=NONE) == 0, np.roll(ends, 1), firsts[owners])
    return owners, starts, ends


def find_range_names(profile: Profile, threads: Indices, times: Times) -> NDArray[np.object_]:
    """Return the series of the innermost range of each thread at each time."""
    series = get_range_labels(profile, find_innermost_ranges(profile, threads, times))
    names = concatenate(np.asarray(series.categories, object), NO_RANGE)
    return np.asarray(names.take(series.codes))


def summarize_path(replay: Replay, segments: pd.DataFrame, total_ns: int) -> pd.DataFrame:
    """Return `kind`, `name`, `ns` and `share` per mean step, largest first; they sum to
    `total_ns`.
    """
    times = (segments["end_ns"] - segments["start_ns"]) * replay.get_step_weights(
        segments["step"].to_numpy()
    )
    return sum_scaled_parts(times, segments[["kind", "name"]], total_ns)


def sum_scaled_parts(times: "pd.Series[float]", keys: pd.DataFrame, total_ns: int) -> pd.DataFrame:
    """Sum `times` by `keys`, scaled so that they add up to `total_ns`."""
    parts = times.groupby([keys[key] for key in keys]).sum().rename("ns").reset_index()
    parts = parts.sort_values("ns", ascending=False, kind="stable", ignore_index=True)
    # Rounding the running total, and not each part, keeps the sum.
    running = np.rint(parts["ns"].cumsum() * total_ns / max(parts["ns"].sum(), 1e-9))
    parts["ns"] = np.diff(running, prepend=0).astype(np.int64)
    parts = parts[parts["ns"] > 0].sort_values(
        "ns", ascending=False, kind="stable", ignore_index=True
    )
    return parts.assign(share=parts["ns"] / max(total_ns, 1))
