"""The trend of a history: its levels, its change points, and the gate's result for one commit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from nscommon.diagnostics import WARNING_CODES, AnalysisWarning, register_warning_code
from nscommon.result import Result
from nscommon.units import pluralize
from nsysan.analyses.compare.analysis import OVERLAP, compare_runs, create_outlier_warning
from nsysan.analyses.compare.noise import compute_gate_margin
from nsysan.analyses.compare.runs import NO_RANGE, RunSummary
from nsysan.analyses.compare.validity import (
    GateBlocker,
    find_outlier_blockers,
    find_recording_blockers,
    find_slow_majority_blockers,
    find_trailing_work_blockers,
    select_blocker,
)
from nsysan.history.ancestry import DIRTY_SUFFIX
from nsysan.history.series import CONFIGURATION_COLUMNS, Measure, RunSeries, drop_dirty_runs
from nsysan.history.summary import RunDetails, shorten_commit

GPU_BUSY = "gpu_busy"
_PARTS = ("kernel", "class", "range", "cause")
ATTRIBUTION_COLUMNS = [
    *(key for part in _PARTS for key in (part, f"{part}_change_ns")),
    "new_findings",
]
_MIN_ATTRIBUTED_SHARE = 0.1
"""A part is named only if it accounts for this share of the change."""


def attribute_change(
    measure: Measure,
    ratio: float,
    old: Sequence[tuple[RunSummary, RunDetails]],
    new: Sequence[tuple[RunSummary, RunDetails]],
) -> tuple[dict[str, object], list[AnalysisWarning]]:
    """Return a change point's `ATTRIBUTION_COLUMNS`, and the decisive warnings of its
    comparison.
    """
    comparison = compare_runs([run for run, _ in old], [run for run, _ in new], whole=True)
    kernels, ranges, causes = (
        table.set_index("name")
        for table in (comparison.kernels, comparison.ranges, comparison.idle_causes)
    )
    gpu = comparison.gpu_time
    gpu_change_ns = gpu.after_ns - gpu.before_ns
    parts = {
        "kernel": kernels["change_ns"].drop(OVERLAP, errors="ignore"),
        "class": _compute_class_times(new).sub(_compute_class_times(old), fill_value=0),
        "range": ranges["gpu_change_ns"],
    }
    total = gpu if measure is Measure.GPU_TIME else comparison.wall_time
    sign = 1 if ratio > 1 else -1
    if measure is Measure.WALL_TIME:
        parts["cause"] = pd.concat([causes["change_ns"], pd.Series({GPU_BUSY: gpu_change_ns})])
        # If the GPU is the bottleneck, host ranges only show where the host waited.
        if (sign * parts["cause"]).idxmax() != GPU_BUSY:
            parts = {"cause": parts["cause"], "range": ranges["change_ns"]}
    attribution: dict[str, object] = {
        "new_findings": sorted(_find_codes_in_all_runs(new) - _find_codes_in_any_run(old))
    }
    min_ns = _MIN_ATTRIBUTED_SHARE * abs(total.after_ns - total.before_ns)
    for part, changes in parts.items():
        aligned = (sign * changes).drop(NO_RANGE, errors="ignore")
        if aligned.max() > min_ns:
            attribution |= {
                part: aligned.idxmax(),
                f"{part}_change_ns": round(sign * aligned.max()),
            }
    warnings = [w for w in comparison.warnings if WARNING_CODES[w.code].decisive]
    return attribution, [warning for warning in warnings if warning.code != "repeated_run"]


def _compute_class_times(runs: Sequence[tuple[RunSummary, RunDetails]]) -> "pd.Series[float]":
    """Return each kernel class's mean time over `runs`, counting absence as 0."""
    return pd.DataFrame([details.classes for _, details in runs], dtype=float).fillna(0).mean()


def _find_codes_in_all_runs(runs: Sequence[tuple[RunSummary, RunDetails]]) -> set[str]:
    """Return the finding codes that every run has."""
    return set.intersection(*({f.code for f in details.findings} for _, details in runs))


def _find_codes_in_any_run(runs: Sequence[tuple[RunSummary, RunDetails]]) -> set[str]:
    """Return the finding codes that at least one run has."""
    return {finding.code for _, details in runs for finding in details.findings}


