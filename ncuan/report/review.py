"""The counter review, which combines the sections of the other reports."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from ncuan.analyses.diagnose import Diagnosis
from ncuan.analyses.review import CounterReview
from ncuan.analyses.throughput import CounterThroughput
from ncuan.model.collection import find_collection_warnings, list_file_names
from ncuan.model.commands import build_overhead_command
from ncuan.model.metrics import to_records
from ncuan.report import common, compare, diagnose, overhead, throughput
from ncuan.report.common import format_kernel_subject, format_launch_count, shorten_distinct_names
from nscommon.diagnostics import AnalysisWarning, Finding
from nscommon.document import Column, Document, KeyMetric, Section, Table
from nscommon.units import format_share, format_time

_MAX_KEY_METRICS = 5
_MIN_OVERHEAD_SHARE = 0.01
"""With a diagnosis, launch overhead is a finding only from this share of the kernel time."""


def describe_review(result: CounterReview) -> Document:
    first = result.throughputs[0] if result.throughputs else None
    kernels = result.kernels.drop(columns="file")
    diagnosed = diagnose.is_conclusive(result.diagnosis)
    bars = throughput.build_overview(first) if first else []
    bars = bars or (overhead.build_overview(result.overhead) if result.overhead else [])
    figures = (
        diagnose.build_key_metrics(result.diagnosis) if diagnosed else _build_key_metrics(result)
    )
    bars = diagnose.build_overview(result.diagnosis) if diagnosed else bars
    # Under a summary of the new version, the old version's suggestion would mislead.
    if diagnosed and result.comparison and compare.format_speed_change(result.comparison):
        figures, bars = list(compare.build_key_metrics(result.comparison)), []
    return Document(
        analysis="report",
        title="Counter review",
        inputs=[profile.path for profile in result.profiles],
        context=common.build_context(result.profiles),
        verdict=_format_diagnosis_summary(result) if diagnosed else _format_summary(result),
        data={
            "kernels": kernels.rename(columns={"kernel": "name"}),
            "diagnosis": diagnose.build_json(result.diagnosis),
            "overhead": result.overhead and overhead.build_json(result.overhead),
            "throughput": [
                {"input": each.profile.path, **throughput.build_json(each)}
                for each in result.throughputs
            ],
            "comparison": result.comparison and compare.build_json(result.comparison),
            **common.build_collection_json(result.profiles),
        },
        table=kernels,
        warnings=result.warnings,
        decisive_first=diagnosed or first is not None,
        side_warnings=_select_side_warnings(result) if diagnosed else (),
        key_metrics=figures,
        overview=bars,
        findings=_collect_findings(result, diagnosed=diagnosed),
        sections=[
            *(_build_diagnosis_sections(result) if diagnosed else ()),
            *_build_sections(result),
        ],
        unavailable=_list_unavailable(result),
        method=[
            *diagnose.METHOD,
            *(throughput.METHOD if first else ()),
            *(overhead.METHOD if result.overhead else ()),
            *(compare.METHOD if result.comparison else ()),
            "Kernel time is the sum of the profiled launches' durations, not the program's time.",
        ],
    )


def _format_file_suffix(result: CounterReview, analysis: Diagnosis | CounterThroughput) -> str:
    """Return ` (file name)` for an analysis if there are several files, or else an empty string."""
    names = list_file_names(result.profiles)
    index = 0 if analysis is result.diagnosis else result.profiles.index(analysis.profile)
    return f" ({names[index]})" if len(names) > 1 else ""


def _collect_findings(result: CounterReview, *, diagnosed: bool) -> list[Finding]:
    """Bound findings are included only if the counters allow no diagnosis."""
    parts = [
        (
            _format_file_suffix(result, result.diagnosis),
            list(diagnose.build_findings(result.diagnosis)),
        )
    ]
    if not diagnosed:
        parts += [
            (_format_file_suffix(result, each), throughput.build_bound_findings(each))
            for each in result.throughputs[:1]
        ]
    result_findings = [
        replace(finding, title=finding.title + where)
        for where, findings in parts
        for finding in findings
        if not (finding.code == "bound_launch" and result.overhead)
    ]
    min_ns = _MIN_OVERHEAD_SHARE * result.diagnosis.kernels["duration_ns"].sum() if diagnosed else 0
    costs = overhead.build_findings(result.overhead) if result.overhead else []
    result_findings += [finding for finding in costs if (finding.at_stake_ns or 0) >= min_ns]
    return sorted(result_findings, key=lambda finding: -(finding.at_stake_ns or 0))


def _select_side_warnings(result: CounterReview) -> list[AnalysisWarning]:
    """Return the warnings that are not about the collection of any file."""
    codes = {w.code for profile in result.profiles for w in find_collection_warnings(profile)}
    return [warning for warning in result.warnings if warning.code not in codes]


def _format_diagnosis_summary(result: CounterReview) -> str:
    """Lead with the change in speed between two files, if there is one."""
    if result.comparison and (change := compare.format_speed_change(result.comparison)):
        return change
    text = diagnose.format_summary(result.diagnosis)
    return f"{text.removesuffix('.')}{_format_file_suffix(result, result.diagnosis)}."


def _build_diagnosis_sections(result: CounterReview) -> Iterator[Section]:
    for section in diagnose.build_sections(result.diagnosis):
        yield replace(
            section, heading=section.heading + _format_file_suffix(result, result.diagnosis)
        )


def _format_summary(result: CounterReview) -> str:
    """Summarize the first available of throughput, overhead, comparison and time."""
    if result.throughputs:
        first = result.throughputs[0]
        summary = throughput.format_summary(first).removesuffix(".")
        return f"{summary}{_format_file_suffix(result, first)}."
    if result.overhead:
        return overhead.format_summary(result.overhead)
    if result.comparison:
        return compare.format_summary(result.comparison)
    lacks = "the counters for launch overhead and throughput were not collected"
    top = to_records(result.kernels.head(1))[0]
    if pd.isna(top["total_ns"]):
        if any(warning.code == "failed_launch" for warning in result.warnings):
            return "A launch failed, and there is no duration, overhead or throughput to give."
        if any(warning.code == "unknown_metric" for warning in result.warnings):
            return "ncu did not know a metric that it was asked for, and there is no duration."
        return f"There are no durations, and {lacks}."
    name = shorten_distinct_names(result.kernels["kernel"])[top["kernel"]]
    share = f"{format_share(top['time_share'])} of the kernel time"
    where = f" in {top['file']}" if len(result.profiles) > 1 else ""
    return (
        f"{format_kernel_subject(name)} takes {format_time(top['total_ns'])}, {share}{where}; "
        f"{lacks}."
    )


def _build_key_metrics(result: CounterReview) -> list[KeyMetric]:
    """Return throughput figures, else overhead figures, else each file's time."""
    cost = overhead.build_key_metrics(result.overhead) if result.overhead else []
    if result.throughputs:
        first = result.throughputs[0]
        rates = [
            replace(f, basis=f.basis + _format_file_suffix(result, first))
            for f in throughput.build_key_metrics(first)
        ]
        if cost and len(result.profiles) == 1 and len(rates) < _MAX_KEY_METRICS:
            rates.append(replace(cost[0], label="Launch overhead"))
        return rates
    return cost or [
        KeyMetric(
            "Kernel time" if len(result.profiles) == 1 else str(name),
            format_time(rows["total_ns"].sum(min_count=1)),
            f"the sum of {format_launch_count(rows['launches'].sum())}",
        )
        for name, rows in result.kernels.groupby("file", sort=False)
        if rows["total_ns"].notna().any()
    ]


