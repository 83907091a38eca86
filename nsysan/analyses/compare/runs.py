"""Measures one run for a comparison, per step if all runs have the same loop."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.kernels import find_kernel_class
from nscommon.kernels.classification import KernelClass
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.gpu.operations import OperationKind, compute_busy_intervals, get_gpu_operations
from nsysan.model.host.nvtx import find_innermost_ranges, get_nvtx_ranges, get_range_labels
from nsysan.model.idle.causes import attribute_idle_time
from nsysan.model.intervals import Intervals, Mask, Times, get_bounds, iter_groups, sum_by
from nsysan.model.lost_records import find_lost_records
from nsysan.model.operators.tree import (
    NO_OPERATOR,
    build_operator_tree,
    find_operators_at,
    get_launch_midpoints,
)
from nsysan.model.scope import Scope
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.loop import Loop, StepSource, get_host_intervals
from nsysan.model.view import View, get_operations
from nsysan.model.windows import Window

_MIN_LAUNCHES_PER_PERIOD, _MAX_LAUNCH_COUNT_RATIO = 5, 1.8
"""Loops with different period counts are the same loop if a period has this many launches, and
their launch counts are within this ratio. Otherwise the period count may be the change itself."""
_MAX_EXACT_PERIOD_COUNT = 5
"""A capture can gain or lose one period at its ends. Up to this count, that may be the change
itself.
"""
_MIN_PERIOD_RATIO = 1.2
"""The factor by which launch counts per period must differ for the period to have changed."""


@dataclass(frozen=True)
class LoopPeriod:
    """The period that was detected in a run without step ranges.

    One small kernel can double it: `a b a b a b a b` has four periods, and `a b a b x a b a b x`
    has two.
    """

    count: int
    launches: Mapping[str, float]
    """Launches per period, by kernel name."""


def is_same_period_count(old: int, new: int) -> bool:
    """Return whether the counts are equal; large counts may differ by one."""
    return abs(old - new) <= (min(old, new) > _MAX_EXACT_PERIOD_COUNT)


def compute_period_ratio(old: LoopPeriod, new: LoopPeriod) -> float | None:
    """Return how many `old` periods one `new` period contains, or None if the loops may differ."""
    if is_same_period_count(old.count, new.count):
        return 1
    sizes = [sum(side.launches.values()) for side in (old, new)]
    ratios = [new.launches[name] / n for name, n in old.launches.items() if name in new.launches]
    factor = median_low(ratios or [sizes[1] / sizes[0]])
    is_same_total = abs(new.count * factor - old.count) <= max(factor, 1)
    if is_same_total and max(factor, 1 / factor) > _MIN_PERIOD_RATIO:
        return factor
    return (
        1
        if min(sizes) >= _MIN_LAUNCHES_PER_PERIOD
        and max(sizes) < _MAX_LAUNCH_COUNT_RATIO * min(sizes)
        else None
    )


NO_RANGE = "(no range)"
OTHER_WORK = "other_work"
"""A pseudo idle cause: during a step, the GPU ran work that was launched outside it."""
UNMARKED_STEP = "repeat of the launches"
"""The step name for a loop without step ranges. Histories store it, so it must not change."""
_MIN_WORK_IN_STEPS = 0.9
"""Unmarked steps are compared only if they launch this share of the GPU work."""
MAX_LOST_SHARE = 0.01
"""A run is incomplete if records are missing in this share of the compared time."""


@dataclass(frozen=True)
class RunSummary:
    """One run's times, as means per step and per GPU. A history stores these, so they stay
    small.
    """

    scope: Scope
    settings: Mapping[str, str]
    """The tool and its options."""
    step: str | None
    steps: int
    wall_ns: float
    gpu_ns: float
    outside_steps: float
    """The share of the steps' host time that lies between their ranges."""
    excluded_work_share: float
    """The share of the window's GPU work that no step launched."""
    work: pd.DataFrame
    """By name: `kind`, `count`, `time_ns`, and the `range` that launched most of it."""
    ranges: pd.DataFrame
    """By innermost range name: `host_ns`, which sums to `wall_ns`, and the `gpu_ns` that it
    launched.
    """
    causes: "pd.Series[float]"
    complete: bool = True
    """False if GPU records are missing in the time that is compared."""
    operators: "pd.Series[float] | None" = None
    """Self GPU time by PyTorch operator, where those were recorded."""
    all_steps: int = 0
    """The step count, including warm-up and partial steps."""
    fingerprint: str = ""
    """Identifies the recording. See `compute_fingerprint`."""
    trailing_gpu_ns: float | None = None
    """Total time of the GPU work that starts after the last step. None if unknown."""

    @property
    def period(self) -> LoopPeriod:
        return LoopPeriod(self.all_steps, {str(name): n for name, n in self.work["count"].items()})

    def scale_step(self, factor: float) -> "RunSummary":
        """Return the run with `factor` of its steps counted as one step."""
        return replace(
            self,
            steps=max(round(self.steps / factor), 1),
            wall_ns=self.wall_ns * factor,
            gpu_ns=self.gpu_ns * factor,
            work=self.work.assign(**{key: self.work[key] * factor for key in ("count", "time_ns")}),
            ranges=self.ranges * factor,
            causes=self.causes * factor,
            operators=None if self.operators is None else self.operators * factor,
        )


