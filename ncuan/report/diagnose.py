"""The diagnosis report."""

import shlex
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ncuan.analyses.diagnose import CollectionAction, Diagnosis
from ncuan.diagnostics.explain import (
    CAUSE_MEANINGS,
    CAUSE_TEXTS,
    UNIT_LABELS,
    describe_bottleneck,
    explain_verdict,
    format_label,
    format_predicate,
    format_prediction,
    join_with_conjunction,
)
from ncuan.diagnostics.rule import Bottleneck, KernelCause
from ncuan.diagnostics.verdicts import BOTTLENECK_CAUSES, MIN_GAIN, LaunchVerdict
from ncuan.model.commands import MORE_REPORT
from ncuan.model.launch import ATTAINABLE, SATURATED, Launch, find_limiting_unit
from ncuan.model.metrics import to_records
from ncuan.report import common
from ncuan.report.common import format_kernel_subject, format_launch_count, shorten_distinct_names
from ncuan.report.hot_lines import build_hot_lines_section, format_line_info_hint, list_hot_lines
from ncuan.report.version_chart import build_series_chart, build_series_sections, find_sole_series
from nscommon.diagnostics import Finding, register_finding_code
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Section,
    Segment,
    StackedBar,
    Table,
)
from nscommon.units import format_share, format_time, pluralize

_MAX_EXPLAINED_KERNELS = 3
_MAX_FINDINGS = 10
_MAX_ROWS = 25
_AT_A_LIMIT = (KernelCause.AT_MEMORY_LIMIT, KernelCause.AT_COMPUTE_LIMIT)
_SAVING = "Potential saving"
_INCONCLUSIVE = "Inconclusive"
METHOD = (
    "A unit's utilization is the fraction of its peak rate. From "
    f"{SATURATED:.0%} on, the busiest unit is the bottleneck. A unit is not counted as the "
    "busiest if it only feeds another that is nearly as busy, as L2 feeds DRAM.",
    "A prediction is an estimate. It subtracts the wasted work from each unit, or spreads the "
    f"same work over all SMs, and caps each unit at {ATTAINABLE:.0%} of its peak. It assumes that "
    "all of the waste can be removed, and that the work can be divided.",
    f"The cause is the bottleneck whose fix gains most, if that is {MIN_GAIN:.0%} of the launch "
    "or more. A cause is marked as likely if the counters that would prove it were not collected.",
    "A suggestion is chosen from the instruction mix and the traffic, and has no predicted gain.",
)

for _code, _meaning in CAUSE_MEANINGS.items():
    register_finding_code(_code, _meaning)


def describe_diagnosis(result: Diagnosis) -> Document:
    profiles = [result.profile, *result.more]

    def iter_launches() -> Iterator[dict[str, Any]]:
        for row, verdict in zip(_to_json_rows(result.launches), result.verdicts, strict=True):
            yield row | _build_verdict_json(result, verdict)

    return Document(
        analysis="diagnose",
        title="Kernel diagnosis",
        inputs=[profile.path for profile in profiles],
        context=common.build_context(profiles),
        verdict=format_summary(result),
        data={
            "launches": iter_launches(),
            **build_json(result),
            **common.build_collection_json(profiles),
        },
        table=lambda: pd.DataFrame(iter_launches())[[*result.launches.columns, "evidence", "fix"]],
        warnings=result.warnings,
        decisive_first=True,
        key_metrics=build_key_metrics(result),
        overview=build_overview(result),
        findings=list(build_findings(result)),
        sections=[*build_sections(result), common.build_collection_section(profiles)],
        unavailable=list_unavailable(result),
        method=METHOD,
    )


