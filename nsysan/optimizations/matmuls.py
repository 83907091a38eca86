"""The precision, alignment and role of matmuls, which several rules need."""

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.kernels import InputType, KernelClass, KernelTraits, TensorCores
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Mask
from nsysan.model.operators.tree import (
    build_operator_tree,
    find_operators_at,
    get_launch_midpoints,
    take_categories,
)
from nsysan.model.view import get_compute_capability
from nsysan.optimizations.roofline import (
    count_matmul_work,
    estimate_matmul_factors,
    exclude_launch_overhead,
)
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import Cost, get_cost, get_likely_cost
from nsysan.replay.edits import Scale

ALIGNMENT = "alignment"
"""The key of `Scale.waste` for misalignment, which padding removes and a narrower dtype can add."""
HALF_TYPES = (InputType.BF16, InputType.FP16)
HOPPER = 9

_MATMUL_OPERATORS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_INTEGER_KERNEL = (
    r"(?:Functor\w*|Op|Ops|_kernel)<(?:long|int|bool|(?:un)?signed char)\b|lambda\((?:long|bool)"
)
_MIN_COMPUTE_BOUND_SIZE = 64
"""A matmul with a smaller dimension is memory-bound, whatever its alignment."""
_SOFTMAX = r"(?i)^(?!.*(?:log_?softmax|, \(?(?:bool\))?(?:true|1), \(?(?:bool\))?\w+>)).*soft_?max"
_MAX_SOFTMAX_DISTANCE = 12
"""Attention's softmax lies within this many operations of both matmuls."""
_MIN_SOFTMAX_SHARE = 0.1
"""It takes at least this share of their time, unlike a router's or a classifier's softmax."""
_FILL_ELEMENTS_PER_BLOCK = 1024


def is_plain_fp32(kernel: KernelTraits) -> bool:
    """Return whether the kernel has FP32 inputs and misses the tensor cores."""
    return kernel.misses_tensor_cores and kernel.input_type is InputType.FP32


def _get_input_types(step: StepContext) -> "pd.Series[str]":
    """Return the recorded input types of each operation's operator, as JSON, or else ""."""
    types = take_categories(
        build_operator_tree(step.view.profile)["input_types"], step.operator_rows
    )
    return pd.Series(types).astype(object).fillna("")


def is_bfloat16(step: StepContext) -> Mask:
    """Select the operations on BF16 tensors. A kernel can name FP32, its accumulator, first."""
    is_recorded = _get_input_types(step).str.startswith('["c10::BFloat16"').to_numpy(bool)
    return np.asarray(is_recorded | step.match_name("(?i)bfloat16|bf16"))


@memoize
def is_integer(step: StepContext) -> Mask:
    """Select the operations whose tensors are all integer or boolean, by operator or else by
    name."""
    types = _get_input_types(step)
    has_integers = types.str.contains(r'"(?:long int|long|int|short int|bool|(?:un)?signed char)"')
    has_floats = types.str.contains(r"(?i)float|double|half")
    by_name = step.match_name(_INTEGER_KERNEL) & step.select_kernels(
        lambda kernel: kernel.input_type is None
    )
    return np.asarray(np.where(has_integers | has_floats, ~has_floats, by_name), bool)


def is_helper(kernel: KernelTraits) -> bool:
    """Return True for a kernel that tensor cores cannot speed up, such as a split-K reduction."""
    return kernel.tensor_cores is TensorCores.NO and not kernel.misses_tensor_cores


@memoize
def select_matmuls(step: StepContext) -> Mask:
    """Select the matmul kernels, without their helper kernels."""
    return step.select_class(KernelClass.MATMUL) & ~step.select_kernels(is_helper)


