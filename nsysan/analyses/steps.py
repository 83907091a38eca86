"""The duration of each step of the main loop, and the steps that are outliers."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Finding
from nscommon.document import Block, Column, Document, KeyMetric, Paragraph, Section, Table
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.documents import (
    MAX_REPORT_ROWS,
    ReportPart,
    build_time_columns,
    create_document,
)
from nsysan.analyses.runner import Analysis, public, run_analysis
from nsysan.analyses.step_charts import build_step_plot, build_timeline_sections
from nsysan.analyses.step_events import StepEvents, collect_main_loop_events
from nsysan.model.host.calls import LAUNCHES
from nsysan.model.host.nvtx import RANGES
from nsysan.model.scope import Scope
from nsysan.model.serving.labels import Phase
from nsysan.model.steps.contents import explain_slow_steps
from nsysan.model.steps.detection import build_loop, find_other_levels, require_loop
from nsysan.model.steps.kinds import find_drift, find_period
from nsysan.model.steps.loop import Loop, StepKind, StepSource
from nsysan.model.view import View
from nsysan.optimizations.candidates import find_gainful_findings
from nsysan.optimizations.rules.fewer_stalls import format_extra_label, format_step_list
from nsysan.replay.call_sequence import REPLAY_COLUMNS
from nsysan.replay.limits import find_loop_warnings

_COLUMNS = ["name", "start_ns", "duration_ns", "busy_ns", "kernel_count", "kind"]


@dataclass(frozen=True, repr=False)
class Steps(Result):
    scope: Scope
    source: str
    """`nvtx`, `profiler_step` or `pattern`."""
    pattern: str | None
    """The value of `--step` that selects these steps."""
    step_ns: int
    """The median steady step, or a server's decode. In `nsysan critical-path` it is the mean."""
    mean_step_ns: int
    """The mean of the steady steps and the outliers, which determines a long run's time."""
    steps: pd.DataFrame
    extras: pd.DataFrame
    """The work in outliers and warm-up steps that a steady step lacks."""
    outlier_period: int | None
    """The number of steps between outliers, if it is constant."""
    drift_ns: tuple[int, int] | None
    """The median steady step at the start of the run and at its end, if they differ."""
    levels: pd.DataFrame
    """The loops around this one and inside it: `pattern`, `count` and the median `step_ns`."""
    step_events: Sequence[StepEvents] = field(compare=False)
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()

    @property
    def has_whole_steps(self) -> bool:
        """Whether any step is steady or an outlier."""
        return bool(self.steps["kind"].isin([StepKind.STEADY, StepKind.OUTLIER]).any())


def compute_step_times(view: View, *, with_levels: bool = False, details: bool = True) -> Steps:
    report_progress("Finding the steps")
    loop = require_loop(view)
    return Steps(
        view.scope,
        loop.source.value,
        loop.label or None,
        loop.step_ns,
        loop.mean_step_ns,
        loop.steps[_COLUMNS + (["phase"] if loop.is_server_loop else [])].reset_index(),
        explain_slow_steps(view),
        find_period(loop.select_kinds(StepKind.OUTLIER).index.to_numpy()),
        find_drift(loop.select_kinds(StepKind.STEADY)["duration_ns"].to_numpy()),
        _summarize_loop_levels(view, loop if with_levels and not view.whole else None),
        collect_main_loop_events(view) if details else (),
        (*view.scope.warnings, *find_loop_warnings(view, loop)),
    )


def _summarize_loop_levels(view: View, loop: Loop | None) -> pd.DataFrame:
    """Return pattern, count and step time of the loops nested in or around `loop`."""
    levels = [build_loop(view, marks) for marks in find_other_levels(view, loop)] if loop else []
    rows = [(level.label, len(level.steps), level.step_ns) for level in levels]
    return pd.DataFrame(rows, columns=["pattern", "count", "step_ns"])


STEPS = Analysis("steps", compute_step_times, [LAUNCHES, RANGES, REPLAY_COLUMNS])

