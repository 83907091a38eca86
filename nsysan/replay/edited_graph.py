"""A graph's durations and lags after edits."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nsysan.model.arrays import NONE
from nsysan.model.host.threads import Lanes
from nsysan.model.intervals import Indices, Intervals, Mask, Times
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import (
    DropStaging,
    DropWaits,
    Edit,
    EstimateBound,
    HostTimes,
    LaunchAsGraph,
    Merge,
    MinDuration,
    Scale,
    ScaleHost,
    select_factor,
    select_value,
)
from nsysan.replay.graph import NEVER, EdgeKind, Graph, Schedule, compute_schedule

_MAX_GRAPH_LAG_NS = 100_000
"""Launched work that starts this late waits for something that a CUDA graph does not remove."""

HostEdit = ScaleHost | LaunchAsGraph | DropWaits


class HostSegments:
    """Host intervals, cut into segments wherever one of `edits` begins or ends."""

    def __init__(
        self, graph: Graph, threads: Indices, starts: Times, ends: Times, edits: Iterable[Edit]
    ) -> None:
        scaling = [e for e in dict.fromkeys(edits) if isinstance(e, ScaleHost | LaunchAsGraph)]
        lanes = _build_lanes(graph)
        starts, ends = lanes.to_positions(threads, starts), lanes.to_positions(threads, ends)
        positions = {edit: _to_lane_positions(graph, edit) for edit in scaling}
        bounds = [bound for times in positions.values() for bound in (times.starts, times.ends)]
        # A stable sort merges these nearly sorted arrays in linear time.
        cuts = np.sort(np.concatenate([starts, ends, *bounds]), kind="stable")
        cuts = cuts[np.diff(cuts, prepend=cuts[:1] - 1) > 0]
        self._firsts, self._lasts = np.searchsorted(cuts, starts), np.searchsorted(cuts, ends)
        # Time between the intervals is irrelevant, and would only cost precision.
        self._lengths = np.diff(cuts, append=cuts[-1:]).astype(float)
        self._lengths *= Intervals.from_bounds(starts, ends).contains_times(cuts)
        self._inside: dict[Edit, Indices] = {
            edit: np.flatnonzero(intervals.contains_times(cuts))
            for edit, intervals in positions.items()
        }

    @staticmethod
    def from_host_edges(graph: Graph, edits: Iterable[Edit]) -> "HostSegments":
        sources, targets = graph.sources[graph.host_edges], graph.targets[graph.host_edges]
        times = graph.times
        return HostSegments(graph, graph.threads[targets], times[sources], times[targets], edits)

    def compute_lengths(self, edits: Sequence[Edit], bound: EstimateBound) -> Times:
        """Return the length of each interval after `edits`, which the constructor must have
        seen.
        """
        lengths = self._lengths.copy()
        for edit in edits:
            if isinstance(edit, ScaleHost):
                lengths[self._inside[edit]] *= select_factor(edit.factor, bound)
            elif isinstance(edit, LaunchAsGraph):
                lengths[self._inside[edit]] = 0
        elapsed = concatenate(0, np.cumsum(lengths))
        ends, starts = elapsed[self._lasts], elapsed[self._firsts]
        rounded: NDArray[np.int64] = np.rint(ends - starts).astype(np.int64)
        return rounded


class EditedGraph:
    """Each node's duration and each edge's lag after `edits`. Instances can share `segments`."""

    def __init__(
        self,
        graph: Graph,
        edits: Sequence[Edit] = (),
        bound: EstimateBound = EstimateBound.LIKELY,
        segments: HostSegments | None = None,
    ) -> None:
        self._graph, self._edits, self._bound = graph, edits, bound
        self.lags = graph.lags.copy()
        self.added_ns = np.zeros(len(graph.times), np.int64)
        """Host time before each node that the recording does not hold."""
        for edit in edits:
            if isinstance(edit, DropWaits):
                self.lags[_find_dropped_waits(graph, edit)] = NEVER
            elif isinstance(edit, DropStaging):
                self._drop_staging(np.asarray(edit.mask))
            elif isinstance(edit, LaunchAsGraph):
                self._launch_as_graph(edit)
        if any(isinstance(edit, ScaleHost | LaunchAsGraph) for edit in edits):
            segments = segments or HostSegments.from_host_edges(graph, edits)
            added_ns = self.added_ns[graph.targets[graph.host_edges]]
            self.lags[graph.host_edges] = segments.compute_lengths(edits, bound) + added_ns
        self.durations = graph.durations
        if any(isinstance(edit, Scale | Merge) for edit in edits):
            self._scale_operations()

    def _scale_operations(self) -> None:
        graph = self._graph
        factors = np.ones(len(graph.times))
        factors[graph.operations] = self._compute_factors()
        self.durations = np.rint(graph.durations * factors).astype(np.int64)
        # What overlapped the end of an operation overlaps as large a share of it now.
        overlaps = np.flatnonzero((self.lags < 0) & (self.lags != NEVER))
        self.lags[overlaps] = np.rint(self.lags[overlaps] * factors[graph.sources[overlaps]])
        gapless = factors == 0
        for edit in self._edits:
            if isinstance(edit, Merge):
                gapless[graph.operations[np.asarray(edit.mask)]] = True
        if gapless.any():
            edges = np.flatnonzero(gapless[graph.targets])
            self.lags[edges] = np.minimum(self.lags[edges], 0)

    def compute_schedule(self) -> Schedule:
        return compute_schedule(self._graph, self.lags, self.durations, self._graph.origins)

    def compute_host_time(self, threads: Indices, starts: Times, ends: Times) -> Times:
        """Return the edited length of the given recorded host intervals."""
        segments = HostSegments(self._graph, threads, starts, ends, self._edits)
        return segments.compute_lengths(self._edits, self._bound)

    def _compute_factors(self) -> np.ndarray:
        by_waste: dict[object, np.ndarray] = {}
        hypothetical, floors_ns = np.ones(len(self._graph.operations)), []
        for edit in self._edits:
            if isinstance(edit, Scale):
                factors = np.where(edit.mask, select_factor(edit.factor, self._bound), np.nan)
                if edit.is_hypothetical:
                    hypothetical *= np.nan_to_num(factors, nan=1)
                    continue
                waste = edit.waste or edit
                if waste in by_waste:
                    factors = np.fmin(by_waste[waste], factors)
                by_waste[waste] = factors
            elif isinstance(edit, MinDuration):
                floors_ns.append(edit.duration_ns)
        product = np.ones(len(self._graph.operations))
        for factors in by_waste.values():
            product *= np.where(np.isnan(factors), 1, factors)
        if floors_ns:
            durations = np.maximum(self._graph.durations[self._graph.operations], 1)
            product = np.maximum(product, (product > 0) * np.max(floors_ns, axis=0) / durations)
        return np.asarray(product * hypothetical)

    def _get_cost_ns(self, name: str) -> int:
        return (
            0
            if self._bound is EstimateBound.IDEAL
            else round(select_value(get_cost(name), self._bound).item())
        )

    def _drop_staging(self, copies: Mask) -> None:
        graph = self._graph
        launches = (graph.kinds == EdgeKind.LAUNCH) & np.isin(
            graph.targets, graph.operations[copies]
        )
        self.lags[launches] = np.minimum(
            self.lags[launches], self._get_cost_ns("launch_latency_ns")
        )

    def _launch_as_graph(self, edit: LaunchAsGraph) -> None:
        first_calls, edges = _find_captured_launches(self._graph, edit)
        self.added_ns[first_calls] = self._get_cost_ns("launch_latency_ns")
        edges = edges[self.lags[edges] < _MAX_GRAPH_LAG_NS]
        self.lags[edges] = np.minimum(self.lags[edges], self._get_cost_ns("graph_gap_ns"))


@memoize
def _find_dropped_waits(graph: Graph, edit: DropWaits) -> Indices:
    """Return the wait edges of the calls that `edit` makes non-blocking."""
    entering = np.flatnonzero(graph.kinds == EdgeKind.ORDER)
    nodes = graph.targets[entering[_mark_affected(graph, edit, graph.sources[entering])]]
    return np.flatnonzero((graph.kinds == EdgeKind.WAIT) & np.isin(graph.targets, nodes))


@memoize
def _find_captured_launches(graph: Graph, edit: LaunchAsGraph) -> tuple[Indices, Indices]:
    """Return each CUDA graph's first call, and the edges into its later nodes."""
    launches, times = np.flatnonzero(graph.kinds == EdgeKind.LAUNCH), edit.times
    launches = launches[_mark_affected(graph, edit, graph.sources[launches])]
    issuing, launched = graph.sources[launches], graph.targets[launches]
    together = times if isinstance(times, Intervals) else Intervals.union_all(times.values())
    instances = np.searchsorted(together.starts, graph.times[issuing], "right")
    _, firsts = np.unique(instances, return_index=True)
    follows = np.zeros(len(graph.times), bool)
    follows[np.delete(launched, firsts)] = True
    return issuing[firsts], np.flatnonzero(follows[graph.targets])


