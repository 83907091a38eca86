"""Host time and GPU time for each NVTX range."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Plot,
    Section,
    Series,
    Table,
)
from nscommon.errors import MissingData
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import choose_time_unit, format_share, format_time, pluralize
from nsysan.analyses.documents import ReportPart, build_time_columns, create_document
from nsysan.analyses.runner import Analysis, public, run_analysis
from nsysan.model.arrays import NONE, get_category_codes, pack_keys, split_keys
from nsysan.model.gpu.operations import get_gpu_operations
from nsysan.model.gpu.overlap import warn_stream_overlap
from nsysan.model.gpu_usage import select_gpu_ranges
from nsysan.model.host.calls import LAUNCHES, warn_unmatched_launches
from nsysan.model.host.nvtx import RANGES, find_range_parents, get_nvtx_ranges, warn_unclosed_ranges
from nsysan.model.host.projection import Projection
from nsysan.model.intervals import Indices, get_bounds
from nsysan.model.scope import Scope, warn_hidden_kernels, warn_no_gpu_work
from nsysan.model.view import View, get_operations

_SUMMED_COLUMNS = ["host_ns", "gpu_span_ns", "gpu_busy_ns", "kernel_count", "kernel_ns"]
_SUMMED_COLUMNS += ["operation_count", "inferred_count"]
_TOP_KERNEL_COUNT = 3
_MAX_TREE_DEPTH = 32
"""Deeper ranges are missing from the tree, but count in the totals."""
_MIN_WARM_UP_REPEATS = 5
_WARM_UP_RATIO = 1.5
_WARM_UP_DEVIATIONS = 5
"""A leading repeat is warm-up if it exceeds the median by this ratio and this many MADs."""

_WARN_NESTED_IN_ITSELF = register_warning_code(
    "nested_in_itself", "A range is nested in a range of the same name."
)


@dataclass(frozen=True, repr=False)
class Ranges(Result):
    scope: Scope
    same_thread: bool
    ranges: pd.DataFrame
    """Totals per name or series, with the spread of host time over repeats."""
    tree: pd.DataFrame
    """The same totals for each nesting path, in depth-first order, with its `depth`."""
    instances: pd.DataFrame
    """One row per range."""
    kernels: pd.DataFrame
    """The top kernels of each name or series."""
    warnings: tuple[AnalysisWarning, ...]


def compute_range_times(view: View, *, same_thread: bool = False) -> Ranges:
    """Attribute to each range the GPU work that was launched while it was open.

    A range that overlaps the window counts in full. With `same_thread`, only launches from the
    range's own thread count, as in NVIDIA's reports.
    """
    profile, scope = view.profile, view.scope
    if get_nvtx_ranges(profile).empty:
        raise MissingData(
            profile.path,
            "has no NVTX ranges",
            "Add ranges to the program (nvtxRangePush, torch.cuda.nvtx.range) and record with: "
            f"{profile.metadata.capture.with_nvtx}",
        )
    (range_rows, groups), work = _select_ranges(view), get_operations(view)
    report_progress("Projecting GPU work onto NVTX ranges")
    launched, kernels = _project_gpu_work(view, same_thread)
    range_rows = range_rows.reset_index(drop=True)
    instances = range_rows[["name", "series", "domain", "start_ns"]].assign(
        host_ns=range_rows["end_ns"] - range_rows["start_ns"]
    )
    instances = pd.concat([instances, launched], axis=1)
    instances["gpu_start_ns"] = (
        instances["gpu_start_ns"].astype("Int64").where(launched["operation_count"] > 0)
    )
    instances["warm_up"] = _mark_warm_up(instances["host_ns"], groups)
    totals = _sum_by_key(instances, groups)
    tree, recursive = _build_tree(range_rows, instances, groups)
    return Ranges(
        scope,
        same_thread,
        _add_repeat_statistics(totals, instances, groups),
        tree,
        instances,
        _select_top_kernels(kernels, totals),
        (*scope.warnings, *_find_warnings(profile, scope, work, recursive)),
    )


def _select_ranges(view: View) -> tuple[pd.DataFrame, Indices]:
    """Return the ranges that overlap the window, and a group ID for each (series, domain)."""
    range_rows = select_gpu_ranges(view.profile, view.device)
    starts, ends = get_bounds(range_rows)
    on_host = view.window.host_intervals or view.window.intervals
    touches = view.window.contains_calls(starts) | (on_host.measure_overlap(starts, ends) > 0)
    if view.window.name != "session" and not touches.all():
        range_rows = range_rows[touches]
    return range_rows, pd.factorize(
        pack_keys(
            get_category_codes(range_rows["series"]), get_category_codes(range_rows["domain"])
        )
    )[0]


@persist
def _project_gpu_work(view: View, same_thread: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Attribute GPU work to NVTX ranges; return (range totals, kernel totals)."""
    range_rows, groups = _select_ranges(view)
    return Projection(
        view.profile, range_rows, get_operations(view), same_thread=same_thread
    ).compute_totals(groups)