def compute_fingerprint(view: View) -> str:
    """Hash the GPU timestamps, which are equal in a report, its export and a compressed copy."""
    times = np.sort(np.concatenate(get_bounds(get_operations(view)))).astype("<i8")
    return hashlib.sha256(times.tobytes()).hexdigest()[:32]


def find_common_loops(views: Sequence[View], pattern: str | None) -> Sequence[Loop] | None:
    """Return one loop per view, selected by `pattern` or detected. Return None if they share no
    loop.
    """
    if pattern is not None:
        return _require_all([find_loop(_with_step_pattern(view, pattern)) for view in views])
    loops = [find_loop(view) for view in views]
    marked = dict.fromkeys(one.label for one in loops if one and one.source != StepSource.PATTERN)
    if len(marked) == 1 and all(loop and loop.label in marked for loop in loops):
        return _require_all(loops)
    for label in marked:
        try:
            return find_common_loops(views, label)
        except UsageError:  # Some run has no such range.
            continue
    all_loops = _require_all(loops)
    return all_loops if all_loops and _contains_all_work(views, all_loops) else None


def _with_step_pattern(view: View, pattern: str) -> View:
    return view if view.step == pattern else replace(view, step=pattern, memo={})


def _require_all(loops: Sequence[Loop | None]) -> Sequence[Loop] | None:
    """Return `loops`, or None if any is None."""
    present = [loop for loop in loops if loop]
    return present if len(present) == len(loops) else None


def _contains_all_work(views: Sequence[View], loops: Sequence[Loop]) -> bool:
    """Return whether every loop's steps hold at least `_MIN_WORK_IN_STEPS` of GPU time."""
    shares = (
        _compute_work_share(view, loop.owner != NONE)
        for view, loop in zip(views, loops, strict=True)
    )
    return min(shares) >= _MIN_WORK_IN_STEPS


def _compute_work_share(view: View, mask: Mask) -> float:
    """Return the masked operations' share of the summed GPU time in the window."""
    inside = view.window.intervals.measure_overlap(*get_bounds(get_operations(view)))
    return int(inside[mask].sum()) / max(int(inside.sum()), 1)


def _get_step_label(loop: Loop, *, named: bool) -> str:
    """Return the loop's label, or `UNMARKED_STEP` for a pattern loop unless `named`."""
    return UNMARKED_STEP if loop.source == StepSource.PATTERN and not named else loop.label


