"""Prediction of the step time after user-specified changes, by replay on one rank or a
whole job.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Estimate, Finding, register_warning_code
from nscommon.errors import MissingData, ProfileError, UsageError
from nscommon.kernels import KernelClass, shorten_kernel_name
from nscommon.kernels.signature import extract_function_name
from nscommon.patterns import find_matching_kernels, format_suggestions, matches_pattern
from nscommon.result import Result
from nsysan.analyses.memory.report import detect_memory_growth
from nsysan.analyses.ranks.reading import JobScope, ReplaySource
from nsysan.analyses.step_events import StepEvents
from nsysan.distributed.job_replay import JobReplay
from nsysan.model.host.nvtx import get_nvtx_ranges, match_ranges
from nsysan.model.intervals import Intervals, Mask, get_bounds, iter_groups
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.scope import Scope
from nsysan.model.view import View, get_operations
from nsysan.optimizations.across_ranks import (
    RankProposals,
    build_job_baseline,
    collect_rank_proposals,
    find_job_candidates,
    get_rank_proposals,
    predict_job_findings,
)
from nsysan.optimizations.candidates import Candidate as Proposed
from nsysan.optimizations.candidates import (
    collect_edits,
    find_candidates,
    has_missing_records,
    predict_step_findings,
)
from nsysan.optimizations.registry import NotApplicableError, load_optimizations
from nsysan.optimizations.step import StepContext, get_step_context
from nsysan.replay.edits import (
    DropWaits,
    Edit,
    EstimateBound,
    LaunchAsGraph,
    OnRanks,
    Scale,
    ScaleHost,
)
from nsysan.replay.simulation import Replay
from nsysan.replay.sites import find_pauses
from nsysan.replay.untraced import UntracedModel, build_untraced_model

MAX_FACTOR = 1000

_WARN_CHANGE_NOT_REPLAYED = register_warning_code(
    "change_not_replayed", "A pattern matches only work outside the replayed steps.", decisive=True
)


class EditOption(StrEnum):
    """The command-line option that requests an edit."""

    KERNEL = "kernel"
    CLASS = "class"
    RANGE = "range"
    NO_SYNC = "no-sync"
    GRAPH = "graph"
    CHANGE = "change"


@dataclass(frozen=True)
class RequestedEdit:
    option: EditOption
    pattern: str
    factor: float | None = None


@dataclass(frozen=True, repr=False)
class WhatIf(Result):
    """Times are means per step, and estimates. Where nothing repeats, they are the window's."""

    scope: Scope
    step_count: int | None
    sampled_steps: int | None
    """The number of replayed steps, if that is not all of them."""
    before_step_ns: int
    after_step_ns: int
    untraced_before: Estimate
    untraced: Estimate
    """The estimated step time without a profiler, after the changes."""
    declined: Mapping[str, str]
    """For each named optimization that does not apply, the reason."""
    changes: pd.DataFrame
    """`option`, `pattern`, `factor`, how many names `matched`, and the step `alone_step_ns`."""
    parts: pd.DataFrame
    """The critical path: `kind`, `name`, `before_ns` and `after_ns`."""
    step_times: pd.DataFrame = field(compare=False)
    step_events: Sequence[StepEvents] = field(compare=False)
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()
    """The findings of the optimizations that `changes` names."""
    job: JobScope | None = None
    rank: int | None = None
    """In a job, the one rank that is changed. The parts then also have a `rank`."""


@dataclass(frozen=True)
class ResolvedEdit:
    """The replay edits for one `RequestedEdit`, and how many names it matched."""

    edits: Sequence[Edit]
    names: int
    is_replayed: bool = True
    findings: Sequence[Finding] = ()
    declined: str = ""


def validate_requests(requests: Sequence[RequestedEdit]) -> None:
    """Raise `UsageError` for a request that is invalid for any profile."""
    for request in requests:
        if not 0 <= (request.factor or 0) <= MAX_FACTOR:
            raise UsageError(
                f"--{request.option}",
                f"{request.factor} is not a factor from 0 to {MAX_FACTOR}",
                "A factor multiplies time: 0.5 halves it, and 0 removes it.",
            )
    names = {request.pattern for request in requests if request.option is EditOption.CHANGE}
    for name in sorted(names):
        if name not in load_optimizations():
            raise UsageError(
                "--change",
                f"{name!r} is not a known change",
                f"Choose from: {', '.join(load_optimizations())}.",
            )
        for other in names.intersection(load_optimizations()[name].instead_of):
            raise UsageError(
                "--change", f"{name} and {other} exclude each other", "Pass only one of them."
            )


