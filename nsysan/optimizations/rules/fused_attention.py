from collections.abc import Iterator

import numpy as np

from nscommon.kernels import InputType
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import match_names
from nsysan.model.intervals import Mask
from nsysan.model.operators.tree import build_operator_tree
from nsysan.optimizations.matmuls import HALF_TYPES, label_unfused_attention, select_matmuls
from nsysan.optimizations.registry import JAX, TORCH, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale, ScaleHost

_MATH_BACKEND = "aten::_scaled_dot_product_attention_math"


@register_optimization(
    name="fused_attention",
    code="unfused_attention",
    fixes=[
        Fix(
            "Replace the two matmuls, the softmax and the dropout. In attn_mask True means attend, "
            "the opposite of masked_fill, so invert that mask. In Transformers, set "
            "attn_implementation='sdpa' instead. Pass an additive mask as it is, and for a causal "
            "one use is_causal=True, which is faster",
            "out = torch.nn.functional.scaled_dot_product_attention(\n"
            "    q, k, v, attn_mask=~mask,  # mask: the argument of masked_fill\n"
            "    dropout_p=p if self.training else 0.0, scale=scale,  # scale: the factor on q @ "
            "k.T\n)",
            TORCH,
        ),
        Fix(
            "Do not ask nn.MultiheadAttention for its weights",
            "out, _ = attention(q, k, v, need_weights=False)  # and your masks",
            TORCH,
            "need_weights",
        ),
        Fix(
            "No fused backend takes grouped keys in FP32. Use 16-bit inputs, or expand the keys "
            "and values and drop enable_gqa",
            "k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), dim=-3) for x in (k, v))",
            TORCH,
            "grouped fallback",
        ),
        Fix(
            "The fused backends need 4-D inputs of 16 or 32 bits, a head size that is a multiple "
            "of 8, and a last stride of 1. With enable_gqa they need 16-bit inputs, or else expand "
            "the keys and values. To have PyTorch name the reason, run once without the math "
            "backend",
            "torch.backends.cuda.enable_math_sdp(False)",
            TORCH,
            "fallback",
        ),
        Fix(
            "Replace the two matmuls and the softmax. It needs half precision",
            'out = jax.nn.dot_product_attention(q, k, v, implementation="cudnn")',
            JAX,
        ),
        Fix("Use a fused attention kernel, such as cuDNN's or FlashAttention."),
        Fix(
            "Use PyTorch's fused attention",
            'model.set_attn_implementation("sdpa")',
            TORCH,
            "transformers",
            "model",
        ),
    ],
    risk="The attention weights can no longer be read, and rounding differs.",
    injection="fused_attention",
    injected_case="transformers",
)
def detect_unfused_attention(step: StepContext) -> Iterator[Proposal]:
    """A matmul, a softmax and another matmul pass attention's scores through memory."""
    numbers = label_unfused_attention(step)
    if not (mask := numbers != NONE).any():
        return
    matmuls = mask & select_matmuls(step)
    half = step.select_kernels(lambda kernel: kernel.input_type in HALF_TYPES)
    factors = np.where(half, get_cost("attention_half"), 1) * matmuls
    count = step.sum_per_step((numbers == np.arange(len(numbers))) & ~step.is_backward)
    call_site = step.locate_operations(mask)
    case = _identify_case(step, mask)
    title = "Attention is not fused"
    evidence = (
        f"In {format_mean_count(count)} layers, a softmax runs between two matmuls. These kernels"
    )
    if case.endswith("fallback"):
        title = "scaled_dot_product_attention fell back to its math backend"
        evidence = f"It runs as {_MATH_BACKEND}, whose kernels"
    yield Proposal(
        title,
        f"{evidence} {step.format_operations(mask, call_site)}",
        [Scale(mask, factors), ScaleHost(step.find_dispatch_times(mask & ~matmuls), 0)],
        "These kernels compute attention, and its scores no longer pass through memory.",
        call_site,
        "attention",
        when=case,
    )


def _identify_case(step: StepContext, attention: Mask) -> str:
    """Return which code computes the unfused attention, as the `when` of its fix."""

    def is_inside(pattern: str) -> bool:
        return 2 * step.sum_time_ns(
            attention & step.is_inside_operator(pattern)
        ) > step.sum_time_ns(attention)

    # Only the math backend's softmax tests its input for minus infinity.
    if is_inside(_MATH_BACKEND) or (attention & step.match_name("isneginf")).any():
        tree = build_operator_tree(step.view.profile)
        shapes = tree["shape"][match_names(tree, _MATH_BACKEND)].dropna().astype(str)
        heads = shapes.str.extract(r"^\[\[\d+, ?(\d+),[^]]*\], ?\[\d+, ?(\d+),").dropna()
        is_grouped = (heads[0] != heads[1]).any() and not (
            attention & step.select_kernels(lambda k: k.input_type is InputType.FP64)
        ).any()
        return "grouped fallback" if is_grouped else "fallback"
    frames = step.view.profile.frame("python_frames", "name", "package")
    if frames["name"].eq("eager_attention_forward").any():
        return "transformers"
    return "need_weights" if frames["name"].eq("multi_head_attention_forward").any() else ""
