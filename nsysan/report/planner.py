"""The findings of a review, and its plan: the best optimization, then the best on top of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import cast

from nscommon.diagnostics import Finding
from nscommon.errors import skip_if_missing_data
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nsysan.analyses.events import findings as timers
from nsysan.analyses.idle import list_cause_findings
from nsysan.analyses.memory.analysis import Memory
from nsysan.analyses.memory.report import detect_memory_growth
from nsysan.analyses.ranks.analysis import _build_collective_finding, add_job_findings
from nsysan.analyses.ranks.reading import (
    RankReadOptions,
    collect_rank_events,
    find_job_replay_warnings,
    read_job,
)
from nsysan.analyses.runner import attach_findings, rank_findings
from nsysan.distributed.job import Job
from nsysan.distributed.job_replay import JobReplay, build_single_file_replay
from nsysan.distributed.rank_graph import RankGraphRequest
from nsysan.model.intervals import Intervals
from nsysan.model.serving.iterations import find_serving
from nsysan.model.view import View
from nsysan.model.windows import Window
from nsysan.optimizations.across_ranks import (
    STRAGGLER_OPTIMIZATION,
    RankProposals,
    build_job_baseline,
    collect_job_candidates,
    collect_rank_proposals,
    get_rank_proposals,
    predict_job_findings,
)
from nsysan.optimizations.candidates import (
    Candidate,
    collect_candidates,
    collect_edits,
    has_missing_records,
    predict_step_findings,
    select_optimization,
)
from nsysan.optimizations.idle_causes import (
    IDLE_TIME_ASSUMPTION,
    ONE_TIME_COSTS,
    UNFIXABLE_CAUSES,
    remove_idle_time,
)
from nsysan.optimizations.registry import Proposal, load_optimizations
from nsysan.optimizations.rules.overlap_copies import FEWER_BYTES_ASSUMPTION
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext, get_step_context
from nsysan.optimizations.waits import find_autotuning_kernels
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Edit, Save
from nsysan.replay.kernel_causes import KernelCauses, diagnose_step_kernels
from nsysan.replay.untraced import UntracedModel, build_untraced_model
from nsysan.report.analysis import JobReview, Review, Stage
from nsysan.report.health import UnassessedWork, find_drift_findings, find_unassessed_work
from nsysan.report.parts import FINDING_RULES

MIN_STAGE_GAIN = 0.05
_MIN_FIRST_BEST_CASE_GAIN, _MIN_LATER_BEST_CASE_GAIN = 0.1, 0.3
"""A fix that may not be achievable must gain more, especially on top of other estimates."""
_MAX_STAGE_COUNT = 6
"""Errors accumulate from stage to stage, so after these a new profile tells more."""
_MAX_CANDIDATE_COUNT = 14
_DISCOUNT_PER_EFFORT = 0.04
"""Between similar gains, the easier and safer optimization comes first."""
_TIE_RATIO = 1.1
"""Of two alternatives within this ratio, the plan takes the one that ends at the shorter step."""

StepPredictor = Callable[[Sequence[Sequence[Edit]]], list[int]]
"""Returns the untraced step time after each set of edits."""


def compute_ranking_gain(gain_ns: float, names: Sequence[str]) -> float:
    """Return the gain by which to rank the optimizations `names`, applied together."""
    effort = sum(load_optimizations()[name].effort for name in names)
    return gain_ns * (1 - _DISCOUNT_PER_EFFORT) ** effort


def build_plan(candidates: Sequence[Candidate], predict_steps: StepPredictor) -> list[Candidate]:
    """Return the stages in order. A straggler comes first, since other fixes would only mask it."""
    first = [
        o
        for o in candidates
        if o.optimization.name == STRAGGLER_OPTIMIZATION and o.proposal.code == "late_rank"
    ]
    if (
        first
        and predict_steps([collect_edits(first)])[0] > (1 - MIN_STAGE_GAIN) * predict_steps([()])[0]
    ):
        first = []
    alone = dict(
        zip(candidates, predict_steps([candidate.edits for candidate in candidates]), strict=True)
    )
    candidates = sorted(candidates, key=alone.__getitem__)[:_MAX_CANDIDATE_COUNT]
    stages, end_ns = _search_greedily(candidates, predict_steps, first)
    for stage in stages:
        if any(
            _is_exclusive(stage, other) and alone[other] <= _TIE_RATIO * alone.get(stage, 0)
            for other in candidates
        ):
            others, other_ns = _search_greedily(
                [each for each in candidates if each is not stage], predict_steps, first
            )
            if other_ns * _TIE_RATIO < end_ns:
                return others
    return stages


def _is_exclusive(one: Candidate, other: Candidate) -> bool:
    """Return whether `one`, or a prerequisite of it, is an alternative to `other`."""
    if any(_is_exclusive(need, other) for need in one.needs):
        return True
    return (
        one.optimization.name in other.optimization.instead_of
        or other.optimization.name in one.optimization.instead_of
    )


def _search_greedily(
    candidates: Sequence[Candidate], predict_steps: StepPredictor, first: Sequence[Candidate]
) -> tuple[list[Candidate], int]:
    """Extend `first` with the best next move until none gains enough. Return the stages and their
    step time.
    """
    stages = list(first)
    [now_ns] = predict_steps([collect_edits(first)])
    while len(stages) < _MAX_STAGE_COUNT:
        taken = {stage.proposal for stage in stages}
        remaining = [
            o
            for o in candidates
            if o.proposal not in taken and not any(_is_exclusive(o, s) for s in stages)
        ]
        lacking = {o: [need for need in o.needs if need.proposal not in taken] for o in remaining}
        ready = [candidate for candidate in remaining if not lacking[candidate]]
        singles = [[*lacking[candidate], candidate] for candidate in remaining]
        # Where host and GPU take as long as each other, only two changes together gain.
        pairs = [list(pair) for pair in combinations(ready, 2) if not _is_exclusive(*pair)]
        for moves in (singles, pairs):
            times = predict_steps([collect_edits([*stages, *move]) for move in moves])
            if moves is singles:
                # A prerequisite that gains by itself competes by itself.
                gaining = {
                    move[0].proposal
                    for move, time_ns in zip(moves, times, strict=True)
                    if not move[1:] and time_ns <= _get_max_remaining_share(move, stages) * now_ns
                }
                times = [
                    now_ns if any(need.proposal in gaining for need in move[:-1]) else time_ns
                    for move, time_ns in zip(moves, times, strict=True)
                ]
            acceptable = [
                index
                for index, move in enumerate(moves)
                if times[index] <= _get_max_remaining_share(move, stages) * now_ns
            ]
            if acceptable:
                scores = [
                    compute_ranking_gain(
                        now_ns - time_ns, [candidate.optimization.name for candidate in move]
                    )
                    for move, time_ns in zip(moves, times, strict=True)
                ]
                best = max(acceptable, key=scores.__getitem__)
                move, now_ns = moves[best], times[best]
                if moves is singles and move[1:]:
                    # What it needs may bring all of the gain.
                    [without_ns] = predict_steps([collect_edits([*stages, *move[:-1]])])
                    if now_ns > (1 - MIN_STAGE_GAIN) * without_ns:
                        move, now_ns = move[:-1], without_ns
                stages = stages + move
                break
        else:
            break
    return stages, now_ns


def _get_max_remaining_share(move: Sequence[Candidate], before: Sequence[Candidate]) -> float:
    """Return the largest share of the step that may remain after `move`."""
    of_a_best_case = _MIN_LATER_BEST_CASE_GAIN if before else _MIN_FIRST_BEST_CASE_GAIN
    return 1 - sum(of_a_best_case if o.proposal.best_case else MIN_STAGE_GAIN for o in move)


_LATE_GAIN_NOTE = "It gains little alone, but matters once the rest of the plan is applied."
_SINGLE_RANK_WARNINGS = ("waits_for_other_ranks", "steps_of_one_process")
"""Warnings that do not hold for a replay of all ranks."""
MIN_OUTSIDE_SHARE = 0.2
"""Idle time outside the steps is reported from this share of the window."""


def add_recommendations(
    view: View,
    review: Review,
    untraced_ns: int | None = None,
    rank_request: RankGraphRequest | None = None,
    details: bool = True,
) -> Review:
    """Return `review` with its findings and plan.

    `untraced_ns` is the step time that the user measured without a profiler. `rank_request` is the
    request with which the file's ranks were read.
    """
    report_progress("Predicting what each change would gain")
    rules = dict(FINDING_RULES)
    if not details and review.idle and review.utilization and get_step_context(view).is_sequential:
        del rules["idle"]  # The plan replaces these findings on the first screen.
    parts = {
        name: part and attach_findings(view, part, rules.get(name))
        for name, part in review.parts.items()
    }
    review = replace(review, parts=parts)
    if not (review.idle and review.utilization):
        return review
    memory, job = review.part(Memory), review.part(Job)
    growth = next(iter(memory.findings), None) if memory else None
    step = get_step_context(view).with_inputs(review.part(KernelCauses), growth)
    run = build_single_file_replay(view, job, rank_request) if job and rank_request else None
    if run and run.has_steps:
        known = {warning.code for warning in review.warnings}
        job_warnings = [
            warning for warning in find_job_replay_warnings(run) if warning.code not in known
        ]
        warnings = [
            w for w in (*review.warnings, *job_warnings) if w.code not in _SINGLE_RANK_WARNINGS
        ]
        review = add_distributed_plan(replace(review, warnings=tuple(warnings)), run, untraced_ns)
    else:
        base, candidates = (
            build_untraced_model(view, untraced_ns),
            list(_collect_review_candidates(step, review)),
        )
        review = add_plan(
            review,
            base,
            candidates,
            predict_step_findings(step, candidates, base),
            step.replay.sum_time_by_class,
        )
        review = replace(review, unjudged=find_unassessed_work(step))
    return replace(review, findings=(*review.findings, *_find_other_findings(step, review)))


def add_distributed_plan[R: Review](review: R, run: JobReplay, untraced_ns: int | None) -> R:
    """Return a copy of `review` with the plan predicted from the job's joint replay."""
    ranks, base = get_rank_proposals(run).values(), build_job_baseline(run, untraced_ns)
    # Missing records leave the collectives that are there, and so a late rank.
    candidates = collect_job_candidates(
        run, [STRAGGLER_OPTIMIZATION] if any(rank.lacks_records for rank in ranks) else None
    )
    review = add_plan(
        review,
        base,
        candidates,
        predict_job_findings(run, candidates, base),
        run.sum_time_by_class,
    )
    parts = (cast(UnassessedWork, rank.extra) for rank in ranks if rank.extra)
    largest = max(parts, key=lambda part: part.share, default=None)
    return replace(review, unjudged=largest, of_a_job=True)