METHOD = (
    "A step owns the GPU work that it launched. It ends when its range and that work have both "
    "ended, and is timed from the end of the previous step. The step time is the median of the "
    "steady steps. The mean also counts outliers, and leaves out warm-up and partial steps.",
)
_KEYS = ("source", "pattern", "step_ns", "mean_step_ns", "steps", "extras", "outlier_period")


def find_step_findings(view: View, result: Steps) -> list[Finding]:
    """Return the `fewer_stalls` findings if any step is an outlier, else an empty list."""
    has_outliers = (result.steps["kind"] == StepKind.OUTLIER).any()
    return find_gainful_findings(view, "fewer_stalls") if has_outliers else []


@public
def steps(
    profile: Profile,
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    details: bool = True,
) -> Steps:
    """Find the main loop, and time each step. `step` is a glob for its range, or `kernel:GLOB`.

    Without `details`, the page has no timeline, and the call is faster.
    """
    return run_analysis(
        STEPS,
        profile,
        window,
        device,
        find_step_findings,
        step=step,
        with_levels=True,
        details=details,
    )


@build_document.register
def describe_steps(result: Steps) -> Document:
    return create_document(
        result.scope,
        build_json(result),
        analysis="steps",
        title="Steps",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=build_key_metrics(result),
        overview=[Paragraph(format_step_source(result))],
        findings=result.findings,
        sections=[
            *build_sections(result, 20),
            *_build_level_sections(result),
            _build_step_table_section(result),
        ],
        method=METHOD,
        table=result.steps,
    )


def build_json(result: Steps) -> dict[str, object]:
    return {key: getattr(result, key) for key in (*_KEYS, "drift_ns", "levels")}


def _list_step_indices(result: Steps, kind: StepKind) -> list[int]:
    return list(result.steps["index"][result.steps["kind"] == kind])


def _describe_typical_step(result: Steps) -> tuple[str, int]:
    """Return the noun for the steps whose median is the step time, and their count."""
    steady = result.steps[result.steps["kind"] == StepKind.STEADY]
    if "phase" not in steady:
        return "step", len(steady)
    decodes = int((steady["phase"] == Phase.DECODE).sum())
    return ("decode", decodes) if decodes else ("iteration", len(steady))


def _select_prefill_steps(result: Steps) -> pd.DataFrame:
    """Return a server's steady iterations that are not decodes."""
    steady = result.steps[result.steps["kind"] == StepKind.STEADY]
    return (
        steady[steady["phase"] != Phase.DECODE]
        if _describe_typical_step(result)[0] == "decode"
        else steady[:0]
    )


def format_summary(result: Steps) -> str:
    if not result.has_whole_steps:
        return f"No step was recorded whole. One takes roughly {format_time(result.step_ns)}."
    sentence = f"A typical {_describe_typical_step(result)[0]} takes {format_time(result.step_ns)}."
    if len(prompts := _select_prefill_steps(result)):
        take = "runs prefill" if len(prompts) == 1 else "run prefill"
        sentence += (
            f" {pluralize(len(prompts), 'iteration')} {take}, in "
            f"{format_time(prompts['duration_ns'].mean())}"
            f"{' on average' if len(prompts) > 1 else ''}."
        )
    if outliers := _list_step_indices(result, StepKind.OUTLIER):
        slow_ns = result.steps["duration_ns"][result.steps["kind"] == StepKind.OUTLIER].mean()
        takes = "take" if outliers[1:] else "takes"
        sentence += f" {format_step_list(outliers).capitalize()} {takes} {format_time(slow_ns)}"
        if format_time(result.mean_step_ns) != format_time(result.step_ns):
            sentence += f", so the mean is {format_time(result.mean_step_ns)}"
        sentence += "."
    if result.drift_ns:
        first, last = result.drift_ns
        sentence += (
            f" Steps get {'slower' if last > first else 'faster'}, from {format_time(first)} at "
            f"the start of the run to {format_time(last)} at its end."
        )
    return sentence


