"""One rank's part of a job's replay: the graph of a few consecutive steps, without its profile.

A worker knows nothing of the other ranks, so each takes its last steps, which ranks that were
stopped together have in common. If they do not, they are read again for the steps up to a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nsysan.distributed.collectives import ON_HOST, find_collectives
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, get_bounds
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.loop import Loop
from nsysan.model.view import View
from nsysan.replay.call_sequence import CallAction, CallRecord
from nsysan.replay.critical_path import find_range_names, split_at_ranges
from nsysan.replay.graph import Graph
from nsysan.replay.sample import MAX_REPLAYED_OPERATIONS, build_window_loop
from nsysan.replay.simulation import Replay, pin_replay

MIN_REPLAYED_STEPS = 4
"""Ranks can be one step apart, and the first shared step only synchronizes them."""
MAX_JOB_OPERATIONS = 1_000_000
"""Operations in the graphs of all ranks. Joined, each takes about 1.5 kB."""
_TARGET_JOB_OPERATIONS = 150_000
"""Beyond the minimum, ranks add steps only up to this total operation count."""
_WINDOW_SAMPLE_FACTOR = 5
"""Without steps a sample is less representative, so it is this many times as large."""
_MAX_STEPS = 300

RankKey = tuple[str, int, int]
"""A rank's profile, process and GPU."""


@dataclass(frozen=True)
class RankGraphRequest:
    ranks: int = 1
    """The number of ranks that share the operation budget."""
    analyze: Callable[[View], object] | None = None
    """A picklable function that runs on each rank's view while its profile is loaded."""
    until_ns: Mapping[RankKey, int] | None = None
    """For a second read: the ranks to read, each with the time at which its steps end."""


@dataclass(frozen=True, eq=False)
class RankGraph:
    graph: Graph
    has_steps: bool
    is_whole: bool
    """Whether it contains all of the rank's counted steps."""
    steady_share: float
    """The share of all those steps' time that lies in steady ones."""
    steps: pd.DataFrame
    """`kind`, `start_ns`, `end_ns` and `weight`."""
    members: tuple[Indices, Indices, Indices]
    """As `Replay.members`."""
    operations: pd.DataFrame
    """For each of the graph's: `name`, `kind`, `category`, the `range` of its launch, and the
    position of its `step`."""
    host: pd.DataFrame
    """The host's edges, cut at ranges: `edge`, `start_ns`, `end_ns`, `range` and `step`."""
    collectives: pd.DataFrame
    """Those that are replayed: their `row` in the rank's, and the nodes at which it `arrives`
    and `leaves`. A kernel has one node for both."""
    analysis: object
    """The result of `RankGraphRequest.analyze`."""


