"""Collects the rules' proposals, and turns them into findings with predicted times."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from nscommon.caching import memoize
from nscommon.diagnostics import Finding, Highlight, Location
from nscommon.kernels import Framework
from nsysan.distributed.job_replay import JobReplay
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.kernel_classes import identify_framework
from nsysan.model.lost_records import find_lost_records
from nsysan.model.serving.iterations import find_serving
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View
from nsysan.optimizations.matmuls import label_unfused_attention
from nsysan.optimizations.registry import (
    JAX,
    PLAIN,
    TF,
    Fix,
    NotApplicableError,
    Optimization,
    Proposal,
    load_optimizations,
)
from nsysan.optimizations.roofline import compute_floor
from nsysan.optimizations.step import (
    MIN_GAIN_SHARE,
    StepContext,
    TrainingFramework,
    detect_training_framework,
    get_step_context,
)
from nsysan.replay.edits import (
    DropStaging,
    DropWaits,
    Edit,
    EstimateBound,
    LaunchAsGraph,
    Merge,
    OnRanks,
    Scale,
    ScaleHost,
    SkipSteps,
)
from nsysan.replay.predictor import Predictor
from nsysan.replay.simulation import Replay
from nsysan.replay.untraced import UntracedModel, build_untraced_model

_MAX_LOST_SHARE = 0.1
_OPTIMIZATION_BY_CODE = {
    "launch_bound": "cuda_graph",
    "allocation": "keep_memory",
    "pageable_copies": "pin_memory",
    "memory_growth": "free_memory",
}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A proposal with its optimization, and the candidates that must be applied first."""

    optimization: Optimization
    proposal: Proposal
    needs: tuple["Candidate", ...] = ()

    @property
    def edits(self) -> list[Edit]:
        return collect_edits([self])


def collect_edits(candidates: Iterable[Candidate]) -> list[Edit]:
    """Return the edits of `candidates` and of their prerequisites, without duplicates."""
    together = (each.proposal for candidate in candidates for each in (*candidate.needs, candidate))
    return [edit for proposal in dict.fromkeys(together) for edit in proposal.edits]


@dataclass(frozen=True)
class Program:
    """The facts about the profiled program that select a fix and its location."""

    framework: Framework | None
    training_framework: TrainingFramework | None
    locations: Mapping[str, Location]

    @property
    def framework_name(self) -> str | None:
        """The value of `Finding.framework`."""
        return None if self.training_framework in (None, PLAIN) else str(self.training_framework)


def describe_program(view: View) -> Program:
    """Return the profile's framework, training framework and recorded locations."""
    profile = view.profile
    training_framework = PLAIN if find_serving(view) else detect_training_framework(profile)
    locations = dict(profile.recording.locations) if profile.recording else {}
    return Program(identify_framework(profile), training_framework, locations)


@memoize
def has_missing_records(view: View) -> bool:
    """Return True if so many GPU records are missing that no prediction would hold."""
    if any(warning.code == "unprocessed_records" for warning in view.scope.warnings):
        return True
    loop = find_loop(view)
    times = Intervals.from_frame(loop.counted) if loop else view.window.intervals
    return (
        find_lost_records(view.profile).get_intervals(view.gpus) & times
    ).total > _MAX_LOST_SHARE * times.total


def require_editable_code(step: StepContext, optimization: Optimization) -> None:
    """Raise NotApplicableError if the fix would need an edit of a serving engine's own code."""
    if not optimization.for_engines and (server := find_serving(step.view)) and server.engine:
        raise NotApplicableError("it requires editing the engine's source code")


@memoize
def _detect_with_floors(step: StepContext, name: str) -> list[Proposal]:
    """Return the proposals of a rule, each with the physical floor of the operations it
    shortens."""
    proposals = []
    for proposal in load_optimizations()[name].detect(step):
        masks = [np.asarray(edit.mask, bool) for edit in proposal.edits if isinstance(edit, Scale)]
        if masks and not proposal.reduces_work:
            is_attention = label_unfused_attention(step) != NONE
            is_scaled = np.asarray(np.any(masks, axis=0), bool)
            floor = compute_floor(step, is_scaled, is_fusible=is_attention)
            proposal = replace(proposal, edits=[*proposal.edits, floor])
        proposals.append(proposal)
    return proposals


def find_candidates(step: StepContext, name: str) -> list[Candidate]:
    """Return the candidates of the optimization `name`.

    Raises:
        NotApplicableError: If its symptom is present, but it cannot be applied.
    """
    optimization, candidates = load_optimizations()[name], []
    require_editable_code(step, optimization)
    for cause in load_optimizations().values():
        if name in cause.explains and collect_candidates(step, [cause.name]):
            raise NotApplicableError(f"{cause.name} removes the cause")
    for proposal in _detect_with_floors(step, name) if len(step.operations) else ():
        needs = [collect_candidates(step, [needed]) for needed in proposal.needs]
        if not all(needs):
            raise NotApplicableError(
                f"it needs {' and '.join(proposal.needs)} first, which does not apply"
            )
        candidates.append(
            Candidate(optimization, proposal, tuple(each for group in needs for each in group))
        )
    return candidates


def collect_candidates(step: StepContext, names: Iterable[str] | None = None) -> list[Candidate]:
    """Return the candidates of the optimizations `names`, or of all, skipping inapplicable ones."""
    candidates: list[Candidate] = []
    for name in (
        () if has_missing_records(step.view) else load_optimizations() if names is None else names
    ):
        with suppress(NotApplicableError):
            candidates += find_candidates(step, name)
    return candidates


