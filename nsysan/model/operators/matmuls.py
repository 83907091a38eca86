"""Matmuls, convolutions and attention whose FLOPs follow from their recorded shapes."""

from functools import cache
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.kernels import InputType, classify_kernel
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, find_nearest_ancestors, get_category_codes
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.intervals import Indices, get_bounds
from nsysan.model.operators.flops import (
    FORMULAS,
    INNER_ATTENTION,
    SHAPED_BY_PARENT,
    UPPER_BOUNDS,
    MemoryTraffic,
    count_flops,
    count_traffic,
    parse_input_type,
)
from nsysan.model.operators.tree import (
    build_operator_tree,
    find_launching_operators,
    take_categories,
)


@memoize
def find_enclosing_matmuls(profile: Profile) -> Indices:
    """Return, for each operation, the nearest enclosing operator with a FLOP formula, or NONE."""
    tree = build_operator_tree(profile)
    counts = tree["name"].isin(list(FORMULAS)).to_numpy()
    wrapped = concatenate(counts, False)[tree["parent"].to_numpy()]
    wrapped &= tree["name"].isin(list(INNER_ATTENTION)).to_numpy()
    nearest = find_nearest_ancestors(tree["parent"].to_numpy(), counts & ~wrapped)
    result: Indices = concatenate(nearest, NONE)[find_launching_operators(profile)]
    return result


@memoize
def build_matmul_table(profile: Profile) -> pd.DataFrame:
    """Return a row for each operator with known FLOPs that ran on a GPU, indexed by its tree row.

    Columns: `flops`; `gpu_ns`, including copies and bias; `input_type`; `peak_ns`, the time at peak
    FLOP/s, or NaN; the fields of `MemoryTraffic`; `memory_ns`, the time at peak bandwidth; and
    `carrier`, the operator that launched the longest kernel. Tables show the FLOPs only on the
    carrier, so that they add up.
    """
    tree, work = build_operator_tree(profile), get_launched_operations(profile)
    starts, ends = get_bounds(work)
    launches = pd.DataFrame(
        {
            "product": find_enclosing_matmuls(profile),
            "carrier": find_launching_operators(profile),
            "device": work["device"],
            "kernel": work["name"],
            "gpu_ns": ends - starts,
        }
    )
    by_product = launches[launches["product"] != NONE].groupby("product")["gpu_ns"]
    table = launches.loc[by_product.idxmax()].set_index("product").assign(gpu_ns=by_product.sum())
    rows = table.index.to_numpy(np.intp)
    names = tree["name"].iloc[rows]
    parents = tree["parent"].to_numpy()[rows]
    shaped = np.asarray(np.where(names.isin(SHAPED_BY_PARENT), parents, rows), np.int64)
    inputs = (
        names,
        take_categories(tree["shape"], shaped),
        take_categories(tree["input_values"], shaped),
        take_categories(tree["shape"], _find_gradient_operators(tree, rows)),
    )
    count, kind = cache(count_flops), cache(_infer_input_type)
    types = list(
        map(
            kind,
            _to_optional_strings(take_categories(tree["input_types"], shaped)),
            table["kernel"],
        )
    )
    flops = [
        count(name, shape, *rest) if shape else None
        for name, shape, *rest in zip(*map(_to_optional_strings, inputs), types, strict=True)
    ]
    table = table.assign(flops=pd.array(flops, "Int64"), input_type=pd.array(types, object))
    if len(known := table["input_type"].dropna().unique()) == 1:
        # nsys's ranges have no types. A kernel that names none takes the one that all others do.
        table["input_type"] = known[0]
    sized = zip(*map(_to_optional_strings, inputs[:2]), flops, table["input_type"], strict=True)
    moved = np.array(list(starmap(cache(count_traffic), sized)), float)
    table[list(MemoryTraffic._fields)] = moved.reshape(-1, len(MemoryTraffic._fields))
    peaks_by_gpu = {gpu: get_gpu_peaks(profile, gpu) for gpu in table["device"].unique().tolist()}
    bandwidths = np.array(
        [peaks_by_gpu[gpu].memory_bytes_per_second for gpu in table["device"]], float
    )
    table["memory_ns"] = table["bytes"] / bandwidths * 1e9
    pairs = zip(table["device"], table["input_type"], strict=True)
    peaks = np.array([peaks_by_gpu[gpu].flops.get(input_type) for gpu, input_type in pairs], float)
    table["peak_ns"] = table["flops"].to_numpy(float, na_value=np.nan) / peaks * 1e9
    # No GPU beats its peak, so such a kernel skipped work that the shapes do not show.
    skipped = names.isin(UPPER_BOUNDS).to_numpy() & (table["peak_ns"] > table["gpu_ns"])
    return table[~skipped].dropna(subset="flops").drop(columns=["kernel", "device"])


def _to_optional_strings(column: Any) -> list[Any]:
    """Return `column` as a list, with None in place of each non-string value."""
    return [text if isinstance(text, str) else None for text in column]


def _find_gradient_operators(tree: pd.DataFrame, rows: Indices) -> Indices:
    """Return, for each forward operator at `rows`, the backward one that takes its gradient."""
    shaped = np.flatnonzero(
        tree["is_backward"].to_numpy() & (get_category_codes(tree["shape"]) != NONE)
    )
    shaped = shaped[tree["forward"].to_numpy()[shaped] != NONE]
    shaped = shaped[[text != "[]" for text in tree["shape"].iloc[shaped]]]
    result = np.full(len(tree) + 1, NONE)
    forward_rows, parents = tree["forward"].to_numpy()[shaped], concatenate(tree["parent"], NONE)
    sequences = concatenate(tree["sequence"], NONE)
    # In PyTorch 1, a whole call chain has one sequence number, and its innermost operator is
    # linked.
    while len(forward_rows):
        result[forward_rows] = shaped
        same = (parents[forward_rows] != NONE) & (
            sequences[parents[forward_rows]] == sequences[forward_rows]
        )
        forward_rows, shaped = parents[forward_rows][same], shaped[same]
    return result[rows]


def _infer_input_type(input_types: str | None, kernel: str) -> str | None:
    """Return the recorded type, but TF32 if the kernel's name says so: PyTorch records `float`."""
    recorded, ran = parse_input_type(input_types or ""), classify_kernel(kernel).input_type
    result = (
        ran if recorded is None or (recorded, ran) == (InputType.FP32, InputType.TF32) else recorded
    )
    return result and str(result)
