"""Classifies steps as warm-up, steady, outlier or partial, and detects drift."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nsysan.model.intervals import Indices, Mask, Times
from nsysan.model.serving.labels import Phase
from nsysan.model.steps.loop import StepKind

_MIN_OUTLIER_RATIO = 1.5
"""Host noise alone can lengthen a step by a third, so an outlier must exceed that."""
_JITTER_NS = 100_000
"""An interrupt or a switch of threads takes up to this long, however short the step."""
_MIN_SLOW_RATIO = 1.2
"""The lower threshold for a first step, or for one whose GPU work differs from the rest."""
_MIN_COLD_RATIO = 2
"""If the capture began mid-run, a first step with the usual work must be this slow."""
_MIN_DEVIATIONS = 6
"""A slow step must also lie this many median absolute deviations above the median."""
_MIN_COMPLETE_SHARE = 0.9
"""A first or last step with a smaller share of the usual operations was cut off."""
_MIN_DRIFT = 0.05
_MIN_END_STEPS = 3
"""Drift compares at least this many steps at each end of the run."""


def classify_steps(
    steps: pd.DataFrame, cut: Mask, *, concurrent: bool, mid_run: bool
) -> NDArray[np.object_]:
    """Return the `StepKind` of each step.

    `cut` marks steps known to be partial. `mid_run` says that the capture began after start-up.
    """
    if "phase" in steps:
        return _classify_server_steps(steps, cut, concurrent=concurrent, mid_run=mid_run)
    kinds = np.full(len(steps), StepKind.STEADY.value, object)
    counts = steps["operation_count"].to_numpy()
    partial = cut | _mark_truncated_ends(counts)
    kinds[partial] = StepKind.PARTIAL.value
    whole = np.flatnonzero(~partial)
    if concurrent or len(whole) < 2:
        return kinds
    durations, busy = (steps[column].to_numpy()[whole] for column in ("duration_ns", "busy_ns"))
    if (drift := find_drift(durations)) and drift[1] > drift[0]:
        # The later steps of a run that slows down gradually are compared with their neighbours.
        medians = pd.Series(durations).rolling(2 * _MIN_END_STEPS - 1, 1, center=True).median()
        trend = medians.clip(1, drift[1]).to_numpy()
        if (trend[1:] < _MIN_OUTLIER_RATIO * trend[:-1]).all():
            scale = np.median(durations) / trend
            durations, busy = durations * scale, np.minimum(busy, busy * scale)
    usual_ns = np.quantile(durations, 0.5, method="lower")
    stands_apart = durations - usual_ns > _MIN_DEVIATIONS * np.quantile(
        np.abs(durations - usual_ns), 0.5, method="lower"
    )
    slower = stands_apart & (durations > _MIN_SLOW_RATIO * usual_ns)
    other_work = (counts[whole] != np.median(counts[whole])) | (
        busy > _MIN_SLOW_RATIO * np.median(busy)
    )
    outlier = slower & (
        other_work | (durations > max(_MIN_OUTLIER_RATIO * usual_ns, usual_ns + _JITTER_NS))
    )
    cold = slower & (other_work | (durations > _MIN_COLD_RATIO * usual_ns) | (not mid_run))
    warm_up = np.logical_and.accumulate(cold) & (
        not _is_recurring_outlier(outlier, durations, counts[whole])
    )
    kinds[whole[outlier]] = StepKind.OUTLIER.value
    kinds[whole[warm_up]] = StepKind.WARM_UP.value
    return kinds


def _classify_server_steps(
    steps: pd.DataFrame, cut: Mask, *, concurrent: bool, mid_run: bool
) -> NDArray[np.object_]:
    """Compare decodes only with one another, since a prefill's time depends on its prompts."""
    kinds = np.where(cut, StepKind.PARTIAL.value, StepKind.STEADY.value).astype(object)
    decodes = (steps["phase"] == Phase.DECODE).to_numpy()
    decode_steps = steps[decodes].drop(columns="phase")
    # A larger batch takes longer on the GPU, and may run other kernels. Only the rest can stall.
    if len(decode_steps):
        usual = decode_steps[["busy_ns", "operation_count"]].median()
        more_ns = (decode_steps["busy_ns"] - usual["busy_ns"]).clip(lower=0)
        short = _mark_truncated_ends(decode_steps["operation_count"].to_numpy())
        decode_steps = decode_steps.assign(
            duration_ns=decode_steps["duration_ns"] - more_ns,
            busy_ns=usual["busy_ns"],
            operation_count=np.where(short, 0, usual["operation_count"]),
        )
        kinds[decodes] = classify_steps(
            decode_steps, cut[decodes], concurrent=concurrent, mid_run=mid_run
        )
    may_be_cold = not mid_run or StepKind.WARM_UP.value in kinds
    if len(steps) > 1 and not (decodes[0] or cut[0]):
        idle = (steps["duration_ns"] - steps["busy_ns"]).to_numpy()
        # What the host does for a launch is the same in all phases, unless the program is cold.
        ns_per_launch = (steps["duration_ns"] / steps["launches"].clip(lower=1)).to_numpy()
        slow_launches = idle[0] / max(steps["launches"].iloc[0], 1) > _MIN_COLD_RATIO * np.median(
            ns_per_launch[1:]
        )
        others = idle[1:][~decodes[1:]]
        stands_out = len(others) and idle[0] > _MIN_COLD_RATIO * max(
            others.max(), steps["busy_ns"].iloc[0]
        )
        if stands_out or (may_be_cold and slow_launches):
            kinds[0] = StepKind.WARM_UP.value
    return kinds


