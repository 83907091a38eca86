"""The report of a comparison of counters."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd

from ncuan.analyses.compare import CauseOutcome, CounterComparison, VersionPair
from ncuan.diagnostics.explain import (
    CAUSE_TEXTS,
    STALL_TEXTS,
    UNIT_LABELS,
    explain_verdict,
    find_top_stall,
    format_cause,
    format_label,
    format_predicate,
    format_prediction,
)
from ncuan.diagnostics.rule import KernelCause
from ncuan.model import counters
from ncuan.model.launch import SECTOR_BYTES, Launch, find_limiting_unit
from ncuan.model.matching import normalize_instance_name
from ncuan.model.metrics import to_records
from ncuan.report import common
from ncuan.report.common import format_kernel_subject, shorten_distinct_names
from ncuan.report.hot_lines import build_hot_lines_section
from ncuan.report.metrics import format_value
from nscommon.diagnostics import AnalysisWarning, is_decisive
from nscommon.document import (
    Column,
    Document,
    KeyMetric,
    Paragraph,
    RangedBars,
    Section,
    Segment,
    Table,
    build_exact_bar,
)
from nscommon.kernels.names import shorten_name
from nscommon.units import (
    format_count,
    format_quantity,
    format_share,
    format_significant,
    format_time,
    pluralize,
)

_format_bytes, _format_amount = (partial(format_quantity, unit=unit) for unit in ("B", ""))
_AMOUNTS: dict[str, tuple[str, float, Callable[[float], str]]] = {
    "Time": ("duration", 1, format_time),
    "Instructions": ("instructions", 1, _format_amount),
    "DRAM traffic": ("dram_bytes", 1, _format_bytes),
    "L2 traffic from the SMs": ("l2_sectors", SECTOR_BYTES, _format_bytes),
    "Global loads and stores": ("global_sectors", SECTOR_BYTES, _format_bytes),
    "Local loads and stores": ("local_sectors", SECTOR_BYTES, _format_bytes),
    "Shared-memory wavefronts": ("shared_wavefronts", 1, _format_amount),
    "Blocks": ("blocks", 1, format_count),
    "Threads per block": ("block_threads", 1, format_count),
    "Registers per thread": ("registers", 1, format_count),
    "Shared memory per block": ("shared_bytes", 1, _format_bytes),
    "Occupancy": ("occupancy", 0.01, format_share),
}
"""Each row's signal, its scale and its format."""


def _build_version_sections(pair: VersionPair, names: dict[str, str]) -> Iterator[Section]:
    """Yield the sections that contrast two versions of a kernel, and diagnose the new one."""
    old, new = pair.before.verdict, pair.after.verdict
    rows = [
        *_iter_version_rows(old.launch, new.launch),
        ("Cause", format_label(old), format_label(new), ""),
    ]
    columns = [
        Column("what", "Per launch"),
        Column("before", "Before", "formatted"),
        Column("after", "After", "formatted"),
        Column("ratio", "After / before", "formatted"),
    ]
    table = Table(pd.DataFrame(rows, columns=[each.key for each in columns]), columns, len(rows))
    name, explanation = format_kernel_subject(names[new.launch.kernel]), explain_verdict(new)
    yield Section(f"{name}, before and after", [table])
    text = (
        f"{explanation.evidence} {format_prediction(new)}"
        if new.bottlenecks
        else explanation.evidence
    )
    yield Section(
        f"After the change, it {format_predicate(new)}",
        [Paragraph(text), Paragraph(f"Next: {explanation.fix}")],
    )
    yield from build_hot_lines_section(names, new.launch)


