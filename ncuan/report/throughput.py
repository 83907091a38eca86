"""The throughput report."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from ncuan.analyses.throughput import (
    BOUND_SHARE,
    LAUNCH_BOUND_SHARE,
    VISIBLE_SHARE,
    CounterThroughput,
)
from ncuan.model.commands import build_throughput_command
from ncuan.model.counters import (
    INTEGER,
    KINDS_OF_WORK,
    NO_DRAM_COUNTERS,
    PRECISION_NAMES,
    PRECISIONS,
    get_work_unit,
)
from ncuan.model.metrics import to_records
from ncuan.model.operations import get_device_column
from ncuan.report import common
from ncuan.report.arithmetic import iter_calculation_steps
from ncuan.report.common import (
    MAX_FINDINGS,
    NOT_MEASURED,
    format_kernel_subject,
    format_launch_count,
    shorten_distinct_names,
)
from ncuan.report.roofline import RooflinePoint, build_roofline
from nscommon.diagnostics import Finding, register_finding_code
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    NumberedList,
    Paragraph,
    Plot,
    Section,
    Segment,
    ShellCommand,
    StackedBar,
    Table,
)
from nscommon.units import format_quantity, format_share, format_time


class BoundText(NamedTuple):
    label: str
    phrase: str
    category: str
    next_step: str = ""


BOUNDS = {
    "compute": BoundText(
        "Arithmetic",
        "is bound by arithmetic",
        "compute",
        "Do fewer operations, or do them in a narrower type.",
    ),
    "memory": BoundText(
        "DRAM",
        "is bound by DRAM bandwidth",
        "transfer",
        "Move fewer bytes: fuse it with adjacent kernels, or use smaller types.",
    ),
    "launch": BoundText(
        "Launch",
        "is bound by launch overhead",
        "launch_latency",
        "Give each launch more work, or fuse it with adjacent kernels.",
    ),
    "neither": BoundText(
        "Something else",
        "is near neither roof",
        "startup",
        "To find what limits it, run: ncuan diagnose FILE",
    ),
    "unknown": BoundText("Unknown", "", "idle"),
}
register_finding_code("bound_compute", "A kernel runs near the GPU's peak rate of arithmetic.")
register_finding_code("bound_memory", "A kernel runs near the GPU's peak DRAM bandwidth.")
register_finding_code("bound_launch", "Launch overhead is at least half of a kernel's duration.")
register_finding_code("bound_neither", "A kernel is near neither the arithmetic nor the DRAM roof.")
_ON_TENSOR_CORES = {"tensor": "on tensor cores", INTEGER: "in integers on tensor cores"}


def _format_peak_share(
    result: CounterThroughput, key: str, share: float, peak: float, unit: str
) -> str:
    """Format "N% of a peak of X", noting if the peak `key` is an estimate."""
    estimated = (result.arithmetic[key].origins == "estimate").any()
    kind = "an estimated peak" if estimated else "a peak"
    return f"{format_share(share)} of {kind} of {format_quantity(peak, unit)}"


def _format_achieved_rates(result: CounterThroughput, row: dict[str, Any]) -> list[str]:
    """Return a kernel's compute rate and DRAM rate as text, the one nearer its peak first."""
    sides = []
    if isinstance(precision := row["precision"], str):
        timed = pd.notna(row["duration_ns"])
        amount = row["main_flops_per_second" if timed else "main_flops"]
        where = _ON_TENSOR_CORES.get(precision, f"in {PRECISION_NAMES[precision]}")
        unit = get_work_unit(precision) + ("/s" if timed else "")
        text = f"{format_quantity(amount, unit)} {where}"
        if pd.notna(row["compute_share"]):
            peak = f"peak_{precision}"
            text += f", {_format_peak_share(result, peak, row['compute_share'], row[peak], unit)}"
        sides.append(text)
    if pd.notna(row["dram_bytes_per_second"]):
        text = f"{format_quantity(row['dram_bytes_per_second'], 'B/s')} of DRAM traffic"
        if pd.notna(row["dram_share"]):
            peak = "peak_bytes_per_second"
            text += f", {_format_peak_share(result, peak, row['dram_share'], row[peak], 'B/s')}"
        sides.insert(0 if row["dram_share"] > row["compute_share"] else len(sides), text)
    elif pd.notna(row["dram_bytes"]):
        sides.append(f"{format_quantity(row['dram_bytes'], 'B')} of DRAM traffic")
    return sides