def build_findings(result: Diagnosis) -> Iterator[Finding]:
    """Yield a finding for each of the top kernels that have a bottleneck."""
    names = shorten_distinct_names(result.kernels["kernel"])
    for row in to_records(
        result.kernels[result.kernels["cause"].isin(BOTTLENECK_CAUSES)].head(_MAX_FINDINGS)
    ):
        verdict = result.verdicts[row["row"]]
        explanation = explain_verdict(verdict)
        evidence = f"{explanation.evidence} {format_prediction(verdict)}"
        if row["launches"] > 1:
            evidence += (
                f" That is its longest such launch; the cause holds for {row['affected']:,.0f} of "
                f"{format_launch_count(row['launches'])}."
            )
        yield Finding(
            verdict.cause.value,
            f"{format_kernel_subject(names[row['kernel']])} {format_predicate(verdict)}",
            evidence,
            explanation.fix,
            round(row["gain_ns"]) if pd.notna(row["gain_ns"]) else None,
        )


def build_json(result: Diagnosis) -> dict[str, object]:
    """Return each kernel's row, with the explanation of its longest launch with its cause."""
    kernels = [
        {
            "name": row.pop("kernel"),
            **_build_verdict_json(result, result.verdicts[row.pop("row")]),
            **row,
        }
        for row in _to_json_rows(result.kernels)
    ]
    command = result.collection_step and result.collection_step.command
    return {"kernels": kernels, "ladders": result.ladders, "collect_command": command}


def _to_json_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows as dicts, with every number rounded."""
    return to_records(common.to_integer_columns(table.round()))


def _build_verdict_json(result: Diagnosis, verdict: LaunchVerdict) -> dict[str, object]:
    explanation, launch = explain_verdict(verdict), verdict.launch
    fix = explanation.fix
    if verdict.unchecked and verdict.cause is KernelCause.UNKNOWN:
        fix = _format_collection_step(result)
    elif verdict.unchecked:
        fix += f" To be sure: {_format_collection_step(result)}"
    return {
        "limit": verdict.limit and verdict.limit.value,
        "source": verdict.hot_line and verdict.hot_line.source,
        "certain": verdict.certain,
        "evidence": explanation.evidence,
        "fix": fix,
        "moves": explanation.suggestions,
        "faults": [
            _build_bottleneck_json(launch, bottleneck)
            for bottleneck in (*verdict.bottlenecks, *verdict.minor)
        ],
        "hot_lines": list_hot_lines(launch),
        "counters": dict(_iter_counters(result, verdict, explanation.signals)),
        "other_causes": [bottleneck.cause.value for bottleneck in verdict.bottlenecks[1:]],
        "unchecked": [
            check.cause.value for check in verdict.unchecked if check.cause in BOTTLENECK_CAUSES
        ],
    }


def _build_bottleneck_json(launch: Launch, bottleneck: Bottleneck) -> dict[str, Any]:
    gain_ns = launch["duration"] - bottleneck.predicted_ns
    evidence, fix = describe_bottleneck(launch, bottleneck)
    return {
        "cause": bottleneck.cause.value,
        "gain_ns": round(gain_ns) if pd.notna(gain_ns) else None,
        "certain": not bottleneck.missing_signals,
        "next_limit": bottleneck.next_limit and bottleneck.next_limit.value,
        "evidence": evidence,
        "fix": fix,
    }


def _iter_counters(
    result: Diagnosis, verdict: LaunchVerdict, signals: tuple[str, ...]
) -> Iterator[tuple[str, float]]:
    """Yield (metric name, value) for each of `signals` in the verdict's launch."""
    for signal in signals:
        yield result.metrics.get(signal, signal.replace("_", " ")), verdict.launch[signal]


def _select_fixable_kernels(result: Diagnosis) -> pd.DataFrame:
    return result.kernels[result.kernels["cause"].isin(BOTTLENECK_CAUSES)]


def _split_kernel_time(result: Diagnosis) -> dict[str, float]:
    """Split the total kernel time by diagnosis. The parts sum to the total."""
    rows = result.launches
    time = rows["duration_ns"] * rows["invocations"]
    gain = ((rows["duration_ns"] - rows["predicted_ns"]) * rows["invocations"]).sum()
    inconclusive = rows["predicted_ns"].isna()
    return {
        _SAVING: gain,
        "Remaining after the fixes": time[
            rows["cause"].isin(BOTTLENECK_CAUSES) & ~inconclusive
        ].sum()
        - gain,
        "At a unit's limit": time[rows["cause"].isin(_AT_A_LIMIT) & ~inconclusive].sum(),
        "Latency-bound": time[(rows["cause"] == KernelCause.LATENCY) & ~inconclusive].sum(),
        "Too short to tune": time[rows["cause"] == KernelCause.TOO_SHORT].sum(),
        _INCONCLUSIVE: time[inconclusive].sum(),
    }


