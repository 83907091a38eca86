"""Kernels that could be fused: chains of memory-bound operators, and an optimizer's passes."""

import numpy as np

from nscommon.caching import memoize
from nscommon.kernels import Framework, KernelClass, KernelTraits, Library
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Mask
from nsysan.model.operators.tree import build_operator_tree
from nsysan.optimizations.step import StepContext
from nsysan.replay.sites import is_uncompiled

BATCH_NORM = r"(?i:batch_?norm|\bbn_[fb]w_)"
LAYOUT, NORM_PASSES = "layout", "batch normalization"
"""Keys of `Scale.waste` for the time that `channels_last` and a compiler both remove."""
SINGLE_OPERATORS = "single operators"
"""The key of `Scale.waste` for the time that fusion removes."""

_EAGER_LIBRARIES = (Library.ATEN, Library.TENSORFLOW, Library.EIGEN, Library.CUPY)
_MEMORY_BOUND = (
    KernelClass.ELEMENTWISE,
    KernelClass.REDUCTION,
    KernelClass.NORMALIZATION,
    KernelClass.MEMORY,
)
_UNFUSIBLE_KERNEL = r"(?i)sort|scan|top_?k|embedding|grad_weight|sum_and_scatter|partial|^cupy_copy"
_MAX_CHAIN_LENGTH = 24
"""A longer sequence is rarely one formula on one tensor, so it is split into several chains."""


@memoize
def select_memory_bound(step: StepContext) -> Mask:
    """Select the framework's eager memory-bound kernels and device copies, outside the
    optimizer.
    """
    libraries = (*_EAGER_LIBRARIES, Library.XLA) if is_uncompiled(step.view) else _EAGER_LIBRARIES

    def is_eager(kernel: KernelTraits) -> bool:
        return kernel.library in libraries and kernel.kernel_class in _MEMORY_BOUND

    mask = step.select_kernels(is_eager)
    if mask.any():
        mask |= step.match_name(f"Device-to-Device|{BATCH_NORM}") & ~step.match_name("^triton_")
    return mask & ~step.match_name(_UNFUSIBLE_KERNEL) & ~step.is_update


@memoize
def label_chains(step: StepContext) -> Indices:
    """Return each operation's chain number, or NONE.

    A chain is a run of memory-bound operations on one stream, with no host wait inside it.
    """
    chain_numbers = np.full(len(step.operations), NONE)
    # A reduction clears its counters with a memset, which is part of it.
    rows = np.flatnonzero(~step.match_name(r"\[CUDA memset"))
    rows = rows[np.argsort(step.operations["stream"].to_numpy()[rows], kind="stable")]
    keys = [step.operations[column].to_numpy() for column in ("stream", "thread", "step")]
    keys.append(np.cumsum(step.follows_wait))
    fusible = select_memory_bound(step)[rows]
    begins = np.any([np.diff(key[rows], prepend=NONE) != 0 for key in keys], axis=0)
    begins |= ~np.roll(fusible, 1)
    rows, begins = rows[fusible], begins[fusible]
    positions = np.arange(len(rows))
    offsets = positions - np.maximum.accumulate(np.where(begins, positions, 0))
    chain_numbers[rows] = np.cumsum(offsets % _MAX_CHAIN_LENGTH == 0) - 1
    return chain_numbers


def select_chains_with(step: StepContext, mask: Mask) -> Mask:
    """Select every chain that contains an operation in `mask`."""
    numbers = label_chains(step)
    return np.asarray(np.isin(numbers, numbers[mask]) & (numbers != NONE))


def select_nchw_batch_norms(step: StepContext) -> Mask:
    """Mark batch-norm kernels, except channels-last and Triton ones."""
    return step.match_name(BATCH_NORM) & ~step.match_name("(?i)nhwc|channels_last|^triton_")


def find_convolution_dimensions(step: StepContext) -> str:
    """Return `"13"` for a model with Conv1d and Conv3d, or `""` if no operators were recorded."""
    operators = build_operator_tree(step.view.profile)["name"].astype("category").cat.categories
    dimensions = operators.astype(str).str.extract(r"^aten::conv(?:_transpose)?(\d)d")[0]
    return "".join(sorted(set(dimensions.dropna())))


FUSED_OPTIMIZER_KERNEL = "FusedAdam|FusedSgd|FusedOptimizer"
_ADAM_KERNELS = (
    r"(?i)sqrt",
    r"addcdiv|PointwiseOp.*divides",
    r"(?i)lerp|BinaryOpListAlpha|addcmul",
)
"""The square root of the second moment, the division by it, and a moment's update."""
_FUSIBLE_CLASS = r"(?!SparseAdam|NAdam|RAdam)\w*AdamW?\."
"""Other Adam variants run the same kernels, but have no `fused` argument."""
_OTHER_UPDATE_KERNEL = r"Fused|LpNorm|lpnorm|amp_|[Uu]nscale|reduce_kernel|Cat|\[CUDA|nccl"


@memoize
def select_unfused_adam(step: StepContext) -> Mask:
    """Select the kernels of an unfused Adam. A weight average alone has no square root."""
    mask = (
        step.is_update
        & ~step.match_name(_OTHER_UPDATE_KERNEL)
        & (step.framework is Framework.PYTORCH)
    )
    mask &= step.select_optimizer_range(_FUSIBLE_CLASS) | ~step.select_optimizer_range()
    return np.asarray(
        mask & all((mask & step.match_name(pattern)).any() for pattern in _ADAM_KERNELS)
    )
