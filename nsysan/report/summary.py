"""The review's first screen, for one process or a job: the untraced step, the verdict, the plan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import pandas as pd

from nscommon.diagnostics import Estimate, Finding, is_decisive
from nscommon.document import (
    Document,
    Paragraph,
    PlanItem,
    RangedBar,
    RangedBars,
    Section,
    Segment,
)
from nscommon.units import (
    format_approximate_time,
    format_estimate,
    format_share,
    format_time,
)
from nsysan.analyses.compare import report as compare
from nsysan.analyses.compare.findings import WARN_PROFILER_COST
from nsysan.analyses.ranks.sections import SUMMARY_CODES
from nsysan.analyses.serving import report as serving
from nsysan.analyses.step_charts import CLASS_LABELS
from nsysan.model.idle.causes import CAUSES
from nsysan.optimizations.idle_causes import ONE_TIME_COSTS
from nsysan.report.analysis import JobReview, Review
from nsysan.report.planner import MIN_STAGE_GAIN

METHOD = (
    "A predicted time is an estimate for a run without the profiler, and four in five real times "
    "should lie in its range. It comes from replaying the recorded calls and GPU operations, with "
    "the profiler's overhead subtracted from host time. Gains overlap, so they do not add up.",
)
_MIN_HEALTHY_BUSY_SHARE = 0.9
_MIN_ONE_TIME_SHARE = 0.5
_MIN_OVERHEAD_SHARE = 0.02
_STAGE_COUNT_LABELS = (
    "One change",
    *(f"{n} changes" for n in ("Two", "Three", "Four", "Five", "Six", "Seven")),
)
_MIN_CLASS_SHARE = 0.03
"""The classes that never reach this share of a bar are merged."""
_CODE_LOADING = ("module_load", "first_launches")


def build_first_screen_json(result: Review) -> dict[str, object]:
    plan = [
        {"change": s.change, "untraced": s.untraced, "finding": result.findings.index(s.finding)}
        for s in result.plan
    ]
    return {
        "healthy": not result.unjudged and _is_timeline_healthy(result),
        "untraced": result.untraced,
        "plan": plan,
        "unjudged": result.unjudged,
        "mean_step_ns": result.traced_step_ns,
    }


def add_first_screen(document: Document, result: Review) -> Document:
    """Put the verdict, the notes and the plan at the top of `document`.

    `document.verdict` opens the verdict if there are no whole steps. If there is a plan, its chart
    replaces `document.overview`, which moves to a section.
    """
    overview, sections = list(document.overview), list(document.sections)
    if result.plan and result.untraced:
        sections[:0] = [Section("Under the profiler", overview)] if overview else []
        overview = [_build_plan_chart(result, result.untraced)]
    return replace(
        document,
        verdict=_format_verdict(result, document.verdict),
        overview=[*map(Paragraph, _list_notes(result)), *overview],
        plan=[PlanItem(stage.finding, stage.untraced) for stage in result.plan],
        sections=sections,
        method=[*METHOD, *document.method],
    )


def _get_untraced_ns(result: Review) -> int:
    """Return the expected step time without the profiler, or 0 if it is unknown."""
    return result.untraced.expected_ns if result.untraced else 0


def _get_step_noun(result: Review) -> str:
    """Return "iteration" for a server's loop, else "step"."""
    return "iteration" if result.steps and "phase" in result.steps.steps else "step"


def _has_whole_steps(result: Review) -> bool:
    return result.steps.has_whole_steps if result.steps else result.has_steps


def _has_warning(result: Review, *codes: str) -> bool:
    """Warnings about a baseline or about counters do not count. Those about any rank do."""
    is_job = isinstance(result, JobReview)
    return any(w.code in codes and (is_job or w.input is None) for w in result.warnings)


def _has_lost_records(result: Review) -> bool:
    return _has_warning(result, "lost_gpu_records", "unprocessed_records")


def _has_possible_gain(result: Review) -> bool:
    """Return True if a finding gains `MIN_STAGE_GAIN`, if only in the best case."""
    target_ns = (1 - MIN_STAGE_GAIN) * _get_untraced_ns(result)
    return any(f.untraced and f.untraced.expected_ns <= target_ns for f in result.findings)


def _is_timeline_healthy(result: Review) -> bool:
    """Return True if the GPU is busy, and no finding, warning or idle time is significant."""
    return (
        result.busy_ns >= max(_MIN_HEALTHY_BUSY_SHARE * _get_untraced_ns(result), 1)
        and not result.plan
        and not (_has_possible_gain(result) or any(f.is_risk for f in result.findings))
        and not any(is_decisive(w) or w.code == "graphs_hide_kernels" for w in result.warnings)
        and not _find_loss_outside_steps(result)
    )