def move_to_tensor_cores(step: StepContext, mask: Mask, target: InputType) -> tuple[float, Scale]:
    """Return the mean speedup of the FP32 kernels in `mask` in `target`, and that edit."""
    factors = estimate_matmul_factors(step, InputType.FP32, target)
    # Without shapes, only attention's matmuls are known to be memory-bound.
    is_thin = (label_unfused_attention(step) != NONE) & np.isnan(count_matmul_work(step)[1])
    factors = np.minimum(factors * np.where(is_thin, get_cost("thin_matmul"), 1), 1)
    speedup = max(step.sum_time_ns(mask), 1) / max(step.sum_time_ns(mask * factors[1]), 1)
    return speedup, Scale(mask, factors)


def estimate_misalignment_slowdown(step: StepContext, target: InputType) -> Cost:
    """Return each matmul's slowdown in `target` due to unaligned dimensions; 1 if it is aligned."""
    multiples = _compute_alignments(step)
    slow = multiples < (8 if target in HALF_TYPES else 4)
    if (get_compute_capability(step.view) or 0) < HOPPER:
        return np.where(slow, get_cost("misaligned"), 1)
    worst = (multiples == 1) & (target in HALF_TYPES)
    return np.where(
        worst, get_cost("misaligned_half_hopper"), np.where(slow, get_cost("misaligned_hopper"), 1)
    )


@memoize
def find_misaligned_matmuls(step: StepContext) -> tuple[Mask, Cost]:
    """Return the mask of the tensor-core matmuls that misalignment slows, and their slowdowns."""
    half = step.select_kernels(lambda kernel: kernel.input_type in HALF_TYPES)
    slower = np.where(
        half,
        estimate_misalignment_slowdown(step, HALF_TYPES[0]),
        estimate_misalignment_slowdown(step, InputType.TF32),
    )
    in_fallback = step.match_name(r"align[124]\b|align[124]_") & ~step.select_kernels(is_plain_fp32)
    return in_fallback & (slower[1] > 1), slower


@memoize
def estimate_padding(step: StepContext) -> tuple[Mask, Mask, Cost]:
    """Return the mask of misaligned matmuls, the mask of those that are slow now, and the factors
    after padding.
    """
    slow_now, slower = find_misaligned_matmuls(step)
    wide = step.select_kernels(lambda kernel: kernel.input_type in (InputType.FP32, InputType.TF32))
    mask = slow_now | (wide & (_compute_alignments(step) < 8))
    return mask, slow_now, np.where(slow_now, exclude_launch_overhead(step, 1 / slower), 1)


def list_unaligned_sizes(step: StepContext) -> list[int]:
    """Return the unaligned dimensions, by descending GPU time. It needs recorded shapes."""
    if build_operator_tree(step.view.profile)["shape"].isna().all():
        return []
    sizes = _find_unaligned_sizes(step)
    times = pd.Series(step.durations * step.weights).groupby(sizes).sum().drop(0, errors="ignore")
    return times.sort_values(ascending=False).index.tolist()


@memoize
def _compute_alignments(step: StepContext) -> Indices:
    """Return, for each matmul, the largest power of two up to 8 that divides its dimensions."""
    sizes = _find_unaligned_sizes(step)
    alignments = np.where(sizes > 0, np.gcd(sizes, 8), 8)
    tensor_op = step.select_kernels(lambda kernel: kernel.tensor_cores is TensorCores.YES)
    for multiple in (4, 2, 1):
        stated = step.match_name(rf"gemm\w*_align{multiple}(?!\d)") & tensor_op
        # TF32 kernels say align4 at best, which is 16 bytes.
        stated &= (multiple < 4) | step.select_kernels(
            lambda kernel: kernel.input_type in HALF_TYPES
        )
        alignments[stated] = multiple
    return np.where(select_matmuls(step), alignments, 8)


