"""The page that joins a trace with counters."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from ncuan.timeline import PRECISION_NAMES, Amount, ByPrecision, RooflinePoint, build_roofline
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Section,
    ShellCommand,
    Table,
)
from nscommon.kernels import shorten_kernel_name
from nscommon.profile import Profile
from nscommon.result import build_document
from nscommon.units import format_quantity, format_share, format_time
from nsysan.analyses.documents import (
    MAX_REPORT_ROWS,
    ReportPart,
    build_time_columns,
    create_document,
)
from nsysan.analyses.runner import CounterProfile, public, run_analysis
from nsysan.analyses.throughput.analysis import THROUGHPUT, Throughput

METHOD = (
    "Operation counts do not depend on how fast a run was, so each launch of the trace gets the "
    "mean counts of the counter run's launches with its name, grid and block. Times come from the "
    "trace. FLOPs are add + multiply + 2 × fused multiply-add. DRAM bytes depend on the caches, "
    "and are an estimate. Peaks are those of the counter run's clocks. Compilers also use an FP16 "
    "instruction to set registers, so a little FP16 can appear where the source has none.",
)
_MAX_DURATION_DIFFERENCE = 0.2
"""Durations under the two profilers that are further apart than this share get an explanation."""
_MIN_HEADLINE_SHARE = 0.01
"""A precision with a smaller share of the operations stays out of the headline."""
_ROOFLINE_POINTS = 40


@public
def throughput(
    profile: Profile,
    counters: CounterProfile | None = None,
    window: str = "api",
    device: int | None = None,
    *,
    kernel: str | None = None,
    flops: ByPrecision | None = None,
    dram_bytes: Amount | None = None,
) -> Throughput:
    """Join a trace with counters, or with `flops` and `dram_bytes` per launch of `kernel`."""
    given: dict[str, Any] = {
        "counters": counters,
        "kernel": kernel,
        "flops": flops,
        "dram_bytes": dram_bytes,
    }
    return run_analysis(THROUGHPUT, profile, window, device, step=None, **given)


@build_document.register
def build_throughput_document(result: Throughput) -> Document:
    document = create_document(
        result.scope,
        build_json(result),
        analysis="throughput",
        title="GPU throughput",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result),
        sections=[
            *build_sections(result),
            *[_build_command_section(result)] * result.scope.capture.is_nvidia,
        ],
        method=METHOD
        if result.counters
        else ["Your counts are per launch; times come from the trace."],
        table=result.kernels,
    )
    return add_counters_input(document, result.counters)


def add_counters_input(document: Document, path: str | None) -> Document:
    """Add the counter file at `path` to the document's inputs."""
    if path is None:
        return document
    context = {**document.context, "Counters": PurePath(path).name}
    return replace(document, inputs=[*document.inputs, path], context=context)


def _sum_window_ns(result: Throughput) -> int:
    """Sum the window over GPUs, like the active time, so that every rate is per GPU."""
    return result.scope.span.duration_ns * len(result.scope.gpus)


def _compute_rate(count: float | None, time_ns: int) -> float | None:
    """Return `count` per second, or None if it is None or `time_ns` is zero."""
    return None if count is None or not time_ns else count / time_ns * 1e9


def _compute_flop_rates(result: Throughput, time_ns: int) -> Mapping[str, float | None]:
    return {precision: _compute_rate(count, time_ns) for precision, count in result.flops.items()}


def build_json(result: Throughput) -> dict[str, object]:
    window_ns = _sum_window_ns(result)
    return {
        "coverage": result.coverage,
        "active_ns": result.active_ns,
        "flops": result.flops,
        "flops_per_active_second": _compute_flop_rates(result, result.active_ns),
        "flops_per_window_second": _compute_flop_rates(result, window_ns),
        "dram_bytes": result.dram_bytes,
        "dram_bytes_per_active_second": _compute_rate(result.dram_bytes, result.active_ns),
        "dram_bytes_per_window_second": _compute_rate(result.dram_bytes, window_ns),
        "peaks": result.peaks,
        "estimated_peaks": result.estimated_peaks,
        "kernels": result.kernels.assign(difference=_explain_duration_differences(result)),
        "ncu_command": result.command,
    }


