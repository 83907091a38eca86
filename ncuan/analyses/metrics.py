"""Lists the metrics of a file as one tidy table."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import pandas as pd

from ncuan.model.collection import find_collection_warnings
from ncuan.model.metrics import get_label_columns, index_metrics, matches_any, select_launches
from nscommon.diagnostics import AnalysisWarning
from nscommon.errors import MissingData
from nscommon.profile import Profile
from nscommon.result import Result


@dataclass(frozen=True, repr=False, eq=False)
class MetricTable(Result):
    """Values in base units, under their metrics' real names."""

    profile: Profile
    launches: pd.DataFrame
    values: pd.DataFrame
    """One row per launch and metric. From a summary, `value` is the mean between two extremes."""
    labels: pd.DataFrame
    """The labels of each row of `launches`."""
    warnings: tuple[AnalysisWarning, ...]


def metrics(
    profile: Profile,
    *,
    kernel: str | Sequence[str] = (),
    metric: str | Sequence[str] = (),
    launch: Sequence[int] = (),
) -> MetricTable:
    """List metrics. `kernel` and `metric` are parts of names or globs, and `launch` holds ids."""
    profile = select_launches(profile, kernel, launch)
    index = index_metrics(profile)
    rows = index.metrics
    if patterns := [metric] if isinstance(metric, str) else metric:
        names = [name for name in index.names if matches_any(name, patterns)]
        if not names:
            close = get_close_matches(patterns[0], index.names, n=1)
            raise MissingData(
                profile.path,
                f"has no metric that matches {' or '.join(map(repr, patterns))}",
                "".join(f"The closest name is {name}. " for name in close)
                + "Omit --metric to list them all, or record it with ncu --metrics NAME.",
            )
        rows = rows[rows["name"].isin(names)]
    rows = rows.sort_values("row", kind="stable").reset_index(drop=True)
    summary = ["minimum", "maximum"] if rows["minimum"].notna().any() else []
    values = rows[["launch", "name", "value", "unit", *summary, "resolution"]]
    values = values.rename(columns={"launch": "id", "name": "metric"})
    values.insert(1, "kernel", index.launches["kernel"].astype("category").array.take(rows["row"]))
    warnings = tuple(find_collection_warnings(profile))
    return MetricTable(profile, index.launches.copy(), values, get_label_columns(profile), warnings)
