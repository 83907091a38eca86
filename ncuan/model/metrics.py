"""A profile's metrics as columns, each aligned with the rows of `kernels`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ncuan.model import counters
from nscommon.caching import memoize
from nscommon.errors import UsageError
from nscommon.kernels.names import shorten_name
from nscommon.kernels.signature import extract_function_name
from nscommon.patterns import matches_pattern
from nscommon.profile import Profile, Source

type Values = "pd.Series[float]"
type Flags = "pd.Series[bool]"
SHAPE = [f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz"]
_MAX_LISTED_NAMES = 4


@dataclass(frozen=True)
class MetricIndex:
    """Per-launch metric values by name. An unmeasured value is NaN."""

    launches: pd.DataFrame
    """`id`, `kernel`, `grid`, `block`, `blocks`, and the `invocations` that a row stands for."""
    metrics: pd.DataFrame
    """The profile's frame, with each launch's `row`."""
    positions: dict[str, "np.ndarray[tuple[int], np.dtype[np.intp]]"]

    @property
    def names(self) -> list[str]:
        return list(self.positions)

    def __contains__(self, name: str) -> bool:
        return bool(self[name].notna().any())

    def __getitem__(self, name: str) -> Values:
        return self.get_column(name, "value")

    def get_column(self, name: str, column: str) -> Values:
        """Return the `value`, `resolution`, `minimum` or `maximum` of metric `name` for each
        launch.
        """
        values = np.full(len(self.launches), np.nan)
        if name in self.positions:
            rows = self.positions[name]
            values[self.metrics["row"].to_numpy()[rows]] = self.metrics[column].to_numpy()[rows]
        return pd.Series(values)

    def get_first(self, *names: str) -> Values:
        """Return, for each launch, the first of the metrics `names` that has a value."""
        values = self[names[0]]
        for name in names[1:]:
            if name in self.positions:
                values = values.fillna(self[name])
        return values


@memoize
def index_metrics(profile: Profile) -> MetricIndex:
    """Return the cached index of metrics by name; raise `UsageError` for a timeline."""
    if profile.metadata.kind != "counters":
        raise UsageError(profile.path, "is a timeline with no counters", "Read it with nsysan.")
    kernels = profile.frame("kernels", "launch", "name", "invocations", *SHAPE)
    metrics = profile.frame("metrics")
    launch_ids = pd.Index(kernels["launch"].to_numpy(np.int64))
    metrics["row"] = launch_ids.get_indexer(pd.Index(metrics["launch"].to_numpy(np.int64)))
    groups = metrics.groupby("name", observed=True, sort=False).indices
    launches = pd.DataFrame(
        {
            "id": launch_ids,
            "kernel": kernels["name"].astype(object),
            "grid": format_shapes(kernels, "grid"),
            "block": format_shapes(kernels, "block"),
            "invocations": kernels["invocations"].fillna(1).astype(np.int64),
        }
    )
    result = MetricIndex(launches, metrics, {str(k): np.asarray(at) for k, at in groups.items()})
    blocks = kernels[SHAPE[:3]].astype(float).prod(axis=1, skipna=False)
    launches["blocks"] = blocks.fillna(result["launch__grid_size"])
    return result


def format_shapes(kernels: pd.DataFrame, level: str) -> "pd.Series[str]":
    """Format the `grid` or `block` of each launch as `8×256`, or as an empty string if it is
    unknown.
    """
    x, y, z = (kernels[f"{level}_{axis}"].fillna(1).astype(str).astype(object) for axis in "xyz")
    text = (x + "×" + y + "×" + z).str.replace(r"(?:×1)+$", "", regex=True)
    return text.where(kernels[f"{level}_x"].notna(), "").astype(object)


def get_durations_ns(profile: Profile) -> Values:
    """Return each launch's duration. Zero means that it was not measured, and becomes NaN."""
    values = index_metrics(profile)[counters.DURATION]
    return values.where(values > 0)


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Return True if one of `patterns` is a substring of `name`, or a glob that matches it."""
    return any(matches_pattern(name, pattern, part=True) for pattern in patterns)


def select_launches(
    profile: Profile, kernel: str | Sequence[str] = (), ids: Sequence[int] = ()
) -> Profile:
    """Return a profile with only the launches that match the `kernel` patterns and the `ids`."""
    patterns = [kernel] if isinstance(kernel, str) else kernel
    if not patterns and not ids:
        return profile
    kernels = profile.kernels
    names = [str(name) for name in kernels["name"].unique()]
    if patterns:
        matching = [
            n
            for n in names
            if matches_any(n, patterns) or matches_any(extract_function_name(n), patterns)
        ]
        kernels = kernels[kernels["name"].isin(matching)]
    if ids:
        kernels = kernels[kernels["launch"].isin(ids)]
    if kernels.empty:
        bare = list(dict.fromkeys(shorten_name(extract_function_name(name), 40) for name in names))
        listed = ", ".join(bare[:_MAX_LISTED_NAMES]) + (
            ", …" if len(bare) > _MAX_LISTED_NAMES else ""
        )
        selection = " ".join([*patterns, *map(str, ids)])
        raise UsageError(
            profile.path, f"has no launch that matches {selection!r}", f"Its kernels are: {listed}"
        )
    frames = {name: profile.frame(name) for name in ("metrics", "labels", "source_lines")}
    frames = {name: rows[rows["launch"].isin(kernels["launch"])] for name, rows in frames.items()}
    source = Source({**frames, "kernels": kernels, "devices": profile.devices})
    return Profile(profile.path, profile.metadata, source)


def get_label_columns(profile: Profile) -> pd.DataFrame:
    """Return one column per label, with one row per launch."""
    labels = profile.frame("labels").astype({"name": object, "value": object})
    wide = labels.pivot(index="launch", columns="name", values="value")
    wide = wide.reindex(
        index=index_metrics(profile).launches["id"], columns=labels["name"].unique()
    )
    return wide.reset_index(drop=True).rename_axis(columns=None)


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Like `table.to_dict("records")`, but converts whole columns, which is much faster."""
    columns = [
        column.astype(object).where(column.notna(), None).tolist()
        if getattr(column.dtype, "na_value", None) is pd.NA
        else column.tolist()
        for _, column in table.items()
    ]
    names = list(map(str, table.columns))
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


