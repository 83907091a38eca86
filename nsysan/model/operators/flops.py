"""FLOPs and minimum memory traffic from an operator's input shapes. A multiply-add is two FLOPs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

from nscommon.kernels import InputType

Shape = list[int]

_TYPES: Mapping[str, InputType] = {
    "double": InputType.FP64,
    "float": InputType.FP32,
    "c10::Half": InputType.FP16,
    "c10::BFloat16": InputType.BF16,
    "c10::Float4_e2m1fn_x2": InputType.FP4,
    "signed char": InputType.INT8,
}
_MAX_FLOPS = 2**62
"""A larger count means that the shapes are corrupt."""


@dataclass(frozen=True)
class OperatorInputs:
    shapes: list[Any]
    values: list[Any]
    """Those of scalars and lists, as text. Empty in nsys's ranges, and before PyTorch 2.1."""
    output: Shape | None
    """The shape of the result, which is known if its gradient is in the profile."""
    is_fp8: bool = False

    def get_shape(self, position: int) -> Shape:
        """Return the shape of input `position`; raise ValueError if it is not a tensor."""
        shape = self.shapes[position]
        if not shape or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("not a tensor")
        return list(shape)

    def get_value(self, position: int) -> Any:
        """Return the scalar or list argument at `position`, or None if it was not recorded."""
        text = self.values[position] if position < len(self.values) else ""
        return json.loads(text.lower()) if text else None


def _count_matmul_flops(left: int, inputs: OperatorInputs) -> int:
    """Count [batch…, M, K] × [batch…, K, N], where input `left` is the first. A vector has no N."""
    a, b = inputs.get_shape(left), inputs.get_shape(left + 1)
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError("the inner sizes differ")
    return 2 * prod(a) * (b[-1] if len(b) > 1 else 1)


def _count_grouped_matmul_flops(inputs: OperatorInputs) -> int:
    """If an operand is a plain matrix, the groups partition one of M, K and N."""
    a, b = inputs.get_shape(0), inputs.get_shape(1)
    if a[-1] != b[-2]:
        raise ValueError("the inner sizes differ")
    return 2 * prod(a if len(b) == 3 else a[-2:]) * b[-1]


def _count_convolution_flops(inputs: OperatorInputs) -> int:
    """Count one filter per output element, or per input element if transposed."""
    image, weight, transposed = inputs.get_shape(0), inputs.get_shape(1), inputs.get_value(6)
    if transposed:
        return 2 * prod(image) * prod(weight[1:])
    if transposed is None:
        output = inputs.output
        if not output or output[1] != weight[0] or image[1] % weight[1]:
            raise ValueError("the strides are unknown")
        return 2 * prod(output) * prod(weight[1:])
    axes = len(weight) - 2
    # A list of one value applies to all axes.
    strides, pads, dilations = ((inputs.get_value(n) * axes)[:axes] for n in (3, 4, 5))
    sizes = [
        (size + 2 * pad - dilation * (span - 1) - 1) // stride + 1
        for size, span, stride, pad, dilation in zip(
            image[-axes:], weight[2:], strides, pads, dilations, strict=True
        )
    ]
    return 2 * prod(image[: -axes - 1]) * prod(sizes) * prod(weight)


def _count_convolution_backward_flops(inputs: OperatorInputs) -> int:
    """The gradients of the input and of the weight each cost as much as the forward pass."""
    gradient, image, weight = (inputs.get_shape(n) for n in range(3))
    gradient_count = sum(map(bool, inputs.get_value(10)[:2]))
    return gradient_count * 2 * prod(image if inputs.get_value(7) else gradient) * prod(weight[1:])


def _count_legacy_gradient_flops(inputs: OperatorInputs) -> int:
    return 2 * prod(inputs.get_shape(1)) * prod(inputs.get_shape(2)[1:])