StoredRuns = list[tuple[RunSummary, RunDetails]]
RunFetcher = Callable[[pd.DataFrame], StoredRuns]

_MAX_ATTRIBUTED_CHANGES = 10
"""Only the newest change points are attributed, since that needs the details of their runs."""
_MAX_RUNS_PER_SIDE = 10
_MAX_DETECTION_DELAY = 5
"""A small change can take several commits to become significant. The gate reports it up to this
many later.
"""
_CHANGE_COLUMNS = [
    "commit",
    "measure",
    "ratio",
    "before_ns",
    "after_ns",
    "number",
    "gpu",
    "is_new",
    *ATTRIBUTION_COLUMNS,
]
_CONFIGURATION_LABELS = {
    "gpu": "GPU",
    "profiler": "profiler or options",
    "step": "step",
    "window": "window",
}

WARN_REPEATED_RECORDING = register_warning_code(
    "repeated_recording", "One recording is stored under several commits.", decisive=True
)


@dataclass(frozen=True, repr=False)
class Trend(Result):
    """Times are per step, or per window for runs without steps."""

    name: str
    database: str
    commit: str
    """The judged commit: by default, the one that was last added to."""
    commits: pd.DataFrame
    """One row per commit and configuration, in order. `step_ns` is the median step time, and
    `wall_ns` the mean, which is judged. Each time has its level and its noise.
    """
    changes: pd.DataFrame
    """The first `commit` of each new level, and the kernel, range and cause that changed most."""
    outliers: pd.DataFrame
    """Single runs that the next commit did not confirm."""
    breaks: pd.DataFrame
    """Commits whose GPU, profiler, step or window differs from that of the commit before."""
    newest: pd.DataFrame
    """The judged commit against the level before it, for each measure."""
    warnings: tuple[AnalysisWarning, ...]
    broken_by: str | None
    """The configuration difference that leaves the judged commit without a baseline, or null."""
    _blockers: tuple[GateBlocker, ...] = ()

    def slowdowns(self, tolerance: float = 0) -> pd.DataFrame:
        """Return the changes first detected at the judged commit that are slower by more than
        `tolerance`.
        """
        return self.changes[self.changes["is_new"] & (self.changes["ratio"] - 1 > tolerance)]

    def find_blocker(self, tolerance: float = 0) -> GateBlocker | None:
        """Return the reason why the commit cannot be judged at `tolerance`, or None."""
        return select_blocker(self._blockers, tolerance, is_slower=self.is_slower(tolerance))

    def not_judged(self, tolerance: float = 0) -> str | None:
        """Return why the gate can neither pass nor fail the commit, or None if it can."""
        blocker = self.find_blocker(tolerance)
        return str(blocker) if blocker else None

    def is_slower(self, tolerance: float = 0) -> bool:
        return not self.slowdowns(tolerance).empty


