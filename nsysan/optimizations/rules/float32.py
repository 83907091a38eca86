from collections.abc import Iterator

import numpy as np

from nscommon.kernels import InputType, KernelClass
from nsysan.model.view import compute_peak_ratio
from nsysan.optimizations.fusion import SINGLE_OPERATORS
from nsysan.optimizations.registry import (
    CUPY,
    JAX,
    TORCH,
    Fix,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.roofline import exclude_launch_overhead
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale

_NUMPY = (
    "NumPy makes float64 by default, and all that is computed from it follows. Convert the "
    "inputs once"
)


@register_optimization(
    name="float32",
    code="double_precision",
    fixes=[
        Fix(_NUMPY, "x = x.float()", TORCH, "no model"),
        Fix(
            "Convert the model and all its inputs together, and remove any "
            "set_default_dtype(torch.float64). NumPy makes float64 by default",
            "model = model.float()  # if there is a model: before its optimizer is made\nx = "
            "x.float()  # each input and target",
            TORCH,
        ),
        *create_setting_fixes(
            "Remove any model.double(), make the dataset return float32, and set",
            lightning='precision="32-true"',
        ),
        Fix(_NUMPY, "x = x.astype(cupy.float32)", CUPY),
        Fix("Turn 64-bit values off", 'jax.config.update("jax_enable_x64", False)', JAX),
        Fix("Store and compute these values as float, if the problem allows it."),
    ],
    risk="Precision drops from 16 digits to 7, so check the results.",
)
def detect_double_precision(step: StepContext) -> Iterator[Proposal]:
    """Library kernels compute in FP64."""
    mask = step.select_kernels(
        lambda kernel: kernel.input_type is InputType.FP64 and kernel.library
    )
    mask &= ~step.select_class(KernelClass.COMMUNICATION, KernelClass.OTHER)
    if not mask.any():
        return
    by_arithmetic = min(compute_peak_ratio(step.view, InputType.FP64) or 1, 1)
    matmuls = step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION)
    factors = np.where(matmuls, by_arithmetic, get_cost("half_bytes"))
    call_site = step.locate_operations(mask)
    yield Proposal(
        "Kernels compute in double precision",
        f"They {step.format_operations(mask, call_site)}",
        [
            Scale(mask, exclude_launch_overhead(step, factors)),
            Scale(mask & step.match_name("^cupyx?_"), get_cost("half_in_cupy"), SINGLE_OPERATORS),
        ],
        "Memory traffic halves, and matmuls run at the GPU's FP32 throughput.",
        call_site,
        step.find_largest_name(mask),
        when="" if step.is_training or matmuls.any() else "no model",
    )
