import shlex
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from nscommon.diagnostics import register_finding_code
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.units import format_time, pluralize
from nsysan.distributed.activity import ActivityKind
from nsysan.distributed.job import Job
from nsysan.distributed.job_replay import JobReplay
from nsysan.distributed.rebalance import build_rebalancing_edits
from nsysan.distributed.stragglers import (
    Straggler,
    StragglerAnalysis,
    StragglerPattern,
    StragglerReason,
)
from nsysan.optimizations.registry import Fix, Proposal, register_job_optimization
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Save

register_finding_code("late_rank", "The other ranks wait for the same rank in the steady steps.")
register_finding_code("late_in_some_steps", "One rank delays the others in some of the steps.")
register_finding_code(
    "moving_lateness", "The ranks wait for one another, and for a different one from step to step."
)

_MAX_LISTED_RANKS = 4
_IDLE_DESCRIPTIONS = {
    "os_wait": "the host sleeps, or waits for a file or a lock",
    "host_code": "the host is outside CUDA",
    "allocation": "the host allocates or frees memory",
    "launch_call": "the host is in launch calls",
    "module_load": "the host loads code",
    "profiler": "the profiler blocks the host",
}
_CHECK = "Check its input files, its share of the CPU cores, and code that only it runs"


@register_job_optimization(
    name="even_ranks",
    code="late_rank",
    fixes=[
        Fix(
            "Make {place} as fast on rank {rank} as on the others, or move it to a worker. "
            f"{_CHECK}.{{details}}"
        ),
        Fix(
            "Find what only the host of rank {rank} does; NVTX ranges would name it. "
            f"{_CHECK}.{{details}}",
            when="no range",
        ),
        Fix(
            "Look for throttling or another process on the GPU of rank {rank}, or move the job "
            "off that GPU. If its inputs are larger, balance them",
            "{status}",
            when=StragglerReason.SLOW_GPU,
        ),
        Fix(
            "Share that work evenly: give rank {rank} smaller inputs or fewer layers.",
            when=StragglerReason.MORE_WORK,
        ),
        Fix(
            "Reduce the variation: give the ranks batches of equal size, prefetch them, and "
            "collect garbage in the same step on all ranks.",
            when=StragglerPattern.MOVING,
        ),
    ],
    for_engines=True,
)
def detect_stragglers(run: JobReplay) -> Iterator[Proposal]:
    """Some ranks reach the collectives later than the others, which wait for them."""
    job, analysis = run.job, run.job.stragglers
    if analysis and job.suspect and analysis.pattern != StragglerPattern.UNSURE:
        yield _build_straggler_proposal(run, analysis, job.suspect)
    elif analysis and analysis.pattern == StragglerPattern.MOVING:
        yield _build_moving_straggler_proposal(job, analysis)


def _build_straggler_proposal(
    run: JobReplay, analysis: StragglerAnalysis, straggler: Straggler
) -> Proposal:
    job = run.job
    others, amount = job.straggler_ranks[1:], format_time(straggler.late_ns_per_step)
    where = {
        StragglerReason.HOST: f" in {_quote_name(straggler.range)}"
        if straggler.range
        else " on its host",
        StragglerReason.SLOW_GPU: ", as the same kernels take longer on its GPU",
        StragglerReason.MORE_WORK: ", with more GPU work"
        + f" in {_quote_name(straggler.range)}" * bool(straggler.range),
    }[straggler.reason]
    code, title = "late_rank", f"Rank {straggler.rank} is {amount} late per step{where}"
    if analysis.pattern == StragglerPattern.SOMETIMES:
        count = int(analysis.is_delayed.sum())
        code = "late_in_some_steps"
        title = f"In {count:,} of {len(analysis.steps):,} steps, rank {straggler.rank} is "
        title += f"{amount} late{where}"
    evidence = " ".join(_describe_straggler(job, straggler))
    assumption = "The rank then takes as long as the others, and transfers take as long as now."
    if others:
        more = f" and {len(others) - _MAX_LISTED_RANKS} more" * (len(others) > _MAX_LISTED_RANKS)
        evidence += (
            f" Other stragglers: rank {', '.join(map(str, others[:_MAX_LISTED_RANKS]))}{more}."
        )
        assumption = f"All {len(others) + 1} stragglers then take as long as the others."
    status = (
        "nvidia-smi -q -d CLOCK,PERFORMANCE,PIDS" if job.capture.is_nvidia else "amd-smi metric"
    )
    return Proposal(
        title,
        evidence,
        # Waits that the replay cannot follow are taken as measured.
        [build_rebalancing_edits(run, analysis) or Save(analysis.gain_ns)],
        assumption,
        subject=straggler.range or straggler.kernel or f"rank {straggler.rank}",
        when="no range"
        if straggler.reason == StragglerReason.HOST and not straggler.range
        else straggler.reason,
        values={
            "rank": straggler.rank,
            "place": _quote_name(straggler.range),
            "status": status,
            "details": _format_details_command(job, straggler),
        },
        code=code,
        best_case=job.world_size > len(analysis.rank_indices),
    )