@dataclass(frozen=True)
class _AttentionFormula:
    """Counts the FLOPs of a fused attention operator. The fields are its argument positions.

    Forward, it computes QKᵀ and PV. Backward, whose first input is the gradient, it computes those
    twice and QKᵀ once more. Fused kernels skip what a causal mask or a window hides.
    """

    query: int
    causal: int
    length_axis: int = 2
    window: tuple[int, ...] = ()
    """The keys that a query sees to its left, and to its right. Negative is no limit."""
    boundaries: int | None = None
    """A tensor that is given if one row holds several sequences."""
    is_bottom_right: bool = True
    """Whether the causal mask aligns the last query with the last key, not the first with the
    first.
    """
    scales: int | None = None
    """Where the overload for FP8 takes three more arguments."""

    def __call__(self, inputs: OperatorInputs) -> int:
        q, k, v = (inputs.get_shape(self.query + n) for n in range(3))
        if len(q) != 4 or (self.boundaries and inputs.shapes[self.boundaries]):
            raise ValueError("sequences of varying length")
        causal, left, right, *_ = (
            *(self._get_argument(inputs, at) for at in (self.causal, *self.window)),
            None,
            None,
        )
        queries, keys = q[self.length_axis], k[self.length_axis]
        diagonal = keys - queries if self.is_bottom_right or causal == _FROM_BOTTOM_RIGHT else 0
        left, right = (queries + keys if n is None or n < 0 else n for n in (left, right))
        twice_the_scores = _count_scores_below(
            diagonal + (0 if causal else right), queries, keys
        ) - _count_scores_below(diagonal - left, queries, keys)
        widths = 3 * q[-1] + 2 * v[-1] if self.query else q[-1] + v[-1]
        return prod(q[:-1]) // queries * twice_the_scores * widths

    def _get_argument(self, inputs: OperatorInputs, position: int) -> Any:
        """Return the argument at `position`, skipping the three scales of an FP8 call."""
        moved = inputs.is_fp8 and self.scales is not None and position >= self.scales
        return inputs.get_value(position + 3 * moved)


def _count_scores_below(offset: int, queries: int, keys: int) -> int:
    """Return twice the area of the score matrix in which key < query + `offset`."""
    corners = ((queries, 1), (0, -1), (queries - keys, -1), (-keys, 1))
    return sum(sign * max(corner + offset, 0) ** 2 for corner, sign in corners)


_FROM_BOTTOM_RIGHT = 2
"""A `custom_mask_type` of memory-efficient attention."""
_SDPA = "aten::_scaled_dot_product_"
INNER_ATTENTION = {
    "aten::_flash_attention_forward": _AttentionFormula(0, 8, 1, (11, 12), scales=10),
    "aten::_flash_attention_backward": _AttentionFormula(1, 11, 1, (15, 16)),
    "aten::_efficient_attention_forward": _AttentionFormula(
        0, 9, 1, (13,), 4, is_bottom_right=False
    ),
    "aten::_efficient_attention_backward": _AttentionFormula(
        1, 14, 1, (18,), 6, is_bottom_right=False
    ),
    "aten::_cudnn_attention_forward": _AttentionFormula(0, 10, is_bottom_right=False),
    "aten::_cudnn_attention_backward": _AttentionFormula(1, 14, is_bottom_right=False),
}
"""Their arguments have moved between versions, so the operator around one counts, if it can."""
FORMULAS: Mapping[str, Callable[[OperatorInputs], int]] = {
    **{
        f"aten::{name}": partial(_count_matmul_flops, 0)
        for name in ("mm", "bmm", "mv", "dot", "_scaled_mm", "_scaled_mm_v2", "_int_mm")
    },
    **{
        f"aten::{name}": _count_grouped_matmul_flops
        for name in ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
    },
    **{
        f"aten::{name}{suffix}": partial(_count_matmul_flops, 1)
        for name in ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
        for suffix in ("", "_")
    },
    "aten::convolution": _count_convolution_flops,
    "aten::convolution_backward": _count_convolution_backward_flops,
    "aten::cudnn_convolution_backward_input": _count_legacy_gradient_flops,
    "aten::cudnn_convolution_backward_weight": _count_legacy_gradient_flops,
    f"{_SDPA}flash_attention": _AttentionFormula(0, 4, scales=3),
    f"{_SDPA}efficient_attention": _AttentionFormula(0, 6, is_bottom_right=False),
    f"{_SDPA}cudnn_attention": _AttentionFormula(0, 6, is_bottom_right=False),
    f"{_SDPA}flash_attention_backward": _AttentionFormula(1, 11),
    f"{_SDPA}efficient_attention_backward": _AttentionFormula(1, 11, is_bottom_right=False),
    f"{_SDPA}cudnn_attention_backward": _AttentionFormula(1, 14, is_bottom_right=False),
    "flash_attn::_flash_attn_forward": _AttentionFormula(0, 5, 1, (6, 7)),
    "flash_attn::_flash_attn_backward": _AttentionFormula(1, 11, 1, (12, 13)),
    **INNER_ATTENTION,
}
UPPER_BOUNDS = frozenset(
    name
    for name, f in FORMULAS.items()
    if isinstance(f, _AttentionFormula) or f is _count_grouped_matmul_flops
)
"""Operators that can do fewer FLOPs, because the profile lacks their mask or group offsets."""
SHAPED_BY_PARENT = frozenset(n for n, f in FORMULAS.items() if f is _count_legacy_gradient_flops)
"""Operators whose weight shape is recorded only on their parent."""