def format_step_source(result: Steps) -> str:
    """Describe how the steps were detected, and which are excluded."""
    several = len(result.steps) > 1
    subject = f"The {len(result.steps):,} steps are" if several else "The one step is"
    sentence = f"{subject} the range{'s' if several else ''} “{shorten_name(result.pattern, 40)}”."
    if result.source == StepSource.PATTERN:
        sentence = f"{subject} repeats of the sequence of launches."
    if "phase" in result.steps:
        what = "a server's iterations" if several else "an iteration of a server"
        sentence = f"{subject} {what}, which nsysan serving explains."
    for kind, label in ((StepKind.WARM_UP, "warm-up"), (StepKind.PARTIAL, "partial")):
        if (indices := _list_step_indices(result, kind)) and len(indices) < len(result.steps):
            sentence += f" Left out as {label}: {format_step_list(indices)}."
    return sentence


def build_key_metrics(result: Steps) -> list[KeyMetric]:
    steps = result.steps[result.steps["kind"].isin([StepKind.STEADY, StepKind.OUTLIER])]
    steps = steps if len(steps) else result.steps[result.steps["busy_ns"] > 0]
    noun, steady = _describe_typical_step(result)
    busy = min(steps["busy_ns"].sum() / max(steps["duration_ns"].sum(), 1), 1)
    median = f"the median of {pluralize(steady, f'steady {noun}')}" if steady else "none is steady"
    return [
        KeyMetric("Step time", format_time(result.step_ns), median),
        KeyMetric(
            "Mean step", format_time(result.mean_step_ns), f"of {pluralize(len(steps), 'step')}"
        ),
        KeyMetric("GPU work", format_share(busy), "of the mean step"),
        KeyMetric("Kernels", f"{steps['kernel_count'].median():,.0f}", "in the median step"),
    ]


def build_sections(result: Steps, limit: int) -> Iterator[Section]:
    blocks: list[Block] = [build_step_plot(result.steps)]
    if result.outlier_period:
        blocks.append(
            Paragraph(f"An outlier comes every {pluralize(result.outlier_period, 'step')}.")
        )
    yield Section("The time of each step", blocks)
    if len(extras := result.extras):
        rows = extras.assign(what=list(map(format_extra_label, extras["kind"], extras["name"])))
        columns = [Column("index", "Step"), Column("what", "Operation", "name")]
        columns += [
            Column("extra_count", "Extra calls", "count"),
            *build_time_columns(extra_ns="Extra time"),
        ]
        note = Paragraph("Rows overlap, as a copy and its call do, so they do not add up.")
        yield Section("Extra work in the slow steps", [Table(rows, columns, limit), note])
    yield from build_timeline_sections(result.step_events, [result.scope.path])


def _build_level_sections(result: Steps) -> Iterator[Section]:
    if len(levels := result.levels):
        rows = levels.assign(
            option=[f"--step {shlex.quote(pattern)}" for pattern in levels["pattern"]],
            place=["inside" if n > len(result.steps) else "around" for n in levels["count"]],
        )
        columns = [Column("option", "To choose it"), Column("place", "Nesting")]
        columns += [Column("count", "Repeats", "count"), *build_time_columns(step_ns="Each takes")]
        yield Section("Other levels of the loop", [Table(rows, columns)])


def _build_step_table_section(result: Steps) -> Section:
    columns = [Column("index", "Step"), Column("name", "Name", "name"), Column("kind", "Kind")]
    columns += [Column("phase", "Phase")] if "phase" in result.steps else []
    columns += [
        Column("start_ns", "Start", "instant"),
        *build_time_columns(duration_ns="Time", busy_ns="GPU work"),
    ]
    columns.append(Column("kernel_count", "Kernels", "count"))
    return Section("Each step", [Table(result.steps, columns, 40)])


def build_report_part(result: Steps) -> ReportPart:
    chart, *rest = build_sections(result, MAX_REPORT_ROWS)
    chart = Section(chart.heading, [Paragraph(format_step_source(result)), *chart.blocks])
    return ReportPart(build_json(result), [chart, *rest], METHOD)
