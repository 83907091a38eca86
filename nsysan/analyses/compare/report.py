"""The public `compare` function and its report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import pandas as pd

from nscommon.diagnostics import Estimate
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    RangedBar,
    RangedBars,
    Section,
    Segment,
    Table,
)
from nscommon.errors import UsageError
from nscommon.kernels import find_kernel_class, shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import build_document
from nscommon.units import format_distinct_times, format_ratio, format_share, format_time, pluralize
from nsysan.analyses.compare.analysis import WHOLE_RUNS, Comparison, HistoryBaseline
from nsysan.analyses.compare.analysis import compare_views as compare_views
from nsysan.analyses.compare.findings import (
    describe_replaced_kernels,
    find_comparison_findings,
    find_overhead_warnings,
    format_per_step,
)
from nsysan.analyses.compare.noise import CONFIDENCE, EQUIVALENCE_MARGIN, GATE_ALPHA, Delta
from nsysan.analyses.compare.runs import NO_RANGE, OTHER_WORK, RankDeduplicator
from nsysan.analyses.documents import (
    CAUSE_LABELS,
    ReportPart,
    build_time_columns,
    format_gpu_names,
    lowercase_first,
)
from nsysan.analyses.idle import format_idle_label
from nsysan.analyses.runner import attach_findings, public
from nsysan.analyses.step_charts import CLASS_LABELS
from nsysan.model.host.calls import LAUNCHES
from nsysan.model.scope import Scope
from nsysan.model.steps.detection import open_view
from nsysan.model.view import View

_MIN_EXPLAINED_SHARE = 0.5
"""A component is named as the reason if it accounts for this share of the change."""
_NO_VERDICT = "No verdict: GPU records are missing from the time that is compared."
METHOD = (
    "Each run is one sample: its mean step, or its whole window. Warm-up is excluded. A step's "
    "wall time runs from the end of the step before. Its GPU time is the union of the work that "
    "it launched. A run much slower than the fastest of its side is excluded as an outlier.",
    f"Intervals are {CONFIDENCE:.1%} t intervals on the ratio, or {1 - GATE_ALPHA:.1%} against a "
    "history, from the variation between runs. A verdict is faster or slower if its interval "
    f"excludes zero change, and same if it also lies within ±{EQUIVALENCE_MARGIN:.0%}. The "
    "breakdowns are observed differences, and include noise.",
)


@public
def compare(
    before: Profile | Sequence[Profile] | HistoryBaseline,
    after: Profile | Sequence[Profile],
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
) -> Comparison:
    """Compare one or more runs per side. `step` is a glob for the step's range, or "none"."""
    if not before or not after:
        raise UsageError("compare", "needs a run on each side", "Pass --before and --after.")
    jobs = RankDeduplicator()
    new = _open_runs(after, window, device, step, jobs)
    result = compare_with_baseline(before, window, device, step, new)
    return attach_findings(
        new[0],
        replace(result, warnings=(*result.warnings, *jobs.warnings)),
        find_comparison_findings,
    )


def compare_with_baseline(
    before: Profile | Sequence[Profile] | HistoryBaseline,
    window: str,
    device: int | None,
    step: str | None,
    after: Sequence[View],
) -> Comparison:
    """Compare the `after` views with earlier profiles, or with a history."""
    if isinstance(before, HistoryBaseline):
        return before.compare_with(after, step)
    jobs = RankDeduplicator()
    old = _open_runs(before, window, device, step, jobs)
    result = compare_views(old, after, step)
    overhead_warnings = find_overhead_warnings(result, old[0], after[0])
    return replace(result, warnings=(*result.warnings, *overhead_warnings, *jobs.warnings))


def _open_runs(
    side: Profile | Sequence[Profile],
    window: str,
    device: int | None,
    step: str | None,
    jobs: RankDeduplicator,
) -> list[View]:
    """Open one view per job, skipping further ranks of a job that `jobs` has seen."""
    views = []
    for profile in [side] if isinstance(side, Profile) else side:
        report_progress(f"Reading {profile.name}")
        profile.preload(LAUNCHES)
        view = open_view(profile, window, device, step=None if step == WHOLE_RUNS else step)
        views += [view] if jobs.is_new_job(profile) else []
    return views


