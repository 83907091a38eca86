"""Checks that the profiles belong to one job and one capture, and the resulting warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.files import get_natural_sort_key
from nscommon.units import format_share, format_time, pluralize
from nsysan.distributed.clocks import ClockAlignment, are_disjoint_in_time, get_stored_offset
from nsysan.distributed.record import RankRecord

_MAX_UNMATCHED_SHARE = 0.02
_MAX_CLOCK_ERROR_NS = 100_000_000
_MIN_COLLECTIVE_COUNT = 3

_WARN_UNRELATED_RUNS = register_warning_code(
    "unrelated_runs", "Some profiles do not seem to come from the same job.", decisive=True
)
_WARN_PARTIAL_JOB = register_warning_code(
    "partial_job", "The job had more ranks than were given.", decisive=True
)
_WARN_UNMATCHED_COLLECTIVES = register_warning_code(
    "unmatched_collectives", "Some collectives could not be matched with those of other ranks."
)
_WARN_CLOCK_OFFSET = register_warning_code(
    "clock_offset", "A rank's stored start time is 100 ms or more from what its collectives show."
)
_WARN_RANKS_NOT_COMPARED = register_warning_code(
    "ranks_not_compared", "Some ranks are left out of the search for a straggler.", decisive=True
)


def find_unrelated_ranks(records: Sequence[RankRecord], alignment: ClockAlignment) -> list[int]:
    """Return the indices in `records` of ranks that belong to a different job than the majority."""
    main = int(np.bincount(alignment.roots).argmax())
    # Some ranks of a large job can have no communicator in common.
    is_part = len({record.recorded_rank for record in records} - {None}) == len(records)
    is_part &= infer_world_size(records) > len(records)
    return [
        rank_index
        for rank_index, (record, root) in enumerate(zip(records, alignment.roots, strict=True))
        if root != main
        and (
            are_disjoint_in_time(record, records[main])
            or (
                has_matchable_collectives(record)
                and has_matchable_collectives(records[main])
                and not is_part
            )
        )
    ]


def has_matchable_collectives(record: RankRecord) -> bool:
    """Return True if the rank has enough collectives to detect a shared communicator."""
    return len(record.collectives) >= _MIN_COLLECTIVE_COUNT


def compute_clock_corrections(
    records: Sequence[RankRecord], alignment: ClockAlignment
) -> "pd.Series[float]":
    """Return how far the collectives move each stored start time, relative to the median rank."""
    offsets = pd.Series(
        [
            float(clock(record.gpu_extent[0]))
            - record.gpu_extent[0]
            - get_stored_offset(record, records[root])
            for record, clock, root in zip(records, alignment.clocks, alignment.roots, strict=True)
        ]
    )
    roots = np.array(alignment.roots)
    usual = offsets.groupby(roots).transform("quantile", 0.5, interpolation="lower")
    return (offsets - usual).where(np.bincount(roots)[roots] > 1)


def infer_world_size(records: Sequence[RankRecord]) -> int:
    """Return a lower bound on the job's rank count."""
    sizes = [record.collectives["group_size"].to_numpy().max(initial=0) for record in records]
    sizes += [max(r.world_size or 0, (r.recorded_rank or 0) + 1) for r in records]
    return int(max(len(records), *sizes))