def measure_run(view: View, loop: Loop | None, *, named: bool = False) -> RunSummary:
    """Measure the counted steps of `loop`, or the whole window as one step if it is None.

    If the user `named` the step ranges, GPU time includes only the work launched inside them.
    """
    profile, scope, work = view.profile, view.scope, get_operations(view)
    window, count, gpus = view.window, 1, len(scope.gpus)
    between = excluded_share = 0.0
    trailing_gpu_ns = None
    if loop:
        steps = loop.counted
        window, count = Window(loop.label, "", Intervals.from_frame(steps)), len(steps)
        in_ranges = Intervals.from_bounds(loop.steps["host_start_ns"], loop.steps["host_end_ns"])
        on_host = get_host_intervals(steps)
        between = (on_host - in_ranges).total / max(on_host.total, 1)
        launched = in_ranges.contains_times(work["call_start_ns"].to_numpy())
        counts = launched | (work["call"].to_numpy() == NONE) | (not named)
        others = work["pid"].to_numpy() != loop.pid
        excluded_share = 1 - _compute_work_share(view, others | (counts & (loop.owner != NONE)))
        is_trailing = work["start_ns"].to_numpy() >= loop.steps["end_ns"].max()
        trailing = work[is_trailing & ~others & (loop.owner == NONE)]
        trailing_gpu_ns = float(
            view.window.intervals.measure_overlap(*get_bounds(trailing)).sum() / gpus
        )
        work = work[others | (counts & loop.mark_operations(steps))]
    by_gpu = (
        Intervals.from_frame(work, rows) for _, rows in iter_groups(work["device"].to_numpy())
    )
    busy_ns = sum((busy & window.intervals).total for busy in by_gpu)
    any_work_ns = sum(
        (compute_busy_intervals(profile)[gpu] & window.intervals).total for gpu in scope.gpus
    )
    if not busy_ns:
        raise MissingData(
            profile.path,
            "has no GPU work in the time to compare",
            "Choose another --window or --step.",
        )
    inside = window.intervals.measure_overlap(*get_bounds(work))
    work, inside = work[inside > 0], inside[inside > 0]
    threads = np.where(work["call"] == NONE, NONE, work["thread"])
    launch_ranges = get_range_labels(
        profile, find_innermost_ranges(profile, threads, work["call_start_ns"].to_numpy())
    )
    names = [*launch_ranges.categories, NO_RANGE]
    host_ns = _sum_host_time_by_range(view, window, loop, int(pd.Series(threads).mode().iloc[0]))
    ranges = pd.DataFrame(
        {"host_ns": host_ns, "gpu_ns": sum_by(launch_ranges.codes, inside, len(names)) / gpus},
        names,
    )
    causes = [attribute_idle_time(view.with_window(window), gpu) for gpu in scope.gpus]
    idle_ns = pd.DataFrame(
        [{cause: gpu_causes.sum_cause(cause) for cause in gpu_causes} for gpu_causes in causes]
    )
    lost_ns = (find_lost_records(profile).get_intervals(view.gpus) & window.intervals).total
    return RunSummary(
        scope,
        {"tool": profile.metadata.tool, **profile.metadata.settings},
        _get_step_label(loop, named=named) if loop else None,
        count,
        window.duration_ns / count,
        busy_ns / gpus / count,
        between,
        excluded_share,
        _sum_by_kernel(work, inside, np.array(names, object), launch_ranges.codes, count * gpus),
        ranges.groupby(level=0).sum() / count,
        idle_ns.assign(**{OTHER_WORK: (any_work_ns - busy_ns) / gpus}).mean() / count,
        lost_ns < MAX_LOST_SHARE * window.duration_ns,
        _sum_by_operator(view, work, inside / (count * gpus)),
        len(loop.steps) if loop else 0,
        compute_fingerprint(view),
        trailing_gpu_ns,
    )


def _sum_host_time_by_range(view: View, window: Window, loop: Loop | None, thread: int) -> Times:
    """Return host time by innermost range code, on each step's thread. The last element is for no
    range.
    """
    bounding = [window.start_ns, window.end_ns]
    edges = np.unique(np.concatenate([*get_bounds(get_nvtx_ranges(view.profile)), bounding]))
    threads = np.full(len(edges) - 1, thread)
    if loop:
        at = np.searchsorted(loop.steps["host_end_ns"].to_numpy(), edges[:-1], "right")
        threads = loop.steps["thread"].to_numpy().take(at, mode="clip")
    host = get_range_labels(view.profile, find_innermost_ranges(view.profile, threads, edges[:-1]))
    return sum_by(
        host.codes,
        window.intervals.measure_overlap(edges[:-1], edges[1:]),
        len(host.categories) + 1,
    )