def _mark_affected(graph: Graph, edit: HostEdit, nodes: Indices) -> Mask:
    positions = _build_lanes(graph).to_positions(graph.threads[nodes], graph.times[nodes])
    return _to_lane_positions(graph, edit).contains_times(positions)


@memoize
def _build_lanes(graph: Graph) -> Lanes:
    first_ns = int(graph.times.min())
    return Lanes(first_ns, int(graph.times.max()) - first_ns + 2)


@memoize
def _to_lane_positions(graph: Graph, edit: HostEdit) -> Intervals:
    """Return the intervals of `edit` in the lanes of the graph's threads."""
    threads = np.unique(graph.threads)
    by_thread = [_get_thread_intervals(graph, edit.times, thread) for thread in threads.tolist()]
    return _build_lanes(graph).union_intervals(
        np.repeat(threads, [len(times) for times in by_thread]),
        np.concatenate([times.starts for times in by_thread]),
        np.concatenate([times.ends for times in by_thread]),
    )


def _get_thread_intervals(graph: Graph, times: HostTimes, thread: int) -> Intervals:
    """Return the intervals for `thread`, including those of a thread that it works for."""
    if isinstance(times, Intervals):
        return times
    threads = {thread, graph.helpers.get(thread, NONE)}
    return Intervals.union_all(times[owner] for owner in threads if owner in times)