def build_rank_graph(
    view: View, pid: int, step_loop: Loop | None, request: RankGraphRequest
) -> RankGraph | None:
    """Return None if `request` excludes the rank, or its minimum steps exceed the budget."""
    loop = step_loop or build_window_loop(view)
    # A window can leave out steps, and those between its own are replayed too.
    whole = find_loop(view.whole) if step_loop and view.whole else None
    steps = (whole or loop).steps.loc[: loop.counted.index[-1]]
    if request.until_ns is not None:
        if (until_ns := request.until_ns.get((view.profile.path, pid, view.gpus[0]))) is None:
            return None
        steps = steps[: max((np.add(*get_bounds(steps)) // 2 <= until_ns).sum(), 1)]
    steps = _select_last_steps(loop, steps, request.ranks, has_steps=step_loop is not None)
    if (
        request.until_ns is None
        and steps["operation_count"].sum() * request.ranks > MAX_JOB_OPERATIONS
    ):
        return None
    rows = find_collectives(view)
    calls = rows[rows["stream"] == ON_HOST]
    calls = calls[calls["start_ns"] >= steps["host_from_ns"].min()]
    calls = calls[calls["end_ns"] <= steps["host_end_ns"].max()]
    moments = [
        CallRecord(time_ns, time_ns, CallAction.NOTHING, thread, NONE)
        for thread, *span in calls[["thread", "start_ns", "end_ns"]].to_numpy().tolist()
        for time_ns in span
    ]
    view = replace(view, memo=dict(view.memo))
    run = pin_replay(view, loop, steps, moments, has_steps=step_loop is not None)
    return RankGraph(
        replace(run.graph),
        run.has_steps,
        bool(loop.counted.index.isin(steps.index).all()),
        loop.steady["duration_ns"].sum() / max(loop.counted["duration_ns"].sum(), 1),
        steps[["kind", "start_ns", "end_ns", "weight"]],
        run.members,
        _describe_operations(run),
        _split_host_edges(run),
        _find_collective_nodes(run.graph, rows, calls),
        request.analyze(view) if request.analyze else None,
    )


def _select_last_steps(
    loop: Loop, steps: pd.DataFrame, ranks: int, *, has_steps: bool
) -> pd.DataFrame:
    """Return the last steps that fit one rank's operation budget, with their weights."""
    budget = min(MAX_REPLAYED_OPERATIONS, _TARGET_JOB_OPERATIONS // ranks) * (
        1 if has_steps else _WINDOW_SAMPLE_FACTOR
    )
    fitting = int((steps["operation_count"][::-1].cumsum() <= budget).sum())
    # The step before the first that counts can bring the ranks into step.
    steps = steps.loc[min(loop.counted.index[0], steps.index[-1]) - 1 :]
    steps = steps[-np.clip(fitting, MIN_REPLAYED_STEPS, _MAX_STEPS) :]
    counts = steps.index.isin(loop.counted.index)
    counts[0] &= not (has_steps and counts[1:].any())
    counts[-1] |= not counts.any()
    weighted_steps: pd.DataFrame = steps.assign(weight=counts / counts.sum())
    return weighted_steps


def _describe_operations(run: Replay) -> pd.DataFrame:
    """Return the name, kind, category, range and step position of replayed operations."""
    profile, work = run.view.profile, run.operations
    ranges = find_range_names(profile, work["thread"].to_numpy(), work["call_start_ns"].to_numpy())
    columns = {
        "name": work["name"].cat.remove_unused_categories().array,
        "kind": work["kind"].to_numpy(),
        "category": classify_operations(profile, work),
        "range": pd.Categorical(ranges),
        "step": run.steps.index.get_indexer(pd.Index(work["step"])).astype(np.int16),
    }
    return pd.DataFrame(columns)


def _split_host_edges(run: Replay) -> pd.DataFrame:
    """Split the host edges at NVTX range boundaries; return one row per segment."""
    profile, host = run.view.profile, run.host
    owners, starts, ends = split_at_ranges(profile, *get_bounds(host))
    columns = {
        "edge": run.graph.host_edges[owners].astype(np.int32),
        "start_ns": starts,
        "end_ns": ends,
        "range": pd.Categorical(
            find_range_names(profile, host["thread"].to_numpy()[owners], starts)
        ),
        "step": run.steps.index.get_indexer(pd.Index(host["step"]))[owners].astype(np.int16),
    }
    return pd.DataFrame(columns)


def _find_collective_nodes(graph: Graph, rows: pd.DataFrame, calls: pd.DataFrame) -> pd.DataFrame:
    """Return the arrival and departure nodes of the replayed collectives among `rows`.

    `calls` are those that block the host, and have a node at either end.
    """
    positions = pd.Index(graph.rows[graph.operations]).get_indexer(pd.Index(rows["row"]))
    arrives = concatenate(graph.operations, NONE)[positions]
    leaves = arrives.copy()
    if len(calls):
        moments = np.flatnonzero((graph.rows == NONE) & (graph.calls == NONE)).tolist()
        at = {(graph.threads[node], graph.times[node]): node for node in moments}
        for nodes, times in zip((arrives, leaves), get_bounds(calls), strict=True):
            nodes[calls.index] = [
                at.get(key, NONE) for key in zip(calls["thread"], times, strict=True)
            ]
    replayed = np.flatnonzero(np.minimum(arrives, leaves) != NONE)
    return pd.DataFrame({"row": replayed, "arrives": arrives[replayed], "leaves": leaves[replayed]})