def _sum_by_operator(
    view: View, work: pd.DataFrame, times: NDArray[np.float64]
) -> "pd.Series[float] | None":
    """Sum `times` by launching operator; return None if the profile has no operators."""
    tree = build_operator_tree(view.profile)
    if tree.empty:
        return None
    rows = find_operators_at(view.profile, *get_launch_midpoints(work))
    names = concatenate(tree["name"].to_numpy(object), NO_OPERATOR)[rows]
    return pd.Series(times).groupby(names).sum()


def _sum_by_kernel(
    work: pd.DataFrame,
    inside: Times,
    names: NDArray[np.object_],
    range_codes: NDArray[Any],
    divisor: int,
) -> pd.DataFrame:
    """Return count and time per name, divided by `divisor`, with its dominant range."""
    rows = pd.DataFrame(
        {"name": get_category_codes(work["name"]), "range_code": range_codes, "time_ns": inside}
    )
    rows["transfer"] = work["kind"].to_numpy() == OperationKind.TRANSFER
    by_range = rows.groupby(["name", "range_code"]).agg(
        count=("time_ns", "size"), time_ns=("time_ns", "sum"), transfer=("transfer", "first")
    )
    by_name = by_range.sort_values("time_ns").reset_index().groupby("name")
    table = by_name[["count", "time_ns"]].sum() / divisor
    table["kind"] = np.where(by_name["transfer"].first(), "transfer", "kernel")
    table["range"] = names[by_name["range_code"].last().to_numpy()]
    return table.set_axis(work["name"].cat.categories[table.index.to_numpy()])


_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d+)", re.IGNORECASE)

_WARN_RANKS_OF_ONE_JOB = register_warning_code(
    "ranks_of_one_job", "Several profiles are ranks of one job, and count as one run."
)


@dataclass(frozen=True)
class _RunOrigin:
    name: str
    ranks: frozenset[int]
    recorded: range
    """The capture interval in Unix nanoseconds. Empty if it is unknown, or without collectives."""

    @staticmethod
    def from_profile(profile: Profile) -> "_RunOrigin":
        metadata = profile.metadata
        ranks = [rank.rank for rank in metadata.ranks.values()] or _RANK_IN_NAME.findall(
            profile.name
        )
        classes = map(find_kernel_class, get_gpu_operations(profile)["name"].cat.categories)
        start_ns = metadata.start_epoch_ns or 0
        duration_ns = (
            metadata.duration_ns if start_ns and KernelClass.COMMUNICATION in classes else 0
        )
        recorded = range(start_ns, start_ns + (duration_ns or 0))
        return _RunOrigin(profile.name, frozenset(map(int, ranks)), recorded)

    def is_another_rank(self, other: "_RunOrigin") -> bool:
        """Return True if `other` is a different rank of the same job, by rank number or by
        overlapping capture times.
        """
        if self.ranks and other.ranks:
            return self.ranks.isdisjoint(other.ranks)
        first, second = sorted((self.recorded, other.recorded), key=lambda span: span.start)
        return bool(second) and first.start < second.start < first.stop


@dataclass
class RankDeduplicator:
    """Keeps only the first rank of each job: ranks wait for each other, so a job is one sample."""

    _first_ranks: list[_RunOrigin] = field(default_factory=list)
    _skipped: list[str] = field(default_factory=list)

    def is_new_job(self, profile: Profile) -> bool:
        """Register `profile`, and return False if it is another rank of a job that was already
        seen.
        """
        origin = _RunOrigin.from_profile(profile)
        if any(map(origin.is_another_rank, self._first_ranks)):
            self._skipped.append(origin.name)
            return False
        self._first_ranks.append(origin)
        return True

    @property
    def warnings(self) -> list[AnalysisWarning]:
        if not self._skipped:
            return []
        more = f" and {len(self._skipped) - 1:,} more" if self._skipped[1:] else ""
        return [
            _WARN_RANKS_OF_ONE_JOB(
                f"The ranks of one job are one run, which is measured on its first rank. Excluded: "
                f"{self._skipped[0]}{more}.",
                "Run the job again for more runs. To measure another rank, pass only its profile.",
            )
        ]
