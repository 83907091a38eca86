"""Finds the straggler of each step, and what it did that the other ranks did not.

Ranks that share collectives take equally long per step. Each spends the step on local work, or
stalled in a collective. A rank's delay is therefore how much less it stalls than the median rank:

    median      ████████▒▒▒▒▒▒▒▒▒▒▒▒▒▒      █ local work, on the host or the GPU
    straggler   ··········████████▒▒▒▒      ▒ stalled
                        ╰─ delay ╯

Summing the waits would overcount: where collectives overlap with compute, the other ranks wait
for the same delay in each of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from itertools import compress

import numpy as np
import pandas as pd

from nsysan.distributed.activity import ActivityKind
from nsysan.distributed.clock_fit import ClockMapping, Floats
from nsysan.distributed.clocks import DisjointSets
from nsysan.distributed.record import RankRecord
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Intervals, Mask, get_bounds, iter_groups
from nsysan.model.statistics import compute_t_quantile
from nsysan.model.steps.loop import StepKind
from nsysan.model.steps.ranges import LIBRARY_RANGE

_MIN_STEP_COUNT = 2
MIN_STRAGGLER_SHARE = 0.03
"""A rank is a straggler from a delay of this share of a step."""
_FALSE_POSITIVE_RATE = 0.01
"""The chance of naming any rank where all are alike, if they vary normally."""
_MIN_CONCLUSIVE_STEPS = 5
_MIN_STEP_DELAY_SHARE = 0.1
"""A rank delays one step from this share of the median step."""
_MIN_SINGLE_RANK_SHARE = 0.8
_MIN_MOVING_SHARE = 0.05


class StragglerPattern(StrEnum):
    ALWAYS = auto()
    """The same ranks are late in the steady steps."""
    SOMETIMES = auto()
    """One rank delays some of the steps."""
    MOVING = auto()
    UNSURE = auto()
    """A rank was late, in too few steps to rule out chance."""
    NONE = auto()


@dataclass(frozen=True, eq=False)
class StragglerAnalysis:
    """The arrays have a row for each of `rank_indices`, and a column for each of `steps`."""

    rank_indices: Indices
    steps: pd.DataFrame
    """The steps that all these ranks recorded, on the common clock, by one rank's index."""
    stalled: Floats
    late: Floats
    """How much less a rank stalled than the typical one. It is negative for an early rank."""
    in_transfer: Floats
    """The part of `stalled` after the last rank had arrived."""
    compute_ns: Floats
    """Each rank's compute in a mean step."""
    free_compute_ns: float
    """The least compute that any rank has in a mean step with no collective beside it."""
    pattern: StragglerPattern
    straggler_rows: Indices
    """The rows of the stragglers, the worst first."""
    is_delayed: Mask
    """The steps that the worst straggler delays."""
    noise_ns: int = 0
    """Upper bound on an apparent delay with no rank-local cause; 0 if there is none."""

    @property
    def steady(self) -> Mask:
        return _mark_steady(self.steps)

    @property
    def mean_step_ns(self) -> int:
        return round(float(self.steps["duration_ns"].mean()))

    @property
    def per_step(self) -> Floats:
        """Each rank's mean over the steady steps."""
        means: Floats = self.late[:, self.steady].mean(axis=1)
        return means

    @property
    def gain_ns(self) -> float:
        """The time per mean step saved without the stragglers; the next slowest rank then limits
        it.
        """
        rest = np.delete(self.late, self.straggler_rows, axis=0).max(axis=0, initial=0)
        return float((self.late.max(axis=0) - rest * bool(len(self.straggler_rows))).mean())


def find_connected_ranks(rows: pd.DataFrame, count: int) -> list[Indices]:
    """Return the sets of ranks that collectives connect, the largest first."""
    shared = rows.loc[rows["instance"] != NONE, ["instance", "rank_index"]]
    pairs = shared.assign(instance=shared.groupby("instance")["rank_index"].transform("min"))
    sets = DisjointSets(count)
    for first, second in pairs.drop_duplicates().to_numpy().tolist():
        sets.merge_sets(first, second)
    components = [
        members
        for _, members in iter_groups(
            np.array([sets.find_root(rank_index) for rank_index in range(count)])
        )
    ]
    return sorted(
        (members for members in components if len(members) > 1), key=lambda members: -len(members)
    )


