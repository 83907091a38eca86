from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass, Library
from nscommon.kernels.classification import LAYOUT_CONVERSION
from nscommon.units import format_time
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Mask
from nsysan.optimizations.decodes import find_decodes
from nsysan.optimizations.fusion import (
    BATCH_NORM,
    LAYOUT,
    NORM_PASSES,
    SINGLE_OPERATORS,
    find_convolution_dimensions,
    label_chains,
    select_chains_with,
)
from nsysan.optimizations.matmuls import ALIGNMENT, estimate_padding
from nsysan.optimizations.registry import (
    ANY_CASE,
    CUPY,
    JAX,
    LIGHTNING,
    TF,
    TORCH,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.roofline import count_input_bytes, get_bytes_per_ns
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext, format_mean_count
from nsysan.replay.costs import Cost, get_cost
from nsysan.replay.edits import Edit, Merge, Scale, ScaleHost
from nsysan.replay.predictor import MAX_DISPATCH_NS
from nsysan.replay.sites import find_pauses, is_uncompiled, union_by_thread

_MIN_COMPILED_SHARE = 0.25
"""From this share of the memory-bound time in Inductor's kernels, the model counts as compiled."""
_BROADCAST = r"(?<!\w)elementwise_kernel<.*(?:Functor_add|BinaryFunctor)"
_SMALL_INPUT = 0.1
_LONG_CHAIN = 3
_UNKNOWN_LAYOUT_GAIN = np.array([[0], [0], [1]])
"""Without operators, the conversions likely disappear, but stay if they are a Conv1d's or
Conv3d's."""


@register_optimization(
    name="compile",
    code="unfused_kernels",
    fixes=[
        Fix(
            "Compile the model, with the loss inside it if you can. Save checkpoints from the "
            "original module, since the wrapper prefixes its keys with _orig_mod",
            "model = torch.compile(model)",
            TORCH,
        ),
        Fix("Compile the model", "model = torch.compile(model)", TORCH, "inference"),
        Fix(
            "Compile the function that holds them", "step = torch.compile(step)", TORCH, "function"
        ),
        Fix("Compile the whole step as one function", "step = jax.jit(step)", JAX),
        Fix(
            "Compile the whole step as one function",
            "step = tf.function(step, jit_compile=True)",
            TF,
        ),
        Fix(
            "Put the elementwise formula in a def, not a lambda, and fuse it",
            "formula = cupy.fuse(formula)",
            CUPY,
        ),
        Fix("Write each chain as one kernel, which keeps its values in registers."),
        *create_setting_fixes(
            "Compile the model",
            trainer="torch_compile=True",
            accelerate='dynamo_backend="inductor"',
        ),
        Fix(
            "Compile the LightningModule before trainer.fit(model)",
            "model = torch.compile(model)",
            LIGHTNING,
            ANY_CASE,
        ),
    ],
    risk="The first steps take seconds to minutes to compile, and new shapes compile again.",
    injection="compile",
    location="model",
)
def detect_unfused_kernels(step: StepContext) -> Iterator[Proposal]:
    """Chains of memory-bound kernels pass their data through memory, one operator at a time."""
    chain_numbers = label_chains(step)
    mask, is_compiled = (
        chain_numbers != NONE,
        step.select_kernels(lambda k: k.library is Library.INDUCTOR),
    )
    if server := find_decodes(step):
        if (is_compiled & server.model).any():
            raise NotApplicableError("the model is compiled already")
        # Each new length of a prompt may compile again, which only long chains are worth.
        lengths = np.bincount(chain_numbers + 1)[chain_numbers + 1]
        mask &= server.in_model & (server.is_decode | (lengths >= _LONG_CHAIN))
    if not mask.any():
        return
    compiled_ns = step.sum_time_ns(is_compiled)
    if compiled_ns > _MIN_COMPILED_SHARE * (compiled_ns + step.sum_time_ns(mask)):
        raise NotApplicableError("the model is compiled already")
    normed = select_chains_with(step, step.match_name(BATCH_NORM))
    # A compiler launches a kernel for each chain, and more for each reduction in it.
    stays_launched = ~pd.Series(chain_numbers).duplicated().to_numpy() | normed | ~mask
    stays_launched |= step.select_class(KernelClass.REDUCTION, KernelClass.NORMALIZATION)
    edits: list[Edit] = [
        Scale(mask & ~normed, _estimate_fusion_factors(step, mask), SINGLE_OPERATORS),
        Scale(normed, get_cost("fused_batch_norm"), NORM_PASSES),
        Merge(~stays_launched),
    ]
    evidence, call_site = (
        f"{format_mean_count(step.sum_per_step(mask))} memory-bound kernels ",
        step.locate_operations(mask),
    )
    evidence += step.format_operations(mask, call_site)
    if eager := is_uncompiled(step.view):
        dispatch = step.replay.host.drop(find_pauses(step.view).index)
        edits.append(ScaleHost(union_by_thread(dispatch), get_cost("host_leftover")))
        evidence += " The host dispatches one operation at a time."
    else:
        edits.append(
            ScaleHost(
                step.find_dispatch_times(~stays_launched, MAX_DISPATCH_NS), get_cost("fused_launch")
            )
        )
    if step.framework is TORCH:
        misaligned, slow_now, factors = estimate_padding(step)
        # It chooses the layout only for Conv2d, and without operators the kind is not known.
        dimensions = find_convolution_dimensions(step)
        converts = step.match_name(LAYOUT_CONVERSION) & (dimensions in ("", "2"))
        edits += [
            Scale(misaligned, np.where(slow_now, factors, 1), ALIGNMENT),
            Scale(converts, 0 if dimensions else _UNKNOWN_LAYOUT_GAIN, LAYOUT),
            ScaleHost(
                step.find_dispatch_times(stays_launched & ~step.is_update, MAX_DISPATCH_NS),
                get_cost("compiled_launch"),
            ),
        ]
        if slow_now.any():
            padded = format_time(step.sum_time_ns(slow_now))
            evidence += f" The compiler also pads misaligned matmuls, which take {padded}."
        if (converts_ns := step.sum_time_ns(converts)) > MIN_GAIN_SHARE * step.replay.measured_ns:
            evidence += (
                f" Conversions of layout take another {format_time(converts_ns)}, which the "
                "compiler removes" + " if the convolutions are Conv2d" * (not dimensions) + "."
            )
    has_model = (
        step.is_training or step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION).any()
    )
    yield Proposal(
        "Operations are dispatched one at a time"
        if eager
        else "Memory-bound kernels are not fused",
        evidence,
        edits,
        "Each chain reads and writes its tensors once, and nothing breaks the compiler's graph.",
        call_site,
        step.find_largest_name(mask),
        when="inference" * (not step.is_training) if has_model else "function",
        code="launch_bound" * eager,
    )