def is_conclusive(result: Diagnosis) -> bool:
    """Return True if utilizations were measured, or a significant bottleneck was found without
    them.
    """
    times = _split_kernel_time(result)
    measured = any(not verdict.launch.find_missing("sm", "memory") for verdict in result.verdicts)
    return measured or (len(_select_fixable_kernels(result)) > 0 and _is_saving_significant(times))


def _is_saving_significant(times: dict[str, float]) -> bool:
    """Return whether the saving is at least `MIN_GAIN` of the inconclusive time."""
    return times[_SAVING] >= MIN_GAIN * times[_INCONCLUSIVE]


def format_summary(result: Diagnosis) -> str:
    kernels, fixable, times = (
        result.kernels,
        _select_fixable_kernels(result),
        _split_kernel_time(result),
    )
    names = shorten_distinct_names(kernels["kernel"])
    total = sum(times.values())
    if series := find_sole_series(result):
        return f"{series.summary}. The last {format_predicate(series.last)}."
    if len(fixable) and (_is_saving_significant(times) or len(kernels) == 1):
        top = result.verdicts[fixable["row"].iloc[0]]
        text = f"{format_kernel_subject(names[top.launch.kernel])} {format_predicate(top)}"
        source = top.hot_line and top.hot_line.source
        text += (f" ({source})" if source else "") + f". {format_prediction(top)}"
        if len(fixable) > 1:
            text += f" Of {len(kernels):,} kernels, {len(fixable):,} have a bottleneck to fix."
        return text
    if len(kernels) == 1:
        only = result.verdicts[kernels["row"].iloc[0]]
        subject = format_kernel_subject(names[only.launch.kernel])
        return f"{subject} {format_predicate(only)}. {explain_verdict(only).evidence}"
    if not total:
        return f"The counters are inconclusive for all of {len(kernels):,} kernels."
    parts = sorted(((ns, label) for label, ns in times.items() if ns > 0), reverse=True)[:2]
    clauses = [f"{format_share(ns / total)} is {label.lower()}" for ns, label in parts]
    prefix = (
        ""
        if len(fixable) or not result.launches["certain"].all()
        else "No kernel has a bottleneck worth fixing. "
    )
    text = (
        f"{prefix}Of {format_time(total)} in {len(kernels):,} kernels, "
        f"{join_with_conjunction(clauses)}."
    )
    suggestion_count = sum(
        bool(explain_verdict(result.verdicts[row]).suggestions) for row in kernels["row"]
    )
    return text + (
        f" There is a suggestion for {pluralize(suggestion_count, 'kernel')}."
        if suggestion_count
        else ""
    )


def build_key_metrics(result: Diagnosis) -> list[KeyMetric]:
    """Return kernel time, saving and inconclusive share; [] for a version series."""
    times, rows = _split_kernel_time(result), result.launches
    # The potential saving of earlier versions is already realized.
    if not (total := sum(times.values())) or find_sole_series(result):
        return []
    timed = rows["invocations"][rows["duration_ns"].notna()].sum()
    key_metrics = [
        KeyMetric("Kernel time", format_time(total), f"the sum of {format_launch_count(timed)}")
    ]
    if gain := times[_SAVING]:
        kernel_count = pluralize(len(_select_fixable_kernels(result)), "kernel")
        low, high = (
            format_time(((rows["duration_ns"] - rows[end]) * rows["invocations"]).sum())
            for end in ("high_ns", "low_ns")
        )
        basis = f"an estimate ({low} to {high}), from fixing {kernel_count}"
        key_metrics.append(KeyMetric("Potential saving", format_time(gain), basis))
    if inconclusive := times[_INCONCLUSIVE]:
        basis = "of the kernel time: missing metrics"
        key_metrics.append(KeyMetric(_INCONCLUSIVE, format_share(inconclusive / total), basis))
    return key_metrics