def analyze_stragglers(
    records: Sequence[RankRecord],
    clocks: Sequence[ClockMapping],
    rows: dict[int, pd.DataFrame],
    rank_indices: Indices,
) -> StragglerAnalysis | None:
    """Return each rank's delay per step, or None if the ranks share too few steps."""
    if (steps := _select_reference_steps(records, clocks, rank_indices)) is None:
        return None
    covered = np.array(
        [_mark_covered_steps(records[p], clocks[p], rows[p], steps) for p in rank_indices]
    )
    # A rank with a much shorter capture would leave the others few steps to compare.
    counts = covered.sum(axis=1)
    compared = 2 * counts >= np.sort(counts)[-2]
    rank_indices, steps = rank_indices[compared], steps[covered[compared].all(axis=0)]
    if len(steps) < _MIN_STEP_COUNT:
        return None
    stalled, in_transfer, waiting = np.array(
        [list(_measure_stalls(rows[rank_index], steps)) for rank_index in rank_indices], float
    ).transpose(1, 0, 2)
    typical = np.quantile(stalled, 0.5, axis=0, method="higher")
    # Compute that hides a transfer also stalls less, and makes nobody wait.
    late = np.minimum(typical - stalled, waiting.max(axis=0))
    compute, free = np.array(
        [_measure_compute(records[p], clocks[p], rows[p], steps) for p in rank_indices]
    ).T
    pattern, culprits = _classify_pattern(stalled, late, steps)
    held_up = _mark_delayed(late[culprits[:1]].sum(axis=0), steps)
    return StragglerAnalysis(
        rank_indices,
        steps,
        stalled,
        late,
        in_transfer,
        compute,
        free.min(),
        pattern,
        culprits,
        held_up,
    )


def _select_reference_steps(
    records: Sequence[RankRecord], clocks: Sequence[ClockMapping], rank_indices: Indices
) -> pd.DataFrame | None:
    """Return the steady steps and outliers of a rank whose step has the median length."""
    looping = [rank_index for rank_index in rank_indices if len(records[rank_index].steps)]
    if not looping:
        return None
    lengths = np.array(
        [np.median(np.subtract(*get_bounds(records[p].steps)[::-1])) for p in looping]
    )
    usual = (
        np.abs(np.log(np.maximum(lengths, 1) / max(np.quantile(lengths, 0.5, method="higher"), 1)))
        < 0.3
    )
    rank_index = max(
        compress(looping, usual), key=lambda rank_index: len(records[rank_index].steps)
    )
    steps = records[rank_index].steps
    starts, ends = (
        np.rint(clocks[rank_index](times)).astype(np.int64) for times in get_bounds(steps)
    )
    steps = steps.assign(start_ns=starts, end_ns=ends, duration_ns=ends - starts)
    counted: Mask = steps["kind"].isin([StepKind.STEADY, StepKind.OUTLIER]).to_numpy()
    usable: pd.DataFrame = steps[counted & (ends > starts)]
    return usable


def _mark_covered_steps(
    record: RankRecord, clock: ClockMapping, rows: pd.DataFrame, steps: pd.DataFrame
) -> Mask:
    """Return a mask of the `steps` that a rank recorded whole, after its first matched collective.
    Warm-up and partial steps are excluded.
    """
    starts, ends = get_bounds(steps)
    slack = (ends - starts) // 10
    first_ns = rows["end_ns"][rows["instance"] != NONE].min()
    last_ns = max([record.gpu_extent[1], *record.steps["end_ns"][-1:]])
    unusable = record.steps[record.steps["kind"].isin([StepKind.WARM_UP, StepKind.PARTIAL])]
    spoilt = Intervals.from_bounds(*map(clock, get_bounds(unusable))).measure_overlap(starts, ends)
    covered: Mask = (first_ns <= starts + slack) & (ends - slack <= clock(last_ns))
    return covered & (2 * spoilt < ends - starts)