def _mark_truncated_ends(counts: Times) -> Mask:
    """Return a mask of the steps at either end with no operations, or fewer than all others."""
    cut: Mask = np.logical_and.accumulate(counts == 0)
    cut |= np.logical_and.accumulate(counts[::-1] == 0)[::-1]
    if len(rest := np.flatnonzero(~cut)) > 2:
        inner = counts[rest[1:-1]]
        scatter = np.median(np.abs(inner - np.median(inner)))
        usual = min(np.quantile(inner, 0.1, method="lower"), np.median(inner) - 3 * scatter)
        ends = rest[[0, -1]]
        cut[ends] = counts[ends] < _MIN_COMPLETE_SHARE * usual
    return cut


def _is_recurring_outlier(outlier: Mask, durations: Times, counts: Times) -> bool:
    """Return True if a slow first step is periodic, such as a checkpoint at steps 0, 50, 100."""
    slow = np.flatnonzero(outlier)
    if not outlier[0] or len(slow) < 2:
        return False
    more = counts[slow] - np.median(counts)
    has_same_work = (np.abs(more[1:] - more[0]) < (1 - _MIN_COMPLETE_SHARE) * more[0]).any()
    as_slow = durations[0] < _MIN_OUTLIER_RATIO * np.median(durations[slow[1:]])
    return bool((find_period(slow) or has_same_work) and as_slow)


def find_period(numbers: Indices) -> int | None:
    """Return the constant distance between three or more step numbers, if it is above 1."""
    distances = np.unique(np.diff(numbers))
    regular = len(numbers) > 2 and len(distances) == 1 and distances[0] > 1
    return int(distances[0]) if regular else None


def find_drift(durations: Times) -> tuple[int, int] | None:
    """Return the median duration at the start and at the end, if the run slows down or speeds up.

    It compares the first and last thirds, then the fifths, which catch an early or late change.
    """
    if len(durations) < 3 * _MIN_END_STEPS:
        return None
    for count in (len(durations) // 3, max(len(durations) // 5, _MIN_END_STEPS)):
        parts = np.split(durations, [count, -count])
        first, middle, last = (round(float(np.median(part))) for part in parts)
        low, high = sorted((parts[0], parts[2]), key=np.median)
        is_separated = np.quantile(low, 0.9) < np.quantile(high, 0.1)
        tolerance_ns = abs(last - first) / 4
        is_monotonic = min(first, last) - tolerance_ns <= middle <= max(first, last) + tolerance_ns
        if is_separated and is_monotonic and abs(last - first) > _MIN_DRIFT * first:
            return first, last
    return None
