from collections.abc import Iterator

from nscommon.kernels import InputType, KernelClass
from nsysan.model.view import compute_peak_ratio
from nsysan.optimizations.matmuls import (
    ALIGNMENT,
    estimate_misalignment_slowdown,
    is_plain_fp32,
    move_to_tensor_cores,
)
from nsysan.optimizations.registry import (
    JAX,
    NUMERICS_RISK,
    TF,
    TORCH,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext
from nsysan.optimizations.waits import find_autotuning_kernels
from nsysan.replay.edits import Scale

_MIN_PEAK_RATIO = 1.5
"""On GeForce cards, TF32 is no faster than FP32."""
_ALLOW = (
    'Allow TF32. If the program sets fp32_precision, set that to "tf32" instead: never mix the two'
)
_MATMUL, _CUDNN = (f"torch.backends.{name}.allow_tf32 = True" for name in ("cuda.matmul", "cudnn"))


@register_optimization(
    name="tf32",
    code="tensor_cores_unused",
    fixes=[
        Fix(_ALLOW, _MATMUL, TORCH),
        Fix(_ALLOW, _CUDNN, TORCH, "convolutions"),
        Fix(_ALLOW, f"{_MATMUL}\n{_CUDNN}", TORCH, "both"),
        Fix(
            'Allow TF32, and drop any precision="highest"',
            'jax.config.update("jax_default_matmul_precision", "tensorfloat32")',
            JAX,
        ),
        Fix("Allow TF32", "tf.config.experimental.enable_tensor_float_32_execution(True)", TF),
        Fix(
            "Allow TF32; in cuDNN, use CUDNN_TENSOR_OP_MATH, and in CuPy set CUPY_TF32=1",
            "cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH);",
        ),
        *create_setting_fixes("Allow TF32", trainer="tf32=True"),
    ],
    risk=NUMERICS_RISK,
    instead_of=("mixed_precision",),
    injection="tf32",
    injected_case="both",
    location="model",
    effort=Effort.SETTING,
)
def detect_fp32_matmuls(step: StepContext) -> Iterator[Proposal]:
    """Matmuls or convolutions run in FP32, on a GPU whose tensor cores could run them."""
    mask = step.select_kernels(is_plain_fp32) & ~find_autotuning_kernels(step)
    convolves = step.select_class(KernelClass.CONVOLUTION)
    if not mask.any():
        return
    if (compute_peak_ratio(step.view, InputType.TF32) or 0) < _MIN_PEAK_RATIO:
        raise NotApplicableError("this GPU is not known to run TF32 faster than FP32")
    # A library may choose FP32 kernels for a few shapes, although TF32 is allowed.
    in_tf32 = step.select_kernels(lambda kernel: kernel.input_type is InputType.TF32)
    if step.sum_time_ns(in_tf32 & convolves) > MIN_GAIN_SHARE * step.sum_time_ns(convolves):
        mask &= ~convolves
    if not mask.any():
        raise NotApplicableError("TF32 is allowed already")
    kinds = (("matmuls", mask & ~convolves), ("convolutions", mask & convolves))
    min_time_ns = MIN_GAIN_SHARE * step.sum_time_ns(mask)
    what = " and ".join(
        name for name, class_mask in kinds if step.sum_time_ns(class_mask) >= min_time_ns
    ).capitalize()
    speedup, edit = move_to_tensor_cores(step, mask, InputType.TF32)
    call_site = step.locate_operations(mask)
    yield Proposal(
        f"{what} run in FP32, without tensor cores",
        f"They {step.format_operations(mask, call_site)}",
        [edit, Scale(mask, estimate_misalignment_slowdown(step, InputType.TF32), ALIGNMENT)],
        f"They get {speedup:.1f} times faster, by this GPU's roofline.",
        call_site,
        step.find_largest_name(mask),
        when="both" if " and " in what else what.lower(),
    )