def predict_changes(
    source: ReplaySource, requests: Sequence[RequestedEdit], *, details: bool
) -> WhatIf:
    """Replay `requests` together and each alone, and return the predicted step times."""
    run, rank = source.run, None
    if isinstance(run, JobReplay):
        base = build_job_baseline(run)
        resolved = [_resolve_job_request(run, source.rank_index, item, base) for item in requests]
        if source.rank_index is not None:
            rank = int(run.job.ranks["rank"].iloc[source.rank_index])
    else:
        resolved = [_resolve_request(run, request) for request in requests]
        base = build_untraced_model(run.view)
    edits = list(dict.fromkeys(edit for item in resolved for edit in item.edits))
    pairs = list(zip(requests, resolved, strict=True))
    cases = [edits, *(item.edits for item in resolved)]
    after_ns, *alone = run.predict_each([(case, EstimateBound.LIKELY) for case in cases])
    rows = [
        (request.option.value, request.pattern, request.factor, item.names)
        for request, item in pairs
    ]
    table = pd.DataFrame(rows, columns=["option", "pattern", "factor", "matched"])
    before, after = base.untraced, base.predict_estimates([edits])[0] if edits else base.untraced
    path_before = source.sum_path(source.trace_path(), run.measured_ns)
    path_after = source.sum_path(source.trace_path(edits), after_ns)
    return WhatIf(
        source.scope,
        run.step_count,
        run.sampled,
        run.measured_ns,
        after_ns,
        before,
        after,
        {request.pattern: item.declined for request, item in pairs if item.declined},
        table.assign(alone_step_ns=alone),
        _join_path_parts(path_before, path_after),
        source.build_step_table(edits),
        source.collect_step_events() if details else (),
        (*source.warnings, *_find_unreplayed_warnings(requests, resolved)),
        tuple(finding for item in resolved for finding in item.findings),
        source.job_scope,
        rank,
    )


