"""Statistics that distinguish a change from run-to-run variation.

The steps of one run are not independent samples: six identical training runs had mean step times
with a standard deviation of 5%, while their kernel time agreed to 0.1%. So each run is one sample.

Contention only adds time, so a run far above the fastest run of the same code is an outlier.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
import pandas as pd

from nsysan.model.statistics import compute_t_quantile

CONFIDENCE = 0.975
"""Per verdict, so that the two verdicts together have a false positive rate of at most 5%."""
EQUIVALENCE_MARGIN = 0.02
"""The verdict is `same` if the confidence interval lies within this relative change."""
GPU_NOISE = 0.01
"""The assumed relative standard deviation of GPU time. It allows for thermal clock drift."""
_IDLE_NOISE = 0.4
"""The assumed relative standard deviation of idle time. It was 30% in the six runs."""
_MAX_WALL_NOISE = 0.08
_PRIOR_DEGREES_OF_FREEDOM = 2
"""The weight of the assumed noise against the observed noise."""
_MAX_RUNS_NEEDED = 100
GATE_ALPHA = 0.004
"""The two-sided false positive rate, per measure, for a new commit against a history."""
_PRIOR_ALPHA = 0.01
MIN_CHANGE = 0.005
"""GPU clocks drift by this fraction with temperature, which a long history would detect as a
change.
"""
_OUTLIER_SIGMAS = 4.5
"""Standard deviations above the fastest run. Of 1,000 sets of three stable runs, 4 have an
outlier.
"""
_MEDIAN_TO_MIN_SIGMAS = 0.7
"""The typical distance from the fastest of three runs to their median, in standard deviations."""

DeltaVerdict = Literal["faster", "slower", "same", "inconclusive"]


@dataclass(frozen=True)
class Delta:
    """The change in one time. `ratio` is after / before, and `interval` is its confidence
    interval.
    """

    before_ns: float
    after_ns: float
    ratio: float
    interval: tuple[float, float]
    verdict: DeltaVerdict
    variation: float
    """The relative standard deviation between runs from which `interval` is computed."""
    variation_assumed: bool
    runs_needed: int | None
    """If inconclusive, the approximate number of runs per side that would decide; None if
    over 100.
    """


@dataclass(frozen=True)
class Noise:
    """An estimate of the relative standard deviation between runs."""

    observed: float
    degrees_of_freedom: int

    @staticmethod
    def from_times(times: Sequence[float]) -> "Noise":
        """Estimate the noise as the standard deviation of the logarithms of `times`."""
        return Noise(float(np.std(np.log(times), ddof=int(len(times) > 1))), len(times) - 1)

    def combine_with_prior(self, assumed: float) -> float:
        """Return the observed noise, but at least a part of `assumed` that shrinks with
        more runs.
        """
        return _combine_with_prior(self.observed, assumed, self.degrees_of_freedom)

    def compute_bound(self, assumed: float, alpha: float) -> float:
        """Return the distance from the mean that one run exceeds with two-sided probability
        `alpha`.
        """
        level, count = 1 - alpha / 2, self.degrees_of_freedom
        floor = NormalDist().inv_cdf(level) * _combine_with_prior(0, assumed, count)
        # Student's t is very wide for two or three runs, so `assumed` caps it.
        cap = compute_t_quantile(count + _PRIOR_DEGREES_OF_FREEDOM, level) * max(
            self.observed, assumed
        )
        return max(floor, min(compute_t_quantile(max(count, 1), level) * self.observed, cap))

    def compute_gate_bound(self, assumed: float) -> float:
        """Return the bound for a history's newest commit. `assumed` is conservative, so it gets a
        larger alpha.
        """
        return max(self.compute_bound(0, GATE_ALPHA), self.compute_bound(assumed, _PRIOR_ALPHA))


def estimate_wall_noise(idle_share: float) -> float:
    """Return the assumed relative standard deviation of wall time, which grows with
    `idle_share`.
    """
    return min(max(_IDLE_NOISE * idle_share, GPU_NOISE), _MAX_WALL_NOISE)


def mask_outliers(
    times: "pd.Series[float]", versions: "pd.Series[int]", assumed: float
) -> "pd.Series[bool]":
    """Return True for each run that is too far above the fastest run of its version.

    The noise is estimated from each version's faster half, which slow runs do not affect. `assumed`
    is a lower bound that shrinks as more versions have several runs.
    """
    logs = times.apply(np.log)
    excess = logs - logs.groupby(versions).transform("min")
    by_version = excess.groupby(versions)
    halves = by_version.quantile(0.5, interpolation="higher")[by_version.size() > 1]
    if halves.empty:
        return excess > 0
    min_noise = max(assumed * min(_PRIOR_DEGREES_OF_FREEDOM / len(halves), 1), MIN_CHANGE / 2)
    # Of two versions, the less noisy one is the better estimate.
    observed = halves.quantile(0.5, interpolation="lower") / _MEDIAN_TO_MIN_SIGMAS
    return excess > _OUTLIER_SIGMAS * max(observed, min_noise)


def compute_delta(
    before: Sequence[float], after: Sequence[float], assumed: float, known: Noise | None = None
) -> Delta:
    """Compare two sets of run times with a t interval on the logarithm of their ratio.

    `known` is the noise of a history that contains the `before` runs, and replaces their own. If it
    has degrees of freedom, the interval is as wide as that of the history's gate.
    """
    sides = [known or Noise.from_times(before), Noise.from_times(after)]
    degrees_of_freedom = sum(side.degrees_of_freedom for side in sides)
    squares = sum(side.observed**2 * side.degrees_of_freedom for side in sides)
    observed = math.sqrt(squares / degrees_of_freedom) if degrees_of_freedom else 0.0
    ratio = float(np.mean(after) / np.mean(before))
    log_change = abs(math.log(ratio))
    noise = Noise(observed, degrees_of_freedom)
    compute_margin = (
        compute_gate_margin if known and known.degrees_of_freedom else _compute_t_margin
    )
    margin = compute_margin(noise, assumed, len(before), len(after))
    verdict: DeltaVerdict = "inconclusive"
    if log_change > margin:
        verdict = "slower" if ratio > 1 else "faster"
    elif log_change + margin < math.log1p(EQUIVALENCE_MARGIN):
        verdict = "same"
    runs_needed = None
    if verdict == "inconclusive":
        required_margin = max(log_change, math.log1p(EQUIVALENCE_MARGIN) - log_change)
        expected_noise = _combine_with_prior(observed, assumed, degrees_of_freedom)
        run_counts = range(min(len(before), len(after)) + 1, _MAX_RUNS_NEEDED + 1)
        margins = (
            (n, _compute_t_margin(Noise(expected_noise, 2 * n - 2), assumed, n, n))
            for n in run_counts
        )
        runs_needed = next((n for n, margin in margins if margin < required_margin), None)
    variation = _combine_with_prior(observed, assumed, degrees_of_freedom)
    return Delta(
        float(np.mean(before)),
        float(np.mean(after)),
        ratio,
        (ratio * math.exp(-margin), ratio * math.exp(margin)),
        verdict,
        variation,
        variation > observed,
        runs_needed,
    )


def compute_gate_margin(noise: Noise, assumed: float, before: int, after: int) -> float:
    """Return the smallest log ratio that is significant between `before` and `after` runs in a
    history.
    """
    return max(noise.compute_gate_bound(assumed) * math.sqrt(1 / before + 1 / after), MIN_CHANGE)


def _combine_with_prior(observed: float, assumed: float, degrees_of_freedom: int) -> float:
    """A few runs can agree by chance, so a part of `assumed` is a lower bound on the noise."""
    return max(
        observed,
        assumed * _PRIOR_DEGREES_OF_FREEDOM / (_PRIOR_DEGREES_OF_FREEDOM + degrees_of_freedom),
    )


def _compute_t_margin(noise: Noise, assumed: float, before: int, after: int) -> float:
    """Return the t interval's half-width; `before` and `after` are run counts."""
    degrees_of_freedom, level = noise.degrees_of_freedom, (1 + CONFIDENCE) / 2
    quantile = (
        compute_t_quantile(degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM, level)
        if degrees_of_freedom
        else NormalDist().inv_cdf(level)
    )
    return quantile * noise.combine_with_prior(assumed) * math.sqrt(1 / before + 1 / after)