@build_document.register
def describe_comparison(result: Comparison) -> Document:
    scopes = result.before + result.after
    gpus = dict.fromkeys(format_gpu_names(scope.gpus.values()) for scope in scopes)
    return Document(
        analysis="compare",
        title="Before and after",
        inputs=[scope.path for scope in scopes],
        context={
            "Before": _format_file_names(result.before),
            "After": _format_file_names(result.after),
            "GPU": "; ".join(gpus),
            "Compared": f"each “{shorten_name(result.step, 40)}”"
            if result.step
            else f"the {scopes[0].span.name} window",
        },
        verdict=format_verdict(result),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result),
        overview=[
            Paragraph(line)
            for line in (describe_replaced_kernels(result), *describe_noise(result))
            if line
        ],
        findings=result.findings,
        sections=[
            _build_chart_section(result),
            *build_sections(result),
            _build_runs_section(result),
        ],
        method=METHOD,
        data=build_json(result),
        table=pd.concat(
            [
                getattr(result, key)[["name", "before_ns", "after_ns", "change_ns"]].assign(
                    table=key
                )
                for key in ("kernels", "ranges", "idle_causes", "operators")
                if getattr(result, key) is not None
            ]
        ),
    )


def build_json(result: Comparison) -> dict[str, object]:
    keys = ("step", "wall_time", "gpu_time", "runs", "kernels", "ranges", "idle_causes")
    return {key: getattr(result, key) for key in (*keys, "complete", "is_break", "operators")}


def _format_file_names(scopes: Sequence[Scope]) -> str:
    """Return the first file name, and the count of the others."""
    return scopes[0].name + (f" and {len(scopes) - 1} more" if len(scopes) > 1 else "")


def _format_missing_verdict(result: Comparison) -> str:
    """Return why there is no verdict, or an empty string if there is one."""
    if not result.complete:
        return _format_incomplete_verdict(result)
    blocker = None if result.is_break else result.find_blocker()
    return f"No verdict: {blocker}" if blocker and not blocker.is_gate_only else ""


def _format_incomplete_verdict(result: Comparison) -> str:
    """Return the verdict for runs with missing GPU records."""
    clauses = [
        f"{lowercase_first(label)}{format_per_step(result)} is {c.verdict} "
        f"({format_ratio(c.ratio)})"
        for label, c in _get_deltas(result).items()
        if c.verdict != "inconclusive"
    ]
    if not clauses:
        return _NO_VERDICT
    return f"Even with GPU records missing from the slower side, {' and '.join(clauses)}."


def format_verdict(result: Comparison) -> str:
    if message := _format_missing_verdict(result):
        return message

    def format_clause(label: str, change: Delta) -> str:
        if change.verdict == "inconclusive":
            return f"{label} is inconclusive ({format_ratio(change.ratio)}, within the noise)"
        if change.verdict == "same":
            return f"{label} is the same"
        return f"{label} is {change.verdict} ({format_ratio(change.ratio)})"

    gpu, wall = result.gpu_time, result.wall_time
    if gpu.verdict in ("same", "inconclusive") and wall.verdict in ("faster", "slower"):
        return (
            f"{format_clause('Wall time' + format_per_step(result), wall)}; "
            f"{format_clause('GPU time', gpu)}."
        )
    return (
        f"{format_clause('GPU time' + format_per_step(result), gpu)}; "
        f"{format_clause('wall time', wall)}."
    )


def format_headline(result: Comparison) -> str:
    """Return the change in wall time, and the component that accounts for most of it."""
    if message := _format_missing_verdict(result):
        return message
    wall = result.wall_time
    before, after = format_distinct_times(wall.before_ns, wall.after_ns)
    basis = "per step" if result.step else "for the window"
    if before == after or wall.verdict == "same":
        return f"The same as the baseline: {format_time(wall.after_ns)} {basis}."
    if wall.verdict == "inconclusive":
        return f"{before} → {after} {basis}. More runs are needed to distinguish that from noise."
    return (
        f"{before} → {after} {basis}, {_explain_change(result)}. "
        f"{describe_replaced_kernels(result)}"
    ).strip()


