"""The ranks' graphs as one. A matched collective starts to transfer when its last rank arrives.

    rank 0   ──●arrives ─ ─ ─ ─ ─╮          ╭─transfer─▶●leaves──
                                 ├─▶ all in ┤
    rank 1   ────────────●arrives╯          ╰─transfer─▶●leaves──

So the wait is no length in the graph, and follows from the schedule. What a rank waited for one
that is not replayed keeps its length. With nothing changed, the schedule is the recording.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nsysan.distributed.collectives import ONE_WAY
from nsysan.distributed.job import Job
from nsysan.distributed.rank_graph import RankGraph
from nsysan.model.arrays import NONE, filter_rows
from nsysan.model.intervals import Indices, Mask, Times, get_bounds
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.graph import LongestPathSolver

_MAX_CLOCK_ERROR_NS = 200_000
"""Clocks aligned only by sends can be this far off. A long wait that seems to end this shortly
before the other rank arrives was still a wait for it.
"""


@dataclass(frozen=True, eq=False)
class _Links:
    """Edges that the join adds. Each is a fixed time, and a part of one collective's transfer."""

    sources: Indices
    targets: Indices
    fixed_ns: Times
    transfer_ns: Times
    collectives: Indices


class MergedGraph:
    """Nodes: each rank's own, its departure from each collective, the rendezvous, and time zero.

    Edges: each rank's own, the links, and one from time zero to each origin. Times are on the
    common clock.
    """

    def __init__(self, job: Job, ranks: Mapping[int, RankGraph]) -> None:
        """`ranks` is keyed by rank index."""
        self.ranks = list(ranks.values())
        graphs = [rank.graph for rank in self.ranks]
        self.first_nodes = np.cumsum([0, *(len(graph.times) for graph in graphs)])
        self.first_edges = np.cumsum([0, *(len(graph.lags) for graph in graphs)])
        begins = {rank_index: int(rank.graph.times[0]) for rank_index, rank in ranks.items()}
        self.shifts = [
            round(float(job.clocks[rank_index](t))) - t for rank_index, t in begins.items()
        ]
        """What brings each rank's times onto the common clock."""
        rank_times = np.concatenate(
            [g.times + by for g, by in zip(graphs, self.shifts, strict=True)]
        )
        rows = self.collectives = self._select_collectives(job, ranks)
        """The rows of `Job.matched` that are replayed, with the rank's position as its `member`."""
        leaving = self.first_nodes[-1] + np.arange(len(rows))
        self.successors = np.arange(self.first_nodes[-1])
        """For each rank's node, the one that what follows it now waits for."""
        self.successors[rows["leaves"]] = leaving
        links, rendezvous_times = _build_links(rows, rank_times, leaving)
        self._links = links
        self.times = np.concatenate([rank_times, rank_times[rows["leaves"]], rendezvous_times, [0]])
        """As recorded. The node at which a collective's kernel arrives has the time of its end."""
        origins = self.to_job_nodes([np.array(list(graph.origins)) for graph in graphs])
        starts = [
            np.add(list(g.origins.values()), by) for g, by in zip(graphs, self.shifts, strict=True)
        ]
        self._origin_times = np.concatenate(starts)
        self._recorded_origins = self.times[origins]
        sources = self.successors[self.to_job_nodes([graph.sources for graph in graphs])]
        zero = np.full(len(origins), len(self.times) - 1)
        self.sources = np.concatenate([sources, links.sources, zero])
        targets = self.to_job_nodes([graph.targets for graph in graphs])
        self.targets = np.concatenate([targets, links.targets, origins])
        chainable = np.zeros(len(self.sources), bool)
        chainable[: len(sources)] = np.concatenate([graph.chainable for graph in graphs])
        chainable[len(sources) : len(sources) + len(rows)] = True
        self._build_solver(chainable, leaving[np.argsort(self.times[leaving])])
        self._inside = [
            _find_edges_in_calls(rank, nodes) for rank, nodes in self._split_collective_nodes()
        ]

    def to_job_nodes(self, rank_nodes: Sequence[Indices]) -> Indices:
        """Convert one array of node numbers per rank to node numbers of the merged graph."""
        firsts: Indices = np.repeat(self.first_nodes[:-1], list(map(len, rank_nodes)))
        return np.concatenate(rank_nodes) + firsts

    def _select_collectives(self, job: Job, ranks: Mapping[int, RankGraph]) -> pd.DataFrame:
        """Return the matched collectives of `ranks`, with their merged-graph node indices."""
        rows, instances = job.matched, job.matched["instance"]
        last_ns = rows["start_ns"].groupby(instances).transform("max")
        firsts = np.searchsorted(rows["rank_index"].to_numpy(), list(ranks))
        tables = [rank.collectives for rank in self.ranks]
        members = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        offsets, arrives, leaves = np.concatenate([table.to_numpy() for table in tables]).T
        durations = np.concatenate([rank.graph.durations for rank in self.ranks])
        arrives, leaves = (nodes + self.first_nodes[members] for nodes in (arrives, leaves))
        rows = rows.assign(last_ns=last_ns).iloc[offsets + firsts[members]]
        rows = rows.assign(member=members, arrives=arrives, leaves=leaves)
        rows["own_ns"] = durations[leaves]
        return filter_rows(rows, rows["instance"].to_numpy() != NONE).reset_index(drop=True)

    def _split_collective_nodes(self) -> list[tuple[RankGraph, Indices]]:
        """Return each rank with its arrival and departure nodes, as two rows."""
        members = self.collectives["member"].to_numpy()
        nodes = self.collectives[["arrives", "leaves"]].to_numpy().T - self.first_nodes[members]
        cuts = np.searchsorted(members, np.arange(len(self.ranks) + 1))
        return [(self.ranks[n], nodes[:, a:b]) for n, (a, b) in enumerate(pairwise(cuts))]

    def _build_solver(self, chainable: Mask, by_time: Indices) -> None:
        """Set up the longest-path solver, dropping the edges that would close a cycle."""
        count = len(self.times) - 1
        positions = concatenate(
            sort_topologically(count, self.sources, self.targets, by_time), count
        )
        sources, targets = positions[self.sources], positions[self.targets]
        forward = np.flatnonzero((sources < targets) | (sources == count))
        self.kept = forward[np.argsort(targets[forward], kind="stable")]
        """All edges but those that would close a cycle."""
        self._solver = LongestPathSolver(
            count, sources[self.kept], targets[self.kept], chainable[self.kept]
        )
        self._positions = positions[:-1]

    def _compute_rank_lengths(self, member: int, edited: EditedGraph) -> tuple[Times, np.ndarray]:
        """The lengths of one rank's edges, and the factor on each of its transfers."""
        graph, (leaves, edges, owners) = self.ranks[member].graph, self._inside[member]
        durations, lags = edited.durations.copy(), edited.lags.copy()
        before, after = (
            node_durations[leaves] + np.bincount(owners, on_host[edges], len(leaves))
            for node_durations, on_host in ((graph.durations, graph.lags), (durations, lags))
        )
        durations[leaves] = lags[edges] = 0
        return lags + durations[graph.targets], np.where(
            before > 0, after / np.maximum(before, 1), 1
        )

    def compute_edge_lengths(
        self, edited_graphs: Sequence[EditedGraph], *, recorded: bool = False
    ) -> Times:
        """Return the lengths of all edges. With `recorded`, origins keep their recorded times."""
        ranks = [self._compute_rank_lengths(*pair) for pair in enumerate(edited_graphs)]
        links, factors = self._links, np.concatenate([factors for _, factors in ranks])
        transfers = np.rint(links.transfer_ns * factors[links.collectives]).astype(np.int64)
        origins = self._recorded_origins if recorded else self._origin_times
        return np.concatenate(
            [*(lengths for lengths, _ in ranks), links.fixed_ns + transfers, origins]
        )

    def compute_earliest_times(self, lengths: Times) -> Times:
        """From a row of lengths for each case, a row of the nodes' times."""
        return self._solver.compute_earliest_times(lengths[:, self.kept])[:, self._positions]

    def find_link_collectives(self, edges: Indices) -> Indices:
        """Return the row of `collectives` to which each of the link `edges` belongs."""
        return self._links.collectives[edges - int(self.first_edges[-1])]


