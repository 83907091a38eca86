"""The greedy search: each trial adds one change to the best variant so far."""

import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from nscommon.units import format_share
from nsysan.recording.injected.protocol import Measurement
from nsysan.recording.launcher import ProgramRun
from nsysan.recording.profiles import compute_step_ns
from nsysan.tuning.changes import CHANGES, COMPILER_CHANGES
from nsysan.tuning.comparison import (
    MIN_GAIN,
    compute_gain,
    estimate_drift,
    estimate_run_noise,
    find_difference,
    has_comparable_results,
    is_significantly_faster,
)
from nsysan.tuning.runner import TrialRunner, Variant

_MAX_RUN_COUNT = 3
"""The runs of a variant after which a gain that is still not significant counts as none."""
_DECISIVE_GAIN = 0.3
"""Hosts drift by about 10%. A larger gain than this needs no rerun before the final one."""
_REFERENCE_RUN_COUNT = 4
_MOVED_BOTTLENECK_GAIN = 0.1
"""A change that gained nothing is retried once others have saved this share of the step."""
_HANG_FACTOR, _HANG_MARGIN_S, _COMPILATION_MARGIN_S = 3, 30, 300
_MAX_FIRST_WORKER_COUNT = 8
_MAX_REASON_LENGTH = 200
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+")


class TrialStatus(StrEnum):
    ACCEPTED = auto()
    NO_GAIN = auto()
    RESULTS_DIFFER = auto()
    NOT_APPLIED = auto()
    FAILED = auto()
    TIMEOUT = auto()


@dataclass(frozen=True)
class Trial:
    changes: tuple[str, ...]
    """The accepted changes so far, followed by the one that is tried."""
    status: TrialStatus
    reason: str | None = None
    step_ns: int | None = None
    predicted_ns: int | None = None
    peak_bytes: int | None = None
    warmup_ns: int | None = None
    """The time that the first steps took in excess of steady steps, compilation included."""
    worker_count: int | None = None


