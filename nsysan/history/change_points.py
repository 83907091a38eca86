"""Change-point detection: splits a series of commits into levels of constant mean time.

1. Propose the best-fitting split, with a penalty per change point (optimal partitioning).
2. Estimate the noise from the residuals.
3. Remove the weakest change point if that noise can explain it, and repeat from 2.

All values are logarithms of times, so noise and changes are relative.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nsysan.analyses.compare.noise import MIN_CHANGE, Noise
from nsysan.model.intervals import Indices, Mask

Floats = NDArray[np.float64]

SERIES_ALPHA = 0.01
"""The probability that one measure of a stable history, of any length, has a change point before
its newest commit. That commit is tested separately, which adds `GATE_ALPHA`.
"""
_MAX_OUTLIER_RATIO = 1.5
"""Contention on a machine can slow one run by this factor."""
_MAX_EXCURSION_COMMITS, _EXCURSION_MARGIN_FACTOR = 10, 1.6
"""Run times are heavy-tailed, and slow runs can cluster. So a change that is reverted within this
many commits needs a margin that is larger by this factor."""
_MEDIAN_DIFFERENCE_SIGMAS = 0.954
"""The median distance between two normal values, in standard deviations."""


@dataclass(frozen=True, eq=False)
class CommitSamples:
    """Per commit: the mean of its runs, their count, and their sum of squared deviations."""

    means: Floats
    counts: Floats
    squares: Floats

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: slice | Indices) -> "CommitSamples":
        return CommitSamples(self.means[rows], self.counts[rows], self.squares[rows])

    @cached_property
    def _cumulative_sums(self) -> tuple[Floats, Floats]:
        """Prefix sums of the runs' values (less the first mean) and of their counts."""
        centred = (self.means - self.means[0]) * self.counts
        return concatenate(0, centred.cumsum()), concatenate(0, self.counts.cumsum())

    def summarize_slices(
        self, starts: Indices | int, stops: Indices | int
    ) -> tuple[Floats, Floats]:
        """Return the mean (minus the first commit's) and the run count of each slice of commits."""
        sums, counts = self._cumulative_sums
        runs = counts[stops] - counts[starts]
        return (sums[stops] - sums[starts]) / runs, runs


@dataclass(frozen=True)
class Levels:
    change_points: list[int]
    """The index of the first commit of each level after the first."""
    outliers: list[int]
    """Indices of single-run commits that the next commit did not confirm. They are in no level."""
    noise: Noise


def find_levels(samples: CommitSamples, assumed: float) -> Levels:
    """Detect change points. `assumed` is the noise to use until the history shows its own."""
    change_points = _prune_change_points(samples, _find_candidates(samples), assumed)
    outliers = _find_outlier_commits(samples, change_points)
    indices = np.delete(np.arange(len(samples)), outliers)
    if outliers:
        samples = samples[indices]
        change_points = _prune_change_points(samples, _find_candidates(samples), assumed)
    return Levels(
        indices[change_points].tolist(), outliers, _estimate_noise(samples, change_points)
    )


def _find_candidates(samples: CommitSamples) -> list[int]:
    """Return candidate change points by optimal partitioning.

    `gain[n]` is the maximum variance that a split of the first n commits explains, minus penalties.
    """
    size = len(samples)
    if size < 2:
        return []
    # Differences between consecutive commits estimate the noise before the levels are known.
    distances = np.abs(np.diff(samples.means)) / np.sqrt(
        (1 / samples.counts[1:] + 1 / samples.counts[:-1]) / 2
    )
    variation = max(
        np.quantile(distances, 0.5, method="lower") / _MEDIAN_DIFFERENCE_SIGMAS, MIN_CHANGE / 5
    )
    penalty = 2 * math.log(size) * variation**2
    gain, last_level = np.zeros(size + 1), np.zeros(size + 1, np.intp)
    for stop in range(1, size + 1):
        means, runs = samples.summarize_slices(np.arange(stop), stop)
        choices = gain[:stop] + runs * means**2 - penalty
        last_level[stop] = choices.argmax()
        gain[stop] = choices[last_level[stop]]
    change_points = [size]
    while first := int(last_level[change_points[-1]]):
        change_points.append(first)
    # A short series gives a poor noise estimate, so two more candidates are always tested.
    return sorted({*change_points[1:], size - 1, _find_best_split(samples, 0, size)})


