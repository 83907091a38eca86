"""Reading the profiles of a distributed job in parallel, and replaying its ranks together."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from nscommon.diagnostics import AnalysisWarning, is_decisive, register_warning_code
from nscommon.document import Document
from nscommon.errors import MissingData, ProfileError, UsageError, skip_if_missing_data
from nscommon.io.files import format_path
from nscommon.kernels.signature import extract_function_name
from nscommon.output import StrPath
from nscommon.patterns import find_matching_kernels, format_suggestions
from nscommon.profile import Profile
from nsysan.analyses.documents import format_gpu_names
from nsysan.analyses.idle import IDLE, find_measured_idle_findings
from nsysan.analyses.ranks.analysis import (
    Ranks,
    RankSummary,
    combine_rank_summaries,
    deduplicate_warnings,
    list_main_gpus,
    select_profiler_cycle,
    summarize_rank,
)
from nsysan.analyses.ranks.sections import REPLAY_METHOD
from nsysan.analyses.runner import rank_findings
from nsysan.analyses.step_events import StepEvents, collect_main_loop_events, collect_step_events
from nsysan.analyses.utilization.analysis import UTILIZATION
from nsysan.distributed.activity import GRIDS
from nsysan.distributed.critical_path import trace_job_path
from nsysan.distributed.job import build_single_file_job
from nsysan.distributed.job_replay import JobReplay, build_job_replay, build_single_file_replay
from nsysan.distributed.rank_graph import RankGraphRequest, RankKey
from nsysan.distributed.record import RankRecord, build_rank_records
from nsysan.distributed.tasks import map_profiles
from nsysan.importers import load
from nsysan.importers.discovery import find_profiles
from nsysan.model.host.calls import LAUNCHES
from nsysan.model.host.nvtx import RANGES
from nsysan.model.kernel_classes import mark_as_collectives
from nsysan.model.scope import Scope, require_timeline, warn_hidden_kernels
from nsysan.model.steps.detection import find_loop, open_view
from nsysan.model.view import View
from nsysan.model.windows import check_window
from nsysan.optimizations.across_ranks import RankProposals, get_rank_proposals
from nsysan.replay.call_sequence import REPLAY_COLUMNS
from nsysan.replay.critical_path import sum_scaled_parts, summarize_path, trace_critical_path
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.edits import Edit
from nsysan.replay.limits import find_replay_warnings
from nsysan.replay.simulation import Replay, build_replay

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankReadOptions:
    """The options that apply to every rank, and where the tasks run."""

    window: str = "api"
    device: int | None = None
    step: str | None = None
    collectives: Sequence[str] = ()
    explain_idle: bool = False
    scheduler: str | None = None
    jobs: int | None = None


def resolve_profile_paths(profiles: StrPath | Iterable[StrPath]) -> list[str]:
    """Expand `profiles` to profile file paths; raise UsageError if there are none."""
    paths = find_profiles([profiles] if isinstance(profiles, str | os.PathLike) else profiles)
    if not paths:
        raise UsageError("ranks", "no profile was given", "Name at least one.")
    return paths


def read_job(
    paths: Sequence[str],
    options: RankReadOptions,
    analyze_rank: Callable[[View], object],
    rank: int | None = None,
) -> tuple[Ranks, list[RankSummary | ProfileError], JobReplay | None]:
    """Return the combined result, each profile's summary or error, and the job's replay.

    `analyze_rank` runs on each rank's view. The replay always includes `rank`.
    """
    check_window(options.window)
    request = RankGraphRequest(len(paths), analyze_rank)

    def read_profiles(
        some: Sequence[str], request: RankGraphRequest
    ) -> list[RankSummary | ProfileError]:
        task = partial(measure_rank, options=options, request=request)
        return map_profiles(task, some, options.scheduler, options.jobs)

    def read_until(until_ns: Mapping[RankKey, int]) -> list[RankRecord]:
        inputs = {key[0] for key in until_ns}
        some = [path for path in paths if format_path(path) in inputs]
        summaries = read_profiles(some, replace(request, until_ns=until_ns))
        return [
            record
            for summary in summaries
            if isinstance(summary, RankSummary)
            for record in summary.records
        ]

    names = [format_path(path) for path in paths]
    used, outcomes, left_out = select_profiler_cycle(names, read_profiles(paths, request))
    result = combine_rank_summaries(used, outcomes)
    for pattern in options.collectives:
        if not find_matching_kernels(kernels := result.kernels["name"], pattern):
            near = format_suggestions(kernels, pattern, extract_function_name)
            raise UsageError("--collective", f"no kernel matches {pattern!r}", f"There are {near}.")
    command = "report" if options.explain_idle else "ranks"
    result = replace(result, warnings=(*left_out, *result.warnings), command=command)
    return (
        result,
        outcomes,
        build_job_replay(result.job, read_until, result.job.find_rank_index(rank)),
    )


def measure_rank(
    profile: Profile, options: RankReadOptions, request: RankGraphRequest
) -> RankSummary:
    """Summarize one profile's utilization, rank records and, if requested, idle causes."""
    require_timeline(profile)
    profile.preload(*IDLE.needs, GRIDS, REPLAY_COLUMNS)
    mark_as_collectives(profile, options.collectives)
    view = open_view(profile, options.window, options.device, step=options.step)
    busy, idle = UTILIZATION.run(view), None
    if options.explain_idle:
        main_view, main = view, list_main_gpus(busy)
        if main != view.gpus and not main[1:]:
            main_view = open_view(profile, options.window, main[0], step=options.step)
        idle = IDLE.run(main_view)
        idle = replace(
            idle,
            findings=rank_findings(
                find_measured_idle_findings(main_view, idle), main_view.window.duration_ns
            ),
        )
    return summarize_rank(busy, idle, build_rank_records(view, request))


