"""The report of the metric table."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ncuan.analyses.metrics import MetricTable
from ncuan.model import counters
from ncuan.report import common
from ncuan.report.common import format_launch_count, shorten_distinct_names
from nscommon.document import Column, Document, Section, Table
from nscommon.units import format_count, format_quantity, format_significant, format_time, pluralize

_MAX_ROWS = 200
_SCALED_UNITS = {"byte": "B", "byte/s": "B/s", "hz": "Hz"}


def describe_metrics(result: MetricTable) -> Document:
    values = result.values
    names = values["metric"].unique()
    launches = format_launch_count(result.launches["invocations"].sum())
    means = ", as means in " + pluralize(len(result.launches), "row") if "minimum" in values else ""
    return Document(
        analysis="metrics",
        title="Metrics",
        inputs=[result.profile.path],
        context=common.build_context([result.profile]),
        verdict=f"{pluralize(len(names), 'metric')} of {launches}{means}, in base units.",
        data={
            "launches": _iter_json_launches(result),
            "units": dict(values[["metric", "unit"]].drop_duplicates("metric").to_numpy()),
            **common.build_collection_json([result.profile]),
        },
        table=values,
        warnings=result.warnings,
        sections=[_build_values_section(values), common.build_collection_section([result.profile])],
        method=[
            "Times are in nanoseconds and rates per second. Labels of the details page appear "
            "under their metrics' names. Non-numeric values are omitted.",
            "CSV and JSON hold every row. Choose rows with --kernel, --metric and --launch.",
        ],
    )


def format_value(value: float, unit: str) -> str:
    """Format `value` with its `unit`, scaled where the unit has prefixes."""
    if unit == "ns":
        return format_time(value, 4)
    if unit in _SCALED_UNITS:
        return format_quantity(value, _SCALED_UNITS[unit])
    number = _format_number(value if abs(value) < 1000 else round(value))
    return (
        f"{number}%"
        if unit == "%"
        else f"{number} {unit}{('s' if unit == 'cycle' else '')}".strip()
    )


def _format_number(value: float) -> str:
    """Format an integer in full, others to 2 decimals or, under 10, to 4 digits."""
    if value % 1 == 0:
        return format_count(value)
    text = f"{value:,.2f}".replace("-", "−") if abs(value) >= 10 else format_significant(value, 4)
    # Trailing zeros would claim digits that the file may not have had.
    return text.rstrip("0").removesuffix(".")


def _iter_json_launches(result: MetricTable) -> Iterator[Mapping[str, Any]]:
    """Yield lazily, so that only JSON output pays for it."""
    positions = result.values.groupby("id").indices
    names = result.values["metric"].to_numpy(dtype=object)
    columns = {"metrics": "value", "minimum": "minimum", "maximum": "maximum"}
    arrays = {k: result.values[c].to_numpy() for k, c in columns.items() if c in result.values}
    for launch in common.iter_labeled_rows(result.launches, result.labels):
        rows = positions.get(launch["id"], [])
        values = {
            k: dict(zip(names[rows], a[rows].tolist(), strict=True)) for k, a in arrays.items()
        }
        yield launch | values


def _build_values_section(values: pd.DataFrame) -> Section:
    """List measured metrics before the attributes of the device and the launch."""
    descriptive = [n for n in values["metric"].unique() if n.startswith(counters.DESCRIPTIVE)]
    order = values["metric"].isin(descriptive).to_numpy().argsort(kind="stable")
    rows = values.iloc[order].reset_index(drop=True)
    statistics = {"value": "Value"}
    if "minimum" in rows:
        statistics = {"minimum": "Minimum", "value": "Mean", "maximum": "Maximum"}
    shown = rows.head(_MAX_ROWS)
    rows = rows.assign(
        **{key: shown[key].dropna().map(_format_number).astype(object) for key in statistics}
    )
    columns = [
        Column("metric", "Metric"),
        Column("kernel", "Kernel", "name"),
        Column("id", "Launch", "count"),
        *(Column(key, label, "formatted", "n/a") for key, label in statistics.items()),
        Column("unit", "Unit"),
    ]
    short = shorten_distinct_names(shown["kernel"].unique())
    rows["kernel"] = shown["kernel"].astype(object).map(short)
    return Section("Values", [Table(rows, columns, _MAX_ROWS)])
