"""Job-wide bottlenecks: a slow interconnect, and a pipeline bubble."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nsysan.distributed.clocks import DisjointSets
from nsysan.distributed.collectives import ONE_WAY, CollectiveType
from nsysan.distributed.job import Job
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Intervals, get_bounds, iter_groups
from nsysan.model.view import DEFAULT_LINK_BANDWIDTH

_MAX_LINK_SLOWDOWN = 4
"""Shared switches and two sockets cost PCIe up to about this factor."""
_FASTEST_PCIE = 64e9
"""A faster link to the host leads to no other GPU."""
_LATENCY_NS, _HOP_NS = 100_000, 20_000
"""What a collective may take for no data at all: at once, and for each of its ranks."""
LARGE_BYTES = 1_000_000
_MIN_COLLECTIVE_COUNT = 3


@dataclass(frozen=True)
class SlowLink:
    operation: str
    group_size: int
    median_bytes: float
    bus_bytes_per_second: float
    link_bytes_per_second: float


def find_slow_link(job: Job) -> SlowLink | None:
    """Return the costliest collective type whose fastest quartile is far below the link's rate.

    A profile does not say how the GPUs are connected. But each has a link to the host, and NVLink
    is faster than that, so only a slow network or a wrong path stays far below it.
    """
    rows = job.collectives
    # Waiting for a rank that is missing looks like transfer.
    whole = (rows["rank_count"] == rows["group_size"]).fillna(False).to_numpy(bool)
    large = (rows["bytes"] >= LARGE_BYTES).fillna(False).to_numpy(bool)
    rows = rows[whole & large & rows["bus_bytes_per_second"].notna()]
    rows = rows[~rows["operation"].isin(ONE_WAY)]
    link = min(
        min(r.link_bytes_per_second or DEFAULT_LINK_BANDWIDTH for r in job.records), _FASTEST_PCIE
    )
    moved = rows["bus_bytes_per_second"] * rows["transfer_ns"]
    allowed_ns = _MAX_LINK_SLOWDOWN * moved / link + _LATENCY_NS + _HOP_NS * rows["rank_count"]
    types = [group for _, group in rows.assign(moved=moved).groupby(["operation", "rank_count"])]
    slow = [
        group
        for group in types
        if len(group) >= _MIN_COLLECTIVE_COUNT
        and np.quantile(group["transfer_ns"] / allowed_ns[group.index], 0.25) > 1
    ]
    if not slow:
        return None
    group = max(slow, key=lambda group: int(group["transfer_ns"].sum()))
    return SlowLink(
        str(group["operation"].iloc[0]),
        int(group["rank_count"].iloc[0]),
        float(group["bytes"].median()),
        float(group["moved"].sum() / group["transfer_ns"].sum()),
        link,
    )


_MIN_BUBBLE_SHARE = 0.05
_MIN_SINGLE_WAIT_SHARE = 0.25
"""Filling or draining is one long wait, which holds at least this share of the bubble."""
_MICROBATCH_TOLERANCE = 1.5
"""The sends and the size of the bubble agree on the count of micro-batches within this factor."""


@dataclass(frozen=True)
class PipelineBubble:
    stages: int
    microbatches: int | None
    """None if the sends do not show it."""
    share: float
    """Of a step: what even the busiest stage waits."""


def find_pipeline_bubble(job: Job) -> PipelineBubble | None:
    """Return the time in which pipeline stages have no micro-batch, or None.

    Each of p stages works on m micro-batches, and waits for as long as p − 1 of them take. Halo
    exchanges also send along a chain, but their waits are short, irregular or one-sided.
    """
    if not (stragglers := job.stragglers):
        return None
    steps, rows = stragglers.steps[stragglers.steady], job.matched
    rows = rows[(rows["instance"] != NONE) & rows["rank_index"].isin(stragglers.rank_indices)]
    sends = rows[rows["operation"] == CollectiveType.SEND_RECV]
    ends = sends.groupby("instance").agg(
        low=("rank_index", "min"),
        high=("rank_index", "max"),
        size=("rank_index", "size"),
        at=("end_ns", "max"),
        communicator=("communicator", "first"),
    )
    ends = ends[
        (ends["size"] == 2) & Intervals.from_frame(steps).contains_times(ends["at"].to_numpy())
    ]
    per_step = ends.groupby(["low", "high"]).size() / len(steps)
    per_step = per_step[per_step >= 0.5]
    chains = _find_chains(per_step.index.to_frame().to_numpy(), len(job.records))
    if not chains:
        return None
    stages = max(map(len, chains))
    rank_indices = np.concatenate([chain for chain in chains if len(chain) == stages])
    waits = (stragglers.stalled - stragglers.in_transfer)[
        np.isin(stragglers.rank_indices, rank_indices)
    ][:, stragglers.steady]
    share = float(np.median(waits.min(axis=0) / steps["duration_ns"].to_numpy()))
    at_once_ns = _measure_recurring_wait(rows[rows["rank_index"].isin(rank_indices)], steps)
    if not (
        share >= _MIN_BUBBLE_SHARE
        and at_once_ns >= _MIN_SINGLE_WAIT_SHARE * share * steps["duration_ns"].median()
    ):
        return None
    implied, sent = (stages - 1) * (1 - share) / share, float(per_step.median())
    if implied > _MICROBATCH_TOLERANCE * sent:
        return None
    # A micro-batch passes between two stages twice, unless there is no backward pass.
    directed = ends["communicator"].astype(str).str.contains("→").all()
    count = ends.groupby(["low", "high", "communicator"], observed=True).size().median()
    count /= len(steps) * (1 if directed else 2)
    is_consistent = (
        count == round(count)
        and implied / _MICROBATCH_TOLERANCE**2 < count < implied * _MICROBATCH_TOLERANCE
    )
    return PipelineBubble(stages, round(count) if is_consistent else None, share)


def _find_chains(pairs: Indices, count: int) -> list[Indices]:
    """Return the connected sets of ranks in which each sends to at most two others."""
    sets, partners = (
        DisjointSets(count),
        np.bincount(pairs.ravel().astype(np.intp), minlength=count),
    )
    for low, high in pairs.tolist():
        sets.merge_sets(low, high)
    joined = (
        members
        for _, members in iter_groups(
            np.array([sets.find_root(rank_index) for rank_index in range(count)])
        )
    )
    return [members for members in joined if 0 < partners[members].max() <= 2]


def _measure_recurring_wait(rows: pd.DataFrame, steps: pd.DataFrame) -> float:
    """Return the minimum over ranks of each rank's longest recurring stall.

    A stall recurs at one position in most steps, and counts with its lower quartile.
    """
    rows = rows[Intervals.from_frame(steps).contains_times(rows["ready_ns"].to_numpy())]
    step = np.searchsorted(get_bounds(steps)[1], rows["ready_ns"], "right")
    position = rows.groupby(["rank_index", "stream", step]).cumcount()
    waits = (rows["ready_ns"] - rows["stall_ns"]).groupby(
        [rows["rank_index"], rows["stream"], position]
    )
    usual = waits.quantile(0.25)[2 * waits.size() > len(steps)]
    return float(usual.groupby("rank_index").max().min())