Profiles = StrPath | Sequence[StrPath] | Profile
"""One profile or its path; or a job's ranks as a directory, a glob or a list of files."""

_WARN_RANKS_NOT_REPLAYED = register_warning_code(
    "ranks_not_replayed", "A job's replay leaves out some of the given ranks.", decisive=True
)


@dataclass(frozen=True)
class JobScope:
    """The header fields of a document about a distributed job."""

    inputs: tuple[str, ...]
    gpus: str
    ranks: tuple[int, ...]
    """The numbers of the replayed ranks."""

    def apply_to(self, document: Document) -> Document:
        """Return a copy of `document` with the job's inputs, context and replay method."""
        files = document.context["File"] if len(self.inputs) == 1 else f"{len(self.inputs):,}"
        context = {
            "File" if len(self.inputs) == 1 else "Profiles": files,
            "Ranks": f"{len(self.ranks):,}",
            "GPU": self.gpus,
            "Tool": document.context.get("Tool", ""),
        }
        data = {**document.data, "replayed_ranks": self.ranks}
        return replace(
            document,
            inputs=self.inputs,
            context=context,
            data=data,
            method=[*document.method, *REPLAY_METHOD],
        )


@dataclass(frozen=True)
class ReplaySource:
    """The replay of one process or of a distributed job, behind one interface."""

    run: Replay | JobReplay
    scope: Scope
    """In a job, that of one rank or of the file that holds all ranks."""
    warnings: tuple[AnalysisWarning, ...]
    job_scope: JobScope | None = None
    rank_index: int | None = None
    """The index of the rank that `--rank` selects."""

    def trace_path(self, edits: Sequence[Edit] | None = None) -> pd.DataFrame:
        """Return the pieces of the critical path, as recorded or after `edits`."""
        if isinstance(self.run, JobReplay):
            return trace_job_path(self.run, edits)
        graph = None if edits is None else EditedGraph(self.run.graph, edits)
        return trace_critical_path(self.run, graph)

    def sum_path(self, pieces: pd.DataFrame, total_ns: int) -> pd.DataFrame:
        """Return the `ns` and `share` of each `kind`, `name` and, in a job, `rank`."""
        if isinstance(self.run, JobReplay):
            return sum_scaled_parts(pieces["ns"], pieces[["rank", "kind", "name"]], total_ns)
        return summarize_path(self.run, pieces, total_ns)

    def build_step_table(self, edits: Sequence[Edit] | None = None) -> pd.DataFrame:
        """Return each step's `index`, `duration_ns` and `kind`; with `edits`, `predicted_ns`."""
        if isinstance(run := self.run, JobReplay):
            return run.build_step_table(edits)
        if edits is None:
            return run.step_times
        durations = run.compute_step_durations(EditedGraph(run.graph, edits).compute_schedule())
        return run.step_times.join(durations.rename("predicted_ns"), on="index")

    def collect_step_events(self) -> Sequence[StepEvents]:
        """A job has none, because one rank's own critical path would contradict the job's."""
        if isinstance(self.run, JobReplay) or not self.run.has_steps:
            return ()
        return collect_main_loop_events(self.run.view)