def _sum_by_key(instances: pd.DataFrame, keys: Indices) -> pd.DataFrame:
    """Return the name, domain, count and summed columns of the instances per key."""
    groups = instances.groupby(keys)
    names = groups[["series", "domain"]].first().astype(object).rename(columns={"series": "name"})
    return pd.concat([names, groups.size().rename("count"), groups[_SUMMED_COLUMNS].sum()], axis=1)


def _mark_warm_up(host: "pd.Series[int]", groups: Indices) -> "pd.Series[bool]":
    """Mark each group's leading instances whose host time is far above its median."""
    by_group = host.groupby(groups)
    median = by_group.transform("median")
    deviation = (host - median).abs().groupby(groups).transform("median")
    slow = (host > _WARM_UP_RATIO * median) & (host - median > _WARM_UP_DEVIATIONS * deviation)
    return slow.groupby(groups).cummin() & (by_group.transform("size") >= _MIN_WARM_UP_REPEATS)


def _add_repeat_statistics(
    totals: pd.DataFrame, instances: pd.DataFrame, groups: Indices
) -> pd.DataFrame:
    """Return `totals` with median, extremes and warm-up added, sorted by host time."""
    host = instances["host_ns"].groupby(groups)
    warm_up = instances["host_ns"].where(instances["warm_up"], 0).groupby(groups)
    spread = totals.assign(
        host_median_ns=host.median(),
        host_min_ns=host.min(),
        host_max_ns=host.max(),
        gpu_busy_median_ns=instances["gpu_busy_ns"].groupby(groups).median(),
        warm_up_count=instances["warm_up"].groupby(groups).sum(),
        warm_up_ns=warm_up.sum(),
    )
    return spread.sort_values("host_ns", ascending=False, kind="stable", ignore_index=True)


def _select_top_kernels(kernels: pd.DataFrame, totals: pd.DataFrame) -> pd.DataFrame:
    """Return each range's largest kernels, with their share of its kernel time."""
    owner = totals.loc[kernels["group"]].reset_index(drop=True)
    kernels = kernels.assign(
        share=kernels["total_ns"] / owner["kernel_ns"].clip(lower=1), of=owner["kernel_ns"]
    )
    kernels.insert(0, "range", owner["name"])
    kernels = kernels.sort_values(["of", "group", "total_ns"], ascending=False, kind="stable")
    top = kernels.groupby("group").head(_TOP_KERNEL_COUNT)
    return top.drop(columns=["group", "of"]).reset_index(drop=True)


def _build_tree(
    range_rows: pd.DataFrame, instances: pd.DataFrame, groups: Indices
) -> tuple[pd.DataFrame, list[str]]:
    """Return the totals per nesting path, and the names that are nested in themselves."""
    parents = find_range_parents(range_rows)
    nodes = np.full(len(range_rows) + 1, NONE)  # The extra entry is the parent of the roots.
    paths: list[tuple[int, int]] = []
    level = np.flatnonzero(parents == NONE)
    for _ in range(_MAX_TREE_DEPTH):
        numbers, keys = pd.factorize(pack_keys(nodes[parents[level]], groups[level]))
        nodes[level] = numbers + len(paths)
        paths += [split_keys(key) for key in keys.tolist()]
        if not len(level := np.flatnonzero((nodes[:-1] == NONE) & (nodes[parents] != NONE))):
            break
    children = defaultdict(list)
    for node, (parent, _) in enumerate(paths):
        children[parent].append(node)
    depths: dict[int, int] = {}
    recursive = []

    def visit_node(node: int, ancestors: tuple[int, ...]) -> None:
        depths[node] = len(ancestors)
        if paths[node][1] in ancestors:
            recursive.append(node)
        for child in children[node]:
            visit_node(child, (*ancestors, paths[node][1]))

    for root in children[NONE]:
        visit_node(root, ())
    tree = _sum_by_key(instances, nodes[:-1]).loc[list(depths)]
    tree.insert(0, "depth", list(depths.values()))
    return tree.reset_index(drop=True), list(dict.fromkeys(tree.loc[recursive, "name"]))


