"""The launch overhead report."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ncuan.analyses.overhead import (
    GRID,
    MIN_SPIKE_CYCLES,
    MIN_SPIKE_LAUNCHES,
    MISS_CYCLES,
    ORDER,
    SPIKE_DEVIATIONS,
    LaunchOverhead,
)
from ncuan.model import counters
from ncuan.model.commands import build_overhead_command
from ncuan.model.metrics import Values, to_records
from ncuan.report import common
from ncuan.report.common import format_kernel_subject, format_launch_count, shorten_distinct_names
from nscommon.diagnostics import Finding, register_finding_code
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Plot,
    Section,
    Segment,
    Series,
    StackedBar,
    Table,
)
from nscommon.units import format_count, format_share, format_significant, format_time, pluralize

_MIN_LOG_RATIO = 50
"""From this ratio of the largest to the smallest value, an axis is logarithmic."""
_FILE_OFFSET = 0.36
"""The horizontal spread of the files' points, in axis steps or doublings, so that they do not
overlap.
"""
_MAX_SERIES = 7
_MAX_TICKS = 14


def _build_plot(result: LaunchOverhead) -> Plot:
    """Plot one series per file or, for one file, per kernel."""
    x, x_label, ticks = _build_x_axis(result)
    launches = result.launches.assign(x=x).dropna(subset=["x", "overhead_cycles"])
    log_x = result.by != ORDER and ticks is None and _needs_log_axis(launches["x"])
    description = "Each point is the estimated overhead of one launch."
    if len(result.profiles) > 1:
        groups = launches["file"]
        if log_x or ticks:
            offset = pd.factorize(groups)[0] / (len(result.profiles) - 1) - 0.5
            shift = offset * _FILE_OFFSET
            launches["x"] = launches["x"] * 2**shift if log_x else launches["x"] + shift
            description += " The files are drawn slightly apart."
    else:
        names = shorten_distinct_names(launches["kernel"])
        frequent = launches["kernel"].value_counts().index[:_MAX_SERIES]
        groups = launches["kernel"].map(names).where(launches["kernel"].isin(frequent), "")
    series = [
        Series(
            str(label) or "Others",
            rows["x"].tolist(),
            rows["overhead_cycles"].tolist(),
            category=None if label else "unknown",
        )
        for label, rows in launches.groupby(groups, sort=False)
    ]
    series.sort(key=lambda each: each.category is None)
    spikes = launches[launches["spike"].notna()]
    if len(spikes):
        cycles = spikes["overhead_cycles"].tolist()
        series.append(Series("Spike", spikes["x"].tolist(), cycles, "rings", "outlier"))
    span = [launches["x"].min(), launches["x"].max()]
    if result.floor_cycles is not None:
        floor = [result.floor_cycles] * 2
        series.append(Series("Empty kernel", span, floor, "dashed", "reference"))
    if (launches["overhead_cycles"] < 0).any():
        series.append(Series("", span, [0, 0], "line", "reference"))
    return Plot(
        description,
        x_label,
        "Overhead, cycles",
        series,
        log_x=log_x,
        log_y=_needs_log_axis(launches["overhead_cycles"]),
        x_ticks=ticks,
    )


def _needs_log_axis(values: Values) -> bool:
    """Return whether `values` are positive and span at least `_MIN_LOG_RATIO`."""
    return bool(len(values) and 0 < values.min() * _MIN_LOG_RATIO <= values.max())


def _build_x_axis(result: LaunchOverhead) -> tuple[Values, str, Mapping[float, str] | None]:
    """Return (x per launch, axis title, tick labels or None if it is numeric)."""
    if result.by == GRID:
        return result.launches["blocks"], "Grid size, in blocks", None
    if result.by == ORDER:
        order = result.launches.groupby("file", sort=False).cumcount()
        return order.astype(float), "Launch order", None
    label = result.labels[result.by]
    numbers = pd.to_numeric(label, errors="coerce").astype(float)
    if (np.isfinite(numbers) & (numbers.abs() < 1e30) | label.isna()).all():
        return numbers, result.by, None
    codes, categories = pd.factorize(label)
    step = -(-len(categories) // _MAX_TICKS)
    ticks = {
        float(code): str(category) for code, category in enumerate(categories) if code % step == 0
    }
    return pd.Series(codes, dtype=float).where(codes >= 0), result.by, ticks


_SPIKE_LABELS = {
    "small": "Small enough to be a cache or TLB miss",
    "large": "Too large for one cache or TLB miss",
}
METHOD = (
    f"Overhead cycles = {counters.ELAPSED_MAX} − {counters.ACTIVE_MAX}. The overhead time is the "
    f"same fraction of {counters.DURATION}.",
    "This estimates the GPU-side cost only: from the start trigger to the first active SM, and "
    "from the last warp to the stop trigger. Driver and host time are not in it; nsysan launches "
    "shows those.",
    f"A spike is over {SPIKE_DEVIATIONS} robust standard deviations, and over "
    f"{MIN_SPIKE_CYCLES} cycles, above the median of at least {MIN_SPIKE_LAUNCHES} launches of one "
    "kernel, grid and block.",
)

_MIN_COSTLY_SHARE = 0.2
"""From this share of a kernel's duration, fewer and larger launches are advised."""
register_finding_code("short_kernel", "Launch overhead is a fifth or more of a kernel's duration.")
register_finding_code(
    "spikes", "Some launches have far more overhead than others of the same kernel."
)