def _find_loss_outside_steps(result: Review) -> Finding | None:
    """Return the first finding about recurring idle time outside the steps."""
    losses = (
        finding
        for finding in (result.findings if result.steps else ())
        if finding.code in CAUSES and finding.code not in ONE_TIME_COSTS and finding.gain_ns is None
    )
    return next(losses, None)


def _find_one_time_costs(result: Review) -> list[Finding]:
    """Return the findings about start-up and shutdown, if they dominate a window without steps."""
    findings = [f for f in result.findings if f.code in ONE_TIME_COSTS and not result.steps]
    return findings if sum(f.share or 0 for f in findings) >= _MIN_ONE_TIME_SHARE else []


def _format_one_time_costs(findings: list[Finding]) -> str:
    codes, share = {f.code for f in findings}, sum(f.share or 0 for f in findings)
    *others, last = dict.fromkeys(label for code, label in ONE_TIME_COSTS.items() if code in codes)
    labels = f"{', '.join(others)} and {last}" if others else last
    return f"{format_share(share)} of that time is {labels}."


def _format_verdict(result: Review, opening: str) -> str:
    """Return the headline; a comparison or an untraced step time replaces `opening`."""
    if result.comparison:
        return compare.format_headline(result.comparison)
    if result.untraced and _has_whole_steps(result):
        subject = "A step" if _get_step_noun(result) == "step" else "The mean iteration"
        duration = format_estimate(result.untraced)
        if result.untraced_is_given:
            duration = format_time(result.untraced.expected_ns)
        ending = ", as measured." if result.untraced_is_measured else "."
        opening = f"{subject} takes {duration} without the profiler{ending}"
    if not _is_timeline_healthy(result):
        return f"{opening} {_format_advice(result) or _explain_missing_advice(result)}"
    if result.unjudged:
        share = format_share(result.unjudged.share)
        return f"{opening} The GPU is kept busy, but {share} of its time could not be judged."
    subject = "job" if isinstance(result, JobReview) else "profile"
    return f"{opening} The {subject} is healthy: no change that was checked would gain 5%."


def _format_advice(result: Review) -> str:
    """Return where the plan should bring the step, and the risks. It is empty without either."""
    planned = [stage.finding for stage in result.plan]
    risks = [f for f in result.findings if f.is_risk and f not in planned]
    sentences = []
    if (planned or risks) and (one_time_costs := _find_one_time_costs(result)):
        sentences.append(_format_one_time_costs(one_time_costs))
    if planned[1:] and planned[0].code in SUMMARY_CODES:
        sentences.append(f"{planned[0].title}.")
    if planned:
        count = _STAGE_COUNT_LABELS[min(len(planned), len(_STAGE_COUNT_LABELS)) - 1]
        subject = count if planned[1:] else f"{planned[0].title}: one change"
        verb = "could" if any(finding.best_case for finding in planned) else "should"
        outcome = f"it to {format_estimate(result.plan[-1].untraced)}"
        if result.comparison or not result.has_steps:
            target = "a step" if result.has_steps else "the window"
            outcome = (
                f"{target} to {format_estimate(result.plan[-1].untraced)} without the profiler"
            )
        sentences.append(f"{subject} {verb} bring {outcome}.")
    return " ".join([*sentences, *(f"{finding.title}." for finding in risks)])


def _explain_missing_advice(result: Review) -> str:
    """An empty plan does not imply `healthy`, so say what the profile lacks or leaves open."""
    idle_share = 1 - result.busy_ns / max(_get_untraced_ns(result), 1)
    is_idle = idle_share > 1 - _MIN_HEALTHY_BUSY_SHARE and not isinstance(result, JobReview)
    gain = "would gain 5%"
    if _has_possible_gain(result) or isinstance(result, JobReview):
        gain = "is sure to gain 5%"
    if _has_lost_records(result):
        text = "GPU records are missing, so the profile cannot say what to change."
    elif one_time_costs := _find_one_time_costs(result):
        loads_code = any(finding.code in _CODE_LOADING for finding in one_time_costs)
        next_step = "record after a warm-up" if loads_code else "use --window gpu"
        text = f"{_format_one_time_costs(one_time_costs)} To analyze only the rest, {next_step}."
    elif _has_warning(result, "graphs_hide_kernels"):
        text = "CUDA graphs hide their kernels, so the profile cannot say what to change in them."
    elif _has_warning(result, "serialized_kernels"):
        text = "The profiler ran the kernels one by one, so the timeline cannot say what to change."
    elif is_idle and _has_warning(result, "unmatched_launches"):
        text = "Launch calls are missing, so the profile cannot say why the GPU was idle."
    elif is_idle:
        idle = format_share(idle_share)
        text = f"The GPU is idle for {idle} of it, but no change that was checked {gain}."
    else:
        text = f"No change that was checked {gain}."
    if loss := _find_loss_outside_steps(result):
        text += f" {loss.title}, takes {format_share(loss.share or 0)} of the window."
    return text


