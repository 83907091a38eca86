"""Comparison of runs before and after a change, with separate verdicts for wall time and
GPU time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.result import Result
from nscommon.units import format_ratio, format_share, pluralize
from nsysan.analyses.compare.noise import (
    GPU_NOISE,
    Delta,
    Noise,
    compute_delta,
    estimate_wall_noise,
    mask_outliers,
)
from nsysan.analyses.compare.runs import (
    UNMARKED_STEP,
    RunSummary,
    compute_period_ratio,
    find_common_loops,
    measure_run,
)
from nsysan.analyses.compare.validity import (
    CONFIGURATION_CHANGE,
    LOST_RECORDS,
    MISSING_STEPS,
    UNSTABLE_BASELINE,
    GateBlocker,
    find_outlier_blockers,
    find_recording_blockers,
    find_slow_majority_blockers,
    find_trailing_work_blockers,
    has_majority,
    select_blocker,
)
from nsysan.model.scope import Scope
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View

OVERLAP = "[overlap]"
WHOLE_RUNS = "none"
_MAX_EXCLUDED_WORK_SHARE = 0.02
"""Above this share of GPU work outside the steps, a warning is given."""
_MAX_BETWEEN_STEPS_SHARE = 0.1
"""Above this share of time between the step ranges, a warning is given."""

_WARN_DIFFERENT_GPUS = register_warning_code(
    "different_gpus", "The inputs were recorded on different GPUs.", decisive=True
)
_WARN_DIFFERENT_SETTINGS = register_warning_code(
    "different_settings", "The runs were recorded with different tools or options.", decisive=True
)
_WARN_REPEATED_RUN = register_warning_code(
    "repeated_run", "Two runs appear to be the same recording.", decisive=True
)
_WARN_DISTURBED_RUN = register_warning_code(
    "disturbed_run",
    "A run was far slower than others of the same code, and is excluded as an outlier.",
)
_WARN_NO_STEPS = register_warning_code(
    "no_steps", "The runs share no steps, so whole windows are compared."
)
_WARN_WORK_OUTSIDE_STEPS = register_warning_code(
    "work_outside_steps", "Some GPU work was launched outside the steps, and is not compared."
)
_WARN_DIFFERENT_STEP_COUNTS = register_warning_code(
    "different_step_counts", "The runs have different numbers of steps."
)
_WARN_TIME_BETWEEN_STEPS = register_warning_code(
    "time_between_steps", "Much of the time lies between the ranges that mark the steps."
)


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Times are means over runs, per step if `step` is set. The largest changes come first."""

    before: tuple[Scope, ...]
    after: tuple[Scope, ...]
    step: str | None
    wall_time: Delta
    gpu_time: Delta
    runs: pd.DataFrame
    """One row per run. `counted` is false for an outlier."""
    kernels: pd.DataFrame
    """Kernels, transfers, and their overlap as a negative time. They sum to the GPU time."""
    ranges: pd.DataFrame
    """Host time in each innermost range. It adds up to the wall time."""
    idle_causes: pd.DataFrame
    """They sum to the wall time minus the GPU time."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()
    complete: bool = True
    """False if GPU records are missing from the compared time. Lost records only understate a run's
    time, so the only valid verdict is that such a run is the slower one.
    """
    operators: pd.DataFrame | None = None
    """Self GPU time by operator, if every run has PyTorch's operators. It adds up to the kernels
    and transfers, without their overlap."""
    is_break: bool = False
    """True if the runs differ in GPU, profiler or profiler options."""
    _blockers: tuple[GateBlocker, ...] = ()

    def is_slower(self, tolerance: float = 0) -> bool:
        """Return True if either time has the verdict `slower` and grew by more than `tolerance`."""
        changes = (self.wall_time, self.gpu_time)
        return any(c.verdict == "slower" and c.ratio - 1 > tolerance for c in changes)

    def find_blocker(self, tolerance: float = 0) -> GateBlocker | None:
        """Return the reason why the regression gate cannot decide, or None."""
        return select_blocker(self._blockers, tolerance, is_slower=self.is_slower(tolerance))

    def not_judged(self, tolerance: float = 0) -> str | None:
        """Return why the gate can neither pass nor fail the change, or None if it can."""
        blocker = self.find_blocker(tolerance)
        return str(blocker) if blocker else None


def compare_views(
    before: Sequence[View], after: Sequence[View], step: str | None = None
) -> Comparison:
    """Compare one or more runs per side. `step` is a glob for the step's range, or "none"."""
    views = [*before, *after]
    runs = _measure_per_step(views, step) or [measure_run(view, None) for view in views]
    sides = pd.Series([0] * len(before) + [1] * len(after))
    times = pd.DataFrame([(run.wall_ns, run.gpu_ns) for run in runs], columns=["wall_ns", "gpu_ns"])
    # An incomplete run would appear fastest, so outliers are excluded only if all runs are
    # complete.
    is_complete = all(run.complete for run in runs)
    old, new = runs[: len(before)], runs[len(before) :]
    blockers = [*find_recording_blockers(old), *_find_shared_recordings(old, new)]
    if step is None and all(map(find_loop, before)) and not all(map(find_loop, after)):
        blockers.append(MISSING_STEPS)
    return compare_runs(
        old,
        new,
        whole=step == WHOLE_RUNS,
        counts=mask_counted_runs(times, sides).tolist() if is_complete else None,
        blockers=blockers,
    )


