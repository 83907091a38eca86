from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nscommon.kernels import KernelClass
from nsysan.optimizations.registry import Fix, Proposal, create_setting_fixes, register_optimization
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale, ScaleHost

_MATCH_LENGTH = 5
"""This many consecutive kernels with equal names and grids are the same computation."""
_FORWARD_ONLY = r"(?i)norm|bn_fw|soft_?max|attention|flash|fmha|sdpa|gelu|silu|clamp|tanh|rsqrt"
"""Matmuls and casts can be identical in both passes. These kernels cannot."""
_MIN_RECOMPUTED_SHARE = 0.15


@register_optimization(
    name="no_recomputation",
    code="recomputation",
    fixes=[
        Fix(
            "Call the layers without torch.utils.checkpoint, or checkpoint only some. In "
            "Transformers",
            "model.gradient_checkpointing_disable()",
        ),
        *create_setting_fixes(
            "Turn checkpointing off, and remove any call of gradient_checkpointing_enable()",
            trainer="gradient_checkpointing=False",
        ),
    ],
    risk="All activations stay in memory, where they may not fit.",
    injection="no_recomputation",
    location="model",
)
def detect_recomputation(step: StepContext) -> Iterator[Proposal]:
    """The forward pass's kernels run again in the backward pass."""
    rows = np.flatnonzero(step.is_kernel)
    if not step.is_backward.any() or len(rows) < _MATCH_LENGTH:
        return
    kernels = (step.name_codes * 1_000_003 + np.nan_to_num(step.get_kernel_column("grid_x")))[rows]
    runs = sliding_window_view(kernels.astype(np.int64), _MATCH_LENGTH) @ 31 ** np.arange(
        _MATCH_LENGTH
    )
    backward = sliding_window_view(step.is_backward[rows], _MATCH_LENGTH)
    again = backward.all(axis=1) & np.isin(runs, runs[~backward.any(axis=1)])
    mask, forward = np.zeros(len(step.operations), bool), ~step.is_backward & ~step.is_update
    mask[rows] = np.convolve(again, np.ones(_MATCH_LENGTH)) > 0
    matmuls = step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION)
    if step.sum_time_ns(mask & matmuls) <= _MIN_RECOMPUTED_SHARE * step.sum_time_ns(
        forward & matmuls
    ):
        return
    if not (
        mask & step.match_name(_FORWARD_ONLY) & ~step.match_name("(?i)backward|bwd|grad")
    ).any():
        return
    yield Proposal(
        "The backward pass computes the forward pass again",
        f"{format_mean_count(step.sum_per_step(mask))} kernels repeat, and take "
        f"{step.format_duration(step.sum_time_ns(mask))}.",
        [
            Scale(mask, 0),
            ScaleHost(step.find_dispatch_times(mask), 0),
            ScaleHost(step.find_dispatch_times(forward), get_cost("recomputed_host")),
        ],
        "This is activation checkpointing, and the activations fit the GPU's memory.",
        step.locate_operations(mask),
        "activation checkpointing",
    )
