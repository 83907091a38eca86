"""A job: its ranks on one clock, their matched collectives, and any straggler."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Finding
from nscommon.errors import MissingData, UsageError
from nscommon.profile import Capture
from nscommon.progress import report_progress
from nscommon.result import Result
from nsysan.distributed import traffic
from nsysan.distributed.clock_fit import ClockMapping
from nsysan.distributed.clocks import ClockAlignment, align_clocks
from nsysan.distributed.consistency import (
    compute_clock_corrections,
    find_unrelated_ranks,
    has_matchable_collectives,
    infer_world_size,
    warn_job_limits,
)
from nsysan.distributed.drawing import AlignedStep, build_aligned_step
from nsysan.distributed.matching import fill_caller_ranks, match_collectives
from nsysan.distributed.rank_graph import RankGraphRequest
from nsysan.distributed.record import RankRecord, build_rank_records
from nsysan.distributed.stragglers import (
    Straggler,
    StragglerAnalysis,
    StragglerPattern,
    analyze_stragglers,
    compare_with_peers,
    compute_mean_delay,
    explain_straggler,
    find_connected_ranks,
    limit_delay,
    select_notable_rows,
)
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Intervals, get_bounds, iter_groups
from nsysan.model.processes import has_multiple_ranks
from nsysan.model.view import View

_RECORD_COLUMNS = ("input", "pid", "device", "busy_ns", "compute_ns", "exposed_ns")


@dataclass(frozen=True, repr=False)
class Job(Result):
    ranks: pd.DataFrame
    """A row per rank, in order. A rank's position here is its `rank_index`."""
    collectives: pd.DataFrame
    """A row per collective that was matched across its ranks."""
    collective_types: pd.DataFrame
    rank_collectives: pd.DataFrame
    """Wait and transfer per rank and operation."""
    stragglers: StragglerAnalysis | None
    """None where ranks share no collectives, or too few steps."""
    suspect: Straggler | None
    """The worst straggler, even if it delays only some steps."""
    differences: pd.DataFrame
    """What the suspect spends more time on than the others, per step."""
    drawing: AlignedStep | None
    clock_error_ns: int | None
    world_size: int
    unrelated: tuple[int, ...]
    """The indices of the ranks that come from other runs."""
    by_totals: bool
    """Whether the ranks may be of one job, but have too few collectives to match."""
    capture: Capture
    records: Sequence[RankRecord] = field(compare=False)
    clocks: Sequence[ClockMapping] = field(compare=False)
    matched: pd.DataFrame = field(compare=False)
    """Every rank's collectives, as `match_collectives` gives them."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()

    @property
    def late_rank(self) -> Straggler | None:
        """The suspect if its pattern is ALWAYS (consistently late), else None."""
        return (
            self.suspect
            if self.stragglers and self.stragglers.pattern == StragglerPattern.ALWAYS
            else None
        )

    @property
    def straggler_ranks(self) -> list[int]:
        """The rank numbers of the stragglers, the worst first."""
        return self.ranks["rank"].iloc[self.straggler_indices].tolist()

    @property
    def straggler_indices(self) -> list[int]:
        stragglers = self.stragglers
        return stragglers.rank_indices[stragglers.straggler_rows].tolist() if stragglers else []

    def find_rank_index(self, rank: int | None) -> int | None:
        """Return the index of rank number `rank` (None for None); raise if it is unknown."""
        numbers = self.ranks["rank"].tolist()
        if rank is not None and rank not in numbers:
            examples = ", ".join(
                map(str, numbers if len(numbers) <= 8 else [*numbers[:3], "…", numbers[-1]])
            )
            raise UsageError("--rank", f"there is no rank {rank}", f"Choose from: {examples}.")
        return None if rank is None else numbers.index(rank)


def assign_rank_numbers(records: Sequence[RankRecord], input_indices: Sequence[int]) -> list[int]:
    """Return the recorded rank numbers if they are all distinct, and otherwise `input_indices`."""
    recorded = [r.recorded_rank for r in records if r.recorded_rank is not None]
    return recorded if len(set(recorded)) == len(records) else list(input_indices)


def build_job(records: Sequence[RankRecord], numbers: Sequence[int]) -> Job:
    """Align clocks, match collectives and find stragglers; `numbers` are rank numbers."""
    report_progress("Matching collectives across ranks")
    records = [records[rank_index] for rank_index in np.argsort(numbers).tolist()]
    numbers = sorted(numbers)
    records = fill_caller_ranks(records, numbers)
    alignment = align_clocks(records)
    clocks, rows = alignment.clocks, match_collectives(records, alignment)
    rows["rank"] = np.array(numbers)[rows["rank_index"].to_numpy()]
    windows = [
        Intervals.from_bounds(*(np.rint(clock(t)) for t in (r.window.starts, r.window.ends)))
        for r, clock in zip(records, clocks, strict=True)
    ]
    by_rank = {
        rank_index: rows.iloc[members]
        for rank_index, members in iter_groups(rows["rank_index"].to_numpy())
    }
    compared = (
        analyze_stragglers(records, clocks, by_rank, members)
        for members in find_connected_ranks(rows, len(records))
    )
    stragglers = max(filter(None, compared), key=_get_display_priority, default=None)

    inside = [
        windows[rank_index].measure_overlap(*get_bounds(members)) > 0
        for rank_index, members in by_rank.items()
    ]
    in_window = pd.Series(np.concatenate([np.zeros(0, bool), *inside]))
    parts = traffic.with_wait_and_transfer(
        rows[in_window.groupby(rows["instance"]).transform("any")]
    )
    size, unrelated = infer_world_size(records), find_unrelated_ranks(records, alignment)
    shared = traffic.summarize_instances(parts, all_ranks_given=size == len(records))
    suspect, table = None, pd.DataFrame(columns=["kind", "name", "ns", "usual_ns", "extra_ns"])
    if stragglers and len(stragglers.straggler_rows):
        excess = compare_with_peers(records, clocks, stragglers)
        stragglers = limit_delay(stragglers, excess, traffic.measure_end_spread(parts))
        for rank_index in stragglers.rank_indices[stragglers.straggler_rows[:1]]:
            suspect = explain_straggler(
                excess, compute_mean_delay(stragglers), numbers[rank_index], records[rank_index]
            )
            table = select_notable_rows(excess, suspect.late_ns_per_step)
    ranks = _build_rank_table(
        records, numbers, alignment, stragglers, traffic.sum_rank_times(rows, windows)
    )
    return Job(
        ranks,
        shared,
        traffic.summarize_by_type(shared),
        traffic.summarize_by_rank(parts),
        stragglers,
        suspect,
        table,
        build_aligned_step(records, clocks, by_rank, stragglers) if stragglers else None,
        round(max(alignment.errors_ns)) if (rows["instance"] != NONE).any() else None,
        size,
        tuple(unrelated),
        not (len(shared) or unrelated or any(map(has_matchable_collectives, records))),
        records[0].capture,
        records,
        clocks,
        rows,
        tuple(
            warn_job_limits(
                records, ranks, unrelated, len(stragglers.rank_indices) if stragglers else None
            )
        ),
    )


def _get_display_priority(stragglers: StragglerAnalysis) -> tuple[bool, int, float]:
    """Among unconnected groups, prefer one with a straggler, and then the largest."""
    return (
        stragglers.pattern == StragglerPattern.ALWAYS,
        len(stragglers.rank_indices),
        stragglers.gain_ns,
    )


def _build_rank_table(
    records: Sequence[RankRecord],
    numbers: Sequence[int],
    alignment: ClockAlignment,
    stragglers: StragglerAnalysis | None,
    times: pd.DataFrame,
) -> pd.DataFrame:
    ranks = pd.DataFrame(
        {
            "rank": numbers,
            **{key: [getattr(record, key) for record in records] for key in _RECORD_COLUMNS},
            "window_ns": [record.window.total for record in records],
        }
    ).join(times)
    estimates = {
        "late_ns_per_step": pd.Series(stragglers.per_step, stragglers.rank_indices)
        if stragglers
        else np.nan,
        "clock_correction_ns": compute_clock_corrections(records, alignment),
    }
    ranks = ranks.assign(**estimates).round(dict.fromkeys(estimates, 0))
    ranks["pid"] = ranks["pid"].where(ranks["pid"] != NONE)
    return ranks.astype(dict.fromkeys([*estimates, "pid"], "Int64"))


def build_single_file_job(view: View, request: RankGraphRequest | None = None) -> Job:
    """Build a job from one profile's ranks; raise MissingData if it has fewer than two."""
    records = (
        build_rank_records(view, request)
        if has_multiple_ranks(view.profile) and view.device is None
        else []
    )
    if len(records) < 2:
        raise MissingData(view.profile.path, "holds one rank", "Give the profiles of all ranks.")
    return build_job(records, assign_rank_numbers(records, range(len(records))))
