"""The sections about a distributed job's stragglers, wait and transfer time, and collectives."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from nscommon.diagnostics import Finding
from nscommon.document import (
    Block,
    Column,
    HeatMap,
    KeyMetric,
    Lane,
    Paragraph,
    Section,
    Segment,
    Span,
    SpanLane,
    StackedBar,
    Table,
    Timeline,
)
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.privacy import shorten_paths
from nscommon.units import format_estimate, format_share, format_time, pluralize
from nsysan.analyses.documents import (
    CAUSE_LABELS,
    ReportPart,
    build_time_columns,
    format_export_command,
    lowercase_first,
)
from nsysan.distributed.activity import ActivityKind
from nsysan.distributed.collectives import ONE_WAY
from nsysan.distributed.drawing import AlignedStep
from nsysan.distributed.job import Job
from nsysan.distributed.stragglers import (
    _MIN_STEP_COUNT,
    MIN_STRAGGLER_SHARE,
    StragglerAnalysis,
    StragglerPattern,
)

_MAX_CELLS_PER_AXIS = 128
"""Beyond this, several ranks or steps share a cell."""
_MIN_FULL_SCALE_SHARE = 0.25
"""The darkest shade stands for at least this share of a step, so that noise stays pale."""
_LAYERS = {
    "compute": ("compute", "Compute"),
    "wait": ("wait", "Wait"),
    "transfer": ("communication", "Transfer"),
    "unmatched": ("unknown", "Unmatched collectives"),
}


def _build_heat_map(job: Job, stragglers: StragglerAnalysis) -> HeatMap:
    """Build the rank-by-step delay map; a merged cell holds the maximum of its values."""
    ranks = job.ranks["rank"].to_numpy()[stragglers.rank_indices]
    rows, columns = (np.arange(0, n, -(-n // _MAX_CELLS_PER_AXIS)) for n in stragglers.late.shape)
    cells = np.maximum.reduceat(np.maximum.reduceat(stragglers.late, rows), columns, axis=1)
    # The median keeps one very slow step from flattening the scale.
    full_ns = max(np.median(cells.max(axis=0)), _MIN_FULL_SCALE_SHARE * stragglers.mean_step_ns)
    description = "Each rank's delay relative to the median rank, in each step."
    if cells.shape != stragglers.late.shape:
        description += " A cell that merges several values shows the maximum."
    return HeatMap(
        description,
        [f"Rank {rank}" for rank in ranks[rows]],
        [f"step {index}" for index in stragglers.steps.index[columns]],
        (cells / full_ns).tolist(),
        f"{format_time(full_ns)} or more",
    )


def _build_aligned_timeline(job: Job, drawing: AlignedStep) -> Timeline:
    lanes: list[Lane | SpanLane] = []
    for drawn in drawing.ranks:
        rank = f"Rank {job.ranks['rank'].iloc[drawn.rank_index]}"
        spans: Sequence[Span] = [
            Span(shorten_name(row["name"], 60), row["start_ns"], row["end_ns"], "range")
            for row in drawn.phases.to_dict("records")
        ]
        lanes += [SpanLane(f"{rank}, host", spans)] if spans else []
        layers = {_LAYERS[name][0]: shares.tolist() for name, shares in drawn.shares.items()}
        lanes.append(Lane(f"{rank}, GPU", layers))
    shown = {name for drawn in drawing.ranks for name, bins in drawn.shares.items() if bins.any()}
    legend = dict(layer for name, layer in _LAYERS.items() if name in shown)
    description = "A typical step. Where a collective and compute run at once, they share the lane."
    if len(drawing.ranks) < len(job.ranks):
        description += f" Of the {len(drawing.ranks)} ranks shown, one arrives last."
    command = format_export_command(list(job.ranks["input"].unique()))
    return Timeline(description, 0, drawing.duration_ns, lanes, legend, command)


METHOD = (
    "Clocks are aligned so that the ends of collectives coincide. Collectives are matched by "
    "communicator, by their ends and by their order.",
    "A rank's time in a collective is wait until the last rank arrives, and then transfer. It is "
    "exposed while no other kernel runs. A rank that waits counts as busy, although it does no "
    "work.",
    "A rank stalls from its last compute in a collective to that collective's end. Its delay is "
    "the median rank's stall time minus its own. Start-up, and steps before the first shared "
    "collective, are left out.",
    "Bandwidth is bytes over transfer time, without the wait. Bus bandwidth is as in nccl-tests.",
)
REPLAY_METHOD = (
    "The ranks' graphs are joined at their matched collectives, each of which starts to transfer "
    "when its last rank arrives. So a change scales transfers, and the waits follow.",
)
SUMMARY_CODES = (
    "late_rank",
    "late_in_some_steps",
    "moving_lateness",
    "pipeline_bubble",
    "small_collectives",
)
_MAX_ROWS = 32
_KINDS = {
    ActivityKind.HOST: "Host time in a range",
    ActivityKind.ALL_HOST: "All host time",
    ActivityKind.IDLE: "GPU idle",
    ActivityKind.BUSY: "All GPU work",
    ActivityKind.LAUNCHED: "GPU work of a range",
    ActivityKind.KERNEL: "Kernel or copy",
}


def build_report_part(result: Job) -> ReportPart:
    return ReportPart(
        build_json(result),
        list(build_sections(result)),
        METHOD,
        dict(list_unavailable_topics(result)),
    )


def build_json(job: Job) -> Mapping[str, object]:
    stragglers, straggler_json = job.stragglers, None
    if stragglers:
        last = job.ranks["rank"].to_numpy()[stragglers.rank_indices[stragglers.late.argmax(axis=0)]]
        steps = stragglers.steps[["name", "kind", "duration_ns"]].reset_index()
        straggler_json = {
            "pattern": stragglers.pattern,
            "ranks": job.straggler_ranks,
            "mean_step_ns": stragglers.mean_step_ns,
            "steps": steps.assign(last_rank=last, late_ns=stragglers.late.max(axis=0).astype(int)),
            "differences": job.differences,
        }
    return {
        "ranks": job.ranks,
        "late_rank": job.late_rank,
        "lateness": straggler_json,
        "clock_error_ns": job.clock_error_ns,
        "collective_types": job.collective_types,
        "rank_collectives": job.rank_collectives,
        "collectives": job.collectives,
    }


def format_summary(job: Job, findings: Sequence[Finding], *, hidden: bool) -> str:
    """Summarize ranks that share collectives. `hidden` is whether CUDA graphs may hide some."""
    stragglers = job.stragglers
    if stragglers is None:
        waits = job.ranks.set_index("rank")["wait_ns"][lambda times: times.notna()]
        if not waits.any():
            return "No rank waited for another in the window."
        return (
            f"The other ranks wait for rank {waits.idxmin()}: it waits least in collectives, "
            f"{format_time(waits.min())} against up to {format_time(waits.max())}. There are too "
            "few steps to tell a straggler from start-up."
        )
    step = f"A step takes {format_time(stragglers.mean_step_ns)}, as measured."
    finding = next((f for f in findings if f.code in SUMMARY_CODES), None)
    if finding and finding.untraced:
        if finding.code == "moving_lateness":
            return (
                f"{step} No rank is a consistent straggler, but {lowercase_first(finding.title)}."
            )
        outcome = "at best" if finding.best_case else "expect"
        fixed = "twice the micro-batches" if finding.code == "pipeline_bubble" else "that fixed"
        after = f"{outcome} {format_estimate(finding.untraced)} without the profiler"
        return f"{step} {finding.title}: with {fixed}, {after}."
    if job.suspect and stragglers.pattern != StragglerPattern.UNSURE:
        return (
            f"{step} Rank {job.suspect.rank} is {format_time(job.suspect.late_ns_per_step)} late."
        )
    if stragglers.pattern == StragglerPattern.UNSURE and job.suspect:
        return (
            f"{step} Rank {job.suspect.rank} was {format_time(job.suspect.late_ns_per_step)} late, "
            f"but {len(stragglers.steps)} steps are too few to rule out chance."
        )
    if hidden:
        return f"{step} No rank is late outside the CUDA graphs, which may hide collectives."
    some = job.world_size > len(stragglers.rank_indices)
    who = f"None of these {len(stragglers.rank_indices):,} ranks" if some else "No rank"
    if stragglers.noise_ns:
        blur = format_time(stragglers.noise_ns)
        return f"{step} {who} is late by {blur}; clock error hides any smaller delay."
    return f"{step} {who} is late by {MIN_STRAGGLER_SHARE:.0%} of a step."


def build_key_metrics(job: Job) -> Iterator[KeyMetric]:
    mean = job.ranks[["collective_ns", "wait_ns", "transfer_ns"]].astype(float).fillna(0).mean()
    whole_ns = max(mean["collective_ns"], 1)
    for label, key in (("Wait", "wait_ns"), ("Transfer", "transfer_ns")):
        share = format_share(mean[key] / whole_ns)
        basis = f"per rank, in the window; {share} of its {format_time(whole_ns)} in collectives"
        yield KeyMetric(label, format_time(mean[key]), basis)
    matched = format_share(1 - job.ranks["unmatched_ns"].mean() / whole_ns)
    yield KeyMetric("Collectives matched", f"{len(job.collectives):,}", f"{matched} of that time")
    if job.clock_error_ns:
        yield KeyMetric(
            "Clock error", format_time(job.clock_error_ns), "estimated, for the worst rank"
        )


def build_step_bars(job: Job) -> Iterator[StackedBar]:
    """Yield the mean step of the normal ranks, and that of the worst straggler."""
    if not (stragglers := job.stragglers):
        return
    normal_rows = [
        row for row in range(len(stragglers.rank_indices)) if row not in stragglers.straggler_rows
    ]
    groups = [("the other ranks" if job.suspect else "a rank", normal_rows)]
    if job.suspect:
        groups.append((f"rank {job.suspect.rank}", [stragglers.straggler_rows[0]]))
    for label, rows in groups:
        stalled, transfer = stragglers.stalled[rows].mean(), stragglers.in_transfer[rows].mean()
        compute = min(stragglers.compute_ns[rows].mean(), stragglers.mean_step_ns - stalled)
        parts = [
            Segment("Compute", compute, "compute"),
            Segment("Idle or copying", round(stragglers.mean_step_ns - stalled - compute), "idle"),
            Segment("Stalled: wait", stalled - transfer, "wait"),
            Segment("Stalled: transfer", transfer, "communication"),
        ]
        yield StackedBar(f"The {format_time(stragglers.mean_step_ns)} mean step of {label}", parts)


def build_sections(job: Job) -> Iterator[Section]:
    if job.suspect:
        yield Section(f"How rank {job.suspect.rank} differs", _build_difference_blocks(job))
    if job.stragglers and job.drawing:
        yield Section("Delay by rank and step", [_build_heat_map(job, job.stragglers)])
        heading = (
            f"One step on one clock: {job.drawing.name}, {format_time(job.drawing.duration_ns)}"
        )
        yield Section(heading, [_build_aligned_timeline(job, job.drawing)])
    if job.ranks["collective_ns"].any():
        yield Section("Each rank, in its own window", [_build_rank_table(job)])
    if len(job.collectives):
        yield Section("Collectives by type", _build_collective_blocks(job))


def _build_difference_blocks(job: Job) -> list[Block]:
    """Build the table that compares the suspect rank with the median of the others."""
    table = job.differences
    formatters: dict[str, Callable[[str], str]] = {
        ActivityKind.IDLE: lambda name: lowercase_first(CAUSE_LABELS[name]),
        ActivityKind.KERNEL: shorten_kernel_name,
    }
    rows = table.assign(
        what=table["kind"].map(_KINDS),
        name=[
            formatters.get(kind, str)(name)
            for kind, name in zip(table["kind"], table["name"], strict=True)
        ],
    )
    columns = [Column("what", "What"), Column("name", "Name", "name")]
    columns += [
        *build_time_columns(ns="This rank", usual_ns="The others"),
        Column("extra_ns", "More", "change"),
    ]
    note = "Times are per delayed step, compared with the median of the other ranks. "
    note += "Host time leaves out waiting for the GPU. The rows overlap."
    return [Table(rows, columns), Paragraph(note)]


def _build_rank_table(job: Job) -> Table:
    rows, columns = job.ranks, [Column("rank", "Rank")]
    if rows["input"].nunique() > 1:
        rows = rows.assign(input=shorten_paths(list(rows["input"])))
        columns.append(Column("input", "Profile", "name"))
    if rows["input"].duplicated().any():
        columns += [Column("pid", "Process"), Column("device", "GPU")]
    columns += build_time_columns(compute_ns="Compute", exposed_ns="Collectives, exposed")
    columns += build_time_columns(wait_ns="Wait", transfer_ns="Transfer")
    columns += build_time_columns(unmatched_ns="Unmatched") if rows["unmatched_ns"].any() else []
    if job.stragglers:
        columns.append(Column("late_ns_per_step", "Delay per step", "change"))
        if len(rows) > _MAX_ROWS:
            rows = rows.sort_values("late_ns_per_step", ascending=False, kind="stable")
    return Table(rows, columns, _MAX_ROWS)


def _build_collective_blocks(job: Job) -> list[Block]:
    rows: pd.DataFrame = job.collective_types
    columns = [Column("operation", "Operation"), Column("rank_count", "Ranks", "count")]
    columns += [
        Column("count", "Count", "count"),
        *build_time_columns(wait_ns="Wait", transfer_ns="Transfer"),
    ]
    if rows["median_bytes"].notna().any():
        columns += [
            Column("median_bytes", "Median size", "bytes"),
            Column("algorithm_bytes_per_second", "Algorithm bandwidth", "bandwidth"),
            Column("bus_bytes_per_second", "Bus bandwidth", "bandwidth"),
        ]
    count = pluralize(len(job.collectives), "collective")
    note = f"Times are sums over {count}, each a mean over its ranks."
    if rows["operation"].isin(ONE_WAY).any():
        note += " For a one-way collective such as a broadcast, the transfer is the slowest rank's."
    return [Table(rows, columns), Paragraph(note)]


def list_unavailable_topics(job: Job) -> Iterator[tuple[str, str]]:
    """Yield (topic, reason) for each result that the profiles lack the data for."""
    if len(job.ranks) == 1:
        yield (
            "Wait vs. transfer",
            "One rank's profile cannot tell them apart. Give the profiles of all ranks.",
        )
    elif not job.ranks["collective_ns"].any():
        yield (
            "Stragglers",
            "No kernel is known as a collective. Name yours with --collective PATTERN, or, if they "
            f"run in CUDA graphs, record with: {job.capture.with_graph_nodes}",
        )
    elif len(job.collectives) and (
        not job.stragglers or job.stragglers.pattern == StragglerPattern.UNSURE
    ):
        yield (
            "Stragglers",
            f"It takes at least {_MIN_STEP_COUNT} steps after the first, preferably ten, on every "
            "rank. Name the step's range with --step PATTERN, or record more.",
        )
    if len(job.collectives) and job.collectives["bytes"].isna().all():
        yield (
            "Message sizes and bandwidth",
            "The trace has no sizes. A recent PyTorch's profiler records them. For nsys, trace "
            "NVTX, and export with: nsys export --type sqlite --include-json=true REPORT.nsys-rep",
        )