def add_plan[R: Review](
    review: R,
    base: UntracedModel,
    candidates: Sequence[Candidate],
    predicted: Iterable[Finding],
    by_class: Callable[[Sequence[Edit]], Mapping[str, float]],
) -> R:
    """Return a copy of `review` with a cumulative plan, and `predicted` as its findings."""
    stages, untraced = build_plan(candidates, base.predict_expected), base.untraced
    by_proposal = {o.proposal: f for o, f in zip(candidates, predicted, strict=True)}
    for stage in stages:
        if (
            _get_gain_ns(finding := by_proposal[stage.proposal], untraced.expected_ns)
            < MIN_GAIN_SHARE * untraced.expected_ns
        ):
            by_proposal[stage.proposal] = replace(
                finding, evidence=f"{finding.evidence} {_LATE_GAIN_NOTE}"
            )
    planned = [by_proposal[stage.proposal] for stage in stages]
    so_far = [collect_edits(stages[: count + 1]) for count in range(len(stages))]
    return replace(
        review,
        findings=tuple(_sort_findings(list(by_proposal.values()), planned, untraced.expected_ns)),
        untraced=untraced,
        untraced_is_given=base.given_ns is not None,
        untraced_is_measured=base.is_measured,
        today=by_class(()),
        plan=tuple(
            Stage(finding, after, by_class(edits))
            for finding, after, edits in zip(
                planned, base.predict_estimates(so_far), so_far, strict=True
            )
        ),
    )


