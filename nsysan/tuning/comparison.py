"""Decides whether a trial gives the baseline's results, and whether it is faster."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from nscommon.units import format_share, format_significant
from nsysan.recording.injected.protocol import Measurement

_WINDOW_STEP_COUNT = 8
"""Losses are compared as means over windows, which averages out the noise of single batches."""
_ROUNDING_TOLERANCE = 0.02
"""The relative change of a loss that rounding alone explains. BF16 has 8 significant bits."""
_INITIAL_LOSS_TOLERANCE = 0.0005
"""A share of the first loss, for a loss that converges to zero."""
_DEVIATION_COUNT = 5
_MAX_USEFUL_TOLERANCE = 0.5
_OUTPUT_TOLERANCE = 0.03
"""The relative L2 error of outputs that rounding alone explains."""
_MAX_OUTPUT_VARIATION = 0.1

MIN_GAIN = 0.03
_MIN_RUN_NOISE = 0.02
"""The assumed standard deviation of the step time between runs, before there is evidence."""
_PRIOR_RUN_COUNT = 2
_SIGNIFICANT_Z_SCORE = 3.5

type Floats = NDArray[np.float64]


def has_comparable_results(baseline: Measurement) -> bool:
    """Return whether the run has finite results that are not all zero."""
    values = [value for step in (*baseline.losses, *baseline.outputs) for value in step]
    return all(map(math.isfinite, values)) and any(values)


def find_difference(trial: Measurement, references: Sequence[Measurement]) -> str | None:
    """Describe how `trial` differs beyond the variation among `references`, or return None.

    `references[0]` is the baseline. The others are its reruns.
    """
    if references[0].losses:
        return find_loss_difference(trial.losses, [each.losses for each in references])
    return find_output_difference(trial.outputs, [each.outputs for each in references])


def find_loss_difference(
    losses: list[list[float]], references: Sequence[list[list[float]]]
) -> str | None:
    shape = list(map(len, references[0]))
    if list(map(len, losses)) != shape:
        return "it runs a different number of backward passes"
    actual = _average_windows(losses)
    if not np.isfinite(actual).all():
        return "the loss is not finite"
    runs = np.array(
        [_average_windows(each) for each in references if list(map(len, each)) == shape]
    )
    runs = runs[np.isfinite(runs).all(axis=(1, 2))]
    expected, scale = runs.mean(axis=0), np.abs(runs).mean(axis=0) + np.finfo(float).tiny
    tolerance = _ROUNDING_TOLERANCE * scale + _INITIAL_LOSS_TOLERANCE * scale[0]
    if len(runs) > 1:
        # A few runs give a poor variance, so each window also uses that of its neighbours.
        variance = np.pad((runs / scale).var(axis=0, ddof=1), ((1, 1), (0, 0)), mode="edge")
        pooled = np.maximum((variance[:-2] + variance[1:-1] + variance[2:]) / 3, variance[1:-1])
        tolerance += _DEVIATION_COUNT * np.sqrt(pooled * (1 + 1 / len(runs))) * scale
    excess = np.abs(actual - expected) / tolerance
    index = divmod(int(excess.argmax()), excess.shape[1])
    if excess[index] > 1:
        return (
            f"the loss is {format_significant(actual[index])} around step "
            f"{index[0] * _WINDOW_STEP_COUNT + _WINDOW_STEP_COUNT // 2}, where the baseline's "
            f"is {format_significant(expected[index])} ± {format_significant(tolerance[index], 2)}"
        )
    if (tolerance / scale).min() > _MAX_USEFUL_TOLERANCE:
        return "the baseline's loss varies too much between seeds to verify it"
    return None


def _average_windows(losses: list[list[float]]) -> Floats:
    """Return the mean loss by window and by backward pass of a step."""
    values = np.array([value for step in losses for value in step])
    pass_count = len(losses[-1])
    is_regular = pass_count and all(len(step) % pass_count == 0 for step in losses)
    rows = values.reshape(-1, pass_count if is_regular else 1)
    windows = np.array_split(rows, max(len(rows) // _WINDOW_STEP_COUNT, 1))
    with np.errstate(invalid="ignore"):
        return np.array([window.mean(axis=0) for window in windows])


def find_output_difference(
    outputs: list[list[float]], references: Sequence[list[list[float]]]
) -> str | None:
    errors = [_compute_relative_error(each, references[0]) for each in references[1:]]
    variation = max(errors, default=0)
    error = _compute_relative_error(outputs, references[0])
    if variation > _MAX_OUTPUT_VARIATION:
        return "the baseline's outputs vary too much between runs to verify it"
    if math.isinf(error):
        return "the outputs have another shape, or are not finite"
    if error > _OUTPUT_TOLERANCE + 2 * variation:
        return f"the outputs differ from the baseline's by {format_share(error)}"
    return None


def _compute_relative_error(outputs: list[list[float]], expected: list[list[float]]) -> float:
    """Return the largest error of any step, relative to the spread of the expected values."""
    if list(map(len, outputs)) != list(map(len, expected)):
        return math.inf
    values = np.concatenate(expected)
    # The spread excludes a constant offset, which would hide the error.
    spread = float(values.std()) or float(np.abs(values).mean())
    errors = [
        float(np.sqrt(np.mean(np.square(np.subtract(actual, step))))) / spread
        for actual, step in zip(outputs, expected, strict=True)
        if step
    ]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def estimate_drift(durations_ns: Sequence[int]) -> float:
    """Return the standard deviation of the log step time between the halves of one run."""
    middle = len(durations_ns) // 2
    halves = durations_ns[:middle], durations_ns[middle:]
    means = [math.log(max(statistics.fmean(half), 1)) for half in halves if half]
    return statistics.stdev(means) if len(means) > 1 else 0


def estimate_run_noise(groups: Iterable[Sequence[int]], drifts: Sequence[float]) -> float:
    """Return the standard deviation of the log step time, pooled over groups of identical runs.

    While there are few reruns, the `drifts` within runs stand in for them.
    """
    prior = max(_MIN_RUN_NOISE, math.sqrt(statistics.fmean(drift**2 for drift in drifts)))
    logs = [list(map(math.log, group)) for group in groups if len(group) > 1]
    squares = sum(statistics.variance(group) * (len(group) - 1) for group in logs)
    degrees = sum(len(group) - 1 for group in logs)
    return math.sqrt((_PRIOR_RUN_COUNT * prior**2 + squares) / (_PRIOR_RUN_COUNT + degrees))


def compute_gain(before_ns: Sequence[int], after_ns: Sequence[int]) -> float:
    """Return the share of the step time that is saved, between the medians of the runs."""
    return 1 - statistics.median(after_ns) / statistics.median(before_ns)


def is_significantly_faster(
    before_ns: Sequence[int], after_ns: Sequence[int], noise: float
) -> bool:
    """Return whether every run is faster, and the mean gain exceeds the noise between runs."""
    difference = math.log(
        statistics.geometric_mean(before_ns) / statistics.geometric_mean(after_ns)
    )
    standard_error = noise * math.sqrt(1 / len(before_ns) + 1 / len(after_ns))
    is_separated = max(after_ns) < (1 - MIN_GAIN) * min(before_ns)
    return is_separated and difference > _SIGNIFICANT_Z_SCORE * standard_error