class Search:
    """Its attributes are consistent at all times, so that an interrupted search has a result."""

    def __init__(self, runner: TrialRunner, baseline_run: ProgramRun, baseline_s: float) -> None:
        self.trials: list[Trial] = []
        self.baseline = baseline_run.measurements[0]
        self.can_compare = has_comparable_results(self.baseline)
        self.confirmation: ProgramRun | None = None
        self.untried_changes: list[str] = []
        self.has_unfinished_trial = False
        self._runner, self._baseline_s = runner, baseline_s
        self._accepted: list[tuple[Variant, int]] = []
        """Each accepted variant, with the index of its trial."""
        self._step_times_ns: dict[Variant, list[int]] = defaultdict(list)
        self._step_times_ns[Variant()].append(compute_step_ns(baseline_run.measurements))
        self._drifts = [estimate_drift(self.baseline.durations_ns)]
        self._run_times_s = {Variant(): baseline_s}
        self._references = [self.baseline]
        self._rank_count = len(baseline_run.measurements)

    @property
    def best(self) -> Variant:
        return self._accepted[-1][0] if self._accepted else Variant()

    def get_step_ns(self, variant: Variant) -> int:
        return round(statistics.median(self._step_times_ns[variant]))

    def run_search(self, names: Sequence[str], is_explicit: bool) -> None:
        """Try the changes in `names` in order, and confirm the best variant in a fresh run.

        Unless `is_explicit`, a change that does not apply to the program gets no row.
        """
        self._enqueue_changes(names, is_explicit)
        tried_on: dict[str, Variant] = {}
        while name := self._select_next(tried_on, is_explicit):
            if not self._has_time_for(self.best):
                break
            best_before = self.best
            self._try_change(name)
            tried_on.pop(name, None)
            if self.trials[-1].status is TrialStatus.NO_GAIN:
                tried_on[name] = self.best
            # Workers come with pinned memory, and 16-bit matmuls do not use TF32.
            implied = {"loader_workers": "pin_memory", "mixed_precision": "tf32"}.get(name)
            if self.best != best_before and implied:
                tried_on.pop(implied, None)
                if implied in self.untried_changes and not is_explicit:
                    self.untried_changes.remove(implied)
        self._confirm_best()

    def _enqueue_changes(self, names: Sequence[str], is_explicit: bool) -> None:
        for name in names:
            if not (obstacle := self._find_obstacle(name)):
                self.untried_changes.append(name)
            elif is_explicit or not CHANGES[name].find_obstacle(self.baseline.observations):
                self.trials.append(Trial((name,), TrialStatus.NOT_APPLIED, obstacle))

    def _find_obstacle(self, name: str) -> str | None:
        change = CHANGES[name]
        if obstacle := change.find_obstacle(self.baseline.observations):
            return obstacle
        if name == "loader_workers" and not self._list_worker_counts():
            return "the DataLoader already has a worker for each core"
        if change.alters_numerics and not self.can_compare:
            return "it alters the numerics, and there is no finite loss or output to compare"
        return None

    def _select_next(self, tried_on: dict[str, Variant], is_explicit: bool) -> str | None:
        best_ns = self.get_step_ns(self.best)
        retries = [
            name
            for name, variant in tried_on.items()
            if best_ns < (1 - _MOVED_BOTTLENECK_GAIN) * self.get_step_ns(variant)
            and not (name in COMPILER_CHANGES and {*COMPILER_CHANGES} & {*self.best.changes})
        ]
        return min(
            [*self.untried_changes, *retries],
            key=lambda name: (is_explicit and name in retries, name in COMPILER_CHANGES),
            default=None,
        )

    def _list_worker_counts(self) -> list[int]:
        """Return the counts to try: half of this rank's cores, then twice as many each time."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        core_count = (len(cores) or os.cpu_count() or 1) // self._rank_count
        first = min(max(core_count // 2, 2), _MAX_FIRST_WORKER_COUNT)
        counts = [first, 2 * first, 4 * first]
        current = self.best.worker_count or self.baseline.observations.worker_count or 0
        return [count for count in counts if current < count <= max(core_count, 4)]

    def _try_change(self, name: str) -> None:
        excluded = COMPILER_CHANGES if name in COMPILER_CHANGES else (name,)
        changes = (*(change for change in self.best.changes if change not in excluded), name)
        if name != "loader_workers":
            self._run_trial(replace(self.best, changes=changes))
            return
        for count in self._list_worker_counts():
            status = self._run_trial(Variant(changes, count))
            if status is not TrialStatus.ACCEPTED or not self._has_time_for(self.best):
                return

    def _run_trial(self, variant: Variant) -> TrialStatus:
        run = self._measure_variant(variant)
        status, reason = self._check_run(variant, run) or self._check_speed(variant)
        if status is TrialStatus.TIMEOUT and self._get_time_left_s() <= 0:
            reason, self.has_unfinished_trial = "the budget ran out during the trial", True
        trial = Trial(variant.changes, status, reason, worker_count=variant.worker_count or None)
        if run.measurements:
            trial = replace(
                trial,
                step_ns=self.get_step_ns(variant),
                peak_bytes=max(each.peak_bytes for each in run.measurements),
                warmup_ns=max(each.warmup_ns for each in run.measurements),
            )
        self.trials.append(trial)
        if variant.changes[-1] in self.untried_changes:
            self.untried_changes.remove(variant.changes[-1])
        if status is TrialStatus.ACCEPTED:
            self._accepted.append((variant, len(self.trials) - 1))
        return status

    def _check_run(self, variant: Variant, run: ProgramRun) -> tuple[TrialStatus, str] | None:
        """Return the status and its reason if the run is invalid, whatever its speed."""
        if not run.measurements:
            return _describe_failure(run)
        measurement = run.measurements[0]
        change = CHANGES[variant.changes[-1]]
        if not change.is_in_effect(measurement.observations):
            return TrialStatus.NOT_APPLIED, change.ineffective_reason
        if self.can_compare and (difference := self._find_difference(measurement)):
            return TrialStatus.RESULTS_DIFFER, difference
        return None

    def _find_difference(self, measurement: Measurement) -> str | None:
        """Compare with the baseline, and measure its own variation only if that is needed."""
        if find_difference(measurement, [self.baseline]) is None:
            return None
        # Outputs are compared on the same seed, so one rerun shows their variation.
        required_count = _REFERENCE_RUN_COUNT if self.baseline.losses else 2
        for _ in range(required_count - len(self._references)):
            if self._has_time_for(Variant()):
                self._measure_variant(Variant())
        has_variation = len(self._references) >= required_count
        return find_difference(measurement, self._references if has_variation else [self.baseline])

    def _check_speed(self, variant: Variant) -> tuple[TrialStatus, str | None]:
        """Alternate runs of the best variant and of `variant`, until the gain is decided."""
        before_ns, after_ns = self._step_times_ns[self.best], self._step_times_ns[variant]
        for run_count in range(1, _MAX_RUN_COUNT + 1):
            gain = compute_gain(before_ns, after_ns)
            if gain < MIN_GAIN:
                return TrialStatus.NO_GAIN, None
            # The first run also fills the file cache, so it is not enough on its own.
            if len(before_ns) == 1 and not self.best.changes and self._has_time_for(self.best):
                self._measure_variant(self.best)
            noise = estimate_run_noise(self._step_times_ns.values(), self._drifts)
            is_confirmed = run_count > 1 or gain > _DECISIVE_GAIN
            if is_confirmed and is_significantly_faster(before_ns, after_ns, noise):
                return TrialStatus.ACCEPTED, None
            rerun_s = 2 * self._run_times_s[self.best]
            if run_count == _MAX_RUN_COUNT or self._get_time_left_s() < rerun_s:
                break
            self._measure_variant(self.best)
            if rejection := self._check_run(variant, self._measure_variant(variant)):
                return rejection
        return TrialStatus.NO_GAIN, f"its gain of {format_share(gain)} is within the noise"

    def _confirm_best(self) -> None:
        """Rerun and record the best variant. If that fails, fall back to the previous one."""
        while self._accepted:
            variant, index = self._accepted[-1]
            run = self._measure_variant(variant, is_final=True)
            if run.outcome.is_timeout:
                return
            rejection = self._check_run(variant, run)
            if not rejection and (
                compute_step_ns(run.measurements)
                > (1 - MIN_GAIN) * self.get_step_ns(self._get_previous_variant())
            ):
                rejection = TrialStatus.NO_GAIN, "a fresh run did not confirm its gain"
            if not rejection:
                self.confirmation = run
                return
            self.trials[index] = replace(
                self.trials[index], status=rejection[0], reason=rejection[1]
            )
            self._accepted.pop()

    def _get_previous_variant(self) -> Variant:
        return self._accepted[-2][0] if len(self._accepted) > 1 else Variant()

    def _measure_variant(self, variant: Variant, is_final: bool = False) -> ProgramRun:
        timeout_s = _HANG_FACTOR * self._baseline_s + _HANG_MARGIN_S
        if {*COMPILER_CHANGES} & {*variant.changes}:
            timeout_s += _COMPILATION_MARGIN_S
        if not is_final:
            timeout_s = min(timeout_s, self._get_time_left_s())
        # A rerun of the baseline also shows how much its losses vary.
        is_reference = not variant.changes
        seed = len(self._references) if is_reference and self.baseline.losses else 0
        start_s = time.monotonic()
        run = self._runner.run_variant(variant, timeout_s, seed=seed, records=is_final)
        if run.measurements:
            # Compilation is cached after the first run.
            warmup_s = max(run.measurements[0].warmup_ns - self.baseline.warmup_ns, 0) / 1e9
            self._run_times_s[variant] = time.monotonic() - start_s - warmup_s / 2
            self._step_times_ns[variant].append(compute_step_ns(run.measurements))
            self._drifts.append(estimate_drift(run.measurements[0].durations_ns))
            if is_reference:
                self._references.append(run.measurements[0])
        return run

    def _has_time_for(self, variant: Variant) -> bool:
        return self._get_time_left_s() > self._run_times_s[variant]

    def _get_time_left_s(self) -> float:
        """Return the budget that remains after a reserve for the final run."""
        return self._runner.remaining_s - max(self._run_times_s[self.best], self._baseline_s) - 2


def _describe_failure(run: ProgramRun) -> tuple[TrialStatus, str]:
    exception = run.status.exception if run.status else None
    if run.outcome.is_timeout and not exception:
        step_count = run.status.step_count if run.status else 0
        return TrialStatus.TIMEOUT, f"it was stopped at step {step_count}"
    reason = _ABSOLUTE_DIRECTORY.sub("", exception or f"it {run.outcome.describe_exit()}")
    return TrialStatus.FAILED, reason[:_MAX_REASON_LENGTH]