def _find_shared_recordings(
    old: Sequence[RunSummary], new: Sequence[RunSummary]
) -> Iterator[GateBlocker]:
    """Yield a gate blocker for each run of `new` whose recording is also in `old`."""
    fingerprints = {run.fingerprint for run in old}
    for run in new:
        if run.fingerprint in fingerprints:
            yield GateBlocker(
                f"{run.scope.name} is the same recording as a baseline run",
                "Record the changed code, and pass only those runs as --after.",
                overrides_slowdown=True,
            )


def _measure_per_step(views: Sequence[View], step: str | None) -> list[RunSummary] | None:
    """Measure each run per step. Return None unless all runs have the same loop."""
    loops = find_common_loops(views, step) if step != WHOLE_RUNS else None
    if not loops:
        return None
    runs = [measure_run(*run, named=step is not None) for run in zip(views, loops, strict=True)]
    unmarked = (run for run in runs if run.step == UNMARKED_STEP)
    is_same_loop = all(compute_period_ratio(runs[0].period, run.period) == 1 for run in unmarked)
    return runs if is_same_loop else None


def mask_counted_runs(times: pd.DataFrame, versions: "pd.Series[int]") -> "pd.Series[bool]":
    """Return False for each run that is an outlier in `wall_ns` or `gpu_ns` among the runs of its
    version. The fastest run of each version is always counted.
    """
    if versions.is_unique:
        return pd.Series(True, times.index)
    idle_share = float((1 - times["gpu_ns"] / times["wall_ns"]).median())
    counted = times
    for column, assumed in (("wall_ns", estimate_wall_noise(idle_share)), ("gpu_ns", GPU_NOISE)):
        counted = counted[~mask_outliers(counted[column], versions[counted.index], assumed)]
    return pd.Series(times.index.isin(counted.index), times.index)


def create_outlier_warning(subject: str, count: int, ratio: float) -> AnalysisWarning:
    """Warn of `count` excluded runs. `ratio` is the slowest run's time over the counted
    runs' mean.
    """
    return _WARN_DISTURBED_RUN(
        f"{subject}: excluded {pluralize(count, 'run')} much slower than the fastest of the same "
        f"code ({('up to ' if count > 1 else '')}{format_ratio(ratio)}). The usual cause is "
        "contention on the machine.",
        "If this keeps happening, the code may be intermittently slow: compare such a run alone.",
    )