def _iter_version_rows(old: Launch, new: Launch) -> Iterator[tuple[str, str, str, str]]:
    """Yield (label, before, after, ratio) for amounts, top units and top stalls."""

    def format_row(
        label: str, before: float, after: float, formatter: Callable[[float], str]
    ) -> Iterator[tuple[str, str, str, str]]:
        if before > 0 or after > 0:
            left, right = (
                "–" if math.isnan(value) else formatter(value) for value in (before, after)
            )
            known = before > 0 and after > 0
            yield label, left, right, f"{format_significant(after / before, 3)}×" if known else ""

    for label, (signal, scale, formatter) in _AMOUNTS.items():
        yield from format_row(label, old[signal] * scale, new[signal] * scale, formatter)
    for unit in filter(
        None, dict.fromkeys(find_limiting_unit(each.utilizations) for each in (old, new))
    ):
        before, after = (each.utilizations.get(unit, math.nan) for each in (old, new))
        yield from format_row(f"Utilization of {UNIT_LABELS[unit]}", before, after, format_share)
    for stall in filter(None, dict.fromkeys(map(find_top_stall, (old, new)))):
        before, after = (each.get_stall_share(stall.removeprefix("stall_")) for each in (old, new))
        yield from format_row(
            f"Warps wait for {STALL_TEXTS[stall].waits_for}", before, after, format_share
        )


_VERDICT_LABELS = {
    "equal": "Equal",
    "within_precision": "No different at the printed precision",
    "within_spread": "Within the spread",
    "different": "Different",
    "unrepeated": "Differs; no repeats",
}
_OUTCOMES = {
    CauseOutcome.GONE: "Gone",
    CauseOutcome.NEW: "New",
    CauseOutcome.REMAINS: "Remains",
    CauseOutcome.UNCHECKED: "Not checked in both",
}
_MAX_CHART_KERNELS = 5
_MIN_CHANGE = 0.03
"""Two recordings of one kernel can differ by this much."""
_LARGE_CHANGE = 0.1
_MAX_DETAILED_KERNELS = 3
_MAX_HANDPICKED_METRICS = 30
"""A file with more metrics was recorded by section, so the diagnosis replaces their table."""
_DIFFERS = ("different", "unrepeated")
_CYCLES = (counters.ELAPSED_MAX, counters.DETAILS_ELAPSED, "sm__cycles_elapsed.avg")
_KINDS_OF_CYCLES = r"__cycles_(?:elapsed|active)\.(?:max|avg|sum)$|^elapsed_cycles"
METHOD = (
    "Each value is the median over the launches of one kernel, grid, block and label. A kernel "
    "with several of those has the mean of those medians, weighted alike on both sides.",
    "Values are no different at the printed precision when rounding alone can explain the "
    "difference, and within the spread when the interquartile ranges of the two sides overlap.",
    "Launches of one run share its clocks and temperature. A small difference between two files "
    "can be run-to-run noise: record each side twice to check.",
)


def describe_comparison(result: CounterComparison) -> Document:
    profiles = [result.before, result.after]
    return Document(
        analysis="compare",
        title="Counters compared",
        inputs=[profile.path for profile in profiles],
        context=common.build_context(profiles),
        verdict=format_summary(result),
        data={**build_json(result), **common.build_collection_json(profiles)},
        table=result.metrics.drop(columns="measured").rename(columns={"name": "metric"}),
        warnings=_select_warnings(result),
        decisive_first=True,
        key_metrics=list(build_key_metrics(result)),
        sections=[
            *build_sections(result),
            *_build_chart_sections(result),
            *_build_unpaired_section(result),
            common.build_collection_section(profiles),
        ],
        method=METHOD,
    )


def build_json(result: CounterComparison) -> dict[str, object]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in to_records(result.metrics.drop(columns="measured")):
        groups.setdefault(row.pop("kernel"), []).append(row)
    times = result.metrics[result.metrics["name"] == counters.DURATION]
    speedups = dict(zip(times["kernel"], 1 / times["ratio"].where(times["ratio"] > 0), strict=True))
    kernels = [
        {
            "name": row.pop("kernel"),
            "name_after": result.versions[name].after.verdict.launch.kernel,
            **row,
            "speedup": speedups.get(name),
            "cause_after": result.versions[name].after.verdict.cause.value,
            "metrics": groups[name],
        }
        for name, row in zip(result.kernels["kernel"], to_records(result.kernels), strict=True)
    ]
    return {
        "kernels": kernels,
        "causes": result.causes,
        "only_before": result.only_before,
        "only_after": result.only_after,
    }


