"""Runs every analysis that a profile supports, and holds the results as one review."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import cast

from nscommon.concurrency import release_free_memory
from nscommon.diagnostics import AnalysisWarning, Estimate, Finding, register_warning_code
from nscommon.errors import MissingData, skip_if_missing_data
from nscommon.kernels import KernelClass
from nscommon.profile import Profile
from nscommon.result import Result
from nsysan.analyses.compare.analysis import Comparison
from nsysan.analyses.events.analysis import EVENTS, Events
from nsysan.analyses.idle import IDLE, Idle
from nsysan.analyses.launches import LAUNCH_COSTS, Launches
from nsysan.analyses.memory.analysis import MEMORY
from nsysan.analyses.operators import OPERATOR_TIMES
from nsysan.analyses.ranges import RANGE_TIMES, Ranges
from nsysan.analyses.ranks.analysis import Ranks
from nsysan.analyses.ranks.reading import RankEvents
from nsysan.analyses.runner import Analysis, is_memory_critical
from nsysan.analyses.serving.analysis import SERVING, Serving
from nsysan.analyses.steps import STEPS, Steps
from nsysan.analyses.summary import SUMMARY, Summary
from nsysan.analyses.throughput.analysis import THROUGHPUT, Throughput
from nsysan.analyses.utilization.analysis import UTILIZATION, Utilization
from nsysan.distributed.job import build_single_file_job
from nsysan.distributed.rank_graph import RankGraphRequest
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View
from nsysan.replay.kernel_causes import diagnose_step_kernels
from nsysan.replay.limits import find_replay_warnings
from nsysan.replay.simulation import build_replay
from nsysan.report.health import UnassessedWork
from nsysan.report.kernel_classes import KERNEL_CLASSES, KernelClasses

JOB = Analysis("job", build_single_file_job)
ANALYSES: list[Analysis[Result]] = [
    JOB,
    SERVING,
    STEPS,
    KERNEL_CLASSES,
    OPERATOR_TIMES,
    UTILIZATION,
    IDLE,
    LAUNCH_COSTS,
    RANGE_TIMES,
    MEMORY,
    EVENTS,
    SUMMARY,
]
"""The analyses that a review runs on any timeline, in page order."""

_DETAIL_ANALYSES = (OPERATOR_TIMES, LAUNCH_COSTS, RANGE_TIMES, SUMMARY)
"""If there are steps, the first screen needs none of these."""

_UNAVAILABLE_CODES = ("no_timers", "timers_elsewhere")
"""The page lists these under what the profile cannot show."""

_WARN_INPUT_NOT_USED = register_warning_code(
    "input_not_used", "The counters or a baseline could not be used.", decisive=True
)


@dataclass(frozen=True)
class Stage:
    """One optimization of the plan, with all earlier ones applied."""

    finding: Finding
    untraced: Estimate
    by_class: Mapping[str, float]
    """The GPU's time in a step, by kernel class."""

    @property
    def change(self) -> str | None:
        return self.finding.change


@dataclass(frozen=True, repr=False)
class Review(Result):
    """A part is None where the inputs cannot support it."""

    parts: Mapping[str, Result | None]
    """Each analysis's result, by name."""
    warnings: tuple[AnalysisWarning, ...] = ()
    findings: tuple[Finding, ...] = ()
    untraced: Estimate | None = None
    """The mean step without a profiler, or the window where nothing repeats."""
    untraced_is_given: bool = False
    untraced_is_measured: bool = False
    """Whether `nsysan record` measured it. It then also counts as given."""
    today: Mapping[str, float] = field(default_factory=dict)
    """The GPU's time in a step, by kernel class."""
    plan: tuple[Stage, ...] = ()
    unjudged: UnassessedWork | None = None
    of_a_job: bool = False
    """Whether the plan comes from the replay of several ranks."""

    def part[T](self, kind: type[T]) -> T | None:
        return next((part for part in self.parts.values() if isinstance(part, kind)), None)

    @property
    def summary(self) -> Summary:
        return cast(Summary, self.part(Summary))

    @property
    def steps(self) -> Steps | None:
        return self.part(Steps)

    @property
    def serving(self) -> Serving | None:
        return self.part(Serving)

    @property
    def has_steps(self) -> bool:
        return self.steps is not None

    @property
    def traced_step_ns(self) -> int | None:
        """The mean step under the profiler."""
        return self.steps.mean_step_ns if self.steps else None

    @property
    def busy_ns(self) -> float:
        """The GPU's busy time per step, or in the window if nothing repeats."""
        classes = self.part(KernelClasses)
        return float(classes.busy.sum()) if classes else 0

    @property
    def utilization(self) -> Utilization | None:
        return self.part(Utilization)

    @property
    def idle(self) -> Idle | None:
        return self.part(Idle)

    @property
    def launches(self) -> Launches | None:
        return self.part(Launches)

    @property
    def ranges(self) -> Ranges | None:
        return self.part(Ranges)

    @property
    def events(self) -> Events | None:
        return self.part(Events)

    @property
    def throughput(self) -> Throughput | None:
        return self.part(Throughput)

    @property
    def comparison(self) -> Comparison | None:
        return self.part(Comparison)


