"""The event timers page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from nscommon.arguments import Nanoseconds
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    RangedBars,
    Section,
    Segment,
    Span,
    SpanLane,
    StackedBar,
    Table,
    Timeline,
    build_exact_bar,
)
from nscommon.kernels import shorten_kernel_name, shorten_kernel_names
from nscommon.profile import Profile
from nscommon.result import build_document
from nscommon.units import format_change, format_share, format_time, pluralize
from nsysan.analyses.documents import CAUSE_LABELS, ReportPart, build_time_columns, create_document
from nsysan.analyses.events.analysis import EVENTS, Events, sort_by_error
from nsysan.analyses.events.findings import (
    EXPLANATIONS,
    describe_timer,
    find_timer_findings,
    format_timer_range,
)
from nsysan.analyses.events.pairs import TimerProof
from nsysan.analyses.events.timers import TOLERANCE, TimerCause, TimestampSource
from nsysan.analyses.runner import public, run_analysis
from nsysan.model.view import View

_INFERRED = (
    "No profile says which two events cudaEventElapsedTime was given, so pairs are inferred from "
    "stream order, event ids and what the host then waited for. Tracing itself lengthens short "
    "timers by a few microseconds."
)
METHOD = (
    "An event's time is its device timestamp where the profile has one. Otherwise it is estimated "
    "as the later of the end of its record call and the end of its stream's earlier work. A timer "
    f"agrees with its kernels if they fill all but {TOLERANCE:.0%} of it.",
)
_PARTS = {
    "before_ns": ("Before the work", "before"),
    "kernel_ns": ("Kernels", "compute"),
    "transfer_ns": ("Transfers", "transfer"),
    "between_ns": ("Between", "between"),
    "after_ns": ("After the work", "after"),
}
_LANES = {"host": "Host calls", "timed": "Timed stream", "elsewhere": "Other streams"}
_LEGEND = {**CAUSE_LABELS, "compute": "Kernel", "transfer": "Transfer"}
Row = Mapping[Any, Any]


@public
def events(
    profile: Profile,
    window: str = "api",
    device: int | None = None,
    *,
    measured_ns: Sequence[Nanoseconds] | None = None,
) -> Events:
    """Find the event timers and explain each. `measured_ns` is what they printed, in order."""
    if profile.metadata.kind == "summary" and measured_ns is not None:
        return EVENTS.run(View.from_summary(profile), measured_ns=measured_ns)
    return run_analysis(
        EVENTS, profile, window, device, find_timer_findings, measured_ns=measured_ns
    )


@build_document.register
def build_events_document(result: Events) -> Document:
    content: dict[str, Any] = {"verdict": "No event timers were found here."}
    if reconciliation := result.reconciliation:
        bars = [
            build_exact_bar(
                "Event timer", [Segment("Event timer", reconciliation.measured_ns, "reference")]
            ),
            build_exact_bar("Trace", [Segment("Kernel time", reconciliation.kernel_ns, "compute")]),
        ]
        content = {
            "verdict": reconciliation.explanation[0],
            "key_metrics": [
                KeyMetric(
                    "Measured", format_time(reconciliation.measured_ns), "the time that you gave"
                ),
                KeyMetric(
                    "Kernel time",
                    format_time(reconciliation.kernel_ns),
                    shorten_kernel_name(reconciliation.kernel, 40),
                ),
                KeyMetric(
                    "Difference",
                    format_time(reconciliation.difference_ns),
                    "measured minus kernel time",
                ),
            ],
            "overview": [Paragraph(line) for line in reconciliation.explanation[1:]],
            "sections": [Section("Timer vs. trace", [RangedBars("The two times", bars)])],
        }
        if explanation := EXPLANATIONS.get(reconciliation.likely_cause):
            content["sections"] += [Section("How to time it", [Paragraph(explanation.advice)])]
    elif len(result.pairs):
        [main] = sort_by_error(result.groups).head(1).to_dict("records")
        has_one_cause = result.pairs["cause"].nunique() == 1
        bar = _build_parts_bar(
            result.pairs[list(_PARTS)].sum().to_dict(), f"all {len(result.pairs):,} timers, summed"
        )
        if has_one_cause:
            bar = _build_parts_bar(
                main, f"that {format_time(main['elapsed_ns'])} timer{format_timer_range(main)}"
            )
        key_metrics = (
            _build_typical_metrics(result.pairs, main)
            if has_one_cause
            else _build_overall_metrics(result.pairs)
        )
        content = {
            "verdict": _format_summary(result, main),
            "key_metrics": [*key_metrics, *_build_printed_metrics(result.pairs)],
            "overview": [bar],
            "findings": result.findings,
            "sections": [*_build_sketch_sections(result), _build_groups_section(result)],
            "unavailable": _find_unavailable_topics(result),
        }
    return create_document(
        result.scope,
        build_json(result),
        analysis="events",
        title="CUDA event timers",
        warnings=result.warnings,
        main_chart_type=Timeline,
        method=METHOD,
        table=result.pairs,
        **content,
    )


def build_json(result: Events) -> dict[str, object]:
    names = ("pairs", "groups", "reconciliation", "doubtful_pairs")
    return {name: getattr(result, name) for name in names}


def _format_summary(result: Events, main: Row) -> str:
    pairs = result.pairs
    if len(pairs) == 1:
        return f"The timer {describe_timer(main)}"
    if pairs["cause"].nunique() == 1:
        subject = f"Of {len(pairs):,} timers, a typical one{format_timer_range(main)}"
        return f"{subject} {describe_timer(main)}"
    off = int((~pairs["cause"].isin([TimerCause.NONE, TimerCause.NO_WORK])).sum())
    if len(early := pairs[pairs["cause"] == TimerCause.NOT_READY]):
        probably = "" if (early["proof"] == TimerProof.READ).all() else " probably"
        more = f" Another {off - len(early):,} differ from the time of their kernels."
        return (
            f"The program{probably} read {len(early):,} of {len(pairs):,} timers too early, and "
            f"got no time.{more * (off > len(early))}"
        )
    return (
        f"{off:,} of {len(pairs):,} timers differ from the time of their kernels by more than "
        f"{TOLERANCE:.0%}."
    )


def _build_typical_metrics(pairs: pd.DataFrame, main: Row) -> list[KeyMetric]:
    """Build the key metrics of `main`, the median timer of the main group."""
    which = (
        "" if len(pairs) == 1 else f"; the median of {main['count']:,}{format_timer_range(main)}"
    )
    estimated = pairs["source"].iloc[main["pair"]] == TimestampSource.ESTIMATE
    source = "estimated from the trace" if estimated else "from device timestamps"
    share = format_share(main["kernel_ns"] / max(main["elapsed_ns"], 1))
    return [
        KeyMetric("Timers", f"{len(pairs):,}", "inferred pairs of events"),
        KeyMetric("Timer reads", format_time(main["elapsed_ns"]), source + which),
        KeyMetric("Kernels ran", format_time(main["kernel_ns"]), f"{share} of that timer"),
    ]


def _build_overall_metrics(pairs: pd.DataFrame) -> list[KeyMetric]:
    """Build the key metrics summed over all timers."""
    elapsed_ns, kernel_ns = pairs["elapsed_ns"].sum(), pairs["kernel_ns"].sum()
    agree, estimated = (
        (pairs["cause"] == TimerCause.NONE).sum(),
        (pairs["source"] == TimestampSource.ESTIMATE).any(),
    )
    return [
        KeyMetric(
            "Timers", f"{len(pairs):,}", f"inferred pairs of events; kernels fill {agree:,} of them"
        ),
        KeyMetric(
            "Timers read",
            format_time(elapsed_ns),
            "in total" + ", estimated from the trace" * int(estimated),
        ),
        KeyMetric(
            "Kernels ran",
            format_time(kernel_ns),
            f"{format_share(kernel_ns / max(elapsed_ns, 1))} of that sum",
        ),
    ]


def _build_printed_metrics(pairs: pd.DataFrame) -> list[KeyMetric]:
    """Compare the times that the program printed with the trace; empty if none."""
    if pairs["measured_ns"].isna().all():
        return []
    if len(pairs) > 1:
        residual = format_time(pairs["residual_ns"].abs().astype(float).median())
        return [
            KeyMetric(
                "Printed time vs. trace", residual, f"apart; the median of {len(pairs):,} timers"
            )
        ]
    [pair] = pairs.to_dict("records")
    share = format_share(abs(pair["residual_ns"]) / max(pair["elapsed_ns"], 1))
    basis = f"{format_change(pair['residual_ns'])} ({share}) from the timer"
    if pair["measured_per_launch"]:
        basis = f"a mean per launch: {pair['kernel_count']:,} times that is {basis}"
    return [KeyMetric("Program printed", format_time(pair["measured_ns"]), basis)]


def _build_parts_bar(times_ns: Row, whole: str) -> StackedBar:
    parts = [Segment(label, times_ns[key], category) for key, (label, category) in _PARTS.items()]
    return StackedBar(f"What is inside {whole}", parts)


def _build_sketch_sections(result: Events) -> Iterator[Section]:
    for number in result.sketches["pair"].unique():
        [pair] = result.pairs.iloc[[number]].to_dict("records")
        heading = f"A typical timer{format_timer_range(pair)}: {EXPLANATIONS[pair['cause']].label}"
        yield Section(
            heading, [_build_sketch(result.sketches[result.sketches["pair"] == number], pair)]
        )


def _build_sketch(rows: pd.DataFrame, pair: Row) -> Timeline:
    """Build the timeline of one timer, with times relative to its start event."""
    origin_ns, elapsed_ns = pair["start_ns"], pair["elapsed_ns"]
    timer = Span(f"timer, {format_time(elapsed_ns)}", 0, elapsed_ns, "reference")
    lanes = []
    for lane, label in _LANES.items():
        spans = [
            Span(
                shorten_kernel_name(row["name"], 40) if row["kind"] == "compute" else row["name"],
                row["start_ns"] - origin_ns,
                row["end_ns"] - origin_ns,
                row["kind"],
            )
            for row in rows[rows["lane"] == lane].to_dict("records")
        ]
        lanes += [SpanLane(label, spans)] if spans or lane != "elsewhere" else []
    lanes.insert(1, SpanLane("Event timer", [timer]))
    missed = (
        rows[rows["lane"] == "elsewhere"]["end_ns"].max()
        if pair["cause"] == TimerCause.WRONG_STREAM
        else origin_ns
    )
    length_ns = max(elapsed_ns, int(missed) - origin_ns, 1)
    margin_ns = length_ns // 20 + 1
    return Timeline(
        "Host calls above and GPU work below, with times counted from the start event. Where the "
        "host lane is blank, the host ran non-CUDA code.",
        -margin_ns,
        length_ns + margin_ns,
        lanes,
        {kind: _LEGEND[kind] for kind in _LEGEND if kind in set(rows["kind"])},
    )


def _build_groups_section(result: Events, limit: int = 30) -> Section:
    kernels = result.groups["kernel"]
    groups = result.groups.assign(
        label=result.groups["range"].fillna(kernels.map(shorten_kernel_names(kernels.dropna()))),
        cause=[EXPLANATIONS[cause].label for cause in result.groups["cause"]],
    )
    columns = [Column("label", "Range or kernel", "name"), Column("count", "Timers", "count")]
    if groups["measured_ns"].notna().any():
        columns += build_time_columns(measured_ns="Printed")
    columns += build_time_columns(
        elapsed_ns="Timer",
        kernel_ns="Kernels",
        transfer_ns="Copies",
        before_ns="Before",
        between_ns="Between",
        after_ns="After",
    )
    blocks: list[Block] = [
        Table(groups, [*columns, Column("cause", "Cause")], limit),
        Paragraph(_INFERRED),
    ]
    if doubtful := len(result.doubtful_pairs):
        capture = result.scope.capture
        blocks.append(
            Paragraph(
                f"Left out: {pluralize(doubtful, 'pair')} of events that do not appear to be "
                "timers. "
                + capture.select_advice(
                    f"To see which timers the program reads: {capture.with_all_apis}"
                )
            )
        )
    return Section("The parts of each event timer (the median instance, if repeated)", blocks)


def _find_unavailable_topics(result: Events) -> dict[str, str]:
    if (result.pairs["source"] == TimestampSource.DEVICE).all():
        return {}
    capture = result.scope.capture
    return {
        "The events' own timestamps": "Their times are estimates, accurate to a few microseconds. "
        + capture.select_advice(f"To record them: {capture.with_event_times}")
    }


def build_report_part(result: Events) -> ReportPart:
    if len(result.pairs):
        return ReportPart(
            build_json(result),
            [_build_groups_section(result, 15)],
            METHOD,
            _find_unavailable_topics(result),
        )
    if any(warning.code == "timers_elsewhere" for warning in result.warnings):
        return ReportPart(build_json(result))
    capture = result.scope.capture
    advice = capture.select_advice(
        f"None were found. If the program has some, record with: {capture.with_all_apis}"
    )
    return ReportPart(build_json(result), unavailable={"Event timers": advice})
