"""Optimizations in a distributed job. Matching proposals of the ranks are applied together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from nscommon.caching import memoize
from nscommon.diagnostics import AnalysisWarning, Finding
from nsysan.distributed.collectives import ON_HOST
from nsysan.distributed.job_replay import JobReplay
from nsysan.model.idle.causes import IdleCause
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.serving.iterations import find_serving
from nsysan.model.view import View
from nsysan.optimizations.candidates import (
    Candidate,
    Program,
    describe_program,
    find_candidates,
    has_missing_records,
    predict_findings,
    require_editable_code,
)
from nsysan.optimizations.registry import NotApplicableError, Proposal, load_optimizations
from nsysan.optimizations.step import StepContext, get_step_context
from nsysan.replay.edits import Amount, Edit, OnRanks, Scale
from nsysan.replay.limits import find_replay_warnings
from nsysan.replay.untraced import (
    ProfilerOverhead,
    UntracedModel,
    estimate_profiler_overhead,
    fit_untraced_model,
)

STRAGGLER_OPTIMIZATION = "even_ranks"

_TRAINING_ONLY = ("overlap_communication", "more_microbatches")


@dataclass(frozen=True)
class RankProposals:
    """The result that a worker returns for its rank's replay."""

    scope: Scope
    program: Program
    cost: ProfilerOverhead
    lacks_records: bool
    is_server: bool
    warnings: tuple[AnalysisWarning, ...]
    proposals: Mapping[str, Sequence[Proposal] | NotApplicableError]
    extra: object


def collect_rank_proposals(
    view: View,
    names: Iterable[str] | None = (),
    compute_extra: Callable[[StepContext], object] | None = None,
    *,
    prepare: Callable[[View], StepContext] = get_step_context,
) -> RankProposals:
    """Collect one rank's proposals for the optimizations `names` (None: all), and `compute_extra`'s
    value.
    """
    step, proposals = prepare(view), dict[str, Sequence[Proposal] | NotApplicableError]()
    pending = list(load_optimizations() if names is None else names)
    for name in pending:
        try:
            require_editable_code(step, load_optimizations()[name])
            candidates = (
                [] if load_optimizations()[name].job_detector else find_candidates(step, name)
            )
            proposals[name] = [candidate.proposal for candidate in candidates]
            pending += {need for o in candidates for need in o.proposal.needs}.difference(pending)
        except NotApplicableError as reason:
            proposals[name] = reason.with_traceback(None)
    limits = (*find_replay_warnings(step.replay), *warn_hidden_kernels(view.profile))
    return RankProposals(
        view.scope,
        describe_program(view),
        estimate_profiler_overhead(view),
        has_missing_records(view),
        find_serving(view) is not None,
        tuple(warning for warning in limits if warning.code != "waits_for_other_ranks"),
        proposals,
        compute_extra(step) if compute_extra else None,
    )


def get_rank_proposals(run: JobReplay, rank_index: int | None = None) -> dict[int, RankProposals]:
    """Return the proposals by rank index: of all replayed ranks, or only of `rank_index`."""
    ranks = run.ranks.items()
    return {
        index: cast(RankProposals, rank.analysis)
        for index, rank in ranks
        if rank_index in (None, index)
    }


def build_job_baseline(run: JobReplay, given_ns: int | None = None) -> UntracedModel:
    """Fit the model of the job without profiler overhead, to `given_ns` if provided."""
    costs = {rank_index: rank.cost for rank_index, rank in get_rank_proposals(run).items()}

    def remove_profiler_cost(factor: Amount) -> tuple[Edit, ...]:
        return (
            OnRanks({rank_index: rank.build_edits(factor) for rank_index, rank in costs.items()}),
        )

    base = fit_untraced_model(run, remove_profiler_cost, next(iter(costs.values())), given_ns)
    without = _remove_partial_collectives(run)
    return base.with_unmatched_collectives(without) if without.edits else base


def _remove_partial_collectives(run: JobReplay) -> OnRanks:
    """Return the edit that removes the collectives with a rank that has no profile."""
    rows, edits = run.joined.collectives, {}
    sizes = rows["instance"].map(run.job.matched["instance"].value_counts())
    unnamed_is_whole = run.job.world_size == len(run.job.records)
    whole = np.where(rows["group_size"] > 0, sizes >= rows["group_size"], unnamed_is_whole)
    known = np.zeros(len(run.joined.times), bool)
    known[rows["leaves"].to_numpy()[whole.astype(bool)]] = True
    for (rank_index, rank), first in zip(run.ranks.items(), run.joined.first_nodes, strict=False):
        nodes = rank.collectives["leaves"].to_numpy()
        if len(nodes := nodes[~known[nodes + first]]):
            edits[rank_index] = [Scale(np.isin(rank.graph.operations, nodes), 0)]
    return OnRanks(edits)


def find_job_candidates(
    run: JobReplay, name: str, rank_index: int | None = None
) -> list[Candidate]:
    """Like `find_candidates`, for all ranks or only for `rank_index`."""
    return _build_job_candidates(run, name, rank_index)