def _find_sole_efficient_kernel(result: Diagnosis) -> LaunchVerdict | None:
    """Return the verdict of the file's only kernel if it has no bottleneck, or else None."""
    only = result.verdicts[result.kernels["row"].iloc[0]]
    is_sound = not only.bottlenecks and only.cause is not KernelCause.UNKNOWN
    return only if is_sound and len(result.kernels) == 1 else None


def build_overview(result: Diagnosis) -> list[Block]:
    """Chart kernel time by diagnosis. A single kernel without a bottleneck gets its suggestion
    instead.
    """
    if only := _find_sole_efficient_kernel(result):
        return [Paragraph(f"Next: {explain_verdict(only).fix}")]
    if series := find_sole_series(result):
        explanation = explain_verdict(series.last)
        text = f"{format_kernel_subject(series.names[-1])}: {explanation.evidence}"
        return [*build_series_chart(series), Paragraph(text), Paragraph(f"Next: {explanation.fix}")]
    times = _split_kernel_time(result)
    colors = ("outlier", "transfer", "compute", "launch_call", "launch_latency", "idle")
    parts = [Segment(*part, color) for part, color in zip(times.items(), colors, strict=True)]
    if sum(part.time_ns > 0 for part in parts) < 2:
        return []
    return [StackedBar(f"Kernel time, {format_time(sum(times.values()))}, by diagnosis", parts)]


def build_sections(result: Diagnosis) -> Iterator[Section]:
    kernels, names = result.kernels, shorten_distinct_names(result.kernels["kernel"])
    shown = [result.verdicts[row] for row in kernels["row"].head(_MAX_ROWS)]
    units = [
        find_limiting_unit(v.launch.utilizations) if v.launch.is_limit_known else None
        for v in shown
    ]
    rows = kernels.assign(
        name=kernels["kernel"].map(names),
        label=pd.Series([format_label(verdict) for verdict in shown]),
        fixed_ns=kernels["predicted_ns"].where(kernels["cause"].isin(BOTTLENECK_CAUSES)),
        unit=pd.Series(
            [unit and UNIT_LABELS[unit].removeprefix("the ") for unit in units], dtype=object
        ),
        load=pd.Series(
            [u and v.launch.utilizations[u] for v, u in zip(shown, units, strict=True)], dtype=float
        ),
    )
    columns = [
        Column("name", "Kernel", "name"),
        *([Column("launches", "Launches", "count")] if (kernels["launches"] > 1).any() else []),
        Column("duration_ns", "Time", "time"),
        Column("fixed_ns", "After the fix (estimate)", "time"),
        Column("label", "Cause"),
        Column("unit", "Busiest unit"),
        Column("load", "Of its peak", "share"),
    ]
    table = Table(rows, common.select_nonempty_columns(rows, columns), _MAX_ROWS)
    yield Section("The diagnosis of each kernel", [table])

    yield from build_series_sections(result)
    # In a series of versions, the last is the one that its author is working on.
    is_last = kernels["kernel"].isin([series[-1] for series in result.ladders])
    longest = kernels.assign(last=is_last).sort_values(["last", "duration_ns"], ascending=False)
    others = longest[~longest["cause"].isin(BOTTLENECK_CAUSES)]
    efficient = [result.verdicts[row] for row in others["row"].head(_MAX_FINDINGS)]
    explained = [
        v
        for at, v in enumerate(efficient)
        if at < _MAX_EXPLAINED_KERNELS or explain_verdict(v).suggestions
    ]
    explained = [
        v for v in explained if v.cause is not KernelCause.UNKNOWN or v.launch.is_limit_known
    ]
    if explained and not _find_sole_efficient_kernel(result):
        paragraphs = [Paragraph(_format_suggestion(names, verdict)) for verdict in explained]
        yield Section("Suggestions for kernels without a major bottleneck", paragraphs)
    yield from _build_bottlenecks_section(names, shown)
    for row in longest["row"].head(_MAX_EXPLAINED_KERNELS):
        yield from build_hot_lines_section(names, result.verdicts[row].launch)

    proved = [
        result.verdicts[row] for row in _select_fixable_kernels(result)["row"].head(_MAX_FINDINGS)
    ]
    counters = [
        (names[verdict.launch.kernel], *counter)
        for verdict in (*proved, *explained)
        for counter in _iter_counters(result, verdict, explain_verdict(verdict).signals)
    ]
    if counters:
        columns = [
            Column("kernel", "Kernel", "name"),
            Column("metric", "Metric", "name"),
            Column("value", "Value", "number"),
        ]
        rows = pd.DataFrame(counters, columns=[column.key for column in columns])
        yield Section("The counters behind these causes", [Table(rows, columns, len(rows))])


