"""Host calls and GPU operations as a graph, and its schedule.

A node is an event: a host thread reaching a call, or a GPU operation ending. An edge says that
its target can come no sooner than a lag after its source. Each node has one edge that held it
back in the recording, and that edge's lag is the recorded one. So with nothing changed, the
schedule is the recording.

    host    ○──HOST──○──HOST──○ ─ ─ ─ ─ ─ ─ ─○──HOST──○
            │LAUNCH  │LAUNCH                 │WAIT
    stream  └─▶▓▓▓▓●─┴─STREAM─▶▓▓▓▓▓▓▓▓▓▓▓▓●─┘
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Mask, Times

NEVER = -(2**62)
"""The length of an edge that is ignored."""


class LongestPathSolver:
    """Computes the longest path to each node, for many sets of edge lengths in one pass.

    Most nodes form chains: the calls of a thread, or the operations of a stream. Along a chain, a
    node's time is the chain's length up to it plus the running maximum of the edges that enter it,
    which NumPy computes at once. Chains are cut into blocks whose inputs are all known beforehand.

    Sources must precede their targets, and edges be sorted by target. Only a `chainable` edge,
    whose length is never NEVER, continues a chain. Node `count` is time zero, and every other node
    needs an incoming edge.
    """

    def __init__(self, count: int, sources: Indices, targets: Indices, chainable: Mask) -> None:
        levels, chains, taken = [0] * (count + 1), list(range(count + 1)), [False] * (count + 1)
        edges = zip(sources.tolist(), targets.tolist(), chainable.tolist(), strict=True)
        for source, target, continues in edges:
            level = levels[source] + 1
            if continues and not taken[source] and chains[target] == target:
                taken[source], chains[target], level = True, chains[source], level - 1
            if level > levels[target]:
                levels[target] = level
        keys = np.array(levels[:count], np.int64) * count + np.array(chains[:count])
        order = np.argsort(keys, kind="stable")
        self._positions = concatenate(np.argsort(order), count)
        sources, targets = self._positions[sources], self._positions[targets]
        blocks = concatenate(keys[order], -1)
        inside = blocks[sources] == blocks[targets]
        self._along, self._along_targets = np.flatnonzero(inside), targets[inside]
        entering = np.flatnonzero(~inside)
        self._entering = entering[np.argsort(targets[entering], kind="stable")]
        sources, self._targets = sources[self._entering], targets[self._entering]
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        first_edges = np.searchsorted(self._targets, firsts)
        # For each node, the last edge that enters its block at the node or before it.
        last = np.searchsorted(self._targets, np.arange(count), "right") - 1
        last -= np.repeat(first_edges[:-1], np.diff(firsts))
        node_slices, edge_slices = (
            starmap(slice, pairwise(bounds.tolist())) for bounds in (firsts, first_edges)
        )
        self._blocks = [
            (nodes, edges, sources[edges], last[nodes])
            for nodes, edges in zip(node_slices, edge_slices, strict=True)
        ]

    def compute_earliest_times(self, lengths: Times) -> Times:
        """Return a row of node times for each row of edge `lengths`."""
        along = np.zeros((len(self._positions), len(lengths)), np.int64)
        along[self._along_targets] = lengths.T[self._along]
        np.cumsum(along, axis=0, out=along)
        entering = lengths.T[self._entering] - along.take(self._targets, 0)
        times = along  # Each block adds its arrival times in place.
        times[-1] = 0
        for nodes, edges, sources, last in self._blocks:
            reached = times.take(sources, 0)
            reached += entering[edges]
            if len(sources) > 1:
                reached = np.maximum.accumulate(reached).take(last, 0)
            block = times[nodes]
            block += reached
        return np.asarray(times.take(self._positions[:-1], 0).T)


class EdgeKind(IntEnum):
    HOST = auto()
    """Host time between two calls."""
    ORDER = auto()
    """A thread goes on only after it began to wait. It takes no time."""
    LAUNCH = auto()
    STREAM = auto()
    """An operation follows the one before it on its stream, or an event of another stream."""
    WAIT = auto()
    """A call returns once an operation has ended."""
    QUEUE = auto()
    """A launch returns once there is space in the launch queue."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Sources come before their targets, and edges are in order of their targets."""

    times: Times
    """Of each node, as recorded."""
    rows: Indices
    """An operation's row in `get_operations(view)`; NONE for the host's nodes."""
    durations: Times
    threads: Indices
    """The host thread of a node, or the one that launched it."""
    calls: Indices
    """The row in `get_host_calls` of a node's call, or NONE."""
    sources: Indices
    targets: Indices
    lags: Times
    kinds: NDArray[np.int8]
    origins: Mapping[int, int]
    """The nodes that nothing precedes, each with its time in a replay."""
    helpers: Mapping[int, int]
    """Threads that work while another waits for them, such as PyTorch's backward thread."""
    guessed: int
    """The number of waits for an event that the profile does not identify."""

    @cached_property
    def operations(self) -> Indices:
        """The nodes that are GPU operations."""
        return np.flatnonzero(self.rows != NONE)

    @cached_property
    def host_edges(self) -> Indices:
        return np.flatnonzero(self.kinds == EdgeKind.HOST)

    @property
    def chainable(self) -> Mask:
        """The edges along one thread or one stream."""
        return np.isin(self.kinds, [EdgeKind.HOST, EdgeKind.ORDER, EdgeKind.STREAM])

    @cached_property
    def _solver(self) -> LongestPathSolver:
        """An origin follows time zero, by an edge that comes before all others."""
        count, origins = len(self.times), np.array(list(self.origins), np.intp)
        return LongestPathSolver(
            count,
            concatenate(np.full(len(origins), count), self.sources),
            concatenate(origins, self.targets),
            concatenate(np.zeros(len(origins), bool), self.chainable),
        )

    def compute_earliest_times(self, lengths: Times, origins: Mapping[int, int]) -> Times:
        """Return a row of node times for each row of `lengths`: edge lag plus target duration."""
        starts = np.tile([origins[node] for node in self.origins], (len(lengths), 1))
        return self._solver.compute_earliest_times(np.hstack([starts, lengths]))


@dataclass(frozen=True, eq=False)
class Schedule:
    times: Times
    critical_edges: Indices
    """The edge that set each node's time, or NONE."""
    durations: Times


def compute_schedule(
    graph: Graph, lags: Times, durations: Times, origins: Mapping[int, int]
) -> Schedule:
    """Return the earliest time of each node. An edge whose lag is NEVER is ignored."""
    lengths = lags + durations[graph.targets]
    [times] = graph.compute_earliest_times(lengths[None], origins)
    tight_edges = np.flatnonzero(times[graph.sources] + lengths == times[graph.targets])
    critical_edges = np.full(len(times), NONE)
    np.maximum.at(critical_edges, graph.targets[tight_edges], tight_edges)
    return Schedule(times, critical_edges, durations)