def count_flops(
    name: str, shape: str, values: str | None, gradient: str | None, input_type: str | None = None
) -> int | None:
    """Return an operator's FLOPs from its inputs, given as JSON arrays; None if they are
    unknown.
    """
    try:
        output = OperatorInputs(json.loads(gradient), [], None).get_shape(0) if gradient else None
        is_fp8 = input_type == InputType.FP8
        inputs = OperatorInputs(json.loads(shape), json.loads(values or "[]"), output, is_fp8)
        # An element of FP4 holds two values, so the shapes show half of K.
        flops = FORMULAS[name](inputs) * (2 if input_type == InputType.FP4 else 1)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None
    return flops if type(flops) is int and 0 < flops < _MAX_FLOPS else None


def parse_input_type(input_types: str) -> InputType | None:
    """Return the type of the operator's first input tensor."""
    first = input_types.partition('"')[2].partition('"')[0]
    return InputType.FP8 if first.startswith("c10::Float8") else _TYPES.get(first)


ELEMENT_BYTES: Mapping[str | None, int] = {
    InputType.FP64: 8,
    **dict.fromkeys((InputType.FP32, InputType.TF32), 4),
    **dict.fromkeys((InputType.FP16, InputType.BF16), 2),
    # An element of FP4 holds two values.
    **dict.fromkeys((InputType.FP8, InputType.INT8, InputType.FP4), 1),
}


class MemoryTraffic(NamedTuple):
    bytes: float
    left_bytes: float
    right_bytes: float
    """The operands of a matmul. A linear layer has its weights on the right."""
    cache_bytes: float
    """The keys and values of attention, whether fused or as batched matmuls."""


_UNKNOWN_TRAFFIC = MemoryTraffic(*[float("nan")] * 4)


def count_traffic(
    name: str, shape: str | None, flops: int | None, kind: str | None
) -> MemoryTraffic:
    """Return the bytes to read each input once and write the result; NaN if the type is unknown."""
    if not shape or not flops or kind not in ELEMENT_BYTES:
        return _UNKNOWN_TRAFFIC
    inputs = OperatorInputs(json.loads(shape), [], None)
    try:
        if "attention" in name or "attn" in name:
            elements = _count_attention_elements(inputs, backward="backward" in name)
        elif "convolution" in name:
            elements = _count_convolution_elements(inputs, flops, backward="backward" in name)
        else:
            elements = _count_matmul_elements(inputs, flops, with_bias="add" in name)
    except (ValueError, LookupError, ArithmeticError):
        return _UNKNOWN_TRAFFIC
    return MemoryTraffic(*(count * ELEMENT_BYTES[kind] for count in elements))


def _count_matmul_elements(
    inputs: OperatorInputs, flops: int, *, with_bias: bool
) -> tuple[float, ...]:
    """Return element counts: (total moved, 2-D left, 2-D right, larger batched operand)."""
    a, b = inputs.get_shape(with_bias), inputs.get_shape(with_bias + 1)
    left, right = prod(a), prod(b)
    moved = left + right + flops / 2 / a[-1]
    return (moved, 0, 0, max(left, right)) if len(a) == 3 else (moved, left, right, 0)


def _count_attention_elements(inputs: OperatorInputs, *, backward: bool) -> tuple[float, ...]:
    """The backward pass also reads the result's gradient, and writes one for each input."""
    query, key, value = (prod(inputs.get_shape(backward + n)) for n in range(3))
    return (2 * query + key + value) * (1 + backward), 0, 0, key + value


def _count_convolution_elements(
    inputs: OperatorInputs, flops: int, *, backward: bool
) -> tuple[float, ...]:
    """Return element counts: (total moved, 0, weights or 0 if `backward`, 0)."""
    if backward:
        return sum(prod(inputs.get_shape(n)) for n in range(3) if inputs.shapes[n]), 0, 0, 0
    image, weight = inputs.get_shape(0), inputs.get_shape(1)
    return prod(image) + prod(weight) + flops / 2 / prod(weight[1:]), 0, prod(weight), 0