ValueOrigin = Literal["counters", "estimate", "given"]


@dataclass(frozen=True)
class Term:
    """Per-launch values, with their label in the printed calculation."""

    label: str
    values: Values
    weight: float = 1
    unit: str = ""
    """If set, values are printed in this unit with an SI prefix."""


@dataclass(frozen=True)
class Formula:
    """A weighted sum of `terms`, multiplied by `factors`. It is NaN wherever an operand is."""

    terms: Sequence[Term]
    factors: Sequence[Term] = ()
    origin: ValueOrigin = "counters"

    def compute_values(self) -> NDArray[np.float64]:
        """Return the terms' weighted sum times the factors, per launch; NaN if negative."""
        total = np.sum([term.weight * term.values.to_numpy() for term in self.terms], axis=0)
        for factor in self.factors:
            total = total * factor.values.to_numpy() * factor.weight
        return np.where(total >= 0, total, np.nan)


@dataclass(frozen=True)
class Quantity:
    """For each launch, the value of the first formula that has one. Reports print that formula."""

    formulas: Sequence[Formula]
    values: Values
    formula_indices: "pd.Series[int]"
    """Per launch, the index of that formula, or −1."""

    @classmethod
    def from_formulas(cls, formulas: Sequence[Formula], launch_count: int) -> "Quantity":
        """Take each launch's value from the first formula that gives one."""
        values, indices = np.full(launch_count, np.nan), np.full(launch_count, -1)
        for index, formula in enumerate(formulas):
            result = formula.compute_values()
            new = np.isnan(values) & ~np.isnan(result)
            values[new], indices[new] = result[new], index
        return cls(formulas, pd.Series(values), pd.Series(indices))

    @property
    def origins(self) -> "pd.Series[str]":
        """The origin of each value, or None where there is no value."""
        origins = np.array([*(formula.origin for formula in self.formulas), None], dtype=object)
        return pd.Series(origins[self.formula_indices.to_numpy()], dtype=object)

    def get_formula(self, row: int) -> Formula | None:
        """Return the formula that gave launch `row` its value, or None."""
        index = int(self.formula_indices.iloc[row])
        return self.formulas[index] if index >= 0 else None