def _measure_stalls(rows: pd.DataFrame, steps: pd.DataFrame) -> Iterator[np.ndarray]:
    """Return one rank's time per step: stalled, stalled in a transfer, and possibly waiting."""
    (starts, ends), ready = get_bounds(rows), rows["ready_ns"].to_numpy()
    stalls = Intervals.from_bounds(rows["stall_ns"], ends)
    waits = Intervals.from_bounds(starts, np.where(rows["instance"] == NONE, ends, ready))
    return (times.measure_overlap(*get_bounds(steps)) for times in (stalls, stalls - waits, waits))


def _measure_compute(
    record: RankRecord, clock: ClockMapping, rows: pd.DataFrame, steps: pd.DataFrame
) -> list[float]:
    """Return one rank's compute per mean step: in total, and outside its collectives."""
    inside = Intervals.from_frame(steps)
    return [
        record.activity.interpolate_compute(
            *map(clock.invert_mapping(), (times.starts, times.ends))
        ).sum()
        / len(steps)
        for times in (inside, inside - Intervals.from_frame(rows))
    ]


def _mark_steady(steps: pd.DataFrame) -> Mask:
    """Return a mask of the steady steps, or of all steps if too few are steady."""
    steady = (steps["kind"] == StepKind.STEADY).to_numpy()
    return steady if steady.sum() >= _MIN_STEP_COUNT else np.ones(len(steps), bool)


def _mark_delayed(late: Floats, steps: pd.DataFrame) -> Mask:
    """Mark delays of at least `_MIN_STEP_DELAY_SHARE` of the median step duration."""
    held: Mask = late >= _MIN_STEP_DELAY_SHARE * steps["duration_ns"].median()
    return held


def _classify_pattern(
    stalled: Floats, late: Floats, steps: pd.DataFrame
) -> tuple[StragglerPattern, Indices]:
    """Return the straggler pattern and the stragglers' rows in `late`, latest first."""
    steady = _mark_steady(steps)
    step_ns, means = steps["duration_ns"][steady].median(), late[:, steady].mean(axis=1)
    latest_first = np.argsort(-means, kind="stable")
    usually = np.minimum(np.median(late[:, steady], axis=1), means) >= MIN_STRAGGLER_SHARE * step_ns
    if (always := usually & _mark_significant(stalled[:, steady])).any():
        return StragglerPattern.ALWAYS, latest_first[always[latest_first]]
    if len(steps) < _MIN_CONCLUSIVE_STEPS and usually.any():
        return StragglerPattern.UNSURE, latest_first[:1]
    held = np.where(_mark_delayed(late, steps), late, 0).sum(axis=1)
    if held.max() >= max(
        _MIN_SINGLE_RANK_SHARE * held.sum(), MIN_STRAGGLER_SHARE * steps["duration_ns"].sum()
    ):
        return StragglerPattern.SOMETIMES, held.argmax()[None]
    moves = late.max(axis=0).sum() >= _MIN_MOVING_SHARE * steps["duration_ns"].sum()
    return StragglerPattern.MOVING if moves else StragglerPattern.NONE, latest_first[:0]


def _mark_significant(stalled: Floats) -> Mask:
    """Run a one-sided t-test for each rank, with a Bonferroni correction."""
    ranks, steps = stalled.shape
    ahead = stalled.mean(axis=0) - stalled
    variances = ahead.var(axis=1, ddof=1)
    lead = ahead.mean(axis=1) - np.median(ahead.mean(axis=1))
    quantile = compute_t_quantile((ranks - 1) * (steps - 1), 1 - _FALSE_POSITIVE_RATE / ranks)
    beyond: Mask = lead > quantile * np.sqrt(np.maximum(variances, variances.mean()) / steps)
    return beyond


MAX_PEERS = 15
"""The number of other ranks that a straggler is compared with."""
_MIN_CAUSE_SHARE = 0.3
"""A range, kernel or idle cause is named if it holds this share of the delay."""
_MIN_DOMINANT_SHARE = 0.75
MIN_DELAY_SHARE = 0.05
"""A smaller share of the delay is treated as noise."""
_GRID_TOLERANCE = 0.02
_END_SPREAD_FACTOR = 3
_MAX_ROWS_PER_KIND = 4


