"""The combination of per-rank summaries into the result for a distributed job, and its findings.

Each profile is summarized separately, possibly by a remote worker. GPUs are then compared by their
totals, and ranks by their collectives.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.errors import MissingData, ProfileError, UnreadableInput
from nscommon.io.files import get_natural_sort_key
from nscommon.result import Result
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.idle import Idle
from nsysan.analyses.runner import rank_findings
from nsysan.analyses.utilization.analysis import Utilization
from nsysan.analyses.utilization.report import build_device_findings
from nsysan.distributed.consistency import find_other_cycles
from nsysan.distributed.job import Job, assign_rank_numbers, build_job
from nsysan.distributed.job_replay import JobReplay
from nsysan.distributed.record import RankRecord
from nsysan.distributed.stragglers import Straggler
from nsysan.model.view import View
from nsysan.optimizations.across_ranks import (
    STRAGGLER_OPTIMIZATION,
    RankProposals,
    build_job_baseline,
    collect_job_candidates,
    collect_rank_proposals,
    predict_job_findings,
)
from nsysan.optimizations.step import MIN_GAIN_SHARE

_MIN_STRAGGLER_SHARE = 0.05
"""A straggler differs from the median rank by at least this share of the window."""
_MAX_MINOR_GPU_SHARE = 0.01
"""A rank often initializes GPU 0 too. A GPU under this share of its busiest one is ignored."""
_MAX_WINDOW_RATIO = 1.25

_WARN_MISSING_RANKS = register_warning_code(
    "missing_ranks", "Some profiles gave no result, and are left out.", decisive=True
)
_WARN_MINOR_GPUS = register_warning_code(
    "minor_gpus", "Ranks did a little work on GPUs other than their own, which are left out."
)
_WARN_OTHER_CYCLES = register_warning_code(
    "other_cycles", "Ranks have several profiles each, and only the last is used.", decisive=True
)
_WARN_UNEQUAL_WINDOWS = register_warning_code(
    "unequal_windows", "The ranks' windows differ in length by a quarter or more."
)


@dataclass(frozen=True)
class RankSummary:
    """What a worker returns for one profile: totals and collectives, but no other records."""

    tool: str
    window_name: str
    window_description: str
    devices: pd.DataFrame
    kernels: pd.DataFrame
    causes: pd.DataFrame | None
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...]
    records: Sequence[RankRecord]


@dataclass(frozen=True, repr=False)
class Ranks(Result):
    inputs: tuple[str, ...]
    tool: str
    window_name: str
    window_description: str
    devices: pd.DataFrame
    """One row per GPU of each profile, as in utilization, with `straggler` and `minor`."""
    kernels: pd.DataFrame
    """Every kernel, summed over the ranks."""
    causes: pd.DataFrame | None
    """Idle time by cause for each GPU, with `explain_idle`."""
    missing: pd.DataFrame
    """The profiles that gave no result, and why."""
    warnings: tuple[AnalysisWarning, ...]
    job: Job
    findings: tuple[Finding, ...] = ()
    command: str = "ranks"
    """The `analysis` of its JSON."""

    @property
    def ranks(self) -> pd.DataFrame:
        return self.job.ranks

    @property
    def collectives(self) -> pd.DataFrame:
        return self.job.collectives

    @property
    def late_rank(self) -> Straggler | None:
        return self.job.late_rank


def list_main_gpus(busy: Utilization) -> list[int]:
    """Return a rank's GPUs, except those with under `_MAX_MINOR_GPU_SHARE` of the busy time."""
    devices = busy.devices
    return list(
        devices.loc[devices["busy_ns"] >= _MAX_MINOR_GPU_SHARE * devices["busy_ns"].max(), "device"]
    )


