"""The critical path of the mean step: the kernels, host time and waits that set its length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Column, Document, Paragraph, Section, Segment, StackedBar, Table
from nscommon.kernels import KernelClass, shorten_kernel_name, shorten_kernel_names
from nscommon.kernels.names import shorten_name
from nscommon.result import Result, build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.documents import build_time_columns, create_document
from nsysan.analyses.ranks.reading import (
    JobScope,
    Profiles,
    RankReadOptions,
    ReplaySource,
    open_replay,
)
from nsysan.analyses.runner import public
from nsysan.analyses.step_charts import build_step_plot, build_timeline_sections
from nsysan.analyses.step_events import StepEvents
from nsysan.distributed.job_replay import JobReplay
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.nvtx import find_innermost_ranges, get_range_labels
from nsysan.model.intervals import Mask
from nsysan.model.scope import Scope
from nsysan.model.view import View, get_operations
from nsysan.optimizations.across_ranks import (
    RankProposals,
    collect_rank_proposals,
    get_rank_proposals,
)
from nsysan.replay.critical_path import (
    NO_RANGE,
    PartKind,
)
from nsysan.replay.edits import Edit, EstimateBound, OnRanks, Scale
from nsysan.replay.simulation import Replay

_MIN_KERNEL_SHARE = 0.02
"""Only kernels that run for this share of a step are tested for being off the path."""
_MAX_OFF_PATH_GAIN = 0.01
"""A kernel is off the path if removing it gains less than this share of a step."""
_MAX_TESTED_KERNELS = 8


@dataclass(frozen=True, repr=False)
class CriticalPath(Result):
    """Times are per mean step. Where nothing repeats, they are the window's."""

    scope: Scope
    step_count: int | None
    sampled_steps: int | None
    """The number of replayed steps, if that is not all of them."""
    step_ns: int
    parts: pd.DataFrame
    """`kind`, `name`, `ns` and `share`. They add up to `step_ns`."""
    ranges: pd.DataFrame
    """The same time by the range in which the host was, or in which it launched the work."""
    off_path: pd.DataFrame
    """Large kernels whose removal gains nothing: `name`, `kernel_ns` and `gain_ns`."""
    step_times: pd.DataFrame = field(compare=False)
    step_events: Sequence[StepEvents] = field(compare=False)
    warnings: tuple[AnalysisWarning, ...]
    job: JobScope | None = None
    """In a job, `parts` and `ranges` also have a `rank`."""


def compute_critical_path(source: ReplaySource, *, details: bool) -> CriticalPath:
    run, pieces = source.run, source.trace_path()
    return CriticalPath(
        source.scope,
        run.step_count,
        run.sampled,
        run.measured_ns,
        source.sum_path(pieces, run.measured_ns),
        source.sum_path(_label_by_range(run, pieces), run.measured_ns),
        _find_off_path_kernels(run),
        source.build_step_table(),
        source.collect_step_events() if details else (),
        source.warnings,
        source.job_scope,
    )


def _measure_rank_kernels(view: View) -> RankProposals:
    """Run on each rank's worker: return the time per step of each kernel but collectives."""
    return collect_rank_proposals(
        view,
        (),
        lambda step: _sum_kernel_times(step.replay, ~step.select_class(KernelClass.COMMUNICATION)),
    )


def _label_by_range(run: Replay | JobReplay, pieces: pd.DataFrame) -> pd.DataFrame:
    """Rename each GPU piece of the path after the NVTX range that launched it."""
    if isinstance(run, JobReplay):
        is_off_gpu = pieces["kind"].isin([PartKind.HOST, PartKind.WAIT])
        kinds = pieces["kind"].where(is_off_gpu, PartKind.GPU.value)
        return pieces.assign(name=pieces["range"], kind=kinds)
    view = run.view
    on_gpu = pieces["row"].to_numpy() != NONE
    work = get_operations(view).iloc[pieces["row"][on_gpu]]
    rows = find_innermost_ranges(
        view.profile, work["thread"].to_numpy(), work["call_start_ns"].to_numpy()
    )
    series = get_range_labels(view.profile, rows)
    names = pieces["name"].to_numpy(object, copy=True)
    names[on_gpu] = concatenate(np.asarray(series.categories, object), NO_RANGE)[series.codes]
    return pieces.assign(name=names, kind=np.where(on_gpu, PartKind.GPU.value, pieces["kind"]))