def _list_notes(result: Review) -> Iterator[str]:
    """Yield the paragraphs under the verdict."""
    if result.comparison:
        yield f"{compare.format_verdict(result.comparison)} {_format_advice(result)}".strip()
        yield from (w.message for w in result.warnings if w.code == WARN_PROFILER_COST.code)
    if (traced_ns := result.traced_step_ns) and _has_whole_steps(result) and result.untraced:
        noun, steps = _get_step_noun(result), result.steps
        measured = f"Measured under the profiler, the mean {noun} takes {format_time(traced_ns)}"
        if result.serving:
            measured += f". {serving.format_summary(result.serving).removesuffix('.')}"
        elif steps and abs(traced_ns - steps.step_ns) > MIN_STAGE_GAIN * steps.step_ns:
            measured += f", and a typical one {format_time(steps.step_ns)}"
        yield f"{measured}. {_format_profiler_overhead(result, traced_ns)}"
    elif result.untraced and not result.plan and any(f.untraced for f in result.findings):
        yield f"Without the profiler, the window takes {format_estimate(result.untraced)}."
    if (work := result.unjudged) and not result.plan and not _has_lost_records(result):
        yield (
            f"Not judged: {work.what}, with {format_share(work.share)} of the GPU's time. The "
            f"largest is “{work.largest}”. {work.how}"
        )


def _format_profiler_overhead(result: Review, traced_ns: int) -> str:
    added_ns = traced_ns - _get_untraced_ns(result)
    source = "the measured step" if result.untraced_is_measured else "the step that you gave"
    if result.untraced_is_given and -added_ns > MIN_STAGE_GAIN * traced_ns:
        return (
            f"{source.capitalize()} is {format_time(-added_ns)} longer. The profile does not show "
            "that time, so every prediction keeps it."
        )
    if added_ns < _MIN_OVERHEAD_SHARE * traced_ns:
        return "The profiler's overhead is negligible."
    if result.untraced_is_given:
        return f"By {source}, the profiler added {format_time(added_ns)}."
    return (
        f"The profiler added an estimated {format_approximate_time(added_ns)}. If you know the "
        "real step, give it with --untraced-step."
    )


def _build_plan_chart(result: Review, untraced: Estimate) -> RangedBars:
    """Return one bar for the current step, and one after each stage of the plan."""
    rows = [("Current", untraced, result.today)]
    rows += [(f"{n}. {s.change}", s.untraced, s.by_class) for n, s in enumerate(result.plan, 1)]
    times = pd.DataFrame([by_class for *_, by_class in rows]).fillna(0)
    wholes = [max(estimate.expected_ns, 1) for _, estimate, _ in rows]
    # Streams that overlap can add up to more than the step.
    times = times.mul((wholes / times.sum(axis=1).clip(lower=1)).clip(upper=1), axis=0)
    large = times.columns[times.div(wholes, axis=0).max() >= _MIN_CLASS_SHARE]
    large = times[large].iloc[0].sort_values(ascending=False).index
    bars: list[RangedBar] = []
    idle = "Idle, or waiting for a rank" if result.of_a_job else "GPU idle"
    for (label, estimate, _), (_, class_times) in zip(rows, times.iterrows(), strict=True):
        parts = [Segment(CLASS_LABELS[name], class_times[name], name) for name in large]
        parts.append(Segment("Smaller GPU work", class_times.drop(large).sum(), "shutdown"))
        parts.append(Segment(idle, max(estimate.expected_ns - class_times.sum(), 0), "idle"))
        source: Literal["measured", "predicted"] | None
        source = ("predicted" if bars else "measured") if result.untraced_is_measured else None
        bars.append(RangedBar(label, parts, estimate, source=source))
    whole = "A step" if result.has_steps else "The window"
    whole = "An iteration" if _get_step_noun(result) == "iteration" else whole
    return RangedBars(
        f"{whole} without the profiler, as estimated, with each change on top of those before", bars
    )