def describe_overhead(result: LaunchOverhead) -> Document:
    launches = common.to_integer_columns(result.launches.drop(columns="file"))
    labels = result.labels.drop(columns=launches.columns, errors="ignore")
    return Document(
        analysis="overhead",
        title="Launch overhead",
        inputs=[profile.path for profile in result.profiles],
        context=common.build_context(result.profiles),
        verdict=format_summary(result),
        data={**build_json(result), **common.build_collection_json(result.profiles)},
        table=pd.concat([launches, labels], axis=1),
        warnings=result.warnings,
        key_metrics=build_key_metrics(result),
        overview=build_overview(result),
        findings=build_findings(result),
        sections=[
            *build_sections(result),
            *([_build_launch_section(result)] if len(result.files) == 1 else []),
            common.build_collection_section(result.profiles),
        ],
        unavailable=list_unavailable(result),
        main_chart_type=Plot,
        method=METHOD,
    )


def build_findings(result: LaunchOverhead) -> list[Finding]:
    return [*_find_short_kernels(result), *_find_spikes(result)]


def _find_short_kernels(result: LaunchOverhead) -> list[Finding]:
    """Return findings for the top kernels whose overhead is a large share of time."""
    names = shorten_distinct_names(result.kernels["kernel"])
    costly = result.kernels[result.kernels["median_share"] >= _MIN_COSTLY_SHARE]
    costly = costly.sort_values("total_overhead_ns", ascending=False).drop_duplicates("kernel")
    return [
        Finding(
            "short_kernel",
            f"{format_kernel_subject(names[row['kernel']])} is short relative to its launch "
            "overhead",
            f"Overhead is {format_share(row['median_share'])} of its "
            + (
                f"median launch ({format_launch_count(row['launches'])})"
                if row["launches"] > 1
                else "one launch"
            )
            + (f" in {row['file']}" if len(result.files) > 1 else "")
            + ".",
            "Give each launch more work, or fuse the kernel with adjacent kernels.",
            round(row["total_overhead_ns"]) if pd.notna(row["total_overhead_ns"]) else None,
        )
        for row in to_records(costly.head(common.MAX_FINDINGS))
    ]


def _find_spikes(result: LaunchOverhead) -> Iterator[Finding]:
    """Yield at most one finding, which summarizes all overhead spikes."""
    spikes = result.launches[result.launches["spike"].notna()]
    if len(spikes):
        small = int((spikes["spike"] == "small").sum())
        yield Finding(
            "spikes",
            f"{pluralize(len(spikes), 'spike')} among {format_launch_count(len(result.launches))}",
            f"The largest is {format_count(spikes['spike_cycles'].max())} cycles above its "
            f"kernel's median on that grid. Small enough to be a cache or TLB miss (under "
            f"{MISS_CYCLES} cycles): {small:,} of {len(spikes):,}."
            + (" Noise between passes can look the same." if (spikes["passes"] > 1).any() else ""),
            "Use the median. If large spikes recur, check what else was using the GPU.",
        )


def build_json(result: LaunchOverhead) -> dict[str, object]:
    launches = common.to_integer_columns(result.launches.drop(columns="file"))
    return {
        "launches": common.iter_labeled_rows(launches, result.labels),
        "kernels": result.kernels.drop(columns="file").rename(columns={"kernel": "name"}),
        "files": result.files.drop(columns="file"),
        "floor_cycles": result.floor_cycles,
    }


def _format_cycles(row: dict[str, Any]) -> str:
    """Format the row's median overhead as "N cycles (time)"."""
    time = f" ({format_time(row['median_ns'])})" if pd.notna(row["median_ns"]) else ""
    return f"{format_count(row['median_cycles'])} cycles{time}"