def _find_warnings(
    profile: Profile, scope: Scope, work: pd.DataFrame, recursive: list[str]
) -> Iterator[AnalysisWarning]:
    yield from warn_no_gpu_work(profile, scope)
    if recursive:
        yield _WARN_NESTED_IN_ITSELF(
            f"Ranges such as “{shorten_name(recursive[0], 40)}” are nested in ranges of the same "
            "name, so their totals per name count some time twice.",
            "Read them in the tree, which separates the levels.",
        )
    yield from warn_unmatched_launches(profile, work, "They belong to no range.")
    yield from warn_hidden_kernels(profile)
    yield from warn_stream_overlap(profile, scope.mark_selected_gpus(get_gpu_operations(profile)))
    yield from warn_unclosed_ranges(profile)


RANGE_TIMES = Analysis("ranges", compute_range_times, [LAUNCHES, RANGES], needs_work=False)


METHOD = (
    "GPU work belongs to the NVTX ranges that were open when it was launched. Host is the range's "
    "own length, GPU span runs from its first work to its last, and GPU busy is the union of that "
    "work. A range includes those inside it; figures are sums over its repeats.",
)
_MIN_PLOTTED_REPEATS = 5


@public
def ranges(
    profile: Profile,
    window: str = "session",
    device: int | None = None,
    *,
    same_thread: bool = False,
) -> Ranges:
    """Give each NVTX range the GPU work that was launched while it was open.

    With `same_thread`, only the range's own thread counts, as in NVIDIA's reports.
    """
    return run_analysis(RANGE_TIMES, profile, window, device, same_thread=same_thread)


@build_document.register
def describe_ranges(result: Ranges) -> Document:
    verdict, figures = "No NVTX range overlaps this window.", []
    if len(result.ranges):
        main = _select_main_range(result)
        verdict, figures = (
            _format_summary(main, has_gpu=bool(result.scope.gpus)),
            _build_key_metrics(main),
        )
    return create_document(
        result.scope,
        build_json(result),
        analysis="ranges",
        title="NVTX ranges",
        verdict=verdict,
        warnings=result.warnings,
        key_metrics=figures if result.scope.gpus else [],
        sections=[build_tree_section(result), *_build_detail_sections(result)]
        if len(result.ranges)
        else [],
        method=METHOD,
        table=result.ranges,
    )


def build_json(result: Ranges) -> dict[str, object]:
    return {name: getattr(result, name) for name in ("same_thread", "ranges", "tree", "kernels")}


def _select_main_range(result: Ranges) -> pd.DataFrame:
    """Return the row of the range with the most GPU time; ties go to the longest."""
    return result.ranges.sort_values("gpu_busy_ns", ascending=False, kind="stable").head(1)


def _format_summary(main: pd.DataFrame, *, has_gpu: bool) -> str:
    [row] = main.to_dict("records")
    repeats = f", {row['count']:,} times," if row["count"] > 1 else ""
    sentence = (
        f"“{shorten_name(row['name'], 50)}”{repeats} took {format_time(row['host_ns'])} on the host"
    )
    if not has_gpu:
        return sentence + "."
    return (
        f"{sentence}; the work that it launched kept the GPU busy for "
        f"{format_time(row['gpu_busy_ns'])}."
    )


def _build_key_metrics(main: pd.DataFrame) -> list[KeyMetric]:
    [row] = main.to_dict("records")
    busy_share = format_share(row["gpu_busy_ns"] / max(row["gpu_span_ns"], 1))
    return [
        KeyMetric(
            "Host", format_time(row["host_ns"]), f"summed over {pluralize(row['count'], 'range')}"
        ),
        KeyMetric(
            "GPU span", format_time(row["gpu_span_ns"]), "from each range's first work to its last"
        ),
        KeyMetric("GPU busy", format_time(row["gpu_busy_ns"]), f"{busy_share} of the GPU span"),
        KeyMetric(
            "Kernels",
            f"{row['kernel_count']:,}",
            f"whose durations sum to {format_time(row['kernel_ns'])}",
        ),
    ]