def _quote_name(name: str | None) -> str:
    return f"“{shorten_name(name or '', 40)}”"


def _format_comparison(job: Job, kind: ActivityKind, name: str) -> str:
    """Format the straggler's time beside that of the other ranks."""
    rows = job.differences[(job.differences["kind"] == kind) & (job.differences["name"] == name)]
    straggler_time, usual = (format_time(int(rows[column].sum())) for column in ("ns", "usual_ns"))
    others = "as" if straggler_time == usual else f"against {usual}"
    return f"{straggler_time}, {others} on the other ranks"


def _describe_straggler(job: Job, straggler: Straggler) -> Iterator[str]:
    """Yield evidence sentences that compare the straggler with the other ranks."""
    busy = _format_comparison(job, ActivityKind.BUSY, "")
    if straggler.reason != StragglerReason.HOST:
        yield f"Its GPU is busy for {busy}."
        if straggler.reason == StragglerReason.SLOW_GPU:
            yield "It runs the same kernels on the same grids, and nearly all take longer."
        elif straggler.kernel:
            spent = _format_comparison(job, ActivityKind.KERNEL, straggler.kernel)
            yield f"{shorten_kernel_name(straggler.kernel, 40)} takes {spent}."
        return
    if straggler.range:
        spent = _format_comparison(job, ActivityKind.HOST, straggler.range)
        yield f"Its host is in {_quote_name(straggler.range)} for {spent}."
    yield f"Its GPU is not the cause: it is busy for {busy}."
    if description := _IDLE_DESCRIPTIONS.get(straggler.idle_cause or ""):
        yield f"It is idle while {description}."


def _format_details_command(job: Job, straggler: Straggler) -> str:
    """Return a sentence with the rank's `nsysan idle` command; "" if it shares a GPU."""
    on_gpu = job.ranks[job.ranks["input"] == straggler.input]["device"]
    if (on_gpu == straggler.device).sum() > 1:
        return ""
    device = ["--device", str(straggler.device)] * (len(on_gpu) > 1)
    line = shlex.join(
        ["nsysan", "idle", PurePath(straggler.input).name, *device, "--window", "steady"]
    )
    return f" For the details: {line}"


def _build_moving_straggler_proposal(job: Job, analysis: StragglerAnalysis) -> Proposal:
    """Build the proposal for a job whose last rank differs from step to step."""
    worst, counts = analysis.late.max(axis=0), np.bincount(analysis.late.argmax(axis=0))
    frequent_rank = job.ranks["rank"].iloc[analysis.rank_indices[counts.argmax()]]
    return Proposal(
        "The last rank changes from step to step",
        f"A step waits {format_time(worst.mean())} for its last rank, which was one of "
        f"{pluralize(int((counts > 0).sum()), 'rank')}. Most often it was rank {frequent_rank}, in "
        f"{counts.max():,} of {pluralize(len(analysis.steps), 'step')}.",
        [Save(analysis.gain_ns * (1 - get_cost("best_case")))],
        "No rank takes longer than the median rank in any step.",
        when=StragglerPattern.MOVING,
        code="moving_lateness",
        best_case=True,
    )