def _build_sections(result: CounterReview) -> Iterator[Section]:
    rows = result.kernels
    shares = [
        Column("sm_throughput", "SM throughput, of peak", "share"),
        Column("memory_throughput", "Memory throughput, of peak", "share"),
        Column("occupancy", "Occupancy, of warp slots", "share"),
    ]
    columns = [
        Column("kernel", "Kernel", "name"),
        *([Column("file", "File")] if len(result.profiles) > 1 else []),
        Column("launches", "Launches", "count"),
        Column("total_ns", "Time", "time"),
        Column("time_share", "Of kernel time", "bar"),
        Column("median_ns", "Median launch", "time"),
        *shares,
    ]
    # The table of bounds has the times too.
    if common.select_nonempty_columns(rows, shares) or len(result.throughputs) < len(
        result.profiles
    ):
        yield Section(
            "Where the kernel time goes",
            [Table(rows, common.select_nonempty_columns(rows, columns))],
        )
    for each in result.throughputs:
        for section in (
            *throughput.build_sections(each),
            throughput.build_calculation_section(each, 1),
        ):
            yield replace(section, heading=section.heading + _format_file_suffix(result, each))
    if result.overhead:
        yield from overhead.build_sections(result.overhead)
    if result.comparison:
        yield from compare.build_sections(result.comparison)
    yield common.build_collection_section(result.profiles)
    if _list_unusable_files(result, throughput=True) or any(
        map(throughput.list_unavailable, result.throughputs)
    ):
        yield throughput.build_command_section()


def _list_unusable_files(result: CounterReview, *, throughput: bool) -> list[str]:
    """Return the files that the throughput analysis, or else the overhead analysis, could
    not use.
    """
    used = [each.profile for each in result.throughputs]
    if not throughput:
        used = list(result.overhead.profiles) if result.overhead else []
    names = zip(list_file_names(result.profiles), result.profiles, strict=True)
    return [name for name, profile in names if profile not in used]


def _list_unavailable(result: CounterReview) -> dict[str, str]:
    """Map each topic that the profiles cannot show to how to record it."""

    def format_files(files: list[str]) -> str:
        return f" in {', '.join(files)}" if len(result.profiles) > 1 else ""

    topics = {
        topic + _format_file_suffix(result, result.diagnosis): remedy
        for topic, remedy in diagnose.list_unavailable(result.diagnosis).items()
    }
    if files := _list_unusable_files(result, throughput=True):
        topics[f"FLOP/s and bandwidth{format_files(files)}"] = "Record with the command above."
    for each in result.throughputs:
        for topic, remedy in throughput.list_unavailable(each, "ncuan throughput ").items():
            topics[topic + _format_file_suffix(result, each)] = remedy
    if files := _list_unusable_files(result, throughput=False):
        topics[f"Launch overhead{format_files(files)}"] = f"Record with: {build_overhead_command()}"
    topics["Idle time, overlap and the host's cost of launching"] = (
        "Trace with nsys profile --trace=cuda,nvtx, and run nsysan report."
    )
    return topics