def _add_domain_to_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a copy with each name as "name (domain)" where it has an NVTX domain."""
    labels = [
        name if pd.isna(domain) else f"{name} ({domain})"
        for name, domain in zip(rows["name"], rows["domain"], strict=True)
    ]
    return rows.assign(name=labels)


def build_tree_section(result: Ranges, limit: int = 40) -> Section:
    tree = result.tree
    if len(tree) > limit:
        # A range is never shorter than one inside it, so the longest rows keep their parents.
        tree = tree.loc[sorted(tree["host_ns"].nlargest(limit).index)]
    columns = [Column("name", "Range", "name"), Column("count", "Repeats", "count")]
    columns += build_time_columns(host_ns="Host")
    if result.scope.gpus:
        columns += build_time_columns(gpu_span_ns="GPU span", gpu_busy_ns="GPU busy")
        columns += [
            Column("kernel_count", "Kernels", "count"),
            *build_time_columns(kernel_ns="Kernel time, summed"),
        ]
    blocks: list[Block] = [Table(_add_domain_to_names(tree), columns, limit, indent_by="depth")]
    if len(tree) < len(result.tree):
        blocks.append(Paragraph(f"The {limit} longest of {len(result.tree):,} rows."))
    if result.same_thread:
        blocks.append(Paragraph("Only work that a range's own thread launched counts, as in nsys."))
    elif len(result.ranges) and result.ranges["inferred_count"].any():
        [row] = result.ranges.nlargest(1, ["inferred_count"], keep="last").to_dict("records")
        text = (
            f"Inferred: {row['inferred_count']:,} of the {row['operation_count']:,} operations of "
            f"“{shorten_name(row['name'], 40)}” came from a thread with no range open, such as "
            "PyTorch's "
            "backward thread. Such work is attributed to its process's open ranges."
        )
        blocks.append(Paragraph(text))
    return Section("Host time and GPU time of each NVTX range", blocks)


def _build_detail_sections(result: Ranges) -> Iterator[Section]:
    if len(repeated := result.ranges[result.ranges["count"] > 1]):
        columns = [Column("name", "Range", "name"), Column("count", "Repeats", "count")]
        columns += build_time_columns(
            host_min_ns="Fastest", host_median_ns="Median", host_max_ns="Slowest"
        )
        columns.append(Column("warm_up_count", "Slow first repeats", "count"))
        table = Table(_add_domain_to_names(repeated.head(500)), columns, 12)
        yield Section(
            "How host time varies over the repeats", [table, *_build_repeat_plots(result, repeated)]
        )
    if len(kernels := result.kernels):
        columns = [
            Column("range", "Range", "name"),
            Column("kernel", "Kernel", "kernel"),
        ]
        columns += [Column("count", "Launches", "count"), *build_time_columns(total_ns="Sum")]
        columns.append(Column("share", "Share of the range's kernel time", "bar"))
        table = Table(kernels, columns, 18)
        yield Section("The top kernels of each range", [table])


def _build_repeat_plots(result: Ranges, repeated: pd.DataFrame) -> Iterator[Plot]:
    """Yield a plot of the first range in `repeated`, if it has enough repeats."""
    name = repeated["name"].iloc[0]
    repeats = result.instances[result.instances["series"] == name].reset_index(drop=True)
    if len(repeats) < _MIN_PLOTTED_REPEATS:
        return
    unit, size = choose_time_unit(repeats["host_ns"].max())

    def build_series(label: str, rows: pd.DataFrame, column: str, category: str) -> Series:
        return Series(label, list(rows.index + 1), list(rows[column] / size), category=category)

    lines = [build_series("Host", repeats[~repeats["warm_up"]], "host_ns", "reference")]
    if repeats["warm_up"].any():
        lines.append(
            build_series("Host, warm-up", repeats[repeats["warm_up"]], "host_ns", "outlier")
        )
    if result.scope.gpus:
        lines.append(build_series("GPU busy", repeats, "gpu_busy_ns", "compute"))
    yield Plot(
        f"Each repeat of “{shorten_name(name, 40)}”, in order.", "Repeat", f"Time, {unit}", lines
    )


def build_report_part(result: Ranges) -> ReportPart:
    shown = [build_tree_section(result, limit=15)] if len(result.ranges) else []
    return ReportPart(build_json(result), shown, METHOD)