def format_summary(result: LaunchOverhead) -> str:
    files = to_records(result.files)
    if len(files) > 1:
        medians = "; ".join(f"{_format_cycles(row)} in {row['file']}" for row in files[:4])
        return (
            "The median launch overhead is an estimated "
            f"{medians}{('; …' if len(files) > 4 else '')}."
        )
    [row] = files
    if row["launches"] == 1:
        share = format_share(row["median_share"])
        return f"The launch overhead is an estimated {_format_cycles(row)}, {share} of the launch."
    text = f"The median launch overhead is an estimated {_format_cycles(row)}"
    if row["min_cycles"] < 0:
        return f"{text}, but negative values show that these counters cannot measure it."
    if pd.notna(row["total_overhead_ns"]):
        share = format_share(row["total_overhead_ns"] / row["total_duration_ns"])
        return f"{text}, and overhead is {share} of all kernel time."
    return f"{text}."


def build_key_metrics(result: LaunchOverhead) -> list[KeyMetric]:
    files = to_records(result.files)
    key_metrics = []
    if len(files) > 1:
        for row in files[:4]:
            basis = (
                f"median of {format_launch_count(row['launches'])}; interquartile range "
                f"{_format_quartiles(row)}"
            )
            key_metrics.append(
                KeyMetric(row["file"], f"{format_count(row['median_cycles'])} cycles", basis)
            )
    else:
        key_metrics += _build_file_metrics(files[0])
    if result.floor_cycles is not None:
        floor = f"{format_count(result.floor_cycles)} cycles"
        key_metrics.append(KeyMetric("Floor", floor, "an empty kernel's overhead"))
    return key_metrics


def _format_quartiles(row: dict[str, Any]) -> str:
    """Format the interquartile range of overhead cycles as "low to high"."""
    low, high = (format_count(row[f"{side}_quartile_cycles"]) for side in ("lower", "upper"))
    return f"{low} to {high}"


def _build_file_metrics(row: dict[str, Any]) -> Iterator[KeyMetric]:
    several = row["launches"] > 1
    over = f"median of {format_launch_count(row['launches'])}" if several else "of the one launch"
    yield KeyMetric("Overhead", f"{format_count(row['median_cycles'])} cycles", f"estimate, {over}")
    if pd.notna(row["median_ns"]):
        yield KeyMetric("As time", format_time(row["median_ns"]), "at each launch's own clock")
    basis = "of a launch's elapsed cycles" + (", median" if several else "")
    yield KeyMetric("Share", format_share(row["median_share"]), basis)
    if several:
        extremes = f"{format_count(row['min_cycles'])} to {format_count(row['max_cycles'])}"
        yield KeyMetric(
            "Interquartile range", _format_quartiles(row), f"cycles; all lie within {extremes}"
        )


def build_overview(result: LaunchOverhead) -> list[Block]:
    """Build one bar per file, except for a file with negative overhead, which cannot be drawn."""
    return [
        StackedBar(
            f"Kernel time, {format_time(row['total_duration_ns'])}"
            + (f", in {row['file']}" if len(result.files) > 1 else ""),
            [
                Segment(
                    "An SM was active",
                    row["total_duration_ns"] - row["total_overhead_ns"],
                    "compute",
                ),
                Segment("Launch overhead (estimate)", row["total_overhead_ns"], "launch_latency"),
            ],
        )
        for row in to_records(result.files)
        if pd.notna(row["total_overhead_ns"]) and row["min_cycles"] >= 0
    ]


def _build_file_column(result: LaunchOverhead) -> list[Column]:
    """Return a list with the File column, or [] for a single input."""
    return [Column("file", "File")] if len(result.files) > 1 else []


def build_sections(result: LaunchOverhead) -> Iterator[Section]:
    if len(result.launches) > 1:
        against = {GRID: "grid size", ORDER: "launch order"}.get(result.by, result.by)
        yield Section(
            f"Overhead against {against}", [_build_plot(result), *_build_axis_table(result)]
        )
        yield _build_kernel_section(result)
    spikes = result.launches[result.launches["spike"].notna()]
    if len(spikes):
        rows = spikes.assign(reading=spikes["spike"].map(_SPIKE_LABELS))
        columns = [
            Column("kernel", "Kernel", "name"),
            *_build_file_column(result),
            Column("id", "Launch", "count"),
            Column("grid", "Grid", "formatted"),
            Column("overhead_cycles", "Cycles", "count"),
            Column("spike_cycles", "Above median", "count"),
            Column("reading", "Interpretation"),
        ]
        rows = rows.sort_values("spike_cycles", ascending=False)
        yield Section(
            "Spikes", [Table(rows, common.select_nonempty_columns(rows, columns), limit=8)]
        )
    yield from _build_shortcut_section(result)