def predict_step_findings(
    step: StepContext, candidates: Sequence[Candidate], base: UntracedModel
) -> Iterator[Finding]:
    program = describe_program(step.view)
    return predict_findings(candidates, base, step.view.window.duration_ns, program)


def predict_findings(
    candidates: Sequence[Candidate], base: UntracedModel, window_ns: int, program: Program
) -> Iterator[Finding]:
    """Yield a finding for each candidate, with its traced gain and its untraced estimate."""
    run, ends = base.run, (EstimateBound.LIKELY, EstimateBound.IDEAL)
    traced = iter(
        run.predict_each([(candidate.edits, end) for candidate in candidates for end in ends])
    )
    for candidate, untraced in zip(
        candidates, base.predict_estimates([o.edits for o in candidates]), strict=True
    ):
        optimization, proposal = candidate.optimization, candidate.proposal
        gain_ns, max_gain_ns = (max(run.measured_ns - next(traced), 0) for _ in ends)
        at_stake_ns = min(max(gain_ns, max_gain_ns) * run.repeats, window_ns)
        fix = optimization.select_fix(
            program.framework, program.training_framework, proposal.when, proposal.values
        )
        yield Finding(
            proposal.code or optimization.code,
            proposal.title,
            proposal.evidence,
            str(fix),
            at_stake_ns,
            at_stake_ns / window_ns,
            proposal.call_site.subject or proposal.subject or None,
            line=fix.line,
            gain_ns=gain_ns,
            predicted_step_ns=run.measured_ns - gain_ns if run.has_steps else None,
            predicted_window_ns=None if run.has_steps else run.measured_ns - gain_ns,
            assumption=proposal.assumption,
            best_case=bool(proposal.best_case),
            is_risk=proposal.is_risk,
            change=optimization.name,
            untraced=untraced,
            needs=proposal.needs,
            location=program.locations.get(fix.location or "", proposal.call_site.location),
            framework=program.framework_name,
            risk=optimization.risk.format(**proposal.values),
            highlight=_find_highlight(run, proposal.edits),
        )


def _find_highlight(run: Predictor, edits: Sequence[Edit]) -> Highlight | None:
    """Return the operations or the host intervals of the first edit that selects any.

    In a job, they are those of the rank whose timeline the page shows.
    """
    shows_host = True
    if isinstance(run, JobReplay):
        # The page of a file with several ranks shows its main process, which may be another.
        index, shows_host = run.displayed_index, run.job.ranks["input"].is_unique
        graph, steps = run.ranks[index].graph, run.ranks[index].steps[:0]
        edits = [e for on in edits if isinstance(on, OnRanks) for e in on.edits.get(index, ())]
        ends = graph.times[graph.operations]
        starts = ends - graph.durations[graph.operations]
    else:
        steps = cast(Replay, run).loop.steps
        starts, ends = get_bounds(cast(Replay, run).operations)
    for edit in edits:
        match edit:
            case Scale() | Merge() | DropStaging() if np.any(edit.mask):
                mask = np.asarray(edit.mask, bool)
                return Highlight(starts[mask], ends[mask])
            case ScaleHost() | DropWaits() | LaunchAsGraph():
                parts = [edit.times] if isinstance(edit.times, Intervals) else edit.times.values()
                if shows_host and len(times := Intervals.union_all(parts)):
                    return Highlight((), (), times.starts, times.ends)
            case SkipSteps():
                return Highlight((), (), *get_bounds(steps[steps.index.isin(np.ravel(edit.steps))]))
    return None


@memoize
def find_gainful_findings(view: View, *names: str) -> list[Finding]:
    """Return the findings of the optimizations `names` that gain at least `MIN_GAIN_SHARE`."""
    step = get_step_context(view)
    if not (candidates := collect_candidates(step, names)):
        return []
    min_gain_ns = MIN_GAIN_SHARE * step.replay.measured_ns
    findings = predict_step_findings(step, candidates, build_untraced_model(view))
    return [each for each in findings if each.is_risk or (each.gain_ns or 0) >= min_gain_ns]


def merge_optimization_findings(
    view: View, measured: Iterable[Finding], *names: str
) -> Iterator[Finding]:
    """Yield the findings of the optimizations `names`, then those of `measured` with other
    codes.
    """
    predicted = find_gainful_findings(view, *names) if names and find_loop(view) else []
    yield from predicted
    for finding in measured:
        if any(finding.code == other.code for other in predicted):
            continue
        if optimization := select_optimization(view, finding.code):
            fix = _select_fix(view, optimization, in_loop=bool(names and find_loop(view)))
            finding = replace(finding, next_step=str(fix), fix=str(fix), line=fix.line)
        yield finding


def select_optimization(view: View, code: str) -> Optimization | None:
    """Return the optimization that fixes another analysis's finding with `code`, if one does."""
    name = _OPTIMIZATION_BY_CODE.get(code)
    if name == "cuda_graph" and describe_program(view).framework in (JAX, TF):
        name = "compile"
    return load_optimizations()[name] if name else None


def _select_fix(view: View, optimization: Optimization, *, in_loop: bool) -> Fix:
    """Return the fix for the program's framework, or why it does not apply in the loop."""
    try:
        if in_loop:
            find_candidates(get_step_context(view), optimization.name)
    except NotApplicableError as reason:
        name = optimization.name
        return Fix(f"The change {name} does not apply, because {reason}. See nsysan report.")
    program = describe_program(view)
    return optimization.select_fix(program.framework, program.training_framework)
