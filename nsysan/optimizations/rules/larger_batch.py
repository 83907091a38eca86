from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass
from nsysan.optimizations.registry import (
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_MIN_BUSY_SHARE = 0.9
_MIN_SIZE_RATIO = 0.8
"""The backward passes of micro-batches have similar matmul counts. Those of two losses do not."""


@register_optimization(
    name="larger_batch",
    code="small_microbatches",
    fixes=[
        Fix(
            "Run the {count} micro-batches as one, or as few as fit",
            "batch = torch.cat(micro_batches)",
        ),
        *create_setting_fixes(
            "Multiply the batch size by {count}, or as far as memory allows, and divide the "
            "accumulation steps by the same factor",
            trainer="per_device_train_batch_size=size * {count}, gradient_accumulation_steps=1",
        ),
        *create_setting_fixes(
            "Multiply the DataLoader's batch_size by {count}, and stop accumulating",
            lightning="accumulate_grad_batches=1",
            accelerate="gradient_accumulation_steps=1",
        ),
    ],
    risk="Activations take up to {count} times the memory.",
)
def detect_small_microbatches(step: StepContext) -> Iterator[Proposal]:
    """A step runs several micro-batches, each too small to keep the GPU busy."""
    matmuls = step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION) & ~step.is_update
    rows = np.flatnonzero(matmuls)
    if not step.is_sequential or not step.is_backward[rows].any():
        return
    # A micro-batch begins with the first matmul of a step, or the first after a backward pass.
    backward, begins = step.is_backward[rows], np.zeros(len(step.operations), bool)
    begins[rows] = ~backward & (
        np.roll(backward, 1) | (np.diff(step.step_indices[rows], prepend=-1) != 0)
    )
    microbatch_numbers = pd.Series(begins).groupby(step.step_indices).cumsum().to_numpy()
    sizes = pd.Series(backward).groupby([step.step_indices[rows], microbatch_numbers[rows]]).sum()
    count = round(sizes.groupby(level=0).size().median())
    last = pd.Series(microbatch_numbers).groupby(step.step_indices).transform("max").to_numpy()
    updates = step.select_class(KernelClass.OPTIMIZER) | step.select_optimizer_range(
        with_closure=True
    )
    updates_between = (updates & (microbatch_numbers > 0) & (microbatch_numbers < last)).any()
    if count < 2 or updates_between or sizes.min() < _MIN_SIZE_RATIO * sizes.max():
        return
    if step.match_name("SendRecv").any():
        raise NotApplicableError("its micro-batches fill a pipeline")
    mask, calls = ~step.is_update & (microbatch_numbers > 0), classify_waits(step)
    repeated = calls[calls["inner"] & (microbatch_numbers[calls["after"].to_numpy()] > 1)]
    call_site = step.locate_operations(mask)
    yield Proposal(
        "Micro-batches are small"
        if step.sum_per_step(step.durations) > _MIN_BUSY_SHARE * step.replay.measured_ns
        else "Micro-batches leave the GPU idle",
        f"A step runs {count} micro-batches, of "
        f"{format_mean_count(step.sum_per_step(mask) / count)} launches each.",
        [
            Scale(mask & step.is_kernel, get_cost("larger_batch")),
            ScaleHost(step.find_dispatch_times(mask), 1 / count),
            DropWaits(union_by_thread(repeated)),
        ],
        "The whole batch fits the GPU's memory, and is launched once.",
        call_site,
        "micro-batches",
        reduces_work=True,
        values={"count": count},
    )