def summarize_rank(
    busy: Utilization, idle: Idle | None, records: Sequence[RankRecord]
) -> RankSummary:
    main = list_main_gpus(busy)
    devices = busy.devices.assign(minor=~busy.devices["device"].isin(main))
    return RankSummary(
        busy.scope.tool,
        busy.scope.span.name,
        busy.scope.span.description,
        devices,
        busy.kernels[["name", "count", "total_ns"]],
        idle.causes[idle.causes["device"].isin(main)].assign(input=busy.scope.path)
        if idle
        else None,
        tuple(dict.fromkeys((*busy.warnings, *(idle.warnings if idle else ())))),
        idle.findings if idle else (),
        records,
    )


def select_profiler_cycle(
    paths: Sequence[str], outcomes: Sequence[RankSummary | ProfileError]
) -> tuple[list[str], list[RankSummary | ProfileError], list[AnalysisWarning]]:
    """Keep one profile per rank. Return the remaining paths and outcomes, and any warning."""
    indices = {
        rank.records[0]: index
        for index, rank in enumerate(outcomes)
        if isinstance(rank, RankSummary) and len(rank.records) == 1
    }
    left_out = sorted(indices[record] for record in find_other_cycles(list(indices)))
    remaining = sorted(set(range(len(paths))) - set(left_out))
    warnings = [
        _WARN_OTHER_CYCLES(
            "Some ranks have several profiles, as from the cycles of a profiler's schedule. The "
            "latest cycle shared by the most ranks is used. Left out: "
            f"{pluralize(len(left_out), 'profile')}, such as {PurePath(paths[index]).name}.",
            "To see another cycle, name its files.",
        )
        for index in left_out[:1]
    ]
    return [paths[index] for index in remaining], [outcomes[index] for index in remaining], warnings


def combine_rank_summaries(
    paths: Sequence[str], outcomes: Sequence[RankSummary | ProfileError]
) -> Ranks:
    """Build the result. A profile that failed is listed in `missing`, unless all failed."""
    pairs = list(zip(paths, outcomes, strict=True))
    succeeded = [(path, rank) for path, rank in pairs if isinstance(rank, RankSummary)]
    failed = [(path, error) for path, error in pairs if isinstance(error, ProfileError)]
    if not succeeded:
        path, first = failed[0]
        readable = all(isinstance(error, MissingData) for _, error in failed)
        if len(failed) == 1:
            raise first
        cause = f"{first.cause}; and none of the other {len(failed) - 1:,} profiles gave a result"
        raise (MissingData if readable else UnreadableInput)(path, cause, first.next_step)
    ranks = [rank for _, rank in succeeded]
    all_devices = pd.concat([rank.devices for rank in ranks], ignore_index=True)
    devices = all_devices[~all_devices["minor"]]
    combined_job = build_job(*_assign_ranks(pairs))
    all_devices["straggler"] = _mark_stragglers(devices, combined_job).reindex(
        all_devices.index, fill_value=False
    )
    kernels = pd.concat([rank.kernels for rank in ranks]).groupby("name").sum().reset_index()
    causes = [rank.causes for rank in ranks if rank.causes is not None]
    return Ranks(
        tuple(paths),
        ", ".join(dict.fromkeys(rank.tool for rank in ranks)),
        ranks[0].window_name,
        ranks[0].window_description
        if len({r.window_description for r in ranks}) == 1
        else "in each profile's own window",
        all_devices,
        kernels.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True),
        pd.concat(causes, ignore_index=True) if causes else None,
        pd.DataFrame(
            [(path, e.cause, e.next_step) for path, e in failed],
            columns=["input", "cause", "next_step"],
        ),
        (*combined_job.warnings, *_find_warnings(succeeded, failed, all_devices)),
        combined_job,
    )


def _assign_ranks(
    pairs: Sequence[tuple[str, RankSummary | ProfileError]],
) -> tuple[list[RankRecord], list[int]]:
    """Return the records and their rank numbers. A failed profile keeps its number in name
    order.
    """
    max_record_count = max(len(rank.records) for _, rank in pairs if isinstance(rank, RankSummary))
    in_order = [
        record
        for _, rank in sorted(pairs, key=lambda pair: get_natural_sort_key(pair[0]))
        for record in (rank.records if isinstance(rank, RankSummary) else [None] * max_record_count)
    ]
    records = [record for record in in_order if record]
    return records, assign_rank_numbers(
        records, [index for index, record in enumerate(in_order) if record]
    )