def build_bound_findings(result: CounterThroughput) -> list[Finding]:
    """Report each kernel's potential saving: its time above that at the nearer peak."""
    kernels = result.kernels[result.kernels["bound"] != "unknown"]
    nearer = kernels[["compute_share", "dram_share"]].max(axis=1).fillna(0).clip(upper=1)
    ranked = kernels.assign(gain_ns=kernels["duration_ns"] * (1 - nearer))
    ranked = ranked.sort_values("gain_ns", ascending=False).head(MAX_FINDINGS)
    names = shorten_distinct_names(result.kernels["kernel"])
    return [
        Finding(
            f"bound_{row['bound']}",
            f"{format_kernel_subject(names[row['kernel']])} {BOUNDS[row['bound']].phrase}",
            f"In {format_time(row['duration_ns'])} it reaches "
            f"{[*_format_achieved_rates(result, row), 'nothing that was counted'][0]}. The gain "
            "is for the same work at that peak.",
            BOUNDS[row["bound"]].next_step,
            round(row["gain_ns"]),
        )
        for row in to_records(ranked)
    ]


_MIN_DOMINANT_SHARE = 0.3
"""The share of kernel time from which one kernel represents the profile in the summary."""
_MAX_CALCULATIONS = 3
_MAX_PLOTTED_LAUNCHES = 100
"""With more launches, the roofline has one point per kernel."""
_MIN_DISTINCT_PEAK_RATIO = 1.3
"""Peaks that differ by less than this factor are one peak at two clocks."""
_MAX_PRECISIONS = 3
METHOD = (
    "FLOPs are thread instructions: add + multiply + 2 × fused multiply-add. An FP16 instruction "
    "works on two values and counts double. Tensor FLOPs add up the floating-point paths that do "
    "not overlap. Integer tensor work is counted in the same way, in OPs.",
    "Rates divide by kernel time, not by the program's. Prefixes are decimal. A kernel's FLOP/s "
    "and intensity are those of the precision nearest its peak.",
    "Peaks are at the clock measured in the run. One called an estimate comes from the GPU's "
    "attributes, because the file has no peak counter.",
    f"A kernel is bound by arithmetic or DRAM from {BOUND_SHARE:.0%} of that peak, and by its "
    f"launch where overhead is {LAUNCH_BOUND_SHARE:.0%} of its duration.",
)


def describe_throughput(result: CounterThroughput) -> Document:
    profiles = [result.profile, *filter(None, [result.durations])]
    table = result.launches.drop(columns=["tensor_unknown", "main_flops", "main_flops_per_second"])
    return Document(
        analysis="throughput",
        title="Throughput from counters",
        inputs=[profile.path for profile in profiles],
        context=common.build_context(profiles),
        verdict=format_summary(result),
        data={**build_json(result), **common.build_collection_json([result.profile])},
        table=common.to_integer_columns(table),
        warnings=result.warnings,
        key_metrics=build_key_metrics(result),
        overview=build_overview(result),
        findings=build_bound_findings(result),
        sections=[
            *build_sections(result),
            build_calculation_section(result),
            common.build_collection_section([result.profile]),
            *(
                [build_command_section()]
                if list_unavailable(result) and result.profile.metadata.tool != "nvprof"
                else []
            ),
        ],
        unavailable=list_unavailable(result),
        main_chart_type=Plot,
        method=METHOD,
    )


def build_json(result: CounterThroughput) -> dict[str, object]:
    kernels = _to_json_rows(result.kernels.rename(columns={"kernel": "name"}))
    return {
        "launches": _iter_json_launches(result),
        "kernels": [_build_json_row(row, ("name", "launches", "time_share")) for row in kernels],
        "collect_command": build_throughput_command(),
        "total": _build_json_row(_to_json_rows(result.total)[0], ("launches",)),
    }


def _iter_json_launches(result: CounterThroughput) -> Iterator[dict[str, object]]:
    origins = pd.DataFrame({key: quantity.origins for key, quantity in result.arithmetic.items()})
    identity = ("id", "kernel", "grid", "block", "invocations")
    for row, origin in zip(_to_json_rows(result.launches), to_records(origins), strict=True):
        yield {**_build_json_row(row, identity), "origins": origin}


def _to_json_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return to_records(common.to_integer_columns(table))