@dataclass(frozen=True, repr=False)
class JobReview(Review):
    measured_ns: int | None = None
    """The job's mean step under the profiler. None where nothing repeats, or ranks never meet."""
    displayed_rank: RankEvents | None = field(default=None, compare=False)

    @property
    def ranks(self) -> Ranks:
        return cast(Ranks, self.part(Ranks))

    @property
    def has_steps(self) -> bool:
        return self.measured_ns is not None

    @property
    def traced_step_ns(self) -> int | None:
        return self.measured_ns

    @property
    def busy_ns(self) -> float:
        """Only compute counts: a rank in a collective may be waiting."""
        compute = (ns for name, ns in self.today.items() if name != KernelClass.COMMUNICATION)
        return sum(compute) if self.ranks.job.stragglers else 0


def run_report_analyses(
    view: View,
    *,
    counters: Profile | None = None,
    compare: Callable[[Sequence[View]], Comparison] | None = None,
    rank_request: RankGraphRequest | None = None,
    details: bool = True,
) -> Review:
    """Run every analysis that the inputs support. `compare` compares with the baseline."""
    if view.profile.metadata.kind == "summary":
        totals = SUMMARY.run(view)
        return Review({SUMMARY.name: totals}, totals.warnings)
    parts: dict[str, Result | None] = dict.fromkeys(analysis.name for analysis in ANALYSES)
    runs: Mapping[str, Callable[[View], Result]] = {
        JOB.name: lambda view: JOB.run(view, rank_request),
        UTILIZATION.name: lambda view: UTILIZATION.run(
            view, with_events=details and not find_loop(view)
        ),
        STEPS.name: lambda view: STEPS.run(view, details=details),
    }
    saves_memory = is_memory_critical(view.profile)
    # The events have the highest peak, so they run before the other results occupy memory.
    for analysis in sorted(ANALYSES, key=lambda other: saves_memory and other is not EVENTS):
        if details or analysis not in _DETAIL_ANALYSES or not find_loop(view):
            with skip_if_missing_data(analysis.name):
                parts[analysis.name] = runs.get(analysis.name, analysis.run)(view)
            if saves_memory:
                gc.collect()
                release_free_memory()
    unused: list[AnalysisWarning] = []

    def run_requested(run: Callable[[], Result]) -> Result | None:
        try:
            return run()
        except MissingData as error:
            name = PurePath(error.subject).name
            warning = _WARN_INPUT_NOT_USED(f"Not used: {name} {error.cause}.", error.next_step)
            unused.append(replace(warning, input=error.subject))
            return None

    parts["throughput"] = parts["kernel_causes"] = None
    if counters:
        parts["throughput"] = run_requested(lambda: THROUGHPUT.run(view, counters=counters))
        with skip_if_missing_data("kernel_causes"):
            parts["kernel_causes"] = diagnose_step_kernels(view, counters=counters)
            unused.clear()  # They were used, even if they count no operations.
    parts["compare"] = run_requested(lambda: compare([view])) if compare else None
    given = [warning for part in parts.values() if part for warning in part.warnings]
    limits = list(find_replay_warnings(build_replay(view))) if find_loop(view) else []
    return Review(
        parts,
        _deduplicate_warnings([*view.scope.warnings, *unused, *given, *limits], view.scope.path),
    )


def _deduplicate_warnings(
    warnings: Iterable[AnalysisWarning], path: str
) -> tuple[AnalysisWarning, ...]:
    """Keep the first warning of each code for each input. One without an input is about `path`."""
    distinct: dict[tuple[str, str], AnalysisWarning] = {}
    for warning in warnings:
        distinct.setdefault((warning.code, warning.input or path), warning)
    return tuple(w for w in distinct.values() if w.code not in _UNAVAILABLE_CODES)


REVIEW = Analysis(
    "report",
    run_report_analyses,
    [need for analysis in ANALYSES for need in analysis.needs],
    prefetches=[EVENTS.run, *LAUNCH_COSTS.prefetches],
)