def _find_best_split(samples: CommitSamples, start: int, stop: int) -> int:
    """Return the index that splits `start:stop` with the least squared error."""
    splits = np.arange(start + 1, stop)
    (before, earlier), (after, later) = (
        samples.summarize_slices(start, splits),
        samples.summarize_slices(splits, stop),
    )
    return int(splits[np.argmax((after - before) ** 2 / (1 / earlier + 1 / later))])


def _prune_change_points(
    samples: CommitSamples, change_points: list[int], assumed: float
) -> list[int]:
    """Remove the weakest change point until all that remain are significant."""
    size = len(samples)
    while change_points:
        edges = np.array([0, *change_points, size])
        means, runs = samples.summarize_slices(edges[:-1], edges[1:])
        noise = _estimate_noise(samples, change_points)
        deviations = noise.compute_bound(assumed, SERIES_ALPHA / max(size - 2, 1)) * np.where(
            _mask_excursions(edges, means),
            _EXCURSION_MARGIN_FACTOR,
            _compute_autocorrelation_factor(samples, edges),
        )
        if change_points[-1] == size - 1:
            deviations[-1] = noise.compute_gate_bound(assumed)
        margins = np.maximum(deviations * np.sqrt(1 / runs[1:] + 1 / runs[:-1]), MIN_CHANGE)
        strengths = np.abs(np.diff(means)) / margins
        if strengths.min() > 1:
            break
        weakest = int(strengths.argmin())
        change_points = change_points[:weakest] + change_points[weakest + 1 :]
        for neighbour in range(max(weakest - 1, 0), min(weakest + 1, len(change_points))):
            start, first, stop = [0, *change_points, size][neighbour : neighbour + 3]
            if first < size - 1:
                change_points[neighbour] = _find_best_split(samples, start, stop)
    return change_points


def _mask_excursions(edges: Indices, means: Floats) -> Mask:
    """Return True for each change point that starts or ends a short level that is then reverted."""
    jumps = np.diff(means)
    excursions = (jumps[1:] * jumps[:-1] < 0) & (np.diff(edges)[1:-1] <= _MAX_EXCURSION_COMMITS)
    undone: Mask = concatenate(excursions, False) | concatenate(False, excursions)
    return undone


def _compute_residuals(samples: CommitSamples, edges: Indices) -> Floats:
    """Return each commit's mean minus the mean of its segment between `edges`."""
    levels = samples.summarize_slices(edges[:-1], edges[1:])[0] + samples.means[0]
    return np.asarray(samples.means - np.repeat(levels, np.diff(edges)))


def _compute_autocorrelation_factor(samples: CommitSamples, edges: Indices) -> float:
    """Return the factor by which lag-1 autocorrelation widens the standard error of a level's mean.

    Consecutive commits share a machine's state. The correlation expected by chance is subtracted.
    """
    residuals = _compute_residuals(samples, edges)
    if not (squares := residuals @ residuals):
        return 1
    observed = float(residuals[1:] @ residuals[:-1] / squares)
    correlation = max(observed - 1 / math.sqrt(len(samples)), 0)
    return math.sqrt((1 + correlation) / (1 - correlation))


def _estimate_noise(samples: CommitSamples, change_points: list[int]) -> Noise:
    """Return the noise between runs, or between commits if that is larger: a commit's runs share a
    machine.
    """
    edges = np.array([0, *change_points, len(samples)])
    between = float(samples.counts @ _compute_residuals(samples, edges) ** 2)
    of_commits, of_runs = (
        int(n) - len(change_points) - 1 for n in (len(samples), samples.counts.sum())
    )
    by_run = Noise(math.sqrt((between + samples.squares.sum()) / max(of_runs, 1)), of_runs)
    by_commit = Noise(math.sqrt(between / max(of_commits, 1)), of_commits)
    return by_commit if by_commit.observed > by_run.observed else by_run


def _find_outlier_commits(samples: CommitSamples, change_points: list[int]) -> list[int]:
    """Return the levels that consist of one run above or below both adjacent levels."""
    outliers = []
    for first, stop in pairwise(change_points):
        if stop == first + 1 and samples.counts[first] == 1:
            up, down = samples.means[first] - samples.means[[first - 1, stop]]
            if up * down > 0 and min(abs(up), abs(down)) < math.log(_MAX_OUTLIER_RATIO):
                outliers.append(first)
    return outliers