class StragglerReason(StrEnum):
    HOST = auto()
    """Its GPU had nothing to run."""
    SLOW_GPU = auto()
    """The same kernels, nearly all slower."""
    MORE_WORK = auto()
    """More kernels, larger grids, or a few kernels that take longer."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    late_ns_per_step: int
    range: str | None
    """Where the host spent the extra time, or launched the extra work."""
    reason: StragglerReason
    kernel: str | None
    idle_cause: str | None
    input: str
    device: int


def compare_with_peers(
    records: Sequence[RankRecord], clocks: Sequence[ClockMapping], analysis: StragglerAnalysis
) -> pd.DataFrame:
    """Compare the worst straggler with the median of the other ranks, per delayed step.

    The columns are `kind`, `name`, `ns`, `usual_ns`, `extra_ns`, `blocks` and `usual_blocks`.
    """
    row = analysis.straggler_rows[0]
    steps = analysis.steps[mark_delayed_steps(analysis)]
    others = np.delete(analysis.rank_indices, analysis.straggler_rows)
    others = others[np.unique(np.linspace(0, len(others) - 1, MAX_PEERS).round().astype(int))]
    activity, *peers = (
        _average_activity(records[p], clocks[p], steps)
        for p in (analysis.rank_indices[row], *others)
    )
    usual = {
        f"usual_{key}": pd.concat([peer[key] for peer in peers], axis=1).fillna(0).median(axis=1)
        for key in ("ns", "blocks")
    }
    table = activity.join(pd.DataFrame(usual), how="outer").fillna(0).reset_index()
    table["extra_ns"] = table["ns"] - table["usual_ns"]
    table = table.round(dict.fromkeys(("ns", "usual_ns", "extra_ns"), 0))
    table = table.astype(dict.fromkeys(("ns", "usual_ns", "extra_ns"), np.int64))
    return table.sort_values("extra_ns", ascending=False, kind="stable", ignore_index=True)


def mark_delayed_steps(analysis: StragglerAnalysis) -> Mask:
    """Mark the delayed steps if the pattern is SOMETIMES, else all steady steps."""
    return (
        analysis.is_delayed if analysis.pattern == StragglerPattern.SOMETIMES else analysis.steady
    )


def _average_activity(record: RankRecord, clock: ClockMapping, steps: pd.DataFrame) -> pd.DataFrame:
    """Return a rank's mean activity in `steps`, from the slices that lie mostly in them.

    If the slices are longer than those steps, every overlapping slice counts.
    """
    edges = np.rint(clock(record.activity.edges)).astype(np.int64)
    inside, lengths = (
        Intervals.from_frame(steps).measure_overlap(edges[:-1], edges[1:]),
        np.diff(edges),
    )
    mostly = 2 * inside > lengths
    mask = mostly if 2 * inside[mostly].sum() >= inside.sum() else inside > 0
    count = (lengths if mask is mostly else inside)[mask].sum() / steps["duration_ns"].mean()
    spent = record.activity.spent
    spent = spent[mask[spent["slice"].to_numpy()]].astype({"kind": str, "name": str})
    return spent.groupby(["kind", "name"])[["ns", "blocks"]].sum() / max(count, 1e-9)


def limit_delay(
    analysis: StragglerAnalysis, table: pd.DataFrame, spread_ns: float
) -> StragglerAnalysis:
    """Limit the delay to the extra time in `table` that the straggler spends, if its host does.

    While the other ranks stall, their hosts keep launching, which they would need time for anyway.
    Ranks that leave collectives `spread_ns` apart, as on a shared GPU, also differ in their stalls
    without any being a straggler.
    """
    extra = (
        table.groupby("kind")["extra_ns"]
        .max()
        .reindex(list(ActivityKind), fill_value=0)
        .clip(lower=0)
    )
    on_host_ns = max(extra[ActivityKind.HOST], extra[ActivityKind.ALL_HOST])
    blur_ns = round(_END_SPREAD_FACTOR * spread_ns)
    if 2 * (on_host_ns + extra[ActivityKind.BUSY]) < compute_mean_delay(analysis) < blur_ns:
        return replace(
            analysis,
            pattern=StragglerPattern.NONE,
            straggler_rows=analysis.straggler_rows[:0],
            noise_ns=blur_ns,
        )
    if on_host_ns < MIN_STRAGGLER_SHARE * analysis.mean_step_ns:
        return analysis
    late = analysis.late.copy()
    late[analysis.straggler_rows] *= min(
        (on_host_ns + extra[ActivityKind.BUSY]) / max(compute_mean_delay(analysis), 1), 1
    )
    return replace(analysis, late=late)


def compute_mean_delay(analysis: StragglerAnalysis) -> int:
    """Return the first straggler's mean delay in ns, over its delayed steps."""
    return round(
        float(analysis.late[analysis.straggler_rows[0], mark_delayed_steps(analysis)].mean())
    )


