"""Predicts durations from the work (FLOPs and bytes), and gives every operation a physical
floor."""

import json
from functools import cache
from math import prod

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.caching import memoize
from nscommon.kernels import InputType, KernelClass
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.intervals import Mask
from nsysan.model.operators.flops import ELEMENT_BYTES
from nsysan.model.operators.matmuls import build_matmul_table
from nsysan.model.operators.tree import build_operator_tree, iter_ancestors, take_categories
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import Cost, get_cost
from nsysan.replay.edits import Amount, MinDuration
from nsysan.replay.sites import describe_transfers

HEAVY_CLASSES = (KernelClass.MATMUL, KernelClass.CONVOLUTION, KernelClass.ATTENTION)
_MAX_CACHE_BYTES = 100e6
"""So many bytes may come from the L2 cache, and do not count towards a floor."""
_TYPE_BYTES = {"double": 8, "long int": 8, "long": 8, "float": 4, "int": 4}
_TYPE_BYTES |= {"c10::Half": 2, "c10::BFloat16": 2, "bool": 1, "unsigned char": 1}


def exclude_launch_overhead(step: StepContext, factor: Amount) -> Cost:
    """Convert a `factor` on each kernel's arithmetic into one on its whole duration."""
    fixed = np.minimum(get_cost("kernel_start_ns") / np.maximum(step.durations, 1), 1)
    return np.asarray(fixed + (1 - fixed) * factor)


def get_bytes_per_ns(step: StepContext) -> float:
    """Return the peak memory bandwidth, or NaN."""
    return (
        get_gpu_peaks(step.view.profile, step.view.gpus[0]).memory_bytes_per_second or np.nan
    ) / 1e9


@memoize
def count_matmul_work(step: StepContext) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each kernel's FLOPs and elements moved, from its operator's shapes, or NaN.

    An operator's work is shared among its matmul, convolution or attention kernels by duration.
    """
    tree, is_heavy = build_operator_tree(step.view.profile), step.select_class(*HEAVY_CLASSES)
    if tree["shape"].isna().all() or (table := build_matmul_table(step.view.profile)).empty:
        return np.full(len(is_heavy), np.nan), np.full(len(is_heavy), np.nan)
    owners = pd.Series(table.index, table.index).reindex(tree.index).to_numpy(float, copy=True)
    for rows, ancestor_rows in iter_ancestors(tree["parent"].to_numpy()):
        owners[rows] = np.where(np.isnan(owners[rows]), owners[ancestor_rows], owners[rows])
    owner = pd.Series(owners).reindex(step.operator_rows).where(is_heavy).to_numpy()
    shares = (
        step.durations
        / pd.Series(step.durations).groupby(owner).transform("sum").clip(lower=1).to_numpy()
    )
    work = table.reindex(np.nan_to_num(owner, nan=-1).astype(int))
    elements = work["bytes"] / work["input_type"].map(ELEMENT_BYTES).astype(float)
    return work["flops"].to_numpy(float, na_value=np.nan) * shares, elements.to_numpy() * shares


def estimate_time_per_flop(step: StepContext, dtype: InputType) -> Cost:
    """Return a large matmul's time per FLOP in `dtype`, as a multiple of the time at the FP32 peak.

    The faster the tensor cores, the smaller the share of their peak that a kernel reaches.
    """
    if dtype is InputType.FP32:
        return 1 / get_cost("fp32_of_peak")[::-1]
    flops = get_gpu_peaks(step.view.profile, step.view.gpus[0]).flops
    at_peak = flops[InputType.FP32] / flops.get(dtype, flops[InputType.FP32])
    return at_peak + get_cost("tf32_overhead" if dtype is InputType.TF32 else "half_overhead")


def estimate_matmul_factors(step: StepContext, source: InputType, target: InputType) -> Cost:
    """Return each kernel's duration in `target`, as a share of its recorded duration in `source`.

    It is the longer of the compute time and the memory time. Without shapes, the FLOPs are inferred
    from the duration, and the memory time is unknown.
    """
    ratio = estimate_time_per_flop(step, target) / estimate_time_per_flop(step, source)[1]
    _, elements = count_matmul_work(step)
    memory_ns = (
        elements
        * ELEMENT_BYTES[target]
        / get_bytes_per_ns(step)
        / get_cost("bandwidth_of_peak")[::-1]
    )
    by_memory = memory_ns / np.maximum(step.durations, 1)
    return np.asarray(np.minimum(np.fmax(exclude_launch_overhead(step, ratio), by_memory), 1))


@cache
def _parse_input_bytes(shapes: object, types: object) -> tuple[float, float]:
    """Return the bytes of all tensor inputs of an operator, and of the largest; NaN if unknown."""
    try:
        pairs = zip(json.loads(str(shapes)), json.loads(str(types)), strict=True)
        sizes = [prod(shape) * _TYPE_BYTES[name] for shape, name in pairs if name in _TYPE_BYTES]
        return float(sum(sizes)), float(max(sizes))
    except (ValueError, TypeError, OverflowError):
        return np.nan, np.nan


@memoize
def count_input_bytes(step: StepContext) -> NDArray[np.float64]:
    """Return two rows: the bytes of all inputs of each operation's operator, and of its largest."""
    tree = build_operator_tree(step.view.profile)
    columns = (take_categories(tree[name], step.operator_rows) for name in ("shape", "input_types"))
    inputs = pd.MultiIndex.from_arrays([column.astype(object) for column in columns]).factorize(
        use_na_sentinel=False
    )
    return np.array([_parse_input_bytes(*pair) for pair in inputs[1]]).reshape(-1, 2)[inputs[0]].T


def compute_floor(step: StepContext, mask: Mask, *, is_fusible: Mask) -> MinDuration:
    """Return the shortest possible durations of the operations in `mask`.

    A matmul needs its FLOPs at the 16-bit peak, and its 16-bit operands at the memory bandwidth
    unless it `is_fusible`. A copy needs its bytes at the peak rate of the link.
    """
    peaks, copies = (
        get_gpu_peaks(step.view.profile, step.view.gpus[0]),
        describe_transfers(step.view),
    )
    link_bytes = copies["bytes"] * (copies["to_gpu"] | copies["to_host"])
    floors = [link_bytes.to_numpy() / (peaks.link_bytes_per_second or np.inf) * 1e9]
    if (mask & step.select_class(*HEAVY_CLASSES)).any():
        flops, elements = count_matmul_work(step)
        floors.append(flops / peaks.flops.get(InputType.FP16, np.inf) * 1e9)
        floors.append((2 * elements * ~is_fusible - _MAX_CACHE_BYTES) / get_bytes_per_ns(step))
    return MinDuration(np.minimum(np.fmax.reduce(floors), step.durations) * mask)