def _explain_change(result: Comparison) -> str:
    """Name the kernels if GPU time is most of the change; otherwise a range, the launch count or an
    idle cause.
    """
    wall, gpu = result.wall_time, result.gpu_time
    change_ns = wall.after_ns - wall.before_ns

    def explain_largest(rows: pd.DataFrame, name: Callable[[str], str]) -> str:
        rows = rows[rows["change_ns"] / change_ns >= _MIN_EXPLAINED_SHARE]
        for row in rows.head(1).to_dict("records"):
            before, after = format_distinct_times(row["before_ns"], row["after_ns"])
            return f"because {name(row['name'])} went from {before} to {after}"
        return ""

    if (gpu.after_ns - gpu.before_ns) / change_ns >= 0.5:
        kernels = result.kernels[result.kernels["kind"] != "overlap"]
        classes = [
            str(find_kernel_class(n)) if k == "kernel" else "transfer"
            for n, k in zip(kernels["name"], kernels["kind"], strict=True)
        ]
        sums = (
            kernels.assign(name=classes)
            .groupby("name")[["before_ns", "after_ns", "change_ns"]]
            .sum()
        )
        sums = sums.drop("other", errors="ignore").sort_values(
            "change_ns", key=abs, ascending=False
        )
        reason = explain_largest(
            sums.reset_index(), lambda name: lowercase_first(CLASS_LABELS[name])
        )
        return (
            reason
            or explain_largest(kernels, lambda name: shorten_kernel_name(name, 40))
            or "mostly in GPU time"
        )
    # The step's own range would explain the step time by itself.
    step_ranges = [n for n in result.ranges["name"] if fnmatchcase(n, result.step or "")]
    ranges = result.ranges[~result.ranges["name"].isin([NO_RANGE, result.step, *step_ranges])]
    causes = result.idle_causes[result.idle_causes["name"] != OTHER_WORK]
    return (
        explain_largest(ranges, lambda name: f"“{shorten_name(name, 40)}”")
        or _explain_launch_count(result)
        or explain_largest(
            causes, lambda name: f"idle time from {lowercase_first(CAUSE_LABELS[name])}"
        )
        or "mostly in the time that the GPU is idle"
    )


def _explain_launch_count(result: Comparison) -> str:
    """Name the number of GPU operations, if it changed in proportion to most of the wall time."""
    before, after = result.kernels[["before_count", "after_count"]].sum()
    if (after / before - 1) / (result.wall_time.ratio - 1) < _MIN_EXPLAINED_SHARE:
        return ""
    return f"because the host launches {after:,.0f} GPU operations instead of {before:,.0f}"


def _get_deltas(result: Comparison) -> dict[str, Delta]:
    return {"GPU time": result.gpu_time, "Wall time": result.wall_time}


def _format_interval(change: Delta) -> str:
    return " to ".join(map(format_ratio, change.interval))


def _build_key_metrics(result: Comparison) -> list[KeyMetric]:
    figures = []
    for label, change in _get_deltas(result).items():
        before = f"{format_time(change.before_ns, 4)} before"
        figures.append(
            KeyMetric(
                f"{label}{format_per_step(result)}",
                format_time(change.after_ns, 4),
                f"after; {before}",
            )
        )
        basis = f"of the time before; interval {_format_interval(change)}"
        figures.append(KeyMetric(f"{label}: {change.verdict}", format_ratio(change.ratio), basis))
    return figures


def describe_noise(result: Comparison) -> Iterator[str]:
    """Yield the noise that the intervals use, and the run count that would decide each inconclusive
    time.
    """
    gpu, wall = (
        f"{format_share(c.variation)} ({'assumed' if c.variation_assumed else 'observed'})"
        for c in _get_deltas(result).values()
    )
    before, after = result.runs.groupby("side", sort=False)["counted"].sum()
    yield (
        f"With {pluralize(before, 'run')} before and {after:,} after, the run-to-run standard "
        f"deviation is {gpu} in GPU time and {wall} in wall time."
    )
    for label, change in _get_deltas(result).items():
        if change.verdict == "inconclusive" and not result.find_blocker():
            needed = f"About {change.runs_needed}" if change.runs_needed else "Over 100"
            yield (
                f"{needed} runs per side would decide {lowercase_first(label)}, if the difference "
                "holds."
            )


