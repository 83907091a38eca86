from collections.abc import Iterator

from nscommon.kernels.classification import LAYOUT_CONVERSION
from nsysan.optimizations.fusion import (
    LAYOUT,
    NORM_PASSES,
    find_convolution_dimensions,
    select_nchw_batch_norms,
)
from nsysan.optimizations.registry import (
    TF,
    TORCH,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale

_INSTRUCTION = "Keep the weights in the layout that the convolutions use"
_CONVERT = "torch.nn.utils.convert_conv{}d_weight_memory_format(model, torch.channels_last{})"
_IN_2D, _IN_3D = _CONVERT.format(2, ""), _CONVERT.format(3, "_3d")


@register_optimization(
    name="channels_last",
    code="layout_conversions",
    fixes=[
        Fix(_INSTRUCTION, "model.to(memory_format=torch.channels_last)", TORCH, "2"),
        Fix(_INSTRUCTION, "model.to(memory_format=torch.channels_last_3d)", TORCH, "3"),
        Fix(
            f"{_INSTRUCTION}. Conv1d has no such layout, and gains nothing",
            f"{_IN_2D}\n{_IN_3D}",
            TORCH,
        ),
        Fix('Give the convolution layers data_format="channels_last".', framework=TF),
        Fix("Keep the tensors in NHWC, the layout that tensor cores use."),
    ],
    risk="A view() of an activation may have to become a reshape().",
    injection="channels_last",
    injected_case="2",
    location="model",
    effort=Effort.SETTING,
)
def detect_layout_conversions(step: StepContext) -> Iterator[Proposal]:
    """cuDNN converts tensors between NCHW and NHWC at each convolution."""
    if not (mask := step.match_name(LAYOUT_CONVERSION)).any():
        return
    if (dimensions := find_convolution_dimensions(step)) == "1":
        raise NotApplicableError("its convolutions are Conv1d, which has no channels-last layout")
    norms = select_nchw_batch_norms(step)
    yield Proposal(
        "Convolutions convert their tensors' layout",
        f"{format_mean_count(step.sum_per_step(mask))} conversions between NCHW and NHWC take "
        f"{step.format_duration(step.sum_time_ns(mask))}.",
        [Scale(mask, 0, LAYOUT), Scale(norms, get_cost("channels_last_norm"), NORM_PASSES)],
        "The conversions disappear"
        + ", and batch normalization gets faster" * bool(norms.any())
        + ".",
        step.locate_operations(mask),
        step.find_largest_name(mask),
        when=dimensions.removeprefix("1"),
    )