def _sum_kernel_times(run: Replay, mask: Mask | bool = True) -> "pd.Series[float]":
    """Return the weighted duration per kernel name, excluding transfers."""
    kernels = run.operations[(run.operations["kind"] != OperationKind.TRANSFER) & mask]
    return (
        (kernels["duration_ns"] * kernels["weight"]).groupby(kernels["name"], observed=True).sum()
    )


def _build_removal_edit(run: Replay | JobReplay, name: object) -> Edit:
    """Build an edit that scales the operations called `name` to zero, on every rank."""
    if isinstance(run, JobReplay):
        ranks = run.ranks.items()
        return OnRanks(
            {index: [Scale(rank.operations["name"] == name, 0)] for index, rank in ranks}
        )
    return Scale(run.operations["name"] == name, 0)


def _find_off_path_kernels(run: Replay | JobReplay) -> pd.DataFrame:
    """Return the large kernels whose removal does not shorten the step."""
    if isinstance(run, JobReplay):
        by_rank = [cast("pd.Series[float]", p.extra) for p in get_rank_proposals(run).values()]
        times = pd.concat(by_rank).groupby(level=0, observed=True).sum() / len(run.ranks)
    else:
        times = _sum_kernel_times(run)
    large = times[times >= _MIN_KERNEL_SHARE * run.measured_ns].nlargest(_MAX_TESTED_KERNELS)
    cases = [([_build_removal_edit(run, name)], EstimateBound.LIKELY) for name in large.index]
    rows, after = [], run.predict_each(cases)
    for (name, time_ns), after_ns in zip(large.items(), after, strict=True):
        gain_ns = run.measured_ns - after_ns
        if gain_ns < min(_MAX_OFF_PATH_GAIN * run.measured_ns, time_ns / 4):
            rows.append((name, round(time_ns), gain_ns))
    return pd.DataFrame(rows, columns=["name", "kernel_ns", "gain_ns"])


METHOD = (
    "Host calls and GPU operations form a graph: order on a thread and on a stream, launches, "
    "events, waits and a full launch queue. The critical path is the chain that ends a step. "
    "Handoffs between threads are not recorded, and are inferred from when they call CUDA.",
)
_PART_STYLES: Mapping[str, tuple[str, str]] = {
    PartKind.KERNEL: ("Kernels", "compute"),
    PartKind.GRAPH: ("CUDA graphs", "other"),
    PartKind.TRANSFER: ("Copies and memsets", "transfer"),
    PartKind.HOST: ("Host time", "host_code"),
    PartKind.WAIT: ("Launch latency and waits", "waiting"),
}


@public
def critical_path(
    profile: Profiles,
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    details: bool = True,
) -> CriticalPath:
    """Split the mean step into the kernels, host time and waits that set its length.

    The profiles of a job are read as by `ranks`, and the path then crosses from rank to rank.
    Without `details`, the page has no timeline, and the call is faster.
    """
    options = RankReadOptions(window, device, step, scheduler=scheduler, jobs=jobs)
    source = open_replay(profile, options, _measure_rank_kernels)
    return compute_critical_path(source, details=details)


@build_document.register
def describe_critical_path(result: CriticalPath) -> Document:
    keys = ("step_count", "sampled_steps", "step_ns", "parts", "ranges", "off_path")
    subject = "A mean step" if result.step_count else "Nothing repeats. The window"
    whole = "mean step" if result.step_count else "window"
    document = create_document(
        result.scope,
        {key: getattr(result, key) for key in keys},
        analysis="critical-path",
        title="Critical path",
        verdict=(
            f"{subject} takes {format_time(result.step_ns)}. "
            f"{format_bottleneck(result.parts, 'ns', 'is')}"
        ),
        warnings=result.warnings,
        overview=[
            build_path_bar(f"The critical path of the {whole}", result.parts, "ns"),
            *build_sample_notes(result.step_count, result.sampled_steps),
        ],
        sections=[
            *_build_sections(result, whole),
            *build_step_sections(result.step_times, result.step_events, result.scope),
        ],
        method=METHOD,
        table=result.parts,
    )
    return result.job.apply_to(document) if result.job else document