def _find_main_precisions(result: Throughput) -> list[str]:
    """Return up to two precisions with the most FLOPs, ignoring compiler-made FP16."""
    counts = {precision: count for precision, count in result.flops.items() if count}
    if result.compiler_fp16 > counts.get("fp16", 0) / 2:
        del counts["fp16"]
    largest = sorted(counts, key=counts.__getitem__, reverse=True)
    return [p for p in largest if counts[p] >= _MIN_HEADLINE_SHARE * sum(counts.values())][:2]


def format_summary(result: Throughput) -> str:
    rates = _compute_flop_rates(result, result.active_ns)
    reached = [
        format_quantity(rates[p], "FLOP/s") + f" in {PRECISION_NAMES[p]}"
        for p in _find_main_precisions(result)
    ]
    if result.dram_bytes is not None:
        rate = format_quantity(_compute_rate(result.dram_bytes, result.active_ns), "B/s")
        reached.append(f"{rate} of DRAM traffic" if result.counters else rate)
    listed = (
        " and ".join(filter(None, [", ".join(reached[:-1]), *reached[-1:]]))
        or "no counted operations"
    )
    unmeasured = (
        "; tensor-core work was not measured"
        if result.counters and result.flops["tensor"] is None
        else ""
    )
    subject = "the GPU" if len(result.scope.gpus) == 1 else "the average GPU"
    return f"While the matched kernels ran, {subject} reached {listed}{unmeasured}."


def _build_key_metrics(result: Throughput) -> list[KeyMetric]:
    active, window_ns = (f"over {format_time(result.active_ns)} active", _sum_window_ns(result))
    metrics = [
        KeyMetric("Matched", format_share(result.coverage), "of the sum of kernel durations")
    ]
    rates = _compute_flop_rates(result, result.active_ns)
    for precision in _find_main_precisions(result):
        basis = f"{format_quantity(result.flops[precision], 'FLOP')} {active}"
        metrics.append(
            KeyMetric(
                PRECISION_NAMES[precision], format_quantity(rates[precision], "FLOP/s"), basis
            )
        )
    for precision in _find_main_precisions(result)[:1]:
        rate = format_quantity(_compute_flop_rates(result, window_ns)[precision], "FLOP/s")
        metrics.append(
            KeyMetric(
                f"{PRECISION_NAMES[precision]}, idle time included",
                rate,
                f"over the {format_time(window_ns)} "
                f"{'window' if len(result.scope.gpus) == 1 else 'of all windows'}",
            )
        )
    if result.dram_bytes is not None:
        rate = format_quantity(_compute_rate(result.dram_bytes, result.active_ns), "B/s")
        metrics.append(
            KeyMetric("Bandwidth", rate, f"{format_quantity(result.dram_bytes, 'B')} {active}")
        )
    return metrics


def _build_totals_table(result: Throughput) -> Table:
    amounts = [(PRECISION_NAMES[p], count, "FLOP", p) for p, count in result.flops.items()]
    amounts.append(("DRAM traffic", result.dram_bytes, "B", "bytes_per_second"))
    rows = []
    for label, count, unit, key in amounts:
        rate, peak = _compute_rate(count, result.active_ns), result.peaks.get(key)
        if count is not None:
            rates = (rate, _compute_rate(count, _sum_window_ns(result)), peak)
            cells = [
                format_quantity(count, unit),
                *(format_quantity(r, f"{unit}/s") for r in rates),
            ]
            cells[-1] += " (estimate)" if key in result.estimated_peaks else ""
            rows.append([label, *cells, rate / peak if rate is not None and peak else None])
        elif result.counters:
            rows.append([label, "not measured"])
    labels = ["What", "Total", "While active", "Over the window", "Peak"]
    columns = [
        Column("What", "What"),
        *(Column(label, label, "formatted") for label in labels[1:]),
        Column("share", "Active, of peak", "bar"),
    ]
    table = pd.DataFrame(
        [[*row, *[None] * (6 - len(row))] for row in rows], columns=[*labels, "share"]
    )
    return Table(table, columns if any(result.peaks.values()) else columns[:4])