def explain_straggler(
    table: pd.DataFrame, late_ns: int, rank: int, record: RankRecord
) -> Straggler:
    """Attribute `late_ns` to the host, a slower GPU or more work, by `table`'s excess."""

    def select_kind(kind: ActivityKind) -> pd.DataFrame:
        return table[table["kind"] == kind]

    def find_main_name(kind: ActivityKind) -> str | None:
        names = select_kind(kind)["name"][
            select_kind(kind)["extra_ns"] >= _MIN_CAUSE_SHARE * late_ns
        ]
        return str(names.iloc[0]) if len(names) else None

    where = (record.input, record.device)
    if 2 * select_kind(ActivityKind.BUSY)["extra_ns"].sum() < late_ns:
        range_name = _find_responsible_range(select_kind(ActivityKind.HOST), late_ns)
        return Straggler(
            rank,
            late_ns,
            range_name,
            StragglerReason.HOST,
            None,
            find_main_name(ActivityKind.IDLE),
            *where,
        )
    reason = (
        StragglerReason.SLOW_GPU
        if _is_uniformly_slower(select_kind(ActivityKind.KERNEL))
        else StragglerReason.MORE_WORK
    )
    range_name = _find_responsible_range(select_kind(ActivityKind.LAUNCHED), late_ns)
    return Straggler(
        rank, late_ns, range_name, reason, find_main_name(ActivityKind.KERNEL), None, *where
    )


def _find_responsible_range(ranges: pd.DataFrame, late_ns: int) -> str | None:
    """Return the innermost range with nearly all of the largest excess, preferring the user's."""
    threshold_ns = max(
        _MIN_DOMINANT_SHARE * ranges["extra_ns"].to_numpy().max(initial=0),
        _MIN_CAUSE_SHARE * late_ns,
    )
    holding = (
        ranges[ranges["extra_ns"] >= threshold_ns].sort_values("ns", kind="stable")["name"].tolist()
    )
    user_names = [name for name in holding if not LIBRARY_RANGE.match(name)]
    return next(iter(user_names or holding), None)


def _is_uniformly_slower(kernels: pd.DataFrame) -> bool:
    """Return True if the same launches all took longer, by at least a third of the mean factor."""
    usual_ns = max(kernels["usual_ns"].sum(), 1)
    growth = kernels["extra_ns"].sum() / usual_ns
    same = (kernels["blocks"] - kernels["usual_blocks"]).abs() <= _GRID_TOLERANCE * kernels[
        "usual_blocks"
    ]
    slower = same & (kernels["extra_ns"] >= growth / 3 * kernels["usual_ns"])
    by_others = kernels["extra_ns"][~same].sum() > kernels["extra_ns"][same].sum()
    return bool(
        kernels["usual_ns"][slower].sum() >= _MIN_DOMINANT_SHARE * usual_ns and not by_others
    )


def select_notable_rows(table: pd.DataFrame, late_ns: int) -> pd.DataFrame:
    """Return the differences to show. They can overlap, as a range and its kernels do."""
    rows = table[
        (table["extra_ns"] >= MIN_DELAY_SHARE * late_ns) | (table["kind"] == ActivityKind.BUSY)
    ]
    rows = rows.groupby("kind").head(_MAX_ROWS_PER_KIND).reset_index(drop=True)
    return rows[["kind", "name", "ns", "usual_ns", "extra_ns"]]
