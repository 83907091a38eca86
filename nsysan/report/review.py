"""`nsysan.review`, and its page for one process or a job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from nscommon.document import Document, KeyMetric, Paragraph, Section
from nscommon.errors import UsageError
from nscommon.profile import Profile
from nscommon.render.cells import split_warnings
from nscommon.result import build_document
from nscommon.units import format_share, format_time, parse_time
from nsysan.analyses import idle
from nsysan.analyses import steps as steps_page
from nsysan.analyses.compare.analysis import HistoryBaseline
from nsysan.analyses.compare.report import compare_with_baseline
from nsysan.analyses.documents import ReportPart, create_document
from nsysan.analyses.idle import Idle
from nsysan.analyses.operators import Operators
from nsysan.analyses.ranks.reading import Profiles, RankReadOptions, resolve_profile_paths
from nsysan.analyses.ranks.report import describe_ranks
from nsysan.analyses.ranks.sections import REPLAY_METHOD
from nsysan.analyses.runner import CounterProfile, open_analysis, open_summary_view, public
from nsysan.analyses.step_charts import build_timeline_sections
from nsysan.analyses.step_events import LAUNCH_SHAPE_COLUMNS
from nsysan.analyses.throughput import report as throughput
from nsysan.analyses.throughput.analysis import THROUGHPUT
from nsysan.analyses.utilization import report as utilization
from nsysan.analyses.utilization.analysis import Utilization
from nsysan.distributed.rank_graph import RankGraphRequest
from nsysan.importers import load
from nsysan.model.steps.detection import find_loop
from nsysan.replay.kernel_causes import KernelCauses
from nsysan.report.analysis import REVIEW, JobReview, Review
from nsysan.report.kernel_classes import KernelClasses, build_time_bar
from nsysan.report.parts import PART_BUILDERS
from nsysan.report.planner import add_recommendations, build_job_review, collect_review_proposals
from nsysan.report.summary import add_first_screen, build_first_screen_json

TITLE = "GPU performance review"
BRIEF_KEYS = ("healthy", "untraced", "plan", "unjudged", "mean_step_ns")
"""The keys of the first screen, beside the verdict, the warnings and the findings."""
_MIN_OVERHEAD_SHARE = 0.005
"""Less profiler overhead than this share of the window is left off the first screen."""


@public
def review(
    profile: Profiles,
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    counters: CounterProfile | None = None,
    baseline: Profile | Sequence[Profile] | HistoryBaseline = (),
    untraced_step: str | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    details: bool = True,
) -> Review:
    """Run every analysis that the inputs support: what `nsysan report` shows.

    `untraced_step`, such as `"26.6ms"`, is the mean step as timed without a profiler. The
    profiles of a job are read as by `ranks`, and get one plan for all ranks. Without `details`,
    the parts that the first screen does not need may be None.
    """
    given_ns = None if untraced_step is None else parse_time(untraced_step, "--untraced-step")
    if not isinstance(profile, Profile):
        if len(paths := resolve_profile_paths(profile)) > 1 or scheduler:
            if counters or baseline:
                raise UsageError(
                    "counters" if counters else "baseline",
                    f"requires exactly one profile; got {len(paths)}",
                    "Review one rank for it.",
                )
            reading = RankReadOptions(window, device, step, scheduler=scheduler, jobs=jobs)
            return build_job_review(paths, reading, given_ns, details)
        profile = load(paths[0])
    if profile.metadata.kind == "summary" and not counters and not baseline:
        return REVIEW.run(open_summary_view(profile, window, device))
    compare = partial(compare_with_baseline, baseline, window, device, step) if baseline else None
    needs = [*REVIEW.needs, *(THROUGHPUT.needs if counters else ())]
    analysis = replace(REVIEW, needs=[*needs, LAUNCH_SHAPE_COLUMNS] if details else needs)
    with open_analysis(analysis, profile, window, device, step) as view:
        request = RankGraphRequest(analyze=partial(collect_review_proposals, counters=counters))
        rank_request = request if find_loop(view) else None
        measured = REVIEW.run(
            view, counters=counters, compare=compare, rank_request=rank_request, details=details
        )
        return add_recommendations(view, measured, given_ns, rank_request, details)


@build_document.register
def describe_review(result: Review) -> Document:
    busy, idle_result, classes = result.utilization, result.idle, result.part(KernelClasses)
    if busy is None or idle_result is None or classes is None:
        document = build_document(result.summary)
        data = dict.fromkeys(BRIEF_KEYS) | {"healthy": False, "plan": [], "summary": document.data}
        return replace(document, analysis="report", title=TITLE, data=data)

    parts = {name: PART_BUILDERS[name](part) for name, part in result.parts.items() if part}
    data = {name: parts[name].data if name in parts else None for name in result.parts}
    if of_job := data.pop("job"):
        data |= cast(Mapping[str, object], of_job)
    opening = f"{utilization.format_headline(busy)}."
    if result.steps:
        opening = steps_page.format_summary(result.steps)
    measured = build_time_bar(
        classes, "measured mean step" if result.steps else "window", len(busy.scope.gpus)
    )
    document = create_document(
        busy.scope,
        {**build_first_screen_json(result), "devices": busy.devices, **data},
        analysis="report",
        title=TITLE,
        verdict=opening,
        decisive_first=True,
        warnings=result.warnings,
        key_metrics=[] if result.steps else _build_key_metrics(result, busy),
        overview=[measured],
        findings=result.findings,
        sections=list(_build_sections(result, busy, idle_result, parts)),
        unavailable={
            topic: reason for part in parts.values() for topic, reason in part.unavailable.items()
        }
        | _list_unavailable_topics(result, busy),
        method=[line for part in parts.values() for line in part.method],
        table=busy.devices,
    )
    document = add_first_screen(document, result)
    if result.throughput:
        rates = Paragraph(throughput.format_summary(result.throughput))
        document = replace(document, overview=[*document.overview, rates])
    if result.comparison:
        baselines = [scope.path for scope in result.comparison.before]
        document = replace(document, inputs=[*document.inputs, *baselines])
    counted = result.throughput or result.part(KernelCauses)
    return throughput.add_counters_input(document, counted.counters) if counted else document


@build_document.register
def describe_job_review(result: JobReview) -> Document:
    ranks = replace(result.ranks, findings=result.findings, warnings=result.warnings)
    document = describe_ranks(ranks)
    document = replace(document, data={**build_first_screen_json(result), **document.data})
    if rank := result.displayed_rank:
        timelines = [
            replace(section, heading=f"Rank {rank.number}. {section.heading}")
            for section in build_timeline_sections(rank.steps, result.ranks.inputs)
        ]
        document = replace(document, sections=[*timelines, *document.sections])
    if not result.untraced or not (result.has_steps or result.plan):
        return document
    method = [*REPLAY_METHOD, *document.method]
    document = replace(document, key_metrics=[], main_chart_type=None, method=method)
    return add_first_screen(document, result)


def select_brief_keys(document: Document) -> Document:
    """Only the JSON keys of the first screen."""
    data = {key: value for key, value in document.data.items() if key in BRIEF_KEYS}
    return replace(document, data=data, warnings=split_warnings(document)[0], method=())


def _build_key_metrics(result: Review, busy: Utilization) -> list[KeyMetric]:
    # The busy share without profiler overhead is shown only where it differs.
    overhead = utilization.compute_window_share(busy.devices, "profiler_overhead_ns")
    third = (
        utilization.build_overhead_metrics(busy)
        if overhead >= _MIN_OVERHEAD_SHARE
        else [utilization.build_share_metric(busy, "Idle", "idle_ns")]
    )
    metrics = [*utilization.build_work_metrics(busy), *third, *utilization.build_sm_metrics(busy)]
    if result.launches and result.launches.totals.count:
        totals = result.launches.totals
        basis = f"of {totals.count:,} launched"
        if totals.warm_count and totals.call_count == totals.matched:
            basis += f"; the median warm launch call took {format_time(totals.warm_api_median_ns)}"
        what = "graph" if result.launches.kernels.empty else "kernel"
        metrics.append(KeyMetric(f"Median {what}", format_time(totals.kernel_median_ns), basis))
    tight = busy.windows[busy.windows["window"] == "gpu"]
    if (
        len(tight)
        and len(metrics) < 5
        and busy.scope.span.name in ("api", "session")
        and any(w.code == "startup_dominates" for w in result.warnings)
    ):
        basis = (
            f"of the {format_time(tight['window_ns'].iloc[0])} from the first GPU work to the last"
        )
        metrics.insert(
            1,
            KeyMetric(
                "Busy, without start-up",
                format_share(utilization.compute_window_share(tight, "busy_ns")),
                basis,
            ),
        )
    return metrics


def _build_sections(
    result: Review, busy: Utilization, idle_result: Idle, parts: Mapping[str, ReportPart]
) -> Iterator[Section]:
    first = [
        name
        for name in (
            "compare",
            "job",
            "serving",
            "steps",
            "kernel_classes",
            "kernel_causes",
            "operators",
        )
        if name in parts
    ]
    yield from (section for name in first for section in parts[name].sections)
    legend = {cause: idle.format_idle_label(cause) for cause in idle.build_legend(idle_result)}
    window = utilization.build_timeline_section(busy, idle.build_cause_lanes(idle_result), legend)
    if result.steps:
        window = replace(
            window, blocks=[Paragraph(utilization.format_summary(busy)), *window.blocks]
        )
    yield window
    yield from build_timeline_sections(busy.window_events, [busy.scope.path])
    # The details of utilization are for look-up.
    for name in sorted((n for n in parts if n not in first), key=lambda n: n == "utilization"):
        yield from parts[name].sections
    if not (result.launches and result.launches.totals.matched):
        yield from utilization.build_kernel_sections(busy)


def _list_unavailable_topics(result: Review, busy: Utilization) -> dict[str, str]:
    topics = {}
    if result.steps is None:
        topics["Step time"] = (
            "Nothing repeats, so there are no steps, and the figures are the window's. Mark each "
            f"iteration with an NVTX range, and record several with: {busy.scope.capture.with_nvtx}"
        )
    if result.throughput is None:
        shapes = result.part(Operators)
        from_shapes = shapes and shapes.model.flops_per_second
        topics["Bandwidth, and counted FLOP/s" if from_shapes else "FLOP/s and bandwidth"] = (
            "A trace has no operation counts. Add --counters FILE; nsysan throughput PROFILE "
            "prints the ncu command that collects it."
        )
    if result.ranges is None and not result.serving:
        topics["Time per phase"] = (
            f"It has no NVTX ranges. Add some, and record with: {busy.scope.capture.with_nvtx}"
        )
    if result.launches is None or not result.launches.totals.matched:
        topics["Launch costs"] = (
            f"It has no kernel launch calls here. Record with: {busy.scope.capture.trace}"
        )
    return topics