def _find_edges_in_calls(rank: RankGraph, nodes: Indices) -> tuple[Indices, Indices, Indices]:
    """Return a rank's departure nodes, the host edges inside its collectives, and their owners."""
    graph, (arrives, leaves) = rank.graph, nodes
    edges, owners = [np.arange(0)], [np.arange(0)]
    targets = graph.targets[graph.host_edges]
    for call in np.flatnonzero(arrives != leaves):
        candidates = graph.host_edges[slice(*np.searchsorted(targets, nodes[:, call], "right"))]
        edges.append(
            candidates[graph.threads[graph.targets[candidates]] == graph.threads[leaves[call]]]
        )
        owners.append(np.full(len(edges[-1]), call))
    return leaves, np.concatenate(edges), np.concatenate(owners)


def _build_links(rows: pd.DataFrame, times: Times, leaving: Indices) -> tuple[_Links, Times]:
    """Return the links, each rank's own path first, and the time of each rendezvous."""
    (starts, ends), last = get_bounds(rows), rows["last_ns"].to_numpy()
    arrives, leaves = rows["arrives"].to_numpy(), rows["leaves"].to_numpy()
    # A graph is shifted as a whole, while a clock can also drift.
    arrived, left = times[arrives] - rows["own_ns"].to_numpy(), times[leaves]
    numbers, every = pd.factorize(rows["instance"])[0], np.arange(len(rows))
    rendezvous = leaving[-1:] + 1 + numbers
    met = np.zeros(numbers.max(initial=NONE) + 1, np.int64)
    met[numbers] = last
    for_absent_ns = last - pd.Series(starts).groupby(numbers).transform("max").to_numpy()
    # A sender or a root can leave before the last rank arrives. It then follows the last before it.
    early = np.flatnonzero(
        (last - ends > np.minimum((ends - starts) / 2, _MAX_CLOCK_ERROR_NS))
        & rows["operation"].isin(ONE_WAY).to_numpy()
    )
    arrivals = pd.DataFrame({"number": numbers, "at_ns": starts, "row": every}).sort_values("at_ns")
    exits = pd.DataFrame({"number": numbers[early], "at_ns": ends[early], "own": early})
    pairs = pd.merge_asof(exits.sort_values("at_ns"), arrivals, on="at_ns", by="number")
    early, followed = pairs["own"].to_numpy(np.intp), pairs["row"].to_numpy(np.intp)
    sources, since, ready = rendezvous.copy(), last.copy(), last.copy()
    sources[early], since[early], ready[early] = (
        arrives[followed],
        arrived[followed],
        starts[followed],
    )
    transfers = np.maximum(ends - ready, 0)
    local_fixed = np.minimum(left - arrived - transfers, 0)
    return _Links(
        np.concatenate([leaves, sources, arrives]),
        np.concatenate([leaving, leaving, rendezvous]),
        np.concatenate([local_fixed, left - since - transfers, starts - arrived + for_absent_ns]),
        np.concatenate([transfers * (arrives == leaves), transfers, 0 * transfers]),
        np.tile(every, 3),
    ), met


def sort_topologically(count: int, sources: Indices, targets: Indices, leaving: Indices) -> Indices:
    """Return each node's position in a topological order, by Kahn's algorithm.

    A wrong match or a guessed dependency can close a cycle. The first of `leaving` that lacks only
    its rendezvous then proceeds without it.
    """
    is_inner = sources < count
    sources, targets = sources[is_inner], targets[is_inner]
    by_source = np.argsort(sources, kind="stable")
    firsts = np.searchsorted(sources[by_source], np.arange(count + 1)).tolist()
    following, degrees = targets[by_source].tolist(), np.bincount(targets, minlength=count)
    order, lacking = np.flatnonzero(degrees == 0).tolist(), degrees.tolist()
    waiting, done = leaving.tolist()[::-1], 0
    while done < count:
        if done == len(order):
            while lacking[waiting[-1]] <= 0:
                waiting.pop()
            order.append(next(node for node in reversed(waiting) if lacking[node] == 1))
            lacking[order[-1]] = 0
        node = order[done]
        done += 1
        for target in following[firsts[node] : firsts[node + 1]]:
            lacking[target] -= 1
            if not lacking[target]:
                order.append(target)
    return np.argsort(order)
