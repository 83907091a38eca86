"""One step of a few ranks, on the common clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nsysan.distributed.clock_fit import ClockMapping, Floats
from nsysan.distributed.record import RankRecord
from nsysan.distributed.stragglers import StragglerAnalysis, mark_delayed_steps
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.windows import BIN_COUNT

_MAX_RANKS = 8


@dataclass(frozen=True, eq=False)
class DrawnRank:
    rank_index: int
    phases: pd.DataFrame
    """Its ranges, with times from the step's start."""
    shares: Mapping[str, Floats]
    """Of each bin: `compute`, `wait`, `transfer` and `unmatched`."""


@dataclass(frozen=True, eq=False)
class AlignedStep:
    name: str
    duration_ns: int
    ranks: Sequence[DrawnRank]


def build_aligned_step(
    records: Sequence[RankRecord],
    clocks: Sequence[ClockMapping],
    rows: dict[int, pd.DataFrame],
    stragglers: StragglerAnalysis,
) -> AlignedStep:
    """Return the step with the median delay, for its latest rank and a sample of the others."""
    worst = (
        stragglers.late[stragglers.straggler_rows[0]]
        if len(stragglers.straggler_rows)
        else stragglers.late.max(axis=0)
    )
    columns = np.flatnonzero(
        mark_delayed_steps(stragglers) if len(stragglers.straggler_rows) else stragglers.steady
    )
    column = columns[np.argsort(worst[columns], kind="stable")[len(columns) // 2]]
    step, order = (
        stragglers.steps.iloc[column],
        np.argsort(-stragglers.late[:, column], kind="stable"),
    )
    spread = np.linspace(1, len(order) - 1, _MAX_RANKS - 1).round().astype(int)
    edges = np.linspace(step["start_ns"], step["end_ns"], BIN_COUNT + 1).round().astype(np.int64)
    ranks = [
        _build_drawn_rank(
            rank_index, records[rank_index], clocks[rank_index], rows[rank_index], edges
        )
        for rank_index in np.unique(stragglers.rank_indices[order[[0, *spread]]]).tolist()
    ]
    return AlignedStep(step["name"], int(step["duration_ns"]), ranks)


def _build_drawn_rank(
    rank_index: int, record: RankRecord, clock: ClockMapping, rows: pd.DataFrame, edges: np.ndarray
) -> DrawnRank:
    """Bin a rank's compute, wait, transfer and unmatched shares on the shared clock."""
    waits = Intervals.from_bounds(rows["start_ns"], rows["ready_ns"])
    matched = Intervals.from_frame(rows, rows["instance"].to_numpy() != NONE)
    local_edges = clock.invert_mapping()(edges)
    compute = record.activity.interpolate_compute(local_edges[:-1], local_edges[1:]) / np.maximum(
        np.diff(local_edges), 1
    )
    parts = {
        "wait": waits,
        "transfer": matched - waits,
        "unmatched": Intervals.from_frame(rows) - matched,
    }
    shares = {name: times.compute_bin_shares(edges) for name, times in parts.items()}
    # Where both run, each gets half of the lane.
    total_share = compute + sum(shares.values())
    scale = np.maximum(total_share, 1)
    starts, ends = (clock(times) - edges[0] for times in get_bounds(record.activity.phases))
    phases = record.activity.phases.assign(start_ns=starts, end_ns=ends)
    return DrawnRank(
        rank_index,
        phases[(ends > 0) & (starts < edges[-1] - edges[0])],
        {name: share / scale for name, share in {"compute": compute, **shares}.items()},
    )
