"""The frames of a profile and the type of each column, whatever file they came from.

Ids are nullable, because missing is missing and never zero. Times are plain int64, and become
nullable only where the file has none, as for kernels from counters.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd

_SPAN = {"start_ns": "int64", "end_ns": "int64", "duration_ns": "int64"}
_ON_GPU = {"device": "Int32", "pid": "Int32", "stream": "Int32", "correlation_id": "Int64"}
_CONTEXT = {"context": "Int32"}
_ON_HOST = {"pid": "Int32", "tid": "Int64"}
_NAME = {"name": "category"}
_LAUNCH_SHAPE = {f"{level}_{axis}": "Int64" for level in ("grid", "block") for axis in "xyz"}
_STATISTICS = {f"{what}_ns": "float64" for what in ("mean", "median", "min", "max", "stddev")}

SCHEMA: Mapping[str, Mapping[str, str]] = {
    "devices": {
        "device": "Int32",
        **_NAME,
        "compute_capability": "category",
        "sm_count": "Int64",
        "memory_bytes": "Int64",
        "peak_bytes_per_second": "float64",
        # Missing where the profile's processes know the GPU by different numbers.
        "cuda_number": "Int32",
        "bus_address": "category",
    },
    "kernels": {
        **_SPAN,
        **_ON_GPU,
        **_NAME,
        **_LAUNCH_SHAPE,
        "registers_per_thread": "Int64",
        "static_shared_bytes": "Int64",
        "dynamic_shared_bytes": "Int64",
        "graph_node_id": "Int64",
        "launch": "Int64",
        # Set where a row of counters stands for several launches, and holds their mean.
        "invocations": "Int64",
        **_CONTEXT,
    },
    "transfers": {
        **_SPAN,
        **_ON_GPU,
        **_NAME,
        "direction": "category",
        "source_memory": "category",
        "destination_memory": "category",
        "bytes": "Int64",
        **_CONTEXT,
        "migration_cause": "category",
    },
    "graphs": {**_SPAN, **_ON_GPU, "graph_id": "Int64", **_CONTEXT},
    "host_callbacks": {**_SPAN, **_ON_GPU, **_CONTEXT},
    "graphics": {**_SPAN, "device": "Int32", "pid": "Int32", "api": "category"},
    "api_calls": {**_SPAN, **_ON_HOST, "correlation_id": "Int64", **_NAME, "return_value": "Int32"},
    "os_calls": {**_SPAN, **_ON_HOST, **_NAME},
    "mpi_calls": {**_SPAN, **_ON_HOST, **_NAME, "bytes": "Int64"},
    "ranges": {
        **_SPAN,
        **_ON_HOST,
        "end_tid": "Int64",
        **_NAME,
        "domain": "category",
        "style": "category",
        # From the payloads of NCCL's own ranges.
        "message_bytes": "Int64",
        "communicator": "category",
        "communicator_rank": "Int32",
        "communicator_size": "Int32",
        "peer": "Int32",
    },
    "operators": {
        **_SPAN,
        **_ON_HOST,
        **_NAME,
        # JSON arrays, with one entry for each input.
        "shape": "category",
        "input_types": "category",
        "input_values": "category",
        # Autograd's number, which a backward operator shares with its forward one.
        "sequence": "Int64",
        "is_backward": "boolean",
    },
    "python_frames": {
        **_SPAN,
        **_ON_HOST,
        **_NAME,
        "file": "category",
        "line": "Int64",
        "package": "category",
    },
    "collectives": {
        **_SPAN,
        **_ON_GPU,
        **_NAME,
        "input_bytes": "Int64",
        "output_bytes": "Int64",
        "communicator": "category",
        "communicator_rank": "Int32",
        "communicator_size": "Int32",
        "members": "category",
        "peer": "Int64",
    },
    "events": {"timestamp_ns": "Int64", **_ON_GPU, "event_id": "Int64", **_CONTEXT},
    "syncs": {**_SPAN, **_ON_GPU, "event_id": "Int64", **_CONTEXT},
    "profiler_overhead": {**_SPAN, **_ON_HOST, **_NAME},
    "cuda_overhead": {**_SPAN, **_ON_HOST, **_NAME, "kind": "category"},
    "streams": {"pid": "Int32", "stream": "Int32", "kind": "category", **_CONTEXT},
    "memory": {
        "timestamp_ns": "int64",
        "device": "Int32",
        **_ON_HOST,
        "correlation_id": "Int64",
        # Negative for a free.
        "bytes": "Int64",
        "kind": "category",
        "address": "Int64",
        # "cuda", or the framework whose own allocator hands out parts of CUDA's blocks.
        "allocator": "category",
        # The allocator's own running totals after this event, where it records them.
        "allocated_bytes": "Int64",
        "reserved_bytes": "Int64",
    },
    "corrections": {
        # "clock", "unusable_clock" or "overlong".
        "kind": "category",
        "pid": "Int32",
        "device": "Int32",
        **_NAME,
        # What was added to the GPU's times, or to the record's end.
        "change_ns": "Int64",
    },
    "samples": {"timestamp_ns": "int64", "device": "Int32", **_NAME, "value": "float64"},
    "summaries": {
        "kind": "category",
        **_NAME,
        "count": "Int64",
        "total_ns": "float64",
        **_STATISTICS,
        "total_bytes": "float64",
    },
    "metrics": {
        "launch": "Int64",
        **_NAME,
        "value": "float64",
        "unit": "category",
        "resolution": "float64",
        "minimum": "float64",
        "maximum": "float64",
    },
    "source_lines": {
        "launch": "Int64",
        **_NAME,
        "file": "category",
        "line": "Int64",
        "inlined_from": "category",
        "code": "category",
        "value": "float64",
    },
    "labels": {"launch": "Int64", **_NAME, "value": "category"},
}


MIN_NARROWED_ROWS = 2**16
_INTEGER_TYPES = (np.int8, np.int16, np.int32, np.int64)


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A column of a profile's frame. Long ID columns are stored in a narrower dtype."""

    values: pd.Series
    """In `dtype`; or for ids, in the narrowest type, and only one if all rows have the same."""
    dtype: str
    length: int
    dropped: int
    """The number of rows dropped from the frame for invalid timestamps."""

    @staticmethod
    def from_series(values: "pd.Series[Any]", dtype: str, dropped: int) -> "StoredColumn":
        """Convert an importer's `values` to the schema's `dtype`."""
        if dtype == "int64" and values.hasnans:
            dtype = "Int64"
        if dtype == "category" and values.dtype.kind == "f":
            values = values.astype(object)
        if values.dtype != dtype:
            values = values.astype(cast(Any, dtype))
        is_long = dtype.startswith("Int") and len(values) >= MIN_NARROWED_ROWS
        return StoredColumn(_narrow_ids(values) if is_long else values, dtype, len(values), dropped)

    @staticmethod
    def create_missing(length: int, dtype: str, dropped: int) -> "StoredColumn":
        """Create an all-missing column, for one that the file lacks."""
        if not length:
            return _create_empty_column(dtype, dropped)
        return StoredColumn.from_series(pd.Series(np.full(length, np.nan)), dtype, dropped)

    def to_series(self) -> "pd.Series[Any]":
        """Return the full column in the schema's dtype."""
        if self.values.dtype == self.dtype:
            return self.values
        wide = np.empty(self.length, self.dtype.lower())
        wide[:] = self.values.to_numpy()
        return pd.Series(pd.arrays.IntegerArray(wide, np.zeros(self.length, bool)), copy=False)


@cache
def _create_empty_column(dtype: str, dropped: int) -> StoredColumn:
    """Cached, because most frames of most profiles are empty."""
    return StoredColumn.from_series(pd.Series([], dtype=float), dtype, dropped)


def _narrow_ids(ids: "pd.Series[Any]") -> "pd.Series[Any]":
    """Downcast `ids` that have no NA; a constant column becomes a single value."""
    if ids.hasnans:
        return ids
    plain = ids.to_numpy(str(ids.dtype).lower())
    low, high = plain.min(), plain.max()
    narrow = next(t for t in _INTEGER_TYPES if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    return pd.Series((plain[:1] if low == high else plain).astype(narrow), copy=False)
