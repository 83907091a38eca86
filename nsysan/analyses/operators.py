"""GPU time and FLOPs by operator, and by the shapes of its inputs."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.document import Column, Document, KeyMetric, Paragraph, Section, Table
from nscommon.errors import MissingData
from nscommon.kernels import find_kernel_class
from nscommon.kernels.classification import TENSOR_CORE_CLASSES
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.result import Result, build_document
from nscommon.units import format_quantity, format_share, format_time, pluralize
from nsysan.analyses.documents import (
    MAX_REPORT_ROWS,
    ReportPart,
    build_time_columns,
    create_document,
    format_window,
)
from nsysan.analyses.runner import Analysis, public, run_analysis
from nsysan.model.arrays import NONE, get_category_codes, pack_keys
from nsysan.model.host.calls import LAUNCH_TIMES, get_launched_operations
from nsysan.model.host.nvtx import RANGES
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds, sum_by
from nsysan.model.operators.matmuls import build_matmul_table, find_enclosing_matmuls
from nsysan.model.operators.tree import (
    NO_OPERATOR,
    build_operator_tree,
    find_launch_origins,
    find_launching_operators,
    iter_ancestors,
    take_categories,
)
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS

_TOP_KERNELS = 3
MIN_FLOPS_COVERAGE = 0.9
"""With FLOPs for a smaller share of matmul time, a utilization figure would mislead."""
_MAX_UNATTRIBUTED_SHARE = 0.1
"""From this share of GPU time outside any operator, the ranking may miss the largest cost."""

_WARN_WORK_OUTSIDE_OPERATORS = register_warning_code(
    "work_outside_operators", "Much of the GPU work was not launched by a recorded operator."
)


@dataclass(frozen=True)
class ModelFlops:
    flops: int | None
    """The sum over the operators whose shapes are known. None if there are none."""
    coverage: float | None
    """Their share of the time in matmul, convolution and attention kernels."""
    flops_per_second: float | None
    """Over `time_ns`. None unless the coverage is enough."""
    utilization: float | None
    """The share of `time_ns` that those FLOPs would take at the GPUs' peak for their types."""
    time_ns: int
    """The window, idle time included, less the work that was launched before the capture."""


@dataclass(frozen=True, repr=False)
class Operators(Result):
    scope: Scope
    gpu_ns: int
    """The sum of the kernels, copies and memsets that start in the window."""
    operators: pd.DataFrame
    """By name. `self_gpu_ns` adds up to `gpu_ns`, with a row for work outside any operator."""
    shapes: pd.DataFrame
    """The same by name and shape."""
    kernels: pd.DataFrame
    """The top kernels of each operator and shape."""
    backward: pd.DataFrame
    """Each forward operator, with the GPU time of its backward pass."""
    sources: pd.DataFrame
    """GPU time by the user's source line, where Python stacks were recorded."""
    model: ModelFlops
    warnings: tuple[AnalysisWarning, ...]
    is_xla: bool = False
    """Whether the operators are XLA's modules, name scopes and HLO operations."""


def analyze_operators(view: View) -> Operators:
    """Attribute each GPU operation to the innermost operator that was open at its launch."""
    profile, scope = view.profile, view.scope
    tree = build_operator_tree(profile)
    if tree.empty:
        raise MissingData(
            profile.path,
            "has no PyTorch operators",
            f"For a PyTorch program, record with: {scope.capture.with_operators}",
        )
    work = _select_work(view)
    calls = _attribute_to_calls(view, work)
    rates = _select_matmuls(view, work)
    by_shape = pd.factorize(
        pack_keys(get_category_codes(tree["name"]), get_category_codes(tree["shape"]))
    )[0]
    shapes = _aggregate_calls(calls, by_shape, rates, work)
    names = _aggregate_calls(
        calls, get_category_codes(tree["name"]).astype(np.intp), rates, work
    ).drop(columns="shape")
    return Operators(
        scope,
        int(work["gpu_ns"].sum()),
        names,
        shapes,
        _find_top_kernels(work),
        _pair_backward_operators(calls, work),
        _aggregate_by_source(work),
        _compute_model_flops(view, work, rates),
        (*scope.warnings, *_find_warnings(view, work)),
        profile.metadata.is_xla,
    )