def _join_path_parts(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Outer-join two critical paths as `before_ns` and `after_ns`, filling with zero."""
    keys = [key for key in ("rank", "kind", "name") if key in before]
    times = {"before_ns": before.set_index(keys)["ns"], "after_ns": after.set_index(keys)["ns"]}
    parts = pd.DataFrame(times).fillna(0).astype(int)
    return parts.sort_values(["after_ns", "before_ns"], ascending=False).reset_index()


def _resolve_optimization(
    name: str,
    propose: Callable[[], Sequence[Proposed]],
    predict: Callable[[Sequence[Proposed]], Iterable[Finding]],
    *,
    lacks_records: bool,
) -> ResolvedEdit:
    """Return the edits of optimization `name`, or no edits and why it was declined."""
    if lacks_records:
        return ResolvedEdit(
            (), 0, declined="GPU records are missing, so a prediction would be unreliable"
        )
    try:
        options = propose()
    except NotApplicableError as reason:
        return ResolvedEdit((), 0, declined=str(reason))
    if not options:
        sign = load_optimizations()[name].symptom.removesuffix(".")
        return ResolvedEdit((), 0, declined=f"the profile does not show its symptom: “{sign}”")
    return ResolvedEdit(collect_edits(options), len(options), findings=list(predict(options)))


def _resolve_request(run: Replay, request: RequestedEdit) -> ResolvedEdit:
    """Translate a what-if option into replay edits for a single profile."""
    if request.option is EditOption.CHANGE:
        step = get_step_context(run.view).with_inputs(growth=detect_memory_growth(run.view))
        return _resolve_optimization(
            request.pattern,
            lambda: find_candidates(step, request.pattern),
            lambda options: predict_step_findings(step, options, build_untraced_model(run.view)),
            lacks_records=has_missing_records(run.view),
        )
    if request.option in (EditOption.KERNEL, EditOption.CLASS):
        names, mask = _match_operations(run, request)
        return ResolvedEdit(
            [Scale(mask, request.factor or 0, is_hypothetical=True)], names, bool(mask.any())
        )
    ranges = _match_ranges(run.view, request.pattern)
    times = {
        thread: Intervals.from_frame(ranges, rows)
        for thread, rows in iter_groups(ranges["thread"].to_numpy())
    }
    edit: Edit = ScaleHost(times, request.factor or 0)
    if request.option is EditOption.NO_SYNC:
        edit = DropWaits(times)
    elif request.option is EditOption.GRAPH:
        # A graph replaces the launch calls, and none of the host's other work.
        other_work = Intervals.from_frame(find_pauses(run.view))
        edit = LaunchAsGraph(
            {thread: intervals - other_work for thread, intervals in times.items()}
        )
    host = run.host[run.host["thread"].isin(list(times)) & (run.host["weight"] > 0)]
    return ResolvedEdit(
        [edit],
        ranges["series"].nunique(),
        bool(Intervals.from_frame(ranges).measure_overlap(*get_bounds(host)).any()),
    )


def _match_operations(run: Replay, request: RequestedEdit) -> tuple[int, Mask]:
    """Return the number of matching kernel names, and a mask of the replayed operations."""
    profile, work = run.view.profile, get_operations(run.view)
    times = (work["end_ns"] - work["start_ns"]).groupby(work["name"], observed=True).sum()
    names = list(times.sort_values(ascending=False).index)
    if request.option is EditOption.CLASS:
        classes = classify_operations(profile, work)
        matching_names = work["name"][classes == request.pattern].unique().tolist()
        present = ", ".join(c for c in KernelClass if c in set(classes.unique()))
        problem, next_step = (
            f"no kernel is of the class {request.pattern!r}",
            f"Its classes are: {present}.",
        )
    else:
        matching_names = find_matching_kernels(names, request.pattern)
        matching_names = matching_names or [
            name for name in names if matches_pattern(shorten_kernel_name(name), request.pattern)
        ]
        problem = f"no kernel matches {request.pattern!r}"
        suggestions = format_suggestions(names, request.pattern, extract_function_name)
        next_step = f"Its kernels include {suggestions}."
    if not matching_names:
        raise UsageError(profile.path, problem, next_step)
    return len(matching_names), run.operations["name"].isin(matching_names).to_numpy()


def _match_ranges(view: View, pattern: str) -> pd.DataFrame:
    """Return the NVTX ranges that match `pattern`; raise if there are none."""
    ranges = get_nvtx_ranges(view.profile)
    if ranges.empty:
        raise MissingData(
            view.profile.path,
            f"has no NVTX ranges to match {pattern!r}",
            f"Add ranges to the program and record with: {view.scope.capture.with_nvtx}",
        )
    matching = ranges[match_ranges(ranges, pattern)]
    if matching.empty:
        near = format_suggestions(ranges["series"].value_counts().index, pattern)
        raise UsageError(
            view.profile.path, f"no NVTX range matches {pattern!r}", f"Its ranges include {near}."
        )
    return matching


def _find_unreplayed_warnings(
    requests: Sequence[RequestedEdit], resolved: Sequence[ResolvedEdit]
) -> Iterator[AnalysisWarning]:
    for request, item in zip(requests, resolved, strict=True):
        if not item.is_replayed:
            yield _WARN_CHANGE_NOT_REPLAYED(
                f"--{request.option} {request.pattern!r} changes nothing in the replay. What it "
                "matches lies outside the replayed steps, or on a thread that launches no GPU "
                "work.",
                "Choose the steps that contain it with --window, or name the range in which the "
                "launching thread waits for it.",
            )


def resolve_on_rank(view: View, requests: Sequence[RequestedEdit]) -> RankProposals:
    """Run on each rank's worker. It does not know its rank, so it resolves every request."""
    names = [request.pattern for request in requests if request.option is EditOption.CHANGE]
    return collect_rank_proposals(
        view, names, partial(_resolve_pattern_requests, requests=requests)
    )


def _resolve_pattern_requests(
    step: StepContext, requests: Sequence[RequestedEdit]
) -> dict[RequestedEdit, ResolvedEdit | ProfileError]:
    """Map each request other than --change to its edits, or to the error it raised."""
    resolved: dict[RequestedEdit, ResolvedEdit | ProfileError] = {}
    for request in (request for request in requests if request.option is not EditOption.CHANGE):
        try:
            resolved[request] = _resolve_request(step.replay, request)
        except ProfileError as error:  # Another rank may have what this one lacks.
            resolved[request] = error.with_traceback(None)
    return resolved


def _resolve_job_request(
    run: JobReplay, rank_index: int | None, request: RequestedEdit, base: UntracedModel
) -> ResolvedEdit:
    """Translate a what-if option into edits for `rank_index`, or all ranks if None."""
    ranks = get_rank_proposals(run, rank_index)
    if request.option is EditOption.CHANGE:
        return _resolve_optimization(
            request.pattern,
            lambda: find_job_candidates(run, request.pattern, rank_index),
            lambda options: predict_job_findings(run, options, base),
            lacks_records=any(item.lacks_records for item in get_rank_proposals(run).values()),
        )
    by_rank = {index: item.extra[request] for index, item in ranks.items()}  # type: ignore[index]
    resolved = {index: item for index, item in by_rank.items() if isinstance(item, ResolvedEdit)}
    edits = [OnRanks({index: item.edits for index, item in resolved.items()})]
    if (request.option, request.pattern) == (EditOption.CLASS, KernelClass.COMMUNICATION):
        # MPI calls are not kernels, but a faster network shortens them too.
        rows = run.joined.collectives
        calls = (rows["arrives"] != rows["leaves"]) & rows["rank_index"].isin(list(ranks))
        if calls.any():
            edits.append(run.scale_transfers(np.asarray(calls), request.factor or 0))
            return ResolvedEdit(edits, rows["kernel"].nunique())
    if not resolved:
        raise next(iter(by_rank.values()))
    names = max(item.names for item in resolved.values())
    return ResolvedEdit(edits, names, any(item.is_replayed for item in resolved.values()))
