"""Operations on the categorical columns and the time spans of importers' frames."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_EXPECTED_NAME_COUNT = 1024
SPAN = ["start_ns", "end_ns", "tid"]


def to_categorical(
    ids: NDArray[np.int64], lookup: Callable[[list[int]], Mapping[int, str | None]]
) -> pd.Categorical:
    """Convert `ids` to a categorical of the names that `lookup` returns for them."""
    codes, distinct = pd.factorize(ids, size_hint=_EXPECTED_NAME_COUNT)
    names = lookup(distinct.tolist())
    merged, categories = pd.factorize(np.array([names.get(i) for i in distinct.tolist()], object))
    return pd.Categorical.from_codes(
        merged.astype(np.min_scalar_type(-len(merged) - 1))[codes],
        pd.Index(categories, dtype=str),
        validate=False,
    )


def map_categories(
    column: "pd.Series[Any]", convert: Callable[[Any], str | None]
) -> pd.Categorical:
    """Apply `convert` once per used category; None gives a missing value."""
    texts = column.cat.categories.tolist()
    codes = np.asarray(column.cat.codes, np.int64)
    return to_categorical(codes, lambda used: {i: convert(texts[i]) for i in used if i >= 0})


def extract_group(column: "pd.Series[Any]", pattern: str) -> Any:
    """Return the first group of `pattern` in a column such as `regs:16 grid:481,1,1`."""
    return map_categories(column, lambda text: (match := re.search(pattern, text)) and match[1])


def extract_integer(column: "pd.Series[Any]", prefix: str) -> Any:
    """Return the integer that follows the pattern `prefix` in each value of `column`."""
    digits = extract_group(column, rf"\b{prefix}(\d{{1,18}})(?!\d)")
    return pd.array([*map(int, digits.categories), None], "Int64")[digits.codes]


def find_enclosing(inner: pd.DataFrame, outer: pd.DataFrame, by: str | None = "tid") -> Any:
    """Return, for each `inner` row, the index of the last `outer` row that encloses it, or -1."""
    left = inner[SPAN].reset_index(drop=True).sort_values("start_ns")
    right = outer[SPAN].assign(row=np.arange(len(outer))).sort_values("start_ns", kind="stable")
    pairs = pd.merge_asof(left, right, "start_ns", by=by).set_axis(left.index).sort_index()
    return pairs["row"].where(pairs["end_ns_x"] <= pairs["end_ns_y"], -1).to_numpy(int)


def select_outermost(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that no other row of their thread encloses."""
    rows = rows.sort_values(["start_ns", "end_ns"], ascending=[True, False])
    previous_end = rows.groupby("tid")["end_ns"].cummax().groupby(rows["tid"]).shift()
    return rows[~(rows["end_ns"] <= previous_end)]