def _build_json_row(row: dict[str, Any], identity: tuple[str, ...]) -> dict[str, object]:
    """Nest a flat row's figures by precision, copying the `identity` keys."""

    def select_by_precision(pattern: str) -> dict[str, object]:
        return {precision: row[pattern.format(precision)] for precision in PRECISIONS}

    return {
        **{key: row[key] for key in (*identity, "duration_ns")},
        "flops": select_by_precision("{}"),
        "flops_per_second": select_by_precision("{}_per_second"),
        "peak_flops_per_second": select_by_precision("peak_{}"),
        "share_of_peak": {
            **{kind: row[f"{kind}_share"] for kind in KINDS_OF_WORK},
            "dram": row["dram_share"],
        },
        "fp16_from_compiler": row["fp16_from_compiler"],
        "integer_ops": row[INTEGER],
        "integer_ops_per_second": row["integer_per_second"],
        "peak_integer_ops_per_second": row["peak_integer"],
        "dram_bytes": row["dram_bytes"],
        "dram_bytes_per_second": row["dram_bytes_per_second"],
        "peak_dram_bytes_per_second": row["peak_bytes_per_second"],
        "clock_hz": row["clock_hz"],
        "precision": row["precision"],
        "arithmetic_intensity": row["intensity"],
        "bound": row["bound"],
    }


def format_summary(result: CounterThroughput) -> str:
    kernels = result.kernels
    if kernels["duration_ns"].isna().all():
        [total] = to_records(result.total)
        counts = (
            " and ".join(_format_achieved_rates(result, total))
            or "no operation outside tensor cores"
        )
        return f"The counters show {counts}, but there is no duration to give a rate."
    row = to_records(kernels.head(1))[0]
    if row["time_share"] < _MIN_DOMINANT_SHARE:
        return _format_bound_shares(result)
    name = shorten_distinct_names(kernels["kernel"])[row["kernel"]]
    subject = format_kernel_subject(name)
    if len(kernels) > 1:
        subject += f" takes {format_share(row['time_share'])} of the kernel time and"
    sides = _format_achieved_rates(result, row)
    if not sides:
        return f"{subject} shows no operation outside tensor cores, and those were not measured."
    if row["bound"] == "unknown":
        return f"{subject} reaches {', and '.join(sides)}."
    return f"{subject} {BOUNDS[row['bound']].phrase}: {sides[0]}."


def _format_bound_shares(result: CounterThroughput) -> str:
    """Return a sentence on the shares of kernel time of the two largest bounds."""
    shares = result.kernels.groupby("bound")["time_share"].sum().sort_values(ascending=False)
    known = shares[shares >= VISIBLE_SHARE].drop("unknown", errors="ignore").head(2)
    clauses = [f"{format_share(share)} {BOUNDS[str(key)].phrase}" for key, share in known.items()]
    if shares.get("unknown"):
        clauses.append(f"the counters show no bound for {format_share(shares['unknown'])}")
    time = format_time(result.kernels["duration_ns"].sum())
    listed = ", and ".join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]]))
    return f"Of {time} in {len(result.kernels):,} kernels, {listed}."


def build_key_metrics(result: CounterThroughput) -> list[KeyMetric]:
    [total] = to_records(result.total)
    timed = pd.notna(total["duration_ns"])
    over = format_launch_count(total["launches"])
    key_metrics = (
        [KeyMetric("Kernel time", format_time(total["duration_ns"]), f"the sum of {over}")]
        if timed
        else []
    )
    kinds = [key for key in KINDS_OF_WORK if key != "fp16" or not total["fp16_from_compiler"]]
    largest = max((total[key] for key in kinds if pd.notna(total[key])), default=0)
    shown = [key for key in kinds if total[key] > 0 and total[key] >= largest * VISIBLE_SHARE]
    shown = sorted(shown, key=lambda key: -total[key])[:_MAX_PRECISIONS]
    sides = [(PRECISION_NAMES[key], key, f"peak_{key}", get_work_unit(key)) for key in shown]
    if pd.notna(total["dram_bytes"]):
        sides.append(("DRAM", "dram_bytes", "peak_bytes_per_second", "B"))
    for label, key, peak, unit in sides:
        amount = format_quantity(total[key], unit)
        if not timed:
            key_metrics.append(KeyMetric(label, amount, f"in {over}"))
            continue
        rate, basis = total[f"{key}_per_second"], f"{amount} over all kernel time"
        if total[peak] > 0:
            basis += (
                "; "
                f"{_format_peak_share(result, peak, rate / total[peak], total[peak], f'{unit}/s')}"
            )
        key_metrics.append(KeyMetric(label, format_quantity(rate, f"{unit}/s"), basis))
    if result.launches[list(PRECISIONS)].isna().all(axis=None):
        key_metrics.append(KeyMetric("FLOP/s", NOT_MEASURED, "no operation counters in this file"))
    elif total["tensor_unknown"]:
        key_metrics.append(
            KeyMetric("Tensor", NOT_MEASURED, "excluded from the figures on this page")
        )
    return key_metrics