def open_replay(
    profile: Profiles,
    options: RankReadOptions,
    analyze_rank: Callable[[View], RankProposals],
    rank: int | None = None,
) -> ReplaySource:
    """Replay a profile, or a job from one file or many. `analyze_rank` runs on each rank."""
    check_window(options.window)
    if not isinstance(profile, Profile):
        paths = resolve_profile_paths(profile)
        if len(paths) > 1 or options.scheduler:
            return _replay_profiles(paths, options, analyze_rank, rank)
        profile = load(paths[0])
    profile.preload(LAUNCHES, RANGES, REPLAY_COLUMNS)
    view = open_view(profile, options.window, options.device, step=options.step)
    request, job = RankGraphRequest(analyze=analyze_rank), None
    with skip_if_missing_data("the multi-rank replay"):
        job = build_single_file_job(view, request)
    rank_index = job.find_rank_index(rank) if job else None
    if job and (run := build_single_file_replay(view, job, request, rank_index)):
        gpus = format_gpu_names(view.scope.gpus.values())
        job_scope = JobScope((view.scope.path,), gpus, tuple(run.numbers.tolist()))
        warnings = (*view.scope.warnings, *job.warnings, *find_job_replay_warnings(run))
        return ReplaySource(run, view.scope, warnings, job_scope, rank_index)
    if rank is not None:
        raise UsageError(
            "--rank",
            "needs ranks that share collectives",
            "Give the profiles of all ranks, and leave out --device.",
        )
    replay = build_replay(view)
    warnings = (*view.scope.warnings, *find_replay_warnings(replay), *warn_hidden_kernels(profile))
    return ReplaySource(replay, view.scope, warnings)


def _replay_profiles(
    paths: Sequence[str],
    options: RankReadOptions,
    analyze_rank: Callable[[View], RankProposals],
    rank: int | None,
) -> ReplaySource:
    """Build the joint replay of a job; raise MissingData if no collectives are shared."""
    result, _, run = read_job(paths, options, analyze_rank, rank)
    if run is None:
        raise MissingData(
            paths[0] if rank is None else f"rank {rank}",
            "shares no collectives with the other profiles",
            "Give the ranks of one run, recorded over the same steps; nsysan ranks says what it "
            "finds. Or pass only one profile.",
        )
    of_job = {warning.code for warning in result.job.warnings}
    warnings = [w for w in result.warnings if is_decisive(w) or w.code in of_job]
    gpus = format_gpu_names(result.devices["name"][~result.devices["minor"]])
    return ReplaySource(
        run,
        get_rank_proposals(run)[run.rank_indices[run.reference_member]].scope,
        (*warnings, *find_job_replay_warnings(run)),
        JobScope(result.inputs, gpus, tuple(run.numbers.tolist())),
        result.job.find_rank_index(rank),
    )


def find_job_replay_warnings(run: JobReplay) -> Iterator[AnalysisWarning]:
    """Yield a warning if ranks were not replayed, then the ranks' own, deduplicated."""
    job, count = run.job, len(run.ranks)
    if count < len(run.group):
        yield _WARN_RANKS_NOT_REPLAYED(
            f"The job is too large to replay whole, so {count:,} of its {len(job.records):,} "
            "ranks represent it. Their waits for the others keep their recorded duration.",
            "To see another part, give only its ranks.",
        )
    elif count < len(job.records) - len(job.unrelated):
        yield _WARN_RANKS_NOT_REPLAYED(
            f"The replay includes {count:,} of {len(job.records):,} ranks. The others share no "
            "collectives with these, or few steps.",
            "Record all ranks over the same steps, or give those ranks on their own.",
        )
    yield from deduplicate_warnings(
        (rank_result.scope.path, rank_result.warnings)
        for rank_result in get_rank_proposals(run).values()
    )


@dataclass(frozen=True)
class RankEvents:
    number: int
    steps: Sequence[StepEvents]


def collect_rank_events(run: JobReplay, options: RankReadOptions) -> RankEvents | None:
    """Read the profile of `run.displayed_index` again, and return a typical step's events."""
    record = run.job.records[run.displayed_index]
    try:
        view = open_view(load(record.input), options.window, record.device, step=options.step)
    except ProfileError as error:  # A cluster's worker may have read a file that this host cannot.
        _logger.debug("Skipped the timeline of a rank: %r", str(error))
        return None
    if not (loop := find_loop(view, record.pid)):
        return None
    number = int(run.job.ranks["rank"].iloc[run.displayed_index])
    return RankEvents(number, collect_step_events(view, loop, max_count=1))