def _collect_review_candidates(step: StepContext, review: Review) -> Iterator[Candidate]:
    """Yield the rules' candidates, then fixable idle findings that name no change."""
    job = review.part(Job)
    for candidate in collect_candidates(step):
        # Beside the other ranks, the job's own findings tell waiting from transfer.
        if not (
            job and len(job.collectives) and candidate.optimization.name == "overlap_communication"
        ):
            yield candidate
    if review.idle and not step.is_sequential and not has_missing_records(step.view):
        yield from (
            _convert_idle_finding(step, f)
            for f in review.idle.findings
            if f.code not in UNFIXABLE_CAUSES and not f.change
        )


def _convert_idle_finding(step: StepContext, idle: Finding) -> Candidate:
    """Make a candidate of an idle-time finding. With no loop to replay, its idle time is
    its gain.
    """
    optimization = (
        select_optimization(step.view, idle.code) or load_optimizations()["less_idle_time"]
    )

    time_ns = (idle.at_stake_ns or 0) / step.replay.repeats
    edits, assumption = remove_idle_time(step, time_ns), IDLE_TIME_ASSUMPTION
    if idle.code == "transfers":
        edits, assumption = [Save(time_ns * (1 - get_cost("fewer_bytes")))], FEWER_BYTES_ASSUMPTION
    proposal = Proposal(
        idle.title,
        idle.evidence,
        edits,
        assumption,
        subject=idle.subject or idle.code,
        values={"advice": idle.next_step},
        code=idle.code,
        best_case=True,
    )
    return Candidate(optimization, proposal)


