"""The memory page."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from nscommon.diagnostics import Finding
from nscommon.document import Column, Document, KeyMetric, Paragraph, Plot, Section, Series, Table
from nscommon.errors import MissingData
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.result import build_document
from nscommon.units import choose_time_unit, format_count, format_quantity, format_share, pluralize
from nsysan.analyses.documents import MAX_REPORT_ROWS, ReportPart, create_document
from nsysan.analyses.memory.analysis import MEMORY, Memory
from nsysan.analyses.memory.usage import MIN_STEP_COUNT
from nsysan.analyses.runner import public, run_analysis
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.ranges import LIBRARY_RANGE
from nsysan.model.view import View
from nsysan.optimizations.candidates import merge_optimization_findings
from nsysan.optimizations.step import CallSite


def find_memory_growth(view: View, result: Memory) -> Iterator[Finding]:
    if not result.grows:
        return
    [gpu] = result.devices.nlargest(1, "growth_bytes_per_step").to_dict("records")
    site = _find_leak_site(result.ranges[result.ranges["device"] == gpu["device"]])
    loop = find_loop(view)
    if LIBRARY_RANGE.match(site.range) or (loop and site.range == loop.label):
        site = replace(site, range="")
    evidence = f"Each step retains {format_quantity(gpu['growth_bytes_per_step'], 'B')} more"
    evidence += f" on GPU {gpu['device']}" * (len(result.devices) > 1)
    evidence += f", allocated{site}." if site.subject else "."
    if not pd.isna(left := gpu["steps_until_full"]):
        evidence += f" At that rate the GPU is full in {pluralize(left, 'more step')}, or sooner."
    title, subject = "GPU memory grows with every step", site.subject or "GPU memory"
    finding = Finding("memory_growth", title, evidence, "", subject=subject, is_risk=True)
    yield from merge_optimization_findings(view, [finding])


def detect_memory_growth(view: View) -> Finding | None:
    """Return the memory-growth finding, or None if there is no growth or no memory records."""
    try:
        return next(find_memory_growth(view, MEMORY.run(view)), None)
    except MissingData:
        return None


def _find_leak_site(sites: pd.DataFrame) -> CallSite:
    """Return the site that allocated most of the retained memory, or an empty site."""
    retained = sites["kept_bytes"].fillna(0)
    if not retained.sum() or 2 * retained.max() <= retained.sum():
        return CallSite()
    row = sites[["range", "operator", "source"]].iloc[retained.argmax()]
    in_range, operator, source = (name if isinstance(name, str) else "" for name in row)
    return CallSite(in_range, operator, source, is_partial=bool(retained.max() < retained.sum()))


_CUDA_BLOCKS = (
    "Memory in use is what the profiled processes allocated from CUDA and have not freed, managed "
    "memory included. nvidia-smi also counts each context and its code. A framework allocates "
    "large blocks and suballocates them, so a leak shows only once it needs further blocks."
)
_TENSORS = (
    "Memory in use is that of the framework's tensors. Its allocator reserves more, and nvidia-smi "
    "also "
    "counts each context and its code."
)
_GROWTH = (
    "Memory is read when the host finishes each step, after warm-up. It grows if what is never "
    "freed rises at a similar rate in each third of the run. One large allocation is left out."
)
_MAX_PAGE_ROWS = 15
_GIGABYTE, _MEGABYTE = 10**9, 10**6


@public
def memory(
    profile: Profile, window: str = "session", device: int | None = None, *, step: str | None = None
) -> Memory:
    """Follow GPU memory: its peak, its growth per step, and the ranges that allocate it."""
    return run_analysis(MEMORY, profile, window, device, find_memory_growth, step=step)


@build_document.register
def build_memory_document(result: Memory) -> Document:
    return create_document(
        result.scope,
        build_json(result),
        analysis="memory",
        title="GPU memory",
        verdict=_format_summary(result),
        warnings=result.warnings,
        key_metrics=list(_build_key_metrics(result)),
        findings=result.findings,
        sections=[
            _build_usage_section(result),
            *_build_site_sections(result, _MAX_PAGE_ROWS),
            *_build_detail_sections(result),
        ],
        unavailable=dict(_find_unavailable_topics(result)),
        method=_describe_method(result),
        table=result.devices,
    )


def build_json(result: Memory) -> dict[str, object]:
    keys = ("allocator", "devices", "ranges", "kinds", "steps", "over_time")
    return {key: getattr(result, key) for key in keys}


def _describe_method(result: Memory) -> list[str]:
    return [_CUDA_BLOCKS if result.allocator == "cuda" else _TENSORS, _GROWTH]


def _format_bytes(size: float) -> str:
    return format_quantity(size, "B")


def _select_main_gpu(result: Memory) -> "pd.Series[Any]":
    """Select the GPU whose memory grows fastest, or else the one with the highest peak."""
    order = ["growth_bytes_per_step", "peak_bytes"]
    return (
        result.devices.astype(object)
        .loc[result.devices.sort_values(order, ascending=False).index[:1]]
        .iloc[0]
    )


def _format_lower_bound_prefix(result: Memory) -> str:
    """Return "at least " if memory was allocated before the capture, else ""."""
    return "at least " * any(w.code == "memory_before_capture" for w in result.warnings)


def _format_summary(result: Memory) -> str:
    gpu = _select_main_gpu(result)
    subject = f"Memory on GPU {gpu['device']}" if len(result.devices) > 1 else "GPU memory"
    peak = f"reaches {_format_lower_bound_prefix(result)}{_format_bytes(gpu['peak_bytes'])}"
    growth, steps = gpu["growth_bytes_per_step"], pluralize(gpu["step_count"], "step")
    if pd.isna(growth):
        return f"{subject} {peak}."
    if growth:
        site = _describe_leak_site(result, gpu)
        return f"{subject} grows by {_format_bytes(growth)} per step, and {peak}.{site}"
    if gpu["change_bytes"] > 0:
        return (
            f"{subject} {peak}. It is {_format_bytes(gpu['change_bytes'])} higher after {steps} "
            "than "
            "before them, but does not rise steadily. A longer capture would show a slow leak."
        )
    return f"{subject} {peak}, and does not grow over {steps}."


def _describe_leak_site(result: Memory, gpu: "pd.Series[Any]") -> str:
    """Return a sentence on where most retained memory was allocated, or "" if unknown."""
    rows = result.ranges[result.ranges["device"] == gpu["device"]]
    if rows.empty or pd.isna(rows["kept_bytes"].iloc[0]) or not rows["kept_bytes"].iloc[0]:
        return ""
    top = rows.iloc[0]
    site = "".join(
        f" {word} {shorten_name(top[key], 50)}"
        for word, key in (("by", "operator"), ("in", "range"), ("at", "source"))
        if pd.notna(top[key])
    )
    share = format_share(top["kept_bytes"] / rows["kept_bytes"].sum())
    return f" Of the retained memory, {share} was allocated{site}." if site else ""


def _build_key_metrics(result: Memory) -> Iterator[KeyMetric]:
    gpu = _select_main_gpu(result)
    basis = "allocated from CUDA" if result.allocator == "cuda" else "in tensors"
    if pd.notna(capacity := gpu["capacity_bytes"]):
        basis += (
            f": {format_share(gpu['peak_bytes'] / capacity)} of the GPU's {_format_bytes(capacity)}"
        )
    yield KeyMetric(
        "Peak", _format_lower_bound_prefix(result) + _format_bytes(gpu["peak_bytes"]), basis
    )
    if pd.notna(gpu["reserved_bytes"]):
        yield KeyMetric(
            "Reserved", _format_bytes(gpu["reserved_bytes"]), "at most, by PyTorch's allocator"
        )
    if pd.notna(growth := gpu["growth_bytes_per_step"]):
        value = _format_bytes(growth) if growth else "none"
        yield KeyMetric("Growth per step", value, f"over {pluralize(gpu['step_count'], 'step')}")
    if pd.notna(left := gpu["steps_until_full"]):
        basis = "estimated, at this rate and with no other process on the GPU"
        yield KeyMetric("Steps until it is full", format_count(left), basis)


def _choose_size_unit(result: Memory) -> tuple[str, int]:
    """Return ("GB" or "MB", bytes per unit), chosen by the largest peak."""
    large = result.devices["peak_bytes"].max() >= _GIGABYTE
    return ("GB", _GIGABYTE) if large else ("MB", _MEGABYTE)


def _build_usage_section(result: Memory) -> Section:
    (unit, size), (time, time_ns) = (
        _choose_size_unit(result),
        choose_time_unit(result.scope.span.duration_ns),
    )
    lines = [
        Series(
            f"GPU {gpu}", list(rows["start_ns"] / time_ns), list(rows["peak_bytes"] / size), "line"
        )
        for gpu, rows in result.over_time.groupby("device")
    ]
    plot = Plot("Memory in use over time", f"Time ({time})", f"In use ({unit})", lines)
    columns = [Column("device", "GPU")] + [
        Column(key, label, "bytes")
        for key, label in (
            ("start_bytes", "At the start"),
            ("peak_bytes", "Peak"),
            ("end_bytes", "At the end"),
            ("growth_bytes_per_step", "Growth per step"),
        )
    ]
    return Section("Memory in use", [plot, Table(result.devices, columns)])


def _build_gpu_column(result: Memory) -> list[Column]:
    """Return a GPU column if there are several GPUs, else an empty list."""
    return [Column("device", "GPU")] if len(result.devices) > 1 else []


def _build_site_sections(result: Memory, limit: int) -> Iterator[Section]:
    """Yield the table of allocation sites, if there are any."""
    rows = result.ranges
    if rows.empty:
        return
    columns = [*_build_gpu_column(result), Column("range", "Range", "name", "[no range]")]
    columns += [
        Column(key, key.capitalize(), "name") for key in ("operator", "source") if rows[key].count()
    ]
    columns += [
        Column("count", "Allocations", "count"),
        Column("allocated_bytes", "Total", "bytes"),
    ]
    columns += [Column("kept_bytes", "Retained", "bytes")] * bool(rows["kept_bytes"].count())
    until = (
        "the steps allocated and had not freed by their end"
        if len(result.steps)
        else "was never freed"
    )
    note = [Paragraph(f"Retained is what {until}.")] * bool(rows["kept_bytes"].count())
    yield Section("Where memory is allocated", [Table(rows, columns, limit), *note])


def _build_detail_sections(result: Memory) -> Iterator[Section]:
    if (result.steps["peak_bytes"] > result.steps["end_bytes"]).sum() >= MIN_STEP_COUNT:
        unit, size = _choose_size_unit(result)
        rows = result.steps[result.steps["device"] == _select_main_gpu(result)["device"]]
        lines = [
            Series(label, list(rows["step"]), list(rows[key] / size), "line_and_points")
            for key, label in (("peak_bytes", "Peak"), ("end_bytes", "At its end"))
        ]
        plot = Plot("Memory in use in each step", "Step", f"In use ({unit})", lines)
        yield Section("Step by step", [plot])
    if result.kinds["kind"].nunique() > 1:
        columns = [
            *_build_gpu_column(result),
            Column("kind", "Kind"),
            Column("peak_bytes", "Peak", "bytes"),
        ]
        note = Paragraph(
            "Pinned memory is host memory, and is excluded from the other figures on this page."
        )
        pinned = bool((result.kinds["kind"] == "pinned").any())
        yield Section("By kind of memory", [Table(result.kinds, columns), *[note] * pinned])


def _find_unavailable_topics(result: Memory) -> Iterator[tuple[str, str]]:
    """Yield (topic, advice) if there are too few steps to measure growth."""
    if result.devices["growth_bytes_per_step"].isna().all():
        yield (
            "Memory growth",
            f"It needs {MIN_STEP_COUNT} steps after warm-up. Record more of the loop, or name its "
            "range with --step PATTERN.",
        )


def build_report_part(result: Memory) -> ReportPart:
    use = _build_usage_section(result)
    sections = [Section("GPU memory", [Paragraph(_format_summary(result)), *use.blocks])]
    if result.devices["growth_bytes_per_step"].any():
        sections += _build_site_sections(result, MAX_REPORT_ROWS)
    return ReportPart(
        build_json(result),
        sections,
        _describe_method(result),
        dict(_find_unavailable_topics(result)),
    )
