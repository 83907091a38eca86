"""The edits that make a straggler as fast as the other ranks.

Its kernels are compared with theirs by name, and its host time by range and by the operation that
follows. That finds a delay anywhere, even without ranges.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass
from nsysan.distributed.job_replay import JobReplay
from nsysan.distributed.rank_graph import RankGraph
from nsysan.distributed.stragglers import (
    MAX_PEERS,
    MIN_DELAY_SHARE,
    StragglerAnalysis,
    StragglerPattern,
    compute_mean_delay,
    mark_delayed_steps,
)
from nsysan.model.intervals import Intervals, Mask, get_bounds
from nsysan.replay.edits import Edit, OnRanks, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_KEYS = ["group", "key"]
_MIN_MATCHED_SHARE = 0.98
"""An unmatched collective keeps its length, and with it a wait that the straggler may cause."""


def build_rebalancing_edits(run: JobReplay, stragglers: StragglerAnalysis) -> OnRanks | None:
    """Return None if the replay lacks a straggler, its peers, the delayed steps or matched
    partners.
    """
    replayed = sum(len(rank.collectives) for rank in run.ranks.values())
    if len(run.joined.collectives) < _MIN_MATCHED_SHARE * replayed:
        return None
    late = run.job.straggler_indices
    others = [rank_index for rank_index in run.ranks if rank_index not in late]
    peers = others[:: -(-len(others) // MAX_PEERS) or 1]
    always = stragglers.pattern == StragglerPattern.ALWAYS
    if not (peers and set(late) <= set(run.ranks) and (always or run.is_whole)):
        return None
    times = Intervals.from_frame(stragglers.steps, mark_delayed_steps(stragglers))
    step_masks = {
        rank_index: _mark_steps_within(run, rank_index, times) for rank_index in (*late, *peers)
    }
    if not all(mask.any() for mask in step_masks.values()):
        return None
    usual = [
        _compute_median_profile(
            [
                _compute_step_means(rows(run.ranks[rank_index]), step_masks[rank_index])
                for rank_index in peers
            ]
        )
        for rows in (_build_kernel_table, _build_host_table)
    ]
    edits = {}
    for rank_index in late:
        rank, steps = run.ranks[rank_index], step_masks[rank_index]
        edited = np.ones(len(steps), bool) if always else steps
        work = _with_excess(_build_kernel_table(rank), usual[0], steps)
        host = _with_excess(_build_host_table(rank), usual[1], steps)
        edits[rank_index] = [
            Scale(edited[work["step"]], work["factor"].to_numpy()),
            *_build_host_edits(
                host[edited[host["step"]]], MIN_DELAY_SHARE * compute_mean_delay(stragglers)
            ),
        ]
    return OnRanks(edits)


def _mark_steps_within(run: JobReplay, rank_index: int, times: Intervals) -> Mask:
    """Mark the rank's weighted steps whose midpoint, on the job's clock, is in `times`."""
    steps = run.ranks[rank_index].steps
    middles = run.job.clocks[rank_index](np.add(*get_bounds(steps)) / 2).astype(np.int64)
    return times.contains_times(middles) & (steps["weight"] > 0).to_numpy()


def _build_kernel_table(rank: RankGraph) -> pd.DataFrame:
    """Return `group`, `key`, `step` and `ns` of each operation; 0 ns for a collective."""
    work, graph = rank.operations, rank.graph
    times = graph.durations[graph.operations] * (work["category"] != KernelClass.COMMUNICATION)
    return work[["step"]].assign(group="", key=work["name"].astype(object), ns=times)


def _build_host_table(rank: RankGraph) -> pd.DataFrame:
    """Return the same columns for the host's segments, with their `thread` and span."""
    host, graph = rank.host, rank.graph
    nodes = graph.targets[host["edge"]]
    following = np.searchsorted(graph.operations, nodes)
    return host.assign(
        group=host["range"].astype(object),
        key=rank.operations["name"].to_numpy(object).take(following, mode="wrap"),
        ns=(host["end_ns"] - host["start_ns"]) * ~np.isin(nodes, rank.collectives["leaves"]),
        thread=graph.threads[nodes],
    )


def _compute_step_means(rows: pd.DataFrame, steps: Mask) -> "pd.Series[float]":
    """Return the mean time per step for each key, over the steps in mask `steps`."""
    sums: pd.Series[float] = rows[steps[rows["step"]]].groupby(_KEYS)["ns"].sum()
    return sums / int(steps.sum())


def _compute_median_profile(times: Sequence["pd.Series[float]"]) -> "pd.Series[float]":
    """Return each group's median total, divided among its keys as on all ranks together."""
    table = pd.concat(times, axis=1).fillna(0)
    shares = table.sum(axis=1) / table.sum(axis=1).groupby("group").transform("sum").clip(lower=1)
    return shares * table.groupby("group").transform("sum").median(axis=1)


def _with_excess(rows: pd.DataFrame, usual: "pd.Series[float]", steps: Mask) -> pd.DataFrame:
    """Add the `excess_ns` per step of each row's key, and the `factor` that removes it.

    The slower keys shrink until their group takes as long as on the other ranks.
    """
    means = _compute_step_means(rows, steps)
    more = means.sub(usual, fill_value=0)
    net, gross = (t.groupby("group").transform("sum") for t in (more, more.clip(lower=0)))
    excess = (more.clip(lower=0) * net.clip(lower=0) / gross.clip(lower=1)).reindex(means.index)
    corrections = pd.DataFrame({"excess_ns": excess, "factor": 1 - excess / means.clip(lower=1)})
    return rows.join(corrections, on=_KEYS).fillna({"excess_ns": 0, "factor": 1})


def _build_host_edits(rows: pd.DataFrame, notable_ns: float) -> Iterator[Edit]:
    """Yield one edit per large excess, and one for all the small ones, as on a slow CPU."""
    is_large = rows["excess_ns"] >= notable_ns
    for pieces in (*(group for _, group in rows[is_large].groupby(_KEYS)), rows[~is_large]):
        if pieces["ns"].any():
            yield ScaleHost(
                union_by_thread(pieces), np.average(pieces["factor"], weights=pieces["ns"])
            )
