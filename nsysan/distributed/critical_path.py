"""A job's critical path. At a collective it crosses to the rank that arrived last."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nsysan.distributed.job_replay import JobReplay
from nsysan.distributed.rank_graph import RankGraph
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.intervals import Indices, Times, get_bounds, iter_groups
from nsysan.replay.critical_path import (
    EARLIER_WORK,
    NO_RANGE,
    PartKind,
    get_part_kinds,
    label_waits,
)
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.edits import Edit
from nsysan.replay.graph import EdgeKind

OTHER_RANKS = "ranks that are not replayed"


def trace_job_path(run: JobReplay, edits: Sequence[Edit] | None = None) -> pd.DataFrame:
    """Return the critical path through the counted steps: `rank`, `kind`, `name`, `range`, `ns`.

    Without `edits` it is that of the recording. A collective contributes only its transfer.
    """
    joined, edited_graphs = run.joined, run.apply_edits(edits or ())
    edges, times, first, rest_ns = _walk_path(
        run, joined.compute_edge_lengths(edited_graphs, recorded=edits is None)
    )
    is_link = edges >= joined.first_edges[-1]
    links = joined.collectives.iloc[joined.find_link_collectives(edges[is_link])]
    meets = joined.targets[edges[is_link]] >= joined.first_nodes[-1] + len(joined.collectives)
    members = np.searchsorted(joined.first_edges, edges, "right") - 1
    members[is_link] = links["member"]
    links = links.assign(ns=times[is_link], meets=meets)
    numbers = run.numbers
    whose = np.searchsorted(joined.first_nodes[:-1], first, "right") - 1
    segments = [_describe_waits(EARLIER_WORK, np.array([rest_ns])).assign(rank=numbers[whose])]
    for member, rows in iter_groups(members):
        rank, rank_rows = joined.ranks[member], rows[~is_link[rows]]
        edge_parts = _describe_edges(
            rank,
            edited_graphs[member],
            edges[rank_rows] - joined.first_edges[member],
            times[rank_rows],
        )
        shared = _describe_links(rank, links[links["member"] == member], joined.first_nodes[member])
        segments += [
            part.assign(rank=numbers[member]) for part in (*edge_parts, *shared) if len(part)
        ]
    return pd.concat(segments, ignore_index=True)


def _walk_path(run: JobReplay, lengths: Times) -> tuple[Indices, Times, int, int]:
    """Return the critical edges from the reference rank's last step to its first, and their times.

    Also return the node reached, and the time left if that rank's replay begins later.
    """
    joined, counted = run.joined, np.flatnonzero(run.counted[run.reference_member])
    [times] = joined.compute_earliest_times(lengths[None])
    inner = joined.kept[joined.sources[joined.kept] < len(times)]
    sources, targets = joined.sources[inner], joined.targets[inner]
    holding = inner[times[sources] + lengths[inner] == times[targets]]
    critical_edges = np.full(len(times), NONE)
    np.maximum.at(critical_edges, joined.targets[holding], holding)
    start_ns = run.compute_step_edges(times)[run.reference_member, counted[0]]
    node = run.find_last_node(times, run.reference_member, counted[-1])
    until_ns, steps = times[node], []
    while until_ns > start_ns and (edge := critical_edges[node]) != NONE:
        node = joined.sources[edge]
        if (since_ns := max(times[node], start_ns)) < until_ns:
            steps.append((edge, until_ns - since_ns))
            until_ns = since_ns
    edges, spent = np.array(steps, np.int64).reshape(-1, 2).T
    return edges, spent, node, until_ns - start_ns


def _describe_edges(
    rank: RankGraph, edited: EditedGraph, edges: Indices, times: Times
) -> Iterator[pd.DataFrame]:
    """Yield segments for `edges`. Each includes its target's duration, except for a collective."""
    graph, on_host = rank.graph, rank.graph.kinds[edges] == EdgeKind.HOST
    yield _describe_host_edges(rank, edited, pd.Series(times[on_host], edges[on_host]))
    edges, times = edges[~on_host], times[~on_host]
    nodes = graph.targets[edges]
    runs = graph.rows[nodes] != NONE
    operation_ns = np.where(runs, np.maximum(times - np.maximum(edited.lags[edges], 0), 0), 0)
    yield _describe_operations(rank, nodes[runs], operation_ns[runs])
    copies = np.isin(nodes, graph.operations[rank.operations["kind"] == OperationKind.TRANSFER])
    names = label_waits(graph.kinds[edges], graph.lags[edges], copies)
    yield _describe_waits(names, times - operation_ns)


def _describe_operations(rank: RankGraph, nodes: Indices, times: Times) -> pd.DataFrame:
    """Return critical-path rows (name, range, kind, ns) for the operations at `nodes`."""
    work = rank.operations.iloc[np.searchsorted(rank.graph.operations, nodes)]
    return work[["name", "range"]].astype(object).assign(kind=get_part_kinds(work), ns=times)


def _describe_waits(names: object, times: Times) -> pd.DataFrame:
    """Return critical-path rows of kind WAIT, with `times` as their durations."""
    return pd.DataFrame({"ns": times, "name": names, "range": names, "kind": PartKind.WAIT.value})


def _describe_host_edges(
    rank: RankGraph, edited: EditedGraph, times: "pd.Series[int]"
) -> pd.DataFrame:
    """Divide the time of each edge among the ranges that it runs through."""
    host, graph = rank.host[rank.host["edge"].isin(times.index)], rank.graph
    edges = host["edge"].to_numpy()
    lengths = pd.Series(
        edited.compute_host_time(graph.threads[graph.targets[edges]], *get_bounds(host)) + 1e-3
    )
    shares = (lengths / lengths.groupby(edges).transform("sum")).to_numpy()
    names = host["range"].to_numpy(object)
    columns = {"ns": shares * times[edges].to_numpy(), "name": names, "range": names}
    return pd.DataFrame(columns).assign(kind=PartKind.HOST.value)


def _describe_links(
    rank: RankGraph, links: pd.DataFrame, first_node: int
) -> Iterator[pd.DataFrame]:
    """Yield critical-path rows for waits on other ranks, collective kernels and calls."""
    yield _describe_waits(OTHER_RANKS, links["ns"][links["meets"]].to_numpy())
    links = links[~links["meets"]]
    kernels, calls = (
        links[(links["arrives"] == links["leaves"]) == is_kernel] for is_kernel in (True, False)
    )
    yield _describe_operations(
        rank, kernels["leaves"].to_numpy() - first_node, kernels["ns"].to_numpy()
    )
    names = calls["kernel"].astype(object)
    yield calls[["ns"]].assign(name=names, range=NO_RANGE, kind=PartKind.HOST.value)