@memoize  # Candidates are compared by identity.
def _build_job_candidates(run: JobReplay, name: str, rank_index: int | None) -> list[Candidate]:
    """Return the job's candidates for `name`; raise NotApplicableError if declined."""
    optimization = load_optimizations()[name]
    by_rank = {
        index: rank.proposals.get(name, ())
        for index, rank in get_rank_proposals(run, rank_index).items()
    }
    applicable = {
        index: proposals
        for index, proposals in by_rank.items()
        if not isinstance(proposals, NotApplicableError)
    }
    rejection = next(
        (proposals for proposals in by_rank.values() if isinstance(proposals, NotApplicableError)),
        None,
    )
    if rejection and not any(applicable.values()):
        raise rejection
    if optimization.job_detector:
        if rank_index is not None:
            raise NotApplicableError("it applies to the whole job, not to one rank")
        if name in _TRAINING_ONLY and any(
            rank.is_server for rank in get_rank_proposals(run).values()
        ):
            raise NotApplicableError("each layer of a server needs the results of the one before")
        return [Candidate(optimization, proposal) for proposal in optimization.job_detector(run)]
    return [
        _merge_proposals(run, name, group, rank_index) for group in _group_proposals(applicable)
    ]


def _get_subject(proposal: Proposal) -> str:
    """Return the call site's subject, falling back to the proposal's own."""
    return proposal.call_site.subject or proposal.subject


def _group_proposals(
    by_rank: Mapping[int, Sequence[Proposal]],
) -> Iterator[dict[int, list[Proposal]]]:
    """Group the ranks' proposals by code and subject.

    Subjects that only some ranks have, as in a pipeline's stages, form one group.
    """
    having = [proposals for proposals in by_rank.values() if proposals]
    counts = Counter(
        subject for proposals in having for subject in set(map(_get_subject, proposals))
    )
    groups: defaultdict[object, defaultdict[int, list[Proposal]]]
    groups = defaultdict(lambda: defaultdict(list))
    for rank_index, proposals in by_rank.items():
        for proposal in proposals:
            subject = (
                _get_subject(proposal) if counts[_get_subject(proposal)] == len(having) else None
            )
            groups[proposal.code, subject][rank_index].append(proposal)
    return map(dict, groups.values())


def _merge_proposals(
    run: JobReplay, name: str, by_rank: Mapping[int, Sequence[Proposal]], only: int | None
) -> Candidate:
    """Merge the ranks' proposals into one candidate, with the text of a rank that is no
    straggler.
    """
    late = set(run.job.straggler_indices)
    rank_index = min(by_rank, key=late.__contains__)
    edits = {
        index: [edit for each in proposals for edit in each.edits]
        for index, proposals in by_rank.items()
    }
    shown, where = by_rank[rank_index][0], f"On rank {run.job.ranks['rank'].iloc[rank_index]}"
    if len(by_rank) > 1:
        where += f" (seen on {len(by_rank):,} of {len(run.ranks):,} ranks)"
    proposal = replace(shown, evidence=f"{where}: {shown.evidence}", edits=[OnRanks(edits)])
    needs = [
        candidate for needed in shown.needs for candidate in find_job_candidates(run, needed, only)
    ]
    return Candidate(load_optimizations()[name], proposal, tuple(needs))


def collect_job_candidates(run: JobReplay, names: Iterable[str] | None = None) -> list[Candidate]:
    """Like `collect_candidates`. Proposals that only restate a straggler's cause are dropped."""
    candidates: list[Candidate] = []
    for name in load_optimizations() if names is None else names:
        with suppress(NotApplicableError):
            candidates += find_job_candidates(run, name)
    explained = {
        name
        for candidate in candidates
        for name in candidate.optimization.explains
        if load_optimizations()[name].job_detector
    }
    candidates = [
        candidate for candidate in candidates if candidate.optimization.name not in explained
    ]
    # Beside the other ranks, the time in MPI is known to be wait or transfer.
    if (run.joined.collectives["stream"] == ON_HOST).any():
        candidates = [
            candidate for candidate in candidates if candidate.proposal.code != IdleCause.MPI
        ]
    straggler = next(
        (
            candidate
            for candidate in candidates
            if candidate.optimization.name == STRAGGLER_OPTIMIZATION
        ),
        None,
    )
    if not (straggler and run.job.suspect):
        return candidates
    distinct = []
    for candidate in candidates:
        edits = candidate.proposal.edits[0]
        if candidate.optimization.job_detector or not isinstance(edits, OnRanks):
            distinct.append(candidate)
        elif set(edits.edits) <= set(run.job.straggler_indices) and not candidate.proposal.is_risk:
            continue
        elif _get_subject(candidate.proposal) == _get_subject(straggler.proposal):
            proposal = replace(
                candidate.proposal, needs=(STRAGGLER_OPTIMIZATION, *candidate.proposal.needs)
            )
            distinct.append(
                Candidate(candidate.optimization, proposal, (straggler, *candidate.needs))
            )
        else:
            distinct.append(candidate)
    return distinct


def predict_job_findings(
    run: JobReplay, candidates: Sequence[Candidate], base: UntracedModel
) -> list[Finding]:
    window_ns = max(round(run.job.ranks["window_ns"].mean()), run.measured_ns)
    return list(
        predict_findings(
            candidates, base, window_ns, next(iter(get_rank_proposals(run).values())).program
        )
    )