def compute_trend(
    name: str, database: str, runs: pd.DataFrame, commit: str, fetch: RunFetcher
) -> Trend:
    """Analyze the stored `runs`. `fetch` reads the details of some of them.

    `commit` is judged against earlier commits only, as if the CI jobs had finished in order.
    """
    target_runs = runs[runs["commit"] == commit]
    number = int(target_runs["number"].iloc[0])
    all_series = _split_into_series(runs)
    earlier = drop_dirty_runs(runs[runs["number"] < number])
    is_whole = len(earlier) + len(target_runs) == len(runs)
    series_until_target = (
        all_series if is_whole else _split_into_series(pd.concat([earlier, target_runs]))
    )
    current = [series for series in series_until_target if series.runs["number"].iloc[-1] == number]
    changes = [
        change for series in all_series for change in iter_changes(series, series in current)
    ]
    if series_until_target is not all_series:
        current_changes = [change for series in current for change in iter_changes(series, True)]
        changes += [change for change in current_changes if change[0]["is_new"]]
        # A change that later commits confirm is listed once.
        changes = list({(c[2]["id"].iloc[0], c[0]["measure"]): c for c in changes}.values())
    changes.sort(key=lambda change: change[0]["number"])
    target_runs = pd.concat([series.newest_runs for series in current])
    stored = fetch(target_runs)
    warnings = [*_find_history_warnings(runs, stored), *_find_outlier_warnings(current)]
    broken_by = _find_missing_baseline_reason(earlier, current)
    blockers = [
        *_find_configuration_change(commit, broken_by),
        *_find_reused_recordings(runs, target_runs),
        *find_recording_blockers(run for run, _ in stored),
    ]
    for series in (series for series in current if len(series) > 1):
        blockers += find_noise_blockers(series)
        previous, newest = (
            [run for run, _ in fetch(series.select_commits(index, index + 1))]
            for index in (len(series) - 2, len(series) - 1)
        )
        blockers += find_trailing_work_blockers(previous, newest)
    for change, before, after in sorted(changes, key=lambda c: c[0]["is_new"])[
        -_MAX_ATTRIBUTED_CHANGES:
    ]:
        old, new = fetch(before.tail(_MAX_RUNS_PER_SIDE)), fetch(after.head(_MAX_RUNS_PER_SIDE))
        attribution, change_warnings = attribute_change(
            Measure(change["measure"]), change["ratio"], old, new
        )
        change.update(attribution)
        warnings += [
            AnalysisWarning(
                w.code, f"Around {shorten_commit(change['commit'])}: {w.message}", w.next_step
            )
            for w in change_warnings
        ]
    commits = pd.concat(map(_summarize_commits, all_series))
    commits = commits.sort_values("number", kind="stable", ignore_index=True)
    return Trend(
        name,
        database,
        commit,
        commits,
        pd.DataFrame([change for change, *_ in changes], columns=_CHANGE_COLUMNS).astype(
            {"is_new": bool}
        ),
        pd.DataFrame(
            [outlier for series in all_series for outlier in _iter_outliers(series)],
            columns=["commit", "measure", "ratio", "number"],
        ),
        _find_configuration_changes(commits),
        pd.DataFrame(
            [_compare_newest_commit(series, measure) for series in current for measure in Measure]
        ),
        tuple(dict.fromkeys(warnings)),
        broken_by,
        tuple(blockers),
    )


def _find_configuration_change(commit: str, difference: str | None) -> Iterator[GateBlocker]:
    """Yield a blocker if `difference` names a setting that no earlier commit has."""
    if difference:
        yield GateBlocker(
            f"no earlier commit has its {difference}",
            "To accept the new configuration, keep this commit: the next is compared with it. To "
            "judge it, record an earlier commit in the same way, add that with --commit, and run "
            f"history show with --commit {commit}.",
        )


def _find_reused_recordings(runs: pd.DataFrame, target_runs: pd.DataFrame) -> Iterator[GateBlocker]:
    """Yield a blocker if one of `target_runs` is stored under an earlier commit, or was added
    before.

    A recording of uncommitted changes can be added again once they are committed.
    """
    commit, number = target_runs["commit"].iloc[0], target_runs["number"].iloc[0]
    first_ids = target_runs.groupby("fingerprint")["id"].min()
    copies = runs[runs["fingerprint"].isin(first_ids.index) & (runs["commit"] != commit)]
    was_added_before = copies["id"] < first_ids[copies["fingerprint"]].to_numpy()
    is_original = (copies["number"] < number) | was_added_before
    for holder in copies["commit"][is_original & ~copies["commit"].str.endswith(DIRTY_SUFFIX)].head(
        1
    ):
        yield GateBlocker(
            f"it has a recording that is also stored under commit {shorten_commit(holder)}",
            "Delete this commit with nsysan history remove --commit, record it, and add it again.",
            overrides_slowdown=True,
        )


def find_noise_blockers(series: RunSeries) -> Iterator[GateBlocker]:
    """Yield the blockers that arise from variation among the runs of the newest commit."""
    earlier, newest = RunSeries(series.select_commits(0, len(series) - 1)), series.newest_runs
    max_ratio = 0.0
    for measure in Measure:
        before_ns, after_ns = (
            earlier.split_by_level(measure)[-1][measure.column],
            newest[measure.column],
        )
        noise, assumed = earlier.levels[measure].noise, earlier.get_assumed_noise(measure)
        yield from find_slow_majority_blockers(before_ns, after_ns, noise, assumed)
        max_ratio = max(max_ratio, after_ns.max() / before_ns.mean())
    yield from find_outlier_blockers(newest["counted"].tolist(), max_ratio)