def format_bottleneck(parts: pd.DataFrame, column: str, verb: str) -> str:
    """Return a sentence on whether GPU work, host time or waiting dominates the path."""
    if not (total_ns := parts[column].sum()):
        return ""
    sides = (
        parts["kind"].map({PartKind.HOST: "The host", PartKind.WAIT: "Waiting"}).fillna("The GPU")
    )
    by_side = parts[column].groupby(sides).sum()
    side = str(by_side.idxmax())
    [top] = parts[sides == side].nlargest(1, column).to_dict("records")
    sentence = (
        f"{side} {verb} the bottleneck, with {format_share(by_side.max() / total_ns)} of the path"
    )
    rank_note = f" on rank {top['rank']}" if "rank" in top else ""
    if top["name"] == NO_RANGE:
        return f"{sentence}{'; its largest part is' if rank_note else ''}{rank_note}."
    name = (
        f"“{shorten_name(top['name'], 40)}”"
        if side == "The host"
        else shorten_kernel_name(top["name"], 40)
    )
    return f"{sentence}; its largest part is {name}{rank_note}, {format_time(top[column])}."


def build_path_bar(label: str, parts: pd.DataFrame, column: str) -> StackedBar:
    totals = parts.groupby("kind")[column].sum()
    return StackedBar(
        f"{label}, {format_time(totals.sum())}",
        [
            Segment(name, totals.get(kind, 0), category)
            for kind, (name, category) in _PART_STYLES.items()
        ],
    )


def build_rank_columns(parts: pd.DataFrame) -> list[Column]:
    """Return a rank column if `parts` has one, else an empty list."""
    return [Column("rank", "Rank")] if "rank" in parts else []


def build_sample_notes(count: int | None, sampled: int | None) -> Iterator[Paragraph]:
    """Yield a note if only `sampled` of `count` steps, or slices, were replayed."""
    if sampled and count:
        yield Paragraph(f"A sample was replayed: {sampled:,} of {pluralize(count, 'step')}.")
    elif sampled:
        yield Paragraph(f"A sample was replayed: {pluralize(sampled, 'slice')} of the window.")


def shorten_part_names(parts: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `parts` with only the kernel names shortened."""
    kernels = shorten_kernel_names(parts["name"][parts["kind"] == PartKind.KERNEL])
    return parts.assign(name=[kernels.get(name, name) for name in parts["name"]])


def build_step_sections(
    steps: pd.DataFrame, step_events: Sequence[StepEvents], scope: Scope
) -> Iterator[Section]:
    if len(steps):
        yield Section("The time of each step", [build_step_plot(steps)])
    yield from build_timeline_sections(step_events, [scope.path])


def _build_sections(result: CriticalPath, whole: str) -> Iterator[Section]:
    size = [
        Column("kind", "Kind"),
        *build_time_columns(ns="Time"),
        Column("share", f"Of the {whole}", "bar"),
    ]
    rank = build_rank_columns(result.parts)
    if rank:
        by_rank = result.parts.groupby("rank", as_index=False)[["ns", "share"]].sum()
        rows = by_rank.sort_values("ns", ascending=False, kind="stable")
        yield Section("The path by rank", [Table(rows, [*rank, *size[1:]])])
    columns = [*rank, Column("name", "Kernel, range or wait", "name"), *size]
    yield Section("The parts of the path", [Table(shorten_part_names(result.parts), columns)])
    ranges = result.ranges[result.ranges["kind"] != PartKind.WAIT]
    if (ranges["name"] != NO_RANGE).any():
        columns = [*rank, Column("name", "Range or wait", "name"), *size]
        yield Section("The path by range", [Table(result.ranges, columns)])
    if len(result.off_path):
        rows = shorten_part_names(result.off_path.assign(kind=PartKind.KERNEL))
        columns = [Column("name", "Kernel", "name")]
        columns += build_time_columns(
            kernel_ns=f"Runs, in the {whole}", gain_ns="Gain if it took zero time"
        )
        yield Section(
            "Large kernels off the path: tuning them gains nothing", [Table(rows, columns)]
        )