@memoize
def _find_unaligned_sizes(step: StepContext) -> Indices:
    """Return each matmul's dimension that is no multiple of 8, or 0 if the profile shows none."""
    sizes, matmuls = (
        np.zeros(len(step.operations), np.intp),
        np.flatnonzero(select_matmuls(step)),
    )
    tree = build_operator_tree(step.view.profile)
    if tree["shape"].isna().all():
        for rows, size in _infer_vocabulary_matmuls(step, matmuls):
            sizes[rows] = size
        return sizes
    rows = find_operators_at(
        step.view.profile, *get_launch_midpoints(step.operations.iloc[matmuls])
    )
    known = (rows != NONE) & tree["name"].iloc[rows].isin(_MATMUL_OPERATORS).to_numpy()
    matmuls, shapes = matmuls[known], tree["shape"].iloc[rows[known]].astype(str).to_numpy()
    # Only a row's length must be aligned. The backward pass shows it among other dimensions.
    odd = {
        size
        for shape in set(shapes[~step.is_backward[matmuls]])
        for size in _parse_dimensions(shape)[1:]
        if size % 8 and size > _MIN_COMPUTE_BOUND_SIZE
    }
    by_shape = {
        shape: max(odd.intersection(_parse_dimensions(shape)), default=0) for shape in set(shapes)
    }
    sizes[matmuls] = [by_shape[shape] for shape in shapes]
    return sizes


def _parse_dimensions(shape: str) -> list[int]:
    """Return M, K and N from a matmul's input shapes, or an empty list."""
    with suppress(ValueError, TypeError):
        *_, first, second = (dims for dims in json.loads(shape) if len(dims) > 1)
        return [int(first[-2]), int(first[-1]), int(second[-1])]
    return []


def _infer_vocabulary_matmuls(step: StepContext, matmuls: Indices) -> Iterator[tuple[Indices, int]]:
    """Yield the matmuls around a cross-entropy loss with its class count, from launch grids alone.

    The softmax has one block per row, and the fill of its gradient one block per 1,024 elements.
    """
    wide = np.flatnonzero(step.match_name("cunn_SoftMaxBackward.*LogSoftMax"))
    if not len(wide):
        return
    grids, clears = step.get_kernel_column("grid_x"), step.match_name("FillFunctor<float>")
    forward = np.flatnonzero(step.match_name("cunn_SoftMaxForward.*LogSoftMax"))
    for row in wide[grids[wide] >= _FILL_ELEMENTS_PER_BLOCK]:
        near = slice(max(row - _MAX_SOFTMAX_DISTANCE, 0), row)
        blocks = np.nan_to_num(grids[near] * clears[near])
        # A tensor of over 2 GB is cleared in parts.
        size = int(blocks[blocks > grids[row]].sum() * _FILL_ELEMENTS_PER_BLOCK / grids[row])
        if size % 4 and size > _MIN_COMPUTE_BOUND_SIZE and (earlier := forward[forward < row]).size:
            head, gradients = matmuls[matmuls < earlier[-1]][-1:], matmuls[matmuls > row][:2]
            yield concatenate(head, gradients), size


@memoize
def label_unfused_attention(step: StepContext) -> Indices:
    """Label each operation of an unfused attention with the row of its softmax; NONE elsewhere.

    The forward pass has one matmul on each side of the softmax, and the backward pass two.
    """
    labels = np.full(len(step.operations), NONE)
    matmuls = np.flatnonzero(select_matmuls(step))
    softmaxes = step.match_name(_SOFTMAX) & step.select_class(KernelClass.NORMALIZATION)
    segments = np.cumsum(step.follows_wait) + step.step_indices
    for row in np.flatnonzero(softmaxes):
        index, matmul_count = np.searchsorted(matmuls, row), 2 if step.is_backward[row] else 1
        if index < matmul_count or index + matmul_count > len(matmuls):
            continue
        before, after, first, last = matmuls[
            [index - 1, index, index - matmul_count, index + matmul_count - 1]
        ]
        between = (
            max(row - before, after - row) <= _MAX_SOFTMAX_DISTANCE
            and segments[first] == segments[last]
        )
        scores_ns = step.durations[[before, after]].max() - get_likely_cost("kernel_start_ns")
        if between and step.durations[row] >= _MIN_SOFTMAX_SHARE * scores_ns:
            labels[first : last + 1] = row
    return labels
