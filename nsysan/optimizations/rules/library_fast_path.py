from collections.abc import Iterator

import numpy as np

from nscommon.kernels import KernelClass
from nsysan.optimizations.registry import TORCH, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Merge, Scale, ScaleHost

_NATIVE_CONVOLUTION = r"^aten::_?(?:slow_conv|thnn_conv(?!_depthwise))"
_UNFOLDING_KERNEL = r"at::native::.*\b(?:im2col|col2im|vol2col|vol2im)_kernel"
_MIN_UNFOLD_COUNT = 8
"""The native convolution unfolds each sample separately, and multiplies it at once."""
_RECURRENT_LAYER, _RECURRENT_LIBRARY = (
    r"^aten::(?:lstm|gru|rnn_tanh|rnn_relu)$",
    r"(?:cudnn|miopen)_rnn",
)
_ENABLE = "torch.backends.cudnn.enabled = True"


@register_optimization(
    name="library_fast_path",
    code="library_fallback",
    fixes=[
        Fix(
            "Turn cuDNN on, and remove any cudnn.flags(enabled=False). If it is on, it rejects "
            "this layer's dtype or size: try float16 or float32, and tensors of under 2**31 "
            "elements",
            _ENABLE,
        )
    ],
    risk="cuDNN's kernels round differently, and its recurrent layers have no double backward.",
    explains=("batch_operations",),
    effort=Effort.SETTING,
)
def detect_library_fallbacks(step: StepContext) -> Iterator[Proposal]:
    """A convolution or a recurrent layer runs in PyTorch's fallback kernels, and not in cuDNN."""
    if step.framework is not TORCH:
        return
    convolution = step.is_inside_operator(_NATIVE_CONVOLUTION)
    if not step.has_operators:
        unfolds, matmuls = (
            step.match_name(_UNFOLDING_KERNEL),
            step.select_class(KernelClass.MATMUL),
        )
        pairs = unfolds & np.roll(matmuls, -1) & np.roll(unfolds, -2)
        convolution = (pairs | np.roll(pairs, 1)) & (step.sum_per_step(pairs) >= _MIN_UNFOLD_COUNT)
    recurrent = step.is_inside_operator(_RECURRENT_LAYER)
    recurrent &= not step.is_inside_operator(_RECURRENT_LIBRARY).any()
    for layer, pattern, mask in (
        ("convolution", _NATIVE_CONVOLUTION, convolution),
        ("recurrent layer", _RECURRENT_LAYER, recurrent),
    ):
        if not mask.any():
            continue
        call_site, name = step.locate_operations(mask), step.find_operator_name(pattern) or "im2col"
        is_matmul = step.select_class(KernelClass.MATMUL)
        yield Proposal(
            f"A {layer} fell back from cuDNN to PyTorch's own kernels",
            f"It runs as {name}, whose kernels {step.format_operations(mask, call_site)}",
            [
                Scale(
                    mask, np.where(is_matmul, get_cost("batched_kernels"), get_cost("best_case"))
                ),
                Merge(mask),
                ScaleHost(step.find_dispatch_times(mask), get_cost("batched_host")),
            ],
            "cuDNN can run this layer.",
            call_site,
            name,
            best_case=True,
        )