def _get_gain_ns(finding: Finding, now_ns: int) -> int:
    """Return `now_ns` minus the finding's predicted time, or 0 if it has no prediction."""
    return now_ns - finding.untraced.expected_ns if finding.untraced else 0


def _sort_findings(
    predicted: Sequence[Finding], planned: Sequence[Finding], now_ns: int
) -> list[Finding]:
    """Sort by discounted untraced gain, with no finding before a prerequisite that itself gains."""
    gains = {id(finding): _get_gain_ns(finding, now_ns) for finding in predicted}

    def get_marginal_gain_ns(finding: Finding) -> int:
        needed = (gains[id(other)] for other in predicted if other.change in finding.needs)
        return gains[id(finding)] - max([0, *needed])

    gaining = [f for f in predicted if get_marginal_gain_ns(f) >= MIN_GAIN_SHARE * now_ns]
    # Of two alternatives that gain alike, the one in the plan comes first.
    tied = [
        f for f in planned[:1] if f in gaining and load_optimizations()[f.change or ""].instead_of
    ]
    tied += [finding for finding in planned[:1] if finding.code == "late_rank"]

    def get_sort_key(finding: Finding) -> tuple[bool, float, bool]:
        gain_ns = min(
            compute_ranking_gain(gains[id(f)], [*f.needs, f.change or ""])
            for f in (finding, *(f for f in gaining if f.change in finding.needs))
        )
        return finding not in tied, -gain_ns, bool(finding.needs)

    return sorted(
        (f for f in predicted if f in gaining or f in planned or f.is_risk), key=get_sort_key
    )


