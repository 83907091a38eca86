"""Conversions between DataFrame columns and NumPy arrays, and batched array operations."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate

NONE = -1
"""The sentinel for an unknown ID or a missing row in a NumPy array."""

BATCH_SIZE = 2**16
"""Rows per batch. Intermediate arrays then fit the CPU cache, whatever the profile's size."""

_LOW_BITS = 32
_LOW_MASK = 2**_LOW_BITS - 1


def iter_batches(count: int) -> Iterator[slice]:
    """Yield slices that cover `count` rows; at least one, even if `count` is 0."""
    return (slice(first, first + BATCH_SIZE) for first in range(0, max(count, 1), BATCH_SIZE))


def map_batches(compute: Callable[..., NDArray[Any]], *columns: NDArray[Any]) -> NDArray[Any]:
    """Apply `compute`, which returns one value per row, to `columns` batch by batch."""
    result = compute(*(column[:BATCH_SIZE] for column in columns))
    if (count := len(columns[0])) > BATCH_SIZE:
        first, result = result, np.empty(count, result.dtype)
        for rows in iter_batches(count):
            result[rows] = compute(*(column[rows] for column in columns)) if rows.start else first
    return result


def find_true_indices(selected: NDArray[np.bool_]) -> NDArray[Any]:
    """Return `np.flatnonzero(selected)` as int32, which halves its memory."""
    result = [np.flatnonzero(selected[rows]) + rows.start for rows in iter_batches(len(selected))]
    return np.concatenate(result, dtype=np.int32)


def mark_first_occurrences(rows: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the first occurrence of each value of `rows` among those in `mask`."""
    seen, first = np.zeros(rows.max(initial=0) + 2, bool), mask.copy()  # The last is for NONE.
    for batch in iter_batches(len(rows)):
        values = rows[batch][mask[batch]]
        is_new = ~seen[values]
        if not (values[1:] > values[:-1]).all():
            is_new &= ~pd.Index(values).duplicated()
        first[batch][mask[batch]], seen[values] = is_new, True
    return first


def is_ascending(values: NDArray[Any]) -> bool:
    """Return whether `values` is non-decreasing; equal neighbours are allowed."""
    return not (values[1:] < values[:-1]).any()


def sort_rows_by(keys: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Return `rows` sorted stably by `keys[rows]`. Sorted input is not copied."""
    row_keys = keys[rows]
    if is_ascending(row_keys):
        return rows
    order = np.argsort(row_keys, kind="stable")
    del row_keys
    return np.asarray(rows[order])


def compress_constant(column: NDArray[Any]) -> NDArray[Any]:
    """Return a zero-stride view if `column` is long and constant, and otherwise `column`."""
    if len(column) > BATCH_SIZE and column.min() == column.max():
        return np.broadcast_to(column[0], len(column))
    return column


def to_numpy(
    column: "pd.Series[Any]", dtype: type[np.signedinteger[Any]] = np.int64
) -> NDArray[Any]:
    """Convert a nullable column to a NumPy array, with NONE for missing values."""
    return column.to_numpy(dtype, na_value=NONE)


def to_nullable(values: Any) -> pd.arrays.IntegerArray:
    """Convert an array with NONE for missing values to a nullable integer array."""
    array = np.asarray(values, np.int64)
    return pd.arrays.IntegerArray(array, array == NONE)


def get_category_codes(column: "pd.Series[Any]") -> NDArray[Any]:
    return np.asarray(cast(pd.Categorical, column.array).codes)


def filter_rows(rows: pd.DataFrame, selected: NDArray[np.bool_]) -> pd.DataFrame:
    """Return the selected rows with a fresh index. Selecting all rows makes no copy."""
    return rows if selected.all() else rows[selected].reset_index(drop=True)


def pack_keys(first: Any, second: Any) -> NDArray[np.int64]:
    """Pack two 32-bit integers, such as (process, stream), into one sortable 64-bit key.

    Thread IDs can have 64 bits, so pass the numbers from `ThreadTable` for them.
    """
    keys = np.asarray(first, np.int64) << _LOW_BITS
    keys |= np.asarray(second, np.int64) & _LOW_MASK
    return keys


def split_keys(keys: Any) -> tuple[Any, Any]:
    """Return the two integers that `pack_keys` packed."""
    second = keys & _LOW_MASK
    return keys >> _LOW_BITS, second - (second == _LOW_MASK) * 2**_LOW_BITS


def concatenate_gpu_tables(
    tables: Mapping[int, Mapping[str, pd.DataFrame]],
) -> dict[str, pd.DataFrame]:
    """Concatenate the GPUs' tables of each name, with `device` as the first column."""
    parts_by_name: dict[str, list[pd.DataFrame]] = {}
    for gpu, gpu_tables in tables.items():
        for name, table in gpu_tables.items():
            parts_by_name.setdefault(name, []).append(
                table.assign(device=gpu)[["device", *table.columns]]
            )
    return {
        name: pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        for name, parts in parts_by_name.items()
    }


def find_nearest_ancestors(parents: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return, for each node of a forest, itself or its nearest ancestor in `mask`, else NONE.

    Pointer doubling takes one pass per doubling of the depth.
    """
    nearest = concatenate(np.where(mask, np.arange(len(parents)), parents), NONE).astype(np.intp)
    while ((further := nearest[nearest]) != nearest).any():
        nearest = further
    return nearest[:-1]