def build_overview(result: CounterThroughput) -> list[Block]:
    """Return a bar of kernel time by bound; [] for one kernel or no known bound."""
    times = result.kernels.groupby("bound")["duration_ns"].sum()
    if len(result.kernels) < 2 or not times.drop("unknown", errors="ignore").sum():
        return []
    parts = [
        Segment(text.label, times.get(bound, 0), text.category) for bound, text in BOUNDS.items()
    ]
    return [
        StackedBar(f"Kernel time, {format_time(times.sum())}, by what bounds the kernel", parts)
    ]


def build_sections(result: CounterThroughput) -> Iterator[Section]:
    yield from _build_roofline_section(result)
    names = shorten_distinct_names(result.kernels["kernel"])
    rows = result.kernels.assign(
        short_name=result.kernels["kernel"].map(names),
        precision=result.kernels["precision"].map(PRECISION_NAMES),
        bound=result.kernels["bound"].map({key: text.label for key, text in BOUNDS.items()}),
    )
    timed = rows["duration_ns"].notna().any()
    main = "main_flops_per_second" if timed else "main_flops"
    rows["main"] = [
        format_quantity(amount, get_work_unit(kind) + ("/s" if timed else ""))
        if pd.notna(amount)
        else None
        for amount, kind in zip(rows[main], result.kernels["precision"], strict=True)
    ]
    columns = [
        Column("short_name", "Kernel", "name"),
        Column("launches", "Launches", "count"),
        Column("duration_ns", "Time", "time"),
        Column("precision", "Precision"),
        Column("main", "FLOP/s" if timed else "FLOPs", "formatted", NOT_MEASURED),
        Column("compute_share", "Of peak", "share"),
        Column("dram_bytes_per_second", "DRAM", "bandwidth", NOT_MEASURED)
        if timed
        else Column("dram_bytes", "DRAM", "bytes", NOT_MEASURED),
        Column("dram_share", "Of peak", "share"),
        Column("intensity", "FLOP per byte", "number"),
        Column("bound", "Bound"),
    ]
    yield Section(
        "What bounds each kernel", [Table(rows, common.select_nonempty_columns(rows, columns))]
    )
    if timed and rows[list(KINDS_OF_WORK)].notna().any(axis=None):
        yield _build_counts_section(result.kernels)


def _build_counts_section(kernels: pd.DataFrame) -> Section:
    """Return a table of each kernel's operations by precision, and DRAM bytes."""
    kinds = KINDS_OF_WORK if (kernels[INTEGER] > 0).any() else PRECISIONS
    rows = kernels.assign(
        **{
            kind: kernels[kind].map(partial(format_quantity, unit=get_work_unit(kind)), "ignore")
            for kind in kinds
        }
    )
    added = kernels["fp16_from_compiler"]
    rows["fp16"] = rows["fp16"].astype(object).mask(added, "(" + rows["fp16"].astype(str) + ")")
    columns = [
        Column("kernel", "Kernel", "name"),
        *(Column(kind, PRECISION_NAMES[kind], "formatted", NOT_MEASURED) for kind in kinds),
        Column("dram_bytes", "DRAM", "bytes", NOT_MEASURED),
    ]
    note = Paragraph("FP16 in brackets was most likely added by the compiler, to load constants.")
    return Section(
        "Operations and bytes, over each kernel's launches",
        [Table(rows, columns), *([note] if added.any() else [])],
    )