def _truncate_with_total(rows: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Return the first `limit` rows, one row for the rest, and the total."""
    numbers = [column for column in rows.columns if column.endswith("_ns")]
    limit += len(rows) == limit + 1
    extra = (
        [{"name": f"{len(rows) - limit:,} others", **rows[numbers].iloc[limit:].sum().to_dict()}]
        if len(rows) > limit
        else []
    )
    extra.append({"name": "Total", **rows[numbers].sum().to_dict()})
    return pd.DataFrame([*rows.head(limit).to_dict("records"), *extra])


def build_sections(result: Comparison, limit: int = 10) -> Iterator[Section]:
    change = [
        *build_time_columns(before_ns="Before", after_ns="After"),
        Column("change_ns", "Change", "change"),
    ]

    def build_table(rows: pd.DataFrame, first: Column, *more: Column) -> list[Block]:
        return [Table(_truncate_with_total(rows, limit), [first, *change, *more], limit + 2)]

    kernels = result.kernels.assign(status=result.kernels["status"].replace("kept", ""))
    more = (
        [Column("range", "Mostly in", "name", "")]
        if (kernels["range"].dropna() != NO_RANGE).any()
        else []
    )
    more += [Column("status", "Status", missing="")] if (kernels["status"] != "").any() else []
    yield Section(
        f"The change in GPU time{format_per_step(result)}, by kernel",
        build_table(kernels, Column("name", "Kernel or transfer", "kernel"), *more),
    )
    if result.operators is not None:
        yield Section(
            f"The change in the sum of GPU operations{format_per_step(result)}, by operator",
            build_table(result.operators, Column("name", "Operator", "name")),
        )
    if (result.ranges["name"] != NO_RANGE).any():
        blocks = build_table(
            result.ranges,
            Column("name", "Innermost range", "name"),
            Column("gpu_change_ns", "Change in GPU work launched", "change"),
        )
        yield Section(f"The change in wall time{format_per_step(result)}, by host range", blocks)
    gpu = result.gpu_time
    busy = {
        "name": "GPU busy",
        "before_ns": gpu.before_ns,
        "after_ns": gpu.after_ns,
        "change_ns": gpu.after_ns - gpu.before_ns,
    }
    idle = result.idle_causes.assign(
        name=[
            "GPU busy with other work" if cause == OTHER_WORK else format_idle_label(cause)
            for cause in result.idle_causes["name"]
        ]
    )
    rows = pd.DataFrame([busy, *idle.to_dict("records")])
    yield Section(
        f"The change in wall time{format_per_step(result)}, by GPU state",
        build_table(rows, Column("name", "GPU state")),
    )


def build_verdict_section(result: Comparison) -> Section:
    """Build the table of both verdicts for the review page."""
    rows = pd.DataFrame(
        [
            (label, c.before_ns, c.after_ns, format_ratio(c.ratio), _format_interval(c), c.verdict)
            for label, c in _get_deltas(result).items()
        ],
        columns=["what", "before_ns", "after_ns", "change", "interval", "verdict"],
    )
    columns = [
        Column("what", f"Mean{format_per_step(result)}"),
        *build_time_columns(before_ns="Baseline", after_ns="This run"),
    ]
    columns += [Column(key, key.capitalize(), "formatted") for key in ("change", "interval")]
    columns.append(Column("verdict", "Verdict"))
    notes = Paragraph(" ".join(describe_noise(result)))
    return Section(
        f"Against the baseline, {_format_file_names(result.before)}", [Table(rows, columns), notes]
    )


def _build_chart_section(result: Comparison) -> Section:
    wall, gpu, runs = result.wall_time, result.gpu_time, result.runs[result.runs["counted"]]
    idle_label = "GPU idle" if result.complete else "GPU idle, or records missing"
    bars = []
    for side, wall_ns, gpu_ns in (
        ("before", wall.before_ns, gpu.before_ns),
        ("after", wall.after_ns, gpu.after_ns),
    ):
        busy_ns = min(gpu_ns, wall_ns)
        parts = [
            Segment("GPU time", busy_ns, "compute"),
            Segment(idle_label, wall_ns - busy_ns, "idle"),
        ]
        run_times = [wall_ns, *runs.loc[runs["side"] == side, "wall_ns"]]
        estimate = Estimate(round(wall_ns), round(min(run_times)), round(max(run_times)))
        bars.append(RangedBar(side.capitalize(), parts, estimate, is_exact=True))
    label = f"Wall time{format_per_step(result)}"
    label += ": the mean and the range of the runs" if len(runs) > len(bars) else ""
    return Section("Wall time before and after", [RangedBars(label, bars)])


def _build_runs_section(result: Comparison) -> Section:
    runs = result.runs.assign(input=[scope.name for scope in result.before + result.after])
    runs["side"] = runs["side"].where(runs["counted"], runs["side"] + ", excluded")
    columns = [Column("input", "Run", "name"), Column("side", "Side")]
    columns += [Column("steps", "Steps", "count")] if result.step else []
    columns += build_time_columns(
        wall_ns=f"Wall time{format_per_step(result)}", gpu_ns=f"GPU time{format_per_step(result)}"
    )
    return Section("Each run", [Table(runs, columns, 40)])


def build_report_part(result: Comparison) -> ReportPart:
    return ReportPart(
        build_json(result),
        [build_verdict_section(result), *build_sections(result, limit=5)],
        METHOD,
    )