def _explain_duration_differences(result: Throughput) -> "pd.Series[Any]":
    """Give the likely reasons for each kernel whose duration under ncu differs from the trace's."""
    settings = result.counter_settings
    flushed, locked = (
        settings.get("cache_control") != "none",
        settings.get("clock_control") != "none",
    )
    reasons: list[str | None] = []
    for row in result.kernels.to_dict("records"):
        extra_ns = row["counters_duration_ns"] - row["trace_duration_ns"]
        if not abs(extra_ns) > _MAX_DURATION_DIFFERENCE * row["trace_duration_ns"]:
            reasons.append(None)
        elif extra_ns < 0:
            reasons.append(
                "ncu runs each kernel alone; in the trace it may have shared the GPU, or run at "
                "lower clocks"
            )
        else:
            likely = ["launch overhead"] if row["overhead_ns"] >= extra_ns / 2 else []
            likely += ["flushed caches"] * flushed + [
                "locked clocks" if locked else "clocks that drop between ncu's passes"
            ]
            reasons.append("likely " + ", ".join(likely))
    return pd.Series(reasons, dtype=object)


def build_sections(result: Throughput, limit: int = 12) -> Iterator[Section]:
    text = (
        f"Active is the {format_time(result.active_ns)} in which a matched kernel ran. They are "
        f"{format_share(result.coverage)} of kernel time."
    )
    yield Section(
        "Operations and bytes of the traced run", [_build_totals_table(result), Paragraph(text)]
    )
    kernels = result.kernels.assign(difference=_explain_duration_differences(result))
    name = Column("name", "Kernel", "kernel")
    partial = result.counters and result.flops["tensor"] is None
    columns = [
        name,
        Column("share", "Share of kernel time", "bar"),
        Column("count", "Launches", "count"),
    ]
    if (kernels["matched"] < kernels["count"]).any():
        columns.append(Column("matched", "Matched", "count"))
    columns.append(
        Column(
            "flops_per_second",
            "FLOP/s without tensor cores" if partial else "FLOP/s",
            "flop_rate",
            "none counted",
        )
    )
    columns += [
        Column("dram_bytes_per_second", "Bandwidth", "bandwidth"),
        Column("intensity", "FLOP per byte", "number"),
    ]
    if (kernels["spread"].head(limit) > _MIN_HEADLINE_SHARE).any():
        columns.append(Column("spread", "Spread of counts", "share"))
    blocks: list[Block] = [
        Table(kernels if result.counters else kernels[kernels["matched"] > 0], columns, limit)
    ]
    yield Section("FLOP/s and bandwidth of each kernel", [*blocks, *_build_roofline(result)])
    if len(timed := kernels[kernels["counters_duration_ns"].notna()]):
        columns = [
            name,
            *build_time_columns(
                trace_duration_ns="In the trace",
                counters_duration_ns="Under ncu",
                overhead_ns="Launch overhead under ncu, estimated",
            ),
        ]
        if timed["difference"].head(limit).notna().any():
            columns.append(
                Column(
                    "difference", f"Why, if over {_MAX_DURATION_DIFFERENCE:.0%} apart", missing=""
                )
            )
        yield Section(
            "Each kernel's mean duration under the two profilers", [Table(timed, columns, limit)]
        )


def _build_roofline(result: Throughput) -> Iterator[Block]:
    kernels = result.kernels.head(_ROOFLINE_POINTS)
    points = [
        RooflinePoint(
            shorten_kernel_name(row["name"], 40),
            row["intensity"],
            row["flops_per_second"],
            row["share"],
        )
        for row in kernels.to_dict("records")
    ]
    peaks = {p: result.peaks.get(p) or np.nan for p in _find_main_precisions(result)}
    if plot := build_roofline(points, peaks, result.peaks.get("bytes_per_second")):
        if result.counters and result.flops["tensor"] is None:
            caution = " Kernels that use tensor cores sit too low and too far left, or are absent."
            plot = replace(plot, description=plot.description + caution)
        yield plot


def _build_command_section(result: Throughput) -> Section:
    """Build the section with the ncu command that collects the top kernels' counters."""
    text = "A short run is enough, as long as it has each launch shape of the traced one."
    return Section(
        "The ncu command for the top kernels", [Paragraph(text), ShellCommand(result.command)]
    )


def build_report_part(result: Throughput) -> ReportPart:
    command = [_build_command_section(result)] if result.flops["tensor"] is None else []
    return ReportPart(
        build_json(result), [*build_sections(result, MAX_REPORT_ROWS), *command], METHOD
    )