def _select_work(view: View) -> pd.DataFrame:
    """Select the GPU operations in scope, each with its origin and its operator's `row`."""
    everything = get_launched_operations(view.profile)
    starts, ends = get_bounds(everything)
    work = find_launch_origins(view.profile).assign(
        kernel=everything["name"],
        device=everything["device"],
        start_ns=starts,
        end_ns=ends,
        launched=everything["call"] != NONE,
        gpu_ns=ends - starts,
        row=find_launching_operators(view.profile),
        product=find_enclosing_matmuls(view.profile),
    )
    return work[
        view.window.contains_operations(everything) & work["device"].isin(view.gpus).to_numpy()
    ]


def _attribute_to_calls(view: View, work: pd.DataFrame) -> pd.DataFrame:
    """Return the operator tree with each call's GPU time, and whether it is `counted` in the
    window.
    """
    tree = build_operator_tree(view.profile)

    def sum_descendants(self_values: Times) -> Times:
        total = self_values.copy()
        for rows, above in iter_ancestors(tree["parent"].to_numpy()):
            np.add.at(total, above, self_values[rows])
        return total

    # An extra last element collects the work that has no operator.
    self_ns = sum_by(work["row"].to_numpy(), work["gpu_ns"].to_numpy(), len(tree) + 1)[:-1]
    total = sum_descendants(self_ns)
    launched = np.zeros(len(tree) + 1, np.int64)
    launched[find_launching_operators(view.profile)] = 1
    began = view.window.contains_calls(get_bounds(tree)[0]) | (view.window.name in NAMED_WINDOWS)
    counted = (total > 0) | (began & (sum_descendants(launched[:-1]) == 0))
    return tree.assign(self_gpu_ns=self_ns, gpu_ns=total, counted=counted)


def _select_matmuls(view: View, work: pd.DataFrame) -> pd.DataFrame:
    """Select the matmuls in the window. `peak_ns` is the time that each would take at peak rate."""
    inside = work.groupby("product").agg(inside_ns=("gpu_ns", "sum"), device=("device", "first"))
    rates = build_matmul_table(view.profile).join(inside, how="inner")
    # One that the window cuts counts in proportion.
    part = rates["inside_ns"] / rates["gpu_ns"].clip(lower=1)
    flops = rates["flops"].where(part == 1, (rates["flops"] * part).round().astype("Int64"))
    scaled = {column: rates[column] * part for column in ("peak_ns", "memory_ns", "bytes")}
    return rates.assign(flops=flops, **scaled)


def _aggregate_calls(
    calls: pd.DataFrame, groups: Indices, rates: pd.DataFrame, work: pd.DataFrame
) -> pd.DataFrame:
    """Sum the calls by group, without counting a call nested in another of its group twice."""
    outermost = np.ones(len(calls), bool)
    for rows, above in iter_ancestors(calls["parent"].to_numpy()):
        outermost[rows] &= groups[rows] != groups[above]
    counted = calls.assign(gpu_ns=calls["gpu_ns"] * outermost, group=groups)[calls["counted"]]
    table = counted.groupby("group").agg(
        name=("name", "first"),
        shape=("shape", "first"),
        count=("name", "size"),
        self_gpu_ns=("self_gpu_ns", "sum"),
        gpu_ns=("gpu_ns", "sum"),
    )
    table = table.astype({"name": object, "shape": object, "count": "Int64"})
    carried = groups[rates["carrier"].to_numpy(np.intp)]
    launching = np.bincount(groups[calls["self_gpu_ns"].to_numpy() > 0], minlength=len(calls))
    table = table.join(_compute_flop_columns(rates, carried, launching))
    grouped_work = work.assign(group=concatenate(groups, NONE)[work["row"].to_numpy()])
    if len(outside := grouped_work[grouped_work["group"] == NONE]):
        time_ns = int(outside["gpu_ns"].sum())
        row = {"name": NO_OPERATOR, "self_gpu_ns": time_ns, "gpu_ns": time_ns}
        table = table.reindex([*table.index, NONE]).fillna(row)
    table = table.astype({"self_gpu_ns": "int64", "gpu_ns": "int64"}).assign(
        share=table["self_gpu_ns"] / max(int(work["gpu_ns"].sum()), 1),
        kernel=_find_top_value(grouped_work, "group", "kernel"),
        source=_find_top_value(grouped_work, "group", "source"),
    )
    return _sort_descending(table, "self_gpu_ns", "gpu_ns")