def _mark_stragglers(devices: pd.DataFrame, combined_job: Job) -> "pd.Series[bool]":
    """Return a mask of the GPUs of straggling ranks.

    Without matched collectives, a straggler is a rank with the least collective time or, if there
    are no collectives, with the most GPU work.
    """
    if not combined_job.by_totals:
        late = combined_job.ranks["rank"].isin(
            combined_job.straggler_ranks if combined_job.late_rank else []
        )
        keys = pd.MultiIndex.from_frame(combined_job.ranks.loc[late, ["input", "device"]])
        is_straggler = pd.MultiIndex.from_frame(devices[["input", "device"]]).isin(keys)
        return pd.Series(is_straggler, devices.index)
    communicates = devices["collective_ns"] > 0
    delay = (devices["busy_ns"] - devices["collective_exposed_ns"]).astype(float)
    if 2 * communicates.sum() > len(devices):
        delay = -devices["collective_ns"].astype(float).where(communicates)
    typical = float(delay.quantile(0.5, interpolation="lower"))
    behind: pd.Series[bool] = delay - typical > _MIN_STRAGGLER_SHARE * devices["window_ns"].median()
    return behind


def _find_warnings(
    succeeded: Sequence[tuple[str, RankSummary]],
    failed: Sequence[tuple[str, ProfileError]],
    devices: pd.DataFrame,
) -> Iterator[AnalysisWarning]:
    if failed:
        path, error = failed[0]
        yield _WARN_MISSING_RANKS(
            f"The figures leave out {len(failed):,} of {len(succeeded) + len(failed):,} profiles. "
            f"{PurePath(path).name}: {error.cause}.",
            "Run nsysan on such a file alone for the details.",
        )
    if minor := int(devices["minor"].sum()):
        yield _WARN_MINOR_GPUS(
            f"Excluded from averages: {pluralize(minor, 'GPU')} on which a rank did under "
            f"{_MAX_MINOR_GPU_SHARE:.0%} of "
            "its work.",
            "If that is unintended, set each rank's device before its first CUDA call.",
        )
    shortest, longest = devices["window_ns"].min(), devices["window_ns"].max()
    if longest > _MAX_WINDOW_RATIO * shortest:
        yield _WARN_UNEQUAL_WINDOWS(
            f"The windows last from {format_time(shortest)} to {format_time(longest)}, so the "
            "profiles may not cover the same work.",
            "Choose the same steps in each with --window nvtx:PATTERN.",
        )
    yield from deduplicate_warnings((path, rank.warnings) for path, rank in succeeded)


def deduplicate_warnings(
    warnings: Iterable[tuple[str, Iterable[AnalysisWarning]]],
) -> Iterator[AnalysisWarning]:
    """Yield one warning per code from (path, warnings) pairs, prefixed with its profile's name."""
    by_code = defaultdict(list)
    for path, path_warnings in warnings:
        for warning in path_warnings:
            by_code[warning.code].append((path, warning))
    for (path, warning), *others in by_code.values():
        count = len({other for other, _ in others} - {path})
        also = f" (and {pluralize(count, 'other profile')})" if count else ""
        yield AnalysisWarning(
            warning.code, f"{PurePath(path).name}{also}: {warning.message}", warning.next_step
        )


_MIN_STEP_COVERAGE = 0.75
_OPTIMIZATIONS = (
    STRAGGLER_OPTIMIZATION,
    "more_microbatches",
    "bucket_gradients",
    "faster_link",
    "overlap_communication",
)
"""The optimizations that concern the interaction of ranks."""


def collect_inter_rank_proposals(view: View) -> RankProposals:
    return collect_rank_proposals(view, _OPTIMIZATIONS)