def _build_roofline_section(result: CounterThroughput) -> Iterator[Section]:
    """Yield a roofline with a point per launch, or per kernel if there are many."""
    rows = result.launches if len(result.launches) <= _MAX_PLOTTED_LAUNCHES else result.kernels
    names = shorten_distinct_names(result.kernels["kernel"])
    rank = {name: position for position, name in enumerate(names)}
    rows = rows[(rows["intensity"] > 0) & rows["duration_ns"].notna()]
    rows = rows.sort_values("kernel", key=lambda kernel: kernel.map(rank), kind="stable")
    whole = result.kernels["duration_ns"].sum()
    points = [
        RooflinePoint(
            names[row["kernel"]],
            row["intensity"],
            row["main_flops_per_second"],
            row["duration_ns"] / whole,
        )
        for row in to_records(rows)
    ]
    peaks = {
        key: rows.loc[rows["precision"] == key, f"peak_{key}"].dropna() for key in KINDS_OF_WORK
    }
    bandwidth = rows["peak_bytes_per_second"].dropna()
    plot = build_roofline(
        points,
        {key: _group_peaks(values) for key, values in peaks.items()},
        float(bandwidth.median()) if len(bandwidth) else None,
    )
    if plot is not None:
        if rows["tensor_unknown"].any():
            note = "Tensor-core work is not in it: a kernel that does any is drawn too low."
            plot = replace(plot, description=f"{plot.description} {note}")
        yield Section("Each kernel on the roofline", [plot])


def _group_peaks(peaks: "pd.Series[float]") -> list[float]:
    """Cluster `peaks`, since tensor cores have one per input type, and return each cluster's
    median.
    """
    peaks = peaks.sort_values()
    return (
        peaks.groupby((peaks / peaks.shift() > _MIN_DISTINCT_PEAK_RATIO).cumsum()).median().tolist()
    )


def build_calculation_section(result: CounterThroughput, limit: int = _MAX_CALCULATIONS) -> Section:
    """Show the calculation for the median launch of each of the `limit` longest kernels."""
    names = shorten_distinct_names(result.kernels["kernel"])
    blocks: list[Block] = []
    for kernel in result.kernels["kernel"].head(limit):
        launches = result.launches[result.launches["kernel"] == kernel]
        durations = launches["duration_ns"].dropna().sort_values(kind="stable")
        row = int(
            durations.index[(len(durations) - 1) // 2] if len(durations) else launches.index[0]
        )
        which = (
            "mean launch" if launches["invocations"][row] > 1 else f"launch {launches['id'][row]}"
        )
        if worked := list(iter_calculation_steps(result, row)):
            blocks += [
                Paragraph(f"{format_kernel_subject(names[kernel])}, {which}:"),
                NumberedList(worked),
            ]
    if len(names) > limit:
        blocks.append(Paragraph("For another kernel, run ncuan throughput with --kernel NAME."))
    return Section("The calculation, step by step", blocks)


def build_command_section() -> Section:
    """Return a section with the ncu command that collects all throughput metrics."""
    return Section(
        "The command that collects everything", [ShellCommand(build_throughput_command())]
    )


def list_unavailable(result: CounterThroughput, command: str = "") -> dict[str, str]:
    """Return a remedy per missing figure. `command` prefixes the options that it names."""
    launches = result.launches
    nvprof = result.profile.metadata.tool == "nvprof"
    collect = "collect the metrics" if nvprof else "record with the command above"
    topics = {}
    absent = [key for key in PRECISIONS if launches[key].isna().all()]
    if absent := [key for key in absent if key != "tensor" or launches["tensor_unknown"].any()]:
        kinds = ", ".join(PRECISION_NAMES[key] for key in absent)
        metrics = " flop_count_* (nvprof cannot count tensor-core work)" if nvprof else ""
        topics[f"{kinds} operations"] = f"Pass {command}--flops, or {collect}{metrics}."
    if get_device_column(result.profile, "compute_capability").isin(NO_DRAM_COUNTERS).all():
        if launches["dram_bytes"].isna().all():
            topics["DRAM traffic"] = f"Pass {command}--bytes: this GPU has no DRAM counters."
    elif launches["dram_bytes"].isna().all():
        metrics = " dram_read_transactions and dram_write_transactions" if nvprof else ""
        topics["DRAM traffic"] = f"Pass {command}--bytes, or {collect}{metrics}."
    elif launches["peak_bytes_per_second"].isna().all():
        topics["The share of peak bandwidth"] = (
            f"Pass {command}--peak-bandwidth{(f', or {collect}' if not nvprof else '')}."
        )
    if (
        launches["precision"].notna()
        & launches["compute_share"].isna()
        & launches["duration_ns"].notna()
    ).any():
        topics["The share of peak FLOP/s"] = (
            f"Pass {command}--peak-flops{(f', or {collect}' if not nvprof else '')}."
        )
    return topics