def _split_into_series(runs: pd.DataFrame) -> list[RunSeries]:
    """Return one series for each distinct value of `CONFIGURATION_COLUMNS`."""
    return [
        RunSeries.from_runs(group) for _, group in runs.groupby(CONFIGURATION_COLUMNS, sort=False)
    ]


def _find_missing_baseline_reason(earlier: pd.DataFrame, current: list[RunSeries]) -> str | None:
    """Name what changed in a configuration that has only one commit, or None."""
    alone = [series.runs.iloc[-1] for series in current if len(series) == 1]
    return describe_configuration_change(earlier, alone[0]) if alone and len(earlier) else None


def describe_configuration_change(earlier: pd.DataFrame, run: "pd.Series[Any]") -> str:
    """Describe how the configuration of `run` differs from that of the most similar earlier run."""
    nearest = earlier.iloc[
        -1
        - int(
            (earlier[CONFIGURATION_COLUMNS] != run[CONFIGURATION_COLUMNS])
            .sum(axis=1)[::-1]
            .argmin()
        )
    ]
    return " and ".join(
        f"{label} (“{run[key] or 'none'}”, after “{nearest[key] or 'none'}”)"
        for key, label in _CONFIGURATION_LABELS.items()
        if run[key] != nearest[key]
    )


def _find_outlier_warnings(current: list[RunSeries]) -> Iterator[AnalysisWarning]:
    """Warn of outlier runs in the last commit of each series."""
    for series in current:
        newest = series.all_runs[series.all_runs["commit_index"] == len(series) - 1]
        if count := int(newest["is_outlier"].sum()):
            times = newest[["wall_ns", "gpu_ns"]]
            ratio = (times[newest["is_outlier"]].max() / times[newest["counted"]].mean()).max()
            yield create_outlier_warning(
                f"Commit {shorten_commit(newest['commit'].iloc[0])}", count, ratio
            )


def _summarize_commits(series: RunSeries) -> pd.DataFrame:
    """Return a row per commit: mean times, peak memory, labels, level and noise."""
    table = series.runs.astype({"step_ns": float, "peak_bytes": float}).groupby("commit_index")
    commits = table.agg(
        commit=("commit", "first"),
        runs=("id", "size"),
        step_ns=("step_ns", "mean"),
        gpu_ns=("gpu_ns", "mean"),
        wall_ns=("wall_ns", "mean"),
        peak_bytes=("peak_bytes", "max"),
        **{key: (key, "first") for key in ("number", *CONFIGURATION_COLUMNS)},
    )
    commits["runs"] = series.all_runs.groupby("commit_index").size()
    labels: list[dict[str, str]] = [{} for _ in range(len(series))]
    for index, run_labels in series.all_runs[["commit_index", "labels"]].itertuples(index=False):
        labels[index].update(run_labels)
    for measure in Measure:
        levels, prefix = series.levels[measure], measure.column.removesuffix("_ns")
        means = np.array([runs[measure.column].mean() for runs in series.split_by_level(measure)])
        commits[f"{prefix}_level_ns"] = means[
            np.searchsorted(levels.change_points, commits.index, "right")
        ]
        commits[f"{prefix}_noise"] = levels.noise.combine_with_prior(
            series.get_assumed_noise(measure)
        )
    integer_columns = (
        "step_ns",
        "gpu_ns",
        "wall_ns",
        "peak_bytes",
        "wall_level_ns",
        "gpu_level_ns",
    )
    return commits.assign(
        labels=pd.Series(labels),
        **{key: commits[key].round().astype("Int64") for key in integer_columns},
    )


