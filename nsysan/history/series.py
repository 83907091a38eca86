"""A series: the runs of a history that share one GPU, profiler, step and window."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from nsysan.analyses.compare.analysis import mask_counted_runs
from nsysan.analyses.compare.noise import GPU_NOISE, estimate_wall_noise
from nsysan.analyses.compare.runs import (
    UNMARKED_STEP,
    LoopPeriod,
    compute_period_ratio,
    is_same_period_count,
)
from nsysan.history.ancestry import DIRTY_SUFFIX
from nsysan.history.change_points import CommitSamples, Levels, find_levels

CONFIGURATION_COLUMNS = ["gpu", "profiler", "step", "window"]
_IDLE_SHARE_QUANTILE = 0.9
"""The quantile of the runs' idle shares from which the assumed wall-time noise is derived."""


class Measure(StrEnum):
    WALL_TIME = auto()
    GPU_TIME = auto()

    @property
    def column(self) -> str:
        return "wall_ns" if self is Measure.WALL_TIME else "gpu_ns"


def drop_dirty_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Drop the runs of uncommitted changes, which may have been discarded, if their commit has
    clean runs.
    """
    return runs[~runs["commit"].isin([commit + DIRTY_SUFFIX for commit in runs["commit"].unique()])]


def normalize_steps(runs: pd.DataFrame, load_period: Callable[[int], LoopPeriod]) -> pd.DataFrame:
    """Rescale runs without step ranges to the shortest detected period of their loop.

    Adds the column `holds`, the number of such periods in one of the run's own, and divides the
    times by it. A run that matches no known loop gets its own `step`. `load_period` takes a row
    label, and is called only where the step count changes.
    """
    steps, holds = runs["step"].to_dict(), dict.fromkeys(runs.index, 1.0)
    counts = runs["step_count"].to_dict()
    for _, group in runs[runs["step"] == UNMARKED_STEP].groupby(CONFIGURATION_COLUMNS):
        latest: list[int] = []  # The last run of each loop, the most recent first.
        for row in group.index:
            for other in latest:
                is_same_count = is_same_period_count(counts[other], counts[row])
                if (
                    factor := 1
                    if is_same_count
                    else compute_period_ratio(load_period(other), load_period(row))
                ):
                    steps[row], holds[row] = steps[other], holds[other] * factor
                    latest.remove(other)
                    break
            else:
                steps[row] = f"{UNMARKED_STEP} ({len(latest) + 1})" if latest else UNMARKED_STEP
            latest.insert(0, row)
    runs = runs.assign(step=pd.Series(steps), holds=pd.Series(holds))
    runs["holds"] /= runs.groupby(CONFIGURATION_COLUMNS)["holds"].transform("min")
    times = ("wall_ns", "gpu_ns", "step_ns")
    return runs.assign(**{key: runs[key].astype(float) / runs["holds"] for key in times})


@dataclass(frozen=True, eq=False)
class RunSeries:
    all_runs: pd.DataFrame
    """Stored rows in order, with `commit_index` in this series, and the flags `counted` and
    `is_outlier`.
    """

    @staticmethod
    def from_runs(runs: pd.DataFrame) -> "RunSeries":
        """Flag outliers and counted runs; of a dirty commit, only the last add counts."""
        runs = runs.assign(commit_index=pd.factorize(runs["commit"])[0])
        # Uncommitted code can differ between adds, so only the last add is counted.
        last_add = runs.groupby("commit_index")["added_at"].transform("last")
        current = runs[~runs["commit"].str.endswith(DIRTY_SUFFIX) | (runs["added_at"] == last_add)]
        counted = mask_counted_runs(current, current["commit_index"])
        return RunSeries(
            runs.assign(
                counted=counted.reindex(runs.index, fill_value=False),
                is_outlier=(~counted).reindex(runs.index, fill_value=False),
            )
        )

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The counted runs."""
        return self.all_runs[self.all_runs["counted"]]

    @cached_property
    def newest_runs(self) -> pd.DataFrame:
        """The runs of the newest commit, outliers included."""
        runs = self.all_runs[self.all_runs["commit_index"] == len(self) - 1]
        return runs[runs["counted"] | runs["is_outlier"]]

    def __len__(self) -> int:
        return int(self.runs["commit_index"].iloc[-1]) + 1

    def select_commits(self, start: int, stop: int) -> pd.DataFrame:
        """Return the counted runs whose `commit_index` is in `range(start, stop)`."""
        return self.runs[self.runs["commit_index"].between(start, stop - 1)]

    def get_assumed_noise(self, measure: Measure) -> float:
        """Return the prior noise: fixed for GPU time, from idle share for wall time."""
        if measure is Measure.GPU_TIME:
            return GPU_NOISE
        idle_shares = 1 - self.runs["gpu_ns"] / self.runs["wall_ns"]
        return estimate_wall_noise(float(idle_shares.quantile(_IDLE_SHARE_QUANTILE)))

    @cached_property
    def levels(self) -> dict[Measure, Levels]:
        return {
            measure: find_levels(self._build_samples(measure), self.get_assumed_noise(measure))
            for measure in Measure
        }

    def _build_samples(self, measure: Measure) -> CommitSamples:
        """Return each commit's mean, count and squared deviations of the log times."""
        by_commit = self.runs[measure.column].apply(np.log).groupby(self.runs["commit_index"])
        means, counts, variances = (
            np.asarray(values, np.float64)
            for values in (by_commit.mean(), by_commit.size(), by_commit.var(ddof=0))
        )
        return CommitSamples(means, counts, variances * counts)

    def split_by_level(self, measure: Measure) -> list[pd.DataFrame]:
        """Return the runs of each level, without outliers."""
        levels = self.levels[measure]
        runs = self.runs[~self.runs["commit_index"].isin(levels.outliers)]
        cuts = np.searchsorted(runs["commit_index"], [0, *levels.change_points, len(self)])
        return [runs.iloc[start:stop] for start, stop in pairwise(cuts)]