def _build_chart_sections(result: CounterComparison) -> Iterator[Section]:
    """Yield a bar chart of the longest kernels' durations, if any has both."""
    durations = result.metrics[result.metrics["name"] == counters.DURATION]
    rows = durations.dropna(subset=["before", "after"]).nlargest(_MAX_CHART_KERNELS, "before")
    names = _shorten_all_names(result)
    bars = [
        build_exact_bar(
            f"{shorten_name(names[row['kernel']], 30)}, {side}",
            [Segment(side.capitalize(), row[side], category)],
        )
        for row in to_records(rows)
        for side, category in (("before", "before"), ("after", "compute"))
    ]
    if bars:
        yield Section("Duration before and after", [RangedBars("Median launch duration", bars)])


def _list_changed_durations(result: CounterComparison) -> list[dict[str, Any]]:
    """Return the rows of the durations that changed, sorted by their effect over all launches."""
    rows = result.metrics[result.metrics["name"] == counters.DURATION]
    rows = rows[rows["verdict"].isin(_DIFFERS) & (rows["ratio"] > 0)]
    rows = rows[(rows["ratio"] - 1).abs() >= _MIN_CHANGE]
    counts = result.kernels.set_index("kernel")["launches_after"]
    launches = counts.reindex(rows["kernel"]).to_numpy(float)
    rows = rows.assign(effect=(rows["after"] - rows["before"]).abs() * launches)
    return to_records(rows.sort_values("effect", ascending=False, kind="stable"))


def _select_warnings(result: CounterComparison) -> list[AnalysisWarning]:
    """Drop the non-decisive warnings if the change is too large for collection settings to
    explain.
    """
    large = any(abs(row["ratio"] - 1) >= _LARGE_CHANGE for row in _list_changed_durations(result))
    return [warning for warning in result.warnings if is_decisive(warning) or not large]


def _shorten_all_names(result: CounterComparison) -> dict[str, str]:
    """Return short names for the kernels of both files."""
    later = (both.after.verdict.launch.kernel for both in result.versions.values())
    return shorten_distinct_names([*result.versions, *later])


def _format_speed(ratio: float) -> str:
    """Format the after/before time `ratio` as "N times as fast" or "as slow"."""
    if ratio < 1:
        return f"{format_significant(1 / ratio, 3)} times as fast"
    return f"{format_significant(ratio, 3)} times as slow"


def format_speed_change(result: CounterComparison) -> str:
    """Describe the largest change in duration, and that kernel's changed bottlenecks. Empty if
    there is none.
    """
    if not (changed := _list_changed_durations(result)):
        return ""
    row, names = changed[0], _shorten_all_names(result)
    old, new = row["kernel"], result.versions[row["kernel"]].after.verdict.launch.kernel
    than = (
        "before"
        if normalize_instance_name(old) == normalize_instance_name(new)
        else f"“{names[old]}”"
    )
    text = (
        f"{format_kernel_subject(names[new])} is {_format_speed(row['ratio'])} as {than}: a "
        f"launch took {format_time(row['before'])}, and now {format_time(row['after'])}."
    )
    for change in to_records(result.causes[result.causes["kernel"] == old]):
        cause = format_cause(KernelCause(change["cause"]))
        if change["outcome"] == CauseOutcome.NEW:
            text += (
                f" It {'is now' if change['cause'] == KernelCause.DEBUG_BUILD else 'now shows'} "
                f"{cause}."
            )
        elif change["outcome"] == CauseOutcome.GONE and row["ratio"] < 1:
            is_build = change["cause"] == KernelCause.DEBUG_BUILD
            text += f" It {'is no longer' if is_build else 'no longer shows'} {cause}"
            if pd.notna(change["predicted_ns"]):
                text += f" ({format_time(change['predicted_ns'])} was predicted)"
            text += "."
    if len(result.kernels) > 1:
        faster = sum(each["ratio"] < 1 for each in changed)
        text += (
            f" Of {len(result.kernels):,} kernels, {faster:,} got faster and "
            f"{len(changed) - faster:,} slower."
        )
    return text


def _format_percent(ratio: float) -> str:
    """Format the unsigned distance of `ratio` from 1: 0.9 gives "10%"."""
    return f"{format_significant(abs(ratio - 1) * 100, 2)}%"


def _format_change(ratio: float) -> str | None:
    """Format `ratio` as a signed percentage, or from 2 as a factor; None for NaN."""
    if pd.isna(ratio):
        return None
    if ratio >= 2:
        return f"{format_significant(ratio, 3)}×"
    return "0%" if ratio == 1 else ("+" if ratio > 1 else "−") + _format_percent(ratio)


