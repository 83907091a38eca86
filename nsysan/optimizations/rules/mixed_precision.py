from collections.abc import Iterator

import numpy as np

from nscommon.kernels import InputType, KernelClass
from nscommon.kernels.classification import LAYOUT_CONVERSION
from nsysan.model.intervals import Mask
from nsysan.model.view import compute_peak_ratio, get_compute_capability
from nsysan.optimizations.fusion import (
    BATCH_NORM,
    NORM_PASSES,
    select_chains_with,
    select_memory_bound,
    select_nchw_batch_norms,
)
from nsysan.optimizations.matmuls import (
    ALIGNMENT,
    HALF_TYPES,
    HOPPER,
    estimate_misalignment_slowdown,
    find_misaligned_matmuls,
    is_bfloat16,
    is_integer,
    is_plain_fp32,
    move_to_tensor_cores,
)
from nsysan.optimizations.registry import (
    JAX,
    NUMERICS_RISK,
    TF,
    TORCH,
    Fix,
    NotApplicableError,
    Proposal,
    Values,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.roofline import estimate_matmul_factors, exclude_launch_overhead
from nsysan.optimizations.step import StepContext
from nsysan.optimizations.waits import find_autotuning_kernels
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Edit, Scale, ScaleHost

_MIN_PEAK_RATIO = 1.5
"""On GeForce cards, the 16-bit peak with FP32 accumulation is only twice the FP32 peak."""
_MAX_TIME_OVER_MATMUL = 4
"""A kernel that takes this many times the longest matmul does not process a matmul's output."""
_AUTOCAST = 'with torch.autocast("cuda", torch.{dtype}):\n    '
_USE_FLOAT16 = "Use torch.float16 in place of torch.bfloat16"
_LOSS_SCALING = (
    "\nscaler.scale(loss).backward()  # once, before the loop: scaler = torch.amp.GradScaler()"
    "\nscaler.step(optimizer); scaler.update()  # in place of optimizer.step()"
)


def _derive_spellings(values: Values) -> Values:
    """Add each framework's name for `values["dtype"]`, and the loss scaling that FP16 needs."""
    if values.get("dtype") == "float16":
        spellings = {"short_dtype": "fp16", "precision": "16-mixed", "scaling": _LOSS_SCALING}
        return {**values, **spellings}
    return {"dtype": "bfloat16", "short_dtype": "bf16", "precision": "bf16-mixed", "scaling": ""}


@register_optimization(
    name="mixed_precision",
    code="tensor_cores_unused",
    fixes=[
        Fix("Run the model in mixed precision", f"{_AUTOCAST}out = model(batch)", TORCH),
        Fix(
            "Run the forward pass and the loss in mixed precision",
            f"{_AUTOCAST}loss = criterion(model(batch), target){{scaling}}",
            TORCH,
            "training",
        ),
        Fix("Multiply in half precision", "x.astype(jnp.{dtype}) @ w.astype(jnp.{dtype})", JAX),
        Fix("Use mixed precision", 'keras.mixed_precision.set_global_policy("mixed_{dtype}")', TF),
        Fix("Store the matrices as {dtype}, and call cublasGemmEx with CUBLAS_COMPUTE_32F."),
        *create_setting_fixes(
            "Use {dtype} mixed precision, in place of any other precision setting",
            trainer="{short_dtype}=True",
            lightning='precision="{precision}"',
            accelerate='mixed_precision="{short_dtype}"',
        ),
        Fix(
            f"{_USE_FLOAT16}. If the weights are stored in BF16, convert them",
            "model = model.to(torch.float16)",
            TORCH,
            "bfloat16",
        ),
        Fix(
            f"{_USE_FLOAT16}, keep the weights in FP32, and scale the loss",
            f"{_AUTOCAST}loss = criterion(model(batch), target){{scaling}}",
            TORCH,
            "bfloat16 training",
        ),
        Fix(
            "Run the model in mixed precision, and the loss in FP32",
            f"{_AUTOCAST}out = model(batch)\nout = out.float(){{scaling}}",
            TORCH,
            "model call",
        ),
    ],
    risk=NUMERICS_RISK,
    instead_of=("tf32",),
    injection="mixed_precision",
    injected_case="model call",
    location="forward",
    derive_values=_derive_spellings,
)
def detect_wide_matmuls(step: StepContext) -> Iterator[Proposal]:
    """Matmuls, convolutions or attention run in FP32 or TF32, where 16 bits would do."""
    wide = step.select_kernels(lambda kernel: kernel.input_type in (InputType.FP32, InputType.TF32))
    heavy = step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION, KernelClass.ATTENTION)
    plain, attention = (
        step.select_kernels(is_plain_fp32),
        wide & step.select_class(KernelClass.ATTENTION),
    )
    in_tf32 = (
        step.select_kernels(lambda kernel: kernel.input_type is InputType.TF32) & heavy & ~attention
    )
    emulated = step.select_kernels(lambda kernel: kernel.misses_tensor_cores) & is_bfloat16(step)
    emulated &= not compute_peak_ratio(step.view, InputType.BF16)
    if not (
        mask := (plain | in_tf32 | attention | emulated) & ~find_autotuning_kernels(step)
    ).any():
        return
    half = next(
        (
            kind
            for kind in HALF_TYPES
            if (compute_peak_ratio(step.view, kind) or 0) >= _MIN_PEAK_RATIO
        ),
        None,
    )
    if half is None:
        raise NotApplicableError("this GPU is not known to have tensor cores")
    if half is InputType.FP16 and 2 * step.sum_time_ns(emulated) > step.sum_time_ns(mask):
        yield _build_float16_proposal(step, emulated)
        return
    in_half = heavy & step.select_kernels(lambda kernel: kernel.input_type in HALF_TYPES)
    if step.sum_time_ns(in_half) > step.sum_time_ns(mask):
        raise NotApplicableError("most matmuls run in half precision already")
    speedup, on_cores = move_to_tensor_cores(step, plain, half)
    misaligned, slower = find_misaligned_matmuls(step)
    on_hopper = (get_compute_capability(step.view) or 0) >= HOPPER
    edits: list[Edit] = [
        on_cores,
        Scale(in_tf32, estimate_matmul_factors(step, InputType.TF32, half)),
        Scale(attention, get_cost("fp32_attention_hopper" if on_hopper else "fp32_attention")),
        Scale(
            mask,
            estimate_misalignment_slowdown(step, half) / np.where(misaligned, slower, 1),
            ALIGNMENT,
        ),
    ]
    if step.framework and not in_half.any():
        edits += _build_surrounding_edits(step, mask)
    attends = 2 * step.sum_time_ns(attention) > step.sum_time_ns(mask)
    convolves = 2 * step.sum_time_ns(
        mask & ~step.select_class(KernelClass.CONVOLUTION)
    ) < step.sum_time_ns(mask)
    what = "Attention runs" if attends else "Convolutions run" if convolves else "Matmuls run"
    how = "TF32" if 2 * step.sum_time_ns(in_tf32 & mask) > step.sum_time_ns(mask) else "FP32"
    without = 2 * step.sum_time_ns(plain & mask) > step.sum_time_ns(mask)
    call_site = step.locate_operations(mask)
    yield Proposal(
        f"{what} in {how}, {'without tensor cores' if without else 'not in half precision'}",
        f"These 32-bit kernels {step.format_operations(mask, call_site)}",
        edits,
        (f"The matmuls get {speedup:.0f} times faster" if without else "They use 16-bit kernels")
        + ", and most other kernels move half the bytes." * bool(step.framework)
        + "." * (not step.framework),
        call_site,
        step.find_largest_name(mask),
        when="training" * step.is_training,
        values={"dtype": "bfloat16" if half is InputType.BF16 else "float16"},
    )