def find_inter_rank_findings(run: JobReplay) -> list[Finding]:
    """Return the significant findings by gain, with best-case estimates last."""
    findings = [
        finding
        for finding in predict_job_findings(
            run, collect_job_candidates(run, _OPTIMIZATIONS), build_job_baseline(run)
        )
        if (finding.gain_ns or 0) >= MIN_GAIN_SHARE * run.measured_ns
        or finding.is_risk
        or finding.change == STRAGGLER_OPTIMIZATION
    ]
    return sorted(findings, key=lambda finding: (finding.best_case, -(finding.gain_ns or 0)))


def add_job_findings(
    result: Ranks, outcomes: Sequence[RankSummary | ProfileError], step_findings: Sequence[Finding]
) -> Ranks:
    """Return a copy of `result` with `step_findings`, then the window's potential savings."""
    devices = result.devices[~result.devices["minor"]]
    findings = [f for f in build_device_findings(devices) if f.code != "exposed_communication"]
    if result.causes is not None:
        pairs = zip(result.inputs, outcomes, strict=True)
        ranks = [(path, rank) for path, rank in pairs if isinstance(rank, RankSummary)]
        findings = list(_merge_findings(ranks, len(devices)))
    if result.command == "ranks" and len(result.collectives):
        findings = []  # Other commands report the window's idle time.
    if not result.job.stragglers:
        findings.append(_build_collective_finding(result.job))
    in_window = rank_findings(findings, round(devices["window_ns"].mean()))
    if stragglers := result.job.stragglers:
        share = stragglers.steps["duration_ns"].sum() / devices["window_ns"].mean()
        note = f" The steps are only {format_share(share)} of this window: see --window steady."
        if share < _MIN_STEP_COVERAGE:
            in_window = tuple(replace(f, evidence=f.evidence + note) for f in in_window)
    return replace(result, findings=(*step_findings, *in_window))


def _merge_findings(ranks: Sequence[tuple[str, RankSummary]], gpu_count: int) -> Iterator[Finding]:
    """Yield one finding per code, with the mean time per GPU and the worst evidence."""
    by_code = defaultdict(list)
    for path, rank in ranks:
        for finding in rank.findings:
            by_code[finding.code].append(
                (finding.at_stake_ns or 0, int((~rank.devices["minor"]).sum()), path, finding)
            )
    for entries in by_code.values():
        mean_ns = sum(time_ns * count for time_ns, count, _, _ in entries) // gpu_count
        _, _, path, worst = max(entries, key=lambda entry: entry[0])
        evidence = (
            f"Seen in {len(entries):,} of {pluralize(len(ranks), 'profile')}, "
            f"{format_time(mean_ns)} "
            "per GPU on "
            f"average. Worst in {PurePath(path).name}: {worst.evidence}"
        )
        yield Finding(worst.code, worst.title, evidence, worst.next_step, mean_ns, line=worst.line)


def _build_collective_finding(job: Job) -> Finding:
    """Estimate how much exposed collective time overlap could hide, for a job without steps."""
    mean = job.ranks.select_dtypes("integer").astype(float).mean().fillna(0)
    free_ns = mean["compute_ns"] - (mean["collective_ns"] - mean["exposed_ns"])
    evidence = f"Collectives ran alone for {format_time(mean['exposed_ns'])} on average. "
    if len(job.collectives):
        evidence += (
            f"Of all {format_time(mean['collective_ns'])} in collectives, "
            f"{format_time(mean['wait_ns'])} was waiting for another rank, which no overlap hides."
        )
        next_step = "Record several steady steps on all ranks, to find the straggler and its cause."
        hidden_ns = min(mean["exposed_ns"], mean["collective_ns"] - mean["wait_ns"], free_ns)
    else:
        evidence += "Separating wait time from transfer time needs the other ranks' profiles."
        next_step = "Give nsysan ranks the profiles of all ranks, recorded over the same steps."
        hidden_ns = min(mean["exposed_ns"], free_ns)
    evidence += (
        f" Overlap could hide at most {format_time(hidden_ns)}."
        if hidden_ns > 0
        else " There is no compute to overlap them with."
    )
    title = "Communication does not overlap with compute"
    return Finding("exposed_communication", title, evidence, next_step, round(mean["exposed_ns"]))