def _find_timing_metrics(result: CounterComparison) -> dict[str, str]:
    """Return the names of the cycle and duration metrics in both files, by their label."""
    names = result.metrics["name"].drop_duplicates()
    cycles = [name for name in _CYCLES if name in set(names)]
    cycles += names[names.str.contains(_KINDS_OF_CYCLES)].tolist()
    metrics = {"cycles": cycles[0]} if cycles else {}
    return metrics | ({"duration": counters.DURATION} if counters.DURATION in set(names) else {})


def _find_largest_difference(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the row that differs most, preferring those that differ beyond precision and
    spread.
    """
    ranked = rows.assign(differs=rows["verdict"].isin(_DIFFERS), gap=(rows["ratio"] - 1).abs())
    return to_records(ranked.sort_values(["differs", "gap"], ascending=False).head(1))[0]


def format_summary(result: CounterComparison) -> str:
    if text := format_speed_change(result):
        return text
    clauses = []
    for noun, name in _find_timing_metrics(result).items():
        rows = result.metrics[result.metrics["name"] == name]
        row = _find_largest_difference(rows)
        if rows["verdict"].isin(["equal", "within_precision"]).all():
            printed = (rows["precision"] > 1).any()
            clauses.append(
                f"no different in {noun}" + (" at the printed precision" if printed else "")
            )
        elif pd.notna(row["ratio"]):
            qualifier = (
                " (within the spread of launches)" if row["verdict"] == "within_spread" else ""
            )
            extent = ("up to " if len(rows) > 1 else "") + _format_percent(row["ratio"])
            clauses.append(f"{extent} apart in {noun}{qualifier}")
    subject = (
        "The kernel is" if len(result.kernels) == 1 else f"The {len(result.kernels):,} kernels are"
    )
    if clauses:
        return f"{subject} {', and '.join(clauses)}."
    differing = int(result.metrics["verdict"].isin(_DIFFERS).sum())
    values = pluralize(len(result.metrics), "value")
    return f"Differences beyond precision and spread: {differing:,} of {values}."


def _select_measured(result: CounterComparison) -> pd.DataFrame:
    """Return the rows of measured metrics, or all rows if there are none."""
    measured = result.metrics[result.metrics["measured"]]
    return measured if len(measured) else result.metrics


def build_key_metrics(result: CounterComparison) -> Iterator[KeyMetric]:
    """Yield one speedup or slowdown if a duration changed, else summary figures."""
    names = shorten_distinct_names(result.kernels["kernel"])
    if changed := _list_changed_durations(result):
        row = changed[0]
        basis = f"from {format_time(row['before'])} to {format_time(row['after'])}"
        if len(names) > 1:
            basis += f", in {names[row['kernel']]}"
        if row["verdict"] == "unrepeated":
            basis += "; a side has one launch, so no spread is known"
        factor = format_significant(max(row["ratio"], 1 / row["ratio"]), 3)
        yield KeyMetric("Speedup" if row["ratio"] < 1 else "Slowdown", f"{factor}×", basis)
        return
    for noun, name in _find_timing_metrics(result).items():
        row = _find_largest_difference(result.metrics[result.metrics["name"] == name])
        before, after = (format_value(row[side], row["unit"]) for side in ("before", "after"))
        where = f", in {names[row['kernel']]}, which differs most" if len(names) > 1 else ""
        same = row["verdict"] in ("equal", "within_precision")
        value = "no different" if same else _format_change(row["ratio"]) or "–"
        yield KeyMetric(noun.capitalize(), value, f"from {before} to {after}{where}")
    before, after = (
        f"{result.kernels[f'launches_{side}'].sum():,}" for side in ("before", "after")
    )
    yield KeyMetric("Kernels", f"{len(names):,}", f"launches: {before} before, {after} after")
    measured = _select_measured(result)
    differing = f"{measured['verdict'].isin(_DIFFERS).sum():,}"
    basis = f"of {len(measured):,} measured in both files"
    if unrepeated := int((measured["verdict"] == "unrepeated").sum()):
        basis += f"; {unrepeated:,} may be noise, having no repeats"
    yield KeyMetric("Values that differ", differing, basis)


def _build_metric_table(rows: pd.DataFrame, names: dict[str, str], limit: int) -> Table:
    """Build a table of `rows`, formatting only the first `limit`."""
    shown = to_records(rows.head(limit))
    texts = {
        side: pd.Series([format_value(row[side], row["unit"]) for row in shown])
        for side in ("before", "after")
    }
    rows = rows.reset_index(drop=True).assign(
        **texts,
        kernel=rows["kernel"].map(names).to_numpy(),
        change=pd.Series([_format_change(row["ratio"]) for row in shown]),
        verdict=pd.Series([_VERDICT_LABELS[row["verdict"]] for row in shown]),
    )
    columns = [
        Column("kernel", "Kernel", "name"),
        Column("name", "Metric", "name"),
        Column("before", "Before", "formatted"),
        Column("after", "After", "formatted"),
        Column("change", "Change", "formatted"),
        Column("verdict", "Verdict"),
    ]
    return Table(rows, columns, limit)


def build_sections(result: CounterComparison) -> Iterator[Section]:
    measured = _select_measured(result)
    names = shorten_distinct_names(result.kernels["kernel"])
    changed = [
        result.versions[row["kernel"]]
        for row in _list_changed_durations(result)[:_MAX_DETAILED_KERNELS]
    ]
    diagnosed = [both for both in changed if both.after.verdict.launch.is_limit_known]
    for both in diagnosed:
        yield from _build_version_sections(both, _shorten_all_names(result))
    if len(result.causes):
        yield _build_causes_section(result.causes, names)
    is_key = measured["name"].isin(list(_find_timing_metrics(result).values()))
    gap = (measured["ratio"] - 1).abs()
    if is_key.any() and not (diagnosed and len(names) == 1):
        furthest = gap.where(is_key).groupby(measured["kernel"]).transform("max")
        rows = measured.assign(gap=furthest)[is_key]
        rows = rows.sort_values(["gap", "kernel"], ascending=False, kind="stable")
        yield Section("Time and cycles, before and after", [_build_metric_table(rows, names, 20)])
    others = measured.assign(differs=measured["verdict"].isin(_DIFFERS), gap=gap)[~is_key]
    if counters.DURATION in set(measured["name"]):
        # The GPU has one timer, so the duration's minimum, mean and maximum repeat its sum.
        others = others[~others["name"].str.startswith(counters.DURATION.removesuffix("sum"))]
    # Percentages under 1 on both sides can differ by any factor without meaning.
    largest = others[["before", "after"]].abs().max(axis=1)
    others = others[~((others["unit"] == "%") & (largest < 1))]
    if len(others) and not (diagnosed and others["name"].nunique() > _MAX_HANDPICKED_METRICS):
        rows = others.sort_values(["differs", "gap"], ascending=False, kind="stable")
        yield Section(
            "The other metrics, largest difference first", [_build_metric_table(rows, names, 12)]
        )


def _build_causes_section(causes: pd.DataFrame, names: dict[str, str]) -> Section:
    labels = {cause.value: terms.label for cause, terms in CAUSE_TEXTS.items()}
    rows = causes.assign(
        kernel=causes["kernel"].map(names),
        outcome=causes["outcome"].map(_OUTCOMES),
        **{key: causes[key].map(labels) for key in ("cause", "cause_after")},
    )
    columns = [
        Column("kernel", "Kernel", "name"),
        Column("cause", "Bottleneck"),
        Column("outcome", "Outcome"),
        Column("before_ns", "Mean launch before", "time"),
        Column("predicted_ns", "Predicted", "time"),
        Column("after_ns", "After", "time"),
        Column("cause_after", "Cause now"),
    ]
    return Section(
        "Bottlenecks before and after", [Table(rows, common.select_nonempty_columns(rows, columns))]
    )


def _build_unpaired_section(result: CounterComparison) -> Iterator[Section]:
    """Yield a table of the kernels that are in only one file, if there are any."""
    sides = ["Before"] * len(result.only_before) + ["After"] * len(result.only_after)
    if sides:
        rows = pd.DataFrame({"kernel": [*result.only_before, *result.only_after], "side": sides})
        columns = [Column("kernel", "Kernel", "name"), Column("side", "Found in")]
        note = Paragraph("These are not compared.")
        yield Section("Kernels in only one file", [note, Table(rows, columns)])