def _build_float16_proposal(step: StepContext, emulated: Mask) -> Proposal:
    """Propose FP16 for the `emulated` BF16 matmuls of a GPU without BF16 tensor cores."""
    speedup, edit = move_to_tensor_cores(step, emulated, InputType.FP16)
    call_site = step.locate_operations(emulated)
    return Proposal(
        "This GPU has no BF16 tensor cores",
        "Its BF16 matmuls run on the FP32 units, and "
        f"{step.format_operations(emulated, call_site)}",
        [edit],
        f"The matmuls get {speedup:.0f} times faster in FP16, whose range is enough.",
        call_site,
        step.find_largest_name(emulated),
        when="bfloat16 training" if step.is_training else "bfloat16",
        values={"dtype": "float16"},
    )


def _build_surrounding_edits(step: StepContext, matmuls: Mask) -> list[Edit]:
    """Return the edits for the kernels between the matmuls, and for the casts that the host
    launches.
    """
    others = select_memory_bound(step) | step.match_name(
        f"{LAYOUT_CONVERSION}|^triton_(?:poi|red|per)_"
    )
    others &= ~is_integer(step) & ~step.select_kernels(
        lambda kernel: kernel.input_type is InputType.FP64
    )
    others &= step.durations <= _MAX_TIME_OVER_MATMUL * step.durations[matmuls].max()
    in_fp32 = step.select_class(KernelClass.NORMALIZATION) & ~step.match_name(BATCH_NORM)
    casting = (select_chains_with(step, in_fp32) | in_fp32) & ~step.match_name("^triton_")
    # Autocast keeps norms, softmax and losses in FP32, and indexing is bound by its indices.
    others &= ~casting & ~step.match_name("(?i)index|gather|scatter") & ~step.is_update
    edits: list[Edit] = [
        Scale(others, exclude_launch_overhead(step, get_cost("half_bytes"))),
        Scale(select_nchw_batch_norms(step), get_cost("half_batch_norm"), NORM_PASSES),
    ]
    if step.framework is TORCH:
        edits.append(ScaleHost(step.find_dispatch_times(matmuls), get_cost("autocast_host")))
    return edits