def _compute_flop_columns(rates: pd.DataFrame, groups: Indices, launching: Times) -> pd.DataFrame:
    """Compute FLOP rates by group. `flops` is set only if known for every call that
    launched work.
    """
    by_group = rates.groupby(groups)
    time_ns = by_group["inside_ns"].sum().clip(lower=1)
    flops = (
        by_group["flops"].agg(lambda values: min(sum(values.tolist()), 2**63 - 1)).astype("Int64")
    )
    # Each matmul is bound by whichever takes longer: its FLOPs, or moving its bytes.
    by_memory = rates["memory_ns"] > rates["peak_ns"]
    roof_ns = rates["peak_ns"].mask(by_memory, rates["memory_ns"])
    limits = rates[["peak_ns", "bytes"]].assign(roof_ns=roof_ns, memory_ns=roof_ns * by_memory)
    known = limits.notna().groupby(groups).all()
    per_ns = limits.groupby(groups).sum().where(known).astype(float).div(time_ns, axis=0)
    of_peak, of_roof = per_ns["peak_ns"], per_ns["roof_ns"]
    roof = (2 * per_ns["memory_ns"] > of_roof).map({True: "memory", False: "compute"})
    types = by_group["input_type"]
    return pd.DataFrame(
        {
            "flops": flops.where(by_group.size() >= launching[flops.index.to_numpy(np.intp)]),
            "flops_per_second": flops.astype(float) / time_ns * 1e9,
            "input_type": types.first().where(types.nunique() == 1),
            # Above the peak, a count is wrong, as for a causal mask that was not recorded.
            "share_of_peak": of_peak.where(of_peak <= 1),
            "bytes_per_second": per_ns["bytes"] * 1e9,
            "roof": roof.where(of_roof.notna()),
            # Above the memory's peak, the inputs came from the cache.
            "share_of_roof": of_roof.where(of_roof <= 1),
        }
    )


def _find_top_value(work: pd.DataFrame, key: str, column: str) -> "pd.Series[Any]":
    """Return, for each `key`, the value of `column` that has the most GPU time."""
    totals = work.groupby([key, column], observed=True)["gpu_ns"].sum().reset_index()
    top = _sort_descending(totals, "gpu_ns").drop_duplicates(key)
    return top.set_index(key)[column].astype(object)