def _find_other_findings(step: StepContext, review: Review) -> Iterator[Finding]:
    """Yield the findings that shorten no step, such as start-up time or a drift."""
    view, run, job = step.view, step.replay, review.part(Job)
    findings: list[Finding] = []
    if step.is_sequential:
        outside = view.window.intervals - Intervals.from_frame(run.loop.counted)
        server = find_serving(view)
        findings += _find_idle_time_outside_steps(
            view, outside - server.waits if server else outside
        )
    elif review.idle:
        findings += (
            finding for finding in review.idle.findings if finding.code in UNFIXABLE_CAUSES
        )
    if job and len(job.collectives) and not job.stragglers:
        findings += rank_findings([_build_collective_finding(job)], view.window.duration_ns)
    findings = [] if has_missing_records(view) else [*findings, *find_drift_findings(view)]
    findings += review.comparison.findings if review.comparison else ()
    if review.events and len(review.events.pairs) and not find_autotuning_kernels(step).any():
        findings += timers.find_review_findings(view, review.events)
    for finding in sorted(findings, key=lambda finding: -(finding.at_stake_ns or 0)):
        yield replace(finding, predicted_step_ns=run.measured_ns if run.has_steps else None)


def _find_idle_time_outside_steps(view: View, outside: Intervals) -> Iterator[Finding]:
    """Yield idle findings in `outside` that reach `MIN_OUTSIDE_SHARE` of the window."""
    whole_ns = view.window.duration_ns
    if outside.total >= MIN_OUTSIDE_SHARE * whole_ns:
        for finding in list_cause_findings(view.with_window(Window("outside", "", outside))):
            if (share := (finding.at_stake_ns or 0) / whole_ns) >= MIN_OUTSIDE_SHARE:
                evidence = f"{finding.evidence} This lies outside the analyzed steps."
                title = finding.title + ", outside the steps" * (finding.code not in ONE_TIME_COSTS)
                yield replace(finding, title=title, evidence=evidence, share=share)


def collect_review_proposals(view: View, counters: Profile | None = None) -> RankProposals:
    """Return what a review needs from one rank."""

    def prepare_step(view: View) -> StepContext:
        causes = None
        with skip_if_missing_data("kernel_causes"):
            causes = diagnose_step_kernels(view, counters=counters) if counters else None
        return get_step_context(view).with_inputs(causes, detect_memory_growth(view))

    return collect_rank_proposals(
        view, None, partial(find_unassessed_work, in_a_job=True), prepare=prepare_step
    )


def build_job_review(
    paths: Sequence[str], reading: RankReadOptions, given_ns: int | None, details: bool
) -> JobReview:
    """Review a job's ranks, with a plan only if they can be replayed together."""
    ranks, outcomes, run = read_job(
        paths, replace(reading, explain_idle=True), collect_review_proposals
    )
    ranks = add_job_findings(ranks, outcomes, ())
    review = JobReview({"ranks": ranks}, ranks.warnings, ranks.findings)
    if run is None:
        return review
    review = replace(
        review,
        warnings=(*ranks.warnings, *find_job_replay_warnings(run)),
        measured_ns=run.measured_ns if run.has_steps else None,
        displayed_rank=collect_rank_events(run, reading) if details else None,
    )
    review = add_distributed_plan(review, run, given_ns)
    return replace(review, findings=(*review.findings, *_find_window_findings(review, run)))


def _find_window_findings(review: JobReview, run: JobReplay) -> Iterator[Finding]:
    """Yield the findings about the ranks' whole windows that no optimization covers."""
    outside = 1 - run.measured_ns * run.repeats / review.ranks.ranks["window_ns"].mean()
    reported_codes = {finding.code for finding in review.findings}
    for finding in review.ranks.findings:
        is_outside = MIN_OUTSIDE_SHARE <= (finding.share or 0) <= outside
        if finding.code not in reported_codes and (is_outside or not run.job.stragglers):
            yield finding