def iter_changes(
    series: RunSeries, is_current: bool
) -> Iterator[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Yield each change point's row, with the runs of the levels before and after it."""
    for measure in Measure:
        for before, after in pairwise(series.split_by_level(measure)):
            first = after.iloc[0]
            before_ns, after_ns = (runs[measure.column].mean() for runs in (before, after))
            change = {
                **{key: first[key] for key in ("commit", "number", "gpu")},
                "measure": str(measure),
                "ratio": after_ns / before_ns,
                "before_ns": round(before_ns),
                "after_ns": round(after_ns),
                "is_new": is_current and _is_new(series, measure, first["commit_index"]),
            }
            yield change, before, after


def _is_new(series: RunSeries, measure: Measure, first: int) -> bool:
    """Return True if the change point at commit index `first` was undetected before the newest
    commit.
    """
    newest = len(series) - 1
    if first == newest or first < newest - _MAX_DETECTION_DELAY:
        return first == newest
    earlier = RunSeries(series.select_commits(0, newest)).levels[measure].change_points
    recent = [index for index in series.levels[measure].change_points if index < newest]
    # One more commit can shift a known change point slightly.
    return first not in {min(recent, key=lambda index: abs(index - known)) for known in earlier}


def _iter_outliers(series: RunSeries) -> Iterator[tuple[str, str, float, int]]:
    """Yield (commit, measure, ratio to its level, commit number) per outlier."""
    for measure in Measure:
        levels, runs = series.levels[measure], series.split_by_level(measure)
        for index in levels.outliers:
            run = series.select_commits(index, index + 1).iloc[0]
            level_ns = runs[int(np.searchsorted(levels.change_points, index))][
                measure.column
            ].mean()
            yield run["commit"], str(measure), run[measure.column] / level_ns, run["number"]


def _compare_newest_commit(series: RunSeries, measure: Measure) -> Mapping[str, object]:
    """Compare the newest commit with the preceding level.

    `margin` is the smallest change that its runs can show, and `usual_ratio` is the ratio of its
    median run, outliers included.
    """
    index, levels = len(series) - 1, series.levels[measure]
    newest, by_level = series.select_commits(index, index + 1), series.split_by_level(measure)
    changed = index in levels.change_points
    before = by_level[-2] if changed else by_level[-1][lambda runs: runs["commit_index"] < index]
    after_ns = newest[measure.column].mean()
    row = {"measure": str(measure), "gpu": newest["gpu"].iloc[0], "after_ns": round(after_ns)}
    if before.empty:
        unknown = dict.fromkeys(("ratio", "margin", "usual_ratio"), np.nan)
        return {**row, **unknown, "verdict": "no_baseline"}
    ratio = after_ns / before[measure.column].mean()
    margin = np.expm1(
        compute_gate_margin(
            levels.noise, series.get_assumed_noise(measure), len(before), len(newest)
        )
    )
    verdict = ("slower" if ratio > 1 else "faster") if changed else "within_noise"
    median_ns = series.newest_runs[measure.column].quantile(0.5, interpolation="higher")
    median_ratio = median_ns / before[measure.column].mean()
    return {
        **row,
        "ratio": ratio,
        "margin": margin,
        "usual_ratio": median_ratio,
        "verdict": verdict,
    }


def _find_configuration_changes(commits: pd.DataFrame) -> pd.DataFrame:
    """Return the commits that share no configuration with the previous commit."""
    keys = pd.MultiIndex.from_frame(commits[["number", *CONFIGURATION_COLUMNS]])
    following = pd.MultiIndex.from_frame(
        commits[["number", *CONFIGURATION_COLUMNS]].assign(number=commits["number"] + 1)
    )
    continued = commits["number"][keys.isin(following)]
    broken = commits[~commits["number"].isin([0, *continued])]
    return broken[["commit", "number", *CONFIGURATION_COLUMNS]].reset_index(drop=True)


def _find_history_warnings(runs: pd.DataFrame, newest: StoredRuns) -> Iterator[AnalysisWarning]:
    """Warn of recordings stored twice, and repeat the `newest` runs' warnings."""
    if repeats := int(runs["fingerprint"].duplicated().sum()):
        yield WARN_REPEATED_RECORDING(
            f"The history has {pluralize(repeats, 'run')} that an earlier commit has too, so runs "
            "seem to vary less than they do.",
            "Record each commit separately, and delete the copies with nsysan history remove.",
        )
    for run, _ in newest:
        for warning in run.scope.warnings:
            message = f"In {run.scope.path}: {warning.message}"
            yield AnalysisWarning(warning.code, message, warning.next_step)
