"""What all analyses share: resolving the window and GPUs, running, and attaching findings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any, cast

import pandas as pd

import ncuan
from nscommon.arguments import Loader, create_argument_converter
from nscommon.concurrency import prefetch_results
from nscommon.diagnostics import Finding
from nscommon.errors import UsageError
from nscommon.output import StrPath
from nscommon.profile import ColumnSelection, Profile
from nscommon.result import Result
from nsysan.importers import load
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.steps.detection import open_view
from nsysan.model.view import View
from nsysan.model.windows import check_window

MIN_FINDING_SHARE = 0.01
"""The smallest potential saving that is reported, as a fraction of the window."""
_MIN_PREFETCH_KERNELS = 100_000
"""With fewer kernels, little of the time is spent outside the GIL."""
_MIN_MEMORY_CRITICAL_KERNELS = 4_000_000


def _load_counters(path: StrPath) -> Profile:
    return ncuan.load(path)  # Resolved on first use, so that ncuan's importers load lazily.


CounterProfile = Annotated[Profile, Loader(_load_counters)]
"""A parameter of a public function whose path names Nsight Compute counters, not a timeline."""

public = create_argument_converter(load)
"""Decorates a public function, so that it accepts paths for profiles, and NumPy values."""


@dataclass(frozen=True)
class Analysis[R_co: Result]:
    name: str
    """Its key in `Review.parts`."""
    run: Callable[..., R_co]
    """Takes a `View` and keyword options, and returns the result. May raise `MissingData`."""
    needs: Sequence[ColumnSelection] = ()
    """The columns to preload, so that each table is read once."""
    needs_work: bool = True
    """Whether a profile without GPU work raises `MissingData`."""
    prefetches: Sequence[Callable[[View], object]] = ()
    """Memoized functions that run on a second thread beside `run`, if the profile is large."""


type FindingRule[T] = Callable[[View, T], Iterable[Finding]]


def run_analysis[R: Result](
    analysis: Analysis[R],
    profile: Profile,
    window: str,
    device: int | None,
    find_findings: FindingRule[R] | None = None,
    *,
    step: str | None = None,
    **options: object,
) -> R:
    """Run `analysis` on a window of `profile`, and attach the findings of `find_findings`."""
    with open_analysis(analysis, profile, window, device, step) as view:
        return attach_findings(view, analysis.run(view, **options), find_findings)


@contextmanager
def open_analysis(
    analysis: Analysis[Result], profile: Profile, window: str, device: int | None, step: str | None
) -> Iterator[View]:
    """Load the columns that `analysis` needs, start its prefetches, and yield its view."""
    check_window(window)
    profile.preload(*analysis.needs)
    kernel_count = len(profile.frame("kernels", "start_ns"))
    can_prefetch = kernel_count > _MIN_PREFETCH_KERNELS and not is_memory_critical(profile)
    needs_launches = can_prefetch and any("api_calls" in needs for needs in analysis.needs)
    with prefetch_results(*[partial(get_launched_operations, profile)] if needs_launches else ()):
        view = open_view(profile, window, device, step=step, needs_work=analysis.needs_work)
    with prefetch_results(*(partial(task, view) for task in analysis.prefetches if can_prefetch)):
        yield view


def is_memory_critical(profile: Profile) -> bool:
    """Return True if `profile` is so large that peak memory matters more than time."""
    return len(profile.frame("kernels", "start_ns")) >= _MIN_MEMORY_CRITICAL_KERNELS


def attach_findings[R: Result](
    view: View, result: R, find_findings: FindingRule[R] | None = None
) -> R:
    """Return `result` with the findings of `find_findings`, and with copies of its frames."""
    findings = list(find_findings(view, result)) if find_findings else []
    # The view caches these frames, so the user's edits must not reach them.
    values = {field.name: getattr(result, field.name) for field in fields(cast(Any, result))}
    values |= {
        name: value.copy() for name, value in values.items() if isinstance(value, pd.DataFrame)
    }
    if findings:
        values["findings"] = rank_findings(findings, view.window.duration_ns)
    return cast(R, replace(cast(Any, result), **values))


def open_summary_view(profile: Profile, window: str, device: int | None) -> View:
    """Return the view of a saved summary. It rejects any `window` or `device` selection."""
    if window not in ("session", "api") or device is not None:
        raise UsageError(
            profile.path,
            "is a saved summary, which has no times or GPUs to choose from",
            "Leave out --window and --device.",
        )
    return View.from_summary(profile)


def rank_findings(findings: Iterable[Finding], window_ns: int) -> tuple[Finding, ...]:
    """Drop findings under `MIN_FINDING_SHARE`, and sort by potential saving, largest first."""
    with_shares = [
        finding
        if finding.at_stake_ns is None
        else replace(finding, share=finding.at_stake_ns / window_ns)
        for finding in findings
    ]
    significant = [
        finding
        for finding in with_shares
        if finding.share is None or finding.share >= MIN_FINDING_SHARE
    ]
    return tuple(sorted(significant, key=lambda finding: -(finding.at_stake_ns or 0)))


def format_gpu_average(count: int) -> str:
    """Return a phrase that marks a time as the mean over GPUs, if there are several."""
    return f" on average over {count} GPUs" if count > 1 else ""
