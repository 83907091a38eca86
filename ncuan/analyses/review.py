"""Runs every analysis that some files of counters support, for one page."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ncuan.analyses.compare import CounterComparison, compare
from ncuan.analyses.diagnose import Diagnosis, diagnose
from ncuan.analyses.overhead import LaunchOverhead, overhead
from ncuan.analyses.throughput import CounterThroughput, throughput
from ncuan.model import counters
from ncuan.model.collection import find_collection_warnings, list_file_names, merge_warnings
from ncuan.model.metrics import get_durations_ns, index_metrics, select_launches
from ncuan.model.operations import compute_overhead_cycles
from ncuan.model.signals import is_complementary
from nscommon.diagnostics import AnalysisWarning, Finding
from nscommon.errors import skip_if_missing_data
from nscommon.profile import Profile
from nscommon.result import Result, build_document

_SHARES = {
    "sm_throughput": counters.SM_THROUGHPUT,
    "memory_throughput": counters.MEMORY_THROUGHPUT,
    "occupancy": counters.OCCUPANCY,
}


@dataclass(frozen=True, repr=False, eq=False)
class CounterReview(Result):
    """The result of each analysis that the files support. An unsupported one is None, or absent."""

    profiles: tuple[Profile, ...]
    kernels: pd.DataFrame
    """Per file and kernel: its time, and ncu's own shares of peak where they were collected."""
    overhead: LaunchOverhead | None
    throughputs: tuple[CounterThroughput, ...]
    comparison: CounterComparison | None
    """Of the two files, where there are two and they share kernels."""
    warnings: tuple[AnalysisWarning, ...]
    diagnosis: Diagnosis
    """Of the first file, with the metrics of any other recording of the same launches."""

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings of the page, sorted by potential saving."""
        return tuple(build_document(self).findings)


def review(profile: Profile, *others: Profile, kernel: str | Sequence[str] = ()) -> CounterReview:
    """Run every analysis that the files have the metrics for."""
    profiles = tuple(select_launches(each, kernel) for each in (profile, *others))
    throughputs, warnings, with_cycles = [], [], []
    for each in profiles:
        file_warnings: list[AnalysisWarning] = []
        if compute_overhead_cycles(each).notna().any():
            with_cycles.append(each)
            file_warnings += overhead(each).warnings
        with skip_if_missing_data("throughput"):
            throughputs.append(throughput(each))
            file_warnings += throughputs[-1].warnings
        shared = find_collection_warnings(each)
        codes = {warning.code for warning in shared}
        warnings.append((each, [*(w for w in file_warnings if w.code not in codes), *shared]))
    complementary = [other for other in others if is_complementary(profile, other)]
    comparison = None
    # Without durations on both sides, complementary recordings have nothing to compare.
    are_timed = all(get_durations_ns(each).notna().any() for each in profiles)
    if len(profiles) == 2 and (are_timed or not complementary):
        with skip_if_missing_data("compare"):
            comparison = compare(*profiles)
    tables = [
        _summarize_kernels(each, name)
        for each, name in zip(profiles, list_file_names(profiles), strict=True)
    ]
    return CounterReview(
        profiles,
        pd.concat(tables, ignore_index=True),
        overhead(*with_cycles) if with_cycles else None,
        tuple(throughputs),
        comparison,
        merge_warnings(warnings),
        diagnose(profile, *complementary, kernel=kernel),
    )


def _summarize_kernels(profile: Profile, name: str) -> pd.DataFrame:
    """Return a row per kernel, longest total first; `name` fills the `file` column."""
    metrics, durations = index_metrics(profile), get_durations_ns(profile)
    groups = metrics.launches.assign(
        duration_ns=durations,
        total_ns=durations * metrics.launches["invocations"],
        **{key: metrics[metric] / 100 for key, metric in _SHARES.items()},
    ).groupby("kernel", sort=False)
    total = groups["total_ns"].sum(min_count=1)
    table = pd.DataFrame(
        {
            "input": profile.path,
            "file": name,
            "launches": groups["invocations"].sum(),
            "total_ns": total,
            "time_share": total / total.sum(min_count=1),
            "median_ns": groups["duration_ns"].median(),
            **{key: groups[key].median() for key in _SHARES},
        }
    )
    return table.sort_values("total_ns", ascending=False, kind="stable").reset_index()