def _sort_descending(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    return table.sort_values(list(columns), ascending=False, kind="stable", ignore_index=True)


def _find_top_kernels(work: pd.DataFrame) -> pd.DataFrame:
    """Return the `_TOP_KERNELS` kernels with the most GPU time per operator and shape."""
    owner = ["operator", "shape"]
    groups = work.groupby([*owner, "kernel"], observed=True, dropna=False)["gpu_ns"]
    table = _sort_descending(groups.agg(count="size", gpu_ns="sum").reset_index(), "gpu_ns")
    table = table.astype(dict.fromkeys([*owner, "kernel"], object))
    table["operator"] = table["operator"].where(table["operator"].notna(), NO_OPERATOR)
    return table.groupby(owner, dropna=False).head(_TOP_KERNELS).reset_index(drop=True)


def _pair_backward_operators(calls: pd.DataFrame, work: pd.DataFrame) -> pd.DataFrame:
    """Return forward and backward GPU time per forward operator name."""
    twins = concatenate(calls["forward"], NONE)[work["row"].to_numpy()]
    tied = work.assign(twin=twins, name=take_categories(calls["name"], twins))[twins != NONE]
    forward = calls.iloc[np.unique(tied["twin"])].groupby("name", observed=True)["gpu_ns"]
    nodes = _find_top_value(tied, "name", "outer").map(lambda name: name.rpartition(": ")[2])
    table = forward.agg(count="size", forward_gpu_ns="sum").assign(
        backward=nodes, backward_gpu_ns=tied.groupby("name", observed=True)["gpu_ns"].sum()
    )
    return _sort_descending(table.reset_index().astype({"name": object}), "backward_gpu_ns")


def _aggregate_by_source(work: pd.DataFrame) -> pd.DataFrame:
    """Return GPU time per source line, with its dominant function and operator."""
    table = work.groupby("source", observed=True)[["gpu_ns"]].sum()
    table = table.assign(
        share=table["gpu_ns"] / max(int(work["gpu_ns"].sum()), 1),
        function=_find_top_value(work, "source", "function"),
        operator=_find_top_value(work, "source", "operator"),
    )
    return _sort_descending(table.reset_index().astype({"source": object}), "gpu_ns")


def _compute_model_flops(view: View, work: pd.DataFrame, rates: pd.DataFrame) -> ModelFlops:
    """Compute total FLOPs; the rate and utilization are None if coverage is too low."""
    kernels = work["kernel"].cat.categories
    is_product = np.array(
        [find_kernel_class(name) in TENSOR_CORE_CLASSES for name in kernels], bool
    )
    known = work["product"].isin(rates.index).to_numpy()
    launched = work["launched"].to_numpy()
    in_class = is_product[get_category_codes(work["kernel"])] & launched
    time_ns = (
        view.window.intervals
        - (Intervals.from_frame(work, ~launched) - Intervals.from_frame(work, launched))
    ).total
    whole_ns = int(work["gpu_ns"][in_class].sum())
    coverage = int(work["gpu_ns"][in_class & known].sum()) / whole_ns if whole_ns else None
    if rates.empty or not time_ns:
        return ModelFlops(None, coverage, None, None, time_ns)
    flops = sum(rates["flops"].tolist())
    if (coverage or 0) < MIN_FLOPS_COVERAGE:
        return ModelFlops(flops, coverage, None, None, time_ns)
    share = float(rates["peak_ns"].sum(skipna=False)) / time_ns / len(view.gpus)
    return ModelFlops(
        flops, coverage, flops / time_ns * 1e9, share if share <= 1 else None, time_ns
    )


def _find_warnings(view: View, work: pd.DataFrame) -> Iterator[AnalysisWarning]:
    outside = work["gpu_ns"][work["row"] == NONE].sum() / max(work["gpu_ns"].sum(), 1)
    if outside >= _MAX_UNATTRIBUTED_SHARE and not view.profile.metadata.is_xla:
        yield _WARN_WORK_OUTSIDE_OPERATORS(
            f"{format_share(outside)} of the GPU time was launched outside any operator: by a "
            "CUDA graph, by code that bypasses PyTorch, or before the capture began.",
            "To see a graph's operators, profile once without the graph.",
        )
    yield from warn_hidden_kernels(view.profile)


OPERATOR_TIMES = Analysis("operators", analyze_operators, [LAUNCH_TIMES, RANGES])


METHOD = (
    "A kernel, copy or memset belongs to the innermost operator that was open at its launch. That "
    "is self time, which adds up to the sum of all GPU operations. Total time includes the "
    "operators inside.",
    "FLOPs are computed from shapes, for matmuls, convolutions and attention, with a "
    "multiply-add as two. Peaks are the vendor's dense figures at the boost clock. FLOP/s "
    "utilization counts all of these that ran, also those that checkpointing repeats.",
    "Each such operator is bound by compute or by memory, whichever would take longer at its "
    "peak. Its bytes are those of its inputs and its result, once each.",
)
_XLA_METHOD = (
    "A kernel belongs to its HLO operation, which lies in its name scopes and its module. A fusion "
    "has the scope and the source line that XLA gave it, even if it fused operations from several.",
)
_MAX_PAGE_ROWS = 15
_SHAPE_WIDTH = 56
_TENSORS_SHOWN = 3
"""The first inputs set the size. Later ones are statistics, masks and options."""
_TENSOR = re.compile(r"\[\d[\d, ]*\]")
_SELF = [Column("self_gpu_ns", "Self", "time"), Column("share", "Of GPU time", "bar")]
_RATE = [
    Column("flops_per_second", "Rate", "flop_rate"),
    Column("input_type", "Type"),
    Column("roof", "Bound by"),
    Column("share_of_roof", "Of that peak", "share"),
]


@public
def operators(profile: Profile, window: str = "session", device: int | None = None) -> Operators:
    """Rank PyTorch's operators by GPU time, by name and by shape, with FLOPs from the shapes."""
    return run_analysis(OPERATOR_TIMES, profile, window, device)


@build_document.register
def build_operators_document(result: Operators) -> Document:
    return create_document(
        result.scope,
        build_json(result),
        analysis="operators",
        title="Operators",
        verdict=_format_summary(result),
        warnings=result.warnings,
        key_metrics=list(_build_key_metrics(result)),
        sections=[
            *_build_ranking_sections(result, _MAX_PAGE_ROWS),
            *_build_detail_sections(result),
        ],
        unavailable=dict(_find_unavailable_topics(result)),
        method=_XLA_METHOD if result.is_xla else METHOD,
        table=result.shapes,
    )


def build_json(result: Operators) -> dict[str, object]:
    keys = ("gpu_ns", "operators", "shapes", "kernels", "backward", "sources")
    return {key: getattr(result, key) for key in keys} | {"model": asdict(result.model)}


def _format_summary(result: Operators) -> str:
    working = _select_with_gpu_time(result.operators)
    named = working[working["name"] != NO_OPERATOR]
    if named.empty:
        return "No operator launched GPU work in this window."
    top = named.iloc[0]
    sentence = (
        f"{shorten_name(top['name'], 50)} takes the most GPU time of any operator: "
        f"{format_time(top['self_gpu_ns'])} in {pluralize(int(top['count']), 'call')}, "
        f"{format_share(top['share'])} of {format_time(result.gpu_ns)}"
    )
    if top["roof"] == "memory":
        if pd.notna(top["share_of_roof"]):
            sentence += f", at {format_share(top['share_of_roof'])} of the memory's bandwidth"
    elif pd.notna(top["share_of_peak"]):
        kind = f" {top['input_type'].upper()}" if pd.notna(top["input_type"]) else ""
        sentence += f", at {format_share(top['share_of_peak'])} of the GPU's{kind} peak"
    return sentence + "."


def _build_key_metrics(result: Operators) -> Iterator[KeyMetric]:
    model = result.model
    yield KeyMetric(
        "GPU time", format_time(result.gpu_ns), "the sum of kernels, copies and memsets"
    )
    if model.flops:
        basis = f"in {format_share(model.coverage or 0)} of matmul, convolution and attention time"
        yield KeyMetric("FLOPs from shapes", format_quantity(model.flops, "FLOP"), basis)
    window = format_window(result.scope.span)
    if model.time_ns < result.scope.span.duration_ns:
        window = f"{format_time(model.time_ns)}: the window, minus work with no recorded launch"
    if model.flops_per_second:
        yield KeyMetric(
            "Model FLOP/s", format_quantity(model.flops_per_second, "FLOP/s"), f"over {window}"
        )
    if model.utilization:
        basis = "of the GPU's peak for the types used, idle time included"
        yield KeyMetric("FLOP/s utilization", format_share(model.utilization), basis)


def _select_with_gpu_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with positive self GPU time."""
    return rows[rows["self_gpu_ns"] > 0]


def _format_tensor_shapes(shape: object) -> str | None:
    """Format the shapes of the tensor inputs only, since scalars and options have none."""
    shapes = _TENSOR.findall(shape) if isinstance(shape, str) else []
    return (
        shorten_name(
            " ".join(shapes[:_TENSORS_SHOWN]) + " …" * (len(shapes) > _TENSORS_SHOWN), _SHAPE_WIDTH
        ).replace(", ", "×")
        or None
    )


def _build_ranking_sections(result: Operators, limit: int) -> Iterator[Section]:
    name, calls = Column("name", "Operator", "name"), Column("count", "Calls", "count")
    rows = _select_with_gpu_time(result.operators)
    rate = _RATE if rows["flops_per_second"].head(limit).notna().any() else []
    columns = [name, calls, *_SELF, *build_time_columns(gpu_ns="Total"), *rate]
    yield Section("GPU time by operator", [Table(rows, columns, limit)])
    if result.is_xla:
        scopes = result.operators[result.operators["self_gpu_ns"] == 0].query("gpu_ns > 0")
        scopes = scopes.assign(share=scopes["gpu_ns"] / max(result.gpu_ns, 1))
        columns = [Column("name", "Module or scope", "name"), calls]
        columns += [*build_time_columns(gpu_ns="Total"), _SELF[1]]
        yield Section("GPU time by module and name scope", [Table(scopes, columns, limit)])
    if result.shapes["shape"].notna().any():
        rows = _select_with_gpu_time(result.shapes).assign(
            shape=lambda table: table["shape"].map(_format_tensor_shapes)
        )
        rate = _RATE if rows["flops_per_second"].head(limit).notna().any() else []
        columns = [name, Column("shape", "Inputs"), calls, *_SELF, *rate]
        yield Section("GPU time by operator and shape", [Table(rows, columns, limit)])
    if len(result.sources):
        columns = [Column("source", "Source", "name"), Column("function", "Function", "name")]
        columns += [
            *build_time_columns(gpu_ns="GPU time"),
            _SELF[1],
            Column("operator", "Mostly", "name"),
        ]
        yield Section("GPU time by your source line", [Table(result.sources, columns, limit)])


def _build_detail_sections(result: Operators) -> Iterator[Section]:
    if len(result.backward):
        columns = [Column("name", "Operator", "name"), Column("count", "Calls", "count")]
        columns += build_time_columns(forward_gpu_ns="Forward", backward_gpu_ns="Backward")
        columns.append(Column("backward", "Backward operator", "name"))
        yield Section("Each operator with its backward pass", [Table(result.backward, columns)])
    rows = result.kernels.assign(shape=result.kernels["shape"].map(_format_tensor_shapes))
    columns = [Column("operator", "Operator", "name")]
    columns += [Column("shape", "Inputs")] * bool(rows["shape"].notna().any())
    columns += [Column("kernel", "Kernel", "kernel"), Column("count", "Launches", "count")]
    yield Section(
        "The kernels behind them", [Table(rows, [*columns, *build_time_columns(gpu_ns="GPU time")])]
    )


def _find_unavailable_topics(result: Operators) -> Iterator[tuple[str, str]]:
    """Yield (topic, reason) for each result that the profile lacks the data for."""
    model, record = result.model, result.scope.capture.with_operators
    if result.is_xla:
        yield "Shapes and FLOPs", "They are not read from JAX profiles."
        if result.sources.empty:
            yield "Source lines", f"They come from the HLO's metadata. Record with: {record}"
        return
    if result.shapes["shape"].isna().all():
        yield "Shapes and FLOPs", f"No shapes were recorded. Record with: {record}"
    elif model.coverage is not None and model.flops_per_second is None:
        yield (
            "FLOP/s utilization",
            f"Shapes give the FLOPs of only {format_share(model.coverage)} of the time in matmuls, "
            "convolutions and attention. Graphs and custom operators have no formula, and a "
            "convolution needs the "
            "strides that only torch.profiler records, from PyTorch 2.1.",
        )
    elif model.flops_per_second and model.utilization is None:
        yield "FLOP/s utilization", "The peak of this GPU for the types used is not known."
    if result.sources.empty:
        yield (
            "Source lines",
            "No Python stacks of your own code were recorded. Record with: "
            "torch.profiler.profile(with_stack=True)",
        )


def build_report_part(result: Operators) -> ReportPart:
    first, *others = _build_ranking_sections(result, MAX_REPORT_ROWS)
    lines = [_format_summary(result)]
    if result.model.flops_per_second:
        rate = format_quantity(result.model.flops_per_second, "FLOP/s")
        share = result.model.utilization
        peak = f", a FLOP/s utilization of {format_share(share)} of the peak" if share else ""
        lines.append(f"Over the window, the model ran at {rate}{peak}.")
    opening = Section(first.heading, [Paragraph(" ".join(lines)), *first.blocks])
    return ReportPart(
        build_json(result),
        [opening, *others],
        _XLA_METHOD if result.is_xla else METHOD,
        dict(_find_unavailable_topics(result)),
    )