def warn_job_limits(
    records: Sequence[RankRecord],
    ranks: pd.DataFrame,
    unrelated: Sequence[int],
    compared: int | None,
) -> Iterator[AnalysisWarning]:
    """Yield warnings on unrelated or missing ranks, unmatched time and clock offsets."""
    if unrelated:
        main = next(
            record for rank_index, record in enumerate(records) if rank_index not in unrelated
        )
        first, files = (
            records[unrelated[0]],
            len({records[rank_index].input for rank_index in unrelated}),
        )
        also = f" (and {pluralize(files - 1, 'other profile')})" * (files > 1)
        reason = "they were recorded at different times, and " * are_disjoint_in_time(first, main)
        yield _WARN_UNRELATED_RUNS(
            f"{PurePath(first.input).name}{also} does not seem to come from the same job as "
            f"{PurePath(main.input).name}: {reason}no collectives of the two line up.",
            "Give the ranks of one run. To compare runs, use nsysan compare.",
        )
    if (size := infer_world_size(records)) > len(records) > 1:
        yield _WARN_PARTIAL_JOB(
            f"These are {len(records):,} of at least {size:,} ranks. Waiting for one of the others "
            "counts as transfer, so the straggler may be a missing rank.",
            "Give the profiles of all ranks.",
        )
    whole_ns, unmatched_ns = ranks["collective_ns"].sum(), ranks["unmatched_ns"].sum()
    if len(records) - len(unrelated) > 1 and unmatched_ns > _MAX_UNMATCHED_SHARE * whole_ns:
        yield _WARN_UNMATCHED_COLLECTIVES(
            f"{format_share(unmatched_ns / whole_ns)} of the time in collectives is neither wait "
            "nor transfer: those collectives were not found on all of their ranks.",
            "Record all ranks over the same steps. With nsys, export with --include-json=true, "
            "which keeps NCCL's communicators.",
        )
    off = ranks["clock_correction_ns"].astype(float).abs().fillna(0)
    if off.max() >= _MAX_CLOCK_ERROR_NS:
        yield _WARN_CLOCK_OFFSET(
            f"By its collectives, the clock of rank {ranks['rank'].iloc[off.argmax()]} is "
            f"{format_time(off.max())} off. The figures are corrected for that.",
            "If that is implausible, check that the profiles come from one run.",
        )
    if compared and (left := len(records) - len(unrelated) - compared) > 0:
        yield _WARN_RANKS_NOT_COMPARED(
            f"The search for a straggler leaves out {left:,} of {len(records):,} ranks, which "
            "share no collectives with the others, or few steps.",
            "Record all ranks over the same steps, or give those ranks on their own.",
        )


def find_other_cycles(records: Sequence[RankRecord]) -> list[RankRecord]:
    """Return the records to drop if a profiler schedule wrote several per rank.

    The last of the cycles with the most ranks remains.
    """
    by_rank = defaultdict(list)
    for record in sorted(records, key=_get_recording_order):
        known = record.recorded_rank is not None
        by_rank[known, record.recorded_rank if known else record.pid].append(record)
    ranks = list(by_rank.values())
    longest = max(ranks, key=len, default=[])
    if len(longest) < 2 or not all(map(_are_one_rank, ranks, [len(ranks)] * len(ranks))):
        return []
    if all(len(rank_records) == len(longest) for rank_records in ranks):
        return [record for rank_records in ranks for record in rank_records[:-1]]
    cycles = [
        [
            alike[-1]
            for rank_records in ranks
            if (alike := [r for r in rank_records if not _are_different_cycles(r, anchor)])
        ]
        for anchor in reversed(longest)
    ]
    retained = max(cycles, key=len)
    return [record for record in records if record not in retained]


def _get_recording_order(record: RankRecord) -> tuple[object, ...]:
    """Return a sort key: start time, first profiler step number, then input path."""
    return (
        record.start_epoch_ns or 0,
        min(_parse_step_numbers(record), default=0),
        get_natural_sort_key(record.input),
    )


def _parse_step_numbers(record: RankRecord) -> set[int]:
    """Return the numbers N of the rank's `ProfilerStep#N` steps."""
    numbers = record.steps["name"].astype(str).str.extract(r"^ProfilerStep#([0-9]{1,15})$")[0]
    return set(map(int, numbers.dropna()))


def _has_disjoint_steps(record: RankRecord, other: RankRecord) -> bool:
    """Return whether both records have profiler step numbers, and share none."""
    steps, others = _parse_step_numbers(record), _parse_step_numbers(other)
    return bool(steps and others) and steps.isdisjoint(others)


def _are_different_cycles(record: RankRecord, other: RankRecord) -> bool:
    """Return whether the records are disjoint in profiler step numbers or in time."""
    return _has_disjoint_steps(record, other) or are_disjoint_in_time(record, other)


def _are_one_rank(records: Sequence[RankRecord], rank_count: int) -> bool:
    """Return True if `records` are cycles of one rank, not concurrent processes with equal IDs."""
    first, last = records[0], records[-1]
    if first is last or _has_disjoint_steps(first, last):
        return True
    if first.recorded_rank is None:
        return False
    return rank_count > 1 and (are_disjoint_in_time(first, last) or first.pid == last.pid)