def _build_axis_table(result: LaunchOverhead) -> Iterator[Table]:
    """Tabulate the chart's medians with one column per file, if any x value has several
    launches.
    """
    if result.by == ORDER:
        return
    values = result.launches["blocks"] if result.by == GRID else result.labels[result.by]
    groups = result.launches.groupby([values.rename("x"), "file"], sort=False)["overhead_cycles"]
    medians = groups.median().unstack().reindex(values.dropna().unique())
    if len(medians) == len(result.launches):
        return
    files = result.files["file"].tolist()
    rows = medians.reindex(columns=files).set_axis([f"file{i}" for i in range(len(files))], axis=1)
    rows = (rows.sort_index() if result.by == GRID else rows).rename_axis("x").reset_index()
    first = Column("x", "Blocks", "count") if result.by == GRID else Column("x", result.by)
    labels = [f"Median cycles, {name}" for name in files] if len(files) > 1 else ["Median cycles"]
    yield Table(rows, [first, *(Column(f"file{i}", n, "count") for i, n in enumerate(labels))])


def _build_kernel_section(result: LaunchOverhead) -> Section:
    kernels = result.kernels
    cost = kernels["total_overhead_ns"].fillna(kernels["median_cycles"] * kernels["launches"])
    rows = kernels.assign(
        cost=cost.groupby(kernels["kernel"]).transform("sum"),
        middle=pd.Series(
            [
                _format_quartiles(row) if row["launches"] > 1 else None
                for row in to_records(kernels)
            ],
            dtype=object,
        ),
    ).sort_values(["cost", "kernel"], ascending=False, kind="stable")
    columns = [
        Column("kernel", "Kernel", "name"),
        *_build_file_column(result),
        Column("launches", "Launches", "count"),
        Column("median_cycles", "Median cycles", "count"),
        Column("middle", "Interquartile range", "formatted"),
        Column("above_floor_cycles", "Above floor", "count"),
        Column("median_ns", "Median time", "time"),
        Column("median_share", "Of its launch", "bar"),
    ]
    table = Table(rows, common.select_nonempty_columns(rows, columns))
    return Section("Overhead by kernel, largest total first", [table])


def _build_shortcut_section(result: LaunchOverhead) -> Iterator[Section]:
    """Yield a note on the error of estimating overhead from average active cycles."""
    launches = result.launches[result.launches["overhead_cycles"] > 0]
    ratios = (launches["shortcut_cycles"] / launches["overhead_cycles"]).dropna()
    if len(ratios):
        size = f"{format_significant(ratios.median())} times the estimate"
        if len(ratios) > 1:
            size += f" in the median launch, and up to {format_significant(ratios.max())} times"
        text = (
            "The details page's “Elapsed Cycles” minus “SM Active Cycles” is not the overhead: "
            "the second is an average over all SMs, so the difference also counts SMs that had no "
            f"block or finished early. Here it would give {size}."
        )
        yield Section("How far the .avg shortcut would be off", [Paragraph(text)])


def _build_launch_section(result: LaunchOverhead) -> Section:
    rows = result.launches
    label = []
    if result.by not in (GRID, ORDER):
        rows, label = rows.assign(label=result.labels[result.by]), [Column("label", result.by)]
    named = (rows["kernel"] != counters.UNNAMED).any()
    columns = [
        *([Column("kernel", "Kernel", "name")] if named else []),
        *label,
        Column("id", "Launch", "count"),
        Column("duration_ns", "Duration", "time"),
        Column("elapsed_cycles", "Elapsed cycles", "count"),
        Column("active_cycles", "Active cycles", "count"),
        Column("overhead_cycles", "Overhead cycles", "count"),
        Column("overhead_ns", "Overhead time", "time"),
        Column("overhead_share", "Of elapsed", "share"),
        Column("shortcut_cycles", "With .avg", "count"),
    ]
    return Section("Each launch", [Table(rows, common.select_nonempty_columns(rows, columns))])


def list_unavailable(result: LaunchOverhead) -> dict[str, str]:
    """Map each topic that the profiles cannot show to how to record it."""
    topics = {}
    if result.launches["duration_ns"].isna().all():
        topics["Overhead as time"] = (
            f"There are no durations. Record with: {build_overhead_command()}"
        )
    if result.floor_cycles is None:
        topics["The floor"] = (
            "No launch costs less than an empty kernel's. Record one in the same way, and give "
            "that file to ncuan overhead --floor."
        )
    if result.launches["shortcut_cycles"].isna().all():
        topics["The .avg shortcut's error"] = (
            f"It needs {counters.DETAILS_ACTIVE}, which ncu's raw page lists with the maximum."
        )
    return topics