def compare_runs(
    old: list[RunSummary],
    new: list[RunSummary],
    *,
    whole: bool = False,
    counts: Sequence[bool] | None = None,
    wall_known: Noise | None = None,
    gpu_known: Noise | None = None,
    blockers: Sequence[GateBlocker] = (),
) -> Comparison:
    """Compare measured runs.

    Args:
        whole: True if the user chose to compare whole windows.
        counts: For each run of `old` and `new`, False if it is an outlier.
        wall_known: The noise of wall time in a history, which replaces that of `old`.
        gpu_known: The same for GPU time.
        blockers: Gate blockers that the caller found.
    """
    runs, scopes = [*old, *new], [tuple(run.scope for run in side) for side in (old, new)]
    table = pd.DataFrame(
        [(run.scope.path, run.steps, run.wall_ns, run.gpu_ns) for run in runs],
        columns=["input", "steps", "wall_ns", "gpu_ns"],
    )
    table.insert(0, "side", ["before"] * len(old) + ["after"] * len(new))
    table["counted"] = counts = counts or [True] * len(runs)
    old_counted, new_counted = counts[: len(old)], counts[len(old) :]
    all_new = new
    old, new = list(compress(old, old_counted)), list(compress(new, new_counted))
    idle_share = max(1 - run.gpu_ns / run.wall_ns for run in old + new)
    ranges = _compute_deltas(old, new, lambda run: run.ranges["host_ns"])
    ranges["gpu_change_ns"] = _compute_deltas(old, new, lambda run: run.ranges["gpu_ns"])[
        "change_ns"
    ]
    breaks = list(_find_configuration_warnings(runs))
    blockers = [
        *([CONFIGURATION_CHANGE] if breaks else []),
        *blockers,
        *find_recording_blockers(all_new),
        *([] if all(run.complete for run in runs) else [LOST_RECORDS]),
    ]
    old_is_reliable, new_is_reliable = (
        all(run.complete for run in side) and has_majority(is_counted)
        for side, is_counted in ((old, old_counted), (new, new_counted))
    )
    deltas, max_ratio = [], 0.0
    for get_time, assumed, known in (
        (attrgetter("wall_ns"), estimate_wall_noise(idle_share), wall_known),
        (attrgetter("gpu_ns"), GPU_NOISE, gpu_known),
    ):
        before_ns, all_after_ns = list(map(get_time, old)), list(map(get_time, all_new))
        delta = compute_delta(before_ns, list(map(get_time, new)), assumed, known)
        deltas.append(_invalidate_verdict(delta, old_is_reliable, new_is_reliable))
        noise = known or Noise.from_times(before_ns)
        blockers += find_slow_majority_blockers(before_ns, all_after_ns, noise, assumed)
        max_ratio = max(max_ratio, max(all_after_ns) / delta.before_ns)
        if delta.verdict == "slower" and not has_majority(old_counted):
            blockers.append(replace(UNSTABLE_BASELINE, ratio=delta.ratio))
    blockers += find_outlier_blockers(new_counted, max_ratio)
    blockers += find_trailing_work_blockers(old, new)
    wall, gpu = deltas
    warnings = [*breaks, *_find_run_warnings(runs, has_steps=bool(new[0].step) or whole)]
    return Comparison(
        scopes[0],
        scopes[1],
        new[0].step,
        wall,
        gpu,
        table,
        _sort_by_delta(_compare_kernels(old, new)),
        _sort_by_delta(ranges),
        _sort_by_delta(_compute_deltas(old, new, lambda run: run.causes)),
        tuple(dict.fromkeys([*warnings, *_find_outlier_warnings(table)])),
        complete=all(run.complete for run in runs),
        operators=_compare_operators(old, new),
        is_break=bool(breaks),
        _blockers=tuple(blockers),
    )


def _invalidate_verdict(change: Delta, old_is_reliable: bool, new_is_reliable: bool) -> Delta:
    """Return `change`, as inconclusive if its verdict depends on an unreliable side.

    Lost records and a majority of outliers only understate a side's time, so the verdict that
    such a side is the slower one remains valid.
    """
    is_valid = {"slower": old_is_reliable, "faster": new_is_reliable}.get(
        change.verdict, old_is_reliable and new_is_reliable
    )
    return change if is_valid else replace(change, verdict="inconclusive", runs_needed=None)


def _find_outlier_warnings(table: pd.DataFrame) -> Iterator[AnalysisWarning]:
    for side, side_runs in table.groupby("side", sort=False):
        if not side_runs["counted"].all():
            times = side_runs[["wall_ns", "gpu_ns"]]
            ratio = (times.max() / times[side_runs["counted"]].mean()).max()
            yield create_outlier_warning(
                str(side).capitalize(), int((~side_runs["counted"]).sum()), ratio
            )


def _compute_deltas(
    old: list[RunSummary], new: list[RunSummary], values: Callable[[RunSummary], "pd.Series[float]"]
) -> pd.DataFrame:
    """Return the mean of `values` per name before and after, with their difference `change_ns`."""
    means = {
        column: pd.concat(map(values, runs), axis=1, ignore_index=True).fillna(0).mean(axis=1)
        for column, runs in (("before_ns", old), ("after_ns", new))
    }
    table = pd.DataFrame(means).fillna(0)
    return table.assign(change_ns=table["after_ns"] - table["before_ns"])


def _sort_by_delta(table: pd.DataFrame) -> pd.DataFrame:
    """Drop all-zero rows, sort by absolute `change_ns`, and make the index a `name` column."""
    table = table[(table.select_dtypes("number") != 0).any(axis=1)].sort_index()
    table = table.iloc[np.argsort(-table["change_ns"].abs().to_numpy(), kind="stable")]
    return table.rename_axis("name").reset_index()