def _build_bottlenecks_section(
    names: dict[str, str], verdicts: list[LaunchVerdict]
) -> Iterator[Section]:
    """List all bottlenecks, unless the findings already show them all."""
    if not any(verdict.minor or len(verdict.bottlenecks) > 1 for verdict in verdicts):
        return
    rows = pd.DataFrame(
        {
            **_build_bottleneck_json(verdict.launch, bottleneck),
            "kernel": names[verdict.launch.kernel],
            "label": CAUSE_TEXTS[bottleneck.cause].label
            + (" (likely)" if bottleneck.missing_signals else ""),
            "next": bottleneck.next_limit
            and UNIT_LABELS[bottleneck.next_limit].removeprefix("the "),
        }
        for verdict in verdicts
        for bottleneck in (*verdict.bottlenecks, *verdict.minor)
    )
    columns = [
        Column("kernel", "Kernel", "name"),
        Column("label", "Bottleneck"),
        Column("evidence", "Evidence"),
        Column("gain_ns", "Gain alone (estimate)", "time"),
        Column("next", "Next limit"),
    ]
    yield Section(
        "All bottlenecks, in each kernel's longest launch", [Table(rows, columns, _MAX_ROWS)]
    )


def _format_suggestion(names: dict[str, str], verdict: LaunchVerdict) -> str:
    """Return "kernel: evidence fix"; `names` maps full names to short ones."""
    explanation = explain_verdict(verdict)
    return (
        f"{format_kernel_subject(names[verdict.launch.kernel])}: {explanation.evidence} "
        f"{explanation.fix}"
    )


def _format_collection_step(result: Diagnosis) -> str:
    """Return the instruction for obtaining the metrics that the diagnosis lacks."""
    if result.collection_step is None:
        return "ncu was asked for the missing metrics, and gave no value."
    if result.collection_step.action is CollectionAction.EXPORT:
        return (
            "The counters were collected, but this ncu page omits them. Pass ncuan the "
            f"report itself, or its raw page: {result.collection_step.command}"
        )
    both = shlex.join([each.name for each in (result.profile, *result.more)] + [MORE_REPORT])
    return (
        f"Record only what is missing, and then run ncuan diagnose {both}. To record: "
        f"{result.collection_step.command}"
    )


def list_unavailable(result: Diagnosis) -> dict[str, str]:
    """Map each topic that the profile cannot show to how to record it."""
    topics = {}
    if undecided := {verdict.launch.kernel for verdict in result.verdicts if verdict.unchecked}:
        topics[f"The whole diagnosis of {pluralize(len(undecided), 'kernel')}"] = (
            _format_collection_step(result)
        )
    editable = [v for v in result.verdicts if v.measure and v.bottlenecks and not v.launch.library]
    if editable and not any(verdict.hot_line and verdict.hot_line.source for verdict in editable):
        build = format_line_info_hint(editable[0].launch)
        topics["The source line of a bottleneck"] = (
            f"Pass ncuan a report that has the source counters, and {build}."
        )
    return topics