def _estimate_chain_times(step: StepContext, mask: Mask) -> Cost:
    """Return, for each operation, the time in which its fused chain moves its inputs and outputs.

    The chain reads its first operator's inputs, and writes its last one's output, unless that is a
    reduction. A share of the later operators' second inputs comes from outside the chain too.
    It is NaN without recorded shapes.
    """
    chain_numbers, (all_bytes, largest_bytes) = (
        pd.Series(label_chains(step)),
        count_input_bytes(step),
    )
    is_first, is_last = (~chain_numbers.duplicated(keep).to_numpy() for keep in ("first", "last"))
    writes = is_last & ~step.select_class(KernelClass.REDUCTION)
    boundary_bytes = np.where(is_first, all_bytes, 0) + writes * largest_bytes
    second_bytes = ~is_first * (all_bytes - largest_bytes)
    boundary_bytes, second_bytes = (
        pd.Series(v).groupby(chain_numbers).transform("sum", skipna=False).to_numpy()
        for v in (boundary_bytes, second_bytes)
    )
    chain_bytes = boundary_bytes + second_bytes * get_cost("chain_side_inputs")
    bytes_per_ns = get_bytes_per_ns(step) * get_cost("bandwidth_of_peak")[::-1]
    return np.asarray(get_cost("smallest_kernel_ns") + chain_bytes / bytes_per_ns)


def _estimate_fusion_factors(step: StepContext, mask: Mask) -> Cost:
    """Return each kernel's duration after fusion, as a share of its recorded duration.

    A fused chain moves its inputs and outputs, and at least the bytes of a typical kernel in it.
    """
    chain_numbers, times = label_chains(step), step.durations * mask.astype(float)
    total, squares = (
        pd.Series(values).groupby(chain_numbers).transform("sum") for values in (times, times**2)
    )
    typical = (squares / np.maximum(total, 1) ** 2).to_numpy()
    # The fewer kernels a chain has, the less a compiler can leave out of the largest.
    factors = typical * (typical + (1 - typical) * get_cost("fused_chain"))
    normed = select_chains_with(step, step.match_name("(?i)layer_?norm|GammaBeta"))
    factors = np.maximum(factors, normed * get_cost("fused_layer_norm"))
    by_bytes = _estimate_chain_times(step, mask) / np.maximum(total.to_numpy(), 1)
    factors = np.fmax(factors, by_bytes)
    # A chain that makes its large tensor by broadcasting, and reduces it again, need not store it.
    large = mask & (times > _SMALL_INPUT * typical * total.to_numpy())
    ends = [
        large & ~pd.Series(np.where(large, chain_numbers, NONE)).duplicated(keep).to_numpy()
        for keep in ("first", "last")
    ]
    expands = (
        ends[0] & step.match_name(_BROADCAST) & (np.roll(step.durations, 1) < _SMALL_INPUT * times)
    )
    reduces = ends[1] & step.select_class(KernelClass.REDUCTION)
    pairwise = (
        select_chains_with(step, expands)
        & select_chains_with(step, reduces)
        & (not step.is_training)
    )
    return np.asarray(
        np.minimum(np.where(pairwise, typical * get_cost("fused_pairwise"), factors), 1)
    )