def _compare_operators(old: list[RunSummary], new: list[RunSummary]) -> pd.DataFrame | None:
    """Return the GPU time deltas per operator, or None if any run has no operators."""
    if any(run.operators is None for run in old + new):
        return None
    return _sort_by_delta(_compute_deltas(old, new, attrgetter("operators")))


def _compare_kernels(old: list[RunSummary], new: list[RunSummary]) -> pd.DataFrame:
    """Return the time and count deltas per kernel or transfer, plus an overlap row."""

    def with_overlap(run: RunSummary) -> "pd.Series[float]":
        times = run.work["time_ns"].astype(float)
        return pd.concat([times, pd.Series({OVERLAP: round(run.gpu_ns - times.sum(), 3)})])

    table = _compute_deltas(old, new, with_overlap)
    counts = _compute_deltas(old, new, lambda run: run.work["count"]).reindex(
        table.index, fill_value=0
    )
    facts = pd.concat([run.work for run in new + old]).groupby(level=0)[["kind", "range"]].first()
    before, after = counts["before_ns"], counts["after_ns"]
    table = table.assign(before_count=before, after_count=after).join(facts)
    table["status"] = np.select(
        [(before == 0) & (after > 0), (after == 0) & (before > 0)], ["appeared", "vanished"], "kept"
    )
    return table.fillna({"kind": "overlap"})


def _find_configuration_warnings(runs: list[RunSummary]) -> Iterator[AnalysisWarning]:
    """Yield warnings if the runs differ in GPU model or capture settings."""
    gpus = {", ".join(sorted(run.scope.gpus.values())) for run in runs}
    if len(gpus) > 1:
        yield _WARN_DIFFERENT_GPUS(
            f"The runs used different GPUs ({'; '.join(sorted(gpus))}), so the hardware may "
            "explain the change.",
            "Record both sides on one machine.",
        )
    settings = [run.settings for run in runs]
    keys = sorted({key for each in settings for key in each})
    if differing := [key for key in keys if len({each.get(key) for each in settings}) > 1]:
        yield _WARN_DIFFERENT_SETTINGS(
            f"The captures differ in: {', '.join(differing).replace('_', ' ')}. Tracing costs "
            "host time, so part of the change may be profiler overhead.",
            "Record both sides with the same profiler and options.",
        )


def _find_run_warnings(runs: list[RunSummary], *, has_steps: bool) -> Iterator[AnalysisWarning]:
    """Yield each run's own warnings, then those on duplicate runs and step coverage."""
    for run in runs:
        for warning in run.scope.warnings:
            yield AnalysisWarning(
                warning.code,
                f"{run.scope.name}: {warning.message}",
                warning.next_step,
                run.scope.path,
            )
    if len({(run.wall_ns, run.gpu_ns) for run in runs}) < len(runs):
        yield _WARN_REPEATED_RUN(
            "Two runs have exactly the same times. If they are copies of one recording, runs seem "
            "to vary less than they do.",
            "Pass each recording once.",
        )
    if not has_steps:
        yield _WARN_NO_STEPS(
            "The runs share no loop that contains their GPU work, so whole windows "
            "are compared. They must contain the same work.",
            "Mark each step with an NVTX range, or exclude startup with --window gpu.",
        )
        return
    if (excluded_share := max(run.excluded_work_share for run in runs)) > _MAX_EXCLUDED_WORK_SHARE:
        yield _WARN_WORK_OUTSIDE_STEPS(
            f"Up to {format_share(excluded_share)} of a run's GPU work was launched outside the "
            "steps. A change in it does not show here.",
            "If that is not warm-up, compare whole runs with --step none.",
        )
    if len(counts := sorted({run.steps for run in runs})) > 1:
        yield _WARN_DIFFERENT_STEP_COUNTS(
            f"The runs have from {counts[0]:,} to {counts[-1]:,} steps, and are compared per step.",
            "If the number of steps is part of the change, compare whole runs with --step none.",
        )
    if (between := max(run.outside_steps for run in runs)) > _MAX_BETWEEN_STEPS_SHARE:
        yield _WARN_TIME_BETWEEN_STEPS(
            f"Up to {format_share(between)} of the time lies between the steps' ranges. It counts "
            "as part of the step that follows.",
            "To leave it out, compare only the ranges with --window nvtx:PATTERN --step none.",
        )


if TYPE_CHECKING:
    from nsysan.analyses.compare.analysis import Comparison


class HistoryBaseline(ABC):
    """Earlier runs that are stored in a history. `nsysan.history.baseline` returns one."""

    @abstractmethod
    def compare_with(self, after: Sequence[View], step: str | None) -> "Comparison": ...
