"""Conditions under which the CI gate can neither pass nor fail a change (exit code 3)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nscommon.diagnostics import WARNING_CODES
from nscommon.units import format_ratio, format_time
from nsysan.analyses.compare.noise import Noise, compute_gate_margin
from nsysan.analyses.compare.runs import MAX_LOST_SHARE, RunSummary

MAX_CONTENTION_RATIO = 1.4
"""Contention on a shared machine rarely slows a run by more than this factor."""
_RECORD_AGAIN = "Record again. Without --fail-on, the output has the full warning."
_UNDERSTATING_WARNINGS = {
    "tracing_failed": _RECORD_AGAIN,
    "dropped_records": _RECORD_AGAIN,
    "unprocessed_records": _RECORD_AGAIN,
    "unreadable_rows": "Print or export the profile again.",
    "serialized_kernels": "Record a timeline without --metrics or --events.",
    "window_beyond_capture": "Choose a --window inside the capture.",
    "window_misses_its_work": "Use --step instead of this --window.",
}
"""Warning codes under which a slowdown can go unmeasured, each with its next step."""
_RECORD_MORE = (
    "Record more runs on an idle machine. If they still vary, the code is intermittently slow."
)


@dataclass(frozen=True)
class GateBlocker:
    """A reason why a comparison must not pass the gate."""

    cause: str
    next_step: str
    overrides_slowdown: bool = False
    """True if the runs do not represent the code, so that `slower` is invalid too."""
    ratio: float = math.inf
    """Upper bound on the slowdown (after / before). A tolerance that covers it lifts the block."""
    is_gate_only: bool = False
    """True if the report still states its verdicts, which hold for the work that was compared."""

    def __str__(self) -> str:
        return f"{self.cause}. {self.next_step}"


LOST_RECORDS = GateBlocker(
    "GPU records are missing from the compared interval",
    "Record a shorter run, or choose a --window that avoids the loss.",
)
CONFIGURATION_CHANGE = GateBlocker(
    "the runs differ in their GPU, their profiler or its options",
    "Record both sides with the same configuration, or make the new runs the baseline.",
    overrides_slowdown=True,
)
MISSING_STEPS = GateBlocker(
    "the baseline has steps and a new run has none, so that run may have ended early",
    "If both do the same work, compare whole runs with --step none.",
    is_gate_only=True,
)
UNSTABLE_BASELINE = GateBlocker(
    "the new runs are slower than the fastest baseline runs, but half or more of the baseline "
    "runs were excluded as outliers",
    "Record the baseline again on an idle machine.",
)


def select_blocker(
    blockers: Iterable[GateBlocker], tolerance: float, *, is_slower: bool
) -> GateBlocker | None:
    """Return the first of `blockers` that applies at `tolerance`, or None if the gate can judge."""
    applicable = (
        blocker
        for blocker in blockers
        if blocker.overrides_slowdown or (not is_slower and blocker.ratio > 1 + tolerance)
    )
    return next(applicable, None)


def find_recording_blockers(runs: Iterable[RunSummary]) -> Iterator[GateBlocker]:
    """Yield a blocker for each warning of `runs` under which a pass could be false."""
    for run in runs:
        for code in (warning.code for warning in run.scope.warnings):
            if code == "stale_export":
                yield GateBlocker(
                    f"{run.scope.name} was read from an export that is older than its .nsys-rep, "
                    "so it can be a run of earlier code",
                    "Pass the .nsys-rep, or export it again with --force-overwrite=true. If the "
                    "run is stored in a history, first delete it with nsysan history remove.",
                    overrides_slowdown=True,
                )
            elif code == "invalid_timestamps":
                # A larger loss makes the run incomplete, which is a blocker of its own.
                yield GateBlocker(
                    f"{run.scope.name} has GPU records with invalid timestamps, which can hide a "
                    f"slowdown of up to {MAX_LOST_SHARE:.0%}",
                    f"Record again, or pass --tolerance {MAX_LOST_SHARE:.0%}.",
                    ratio=1 + MAX_LOST_SHARE,
                    is_gate_only=True,
                )
            elif code in _UNDERSTATING_WARNINGS:
                meaning = WARNING_CODES[code].meaning.removesuffix(".")
                cause = f"{run.scope.name} has the warning {code} ({meaning})"
                yield GateBlocker(cause, _UNDERSTATING_WARNINGS[code])


def find_slow_majority_blockers(
    before_ns: Iterable[float], after_ns: Iterable[float], noise: Noise, assumed: float
) -> Iterator[GateBlocker]:
    """Yield a blocker if half or more of the new runs would each fail the gate alone.

    One fast run can hide such runs, by making them outliers or by inflating the observed noise.
    So `after_ns` includes the outliers, and `noise` is that of the baseline alone.
    """
    before, after = np.fromiter(before_ns, float), np.sort(np.fromiter(after_ns, float))
    ratio = float(after[len(after) // 2] / before.mean())
    margin = compute_gate_margin(noise, assumed, len(before), 1)
    if ratio > min(math.exp(margin), MAX_CONTENTION_RATIO):
        yield GateBlocker(
            f"half or more of the new runs are slower ({format_ratio(ratio)}), but the runs vary "
            "too much for a verdict",
            _RECORD_MORE,
            ratio=ratio,
        )


def find_outlier_blockers(is_counted: Sequence[bool], max_ratio: float) -> Iterator[GateBlocker]:
    """Yield a blocker unless most of the new runs are counted.

    `max_ratio` is the slowest new run's time over the baseline's mean.
    """
    if not has_majority(is_counted):
        yield GateBlocker(
            f"{len(is_counted) - sum(is_counted):,} of the {len(is_counted):,} new runs are much "
            "slower than the fastest, and were excluded as outliers",
            _RECORD_MORE,
            ratio=max_ratio,
        )


def has_majority(is_counted: Sequence[bool]) -> bool:
    return 2 * sum(is_counted) > len(is_counted)


def find_trailing_work_blockers(
    before: Sequence[RunSummary], after: Sequence[RunSummary]
) -> Iterator[GateBlocker]:
    """Yield a blocker if the GPU work after the last step grew by more than one step's work.

    Per-step times do not include that work. Less growth can be a step that the capture cut off.
    """
    old, new = (
        [run.trailing_gpu_ns for run in side if run.trailing_gpu_ns is not None]
        for side in (before, after)
    )
    if old and new and (growth_ns := min(new) - max(old)) > after[0].gpu_ns:
        yield GateBlocker(
            f"the GPU work after the last step grew by {format_time(growth_ns)}, and per-step "
            "times do not include it",
            "Compare whole runs with --step none, or exclude that work with --window.",
            ratio=1 + growth_ns / (before[0].gpu_ns * before[0].steps + max(old)),
            is_gate_only=True,
        )
